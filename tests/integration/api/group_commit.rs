//! Group commit of edits and deletes, and the single statement that creates links with aliases.

use std::collections::HashSet;
use std::thread;

use serde_json::{Value, json};

use crate::support::helpers::{
    assert_redirects_to, create_batch, get_stores, make_link_path, make_target, open_sqlite,
    query_integer, send_concurrently,
};
use crate::support::{Backend, FaultAction, FaultProxy, Node, Postgres};

crate::on_both_backends!(
    edits_and_deletes_share_commits_and_fail_individually,
    edits_of_one_link_share_commits_and_are_all_applied,
    conflicting_aliases_do_not_fail_their_batch,
);

fn create_numbered_links(node: &Node, link_count: usize) {
    let build_link = |index| json!({ "url": make_target(index), "alias": format!("n{index}") });
    create_batch(node, (0..link_count).map(build_link));
}

fn build_edit(code: &str, fields: Value) -> (&'static str, String, Value) {
    ("PATCH", make_link_path(code), fields)
}

fn edits_and_deletes_share_commits_and_fail_individually(backend: &Backend) {
    let mut nodes = [backend.node_builder().expect_error("unlucky").start()];
    create_numbered_links(&nodes[0], 100);
    let condition = "FOR EACH ROW WHEN (NEW.key = 'n12')";
    match get_stores(backend) {
        Some((postgres, _)) => postgres.execute(&format!(
            "CREATE FUNCTION reject() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'unlucky'; END $$;
             CREATE TRIGGER reject BEFORE UPDATE ON carom.links {condition} EXECUTE FUNCTION reject()"
        )),
        None => (open_sqlite(&nodes[0]).execute_batch(&format!(
            "CREATE TRIGGER carom.reject BEFORE UPDATE ON links {condition}
             BEGIN SELECT RAISE(ABORT, 'unlucky'); END"
        )))
        .unwrap(),
    }
    let new_target = |index| make_target(format!("new/{index}"));
    let requests = Vec::from_iter((0..100).map(|index| match index {
        10 => build_edit("n10", json!({ "url": new_target(10), "maxClicks": 0 })),
        14 => build_edit("missing", json!({ "url": new_target(14) })),
        _ if index % 2 == 1 => ("DELETE", make_link_path(&format!("n{index}")), json!({})),
        _ => build_edit(&format!("n{index}"), json!({ "url": new_target(index) })),
    }));
    let responses = send_concurrently(&mut nodes, &requests);
    for (index, (status, _)) in responses.into_iter().enumerate() {
        let code = format!("n{index}");
        let (expected_status, expected_target) = match index {
            10 => (400, Some(make_target(index))),
            12 => (500, Some(make_target(index))),
            14 => (404, Some(make_target(index))),
            _ if index % 2 == 1 => (204, None),
            _ => (200, Some(new_target(index))),
        };
        assert_eq!(status, expected_status, "{code}");
        match expected_target {
            Some(target) => assert_redirects_to(&nodes[0], &code, &target),
            None => assert_eq!(nodes[0].get(&format!("/{code}")).status, 410),
        }
    }
    let commit_count = nodes[0].get_metric("carom_update_commits_total");
    assert!(commit_count <= 50.0, "{commit_count} commits");
}

fn edits_of_one_link_share_commits_and_are_all_applied(backend: &Backend) {
    let mut nodes = [backend.start_node()];
    create_numbered_links(&nodes[0], 1);
    let requests = Vec::from_iter((0..100).map(|index| match index {
        40 => build_edit("n0", json!({ "tags": ["kept"] })),
        _ => build_edit("n0", json!({ "url": make_target(index) })),
    }));
    let responses = send_concurrently(&mut nodes, &requests);
    for (index, (status, link)) in responses.iter().enumerate() {
        assert_eq!(*status, 200);
        assert!(index == 40 || link["url"] == make_target(index), "{link}");
    }
    let link = nodes[0].api_client().get(&make_link_path("n0")).json();
    assert_eq!(link["tags"], json!(["kept"]));
    assert_redirects_to(&nodes[0], "n0", link["url"].as_str().unwrap());
    let commit_count = nodes[0].get_metric("carom_update_commits_total");
    assert!(commit_count <= 50.0, "{commit_count} commits");
}

fn conflicting_aliases_do_not_fail_their_batch(backend: &Backend) {
    let node = backend.start_node();
    create_numbered_links(&node, 2);
    node.api_client().delete(&make_link_path("n1"));
    let other_link = json!({ "url": make_target(0), "alias": "sale", "ignoreCase": true });
    crate::support::create_client(&node, "other", "write").create_link_with(&other_link);
    let tags = ["a", "quo\"te\\ü"];
    for (aliases, expected_statuses) in [
        (["n0", "n1", "x", "x"], json!([409, null, null, 409])),
        (["Sale", "y", "sale.", "z"], json!([409, null, 409, null])),
    ] {
        let build_link = |alias| json!({ "url": make_target(alias), "alias": alias, "tags": tags });
        let results = create_batch(&node, aliases.map(build_link));
        let statuses = results
            .iter()
            .map(|result| result.get("detail").map(|_| &result["status"]));
        assert_eq!(json!(Vec::from_iter(statuses)), expected_statuses);
    }
    for alias in ["n1", "x", "y", "z"] {
        assert_redirects_to(&node, alias, &make_target(alias));
    }
    for tag in tags {
        let sql = format!("SELECT count(*) FROM carom.link_tags WHERE tag = '{tag}'");
        assert_eq!(query_integer(backend, &node, &sql), 4);
    }
}

#[test]
fn locked_link_delays_no_other_edit() {
    let postgres = Postgres::start();
    let mut nodes = [Node::builder()
        .args(["--database", &postgres.url()])
        .start()];
    create_numbered_links(&nodes[0], 20);
    let mut connection = postgres.connect_as_superuser();
    let lock_sql = "BEGIN; SELECT 1 FROM carom.links WHERE key = 'n7' FOR UPDATE";
    connection.batch_execute(lock_sql).unwrap();
    let build_request = |index| build_edit(&format!("n{index}"), json!({ "title": "edited" }));
    let requests = Vec::from_iter((0..20).map(build_request));
    thread::scope(|scope| {
        let responses = scope.spawn(|| send_concurrently(&mut nodes, &requests));
        crate::support::wait_until("the unlocked links are edited", || {
            postgres.query_value::<i64>("SELECT count(title) FROM carom.links") == 19
        });
        connection.batch_execute("COMMIT").unwrap();
        let statuses = responses
            .join()
            .unwrap()
            .into_iter()
            .map(|(status, _)| status);
        assert_eq!(HashSet::from_iter(statuses), HashSet::<_>::from([200]));
    });
}

#[test]
fn alias_with_tag_is_one_statement_and_survives_lost_response() {
    let postgres = Postgres::start();
    let proxy = FaultProxy::start(postgres.address());
    let database_url = postgres.url_via(&[proxy.address()]);
    let node = Node::builder().args(["--database", &database_url]).start();
    let link = json!({ "url": make_target(0), "alias": "long-alias", "tags": ["a"] });
    let trigger = proxy.inject_once("INSERT INTO carom.links", FaultAction::DropResponse);
    let status = node.api_client().post("/api/v1/urls", &link).status;
    trigger.wait_until_fired();
    // A slow machine may miss the window for the node's internal retry.
    assert!(matches!(status, 201 | 503), "{status}");
    assert_redirects_to(&node, "long-alias", &make_target(0));
    let count_rows =
        |source| postgres.query_value::<i64>(&format!("SELECT count(*) FROM carom.{source}"));
    assert_eq!(count_rows("link_tags"), 1);
    assert_eq!(count_rows("changes WHERE keys = 'long-alias'"), 1);
    assert_eq!(count_rows("changes WHERE keys = '?unlogged'"), 0);
}
