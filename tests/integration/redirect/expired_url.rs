//! `expiredUrl`: where a link redirects once it has expired or reached its click limit.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::{Backend, HttpResponse, Node, wait_until};

on_both_backends!(expired_or_exhausted_link_redirects_to_expired_url);

fn submit_form(node: &Node, path: &str, nonce_digit: &str) -> HttpResponse {
    let body = format!("nonce={}", nonce_digit.repeat(32));
    (node
        .public_client()
        .send_request("POST", path, Some(body.as_bytes())))
    .unwrap()
}

fn expired_or_exhausted_link_redirects_to_expired_url(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (api, node) = (nodes[0].api_client(), nodes.last().unwrap());
    let (url, expired_url) = (make_target("offer"), make_target("ended"));
    let wait_for_response = |path: &str, status: u16, location: Option<&str>| {
        wait_until(
            &format!("{path} responds with {status} {location:?}"),
            || {
                let response = node.get(path);
                (response.status, response.location()) == (status, location)
            },
        );
    };
    let edit_link = |patch| {
        api.patch("/api/v1/urls/timed", &patch)
            .expect_status(200)
            .json()
    };

    api.create_link_with(
        &json!({ "alias": "timed", "url": url, "expiredUrl": expired_url, "forwardPath": true }),
    );
    assert_redirects_to(node, "timed/x", &format!("{url}/x"));
    assert_eq!(
        edit_link(json!({ "ttlSeconds": 1 }))["expiredUrl"],
        *expired_url
    );
    wait_for_response("/timed", 302, Some(&expired_url));
    assert_redirects_to(node, "timed/x", &expired_url);
    assert_eq!(api.get("/api/v1/resolve/timed").json()["url"], *expired_url);
    // A node of 0.1.0 cannot read a link whose `options` has an unknown field.
    let sql = "SELECT count(*) FROM carom.links WHERE options LIKE '%expired%'";
    assert_eq!(query_integer(backend, &nodes[0], sql), 0);
    edit_link(json!({ "disabled": true }));
    wait_for_response("/timed", 410, None);
    edit_link(json!({ "disabled": false }));
    wait_for_response("/timed", 302, Some(&expired_url));
    assert!(edit_link(json!({ "expiredUrl": null }))["expiredUrl"].is_null());
    wait_for_response("/timed", 410, None);

    api.create_link_with(
        &json!({ "alias": "once", "url": url, "expiredUrl": expired_url, "maxClicks": 1 }),
    );
    // The second submission is a double click.
    for (nonce_digit, expected_location) in [("1", &url), ("1", &url), ("2", &expired_url)] {
        assert_eq!(
            submit_form(node, "/once", nonce_digit).location(),
            Some(&**expected_location)
        );
    }
    assert_redirects_to(node, "once", &expired_url);
    let block = json!({ "note": "test" });
    let host = url::Url::parse(&url)
        .unwrap()
        .host_str()
        .unwrap()
        .to_owned();
    api.send_json("PUT", &format!("/api/v1/blocked-domains/{host}"), &block)
        .unwrap()
        .expect_status(200);
    wait_for_response("/once", 410, None);
}

#[test]
fn expired_url_is_validated_exported_and_imported() {
    let node = Node::builder().args(["--public"]).start();
    let (url, expired_url) = (make_target("offer"), make_target("ended"));
    for invalid_url in [
        "javascript:1".into(),
        format!("http://{}/a", node.address()),
    ] {
        assert_create_rejected(
            &node,
            &json!({ "url": url, "expiredUrl": invalid_url }),
            "expiredUrl",
        );
    }
    let link = json!({ "url": url, "expiredUrl": expired_url });
    assert_problem(
        node.anonymous_client().post(URLS_PATH, &link),
        401,
        Some("expiredUrl"),
    );
    let path = make_link_path(&node.api_client().create_link_with(&link));
    for format in ["jsonl", "csv"] {
        let file = node
            .api_client()
            .get(&format!("/api/v1/export?format={format}"))
            .body;
        let other_node = Node::start();
        let api = other_node.api_client();
        api.send_request("POST", "/api/v1/import?domain=default", Some(&file))
            .unwrap()
            .expect_status(200);
        assert_eq!(
            api.get(&path).json()["expiredUrl"],
            *expired_url,
            "{format}"
        );
    }
}
