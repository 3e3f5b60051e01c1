//! The node's in-memory link cache: maps bytes to bytes, is bounded in bytes, and does no I/O.
//!
//! ```text
//!  key ── hash ── shard ──┬── links:    index ── arena
//!                         └── negative: index ── arena
//! ```
//!
//! A key belongs to one shard, and is in at most one of its two tables. Each table has its own
//! memory budget, so negative entries from a scanner never evict a link. A table stores its records
//! contiguously in an arena, and uses second-chance (CLOCK) eviction, which approximates LRU.
//!
//! Writers take the shard's lock. A read is lock-free unless it repeatedly conflicts with a writer,
//! and writes nothing once the record's use count is saturated, so even the hottest key causes no
//! cache line contention. Once a write has returned, no reader returns the previous value.

mod arena;
mod bloom_filter;
mod index;
mod mmap;
mod shard;
mod table;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use foldhash::quality::RandomState;

pub use self::bloom_filter::BloomFilter;
pub use self::mmap::prefetch_address;
use self::shard::Shard;
use self::table::Table;

/// Longer keys are not cached.
pub const MAX_KEY_BYTES: usize = 511;
/// Longer values are not cached, nor is one that would take more than half of its shard.
pub const MAX_VALUE_BYTES: usize = 256 << 10;

/// A larger capacity is clamped to this.
const MAX_CAPACITY_BYTES: u64 = 1 << 40;
/// A cache is split into at least this many shards, as long as each gets [`MIN_SHARD_BYTES`].
const DEFAULT_SHARD_COUNT: usize = 16;
/// Large enough for a shard to store the longest value.
const MIN_SHARD_BYTES: usize = 1 << 20;
/// Keeps rebuilding a shard's index well under a millisecond, up to [`MAX_SHARD_COUNT`].
const MAX_SHARD_BYTES: usize = 8 << 20;
/// Each non-empty shard uses at least a few pages.
const MAX_SHARD_COUNT: usize = 1024;
/// Negative entries get 1/32 of the capacity.
const NEGATIVE_CAPACITY_DIVISOR: usize = 32;
/// The index may use 1/8 of a link table: enough for links of 75 bytes.
const LINK_INDEX_DIVISOR: usize = 8;
/// The index may use 1/3 of a negative table, whose records are only two or three words long.
const NEGATIVE_INDEX_DIVISOR: usize = 3;

/// About the number of outstanding memory loads that a core supports.
const PREFETCH_BATCH_SIZE: usize = 32;

/// Which budget an entry is charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryClass {
    /// A link.
    Link,
    /// A negative cache entry: the key has no link.
    Negative,
}

/// A cache's entry counts and memory usage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheUsage {
    /// Entries of [`EntryClass::Link`].
    pub link_count: usize,
    /// Entries of [`EntryClass::Negative`].
    pub negative_count: usize,
    /// Bytes used by the entries and the indexes.
    pub used_bytes: usize,
    /// The upper bound of `used_bytes`.
    pub capacity_bytes: usize,
    /// Links evicted since startup.
    pub eviction_count: u64,
}

/// The cache. Read it through a [`CacheReader`].
pub struct Cache {
    shards: Box<[Shard]>,
    hasher: RandomState,
    capacity_bytes: usize,
}

/// A key, with the bits of its hash that did not go into choosing its shard.
#[derive(Clone, Copy)]
struct HashedKey<'a> {
    bytes: &'a [u8],
    /// Never zero.
    tag: u32,
}

impl Cache {
    /// Reserves address space for `capacity_bytes`. Memory is committed as entries are inserted.
    pub fn new(capacity_bytes: usize) -> Self {
        let capacity = (capacity_bytes as u64).min(MAX_CAPACITY_BYTES) as usize;
        let shard_count = (capacity / MIN_SHARD_BYTES)
            .clamp(1, DEFAULT_SHARD_COUNT)
            .max(capacity.div_ceil(MAX_SHARD_BYTES))
            .min(MAX_SHARD_COUNT);
        let shard_bytes = capacity / shard_count;
        let negative_bytes = shard_bytes / NEGATIVE_CAPACITY_DIVISOR;
        let link_tables = Table::allocate_tables(
            shard_count,
            shard_bytes - negative_bytes,
            LINK_INDEX_DIVISOR,
        );
        let negative_tables =
            Table::allocate_tables(shard_count, negative_bytes, NEGATIVE_INDEX_DIVISOR);
        Self {
            shards: link_tables.zip(negative_tables).map(Shard::new).collect(),
            hasher: RandomState::default(),
            capacity_bytes: capacity,
        }
    }

    /// Stores `value`, evicting other entries of `class` if necessary. The key's old value, of
    /// either class, is removed even if the new one is too large to cache.
    pub fn insert(&self, key: &[u8], value: &[u8], class: EntryClass) {
        let (shard, key) = self.locate_shard(key);
        shard.lock_for_write().insert(key, value, class);
    }

    /// Inserts a link unless that would evict another. Returns false if the cache is full, in which
    /// case nothing changed. A value that is too large to cache returns true.
    pub fn insert_without_eviction(&self, key: &[u8], value: &[u8]) -> bool {
        let (shard, key) = self.locate_shard(key);
        let mut writer = shard.lock_for_write();
        let has_capacity = !writer
            .get_table_writer(EntryClass::Link)
            .is_full_for(key, value);
        if has_capacity {
            writer.insert(key, value, EntryClass::Link);
        }
        has_capacity
    }

    /// Removes `key`, of either class.
    pub fn remove(&self, key: &[u8]) {
        let (shard, key) = self.locate_shard(key);
        shard.lock_for_write().remove(key);
    }

    /// Removes all entries. The memory is retained for reuse.
    pub fn clear(&self) {
        for shard in &self.shards {
            shard.lock_for_write().clear();
        }
    }

    /// Sums the usage of all shards, locking one at a time.
    pub fn get_usage(&self) -> CacheUsage {
        let mut usage = CacheUsage {
            capacity_bytes: self.capacity_bytes,
            ..CacheUsage::default()
        };
        for shard in &self.shards {
            shard.add_usage_to(&mut usage);
        }
        usage
    }

    #[inline]
    fn locate_shard<'a>(&self, bytes: &'a [u8]) -> (&Shard, HashedKey<'a>) {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(bytes);
        let hash = hasher.finish();
        let shard = &self.shards[reduce_hash((hash >> 32) as u32, self.shards.len())];
        let tag = hash as u32 | 1;
        (shard, HashedKey { bytes, tag })
    }
}

/// A per-thread handle for reading a [`Cache`].
pub struct CacheReader {
    cache: Arc<Cache>,
    /// A value is copied here, and returned only after the sequence lock has ruled out a torn read.
    value_buffer: Box<[u8]>,
}

impl CacheReader {
    /// Makes the only allocation that reading needs.
    pub fn new(cache: Arc<Cache>) -> Self {
        let value_buffer = vec![0; MAX_VALUE_BYTES].into();
        Self {
            cache,
            value_buffer,
        }
    }

    #[inline]
    pub fn create_prefetcher(&self) -> Prefetcher<'_> {
        Prefetcher {
            cache: &self.cache,
            pending: [None; PREFETCH_BATCH_SIZE],
            pending_count: 0,
        }
    }

    /// A copy of the key's value, of either class.
    #[inline]
    pub fn get(&mut self, key: &[u8]) -> Option<&[u8]> {
        self.read_value(key, &[EntryClass::Link, EntryClass::Negative])
    }

    /// Like [`Self::get`], but skips the negative table, which saves a memory access on a miss.
    #[inline]
    pub fn get_link(&mut self, key: &[u8]) -> Option<&[u8]> {
        self.read_value(key, &[EntryClass::Link])
    }

    #[inline]
    fn read_value(&mut self, key: &[u8], classes: &[EntryClass]) -> Option<&[u8]> {
        let (shard, key) = self.cache.locate_shard(key);
        let len = shard.read_value(key, classes, &mut self.value_buffer)?;
        Some(&self.value_buffer[..len])
    }
}

/// Prefetches links into the CPU cache, the last batch on drop. It does not modify the cache.
///
/// A read makes two dependent memory accesses: the index slot, then the record. This issues each
/// step for many keys, so that their latencies overlap.
pub struct Prefetcher<'a> {
    cache: &'a Cache,
    /// The tables and tags whose index slots are being prefetched.
    pending: [Option<(&'a Table, u32)>; PREFETCH_BATCH_SIZE],
    pending_count: usize,
}

impl Prefetcher<'_> {
    #[inline]
    pub fn add_key(&mut self, key: &[u8]) {
        if self.pending_count == PREFETCH_BATCH_SIZE {
            self.prefetch_records();
        }
        let (shard, HashedKey { tag, .. }) = self.cache.locate_shard(key);
        let link_table = shard.get_table(EntryClass::Link);
        link_table.prefetch_slot(tag);
        self.pending[self.pending_count] = Some((link_table, tag));
        self.pending_count += 1;
    }

    fn prefetch_records(&mut self) {
        let pending_count = std::mem::take(&mut self.pending_count);
        for (table, tag) in self.pending[..pending_count].iter().flatten() {
            table.prefetch_record(*tag);
        }
    }
}

impl Drop for Prefetcher<'_> {
    fn drop(&mut self) {
        self.prefetch_records();
    }
}

/// Maps `hash` uniformly onto `0..len`, preserving order and without a division.
#[inline]
fn reduce_hash(hash: u32, len: usize) -> usize {
    ((u64::from(hash) * len as u64) >> 32) as usize
}
