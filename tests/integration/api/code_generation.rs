//! Generated codes never collide, and nodes agree on the database schema version.

use std::collections::HashSet;
use std::thread;

use carom::model::permutation::Permutation;
use serde_json::json;

use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_for_value};

on_both_backends!(ids_are_skipped_and_never_reused, newer_schema_is_rejected);

/// Returns the first 5,000 codes of the only process that has used the database, in id order.
pub fn list_codes_in_id_order(backend: &Backend, node: &Node) -> Vec<String> {
    let secret_sql = "SELECT secret FROM carom.installation";
    let start_sql = "SELECT min(first_number) FROM carom.code_ranges";
    let (secret, first_number): (Vec<u8>, i64) = wait_for_value("the first block of ids", || {
        let (secret, first_number): (_, Option<_>) = match get_stores(backend) {
            Some((postgres, _)) => (
                postgres.query_value(secret_sql),
                postgres.query_value(start_sql),
            ),
            None => {
                let sqlite = open_sqlite(node);
                let secret = sqlite.query_row(secret_sql, [], |row| row.get(0)).unwrap();
                (
                    secret,
                    sqlite.query_row(start_sql, [], |row| row.get(0)).unwrap(),
                )
            }
        };
        Some((secret, first_number?))
    });
    let permutation = Permutation::new(secret.try_into().unwrap());
    (first_number as u64..)
        .take(5_000)
        .map(|number| permutation.encode(number))
        .collect()
}

fn ids_are_skipped_and_never_reused(backend: &Backend) {
    let mut node = backend.start_node();
    let codes = list_codes_in_id_order(backend, &node);
    let find_id = |code: String| {
        codes
            .iter()
            .position(|candidate| *candidate == code)
            .unwrap()
    };
    let first_id = find_id(node.create_link(&make_target("first")));

    // The alias consumes one id, and its text equals the code of the following id.
    let reserved_code = &codes[first_id + 2];
    create_alias(&node, reserved_code);
    assert_eq!(
        find_id(node.create_link(&make_target("collision"))),
        first_id + 3
    );
    assert_redirects_to(&node, reserved_code, &make_target(reserved_code));
    assert_redirects_to(&node, &codes[first_id + 3], &make_target("collision"));

    node.kill();
    node.restart();
    let next_code = node.create_link(&make_target("restarted"));
    assert!(!codes.contains(&next_code), "{next_code}");
}

#[test]
fn concurrently_started_nodes_migrate_once_and_generate_distinct_codes() {
    let backend = Backend::start_fleet();
    let run_node = || {
        let node = backend.start_node();
        let make_rows = || (0..100).map(|index| json!({ "url": make_target(index) }));
        let links = (0..8).flat_map(|_| create_batch(&node, make_rows()));
        let codes = Vec::from_iter(links.map(|link| get_code(&link)));
        assert!(node.get_metric("carom_id_blocks_total") > 1.0);
        // A collision with another node's code would have caused a retry and an extra commit.
        assert_eq!(node.get_metric("carom_create_commits_total"), 8.0);
        codes
    };
    let codes = thread::scope(|scope| {
        let nodes = [(); 3].map(|()| scope.spawn(run_node));
        nodes.map(|node| node.join().unwrap()).concat()
    });
    assert_eq!(HashSet::<&String>::from_iter(&codes).len(), 2_400);
    let (postgres, _) = get_stores(&backend).unwrap();
    let installation_count: i64 = postgres.query_value("SELECT count(*) FROM carom.installation");
    assert_eq!(installation_count, 1);
}

fn newer_schema_is_rejected(backend: &Backend) {
    let mut node = backend.start_node();
    node.stop();
    let sql = "INSERT INTO carom.migrations VALUES (999)";
    match get_stores(backend) {
        Some((postgres, _)) => postgres.execute(sql),
        None => open_sqlite(&node).execute_batch(sql).unwrap(),
    }
    let flags = ["--data-dir", node.data_dir().to_str().unwrap()];
    let last_log_line = backend
        .node_builder()
        .args(flags)
        .expect_start_failure()
        .pop()
        .unwrap()
        .raw;
    assert!(
        last_log_line.contains("999") && last_log_line.contains("newer"),
        "{last_log_line}"
    );
}
