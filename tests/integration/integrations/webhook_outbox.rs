//! How the outbox stores an event that has several endpoints.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::webhook_receiver::WebhookReceiver;
use crate::support::{Backend, wait_until};

on_both_backends!(event_body_is_stored_once_until_every_endpoint_has_it);

fn event_body_is_stored_once_until_every_endpoint_has_it(backend: &Backend) {
    let mut nodes = [backend.start_node()];
    let receivers = [(); 3].map(|()| WebhookReceiver::register_endpoint(&nodes, json!({})));
    let [node] = &mut nodes;
    let [.., busy_receiver] = &receivers;
    busy_receiver.set_response("503 Busy\r\nRetry-After: 3000");
    create_batch(
        node,
        (0..20).map(|index| json!({ "url": make_target(index) })),
    );
    let expected_events = receivers[0].wait_for_all_events(node);
    assert_eq!(expected_events.len(), 20);
    assert_eq!(receivers[1].wait_for_all_events(node), expected_events);
    busy_receiver.wait_for_state(node, |webhook| webhook["failures"] != json!([]));

    // Nodes of 0.1.0 deliver the `body` of every row in `webhook_outbox`.
    let count_rows = |node: &_, table: &str| {
        query_integer(
            backend,
            node,
            &format!("SELECT count(*) FROM carom.{table}"),
        )
    };
    assert_eq!(count_rows(node, "webhook_outbox"), 0);
    assert_eq!(count_rows(node, "webhook_events"), 20);
    let sql = format!(
        "INSERT INTO carom.webhook_outbox (endpoint, id, attempts, due_at, body) \
         VALUES ('{}', 'msg_ffffffffffff', 0, 0, '{{\"type\": \"from.0.1.0\"}}')",
        busy_receiver.webhook["id"].as_str().unwrap()
    );
    execute_sql(backend, node, &sql);

    // A node trims the outbox when it starts.
    node.restart();
    busy_receiver.wait_for_state(node, |webhook| webhook["waiting"] == 21);
    busy_receiver.set_response("200 OK");
    let resume_path = busy_receiver.make_path("/resume");
    node.api_client()
        .post(&resume_path, &json!({}))
        .expect_status(204);
    let mut events = busy_receiver.wait_for_all_events(node);
    events.dedup();
    assert_eq!(events.pop().unwrap()["type"], "from.0.1.0");
    assert_eq!(events, expected_events);

    node.restart();
    wait_until("the bodies are deleted", || {
        count_rows(node, "webhook_events") == 0
    });
}
