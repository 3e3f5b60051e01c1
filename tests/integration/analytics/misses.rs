//! The report of unknown paths.

use std::io::Write;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::{Backend, HttpClient, Node, create_client, wait_for_value, wait_until};

on_both_backends!(
    misses_are_summed_across_nodes_until_link_matches,
    scan_is_bounded_and_evicts_no_frequent_path,
);

const HOST: &str = "old.example.com";

pub fn list_misses(node: &Node, query: &str) -> Vec<Value> {
    let response = node.api_client().get(&format!("/api/v1/misses?{query}"));
    let report = response.expect_status(200).json();
    report["misses"].as_array().unwrap().clone()
}

/// Waits until the report has exactly the paths and counts of `expected`, in that order.
#[track_caller]
pub fn wait_for_misses(node: &Node, query: &str, expected: &[(&str, u64)]) -> Vec<Value> {
    wait_for_value(&format!("the misses are {expected:?}"), || {
        let misses = list_misses(node, query);
        let actual = misses.iter().map(|miss| {
            (
                miss["path"].as_str().unwrap(),
                miss["count"].as_u64().unwrap(),
            )
        });
        actual.eq(expected.iter().copied()).then_some(misses)
    })
}

fn misses_are_summed_across_nodes_until_link_matches(backend: &Backend) {
    let mut nodes = start_nodes(backend);
    let api = nodes[0].api_client();
    let domain = json!({ "host": HOST, "notFoundUrl": make_target("search") });
    api.post("/api/v1/domains", &domain).expect_status(201);
    let create_domain_client = |node: &Node| node.public_client().with_header("Host", HOST);
    let start_time = Timestamp::now().as_second();
    for (index, node) in nodes.iter().cycle().take(4).enumerate() {
        let referrer = [
            "https://blog.example.org/",
            "https://www.News.example.org/a?b",
        ][index.min(1)];
        let client = node.public_client().with_header("Referer", referrer);
        client
            .get(&format!("/sale?token={index}"))
            .expect_status(404);
    }
    for path in ["/docs/a", "/docs/a", "/sale/a"] {
        nodes[0].get(path).expect_status(404);
    }
    for _ in 0..3 {
        create_domain_client(&nodes[0])
            .get("/sale")
            .expect_status(302);
    }
    // None of these is recorded.
    let client = nodes[0].public_client();
    client
        .with_header("Prefer", "return=minimal")
        .get("/application")
        .expect_status(404);
    client.post("/form", &json!({})).expect_status(404);
    client.get(&"/long".repeat(103)).expect_status(404);

    let misses = wait_for_misses(
        &nodes[0],
        "",
        &[("/sale", 4), ("/sale", 3), ("/docs/a", 2), ("/sale/a", 1)],
    );
    assert_eq!(misses[0]["topReferrer"], "news.example.org");
    assert_eq!(
        (&misses[1]["domain"], &misses[1]["topReferrer"]),
        (&json!(HOST), &Value::Null)
    );
    let last_seen_at: Timestamp = misses[0]["lastSeenAt"].as_str().unwrap().parse().unwrap();
    assert!(start_time <= last_seen_at.as_second() && last_seen_at <= Timestamp::now());
    assert_eq!(
        list_misses(&nodes[0], &format!("domain={HOST}")),
        misses[1..2]
    );
    assert_eq!(list_misses(&nodes[0], "limit=2"), misses[..2]);

    create_alias(&nodes[0], "sale");
    api.create_link_with(
        &json!({ "alias": "docs", "url": make_target("docs"), "forwardPath": true }),
    );
    assert_eq!(
        list_misses(&nodes[0], ""),
        [misses[1].clone(), misses[3].clone()]
    );

    // A graceful shutdown writes the last misses, and a start prunes the obsolete ones.
    create_domain_client(&nodes[0])
        .get("/sale")
        .expect_status(302);
    api.delete(&make_link_path("docs")).expect_status(204);
    let get_stored_bytes = |node: &Node| {
        query_integer(
            backend,
            node,
            "SELECT CAST(length(data) AS bigint) FROM carom.miss_reports WHERE host = ''",
        )
    };
    let initial_bytes = get_stored_bytes(&nodes[0]);
    nodes.iter_mut().for_each(Node::stop);
    nodes[0].restart();
    wait_for_misses(&nodes[0], &format!("domain={HOST}"), &[("/sale", 4)]);
    wait_until("the misses are pruned", || {
        get_stored_bytes(&nodes[0]) < initial_bytes
    });
}

fn scan_is_bounded_and_evicts_no_frequent_path(backend: &Backend) {
    let mut node = backend.start_node();
    let mut stream = send_raw_request(&node, "");
    let reader = stream.try_clone().unwrap();
    let reader_thread = std::thread::spawn(|| read_until_closed(reader));
    // `$` makes a path an invalid code, so its 404 needs no database.
    for index in 0..20_000 {
        let path = match index % 4_000 {
            0 | 1 => "/frequent".to_owned(),
            _ => format!("/scan${index:05}.php"),
        };
        let request = format!("HEAD {path} HTTP/1.1\r\nHost: h\r\n\r\n");
        stream.write_all(request.as_bytes()).unwrap();
    }
    stream
        .write_all(b"HEAD /last HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
        .unwrap();
    assert_eq!(
        reader_thread
            .join()
            .unwrap()
            .matches("HTTP/1.1 404")
            .count(),
        20_001
    );
    node.stop();
    node.restart();
    wait_for_misses(&node, "limit=1", &[("/frequent", 10)]);
    assert_eq!(list_misses(&node, "limit=1000").len(), 1000);
    let stored_bytes = query_integer(
        backend,
        &node,
        "SELECT CAST(sum(length(data)) AS bigint) FROM carom.miss_reports",
    );
    assert!(stored_bytes <= 2_000 * 25, "{stored_bytes}");
}

#[test]
fn report_requires_admin_key_and_valid_parameters() {
    let node = Node::start();
    let get_report = |client: HttpClient, query| client.get(&format!("/api/v1/misses?{query}"));
    get_report(node.anonymous_client(), "").expect_status(401);
    get_report(create_client(&node, "team", "write"), "").expect_status(403);
    get_report(node.api_client(), "domain=unknown.example.com").expect_status(404);
    for query in ["limit=0", "limit=1001", "limit=x"] {
        assert_problem(get_report(node.api_client(), query), 400, Some("limit"));
    }
}
