//! Access to the database: connection limits, fair queueing, restricted servers and SQLite's limits.

mod connection_limits;
mod fair_queueing;
mod prepared_statements;
mod sqlite_limits;
mod wal_functions;

use serde_json::json;

use crate::support::{Node, NodeBuilder, Postgres, wait_until};

/// Blocks while [`lock_tags`] is in effect, in the search pool.
const TAGS_PATH: &str = "/api/v1/tags";

fn build_node(database_url: &str) -> NodeBuilder {
    Node::builder().args(["--database", database_url])
}

/// Blocks every query that reads tags, until the returned client is dropped.
fn lock_tags(postgres: &Postgres) -> postgres::Client {
    let mut client = postgres.connect_as_superuser();
    client
        .batch_execute("BEGIN; LOCK TABLE carom.link_tags")
        .unwrap();
    client
}

#[track_caller]
fn wait_for_blocked_queries(postgres: &Postgres, min_count: i64) {
    wait_until("queries are waiting for the lock", || {
        postgres.query_value::<i64>("SELECT count(*) FROM pg_locks WHERE NOT granted") >= min_count
    });
}

#[track_caller]
fn issue_key(node: &Node, owner: &str, role: &str) -> String {
    let key_request = json!({ "owner": owner, "role": role });
    let response = node.api_client().post("/api/v1/keys", &key_request);
    let issued_key = response.expect_status(201).json();
    issued_key["key"].as_str().unwrap().to_owned()
}
