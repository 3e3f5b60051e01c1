//! The latency report, as serialized by the API and as human-readable text.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use super::{SOURCE_COUNT, merge_histogram, new_histogram};

/// A node's requests. It displays as a one-line summary of those since the start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// The last 55 to 60 seconds, or less just after the start.
    pub last_minute: Window,
    pub since_start: Window,
}

/// The requests of one span of time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    pub seconds: f64,
    #[serde(flatten)]
    pub overall: Percentiles,
    pub by_source: BySource,
    pub hit_ratios: HitRatios,
}

/// How many requests there were, and how many microseconds they took. All zero if there were none.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Percentiles {
    pub requests: u64,
    /// Requests a second.
    pub rate: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub p9999: f64,
    pub max: f64,
}

/// Requests grouped by the source of their response.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct BySource {
    pub lru: Percentiles,
    pub redis: Percentiles,
    pub database: Percentiles,
    pub api: Percentiles,
    pub other: Percentiles,
}

/// The fraction of redirects served by each tier. They sum to one, or to zero without redirects.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct HitRatios {
    pub lru: f64,
    pub redis: f64,
    pub database: f64,
}

impl Window {
    pub(super) fn new(durations: [&Histogram<u64>; SOURCE_COUNT], seconds: f64) -> Self {
        let mut merged = new_histogram();
        durations
            .iter()
            .for_each(|histogram| merge_histogram(&mut merged, histogram));
        let [lru, redis, database, api, other] =
            durations.map(|histogram| Percentiles::new(histogram, seconds));
        let redirect_count = [lru, redis, database]
            .map(|tier| tier.requests as f64)
            .iter()
            .sum();
        Self {
            seconds,
            overall: Percentiles::new(&merged, seconds),
            by_source: BySource {
                lru,
                redis,
                database,
                api,
                other,
            },
            hit_ratios: HitRatios {
                lru: compute_ratio(lru.requests, redirect_count),
                redis: compute_ratio(redis.requests, redirect_count),
                database: compute_ratio(database.requests, redirect_count),
            },
        }
    }

    /// Replaces the rate of each source, and the overall rate with their sum.
    pub(super) fn with_rates(mut self, rates: [f64; SOURCE_COUNT]) -> Self {
        let BySource {
            lru,
            redis,
            database,
            api,
            other,
        } = &mut self.by_source;
        [lru.rate, redis.rate, database.rate, api.rate, other.rate] = rates;
        self.overall.rate = rates.iter().sum();
        self
    }
}

impl Percentiles {
    pub(super) fn new(nanos: &Histogram<u64>, seconds: f64) -> Self {
        let requests = nanos.len();
        let micros = |quantile| match requests {
            0 => 0.0,
            _ => nanos.value_at_quantile(quantile) as f64 / 1e3,
        };
        Self {
            requests,
            rate: compute_ratio(requests, seconds),
            p50: micros(0.5),
            p90: micros(0.9),
            p99: micros(0.99),
            p999: micros(0.999),
            p9999: micros(0.9999),
            max: micros(1.0),
        }
    }

    /// Returns the durations in ascending order, each with its percentile label.
    pub fn named_values(&self) -> [(&'static str, f64); 6] {
        [
            ("p50", self.p50),
            ("p90", self.p90),
            ("p99", self.p99),
            ("p99.9", self.p999),
            ("p99.99", self.p9999),
            ("max", self.max),
        ]
    }

    /// Formats `micros` in a suitable unit, such as `2.4µs` or `13.0ms`.
    pub fn format_micros(micros: f64) -> String {
        format!("{:.1?}", Duration::from_nanos((micros * 1e3) as u64))
    }
}

impl BySource {
    /// The sources in order, each with its name.
    pub fn named_values(&self) -> impl Iterator<Item = (&'static str, &Percentiles)> {
        let sources = [
            &self.lru,
            &self.redis,
            &self.database,
            &self.api,
            &self.other,
        ];
        super::SOURCE_NAMES.into_iter().zip(sources)
    }
}

impl HitRatios {
    /// Returns each tier's name and hit ratio, in lookup order.
    pub fn named_values(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let ratios = [self.lru, self.redis, self.database];
        super::SOURCE_NAMES.into_iter().zip(ratios)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Window {
            seconds,
            overall,
            hit_ratios,
            ..
        } = &self.since_start;
        write!(f, "{} requests in {seconds:.1}s", overall.requests)?;
        if overall.requests > 0 {
            for (name, micros) in overall.named_values() {
                write!(f, ", {name} {}", Percentiles::format_micros(micros))?;
            }
        }
        for (tier, ratio) in hit_ratios.named_values().filter(|&(_, ratio)| ratio > 0.0) {
            write!(
                f,
                ", {:.1}% of redirect requests from {tier}",
                ratio * 100.0
            )?;
        }
        Ok(())
    }
}

/// Returns zero if `divisor` is zero, because JSON has no NaN.
fn compute_ratio(count: u64, divisor: f64) -> f64 {
    if divisor > 0.0 {
        count as f64 / divisor
    } else {
        0.0
    }
}
