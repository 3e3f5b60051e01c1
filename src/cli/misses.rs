//! `carom misses`.

use ureq::http::Method;

use super::CommandResult;
use super::backend_args::BackendArgs;
use super::output::{EscapedText, OutputArgs, format_or_dash, format_timestamp};
use crate::auth::Principal;
use crate::service::statistics::{MAX_REPORTED_MISSES, MissReport, MissView};

/// List the most requested paths that no rule or link matches
#[derive(clap::Args)]
#[command(after_help = "Example:\n  carom misses --domain old.example.com --limit 200")]
pub struct Args {
    /// Only paths on this domain
    #[arg(long, value_name = "HOST")]
    domain: Option<String>,
    /// The number of paths to list [default: 50]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_REPORTED_MISSES as i64))]
    limit: Option<u16>,

    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn run(args: &Args) -> CommandResult {
    let (domain, limit) = (args.domain.as_deref(), args.limit.map(usize::from));
    let report: MissReport = match args.backend.connect_to_server()? {
        Some(client) => (client.build_call(Method::GET, &["misses"]))
            .with_param("domain", domain)
            .with_param("limit", limit)
            .send()?
            .read_json()?,
        None => (args.backend.database.open_without_policy(false)?.statistics).list_misses(
            &Principal::ADMIN,
            domain,
            limit,
        )?,
    };
    // The path is last, because one long path would otherwise widen every row.
    let header = ["COUNT", "LAST SEEN", "TOP REFERRER", "DOMAIN", "PATH"];
    let format_row = |miss: &MissView| {
        [
            miss.count.to_string(),
            format_timestamp(miss.last_seen_at),
            format_or_dash(miss.top_referrer.as_ref()),
            miss.domain.clone(),
            miss.path.clone(),
        ]
    };
    Ok(args.output.print(&report, || {
        EscapedText::from_table(header, report.misses.iter().map(format_row))
    })?)
}
