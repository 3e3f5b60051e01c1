//! Resolves LRU misses from Redis, or else from the database.
//!
//! Misses on one key share one lookup, and misses on different keys share one round trip. Each tier
//! has its own worker pool, so a hung database does not delay results from Redis.

mod ahead_of_log;
pub mod domain_registry;
mod invalidation;
mod key_filter;
mod lookup;
mod read_barrier;
mod redis_cache;
mod warmup;

use std::sync::Arc;

use bytes::Bytes;

pub use self::invalidation::CacheInvalidator;
pub use self::key_filter::KeyFilterReader;
use self::lookup::{LookupCoordinator, encode_to_bytes};
pub use self::read_barrier::BarrierWaiter;
pub use self::redis_cache::CacheTtls;
use self::redis_cache::RedisCache;
pub use self::warmup::warm_cache;
use crate::cache::{Cache, CacheReader};
use crate::change_log::LogFollower;
use crate::metrics::{Metrics, ResponseSource};
use crate::model::{Link, LinkKey, LogPosition};
use crate::redis_client::RedisClient;
use crate::runtime::{WorkerPool, threads};
use crate::server::Resumer;
use crate::store::Store;

/// A key that was not found in the LRU, and that the key filter cannot rule out.
pub struct CacheMiss {
    pub key: LinkKey,
    pub waiter: Waiter,
}

/// A suspended request that waits for a key's record. Its [`LookupProgress`] returns the first two
/// fields.
pub struct Waiter {
    pub rank: usize,
    pub has_passed_barrier: bool,
    pub resumer: Resumer<LookupProgress>,
}

/// What a request has learned while it was suspended.
#[derive(Default)]
pub struct LookupProgress {
    /// Whether the key filter reflects every commit from before the request arrived.
    pub has_passed_barrier: bool,
    /// Whether no event has been applied since a search that found no link, so that another would not.
    pub is_miss_confirmed: bool,
    pub resolved: Option<ResolvedRecord>,
}

pub struct ResolvedRecord {
    /// Identifies which of the request's candidate keys was resolved.
    pub rank: usize,
    pub record: Bytes,
    pub source: ResponseSource,
}

impl LookupProgress {
    /// Returns the tier that the request last waited for.
    pub fn get_source(&self) -> ResponseSource {
        match &self.resolved {
            Some(resolved) => resolved.source,
            None if self.has_passed_barrier => ResponseSource::Database,
            None => ResponseSource::Lru,
        }
    }
}

pub struct StorageTiers {
    pub cache: Arc<Cache>,
    pub invalidator: Arc<CacheInvalidator>,
    pub follower: Arc<LogFollower>,
    pub redis: Option<Arc<RedisClient>>,
    pub store: Arc<Store>,
    pub ttls: CacheTtls,
    pub metrics: Metrics,
}

#[derive(Clone)]
pub struct Resolver {
    coordinator: Arc<LookupCoordinator>,
    redis_pool: WorkerPool<CacheMiss>,
    barrier_pool: WorkerPool<BarrierWaiter>,
}

impl Resolver {
    pub fn start(tiers: StorageTiers) -> Self {
        let redis_cache = tiers
            .redis
            .clone()
            .map(|redis| RedisCache::start(redis, tiers.ttls));
        let coordinator = Arc::new(LookupCoordinator::new(tiers, redis_cache));
        let database_pool = WorkerPool::start(threads::DATABASE_LOOKUP_POOL, || {
            let coordinator = Arc::clone(&coordinator);
            move |keys| coordinator.query_database(keys)
        });
        let redis_pool = WorkerPool::start(threads::REDIS_LOOKUP_POOL, || {
            let (coordinator, database_pool) = (Arc::clone(&coordinator), database_pool.clone());
            let mut reader = CacheReader::new(Arc::clone(&coordinator.tiers.cache));
            move |misses| {
                let keys =
                    coordinator.query_redis(coordinator.coalesce_misses(misses, &mut reader));
                if let Err(keys) = database_pool.try_submit(keys) {
                    coordinator.fail_waiters(&keys);
                }
            }
        });
        Self {
            barrier_pool: read_barrier::start_pool(
                &coordinator.tiers.follower,
                &coordinator.tiers.metrics,
            ),
            coordinator,
            redis_pool,
        }
    }

    pub fn tiers(&self) -> &StorageTiers {
        &self.coordinator.tiers
    }

    /// Never blocks. A miss that cannot be resolved is dropped, which responds to its request with
    /// 503.
    pub fn submit_misses(&self, misses: Vec<CacheMiss>) {
        drop(self.redis_pool.try_submit(misses));
    }

    /// Never blocks, like [`Self::submit_misses`].
    pub fn submit_to_read_barrier(&self, waiters: Vec<BarrierWaiter>) {
        drop(self.barrier_pool.try_submit(waiters));
    }

    /// Makes a commit visible on this node immediately, and queues `links` for writing to Redis.
    /// `changed_keys` contains every current and previous key of those links. `log_position` is
    /// where those keys were logged or, for new block-generated codes, any earlier position.
    pub fn publish_commit(
        &self,
        log_position: LogPosition,
        changed_keys: &[LinkKey],
        links: &[&Link],
    ) {
        let tiers = self.tiers();
        if log_position.epoch != tiers.invalidator.get_applied_position().epoch {
            // If this fails, the old epoch's records stay in use, as in any outage.
            drop(tiers.follower.catch_up());
        }
        let mut admission = tiers.invalidator.lock_admission();
        for key in changed_keys {
            admission.invalidate_key(key.as_str(), log_position);
        }
        drop(admission);
        if let Some(redis_cache) = &self.coordinator.redis_cache {
            let keyed_links: Vec<_> = links
                .iter()
                .flat_map(|link| link.keys().map(move |key| (key, link)))
                .collect();
            let encode_record =
                |link: &Link| encode_to_bytes(|out| link.as_record_source().encode(out));
            redis_cache.put_records(
                log_position,
                keyed_links
                    .iter()
                    .map(|(key, link)| (key, encode_record(link))),
            );
        }
    }
}
