//! A base URL that has a path.

use serde_json::json;

use crate::support::Backend;
use crate::support::helpers::*;

on_both_backends!(short_url_works_with_and_without_base_path);

fn short_url_works_with_and_without_base_path(backend: &Backend) {
    let mut node = (backend
        .node_builder()
        .args(["--base-url", "https://s.example.org/go"]))
    .start();
    let api = node.api_client();
    let link = api.post(URLS_PATH, &json!({ "url": make_target("a"), "alias": "a" }));
    assert_eq!(link.json()["shortUrl"], "https://s.example.org/go/a");
    api.create_link_with(
        &json!({ "url": make_target("docs"), "alias": "docs", "forwardPath": true }),
    );
    create_alias(&node, "go/nested");
    api.post("/api/v1/domains", &json!({ "host": "other.example.org" }))
        .expect_status(201);
    api.create_link_with(
        &json!({ "url": make_target("other"), "alias": "a", "domain": "other.example.org" }),
    );

    for is_restarted in [false, true] {
        if is_restarted {
            node.restart();
        }
        for prefix in ["go/", ""] {
            for code in ["a", "docs/x/c++", "go/nested"] {
                assert_redirects_to(&node, &format!("{prefix}{code}"), &make_target(code));
            }
            node.get(&format!("/{prefix}a+")).expect_status(200);
            node.get(&format!("/{prefix}")).expect_status(200);
            node.get(&format!("/{prefix}unknown")).expect_status(404);
        }
    }
    for path in ["/goa", "/go/go/a", "/go/api/v1/openapi.json"] {
        node.get(path).expect_status(404);
    }
    let other_client = node
        .public_client()
        .with_header("Host", "other.example.org");
    other_client.get("/a").expect_status(302);
    other_client.get("/go/a").expect_status(404);
}
