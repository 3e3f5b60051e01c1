//! Route links, which a proxy serves by internal redirect, and the resolve endpoint for application
//! middleware.

use super::*;
use crate::support::Backend;

on_both_backends!(routes_are_resolved_for_applications_and_proxies);

fn build_route_body(path: &str) -> Value {
    json!({ "kind": "route", "url": path })
}

fn routes_are_resolved_for_applications_and_proxies(backend: &Backend) {
    let node = backend.start_node();
    create_link(&node, "jason", build_route_body("/users/jason"));
    let forwarding_patch = json!({ "forwardPath": true, "forwardQuery": true });
    update_link(&node, "jason", forwarding_patch);
    assert_resolve_matches_redirect_lookup(&node);
    assert_route_sets_accel_redirect_header(&node);
    assert_only_admin_creates_or_updates_route(&node);
}

fn assert_resolve_matches_redirect_lookup(node: &Node) {
    let resolve_path = |path: &str| node.api_client().get(&format!("/api/v1/resolve/{path}"));
    let get_resolved_link = |path: &str| resolve_path(path).expect_status(200).json();
    assert_eq!(
        get_resolved_link("jason/photos"),
        json!({ "kind": "route", "status": 302, "url": "/users/jason/photos", "forwardQuery": true })
    );
    assert_problem(resolve_path("a/b"), 404, None);
    create_alias(node, "a/b");
    for path in ["a/b", "a%2Fb", "a/b."] {
        assert_eq!(
            get_resolved_link(path),
            json!({ "kind": "redirect", "status": 302, "url": make_target("a/b"), "forwardQuery": false })
        );
    }
    for (name, fields) in [
        ("limited", json!({ "maxClicks": 1 })),
        ("locked", json!({ "password": "p" })),
        ("asking", json!({ "confirm": true })),
        ("ruled", json!({ "rules": [{ "url": make_target("x") }] })),
    ] {
        create_link(node, name, fields);
        assert_eq!(
            get_resolved_link(name).get("url"),
            Some(&Value::Null),
            "{name}"
        );
    }
    make_browser_client(node).get("/limited").expect_status(302);
    assert_problem(resolve_path("limited"), 410, None);
    create_link(node, "later", json!({ "startsAt": "2999-01-01T00:00:00Z" }));
    assert_problem(resolve_path("later"), 404, None);
    assert_problem(resolve_path("jason/%2E%2E/x"), 404, None);

    let get_resolve_status = |client: HttpClient| client.get("/api/v1/resolve/jason").status;
    assert_eq!(get_resolve_status(node.anonymous_client()), 401);
    assert_eq!(
        get_resolve_status(create_client(node, "tenant", "write")),
        403
    );
    assert_eq!(
        get_resolve_status(create_client(node, "admin", "read")),
        200
    );
}

fn assert_route_sets_accel_redirect_header(node: &Node) {
    for method in ["GET", "HEAD", "POST", "DELETE"] {
        let response = node
            .public_client()
            .send_request(method, "/jason/photos?page=2", None);
        let response = response.unwrap().expect_status(200);
        let path = response.header("x-accel-redirect");
        assert_eq!(path, Some("/users/jason/photos?page=2"));
        assert_eq!(response.location(), None);
    }
    node.get("/jason/%2e%2e/ada").expect_status(404);
    wait_for_clicks(node, "jason", 1);
}

fn assert_only_admin_creates_or_updates_route(node: &Node) {
    // A `write` key is rejected even if it belongs to the route's owner.
    let writer = create_client(node, "admin", "write");
    writer
        .post(URLS_PATH, &build_route_body("/private"))
        .expect_status(403);
    let own_link_path = make_link_path(&writer.create_link(&make_target("own")));
    writer
        .patch(&own_link_path, &build_route_body("/private"))
        .expect_status(403);
    let (route_path, url_patch) = (make_link_path("jason"), json!({ "url": "/private" }));
    writer.patch(&route_path, &url_patch).expect_status(403);
    writer.delete(&route_path).expect_status(403);
    update_link(node, "jason", json!({ "tags": ["users"] }));
    writer
        .delete(&format!("{URLS_PATH}?tag=users"))
        .expect_status(403);

    for url in [
        "users",
        "//example.com",
        "/\\example.com",
        &make_target("x"),
    ] {
        assert_create_rejected(node, &build_route_body(url), "url");
    }
    for (field, invalid_patch) in [
        ("kind", json!({ "maxClicks": 1 })),
        ("kind", json!({ "status": 301 })),
        ("url", json!({ "kind": "redirect" })),
    ] {
        assert_problem(
            node.api_client().patch(&route_path, &invalid_patch),
            400,
            Some(field),
        );
    }
    let redirect_patch = json!({ "kind": null, "url": make_target("left") });
    update_link(node, "jason", redirect_patch);
    assert_redirects_to(node, "jason", &make_target("left"));
}
