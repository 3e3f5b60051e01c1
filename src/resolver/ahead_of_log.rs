//! Tracks cached links that were read at a log position that this node has not applied yet.
//!
//! A nested alias that takes precedence over such a link may already exist without being in this
//! node's Bloom filter.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Acquire, Release};

/// Keys share slots by hash. A collision can only keep a link in the set for longer.
const SLOT_COUNT: usize = 256;

/// Readers take no lock. Writers must be serialized by the caller.
pub(super) struct AheadOfLogSet {
    applied_position: AtomicI64,
    /// The maximum of `positions`, which lets most readers skip hashing.
    max_position: AtomicI64,
    positions: [AtomicI64; SLOT_COUNT],
}

impl AheadOfLogSet {
    pub fn new() -> Self {
        Self {
            applied_position: AtomicI64::new(0),
            max_position: AtomicI64::new(0),
            positions: [const { AtomicI64::new(0) }; SLOT_COUNT],
        }
    }

    #[inline]
    pub fn may_contain(&self, compute_hash: impl FnOnce() -> u64) -> bool {
        let applied_position = self.applied_position.load(Acquire);
        self.max_position.load(Acquire) > applied_position
            && self.get_slot(compute_hash()).load(Acquire) > applied_position
    }

    pub fn insert(&self, hash: u64, position: i64) {
        self.get_slot(hash).fetch_max(position, Release);
        self.max_position.fetch_max(position, Release);
    }

    pub fn set_applied_position(&self, applied_position: i64) {
        self.applied_position.store(applied_position, Release);
    }

    /// Call this after clearing the cache.
    pub fn reset(&self, applied_position: i64) {
        for position in self.positions.iter().chain([&self.max_position]) {
            position.store(0, Release);
        }
        self.set_applied_position(applied_position);
    }

    #[inline]
    fn get_slot(&self, hash: u64) -> &AtomicI64 {
        &self.positions[hash as usize % SLOT_COUNT]
    }
}
