//! What the audit log records, and who may read it.

use super::*;
use crate::support::helpers::{
    URLS_PATH, create_batch, execute_sql, query_integer, send_concurrently,
};
use crate::support::{Backend, wait_until};

crate::on_both_backends!(
    history_has_actors_and_changed_values_but_no_secrets,
    batched_edits_have_consecutive_revisions,
    bulk_change_is_one_entry,
    administrative_changes_are_recorded_for_administrators_only,
    change_is_rolled_back_if_its_entry_fails,
    expired_entries_and_deleted_links_are_removed,
);

fn history_has_actors_and_changed_values_but_no_secrets(backend: &Backend) {
    let node = backend.start_node();
    let (alice, bob) = (
        create_named_client(&node, "alice"),
        create_named_client(&node, "bob"),
    );
    create_aliased_link(&alice, "sale");
    alice.create_link(&make_target("plain"));
    let sql = "SELECT count(*) FROM carom.audit_log WHERE action <> 'key.create'";
    assert_eq!(query_integer(backend, &node, sql), 0);
    let unedited_link = edit_link(&alice, "sale", json!({ "title": null }));
    assert_eq!(unedited_link["updatedAt"], unedited_link["createdAt"]);

    edit_link(&alice, "sale", json!({ "url": make_target("new") }));
    edit_link(&alice, "sale", json!({ "password": "first-secret" }));
    let link = edit_link(
        &node.api_client(),
        "sale",
        json!({ "password": "second-secret" }),
    );
    let history = get_history(&alice, "sale");
    assert_eq!(
        join_field(&history, "action"),
        "link.edit link.edit link.edit link.create"
    );
    assert_eq!(
        join_field(&history, "actor"),
        "--api-key alice-key alice-key alice-key"
    );
    assert_eq!(history[0]["at"], link["updatedAt"]);
    assert_eq!(history[0]["new"], json!({ "passwordReplaced": true }));
    assert_eq!(history[1]["new"], json!({ "hasPassword": true }));
    assert_eq!(history[2]["old"], json!({ "url": make_target("sale") }));
    assert_eq!(history[2]["new"], json!({ "url": make_target("new") }));
    delete_link(&alice, "sale");
    let text = json!(get_audit_log(&node.api_client(), "")).to_string();
    assert!(
        ["secret", "argon", "carom_"]
            .iter()
            .all(|secret| !text.contains(secret)),
        "{text}"
    );

    assert_eq!(get_audit_log(&alice, "").len(), 4);
    assert_eq!(
        get_audit_log(&alice, "actor=alice-key&action=link.edit&subject=sale").len(),
        2
    );
    assert!(get_audit_log(&bob, "subject=sale").is_empty());
    bob.get(&format!("{AUDIT_PATH}?owner=alice"))
        .expect_status(403);
    bob.get(&make_link_path("sale/history")).expect_status(404);
}

fn batched_edits_have_consecutive_revisions(backend: &Backend) {
    let mut nodes = [backend.start_node()];
    create_aliased_link(&nodes[0].api_client(), "hot");
    let build_edit = |index| {
        (
            "PATCH",
            make_link_path("hot"),
            json!({ "url": make_target(index) }),
        )
    };
    send_concurrently(&mut nodes, &Vec::from_iter((0..20).map(build_edit)));
    let history = get_history(&nodes[0].api_client(), "hot");
    let revisions = history
        .iter()
        .map(|entry| entry["revision"].as_i64().unwrap());
    assert!(revisions.eq((0..=20).rev()));
    assert!(
        history[..20]
            .windows(2)
            .all(|pair| pair[0]["old"] == pair[1]["new"])
    );
}

fn bulk_change_is_one_entry(backend: &Backend) {
    let node = backend.start_node();
    let api = node.api_client();
    create_aliased_link(&api, "sale");
    create_batch(
        &node,
        (0..1_100).map(|index| json!({ "url": make_target(index), "tags": ["spring"] })),
    );
    let tag_path = format!("{URLS_PATH}?tag=spring");
    api.patch(
        &tag_path,
        &json!({ "title": "Spring", "password": "secret" }),
    )
    .expect_status(200);
    api.delete(&tag_path).expect_status(200);
    let entries = get_audit_log(&api, "");
    assert_eq!(join_field(&entries, "action"), "tag.delete tag.edit");
    assert!(
        entries
            .iter()
            .all(|entry| entry["links"] == 1_101 && entry["subject"] == "spring")
    );
    assert_eq!(
        entries[1]["new"],
        json!({ "title": "Spring", "hasPassword": true })
    );

    restore_link(&api, "sale").expect_status(200);
    assert_eq!(
        revert_edit(&api, "sale", 1).expect_status(200).json()["title"],
        Value::Null
    );
    assert_eq!(node.get("/sale").status, 302);

    let file = b"code,url\nsale,https://example.com/imported\nnew,https://example.com/new\n";
    api.send_request("POST", "/api/v1/import?overwrite=true", Some(file))
        .unwrap()
        .expect_status(200);
    let entries = get_audit_log(&api, "action=import");
    assert_eq!((entries.len(), &entries[0]["links"]), (1, &json!(2)));
    assert_eq!(get_history(&api, "sale")[0]["actor"], "--api-key");
}

fn administrative_changes_are_recorded_for_administrators_only(backend: &Backend) {
    let node = backend.start_node();
    let (api, alice) = (node.api_client(), create_named_client(&node, "alice"));
    let key = api.post("/api/v1/keys", &json!({ "owner": "bob" })).json();
    let key_path = format!("keys/{}", key["id"].as_str().unwrap());
    for (method, path, body) in [
        ("DELETE", &*key_path, ""),
        ("PUT", "plans/free", r#"{"maxLinks": 5}"#),
        ("PUT", "plans/free", r#"{"maxLinks": 7}"#),
        ("DELETE", "plans/free", ""),
        ("PATCH", "owners/bob", r#"{"suspended": true}"#),
        ("POST", "domains", r#"{"host": "go.example.org"}"#),
        (
            "PATCH",
            "domains/go.example.org",
            r#"{"rootUrl": "https://example.com/"}"#,
        ),
        (
            "PUT",
            "domains/go.example.org/files/robots.txt",
            "User-agent: *",
        ),
        ("DELETE", "domains/go.example.org/files/robots.txt", ""),
        (
            "PUT",
            "domains/go.example.org/redirects",
            "/a https://example.com/1 301",
        ),
        (
            "PUT",
            "domains/go.example.org/redirects",
            "/a https://example.com/2 301",
        ),
        ("POST", "domains/go.example.org/redirects/rollback", "{}"),
        ("DELETE", "domains/go.example.org/redirects", ""),
        ("DELETE", "domains/go.example.org", ""),
        (
            "PUT",
            "blocked-domains/bad.example",
            r#"{"note": "phishing"}"#,
        ),
        ("DELETE", "blocked-domains/bad.example", ""),
    ] {
        let body = (!body.is_empty()).then_some(body.as_bytes());
        let response = api
            .send_request(method, &format!("/api/v1/{path}"), body)
            .unwrap();
        assert!(response.status < 300, "{path}: {}", response.text());
    }
    api.delete("/api/v1/plans/missing").expect_status(404);
    let mut entries = get_audit_log(&api, "");
    entries.reverse();
    assert_eq!(
        join_field(&entries, "action"),
        "key.create key.create key.revoke plan.set plan.set plan.remove owner.edit domain.add domain.edit \
         file.set file.remove map.apply map.apply map.rollback map.remove domain.remove block.add block.remove"
    );
    let get_values = |index: usize| json!([entries[index]["old"], entries[index]["new"]]);
    assert_eq!(get_values(4), json!([{ "maxLinks": 5 }, { "maxLinks": 7 }]));
    assert_eq!(get_values(13), json!([{ "version": 2 }, { "version": 1 }]));
    assert_eq!(get_values(17), json!([{ "note": "phishing" }, null]));
    assert_eq!(get_audit_log(&api, "action=map").len(), 4);
    assert!(get_audit_log(&alice, "").is_empty());
}

fn change_is_rolled_back_if_its_entry_fails(backend: &Backend) {
    let node = backend.node_builder().expect_error("audit_log").start();
    let api = node.api_client();
    create_aliased_link(&api, "sale");
    execute_sql(backend, &node, "DROP TABLE carom.audit_log");
    assert!(api.delete(&make_link_path("sale")).status >= 500);
    assert_eq!(
        query_integer(backend, &node, "SELECT state FROM carom.links"),
        0
    );
}

fn expired_entries_and_deleted_links_are_removed(backend: &Backend) {
    let mut node = backend
        .node_builder()
        .args(["--audit-retention", "10d"])
        .start();
    for code in ["old", "new"] {
        create_aliased_link(&node.api_client(), code);
        delete_link(&node.api_client(), code);
    }
    execute_sql(
        backend,
        &node,
        "UPDATE carom.audit_log SET at = at - 950400000 WHERE subject = 'old'; \
         UPDATE carom.deleted_links SET updated_at = updated_at - 2600000000 WHERE key = 'old'",
    );
    restore_link(&node.api_client(), "old").expect_status(404);
    node.stop();
    node.restart();
    wait_until("the expired link is removed", || {
        query_integer(backend, &node, "SELECT count(*) FROM carom.deleted_links") == 1
    });
    assert_eq!(
        join_field(&get_audit_log(&node.api_client(), ""), "subject"),
        "new"
    );
    restore_link(&node.api_client(), "new").expect_status(200);
}
