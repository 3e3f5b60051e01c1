//! `loadtest run`: load-tests a running deployment. It creates its own links, tagged so that it can
//! count their clicks and delete them. The tag's prefix keeps their clicks out of the installation's
//! analytics.

use std::cell::Cell;
use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use serde_json::json;
use ureq::http::StatusCode;

use crate::api::{ApiClient, StatusError};
use crate::generator::{Driver, KeyDistribution, LoadConfig, LoadResult, Protocol};
use crate::interrupt;
use crate::report::{
    self, PERCENTILES, Plots, Table, format_duration, format_number, get_quantile_micros,
};
use crate::server_url::ServerUrl;

/// The open-loop rates that follow the closed loop, as fractions of its rate.
const OPEN_LOOP_LOAD_FACTORS: [f64; 4] = [0.2, 0.4, 0.6, 0.8];
/// Above this utilization, the client may be the bottleneck.
const SATURATED_CLIENT_UTILIZATION: f64 = 0.95;

#[derive(clap::Args)]
pub struct RunArgs {
    /// The node or load balancer to test, as http://host:port or https://host:port
    #[arg(long, env = "CAROM_SERVER", value_name = "URL")]
    server: ServerUrl,
    /// The API's URL, if the node uses --admin-listen
    #[arg(long, value_name = "URL")]
    api_server: Option<ServerUrl>,
    /// An API key that may create and delete links
    #[arg(long, env = "CAROM_API_KEY", hide_env_values = true)]
    api_key: String,
    /// Number of links to create and request
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=100_000_000))]
    links: u32,
    /// Duration of each step
    #[arg(long, default_value = "5", value_parser = crate::parse_seconds)]
    seconds: Duration,
    /// Number of concurrent connections
    #[arg(long, default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    connections: u16,
    /// Requests per second, one open-loop step for each [default: a closed loop, then 20% to 80% of
    /// its rate]
    #[arg(long, value_delimiter = ',', value_parser = value_parser!(u32).range(1..=10_000_000))]
    rate: Vec<u32>,
    /// Use a uniform key distribution instead of Zipf
    #[arg(long)]
    uniform: bool,
    /// Number of requests pipelined on a connection
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    pipeline: u16,
    /// Use HTTP/2: by prior knowledge, or by ALPN for an https URL
    #[arg(long, conflicts_with_all = ["pipeline", "reconnect", "creates"])]
    http2: bool,
    /// Number of concurrent streams on an HTTP/2 connection
    #[arg(long, requires = "http2", value_parser = value_parser!(u16).range(1..=256))]
    streams: Option<u16>,
    /// Open a new connection for each request
    #[arg(long, conflicts_with = "pipeline")]
    reconnect: bool,
    /// Send this many distinct addresses in X-Forwarded-For
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u32).range(..=1_000_000))]
    visitors: u32,
    /// The percentage of requests for unknown codes
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u8).range(..=100))]
    unknown: u8,
    /// The percentage of requests that create a link
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u8).range(..=100), conflicts_with = "api_server")]
    creates: u8,
    /// Output directory for the reports
    #[arg(long, default_value = "target/loadtest", value_name = "DIR")]
    out: PathBuf,
}

impl RunArgs {
    fn get_requests_per_connection(&self) -> u16 {
        self.streams.unwrap_or(self.pipeline)
    }

    fn describe_load(&self) -> String {
        let protocol = if self.http2 { "HTTP/2" } else { "HTTP/1.1" };
        let connection_use = match self.reconnect {
            true => "a new one for each request".into(),
            false => format!("{} in flight on each", self.get_requests_per_connection()),
        };
        format!(
            "Load: {} links with {} keys, {}% unknown paths and {}% creates, over {} {protocol} connections \
             ({connection_use}), for {:?} per step.",
            self.links,
            if self.uniform { "uniform" } else { "Zipf" },
            self.unknown,
            self.creates,
            self.connections,
            self.seconds
        )
    }
}

struct LoadStep {
    /// The requested rate, or `None` in a closed loop.
    rate: Option<f64>,
    result: LoadResult,
}

impl LoadStep {
    fn name(&self) -> String {
        self.rate
            .map_or("closed-loop".into(), |rate| format!("{rate:.0}-a-second"))
    }
}

pub fn run(args: &RunArgs) -> Result<()> {
    ensure!(
        args.unknown + args.creates <= 100,
        "--unknown and --creates add up to more than 100"
    );
    let address = args.server.resolve_address()?;
    fs::create_dir_all(&args.out)
        .with_context(|| format!("cannot create {}", args.out.display()))?;
    interrupt::install_signal_handlers()?;
    let api_url = args.api_server.as_ref().unwrap_or(&args.server);
    let api = ApiClient::new(api_url.to_string(), &args.api_key);
    let tag = format!("carom-loadtest-{:016x}", fastrand::u64(..));
    // Fails on an invalid API key before any link has been created.
    api.wait_for_clicks(Some(&tag), 0)
        .map_err(|error| add_api_server_hint(error, api_url))?;
    let version = api.fetch_version()?;

    eprintln!("Creating {} links tagged {tag}", args.links);
    let redirect_count = Cell::new(0);
    let steps_result = run_steps(args, address, &api, &tag, &redirect_count);
    // A click that is aggregated after its link's deletion counts toward the installation.
    interrupt::clear_interrupt();
    eprintln!("Waiting for {} clicks", redirect_count.get());
    let clicks_result = api.wait_for_clicks(Some(&tag), redirect_count.get());
    let delete_result = api
        .delete_tagged_links(&tag)
        .with_context(|| format!("links tagged {tag} may remain"));
    if let Ok(count) = &delete_result {
        eprintln!("Removed {count} links");
    }
    let measure_result = steps_result.and_then(|steps| {
        let (redirect_count, click_count) = (redirect_count.get(), clicks_result?);
        write_reports(args, &version, &steps, redirect_count, click_count)?;
        verify_steps(&steps, redirect_count, click_count)
    });
    if let (Err(error), Err(_)) = (&delete_result, &measure_result) {
        eprintln!("loadtest: {error:#}");
    }
    measure_result.and(delete_result.map(drop))
}

fn add_api_server_hint(error: anyhow::Error, api_url: &ServerUrl) -> anyhow::Error {
    match error.downcast_ref() {
        Some(StatusError {
            status: StatusCode::NOT_FOUND,
            ..
        }) => anyhow::anyhow!(
            "{api_url} responded with 404 to an API request: if the node has --admin-listen, give that address in --api-server"
        ),
        _ => error,
    }
}

/// Adds each redirect that it receives to `redirect_count`, even if it then fails.
fn run_steps(
    args: &RunArgs,
    address: SocketAddr,
    api: &ApiClient,
    tag: &str,
    redirect_count: &Cell<u64>,
) -> Result<Vec<LoadStep>> {
    let links = api.create_links(args.links as usize, Some(tag))?;
    let load = LoadConfig {
        connection_count: args.connections.into(),
        requests_per_connection: args.get_requests_per_connection().into(),
        protocol: Protocol::from_http2_flag(args.http2),
        tls: args.server.build_tls_client()?,
        should_reconnect: args.reconnect,
        key_distribution: if args.uniform {
            KeyDistribution::Uniform
        } else {
            KeyDistribution::Zipf
        },
        unknown_ratio: f64::from(args.unknown) / 100.0,
        visitor_count: args.visitors,
        write_ratio: f64::from(args.creates) / 100.0,
        api_key: args.api_key.clone(),
        tag: Some(tag.into()),
        ..LoadConfig::for_redirects(args.seconds)
    };
    let run_step = |rate| -> Result<LoadStep> {
        let load = LoadConfig {
            rate,
            ..load.clone()
        };
        let mut driver = Driver::connect(address, args.server.authority.as_str(), &links, &load)?;
        let result = driver.run().inspect_err(|_| {
            redirect_count.update(|count| count + driver.get_partial_redirect_count())
        })?;
        redirect_count.update(|count| count + result.redirect_count);
        let step = LoadStep { rate, result };
        eprintln!(
            "{}: {} responses per second",
            step.name(),
            format_number(step.result.response_rate())
        );
        Ok(step)
    };

    let mut steps = Vec::new();
    let mut rates: Vec<f64> = args.rate.iter().map(|rate| f64::from(*rate)).collect();
    if rates.is_empty() {
        steps.push(run_step(None)?);
        rates.extend(OPEN_LOOP_LOAD_FACTORS.map(|load_factor| {
            (load_factor * steps[0].result.response_rate())
                .round()
                .max(1.0)
        }));
    }
    for rate in rates {
        steps.push(run_step(Some(rate))?);
    }
    Ok(steps)
}

fn verify_steps(steps: &[LoadStep], redirect_count: u64, click_count: u64) -> Result<()> {
    for step in steps {
        step.result
            .ensure_no_errors()
            .with_context(|| step.name())?;
    }
    ensure!(
        click_count == redirect_count,
        "{click_count} clicks were recorded for {redirect_count} redirects"
    );
    Ok(())
}

fn write_reports(
    args: &RunArgs,
    version: &str,
    steps: &[LoadStep],
    redirect_count: u64,
    click_count: u64,
) -> Result<()> {
    let mut table = Table::new(["step", "responses/s"]);
    table
        .header
        .extend(PERCENTILES.map(|(name, _)| report::strip_unit(name).into()));
    table
        .header
        .extend(["wrong", "unsent", "client CPU %"].map(String::from));
    let mut notes = vec![
        args.describe_load(),
        format!("{redirect_count} redirects received, {click_count} clicks recorded."),
    ];
    let mut plots = Plots::default();
    let mut records = Vec::new();
    for step in steps {
        let (name, result) = (step.name(), &step.result);
        let percentiles = PERCENTILES
            .map(|(name, quantile)| (name, get_quantile_micros(&result.latencies, quantile)));
        let mut row = vec![name.clone(), format_number(result.response_rate())];
        row.extend(percentiles.map(|(_, micros)| format_duration(micros)));
        row.extend(
            [result.errors.values().sum(), result.unsent_count].map(|count| count.to_string()),
        );
        row.push(format_number(100.0 * result.client_utilization));
        table.rows.push(row);

        if step.rate.is_none() && result.client_utilization > SATURATED_CLIENT_UTILIZATION {
            notes.push(
                "The client was busy throughout the closed loop, so it may have been the bottleneck."
                    .into(),
            );
        }
        notes.extend(
            result
                .ensure_no_errors()
                .err()
                .map(|error| format!("{name}: {error}.")),
        );
        plots.add_latencies(&name, &result.latencies);
        if let Some(rate) = step.rate {
            for (name, value) in &percentiles[..4] {
                plots.add_rate(report::strip_unit(name), rate, *value);
            }
        }
        records.push(step_to_json(step));
    }

    let title = format!("Load test of {}", args.server);
    let section = report::Section {
        name: "run".into(),
        title,
        tables: vec![table],
        notes,
        plots,
    };
    println!("\n{}", section.to_markdown());
    let json = json!({ "server": args.server.authority.as_str(), "version": version, "redirects": redirect_count, "clicks": click_count, "steps": records });
    report::write_report_files(&args.out, "run", version, &[&section], &json)?;
    eprintln!("Reports are in {}", args.out.display());
    Ok(())
}

fn step_to_json(LoadStep { rate, result }: &LoadStep) -> serde_json::Value {
    let latency = PERCENTILES.map(|(name, quantile)| {
        (
            report::strip_unit(name),
            get_quantile_micros(&result.latencies, quantile),
        )
    });
    let errors = result
        .errors
        .iter()
        .map(|(error, count)| (error.to_string(), *count));
    json!({
        "askedRate": rate,
        "rate": result.response_rate(),
        "seconds": result.elapsed.as_secs_f64(),
        "redirects": result.redirect_count,
        "notFound": result.not_found_count,
        "created": result.write_count,
        "unsent": result.unsent_count,
        "faults": serde_json::Value::from_iter(errors),
        "clientShare": result.client_utilization,
        "latencyMicros": serde_json::Value::from_iter(latency),
    })
}
