//! Changes propagate to every node within the deadline and monotonically, and concurrent cache
//! misses share one lookup.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::fleet::{
    Fleet, NO_WARM_UP_FLAGS, SMALL_CACHE_FLAGS, assert_consistent_state, mutate_links,
    node_builder_for, wait_for_metric,
};
use super::latency_probe::LatencyProbe;
use super::model::{ReferenceModel, build_versioned_url};
use super::traffic::TrafficGenerator;
use crate::support::{Backend, FaultAction, Node, TEST_TIMEOUT, wait_until};

const MAX_PROPAGATION_DELAY: Duration = Duration::from_millis(250);

fn compute_median_and_max(mut durations: Vec<Duration>) -> (Duration, Duration) {
    durations.sort_unstable();
    (
        durations[durations.len() / 2],
        durations[durations.len() - 1],
    )
}

#[test]
fn changes_propagate_in_time_and_monotonically_during_eviction() {
    let mut fleet = Fleet::start(&["--cache-size", "16KiB"]);
    let ([writer, reader], hot_link_count) = (&fleet.nodes, 4);
    let model = ReferenceModel::with_links(writer, 600);
    let eviction_traffic = TrafficGenerator::start(&model, &fleet.nodes[1..]);
    let hot_traffic = TrafficGenerator::start_for_links(&model, &fleet.nodes, 0..hot_link_count);
    wait_until("the reader evicts", || {
        model.wait_for_convergence(&fleet.nodes[1..]);
        reader.get_metric("carom_cache_evictions_total") > 0.0
    });
    let latency_probe = LatencyProbe::start(reader);
    let measure_propagation = |iteration: usize| {
        // Add jitter so that changes are not synchronized with the reader's polls.
        thread::sleep(Duration::from_millis(fastrand::u64(..20)));
        let link_index = iteration % hot_link_count;
        model.apply_change(writer, link_index, iteration.is_multiple_of(5));
        let acknowledged_at = Instant::now();
        while !model.is_up_to_date(&reader.public_client(), link_index) {
            assert!(acknowledged_at.elapsed() < TEST_TIMEOUT);
            thread::sleep(Duration::from_millis(1));
        }
        acknowledged_at.elapsed()
    };
    let latencies: Vec<_> = (0..40).map(measure_propagation).collect();
    let (median, max) = compute_median_and_max(latencies.clone());
    let delay = latency_probe.stop_and_get_max_delay();
    println!("a change propagates in {median:?} (median), at most {max:?}");
    // The latency probe does not detect scheduling delays that affect only Postgres.
    let slow_samples = latencies
        .iter()
        .filter(|&&latency| latency > MAX_PROPAGATION_DELAY + delay);
    assert!(slow_samples.count() <= 2, "{latencies:?}");
    eviction_traffic.stop().assert_all_served();
    hot_traffic.stop().assert_all_served();
    fleet.nodes.iter_mut().for_each(|node| node.stop());
}

on_both_backends!(click_appears_in_totals_within_two_seconds);

fn click_appears_in_totals_within_two_seconds(backend: &Backend) {
    let node = backend.start_node();
    let code = node.create_link(&build_versioned_url(0, 0));
    let latency_probe = LatencyProbe::start(&node);
    let measure_click_latency = |expected_total: u64| {
        node.get(&format!("/{code}")).expect_status(302);
        let (clicked_at, stats_path) = (Instant::now(), format!("/api/v1/urls/{code}/stats"));
        wait_until("the click is counted", || {
            node.api_client().get(&stats_path).json()["clicks"] == expected_total
        });
        clicked_at.elapsed()
    };
    let (median, max) = compute_median_and_max((1..=3).map(measure_click_latency).collect());
    println!("a click shows in {median:?} (median), at most {max:?}");
    assert!(median < Duration::from_secs(2) + latency_probe.stop_and_get_max_delay());
}

#[test]
fn concurrent_changes_on_both_nodes_never_restore_stale_value() {
    let mut fleet = Fleet::start(&SMALL_CACHE_FLAGS);
    let model = ReferenceModel::with_links(&fleet.nodes[0], 4);
    let traffic = TrafficGenerator::start(&model, &fleet.nodes);
    thread::scope(|scope| {
        for link_index in 0..model.len() {
            let (model, nodes) = (&model, &fleet.nodes);
            scope.spawn(move || {
                for iteration in 0..100 {
                    model.apply_change(&nodes[iteration / 3 % 2], link_index, iteration % 7 == 0);
                    for node in nodes {
                        model.request_link(&node.public_client(), "HEAD", link_index);
                    }
                }
            });
        }
    });
    assert_consistent_state(&model, traffic, &mut fleet.nodes);
}

#[test]
fn record_read_before_edit_is_not_served_after_edit() {
    let fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let ([writer, reader], proxy) = (&fleet.nodes, &fleet.proxies[1]);
    let model = ReferenceModel::with_links(writer, 1);
    wait_until("the link reaches Redis", || fleet.redis.count_records() > 0);
    fleet.redis.flush_all();
    let match_count = Arc::new(AtomicUsize::new(0));
    let hook_match_count = Arc::clone(&match_count);
    proxy.set_hook(move |chunk| {
        match chunk.contains(&build_versioned_url(0, 0))
            && hook_match_count.fetch_add(1, Relaxed) == 0
        {
            true => FaultAction::Stall,
            false => FaultAction::Forward,
        }
    });
    thread::scope(|scope| {
        scope.spawn(|| model.request_link(&reader.public_client(), "HEAD", 0));
        wait_until("the stale record is in flight", || {
            match_count.load(Relaxed) > 0
        });
        let position = reader.get_metric("carom_change_log_position") as u64;
        model.edit_link(writer, 0);
        wait_for_metric(reader, "carom_change_log_position", position + 1);
        proxy.resume_forwarding();
    });
    wait_until("the request is redirected", || {
        let response = reader.get(&format!("/{}", model.get_code(0)));
        assert_ne!(response.location(), Some(&*build_versioned_url(0, 0)));
        response.status == 302
    });
}

/// The second node misses some changes, which `delete_entries` then removes from the change log.
fn run_log_gap_scenario(delete_entries: impl FnOnce(&Fleet)) {
    let mut fleet = Fleet::start(&[]);
    let model = ReferenceModel::with_links(&fleet.nodes[0], 20);
    model.wait_for_convergence(&fleet.nodes);
    // Redis keeps the stale records, which the node can no longer validate against the change log.
    wait_until("the links reach Redis", || {
        fleet.redis.count_records() == model.len()
    });
    fleet.redis.set_maxmemory(1);
    let traffic = TrafficGenerator::start(&model, &fleet.nodes);
    fleet.proxies[1].disconnect_all();
    mutate_links(&model, &fleet.nodes[..1]);
    delete_entries(&fleet);

    fleet.proxies[1].resume_forwarding();
    fleet.nodes[1].wait_for_log("the change log has a gap");
    model.wait_for_convergence(&fleet.nodes);
    mutate_links(&model, &fleet.nodes);
    let reset_counts =
        (fleet.nodes.each_ref()).map(|node| node.get_metric("carom_change_log_resets_total"));
    assert_eq!(reset_counts, [0.0, 1.0]);
    assert_consistent_state(&model, traffic, &mut fleet.nodes);
}

#[test]
fn node_that_missed_pruned_log_entries_resets_cache() {
    run_log_gap_scenario(|Fleet { postgres, .. }| {
        postgres.execute("UPDATE carom.changes SET at = at - 86400000 WHERE position <= 5");
        let _pruning_node = node_builder_for(&postgres.url()).start();
        wait_until("only the recent entries remain", || {
            postgres.query_value::<i64>("SELECT count(*) FROM carom.changes") == 3
        });
    });
}

#[test]
fn node_resets_cache_on_change_log_gap() {
    run_log_gap_scenario(|fleet| {
        wait_for_metric(&fleet.nodes[0], "carom_change_log_position", 8);
        (fleet.postgres).execute("DELETE FROM carom.changes WHERE position = 2");
    });
}

#[test]
fn concurrent_requests_for_uncached_link_share_one_lookup() {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    // Its scan would also send the code to the database, as a cursor.
    crate::support::helpers::wait_for_key_filter(&fleet.nodes[1]);
    // Redis rejects all writes, so new links are not cached anywhere.
    fleet.redis.set_maxmemory(1);
    let get_lookup_counts = |node: &Node| {
        ["database", "redis"].map(|tier| node.get_metric(&format!("carom_{tier}_lookups_total")))
    };
    // Retry with a new link if the machine is too loaded to serve all requests within the request
    // deadline.
    wait_until("every request is redirected", || {
        let target = build_versioned_url(fastrand::usize(..), 0);
        let code = fleet.nodes[0].create_link(&target);
        let query_count = Arc::new(AtomicUsize::new(0));
        let (hook_query_count, expected_code) = (Arc::clone(&query_count), code.clone());
        fleet.proxies[1].set_hook(move |chunk| {
            let is_query = chunk.is_from_client && chunk.contains(&expected_code);
            hook_query_count.fetch_add(is_query.into(), Relaxed);
            FaultAction::Forward
        });
        let node = &mut fleet.nodes[1];
        let counts_before = get_lookup_counts(node);
        if !send_request_burst(node, &code, &target) {
            return false;
        }
        let counts_after = get_lookup_counts(node);
        assert_eq!(
            (
                query_count.load(Relaxed),
                counts_after[0] - counts_before[0]
            ),
            (1, 1.0)
        );
        assert!(counts_after[1] - counts_before[1] <= 1.0);
        true
    });
}

/// Returns false if any of the 10,000 requests received a 503.
fn send_request_burst(node: &mut Node, code: &str, target: &str) -> bool {
    const REQUEST_COUNT: usize = 10_000;
    let pipeline_depth = REQUEST_COUNT.div_ceil(raise_descriptor_limit());
    let connect = |_| TcpStream::connect(node.address()).unwrap();
    let streams: Vec<_> = (0..REQUEST_COUNT.div_ceil(pipeline_depth))
        .map(connect)
        .collect();
    // Suspend the node so that all requests are queued before it reads the first.
    node.process().suspend();
    let requests = format!("GET /{code} HTTP/1.1\r\nHost: a\r\n\r\n").repeat(pipeline_depth);
    for mut stream in &streams {
        stream.write_all(requests.as_bytes()).unwrap();
    }
    node.process().resume();
    streams.iter().all(|stream| {
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        (0..pipeline_depth).all(|_| {
            let head: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
            let is_expected_redirect =
                head[0].contains("302") && head.iter().any(|line| line.ends_with(target));
            assert!(is_expected_redirect || head[0].contains("503"), "{head:?}");
            is_expected_redirect
        })
    })
}

/// Raises `RLIMIT_NOFILE` to at most 20,000 and returns half of it, leaving the remainder for
/// concurrent tests.
fn raise_descriptor_limit() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let limit = maximum.unwrap_or(10_240).min(20_000);
    let current = current.map(|current| current.max(limit));
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    limit as usize / 2
}
