//! Exports the totals since startup as Prometheus metrics, computed at each scrape.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::{Registry, Unit};

use super::{LatencyTracker, SOURCE_NAMES, SourceStats};

const BUCKET_BOUNDS_SECONDS: [f64; 20] = [
    1e-6,
    2.5e-6,
    5e-6,
    1e-5,
    2.5e-5,
    5e-5,
    1e-4,
    2.5e-4,
    5e-4,
    1e-3,
    2.5e-3,
    5e-3,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1.0,
    5.0,
    f64::INFINITY,
];

impl LatencyTracker {
    /// Adds `requests_total{source,status}` and `request_duration_seconds{source}` to a registry.
    pub fn register_metrics(self: &Arc<Self>, registry: &mut Registry) {
        registry.register_collector(Box::new(Arc::clone(self)));
    }
}

impl Collector for LatencyTracker {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let source_stats = self.totals.lock().since_start.clone();
        let sources = || SOURCE_NAMES.into_iter().zip(source_stats.iter());

        let help = "Requests served, by response source and status.";
        let mut family = encoder.encode_descriptor("requests", help, None, MetricType::Counter)?;
        for (source, stats) in sources() {
            for (status, count) in stats
                .status_counts
                .iter()
                .enumerate()
                .filter(|entry| *entry.1 > 0)
            {
                family
                    .encode_family(&[("source", source), ("status", &status.to_string())])?
                    .encode_counter::<NoLabelSet, _, u64>(count, None)?;
            }
        }

        let help = "Request duration, by response source.";
        let (unit, metric_type) = (Some(&Unit::Seconds), MetricType::Histogram);
        let mut family = encoder.encode_descriptor("request_duration", help, unit, metric_type)?;
        for (source, stats) in sources() {
            let (sum, count) = (stats.total_nanos as f64 / 1e9, stats.durations.len());
            family
                .encode_family(&[("source", source)])?
                .encode_histogram::<NoLabelSet>(sum, count, &compute_buckets(stats), None)?;
        }
        Ok(())
    }
}

impl fmt::Debug for LatencyTracker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Latency").finish_non_exhaustive()
    }
}

/// Returns each bucket's upper bound with its non-cumulative request count.
fn compute_buckets(stats: &SourceStats) -> [(f64, u64); BUCKET_BOUNDS_SECONDS.len()] {
    let mut buckets = BUCKET_BOUNDS_SECONDS.map(|bound| (bound, 0));
    for sample in stats.durations.iter_recorded() {
        let seconds = stats
            .durations
            .lowest_equivalent(sample.value_iterated_to()) as f64
            / 1e9;
        let bucket_index = BUCKET_BOUNDS_SECONDS.partition_point(|&bound| bound < seconds);
        buckets[bucket_index].1 += sample.count_at_value();
    }
    buckets
}
