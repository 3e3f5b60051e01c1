//! Warms the LRU at startup: the most clicked links first, then the newest, until it is full.

use std::time::Instant;

use super::StorageTiers;
use crate::model::{LinkId, LogPosition, RecordSource};
use crate::store::{self, DbConnection, QueryTimeout, RecordCallback};

/// The approximate size of a cached link. Used only to decide how many links to rank by clicks.
const ESTIMATED_BYTES_PER_LINK: usize = 128;
/// If every link fits, the order matters only briefly, and a sequential scan is much faster.
const RANKED_LINKS_IF_ALL_FIT: usize = 10_000;
const LINKS_PER_READ: usize = 10_000;

/// `find_most_clicked(count)` returns up to `count` link ids, most clicked first.
pub fn warm_cache(
    tiers: &StorageTiers,
    find_most_clicked: impl FnOnce(usize) -> store::Result<Vec<LinkId>>,
) -> store::Result<()> {
    let started_at = Instant::now();
    let link_capacity = tiers.cache.get_usage().capacity_bytes / ESTIMATED_BYTES_PER_LINK;
    let all_links_fit = tiers.store.read(QueryTimeout::Maintenance, |db| {
        db.count_links(link_capacity as i64)
    })? < link_capacity as i64;
    let mut ranked_ids = find_most_clicked(if all_links_fit {
        RANKED_LINKS_IF_ALL_FIT
    } else {
        link_capacity
    })?;
    let mut loader = CacheLoader {
        tiers,
        record_buffer: Vec::new(),
        has_capacity: true,
    };
    for ids in ranked_ids.chunks_mut(LINKS_PER_READ) {
        ids.sort_unstable();
        loader.load_records(|db, on_record| db.read_records_by_ids(ids, on_record))?;
    }
    drop(ranked_ids);
    let mut before_id = LinkId::MAX;
    while loader.has_capacity
        && let Some(last_id) = tiers.store.read(QueryTimeout::Background, |db| {
            db.find_previous_id(before_id)
        })?
    {
        before_id = last_id + 1 - LINKS_PER_READ as LinkId;
        loader.load_records(|db, on_record| {
            db.read_records_in_range(before_id, last_id, on_record)
        })?;
    }
    let (links, took_ms) = (
        tiers.cache.get_usage().link_count,
        started_at.elapsed().as_millis() as u64,
    );
    tracing::info!(links, took_ms, "the cache is warm");
    Ok(())
}

struct CacheLoader<'a> {
    tiers: &'a StorageTiers,
    record_buffer: Vec<u8>,
    has_capacity: bool,
}

impl CacheLoader<'_> {
    fn load_records(
        &mut self,
        mut read_records: impl FnMut(&mut DbConnection, RecordCallback) -> store::Result<LogPosition>,
    ) -> store::Result<()> {
        if !self.has_capacity {
            return Ok(());
        }
        let tiers = self.tiers;
        let mut admit_record = |log_position, key: &str, link: RecordSource| {
            if !link.is_gone() {
                self.record_buffer.clear();
                link.encode(&mut self.record_buffer);
                self.has_capacity &= tiers.invalidator.lock_admission().admit_without_eviction(
                    key,
                    log_position,
                    &self.record_buffer,
                );
            }
        };
        tiers
            .store
            .read(QueryTimeout::Background, |db| {
                read_records(db, &mut admit_record)
            })
            .map(drop)
    }
}
