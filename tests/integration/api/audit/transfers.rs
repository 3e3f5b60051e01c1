//! Transferring a link to another owner.

use super::*;
use crate::support::Backend;
use crate::support::analytics::wait_for_analytics;
use crate::support::helpers::{URLS_PATH, assert_problem};

crate::on_both_backends!(transfer_moves_link_and_clicks_but_not_history);

fn transfer_moves_link_and_clicks_but_not_history(backend: &Backend) {
    let node = backend.start_node();
    let api = node.api_client();
    let [alice, bob] = ["alice", "bob"].map(|owner| create_named_client(&node, owner));
    let idempotent_alice = alice.with_header("Idempotency-Key", "1");
    create_aliased_link(&idempotent_alice, "sale");
    edit_link(&alice, "sale", json!({ "title": "confidential" }));
    node.get("/sale");
    wait_for_analytics(&alice, "/api/v1/analytics", 1);
    let (path, transfer) = (
        make_link_path("sale"),
        json!({ "owner": "bob", "title": "public" }),
    );
    alice.patch(&path, &transfer).expect_status(403);
    assert_problem(
        api.patch(&path, &json!({ "owner": " " })),
        400,
        Some("owner"),
    );
    assert_eq!(edit_link(&api, "sale", transfer)["owner"], "bob");
    edit_link(&bob, "sale", json!({ "title": "private" }));

    let link_counts =
        [&alice, &bob].map(|client| client.get("/api/v1/stats?tag=spring").json()["links"].clone());
    assert_eq!(json!(link_counts), json!([0, 1]));
    assert_eq!(api.get("/api/v1/owners/alice").json()["links"], 0);
    wait_for_analytics(&bob, "/api/v1/analytics", 1);
    wait_for_analytics(&alice, "/api/v1/analytics", 0);
    let history = get_history(&bob, "sale");
    assert_eq!(join_field(&history, "action"), "link.edit link.transfer");
    assert!(
        !json!([history, get_audit_log(&bob, "")])
            .to_string()
            .contains("confidential")
    );
    assert!(
        !json!(get_audit_log(&alice, ""))
            .to_string()
            .contains("private")
    );
    alice
        .get(&make_link_path("sale/history"))
        .expect_status(404);
    let original_request =
        json!({ "url": make_target("sale"), "alias": "sale", "tags": ["spring"] });
    idempotent_alice
        .post(URLS_PATH, &original_request)
        .expect_status(409);
    assert_eq!(
        join_field(&get_history(&api, "sale"), "actor"),
        "bob-key --api-key --api-key alice-key alice-key"
    );
    revert_edit(&bob, "sale", 2).expect_status(404);
    revert_edit(&bob, "sale", 3).expect_status(403);

    let set_quota = |max_links: i64| {
        api.send_json(
            "PUT",
            "/api/v1/plans/default",
            &json!({ "maxLinks": max_links }),
        )
        .unwrap()
        .expect_status(200)
    };
    set_quota(0);
    revert_edit(&api, "sale", 3).expect_status(403);
    set_quota(1);
    assert_eq!(revert_edit(&api, "sale", 3).json()["owner"], "alice");
}

/// Asserts that `send_request`, as the owner of the link `sale`, does not change that link if it is
/// transferred between the request's read and its row lock.
fn assert_concurrent_transfer_protects_link(send_request: fn(&HttpClient) -> HttpResponse) {
    let backend = Backend::start_fleet();
    let (postgres, _) = crate::support::helpers::get_stores(&backend).unwrap();
    let node = backend.start_node();
    let alice = create_named_client(&node, "alice");
    create_aliased_link(&alice, "sale");
    let mut connection = postgres.connect_as_superuser();
    connection
        .batch_execute("BEGIN; UPDATE carom.links SET owner = 'bob' WHERE key = 'sale'")
        .unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| send_request(&alice).expect_status(200));
        crate::support::wait_until("the request blocks", || {
            postgres.query_value::<i64>("SELECT count(*) FROM pg_locks WHERE NOT granted") > 0
        });
        connection.batch_execute("COMMIT").unwrap();
    });
    let response = node.api_client().get(&make_link_path("sale"));
    assert_eq!(
        response.expect_status(200).json()["url"],
        make_target("sale")
    );
}

#[test]
fn import_does_not_overwrite_concurrently_transferred_link() {
    assert_concurrent_transfer_protects_link(|client| {
        let file = b"code,url\nsale,https://example.com/imported\n";
        (client.send_request("POST", "/api/v1/import?overwrite=true", Some(file))).unwrap()
    });
}

#[test]
fn delete_by_tag_skips_concurrently_transferred_link() {
    assert_concurrent_transfer_protects_link(|client| client.delete("/api/v1/urls?tag=spring"));
}
