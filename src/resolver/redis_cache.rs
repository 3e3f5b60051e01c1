//! The Redis cache tier: key format, value encoding and TTLs.
//!
//! A value is the log position at which the record was read, followed by the record. Writes are
//! best effort and unordered, since every reader validates that position.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::model::{CacheRecord, LinkKey, LogPosition};
use crate::redis_client::{RedisClient, RedisEntry};
use crate::runtime::{WorkerPool, threads};

/// The delay after a write, so that the next write batches more entries: a round trip costs as much
/// as dozens of entries.
const WRITE_BATCH_DELAY: Duration = Duration::from_millis(2);
const POSITION_BYTES: usize = size_of::<i64>();

#[derive(Clone, Copy)]
pub struct CacheTtls {
    pub record: Duration,
    pub negative_entry: Duration,
}

pub(super) struct RedisCache {
    redis: Arc<RedisClient>,
    ttls: CacheTtls,
    writer_pool: WorkerPool<RedisEntry>,
}

impl RedisCache {
    pub fn start(redis: Arc<RedisClient>, ttls: CacheTtls) -> Self {
        let writer_pool = WorkerPool::start(threads::REDIS_WRITER_POOL, || {
            let redis = Arc::clone(&redis);
            move |entries: Vec<RedisEntry>| {
                // The client logs and counts its errors, and a missing record is reloaded from the
                // database.
                drop(redis.set_many(&entries));
                if entries.len() < threads::REDIS_WRITER_POOL.target_batch_jobs {
                    std::thread::sleep(WRITE_BATCH_DELAY);
                }
            }
        });
        Self {
            redis,
            ttls,
            writer_pool,
        }
    }

    pub fn is_up(&self) -> bool {
        self.redis.is_up()
    }

    /// Returns the log position and record for each of `keys`, in order. Returns an empty vector on
    /// a Redis error. A key at a reserved path is always a miss: a record does not name its owner,
    /// and only the database can tell whether the link may be served.
    pub fn get_records(&self, epoch: i64, keys: &[LinkKey]) -> Vec<Option<(LogPosition, Bytes)>> {
        let prefix = format_key_prefix(epoch);
        let redis_keys: Vec<_> = keys
            .iter()
            .map(|key| build_redis_key(&prefix, key))
            .collect();
        let decode_value = |value: Vec<u8>| {
            let log_position = LogPosition {
                epoch,
                position: i64::from_le_bytes(*value.first_chunk()?),
            };
            Some((log_position, Bytes::from(value).slice(POSITION_BYTES..)))
        };
        let values = self.redis.get_many(&redis_keys).unwrap_or_default();
        values
            .into_iter()
            .zip(keys)
            .map(|(value, key)| value.filter(|_| !key.is_reserved()).and_then(decode_value))
            .collect()
    }

    pub fn put_records<'a>(
        &self,
        log_position: LogPosition,
        records: impl Iterator<Item = (&'a LinkKey, Bytes)>,
    ) {
        if !self.is_up() {
            return;
        }
        let prefix = format_key_prefix(log_position.epoch);
        // A node of a newer release can serve a link that this one cannot.
        let records = records.filter(|(_, record)| {
            !matches!(
                CacheRecord::decode(record),
                Some(CacheRecord::Unsupported { .. })
            )
        });
        let entries = records.map(|(key, record)| {
            let value = [&log_position.position.to_le_bytes(), &record[..]].concat();
            let ttl = match CacheRecord::decode(&record) {
                Some(CacheRecord::Absent { .. }) => self.ttls.negative_entry,
                // TTL jitter, so that links that were written together do not expire together.
                _ => self.ttls.record.mul_f64(0.9 + 0.2 * fastrand::f64()),
            };
            RedisEntry {
                key: build_redis_key(&prefix, key),
                value,
                ttl,
            }
        });
        // If the write queue is full, the entries are dropped.
        drop(self.writer_pool.try_submit(entries.collect()));
    }
}

fn format_key_prefix(epoch: i64) -> String {
    format!("carom:{epoch:x}:link:")
}

fn build_redis_key(prefix: &str, key: &LinkKey) -> Vec<u8> {
    [prefix.as_bytes(), key.as_bytes()].concat()
}
