//! Latency reports, metrics, health checks and the shutdown summary.

use regex_automata::meta::Regex;
use serde_json::Value;

use crate::support::helpers::*;
use crate::support::{
    API_KEY, Node, ReservedPort, Signal, build_carom_command, run_command, wait_for_value,
    wait_until,
};

#[test]
fn all_latency_reports_count_every_request() {
    let mut node = Node::builder().args(["--no-warm-up"]).start();
    // Uses a generated code: an alias's change log entry could evict it between two requests.
    let code = node.create_link(&make_target("a"));
    (0..20).for_each(|_| assert_redirects_to(&node, &code, &make_target("a")));
    let report = wait_for_value("the requests are reported", || {
        let report = node
            .api_client()
            .get("/api/v1/latency")
            .expect_status(200)
            .json();
        let get_request_count = |tier| &report["sinceStart"]["bySource"][tier]["requests"];
        (get_request_count("lru") == 19 && get_request_count("database") == 1)
            .then(|| report.clone())
    });
    for window in [&report["lastMinute"], &report["sinceStart"]] {
        assert_eq!(window["hitRatios"]["lru"], 0.95);
        let micros = ["p50", "p90", "p99", "p999", "p9999", "max"]
            .map(|name| window["bySource"]["lru"][name].as_f64().unwrap());
        assert!(micros[0] > 0.0 && micros.is_sorted(), "{micros:?}");
    }
    for (series, value) in [
        (r#"requests_total{source="lru",status="302"}"#, 19.0),
        (r#"request_duration_seconds_count{source="lru"}"#, 19.0),
        ("links_created_total", 1.0),
        ("database_up", 1.0),
    ] {
        assert_eq!(
            node.get_metric(&format!("carom_{series}")),
            value,
            "{series}"
        );
    }

    let mut command = build_carom_command();
    command.args(["latency", "--server", &format!("http://{}", node.address())]);
    let unauthenticated_output = command.output().unwrap();
    let stderr = String::from_utf8(unauthenticated_output.stderr).unwrap();
    assert!(!unauthenticated_output.status.success() && stderr.contains("--api-key"));
    let histogram_output = run_command(command.env("CAROM_API_KEY", API_KEY));
    assert!(histogram_output.contains("p99.9") && histogram_output.contains("95.00%"));
    let json_output: Value = serde_json::from_str(&run_command(command.arg("--json"))).unwrap();
    assert_eq!(json_output["sinceStart"]["bySource"]["lru"]["requests"], 19);

    node.stop();
    let summary = node.wait_for_log("stopped").raw;
    assert!(
        summary.contains("p99") && summary.contains("95"),
        "{summary}"
    );
}

#[test]
fn latency_command_merges_nodes_and_writes_html() {
    let nodes = [7, 5].map(|request_count| {
        let node = Node::builder().args(["--no-warm-up"]).start();
        let code = node.create_link(&make_target("a"));
        (0..=request_count).for_each(|_| assert_redirects_to(&node, &code, &make_target("a")));
        node
    });
    let [first_url, second_url] = nodes
        .each_ref()
        .map(|node| format!("http://{}", node.address()));
    let directory = tempfile::tempdir().unwrap();
    let html_path = directory.path().join("latency.html");
    let build_command = |second_url: &str| {
        let mut command = build_carom_command();
        command.args(["latency", "--json", "--api-key", API_KEY]);
        command.args(["--server", &first_url, "--server", second_url]);
        command.arg("--html").arg(&html_path);
        command
    };
    wait_until("the merged report has the hits of both nodes", || {
        let report: Value =
            serde_json::from_str(&run_command(&mut build_command(&second_url))).unwrap();
        report["sinceStart"]["bySource"]["lru"]["requests"] == 12
    });
    let html = std::fs::read_to_string(&html_path).unwrap();
    let version = concat!("UTC · carom ", env!("CARGO_PKG_VERSION"), " · 2 nodes");
    for text in [
        version,
        &first_url,
        &second_url,
        "Memory</td><td class=\"number\">12<",
    ] {
        assert!(html.contains(text), "no {text} in {html}");
    }

    let closed_port = ReservedPort::reserve();
    let closed_url = format!("http://{}", closed_port.address());
    for (url, expected_error) in [
        (&first_url, "are the same node"),
        (&closed_url, &closed_url),
    ] {
        let output = build_command(url).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(stderr.contains(expected_error), "{stderr}");
    }
}

#[test]
fn grafana_dashboard_queries_only_exported_metrics_and_labels() {
    let node = Node::builder().start();
    create_alias(&node, "a");
    let metrics = wait_for_value("a request is reported", || {
        let metrics = node.api_client().get("/metrics").expect_status(200).text();
        metrics.contains("carom_requests_total{").then_some(metrics)
    });
    let build_info = concat!(
        "carom_build_info{version=\"",
        env!("CARGO_PKG_VERSION"),
        "\"} 1"
    );
    assert!(metrics.contains(build_info), "{metrics}");

    let dashboard: Value =
        serde_json::from_str(include_str!("../../../deploy/grafana.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let selector_pattern = Regex::new(r"carom_\w+\{[^}]*\}").unwrap();
    let label_pattern = Regex::new(r"\w+[=!]").unwrap();
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"].as_str().unwrap();
        let selectors = Vec::from_iter(selector_pattern.find_iter(query));
        assert_eq!(selectors.len(), query.matches("carom_").count(), "{query}");
        for selector in selectors {
            let (name, matchers) = query[selector.range()].split_once('{').unwrap();
            let sample = (metrics.lines())
                .find(|line| line.split(['{', ' ']).next() == Some(name))
                .unwrap_or_else(|| panic!("{name} is not exported"));
            for label in label_pattern.find_iter(matchers) {
                let label = &matchers[label.start()..label.end() - 1];
                let is_scrape_label = ["job", "instance"].contains(&label);
                assert!(
                    is_scrape_label || sample.contains(&format!("{label}=")),
                    "{name} has no {label}"
                );
            }
        }
    }
}

#[test]
fn admin_listener_removes_api_and_metrics_from_public_port() {
    let flags = ["--admin-listen", "127.0.0.1:0"];
    let node = Node::builder().args(flags).start();
    create_alias(&node, "a");
    assert_redirects_to(&node, "a", &make_target("a"));
    for path in ["/metrics", "/api/v1/latency", "/api/v1/urls/a"] {
        node.public_client()
            .with_api_key(API_KEY)
            .get(path)
            .expect_status(404);
    }
    let admin_client = node.anonymous_client();
    let metrics = admin_client.get("/metrics").expect_status(200).text();
    assert!(metrics.ends_with("# EOF\n"));
    admin_client.get("/api/v1/urls/a").expect_status(401);
    for path in ["/healthz", "/readyz"] {
        node.get(path).expect_status(200);
        admin_client.get(path).expect_status(200);
    }
}

#[test]
fn node_is_live_but_not_ready_until_database_responds() {
    let closed_port = ReservedPort::reserve();
    let url = format!("postgres://carom@{}/carom", closed_port.address());
    let builder = Node::builder().args(["--database", &url]).skip_ready_wait();
    let mut node = builder.expect_error("Postgres").start();
    node.get("/healthz").expect_status(200);
    node.get("/readyz").expect_status(503);
    assert!(
        node.get("/a")
            .expect_status(503)
            .header("retry-after")
            .is_some()
    );
    assert_eq!(node.get_metric("carom_database_up"), 0.0);
    node.stop();
}

#[test]
fn draining_node_is_not_ready_but_serves_until_second_signal() {
    let mut node = Node::builder().args(["--drain", "1h"]).start();
    create_alias(&node, "a");
    node.process().send_signal(Signal::TERM);
    // A keep-alive connection may be closed when draining begins.
    let get_status = |path| {
        node.public_client()
            .send_request("GET", path, None)
            .map(|response| response.status)
    };
    wait_until("the node is draining", || {
        matches!(get_status("/readyz"), Ok(503))
    });
    wait_until("the node redirects", || matches!(get_status("/a"), Ok(302)));
    node.stop();
}
