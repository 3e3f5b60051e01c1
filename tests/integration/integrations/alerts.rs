//! Alerts are delivered to the administrator's webhooks, even while the database is unavailable.

use serde_json::json;

use crate::api::code_generation::list_codes_in_id_order;
use crate::support::helpers::*;
use crate::support::webhook_receiver::{WebhookReceiver, get_event_types};
use crate::support::{Backend, FaultProxy, Node, Postgres, wait_until};

#[test]
fn collision_alert_stays_in_outbox_until_delivered() {
    let nodes = [Node::start()];
    let [node] = &nodes;
    let receiver = WebhookReceiver::register_endpoint(&nodes, json!({ "events": ["alert.*"] }));
    receiver.set_response("500 Oops");
    // These aliases consume the first 12 ids and occupy the codes of the next 12.
    let reserved_codes = &list_codes_in_id_order(&Backend::Sqlite, node)[13..25];
    create_batch(
        node,
        reserved_codes
            .iter()
            .map(|code| json!({ "url": make_target(code), "alias": code })),
    );
    create_batch(
        node,
        (0..14).map(|index| json!({ "url": make_target(index) })),
    );
    receiver.wait_for_state(node, |webhook| webhook["waiting"] == 1);
    receiver.set_response("200 OK");
    let mut events = receiver.wait_for_all_events(node);
    events.dedup();
    assert_eq!(get_event_types(&events), ["alert.code_collisions"]);
    assert_eq!(events[0]["data"]["collisions"], 12);
}

#[test]
fn allocator_and_spool_alerts_are_sent_during_database_outage() {
    let postgres = Postgres::start();
    let proxy = FaultProxy::start(postgres.address());
    let flags = [
        "--database",
        &postgres.url_via(&[proxy.address()]),
        "--spool-size",
        "1KiB",
    ];
    let nodes = [Node::builder().args(flags).expect_error("spool").start()];
    let [node] = &nodes;
    let receiver = WebhookReceiver::register_endpoint(&nodes, json!({ "events": ["alert.*"] }));
    let owner_receiver = WebhookReceiver::register_endpoint(&nodes, json!({ "owner": "ann" }));
    let make_rows =
        |count| Vec::from_iter((0..count).map(|index| json!({ "url": make_target(index) })));
    let links = create_batch(node, make_rows(300));
    let request_all_links = || {
        links
            .iter()
            .for_each(|link| drop(node.get(&format!("/{}", get_code(link))).expect_status(302)))
    };
    request_all_links();

    proxy.disconnect_all();
    request_all_links();
    // More rows than the node has preallocated ids.
    let large_batch = json!({ "urls": make_rows(2_000) });
    wait_until("both alerts arrive", || {
        node.api_client()
            .post(BATCH_PATH, &large_batch)
            .expect_status(503);
        receiver.request_count() >= 2
    });
    let events = receiver.wait_for_events(2);
    let mut event_types = get_event_types(&events);
    event_types.sort_unstable();
    assert_eq!(event_types, ["alert.click_spool", "alert.id_allocator"]);
    let port = format!(":{}", node.address().port());
    assert!(events[0]["data"]["node"].as_str().unwrap().ends_with(&port));
    assert_eq!(owner_receiver.request_count(), 0);
}
