//! A node's histograms in serializable form, and their merge across nodes.
//!
//! Every node has the same bucket boundaries, so a merge adds counts and loses nothing: its
//! percentiles equal those of one node that had served all the requests.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::{
    LatencyTracker, PercentileCurve, Report, SOURCE_COUNT, SOURCE_NAMES, SourceHistograms, Window,
    new_source_histograms, to_seconds,
};

/// A node's latency histograms.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LatencySnapshot {
    /// The node's version of carom.
    pub version: String,
    /// Random, and different for each node and after each restart.
    pub instance_id: String,
    pub last_minute: WindowHistograms,
    pub since_start: WindowHistograms,
}

/// The request durations of one span of time.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct WindowHistograms {
    pub seconds: f64,
    /// The non-empty buckets of each response source, in ascending order.
    pub by_source: BTreeMap<String, Vec<HistogramBucket>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HistogramBucket {
    /// The longest duration in this bucket.
    pub max_nanos: u64,
    pub requests: u64,
}

impl WindowHistograms {
    fn new(durations: [&Histogram<u64>; SOURCE_COUNT], seconds: f64) -> Self {
        let list_buckets = |histogram: &Histogram<u64>| {
            let buckets = histogram.iter_recorded().map(|sample| HistogramBucket {
                max_nanos: sample.value_iterated_to(),
                requests: sample.count_at_value(),
            });
            buckets.collect()
        };
        let names = SOURCE_NAMES.map(String::from).into_iter();
        Self {
            seconds,
            by_source: names.zip(durations.map(list_buckets)).collect(),
        }
    }
}

impl LatencyTracker {
    /// Copies all flushed samples. Too slow to call on an event loop.
    pub fn build_snapshot(&self) -> LatencySnapshot {
        let totals = self.totals.lock();
        let uptime = self.started_at.elapsed();
        let (recent, recent_span) = totals.merge_last_minute(uptime);
        let since_start = totals.since_start.each_ref().map(|stats| &stats.durations);
        LatencySnapshot {
            version: env!("CARGO_PKG_VERSION").into(),
            instance_id: format!("{:016x}", self.instance_id),
            last_minute: WindowHistograms::new(recent.each_ref(), to_seconds(recent_span)),
            since_start: WindowHistograms::new(since_start, to_seconds(uptime)),
        }
    }
}

/// The combined requests of one or more nodes.
pub struct MergedLatency {
    /// A window spans the longest of the nodes' windows, and a rate is the sum of their rates.
    pub report: Report,
    pub curve: PercentileCurve,
}

impl MergedLatency {
    pub fn new(snapshots: &[&LatencySnapshot]) -> Self {
        let (recent, last_minute) = merge_windows(snapshots.iter().map(|node| &node.last_minute));
        let (total, since_start) = merge_windows(snapshots.iter().map(|node| &node.since_start));
        Self {
            curve: PercentileCurve::new(recent.each_ref(), total.each_ref(), last_minute.seconds),
            report: Report {
                last_minute,
                since_start,
            },
        }
    }
}

fn merge_windows<'a>(
    windows: impl Iterator<Item = &'a WindowHistograms>,
) -> (SourceHistograms, Window) {
    let (mut histograms, mut rates) = (new_source_histograms(), [0.0; SOURCE_COUNT]);
    let mut max_seconds = 0.0;
    for window in windows {
        max_seconds = window.seconds.max(max_seconds);
        for (source, name) in SOURCE_NAMES.into_iter().enumerate() {
            let mut request_count = 0.0;
            let buckets = window.by_source.get(name).into_iter().flatten();
            for bucket in buckets.filter(|bucket| bucket.requests > 0) {
                histograms[source].saturating_record_n(bucket.max_nanos, bucket.requests);
                request_count += bucket.requests as f64;
            }
            if window.seconds > 0.0 {
                rates[source] += request_count / window.seconds;
            }
        }
    }
    let window = Window::new(histograms.each_ref(), max_seconds).with_rates(rates);
    (histograms, window)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::metrics::ResponseSource;

    #[test]
    fn merged_percentiles_equal_those_of_one_node_with_all_requests() {
        let [fast_node, slow_node, single_node] = [(); 3].map(|()| LatencyTracker::new());
        let mut recorders =
            [&fast_node, &slow_node, &single_node].map(|node| node.create_recorder());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let node_index = usize::from(rng.u8(..50) == 0);
            let duration = Duration::from_nanos(rng.u64(..[90_000, 700_000_000_000][node_index]));
            let source = [ResponseSource::Lru, ResponseSource::Api][rng.usize(..2)];
            for index in [node_index, 2] {
                recorders[index].record_request(source, 302, duration);
            }
        }
        drop(recorders);
        let [fast, slow] = [fast_node, slow_node].map(|node| {
            let json = serde_json::to_string(&node.build_snapshot()).unwrap();
            serde_json::from_str::<LatencySnapshot>(&json).unwrap()
        });
        let (merged, expected) = (
            MergedLatency::new(&[&fast, &slow]),
            single_node.build_report(),
        );
        for (actual, expected) in [
            (merged.report.last_minute, expected.last_minute),
            (merged.report.since_start, expected.since_start),
        ] {
            assert_eq!(actual.overall.requests, 50_000);
            assert_eq!(
                actual.overall.named_values(),
                expected.overall.named_values()
            );
            assert_eq!(
                actual.by_source.api.named_values(),
                expected.by_source.api.named_values()
            );
        }
        assert_eq!(
            merged.curve.points,
            single_node.compute_percentile_curve().points
        );
    }

    fn build_window(seconds: f64, max_nanos: u64, requests: u64) -> WindowHistograms {
        let buckets = vec![HistogramBucket {
            max_nanos,
            requests,
        }];
        WindowHistograms {
            seconds,
            by_source: [("lru".into(), buckets.clone()), ("redis".into(), buckets)].into(),
        }
    }

    #[test]
    fn rate_is_sum_of_rates_of_nodes_with_different_uptimes() {
        let windows = [build_window(1000.0, 64, 1000), build_window(10.0, 64, 20)];
        let (_, merged) = merge_windows(windows.iter());
        assert_eq!(
            (
                merged.seconds,
                merged.by_source.lru.rate,
                merged.overall.rate
            ),
            (1000.0, 3.0, 6.0)
        );
    }

    #[test]
    fn out_of_range_values_saturate() {
        let window = build_window(-1.0, u64::MAX, u64::MAX);
        let (_, merged) = merge_windows([&window, &window].into_iter());
        assert_eq!(
            (merged.overall.requests, merged.overall.rate),
            (u64::MAX, 0.0)
        );
    }
}
