//! The scenario that replaces a redirect map while two nodes serve it.
//!
//! The load requests the first half of the rules, whose targets are the same in every version, so
//! each response has one correct `Location`. Every version changes all targets of the second half.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Benchmark;
use super::redirect_maps::{MAP_HOST, SECOND_HOST, format_exact_rules};
use super::results::{MetricName, Sample};
use crate::api::ApiClient;
use crate::generator::LoadConfig;
use crate::links::{Code, LinkSet};
use crate::report::get_quantile_micros;
use crate::testbed::API_KEY;

pub const APPLY_SECONDS: MetricName = "s to apply";
pub const PROPAGATION_SECONDS: MetricName = "s more until a second node serves it";
pub const SMALL_MAP_LIVE_MS: MetricName = "20,000 rules: ms to apply and propagate";

const SMALL_RULE_COUNT: usize = 20_000;
/// Requests per second to each node.
const REQUEST_RATE: f64 = 5_000.0;
/// The load is repeated in runs of this duration until the new version is live.
const LOAD_RUN_DURATION: Duration = Duration::from_millis(500);

struct VersionedMap {
    host: &'static str,
    stable_rules: LinkSet,
    changing_codes: Vec<Code>,
}

struct ApplyTimes {
    apply_seconds: f64,
    propagation_seconds: f64,
    max_latency_ms: f64,
}

impl VersionedMap {
    fn new(host: &'static str, rule_count: usize) -> Self {
        let mut stable_rules = LinkSet::for_peer(rule_count);
        let changing_codes = stable_rules.codes.split_off(rule_count / 2);
        Self {
            host,
            stable_rules,
            changing_codes,
        }
    }

    fn format_version(&self, version: u64) -> String {
        let stable_rules = self.stable_rules.codes.iter().zip(0..);
        format_exact_rules(stable_rules.chain(self.changing_codes.iter().zip(version..)))
    }

    fn wait_for_version(&self, api: &ApiClient, version: u64) -> Result<()> {
        api.wait_for_redirect(self.host, self.changing_codes[0], version)
    }

    /// Applies `version` through the first of `addresses`, while both are under load.
    fn measure_apply(&self, addresses: [SocketAddr; 2], version: u64) -> Result<ApplyTimes> {
        let apis = addresses.map(|address| ApiClient::new(format!("http://{address}"), API_KEY));
        for api in &apis {
            self.wait_for_version(api, version - 1)?;
        }
        let (csv, should_stop) = (self.format_version(version), &AtomicBool::new(false));
        thread::scope(|scope| {
            let load_threads =
                addresses.map(|address| scope.spawn(move || self.send_load(address, should_stop)));
            let started_at = Instant::now();
            let durations = apis[0].apply_map(self.host, &csv).and_then(|()| {
                let apply_duration = started_at.elapsed();
                self.wait_for_version(&apis[1], version)?;
                Ok((apply_duration, started_at.elapsed() - apply_duration))
            });
            should_stop.store(true, Ordering::Relaxed);
            let [first_latency_ms, second_latency_ms] =
                load_threads.map(|thread| thread.join().expect("the load does not panic"));
            let (apply_duration, propagation_duration) = durations?;
            Ok(ApplyTimes {
                apply_seconds: apply_duration.as_secs_f64(),
                propagation_seconds: propagation_duration.as_secs_f64(),
                max_latency_ms: first_latency_ms?.max(second_latency_ms?),
            })
        })
    }

    /// Requests the stable rules until `should_stop` is set, and fails on any incorrect response.
    /// Returns the highest latency in milliseconds.
    fn send_load(&self, address: SocketAddr, should_stop: &AtomicBool) -> Result<f64> {
        let load = LoadConfig {
            connection_count: 16,
            rate: Some(REQUEST_RATE),
            should_busy_poll: false,
            ..LoadConfig::for_redirects(LOAD_RUN_DURATION)
        };
        let mut max_latency_ms = 0.0_f64;
        loop {
            let result = load.run(address, self.host, &self.stable_rules)?;
            result.ensure_no_errors()?;
            max_latency_ms = max_latency_ms.max(get_quantile_micros(&result.latencies, 1.0) / 1e3);
            if should_stop.load(Ordering::Relaxed) {
                return Ok(max_latency_ms);
            }
        }
    }
}

pub fn measure_map_apply(benchmark: &mut Benchmark) -> Result<()> {
    let rule_count = benchmark.servers[0].links.codes.len();
    benchmark.results.notes.push(format!(
        "Each version changes half of the {rule_count} rules, while each node serves \
         {REQUEST_RATE} requests per second."
    ));
    let large_map = VersionedMap::new(MAP_HOST, rule_count);
    let small_map = VersionedMap::new(SECOND_HOST, SMALL_RULE_COUNT);
    benchmark.run_rounds(|node, round_index| {
        if round_index == 0 {
            let api = node.create_api_client()?;
            for map in [&large_map, &small_map] {
                api.register_domain(map.host)?;
                api.apply_map(map.host, &map.format_version(0))?;
            }
        }
        let (_second_process, second_address) = node.start_second_node()?;
        let (addresses, version) = ([node.address()?, second_address], round_index as u64 + 1);
        let large_times = large_map.measure_apply(addresses, version)?;
        let small_times = small_map.measure_apply(addresses, version)?;
        let small_propagation_ms = 1e3 * small_times.propagation_seconds;
        Ok(Sample::from([
            (APPLY_SECONDS, large_times.apply_seconds),
            (PROPAGATION_SECONDS, large_times.propagation_seconds),
            ("slowest redirect, ms", large_times.max_latency_ms),
            ("peak MB", node.read_peak_bytes()? / 1e6),
            (
                SMALL_MAP_LIVE_MS,
                1e3 * small_times.apply_seconds + small_propagation_ms,
            ),
            ("20,000 rules: ms to propagate", small_propagation_ms),
        ]))
    })
}
