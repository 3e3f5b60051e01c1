//! Creates, edits, deletes, redirects and faults in random order, checked against the reference
//! model.
//!
//! `CAROM_TEST_SEED` selects the faults and the writes, and `CAROM_TEST_SECONDS` sets the duration.
//! Their interleaving depends on thread scheduling.

use std::collections::HashSet;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;

use super::crashes::CLICK_LOSS_WINDOW;
use super::fleet::{Fleet, assert_clicks_in_range};
use super::latency_probe::LatencyProbe;
use super::model::{ReferenceModel, RequestOutcome, build_versioned_url};
use super::traffic::{PeriodicTask, TrafficGenerator};
use crate::support::helpers::read_env_setting;
use crate::support::{
    FaultAction, HttpClient, build_carom_command, run_command, wait_for_value, wait_until,
};

#[derive(Clone, Copy, Debug)]
enum Fault {
    RedisKilled,
    RedisFlushed,
    RedisSuspended,
    RedisFull,
    RedisRestored,
    PostgresKilled,
    PostgresSuspended,
    NewEpoch,
    CommitResponseLost,
    NodeDisconnected,
    NodeBlackHoled,
    NodeSuspended,
    NodeRestarted,
    NodeKilled,
}

use Fault::*;

const ALL_FAULTS: [Fault; 14] = [
    RedisKilled,
    RedisFlushed,
    RedisSuspended,
    RedisFull,
    RedisRestored,
    PostgresKilled,
    PostgresSuspended,
    NewEpoch,
    CommitResponseLost,
    NodeDisconnected,
    NodeBlackHoled,
    NodeSuspended,
    NodeRestarted,
    NodeKilled,
];

#[test]
fn two_nodes_match_model_under_random_faults() {
    let seed = read_env_setting("CAROM_TEST_SEED", 1);
    let test_duration = Duration::from_secs(read_env_setting("CAROM_TEST_SECONDS", 13));
    println!("CAROM_TEST_SEED={seed}");
    let mut rng = Rng::with_seed(seed);
    let mut fleet = Fleet::start(&["--cache-size", "8KiB"]);
    let model = ReferenceModel::with_links(&fleet.nodes[0], 100);
    let mut writer = RandomWriter {
        model: model.clone(),
        api_clients: fleet.nodes.each_ref().map(|node| node.api_client()),
        rng: rng.fork(),
        indeterminate_links: HashSet::new(),
    };
    let writer = PeriodicTask::start(Duration::from_millis(5), move || writer.send_random_write());
    let traffic = [0, 1]
        .map(|node_index| TrafficGenerator::start(&model, &fleet.nodes[node_index..=node_index]));

    let (deadline, mut pending_faults) = (Instant::now() + test_duration, Vec::new());
    let (mut fault_count, mut loss_windows) = (0, [Vec::new(), Vec::new()]);
    while Instant::now() < deadline {
        if pending_faults.is_empty() {
            pending_faults.extend(ALL_FAULTS);
            rng.shuffle(&mut pending_faults);
        }
        let (fault, node_index) = (pending_faults.pop().unwrap(), rng.usize(..2));
        // Most faults are short. Some exceed the node's timeouts.
        let max_duration_ms = if rng.u8(..6) == 0 { 3_000 } else { 500 };
        let fault_duration = Duration::from_millis(rng.u64(50..max_duration_ms));
        println!("{fault:?} (node {node_index}) for {fault_duration:?}");
        loss_windows[node_index].extend(inject_fault(
            &mut fleet,
            fault,
            node_index,
            fault_duration,
        ));
        fault_count += 1;
        writer.assert_running();
        traffic
            .iter()
            .for_each(|traffic| traffic.wait_for_requests(20));
    }

    drop(writer);
    model.wait_for_convergence(&fleet.nodes);
    let (mut served_clicks, mut max_lost_clicks, mut interrupted_requests) = (0, 0, 0);
    for (requests, loss_windows) in traffic
        .map(TrafficGenerator::stop)
        .into_iter()
        .zip(loss_windows)
    {
        served_clicks += requests.click_count();
        interrupted_requests += requests.count_outcome(RequestOutcome::ConnectionLost);
        max_lost_clicks += (loss_windows
            .into_iter()
            .map(|window| requests.filter_by_time(window).click_count()))
        .sum::<u64>();
    }
    let expected =
        served_clicks.saturating_sub(max_lost_clicks)..=served_clicks + interrupted_requests;
    let counted_clicks = assert_clicks_in_range(&mut fleet.nodes, expected);
    let link_count = model.len();
    println!(
        "{fault_count} faults, {link_count} links, {served_clicks} clicks served and {counted_clicks} counted"
    );
}

/// Injects `fault` for `fault_duration`. Returns the time window in which the node may have lost
/// clicks.
fn inject_fault(
    fleet: &mut Fleet,
    fault: Fault,
    node_index: usize,
    fault_duration: Duration,
) -> Option<Range<Instant>> {
    let (postgres, redis) = (&mut fleet.postgres, &mut fleet.redis);
    let (node, proxy) = (&mut fleet.nodes[node_index], &fleet.proxies[node_index]);
    let snapshot = matches!(fault, RedisRestored).then(|| redis.create_snapshot());
    let mut loss_window = None;
    match fault {
        RedisKilled => redis.kill(),
        RedisFlushed => redis.flush_all(),
        RedisSuspended => redis.suspend(),
        RedisFull => redis.set_maxmemory(1),
        RedisRestored => {}
        PostgresKilled => postgres.kill(),
        PostgresSuspended => postgres.suspend(),
        NewEpoch => drop(run_command(build_carom_command().args([
            "restored",
            "--database",
            &postgres.url(),
        ]))),
        CommitResponseLost => {
            proxy.set_hook(
                |chunk| match chunk.is_from_client && chunk.contains("COMMIT\0") {
                    true => FaultAction::DropResponse,
                    false => FaultAction::Forward,
                },
            )
        }
        NodeDisconnected => proxy.disconnect_all(),
        NodeBlackHoled => proxy.start_black_hole(),
        NodeSuspended => node.process().suspend(),
        NodeRestarted => node.stop(),
        NodeKilled => {
            let latency_probe = LatencyProbe::start(node);
            thread::sleep(CLICK_LOSS_WINDOW);
            let killed_at = Instant::now();
            node.kill();
            loss_window = Some(
                killed_at - CLICK_LOSS_WINDOW - latency_probe.stop_and_get_max_delay()
                    ..Instant::now(),
            );
        }
    }
    thread::sleep(fault_duration);
    match fault {
        RedisKilled => redis.restart(),
        RedisFlushed | NewEpoch => {}
        RedisSuspended => redis.resume(),
        RedisFull => redis.set_maxmemory(0),
        RedisRestored => redis.restore_snapshot(&snapshot?),
        PostgresKilled => postgres.restart(),
        PostgresSuspended => postgres.resume(),
        CommitResponseLost => proxy.set_hook(|_| FaultAction::Forward),
        NodeDisconnected | NodeBlackHoled => proxy.resume_forwarding(),
        NodeSuspended => node.process().resume(),
        NodeRestarted | NodeKilled => node.restart(),
    }
    loss_window
}

/// Makes one change at a time, and retries it on alternating nodes until one accepts it.
struct RandomWriter {
    model: ReferenceModel,
    api_clients: [HttpClient; 2],
    rng: Rng,
    /// Links with a change whose outcome is unknown. That request may still be applied after any
    /// later change, so these links are not changed again.
    indeterminate_links: HashSet<usize>,
}

impl RandomWriter {
    fn send_random_write(&mut self) {
        let mut api_clients = self.api_clients.iter().cycle().skip(self.rng.usize(..2));
        let (link_index, should_delete) =
            (self.rng.usize(..self.model.len()), self.rng.u8(..5) == 0);
        if self.rng.u8(..10) == 0 || self.indeterminate_links.contains(&link_index) {
            let body = json!({ "url": build_versioned_url(self.model.len(), 0), "dedupe": false });
            let response = wait_for_value("a link is created", || {
                let response = api_clients.next()?.send_json("POST", "/api/v1/urls", &body);
                response.ok().filter(|response| response.status != 503)
            });
            return (self.model)
                .record_link(response.expect_status(201).json()["code"].as_str().unwrap());
        }
        let write = self.model.plan_write(link_index, should_delete);
        wait_until("a change is accepted", || {
            match self.model.send_write(&write, api_clients.next().unwrap()) {
                Some(..300) => true,
                // An earlier attempt already deleted or recreated the link.
                Some(404 | 409) if self.indeterminate_links.contains(&link_index) => true,
                None | Some(503) => {
                    self.indeterminate_links.insert(link_index);
                    false
                }
                Some(status) => panic!("a change of link {link_index} got {status}"),
            }
        });
    }
}
