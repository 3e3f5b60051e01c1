//! The life cycle of a map through the API.

use std::thread;

use serde_json::json;

use super::*;
use crate::support::helpers::*;
use crate::support::{Backend, create_client};

on_both_backends!(
    map_is_applied_rolled_back_and_removed,
    invalid_rules_reject_the_file_unless_skipped,
    concurrent_applies_are_serialized_and_old_versions_deleted,
    large_map_is_uploaded_paged_and_reloaded,
);

fn map_is_applied_rolled_back_and_removed(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (node, peer, admin) = (&nodes[0], nodes.last().unwrap(), nodes[0].api_client());
    let (map_path, rollback_path) = (make_map_path(HOST), make_map_path(HOST) + "/rollback");
    let first_file = "/a /one\n/b /two\n/robots.txt https://example.com/robots.txt\n";
    let second_file = "/c /three\n/a /changed\n/robots.txt https://example.com/robots.txt\n";

    let writer = create_client(node, "team", "write");
    assert_problem(put_map(&writer, HOST, "", first_file), 403, None);
    let dry_run = put_map(&admin, HOST, "&dryRun=true", first_file).json();
    assert_eq!(
        (&dry_run["outcome"], &dry_run["diff"]["added"]),
        (&json!("dryRun"), &json!(3))
    );
    assert_eq!(admin.get("/api/v1/domains").json()["domains"], json!([]));

    assert_eq!(
        apply_map(node, "OLD.example.org.", first_file)["version"],
        1
    );
    assert_eq!(get_location(node, HOST, "/a").as_deref(), Some("/one"));
    wait_for_location(peer, "/robots.txt", Some("https://example.com/robots.txt"));
    let unchanged = apply_map(node, HOST, &format!("# A comment.\n{first_file}"));
    assert_eq!(
        (&unchanged["outcome"], &unchanged["version"]),
        (&json!("unchanged"), &json!(1))
    );

    let entity_tag = admin.get(&map_path).header("etag").unwrap().to_owned();
    let conditional = admin.with_header("If-Match", &entity_tag);
    let diff = put_map(&conditional, HOST, "", second_file)
        .expect_status(200)
        .json()["diff"]
        .take();
    assert_eq!(
        [&diff["added"], &diff["changed"], &diff["removed"]],
        [1, 1, 1]
    );
    assert_eq!(diff["changes"][1]["old"]["target"], "/one");
    assert_problem(put_map(&conditional, HOST, "", first_file), 412, None);
    assert_problem(conditional.delete(&map_path), 412, None);
    wait_for_location(peer, "/a", Some("/changed"));
    assert_eq!(get_location(peer, HOST, "/b"), None);

    assert_eq!(admin.post(&rollback_path, &json!({})).json()["version"], 1);
    wait_for_location(peer, "/a", Some("/one"));
    assert_problem(admin.post(&rollback_path, &json!({})), 404, None);
    assert_problem(admin.post(&rollback_path, &json!({ "to": 3 })), 404, None);
    let versions = admin.get(&format!("{map_path}/versions")).json()["versions"].take();
    assert_eq!(
        [&versions[0]["isActive"], &versions[1]["isActive"]],
        [false, true]
    );

    admin.delete(&map_path).expect_status(204);
    wait_for_location(peer, "/a", None);
    assert_problem(admin.get(&map_path), 404, None);
    assert_problem(
        put_map(&admin.with_header("If-Match", "*"), HOST, "", first_file),
        412,
        None,
    );
    assert_eq!(admin.post(&rollback_path, &json!({})).json()["version"], 2);
    wait_for_location(peer, "/c", Some("/three"));

    admin
        .delete(&format!("/api/v1/domains/{HOST}"))
        .expect_status(204);
    assert_eq!(
        query_integer(backend, node, "SELECT count(*) FROM carom.map_chunks"),
        0
    );
}

fn invalid_rules_reject_the_file_unless_skipped(backend: &Backend) {
    let node = backend.start_node();
    let admin = node.api_client();
    let block_path = "/api/v1/blocked-domains/blocked.example.net";
    admin
        .send_json("PUT", block_path, &json!({}))
        .unwrap()
        .expect_status(200);
    apply_map(&node, HOST, "/valid /before\n");
    let file = "/valid /after\n\
                /scheme ftp://example.com/file\n\
                /blocked/* https://blocked.example.net/:splat\n\
                /credentials https://user:secret@example.com/\n\
                /loop /loop 301!\n\
                /proxy /index.html 200\n\
                /chain /valid\n";

    assert_rejected(put_map(&admin, HOST, "", file), &[2, 3, 4, 5, 6], "scheme");
    assert_problem(
        put_map(&admin, HOST, "", "# No rules.\n"),
        400,
        Some("file"),
    );
    assert_problem(
        put_map(&admin, HOST, "&status=200", file),
        400,
        Some("status"),
    );
    assert_rejected(
        put_map(&admin, HOST, "&skipInvalid=true", "/loop /loop 301!\n"),
        &[1],
        "loop",
    );
    assert_eq!(
        get_location(&node, HOST, "/valid").as_deref(),
        Some("/before")
    );

    let report = put_map(&admin, HOST, "&skipInvalid=true", file)
        .expect_status(200)
        .json();
    assert_eq!(
        [
            &report["ruleCount"],
            &report["errorCount"],
            &report["warningCount"]
        ],
        [2, 5, 1]
    );
    assert_eq!(
        get_location(&node, HOST, "/valid").as_deref(),
        Some("/after")
    );
    assert_eq!(get_location(&node, HOST, "/scheme"), None);

    // Only the other domain's rule has the path that loops.
    let other_host = "new.example.org";
    apply_map(&node, other_host, &format!("/moved https://{HOST}/moved\n"));
    let file = format!("/valid /after\n/* https://{other_host}/:splat\n");
    assert_rejected(put_map(&admin, HOST, "", &file), &[2], "loop");
    apply_map(&node, HOST, &format!("/moved https://example.com/\n{file}"));
}

fn concurrent_applies_are_serialized_and_old_versions_deleted(backend: &Backend) {
    let nodes = start_nodes(backend);
    let count_rows = |table| {
        query_integer(
            backend,
            &nodes[0],
            &format!("SELECT count(*) FROM carom.{table}"),
        )
    };
    let clients = [&nodes[0], nodes.last().unwrap()].map(Node::api_client);
    for version in 0..22 {
        let mut statuses = thread::scope(|scope| {
            let threads = [0, 1].map(|index| {
                let client = clients[index].with_header("If-Match", &format!("\"{version}\""));
                scope.spawn(move || {
                    put_map(&client, HOST, "", &format!("/a /{version}/{index}\n")).status
                })
            });
            threads.map(|thread| thread.join().unwrap())
        });
        statuses.sort_unstable();
        assert_eq!(statuses, [200, 412]);
    }
    let list = clients[0].get(&(make_map_path(HOST) + "/versions")).json();
    assert_eq!(
        [
            &list["versions"][0]["version"],
            &list["versions"][19]["version"]
        ],
        [22, 3]
    );
    assert_eq!(
        [count_rows("map_versions"), count_rows("map_chunks")],
        [20, 20]
    );

    // What a process leaves if it crashes while it stores a version.
    let sql =
        "INSERT INTO carom.map_versions VALUES ('crashed.example.org', -8, 7, 'csv', 1, 0, NULL)";
    execute_sql(backend, &nodes[0], sql);
    apply_map(&nodes[0], HOST, "/a /last\n");
    assert_eq!(count_rows("map_versions"), 20);
}

fn large_map_is_uploaded_paged_and_reloaded(backend: &Backend) {
    let mut node = backend.start_node();
    let make_location = |index| format!("https://example.com/{index}/{}", "x".repeat(3_000));
    let file = String::from_iter(
        (0..3_000).map(|index| format!("/page-{index} {}\n", make_location(index))),
    );
    assert!(file.len() > 8 << 20);

    let diff = apply_map(&node, HOST, &file)["diff"].take();
    assert_eq!(diff["added"], 3_000);
    assert_eq!(diff["changes"].as_array().unwrap().len(), 100);
    node.restart();
    assert_eq!(
        get_location(&node, HOST, "/page-2999"),
        Some(make_location(2_999))
    );

    let (admin, path) = (
        node.api_client(),
        make_map_path(HOST) + "?q=PAGE-299&limit=10",
    );
    let first_page = admin.get(&path).json();
    assert_eq!(first_page["rules"][1]["source"], "/page-2990");
    let next_path = format!(
        "{path}&cursor={}",
        first_page["nextCursor"].as_str().unwrap()
    );
    let last_page = admin.get(&next_path).json();
    assert_eq!(
        (&last_page["rules"][0]["line"], &last_page["nextCursor"]),
        (&json!(3_000), &Value::Null)
    );
    apply_map(&node, HOST, "/a /b\n");
    assert_problem(admin.get(&next_path), 409, None);
}
