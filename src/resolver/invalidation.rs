//! Cache admission and invalidation. Every insert into the LRU goes through this module.
//!
//! **A record is cached, or passed to a waiting request, only if its key has not changed since the
//! log position at which it was read.** Changes are applied under the same lock, so a stale record
//! is either rejected here or evicted afterwards, and a cache hit needs no validation. That one
//! check covers the cache-aside race, a writer that crashed before updating Redis, and a Redis that
//! was restored to older data.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use parking_lot::{Mutex, MutexGuard};

use super::ahead_of_log::AheadOfLogSet;
use super::key_filter::KeyFilter;
use crate::cache::{Cache, EntryClass};
use crate::change_log::{LogEvent, Subscriber};
use crate::model::{CacheRecord, LogPosition, is_nested};
use crate::store::{self, Change, Store};

/// Above this many tracked changes (about 70 MB), the history is discarded and every record read at
/// an earlier position is rejected.
const MAX_TRACKED_KEYS: usize = 3_000_000;

pub struct CacheInvalidator {
    /// Each key is added here before its change becomes visible in the LRU.
    pub key_filter: Arc<KeyFilter>,
    ahead_of_log: AheadOfLogSet,
    cache: Arc<Cache>,
    hasher: RandomState,
    history: Mutex<ChangeHistory>,
}

/// Keys are tracked by hash. A collision can only make a fresh record appear stale.
#[derive(Default)]
struct ChangeHistory {
    /// The position up to which the log has been applied.
    applied: LogPosition,
    /// Every change after this position and up to `applied` is in `changed_keys`.
    min_position: i64,
    changed_keys: HashMap<u64, i64>,
    /// Positions beyond `applied` at which a key was written by this node, or read by any node. No
    /// older record may replace such a record, so it can be used without waiting for the log.
    ahead_keys: HashMap<u64, i64>,
    /// The highest position ever added to `ahead_keys`. If the log ends before it, the database was
    /// rolled back.
    max_position: i64,
}

/// Blocks the application of log entries until it is dropped.
pub struct AdmissionGuard<'a> {
    invalidator: &'a CacheInvalidator,
    history: MutexGuard<'a, ChangeHistory>,
}

impl CacheInvalidator {
    pub fn new(cache: Arc<Cache>, store: Arc<Store>) -> Self {
        Self {
            key_filter: Arc::new(KeyFilter::new(store)),
            ahead_of_log: AheadOfLogSet::new(),
            cache,
            hasher: RandomState::default(),
            history: Mutex::default(),
        }
    }

    pub fn get_applied_position(&self) -> LogPosition {
        self.history.lock().applied
    }

    /// Whether the link under `key` may have been read at a later position than
    /// [`Self::key_filter`] reflects.
    #[inline]
    pub(super) fn is_ahead_of_log(&self, key: &str) -> bool {
        self.ahead_of_log.may_contain(|| self.hasher.hash_one(key))
    }

    pub(super) fn lock_admission(&self) -> AdmissionGuard<'_> {
        AdmissionGuard {
            invalidator: self,
            history: self.history.lock(),
        }
    }
}

impl AdmissionGuard<'_> {
    /// Caches `record` if it is fresh. Returns whether it is fresh.
    pub fn admit_record(
        &mut self,
        key: &str,
        log_position: LogPosition,
        record: &[u8],
        class: EntryClass,
    ) -> bool {
        let is_fresh = self.validate_position(key, log_position);
        if is_fresh {
            if class == EntryClass::Link {
                self.track_link(key, log_position, record);
            }
            self.invalidator.cache.insert(key.as_bytes(), record, class);
        }
        is_fresh
    }

    /// Caches `record` if it is fresh and fits without eviction. Returns false once the cache is
    /// full.
    pub fn admit_without_eviction(
        &mut self,
        key: &str,
        log_position: LogPosition,
        record: &[u8],
    ) -> bool {
        if !self.validate_position(key, log_position) {
            return true;
        }
        self.track_link(key, log_position, record);
        self.invalidator
            .cache
            .insert_without_eviction(key.as_bytes(), record)
    }

    /// Applies a change that this node committed, before it is read from the log.
    pub fn invalidate_key(&mut self, key: &str, log_position: LogPosition) {
        self.validate_position(key, log_position);
        self.invalidator.key_filter.insert_key(key);
        self.invalidator.cache.remove(key.as_bytes());
    }

    fn track_link(&self, key: &str, log_position: LogPosition, record: &[u8]) {
        let CacheInvalidator {
            key_filter,
            ahead_of_log,
            hasher,
            ..
        } = self.invalidator;
        if log_position.position <= self.history.applied.position {
            return;
        }
        key_filter.insert_key(key);
        // A nested code can only be shadowed by a link that is itself nested or forwards paths.
        if is_nested(key)
            || CacheRecord::decode(record).is_some_and(|decoded| decoded.forwards_path())
        {
            ahead_of_log.insert(hasher.hash_one(key), log_position.position);
        }
    }

    fn validate_position(&mut self, key: &str, log_position: LogPosition) -> bool {
        let history = &mut *self.history;
        let hash = self.invalidator.hasher.hash_one(key);
        let is_newer = |position: Option<&i64>| {
            position.is_some_and(|&position| position > log_position.position)
        };
        if log_position.epoch != history.applied.epoch
            || log_position.position < history.min_position
            || is_newer(history.changed_keys.get(&hash))
            || is_newer(history.ahead_keys.get(&hash))
        {
            return false;
        }
        if log_position.position > history.applied.position {
            history.max_position = history.max_position.max(log_position.position);
            // Only a node that is disconnected from the database gets this far ahead.
            if history.ahead_keys.len() >= MAX_TRACKED_KEYS {
                history.min_position = history
                    .ahead_keys
                    .drain()
                    .map(|(_, position)| position)
                    .fold(log_position.position, i64::max);
                return log_position.position == history.min_position;
            }
            history.ahead_keys.insert(hash, log_position.position);
        }
        true
    }
}

impl Subscriber for CacheInvalidator {
    fn handle_event(&self, event: LogEvent) -> store::Result<()> {
        match event {
            LogEvent::Reset { epoch, position } => {
                let history = &mut *self.history.lock();
                if history.applied.epoch != epoch {
                    *history = ChangeHistory::default();
                }
                history.applied = LogPosition { epoch, position };
                history.raise_min_position(position);
                self.key_filter.reset();
                self.cache.clear();
                self.ahead_of_log.reset(position);
            }
            LogEvent::IdsAllocated => self.key_filter.refresh_generated_codes()?,
            LogEvent::Pruned { position } => self.history.lock().raise_min_position(position),
            LogEvent::Entries(entries) => {
                for entry in entries {
                    self.apply_entry(entry);
                }
                let history = &mut *self.history.lock();
                history
                    .ahead_keys
                    .retain(|_, position| *position > history.applied.position);
                history.ahead_keys.shrink_to(1024);
            }
        }
        Ok(())
    }

    fn max_observed_position(&self) -> Option<LogPosition> {
        let history = self.history.lock();
        Some(LogPosition {
            position: history.max_position,
            ..history.applied
        })
    }
}

impl CacheInvalidator {
    fn apply_entry(&self, entry: &store::LogEntry) {
        let history = &mut *self.history.lock();
        for change in entry.changes() {
            if change == Change::UnloggedKeys {
                self.key_filter.discard_keys();
            }
            let Change::Link(key) = change else { continue };
            history
                .changed_keys
                .insert(self.hasher.hash_one(key), entry.position);
            self.key_filter.insert_key(key);
            self.cache.remove(key.as_bytes());
        }
        history.applied.position = entry.position;
        self.ahead_of_log.set_applied_position(entry.position);
        if history.changed_keys.len() > MAX_TRACKED_KEYS {
            history.raise_min_position(entry.position);
        }
    }
}

impl ChangeHistory {
    fn raise_min_position(&mut self, position: i64) {
        self.min_position = self.min_position.max(position);
        self.changed_keys
            .retain(|_, changed_position| *changed_position > position);
        self.changed_keys.shrink_to(2 * self.changed_keys.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::CacheReader;
    use crate::store::LogEntry;

    struct TestNode(CacheInvalidator, CacheReader);

    impl TestNode {
        fn at_position(position: i64) -> Self {
            let cache = Arc::new(Cache::new(1 << 20));
            let unopened_store = Store::new(store::DatabaseLocation::Sqlite("".into()));
            let node = Self(
                CacheInvalidator::new(Arc::clone(&cache), Arc::new(unopened_store)),
                CacheReader::new(cache),
            );
            node.0
                .handle_event(LogEvent::Reset { epoch: 1, position })
                .unwrap();
            node
        }

        fn admit_record(&self, position: i64, record: &str) -> bool {
            self.0.lock_admission().admit_record(
                "a",
                LogPosition { epoch: 1, position },
                record.as_bytes(),
                EntryClass::Link,
            )
        }

        fn apply_change(&self, position: i64, key: &str) {
            self.0
                .handle_event(LogEvent::Entries(&[LogEntry::for_test(position, key)]))
                .unwrap();
        }

        fn get_cached(&mut self) -> Option<String> {
            self.1
                .get(b"a")
                .map(|record| String::from_utf8_lossy(record).into_owned())
        }
    }

    #[test]
    fn record_read_before_change_is_evicted_or_rejected() {
        let mut node = TestNode::at_position(5);
        assert!(node.admit_record(5, "old"));
        node.apply_change(6, "b");
        assert_eq!(node.get_cached().as_deref(), Some("old"));
        node.apply_change(7, "a");
        assert_eq!(node.get_cached(), None);
        assert!(!node.admit_record(6, "old"));
        assert!(node.admit_record(7, "new"));
    }

    #[test]
    fn record_ahead_of_log_is_not_replaced_by_older_record() {
        let mut node = TestNode::at_position(5);
        assert!(node.admit_record(8, "new"));
        assert!(!node.admit_record(5, "old"));
        node.apply_change(6, "b");
        assert!(!node.admit_record(6, "old"));
        assert_eq!(node.get_cached().as_deref(), Some("new"));
    }

    #[test]
    fn local_change_invalidates_before_log_entry_is_applied() {
        let mut node = TestNode::at_position(5);
        assert!(node.admit_record(5, "old"));
        node.0.lock_admission().invalidate_key(
            "a",
            LogPosition {
                epoch: 1,
                position: 6,
            },
        );
        assert_eq!(node.get_cached(), None);
        assert!(!node.admit_record(5, "old"));
    }

    #[test]
    fn records_older_than_history_or_epoch_are_rejected() {
        let mut node = TestNode::at_position(5);
        assert!(!node.admit_record(4, "old"));
        node.apply_change(6, "a");
        node.0
            .handle_event(LogEvent::Pruned { position: 6 })
            .unwrap();
        assert!(!node.admit_record(5, "old"));
        assert!(node.admit_record(6, "new"));
        node.0
            .handle_event(LogEvent::Reset {
                epoch: 2,
                position: 0,
            })
            .unwrap();
        assert_eq!(node.get_cached(), None);
        assert!(!node.admit_record(6, "new"));
    }
}
