//! Detects that this node is behind on the change log while a peer is not.
//!
//! Each node that is current refreshes a heartbeat key in Redis. A node that is not current never
//! writes it, so the key expires when no node can reach the database, and then no node is lagging.
//! Only durations are compared, never the clocks of two machines.

use std::time::{Duration, Instant};

use crate::redis_client::RedisEntry;
use crate::resolver::StorageTiers;
use crate::store::QueryTimeout;

/// A node is current if it has read the change log within this time.
const MAX_LOG_AGE: Duration = Duration::from_secs(1);
const HEARTBEAT_TTL: Duration = Duration::from_secs(1);
/// How long a node must observe the heartbeat while it is not current. This exceeds
/// `HEARTBEAT_TTL` and the reconnection backoff, so that neither the start nor the end of a
/// database outage makes a node unready.
const LAG_GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct LagDetector {
    /// Contains the installation id, which unlike the epoch survives a failover.
    heartbeat_key: Option<Vec<u8>>,
    lag_started_at: Option<Instant>,
    is_lagging: bool,
}

impl LagDetector {
    /// Writes or reads the heartbeat, and returns whether the node must fail `/readyz`. Call it
    /// several times per `HEARTBEAT_TTL`.
    pub fn check_lag(&mut self, tiers: &StorageTiers) -> bool {
        self.lag_started_at = (self.exchange_heartbeat(tiers))
            .then(|| self.lag_started_at.unwrap_or_else(Instant::now));
        let is_lagging = (self.lag_started_at)
            .is_some_and(|started_at| started_at.elapsed() >= LAG_GRACE_PERIOD);
        match (self.is_lagging, is_lagging) {
            (false, true) => {
                tracing::warn!(
                    "not ready: this node is behind on the change log, and a peer is not"
                );
            }
            (true, false) => tracing::info!("ready again: no peer is ahead on the change log"),
            _ => {}
        }
        self.is_lagging = is_lagging;
        is_lagging
    }

    /// Returns true if this node is not current and a peer is.
    fn exchange_heartbeat(&mut self, tiers: &StorageTiers) -> bool {
        let Some(redis) = &tiers.redis else {
            return false;
        };
        let is_current = tiers.follower.get_log_age() < MAX_LOG_AGE;
        if is_current && self.heartbeat_key.is_none() {
            let installation =
                (tiers.store).read(QueryTimeout::Interactive, |db| db.get_installation());
            self.heartbeat_key = installation
                .map(|installation| format!("carom:heartbeat:{:x}", installation.id).into())
                .ok();
        }
        let Some(key) = self.heartbeat_key.clone() else {
            return false;
        };
        if !is_current {
            return redis
                .get_many(&[key])
                .is_ok_and(|values| values[0].is_some());
        }
        // The client logs and counts its errors.
        drop(redis.set_many(&[RedisEntry {
            key,
            value: Vec::new(),
            ttl: HEARTBEAT_TTL,
        }]));
        false
    }
}
