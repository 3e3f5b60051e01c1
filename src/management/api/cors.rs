//! Cross-origin resource sharing (CORS) for the API.
//!
//! No response allows credentials, and the dashboard sends no CORS header, so another origin can
//! never use a session cookie.

use std::str::FromStr;

use url::{Position, Url};

use crate::server::message::{Method, Request, Response};
use crate::server::{Responder, WakeupBatch};

const ANY_ORIGIN: &str = "*";
/// The wildcard does not cover `Authorization`.
const ALLOWED_HEADERS: &str = "Authorization, Content-Type, Idempotency-Key, If-Match, *";
const EXPOSED_HEADERS: &str = "Content-Disposition, ETag, Location, Retry-After";
/// The longest time for which Chromium caches a preflight.
const PREFLIGHT_MAX_AGE_SECONDS: &str = "7200";

/// An origin as a browser serializes it in the `Origin` header, or `*` for any.
#[derive(Clone, Debug)]
pub struct Origin(String);

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim() == ANY_ORIGIN {
            return Ok(Self(ANY_ORIGIN.into()));
        }
        (Url::parse(text).ok())
            .filter(|url| url.host_str().is_some_and(|host| !host.contains('*')))
            .filter(|url| url[Position::BeforeUsername..Position::BeforeHost].is_empty())
            .filter(|url| matches!(&url[Position::BeforePath..], "" | "/"))
            .map(|url| Self(url[..Position::AfterPort].into()))
            .ok_or(
                "expected * or an origin with no path or wildcard, such as https://app.example.com",
            )
    }
}

struct AllowedOrigin {
    origin: Origin,
    unavailable_response: Response,
}

#[derive(Clone, Copy)]
pub struct CorsPolicy(&'static [AllowedOrigin]);

impl CorsPolicy {
    /// Call once per node. The policy is leaked, since the server needs a `'static` timeout response.
    pub fn new(origins: &[Origin]) -> Self {
        let allow_origin = |origin: &Origin| AllowedOrigin {
            origin: origin.clone(),
            unavailable_response: add_origin_headers(
                Response::unavailable("The server cannot respond to this request now."),
                origin,
            ),
        };
        Self(Vec::from_iter(origins.iter().map(allow_origin)).leak())
    }

    pub fn check_request(self, request: &Request) -> CorsGrant {
        CorsGrant(self.0.iter().find(|AllowedOrigin { origin, .. }| {
            (request.header("origin"))
                .is_some_and(|value| origin.0 == ANY_ORIGIN || origin.0.as_bytes() == value)
        }))
    }

    /// Returns `None` if `request` is not a preflight.
    pub fn build_preflight_response(self, request: &Request) -> Option<Response> {
        if request.method != Method::Options {
            return None;
        }
        request.header("access-control-request-method")?;
        Some(match self.check_request(request).0 {
            Some(allowed) => add_origin_headers(Response::new(204), &allowed.origin)
                .header(
                    "Access-Control-Allow-Methods",
                    "GET, HEAD, POST, PUT, PATCH, DELETE",
                )
                .header("Access-Control-Allow-Headers", ALLOWED_HEADERS)
                .header("Access-Control-Max-Age", PREFLIGHT_MAX_AGE_SECONDS),
            None => Response::problem(403, "the request's origin is not a --cors-origin"),
        })
    }
}

/// The permission of one request's origin to read the response. Empty if it has none.
#[derive(Clone, Copy, Default)]
pub struct CorsGrant(Option<&'static AllowedOrigin>);

impl CorsGrant {
    pub fn add_headers(self, response: Response) -> Response {
        match self.0 {
            Some(allowed) => add_origin_headers(response, &allowed.origin),
            None => response,
        }
    }

    /// Returns the response to a request that is dropped or times out.
    pub fn get_unavailable_response(self) -> Option<&'static Response> {
        self.0.map(|allowed| &allowed.unavailable_response)
    }

    pub(super) fn wrap_responder(self, responder: Responder) -> ApiResponder {
        ApiResponder {
            responder,
            grant: self,
        }
    }
}

/// A [`Responder`] that adds the request's CORS headers.
pub(super) struct ApiResponder {
    responder: Responder,
    grant: CorsGrant,
}

impl ApiResponder {
    pub fn send_response(self, response: Response, wakeups: &mut WakeupBatch) {
        (self.responder).send_response(self.grant.add_headers(response), wakeups);
    }

    pub fn is_expired(&self) -> bool {
        self.responder.is_expired()
    }
}

fn add_origin_headers(response: Response, origin: &Origin) -> Response {
    response
        .header("Access-Control-Allow-Origin", &origin.0)
        .header("Access-Control-Expose-Headers", EXPOSED_HEADERS)
        .header("Vary", "Origin")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origin_is_serialized_as_browsers_send_it() {
        for (text, expected) in [
            (
                "HTTPS://App.Example.com:443/",
                Some("https://app.example.com"),
            ),
            ("http://localhost:3000", Some("http://localhost:3000")),
            ("moz-extension://abc", Some("moz-extension://abc")),
            ("*", Some("*")),
            ("app.example.com", None),
            ("localhost:3000", None),
            ("null", None),
            ("https://*.example.com", None),
            ("https://example.com/app", None),
            ("https://user@example.com", None),
        ] {
            let origin = text.parse::<Origin>().ok();
            assert_eq!(origin.as_ref().map(|origin| &*origin.0), expected, "{text}");
        }
    }
}
