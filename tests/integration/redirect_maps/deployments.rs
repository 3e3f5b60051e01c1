//! Maps on a redirect-only node, during a database outage, and behind `deploy/nginx-flat.conf`.

use std::net::SocketAddr;

use serde_json::json;

use super::requests::{put_map, send_get};
use crate::support::{Backend, HttpClient, MockServer, Node, Postgres, ReverseProxy, wait_until};

const HOST: &str = "www.example.org";

/// Applies an exact rule, a prefix, a regular expression and a 410. `version` is in each target.
fn apply_version(node: &Node, version: u32) {
    let list = format!(
        "/exact,https://example.net/v{version}/exact,301\n\
         /prefix/*,/v{version}/:splat,302\n\
         ^/item-(\\d+)$,https://example.net/v{version}/$1,308\n\
         /removed,,410\n"
    );
    put_map(node, HOST, "format=csv", &list);
}

#[track_caller]
fn assert_version_is_served(address: SocketAddr, version: u32) {
    let responses = ["/exact", "/prefix/a/b", "/item-7", "/removed"];
    let expected_responses = [
        (301, format!("https://example.net/v{version}/exact")),
        (302, format!("/v{version}/a/b")),
        (308, format!("https://example.net/v{version}/7")),
        (410, String::new()),
    ];
    assert_eq!(
        responses.map(|path| send_get(address, HOST, path)),
        expected_responses
    );
}

#[track_caller]
fn wait_for_version(node: &Node, version: u32) {
    wait_until("the node serves the version", || {
        let (_, location) = send_get(node.address(), HOST, "/exact");
        location.contains(&format!("/v{version}/"))
    });
    assert_version_is_served(node.address(), version);
}

#[test]
fn redirect_only_node_loads_and_updates_map() {
    let backend = Backend::start_fleet();
    let management_node = backend.start_node();
    apply_version(&management_node, 1);
    let redirect_node = backend.node_builder().args(["--role", "redirect"]).start();
    assert_version_is_served(redirect_node.address(), 1);

    apply_version(&management_node, 2);
    wait_for_version(&redirect_node, 2);
    let map_path = format!("/api/v1/domains/{HOST}/redirects");
    redirect_node
        .api_client()
        .delete(&map_path)
        .expect_status(404);
    management_node
        .api_client()
        .delete(&map_path)
        .expect_status(204);
    wait_until("the node drops the map", || {
        send_get(redirect_node.address(), HOST, "/exact").0 == 404
    });
}

#[test]
fn map_is_served_during_database_outage_and_updated_afterwards() {
    let mut postgres = Postgres::start();
    let nodes = [(); 2].map(|()| {
        Node::builder()
            .args(["--database", &postgres.url()])
            .start()
    });
    apply_version(&nodes[0], 1);
    wait_for_version(&nodes[1], 1);

    postgres.kill();
    for node in &nodes {
        assert_version_is_served(node.address(), 1);
        wait_until("the node detects the outage", || {
            node.get_metric("carom_database_up") == 0.0
        });
        assert_version_is_served(node.address(), 1);
    }

    postgres.restart();
    wait_until("the node reconnects", || {
        nodes[0].get_metric("carom_database_up") == 1.0
    });
    apply_version(&nodes[0], 2);
    wait_for_version(&nodes[1], 2);
}

#[test]
fn map_shares_namespace_with_application_behind_nginx() {
    let node = Node::builder()
        .args(["--base-url", &format!("https://{HOST}")])
        .start();
    let application = MockServer::start();
    let proxy = ReverseProxy::start_nginx_flat(node.address(), application.address());
    apply_version(&node, 1);
    assert_version_is_served(proxy.address(), 1);

    let link = json!({ "alias": "disabled", "url": "https://example.net/", "disabled": true });
    node.api_client().create_link_with(&link);
    let client = HttpClient::new(proxy.address()).with_header("Host", HOST);
    for path in ["/", "/about", "/item-x", "/disabled"] {
        assert_eq!(client.get(path).expect_status(200).json()["target"], path);
    }
    let response = client.post("/item-7", &json!({})).expect_status(308);
    assert_eq!(response.location(), Some("https://example.net/v1/7"));
}
