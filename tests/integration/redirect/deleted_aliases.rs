//! Deleting an alias below a link that forwards paths.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::{Backend, create_client, wait_until};

on_both_backends!(deleting_nested_alias_restores_forwarding_of_same_owner);

fn deleting_nested_alias_restores_forwarding_of_same_owner(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (ann_client, node) = (
        create_client(&nodes[0], "ann", "write"),
        nodes.last().unwrap(),
    );
    let bob_client = create_client(&nodes[0], "bob", "write");
    let build_link =
        |alias: &str| json!({ "alias": alias, "url": make_target("own"), "tags": [alias] });
    let get_link_path = |alias: &str| make_link_path(&alias.replace('/', "%2F"));
    bob_client.create_link_with(&build_link("docs/bob"));
    ann_client.create_link_with(
        &json!({ "alias": "docs", "url": make_target("docs"), "forwardPath": true }),
    );
    for alias in [
        "docs/a",
        "docs/moved",
        "docs/tagged",
        "docs/blocked",
        "other/a",
    ] {
        ann_client.create_link_with(&build_link(alias));
        assert_redirects_to(node, alias, &make_target("own"));
    }
    let block_path = get_link_path("docs/blocked") + "/block";
    (nodes[0]
        .api_client()
        .send_json("PUT", &block_path, &json!({ "reason": "test" })))
    .unwrap()
    .expect_status(200);

    bob_client
        .delete(&get_link_path("docs/bob"))
        .expect_status(204);
    for alias in ["docs/a", "docs/blocked", "other/a"] {
        ann_client.delete(&get_link_path(alias)).expect_status(204);
    }
    ann_client
        .patch(&get_link_path("docs/moved"), &json!({ "alias": "new" }))
        .expect_status(200);
    ann_client
        .delete("/api/v1/urls?tag=docs/tagged")
        .expect_status(200);
    wait_until("the last deletion is visible", || {
        node.get("/docs/tagged").location() != Some(&make_target("own"))
    });
    for node in &nodes {
        for alias in ["docs/a", "docs/moved", "docs/tagged"] {
            assert_redirects_to(node, alias, &make_target(alias));
        }
        for path in ["/docs/bob", "/docs/blocked", "/other/a"] {
            node.get(path).expect_status(410);
        }
    }
    bob_client
        .post(URLS_PATH, &build_link("docs/a"))
        .expect_status(409);
    ann_client.create_link_with(&build_link("docs/a"));
    assert_redirects_to(&nodes[0], "docs/a", &make_target("own"));
}
