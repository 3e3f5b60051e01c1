//! `carom stats`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::backend_args::BackendArgs;
use super::link_backend::LinkBackend;
use super::link_reference::LinkReference;
use super::output::{EscapedText, OutputArgs, format_timestamp, truncate_with_ellipsis};
use super::{CommandResult, link_backend};
use crate::clicks::timeseries::{Analytics, Share, Step};
use crate::service::{AnalyticsTable, TimeRangeQuery, TopLink};

/// Breakdown values beyond this count are summed into one row.
const MAX_BREAKDOWN_ROWS: usize = 10;

/// Show the clicks of a link, of a tag, or of all links
#[derive(clap::Args)]
#[command(after_help = "Examples:
  carom stats sale
  carom stats sale --from 2027-01-01 --step day --tz Europe/Paris
  carom stats --tag spring --json
  carom stats --tag spring --from 2027-01-01 --csv > spring.csv
  carom stats")]
pub struct StatsArgs {
    /// The link's code or short URL [default: all links]
    code: Option<String>,

    #[command(flatten)]
    link_reference: LinkReference,

    /// Sum the clicks of all links that have this tag
    #[arg(long, conflicts_with_all = ["code", "domain"])]
    tag: Option<String>,

    /// Only clicks from this date or RFC 3339 time on
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// Only clicks up to the end of this date, or before this RFC 3339 time
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// Show the clicks of each hour or day
    #[arg(long)]
    step: Option<Step>,
    /// The time zone of dates, hours and days, such as Europe/Paris [default: UTC]
    #[arg(long, value_name = "ZONE")]
    tz: Option<String>,
    /// Print one table as CSV
    #[arg(long)]
    csv: bool,
    /// The table that --csv prints [default: series]
    #[arg(long, requires = "csv")]
    table: Option<AnalyticsTable>,

    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    backend: BackendArgs,
}

/// `totals` covers all time, regardless of the period of `analytics`.
#[derive(Serialize)]
struct StatsReport<A> {
    #[serde(flatten)]
    totals: Value,
    analytics: A,
}

/// The fields that the totals of one link and of many links have in common.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Totals {
    clicks: u64,
    bots: u64,
    last_click_at: Option<Timestamp>,
}

pub fn run(args: &StatsArgs) -> CommandResult {
    let backend = link_backend::open_without_policy(&args.backend)?;
    let period = TimeRangeQuery {
        from: args.from.clone(),
        to: args.to.clone(),
        step: args.step,
        tz: args.tz.clone(),
    };
    match &args.code {
        Some(code) => print_link_stats(args, &*backend, code, &period),
        None => print_overview(args, &*backend, &period),
    }
}

fn print_link_stats(
    args: &StatsArgs,
    backend: &dyn LinkBackend,
    code: &str,
    period: &TimeRangeQuery,
) -> CommandResult {
    let selector = args.link_reference.parse_selector(code);
    let (totals, analytics) = backend.get_link_stats(&selector, period)?;
    if args.csv {
        return print_csv(args, &analytics, &[]);
    }
    let subject = ("URL", String::deserialize(&totals["url"])?);
    let text = format_stats(subject, Totals::deserialize(&totals)?, &analytics, period);
    let report = StatsReport { totals, analytics };
    Ok(args.output.print(&report, || text)?)
}

fn print_overview(
    args: &StatsArgs,
    backend: &dyn LinkBackend,
    period: &TimeRangeQuery,
) -> CommandResult {
    let overview = backend.get_overview(args.tag.as_deref(), period)?;
    if args.csv {
        return print_csv(args, &overview.analytics, &overview.top_links);
    }
    let totals = backend.get_aggregate_totals(args.tag.as_deref())?;
    let subject = ("Links", totals["links"].to_string());
    let mut text = format_stats(
        subject,
        Totals::deserialize(&totals)?,
        &overview.analytics,
        period,
    );
    if !overview.top_links.is_empty() {
        let rows = overview.top_links.iter().map(|link| {
            let url = truncate_with_ellipsis(&link.url, 60);
            [link.short_url.clone(), link.clicks.to_string(), url]
        });
        text = text.append_section(EscapedText::from_table(["TOP LINK", "CLICKS", "URL"], rows));
    }
    let report = StatsReport {
        totals,
        analytics: overview,
    };
    Ok(args.output.print(&report, || text)?)
}

fn print_csv(args: &StatsArgs, analytics: &Analytics, top_links: &[TopLink]) -> CommandResult {
    let csv = args
        .table
        .unwrap_or_default()
        .format_csv(analytics, top_links);
    Ok(EscapedText::from_lines(csv.lines().map(String::from)).print()?)
}

fn format_stats(
    (name, value): (&str, String),
    totals: Totals,
    analytics: &Analytics,
    period: &TimeRangeQuery,
) -> EscapedText {
    let has_period = period.from.is_some() || period.to.is_some();
    let mut text = EscapedText::from_fields([
        (name, Some(value)),
        ("Clicks", Some(totals.clicks.to_string())),
        ("Bots", Some(totals.bots.to_string())),
        ("Last click", totals.last_click_at.map(format_timestamp)),
        (
            "In period",
            has_period.then(|| analytics.clicks.to_string()),
        ),
        (
            "Visitors",
            (analytics.visitors > 0).then(|| analytics.visitors.to_string()),
        ),
    ]);
    if period.step.is_some() {
        let points = analytics.series.iter().map(|point| {
            let start = point.start.as_deref().unwrap_or("(imported)");
            [
                start.to_owned(),
                point.clicks.to_string(),
                point.bots.to_string(),
                point.visitors.to_string(),
            ]
        });
        text = text.append_section(EscapedText::from_table(
            ["FROM", "CLICKS", "BOTS", "VISITORS"],
            points,
        ));
    }
    for (heading, shares) in [
        ("TARGET", &analytics.targets),
        ("REFERRER", &analytics.referrers),
        ("COUNTRY", &analytics.countries),
        ("BROWSER", &analytics.browsers),
        ("SYSTEM", &analytics.systems),
        ("DEVICE", &analytics.devices),
    ] {
        if !shares.is_empty() {
            text = text.append_section(format_breakdown(heading, shares, analytics.clicks));
        }
    }
    text
}

fn format_breakdown(heading: &str, shares: &[Share], total_clicks: u64) -> EscapedText {
    let (values, special_rows): (Vec<_>, Vec<_>) = shares
        .iter()
        .partition(|share| !share.name.starts_with('('));
    let (shown_rows, hidden_rows) = values.split_at(values.len().min(MAX_BREAKDOWN_ROWS));
    let remainder = Share {
        name: format!("({} more)", hidden_rows.len()),
        clicks: hidden_rows.iter().map(|share| share.clicks).sum(),
    };
    let lines = shown_rows
        .iter()
        .copied()
        .chain([&remainder])
        .chain(special_rows);
    let format_row = |Share { name, clicks }: &Share| {
        let percent = 100.0 * *clicks as f64 / total_clicks as f64;
        [name.clone(), clicks.to_string(), format!("{percent:.1}%")]
    };
    EscapedText::from_table(
        [heading, "CLICKS", "SHARE"],
        lines.filter(|share| share.clicks > 0).map(format_row),
    )
}
