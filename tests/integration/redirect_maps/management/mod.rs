//! Applying, validating and rolling back redirect maps, through the API and the commands.

mod applying;
mod commands;
mod links;
mod safeguards;

use serde_json::Value;

use crate::support::{HttpClient, HttpResponse, Node, wait_until};

const HOST: &str = "old.example.org";

fn make_map_path(host: &str) -> String {
    format!("/api/v1/domains/{host}/redirects")
}

/// `file` is in Netlify's format. `params` is empty or starts with `&`.
fn put_map(client: &HttpClient, host: &str, params: &str, file: &str) -> HttpResponse {
    let path = format!("{}?format=netlify{params}", make_map_path(host));
    client
        .send_request("PUT", &path, Some(file.as_bytes()))
        .unwrap()
}

#[track_caller]
fn apply_map(node: &Node, host: &str, file: &str) -> Value {
    put_map(&node.api_client(), host, "", file)
        .expect_status(200)
        .json()
}

/// Asserts that `response` rejects a map with errors on `expected_lines`, the first of which contains
/// `expected_text`.
#[track_caller]
fn assert_rejected(response: HttpResponse, expected_lines: &[u64], expected_text: &str) {
    let problem = response.expect_status(422).json();
    let diagnostics = problem["report"]["diagnostics"].as_array().unwrap().iter();
    let errors = diagnostics.filter(|diagnostic| diagnostic["severity"] == "error");
    let lines = Vec::from_iter(errors.map(|error| error["line"].as_u64().unwrap()));
    assert_eq!(lines, expected_lines, "{problem}");
    assert!(
        problem["detail"].as_str().unwrap().contains(expected_text),
        "{problem}"
    );
}

fn get_location(node: &Node, host: &str, path: &str) -> Option<String> {
    let response = node.public_client().with_header("Host", host).get(path);
    response.location().map(str::to_owned)
}

#[track_caller]
fn wait_for_location(node: &Node, path: &str, expected_location: Option<&str>) {
    wait_until(path, || {
        get_location(node, HOST, path).as_deref() == expected_location
    });
}
