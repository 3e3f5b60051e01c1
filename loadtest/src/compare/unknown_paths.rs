//! The scenario that compares a scanner's requests against cache hits on the same node.

use anyhow::Result;

use super::Benchmark;
use super::results::{MetricName, Sample};
use super::traffic::measure_cpu;
use crate::generator::LoadConfig;
use crate::testbed::Server;

pub const RELATIVE_RATES: [MetricName; 2] = ["% of hits/s", "% of hits/CPU s"];
pub const QUERY_RATE: MetricName = "queries/s";

/// Hits and unknown paths alternate this many times per round, to average out drift in machine speed.
const PASSES_PER_ROUND: u32 = 2;

#[derive(Default)]
struct LoadTotals {
    response_count: f64,
    seconds: f64,
    cpu_seconds: f64,
}

impl LoadTotals {
    fn add_load(&mut self, node: &Server, load: &LoadConfig) -> Result<()> {
        let (result, cpu_seconds) = measure_cpu(node, || node.send_load(load))?;
        self.response_count += (result.redirect_count + result.not_found_count) as f64;
        self.seconds += result.elapsed.as_secs_f64();
        self.cpu_seconds += cpu_seconds;
        Ok(())
    }
}

pub fn measure_unknown_paths(benchmark: &mut Benchmark) -> Result<()> {
    let hit_load = LoadConfig::for_redirects(benchmark.sample_duration() / PASSES_PER_ROUND);
    let unknown_load = LoadConfig {
        unknown_ratio: 1.0,
        ..hit_load.clone()
    };
    benchmark.run_rounds(|node, _| {
        let api = node.create_api_client()?;
        // A lookup is the only way for a key to be written to Redis during this scenario.
        let read_counters = || {
            let metrics = api.fetch_metrics()?;
            let names = ["carom_read_barriers_total", "carom_database_lookups_total"];
            anyhow::Ok(names.map(|name| metrics.sum_series(name, &[])))
        };
        let [barriers_before, lookups_before] = read_counters()?;
        let (mut hits, mut unknown) = (LoadTotals::default(), LoadTotals::default());
        for _ in 0..PASSES_PER_ROUND {
            unknown.add_load(node, &unknown_load)?;
            hits.add_load(node, &hit_load)?;
            node.verify_clicks(0)?;
        }
        let [barriers_after, lookups_after] = read_counters()?;
        let lookup_count = lookups_after - lookups_before;
        let count_percent = 100.0 * unknown.response_count / hits.response_count;
        Ok(Sample::from([
            ("unknown paths/s", unknown.response_count / unknown.seconds),
            (
                RELATIVE_RATES[0],
                count_percent * hits.seconds / unknown.seconds,
            ),
            (
                RELATIVE_RATES[1],
                count_percent * hits.cpu_seconds / unknown.cpu_seconds,
            ),
            (
                QUERY_RATE,
                (barriers_after - barriers_before + lookup_count) / unknown.seconds,
            ),
            ("keys looked up", lookup_count),
        ]))
    })
}
