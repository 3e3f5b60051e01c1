//! Click events, delivered to a file, to ClickHouse and to a failing server.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::analytics::send_visit;
use crate::support::helpers::*;
use crate::support::{Backend, MockServer, Node, wait_until};

on_both_backends!(file_gets_one_line_per_click);

fn parse_events(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn file_gets_one_line_per_click(backend: &Backend) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("clicks.jsonl");
    let flags = [
        "--click-events",
        path.to_str().unwrap(),
        "--trusted-proxy=127.0.0.1",
        "--country-header=Country",
    ];
    let mut node = backend.node_builder().args(flags).start();
    let (api, client) = (node.api_client(), node.public_client());
    api.post("/api/v1/domains", &json!({ "host": "go.example" }))
        .expect_status(201);
    let rules = json!([{ "systems": ["linux"], "url": make_target("linux") }]);
    create_batch(
        &node,
        [
            json!({ "alias": "Sale", "url": make_target("sale"), "ignoreCase": true, "domain": "go.example" }),
            json!({ "alias": "docs", "url": make_target("docs"), "forwardPath": true, "rules": rules }),
            json!({ "alias": "once", "url": make_target("once"), "maxClicks": 1 }),
        ],
    );
    let referred_client = (client.with_header("Host", "go.example"))
        .with_header("Referer", "https://www.News.example/a?b")
        .with_header("Country", "de");
    send_visit(&referred_client, "/SALE", 1).expect_status(302);
    client.get("/docs/private").expect_status(302);
    send_visit(&client, "/docs", 1).expect_status(302);
    client.get("/unknown").expect_status(404);
    let read_events = || parse_events(&std::fs::read_to_string(&path).unwrap_or_default());
    wait_until("three events are delivered", || {
        node.get_metric("carom_click_events_delivered_total") == 3.0
    });
    let mut events = read_events();
    std::fs::rename(&path, directory.path().join("rotated")).unwrap();
    send_visit(&client, "/once", 1).expect_status(302);
    node.stop();
    events.extend(read_events());

    let mut ids = BTreeSet::new();
    for event in events
        .iter_mut()
        .map(|event| event.as_object_mut().unwrap())
    {
        assert!(ids.insert(event.remove("id").unwrap().to_string()));
        let time: jiff::Timestamp = serde_json::from_value(event.remove("time").unwrap()).unwrap();
        assert!(time.duration_until(jiff::Timestamp::now()).as_secs().abs() < 600);
    }
    let build_event = |code, target| {
        json!({
            "domain": null, "code": code, "target": make_target(target), "referrer": null, "country": null,
            "browser": "Firefox", "system": "Linux", "device": "Desktop", "bot": false,
        })
    };
    let mut expected = [
        ("Sale", "sale"),
        ("docs", "docs"),
        ("docs", "linux"),
        ("once", "once"),
    ]
    .map(|(code, target)| build_event(code, target));
    for (field, value) in [
        ("domain", "go.example"),
        ("referrer", "news.example"),
        ("country", "DE"),
    ] {
        expected[0][field] = value.into();
    }
    for field in ["browser", "system", "device"] {
        expected[1][field] = Value::Null;
    }
    expected[1]["bot"] = true.into();
    events.sort_by_key(|event| event["target"].to_string());
    expected.sort_by_key(|event| event["target"].to_string());
    assert_eq!(events, expected);
}

/// Uses the table and the URL that the manual gives.
#[cfg(target_os = "linux")]
#[test]
fn clickhouse_gets_every_click_after_outage_and_restart() {
    let manual = include_str!("../../../docs/analytics.md");
    let find_between = |start, end| {
        manual
            .split_once(start)
            .unwrap()
            .1
            .split_once(end)
            .unwrap()
            .0
    };
    let mut clickhouse = crate::support::ClickHouse::start();
    clickhouse.run_query(find_between("```sql\n", "```"));
    let url = clickhouse.url(find_between(":8123/?", "'"));
    let mut node = Node::builder().args(["--click-events", &url]).start();
    create_alias(&node, "a");
    let send_visits = |node: &Node| {
        let client = node.public_client();
        (0..20).for_each(|visitor| drop(send_visit(&client, "/a", visitor).expect_status(302)));
        client.get("/a").expect_status(302);
    };
    send_visits(&node);
    wait_until("the events are delivered", || {
        node.get_metric("carom_click_events_delivered_total") == 21.0
    });
    clickhouse.kill();
    send_visits(&node);
    wait_until("the events are spooled", || {
        node.get_metric("carom_click_events_waiting") == 21.0
    });
    node.wait_for_log("cannot deliver click events yet");
    assert!(!format!("{:?}", node.log_lines()).contains("secret@"));
    wait_for_clicks(&node, "a", 42);
    node.kill();
    clickhouse.restart();
    node.restart();
    let sql = "SELECT count(), sum(bot), countIf(browser = 'Firefox') FROM clicks FINAL \
               WHERE code = 'a' AND time BETWEEN now() - 600 AND now() + 600";
    wait_until("ClickHouse has every click", || {
        clickhouse.run_query(sql) == "42\t2\t40\n"
    });
}

#[test]
fn rejected_events_are_resent_with_same_ids_and_spool_is_bounded() {
    let (is_healthy, bodies) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(Mutex::new(Vec::new())),
    );
    let sink = MockServer::with_handler({
        let (is_healthy, bodies) = (Arc::clone(&is_healthy), Arc::clone(&bodies));
        move |request| {
            let is_accepted = is_healthy.load(Ordering::SeqCst);
            bodies
                .lock()
                .push((is_accepted, request["body"].as_str().unwrap().to_owned()));
            (
                if is_accepted { "200 " } else { "503 " }.into(),
                String::new(),
            )
        }
    });
    let node = Node::builder()
        .args(["--click-events", &sink.url("/"), "--spool-size", "20KiB"])
        .expect_error("the click event spool is full")
        .start();
    create_alias(&node, "a");
    node.get("/a").expect_status(302);
    wait_until("a delivery fails", || {
        node.get_metric("carom_click_event_failures_total") > 0.0
    });
    let client = node.public_client();
    (0..299).for_each(|_| drop(client.get("/a").expect_status(302)));
    wait_for_clicks(&node, "a", 300);
    wait_until("events are dropped", || {
        node.get_metric("carom_click_events_dropped_total") > 0.0
    });
    assert!(node.get_metric("carom_click_event_spool_bytes") <= 20_480.0);
    is_healthy.store(true, Ordering::SeqCst);
    wait_until("every event is delivered or dropped", || {
        node.get_metric("carom_click_events_delivered_total")
            + node.get_metric("carom_click_events_dropped_total")
            == 300.0
    });
    let bodies = bodies.lock();
    assert!(!bodies[0].0 && bodies.contains(&(true, bodies[0].1.clone())));
}

#[test]
fn invalid_sink_is_rejected_at_startup() {
    for (sink, expected_error) in [
        ("ftp://user:secret@127.0.0.1/", "must be a URL"),
        ("/dev/null/clicks", "cannot be written"),
    ] {
        let output = crate::support::build_carom_command()
            .args(["serve", "--listen=127.0.0.1:0", "--click-events", sink])
            .output()
            .unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            stderr.contains(expected_error) && !stderr.contains("secret"),
            "{stderr}"
        );
    }
}
