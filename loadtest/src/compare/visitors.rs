//! The scenario that measures the cost of distinct visitors and of click events.
//!
//! The baseline has one address in `X-Forwarded-For`, so that all requests have the same size.
//! Every measurement includes the CPU time of the background work that follows its load.

use anyhow::Result;

use super::Benchmark;
use super::http2::build_multiplexed_load;
use super::results::{MetricName, Sample};
use super::traffic::{measure_cpu, measure_cpu_until_idle};
use crate::generator::LoadConfig;
use crate::testbed::Server;

pub const HTTP1_VISITOR_RATE: MetricName = "% of one address, HTTP/1.1";
pub const HTTP2_VISITOR_RATE: MetricName = "% of one address, HTTP/2";
pub const EVENT_RATE: MetricName = "% of one address, with click events";

const VISITOR_COUNT: u32 = 1_000_000;

pub fn measure_visitors(benchmark: &mut Benchmark) -> Result<()> {
    let http1_load = LoadConfig::for_redirects(benchmark.sample_duration());
    let http2_load = build_multiplexed_load(&http1_load);
    benchmark.run_rounds(|node, _| {
        let [http1_baseline, http1_rate, http2_baseline, http2_rate] = [
            measure_rate(node, &http1_load, 1)?,
            measure_rate(node, &http1_load, VISITOR_COUNT)?,
            measure_rate(node, &http2_load, 1)?,
            measure_rate(node, &http2_load, VISITOR_COUNT)?,
        ];
        let event_path = node.directory().join("click-events.jsonl");
        node.restart(&[&format!("--click-events={}", event_path.display())])?;
        let event_rate = measure_rate(node, &http1_load, VISITOR_COUNT)?;
        node.restart(&[])?;
        std::fs::remove_file(event_path)?;
        Ok(Sample::from([
            ("redirects/CPU s, HTTP/1.1", http1_rate),
            ("redirects/CPU s, HTTP/2", http2_rate),
            (HTTP1_VISITOR_RATE, 100.0 * http1_rate / http1_baseline),
            (HTTP2_VISITOR_RATE, 100.0 * http2_rate / http2_baseline),
            (EVENT_RATE, 100.0 * event_rate / http1_baseline),
        ]))
    })
}

/// Returns the redirects per CPU second.
fn measure_rate(node: &Server, load: &LoadConfig, visitor_count: u32) -> Result<f64> {
    let load = LoadConfig {
        visitor_count,
        ..load.clone()
    };
    let (result, cpu_seconds) = measure_cpu(node, || node.send_load(&load))?;
    let cpu_seconds = cpu_seconds + measure_cpu_until_idle(node)?;
    node.verify_clicks(0)?;
    Ok(result.redirect_count as f64 / cpu_seconds)
}
