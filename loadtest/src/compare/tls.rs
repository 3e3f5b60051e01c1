//! Scenarios over TLS: handshakes, keep-alive on both protocols, and idle connections.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Benchmark;
use super::http2::build_multiplexed_load;
use super::results::{MetricName, Sample};
use super::traffic::{MAX_LOAD_DURATION, Tier, measure_load_cpu};
use crate::generator::{LoadConfig, Protocol};
use crate::links::LinkSet;
use crate::testbed::{NO_WARM_UP_FLAG, SETTLE_DELAY, Server, TLS_PARAMETERS};

pub const HANDSHAKE_CPU_MICROS: MetricName = "CPU µs per handshake and redirect";
pub const HTTP1_RATE: MetricName = "redirects/CPU s, HTTP/1.1";
pub const HTTP2_RATE: MetricName = "redirects/CPU s, HTTP/2";
pub const IDLE_BYTES_METRICS: [MetricName; 2] = [
    "bytes per idle HTTP/1.1 connection",
    "bytes per idle HTTP/2 connection",
];

const CONCURRENT_HANDSHAKE_COUNT: usize = 32;
const IDLE_CONNECTION_COUNT: usize = 2_000;
/// Low enough that the idle connections' requests do not overlap.
const IDLE_REQUESTS_PER_SECOND: f64 = 4_000.0;

fn build_tls_load(server: &Server, duration: Duration) -> Result<LoadConfig> {
    Ok(LoadConfig {
        tls: Some(server.tls_listener()?.client.clone()),
        ..LoadConfig::for_redirects(duration)
    })
}

pub fn measure_tls(benchmark: &mut Benchmark) -> Result<()> {
    let duration = benchmark.sample_duration();
    benchmark.results.notes.push(TLS_PARAMETERS.into());
    benchmark.run_rounds(|server, _| {
        let keep_alive_load = build_tls_load(server, duration)?;
        let handshake_load = LoadConfig {
            should_reconnect: true,
            connection_count: CONCURRENT_HANDSHAKE_COUNT,
            ..keep_alive_load.clone()
        };
        let measure_rate = |load: &LoadConfig| {
            let (result, cpu_seconds) = measure_load_cpu(server, load)?;
            anyhow::Ok(result.redirect_count as f64 / cpu_seconds)
        };
        let sample = Tier::Lru.verify_source(server, || {
            Ok(Sample::from([
                (HANDSHAKE_CPU_MICROS, 1e6 / measure_rate(&handshake_load)?),
                (HTTP1_RATE, measure_rate(&keep_alive_load)?),
                (
                    HTTP2_RATE,
                    measure_rate(&build_multiplexed_load(&keep_alive_load))?,
                ),
            ]))
        })?;
        server.verify_clicks(0)?;
        Ok(sample)
    })
}

pub fn measure_idle_memory(benchmark: &mut Benchmark) -> Result<()> {
    let [http1_metric, http2_metric] = IDLE_BYTES_METRICS;
    benchmark.run_rounds(|node, _| {
        Ok(Sample::from([
            (http1_metric, measure_idle_bytes(node, Protocol::Http1)?),
            (http2_metric, measure_idle_bytes(node, Protocol::Http2)?),
        ]))
    })
}

/// Returns the RSS growth per connection that has made one request. The node restarts empty first,
/// so that it has no freed memory to reuse.
fn measure_idle_bytes(node: &mut Server, protocol: Protocol) -> Result<f64> {
    node.restart(&[NO_WARM_UP_FLAG])?;
    let load = LoadConfig {
        protocol,
        connection_count: IDLE_CONNECTION_COUNT,
        max_requests: IDLE_CONNECTION_COUNT as u64,
        rate: Some(IDLE_REQUESTS_PER_SECOND),
        ..build_tls_load(node, MAX_LOAD_DURATION)?
    };
    let first_link = LinkSet::new(node.links.codes[..1].into());
    let rss_before = node.read_resident_bytes()?;
    let mut driver = node.connect(node.tls_listener()?.address, &first_link, &load)?;
    node.run_driver(&mut driver, &first_link)?;
    sleep(SETTLE_DELAY);
    let rss_growth = node.read_resident_bytes()? - rss_before;
    let metrics = node.create_api_client()?.fetch_metrics()?;
    let open_count = metrics.sum_series("carom_open_connections", &[]);
    ensure!(
        open_count >= IDLE_CONNECTION_COUNT as f64,
        "the node kept only {open_count} connections open"
    );
    Ok(rss_growth / IDLE_CONNECTION_COUNT as f64)
}
