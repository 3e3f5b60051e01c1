//! Which hosts get a certificate, and when it is ordered, renewed and retried. No I/O.
//!
//! The limits stay within those of Let's Encrypt: 300 orders per account, refilled at one per 36 s,
//! and 5 failed validations per host and hour.

use std::net::IpAddr;

use crate::model::Millis;
use crate::store::Validity;

const SECOND_MS: Millis = 1000;
const MINUTE_MS: Millis = 60 * SECOND_MS;
const HOUR_MS: Millis = 60 * MINUTE_MS;

/// The delay after each consecutive failure. The last one repeats. The first is short, since the
/// second attempt uses the other challenge type.
const RETRY_DELAYS_MS: [Millis; 8] = [
    2 * SECOND_MS,
    2 * MINUTE_MS,
    10 * MINUTE_MS,
    30 * MINUTE_MS,
    HOUR_MS,
    2 * HOUR_MS,
    4 * HOUR_MS,
    6 * HOUR_MS,
];
/// The longest rate limit window of Let's Encrypt.
const MAX_RETRY_AFTER_MS: Millis = 7 * 24 * HOUR_MS;
const ORDER_REFILL_INTERVAL_MS: Millis = 36 * SECOND_MS;
const ORDER_BUCKET_CAPACITY: i64 = 280;

/// Whether `host` is a DNS name with at least two labels.
pub fn is_eligible_host(host: &str) -> bool {
    host.contains('.') && !host.starts_with('[') && host.parse::<IpAddr>().is_err()
}

/// Returns a random time between 60% and two thirds of the lifetime, so that certificates that
/// were issued together are not renewed together.
pub fn choose_renewal_time(validity: Validity) -> Millis {
    let lifetime_ms = validity.expires_at - validity.issued_at;
    validity.issued_at + fastrand::i64(lifetime_ms * 3 / 5..=lifetime_ms * 2 / 3)
}

/// Whether less than a sixth of the lifetime remains: half of the time for renewal has passed.
pub fn is_expiring(validity: Validity, now: Millis) -> bool {
    validity.expires_at - now < (validity.expires_at - validity.issued_at) / 6
}

/// `retry_after_ms` is the delay that the certificate authority requested, or 0.
pub fn compute_retry_delay(previous_failure_count: i64, retry_after_ms: Millis) -> Millis {
    let index = (previous_failure_count as usize).min(RETRY_DELAYS_MS.len() - 1);
    RETRY_DELAYS_MS[index].max(retry_after_ms.min(MAX_RETRY_AFTER_MS))
}

/// An account's token bucket for orders, represented by the time at which it is full again.
pub struct OrderBucket {
    pub full_at: Millis,
}

impl OrderBucket {
    /// Takes a token if one is available. Retries leave half of the capacity, so that failing hosts
    /// cannot starve the others.
    pub fn try_acquire(&mut self, now: Millis, is_retry: bool) -> bool {
        let capacity = ORDER_BUCKET_CAPACITY / if is_retry { 2 } else { 1 };
        let full_at = self.full_at.max(now) + ORDER_REFILL_INTERVAL_MS;
        let is_available = full_at - now <= capacity * ORDER_REFILL_INTERVAL_MS;
        if is_available {
            self.full_at = full_at;
        }
        is_available
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_single_labels_are_not_eligible() {
        for host in ["127.0.0.1", "[::1]", "[::ffff:1.2.3.4]", "localhost", ""] {
            assert!(!is_eligible_host(host), "{host}");
        }
        assert!(is_eligible_host("go.example.com"));
    }

    #[test]
    fn renewal_precedes_the_expiry_alert_for_any_lifetime() {
        for lifetime_hours in [1, 160, 45 * 24, 90 * 24] {
            let lifetime_ms = lifetime_hours * HOUR_MS;
            let validity = Validity {
                issued_at: 1000,
                expires_at: 1000 + lifetime_ms,
            };
            let renewal_time = choose_renewal_time(validity);
            assert!(renewal_time > lifetime_ms / 2);
            assert!(!is_expiring(validity, renewal_time + lifetime_ms / 7));
            assert!(is_expiring(validity, validity.expires_at - lifetime_ms / 7));
        }
    }

    #[test]
    fn no_hour_contains_more_than_five_attempts() {
        let delays = Vec::from_iter((0..100).map(|count| compute_retry_delay(count, 0)));
        for window in delays.windows(5) {
            assert!(window.iter().sum::<Millis>() > HOUR_MS);
        }
    }

    #[test]
    fn retry_after_only_extends_the_delay_and_is_bounded() {
        assert_eq!(compute_retry_delay(0, HOUR_MS), HOUR_MS);
        assert_eq!(compute_retry_delay(4, SECOND_MS), HOUR_MS);
        assert_eq!(compute_retry_delay(0, Millis::MAX), MAX_RETRY_AFTER_MS);
    }

    #[test]
    fn retries_leave_half_of_the_bucket_to_other_orders() {
        let mut bucket = OrderBucket { full_at: 0 };
        let mut count_tokens = |now, is_retry| {
            let attempts = (0..1000).filter(|_| bucket.try_acquire(now, is_retry));
            attempts.count()
        };
        assert_eq!(count_tokens(HOUR_MS, true), 140);
        assert_eq!(count_tokens(HOUR_MS, false), 140);
        assert_eq!(count_tokens(2 * HOUR_MS, true), 0);
        assert_eq!(count_tokens(2 * HOUR_MS, false), 100);
    }
}
