//! A real node over HTTP/2, with each client. `tests/http2` runs the API and fault tests with them.

use serde_json::json;

use super::build_longest_target;
use crate::support::{API_KEY, HTTP2_CLIENT_NAMES, HttpClient, Node};

#[test]
fn each_client_creates_follows_and_exports_links() {
    let node = Node::start();
    for (index, name) in HTTP2_CLIENT_NAMES.into_iter().enumerate() {
        let client = HttpClient::with_http2(node.address(), name);
        let api = client.with_api_key(API_KEY);
        let target = build_longest_target();
        let code = api.create_link_with(&json!({ "url": target, "alias": name }));
        assert_eq!(
            client.get(&format!("/{code}")).location(),
            Some(&*target),
            "{name}"
        );
        let response = client.send_request("HEAD", "/unknown", None).unwrap();
        assert_eq!((response.status, response.body.len()), (404, 0), "{name}");
        client
            .post("/api/v1/urls", &json!({ "url": target }))
            .expect_status(401);

        // Both bodies are larger than the initial window.
        let batch = json!({ "urls": vec![json!({ "url": target, "dedupe": false }); 49] });
        api.post("/api/v1/urls/batch", &batch).expect_status(200);
        let export = api
            .get("/api/v1/export?format=jsonl")
            .expect_status(200)
            .text();
        assert_eq!(export.matches(&target).count(), 50 * (index + 1), "{name}");
    }
}

#[test]
fn session_cookie_may_arrive_in_its_own_field() {
    let node = Node::start();
    let client = HttpClient::with_http2(node.address(), "h2")
        .with_header("Origin", &format!("http://{}", node.address()));
    let form = format!("key={API_KEY}");
    let response = client.send_request("POST", "/admin/sign-in", Some(form.as_bytes()));
    let response = response.unwrap().expect_status(303);
    let cookie = response
        .header("set-cookie")
        .unwrap()
        .split(';')
        .next()
        .unwrap();
    let client = client
        .with_header("Cookie", "other=1")
        .with_repeated_header("Cookie", cookie);
    assert!(
        client
            .get("/admin")
            .expect_status(200)
            .text()
            .contains("Sign out")
    );
}
