//! A node whose system clock is two years ahead or behind, simulated with libfaketime.

use serde_json::json;

use crate::support::analytics::{breakdown_to_object, wait_for_analytics};
use crate::support::helpers::*;
use crate::support::webhook_receiver::WebhookReceiver;
use crate::support::{Backend, Node};

/// The dynamic linker expands `$LIB`, and logs an error if the package `libfaketime` is missing.
fn start_skewed_node(backend: &Backend, offset: &str) -> Node {
    (backend.node_builder())
        .env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1")
        .env("FAKETIME", offset)
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .start()
}

fn assert_skew_has_no_effect(offset: &str) {
    let backend = Backend::start_fleet();
    let (postgres, _) = get_stores(&backend).unwrap();
    let nodes = [backend.start_node()];
    let [node] = &nodes;
    let receiver = WebhookReceiver::register_endpoint(&nodes, json!({}));
    receiver.set_response("503 Busy\r\nRetry-After: 3000");
    let expires_at = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(1);
    let link = json!({ "url": make_target("a"), "alias": "a", "expiresAt": expires_at });
    node.api_client().create_link_with(&link);
    let click_link = |node: &Node| {
        (node.public_client())
            .with_header(
                "User-Agent",
                "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
            )
            .with_header("Referer", "https://news.example/")
            .get("/a")
            .expect_status(302);
    };
    let analytics_path = format!("{}/analytics", make_link_path("a"));
    click_link(node);
    wait_for_analytics(&node.api_client(), &analytics_path, 1);

    let skewed_node = start_skewed_node(&backend, offset);
    click_link(&skewed_node);
    let link = json!({ "url": make_target("b"), "alias": "b" });
    let client = skewed_node.api_client().with_header("Idempotency-Key", "b");
    client.create_link_with(&link);
    wait_for_clicks(node, "a", 2);
    for time_sql in [
        "SELECT max(created_at) FROM carom.links WHERE key = 'b'",
        "SELECT at FROM carom.changes ORDER BY position DESC LIMIT 1",
        "SELECT at FROM carom.idempotency_keys",
        "SELECT due_at FROM carom.webhook_outbox ORDER BY id DESC LIMIT 1",
    ] {
        let error_ms =
            postgres.query_value::<i64>(time_sql) - jiff::Timestamp::now().as_millisecond();
        assert!(
            error_ms.abs() < 3_600_000,
            "{time_sql}: off by {error_ms} ms"
        );
    }
    for node in [node, &skewed_node] {
        let report = wait_for_analytics(&node.api_client(), &analytics_path, 2);
        assert_eq!(
            breakdown_to_object(&report, "referrers"),
            json!({ "news.example": 2 })
        );
    }
    assert_eq!(
        postgres.query_value::<i64>("SELECT pruned FROM carom.history"),
        0
    );
    let webhook = receiver.wait_for_state(node, |_| true);
    assert_eq!([&webhook["waiting"], &webhook["dropped"]], [2, 0]);
    let warning = "the system clock differs";
    skewed_node.wait_for_log(warning);
    assert!(
        !node
            .log_lines()
            .iter()
            .any(|line| line.raw.contains(warning))
    );
}

#[test]
fn node_two_years_ahead_uses_database_clock() {
    assert_skew_has_no_effect("+2y");
}

#[test]
fn node_two_years_behind_uses_database_clock() {
    assert_skew_has_no_effect("-2y");
}
