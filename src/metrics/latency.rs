//! Request latencies and counts, by source and status.
//!
//! Each event loop records into its own histograms, and periodically merges them into the node's.
//! Every request is recorded, with a precision of 1% or 32 ns. A loop never blocks on the node's
//! histograms: if they are locked, it keeps its samples until the next flush.

mod prometheus;
mod report;
mod snapshot;
mod timeline;

use std::sync::Arc;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use parking_lot::Mutex;

pub use self::report::{BySource, HitRatios, Percentiles, Report, Window};
pub use self::snapshot::{LatencySnapshot, MergedLatency};
use self::timeline::Timeline;
pub use self::timeline::{PercentileCurve, TimelinePoint};
use super::ResponseSource;

const RESOLUTION_NANOS: u64 = 32;
/// Longer durations are clamped to this value.
const MAX_NANOS: u64 = 600_000_000_000;
const SIGNIFICANT_DIGITS: u8 = 2;
/// The last minute is stored as this many time slices, of which the newest is incomplete.
const SLICE_COUNT: u64 = 12;
const SLICE_SECONDS: u64 = 5;
/// Each status code below this value has its own counter.
const STATUS_COUNT: usize = 600;
const SOURCE_COUNT: usize = ResponseSource::Other as usize + 1;
/// Indexed by [`Source`].
const SOURCE_NAMES: [&str; SOURCE_COUNT] = ["lru", "redis", "database", "api", "other"];

/// Durations in nanoseconds, indexed by [`Source`].
type SourceHistograms = [Histogram<u64>; SOURCE_COUNT];

fn new_histogram() -> Histogram<u64> {
    Histogram::new_with_bounds(RESOLUTION_NANOS, MAX_NANOS, SIGNIFICANT_DIGITS)
        .expect("the bounds are valid")
}

fn new_source_histograms() -> SourceHistograms {
    std::array::from_fn(|_| new_histogram())
}

fn merge_histogram(target: &mut Histogram<u64>, source: &Histogram<u64>) {
    target
        .add(source)
        .expect("all histograms have the same bounds");
}

/// Truncates `span` to milliseconds.
fn to_seconds(span: Duration) -> f64 {
    span.as_millis() as f64 / 1e3
}

/// The requests of one source.
#[derive(Clone)]
struct SourceStats {
    durations: Histogram<u64>,
    total_nanos: u128,
    status_counts: [u64; STATUS_COUNT],
}

fn new_source_stats() -> Box<[SourceStats; SOURCE_COUNT]> {
    Box::new(new_source_histograms().map(|durations| SourceStats {
        durations,
        total_nanos: 0,
        status_counts: [0; STATUS_COUNT],
    }))
}

/// The requests that were flushed during one slice of time.
struct TimeSlice {
    /// The number of slices that preceded this one since the node started.
    slice_number: u64,
    durations: SourceHistograms,
}

struct LatencyTotals {
    since_start: Box<[SourceStats; SOURCE_COUNT]>,
    /// A ring buffer, indexed by `slice_number`.
    slices: Vec<TimeSlice>,
}

impl LatencyTotals {
    /// Merges a recorder's `source_stats` into the totals, and resets them.
    fn drain_recorder(&mut self, source_stats: &mut [SourceStats; SOURCE_COUNT], uptime: Duration) {
        let slice_number = uptime.as_secs() / SLICE_SECONDS;
        let slice = &mut self.slices[(slice_number % SLICE_COUNT) as usize];
        if slice.slice_number != slice_number {
            slice.slice_number = slice_number;
            slice.durations.iter_mut().for_each(Histogram::reset);
        }
        for (source, stats) in source_stats.iter_mut().enumerate() {
            if stats.durations.is_empty() {
                continue;
            }
            let total = &mut self.since_start[source];
            merge_histogram(&mut slice.durations[source], &stats.durations);
            merge_histogram(&mut total.durations, &stats.durations);
            stats.durations.reset();
            total.total_nanos += std::mem::take(&mut stats.total_nanos);
            for (total, count) in total.status_counts.iter_mut().zip(&mut stats.status_counts) {
                *total += std::mem::take(count);
            }
        }
    }

    /// Returns the merged histograms of the last minute, and the duration that they cover.
    fn merge_last_minute(&self, uptime: Duration) -> (SourceHistograms, Duration) {
        let oldest_slice = (uptime.as_secs() / SLICE_SECONDS).saturating_sub(SLICE_COUNT - 1);
        let mut recent = new_source_histograms();
        for slice in self
            .slices
            .iter()
            .filter(|slice| slice.slice_number >= oldest_slice)
        {
            for (merged, histogram) in recent.iter_mut().zip(&slice.durations) {
                merge_histogram(merged, histogram);
            }
        }
        (
            recent,
            uptime - Duration::from_secs(oldest_slice * SLICE_SECONDS),
        )
    }

    fn build_report(&self, uptime: Duration) -> Report {
        let (recent, recent_span) = self.merge_last_minute(uptime);
        let since_start = self.since_start.each_ref().map(|stats| &stats.durations);
        Report {
            last_minute: Window::new(recent.each_ref(), to_seconds(recent_span)),
            since_start: Window::new(since_start, to_seconds(uptime)),
        }
    }
}

/// The node-wide request latencies and counts.
pub struct LatencyTracker {
    started_at: Instant,
    instance_id: u64,
    totals: Mutex<LatencyTotals>,
    timeline: Mutex<Timeline>,
}

impl LatencyTracker {
    /// Creates a tracker whose uptime starts now.
    pub fn new() -> Arc<Self> {
        let new_slice = |slice_number| TimeSlice {
            slice_number,
            durations: new_source_histograms(),
        };
        Arc::new(Self {
            started_at: Instant::now(),
            instance_id: getrandom::u64().expect("the system has a random number generator"),
            timeline: Mutex::default(),
            totals: Mutex::new(LatencyTotals {
                since_start: new_source_stats(),
                slices: (0..SLICE_COUNT).map(new_slice).collect(),
            }),
        })
    }

    /// Creates a recorder for one event loop.
    pub fn create_recorder(self: &Arc<Self>) -> LatencyRecorder {
        LatencyRecorder {
            latency: Arc::clone(self),
            source_stats: new_source_stats(),
        }
    }

    /// Summarizes all flushed samples. Too slow to call on an event loop.
    pub fn build_report(&self) -> Report {
        self.totals.lock().build_report(self.started_at.elapsed())
    }
}

/// One event loop's requests since its last flush.
pub struct LatencyRecorder {
    latency: Arc<LatencyTracker>,
    source_stats: Box<[SourceStats; SOURCE_COUNT]>,
}

impl LatencyRecorder {
    /// Counts one request, without allocating or touching shared memory.
    #[inline]
    pub fn record_request(&mut self, source: ResponseSource, status: u16, duration: Duration) {
        let nanos = duration.as_nanos().min(MAX_NANOS.into());
        let stats = &mut self.source_stats[source as usize];
        stats.durations.saturating_record(nanos as u64);
        stats.total_nanos += nanos;
        stats.status_counts[usize::from(status).min(STATUS_COUNT - 1)] += 1;
    }

    /// Merges the samples into the node's totals, or keeps them for the next flush if the totals
    /// are locked.
    pub fn flush(&mut self) {
        if self
            .source_stats
            .iter()
            .any(|stats| !stats.durations.is_empty())
            && let Some(mut totals) = self.latency.totals.try_lock()
        {
            totals.drain_recorder(&mut self.source_stats, self.latency.started_at.elapsed());
        }
    }
}

impl Drop for LatencyRecorder {
    /// This is the final flush, so it blocks on the lock.
    fn drop(&mut self) {
        let mut totals = self.latency.totals.lock();
        totals.drain_recorder(&mut self.source_stats, self.latency.started_at.elapsed());
    }
}

#[cfg(test)]
mod tests {
    use prometheus_client::encoding::text::encode;
    use prometheus_client::registry::Registry;

    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    #[test]
    fn percentiles_merge_all_recorders_within_one_percent() {
        let latency = LatencyTracker::new();
        let mut recorders = [latency.create_recorder(), latency.create_recorder()];
        for micros in 1..=10_000 {
            recorders[micros as usize % 2].record_request(
                ResponseSource::Lru,
                302,
                MICROSECOND * micros,
            );
        }
        recorders.iter_mut().for_each(LatencyRecorder::flush);
        drop(recorders);
        let overall = latency.build_report().since_start.overall;
        assert_eq!(overall.requests, 10_000);
        let expected = [5000.0, 9000.0, 9900.0, 9990.0, 9999.0, 10_000.0];
        for ((name, micros), expected) in overall.named_values().into_iter().zip(expected) {
            assert!((micros / expected - 1.0).abs() < 0.01, "{name} is {micros}");
        }
    }

    #[test]
    fn hit_ratios_count_only_redirects() {
        let latency = LatencyTracker::new();
        let mut recorder = latency.create_recorder();
        for source in [
            ResponseSource::Lru,
            ResponseSource::Lru,
            ResponseSource::Lru,
            ResponseSource::Redis,
            ResponseSource::Api,
        ] {
            recorder.record_request(source, 200, MICROSECOND);
        }
        drop(recorder);
        let window = latency.build_report().since_start;
        let ratios = window.hit_ratios;
        assert_eq!(
            (ratios.lru, ratios.redis, ratios.database),
            (0.75, 0.25, 0.0)
        );
        assert_eq!(window.by_source.api.requests, 1);
    }

    #[test]
    fn last_minute_window_excludes_older_requests() {
        let latency = LatencyTracker::new();
        let mut recorder = latency.create_recorder();
        let mut totals = latency.totals.lock();
        for second in 0..200 {
            recorder.record_request(ResponseSource::Lru, 302, MICROSECOND * (1000 - second));
            totals.drain_recorder(
                &mut recorder.source_stats,
                Duration::from_secs(second.into()),
            );
        }
        let recent = totals.build_report(Duration::from_secs(200)).last_minute;
        assert_eq!((recent.seconds, recent.overall.requests), (55.0, 55));
        assert_eq!(recent.overall.rate, 1.0);
        assert!(recent.overall.max < 870.0);
        let later_report = totals.build_report(Duration::from_secs(300));
        assert_eq!(later_report.last_minute.overall.requests, 0);
        assert_eq!(later_report.since_start.overall.requests, 200);
    }

    #[test]
    fn flush_during_report_does_not_block_or_lose_samples() {
        let latency = LatencyTracker::new();
        let mut recorder = latency.create_recorder();
        recorder.record_request(ResponseSource::Other, u16::MAX, Duration::MAX);
        let totals_guard = latency.totals.lock();
        recorder.flush();
        drop(totals_guard);
        recorder.flush();
        assert_eq!(latency.build_report().since_start.overall.requests, 1);
    }

    #[test]
    fn empty_report_round_trips_through_json() {
        let report = LatencyTracker::new()
            .totals
            .lock()
            .build_report(Duration::ZERO);
        let json = serde_json::to_value(&report).unwrap();
        assert_eq!(json["lastMinute"]["p9999"], 0.0);
        assert_eq!(json["sinceStart"]["bySource"]["lru"]["requests"], 0);
        assert_eq!(serde_json::from_value::<Report>(json).unwrap(), report);
    }

    #[test]
    fn prometheus_output_contains_counters_and_buckets() {
        let latency = LatencyTracker::new();
        let mut registry = Registry::with_prefix("carom");
        latency.register_metrics(&mut registry);
        let mut recorder = latency.create_recorder();
        recorder.record_request(ResponseSource::Redis, 302, MICROSECOND * 200);
        recorder.record_request(ResponseSource::Redis, 404, Duration::from_secs(20));
        recorder.flush();
        let mut text = String::new();
        encode(&mut text, &registry).unwrap();
        for line in [
            r#"carom_requests_total{source="redis",status="404"} 1"#,
            r#"carom_request_duration_seconds_sum{source="redis"} 20.0002"#,
            r#"carom_request_duration_seconds_bucket{le="0.0001",source="redis"} 0"#,
            r#"carom_request_duration_seconds_bucket{le="0.00025",source="redis"} 1"#,
            r#"carom_request_duration_seconds_bucket{le="+Inf",source="redis"} 2"#,
        ] {
            assert!(
                text.lines().any(|actual_line| actual_line == line),
                "no {line} in {text}"
            );
        }
    }
}
