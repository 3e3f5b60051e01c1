//! Postgres is unavailable, to all nodes or to one node.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use super::fleet::{
    Fleet, NO_WARM_UP_FLAGS, assert_click_count, assert_consistent_state, get_total_clicks,
    mutate_links, node_builder_for, wait_for_metric, wait_for_metric_increase,
};
use super::latency_probe::LatencyProbe;
use super::model::{ReferenceModel, RequestOutcome};
use super::traffic::TrafficGenerator;
use crate::support::helpers::{create_alias, wait_for_key_filter};
use crate::support::{FaultAction, FaultProxy, HttpResponse, Node, Postgres, wait_until};

pub const MAX_503_LATENCY: Duration = Duration::from_secs(2);
const HOT_LINK_COUNT: usize = 20;

#[test]
fn nodes_survive_killed_postgres() {
    run_outage_scenario("killed", Postgres::kill, Postgres::restart);
}

#[test]
fn nodes_survive_suspended_postgres() {
    run_outage_scenario("frozen", Postgres::suspend, Postgres::resume);
}

fn run_outage_scenario(name: &str, start_outage: fn(&mut Postgres), end_outage: fn(&mut Postgres)) {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let nodes = &fleet.nodes;
    // Links below `HOT_LINK_COUNT` are in the LRUs, the next is only in Redis, and the last is not
    // cached.
    let (redis_only_index, uncached_index) = (HOT_LINK_COUNT, HOT_LINK_COUNT + 1);
    let model = ReferenceModel::with_links(&nodes[0], HOT_LINK_COUNT + 2);
    let count_keys = || fleet.redis.count_records();
    wait_until("the links reach Redis", || {
        count_keys() == HOT_LINK_COUNT + 2
    });
    let matching_keys: Vec<String> = fleet
        .redis
        .query(&format!("KEYS *:{}", model.get_code(uncached_index)));
    fleet.redis.execute(&format!("DEL {}", matching_keys[0]));
    for (node, link_index) in nodes
        .iter()
        .flat_map(|node| (0..HOT_LINK_COUNT).map(move |link_index| (node, link_index)))
    {
        assert!(model.is_up_to_date(&node.public_client(), link_index));
    }
    nodes[1].get("/unknown").expect_status(404);
    let traffic = TrafficGenerator::start_for_links(&model, nodes, 0..HOT_LINK_COUNT);
    traffic.wait_for_requests(500);

    let latency_probe = LatencyProbe::start(&nodes[1]);
    // The first node receives only requests for the links in its LRU.
    let count_lookups = || {
        ["carom_redis_lookups_total", "carom_database_lookups_total"]
            .map(|name| nodes[0].get_metric(name))
    };
    let initial_lookup_counts = count_lookups();
    start_outage(&mut fleet.postgres);
    let outage_started_at = Instant::now();
    // Measure once while the connections still appear alive, and once after the node has detected
    // the outage.
    let initial_latency = measure_database_503_latency(&nodes[1], &model.get_code(uncached_index));
    for node in nodes {
        wait_for_metric(node, "carom_database_up", 0);
    }
    let max_latency = initial_latency.max(measure_database_503_latency(
        &nodes[1],
        &model.get_code(uncached_index),
    ));
    let delay = latency_probe.stop_and_get_max_delay();
    assert!(
        max_latency < MAX_503_LATENCY + delay,
        "a 503 took {max_latency:?}"
    );
    assert!(model.is_up_to_date(&nodes[1].public_client(), redis_only_index));
    nodes[1].get("/unknown").expect_status(503);
    nodes[1].get("/readyz").expect_status(200);
    nodes[1].wait_for_log("retrying until it responds");
    wait_until("the change log age grows and clicks are pending", || {
        nodes[1].get_metric("carom_change_log_age_seconds") > 1.0
            && nodes[1].get_metric("carom_clicks_waiting") > 0.0
    });
    traffic.wait_for_requests(100);
    assert_eq!(count_lookups(), initial_lookup_counts);
    let outage_ended_at = Instant::now();

    end_outage(&mut fleet.postgres);
    for node in nodes {
        model.edit_with_retry(node, 0);
        node.wait_for_log("the database is back");
    }
    mutate_links(&model, nodes);
    nodes[1].get("/unknown").expect_status(404);
    let requests = traffic.stop();
    requests
        .filter_by_time(outage_started_at..outage_ended_at)
        .assert_all_served();
    println!("Postgres {name}: slowest 503 {max_latency:?}");
    assert_click_count(&mut fleet.nodes, requests.click_count());
}

#[test]
fn event_loop_serves_hit_while_lookup_is_blocked() {
    let postgres = Postgres::start();
    let proxy = FaultProxy::start(postgres.address());
    let database_url = postgres.url_via(&[proxy.address()]);
    let node = Node::builder()
        .args([
            "--database",
            &database_url,
            "--workers",
            "1",
            "--no-warm-up",
        ])
        .start();
    let hit_path = format!("/{}", node.create_link("https://example.com/"));
    node.get(&hit_path).expect_status(302);
    wait_for_key_filter(&node);
    // The lookup's query is released only after the hit's response, so a loop that blocked on it
    // would always time out with 503. On a loaded machine a single attempt may time out too.
    wait_until("a lookup succeeds after a hit has overtaken it", || {
        let miss_path = format!("/stalled-{}", fastrand::u32(..));
        create_alias(&node, &miss_path[1..]);
        let (stall_sender, stall_receiver) = std::sync::mpsc::channel();
        proxy.set_hook(
            move |chunk| match chunk.is_from_client && chunk.contains("stalled-") {
                true if stall_sender.send(()).is_ok() => FaultAction::Stall,
                _ => FaultAction::Forward,
            },
        );
        thread::scope(|scope| {
            let miss = scope.spawn(|| node.get(&miss_path).status);
            let was_stalled = stall_receiver.recv_timeout(MAX_503_LATENCY).is_ok();
            node.get(&hit_path).expect_status(302);
            drop(stall_receiver);
            proxy.resume_forwarding();
            miss.join().unwrap() == 302 && was_stalled
        })
    });
}

/// Sends every kind of request that needs the database, concurrently, and returns the maximum
/// latency.
fn measure_database_503_latency(node: &Node, uncached_code: &str) -> Duration {
    let (link_path, edit_body) = (
        format!("/api/v1/urls/{uncached_code}"),
        json!({ "title": "t" }),
    );
    let create_body = json!({ "url": "https://example.com/new" });
    let calls: [&(dyn Fn() -> _ + Sync); 6] = [
        &|| node.get(&format!("/{uncached_code}")),
        &|| node.get(&format!("/unknown-{}", fastrand::u32(..))),
        &|| node.api_client().get(&link_path),
        &|| node.api_client().patch(&link_path, &edit_body),
        &|| node.api_client().post("/api/v1/urls", &create_body),
        &|| (node.api_client()).post("/api/v1/urls/batch", &json!({ "urls": [create_body] })),
    ];
    measure_max_503_latency(&calls)
}

/// Runs each of `calls` five times concurrently, asserts that all return 503, and returns the
/// maximum latency.
pub fn measure_max_503_latency(calls: &[&(dyn Fn() -> HttpResponse + Sync)]) -> Duration {
    thread::scope(|scope| {
        let measure_call = |call: &(dyn Fn() -> HttpResponse + Sync)| {
            let started_at = Instant::now();
            assert!(call().expect_status(503).header("retry-after").is_some());
            started_at.elapsed()
        };
        let threads: Vec<_> = (calls.iter().copied().cycle().take(5 * calls.len()))
            .map(|call| scope.spawn(move || measure_call(call)))
            .collect();
        let latencies = threads.into_iter().map(|thread| thread.join().unwrap());
        latencies.max().unwrap()
    })
}

#[test]
fn partitioned_node_serves_from_cache_and_catches_up() {
    let mut fleet = Fleet::start(&[]);
    let (nodes, model) = (
        &fleet.nodes,
        ReferenceModel::with_links(&fleet.nodes[0], HOT_LINK_COUNT),
    );
    model.wait_for_convergence(nodes);
    let traffic = TrafficGenerator::start(&model, nodes);
    nodes[1].get("/later").expect_status(404);

    fleet.proxies[1].start_black_hole();
    mutate_links(&model, &nodes[..1]);
    let create_body = json!({ "url": "https://example.com/later", "alias": "later" });
    nodes[0].api_client().create_link_with(&create_body);
    wait_for_metric(&nodes[1], "carom_database_up", 0);
    let response = nodes[1]
        .public_client()
        .send_request("HEAD", "/later", None)
        .unwrap();
    assert!(matches!(response.status, 302 | 503), "{response:?}");

    fleet.proxies[1].resume_forwarding();
    model.wait_for_convergence(nodes);
    assert_eq!(nodes[1].get_metric("carom_change_log_resets_total"), 0.0);
    assert_consistent_state(&model, traffic, &mut fleet.nodes);
}

/// The second node stalls at the database request that contains `text`, while holding locks.
fn run_stalled_edit_scenario(text: &'static str, action: FaultAction) {
    let mut fleet = Fleet::start(&[]);
    let model = ReferenceModel::with_links(&fleet.nodes[0], HOT_LINK_COUNT);
    model.wait_for_convergence(&fleet.nodes);
    let traffic = TrafficGenerator::start(&model, &fleet.nodes[..1]);

    let trigger = fleet.proxies[1].inject_once(text, action);
    let (api, code) = (fleet.nodes[1].api_client(), model.get_code(0));
    let stalled_edit = thread::spawn(move || {
        let edit_body = json!({ "url": "https://example.com/never" });
        api.patch(&format!("/api/v1/urls/{code}"), &edit_body)
            .status
    });
    trigger.wait_until_fired();
    fleet.nodes[1].process().suspend();
    // The first edit needs the lock on the change log's counter row; the second also needs the
    // link's row.
    model.edit_with_retry(&fleet.nodes[0], 1);
    model.edit_with_retry(&fleet.nodes[0], 0);

    fleet.nodes[1].process().resume();
    fleet.proxies[1].disconnect_all();
    assert_eq!(stalled_edit.join().unwrap(), 503);
    fleet.proxies[1].resume_forwarding();
    model.edit_with_retry(&fleet.nodes[1], 2);
    assert_consistent_state(&model, traffic, &mut fleet.nodes);
}

#[test]
fn node_suspended_holding_row_lock_blocks_writers_only_briefly() {
    run_stalled_edit_scenario("INSERT INTO carom.changes", FaultAction::Stall);
}

#[test]
fn node_suspended_mid_statement_blocks_writers_only_briefly() {
    run_stalled_edit_scenario("INSERT INTO carom.changes", FaultAction::StallLastByte);
}

#[test]
fn node_suspended_during_aggregation_loses_no_clicks() {
    let mut fleet = Fleet::start(&[]);
    let model = ReferenceModel::with_links(&fleet.nodes[0], HOT_LINK_COUNT);
    model.wait_for_convergence(&fleet.nodes);
    let trigger = fleet.proxies[1].inject_once("INSERT INTO carom.click_pages", FaultAction::Stall);
    // Disconnect the first node so that the second one runs the aggregation.
    fleet.proxies[0].disconnect_all();
    let second_node_clicks = TrafficGenerator::start(&model, &fleet.nodes[1..])
        .stop()
        .click_count();
    trigger.wait_until_fired();
    fleet.nodes[1].process().suspend();
    fleet.proxies[0].resume_forwarding();

    let traffic = TrafficGenerator::start(&model, &fleet.nodes[..1]);
    wait_for_metric_increase(&fleet.nodes[0], "carom_click_folds_total");
    let total_clicks = second_node_clicks + traffic.stop().assert_all_served().click_count();
    assert!(get_total_clicks(&fleet.nodes[0]) > Some(0));
    fleet.nodes[1].process().resume();
    fleet.proxies[1].resume_forwarding();
    assert_click_count(&mut fleet.nodes, total_clicks);
}

#[test]
fn node_started_without_postgres_reports_outage_and_retries() {
    let mut postgres = Postgres::start();
    let model = ReferenceModel::with_links(&node_builder_for(&postgres.url()).start(), 1);
    postgres.kill();
    let mut nodes = [(); 2].map(|()| node_builder_for(&postgres.url()).skip_ready_wait().start());
    let [node, node_to_stop] = &mut nodes;
    node.wait_for_log("retrying until it responds");
    node.get("/healthz").expect_status(200);
    node.get("/readyz").expect_status(503);
    assert_eq!(node.get_metric("carom_database_up"), 0.0);
    assert_eq!(
        model.request_link(&node.public_client(), "GET", 0),
        RequestOutcome::Unavailable
    );
    assert_eq!(get_total_clicks(node), None);
    node_to_stop.stop();

    postgres.restart();
    node.wait_until_ready();
    assert!(model.is_up_to_date(&node.public_client(), 0));
    model.edit_link(node, 0);
}

#[test]
fn refused_connection_is_not_outage_while_existing_connections_work() {
    let postgres = Postgres::start();
    let proxy = FaultProxy::start(postgres.address());
    let node = node_builder_for(&postgres.url_via(&[proxy.address()])).start();
    let model = ReferenceModel::with_links(&node, 4);
    // Simulate `max_connections` being reached. Stalled queries make the node open more
    // connections.
    let initial_connection_count = proxy.connection_count();
    proxy.set_hook(
        move |chunk| match chunk.connection_id >= initial_connection_count {
            true => FaultAction::Disconnect,
            false => FaultAction::Stall,
        },
    );
    thread::scope(|scope| {
        for link_index in 0..4 {
            let (path, api) = (
                format!("/api/v1/urls/{}", model.get_code(link_index)),
                node.api_client(),
            );
            scope.spawn(move || api.get(&path));
        }
        node.wait_for_log("retrying until it responds");
        proxy.set_hook(
            move |chunk| match chunk.connection_id >= initial_connection_count {
                true => FaultAction::Disconnect,
                false => FaultAction::Forward,
            },
        );
        proxy.resume_forwarding();
    });
    wait_for_metric(&node, "carom_database_up", 1);
}

#[test]
fn suspended_postgres_is_detected_over_unix_socket() {
    let mut postgres = Postgres::start();
    let (directory, port) = (postgres.socket_directory(), postgres.address().port());
    let query = format!("host={}&port={port}", directory.display());
    let mut nodes = [node_builder_for(&format!("postgres://carom@/postgres?{query}")).start()];
    let model = ReferenceModel::with_links(&nodes[0], HOT_LINK_COUNT);
    model.wait_for_convergence(&nodes);
    let traffic = TrafficGenerator::start(&model, &nodes);
    postgres.suspend();
    wait_for_metric(&nodes[0], "carom_database_up", 0);
    postgres.resume();
    wait_for_metric(&nodes[0], "carom_database_up", 1);
    assert_consistent_state(&model, traffic, &mut nodes);
}

#[test]
fn plain_create_is_one_statement_and_survives_lost_request_or_response() {
    let postgres = Postgres::start();
    let proxy = FaultProxy::start(postgres.address());
    let node = node_builder_for(&postgres.url_via(&[proxy.address()])).start();
    for (action, expected_row_count) in [
        (FaultAction::Disconnect, 1_i64),
        (FaultAction::DropResponse, 2),
    ] {
        let trigger = proxy.inject_once("INSERT INTO carom.links", action);
        let url = format!("https://example.com/{expected_row_count}");
        let response = node
            .api_client()
            .post("/api/v1/urls", &json!({ "url": url }));
        trigger.wait_until_fired();
        // If the machine is too slow for the node's internal retry, the client has to retry.
        let code = match response.status {
            503 => node.create_link(&url),
            _ => response.expect_status(201).json()["code"]
                .as_str()
                .unwrap()
                .into(),
        };
        let response = node.get(&format!("/{code}"));
        assert_eq!(response.header("location"), Some(&*url));
        assert_eq!(
            postgres.query_value::<i64>("SELECT count(*) FROM carom.links"),
            expected_row_count
        );
    }
}

#[test]
fn create_is_durable_with_synchronous_commit_off() {
    let postgres = Postgres::builder()
        .setting("synchronous_commit=off")
        .start();
    let node = node_builder_for(&postgres.url()).start();
    postgres.execute(
        "ALTER TABLE carom.links ADD CHECK (current_setting('synchronous_commit') = 'on')",
    );
    node.create_link("https://example.com/");
}

#[test]
fn partitioned_node_is_unready_only_while_peer_is_current() {
    let fleet = Fleet::start(&[]);
    let wait_for_readiness = |node: &Node, status| {
        wait_until(&format!("/readyz returns {status}"), || {
            node.get("/readyz").status == status
        });
    };
    let [partitioned_node, peer] = &fleet.nodes;
    let latency_probe = LatencyProbe::start(peer);
    let partitioned_at = Instant::now();
    fleet.proxies[0].start_black_hole();
    wait_for_readiness(partitioned_node, 503);
    let detection_time = partitioned_at.elapsed();
    let delay = latency_probe.stop_and_get_max_delay();
    assert!(
        detection_time < Duration::from_secs(5) + delay,
        "{detection_time:?}"
    );
    partitioned_node.get("/healthz").expect_status(200);

    fleet.proxies[1].disconnect_all();
    wait_for_readiness(partitioned_node, 200);
    wait_until("both nodes stay ready beyond the detection time", || {
        for node in &fleet.nodes {
            node.get("/readyz").expect_status(200);
        }
        peer.get_metric("carom_change_log_age_seconds") > 5.0
    });

    fleet.proxies[1].resume_forwarding();
    wait_for_readiness(partitioned_node, 503);
    fleet.proxies[0].resume_forwarding();
    wait_for_readiness(partitioned_node, 200);
    assert!(partitioned_node.get_metric("carom_change_log_age_seconds") < 5.0);
}
