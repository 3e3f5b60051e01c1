//! The result of a YOURLS action, and its `json`, `xml` and `simple` encodings.

use serde_json::{Value, json};

use crate::auth::AuthError;
use crate::management::TooManyRequests;
use crate::model::TargetError;
use crate::server::message::{Problem, Response};
use crate::service::Error;

const XML_DECLARATION: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Json,
    Xml,
    Simple,
}

impl Format {
    pub fn parse(name: Option<&str>) -> Result<Self, Problem> {
        match name {
            Some("json") => Ok(Self::Json),
            Some("xml") | None => Ok(Self::Xml),
            Some("simple") => Ok(Self::Simple),
            Some(_) => Err(Problem::new(
                400,
                Some("format"),
                "format must be json, xml or simple",
            )),
        }
    }
}

pub(super) struct Reply {
    status: u16,
    /// A JSON object.
    fields: Value,
    /// The whole body in the `simple` format.
    simple_text: String,
    retry_after_seconds: Option<u64>,
}

impl Reply {
    /// `fields` take precedence over the default `statusCode` and `message`.
    pub fn new_success(mut fields: Value, simple_text: &str) -> Self {
        fields["statusCode"] = "200".into();
        if fields["message"].is_null() {
            fields["message"] = "success".into();
        }
        Self {
            status: 200,
            fields,
            simple_text: simple_text.into(),
            retry_after_seconds: None,
        }
    }

    pub fn new_error(status: u16, code: &str, message: &str) -> Self {
        let status_text = status.to_string();
        Self {
            status,
            fields: json!({
                "status": "fail",
                "code": code,
                "message": message,
                "errorCode": status_text,
                "statusCode": status_text,
            }),
            simple_text: message.into(),
            retry_after_seconds: matches!(status, 429 | 503).then_some(1),
        }
    }

    pub fn into_response(self, format: Format) -> Response {
        // Client libraries recognize a taken keyword only in a 200 response. In the `simple` format,
        // the status is the only indication of an error.
        let is_keyword_error = self.fields["code"] == "error:keyword" && format != Format::Simple;
        let status = if is_keyword_error { 200 } else { self.status };
        let response = Response::new(status).header("Cache-Control", "no-store");
        let response = match format {
            Format::Json => Response::json(status, &self.fields),
            Format::Xml => {
                response.body("application/xml; charset=utf-8", encode_xml(&self.fields))
            }
            Format::Simple => {
                response.body("text/plain; charset=utf-8", self.simple_text.into_bytes())
            }
        }
        .header("X-Content-Type-Options", "nosniff");
        match self.retry_after_seconds {
            Some(seconds) => response.header("Retry-After", seconds.to_string()),
            None => response,
        }
    }
}

fn encode_xml(fields: &Value) -> Vec<u8> {
    let mut xml = String::from(XML_DECLARATION);
    quick_xml::se::to_writer_with_root(&mut xml, "root", fields)
        .expect("every field name is a valid element name");
    // XML 1.0 cannot represent these characters, even escaped.
    xml.retain(|character| matches!(character, '\t' | '\n' | ' '..='\u{fffd}' | '\u{10000}'..));
    xml.into_bytes()
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound => Self::new_error(404, "error:notfound", "Error: short URL not found"),
            Error::AliasTaken => Self::new_error(
                400,
                "error:keyword",
                "keyword already exists in database or is reserved",
            ),
            Error::Invalid { field, reason } => {
                let (code, parameter) = match &*field {
                    "alias" => ("error:keyword", "keyword"),
                    "url" if reason == TargetError::SelfReference.to_string() => {
                        ("error:noloop", "url")
                    }
                    "url" => ("error:nourl", "url"),
                    parameter => ("error:parameter", parameter),
                };
                Self::new_error(400, code, &format!("{parameter} {reason}"))
            }
            Error::RateLimited(delay) => Self {
                retry_after_seconds: Some(delay.as_secs_f64().ceil() as u64),
                ..Problem::from(error).into()
            },
            _ => Problem::from(error).into(),
        }
    }
}

impl From<Problem> for Reply {
    fn from(problem: Problem) -> Self {
        let (status, code) = match problem.status {
            401 | 403 => (403, "error:auth"),
            429 => (429, "error:flood"),
            status @ 500.. => (status, "error:db"),
            status => (status, "error:parameter"),
        };
        Self::new_error(status, code, &format!("Error: {}", problem.detail))
    }
}

impl From<AuthError> for Reply {
    fn from(error: AuthError) -> Self {
        match error {
            AuthError::UnknownKey => {
                Self::new_error(403, "error:auth", "Invalid username or password")
            }
            AuthError::Suspended | AuthError::NotMember | AuthError::NoTeam => {
                Problem::new(403, None, &error.to_string()).into()
            }
            AuthError::Starting => Problem::new(503, None, &error.to_string()).into(),
        }
    }
}

impl From<TooManyRequests> for Reply {
    fn from(error: TooManyRequests) -> Self {
        Problem::from(error).into()
    }
}
