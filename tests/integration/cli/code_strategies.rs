//! Snowflake and hash codes, from nodes and from commands.

use std::collections::HashSet;
use std::thread;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;

use super::CliRunner;
use crate::support::helpers::*;
use crate::support::{Backend, Node, PgBouncer, Postgres, wait_until};

on_both_backends!(
    hash_codes_derive_from_owner_and_url_and_are_never_reissued,
    snowflake_codes_increase_when_clock_moves_backward,
);

const BASE62_DIGITS: &str = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const START_OF_2026_MS: u64 = 1_767_225_600_000;
/// XXH3-64 of `admin\nhttps://example.com/a`, as the reference implementation gives it.
const HASH_OF_A: &str = "tAci2mP";

fn execute_backend_sql(backend: &Backend, node: &Node, postgres_sql: &str, sqlite_sql: &str) {
    match get_stores(backend) {
        Some((postgres, _)) => postgres.execute(postgres_sql),
        None => open_sqlite(node).execute_batch(sqlite_sql).unwrap(),
    }
}

fn hash_codes_derive_from_owner_and_url_and_are_never_reissued(backend: &Backend) {
    let node = backend.node_builder().args(["--codes", "hash"]);
    let node = node.expect_error("no free code").start();
    let (cli, url) = (CliRunner::new(backend, node.data_dir()), make_target("a"));

    // Cache a 404. Only the change log notifies the node of the link that the command creates.
    node.get(&format!("/{HASH_OF_A}")).expect_status(404);
    assert_eq!(
        get_code(&cli.run_json("shorten HTTPS://Example.com:443/a")),
        HASH_OF_A
    );
    wait_until("the cached 404 is invalidated", || {
        node.get(&format!("/{HASH_OF_A}")).status == 302
    });
    let duplicate_response = node
        .api_client()
        .post(URLS_PATH, &json!({ "url": url }))
        .expect_status(200);
    assert_eq!(get_code(&duplicate_response.json()), HASH_OF_A);
    let other_owner_code = get_code(&cli.run_json(&format!("shorten {url} --owner ada")));
    assert!(
        other_owner_code.len() == 7 && other_owner_code != HASH_OF_A,
        "{other_owner_code}"
    );

    let lowercase_edit = json!({ "alias": other_owner_code.to_lowercase(), "ignoreCase": true });
    assert_ne!(lowercase_edit["alias"], other_owner_code);
    node.api_client()
        .patch(&make_link_path(&other_owner_code), &lowercase_edit)
        .expect_status(200);
    let next_code = get_code(&cli.run_json(&format!("shorten {url} --owner ada")));
    assert!(
        next_code.starts_with(&other_owner_code) && next_code != other_owner_code,
        "{next_code}"
    );

    node.api_client()
        .delete(&make_link_path(HASH_OF_A))
        .expect_status(204);
    let links = create_batch(&node, (0..200).map(|_| json!({ "url": url })));
    let codes = HashSet::<String>::from_iter(links.iter().map(get_code));
    assert_eq!(codes.len(), 200);
    assert!(
        codes
            .iter()
            .all(|code| code.starts_with(HASH_OF_A) && code.len() >= 11)
    );
    node.get(&format!("/{HASH_OF_A}")).expect_status(410);

    // From here on, the database treats every code as taken.
    execute_backend_sql(
        backend,
        &node,
        "CREATE FUNCTION skip() RETURNS trigger AS 'BEGIN RETURN NULL; END' LANGUAGE plpgsql; \
         CREATE TRIGGER taken BEFORE INSERT ON carom.links FOR EACH ROW EXECUTE FUNCTION skip()",
        "CREATE TRIGGER carom.taken BEFORE INSERT ON links BEGIN SELECT RAISE(IGNORE); END",
    );
    let initial_commits = node.get_metric("carom_create_commits_total");
    assert_eq!(node.get_metric("carom_codes_exhausted_total"), 0.0);
    let response = node
        .api_client()
        .post(URLS_PATH, &json!({ "url": make_target("b") }));
    assert!(assert_problem(response, 503, None).contains("ten tries"));
    assert_eq!(
        node.get_metric("carom_create_commits_total"),
        initial_commits + 10.0
    );
    assert_eq!(node.get_metric("carom_codes_exhausted_total"), 1.0);
    cli.assert_fails("shorten https://example.com/b", 1, "ten tries");
}

#[test]
fn concurrent_batches_with_same_urls_or_aliases_do_not_deadlock() {
    let backend = Backend::start_fleet();
    let nodes = [(); 2].map(|()| backend.node_builder().args(["--codes", "hash"]).start());
    // Slow rows make the two commits overlap.
    get_stores(&backend).unwrap().0.execute(
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql \
         AS 'BEGIN PERFORM pg_sleep(0.004); RETURN NEW; END'; \
         CREATE TRIGGER slow BEFORE INSERT ON carom.links FOR EACH ROW EXECUTE FUNCTION slow()",
    );
    let plain_rows = (0..30).map(|index| json!({ "url": make_target(index) }));
    let alias_rows =
        (0..30).map(|index| json!({ "url": make_target(index), "alias": format!("a{index}") }));
    for (rows, expected_count) in [
        (Vec::from_iter(plain_rows), 60),
        (Vec::from_iter(alias_rows), 30),
    ] {
        let send_batch = |node: &Node| {
            let client = node.api_client().with_header(
                "Idempotency-Key",
                &format!("{expected_count} {}", node.address()),
            );
            let response = client
                .post(BATCH_PATH, &json!({ "urls": rows }))
                .expect_status(200)
                .json();
            response["results"].as_array().unwrap().clone()
        };
        let results = thread::scope(|scope| {
            let senders = nodes
                .each_ref()
                .map(|node| scope.spawn(|| send_batch(node)));
            senders.map(|sender| sender.join().unwrap()).concat()
        });
        assert!(
            results.iter().all(|row| row["status"] != 503),
            "{results:?}"
        );
        assert_eq!(
            results.iter().filter(|row| row["code"].is_string()).count(),
            expected_count
        );
    }
}

/// Returns a snowflake code's Unix timestamp in milliseconds and its node id.
fn decode_snowflake(code: &str) -> (u64, u64) {
    assert_eq!(code.len(), 11, "{code}");
    let number = code.chars().fold(0, |value, digit| {
        62 * value + BASE62_DIGITS.find(digit).unwrap() as u64
    });
    ((number >> 22) + START_OF_2026_MS, (number >> 12) % 1024)
}

fn current_time_ms() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_millis() as u64
}

fn snowflake_codes_increase_when_clock_moves_backward(backend: &Backend) {
    let mut node = backend
        .node_builder()
        .args(["--codes", "snowflake", "--node-id", "7"])
        .start();
    let (cli, started_ms) = (CliRunner::new(backend, node.data_dir()), current_time_ms());
    let first_code = node.create_link(&make_target("first"));
    let (timestamp_ms, node_id) = decode_snowflake(&first_code);
    assert!(
        (started_ms..=current_time_ms()).contains(&timestamp_ms) && node_id == 7,
        "{timestamp_ms} {node_id}"
    );
    assert_redirects_to(&node, &first_code, &make_target("first"));
    let cli_codes =
        ["b", "c"].map(|name| get_code(&cli.run_json(&format!("shorten {}", make_target(name)))));
    assert!(
        cli_codes.is_sorted() && decode_snowflake(&cli_codes[0]).1 == 1023,
        "{cli_codes:?}"
    );

    // Simulate the state left by a previous instance whose clock was one day ahead.
    node.stop();
    let tomorrow_ms = current_time_ms() + 86_400_000;
    let ticks = (tomorrow_ms - START_OF_2026_MS) << 12;
    let sql = format!("UPDATE carom.node_ids SET reserved = {ticks} WHERE holder IS NULL");
    execute_backend_sql(backend, &node, &sql, &sql);
    let mut codes = Vec::new();
    for _ in 0..2 {
        node.restart();
        codes.extend(
            create_batch(
                &node,
                (0..100).map(|index| json!({ "url": make_target(index) })),
            )
            .iter()
            .map(get_code),
        );
        assert_eq!(node.get_metric("carom_create_commits_total"), 1.0);
    }
    assert!(codes.is_sorted_by(|a, b| a < b));
    assert_eq!(decode_snowflake(&codes[0]), (tomorrow_ms, 7));
}

#[test]
fn node_id_lease_is_exclusive_behind_pgbouncer() {
    let postgres = Postgres::start();
    let pooler = PgBouncer::start(&postgres);
    let builder_with_id = |node_id| {
        let flags = ["--codes", "snowflake", "--node-id", node_id];
        Node::builder()
            .args(flags)
            .args(["--database", &pooler.url()])
    };
    let mut first_node = builder_with_id("7")
        .expect_error("another node took --node-id 7")
        .start();
    let error_line = builder_with_id("7")
        .expect_start_failure()
        .pop()
        .unwrap()
        .raw;
    assert!(error_line.contains("--node-id 7 is in use"), "{error_line}");
    assert_eq!(
        decode_snowflake(
            &builder_with_id("8")
                .start()
                .create_link(&make_target("other"))
        )
        .1,
        8
    );

    // A suspended lease holder is indistinguishable from a killed one, and may resume.
    let mut codes = vec![first_node.create_link(&make_target("before"))];
    first_node.process().suspend();
    let successor = builder_with_id("7").start();
    first_node.process().resume();
    first_node.wait_for_log("another node took");
    for node in [&successor, &first_node] {
        codes.extend(
            create_batch(
                node,
                (0..50).map(|index| json!({ "url": make_target(index) })),
            )
            .iter()
            .map(get_code),
        );
    }
    assert_eq!(HashSet::<&String>::from_iter(&codes).len(), 101);
    assert_eq!(successor.get_metric("carom_create_commits_total"), 1.0);
    assert_eq!(first_node.get_metric("carom_create_commits_total"), 2.0);
}

#[test]
fn killed_node_reacquires_node_id() {
    let mut node = Node::builder()
        .args(["--codes", "snowflake", "--node-id", "0"])
        .start();
    let code_before_kill = node.create_link(&make_target("before"));
    node.kill();
    node.restart();
    assert!(code_before_kill < node.create_link(&make_target("after")));
}
