//! Scenarios that use an external client: wrk, h2load and pgbench.

use std::fs;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Benchmark;
use super::http2::{CONNECTION_COUNT, STREAMS_PER_CONNECTION};
use super::results::{MetricName, Sample};
use super::traffic::{CLIENT_CPU, Tier, build_throughput_sample, measure_cpu};
use crate::api::ApiClient;
use crate::generator::{
    KeyDistribution, LoadConfig, Protocol, WriteKind, build_header_lists, build_request_suffixes,
};
use crate::links;
use crate::testbed::machine::find_program;
use crate::testbed::process::{read_reaped_cpu_seconds, run_command};
use crate::testbed::{API_KEY, Server, ServerKind};

pub const CREATE_RATE: MetricName = "creates/s";
pub const RELATIVE_ALIAS_RATE: MetricName = "alias and tag / plain";

/// `create.sql` also uses this value to number its rows.
const CREATE_CONNECTIONS: usize = 64;
/// Higher than wrk's maximum rate, so that it does not wrap around to its first code.
const WRK_CODES_PER_SECOND: u64 = 250_000;
/// Each h2load connection requests the same list of codes in a loop.
const H2LOAD_CODE_COUNT: u64 = 250_000;

/// The external clients accept only whole seconds.
fn round_up_sample_seconds(benchmark: &Benchmark) -> u64 {
    benchmark.sample_duration().as_secs_f64().ceil() as u64
}

/// What an external client reports for one measurement.
#[derive(Deserialize)]
struct ClientTotals {
    redirects: u64,
    errors: u64,
    micros: f64,
}

pub fn measure_wrk(benchmark: &mut Benchmark) -> Result<()> {
    measure_with_client(benchmark, build_wrk_command, |stdout| {
        serde_json::from_str(stdout.lines().last()?).ok()
    })
}

pub fn measure_h2load(benchmark: &mut Benchmark) -> Result<()> {
    let micros = 1e6 * round_up_sample_seconds(benchmark) as f64;
    measure_with_client(benchmark, build_h2load_command, |stdout| {
        let parse_count_before = |label: &str| {
            let prefix = stdout.split_once(label)?.0;
            prefix.rsplit(' ').next()?.parse::<u64>().ok()
        };
        let error_counts = [" failed", " 2xx", " 4xx", " 5xx"].map(parse_count_before);
        Some(ClientTotals {
            redirects: parse_count_before(" 3xx")?,
            errors: error_counts.into_iter().sum::<Option<u64>>()?,
            micros,
        })
    })
}

/// `build_command` receives the server, the duration in seconds and the number of concurrent
/// requests.
fn measure_with_client(
    benchmark: &mut Benchmark,
    build_command: fn(&Server, u64, usize) -> Result<Command>,
    parse_totals: impl Fn(&str) -> Option<ClientTotals>,
) -> Result<()> {
    let seconds = round_up_sample_seconds(benchmark);
    let concurrency = LoadConfig::for_redirects(benchmark.sample_duration()).connection_count;
    benchmark.run_rounds(|server, round_index| {
        let mut command = build_command(server, seconds, concurrency)?;
        let cpu_before = read_reaped_cpu_seconds();
        let (stdout, cpu_seconds) = Tier::Lru
            .verify_source(server, || measure_cpu(server, || run_command(&mut command)))?;
        let client_cpu = read_reaped_cpu_seconds() - cpu_before;
        let totals =
            parse_totals(&stdout).with_context(|| format!("the client printed {stdout:?}"))?;
        ensure!(
            totals.errors == 0,
            "the client saw {} incorrect or missing responses",
            totals.errors
        );
        server
            .redirect_count
            .update(|redirects| redirects + totals.redirects);
        // The client disconnects without reading its last responses, and the previous round's may
        // have been aggregated late.
        server.verify_clicks((concurrency * (round_index + 1)) as u64)?;
        let seconds = totals.micros / 1e6;
        Ok(build_throughput_sample(
            totals.redirects,
            seconds,
            cpu_seconds,
            (client_cpu / seconds).min(1.0),
        ))
    })?;
    benchmark.results.notes.push(format!(
        "{CLIENT_CPU} includes reading the codes, and is capped at 100. The client checks only the status."
    ));
    Ok(())
}

/// Writes `count` Zipf-distributed codes to the file `codes`, one per line after `prefix`.
fn write_code_file(server: &Server, count: u64, prefix: &str) -> Result<()> {
    let (all_codes, mut rng) = (&server.links.codes, fastrand::Rng::new());
    let codes: String = (0..count)
        .filter_map(|_| KeyDistribution::Zipf.next_link_number(all_codes.len(), &mut rng))
        .map(|number| format!("{prefix}{}\n", all_codes[number]))
        .collect();
    Ok(fs::write(server.directory().join("codes"), codes)?)
}

fn build_h2load_command(server: &Server, seconds: u64, concurrency: usize) -> Result<Command> {
    let address = server.address()?.to_string();
    write_code_file(server, H2LOAD_CODE_COUNT, &format!("http://{address}/"))?;
    let mut command = Command::new(find_program("h2load")?);
    command.args([format!("--duration={seconds}"), "--input-file=codes".into()]);
    match server.kind.get_preferred_protocol() {
        Protocol::Http1 => command.args(["--h1".into(), format!("-c{concurrency}")]),
        Protocol::Http2 => command.args([
            format!("-c{CONNECTION_COUNT}"),
            format!("-m{STREAMS_PER_CONNECTION}"),
        ]),
    };
    for (name, value) in &build_header_lists(&address, false, false)[1].http2_fields {
        command.args((!name.starts_with(':')).then(|| format!("--header={name}: {value}")));
    }
    command.current_dir(server.directory());
    Ok(command)
}

fn build_wrk_command(server: &Server, seconds: u64, connections: usize) -> Result<Command> {
    let address = server.address()?;
    write_code_file(server, WRK_CODES_PER_SECOND * seconds, "")?;
    fs::write(
        server.directory().join("tail"),
        &build_request_suffixes(&address.to_string(), false)[1],
    )?;
    fs::write(
        server.directory().join("wrk.lua"),
        include_str!("../../config/wrk.lua"),
    )?;
    let mut command = Command::new(find_program("wrk")?);
    command.args([
        format!("-c{connections}"),
        format!("-d{seconds}s"),
        format!("http://{address}"),
    ]);
    command
        .args(["-t1", "-s", "wrk.lua", "--", "codes", "tail"])
        .current_dir(server.directory());
    Ok(command)
}

pub fn build_write_load(write_kind: WriteKind, duration: Duration) -> LoadConfig {
    LoadConfig {
        connection_count: CREATE_CONNECTIONS,
        write_ratio: 1.0,
        write_kind,
        api_key: API_KEY.into(),
        should_busy_poll: false,
        ..LoadConfig::for_redirects(duration)
    }
}

pub fn measure_creates(benchmark: &mut Benchmark) -> Result<()> {
    let seconds = round_up_sample_seconds(benchmark);
    let load = build_write_load(WriteKind::Create, Duration::from_secs(seconds));
    let alias_load = LoadConfig {
        tag: Some("newsletter".into()),
        ..build_write_load(WriteKind::CreateWithAlias, load.duration)
    };
    for server in &mut benchmark.servers {
        server.run_resumed(|server| server.postgres()?.preallocate_wal())?;
    }
    benchmark.run_rounds(|server, _| {
        let rows_before = count_rows(server)?;
        let commits_before = count_commits(server)?;
        let ((created_count, rate), cpu_seconds) = measure_cpu(server, || {
            if server.kind == ServerKind::Pgbench {
                return run_pgbench(server, seconds, rows_before);
            }
            server
                .send_load(&load)
                .map(|result| (result.write_count, result.response_rate()))
        })?;
        verify_row_count(server, rows_before, created_count)?;
        let mut sample = Sample::from([
            (CREATE_RATE, rate),
            (
                "server CPU µs each",
                1e6 * cpu_seconds / created_count as f64,
            ),
            (
                "links per commit",
                count_commits(server)?.zip(commits_before).map_or(
                    1.0,
                    |(current_count, previous_count)| {
                        created_count as f64 / (current_count - previous_count)
                    },
                ),
            ),
        ]);
        if server.kind.is_carom() {
            let result = server.send_load(&alias_load)?;
            verify_row_count(server, rows_before + created_count, result.write_count)?;
            sample.metrics.extend([
                ("creates/s with alias and tag", result.response_rate()),
                (RELATIVE_ALIAS_RATE, result.response_rate() / rate),
            ]);
        }
        Ok(sample)
    })
}

fn verify_row_count(server: &Server, rows_before: u64, created_count: u64) -> Result<()> {
    let stored_count = count_rows(server)? - rows_before;
    ensure!(
        stored_count == created_count,
        "{stored_count} rows were stored for {created_count} creates"
    );
    Ok(())
}

/// Returns `None` for pgbench, which commits each row separately.
fn count_commits(server: &Server) -> Result<Option<f64>> {
    let read_commit_count = |api: ApiClient| {
        Ok(api
            .fetch_metrics()?
            .sum_series("carom_create_commits_total", &[]))
    };
    server
        .create_api_client()
        .ok()
        .map(read_commit_count)
        .transpose()
}

fn count_rows(server: &Server) -> Result<u64> {
    Ok(server
        .postgres()?
        .execute_sql("SELECT count(*) FROM carom.links")?
        .parse()?)
}

/// Returns the number of rows inserted and the rate per second.
fn run_pgbench(server: &Server, seconds: u64, row_count: u64) -> Result<(u64, f64)> {
    let postgres = server.postgres()?;
    postgres.execute_sql(
        "CREATE SEQUENCE IF NOT EXISTS pgbench_ids; SELECT setval('pgbench_ids', max(id)) FROM carom.links",
    )?;
    let script = server.directory().join("create.sql");
    fs::write(&script, include_str!("../../config/create.sql"))?;
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
    let mut command = Command::new(find_program("pgbench")?);
    command
        .args(["--no-vacuum", "--protocol=prepared", "--jobs=2", "--file"])
        .arg(script);
    command.args([
        format!("--client={CREATE_CONNECTIONS}"),
        format!("--time={seconds}"),
    ]);
    // Counters start at `row_count`, which no client has reached before, so codes never collide.
    command.args([
        format!("-Dn={row_count}"),
        format!("-Dnow={now_ms}"),
        format!("-Durl={}", links::build_url(0)),
    ]);
    let stdout = run_command(command.arg(&postgres.url))?;
    let parse_value_after = |label: &str| {
        let value = stdout
            .split_once(label)
            .and_then(|(_, suffix)| suffix.split_whitespace().next());
        value.with_context(|| format!("pgbench printed {stdout:?}"))
    };
    Ok((
        parse_value_after("actually processed: ")?.parse()?,
        parse_value_after("tps = ")?.parse()?,
    ))
}
