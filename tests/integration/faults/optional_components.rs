//! The fault-tolerance guarantees also apply to a node that runs all optional components, each with
//! its own threads.

use std::thread;
use std::time::{Duration, Instant};

use carom::store::postgres::connect::PostgresAddress;
use carom::store::{DatabaseLocation, QueryTimeout, Store};
use serde_json::json;
use tempfile::NamedTempFile;

use super::fleet::{assert_click_count, node_builder_for};
use super::latency_probe::LatencyProbe;
use super::model::{ReferenceModel, build_versioned_url};
use super::outages::{MAX_503_LATENCY, measure_max_503_latency};
use super::traffic::TrafficGenerator;
use crate::support::{MockServer, Postgres, wait_until};

/// The shutdown grace period that docs/operations.md and docs/deploy.md recommend.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DB_CONNECTIONS: usize = 24;

#[test]
fn suspended_postgres_causes_timely_503_and_shutdown_loses_no_clicks() {
    let (mut postgres, receiver) = (Postgres::start(), MockServer::start());
    let blocklist = NamedTempFile::new().unwrap();
    std::fs::write(&blocklist, "blocked.example\n").unwrap();
    let node = node_builder_for(&postgres.url())
        .args(["--codes=snowflake", "--node-id=7", "--sweep-every=1s"])
        .args(["--public", "--rate-capacity=1000"])
        .args(["--blocklist", blocklist.path().to_str().unwrap()]);
    let mut nodes = [node.start()];
    let (node, api) = (&nodes[0], nodes[0].api_client());
    let webhook = json!({ "url": receiver.url("/") });
    api.post("/api/v1/webhooks", &webhook).expect_status(201);
    let model = ReferenceModel::with_links(node, 20);
    let limited_code =
        api.create_link_with(&json!({ "url": build_versioned_url(20, 0), "maxClicks": 100 }));
    let (code, create_body) = (
        model.get_code(0),
        json!({ "url": build_versioned_url(21, 0) }),
    );
    let browser_client =
        (node.public_client()).with_header("User-Agent", "Mozilla/5.0 (X11; Linux) Firefox/140");
    browser_client
        .get(&format!("/{limited_code}"))
        .expect_status(302);
    postgres.wait_for_change_log_sync(node);
    model.wait_for_convergence(&nodes);
    wait_until("events are delivered", || {
        node.get_metric("carom_webhooks_delivered_total") > 0.0
    });
    let (traffic, latency_probe) = (
        TrafficGenerator::start(&model, &nodes),
        LatencyProbe::start(node),
    );

    postgres.suspend();
    let report = Some(&b"category=spam"[..]);
    let max_latency = measure_max_503_latency(&[
        &|| browser_client.get(&format!("/{limited_code}")),
        &|| {
            browser_client
                .send_request("POST", &format!("/{code}+"), report)
                .unwrap()
        },
        &|| node.anonymous_client().post("/api/v1/urls", &create_body),
        &|| api.post("/api/v1/urls", &create_body),
        &|| api.post("/api/v1/webhooks", &webhook),
        &|| api.get(&format!("/api/v1/urls/{code}/stats")),
    ]);
    assert!(
        max_latency < MAX_503_LATENCY + latency_probe.stop_and_get_max_delay(),
        "{max_latency:?}"
    );
    let expected_clicks = 1 + traffic.stop().assert_all_served().click_count();
    let signalled_at = Instant::now();
    nodes[0].stop();
    let shutdown_duration = signalled_at.elapsed();
    println!(
        "with Postgres suspended: slowest 503 {max_latency:?}, and a stop takes {shutdown_duration:?}"
    );
    assert!(shutdown_duration < SHUTDOWN_TIMEOUT);

    postgres.resume();
    nodes[0].restart();
    assert_click_count(&mut nodes, expected_clicks);
}

#[test]
fn pool_serves_more_threads_than_connections() {
    let postgres = Postgres::start();
    let url = postgres.url() + "?connect_timeout=60";
    let store = Store::new(DatabaseLocation::Postgres(
        PostgresAddress::parse(&url).unwrap().into(),
    ));
    let run_slow_query = || {
        store.read(QueryTimeout::Background, |_| {
            thread::sleep(Duration::from_millis(300));
            Ok(())
        })
    };
    thread::scope(|scope| {
        for _ in 0..2 * MAX_DB_CONNECTIONS {
            scope.spawn(|| {
                wait_until("the thread acquires a connection", || {
                    run_slow_query().is_ok()
                })
            });
        }
    });
    let connection_count_sql =
        "SELECT count(*) FROM pg_stat_activity WHERE client_addr IS NOT NULL";
    assert!((1..=MAX_DB_CONNECTIONS as i64).contains(&postgres.query_value(connection_count_sql)));
}
