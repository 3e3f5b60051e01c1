//! Looks up keys in Redis and the database, and resumes the requests that wait for them.
//!
//! A key is in `in_flight` exactly while one thread is looking it up. Its waiters are removed under
//! the admission lock, so a request that arrived after a change never receives an older record.

use bytes::Bytes;
use foldhash::{HashMap, HashMapExt};
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;

use super::redis_cache::RedisCache;
use super::{CacheMiss, LookupProgress, ResolvedRecord, StorageTiers, Waiter};
use crate::cache::{CacheReader, EntryClass};
use crate::metrics::ResponseSource;
use crate::model::{CacheRecord, LinkKey, LogPosition, Millis, now_ms};
use crate::server::WakeupBatch;
use crate::store::{self, QueryTimeout};

/// If a key changes during each of this many consecutive lookups, its requests get a 503.
const MAX_DATABASE_ATTEMPTS: usize = 8;

pub(super) struct LookupCoordinator {
    pub tiers: StorageTiers,
    pub redis_cache: Option<RedisCache>,
    in_flight: Mutex<hashbrown::HashMap<LinkKey, Vec<Waiter>>>,
}

/// One tier's result for a key.
type TierResult = Option<(LogPosition, Bytes)>;

impl LookupCoordinator {
    pub fn new(tiers: StorageTiers, redis_cache: Option<RedisCache>) -> Self {
        Self {
            tiers,
            redis_cache,
            in_flight: Mutex::default(),
        }
    }

    /// Registers the waiters in `misses`, and returns the keys that have no lookup in flight yet.
    pub fn coalesce_misses(
        &self,
        misses: Vec<CacheMiss>,
        reader: &mut CacheReader,
    ) -> Vec<LinkKey> {
        let (now, mut wakeups) = (now_ms(), WakeupBatch::default());
        let mut keys = Vec::with_capacity(misses.len());
        let mut in_flight = self.in_flight.lock();
        for CacheMiss { key, waiter } in misses {
            let entry = match in_flight.entry(key) {
                Entry::Vacant(entry) => entry,
                Entry::Occupied(mut entry) => {
                    entry.get_mut().push(waiter);
                    continue;
                }
            };
            // Another request's lookup may have completed since this miss.
            let copy_if_valid = |record: &[u8]| {
                self.classify_record(record, now)
                    .map(|_| Bytes::copy_from_slice(record))
            };
            if let Some(record) = reader.get(entry.key().as_bytes()).and_then(copy_if_valid) {
                waiter.resume_request(record, ResponseSource::Lru, &mut wakeups);
            } else {
                keys.push(entry.key().clone());
                entry.insert(vec![waiter]);
            }
        }
        keys
    }

    /// Returns the keys that must still be looked up in the database.
    pub fn query_redis(&self, keys: Vec<LinkKey>) -> Vec<LinkKey> {
        match &self.redis_cache {
            Some(redis_cache) if redis_cache.is_up() && !keys.is_empty() => {
                self.tiers.metrics.redis_lookups.inc_by(keys.len() as u64);
                let results = redis_cache
                    .get_records(self.tiers.invalidator.get_applied_position().epoch, &keys);
                self.complete_lookups(&keys, &results, ResponseSource::Redis)
            }
            _ => keys,
        }
    }

    pub fn query_database(&self, mut keys: Vec<LinkKey>) {
        for _ in 0..MAX_DATABASE_ATTEMPTS {
            match self.query_database_once(&keys) {
                Ok(stale_keys) if stale_keys.is_empty() => return,
                Ok(stale_keys) => keys = stale_keys,
                Err(store::Error::Unavailable(_)) => break,
                Err(error) => {
                    tracing::error!("cannot look up links: {error}");
                    break;
                }
            }
        }
        self.fail_waiters(&keys);
    }

    /// Drops the waiters for `keys`, which responds to their requests with 503.
    pub fn fail_waiters(&self, keys: &[LinkKey]) {
        let mut in_flight = self.in_flight.lock();
        let dropped_waiters: Vec<_> = keys.iter().map(|key| in_flight.remove(key)).collect();
        drop(in_flight);
        drop(dropped_waiters);
    }

    /// Returns the keys that changed while they were being read.
    fn query_database_once(&self, keys: &[LinkKey]) -> store::Result<Vec<LinkKey>> {
        let StorageTiers {
            store,
            invalidator,
            follower,
            ttls,
            metrics,
            ..
        } = &self.tiers;
        let _priority = store.raise_priority();
        let index_by_key: HashMap<_, _> = keys.iter().map(LinkKey::as_str).zip(0_usize..).collect();
        let mut records = HashMap::with_capacity(keys.len());
        let log_position =
            store.read(QueryTimeout::Interactive, |db| {
                records.clear();
                db.read_records_by_keys(keys, &mut |_, key, link| {
                    records.extend(index_by_key.get(key).map(|&key_index| {
                        (key_index, encode_to_bytes(|buffer| link.encode(buffer)))
                    }));
                })
            })?;
        metrics.database_lookups.inc_by(keys.len() as u64);
        if log_position.epoch != invalidator.get_applied_position().epoch {
            follower.catch_up()?;
        }
        let expires_at = now_ms() + ttls.negative_entry.as_millis() as Millis;
        let negative_record =
            encode_to_bytes(|buffer| CacheRecord::Absent { expires_at }.encode(buffer));
        let results: Vec<_> = (0..keys.len())
            .map(|key_index| {
                Some((
                    log_position,
                    records
                        .remove(&key_index)
                        .unwrap_or_else(|| negative_record.clone()),
                ))
            })
            .collect();
        let stale_keys = self.complete_lookups(keys, &results, ResponseSource::Database);
        if let Some(redis_cache) = &self.redis_cache {
            let records = results.iter().flatten().map(|(_, record)| record.clone());
            redis_cache.put_records(log_position, keys.iter().zip(records));
        }
        Ok(stale_keys)
    }

    /// Caches each fresh result and resumes its waiters. Returns the keys that had no fresh result.
    fn complete_lookups(
        &self,
        keys: &[LinkKey],
        results: &[TierResult],
        source: ResponseSource,
    ) -> Vec<LinkKey> {
        let now = now_ms();
        let (mut completed, mut unresolved_keys) = (Vec::with_capacity(keys.len()), Vec::new());
        let mut admission = self.tiers.invalidator.lock_admission();
        let mut in_flight = self.in_flight.lock();
        for (key_index, key) in keys.iter().enumerate() {
            let Some((log_position, record, class)) =
                self.validate_result(results.get(key_index), source, now)
            else {
                unresolved_keys.push(key.clone());
                continue;
            };
            if admission.admit_record(key.as_str(), log_position, record, class) {
                completed.extend(in_flight.remove(key).map(|waiters| (record, waiters)));
            } else {
                self.tiers.metrics.stale_records.inc();
                unresolved_keys.push(key.clone());
            }
        }
        drop((in_flight, admission));

        let mut wakeups = WakeupBatch::default();
        for (record, waiters) in completed {
            for waiter in waiters {
                waiter.resume_request(record.clone(), source, &mut wakeups);
            }
        }
        unresolved_keys
    }

    fn validate_result<'a>(
        &self,
        result: Option<&'a TierResult>,
        source: ResponseSource,
        now: Millis,
    ) -> Option<(LogPosition, &'a Bytes, EntryClass)> {
        let (log_position, record) = result?.as_ref()?;
        let class = match CacheRecord::decode(record)? {
            // A negative result from the database is authoritative, regardless of change log lag.
            CacheRecord::Absent { .. } if source == ResponseSource::Database => {
                EntryClass::Negative
            }
            _ => self.classify_record(record, now)?,
        };
        Some((*log_position, record, class))
    }

    /// Returns `None` for a record that is malformed, or a negative entry that is no longer
    /// valid.
    fn classify_record(&self, record: &[u8], now: Millis) -> Option<EntryClass> {
        match CacheRecord::decode_checked(record)? {
            CacheRecord::Absent { expires_at } => self
                .tiers
                .is_negative_entry_valid(expires_at, now)
                .then_some(EntryClass::Negative),
            CacheRecord::Unsupported { .. }
            | CacheRecord::Gone { .. }
            | CacheRecord::Link { .. }
            | CacheRecord::WithExpiredUrl { .. }
            | CacheRecord::Extended { .. } => Some(EntryClass::Link),
        }
    }
}

impl Waiter {
    fn resume_request(self, record: Bytes, source: ResponseSource, wakeups: &mut WakeupBatch) {
        let resolved = ResolvedRecord {
            rank: self.rank,
            record,
            source,
        };
        let progress = LookupProgress {
            has_passed_barrier: self.has_passed_barrier,
            is_miss_confirmed: false,
            resolved: Some(resolved),
        };
        self.resumer.resume_request(progress, wakeups);
    }
}

impl StorageTiers {
    /// Whether a negative cache entry is still valid. It never is while the node cannot read the
    /// change log.
    pub fn is_negative_entry_valid(&self, expires_at: Millis, now: Millis) -> bool {
        now < expires_at && self.follower.is_current(now)
    }

    /// Whether the cached link under `key` may be used although the key filter ruled out candidates
    /// that take precedence. A link read ahead of the log must wait until the log is applied up to
    /// its position, unless the log cannot be read.
    #[inline]
    pub fn may_skip_barrier(&self, key: &str, now: Millis) -> bool {
        !self.invalidator.is_ahead_of_log(key) || !self.follower.is_current(now)
    }
}

pub(super) fn encode_to_bytes(encode: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut bytes = Vec::new();
    encode(&mut bytes);
    bytes.into()
}
