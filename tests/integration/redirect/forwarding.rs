//! Forwarding of a request's query string and path suffix to the target URL.

use super::*;
use crate::support::Backend;

on_both_backends!(query_and_path_are_forwarded_to_target);

fn query_and_path_are_forwarded_to_target(backend: &Backend) {
    let node = backend.start_node();
    let fields = json!({ "url": make_target("p?x=1#f"), "forwardQuery": true });
    create_link(&node, "q", fields);
    let fields = json!({ "url": make_target("docs?v=1"), "forwardPath": true });
    create_link(&node, "a", fields);
    let fields = json!({ "forwardPath": true, "forwardQuery": true, "ignoreCase": true });
    create_link(&node, "a/both", fields);
    create_alias(&node, "a/plain");
    // The first iteration reads from the stores, the second from the LRU.
    for _ in 0..2 {
        for (path, expected_suffix) in [
            ("q", "p?x=1#f"),
            ("q?my%20k=1&t=1&t=2&flag", "p?x=1&my%20k=1&t=1&t=2&flag#f"),
            ("q?x=2&%78=3&y=a+b%2B", "p?x=1&y=a+b%2B#f"),
            ("a", "docs?v=1"),
            ("a/", "docs?v=1"),
            ("a/x/y?unasked", "docs/x/y?v=1"),
            ("a/x%2Fy%0D%0A/", "docs/x%2Fy%0D%0A/?v=1"),
            ("a//other.example.org", "docs/other.example.org?v=1"),
            ("a/1/2/3/4/5/6", "docs/1/2/3/4/5/6?v=1"),
            ("a/c++", "docs/c++?v=1"),
            ("a/plain", "a/plain"),
            ("a/plain/x", "docs/plain/x?v=1"),
            ("A/Both/Page?k=V", "a/both/Page?k=V"),
        ] {
            assert_redirects_to(&node, path, &make_target(expected_suffix));
        }
        for path in [
            "/q/x",
            "/a/../y",
            "/a/x/../../y",
            "/a/%2e%2E/y",
            "/a/..%5Cy",
        ] {
            assert_eq!(node.get(path).status, 404, "{path}");
        }
    }
    wait_for_clicks(&node, "a", 16);
    assert_forwarded_url_length_is_limited(&node);
    assert_subpaths_reflect_link_updates(&node);
}

#[test]
fn redirect_and_resolve_agree_on_invalid_path_suffixes() {
    let node = Node::start();
    let target = make_target("t".repeat(32_000));
    create_link(&node, "a", json!({ "url": target, "forwardPath": true }));
    let max_suffix = "s".repeat((32 << 10) - target.len() - "/".len());
    for (suffix, redirect_status, resolve_status) in [
        (max_suffix.clone(), 302, 200),
        (max_suffix + "s", 414, 414),
        ("%2e%2e/y".into(), 404, 404),
    ] {
        node.get(&format!("/a/{suffix}"))
            .expect_status(redirect_status);
        node.api_client()
            .get(&format!("/api/v1/resolve/a/{suffix}"))
            .expect_status(resolve_status);
    }
}

fn assert_forwarded_url_length_is_limited(node: &Node) {
    let max_query_bytes = (32 << 10) - make_target("p?x=1&#f").len();
    let send_query = |length| node.get(&format!("/q?{}", "k".repeat(length)));
    assert_eq!(
        send_query(max_query_bytes)
            .expect_status(302)
            .location()
            .unwrap()
            .len(),
        32 << 10
    );
    assert!(assert_problem(send_query(max_query_bytes + 1), 414, None).contains("32 KiB"));
}

fn assert_subpaths_reflect_link_updates(node: &Node) {
    let get_status_after_update = |fields| {
        update_link(node, "a", fields);
        node.get("/a/x/y").status
    };
    assert_eq!(
        get_status_after_update(json!({ "forwardPath": false })),
        404
    );
    assert_eq!(get_status_after_update(json!({ "forwardPath": true })), 302);
    assert_eq!(get_status_after_update(json!({ "disabled": true })), 410);
    node.api_client()
        .delete(&make_link_path("a"))
        .expect_status(204);
    node.get("/a/x/y").expect_status(410);
}
