//! Writes results as Markdown, JSON, `.hgrm`, SVG and one self-contained HTML file.

mod plots;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub use self::plots::Plots;
use crate::generator::LatencyHistogram;

pub const PERCENTILES: [(&str, f64); 6] = [
    ("p50 µs", 0.5),
    ("p90 µs", 0.9),
    ("p99 µs", 0.99),
    ("p99.9 µs", 0.999),
    ("p99.99 µs", 0.9999),
    ("max µs", 1.0),
];

const STYLESHEET: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:70rem;margin:2rem auto;padding:0 1rem}\
    table{border-collapse:collapse;margin:1rem 0;font-variant-numeric:tabular-nums}\
    td,th{padding:.25rem .7rem;border-bottom:1px solid #ddd;text-align:left}td{white-space:nowrap}svg{max-width:100%;height:auto}";

pub fn get_quantile_micros(latencies: &LatencyHistogram, quantile: f64) -> f64 {
    latencies.value_at_quantile(quantile) as f64 / 1e3
}

/// Formats `value` with about three significant digits.
pub fn format_number(value: f64) -> String {
    match value.abs() {
        1e6.. => format!("{:.2}M", value / 1e6),
        1e4.. => format!("{:.1}k", value / 1e3),
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        0.9995.. => format!("{value:.2}"),
        _ => format!("{value:.3}"),
    }
}

/// Formats `micros` with three significant digits in a suitable unit, such as `29.9 ms`.
pub fn format_duration(micros: f64) -> String {
    match micros {
        999_500.0.. => format_number(micros / 1e6) + " s",
        999.5.. => format_number(micros / 1e3) + " ms",
        _ => format_number(micros) + " µs",
    }
}

/// Formats a value of `metric`, as a duration if the metric is one of `PERCENTILES`.
pub fn format_metric_value(metric: &str, value: f64) -> String {
    match strip_unit(metric) == metric {
        true => format_number(value),
        false => format_duration(value),
    }
}

/// Removes the unit from the name of one of `PERCENTILES`, whose formatted values have their own.
pub fn strip_unit(metric: &str) -> &str {
    match PERCENTILES.iter().any(|(name, _)| *name == metric) {
        true => metric.trim_end_matches(" µs"),
        false => metric,
    }
}

pub struct Table {
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<const N: usize>(header: [&str; N]) -> Self {
        Self {
            header: header.map(String::from).into(),
            rows: Vec::new(),
        }
    }

    /// Formats the table as Markdown, with columns padded for reading in a terminal.
    pub fn to_markdown(&self) -> String {
        let all_rows = || std::iter::once(&self.header).chain(&self.rows);
        let widths: Vec<usize> = (0..self.header.len())
            .map(|column| {
                all_rows()
                    .map(|row| row[column].chars().count())
                    .fold(3, usize::max)
            })
            .collect();
        let format_row = |row: &Vec<String>| {
            let cells: Vec<_> = row
                .iter()
                .zip(&widths)
                .map(|(cell, &width)| format!("{cell:width$}"))
                .collect();
            format!("| {} |\n", cells.join(" | "))
        };
        let separator = widths.iter().map(|width| "-".repeat(*width)).collect();
        [&self.header, &separator]
            .into_iter()
            .chain(&self.rows)
            .map(format_row)
            .collect()
    }

    fn to_html(&self) -> String {
        let format_row = |row: &[String], tag: &str| {
            let cells: Vec<_> = row.iter().map(|cell| format_element(tag, cell)).collect();
            format!("<tr>{}</tr>\n", cells.concat())
        };
        let rows: String = self.rows.iter().map(|row| format_row(row, "td")).collect();
        format!(
            "<table>\n{}{rows}</table>\n",
            format_row(&self.header, "th")
        )
    }
}

fn format_element(tag: &str, text: &str) -> String {
    format!(
        "<{tag}>{}</{tag}>",
        text.replace('&', "&amp;").replace('<', "&lt;")
    )
}

pub struct Section {
    /// The prefix of this section's file names.
    pub name: String,
    pub title: String,
    pub tables: Vec<Table>,
    pub notes: Vec<String>,
    pub plots: Plots,
}

impl Section {
    pub fn to_markdown(&self) -> String {
        let mut blocks = vec![format!("## {}\n", self.title)];
        blocks.extend(self.tables.iter().map(Table::to_markdown));
        blocks.extend(self.notes.iter().map(|note| format!("{note}\n")));
        blocks.join("\n")
    }
}

/// Writes `name.json`, `name.md` and `name.html`, and each section's plots and histograms.
pub fn write_report_files(
    output_directory: &Path,
    name: &str,
    carom_version: &str,
    sections: &[&Section],
    json: &serde_json::Value,
) -> Result<()> {
    let write_file = |file_name: String, text: &str| {
        let path = output_directory.join(file_name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    let mut html = format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><title>carom load test</title>\
         <style>{STYLESHEET}</style>\n<h1>carom load test</h1>\n"
    );
    let now = jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M:%S UTC");
    let subtitle = format!(
        "{now} · carom {carom_version} · loadtest {}",
        env!("CARGO_PKG_VERSION")
    );
    html += &format_element("p", &subtitle);
    for section in sections {
        html += &format_element("h2", &section.title);
        html.extend(section.tables.iter().map(Table::to_html));
        html.extend(section.notes.iter().map(|note| format_element("p", note)));
        for (plot, svg) in section.plots.render_svgs()? {
            write_file(format!("{}-{plot}.svg", section.name), &svg)?;
            html += &svg;
        }
        for (series, latencies) in section.plots.latencies() {
            write_file(
                format!("{}-{series}.hgrm", section.name),
                &format_hgrm(latencies)?,
            )?;
        }
    }
    let markdown: Vec<_> = sections
        .iter()
        .map(|section| section.to_markdown())
        .collect();
    write_file(format!("{name}.html"), &html)?;
    write_file(
        format!("{name}.md"),
        &format!("{subtitle}\n\n{}", markdown.join("\n")),
    )?;
    write_file(format!("{name}.json"), &format!("{json:#}\n"))
}

/// HdrHistogram's percentile distribution format, in milliseconds as its plotters expect.
fn format_hgrm(latencies: &LatencyHistogram) -> Result<String> {
    let to_millis = |nanos: f64| nanos / 1e6;
    let mut text = String::from("       Value     Percentile TotalCount 1/(1-Percentile)\n\n");
    let mut total_count = 0;
    for step in latencies.iter_quantiles(5) {
        total_count += step.count_since_last_iteration();
        let (value, quantile) = (
            to_millis(step.value_iterated_to() as f64),
            step.quantile_iterated_to(),
        );
        write!(text, "{value:12.4} {quantile:14.12} {total_count:10}")?;
        if quantile < 1.0 {
            write!(text, " {:14.2}", 1.0 / (1.0 - quantile))?;
        }
        text.push('\n');
    }
    let (mean, deviation) = (to_millis(latencies.mean()), to_millis(latencies.stdev()));
    writeln!(
        text,
        "#[Mean    = {mean:12.4}, StdDeviation   = {deviation:12.4}]"
    )?;
    writeln!(
        text,
        "#[Max     = {:12.4}, Total count    = {total_count:12}]",
        to_millis(latencies.max() as f64)
    )?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_formatted_in_a_suitable_unit() {
        let values =
            [2.4, 999.7, 29_900.0, 1.5e6].map(|micros| format_metric_value("p99 µs", micros));
        assert_eq!(values, ["2.40 µs", "1.00 ms", "29.9 ms", "1.50 s"]);
        assert_eq!(format_metric_value("redirects/s", 29_900.0), "29.9k");
    }
}
