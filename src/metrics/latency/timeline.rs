//! Data for the live page: the last ten minutes per time slice, and the percentile curve.
//!
//! Both cover only redirects. On an idle node, the page's own requests would otherwise be the
//! slowest.

use std::collections::VecDeque;
use std::time::Duration;

use hdrhistogram::Histogram;

use super::{
    LatencyTracker, Percentiles, SLICE_SECONDS, SOURCE_COUNT, merge_histogram, new_histogram,
};
use crate::metrics::ResponseSource;

const RETAINED_SLICES: u64 = 120;
/// The curve ends at p99.999.
const CURVE_NINES: u32 = 5;
const POINTS_PER_NINE: u32 = 8;

#[derive(Default)]
pub(super) struct Timeline {
    /// The number of the first slice that has not been added to `points`.
    next_slice: u64,
    points: VecDeque<TimelinePoint>,
}

/// The statistics of one completed time slice.
#[derive(Clone, Copy)]
pub struct TimelinePoint {
    /// The node's uptime at the end of the slice.
    pub uptime: Duration,
    pub redirects: Percentiles,
    /// Non-redirect requests per second.
    pub other_rate: f64,
}

pub struct PercentileCurve {
    pub last_minute: Percentiles,
    /// Each quantile, with its microseconds in the last minute and since the start.
    pub points: Vec<(f64, [Option<f64>; 2])>,
}

impl LatencyTracker {
    /// Appends the completed slices and returns the timeline, oldest first. A slice that is not
    /// collected within a minute is recorded as empty.
    pub fn update_timeline(&self) -> Vec<TimelinePoint> {
        let mut timeline = self.timeline.lock();
        let current_slice = self.started_at.elapsed().as_secs() / SLICE_SECONDS;
        for slice_number in timeline
            .next_slice
            .max(current_slice.saturating_sub(RETAINED_SLICES))
            ..current_slice
        {
            let totals = self.totals.lock();
            let slice = totals
                .slices
                .iter()
                .find(|slice| slice.slice_number == slice_number);
            let durations = || slice.into_iter().flat_map(|slice| &slice.durations);
            let request_count = durations().map(Histogram::len).sum::<u64>();
            let redirects = merge_redirect_histograms(durations());
            timeline.points.push_back(TimelinePoint {
                uptime: Duration::from_secs((slice_number + 1) * SLICE_SECONDS),
                redirects: Percentiles::new(&redirects, SLICE_SECONDS as f64),
                other_rate: (request_count - redirects.len()) as f64 / SLICE_SECONDS as f64,
            });
        }
        let excess = timeline
            .points
            .len()
            .saturating_sub(RETAINED_SLICES as usize);
        timeline.points.drain(..excess);
        timeline.next_slice = current_slice;
        timeline.points.iter().copied().collect()
    }

    pub fn compute_percentile_curve(&self) -> PercentileCurve {
        let totals = self.totals.lock();
        let (recent, span) = totals.merge_last_minute(self.started_at.elapsed());
        let since_start = totals.since_start.each_ref().map(|stats| &stats.durations);
        PercentileCurve::new(recent.each_ref(), since_start, span.as_secs_f64())
    }
}

impl PercentileCurve {
    pub(super) fn new(
        last_minute: [&Histogram<u64>; SOURCE_COUNT],
        since_start: [&Histogram<u64>; SOURCE_COUNT],
        last_minute_seconds: f64,
    ) -> Self {
        let histograms = [last_minute, since_start]
            .map(|durations| merge_redirect_histograms(durations.into_iter()));
        let compute_point = |step| {
            let quantile = 1.0 - 0.1_f64.powf(f64::from(step) / f64::from(POINTS_PER_NINE));
            let micros = |nanos: &Histogram<u64>| {
                (!nanos.is_empty()).then(|| nanos.value_at_quantile(quantile) as f64 / 1e3)
            };
            (quantile, histograms.each_ref().map(micros))
        };
        Self {
            last_minute: Percentiles::new(&histograms[0], last_minute_seconds),
            points: (0..=CURVE_NINES * POINTS_PER_NINE)
                .map(compute_point)
                .collect(),
        }
    }
}

/// `durations` must be in `Source` order, in which the cache and database tiers come first.
fn merge_redirect_histograms<'a>(
    durations: impl Iterator<Item = &'a Histogram<u64>>,
) -> Histogram<u64> {
    let mut merged = new_histogram();
    (durations.take(ResponseSource::Api as usize))
        .for_each(|tier| merge_histogram(&mut merged, tier));
    merged
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn each_completed_slice_yields_one_timeline_point() {
        let mut latency = LatencyTracker::new();
        let mut recorder = latency.create_recorder();
        for micros in 1..=100 {
            recorder.record_request(ResponseSource::Lru, 302, Duration::from_micros(micros));
        }
        recorder.record_request(ResponseSource::Api, 200, Duration::from_secs(1));
        drop(recorder);
        Arc::get_mut(&mut latency).unwrap().started_at -= Duration::from_secs(2 * SLICE_SECONDS);

        latency.update_timeline();
        let [busy, idle] = latency.update_timeline()[..] else {
            panic!("two slices have ended")
        };
        assert_eq!((busy.redirects.rate, busy.other_rate), (20.0, 0.2));
        assert_eq!(
            (busy.redirects.p99.round(), idle.redirects.requests),
            (99.0, 0)
        );
        let (quantile, micros) =
            latency.compute_percentile_curve().points[POINTS_PER_NINE as usize];
        assert_eq!(
            (quantile, micros.map(|value| value.unwrap().round())),
            (0.9, [90.0; 2])
        );
    }
}
