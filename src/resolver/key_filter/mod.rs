//! Rules out link keys without a lookup.
//!
//! **Once loaded, the filter contains every key that was committed up to the applied position of
//! the change log.** It can lag behind the database by one poll, so a 404 also needs a
//! [read barrier](super::read_barrier). Block-generated codes take no space: see
//! [`GeneratedCodes`]. All other keys are in a Bloom filter, from which nothing is removed. A false
//! positive costs a lookup, never a wrong response.

mod generated_codes;
mod key_set;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::generated_codes::GeneratedCodes;
use self::key_set::KeySet;
use crate::metrics::Metrics;
use crate::runtime::{self, threads};
use crate::store::{self, QueryTimeout, Store};

const KEYS_PER_READ: i64 = 20_000;
const LOAD_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// After a load, the next one waits for this multiple of its duration. This
/// bounds the scans during a large import.
const LOAD_BACKOFF_FACTOR: u32 = 10;

pub struct KeyFilter {
    store: Arc<Store>,
    state: Mutex<FilterState>,
    /// Incremented whenever readers must take a new snapshot of `state`.
    version: AtomicU64,
}

#[derive(Default)]
struct FilterState {
    generated_codes: Arc<GeneratedCodes>,
    /// `None` until all keys have been loaded, at startup and after a gap in the change log.
    keys: Option<Arc<KeySet>>,
    /// The set that a running scan fills. It also receives the keys from the change log.
    loading_keys: Option<Arc<KeySet>>,
}

impl KeyFilter {
    pub(super) fn new(store: Arc<Store>) -> Self {
        let (state, version) = Default::default();
        Self {
            store,
            state,
            version,
        }
    }

    pub(super) fn insert_key(&self, key: &str) {
        let state = self.state.lock();
        if !state.generated_codes.contains_key(key) {
            for keys in state.keys.iter().chain(&state.loading_keys) {
                keys.insert_change(key);
            }
        }
    }

    /// Rules nothing out until all keys have been loaded again.
    pub(super) fn discard_keys(&self) {
        let state = &mut *self.state.lock();
        (state.keys, state.loading_keys) = (None, None);
        self.version.fetch_add(1, Release);
    }

    /// Like [`Self::discard_keys`], and the next refresh reads all code ranges.
    pub(super) fn reset(&self) {
        // One lock, so that no scan starts with the old `generated_codes` and omits their keys.
        let state = &mut *self.state.lock();
        *state = FilterState {
            generated_codes: Arc::new(state.generated_codes.retire_reservations()),
            ..FilterState::default()
        };
        self.version.fetch_add(1, Release);
    }

    /// Reads the code ranges that were reserved since the last call. Calls must not overlap.
    pub(super) fn refresh_generated_codes(&self) -> store::Result<()> {
        let known_codes = Arc::clone(&self.state.lock().generated_codes);
        let reservations = self.store.read(QueryTimeout::Interactive, |db| {
            db.read_code_reservations(known_codes.next_id())
        })?;
        self.state.lock().generated_codes = Arc::new(known_codes.extend(reservations));
        self.version.fetch_add(1, Release);
        Ok(())
    }

    /// Spawns the thread that loads the filter, and loads a larger one when it is full.
    pub fn spawn_loader(self: &Arc<Self>, metrics: Metrics) {
        let filter = Arc::clone(self);
        let (mut next_load_at, mut was_failing) = (Instant::now(), false);
        runtime::spawn_periodic(threads::KEY_FILTER_LOADER, LOAD_CHECK_INTERVAL, move || {
            let keys = filter.state.lock().keys.clone();
            let (key_count, size_bytes) =
                (keys.as_ref()).map_or((0, 0), |keys| (keys.key_count(), keys.size_bytes()));
            metrics.key_filter_keys.set(key_count as i64);
            metrics.key_filter_bytes.set(size_bytes as i64);
            let started_at = Instant::now();
            if keys.is_some_and(|keys| !keys.is_full()) || started_at < next_load_at {
                return;
            }
            let result = filter.load_keys(key_count);
            match &result {
                // The scan has counted the keys, so the next set will have the right size.
                Ok(keys) if keys.is_full() => {}
                Ok(_) => next_load_at = Instant::now() + LOAD_BACKOFF_FACTOR * started_at.elapsed(),
                Err(error) if !was_failing => tracing::warn!("cannot load the key filter: {error}"),
                Err(_) => {}
            }
            was_failing = result.is_err();
        });
    }

    /// A key that is committed during the scan arrives through the change log.
    fn load_keys(&self, expected_key_count: usize) -> store::Result<Arc<KeySet>> {
        let keys = Arc::new(KeySet::with_capacity(expected_key_count));
        self.state.lock().loading_keys = Some(Arc::clone(&keys));
        for is_case_folded in [false, true] {
            let mut cursor = Some(String::new());
            while let Some(after_key) = cursor {
                let generated_codes = Arc::clone(&self.state.lock().generated_codes);
                cursor = self.store.read(QueryTimeout::Background, |db| {
                    db.scan_keys(is_case_folded, &after_key, KEYS_PER_READ, |key| {
                        if !generated_codes.contains_key(key) {
                            keys.insert_new(key);
                        }
                    })
                })?;
            }
        }
        let mut state = self.state.lock();
        // If the keys were discarded during the scan, a later check starts again.
        if let Some(loaded_keys) = state.loading_keys.take() {
            state.keys = Some(loaded_keys);
            self.version.fetch_add(1, Release);
        }
        Ok(keys)
    }
}

/// One event loop's lock-free access to the [`KeyFilter`].
pub struct KeyFilterReader {
    filter: Arc<KeyFilter>,
    version: u64,
    snapshot: KeyFilterSnapshot,
}

/// Sees later insertions, but not a later load or reservation.
#[derive(Default)]
pub struct KeyFilterSnapshot {
    generated_codes: Arc<GeneratedCodes>,
    keys: Option<Arc<KeySet>>,
}

impl KeyFilterReader {
    pub fn new(filter: Arc<KeyFilter>) -> Self {
        let (version, snapshot) = Default::default();
        Self {
            filter,
            version,
            snapshot,
        }
    }

    #[inline]
    pub fn get_snapshot(&mut self) -> &KeyFilterSnapshot {
        let version = self.filter.version.load(Acquire);
        if version != self.version {
            self.refresh_snapshot(version);
        }
        &self.snapshot
    }

    #[cold]
    fn refresh_snapshot(&mut self, version: u64) {
        let state = self.filter.state.lock();
        self.version = version;
        self.snapshot.keys.clone_from(&state.keys);
        self.snapshot.generated_codes = Arc::clone(&state.generated_codes);
    }
}

impl KeyFilterSnapshot {
    /// For a nested key, check [`Self::may_contain_nested`] too: together they have the intended
    /// false positive rate.
    pub fn may_contain_key(&self, key: &str) -> bool {
        (self.keys.as_ref()).is_none_or(|keys| keys.may_contain_key(key))
            || self.generated_codes.contains_key(key)
    }

    /// Whether `text` may be a nested code, or the first segment and slash of one, on any domain and
    /// in any letter case. Non-ASCII `text` must already be case-folded.
    #[inline]
    pub fn may_contain_nested(&self, text: &str) -> bool {
        (self.keys.as_ref()).is_none_or(|keys| keys.may_contain_nested(text))
    }

    /// Prefetches the word that [`Self::may_contain_nested`] reads into the CPU cache.
    #[inline]
    pub fn prefetch_nested(&self, text: &[u8]) {
        if let Some(keys) = &self.keys {
            keys.prefetch_nested(text);
        }
    }
}
