//! Applies a map and requests its paths.

use std::net::SocketAddr;

use serde_json::Value;

use crate::support::{HttpClient, Node};

/// A response's status and `Location`, which is empty if the header is absent.
pub type Redirect = (u16, String);

/// Applies `list` to `host` with the URL parameters `query`, and returns the report.
#[track_caller]
pub fn put_map(node: &Node, host: &str, query: &str, list: &str) -> Value {
    let path = format!("/api/v1/domains/{host}/redirects?{query}");
    let response = (node.api_client()).send_request("PUT", &path, Some(list.as_bytes()));
    let response = response.unwrap();
    assert_eq!(response.status, 200, "{}\n{list}", response.text());
    response.json()
}

#[track_caller]
pub fn send_get(address: SocketAddr, host: &str, request_target: &str) -> Redirect {
    let client = HttpClient::new(address).with_header("Host", host);
    let response = client.get(request_target);
    let location = response.headers.get("location");
    let location = location.map(|value| String::from_utf8_lossy(value.as_bytes()));
    (response.status, location.unwrap_or_default().into_owned())
}
