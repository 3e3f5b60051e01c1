//! Whether a connection is encrypted, and the redirect from HTTP to HTTPS for pages that take
//! credentials.

use http::uri::Authority;

use super::RequestContext;
use super::message::{Request, Response};

const DEFAULT_HTTPS_PORT: u16 = 443;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    /// The admin listener, or the public one of a node without TLS.
    Plain,
    /// The plain public listener of a node that clients reach by HTTPS on `https_port`.
    Upgradable {
        https_port: u16,
    },
    Tls,
}

impl<ResumeValue> RequestContext<'_, ResumeValue> {
    /// Whether the request crossed a network in plaintext although the node serves HTTPS.
    pub fn is_remote_plaintext(&self) -> bool {
        matches!(self.state.transport, Transport::Upgradable { .. })
            && !self.state.peer.is_loopback()
            && !self.is_from_trusted_proxy()
    }

    /// Returns a redirect to the same URL over HTTPS, if the node serves HTTPS and `request` did
    /// not use it. A trusted proxy is assumed to terminate TLS unless `X-Forwarded-Proto` is `http`.
    pub fn build_https_redirect(&self, request: &Request) -> Option<Response> {
        let Transport::Upgradable { https_port } = self.state.transport else {
            return None;
        };
        if self.is_from_trusted_proxy() && request.header("x-forwarded-proto") != Some(b"http") {
            return None;
        }
        let Some(authority) = request.host.and_then(|host| Authority::try_from(host).ok()) else {
            return Some(Response::problem(
                400,
                "This page is served only over HTTPS.",
            ));
        };
        let mut location = format!("https://{}", authority.host());
        if https_port != DEFAULT_HTTPS_PORT {
            location += &format!(":{https_port}");
        }
        location += request.path;
        if let Some(query) = request.query {
            location += &format!("?{query}");
        }
        let response = Response::new(302).header("Location", location);
        Some(response.header("Cache-Control", "no-store"))
    }
}
