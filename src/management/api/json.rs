//! JSON request body parsing, and conversion of errors to problem details responses.

use serde::Deserialize;
use serde_json::Value;

use crate::auth::AuthError;
use crate::management::TooManyRequests;
use crate::server::message::{Problem, Response};
use crate::service::Error;

/// Deserializes `body` as one JSON object. The error names the invalid field.
pub(super) fn parse_body<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Problem> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    // Serde would also deserialize a struct from an array.
    if !body.trim_ascii_start().starts_with(b"{") {
        let detail = r#"expected a JSON object in UTF-8, such as {"url": "https://example.com"}"#;
        return Err(Problem::new(400, None, detail));
    }
    let retry_with_integers = |error| {
        let mut value = serde_json::from_slice(body).unwrap_or_default();
        let has_changed = convert_whole_floats(&mut value);
        has_changed
            .then(|| T::deserialize(value).ok())
            .flatten()
            .ok_or(error)
    };
    serde_json::from_slice(body)
        .or_else(retry_with_integers)
        .map_err(|error| {
            // Tracking the field path is slow, so it is done only after deserialization has failed.
            let deserializer = &mut serde_json::Deserializer::from_slice(body);
            let path = serde_path_to_error::deserialize::<_, T>(deserializer)
                .err()
                .map(|path_error| path_error.path().to_string());
            let field = path.filter(|path| error.is_data() && path != ".");
            Problem::new(400, field.as_deref(), &error.to_string())
        })
}

/// Converts floats such as `60.0` to integers: JSON Schema treats them as integers, and some
/// languages serialize integers that way. Returns whether `value` changed.
fn convert_whole_floats(value: &mut Value) -> bool {
    let convert_child = |has_changed, child| convert_whole_floats(child) | has_changed;
    match value {
        Value::Array(items) => items.iter_mut().fold(false, convert_child),
        Value::Object(fields) => fields.values_mut().fold(false, convert_child),
        _ => {
            let is_whole = |number: &f64| value.is_f64() && (*number as i64) as f64 == *number;
            let whole_number = value.as_f64().filter(is_whole);
            whole_number
                .map(|whole_number| *value = (whole_number as i64).into())
                .is_some()
        }
    }
}

impl From<Error> for Response {
    fn from(error: Error) -> Self {
        match error {
            Error::RateLimited(retry_after) => build_error_response(error.into())
                .header("Retry-After", retry_after.as_secs_f64().ceil().to_string()),
            _ => build_error_response(error.into()),
        }
    }
}

impl From<TooManyRequests> for Response {
    fn from(error: TooManyRequests) -> Self {
        build_error_response(error.into()).header("Retry-After", "1")
    }
}

impl From<AuthError> for Response {
    fn from(auth_error: AuthError) -> Self {
        let status = match auth_error {
            AuthError::UnknownKey => 401,
            AuthError::Suspended | AuthError::NotMember | AuthError::NoTeam => 403,
            AuthError::Starting => 503,
        };
        build_error_response(Problem::new(status, None, &auth_error.to_string()))
    }
}

/// Converts `problem` to a response with the headers that its status requires.
pub(super) fn build_error_response(problem: Problem) -> Response {
    match problem.status {
        401 => Response::from(problem).header("WWW-Authenticate", "Bearer"),
        503 => Response::unavailable(&problem.detail),
        _ => problem.into(),
    }
}

pub(super) fn build_unauthorized_response(detail: &str) -> Response {
    build_error_response(Problem::new(401, None, detail))
}

pub(super) fn build_starting_response() -> Response {
    AuthError::Starting.into()
}
