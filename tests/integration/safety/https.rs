//! Reachability checks, webhooks and JWKS fetches over TLS, each against a loopback server started
//! by the test.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::reachability::CHECK_TARGETS_FLAGS;
use super::*;
use crate::support::helpers::*;
use crate::support::webhook_receiver::WEBHOOKS_PATH;
use crate::support::{Certificates, MockServer, NodeBuilder};

/// Serves a JWKS document at every path except `/gone`, and records request bodies.
struct TlsSite {
    server: MockServer,
    bodies: Arc<Mutex<Vec<String>>>,
}

impl TlsSite {
    fn start(certificates: &Certificates, certificate_name: &str) -> Self {
        let bodies = Arc::<Mutex<Vec<String>>>::default();
        let recorded_bodies = Arc::clone(&bodies);
        let server = MockServer::with_tls_handler(certificates, certificate_name, move |request| {
            recorded_bodies
                .lock()
                .push(request["body"].as_str().unwrap().into());
            let status = match request["target"] == "/gone" {
                true => "404 Not Found",
                false => "200 OK",
            };
            (status.into(), json!({ "keys": [] }).to_string())
        });
        Self { server, bodies }
    }

    fn url(&self, path: &str) -> String {
        format!("https://{}{path}", self.server.address())
    }
}

/// Returns a node builder that trusts the first site. The second site has a certificate for another
/// name, and the third has one from another authority.
fn set_up_tls_sites() -> (NodeBuilder, [TlsSite; 3], Certificates) {
    let (trusted_certificates, untrusted_certificates) =
        (Certificates::generate(), Certificates::generate());
    let sites = [
        (&trusted_certificates, "address"),
        (&trusted_certificates, "server"),
        (&untrusted_certificates, "address"),
    ];
    let sites = sites
        .map(|(certificates, certificate_name)| TlsSite::start(certificates, certificate_name));
    let node = Node::builder().env("SSL_CERT_FILE", trusted_certificates.certificate_path("ca"));
    (node, sites, trusted_certificates)
}

#[test]
fn check_follows_https_redirect_and_invalid_certificate_marks_link_broken() {
    let (node, [valid_site, invalid_sites @ ..], _certificates) = set_up_tls_sites();
    let node = node
        .args(CHECK_TARGETS_FLAGS)
        .args(["--broken-after", "1s"])
        .start();
    let redirect = format!("301 Moved\r\nLocation: {}", valid_site.url("/gone"));
    let http_server = MockServer::with_handler(move |_| (redirect.clone(), String::new()));
    for url in [valid_site.url("/gone"), http_server.url("/")] {
        assert!(assert_create_rejected(&node, &json!({ "url": url }), "url").contains("404"));
    }
    node.create_link(&valid_site.url("/page"));
    invalid_sites
        .iter()
        .for_each(|site| drop(node.create_link(&site.url("/gone"))));
    let broken_links = wait_for_value("two links are broken", || {
        run_sweeps(&node);
        Some(list_links_in_state(&node.api_client(), "broken")).filter(|links| links.len() >= 2)
    });
    assert_eq!(broken_links.len(), 2);
    for (_, reason) in broken_links {
        assert!(reason.contains("certificate"), "{reason}");
    }
}

#[test]
fn webhook_delivery_requires_valid_certificate() {
    let (node, sites, _certificates) = set_up_tls_sites();
    let node = node.start();
    let paths = sites.each_ref().map(|site| {
        let response = node
            .api_client()
            .post(WEBHOOKS_PATH, &json!({ "url": site.url("/") }));
        format!(
            "{WEBHOOKS_PATH}/{}",
            response.json()["id"].as_str().unwrap()
        )
    });
    let code = node.create_link(&make_target("a"));
    let body = wait_for_value("the event arrives", || sites[0].bodies.lock().pop());
    assert!(body.contains(&code), "{body}");
    for (site, path) in sites.iter().zip(paths).skip(1) {
        let error = wait_for_value("an attempt fails", || {
            let webhook = node.api_client().get(&path).json();
            webhook["failures"][0]["error"].as_str().map(String::from)
        });
        assert!(error.contains("certificate"), "{error}");
        assert!(site.bodies.lock().is_empty());
    }
}

#[test]
fn jwks_fetch_requires_valid_certificate() {
    let (_, sites, certificates) = set_up_tls_sites();
    let expected_messages = ["lists no key", "certificate", "certificate"];
    for (site, expected_message) in sites.iter().zip(expected_messages) {
        let node = Node::builder().env("SSL_CERT_FILE", certificates.certificate_path("ca"));
        let node = node.args(["--jwt-issuer", "i", "--jwt-audience", "a"]);
        let node = node.args(["--jwks-url", &site.url("/jwks")]).start();
        node.wait_for_log(expected_message);
    }
}
