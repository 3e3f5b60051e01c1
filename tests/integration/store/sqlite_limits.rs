//! The bounds on SQLite's write-ahead log and on the duration of a statement.

use std::sync::mpsc::{self, TrySendError};
use std::{fs, thread};

use serde_json::json;

use super::issue_key;
use crate::support::helpers::{URLS_PATH, create_batch, make_target, open_sqlite};
use crate::support::{Node, wait_until};

#[test]
fn wal_is_bounded_under_overlapping_searches() {
    let node = Node::start();
    let padding = "a".repeat(8_000);
    let make_row = |index| json!({ "url": make_target(format!("{index}/{padding}")) });
    create_batch(&node, (0..100).map(make_row));
    // With this trigger, each create writes 2 MiB to the WAL.
    let sql = "CREATE TABLE carom.padding (id INTEGER PRIMARY KEY, bytes BLOB); \
               CREATE TRIGGER carom.pad AFTER INSERT ON links \
               BEGIN REPLACE INTO padding VALUES (1, randomblob(2 << 20)); END";
    open_sqlite(&node).execute_batch(sql).unwrap();
    // A term that almost matches at every position makes the search slow.
    let search_path = format!("{URLS_PATH}?q={}b", &padding[..10]);
    thread::scope(|scope| {
        // One create per search bounds what is written during a search, at any machine speed.
        let (sender, finished_searches) = mpsc::sync_channel(0);
        for _ in 0..8 {
            let (api, sender, search_path) = (node.api_client(), sender.clone(), &search_path);
            scope.spawn(move || {
                while !matches!(
                    sender.try_send(api.get(search_path).status),
                    Err(TrySendError::Disconnected(_))
                ) {}
            });
        }
        for (index, status) in finished_searches.into_iter().take(55).enumerate() {
            assert_eq!(status, 200);
            let link = json!({ "url": make_target(index) });
            wait_until("a create succeeds", || {
                node.api_client().post(URLS_PATH, &link).status < 300
            });
            let wal = fs::metadata(node.data_dir().join("carom.db-wal")).unwrap();
            assert!(wal.len() < 90 << 20, "the WAL has {} bytes", wal.len());
        }
    });
}

#[test]
fn statement_that_exceeds_its_timeout_is_interrupted() {
    let node = Node::start();
    let key = issue_key(&node, "acme", "write");
    let sql = "CREATE TRIGGER carom.loop_forever AFTER INSERT ON links WHEN new.owner = 'acme' \
               BEGIN SELECT count(*) FROM (WITH RECURSIVE numbers(number) AS \
               (SELECT 1 UNION ALL SELECT number FROM numbers) SELECT * FROM numbers); END";
    open_sqlite(&node).execute_batch(sql).unwrap();
    let link = json!({ "url": make_target("page") });
    let api = node.anonymous_client().with_api_key(&key);
    api.post(URLS_PATH, &link).expect_status(503);
    wait_until("the writer connection is available", || {
        node.api_client().post(URLS_PATH, &link).status < 300
    });
}
