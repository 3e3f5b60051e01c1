//! A map does not hand over a domain, a node's own routes or a target's directory, and a bad version
//! can always be replaced.

use serde_json::json;

use super::{HOST, apply_map, get_location, make_map_path};
use crate::support::helpers::{assert_redirects_to, create_alias, make_target, open_sqlite};
use crate::support::{Backend, Node, wait_until};

on_both_backends!(rollback_skips_version_that_was_rolled_back);

fn rollback_skips_version_that_was_rolled_back(backend: &Backend) {
    let node = backend.start_node();
    let roll_back = || {
        let path = format!("{}/rollback", make_map_path(HOST));
        node.api_client().post(&path, &json!({})).expect_status(200);
        get_location(&node, HOST, "/a")
    };
    apply_map(&node, HOST, "/a /good");
    for target in ["/bad", "/worse"] {
        apply_map(&node, HOST, &format!("/a {target}"));
        assert_eq!(roll_back().as_deref(), Some("/good"));
    }
}

#[test]
fn subdomain_rule_precedes_default_links_but_not_own_routes() {
    let node = Node::start();
    create_alias(&node, "pricing");
    let file = format!("{HOST}/,https://new.example.net/,301,true,true,true,true\n");
    (node
        .api_client()
        .send_request("PUT", &make_map_path(HOST), Some(file.as_bytes())))
    .unwrap()
    .expect_status(200);
    let subdomain = format!("www.{HOST}");
    let location = get_location(&node, &subdomain, "/pricing");
    assert_eq!(location.as_deref(), Some("https://new.example.net/pricing"));
    assert_eq!(get_location(&node, &subdomain, "/readyz"), None);
    assert!(get_location(&node, HOST, "/readyz").is_some());
}

#[test]
fn capture_cannot_leave_target_directory() {
    let node = Node::start();
    let file =
        "/store id=:id https://example.com/acme/:id\n/docs* https://example.com/acme/x/:splat";
    apply_map(&node, HOST, file);
    let location = get_location(&node, HOST, "/store?id=a..b");
    assert!(
        location
            .unwrap()
            .starts_with("https://example.com/acme/a..b")
    );
    for path in [
        "/store?id=../evil",
        "/store?id=%2e%2e%2fevil",
        "/docs../evil",
    ] {
        assert_eq!(get_location(&node, HOST, path), None, "{path}");
    }
}

#[test]
fn corrupt_map_leaves_links_working_and_can_be_replaced() {
    let mut node = Node::builder().expect_error("is corrupt").start();
    create_alias(&node, "promo");
    apply_map(&node, HOST, "/a /b");
    node.stop();
    (open_sqlite(&node).execute_batch("UPDATE carom.map_chunks SET data = x'00'")).unwrap();
    node.restart();
    node.wait_for_log("is corrupt");
    assert_redirects_to(&node, "promo", &make_target("promo"));
    for (host, path) in [(HOST, "/a"), (HOST, "/"), (&format!("www.{HOST}"), "/a")] {
        let client = node.public_client().with_header("Host", host);
        client.get(path).expect_status(503);
        client.get("/readyz").expect_status(200);
    }
    let explain_path = format!("/api/v1/redirects/explain?url={HOST}/a");
    assert_eq!(
        node.api_client().get(&explain_path).json()["hops"][0]["status"],
        503
    );
    node.get("/a").expect_status(404);
    apply_map(&node, HOST, "/a /b");
    assert_eq!(get_location(&node, HOST, "/a").as_deref(), Some("/b"));
}

#[test]
fn explain_and_misses_consider_domain_files() {
    let node = Node::start();
    let admin = node.api_client();
    apply_map(&node, HOST, "/a /robots.txt");
    let list_misses = || admin.get("/api/v1/misses").json()["misses"].clone();
    get_location(&node, HOST, "/robots.txt");
    wait_until("the miss is reported", || {
        list_misses()[0]["path"] == "/robots.txt"
    });
    let file_path = format!("/api/v1/domains/{HOST}/files/robots.txt");
    let text_client = node.api_client().with_header("Content-Type", "text/plain");
    (text_client
        .send_request("PUT", &file_path, Some(b"User-agent: *"))
        .unwrap())
    .expect_status(200);
    assert_eq!(list_misses(), json!([]));
    let explanation = admin
        .get(&format!("/api/v1/redirects/explain?url={HOST}/a"))
        .json();
    assert_eq!(explanation["hops"][1]["kind"], "file");
    assert_eq!(explanation["hops"][1]["status"], 200);
}
