//! Lets `fetch` follow a redirect from any origin, unless its link has an access check.
//!
//! The header is sent whether or not the request has an `Origin`, so that a cached redirect serves
//! every client.

use crate::server::message::{Method, Request, Response};

pub(super) const ANY_ORIGIN_HEADER: &str = "Access-Control-Allow-Origin: *\r\n";
/// A browser that cached the redirect would miss edits, and its clicks would not be counted.
pub(super) const NO_STORE_HEADERS: &[u8] =
    b"Cache-Control: no-store\r\nAccess-Control-Allow-Origin: *\r\n";

pub(super) fn allow_any_origin(response: Response) -> Response {
    response.header("Access-Control-Allow-Origin", "*")
}

/// Returns `None` if `request` is not a preflight. The target decides which requests it accepts.
#[inline]
pub(super) fn build_preflight_response(request: &Request) -> Option<Response> {
    let is_preflight = request.method == Method::Options
        && request.header("access-control-request-method").is_some();
    is_preflight.then(|| {
        allow_any_origin(Response::new(204))
            .header("Access-Control-Allow-Methods", "*")
            .header("Access-Control-Allow-Headers", "Authorization, *")
    })
}
