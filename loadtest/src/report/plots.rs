//! Throughput by server, latency by percentile, and latency against rate.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{format_number, get_quantile_micros};
use crate::generator::{LatencyHistogram, new_latency_histogram};

const PLOT_SIZE_PIXELS: (u32, u32) = (760, 400);
/// The legend is beside the plot, so that it covers no curve.
const LEGEND_WIDTH_PIXELS: u32 = 180;
const LEGEND_ROW_PIXELS: usize = 24;
/// The percentile axis counts nines: 4 is p99.99.
const MAX_NINES: u32 = 4;
const POINTS_PER_NINE: u32 = 20;
/// The Okabe-Ito palette, which is distinguishable for color-blind readers.
const SERIES_COLORS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

const PEER_COLOR: RGBColor = RGBColor(170, 176, 184);

struct Bar {
    name: String,
    rate: f64,
    is_carom: bool,
}

type Line = (String, Vec<(f64, f64)>);

#[derive(Default)]
pub struct Plots {
    bars: Vec<Bar>,
    latencies: Vec<(String, LatencyHistogram)>,
    rates: Vec<Line>,
}

impl Plots {
    /// Adds a server's redirects per CPU second, keeping the fastest first.
    pub fn add_bar(&mut self, name: &str, rate: f64, is_carom: bool) {
        let (name, index) = (
            name.into(),
            self.bars.partition_point(|bar| bar.rate > rate),
        );
        self.bars.insert(
            index,
            Bar {
                name,
                rate,
                is_carom,
            },
        );
    }

    /// Adds to the histogram of the series called `name`.
    pub fn add_latencies(&mut self, name: &str, latencies: &LatencyHistogram) {
        *get_or_insert_series(&mut self.latencies, name, new_latency_histogram) += latencies;
    }

    /// Adds a point to the line called `name`.
    pub fn add_rate(&mut self, name: &str, rate: f64, micros: f64) {
        let line = get_or_insert_series(&mut self.rates, name, Vec::new);
        line.insert(line.partition_point(|point| point.0 < rate), (rate, micros));
    }

    pub(super) fn latencies(&self) -> &[(String, LatencyHistogram)] {
        &self.latencies
    }

    /// The name and SVG of each plot that has data.
    pub(super) fn render_svgs(&self) -> Result<Vec<(&'static str, String)>> {
        let mut plots = Vec::new();
        if self.bars.len() > 1 {
            plots.push(("throughput", draw_bars(&self.bars)?));
        }
        if !self.latencies.is_empty() {
            let lines: Vec<_> = self
                .latencies
                .iter()
                .map(|(name, histogram)| (name.clone(), compute_percentile_points(histogram)))
                .collect();
            let format_label =
                |nines: &f64| format!("{}%", (1e4 - 1e4 * 0.1f64.powf(*nines)).round() / 100.0);
            plots.push((
                "percentiles",
                draw_line_chart(&lines, "percentile", MAX_NINES as usize + 1, &format_label)?,
            ));
        }
        if !self.rates.is_empty() {
            let format_label = |rate: &f64| {
                if *rate == 0.0 {
                    "0".into()
                } else {
                    format_number(*rate)
                }
            };
            plots.push((
                "rates",
                draw_line_chart(&self.rates, "requests per second", 8, &format_label)?,
            ));
        }
        Ok(plots)
    }
}

fn get_or_insert_series<'a, T>(
    entries: &'a mut Vec<(String, T)>,
    name: &str,
    create_default: fn() -> T,
) -> &'a mut T {
    let index = entries
        .iter()
        .position(|(entry_name, _)| entry_name == name)
        .unwrap_or_else(|| {
            entries.push((name.into(), create_default()));
            entries.len() - 1
        });
    &mut entries[index].1
}

fn compute_percentile_points(latencies: &LatencyHistogram) -> Vec<(f64, f64)> {
    (0..=MAX_NINES * POINTS_PER_NINE)
        .map(|point| f64::from(point) / f64::from(POINTS_PER_NINE))
        .map(|nines| {
            (
                nines,
                get_quantile_micros(latencies, 1.0 - 0.1f64.powf(nines)),
            )
        })
        .collect()
}

fn draw_bars(bars: &[Bar]) -> Result<String> {
    const ROW_HEIGHT_PIXELS: i32 = 34;
    const LEFT_MARGIN_PIXELS: i32 = 130;
    const MAX_BAR_WIDTH_PIXELS: f64 = 550.0;
    let text_style =
        |alignment| TextStyle::from(("sans-serif", 18)).pos(Pos::new(alignment, VPos::Center));
    let height = ROW_HEIGHT_PIXELS * (bars.len() as i32 + 1) + ROW_HEIGHT_PIXELS / 2;

    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (PLOT_SIZE_PIXELS.0, height as u32))
            .into_drawing_area();
        canvas.fill(&WHITE)?;
        canvas.draw_text(
            "redirects per CPU second",
            &text_style(HPos::Left),
            (LEFT_MARGIN_PIXELS, ROW_HEIGHT_PIXELS * 2 / 3),
        )?;
        for (bar, row) in bars.iter().zip(1..) {
            let center_y = ROW_HEIGHT_PIXELS * row + ROW_HEIGHT_PIXELS * 2 / 3;
            let bar_end_x =
                LEFT_MARGIN_PIXELS + (MAX_BAR_WIDTH_PIXELS * bar.rate / bars[0].rate) as i32;
            let color = if bar.is_carom {
                SERIES_COLORS[0]
            } else {
                PEER_COLOR
            };
            let corners = [
                (LEFT_MARGIN_PIXELS, center_y - ROW_HEIGHT_PIXELS / 3),
                (bar_end_x, center_y + ROW_HEIGHT_PIXELS / 3),
            ];
            canvas.draw(&Rectangle::new(corners, color.filled()))?;
            canvas.draw_text(
                &bar.name,
                &text_style(HPos::Right),
                (LEFT_MARGIN_PIXELS - 10, center_y),
            )?;
            canvas.draw_text(
                &format_number(bar.rate),
                &text_style(HPos::Left),
                (bar_end_x + 8, center_y),
            )?;
        }
        canvas.present()?;
    }
    Ok(svg)
}

/// Formats a grid line's `micros`, which is a round number in its unit.
fn format_axis_duration(micros: f64) -> String {
    match micros.round() {
        1e6.. => format!("{:.0} s", micros / 1e6),
        1e3.. => format!("{:.0} ms", micros / 1e3),
        _ => format!("{micros:.0} µs"),
    }
}

fn draw_line_chart(
    lines: &[Line],
    x_axis_title: &str,
    x_label_count: usize,
    format_x_label: &dyn Fn(&f64) -> String,
) -> Result<String> {
    let iter_points = || lines.iter().flat_map(|(_, points)| points);
    let max_x = iter_points().map(|point| point.0).fold(1.0, f64::max);
    let max_y = iter_points().map(|point| point.1).fold(1.0, f64::max);
    let min_y = iter_points()
        .map(|point| point.1)
        .fold(max_y, f64::min)
        .max(1.0);
    let y_range = 10f64.powf(min_y.log10().floor())..10f64.powf(max_y.log10().floor() + 1.0);

    let mut svg = String::new();
    {
        let (width, height) = PLOT_SIZE_PIXELS;
        let canvas = SVGBackend::with_string(&mut svg, (width + LEGEND_WIDTH_PIXELS, height))
            .into_drawing_area();
        canvas.fill(&WHITE)?;
        let (plot_area, legend_area) = canvas.split_horizontally(width);
        let mut chart = ChartBuilder::on(&plot_area)
            .margin(16)
            .margin_right(32)
            .x_label_area_size(44)
            .y_label_area_size(80)
            .build_cartesian_2d(0.0..max_x, y_range.log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 16))
            .x_desc(x_axis_title)
            .x_labels(x_label_count)
            .x_label_formatter(format_x_label)
            .y_desc("latency")
            .y_label_formatter(&|micros| format_axis_duration(*micros))
            .draw()?;
        let legend_rows = (28..).step_by(LEGEND_ROW_PIXELS);
        for (((name, points), color), y) in lines
            .iter()
            .zip(SERIES_COLORS.iter().cycle())
            .zip(legend_rows)
        {
            let style = color.stroke_width(2);
            let point_size = if points.len() < POINTS_PER_NINE as usize {
                3
            } else {
                0
            };
            chart.draw_series(
                LineSeries::new(points.iter().copied(), style.filled()).point_size(point_size),
            )?;
            legend_area.draw(&PathElement::new([(0, y), (20, y)], style))?;
            let text_style =
                TextStyle::from(("sans-serif", 16)).pos(Pos::new(HPos::Left, VPos::Center));
            legend_area.draw_text(name, &text_style, (28, y))?;
        }
        canvas.present()?;
    }
    Ok(svg)
}
