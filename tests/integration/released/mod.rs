//! Compatibility with 0.1.0: its stored data, its cache records and its public names.
//!
//! `tests/fixtures/0.1.0/README.md` describes the fixtures.

mod cache_records;
mod databases;
mod exports;
mod names;
mod newer_release;

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{Node, NodeBuilder, Postgres};

/// A request, and the response of 0.1.0.
#[derive(Deserialize)]
struct RecordedRequest {
    method: String,
    path: String,
    /// Each is `Name: value`.
    headers: Vec<String>,
    body: String,
    response: Value,
}

impl RecordedRequest {
    /// Sends the request with `method`, and returns the response in the fixture's format.
    fn send_as(&self, method: &str, node: &Node) -> Value {
        let mut client = node.anonymous_client();
        for header in &self.headers {
            let (name, value) = header.split_once(": ").unwrap();
            client = client.with_header(name, value);
        }
        let body = (method == "POST").then_some(self.body.as_bytes());
        let response = client.send_request(method, &self.path, body).unwrap();
        let headers: Value = ["location", "x-accel-redirect", "cache-control"]
            .into_iter()
            .map(|name| (name, response.header(name)))
            .collect();
        let json = serde_json::from_slice(&response.body).unwrap_or(json!({}));
        json!({ "status": response.status, "headers": headers, "json": json })
    }
}

fn get_fixture_path(name: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    root.join("tests/fixtures/0.1.0").join(name)
}

fn read_fixture(name: &str) -> String {
    fs::read_to_string(get_fixture_path(name)).unwrap()
}

fn read_requests(fixture_name: &str) -> Vec<RecordedRequest> {
    let text = read_fixture(fixture_name);
    let parse_line = |line| serde_json::from_str(line).unwrap();
    let requests: Vec<_> = text.lines().map(parse_line).collect();
    assert!(!requests.is_empty(), "{fixture_name} is empty");
    requests
}

/// Returns a builder with the generator's flags. The retention period outlasts the fixtures.
fn configure_node() -> NodeBuilder {
    Node::builder()
        .args(["--trusted-proxy", "127.0.0.1"])
        .args(["--country-header", "X-Country"])
        .args(["--analytics-retention", "36500d"])
}

fn restore_postgres() -> Postgres {
    let postgres = Postgres::start();
    postgres.restore_dump(&read_fixture("postgres.sql"));
    postgres
}

/// Sends the requests of `fixture_name` in order, and compares each response with the recorded one.
fn assert_recorded_responses(node: &Node, fixture_name: &str) {
    for request in read_requests(fixture_name) {
        let actual = request.send_as(&request.method, node);
        let context = format!("{} {}: response", request.method, request.path);
        assert_json_includes(&actual, &request.response, &context);
    }
}

/// Asserts equality, except that objects in `actual` may have additional fields.
fn assert_json_includes(actual: &Value, expected: &Value, context: &str) {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            for (name, expected_value) in expected {
                let context = format!("{context}.{name}");
                let actual_value = actual.get(name);
                let actual_value = actual_value.unwrap_or_else(|| panic!("{context} is missing"));
                assert_json_includes(actual_value, expected_value, &context);
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
                assert_json_includes(actual, expected, &format!("{context}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "{context}"),
    }
}
