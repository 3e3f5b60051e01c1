//! Client address detection, as seen in the access log and the rate limit.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;

use serde_json::Value;
use tempfile::NamedTempFile;

use super::{TARGET_URL, raw_http};
use crate::support::{Node, ReverseProxy};

/// Asserts that each of two clients can create one link, regardless of the `X-Forwarded-For` value
/// it sends.
fn assert_clients_distinguished(
    flags: &[&str],
    start_proxy: impl FnOnce(SocketAddr) -> Option<ReverseProxy>,
) {
    let access_log = NamedTempFile::new().unwrap();
    let mut node = Node::builder()
        .args([
            "--public",
            "--rate-capacity",
            "1",
            "--rate-refill",
            "0.00001",
        ])
        .args([
            "--trusted-proxy",
            "127.0.0.1",
            "--access-log",
            access_log.path().to_str().unwrap(),
        ])
        .args(flags.iter().copied())
        // A readiness check would need a PROXY header. On SQLite the node is ready once it listens.
        .skip_ready_wait()
        .start();
    let proxy = start_proxy(node.address());
    let address = proxy.as_ref().map_or(node.address(), ReverseProxy::address);

    let attempts = [(2, 201), (2, 429), (3, 201)];
    for (index, (last_octet, status)) in attempts.into_iter().enumerate() {
        let body = format!(r#"{{"url": "{TARGET_URL}{index}"}}"#);
        let mut stream = raw_http::connect_from(last_octet, address);
        let request = format!(
            "POST /api/v1/urls HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\
             X-Forwarded-For: 192.0.2.{index}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).unwrap();
        assert_eq!(raw_http::read_status(stream), status);
    }

    node.stop();
    let text = fs::read_to_string(access_log.path()).unwrap();
    let mut logged_requests: Vec<_> = (text.lines())
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|entry| entry["method"] == "POST")
        .map(|entry| format!("{} {}", entry["client"], entry["status"]))
        .collect();
    logged_requests.sort();
    assert_eq!(
        logged_requests,
        attempts.map(|(last_octet, status)| format!("\"127.0.0.{last_octet}\" {status}"))
    );
}

#[test]
fn haproxy_forwards_client_address() {
    assert_clients_distinguished(&[], |node_address| {
        Some(ReverseProxy::start_haproxy([node_address; 2]))
    });
}

#[test]
fn nginx_forwards_client_address() {
    assert_clients_distinguished(&[], |node_address| {
        Some(ReverseProxy::start_nginx([node_address; 2]))
    });
}

#[test]
fn proxy_protocol_v1_and_v2_forward_client_address() {
    for option in ["send-proxy", "send-proxy-v2"] {
        assert_clients_distinguished(&["--proxy-protocol"], |node_address| {
            Some(ReverseProxy::start_tcp_proxy(node_address, option))
        });
    }
}

#[test]
fn untrusted_peer_is_treated_as_client_without_proxy_header() {
    assert_clients_distinguished(&["--proxy-protocol"], |_| None);
}
