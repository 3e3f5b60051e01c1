//! Nodes of two releases share Redis during a rolling upgrade, so each reads the other's records.

use carom::model::CacheRecord;

use super::{
    assert_recorded_responses, configure_node, read_fixture, read_requests, restore_postgres,
};
use crate::support::{Node, Postgres, Redis, wait_for_value};

/// The first byte of a negative cache entry. The rest is its expiry time.
const NEGATIVE_ENTRY_TAG: u8 = 0;

/// Returns each link key and its record.
fn read_records() -> Vec<(String, Vec<u8>)> {
    let parse_line = |line: &str| {
        let (record, link_key) = line.split_once(' ').unwrap();
        (link_key.to_owned(), hex::decode(record).unwrap())
    };
    let text = read_fixture("redis-records.txt");
    text.lines().map(parse_line).collect()
}

/// Starts a node whose local cache is empty, and returns it with the prefix of its Redis keys.
fn start_node(postgres: &Postgres, redis: &Redis) -> (Node, String) {
    let node = configure_node()
        .args(["--database", &postgres.url(), "--redis", &redis.url()])
        .args(["--no-warm-up"])
        .start();
    let epoch: i64 = postgres.query_value("SELECT epoch FROM carom.history");
    (node, format!("carom:{epoch:x}:link:"))
}

#[test]
fn decodes_and_reencodes_every_record() {
    for (link_key, expected) in read_records() {
        let record = CacheRecord::decode_checked(&expected);
        let record = record.unwrap_or_else(|| panic!("cannot decode the record of {link_key}"));
        let mut actual = Vec::new();
        record.encode(&mut actual);
        assert_eq!(actual, expected, "{link_key}");
    }
}

#[test]
fn redirects_from_released_records() {
    let (postgres, redis) = (restore_postgres(), Redis::start());
    // A lookup that falls back to the database returns this URL, and fails the comparison.
    postgres.execute("UPDATE carom.links SET url = 'https://example.com/miss', options = NULL");
    postgres.execute(r#"UPDATE carom.links SET options = '{"maxClicks":2}' WHERE key = 'limited'"#);
    let (node, key_prefix) = start_node(&postgres, &redis);
    let position: i64 = postgres.query_value("SELECT position FROM carom.history");
    let mut connection = redis.open_connection();
    for (link_key, record) in read_records() {
        let value = [&position.to_le_bytes(), &record[..]].concat();
        let command = redis::Cmd::set(format!("{key_prefix}{link_key}"), value);
        command.exec(&mut connection).unwrap();
    }
    assert_recorded_responses(&node, "redirects.jsonl");
}

#[test]
fn writes_released_records() {
    let (postgres, redis) = (restore_postgres(), Redis::start());
    let (node, key_prefix) = start_node(&postgres, &redis);
    // The key filter still contains the key of a purged link, as it would a false positive.
    postgres.execute(
        "INSERT INTO carom.links (id, created_at, key, owner, url) \
         VALUES (1000000, 0, 'absent', 'admin', 'https://example.com/'); \
         UPDATE carom.history SET position = position + 1; \
         INSERT INTO carom.changes (position, at, mark, keys) \
         SELECT position, epoch_at, 0, 'absent' FROM carom.history",
    );
    postgres.execute("DELETE FROM carom.links WHERE key = 'absent'");
    postgres.wait_for_change_log_sync(&node);
    for request in read_requests("redirects.jsonl") {
        request.send_as("HEAD", &node);
    }
    let mut connection = redis.open_connection();
    for (link_key, expected) in read_records() {
        let command = redis::Cmd::get(format!("{key_prefix}{link_key}"));
        let value: Vec<u8> = wait_for_value(&format!("Redis contains {link_key}"), || {
            command.query(&mut connection).unwrap()
        });
        let actual = &value[size_of::<i64>()..];
        if expected[0] == NEGATIVE_ENTRY_TAG {
            assert_eq!(
                (actual[0], actual.len()),
                (NEGATIVE_ENTRY_TAG, expected.len())
            );
        } else {
            assert_eq!(actual, expected, "{link_key}");
        }
    }
}
