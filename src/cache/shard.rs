//! Two tables behind a lock for writers and a version for readers (a sequence lock).
//!
//! The version is odd during a write. A reader copies the value, and keeps the copy if the version
//! was even and is unchanged. All its reads are atomic, so a race only costs a retry.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::table::{Table, TableState, TableWriter};
use super::{CacheUsage, EntryClass, HashedKey};

/// After this many attempts a reader takes the lock, so that continuous writes cannot starve it.
const MAX_LOCK_FREE_ATTEMPTS: usize = 16;

/// The field order puts everything that a hit reads first. Both arrays are indexed by
/// [`EntryClass`].
#[repr(C)]
pub struct Shard {
    version: AtomicU64,
    tables: [Table; 2],
    table_states: CachePadded<Mutex<[TableState; 2]>>,
}

impl Shard {
    pub fn new((links, negative): (Table, Table)) -> Self {
        Self {
            version: AtomicU64::new(0),
            tables: [links, negative],
            table_states: CachePadded::default(),
        }
    }

    /// Copies the value of `key` to the front of `destination`, and returns its length.
    pub fn read_value(
        &self,
        key: HashedKey,
        classes: &[EntryClass],
        destination: &mut [u8],
    ) -> Option<usize> {
        let mut attempt_count = 0;
        loop {
            let _lock = (attempt_count >= MAX_LOCK_FREE_ATTEMPTS).then(|| self.table_states.lock());
            let version = self.version.load(Acquire);
            if version.is_multiple_of(2) {
                let value_len = (classes.iter())
                    .find_map(|&class| self.get_table(class).read_value(key, destination));
                fence(Acquire);
                if self.version.load(Relaxed) == version {
                    return value_len;
                }
            }
            attempt_count += 1;
            std::hint::spin_loop();
        }
    }

    /// Not protected by the sequence lock, so other modules may use it only for prefetching.
    #[inline]
    pub fn get_table(&self, class: EntryClass) -> &Table {
        &self.tables[class as usize]
    }

    pub fn lock_for_write(&self) -> ShardWriter<'_> {
        let table_states = self.table_states.lock();
        self.version.store(self.version.load(Relaxed) + 1, Relaxed);
        // A reader that observes any of the following writes also observes the new version.
        fence(Release);
        ShardWriter {
            shard: self,
            table_states,
        }
    }

    pub fn add_usage_to(&self, usage: &mut CacheUsage) {
        let [links, negative] = &*self.table_states.lock();
        usage.link_count += links.entry_count;
        usage.negative_count += negative.entry_count;
        usage.used_bytes +=
            self.tables[0].get_used_bytes(links) + self.tables[1].get_used_bytes(negative);
        usage.eviction_count += links.eviction_count;
    }
}

/// A locked shard. Readers see all of its changes at once, when it is dropped.
pub struct ShardWriter<'a> {
    shard: &'a Shard,
    table_states: MutexGuard<'a, [TableState; 2]>,
}

impl ShardWriter<'_> {
    pub fn insert(&mut self, key: HashedKey, value: &[u8], class: EntryClass) {
        self.remove(key);
        self.get_table_writer(class).insert(key, value);
    }

    pub fn remove(&mut self, key: HashedKey) {
        self.get_table_writer(EntryClass::Link).remove(key);
        self.get_table_writer(EntryClass::Negative).remove(key);
    }

    pub fn clear(&mut self) {
        self.get_table_writer(EntryClass::Link).clear();
        self.get_table_writer(EntryClass::Negative).clear();
    }

    pub fn get_table_writer(&mut self, class: EntryClass) -> TableWriter<'_> {
        TableWriter {
            table: &self.shard.tables[class as usize],
            state: &mut self.table_states[class as usize],
        }
    }
}

impl Drop for ShardWriter<'_> {
    fn drop(&mut self) {
        let version = &self.shard.version;
        version.store(version.load(Relaxed) + 1, Release);
    }
}
