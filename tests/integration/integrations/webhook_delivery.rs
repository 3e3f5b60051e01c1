//! Webhook delivery is at least once under endpoint and node failures, and exactly once without
//! failures.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::webhook_receiver::{WebhookReceiver, build_command};
use crate::support::{Backend, Node, run_command, wait_until};

on_both_backends!(
    messages_are_delivered_once_while_another_endpoint_stalls,
    failed_delivery_is_retried_and_410_disables_endpoint,
    in_flight_message_is_redelivered_after_kill,
    full_backlog_drops_oldest_messages,
);

fn create_links(node: &Node, count: usize) -> Vec<String> {
    let links = create_batch(
        node,
        (0..count).map(|index| json!({ "url": make_target(index) })),
    );
    links.iter().map(get_code).collect()
}

fn get_event_codes(events: &[Value]) -> Vec<String> {
    events
        .iter()
        .map(|event| get_code(&event["data"]))
        .collect()
}

fn messages_are_delivered_once_while_another_endpoint_stalls(backend: &Backend) {
    let nodes = start_nodes(backend);
    let [slow_receiver, fast_receiver] =
        [(); 2].map(|()| WebhookReceiver::register_endpoint(&nodes, json!({})));
    let stall_guard = slow_receiver.stall_responses();
    let created_codes = Vec::from_iter(
        nodes
            .iter()
            .flat_map(|node| create_links(node, 1_100 / nodes.len())),
    );
    assert_eq!(
        get_event_codes(&fast_receiver.wait_for_all_events(&nodes[0])),
        created_codes
    );
    // At most 16 deliveries per endpoint are in flight, regardless of the node count.
    assert_eq!(slow_receiver.wait_for_events(16).len(), 16);
    drop(stall_guard);
    assert_eq!(
        get_event_codes(&slow_receiver.wait_for_all_events(&nodes[0])),
        created_codes
    );
}

fn failed_delivery_is_retried_and_410_disables_endpoint(backend: &Backend) {
    let nodes = [backend.start_node()];
    let ([node], receiver) = (
        &nodes,
        WebhookReceiver::register_endpoint(&nodes, json!({})),
    );
    let resume_webhook = || {
        node.api_client()
            .post(&receiver.make_path("/resume"), &json!({}))
            .expect_status(204)
    };
    receiver.set_response("500 Oops");
    create_alias(node, "first");
    let failing_webhook = receiver.wait_for_state(node, |webhook| webhook["failures"] != json!([]));
    assert_eq!(
        (
            &failing_webhook["failures"][0]["status"],
            &failing_webhook["waiting"]
        ),
        (&json!(500), &json!(1))
    );
    receiver.set_response("204 No Content");
    let attempts = receiver.wait_for_all_events(node);
    assert_eq!(attempts[0], attempts[1]);
    assert_eq!(
        attempts[0]["id"],
        failing_webhook["failures"][0]["messageId"]
    );
    let show_output = run_command(&mut build_command(
        backend,
        node,
        &["webhooks", "show", failing_webhook["id"].as_str().unwrap()],
    ));
    assert!(
        show_output.contains("attempt 1: the endpoint responded with 500"),
        "{show_output}"
    );

    receiver.set_response("410 Gone\r\nRetry-After: 3000");
    create_alias(node, "second");
    receiver.wait_for_state(node, |webhook| webhook["disabled"] == true);
    create_alias(node, "unheard");
    receiver.set_response("200 OK");
    resume_webhook();
    assert_eq!(
        get_event_codes(&receiver.wait_for_all_events(node)[attempts.len()..]),
        ["second"; 2]
    );

    // After a 429, delivery pauses until `Retry-After` elapses or the webhook is resumed.
    let initial_count = receiver.request_count();
    receiver.set_response("429 Slow Down\r\nRetry-After: 3000");
    let created_codes = create_links(node, 200);
    receiver.wait_for_state(node, |webhook| webhook["failures"][0]["status"] == 429);
    assert!(receiver.request_count() - initial_count < 100);
    receiver.set_response("200 OK");
    resume_webhook();
    let mut delivered_codes = get_event_codes(&receiver.wait_for_all_events(node)[initial_count..]);
    delivered_codes.dedup();
    assert_eq!(delivered_codes, created_codes);
}

fn in_flight_message_is_redelivered_after_kill(backend: &Backend) {
    let mut nodes = [backend.start_node()];
    let receiver = WebhookReceiver::register_endpoint(&nodes, json!({}));
    let stall_guard = receiver.stall_responses();
    let created_codes = create_links(&nodes[0], 40);
    receiver.wait_for_events(16);
    nodes[0].kill();
    drop(stall_guard);
    nodes[0].restart();
    let events = receiver.wait_for_all_events(&nodes[0]);
    assert_eq!(events.len(), 16 + 40);
    let mut unique_events = events;
    unique_events.dedup();
    assert_eq!(get_event_codes(&unique_events), created_codes);
}

fn full_backlog_drops_oldest_messages(backend: &Backend) {
    let mut nodes = [backend
        .node_builder()
        .args(["--webhook-backlog", "30"])
        .start()];
    let [active_receiver, removed_receiver] =
        [(); 2].map(|()| WebhookReceiver::register_endpoint(&nodes, json!({})));
    let [node] = &mut nodes;
    for receiver in [&active_receiver, &removed_receiver] {
        receiver.set_response("503 Busy\r\nRetry-After: 3000");
    }
    let created_codes = create_links(node, 100);
    node.api_client()
        .delete(&removed_receiver.make_path(""))
        .expect_status(204);
    node.restart();
    active_receiver.wait_for_state(node, |webhook| {
        webhook["waiting"] == 30 && webhook["dropped"] == 70
    });
    let sql = "SELECT max(row_count) FROM (SELECT count(*) AS row_count FROM carom.webhook_deliveries \
               UNION ALL SELECT count(*) FROM carom.webhook_events) AS counts";
    wait_until(
        "a removed endpoint's messages are deleted",
        || match get_stores(backend) {
            Some((postgres, _)) => postgres.query_value::<i64>(sql) == 30,
            None => {
                open_sqlite(node)
                    .query_row(sql, [], |row| row.get::<_, i64>(0))
                    .unwrap()
                    == 30
            }
        },
    );
    active_receiver.set_response("200 OK");
    node.api_client()
        .post(&active_receiver.make_path("/resume"), &json!({}))
        .expect_status(204);
    let delivered_codes =
        HashSet::<String>::from_iter(get_event_codes(&active_receiver.wait_for_all_events(node)));
    assert!(
        created_codes[70..]
            .iter()
            .all(|code| delivered_codes.contains(code))
    );
}
