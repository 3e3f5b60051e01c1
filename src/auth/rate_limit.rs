//! Token bucket rate limiting for client addresses and owners. Buckets are shared through Redis,
//! with an in-process fallback if Redis is not configured or is unavailable.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use siphasher::sip::SipHasher13;

use crate::metrics::Metrics;
use crate::model::Owner;
use crate::redis_client::RedisClient;

/// With this many non-full buckets (about 16 MB), requests for new buckets are rejected until some
/// have refilled.
const MAX_LOCAL_BUCKETS: usize = 400_000;
const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct RateLimit {
    pub capacity: u32,
    pub refill_per_second: f64,
}

/// Identifies a token bucket.
#[derive(Clone, Copy)]
pub enum RateLimitKey<'a> {
    /// Anonymous creates, wrong passwords and reports of abuse.
    Address(IpAddr),
    /// The creates that an owner's plan allows.
    Owner(&'a Owner, RateLimit),
    /// The requests that reachability checks send to one host.
    Host(&'a str, RateLimit),
}

pub struct RateLimiter {
    /// The limit per client address.
    rate: RateLimit,
    redis: Option<Arc<RedisClient>>,
    /// Redis receives a keyed hash of an address, never the address itself.
    hasher: SipHasher13,
    local_buckets: Mutex<LocalBuckets>,
    metrics: Metrics,
}

impl RateLimiter {
    pub fn new(
        rate: RateLimit,
        redis: Option<Arc<RedisClient>>,
        secret: &[u8; 16],
        metrics: Metrics,
    ) -> Self {
        let local_buckets = Mutex::new(LocalBuckets::new(Instant::now()));
        Self {
            rate,
            redis,
            hasher: SipHasher13::new_with_key(secret),
            local_buckets,
            metrics,
        }
    }

    /// Acquires `count` tokens, or returns the time until enough are available. May block on Redis.
    pub fn try_acquire(&self, limit_key: RateLimitKey, count: u32) -> Result<(), Duration> {
        match count {
            0 => Ok(()),
            _ => self.apply_cost(limit_key, count),
        }
    }

    /// Like [`Self::try_acquire`] for one token, but does not consume it.
    pub fn check_available(&self, limit_key: RateLimitKey) -> Result<(), Duration> {
        self.apply_cost(limit_key, 0)
    }

    /// A `cost` of 0 requires one token and consumes none.
    fn apply_cost(&self, limit_key: RateLimitKey, cost: u32) -> Result<(), Duration> {
        let (name, rate) = match limit_key {
            RateLimitKey::Address(client_ip) => (
                format!("address {}", get_client_network(client_ip)),
                self.rate,
            ),
            RateLimitKey::Owner(owner, rate) => (format!("owner {owner}"), rate),
            RateLimitKey::Host(host, rate) => (format!("host {host}"), rate),
        };
        let bucket_id = self.hasher.hash(name.as_bytes());
        let redis_result = self.redis.as_ref().and_then(|redis| {
            let key = format!("carom:rate:{bucket_id:x}");
            redis
                .take_tokens(&key, rate.capacity, rate.refill_per_second, cost.into())
                .ok()
        });
        // A Redis that rejects writes still serves checks, while tokens are consumed from the local
        // bucket. So a check must pass both.
        let redis_result = redis_result.filter(|retry_after| cost > 0 || retry_after.is_some());
        let retry_after = redis_result.unwrap_or_else(|| {
            self.local_buckets
                .lock()
                .try_acquire(bucket_id, rate, cost, Instant::now())
        });
        // A delayed reachability probe does not count as a rejected request.
        if retry_after.is_some() && !matches!(limit_key, RateLimitKey::Host(..)) {
            self.metrics.rate_limited.inc();
        }
        retry_after.map_or(Ok(()), Err)
    }
}

/// Masks an IPv6 address to its /64 prefix, which typically belongs to one customer.
pub fn get_client_network(client_ip: IpAddr) -> IpAddr {
    match client_ip.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

/// Each bucket is stored as the time at which it will be full again, so a full bucket needs no
/// entry.
struct LocalBuckets {
    full_at: HashMap<u64, Instant>,
    cleaned_at: Instant,
}

impl LocalBuckets {
    fn new(now: Instant) -> Self {
        Self {
            full_at: HashMap::default(),
            cleaned_at: now,
        }
    }

    fn try_acquire(
        &mut self,
        bucket_id: u64,
        rate: RateLimit,
        cost: u32,
        now: Instant,
    ) -> Option<Duration> {
        if now >= self.cleaned_at + CLEANUP_INTERVAL {
            self.full_at.retain(|_, full_at| *full_at > now);
            self.cleaned_at = now;
        }
        let token_interval = Duration::from_secs_f64(1.0 / rate.refill_per_second);
        let refill_time = match self.full_at.get(&bucket_id) {
            Some(full_at) => full_at.saturating_duration_since(now),
            None if self.full_at.len() >= MAX_LOCAL_BUCKETS => return Some(token_interval),
            None => Duration::ZERO,
        };
        let new_refill_time = refill_time + token_interval * cost.max(1);
        let retry_after = new_refill_time.saturating_sub(token_interval * rate.capacity);
        if !retry_after.is_zero() {
            return Some(retry_after);
        }
        if cost > 0 {
            self.full_at.insert(bucket_id, now + new_refill_time);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bucket_allows_burst_capacity_then_refill_rate() {
        let (rate, start) = (
            RateLimit {
                capacity: 5,
                refill_per_second: 0.5,
            },
            Instant::now(),
        );
        let mut buckets = LocalBuckets::new(start);
        let mut acquire = |bucket_id, second| {
            buckets.try_acquire(bucket_id, rate, 1, start + Duration::from_secs(second))
        };
        assert_eq!([0; 5].map(|second| acquire(1, second)), [None; 5]);
        assert_eq!(acquire(1, 0), Some(Duration::from_secs(2)));
        assert_eq!(acquire(2, 0), None);
        assert_eq!(acquire(1, 1), Some(Duration::from_secs(1)));
        assert_eq!(acquire(1, 2), None);
        assert_eq!(acquire(1, 2), Some(Duration::from_secs(2)));
        assert_eq!(
            [99; 6]
                .map(|second| acquire(1, second))
                .iter()
                .flatten()
                .count(),
            1
        );
    }

    #[test]
    fn ipv6_prefix_shares_one_bucket() {
        let parse_network = |text: &str| get_client_network(text.parse().unwrap());
        assert_eq!(
            parse_network("2001:db8::1"),
            parse_network("2001:db8::ffff:2")
        );
        assert_ne!(
            parse_network("2001:db8::1"),
            parse_network("2001:db8:0:1::1")
        );
        assert_ne!(
            parse_network("::ffff:192.0.2.1"),
            parse_network("::ffff:192.0.2.2")
        );
    }
}
