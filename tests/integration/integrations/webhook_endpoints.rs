//! Managing webhook endpoints through the API and the CLI.

use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::webhook_receiver::{
    WEBHOOKS_PATH, WebhookReceiver, build_command, get_event_types,
};
use crate::support::{Backend, MockServer, Node, ReservedPort, run_command};

on_both_backends!(endpoints_are_added_tested_and_removed);

fn endpoints_are_added_tested_and_removed(backend: &Backend) {
    let nodes = [backend.start_node()];
    let ([node], api) = (&nodes, nodes[0].api_client());
    let receiver = WebhookReceiver::register_endpoint(&nodes, json!({ "events": ["link.b*"] }));
    let id = receiver.webhook["id"].as_str().unwrap();
    let build_webhooks_command =
        |arguments: &[&str]| build_command(backend, node, &[&["webhooks"], arguments].concat());

    let api_listing = api.get(WEBHOOKS_PATH).expect_status(200).json();
    assert_eq!(
        api_listing["webhooks"][0]["events"],
        json!(["link.blocked", "link.broken"])
    );
    assert!(!api_listing.to_string().contains("secret"), "{api_listing}");
    let cli_listing: Value = serde_json::from_str(&run_command(&mut build_webhooks_command(&[
        "list", "--json",
    ])))
    .unwrap();
    assert_eq!(cli_listing, api_listing);

    let send_test_event = || {
        api.post(&receiver.make_path("/test"), &json!({}))
            .expect_status(200)
            .json()
    };
    assert_eq!(
        send_test_event(),
        json!({ "delivered": true, "error": null })
    );
    // Proxy environment variables are ignored.
    let closed_port = ReservedPort::reserve();
    run_command(
        build_webhooks_command(&["test", id])
            .env("ALL_PROXY", format!("http://{}", closed_port.address()))
            .env_remove("NO_PROXY")
            .env_remove("no_proxy"),
    );
    assert_eq!(
        get_event_types(&receiver.wait_for_events(2)),
        ["webhook.test"; 2]
    );
    // Redirects are not followed: the `Location` target would have returned 200.
    let redirect_target = MockServer::start();
    receiver.set_response(&format!(
        "302 Found\r\nLocation: {}",
        redirect_target.url("/")
    ));
    assert_eq!(
        send_test_event()["error"],
        "the endpoint responded with 302 Found"
    );
    assert!(
        !build_webhooks_command(&["test", id])
            .output()
            .unwrap()
            .status
            .success()
    );

    let add_output = run_command(&mut build_webhooks_command(&[
        "add",
        &redirect_target.url("/new"),
        "--owner",
        "ann",
    ]));
    assert!(add_output.contains("whsec_"), "{add_output}");
    run_command(&mut build_webhooks_command(&["remove", id]));
    let table = run_command(&mut build_webhooks_command(&["list"]));
    assert!(
        table.contains("/new") && table.contains("ann") && !table.contains(id),
        "{table}"
    );
    assert_problem(api.get(&receiver.make_path("")), 404, None);
    assert_problem(api.delete(&format!("{WEBHOOKS_PATH}/%00")), 404, None);
}

#[test]
fn invalid_endpoint_and_non_admin_principal_are_rejected() {
    let (node, server) = (Node::start(), MockServer::start());
    let (api, url) = (node.api_client(), server.url("/"));
    for (settings, field) in [
        (json!({ "url": "example.com/hook" }), "url"),
        (json!({ "url": "ftp://example.com/hook" }), "url"),
        (json!({ "url": server.url(&"/long".repeat(500)) }), "url"),
        (json!({ "url": url, "events": ["link.made"] }), "events"),
        (
            json!({ "url": url, "events": ["alert.*"], "owner": "ann" }),
            "events",
        ),
        (json!({ "url": url, "owner": " " }), "owner"),
    ] {
        assert_problem(api.post(WEBHOOKS_PATH, &settings), 400, Some(field));
    }
    let key = api
        .post("/api/v1/keys", &json!({ "owner": "ann", "role": "write" }))
        .json();
    let (ann_client, valid_settings) = (
        api.with_api_key(key["key"].as_str().unwrap()),
        json!({ "url": url }),
    );
    ann_client
        .post(WEBHOOKS_PATH, &valid_settings)
        .expect_status(403);
    ann_client.get(WEBHOOKS_PATH).expect_status(403);
    (0..32).for_each(|_| drop(api.post(WEBHOOKS_PATH, &valid_settings).expect_status(201)));
    assert!(assert_problem(api.post(WEBHOOKS_PATH, &valid_settings), 409, None).contains("32"));
}
