//! A scenario's per-round measurements, and their evaluation against its targets.
//!
//! Ratios are computed within each round, and their median is evaluated, because machine speed
//! drifts less within a round than across a run.

use serde_json::{Value, json};

use super::scenarios::Scenario;
use super::targets::{Bound, Target, TargetEvaluation, new_evaluation_table};
use super::traffic::{CLIENT_CPU, REDIRECTS_PER_CPU_SECOND, SERVER_CPU};
use crate::generator::LatencyHistogram;
use crate::report::{Plots, Section, Table, format_metric_value, strip_unit};
use crate::testbed::{Server, ServerKind};

/// A process that uses less than this percentage of its core is not the bottleneck.
const SATURATED_CPU_PERCENT: f64 = 95.0;

/// The name of a measured quantity, including its unit.
pub type MetricName = &'static str;

/// The result of measuring one server once.
pub struct Sample {
    pub metrics: Vec<(MetricName, f64)>,
    pub latencies: Option<LatencyHistogram>,
}

impl<const N: usize> From<[(MetricName, f64); N]> for Sample {
    fn from(metrics: [(MetricName, f64); N]) -> Self {
        Self {
            metrics: metrics.into(),
            latencies: None,
        }
    }
}

impl Sample {
    /// Returns the mean of two samples that have the same metrics.
    pub fn average_with(&self, other: &Self) -> Self {
        let pairs = self.metrics.iter().zip(&other.metrics);
        Self {
            metrics: pairs
                .map(|(left, right)| (left.0, left.1.midpoint(right.1)))
                .collect(),
            latencies: None,
        }
    }
}

/// One server's metrics, each with one value per round.
struct ServerSeries {
    name: String,
    kind: ServerKind,
    build_index: usize,
    metrics: Vec<(MetricName, Vec<f64>)>,
}

impl ServerSeries {
    fn get_values(&self, metric: MetricName) -> &[f64] {
        self.metrics
            .iter()
            .find(|(name, _)| *name == metric)
            .map_or(&[], |(_, values)| values)
    }

    /// Returns a note if the server's CPU was not the bottleneck.
    fn describe_bottleneck(&self) -> Option<String> {
        let (server_cpu, client_cpu) = (
            compute_median(self.get_values(SERVER_CPU)),
            compute_median(self.get_values(CLIENT_CPU)),
        );
        let name = &self.name;
        if server_cpu < SATURATED_CPU_PERCENT && client_cpu >= SATURATED_CPU_PERCENT {
            Some(format!(
                "The client was the bottleneck for {name}: compare by CPU time."
            ))
        } else if server_cpu < SATURATED_CPU_PERCENT && client_cpu < SATURATED_CPU_PERCENT {
            Some(format!(
                "Neither {name} nor its client saturated a core: the server was blocked, or the machine was shared."
            ))
        } else {
            None
        }
    }

    fn compute_ratios(&self, reference: &Self, metric: MetricName) -> Vec<f64> {
        self.get_values(metric)
            .iter()
            .zip(reference.get_values(metric))
            .map(|(value, reference)| value / reference)
            .collect()
    }
}

pub struct ScenarioResults {
    servers: Vec<ServerSeries>,
    pub notes: Vec<String>,
    pub plots: Plots,
}

impl ScenarioResults {
    pub fn new(servers: &[Server]) -> Self {
        let build_series = |server: &Server| ServerSeries {
            name: server.name.clone(),
            kind: server.kind,
            build_index: server.build_index,
            metrics: Vec::new(),
        };
        Self {
            servers: servers.iter().map(build_series).collect(),
            notes: Vec::new(),
            plots: Plots::default(),
        }
    }

    /// Adds one round's `sample` for the server at `server_index`.
    pub fn add_sample(&mut self, server_index: usize, sample: Sample) {
        let series = &mut self.servers[server_index];
        for (metric, value) in sample.metrics {
            match series.metrics.iter_mut().find(|(name, _)| *name == metric) {
                Some((_, values)) => values.push(value),
                None => series.metrics.push((metric, vec![value])),
            }
        }
        if let Some(latencies) = sample.latencies {
            self.plots.add_latencies(&series.name, &latencies);
        }
    }

    pub fn get_values(&self, server_index: usize, metric: MetricName) -> &[f64] {
        self.servers[server_index].get_values(metric)
    }

    fn find_series(&self, kind: ServerKind, build_index: usize) -> Option<&ServerSeries> {
        let build_index = if kind.is_carom() { build_index } else { 0 };
        self.servers
            .iter()
            .find(|series| series.kind == kind && series.build_index == build_index)
    }

    /// Evaluates each node against each target whose peer ran, and later builds against the first
    /// build.
    fn evaluate_targets(&self, targets: &[Target]) -> Vec<TargetEvaluation<'_>> {
        let mut evaluations = Vec::new();
        for node in self.servers.iter().filter(|series| series.kind.is_carom()) {
            let mut compared_metrics = Vec::new();
            for target in targets
                .iter()
                .filter(|target| target.reference != Some(node.kind))
            {
                for &metric in target.metrics {
                    let reference = target.reference.map(|kind| {
                        let get_median =
                            |series: &ServerSeries| compute_median(series.get_values(metric));
                        (target.alternative_reference.into_iter().chain([kind]))
                            .filter_map(|kind| self.find_series(kind, node.build_index))
                            .max_by(|left, right| get_median(left).total_cmp(&get_median(right)))
                    });
                    if !matches!(reference, Some(None)) {
                        evaluations.push(self.evaluate_target(
                            node,
                            metric,
                            reference.flatten(),
                            target.bound,
                        ));
                    }
                    if node.build_index > 0 && !compared_metrics.contains(&metric) {
                        compared_metrics.push(metric);
                        evaluations.push(self.evaluate_target(
                            node,
                            metric,
                            self.find_series(node.kind, 0),
                            Bound::Unbounded,
                        ));
                    }
                }
            }
        }
        evaluations
    }

    fn evaluate_target<'a>(
        &self,
        node: &'a ServerSeries,
        metric: MetricName,
        reference: Option<&'a ServerSeries>,
        bound: Bound,
    ) -> TargetEvaluation<'a> {
        let peer = reference
            .filter(|reference| !reference.kind.is_baseline() && !reference.kind.is_carom());
        TargetEvaluation {
            server: &node.name,
            metric,
            reference: reference.map(|reference| reference.name.as_str()),
            values: reference.map_or_else(
                || node.get_values(metric).to_vec(),
                |reference| node.compute_ratios(reference, metric),
            ),
            baseline_ratio: self
                .servers
                .iter()
                .find(|series| series.kind.is_baseline())
                .zip(peer)
                .map(|(baseline, peer)| compute_median(&baseline.compute_ratios(peer, metric))),
            bound,
        }
    }

    /// Returns the rows for [`new_evaluation_table`].
    pub fn format_evaluation_rows(&self, scenario: &Scenario) -> Vec<Vec<String>> {
        self.evaluate_targets(scenario.targets)
            .iter()
            .map(|evaluation| evaluation.to_row(scenario.name))
            .collect()
    }

    pub fn to_json(&self, scenario: &Scenario) -> Value {
        let servers = self
            .servers
            .iter()
            .map(|series| (&series.name, Value::from_iter(series.metrics.clone())));
        let targets = self
            .evaluate_targets(scenario.targets)
            .into_iter()
            .map(|evaluation| evaluation.to_json());
        json!({
            "name": scenario.name, "title": scenario.title, "notes": self.notes,
            "servers": Value::from_iter(servers), "targets": Value::from_iter(targets),
        })
    }

    pub fn into_section(mut self, scenario: &Scenario) -> Section {
        let evaluation_table = Table {
            rows: self.format_evaluation_rows(scenario),
            ..new_evaluation_table()
        };
        let mut tables = vec![self.build_median_table(), evaluation_table];
        tables.retain(|table| !table.rows.is_empty());
        self.notes.extend(
            self.servers
                .iter()
                .filter_map(ServerSeries::describe_bottleneck),
        );
        for series in &self.servers {
            let rounds = series.get_values(REDIRECTS_PER_CPU_SECOND);
            if !rounds.is_empty() {
                self.plots
                    .add_bar(&series.name, compute_median(rounds), series.kind.is_carom());
            }
        }
        let title = format!("{}: {}", scenario.name, scenario.title);
        Section {
            name: scenario.name.into(),
            title,
            tables,
            notes: self.notes,
            plots: self.plots,
        }
    }

    fn build_median_table(&self) -> Table {
        let widest_series = self
            .servers
            .iter()
            .max_by_key(|series| series.metrics.len());
        let metrics: Vec<MetricName> = widest_series
            .iter()
            .flat_map(|series| &series.metrics)
            .map(|(name, _)| *name)
            .collect();
        let mut table = Table::new(["server"]);
        table
            .header
            .extend(metrics.iter().map(|name| strip_unit(name).to_owned()));
        for series in &self.servers {
            let cells = metrics.iter().map(|name| match series.get_values(name) {
                [] => String::new(),
                values => format_metric_value(name, compute_median(values)),
            });
            table
                .rows
                .push([series.name.clone()].into_iter().chain(cells).collect());
        }
        table
    }
}

/// Returns NaN, which satisfies no bound, if `values` is empty.
pub fn compute_median(values: &[f64]) -> f64 {
    if values.is_empty() {
        return f64::NAN;
    }
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluate_rows(servers: &[(ServerKind, [f64; 3])], bound: Bound) -> Vec<String> {
        let build_series = |(kind, values): &(ServerKind, [f64; 3])| ServerSeries {
            name: kind.name(),
            kind: *kind,
            build_index: 0,
            metrics: vec![("rate", values.to_vec())],
        };
        let results = ScenarioResults {
            servers: servers.iter().map(build_series).collect(),
            ..ScenarioResults::new(&[])
        };
        let evaluations =
            results.evaluate_targets(&[Target::ratio_to_best_nginx(&["rate"], bound)]);
        evaluations
            .iter()
            .map(|evaluation| evaluation.to_row("")[4..].join("|"))
            .collect()
    }

    #[test]
    fn ratios_are_computed_per_round() {
        let servers = [
            (ServerKind::Nginx, [10.0, 20.0, 40.0]),
            (ServerKind::Carom, [30.0, 20.0, 80.0]),
        ];
        assert_eq!(
            evaluate_rows(&servers, Bound::AtLeast(2.0)),
            ["2.00x|1.00 to 3.00||≥ 2|met"]
        );
        assert_eq!(
            evaluate_rows(&servers, Bound::AtMost(1.9)),
            ["2.00x|1.00 to 3.00||≤ 1.9|missed"]
        );
    }

    #[test]
    fn target_missed_by_baseline_server_is_marked() {
        let servers = [
            (ServerKind::Floor, [30.0; 3]),
            (ServerKind::Nginx, [10.0; 3]),
            (ServerKind::Carom, [20.0; 3]),
        ];
        assert!(evaluate_rows(&servers, Bound::AtLeast(2.5))[0].ends_with("|3.00x|≥ 2.5|missed"));
        assert!(
            evaluate_rows(&servers, Bound::AtLeast(4.0))[0].ends_with("missed, by the floor too")
        );
    }

    #[test]
    fn nginx_is_compared_on_its_cheaper_protocol() {
        for (http1_rate, http2_rate) in [(10.0, 5.0), (5.0, 10.0)] {
            let servers = [
                (ServerKind::Nginx, [http1_rate; 3]),
                (ServerKind::NginxH2, [http2_rate; 3]),
                (ServerKind::Carom, [20.0; 3]),
            ];
            assert!(evaluate_rows(&servers, Bound::Unbounded)[0].starts_with("2.00x"));
        }
    }

    #[test]
    fn target_is_skipped_when_peer_did_not_run() {
        assert!(evaluate_rows(&[(ServerKind::Carom, [20.0; 3])], Bound::AtLeast(1.0)).is_empty());
    }
}
