//! `kill -9`, and commits whose responses are lost.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::json;

use super::fleet::{Fleet, assert_click_count, assert_clicks_in_range, get_total_clicks};
use super::latency_probe::LatencyProbe;
use super::model::{ReferenceModel, RequestOutcome};
use super::traffic::{PeriodicTask, TrafficGenerator};
use crate::support::{Backend, FaultAction, wait_until};

pub const CLICK_LOSS_WINDOW: Duration = Duration::from_secs(1);

on_both_backends!(sigkill_loses_no_links_and_at_most_one_second_of_clicks);

fn sigkill_loses_no_links_and_at_most_one_second_of_clicks(backend: &Backend) {
    let mut nodes = [backend.start_node()];
    let model = ReferenceModel::with_links(&nodes[0], 20);
    let created_links = Arc::new(Mutex::new(HashMap::new()));
    let creators = [(); 3].map(|()| {
        let (api, created_links) = (nodes[0].api_client(), Arc::clone(&created_links));
        PeriodicTask::start(Duration::from_millis(5), move || {
            let url = format!("https://example.com/new/{}", fastrand::u64(..));
            let response = api.send_json("POST", "/api/v1/urls", &json!({ "url": url }));
            if let Some(response) = response.ok().filter(|response| response.status != 503) {
                let code = response.expect_status(201).json()["code"]
                    .as_str()
                    .unwrap()
                    .to_owned();
                assert_eq!(created_links.lock().insert(code, url), None);
            }
        })
    });
    let (traffic, latency_probe) = (
        TrafficGenerator::start(&model, &nodes),
        LatencyProbe::start(&nodes[0]),
    );
    // Run for several times `CLICK_LOSS_WINDOW`, and kill at a random point between two batches.
    traffic.run_for(Duration::from_millis(fastrand::u64(2_500..3_000)));
    let killed_at = Instant::now();
    nodes[0].kill();
    let (requests, delay) = (traffic.stop(), latency_probe.stop_and_get_max_delay());
    drop(creators);

    nodes[0].restart();
    let created_links = created_links.lock();
    assert!(!created_links.is_empty());
    for (code, url) in created_links.iter() {
        let response = nodes[0]
            .public_client()
            .send_request("HEAD", &format!("/{code}"), None);
        assert_eq!(response.unwrap().location(), Some(&**url));
    }
    assert!(!created_links.contains_key(&nodes[0].create_link("https://example.com/after")));
    let recent_requests =
        requests.filter_by_time(killed_at - CLICK_LOSS_WINDOW - delay..Instant::now());
    let (served_clicks, recent_clicks) = (requests.click_count(), recent_requests.click_count());
    let max_clicks = served_clicks + requests.count_outcome(RequestOutcome::ConnectionLost);
    let counted_clicks =
        assert_clicks_in_range(&mut nodes, served_clicks - recent_clicks..=max_clicks);
    let lost_clicks = served_clicks.saturating_sub(counted_clicks);
    println!(
        "kill -9 lost {lost_clicks} of {served_clicks} clicks; the last second had {recent_clicks}"
    );
}

#[test]
fn batch_resent_after_aggregation_is_counted_once() {
    let mut fleet = Fleet::start(&[]);
    let model = ReferenceModel::with_links(&fleet.nodes[0], 20);
    model.wait_for_convergence(&fleet.nodes);
    // The commit succeeds but its response is dropped. Retries are then disconnected.
    let (mut upload_connection, mut has_dropped_response) = (None, false);
    let retry_count = Arc::new(Mutex::new(0));
    let hook_retry_count = Arc::clone(&retry_count);
    fleet.proxies[1].set_hook(move |chunk| {
        if chunk.contains("INSERT INTO carom.click_runs") {
            upload_connection = Some(chunk.connection_id);
            if has_dropped_response {
                *hook_retry_count.lock() += 1;
                return FaultAction::Disconnect;
            }
        }
        if upload_connection == Some(chunk.connection_id)
            && chunk.is_from_client
            && chunk.contains("COMMIT\0")
        {
            (upload_connection, has_dropped_response) = (None, true);
            return FaultAction::DropResponse;
        }
        FaultAction::Forward
    });
    let traffic = TrafficGenerator::start(&model, &fleet.nodes[1..]);
    wait_until("the batch is aggregated and resent", || {
        get_total_clicks(&fleet.nodes[0]) > Some(0) && *retry_count.lock() > 0
    });
    assert!(fleet.nodes[1].get_metric("carom_clicks_waiting") > 0.0);

    fleet.proxies[1].set_hook(|_| FaultAction::Forward);
    traffic.wait_for_requests(100);
    assert_click_count(
        &mut fleet.nodes,
        traffic.stop().assert_all_served().click_count(),
    );
}

#[test]
fn edit_with_lost_commit_response_returns_503_and_propagates() {
    let fleet = Fleet::start(&[]);
    let model = ReferenceModel::with_links(&fleet.nodes[0], 1);
    model.wait_for_convergence(&fleet.nodes);
    let mut edit_connection = None;
    fleet.proxies[0].set_hook(move |chunk| {
        if chunk.contains("INSERT INTO carom.changes") {
            edit_connection = Some(chunk.connection_id);
        }
        match edit_connection == Some(chunk.connection_id)
            && chunk.is_from_client
            && chunk.contains("COMMIT\0")
        {
            true => FaultAction::DropResponse,
            false => FaultAction::Forward,
        }
    });
    let status = model.send_write(&model.plan_write(0, false), &fleet.nodes[0].api_client());
    assert_eq!(status, Some(503));
    model.wait_for_convergence(&fleet.nodes);
}
