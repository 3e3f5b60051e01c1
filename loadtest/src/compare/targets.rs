//! Performance targets and their evaluation.

use serde_json::{Value, json};

use super::results::{MetricName, compute_median};
use crate::report::{Table, format_number};
use crate::testbed::ServerKind;

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    /// Reported without a pass or fail result.
    Unbounded,
}

impl Bound {
    fn is_met(self, value: f64) -> Option<bool> {
        match self {
            Self::AtLeast(minimum) => Some(value.is_finite() && value >= minimum),
            Self::AtMost(maximum) => Some(value <= maximum),
            Self::Unbounded => None,
        }
    }

    fn to_text(self) -> String {
        match self {
            Self::AtLeast(minimum) => format!("≥ {minimum}"),
            Self::AtMost(maximum) => format!("≤ {maximum}"),
            Self::Unbounded => String::new(),
        }
    }
}

/// A bound that every node should satisfy for each of `metrics`.
pub struct Target {
    pub metrics: &'static [MetricName],
    pub reference: Option<ServerKind>,
    /// Replaces `reference` for a metric in which it has the higher median.
    pub alternative_reference: Option<ServerKind>,
    pub bound: Bound,
}

impl Target {
    pub const fn ratio(
        metrics: &'static [MetricName],
        reference: ServerKind,
        bound: Bound,
    ) -> Self {
        Self {
            metrics,
            reference: Some(reference),
            alternative_reference: None,
            bound,
        }
    }

    /// A ratio to nginx on whichever protocol gives it the higher value.
    pub const fn ratio_to_best_nginx(metrics: &'static [MetricName], bound: Bound) -> Self {
        Self {
            alternative_reference: Some(ServerKind::NginxH2),
            ..Self::ratio(metrics, ServerKind::Nginx, bound)
        }
    }

    pub const fn absolute(metrics: &'static [MetricName], bound: Bound) -> Self {
        Self {
            metrics,
            reference: None,
            alternative_reference: None,
            bound,
        }
    }
}

/// The evaluation of one node against one target.
pub struct TargetEvaluation<'a> {
    pub server: &'a str,
    pub metric: MetricName,
    pub reference: Option<&'a str>,
    pub values: Vec<f64>,
    /// The baseline server's ratio to the same peer.
    pub baseline_ratio: Option<f64>,
    pub bound: Bound,
}

impl TargetEvaluation<'_> {
    pub fn to_row(&self, scenario: &str) -> Vec<String> {
        let value = compute_median(&self.values);
        let (low, high) = self
            .values
            .iter()
            .fold((value, value), |(low, high), sample| {
                (low.min(*sample), high.max(*sample))
            });
        let result = match (
            self.bound.is_met(value),
            self.baseline_ratio
                .and_then(|baseline_ratio| self.bound.is_met(baseline_ratio)),
        ) {
            (None, _) => "",
            (Some(true), _) => "met",
            (Some(false), Some(false)) => "missed, by the floor too",
            (Some(false), _) => "missed",
        };
        vec![
            scenario.into(),
            self.server.into(),
            self.metric.into(),
            self.reference.unwrap_or_default().into(),
            format_number(value) + self.reference.map_or("", |_| "x"),
            format!("{} to {}", format_number(low), format_number(high)),
            self.baseline_ratio
                .map(|baseline_ratio| format_number(baseline_ratio) + "x")
                .unwrap_or_default(),
            self.bound.to_text(),
            result.into(),
        ]
    }

    pub fn to_json(&self) -> Value {
        let value = compute_median(&self.values);
        json!({
            "server": self.server, "figure": self.metric, "against": self.reference, "median": value,
            "rounds": self.values, "floor": self.baseline_ratio, "target": self.bound.to_text(), "met": self.bound.is_met(value),
        })
    }
}

pub fn new_evaluation_table() -> Table {
    Table::new([
        "scenario", "server", "figure", "against", "median", "spread", "floor", "target", "result",
    ])
}
