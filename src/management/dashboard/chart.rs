//! SVG charts. Shapes are drawn in a 1,000-unit square view box that is scaled to the page, and
//! text is positioned in percent, so that a chart fits any width without scaling its font.

use std::fmt::Write;

use askama::Template;

const VIEWBOX_SIZE: f64 = 1000.0;
const MAX_BAR_WIDTH: f64 = 48.0;
/// The width of the dash drawn for a value that has no adjacent values.
const DASH_WIDTH: f64 = 20.0;
/// With more columns, each would be too narrow to hover over.
const MAX_TOOLTIPS: usize = 400;
const GRID_STEPS: u32 = 4;
const MAX_LABEL_INTERVALS: usize = 5;

pub(super) struct Series {
    pub name: &'static str,
    /// One value per column. `None` leaves a gap in a line.
    pub values: Vec<Option<f64>>,
}

pub(super) struct Column {
    /// The x-axis label. Only a few labels are displayed.
    pub label: String,
    /// Displayed while the pointer is over the column.
    pub tooltip: String,
}

#[derive(Template)]
#[template(path = "chart.html", config = "src/management/dashboard/askama.toml")]
pub(super) struct Chart {
    description: &'static str,
    kind: &'static str,
    /// Name and path.
    shapes: Vec<(&'static str, String)>,
    /// Percent from the top, and label.
    grid: Vec<(f64, String)>,
    /// Percent from the left, and label.
    labels: Vec<(f64, String)>,
    /// Percent from the left, and text.
    tooltips: Vec<(f64, String)>,
    column_percent: f64,
}

impl Chart {
    /// Creates a stacked bar chart, with the first of `series` at the bottom.
    pub fn bars(
        description: &'static str,
        columns: Vec<Column>,
        series: &[Series],
        format_value: fn(f64) -> String,
    ) -> Self {
        let sum_column = |index: usize| {
            series
                .iter()
                .filter_map(|series| series.values[index])
                .sum::<f64>()
        };
        let axis_max = compute_axis_max((0..columns.len()).map(sum_column).fold(0.0, f64::max));
        let column_width = VIEWBOX_SIZE / columns.len() as f64;
        let width = (0.72 * column_width).min(MAX_BAR_WIDTH);
        let mut stack_tops = vec![VIEWBOX_SIZE; columns.len()];
        let build_shape = |series: &Series| {
            let mut path = String::new();
            for (index, value) in series.values.iter().enumerate() {
                if let Some(value) = value.filter(|&value| value > 0.0) {
                    let x = column_width * (index as f64 + 0.5) - width / 2.0;
                    let height = VIEWBOX_SIZE * value / axis_max;
                    stack_tops[index] -= height;
                    let y = stack_tops[index];
                    let _ = write!(path, "M{x:.2} {y:.1}h{width:.2}v{height:.1}h-{width:.2}z");
                }
            }
            (series.name, path)
        };
        let shapes = series.iter().map(build_shape).collect();
        let grid = (0..=GRID_STEPS).map(|step| axis_max * f64::from(step) / f64::from(GRID_STEPS));
        Self::new(description, "bars", shapes, grid.map(format_value), columns)
    }

    /// Creates a line chart on a logarithmic scale, because durations differ by orders of
    /// magnitude.
    pub fn lines(
        description: &'static str,
        columns: Vec<Column>,
        series: &[Series],
        format_value: fn(f64) -> String,
    ) -> Self {
        let to_log_scale = |value: f64| value.max(0.1).log10();
        let iter_values = || {
            series
                .iter()
                .flat_map(|series| &series.values)
                .flatten()
                .copied()
        };
        let min_exponent = to_log_scale(iter_values().reduce(f64::min).unwrap_or(1.0)).floor();
        let max_exponent =
            to_log_scale(iter_values().reduce(f64::max).unwrap_or(100.0)).floor() + 1.0;
        let column_width = VIEWBOX_SIZE / columns.len() as f64;
        let build_shape = |series: &Series| {
            let points = series.values.iter().enumerate().map(|(index, value)| {
                let y = VIEWBOX_SIZE * (max_exponent - to_log_scale((*value)?))
                    / (max_exponent - min_exponent);
                Some((column_width * (index as f64 + 0.5), y))
            });
            let mut path = String::new();
            for segment in points.collect::<Vec<_>>().split(Option::is_none) {
                if let [Some((x, y))] = segment {
                    let _ = write!(path, "M{:.1} {y:.1}h{DASH_WIDTH}", x - DASH_WIDTH / 2.0);
                    continue;
                }
                for (index, (x, y)) in segment.iter().flatten().enumerate() {
                    let _ = write!(path, "{}{x:.1} {y:.1}", if index == 0 { 'M' } else { 'L' });
                }
            }
            (series.name, path)
        };
        let grid = (min_exponent as i32..=max_exponent as i32)
            .map(|exponent| format_value(10_f64.powi(exponent)));
        let shapes = series.iter().map(build_shape).collect();
        Self::new(description, "lines", shapes, grid, columns)
    }

    fn is_empty(&self) -> bool {
        self.shapes.iter().all(|(_, path)| path.is_empty())
    }

    /// `grid` contains the labels of evenly spaced grid lines, from bottom to top.
    fn new(
        description: &'static str,
        kind: &'static str,
        shapes: Vec<(&'static str, String)>,
        grid: impl Iterator<Item = String>,
        columns: Vec<Column>,
    ) -> Self {
        let round_percent = |percent: f64| (percent * 1000.0).round() / 1000.0;
        let (grid, width): (Vec<_>, _) = (grid.collect(), 100.0 / columns.len() as f64);
        let grid_spacing = 100.0 / (grid.len() - 1) as f64;
        let labels = (columns.iter().enumerate())
            .step_by(
                columns
                    .len()
                    .saturating_sub(1)
                    .div_ceil(MAX_LABEL_INTERVALS)
                    .max(1),
            )
            .map(|(index, column)| {
                (
                    round_percent(width * (index as f64 + 0.5)),
                    column.label.clone(),
                )
            })
            .collect();
        let has_tooltips = columns.len() <= MAX_TOOLTIPS;
        Self {
            grid: (grid.into_iter().enumerate())
                .map(|(index, label)| (round_percent(100.0 - grid_spacing * index as f64), label))
                .collect(),
            tooltips: (columns.into_iter().enumerate().filter(|_| has_tooltips))
                .map(|(index, column)| (round_percent(width * index as f64), column.tooltip))
                .collect(),
            column_percent: round_percent(width),
            description,
            kind,
            shapes,
            labels,
        }
    }
}

/// Returns the smallest value at or above `max_value` whose grid lines fall on round integers.
fn compute_axis_max(max_value: f64) -> f64 {
    let min_step = (max_value / f64::from(GRID_STEPS)).max(1.0);
    let magnitude = 10_f64.powf(min_step.log10().floor());
    let steps = [1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0].map(|step| step * magnitude);
    let step = (steps.into_iter()).find(|&step| step >= min_step && step.fract() == 0.0);
    step.unwrap_or(10.0 * magnitude) * f64::from(GRID_STEPS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axis_max_is_next_round_number_above_data() {
        let axis_maxima = [0.0, 4.0, 5.0, 39.0, 41.0, 970.0].map(compute_axis_max);
        assert_eq!(axis_maxima, [4.0, 4.0, 8.0, 40.0, 60.0, 1000.0]);
    }

    #[test]
    fn line_chart_renders_gaps_and_isolated_values() {
        let columns = [(); 4].map(|()| Column {
            label: String::new(),
            tooltip: String::new(),
        });
        let series = [Series {
            name: "p50",
            values: vec![Some(1.0), Some(10.0), None, Some(10.0)],
        }];
        let chart = Chart::lines("", columns.into(), &series, |value| value.to_string());
        assert_eq!(
            chart.shapes[0].1,
            "M125.0 1000.0L375.0 500.0M865.0 500.0h20"
        );
    }

    #[test]
    fn bar_chart_stacks_series_proportionally() {
        let column = Column {
            label: "Monday".into(),
            tooltip: String::new(),
        };
        let series = [("people", 2.0), ("bots", 1.0)].map(|(name, value)| Series {
            name,
            values: vec![Some(value)],
        });
        let chart = Chart::bars("", vec![column], &series, |value| value.to_string());
        assert_eq!(chart.shapes[0].1, "M476.00 500.0h48.00v500.0h-48.00z");
        assert_eq!(chart.shapes[1].1, "M476.00 250.0h48.00v250.0h-48.00z");
    }
}
