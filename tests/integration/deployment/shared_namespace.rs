//! A node and an application that share one URL namespace, using `deploy/nginx-flat.conf`.

use serde_json::{Value, json};

use super::{TARGET_URL, build_longest_target, raw_http};
use crate::support::{Backend, HttpClient, HttpResponse, MockServer, Node, ReverseProxy};

on_both_backends!(links_routes_and_application_share_url_namespace);

const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

fn links_routes_and_application_share_url_namespace(backend: &Backend) {
    let (mut node, application) = (backend.start_node(), MockServer::start());
    let proxy = ReverseProxy::start_nginx_flat(node.address(), application.address());
    let client = HttpClient::new(proxy.address());
    for link in [
        json!({ "alias": "sale", "url": TARGET_URL }),
        json!({ "alias": "long", "url": build_longest_target() }),
        json!({ "alias": "locked", "url": TARGET_URL, "password": "a b" }),
        json!({ "alias": "ended", "url": TARGET_URL, "disabled": true }),
        json!({ "alias": "jason", "kind": "route", "url": "/users/jason",
                "forwardPath": true, "forwardQuery": true }),
        json!({ "alias": "itself", "kind": "route", "url": "/itself?again" }),
        json!({ "alias": "left", "kind": "route", "url": "/users/missing" }),
    ] {
        node.api_client().create_link_with(&link);
    }
    assert_short_links_redirect(&client);
    assert_routes_are_rewritten(&client);
    assert_other_requests_are_unchanged(&client);
    assert_lookups_reuse_connections(&node, &client);

    node.stop();
    assert_proxied(&client, "POST", "/orders?a=1", "item=7", "/orders?a=1");
    let unavailable_response = client.get("/missing").expect_status(503);
    assert!(unavailable_response.header("retry-after").is_some());
    client.get("/api/missing").expect_status(404);
}

fn send_form(client: &HttpClient, method: &str, path: &str, body: &str) -> HttpResponse {
    let body = Some(body.as_bytes()).filter(|body| !body.is_empty());
    let client = client.with_header("Content-Type", FORM_CONTENT_TYPE);
    client.send_request(method, path, body).unwrap()
}

/// Asserts that the application receives the request at `expected_target`, and returns the headers
/// it received.
#[track_caller]
fn assert_proxied(
    client: &HttpClient,
    method: &str,
    path: &str,
    body: &str,
    expected_target: &str,
) -> Value {
    let mut echoed_request = send_form(client, method, path, body)
        .expect_status(200)
        .json();
    assert_eq!(
        [&echoed_request["method"], &echoed_request["target"]],
        [method, expected_target]
    );
    assert!(
        echoed_request["body"] == body,
        "the body of {method} {path} changed"
    );
    echoed_request["headers"].take()
}

/// Returns an empty body, one that nginx passes to carom, and two that exceed carom's size limit.
fn build_bodies() -> [String; 4] {
    [0, 9_999, 17 << 10, 2 << 20].map(|length| "b".repeat(length))
}

fn assert_short_links_redirect(client: &HttpClient) {
    assert_eq!(
        client.get("/sale?x").expect_status(302).location(),
        Some(TARGET_URL)
    );
    assert_eq!(
        client.get("/long").location(),
        Some(&*build_longest_target())
    );
    assert!(
        client
            .get("/locked")
            .expect_status(200)
            .text()
            .contains("<form")
    );
    send_form(client, "POST", "/locked", "password=a").expect_status(403);
    let unlock_response = send_form(client, "POST", "/locked", "password=a+b");
    assert_eq!(
        unlock_response.expect_status(303).location(),
        Some(TARGET_URL)
    );
}

fn assert_routes_are_rewritten(client: &HttpClient) {
    assert_proxied(client, "GET", "/jason", "", "/users/jason");
    assert_proxied(client, "GET", "/itself", "", "/itself?again");
    for (method, body) in ["DELETE", "POST", "POST", "PUT"].iter().zip(build_bodies()) {
        let rewritten_target = "/users/jason/a%2Fb%20c?q=%26+";
        assert_proxied(
            client,
            method,
            "/jason/a%2Fb%20c?q=%26+",
            &body,
            rewritten_target,
        );
    }
    send_form(client, "HEAD", "/jason", "").expect_status(200);
    let response = client.get("/left").expect_status(404);
    assert_eq!(response.json()["target"], "/users/missing");
    assert_eq!(response.header("cache-control"), None);
}

fn assert_other_requests_are_unchanged(client: &HttpClient) {
    for path in [
        "/",
        "/?a",
        "/about//a%2Fb/?q=a+b%26&q",
        "/ended",
        "/api/v1/urls",
        "/admin",
        "/metrics",
        "/healthz?x",
    ] {
        assert_proxied(client, "GET", path, "", path);
    }
    for (method, body) in ["OPTIONS", "PATCH", "POST", "PUT"]
        .iter()
        .zip(build_bodies())
    {
        for path in ["/orders?a=1", "/api/orders"] {
            assert_proxied(client, method, path, &body, path);
        }
    }
    assert_proxied(client, "POST", "/sale", "a=1", "/sale");
    for (framing, status) in [
        ("Content-Length: 9000000\r\n\r\n", 413),
        (
            "Transfer-Encoding: chunked\r\n\r\n1\r\na\r\nbroken\r\n",
            400,
        ),
    ] {
        let upload = format!("PUT /orders HTTP/1.1\r\nHost: h\r\nConnection: close\r\n{framing}");
        assert_eq!(
            raw_http::read_status(raw_http::connect_and_send(client.address(), &upload)),
            status
        );
    }
    let upstream_404 = client.get("/missing?x").expect_status(404);
    assert_eq!(upstream_404.json()["target"], "/missing?x");

    let sent_headers = [
        ("host", "example.com:8443"),
        ("cookie", "session=1"),
        ("authorization", "Bearer theirs"),
        ("prefer", "wait=1"),
        ("upgrade", "websocket"),
    ];
    let add_header =
        |client: HttpClient, (name, value): &(&str, &str)| client.with_header(name, value);
    let client = sent_headers.iter().fold(client.clone(), add_header);
    let received_headers = assert_proxied(&client, "GET", "/account", "", "/account");
    for (name, value) in sent_headers {
        assert_eq!(received_headers[name], value);
    }
}

fn assert_lookups_reuse_connections(node: &Node, client: &HttpClient) {
    let get_accepted_count = || node.get_metric("carom_connections_accepted_total");
    let initial_count = get_accepted_count();
    for path in ["/about", "/jason"].repeat(20) {
        client.get(path).expect_status(200);
    }
    assert!(
        get_accepted_count() - initial_count < 5.0,
        "{}",
        get_accepted_count() - initial_count
    );
}
