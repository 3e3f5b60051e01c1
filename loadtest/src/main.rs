//! A load generator for carom, and benchmarks against other servers.
//!
//! The `run` and `compare` commands both use `generator` and write their results through `report`.
//! `compare` gets its servers from `testbed`. carom is only tested as a separate process, over
//! HTTP.

mod api;
mod baseline_server;
mod compare;
mod generator;
mod http2_frame;
mod interrupt;
mod links;
mod patterns;
mod report;
mod run;
mod server_url;
mod testbed;

use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use rustix::process::{Resource, getrlimit, setrlimit};

use self::generator::Protocol;

/// A load generator for carom, and benchmarks against other servers
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Load-test an existing deployment, with links that are deleted afterwards
    Run(run::RunArgs),
    /// Benchmark carom against nginx, HAProxy and the baseline server, on temporary instances
    #[command(after_help = compare::format_scenario_list())]
    Compare(compare::CompareArgs),
    /// Run the baseline server, which responds to every request with one fixed redirect
    Floor {
        /// The address to listen on
        #[arg(long, default_value = "127.0.0.1:8081")]
        listen: SocketAddr,
        /// Serve HTTP/2 by prior knowledge instead of HTTP/1.1
        #[arg(long)]
        http2: bool,
    },
}

fn main() -> ExitCode {
    match execute_command(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("loadtest: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn execute_command(command: Command) -> Result<()> {
    raise_open_file_limit();
    match command {
        Command::Run(args) => run::run(&args),
        Command::Compare(args) => compare::run_comparison(&args),
        Command::Floor { listen, http2 } => {
            let listener =
                TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
            println!(
                "The baseline server is listening on http://{}",
                listener.local_addr()?
            );
            Ok(baseline_server::serve(
                listener,
                Protocol::from_http2_flag(http2),
            )?)
        }
    }
}

fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // macOS rejects an unlimited value. A run that needs more descriptors fails when it connects.
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Parses a flag value as a duration in seconds.
fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .filter(|seconds| (0.01..=86_400.0).contains(seconds))
        .map(Duration::from_secs_f64)
        .ok_or("expected a number of seconds from 0.01 to 86400")
}
