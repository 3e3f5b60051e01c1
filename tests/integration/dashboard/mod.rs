//! The dashboard: access control over plain HTTP, and the main flows in Chromium.

mod browser_flows;
mod domain_pages;
mod form_safety;
mod history;
mod import_page;
mod navigation;
mod oidc_provider;
mod security;
mod session_lifetime;
mod session_propagation;
mod single_sign_on;
mod teams;

use serde_json::{Value, json};

use crate::support::{HttpClient, HttpResponse, Node};

const SIGN_IN_PATH: &str = "/admin/sign-in";

#[track_caller]
fn issue_key(node: &Node, owner: &str, role: &str) -> Value {
    let key_request = json!({ "owner": owner, "role": role });
    node.api_client()
        .post("/api/v1/keys", &key_request)
        .expect_status(201)
        .json()
}

fn get_secret(issued_key: &Value) -> &str {
    issued_key["key"].as_str().unwrap()
}

/// Returns a client that sends the node's own `Origin`, as a browser does for same-origin forms.
fn make_same_origin_client(node: &Node) -> HttpClient {
    let origin = format!("http://{}", node.admin_address());
    node.anonymous_client().with_header("Origin", &origin)
}

#[track_caller]
fn submit_form(client: &HttpClient, path: &str, fields: &[(&str, &str)]) -> HttpResponse {
    let body = serde_urlencoded::to_string(fields).unwrap();
    client
        .send_request("POST", path, Some(body.as_bytes()))
        .unwrap()
}

#[track_caller]
fn get_session_cookie(node: &Node, key: &str) -> String {
    let response = submit_form(
        &make_same_origin_client(node),
        SIGN_IN_PATH,
        &[("key", key)],
    )
    .expect_status(303);
    let cookie = response.header("set-cookie").unwrap();
    cookie.split(';').next().unwrap().to_owned()
}

#[track_caller]
fn sign_in_client(node: &Node, key: &str) -> HttpClient {
    make_same_origin_client(node).with_header("Cookie", &get_session_cookie(node, key))
}

#[track_caller]
fn get_link(node: &Node, code: &str) -> Value {
    let path = format!("/api/v1/urls/{code}");
    node.api_client().get(&path).expect_status(200).json()
}
