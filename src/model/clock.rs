//! The process's clock, which follows the database's.
//!
//! Retention cutoffs, leases and stored timestamps are compared across nodes, so no code uses the
//! system clock for them. This clock starts at the system time and advances monotonically. Only
//! [`synchronize_clock`] steps it, so a step of the system clock has no effect on it.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::Millis;

/// A smaller error is not corrected, so that measurement noise never moves the clock backwards.
const TOLERANCE_MS: Millis = 250;

static ORIGIN: LazyLock<(Duration, Instant)> =
    LazyLock::new(|| (UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
static CORRECTION_MS: AtomicI64 = AtomicI64::new(0);

pub fn now_ms() -> Millis {
    get_uncorrected_ms(Instant::now()) + CORRECTION_MS.load(Ordering::Relaxed)
}

/// Converts `instant` to this clock's time, in whole milliseconds.
pub fn get_time_at(instant: Instant) -> SystemTime {
    let unix_ms = get_uncorrected_ms(instant) + CORRECTION_MS.load(Ordering::Relaxed);
    UNIX_EPOCH + Duration::from_millis(unix_ms.max(0) as u64)
}

/// Steps the clock if it disagrees with `reference_ms`, a reading of the database's clock that was
/// taken between `started_at` and `finished_at`.
pub fn synchronize_clock(reference_ms: Millis, started_at: Instant, finished_at: Instant) {
    let [max_correction, min_correction] =
        [started_at, finished_at].map(|instant| reference_ms - get_uncorrected_ms(instant));
    let old_correction = CORRECTION_MS.load(Ordering::Relaxed);
    let new_correction = old_correction.clamp(min_correction, max_correction);
    if (new_correction - old_correction).abs() > TOLERANCE_MS {
        CORRECTION_MS.store(min_correction.midpoint(max_correction), Ordering::Relaxed);
    }
}

fn get_uncorrected_ms(instant: Instant) -> Millis {
    let (origin_time, origin_instant) = *ORIGIN;
    (origin_time + instant.saturating_duration_since(origin_instant)).as_millis() as Millis
}
