//! A response that any thread can build, and errors as problem details (RFC 9457).

use std::borrow::Cow;

use http::StatusCode;
use serde::Serialize;

use super::BodyStream;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    status: u16,
    /// Serialized header lines. The writer adds `Date`, `Content-Length` and `Connection`.
    pub(in crate::server) headers: String,
    pub(in crate::server) body: Cow<'static, [u8]>,
    body_stream: Option<BodyStream>,
}

impl Response {
    pub fn new(status: u16) -> Self {
        Self {
            status,
            headers: String::new(),
            body: Cow::Borrowed(&[]),
            body_stream: None,
        }
    }

    /// Adds a header. Control characters become spaces, so a value cannot start another line.
    #[must_use]
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        let replace_control = |character: char| {
            if character.is_ascii_control() {
                ' '
            } else {
                character
            }
        };
        self.headers.extend([name, ": "]);
        self.headers
            .extend(value.into().chars().map(replace_control));
        self.headers.push_str("\r\n");
        self
    }

    #[must_use]
    pub fn body(mut self, content_type: &str, bytes: impl Into<Cow<'static, [u8]>>) -> Self {
        self.body = bytes.into();
        self.header("Content-Type", content_type)
    }

    /// Streams `body_stream` after the current body. Valid only for a 200 response to a deferred
    /// request.
    #[must_use]
    pub fn with_body_stream(mut self, body_stream: BodyStream) -> Self {
        self.body_stream = Some(body_stream);
        self
    }

    pub fn body_stream(&self) -> Option<&BodyStream> {
        self.body_stream.as_ref()
    }

    pub fn body_bytes(&self) -> &[u8] {
        &self.body
    }

    /// A JSON response with `Cache-Control: no-store`.
    pub fn json(status: u16, body: &impl Serialize) -> Self {
        let mut json = serde_json::to_vec(body).expect("the API's bodies always serialise");
        json.push(b'\n');
        Self::new(status)
            .header("Cache-Control", "no-store")
            .body("application/json", json)
    }

    pub fn status(&self) -> u16 {
        self.status
    }

    pub fn problem(status: u16, detail: &str) -> Self {
        Problem::new(status, None, detail).into()
    }

    pub fn field_problem(status: u16, field: &str, detail: &str) -> Self {
        Problem::new(status, Some(field), detail).into()
    }

    /// A 503 response with `Retry-After: 1`.
    pub fn unavailable(detail: &str) -> Self {
        Self::problem(503, detail).header("Retry-After", "1")
    }
}

/// Problem details. Their `type` is `about:blank`: the status code is the kind of problem.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, utoipa::ToSchema)]
pub struct Problem {
    r#type: &'static str,
    pub status: u16,
    pub title: &'static str,
    pub detail: String,
    /// The field of the request that is at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
}

impl Problem {
    pub fn new(status: u16, field: Option<&str>, detail: &str) -> Self {
        Self {
            r#type: "about:blank",
            status,
            title: get_reason_phrase(status),
            detail: detail.to_owned(),
            field: field.map(str::to_owned),
        }
    }
}

impl From<Problem> for Response {
    fn from(problem: Problem) -> Self {
        let json = serde_json::to_vec(&problem).expect("strings and numbers always serialise");
        Self::new(problem.status)
            .header("Cache-Control", "no-store")
            .body("application/problem+json", json)
    }
}

#[inline]
pub(in crate::server) fn get_reason_phrase(status: u16) -> &'static str {
    match status {
        // The `http` crate has the names that these two had before RFC 9110.
        413 => "Content Too Large",
        422 => "Unprocessable Content",
        _ => (StatusCode::from_u16(status).ok())
            .and_then(|status| status.canonical_reason())
            .unwrap_or_default(),
    }
}
