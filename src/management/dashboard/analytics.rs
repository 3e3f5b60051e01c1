//! Click analytics by time and by dimension: the charts of one link, and the overview page for many
//! links.

use askama::Template;
use jiff::{Timestamp, ToSpan};

use super::chart::{Chart, Column, Series};
use super::context::{HandlerResult, PageContext};
use super::format::{
    capitalize, format_compact, format_count, format_count_with_noun, format_percent,
    get_variant_name, strip_scheme, truncate_text,
};
use super::link_card;
use super::page::{self, PageError};
use crate::clicks::timeseries::{Analytics, Share, Step};
use crate::service::{self, AnalyticsTable, CSV_MEDIA_TYPE, Overview, TimeRangeQuery, TopLink};

/// The value of the `days` query parameter, and its label.
const PERIOD_OPTIONS: [(&str, &str); 6] = [
    ("1", "24 hours"),
    ("7", "7 days"),
    ("", "30 days"),
    ("90", "90 days"),
    ("365", "Year"),
    ("all", "All time"),
];

#[derive(Template)]
#[template(path = "charts.html", config = "src/management/dashboard/askama.toml")]
pub(super) struct AnalyticsCharts<'a> {
    context: &'a PageContext<'a>,
    /// Label, URL, and whether the period is selected.
    periods: Vec<(&'static str, String, bool)>,
    is_custom: bool,
    error: Option<&'a PageError>,
    summary_stats: Vec<(&'static str, String)>,
    chart: Option<Chart>,
    /// The time of each hour or day that has clicks, with its clicks, bots and visitors.
    rows: Vec<(String, [String; 3])>,
    breakdowns: Vec<Breakdown>,
}

struct Breakdown {
    title: &'static str,
    table: AnalyticsTable,
    lines: Vec<BreakdownLine>,
}

pub(super) struct BreakdownLine {
    pub name: String,
    pub note: String,
    pub href: Option<String>,
    pub value: String,
    pub share: String,
    /// The bar width, as a percentage of the longest bar.
    pub width: u64,
    /// Whether this line counts the clicks that have no value for the dimension, such as bot
    /// clicks.
    pub is_unattributed: bool,
}

#[derive(Template)]
#[template(
    path = "analytics.html",
    config = "src/management/dashboard/askama.toml"
)]
struct AnalyticsPage<'a> {
    context: &'a PageContext<'a>,
    charts: AnalyticsCharts<'a>,
}

fn load_overview(context: &PageContext) -> service::Result<Overview> {
    let service = &context.services.analytics;
    let owner = context.query.get_trimmed("owner");
    let tag = context.query.get_trimmed("tag");
    service.get_analytics_overview(&context.principal, &owner, &tag, &parse_period(context)?)
}

/// Downloads one table of the link `code`, or else of the overview.
pub(super) fn download_csv(context: &PageContext) -> HandlerResult {
    let table: AnalyticsTable = context.query.parse_variant("table")?.unwrap_or_default();
    let csv = if context.query.has_field("code") {
        let (link, period) = (context.load_link()?, parse_period(context)?);
        let service = &context.services.analytics;
        table.format_csv(
            &service.get_link_analytics(&context.principal, &link, &period)?,
            &[],
        )
    } else {
        let overview = load_overview(context)?;
        table.format_csv(&overview.analytics, &overview.top_links)
    };
    let content_disposition = format!(
        "attachment; filename=\"analytics-{}.csv\"",
        get_variant_name(&table)
    );
    let response =
        page::build_private_response(200).header("Content-Disposition", content_disposition);
    Ok(response.body(CSV_MEDIA_TYPE, csv.into_bytes()))
}

pub(super) fn show_analytics_page(context: &PageContext) -> HandlerResult {
    let overview = load_overview(context).map_err(PageError::from);
    let mut charts = AnalyticsCharts::new(
        context,
        overview.as_ref().map(|overview| &overview.analytics),
    );
    if let Ok(overview) = &overview
        && let Some(top_link) = overview.top_links.first()
    {
        let build_line = |link: &TopLink| {
            let query = link_card::encode_link_query(&link.code, link.domain.as_deref());
            let name = link_card::format_link_label(&link.short_url);
            BreakdownLine {
                note: truncate_text(link.title.as_deref().unwrap_or(strip_scheme(&link.url))),
                href: Some(context.append_time_zone(&format!("/admin/link?{query}"))),
                ..BreakdownLine::new(
                    name,
                    link.clicks,
                    top_link.clicks,
                    overview.analytics.clicks,
                )
            }
        };
        let (title, table) = ("Top links", AnalyticsTable::TopLinks);
        let lines = overview.top_links.iter().map(build_line).collect();
        charts.breakdowns.insert(
            0,
            Breakdown {
                title,
                table,
                lines,
            },
        );
    }
    context.render_page(
        "Analytics",
        charts.error,
        &AnalyticsPage { context, charts },
    )
}

/// Parses the reporting period from the query parameters.
pub(super) fn parse_period(context: &PageContext) -> service::Result<TimeRangeQuery> {
    let mut period = TimeRangeQuery {
        from: context.query.get_trimmed("from"),
        to: context.query.get_trimmed("to"),
        step: Some(parse_step(context)),
        tz: Some(context.time_zone_name().into()),
    };
    if period.from.is_none() && period.to.is_none() && context.query.get("days") != "all" {
        let now = crate::service::to_timestamp(crate::model::now_ms())
            .to_zoned_datetime(context.time_zone.clone());
        period.from = Some(
            match context.query.parse_number::<u16>("days")?.unwrap_or(30) {
                ..=1 => (now.saturating_sub(23.hours()).strftime("%FT%H:00:00%:z")).to_string(),
                days => (now.date().saturating_sub(i32::from(days - 1).days())).to_string(),
            },
        );
    }
    Ok(period)
}

fn parse_step(PageContext { query, .. }: &PageContext) -> Step {
    match query.get("step") == "hour" || query.get("days") == "1" {
        true => Step::Hour,
        false => Step::Day,
    }
}

impl<'a> AnalyticsCharts<'a> {
    pub fn new(context: &'a PageContext, analytics: Result<&Analytics, &'a PageError>) -> Self {
        let is_custom = context.query.has_field("from") || context.query.has_field("to");
        let build_period_option = |(days, name)| {
            let href =
                context.current_url_with(&[("days", days), ("from", ""), ("to", ""), ("step", "")]);
            (name, href, !is_custom && context.query.get("days") == days)
        };
        let mut charts = Self {
            context,
            periods: PERIOD_OPTIONS.map(build_period_option).into(),
            is_custom,
            error: analytics.err(),
            summary_stats: Vec::new(),
            chart: None,
            rows: Vec::new(),
            breakdowns: Vec::new(),
        };
        if let Ok(analytics) = analytics
            && analytics.clicks > 0
        {
            charts.build_time_series(analytics);
            charts.build_breakdowns(analytics);
        }
        charts
    }

    /// Returns the URL that downloads `table` for this page's links and period.
    fn build_csv_url(&self, table: &AnalyticsTable) -> String {
        let mut query = self.context.query.clone();
        query.set("table", &get_variant_name(table));
        query.to_url("/admin/analytics/csv")
    }

    fn build_time_series(&mut self, Analytics { series, .. }: &Analytics) {
        let (label_format, tooltip_format) = match parse_step(self.context) {
            Step::Hour if series.len() <= 25 => ("%H:%M", "%a %-d %b, %H:%M"),
            Step::Hour => ("%-d %b %Hh", "%a %-d %b, %H:%M"),
            Step::Day if series.len() <= 200 => ("%-d %b", "%a %-d %b %Y"),
            Step::Day => ("%b %Y", "%a %-d %b %Y"),
        };
        let (mut columns, mut human_clicks, mut bot_clicks) = (Vec::new(), Vec::new(), Vec::new());
        for point in series {
            // Imported clicks have no timestamp.
            let start = (point.start.as_ref()).and_then(|start| start.parse::<Timestamp>().ok());
            let Some(start) = start else { continue };
            let [label, time] = [label_format, tooltip_format].map(|pattern| {
                self.context
                    .format_timestamp(start.as_millisecond(), pattern)
            });
            let total_text = format_count_with_noun(point.clicks, "click");
            let bots_text = format_count(point.bots);
            let tooltip = format!("{time}: {total_text}, {bots_text} by bots");
            columns.push(Column { label, tooltip });
            human_clicks.push(Some(point.clicks.saturating_sub(point.bots) as f64));
            bot_clicks.push(Some(point.bots as f64));
            let counts = [point.clicks, point.bots, point.visitors];
            (self.rows).extend((point.clicks > 0).then(|| (time, counts.map(format_count))));
        }
        let series = [("People", human_clicks), ("Bots", bot_clicks)];
        let series = series.map(|(name, values)| Series { name, values });
        self.chart = Some(Chart::bars(
            "Clicks over time",
            columns,
            &series,
            format_compact,
        ));
    }

    fn build_breakdowns(&mut self, analytics: &Analytics) {
        let dated_points = analytics
            .series
            .iter()
            .filter(|point| point.start.is_some());
        let (clicks, bots) = dated_points.fold((0, 0), |(click_sum, bot_sum), point| {
            (click_sum + point.clicks, bot_sum + point.bots)
        });
        self.summary_stats = vec![
            ("Clicks", format_count(analytics.clicks)),
            ("By people", format_count(clicks.saturating_sub(bots))),
            ("By bots", format_count(bots)),
            ("Visitors", format_count(analytics.visitors)),
        ];
        if analytics.imported > 0 {
            // Imported totals do not distinguish people, bots or visitors.
            if clicks == 0 {
                self.summary_stats.truncate(1);
            }
            self.summary_stats
                .push(("Imported", format_count(analytics.imported)));
        }
        let build_breakdown = |(title, table, shares): (_, _, &Vec<Share>)| {
            let max_value = shares
                .iter()
                .map(|share| share.clicks)
                .max()
                .unwrap_or_default();
            let build_line = |share: &Share| {
                let name = match share.name.strip_prefix('(') {
                    Some(suffix) => capitalize(suffix.trim_end_matches(')')),
                    None => strip_scheme(&share.name).to_owned(),
                };
                BreakdownLine {
                    is_unattributed: share.name.starts_with('(') && name != "Direct",
                    ..BreakdownLine::new(name, share.clicks, max_value, analytics.clicks)
                }
            };
            let lines = shares.iter().map(build_line).collect();
            Breakdown {
                title,
                table,
                lines,
            }
        };
        let breakdowns = [
            ("Targets", AnalyticsTable::Targets, &analytics.targets),
            ("Referrers", AnalyticsTable::Referrers, &analytics.referrers),
            ("Countries", AnalyticsTable::Countries, &analytics.countries),
            ("Browsers", AnalyticsTable::Browsers, &analytics.browsers),
            ("Systems", AnalyticsTable::Systems, &analytics.systems),
            ("Devices", AnalyticsTable::Devices, &analytics.devices),
        ];
        let breakdowns = breakdowns
            .into_iter()
            .filter(|(.., shares)| !shares.is_empty());
        self.breakdowns = breakdowns.map(build_breakdown).collect();
    }
}

impl BreakdownLine {
    pub fn new(name: String, value: u64, max_value: u64, total: u64) -> Self {
        Self {
            name,
            note: String::new(),
            href: None,
            is_unattributed: false,
            value: format_count(value),
            share: format_percent(value as f64 / total.max(1) as f64),
            width: (100.0 * value as f64 / max_value.max(1) as f64).ceil() as u64,
        }
    }
}
