//! The report of `carom latency --html`: one self-contained file, with the live page's style and
//! percentile chart.

use askama::Template;
use jiff::Timestamp;

use super::assets::STYLE_SHEET;
use super::chart::Chart;
use super::format::{
    format_compact, format_count, format_count_with_noun, format_duration, format_percent,
};
use super::live::{SOURCE_LABELS, build_percentile_chart};
use crate::metrics::latency::{LatencySnapshot, MergedLatency, Percentiles, Window};

#[derive(Template)]
#[template(
    path = "latency_report.html",
    config = "src/management/dashboard/askama.toml"
)]
struct LatencyReport {
    style_sheet: &'static str,
    description: String,
    summary_stats: [(&'static str, String); 4],
    chart: Chart,
    tables: [Table; 3],
}

struct Table {
    title: &'static str,
    note: String,
    /// Each row's label and cells.
    rows: Vec<(String, Vec<String>)>,
}

/// Renders the merged histograms of `nodes`, each with its name, as they were at `fetched_at`.
pub fn render_latency_report(nodes: &[(String, LatencySnapshot)], fetched_at: Timestamp) -> String {
    let MergedLatency { report, curve } =
        MergedLatency::new(&Vec::from_iter(nodes.iter().map(|(_, snapshot)| snapshot)));
    let mut versions = Vec::from_iter(nodes.iter().map(|(_, snapshot)| snapshot.version.as_str()));
    versions.sort_unstable();
    versions.dedup();
    let build_node_row = |(name, snapshot): &(String, LatencySnapshot)| {
        let label = format!(
            "{name}, carom {}, up for {}",
            snapshot.version,
            format_span(snapshot.since_start.seconds)
        );
        (
            label,
            format_cells(&MergedLatency::new(&[snapshot]).report.last_minute.overall),
        )
    };
    let redirects = curve.last_minute;
    let format_if_any = |text| match redirects.requests {
        0 => "–".into(),
        _ => text,
    };
    let page = LatencyReport {
        style_sheet: STYLE_SHEET,
        description: format!(
            "{} · carom {} · {}",
            fetched_at.strftime("%Y-%m-%d %H:%M:%S UTC"),
            versions.join(", "),
            format_count_with_noun(nodes.len() as u64, "node")
        ),
        summary_stats: [
            (
                "Requests a second",
                format_compact(report.last_minute.overall.rate),
            ),
            (
                "Redirects, p50",
                format_if_any(format_duration(redirects.p50)),
            ),
            (
                "Redirects, p99",
                format_if_any(format_duration(redirects.p99)),
            ),
            (
                "Served from memory",
                format_if_any(format_percent(report.last_minute.hit_ratios.lru)),
            ),
        ],
        chart: build_percentile_chart(&curve),
        tables: [
            build_source_table("Last minute", &report.last_minute),
            build_source_table("Since the start", &report.since_start),
            Table {
                title: "By node",
                note: "Last minute".into(),
                rows: nodes.iter().map(build_node_row).collect(),
            },
        ],
    };
    page.render().expect("writing to a string cannot fail")
}

fn build_source_table(title: &'static str, window: &Window) -> Table {
    let sources = window
        .by_source
        .named_values()
        .map(|(_, percentiles)| percentiles);
    let active_sources = SOURCE_LABELS
        .into_iter()
        .zip(sources)
        .filter(|(_, source)| source.requests > 0);
    Table {
        title,
        note: format_span(window.seconds),
        rows: [("All requests", &window.overall)]
            .into_iter()
            .chain(active_sources)
            .map(|(label, percentiles)| (label.into(), format_cells(percentiles)))
            .collect(),
    }
}

fn format_cells(percentiles: &Percentiles) -> Vec<String> {
    let durations = percentiles
        .named_values()
        .map(|(_, micros)| match percentiles.requests {
            0 => "–".into(),
            _ => format_duration(micros),
        });
    let load = [
        format_count(percentiles.requests),
        format_compact(percentiles.rate),
    ];
    load.into_iter().chain(durations).collect()
}

fn format_span(seconds: f64) -> String {
    humantime::format_duration(std::time::Duration::from_secs(seconds as u64)).to_string()
}
