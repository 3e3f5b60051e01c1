//! Scenarios that measure loading a large blocklist and sweeping links against it.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Benchmark;
use super::results::{MetricName, Sample};
use crate::generator::LoadConfig;
use crate::report::get_quantile_micros;
use crate::testbed::{API_KEY, NO_WARM_UP_FLAG, Server};
use crate::{interrupt, links};

pub const BLOCKLIST_LOAD_SECONDS: MetricName = "s to load";
pub const ADDED_PEAK_MEMORY_MB: MetricName = "peak MB added, with a reload";
pub const RELATIVE_CREATE_RATE: MetricName = "% of creates/s retained";
pub const SWEEP_SECONDS: MetricName = "s per sweep";
pub const BLOCK_SECONDS: MetricName = "s to block 1% and restore 1%";

const BLOCKLIST_ENTRY_COUNT: usize = 2_000_000;
/// Long enough for a node to detect and load a changed file.
const RELOAD_DURATION: Duration = Duration::from_secs(3);
const SWEEP_TIMEOUT: Duration = Duration::from_secs(300);
const SWEEP_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Writes domains, hosts-file lines and, as half of the entries, URLs. No entry matches a link.
fn write_blocklist(path: &Path, entry_count: usize) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for index in 0..entry_count {
        match index % 4 {
            0 => writeln!(file, "secure-login-{index:x}.example"),
            1 => writeln!(file, "0.0.0.0 cdn.tracker-{index:x}.example"),
            2 => writeln!(
                file,
                "http://192.0.2.{}:8080/bins/{index:x}.sh",
                index % 256
            ),
            _ => writeln!(
                file,
                "https://Shop-{index:x}.example/wp-content/My%20Bank/?id={index}"
            ),
        }?;
    }
    // Sync now, so that no page-cache writeback happens during a measurement.
    Ok(file.into_inner()?.sync_all()?)
}

/// Restarts `node` with `blocklists` and waits for the resulting sweep. Returns the seconds until
/// its first response.
fn restart_with_blocklists(node: &mut Server, blocklists: &[&Path]) -> Result<f64> {
    let mut flags = vec![NO_WARM_UP_FLAG];
    for blocklist_path in blocklists {
        flags.extend([
            "--blocklist",
            blocklist_path.to_str().context("a path is not UTF-8")?,
        ]);
    }
    let time_to_first_response = node.restart(&flags)?.time_to_first_response;
    if !blocklists.is_empty() {
        wait_for_sweep(node, "", |_| true)?;
    }
    Ok(time_to_first_response.as_secs_f64())
}

/// Waits for a finished sweep that started after `previous_start` and whose `flagged` count
/// satisfies `is_expected_count`. Returns its start time.
fn wait_for_sweep(
    node: &Server,
    previous_start: &str,
    is_expected_count: impl Fn(u64) -> bool,
) -> Result<String> {
    let (api, mut started_at) = (node.create_api_client()?, String::new());
    let has_finished = interrupt::poll_until(SWEEP_POLL_INTERVAL, SWEEP_TIMEOUT, || {
        let sweeps = api.list_sweeps()?;
        let Some(sweep) = sweeps.iter().find(|sweep| sweep["lists"][0].is_string()) else {
            return Ok(false);
        };
        started_at = sweep["startedAt"].as_str().unwrap_or_default().into();
        Ok(sweep["finishedAt"].is_string()
            && started_at != previous_start
            && sweep["checked"].as_u64() >= Some(node.links.codes.len() as u64)
            && sweep["flagged"].as_u64().is_some_and(&is_expected_count))
    })?;
    ensure!(
        has_finished,
        "timed out waiting for a sweep with the expected counts"
    );
    Ok(started_at)
}

pub fn measure_blocklist(benchmark: &mut Benchmark) -> Result<()> {
    let create_load = LoadConfig {
        connection_count: 64,
        write_ratio: 1.0,
        api_key: API_KEY.into(),
        should_busy_poll: false,
        ..LoadConfig::for_redirects(benchmark.sample_duration())
    };
    let fixed_rate_load = LoadConfig {
        duration: RELOAD_DURATION,
        warm_up: Duration::from_millis(200),
        rate: Some(1_000.0),
        ..create_load.clone()
    };
    let measure_max_latency_ms = |node: &Server| {
        anyhow::Ok(get_quantile_micros(&node.send_load(&fixed_rate_load)?.latencies, 1.0) / 1e3)
    };
    benchmark.run_rounds(|node, round_index| {
        let (blocklist_path, next_path) =
            (node.directory().join("list"), node.directory().join("next"));
        // In each array, index 0 is without the blocklist and index 1 is with it.
        let (mut startup_seconds, mut peak_bytes, mut rate, mut max_latency_ms) =
            ([0.0; 2], [0.0; 2], [0.0; 2], [0.0; 2]);
        if round_index == 0 {
            write_blocklist(&blocklist_path, BLOCKLIST_ENTRY_COUNT)?;
        }
        write_blocklist(&next_path, BLOCKLIST_ENTRY_COUNT + round_index + 1)?;
        // The database grows during the run, so the order alternates between rounds.
        for blocklist_count in [round_index % 2, 1 - round_index % 2] {
            startup_seconds[blocklist_count] =
                restart_with_blocklists(node, &[&*blocklist_path][..blocklist_count])?;
            rate[blocklist_count] = node.send_load(&create_load)?.response_rate();
            if blocklist_count == 1 {
                fs::rename(&next_path, &blocklist_path)?;
            }
            max_latency_ms[blocklist_count] = measure_max_latency_ms(node)?;
            peak_bytes[blocklist_count] = node.read_peak_bytes()?;
            let entry_count = node
                .create_api_client()?
                .fetch_metrics()?
                .sum_series("carom_blocklist_entries", &[]) as usize;
            ensure!(
                entry_count == blocklist_count * (BLOCKLIST_ENTRY_COUNT + round_index + 1),
                "the reload did not finish within the measurement"
            );
        }
        Ok(Sample::from([
            (
                BLOCKLIST_LOAD_SECONDS,
                startup_seconds[1] - startup_seconds[0],
            ),
            (ADDED_PEAK_MEMORY_MB, (peak_bytes[1] - peak_bytes[0]) / 1e6),
            (RELATIVE_CREATE_RATE, 100.0 * rate[1] / rate[0]),
            ("creates/s without it", rate[0]),
            ("slowest create in a reload, ms", max_latency_ms[1]),
            ("slowest otherwise, ms", max_latency_ms[0]),
        ]))
    })
}

pub fn measure_sweep(benchmark: &mut Benchmark) -> Result<()> {
    benchmark.run_rounds(|node, round_index| {
        let (large_path, small_path) = (
            node.directory().join("large"),
            node.directory().join("small"),
        );
        if round_index == 0 {
            write_blocklist(&large_path, BLOCKLIST_ENTRY_COUNT)?;
            fs::write(&small_path, "")?;
            restart_with_blocklists(node, &[&large_path, &small_path])?;
        }
        let (previous_start, started_at) = (wait_for_sweep(node, "", |_| true)?, Instant::now());
        node.create_api_client()?.start_sweeps()?;
        let previous_start =
            wait_for_sweep(node, &previous_start, |flagged_count| flagged_count == 0)?;
        let sweep_duration = started_at.elapsed();

        // Each round blocks a different 1% of the links, which unblocks those of the previous
        // round.
        let numbers = (round_index % 99 + 1..node.links.codes.len()).step_by(100);
        let urls = Vec::from_iter(numbers.map(|number| links::build_url(number as u64) + "\n"));
        let started_at = Instant::now();
        fs::write(&small_path, urls.concat())?;
        wait_for_sweep(node, &previous_start, |flagged_count| {
            flagged_count == urls.len() as u64
        })?;
        Ok(Sample::from([
            (SWEEP_SECONDS, sweep_duration.as_secs_f64()),
            (BLOCK_SECONDS, started_at.elapsed().as_secs_f64()),
        ]))
    })
}
