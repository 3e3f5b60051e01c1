//! Cross-origin requests to the API and to redirects, from Chromium.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::{API_KEY, Browser, MockServer, Node};

/// Starts a server that any origin may read, and that responds with `target`.
fn start_cors_server() -> MockServer {
    MockServer::with_handler(|_| {
        let head = "200 OK\r\nAccess-Control-Allow-Origin: *\r\nAccess-Control-Allow-Headers: *";
        (head.into(), "target".into())
    })
}

/// Returns the status, the body and the `Location` header, or null if the browser blocks the request.
fn run_fetch(browser: &Browser, node: &Node, path: &str, options: &Value) -> Value {
    browser.run_script(&format!(
        "return fetch('http://{}{path}', {options}).then(async response => ({{ \
         status: response.status, body: await response.text(), location: response.headers.get('location') \
         }}), () => null)",
        node.address()
    ))
}

#[test]
fn browser_calls_api_only_from_allowed_origin_and_without_cookies() {
    let (allowed_site, other_site) = (MockServer::start(), MockServer::start());
    let flags = [
        "--cors-origin",
        "https://app.example.com",
        "--cors-origin",
        &allowed_site.url("/"),
    ];
    let node = Node::builder().args(flags).start();
    let browser = Browser::start();
    let build_options = |method: &str, key: &str, body: Option<Value>| {
        let headers =
            json!({ "Authorization": format!("Bearer {key}"), "Content-Type": "application/json" });
        json!({ "method": method, "headers": headers, "body": body.map(|body| body.to_string()) })
    };
    let build_link = |alias: &str| Some(json!({ "url": make_target(alias), "alias": alias }));

    browser.open_page(allowed_site.address(), "/");
    let created = run_fetch(
        &browser,
        &node,
        URLS_PATH,
        &build_options("POST", API_KEY, build_link("a")),
    );
    assert_eq!(created["location"], format!("http://{}/a", node.address()));
    for (method, path, key, body, expected_status) in [
        (
            "PATCH",
            "/api/v1/urls/a",
            API_KEY,
            Some(json!({ "title": "t" })),
            200,
        ),
        ("GET", "/api/v1/resolve/a", API_KEY, None, 200),
        ("GET", "/api/v1/export", API_KEY, None, 200),
        ("GET", "/api/v1/unknown", API_KEY, None, 404),
        ("GET", "/api/v1/resolve/a", "wrong", None, 401),
        ("POST", URLS_PATH, "wrong", build_link("b"), 401),
        ("GET", "/yourls-api.php?action=version", "", None, 403),
        ("DELETE", "/api/v1/urls/a", API_KEY, None, 204),
    ] {
        let response = run_fetch(&browser, &node, path, &build_options(method, key, body));
        assert_eq!(response["status"], expected_status, "{method} {path}");
    }
    let with_cookies = json!({ "credentials": "include" });
    assert!(run_fetch(&browser, &node, "/api/v1/openapi.json", &with_cookies).is_null());
    assert!(run_fetch(&browser, &node, "/admin", &json!({})).is_null());

    browser.open_page(other_site.address(), "/");
    assert!(run_fetch(&browser, &node, "/api/v1/openapi.json", &json!({})).is_null());
    assert!(
        run_fetch(
            &browser,
            &node,
            URLS_PATH,
            &build_options("POST", API_KEY, build_link("b"))
        )
        .is_null()
    );
    node.get("/b").expect_status(404);
}

#[test]
fn rejected_body_gets_one_cors_header_only_on_api_routes() {
    const ORIGIN: &str = "https://app.example.com";
    let node = Node::builder().args(["--cors-origin", ORIGIN]).start();
    for (path, origin, key, body_bytes, expected_status, expected_header_count) in [
        (URLS_PATH, ORIGIN, API_KEY, 1 << 27, 413, 1),
        (URLS_PATH, ORIGIN, API_KEY, 10, 400, 1),
        (URLS_PATH, ORIGIN, "wrong", 10, 401, 1),
        ("/yourls-api.php", ORIGIN, API_KEY, 1 << 20, 413, 1),
        (
            URLS_PATH,
            "https://other.example.com",
            API_KEY,
            1 << 27,
            413,
            0,
        ),
        ("/admin", ORIGIN, API_KEY, 1 << 27, 413, 0),
    ] {
        let (mut stream, mut response) =
            (TcpStream::connect(node.address()).unwrap(), String::new());
        let head = format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nOrigin: {origin}\r\n\
             Authorization: Bearer {key}\r\nContent-Length: {body_bytes}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        stream.read_to_string(&mut response).unwrap();
        let header_count = response.matches("Access-Control-Allow-Origin").count();
        assert_eq!(
            (response[9..12].parse(), header_count),
            (Ok(expected_status), expected_header_count),
            "{head}{response}"
        );
    }
}

#[test]
fn fetch_follows_redirect_unless_link_has_access_check() {
    let (site, target, node) = (MockServer::start(), start_cors_server(), Node::start());
    let browser = Browser::start();
    browser.open_page(site.address(), "/");
    let with_preflight = json!({ "headers": { "X-Trace": "1" } });
    for (mut link, is_readable) in [
        (json!({}), true),
        (json!({ "status": 301 }), true),
        (json!({ "status": 307, "forwardQuery": true }), true),
        (json!({ "maxClicks": 9 }), false),
        (json!({ "confirm": true }), false),
        (json!({ "password": "secret" }), false),
    ] {
        link["url"] = target.url("/page").into();
        let path = format!("/{}", node.api_client().create_link_with(&link));
        for options in [&with_preflight, &json!({})] {
            let response = run_fetch(&browser, &node, &path, options);
            assert_eq!(
                response["body"].as_str(),
                is_readable.then_some("target"),
                "{link} {options}"
            );
        }
    }
    // Headless Chromium counts as a bot, which gets no redirect from a link with a click limit.
    let code =
        (node.api_client()).create_link_with(&json!({ "url": target.url("/"), "maxClicks": 1 }));
    let client = node
        .public_client()
        .with_header("Origin", "https://app.example.com");
    let response = client
        .send_request("POST", &format!("/{code}"), Some(b""))
        .unwrap();
    assert_eq!(
        response
            .expect_status(303)
            .header("access-control-allow-origin"),
        None
    );
}
