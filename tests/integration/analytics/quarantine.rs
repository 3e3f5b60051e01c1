//! Click batches that are undecodable, dated in the future, or older than the deduplication horizon,
//! and totals pages and segments that are undecodable.

use carom::clicks::batch::BatchWriter;
use carom::clicks::client_info::UserAgentClassifier;
use carom::clicks::{Click, ClickChunk};
use carom::model::Millis;

use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

on_both_backends!(
    undecodable_batches_are_quarantined_and_others_counted,
    undecodable_totals_page_is_rebuilt,
    undecodable_segment_does_not_block_compaction,
    future_click_time_is_clamped,
    idle_runs_are_pruned_and_their_batches_never_counted_again
);

const DAY_MS: Millis = 86_400_000;
const QUARANTINE_COUNT_SQL: &str = "SELECT count(*) FROM carom.click_quarantine";

fn start_node_with_link(backend: &Backend) -> Node {
    let node = backend
        .node_builder()
        .expect_error("click_quarantine")
        .start();
    create_alias(&node, "a");
    node
}

/// Encodes one click on the node's only link, `offset_days` from now.
fn encode_batch(backend: &Backend, node: &Node, offset_days: i64) -> Vec<u8> {
    let link_id = query_integer(backend, node, "SELECT id FROM carom.links");
    let agent = UserAgentClassifier::new().classify_user_agent(b"");
    let (mut chunk, mut writer) = (ClickChunk::default(), BatchWriter::new(true));
    chunk.push(Click::new(link_id, agent, None), b"");
    writer.add_clicks(&chunk);
    writer
        .finish(jiff::Timestamp::now().as_millisecond() + offset_days * DAY_MS)
        .counts
}

fn insert_batch(backend: &Backend, node: &Node, batch: &[u8]) {
    let literal = match backend {
        Backend::Sqlite => format!("x'{}'", hex::encode(batch)),
        Backend::Fleet(_) => format!("'\\x{}'", hex::encode(batch)),
    };
    let sql = format!("INSERT INTO carom.click_batches (data) VALUES ({literal})");
    execute_sql(backend, node, &sql);
}

fn undecodable_batches_are_quarantined_and_others_counted(backend: &Backend) {
    let node = start_node_with_link(backend);
    // Its first entry is valid, and must not be counted.
    let truncated_batch = [encode_batch(backend, &node, 0), vec![0x80]].concat();
    insert_batch(backend, &node, b"unknown version");
    insert_batch(backend, &node, &truncated_batch);
    node.get("/a").expect_status(302);
    wait_until("both batches are counted in the metric", || {
        node.get_metric("carom_click_batches_quarantined_total") == 2.0
    });
    wait_for_clicks(&node, "a", 1);
    node.wait_for_log("undecodable");
    let sql = "SELECT CAST(sum(length(data)) AS bigint) FROM carom.click_quarantine";
    assert_eq!(
        query_integer(backend, &node, sql),
        15 + truncated_batch.len() as i64
    );
}

fn undecodable_totals_page_is_rebuilt(backend: &Backend) {
    let node = start_node_with_link(backend);
    for offset_days in [-3, -2, 0] {
        insert_batch(backend, &node, &encode_batch(backend, &node, offset_days));
    }
    wait_for_clicks(&node, "a", 3);
    let sql = "UPDATE carom.click_pages SET data = substr(data, 1, 3)";
    execute_sql(backend, &node, sql);
    for path in ["/api/v1/urls/a/stats", "/api/v1/stats"] {
        let response = node.api_client().get(path).expect_status(200);
        assert_eq!(response.json()["clicks"], 3, "{path}");
    }

    node.get("/a").expect_status(302);
    wait_for_clicks(&node, "a", 4);
    let sql = "SELECT count(*) FROM carom.click_pages WHERE length(data) = 3";
    assert_eq!(query_integer(backend, &node, sql), 0);
}

fn undecodable_segment_does_not_block_compaction(backend: &Backend) {
    let node = start_node_with_link(backend);
    node.get("/a").expect_status(302);
    wait_for_clicks(&node, "a", 1);
    // Enough truncated copies of each segment to make its partition due.
    let sql = "WITH RECURSIVE copies (copy_id) AS \
               (SELECT 1 UNION ALL SELECT copy_id + 1 FROM copies WHERE copy_id < 16) \
               INSERT INTO carom.click_history (shelf, subject, level, id, first_slot, last_slot, clicks, data) \
               SELECT shelf, subject, level, copy_id, first_slot, last_slot, 0, substr(data, 1, 1) \
               FROM carom.click_history, copies";
    execute_sql(backend, &node, sql);
    let corrupt_count_sql = "SELECT count(*) FROM carom.click_history WHERE length(data) = 1";
    node.get("/a").expect_status(302);
    wait_until("the corrupt segments are removed", || {
        query_integer(backend, &node, corrupt_count_sql) == 0
    });
    assert!(query_integer(backend, &node, QUARANTINE_COUNT_SQL) >= 16);
    wait_for_clicks(&node, "a", 2);
}

fn future_click_time_is_clamped(backend: &Backend) {
    let node = start_node_with_link(backend);
    insert_batch(backend, &node, &encode_batch(backend, &node, 730));
    wait_for_clicks(&node, "a", 1);
    let list = node.api_client().get(URLS_PATH).json();
    let last_click_at: jiff::Timestamp = list["urls"][0]["lastClickAt"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(last_click_at <= jiff::Timestamp::now(), "{last_click_at}");
}

fn idle_runs_are_pruned_and_their_batches_never_counted_again(backend: &Backend) {
    let mut node = start_node_with_link(backend);
    let old_batch = encode_batch(backend, &node, -101);
    insert_batch(backend, &node, &old_batch);
    wait_for_clicks(&node, "a", 1);
    // Run 1 is idle, run 2 has uploaded since it was observed, and run 3 was never observed.
    let observed_at = jiff::Timestamp::now().as_millisecond() - 100 * DAY_MS;
    let sql = format!(
        "INSERT INTO carom.click_runs (run, shipped, observed_sequence, observed_at) \
         VALUES (1, 5, 5, {observed_at}), (2, 6, 5, {observed_at}), (3, 5, NULL, NULL)"
    );
    execute_sql(backend, &node, &sql);
    node.restart();
    let sql = "SELECT count(*) FROM carom.click_runs WHERE run = 1 OR observed_sequence IS NULL";
    wait_until("run 1 is pruned", || {
        query_integer(backend, &node, sql) == 0
    });
    let sql = "SELECT count(*) FROM carom.click_runs";
    assert_eq!(query_integer(backend, &node, sql), 2);

    insert_batch(backend, &node, &old_batch);
    insert_batch(backend, &node, &encode_batch(backend, &node, -99));
    node.wait_for_log("possible duplicate");
    wait_for_clicks(&node, "a", 2);
    assert_eq!(query_integer(backend, &node, QUARANTINE_COUNT_SQL), 1);
}
