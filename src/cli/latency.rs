//! `carom latency`: fetches the latencies of one or more nodes, and renders them in the terminal
//! and as HTML.
//!
//! Only numeric fields of the response are printed, so a server cannot inject escape sequences.

use std::error::Error;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use url::Url;

use super::output::print_to_stderr;
use crate::management::dashboard::latency_report::render_latency_report;
use crate::metrics::latency::{LatencySnapshot, MergedLatency, Percentiles, Report, Window};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const BAR_COLUMNS: usize = 40;
const HISTOGRAMS_ROUTE: &str = "latency/histograms";
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Show the request rate, latency percentiles and hit ratios of one node, or of several merged
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom latency --watch
  carom latency --server http://10.0.0.5:9090 --json
  carom latency --server http://10.0.0.5:9090 --server http://10.0.0.6:9090 --html latency.html")]
pub struct Args {
    /// A node's URL, or its --admin-listen address if it has one; repeat it to merge nodes
    #[arg(long, env = "CAROM_SERVER", hide_env_values = true, value_name = "URL")]
    #[arg(default_value = "http://127.0.0.1:8080", value_parser = parse_server_url)]
    server: Vec<Url>,

    /// An admin API key
    #[arg(
        long,
        env = "CAROM_API_KEY",
        hide_env_values = true,
        value_name = "KEY"
    )]
    api_key: Option<String>,

    #[command(flatten)]
    trust: super::api_client::TrustArgs,

    /// Refresh every second until interrupted
    #[arg(long, env = "CAROM_WATCH")]
    watch: bool,

    /// Print each report as one line of JSON, with durations in microseconds
    #[arg(long, env = "CAROM_JSON")]
    json: bool,

    /// Also write the report to this file, as a self-contained HTML page
    #[arg(long, env = "CAROM_HTML", value_name = "FILE")]
    html: Option<PathBuf>,
}

/// Prints the report once, or with `--watch` until interrupted. After the first successful
/// response, errors are printed but not fatal, so that watching survives a node restart.
pub fn run(args: Args) -> Result<(), Box<dyn Error>> {
    let agent = args
        .trust
        .build_agent_config(REQUEST_TIMEOUT)?
        .build()
        .new_agent();
    let mut stdout = io::stdout();
    let should_redraw = args.watch && !args.json && stdout.is_terminal();
    let clear_sequence = if should_redraw { CLEAR_SCREEN } else { "" };
    let mut has_responded = false;
    loop {
        match produce_report(&agent, &args) {
            Ok(report) if args.json => writeln!(stdout, "{}", serde_json::to_string(&report)?)?,
            Ok(report) => stdout
                .write_all(format!("{clear_sequence}{}\n", ReportDisplay(&report)).as_bytes())?,
            Err(error) if !has_responded => return Err(error.into()),
            Err(error) if should_redraw => writeln!(stdout, "{clear_sequence}{error}")?,
            Err(error) => print_to_stderr(error),
        }
        has_responded = true;
        if !args.watch {
            return Ok(());
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

fn parse_server_url(text: &str) -> Result<Url, &'static str> {
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or("expected a URL such as http://127.0.0.1:8080")
}

/// Fetches the report, and writes the `--html` file. Fails if any node fails, because a partial
/// merge would misstate the percentiles.
fn produce_report(agent: &ureq::Agent, args: &Args) -> Result<Report, String> {
    if let ([server], None) = (&args.server[..], &args.html) {
        return fetch_json(agent, server, "latency", args);
    }
    let mut nodes = Vec::<(String, LatencySnapshot)>::new();
    for server in &args.server {
        let snapshot: LatencySnapshot = fetch_json(agent, server, HISTOGRAMS_ROUTE, args)?;
        let name = server.origin().ascii_serialization();
        let mut earlier_nodes = nodes.iter();
        if let Some((duplicate, _)) =
            earlier_nodes.find(|(_, node)| node.instance_id == snapshot.instance_id)
        {
            return Err(format!(
                "{duplicate} and {name} are the same node: give each node's own address once in --server"
            ));
        }
        nodes.push((name, snapshot));
    }
    if let Some(path) = &args.html {
        std::fs::write(path, render_latency_report(&nodes, jiff::Timestamp::now()))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    let snapshots = Vec::from_iter(nodes.iter().map(|(_, snapshot)| snapshot));
    Ok(MergedLatency::new(&snapshots).report)
}

fn fetch_json<T: DeserializeOwned>(
    agent: &ureq::Agent,
    server_url: &Url,
    route: &str,
    args: &Args,
) -> Result<T, String> {
    let mut url = server_url.clone();
    url.set_path(&format!(
        "{}/api/v1/{route}",
        url.path().trim_end_matches('/')
    ));
    // The origin excludes any password in the URL.
    let server = url.origin().ascii_serialization();
    let mut request = agent.get(url.as_str());
    if let Some(key) = &args.api_key {
        request = request.header("Authorization", format!("Bearer {}", key.trim()));
    }
    let to_request_error = |error| format!("cannot get a response from {server}: {error}");
    let mut response = request.call().map_err(to_request_error)?;
    let status = response.status();
    let hint = match status.as_u16() {
        200 => {
            let body = response
                .body_mut()
                .read_to_vec()
                .map_err(to_request_error)?;
            return serde_json::from_slice(&body)
                .map_err(|_| format!("{server} returned a response that is not a latency report"));
        }
        401 if args.api_key.is_none() => ": give an admin's key in --api-key or CAROM_API_KEY",
        401 => ": it does not accept this API key",
        403 => ": this API key is not an admin's",
        404 if route == HISTOGRAMS_ROUTE => {
            ": --html and merging need carom 0.2.0 or later, at its --admin-listen address if it has one"
        }
        404 => ": if the node has --admin-listen, give that address in --server",
        _ => "",
    };
    Err(format!("{server} responded with {status}{hint}"))
}

struct ReportDisplay<'a>(&'a Report);

impl fmt::Display for ReportDisplay<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        draw_window(f, "Last minute", &self.0.last_minute)?;
        writeln!(f)?;
        draw_window(f, "Since start", &self.0.since_start)
    }
}

fn draw_window(f: &mut fmt::Formatter, title: &str, window: &Window) -> fmt::Result {
    let duration = humantime::format_duration(Duration::from_secs(window.seconds as u64));
    if window.overall.requests == 0 {
        return writeln!(f, "{title} ({duration}): no requests");
    }
    write!(
        f,
        "{title} ({duration})\n{:10}{:>12}{:>10}",
        "", "requests", "a second"
    )?;
    for (name, _) in window.overall.named_values() {
        write!(f, "{name:>8}")?;
    }
    writeln!(f)?;
    let rows = [("all", &window.overall)]
        .into_iter()
        .chain(window.by_source.named_values());
    for (source, row) in rows.filter(|(_, row)| row.requests > 0) {
        write!(f, "  {source:8}{:>12}{:>10.1}", row.requests, row.rate)?;
        for (_, micros) in row.named_values() {
            write!(f, "{:>8}", Percentiles::format_micros(micros))?;
        }
        writeln!(f)?;
    }
    if window
        .hit_ratios
        .named_values()
        .any(|(_, ratio)| ratio > 0.0)
    {
        writeln!(f, "  Redirects served from")?;
        for (tier, ratio) in window.hit_ratios.named_values() {
            let bar = "█".repeat((ratio.min(1.0) * BAR_COLUMNS as f64).round() as usize);
            writeln!(f, "  {tier:8} {bar:░<BAR_COLUMNS$} {:6.2}%", ratio * 100.0)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;
    use std::net::TcpListener;

    use super::*;
    use crate::metrics::ResponseSource;
    use crate::metrics::latency::LatencyTracker;

    /// Runs the command against a server that sends one response. Returns the error message and the
    /// request's header lines.
    fn run_with_error_response(status: &str, body: &str) -> (String, Vec<String>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let args = Args {
            trust: Default::default(),
            server: vec![
                parse_server_url(&format!("http://{}/", listener.local_addr().unwrap())).unwrap(),
            ],
            api_key: Some("secret".into()),
            watch: true,
            json: false,
            html: None,
        };
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let server = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = io::BufReader::new(&stream).lines().map(Result::unwrap);
            let request = lines.take_while(|line| !line.is_empty()).collect();
            stream.write_all(response.as_bytes()).unwrap();
            request
        });
        (run(args).unwrap_err().to_string(), server.join().unwrap())
    }

    #[test]
    fn rejected_api_key_is_reported_in_error() {
        let (error, request) = run_with_error_response("403 Forbidden", "");
        assert_eq!(request[0], "GET /api/v1/latency HTTP/1.1");
        assert!(request.iter().any(|line| line.ends_with(": Bearer secret")));
        assert!(
            error.ends_with("403 Forbidden: this API key is not an admin's"),
            "{error}"
        );
    }

    #[test]
    fn invalid_response_body_is_rejected_and_not_printed() {
        let (error, _) = run_with_error_response("200 OK", "\"\x1b[2J\"");
        assert!(
            error.ends_with("returned a response that is not a latency report"),
            "{error}"
        );
    }

    #[test]
    fn server_url_requires_http_scheme() {
        assert!(parse_server_url("localhost:8080").is_err());
    }

    #[test]
    fn report_has_row_per_active_source_and_bar_per_tier() {
        let latency = LatencyTracker::new();
        let mut recorder = latency.create_recorder();
        recorder.record_request(ResponseSource::Lru, 302, Duration::from_nanos(2400));
        recorder.record_request(ResponseSource::Database, 302, Duration::from_millis(3));
        drop(recorder);
        let text = ReportDisplay(&latency.build_report()).to_string();
        let has_line = |source, suffix| {
            text.lines()
                .any(|line| line.contains(source) && line.ends_with(suffix))
        };
        assert!(
            has_line("lru", "2.4µs") && has_line("database", "3.0ms"),
            "{text}"
        );
        assert!(
            has_line("lru", "░  50.00%") && has_line("redis", "░   0.00%"),
            "{text}"
        );
        assert!(!text.contains("api"), "{text}");
    }
}
