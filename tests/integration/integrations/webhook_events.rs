//! Which webhook events are emitted, which endpoints receive them, and their payloads.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::webhook_receiver::{WebhookReceiver, build_command, get_event_types};
use crate::support::{Backend, run_command};

on_both_backends!(
    each_change_emits_one_event_per_subscriber,
    campaign_changes_are_batched_into_few_events
);

fn each_change_emits_one_event_per_subscriber(backend: &Backend) {
    let nodes = [backend.start_node()];
    let ([node], api) = (&nodes, nodes[0].api_client());
    create_alias(node, "before");
    let unfiltered_receiver = WebhookReceiver::register_endpoint(&nodes, json!({}));
    let deletion_receiver = WebhookReceiver::register_endpoint(
        &nodes,
        json!({ "events": ["link.deleted", "alert.*"] }),
    );
    let owner_receiver = WebhookReceiver::register_endpoint(&nodes, json!({ "owner": "ann" }));

    let link = json!({ "url": make_target("a"), "alias": "a", "password": "open sesame" });
    let created_link = api.post(URLS_PATH, &link).expect_status(201).json();
    let patch = json!({ "url": make_target("b"), "alias": "b" });
    let updated_link = api
        .patch(&make_link_path("a"), &patch)
        .expect_status(200)
        .json();
    // Rejected and deduplicated requests emit no event.
    api.post(URLS_PATH, &patch).expect_status(409);
    api.patch(&make_link_path("b"), &json!({ "alias": "before" }))
        .expect_status(409);
    api.delete(&make_link_path("b")).expect_status(204);
    let key = api
        .post("/api/v1/keys", &json!({ "owner": "ann", "role": "write" }))
        .expect_status(201)
        .json();
    let ann_client = api.with_api_key(key["key"].as_str().unwrap());
    let code = ann_client.create_link(&make_target("ann"));
    ann_client
        .post(URLS_PATH, &json!({ "url": make_target("ann") }))
        .expect_status(200);
    run_command(&mut build_command(
        backend,
        node,
        &["shorten", &make_target("cli")],
    ));

    let events = unfiltered_receiver.wait_for_all_events(node);
    assert_eq!(
        get_event_types(&events),
        [
            "link.created",
            "link.changed",
            "link.deleted",
            "link.created",
            "link.created"
        ]
    );
    assert_eq!(events[0]["data"], created_link);
    assert_eq!(events[1]["data"]["previous"], created_link);
    assert_eq!(events[1]["data"]["url"], make_target("b"));
    assert_eq!(events[2]["data"], updated_link);
    assert_eq!(events[4]["data"]["url"], make_target("cli"));
    events[0]["timestamp"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap();
    let text = json!(events).to_string();
    assert!(
        !text.contains("argon") && !text.contains("sesame"),
        "{text}"
    );
    assert_eq!(deletion_receiver.wait_for_all_events(node), events[2..3]);
    assert_eq!(owner_receiver.wait_for_all_events(node), events[3..4]);
    assert_eq!(events[3]["data"]["code"], code);
}

fn campaign_changes_are_batched_into_few_events(backend: &Backend) {
    let nodes = [backend.start_node()];
    let [node] = &nodes;
    let receiver = WebhookReceiver::register_endpoint(
        &nodes,
        json!({ "events": ["campaign.*", "link.changed", "link.deleted"] }),
    );
    let links = create_batch(
        node,
        (0..1_200).map(|index| json!({ "url": make_target(index), "tags": ["spring"] })),
    );
    let tag_path = format!("{URLS_PATH}?tag=spring");
    node.api_client()
        .patch(&tag_path, &json!({ "disabled": true }))
        .expect_status(200);
    node.api_client().delete(&tag_path).expect_status(200);

    let events = receiver.wait_for_all_events(node);
    assert_eq!(
        get_event_types(&events),
        [
            "campaign.changed",
            "campaign.changed",
            "campaign.deleted",
            "campaign.deleted"
        ]
    );
    for pair in events.chunks(2) {
        assert_eq!(
            [&pair[0]["data"]["tag"], &pair[0]["data"]["owner"]],
            ["spring", "admin"]
        );
        let listed_links = pair
            .iter()
            .flat_map(|event| event["data"]["links"].as_array().unwrap());
        assert!(listed_links.map(get_code).eq(links.iter().map(get_code)));
    }
}
