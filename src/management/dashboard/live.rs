//! Live metrics of this node. The page does not query the database, so it also works during an
//! outage.

use std::time::Duration;

use askama::Template;
use bytesize::ByteSize;

use super::analytics::BreakdownLine;
use super::chart::{Chart, Column, Series};
use super::context::{HandlerResult, PageContext};
use super::format::{
    format_compact, format_count, format_count_with_noun, format_duration, format_percent,
};
use crate::metrics::latency::{PercentileCurve, Percentiles, TimelinePoint, Window};
use crate::model::now_ms;
use crate::resolver::StorageTiers;
use crate::store::DatabaseLocation;

pub(super) const SOURCE_LABELS: [&str; 5] =
    ["Memory", "Redis", "Database", "API and dashboard", "Other"];

/// Formats an uptime as wall-clock time in the viewer's time zone.
type TimeFormatter<'a> = &'a dyn Fn(Duration) -> String;

#[derive(Template)]
#[template(path = "live.html", config = "src/management/dashboard/askama.toml")]
struct LivePage {
    uptime: String,
    summary_stats: [(&'static str, String); 4],
    /// Each chart with its title.
    charts: [(&'static str, Chart); 3],
    tiers: Vec<BreakdownLine>,
    /// Name, count and percentiles.
    sources: Vec<(&'static str, String, [String; 6])>,
    /// Component, CSS class, status and detail.
    health: Vec<(&'static str, &'static str, &'static str, String)>,
}

pub(super) fn show_live_page(context: &PageContext) -> HandlerResult {
    let latency = &context.state.latency;
    let report = latency.build_report();
    let timeline = latency.update_timeline();
    let curve = latency.compute_percentile_curve();
    let (last_minute, redirects) = (&report.last_minute, curve.last_minute);
    let value_or_dash = |text| match redirects.requests {
        0 => "–".into(),
        _ => text,
    };
    let build_source_row = |(name, (_, percentiles)): (_, (_, &Percentiles))| {
        let format_cell = |(_, micros)| match percentiles.requests {
            0 => "–".into(),
            _ => format_duration(micros),
        };
        (
            name,
            format_count(percentiles.requests),
            percentiles.named_values().map(format_cell),
        )
    };
    let started_at = now_ms() - (1e3 * report.since_start.seconds) as i64;
    let format_time = |uptime: Duration| {
        context.format_timestamp(started_at + uptime.as_millis() as i64, "%H:%M:%S")
    };
    let uptime = Duration::from_secs(report.since_start.seconds as u64);
    let live_page = LivePage {
        uptime: humantime::format_duration(uptime).to_string(),
        summary_stats: [
            (
                "Requests a second, now",
                timeline.last().map_or("–".into(), |point| {
                    format_compact(point.redirects.rate + point.other_rate)
                }),
            ),
            (
                "Median visit",
                value_or_dash(format_duration(redirects.p50)),
            ),
            (
                "p99 of visits",
                value_or_dash(format_duration(redirects.p99)),
            ),
            (
                "Links found in memory",
                value_or_dash(format_percent(last_minute.hit_ratios.lru)),
            ),
        ],
        charts: [
            (
                "Requests a second",
                build_rate_chart(&timeline, &format_time),
            ),
            (
                "Latency of visits",
                build_latency_chart(&timeline, &format_time),
            ),
            ("Percentile curve of visits", build_percentile_chart(&curve)),
        ],
        tiers: build_tier_lines(last_minute),
        sources: (SOURCE_LABELS
            .into_iter()
            .zip(last_minute.by_source.named_values()))
        .map(build_source_row)
        .collect(),
        health: build_health_rows(context.state.resolver.tiers()).into(),
    };
    context.render_page("Live", None, &live_page)
}

fn build_columns(
    timeline: &[TimelinePoint],
    format_time: TimeFormatter,
    format_tooltip: fn(&TimelinePoint) -> String,
) -> Vec<Column> {
    let build_column = |point: &TimelinePoint| {
        let label = format_time(point.uptime);
        let tooltip = format!("{label}: {}", format_tooltip(point));
        Column { label, tooltip }
    };
    timeline.iter().map(build_column).collect()
}

fn build_rate_chart(timeline: &[TimelinePoint], format_time: TimeFormatter) -> Chart {
    let build_series = |name, get_value: fn(&TimelinePoint) -> f64| Series {
        name,
        values: timeline
            .iter()
            .map(|point| Some(get_value(point)))
            .collect(),
    };
    let series = [
        build_series("Visits", |point| point.redirects.rate),
        build_series("Other", |point| point.other_rate),
    ];
    let columns = build_columns(timeline, format_time, |point| {
        format!(
            "{} visits, {} other",
            format_compact(point.redirects.rate),
            format_compact(point.other_rate)
        )
    });
    Chart::bars(
        "Requests a second over time",
        columns,
        &series,
        format_compact,
    )
}

fn build_latency_chart(timeline: &[TimelinePoint], format_time: TimeFormatter) -> Chart {
    let build_series = |name, get_value: fn(&Percentiles) -> f64| Series {
        name,
        values: (timeline.iter())
            .map(|point| (point.redirects.requests > 0).then(|| get_value(&point.redirects)))
            .collect(),
    };
    let series = [
        build_series("p50", |percentiles| percentiles.p50),
        build_series("p99", |percentiles| percentiles.p99),
        build_series("p99.9", |percentiles| percentiles.p999),
    ];
    let columns = build_columns(
        timeline,
        format_time,
        |TimelinePoint { redirects, .. }| match redirects.requests {
            0 => "no visits".into(),
            _ => [redirects.p50, redirects.p99, redirects.p999]
                .map(format_duration)
                .join(", "),
        },
    );
    Chart::lines(
        "Latency percentiles over time",
        columns,
        &series,
        format_duration,
    )
}

pub(super) fn build_percentile_chart(PercentileCurve { points, .. }: &PercentileCurve) -> Chart {
    let build_column = |&(quantile, micros): &(f64, [Option<f64>; 2])| {
        let label = format!("p{}", (quantile * 1e5).round() / 1e3);
        let [last_minute, since_start] =
            micros.map(|value| value.map_or("–".into(), format_duration));
        let tooltip = format!("{label}: {last_minute}, since the start {since_start}");
        Column { label, tooltip }
    };
    let series = [(1, "Since the start"), (0, "Last minute")].map(|(index, name)| Series {
        name,
        values: points.iter().map(|(_, micros)| micros[index]).collect(),
    });
    let columns = points.iter().map(build_column).collect();
    Chart::lines("Latency by percentile", columns, &series, format_duration)
}

fn build_tier_lines(Window { by_source, .. }: &Window) -> Vec<BreakdownLine> {
    let request_counts = [by_source.lru, by_source.redis, by_source.database]
        .map(|percentiles| percentiles.requests);
    let total = request_counts.iter().sum();
    let build_line = |(name, request_count): (&str, _)| {
        BreakdownLine::new(name.into(), request_count, total, total)
    };
    SOURCE_LABELS
        .into_iter()
        .zip(request_counts)
        .map(build_line)
        .collect()
}

#[rustfmt::skip]
fn build_health_rows(tiers: &StorageTiers) -> [(&'static str, &'static str, &'static str, String); 4] {
    let StorageTiers { store, redis: redis_client, follower, cache, metrics, .. } = tiers;
    let format_status = |is_up| if is_up { ("success", "Up") } else { ("error", "Down") };
    let (usage, format_size) = (cache.get_usage(), |bytes| ByteSize::b(bytes as u64));
    let engine = match store.location() {
        DatabaseLocation::Sqlite(_) => "SQLite",
        _ => "Postgres",
    };
    let database = format_status(store.is_up() && store.check_disk());
    let redis = redis_client.as_ref().map_or(("", "Not used"), |client| format_status(client.is_healthy()));
    let warmup_status = if metrics.cache_warm.get() == 1 { ("success", "Warm") } else { ("warning", "Warming") };
    let (pending_clicks, dropped_clicks) = (metrics.clicks_waiting.get() as u64, metrics.clicks_dropped.get());
    let clicks = match (dropped_clicks, store.is_up()) {
        (1.., _) => ("error", "Some lost"),
        (0, false) => ("warning", "Spooling"),
        (0, true) => ("success", "Counting"),
    };
    let age = format_duration(follower.get_log_age().as_micros() as f64);
    let errors = redis_client.as_ref().map(|client| format_count_with_noun(client.error_count(), "failed call"));
    let cached_links = format_count_with_noun(usage.link_count as u64, "link");
    [
        (engine, database.0, database.1, format!("Changes last read {age} ago")),
        ("Redis", redis.0, redis.1, errors.unwrap_or_default()),
        ("Memory", warmup_status.0, warmup_status.1, format!("{cached_links}, {} of {}", format_size(usage.used_bytes), format_size(usage.capacity_bytes))),
        ("Clicks", clicks.0, clicks.1, format!("{} waiting, {} lost", format_count(pending_clicks), format_count(dropped_clicks))),
    ]
}
