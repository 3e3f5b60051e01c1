//! Conflicts and loops between a map and links.

use serde_json::json;

use super::*;
use crate::support::Backend;
use crate::support::helpers::*;

on_both_backends!(
    exact_rule_and_link_conflict_from_either_side,
    link_may_target_a_map_unless_it_loops
);

fn exact_rule_and_link_conflict_from_either_side(backend: &Backend) {
    let node = backend.start_node();
    let admin = node.api_client();
    let make_link = |alias| json!({ "url": make_target("link"), "alias": alias, "domain": HOST });
    apply_map(&node, HOST, "/Sale /first\n");
    apply_map(&node, HOST, "/caf%C3%A9 /menu\n/blog/* /articles/:splat\n");

    assert_problem(admin.post(URLS_PATH, &make_link("café")), 409, None);
    admin.create_link_with(&make_link("blog/pinned"));
    assert_eq!(
        get_location(&node, HOST, "/blog/pinned"),
        Some(make_target("link"))
    );
    admin.create_link_with(&make_link("Sale"));
    let link_path = format!("{URLS_PATH}/Sale?domain={HOST}");
    assert_problem(
        admin.patch(&link_path, &json!({ "alias": "café" })),
        409,
        None,
    );
    create_alias(&node, "café");
    assert_problem(
        admin.patch(&make_link_path("caf%C3%A9"), &json!({ "domain": HOST })),
        409,
        None,
    );
    let row = json!({ "url": make_target("row"), "code": "café", "domain": HOST }).to_string();
    let import = admin.send_request("POST", "/api/v1/import?format=jsonl", Some(row.as_bytes()));
    let remarks = import.unwrap().json()["remarks"].to_string();
    assert!(remarks.contains("redirect map"), "{remarks}");

    let rollback_path = make_map_path(HOST) + "/rollback";
    assert_rejected(admin.post(&rollback_path, &json!({})), &[1], "is the link");
    // With more rules than links, the links are scanned.
    let file = "/a /1\n/b /2\n/c /3\n/d /4\n/Sale /5\n/caf%C3%A9 /6\n";
    assert_rejected(put_map(&admin, HOST, "", file), &[5], "is the link");
    let case_insensitive_file = b"map $uri $new {\n/sale /5;\n}\n";
    let response = admin.send_request("PUT", &make_map_path(HOST), Some(case_insensitive_file));
    assert_rejected(response.unwrap(), &[2], "is the link");
    admin.delete(&link_path).expect_status(204);
    admin.post(&rollback_path, &json!({})).expect_status(200);

    // The base URL's host has the codes of the default domain.
    assert_rejected(put_map(&admin, "127.0.0.1", "", file), &[6], "is the link");
    apply_map(&node, "127.0.0.1", "/taken /1\n");
    let link = json!({ "url": make_target("link"), "alias": "taken" });
    assert_problem(admin.post(URLS_PATH, &link), 409, None);
}

fn link_may_target_a_map_unless_it_loops(backend: &Backend) {
    let node = backend
        .node_builder()
        .args(["--base-url", "https://s.example.org"])
        .start();
    let admin = node.api_client();
    let make_link = |alias, path| json!({ "url": format!("https://{HOST}{path}"), "alias": alias });
    let file = "/back https://s.example.org/loop\n/page https://example.com/page\n";
    apply_map(&node, HOST, file);

    admin.create_link_with(&make_link("fine", "/page"));
    let detail = assert_create_rejected(&node, &make_link("loop", "/back"), "url");
    assert!(detail.contains("loop"), "{detail}");
    admin.create_link_with(&make_link("entry", "/back"));
    assert_problem(
        admin.patch(&make_link_path("entry"), &json!({ "alias": "loop" })),
        400,
        Some("url"),
    );
    assert_rejected(
        put_map(
            &admin,
            HOST,
            "",
            "/a /b\n/page https://s.example.org/fine\n",
        ),
        &[2],
        "loop",
    );

    let explanation = admin
        .get("/api/v1/redirects/explain?url=s.example.org/fine")
        .json();
    let hops = explanation["hops"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(hops.map(|hop| json!([hop["kind"], hop["status"], hop["rule"]["line"]]))),
        json!([["link", 302, null], ["rule", 301, 2]])
    );

    admin.delete(&make_map_path(HOST)).expect_status(204);
    assert_create_rejected(&node, &make_link("other", "/page"), "url");
}

#[test]
fn link_committed_while_map_is_staged_is_a_conflict() {
    let node = Node::start();
    // Commits the link after the map's validation and before its activation.
    let trigger_sql = format!(
        "CREATE TRIGGER carom.create_link AFTER INSERT ON map_chunks BEGIN \
         INSERT INTO links (id, created_at, key, owner, url) \
         VALUES (900000000, 0, 'sale@{HOST}', 'admin', 'https://example.com/'); \
         UPDATE history SET position = position + 1; \
         INSERT INTO changes (position, at, mark, keys) \
         SELECT position, unixepoch() * 1000, 1, 'sale@{HOST}' FROM history; END"
    );
    apply_map(&node, HOST, "/a /b\n");
    open_sqlite(&node).execute_batch(&trigger_sql).unwrap();
    let response = put_map(&node.api_client(), HOST, "", "/a /b\n/sale /c\n");
    assert_rejected(response, &[2], "is the link");
}
