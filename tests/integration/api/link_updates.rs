//! Updating and deleting links. The node that handled a change reflects it in its next response.

use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::{Backend, Node};

on_both_backends!(
    update_is_visible_immediately,
    deletion_is_visible_immediately
);

fn update_is_visible_immediately(backend: &Backend) {
    let node = backend.start_node();
    assert_update_changes_only_specified_fields(&node);
    assert_disabled_link_returns_410_until_enabled(&node);
    assert_renamed_link_keeps_clicks(&node);
    assert_title_and_tags_are_stored_verbatim(&node);
}

#[track_caller]
fn update_link(node: &Node, code: &str, patch: Value) -> Value {
    let link = node
        .api_client()
        .patch(&make_link_path(code), &patch)
        .expect_status(200);
    let stored = node
        .api_client()
        .get(&make_link_path(&get_code(&link.json())));
    assert_eq!(stored.json(), link.json());
    link.json()
}

fn assert_update_changes_only_specified_fields(node: &Node) {
    let link = json!({ "url": make_target("old"), "title": "T", "tags": ["t"], "ttlSeconds": 600 });
    let mut link = node
        .api_client()
        .post(URLS_PATH, &link)
        .expect_status(201)
        .json();
    let code = get_code(&link);
    assert_redirects_to(node, &code, &make_target("old"));
    for (field, sent_value, expected_value) in [
        ("url", json!(make_target("new")), json!(make_target("new"))),
        ("title", json!(null), json!(null)),
        ("tags", json!(["b", " a ", "b"]), json!(["b", "a"])),
        ("tags", json!(null), json!([])),
        ("expiresAt", json!(null), json!(null)),
    ] {
        link[field] = expected_value;
        let updated_link = update_link(node, &code, json!({ field: sent_value }));
        link["updatedAt"] = updated_link["updatedAt"].clone();
        assert_eq!(updated_link, link);
        assert_redirects_to(node, &code, &make_target("new"));
    }
    for (field, value) in [("url", json!(null)), ("colour", json!("red"))] {
        let response = node
            .api_client()
            .patch(&make_link_path(&code), &json!({ field: value }));
        assert_problem(response, 400, Some(field));
    }
}

fn assert_disabled_link_returns_410_until_enabled(node: &Node) {
    create_alias(node, "switch");
    for disabled_value in [json!(false), json!(null)] {
        let link = update_link(node, "switch", json!({ "disabled": true }));
        assert_eq!(link["disabled"], true);
        node.get("/switch").expect_status(410);
        update_link(node, "switch", json!({ "disabled": disabled_value }));
        assert_redirects_to(node, "switch", &make_target("switch"));
    }
}

fn assert_renamed_link_keeps_clicks(node: &Node) {
    create_alias(node, "before");
    node.get("/before").expect_status(302);
    node.get("/after").expect_status(404);
    let conflict_response =
        (node.api_client()).patch(&make_link_path("before"), &json!({ "alias": "switch" }));
    assert_problem(conflict_response, 409, Some("alias"));

    for (old_code, new_code) in [("before", "after"), ("after", "before")] {
        update_link(node, old_code, json!({ "alias": new_code }));
        assert_redirects_to(node, new_code, &make_target("before"));
        node.get(&format!("/{old_code}")).expect_status(410);
        assert_problem(node.api_client().get(&make_link_path(old_code)), 404, None);
    }
    wait_for_clicks(node, "before", 3);
}

fn assert_title_and_tags_are_stored_verbatim(node: &Node) {
    let texts = ["=1+1", "<script>", "\x1b[2J", "a,\"b\"\n'c'\\", "{ü}"];
    let link =
        json!({ "url": make_target("x"), "alias": "a/ü", "title": texts.concat(), "tags": texts });
    node.api_client().create_link_with(&link);
    let stored = node
        .api_client()
        .get(&make_link_path("a%2F%C3%BC"))
        .expect_status(200)
        .json();
    assert_eq!(stored["title"], link["title"]);
    assert_eq!(stored["tags"], link["tags"]);
}

fn deletion_is_visible_immediately(backend: &Backend) {
    let node = backend.start_node();
    assert_stats_and_deletion_by_tag(&node);
    assert_reused_alias_starts_with_zero_clicks(&node);
}

fn assert_stats_and_deletion_by_tag(node: &Node) {
    let api = node.api_client();
    let rows =
        (0..1_202).map(|index| json!({ "url": make_target(index), "tags": ["spring sale"] }));
    let codes = Vec::from_iter(create_batch(node, rows).iter().map(get_code));
    update_link(node, &codes[0], json!({ "tags": ["other"] }));
    let requested_codes = [&codes[0], &codes[1], &codes[1_201]];
    for code in requested_codes {
        node.get(&format!("/{code}")).expect_status(302);
    }
    for code in requested_codes {
        wait_for_clicks(node, code, 1);
    }
    let get_totals = |query: &str| {
        let totals = api
            .get(&format!("/api/v1/stats{query}"))
            .expect_status(200)
            .json();
        ["links", "clicks"].map(|field| totals[field].as_u64().unwrap())
    };
    assert_eq!(get_totals("?tag=spring+sale"), [1_201, 2]);
    assert_eq!(get_totals(""), [1_202, 3]);

    assert_problem(api.delete(URLS_PATH), 400, Some("tag"));
    assert_problem(
        api.delete(&format!("{URLS_PATH}?tga=other")),
        400,
        Some("tga"),
    );
    let delete_response = api
        .delete(&format!("{URLS_PATH}?tag=spring%20sale"))
        .expect_status(200);
    assert_eq!(delete_response.json()["deleted"], 1_201);
    let statuses = requested_codes.map(|code| node.get(&format!("/{code}")).status);
    assert_eq!(statuses, [302, 410, 410]);
    assert_eq!(get_totals("?tag=spring+sale"), [0, 0]);
    assert_eq!(get_totals("")[0], 1);
}

fn assert_reused_alias_starts_with_zero_clicks(node: &Node) {
    let (api, path) = (node.api_client(), make_link_path("again"));
    node.get("/again").expect_status(404);
    create_alias(node, "again");
    node.get("/again").expect_status(302);
    wait_for_clicks(node, "again", 1);

    assert!(api.delete(&path).expect_status(204).body.is_empty());
    node.get("/again").expect_status(410);
    let (enable_patch, stats_path) = (json!({ "disabled": false }), format!("{path}/stats"));
    assert_problem(api.get(&path), 404, None);
    assert_problem(api.get(&stats_path), 404, None);
    assert_problem(api.patch(&path, &enable_patch), 404, None);
    assert_problem(api.delete(&path), 404, None);

    api.create_link_with(&json!({ "url": make_target("anew"), "alias": "again" }));
    assert_eq!(get_stats(node, "again")["clicks"], 0);
    assert_redirects_to(node, "again", &make_target("anew"));
    wait_for_clicks(node, "again", 1);
}
