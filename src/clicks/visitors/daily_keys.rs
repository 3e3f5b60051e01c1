//! The secret keys of visitor hashes, one per UTC day, which all nodes share through the database.
//!
//! A node caches the keys of today and tomorrow, so that midnight needs no query. If a longer
//! outage leaves it without a key, it generates its own, and counts its visitors separately.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::sketch::{Coupon, hash_to_coupon};
use super::{DAY_MS, Day};
use crate::clicks::client_info::VisitorHash;
use crate::model::{Millis, now_ms};
use crate::store::{self, QueryTimeout, Store};

/// A restored database has other keys, which a running node adopts after at most this interval.
const REFRESH_INTERVAL_MS: Millis = 60_000;

#[derive(Clone, Copy)]
pub struct DailyKey {
    pub day: Day,
    secret: u128,
}

impl DailyKey {
    /// Returns a key for the day of `timestamp`.
    pub fn new(timestamp: Millis, secret: u128) -> Self {
        let day = timestamp / DAY_MS;
        Self { day, secret }
    }

    /// The last millisecond of the key's day.
    pub fn last_timestamp(self) -> Millis {
        (self.day + 1) * DAY_MS - 1
    }

    #[inline]
    pub fn compute_coupon(self, VisitorHash(hash): VisitorHash) -> Coupon {
        let hash = xxh3_64_with_seed(&hash.to_le_bytes(), self.secret as u64);
        hash_to_coupon(xxh3_64_with_seed(
            &hash.to_le_bytes(),
            (self.secret >> 64) as u64,
        ))
    }
}

#[derive(Default)]
pub struct DailyKeys {
    secrets: Mutex<BTreeMap<Day, u128>>,
    /// The index of the refresh interval in which the keys were last loaded.
    refreshed_interval: Mutex<i64>,
}

impl DailyKeys {
    /// Never blocks on the database.
    pub fn get_current_key(&self) -> DailyKey {
        let (now, mut secrets) = (now_ms(), self.secrets.lock());
        secrets.retain(|&day, _| day >= now / DAY_MS);
        DailyKey::new(
            now,
            *secrets.entry(now / DAY_MS).or_insert_with(generate_secret),
        )
    }

    /// Once per refresh interval, loads the keys of today and tomorrow, creates missing ones and
    /// deletes older ones.
    pub fn refresh_if_due(&self, store: &Store) -> store::Result<()> {
        let (now, mut refreshed_interval) = (now_ms(), self.refreshed_interval.lock());
        if *refreshed_interval == now / REFRESH_INTERVAL_MS {
            return Ok(());
        }
        let days = [now / DAY_MS, now / DAY_MS + 1];
        let mut keys = store.read(QueryTimeout::Interactive, |db| db.list_visitor_keys())?;
        if !keys.iter().map(|&(day, _)| day).take(2).eq(days) {
            keys = store.write(QueryTimeout::Interactive, |db| {
                db.rotate_visitor_keys(&days.map(|day| (day, generate_secret())))?;
                db.list_visitor_keys()
            })?;
        }
        *self.secrets.lock() = keys.into_iter().collect();
        *refreshed_interval = now / REFRESH_INTERVAL_MS;
        Ok(())
    }
}

fn generate_secret() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has no source of randomness");
    u128::from_le_bytes(bytes)
}
