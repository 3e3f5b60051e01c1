//! Scenarios that send redirect requests from the built-in load generator.

use std::rc::Rc;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Benchmark;
use super::results::{MetricName, Sample, compute_median};
use crate::generator::{KeyDistribution, LoadConfig, LoadResult};
use crate::interrupt;
use crate::links::LinkSet;
use crate::report::{PERCENTILES, format_number, get_quantile_micros};
use crate::testbed::{SETTLE_DELAY, Server, ServerKind};

pub const REDIRECT_RATE: MetricName = "redirects/s";
pub const REDIRECTS_PER_CPU_SECOND: MetricName = "redirects/CPU s";
pub const CPU_MICROS_PER_REDIRECT: MetricName = "CPU µs each";
pub const SERVER_CPU: MetricName = "server CPU %";
pub const CLIENT_CPU: MetricName = "client CPU %";
pub const P50: MetricName = PERCENTILES[0].0;
pub const P90: MetricName = PERCENTILES[1].0;
pub const P99: MetricName = PERCENTILES[2].0;
pub const RELATIVE_HIT_RATIO: MetricName = "% of hit ratio retained";

const AGGREGATION_SAMPLE_DURATION: Duration = Duration::from_secs(60);
const PEER_SAMPLE_DURATION: Duration = Duration::from_secs(2);
/// The duration for loads that end after a fixed number of requests.
pub const MAX_LOAD_DURATION: Duration = Duration::from_secs(3600);
/// The minimum fraction of redirects that the scenario's expected tier must serve.
const MIN_TIER_RATIO: f64 = 0.99;
/// Click aggregation is finished once a node uses less than `IDLE_CPU_RATIO` of a core for this
/// long.
const IDLE_WINDOW: Duration = Duration::from_secs(2);
const IDLE_CPU_RATIO: f64 = 0.05;
/// Fractions of nginx's peak rate: the one that targets apply to, and those that are only plotted.
const TARGET_LOAD_FACTOR: f64 = 0.8;
const PLOTTED_LOAD_FACTORS: [f64; 5] = [0.2, 0.4, 0.6, 1.0, 1.2];
const WARM_UP_DURATION: Duration = Duration::from_millis(250);
/// Link sets are interleaved this many times per round, to average out drift in machine speed.
const PASSES_PER_ROUND: u32 = 4;

/// The tier that served a response, as in the `source` metric label.
#[derive(Clone, Copy)]
pub enum Tier {
    Lru,
    Redis,
    Database,
}

impl Tier {
    fn label(self) -> &'static str {
        match self {
            Self::Lru => r#"source="lru""#,
            Self::Redis => r#"source="redis""#,
            Self::Database => r#"source="database""#,
        }
    }

    /// Runs `operation`, and also returns the fraction of its redirects that this tier served.
    fn measure_hit_ratio<T>(
        self,
        server: &Server,
        operation: impl FnOnce() -> Result<T>,
    ) -> Result<(T, f64)> {
        let api = server.create_api_client()?;
        let read_counts = || {
            sleep(SETTLE_DELAY);
            let metrics = api.fetch_metrics()?;
            let count_redirects =
                |source| metrics.sum_series("carom_requests_total", &[r#"status="302""#, source]);
            anyhow::Ok((count_redirects(self.label()), count_redirects("")))
        };
        let (counts_before, result, counts_after) = (read_counts()?, operation()?, read_counts()?);
        Ok((
            result,
            (counts_after.0 - counts_before.0) / (counts_after.1 - counts_before.1),
        ))
    }

    /// Runs `operation`, and fails if this tier served less than `MIN_TIER_RATIO` of a node's
    /// redirects.
    pub fn verify_source<T>(
        self,
        server: &Server,
        operation: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !server.kind.is_carom() {
            return operation();
        }
        let (result, hit_ratio) = self.measure_hit_ratio(server, operation)?;
        ensure!(
            hit_ratio >= MIN_TIER_RATIO,
            "only {:.1}% of redirects had {}",
            100.0 * hit_ratio,
            self.label()
        );
        Ok(result)
    }
}

/// Sends `load`, which `tier` must serve. Returns its result and the server's CPU seconds.
fn measure_load(server: &Server, load: &LoadConfig, tier: Tier) -> Result<(LoadResult, f64)> {
    let measurement = tier.verify_source(server, || measure_load_cpu(server, load))?;
    server.verify_clicks(0)?;
    Ok(measurement)
}

/// Sends `load`. Returns its result and the server's CPU seconds, which exclude the handshakes of
/// keep-alive connections.
pub fn measure_load_cpu(server: &Server, load: &LoadConfig) -> Result<(LoadResult, f64)> {
    let mut driver = server.connect(server.select_address(load)?, &server.links, load)?;
    measure_cpu(server, || server.run_driver(&mut driver, &server.links))
}

pub fn measure_cpu<T>(server: &Server, operation: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let cpu_before = server.read_cpu_seconds();
    Ok((operation()?, server.read_cpu_seconds() - cpu_before))
}

pub fn build_throughput_sample(
    redirects: u64,
    seconds: f64,
    cpu_seconds: f64,
    client_utilization: f64,
) -> Sample {
    let redirects = redirects as f64;
    Sample::from([
        (REDIRECT_RATE, redirects / seconds),
        (REDIRECTS_PER_CPU_SECOND, redirects / cpu_seconds),
        (CPU_MICROS_PER_REDIRECT, 1e6 * cpu_seconds / redirects),
        (SERVER_CPU, 100.0 * cpu_seconds / seconds),
        (CLIENT_CPU, 100.0 * client_utilization),
    ])
}

pub fn measure_closed_loop(server: &Server, load: &LoadConfig, tier: Tier) -> Result<Sample> {
    let (load_result, cpu_seconds) = measure_load(server, load, tier)?;
    Ok(build_throughput_sample(
        load_result.redirect_count,
        load_result.elapsed.as_secs_f64(),
        cpu_seconds,
        load_result.client_utilization,
    ))
}

/// Sends `load` to each of `link_sets` in alternating passes, all of which must be served from
/// memory. Returns the redirects per CPU second of each set.
pub fn measure_interleaved(
    server: &Server,
    link_sets: &[&LinkSet],
    load: &LoadConfig,
) -> Result<Vec<f64>> {
    let pass_load = LoadConfig {
        duration: load.duration / PASSES_PER_ROUND,
        ..load.clone()
    };
    let mut totals = vec![(0.0, 0.0); link_sets.len()];
    Tier::Lru.verify_source(server, || {
        for _ in 0..PASSES_PER_ROUND {
            for (links, (redirects, seconds)) in link_sets.iter().zip(&mut totals) {
                let (result, cpu_seconds) =
                    measure_cpu(server, || server.send_load_to(links, &pass_load))?;
                *redirects += result.redirect_count as f64;
                *seconds += cpu_seconds;
            }
        }
        Ok(())
    })?;
    server.verify_clicks(0)?;
    Ok(Vec::from_iter(
        totals
            .iter()
            .map(|(redirects, seconds)| redirects / seconds),
    ))
}

fn measure_cache_hits(
    benchmark: &mut Benchmark,
    configure_load: fn(&mut LoadConfig),
) -> Result<()> {
    let mut load = LoadConfig::for_redirects(benchmark.sample_duration());
    configure_load(&mut load);
    benchmark.run_rounds(|server, _| measure_closed_loop(server, &load, Tier::Lru))
}

pub fn measure_keep_alive(benchmark: &mut Benchmark) -> Result<()> {
    measure_cache_hits(benchmark, |_| {})
}

pub fn measure_uniform(benchmark: &mut Benchmark) -> Result<()> {
    measure_cache_hits(benchmark, |load| {
        load.key_distribution = KeyDistribution::Uniform
    })
}

pub fn measure_pipelined(benchmark: &mut Benchmark) -> Result<()> {
    measure_cache_hits(benchmark, |load| load.requests_per_connection = 16)
}

pub fn measure_reconnect(benchmark: &mut Benchmark) -> Result<()> {
    measure_cache_hits(benchmark, |load| load.should_reconnect = true)
}

/// Peers do not aggregate clicks, so each peer's sample is the mean of two short measurements,
/// taken before and after the nodes' long ones.
pub fn measure_aggregation(benchmark: &mut Benchmark) -> Result<()> {
    let long_load = LoadConfig::for_redirects(
        benchmark
            .duration_override
            .unwrap_or(AGGREGATION_SAMPLE_DURATION),
    );
    let short_load = LoadConfig::for_redirects(PEER_SAMPLE_DURATION.min(long_load.duration));
    let measure_peer = |peer: &mut Server| {
        peer.run_resumed(|peer| measure_closed_loop(peer, &short_load, Tier::Lru))
    };
    let (mut nodes, mut peers): (Vec<_>, Vec<_>) = benchmark
        .servers
        .iter_mut()
        .enumerate()
        .partition(|(_, server)| server.kind.is_carom());
    let mut previous_samples = peers
        .iter_mut()
        .map(|(_, peer)| measure_peer(peer))
        .collect::<Result<Vec<_>>>()?;
    for _ in 0..benchmark.round_count {
        for (server_index, node) in &mut nodes {
            benchmark.results.add_sample(
                *server_index,
                node.run_resumed(|node| measure_with_aggregation(node, &long_load))?,
            );
        }
        for ((server_index, peer), previous_sample) in peers.iter_mut().zip(&mut previous_samples) {
            let current_sample = measure_peer(peer)?;
            benchmark
                .results
                .add_sample(*server_index, previous_sample.average_with(&current_sample));
            *previous_sample = current_sample;
        }
    }
    Ok(())
}

/// CPU time spent after the load ends is counted as part of the run, including in the rate.
fn measure_with_aggregation(node: &Server, load: &LoadConfig) -> Result<Sample> {
    let ((load_result, cpu_during_load), cpu_after_load) = Tier::Lru.verify_source(node, || {
        Ok((
            measure_cpu(node, || node.send_load(load))?,
            measure_cpu_until_idle(node)?,
        ))
    })?;
    // Querying the totals uses database CPU time, so it happens outside the measurement.
    let aggregated_clicks = node.create_api_client()?.wait_for_clicks(None, 0)?;
    ensure!(
        aggregated_clicks >= node.redirect_count.get(),
        "the node became idle before aggregating all clicks"
    );
    node.verify_clicks(0)?;
    let seconds = load_result.elapsed.as_secs_f64() + cpu_after_load;
    let mut sample = build_throughput_sample(
        load_result.redirect_count,
        seconds,
        cpu_during_load + cpu_after_load,
        load_result.client_utilization,
    );
    sample.metrics.push(("CPU s afterwards", cpu_after_load));
    Ok(sample)
}

pub fn measure_cpu_until_idle(node: &Server) -> Result<f64> {
    let cpu_at_start = node.read_cpu_seconds();
    let is_idle = interrupt::poll_until(Duration::ZERO, 40 * IDLE_WINDOW, || {
        let cpu_before = node.read_cpu_seconds();
        sleep(IDLE_WINDOW);
        Ok(node.read_cpu_seconds() - cpu_before < IDLE_CPU_RATIO * IDLE_WINDOW.as_secs_f64())
    })?;
    ensure!(is_idle, "the node did not become idle after the load ended");
    Ok(node.read_cpu_seconds() - cpu_at_start)
}

/// nginx's peak rate is measured again in each round, because a shared machine's speed drifts.
pub fn measure_latency(benchmark: &mut Benchmark) -> Result<()> {
    let short_load = LoadConfig::for_redirects(benchmark.sample_duration() / 2);
    let nginx_index = benchmark
        .servers
        .iter()
        .position(|server| server.kind == ServerKind::Nginx)
        .context("the latency scenario requires nginx")?;
    let mut peak_rates = Vec::new();
    for _ in 0..benchmark.round_count {
        let peak_rate = benchmark.servers[nginx_index]
            .run_resumed(|nginx| nginx.send_load(&short_load))?
            .response_rate();
        peak_rates.push(peak_rate);
        let load =
            build_open_loop_load(TARGET_LOAD_FACTOR * peak_rate, benchmark.sample_duration());
        benchmark.run_round(|server| measure_open_loop(server, &load))?;
    }
    let peak_rate = compute_median(&peak_rates);
    benchmark.results.notes.push(format!(
        "nginx's peak was {} requests per second.",
        format_number(peak_rate)
    ));
    plot_rates(benchmark, peak_rate)
}

fn build_open_loop_load(rate: f64, measured_duration: Duration) -> LoadConfig {
    LoadConfig {
        rate: Some(rate),
        warm_up: WARM_UP_DURATION,
        ..LoadConfig::for_redirects(WARM_UP_DURATION + measured_duration)
    }
}

fn measure_open_loop(server: &Server, load: &LoadConfig) -> Result<Sample> {
    let (load_result, cpu_seconds) = measure_load(server, load, Tier::Lru)?;
    let mut sample = Sample::from([(REDIRECT_RATE, load_result.response_rate())]);
    sample.metrics.extend(
        PERCENTILES
            .map(|(name, quantile)| (name, get_quantile_micros(&load_result.latencies, quantile))),
    );
    sample.metrics.push((
        SERVER_CPU,
        100.0 * cpu_seconds / load_result.elapsed.as_secs_f64(),
    ));
    sample.latencies = Some(load_result.latencies);
    Ok(sample)
}

fn plot_rates(benchmark: &mut Benchmark, peak_rate: f64) -> Result<()> {
    let sample_duration = benchmark.sample_duration();
    for (server_index, server) in benchmark.servers.iter_mut().enumerate() {
        let series_name = format!("{} p99", server.name);
        let p99 = compute_median(benchmark.results.get_values(server_index, P99));
        benchmark
            .results
            .plots
            .add_rate(&series_name, TARGET_LOAD_FACTOR * peak_rate, p99);
        server.run_resumed(|server| {
            for rate in PLOTTED_LOAD_FACTORS.map(|load_factor| load_factor * peak_rate) {
                let load_result = server.send_load(&build_open_loop_load(rate, sample_duration))?;
                benchmark.results.plots.add_rate(
                    &series_name,
                    rate,
                    get_quantile_micros(&load_result.latencies, 0.99),
                );
            }
            server.verify_clicks(0)
        })?;
    }
    Ok(())
}

pub fn measure_fresh_links(benchmark: &mut Benchmark) -> Result<()> {
    let link_count = benchmark.servers[0].links.codes.len() / 2;
    for node in benchmark.iter_nodes() {
        node.run_resumed(|node| {
            node.links = Rc::new(node.create_api_client()?.create_links(link_count, None)?);
            node.postgres()?.vacuum_and_checkpoint()
        })?;
    }
    request_each_link_once(benchmark, link_count, Tier::Redis)
}

pub fn measure_cold_cache(benchmark: &mut Benchmark) -> Result<()> {
    request_each_link_once(
        benchmark,
        benchmark.servers[0].links.codes.len() / 2,
        Tier::Database,
    )
}

/// Partitions `link_count` links among the rounds, so that no link is requested twice.
fn request_each_link_once(benchmark: &mut Benchmark, link_count: usize, tier: Tier) -> Result<()> {
    let links_per_round = link_count / benchmark.round_count;
    benchmark.results.notes.push(format!(
        "Each round requests {links_per_round} links that no earlier round did."
    ));
    benchmark.run_rounds(|server, round_index| {
        let keys = KeyDistribution::Once(
            round_index * links_per_round..(round_index + 1) * links_per_round,
        );
        measure_closed_loop(
            server,
            &LoadConfig {
                key_distribution: keys,
                ..LoadConfig::for_redirects(MAX_LOAD_DURATION)
            },
            tier,
        )
    })
}

pub fn measure_scan(benchmark: &mut Benchmark) -> Result<()> {
    benchmark.run_rounds(|node, _| {
        // Enough requests for the misses to replace the LRU's contents.
        let request_count = (node.links.codes.len() as u64 / 5).max(50_000);
        let baseline_load = LoadConfig {
            max_requests: request_count,
            ..LoadConfig::for_redirects(MAX_LOAD_DURATION)
        };
        let scan_load = LoadConfig {
            max_requests: 2 * request_count,
            unknown_ratio: 0.5,
            ..baseline_load.clone()
        };
        // Restores the cache after the previous round's scan, which would otherwise lower the
        // baseline.
        node.send_load(&baseline_load)?;
        let (_, baseline_hit_ratio) =
            Tier::Lru.measure_hit_ratio(node, || node.send_load(&baseline_load))?;
        let (load_result, scan_hit_ratio) =
            Tier::Lru.measure_hit_ratio(node, || node.send_load(&scan_load))?;
        node.verify_clicks(0)?;
        Ok(Sample::from([
            ("hit % alone", 100.0 * baseline_hit_ratio),
            ("hit % in the scan", 100.0 * scan_hit_ratio),
            (
                RELATIVE_HIT_RATIO,
                100.0 * scan_hit_ratio / baseline_hit_ratio,
            ),
            ("responses/s in the scan", load_result.response_rate()),
        ]))
    })
}
