//! Scenarios that measure memory use and startup time. Memory is the resident set size (RSS) of the
//! process that serves redirects, excluding its stores and the kernel's socket buffers.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Benchmark;
use super::results::{MetricName, Sample};
use super::traffic::{Tier, measure_closed_loop};
use crate::generator::{LoadConfig, build_request_suffixes};
use crate::interrupt;
use crate::testbed::{NO_WARM_UP_FLAG, SETTLE_DELAY, Server};

pub const BYTES_PER_CACHED_LINK: MetricName = "bytes per cached link";
pub const PEAK_MEMORY_MB: MetricName = "peak MB";
pub const BYTES_PER_IDLE_CONNECTION: MetricName = "bytes per idle connection";
pub const FIRST_RESPONSE_MS: MetricName = "ms to first response";
pub const WARM_UP_SECONDS: MetricName = "s until warm";
pub const WARM_UP_MICROS_PER_LINK: MetricName = "warm-up µs per link";
pub const RESIDENT_BYTES_PER_LINK: MetricName = "resident bytes per link";

const IDLE_CONNECTION_COUNT: usize = 15_000;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

pub fn measure_memory(benchmark: &mut Benchmark) -> Result<()> {
    let load = LoadConfig::for_redirects(benchmark.sample_duration());
    benchmark.run_rounds(|server, _| {
        let mut sample = Sample::from([]);
        if server.kind.is_carom() {
            // Measured on an empty node, so that memory freed after warm-up cannot hide the cost.
            server.restart(&[NO_WARM_UP_FLAG])?;
            let empty_rss_bytes = server.read_resident_bytes()?;
            let idle_bytes = measure_idle_connection_bytes(server)?;
            server.restart(&[])?;
            let (link_count, reported_cache_bytes) = (
                count_cached_links(server)?,
                server
                    .create_api_client()?
                    .fetch_metrics()?
                    .sum_series("carom_cache_bytes", &[]),
            );
            sample.metrics.extend([
                (
                    BYTES_PER_CACHED_LINK,
                    (server.read_resident_bytes()? - empty_rss_bytes) / link_count,
                ),
                ("reported bytes per link", reported_cache_bytes / link_count),
                (BYTES_PER_IDLE_CONNECTION, idle_bytes),
            ]);
        }
        measure_closed_loop(server, &load, Tier::Lru)?;
        sample
            .metrics
            .push((PEAK_MEMORY_MB, server.read_peak_bytes()? / 1e6));
        Ok(sample)
    })
}

/// Returns the RSS growth per idle connection. Each connection sends one request first, like a
/// browser's.
fn measure_idle_connection_bytes(node: &Server) -> Result<f64> {
    let address = node.address()?;
    let request = format!(
        "GET /{}{}",
        node.links.codes[0],
        build_request_suffixes(&address.to_string(), false)[0]
    );
    let rss_before = node.read_resident_bytes()?;
    let mut idle_streams = Vec::with_capacity(IDLE_CONNECTION_COUNT);
    for _ in 0..IDLE_CONNECTION_COUNT {
        interrupt::ensure_not_interrupted()?;
        let mut stream = TcpStream::connect(address).with_context(|| {
            format!("opening {IDLE_CONNECTION_COUNT} connections (see `ulimit -Hn`)")
        })?;
        stream.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
        stream.write_all(request.as_bytes())?;
        let mut status_line = String::new();
        BufReader::new(&stream).read_line(&mut status_line)?;
        ensure!(
            status_line.starts_with("HTTP/1.1 302"),
            "expected status 302, received {status_line:?}"
        );
        // Closing with a TCP reset leaves no port in TIME_WAIT for later rounds.
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        idle_streams.push(stream);
    }
    node.redirect_count
        .update(|redirects| redirects + IDLE_CONNECTION_COUNT as u64);
    sleep(SETTLE_DELAY);
    let rss_growth = node.read_resident_bytes()? - rss_before;
    let open_count = node
        .create_api_client()?
        .fetch_metrics()?
        .sum_series("carom_open_connections", &[]);
    ensure!(
        open_count >= IDLE_CONNECTION_COUNT as f64,
        "the node kept only {open_count} connections open"
    );
    Ok(rss_growth / IDLE_CONNECTION_COUNT as f64)
}

/// Returns the number of links in the node's LRU. Fails unless all links are cached.
fn count_cached_links(node: &Server) -> Result<f64> {
    let (cached_count, total_count) = (
        node.create_api_client()?
            .fetch_metrics()?
            .sum_series("carom_cache_links", &[]),
        node.links.codes.len(),
    );
    ensure!(
        cached_count >= total_count as f64,
        "warm-up ended with {cached_count} of {total_count} links"
    );
    Ok(cached_count)
}

pub fn measure_startup(benchmark: &mut Benchmark) -> Result<()> {
    benchmark.run_rounds(|server, _| {
        let startup = server.restart(&[])?;
        if server.kind.is_carom() {
            count_cached_links(server)?;
        }
        server.verify_clicks(0)?;
        Ok(Sample::from([
            (
                FIRST_RESPONSE_MS,
                1e3 * startup.time_to_first_response.as_secs_f64(),
            ),
            (WARM_UP_SECONDS, startup.time_to_warm.as_secs_f64()),
        ]))
    })
}

pub fn measure_large_dataset(benchmark: &mut Benchmark) -> Result<()> {
    let load = LoadConfig::for_redirects(benchmark.sample_duration());
    benchmark.run_rounds(|node, _| {
        let warm_up_seconds = node.restart(&[])?.time_to_warm.as_secs_f64();
        let (link_count, rss_bytes) = (count_cached_links(node)?, node.read_resident_bytes()?);
        let mut sample = measure_closed_loop(node, &load, Tier::Lru)?;
        sample.metrics.extend([
            (WARM_UP_SECONDS, warm_up_seconds),
            (WARM_UP_MICROS_PER_LINK, 1e6 * warm_up_seconds / link_count),
            (RESIDENT_BYTES_PER_LINK, rss_bytes / link_count),
        ]);
        Ok(sample)
    })
}
