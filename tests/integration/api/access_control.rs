//! Authentication, authorization and rate limiting of API requests.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::{API_KEY, Backend, HttpClient, Node, wait_until};

on_both_backends!(anonymous_client_creates_only_plain_and_expiring_links);

/// Flags for a rate-limit bucket of three tokens that does not refill during a test.
const THREE_TOKEN_FLAGS: [&str; 5] = ["--public", "--rate-capacity", "3", "--rate-refill", "0.001"];

fn get_create_statuses<const N: usize>(clients: [&HttpClient; N]) -> [u16; N] {
    let link = json!({ "url": make_target("x"), "dedupe": false });
    clients.map(|client| client.post(URLS_PATH, &link).status)
}

#[test]
fn api_requires_key_by_default() {
    let node = Node::start();
    create_alias(&node, "a");
    let wrong_key_client = node.anonymous_client().with_api_key(&API_KEY[1..]);
    for client in [node.anonymous_client(), wrong_key_client] {
        for (method, path) in [
            ("POST", URLS_PATH),
            ("POST", "/api/v1/shorten"),
            ("POST", BATCH_PATH),
            ("GET", "/api/v1/urls/a"),
            ("PATCH", "/api/v1/urls/a"),
            ("DELETE", "/api/v1/urls/a"),
            ("DELETE", "/api/v1/urls?tag=a"),
            ("GET", "/api/v1/urls/a/stats"),
            ("GET", "/api/v1/stats"),
            ("GET", "/api/v1/latency"),
            ("GET", "/metrics"),
        ] {
            let response = client.send_request(method, path, Some(b"")).unwrap();
            let challenge = response.header("www-authenticate");
            assert_eq!(challenge, Some("Bearer"), "{method} {path}");
            assert_problem(response, 401, None);
        }
    }
    assert_redirects_to(&node, "a", &make_target("a"));
}

fn anonymous_client_creates_only_plain_and_expiring_links(backend: &Backend) {
    let flags = ["--public", "--rate-capacity", "100"];
    let node = backend.node_builder().args(flags).start();
    let (anonymous_client, url) = (node.anonymous_client(), make_target("x"));
    let (admin_code, plain_code) = (node.create_link(&url), anonymous_client.create_link(&url));
    let expiring_code =
        anonymous_client.create_link_with(&json!({ "url": url, "ttlSeconds": 600 }));
    let get_totals = |code| anonymous_client.get(&format!("{URLS_PATH}/{code}/stats"));
    for code in [&plain_code, &expiring_code] {
        assert_eq!(get_totals(code).expect_status(200).json()["clicks"], 0);
        assert_redirects_to(&node, code, &url);
    }
    assert_problem(get_totals(&admin_code), 404, None);

    let options = json!({ "alias": "a", "title": "a", "tags": ["a"], "disabled": true });
    for (field, value) in options.as_object().unwrap() {
        let response = anonymous_client.post(URLS_PATH, &json!({ "url": url, field: value }));
        assert_problem(response, 401, Some(field));
    }
    let path = make_link_path(&plain_code);
    anonymous_client
        .patch(&path, &json!({ "url": url }))
        .expect_status(401);
    anonymous_client.delete(&path).expect_status(401);
    anonymous_client
        .post(BATCH_PATH, &json!({ "urls": [] }))
        .expect_status(401);
    for path in ["/api/v1/stats", "/api/v1/latency", "/metrics"] {
        anonymous_client.get(path).expect_status(401);
    }
    assert_eq!(
        get_create_statuses([&anonymous_client.with_api_key("a-mistyped-key")]),
        [401]
    );

    // Another owner's code cannot be claimed, neither with trailing punctuation nor after deletion.
    node.api_client().delete(&path).expect_status(204);
    for alias in [format!("{expiring_code}."), plain_code] {
        let response = node
            .api_client()
            .post(URLS_PATH, &json!({ "url": url, "alias": alias }));
        assert_problem(response, 409, Some("alias"));
    }
}

#[test]
fn exhausted_rate_limit_does_not_block_api_keys_or_redirects() {
    let node = Node::builder().args(THREE_TOKEN_FLAGS).start();
    let anonymous_client = node.anonymous_client();
    assert_eq!(
        get_create_statuses([&anonymous_client; 4]),
        [201, 201, 201, 429]
    );
    let spoofing_client = anonymous_client.with_header("X-Forwarded-For", "192.0.2.9");
    let response = spoofing_client.post("/api/v1/shorten", &json!({ "url": make_target("x") }));
    let retry_after_seconds: u64 = response.header("retry-after").unwrap().parse().unwrap();
    assert!(
        (900..=1000).contains(&retry_after_seconds),
        "{retry_after_seconds}"
    );
    assert_problem(response, 429, None);
    assert_eq!(node.get_metric("carom_rate_limited_total"), 2.0);
    for index in 0..10 {
        assert_redirects_to(
            &node,
            &node.create_link(&make_target(index)),
            &make_target(index),
        );
    }
}

#[test]
fn rate_limit_is_per_client_behind_trusted_proxy() {
    let proxy_flags = ["--trusted-proxy", "127.0.0.1,10.0.0.0/8"];
    let node = Node::builder()
        .args(THREE_TOKEN_FLAGS)
        .args(proxy_flags)
        .start();
    let make_client = |hops| node.anonymous_client().with_header("X-Forwarded-For", hops);
    let proxied_client = make_client("192.0.2.9, 198.51.100.7:4711, 10.0.0.2");
    assert_eq!(get_create_statuses([&proxied_client; 3]), [201; 3]);
    let (same_ip_client, other_ip_client) = (make_client("198.51.100.7"), make_client("192.0.2.9"));
    assert_eq!(
        get_create_statuses([&same_ip_client, &other_ip_client]),
        [429, 201]
    );
}

#[test]
fn rate_limit_is_shared_through_redis_and_falls_back_to_local_bucket() {
    let mut backend = Backend::start_fleet();
    let make_builder = || {
        backend
            .node_builder()
            .args(THREE_TOKEN_FLAGS)
            .expect_error("Redis")
    };
    let nodes = [make_builder().start(), make_builder().start()];
    let [client_a, client_b] = nodes.each_ref().map(Node::anonymous_client);
    assert_eq!(
        get_create_statuses([&client_a, &client_b, &client_a, &client_b, &client_a]),
        [201, 201, 201, 429, 429]
    );

    let Backend::Fleet(stores) = &mut backend else {
        unreachable!()
    };
    let keys: Vec<String> = stores.1.query("KEYS *");
    assert!(!keys.concat().contains("127.0.0.1"), "{keys:?}");
    stores.1.kill();
    assert_eq!(get_create_statuses([&client_a; 4]), [201, 201, 201, 429]);
    assert_eq!(
        get_create_statuses([&nodes[0].api_client(), &client_b]),
        [201, 201]
    );

    // The node's local bucket is empty, so only the restarted Redis can grant this token.
    stores.1.restart();
    wait_until("Redis is used again", || {
        get_create_statuses([&client_a]) == [201]
    });
}
