//! Restoring and purging deleted links, reverting edits, and the reports that outlive both.

use super::*;
use crate::support::analytics::wait_for_analytics;
use crate::support::helpers::{
    URLS_PATH, assert_redirects_to, get_stats, query_integer, start_nodes, wait_for_clicks,
};
use crate::support::{Backend, wait_until};

crate::on_both_backends!(
    deleted_link_is_listed_and_restored_with_its_clicks,
    deleted_link_survives_reuse_of_its_code,
    purge_erases_link_and_historical_values,
    purge_keeps_entries_of_previous_owner,
    history_revert_and_restore_include_expired_url,
    restore_and_revert_obey_blocks_and_quotas,
    revert_restores_only_fields_of_its_revision,
    report_keeps_its_target_and_survives_recreation,
);

#[track_caller]
fn list_deleted_codes(client: &HttpClient, filter: &str) -> String {
    let path = format!("{URLS_PATH}?state=deleted&limit=1&{filter}");
    join_field(&crate::api::fetch_all_pages(client, &path, "urls"), "code")
}

#[track_caller]
fn put_json(node: &Node, path: &str, body: Value) {
    crate::api::put_json(&node.api_client(), &format!("/api/v1/{path}"), &body).expect_status(200);
}

fn deleted_link_is_listed_and_restored_with_its_clicks(backend: &Backend) {
    let nodes = start_nodes(backend);
    let [alice, bob] = ["alice", "bob"].map(|owner| create_named_client(&nodes[0], owner));
    create_aliased_link(&alice, "sale");
    alice.create_link_with(&json!({ "url": "https://other.example/", "alias": "other" }));
    let mut link = edit_link(
        &alice,
        "sale",
        json!({ "title": "Spring sale", "ignoreCase": true }),
    );
    nodes[0].get("/sale");
    wait_for_analytics(&alice, "/api/v1/analytics?tag=spring", 1);
    delete_link(&alice, "other");
    delete_link(&alice, "sale");
    wait_for_analytics(&alice, "/api/v1/analytics", 0);
    assert_eq!(list_deleted_codes(&alice, ""), "sale other");
    for filter in ["tag=spring", "q=SPRING", "prefix=sa", "host=example.com"] {
        assert_eq!(list_deleted_codes(&alice, filter), "sale");
    }
    assert_eq!(list_deleted_codes(&bob, ""), "");
    restore_link(&bob, "sale").expect_status(404);
    bob.delete(&make_link_path("sale?purge=true"))
        .expect_status(404);
    let last_node = nodes.last().unwrap();
    wait_until("the link is gone", || last_node.get("/sale").status == 410);

    let restored_link = restore_link(&alice, "sale").expect_status(200).json();
    link["updatedAt"] = restored_link["updatedAt"].clone();
    assert_eq!(restored_link, link);
    restore_link(&alice, "sale").expect_status(404);
    assert_eq!(get_stats(&nodes[0], "sale")["clicks"], 1);
    wait_for_analytics(&alice, &make_link_path("sale/analytics"), 1);
    wait_for_analytics(&alice, "/api/v1/analytics?tag=spring", 1);
    wait_until("the link redirects", || {
        last_node.get("/SALE").status == 302
    });
    assert_eq!(list_deleted_codes(&alice, ""), "other");
    assert_eq!(
        nodes[0].api_client().get("/api/v1/owners/alice").json()["links"],
        1
    );
}

fn deleted_link_survives_reuse_of_its_code(backend: &Backend) {
    let node = backend.start_node();
    let api = node.api_client();
    create_aliased_link(&api, "sale");
    delete_link(&api, "sale");
    api.create_link_with(&json!({ "url": make_target("second"), "alias": "sale" }));
    restore_link(&api, "sale").expect_status(409);
    assert_eq!(list_deleted_codes(&api, ""), "");
    edit_link(&api, "sale", json!({ "alias": "moved" }));
    restore_link(&api, "sale").expect_status(200);
    assert_redirects_to(&node, "sale", &make_target("sale"));
    assert_redirects_to(&node, "moved", &make_target("second"));
}

fn purge_erases_link_and_historical_values(backend: &Backend) {
    let node = backend.start_node();
    let api = node.api_client();
    for code in ["active", "deleted"] {
        create_aliased_link(&api, code);
        edit_link(&api, code, json!({ "url": make_target("leaked") }));
        node.get(&format!("/{code}"));
        wait_for_clicks(&node, code, 1);
    }
    delete_link(&api, "deleted");
    for code in ["active", "deleted"] {
        let purge_path = make_link_path(&format!("{code}?purge=true"));
        api.delete(&purge_path).expect_status(204);
        api.delete(&purge_path).expect_status(404);
        restore_link(&api, code).expect_status(404);
        assert_eq!(node.get(&format!("/{code}")).status, 410);
        let entries = get_audit_log(&api, &format!("subject={code}"));
        assert_eq!(
            join_field(&entries, "action"),
            "link.purge link.delete link.edit"
        );
        assert!(!json!(entries).to_string().contains("example.com"));
    }
    assert_eq!(
        query_integer(backend, &node, "SELECT count(*) FROM carom.deleted_links"),
        0
    );
}

fn purge_keeps_entries_of_previous_owner(backend: &Backend) {
    let node = backend.start_node();
    let [alice, bob] = ["alice", "bob"].map(|owner| create_named_client(&node, owner));
    create_aliased_link(&alice, "sale");
    edit_link(&alice, "sale", json!({ "title": "By Alice" }));
    edit_link(&node.api_client(), "sale", json!({ "owner": "bob" }));
    edit_link(&bob, "sale", json!({ "title": "By Bob" }));
    bob.delete(&make_link_path("sale?purge=true"))
        .expect_status(204);
    let get_new_values = |client| get_audit_log(client, "action=link.edit")[0]["new"].clone();
    assert_eq!(get_new_values(&alice), json!({ "title": "By Alice" }));
    assert_eq!(get_new_values(&bob), Value::Null);
}

fn history_revert_and_restore_include_expired_url(backend: &Backend) {
    let node = backend.start_node();
    let api = node.api_client();
    let [old_values, new_values] =
        ["old", "new"].map(|name| json!({ "expiredUrl": make_target(name) }));
    create_aliased_link(&api, "sale");
    edit_link(&api, "sale", old_values.clone());
    edit_link(&api, "sale", new_values.clone());
    let entry = &get_history(&api, "sale")[0];
    assert_eq!([&entry["old"], &entry["new"]], [&old_values, &new_values]);
    revert_edit(&api, "sale", 2).expect_status(200);
    delete_link(&api, "sale");
    let restored_link = restore_link(&api, "sale").expect_status(200).json();
    assert_eq!(restored_link["expiredUrl"], old_values["expiredUrl"]);
}

fn restore_and_revert_obey_blocks_and_quotas(backend: &Backend) {
    let node = backend.start_node();
    let alice = create_named_client(&node, "alice");
    for alias in ["deleted", "edited", "blocked"] {
        alice.create_link_with(&json!({ "url": "https://bad.example/", "alias": alias }));
    }
    delete_link(&alice, "deleted");
    edit_link(&alice, "edited", json!({ "url": make_target("good") }));
    edit_link(&alice, "blocked", json!({ "url": make_target("good") }));
    put_json(&node, "urls/blocked/block", json!({ "reason": "phishing" }));
    revert_edit(&alice, "blocked", 1).expect_status(409);
    revert_edit(&alice, "blocked", 2).expect_status(409);
    delete_link(&alice, "blocked");
    put_json(&node, "blocked-domains/bad.example", json!({}));

    revert_edit(&alice, "edited", 1).expect_status(400);
    put_json(&node, "plans/default", json!({ "maxLinks": 1 }));
    restore_link(&alice, "deleted").expect_status(403);
    put_json(&node, "plans/default", json!({ "maxLinks": 3 }));
    for code in ["deleted", "blocked"] {
        assert!(restore_link(&alice, code).expect_status(200).json()["blocked"].is_string());
        assert_eq!(node.get(&format!("/{code}")).location(), None);
    }
    let blocked_links = alice.get(&format!("{URLS_PATH}?state=blocked")).json();
    assert_eq!(blocked_links["urls"].as_array().unwrap().len(), 2);
}

fn revert_restores_only_fields_of_its_revision(backend: &Backend) {
    let node = backend.start_node();
    let api = node.api_client();
    let mut link = api.post(URLS_PATH, &json!({
        "url": make_target(0), "alias": "sale", "expiresAt": "2100-01-01T00:00:00Z", "maxClicks": 5,
        "rules": [{ "devices": ["mobile"], "url": make_target("mobile") }],
    })).expect_status(201).json();
    edit_link(
        &api,
        "sale",
        json!({
            "url": make_target(1), "alias": "moved", "expiresAt": null, "maxClicks": null, "rules": null,
            "status": 301, "tags": ["a"], "disabled": true, "password": "secret", "forwardPath": true,
        }),
    );
    edit_link(&api, "moved", json!({ "title": "Kept" }));
    let reverted_link = revert_edit(&api, "moved", 1).expect_status(200).json();
    (link["title"], link["updatedAt"]) = ("Kept".into(), reverted_link["updatedAt"].clone());
    assert_eq!(reverted_link, link);
    // That would need the password.
    revert_edit(&api, "sale", 3).expect_status(409);
    revert_edit(&api, "sale", 9).expect_status(404);
}

fn report_keeps_its_target_and_survives_recreation(backend: &Backend) {
    let node = backend.start_node();
    let (api, alice) = (node.api_client(), create_named_client(&node, "alice"));
    create_aliased_link(&alice, "prize");
    crate::safety::previews::submit_report(&node.public_client(), "prize", "category=phishing")
        .expect_status(200);
    let get_reported_urls = || {
        let flags = api
            .get(&make_link_path("prize/flags"))
            .expect_status(200)
            .json();
        join_field(flags["flags"].as_array().unwrap(), "url")
    };
    edit_link(&alice, "prize", json!({ "url": make_target("harmless") }));
    alice
        .delete(&make_link_path("prize?purge=true"))
        .expect_status(204);
    assert_eq!(get_reported_urls(), make_target("prize"));
    alice.create_link_with(&json!({ "url": make_target("again"), "alias": "prize" }));
    assert_eq!(get_reported_urls(), make_target("prize"));

    delete_link(&alice, "prize");
    create_aliased_link(&alice, "other");
    edit_link(&alice, "other", json!({ "alias": "prize" }));
    assert_eq!(get_reported_urls(), make_target("prize"));
    assert_eq!(
        api.get(&format!("{URLS_PATH}?state=reported")).json()["urls"][0]["code"],
        "prize"
    );
    api.delete(&make_link_path("prize/reports"))
        .expect_status(204);
    assert_eq!(get_reported_urls(), "");
    assert!(get_audit_log(&alice, "action=reports").is_empty());
    assert_eq!(get_audit_log(&api, "action=reports").len(), 1);
}
