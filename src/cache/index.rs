//! A hash index from a key's tag to its record's offset: open addressing with linear probing.
//!
//! A slot contains the full tag, so resizing and removal never read a record, and a lookup almost
//! never reads a wrong one. Only the holder of the shard's lock modifies the index, except for use
//! counts. Readers may observe a partial update, which yields a wrong result but no panic.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::mmap::WordArray;
use super::reduce_hash;

const INITIAL_SLOT_COUNT: usize = 64;
/// The number of eviction sweeps that a frequently used record survives without another use.
const MAX_USE_COUNT: u64 = 3;

/// A tag (32 bits), the record's offset in words (30) and a use count (2). Zero means empty.
#[derive(Clone, Copy)]
pub struct Slot(u64);

impl Slot {
    pub fn new(tag: u32, record_offset: usize, use_count: u64) -> Self {
        Self(u64::from(tag) << 32 | (record_offset as u64) << 2 | use_count)
    }

    #[inline]
    pub fn record_offset(self) -> usize {
        (self.0 as u32 >> 2) as usize
    }

    #[inline]
    pub fn use_count(self) -> u64 {
        self.0 & MAX_USE_COUNT
    }

    #[inline]
    fn tag(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline]
    fn is_empty(self) -> bool {
        self.0 == 0
    }
}

pub struct HashIndex {
    /// The number of words currently used as slots. At least a quarter of the slots are empty.
    slot_count: AtomicUsize,
    words: WordArray,
}

impl HashIndex {
    pub fn new(words: WordArray) -> Self {
        let slot_count = AtomicUsize::new(0);
        Self { slot_count, words }
    }

    #[inline]
    pub fn slot_count(&self) -> usize {
        self.slot_count.load(Relaxed)
    }

    /// The maximum number of entries when the index is fully grown.
    pub fn max_entries(&self) -> usize {
        max_entries_for(self.words.len())
    }

    /// Returns the first slot with `tag` that satisfies `predicate`, and its position.
    #[inline]
    pub fn find_slot(&self, tag: u32, predicate: impl Fn(Slot) -> bool) -> Option<(usize, Slot)> {
        let slot_count = self.slot_count();
        let mut position = reduce_hash(tag, slot_count);
        for _ in 0..slot_count {
            let slot = self.get_slot(position);
            if slot.tag() == tag && predicate(slot) {
                return Some((position, slot));
            }
            if slot.is_empty() {
                break;
            }
            position = next_position(position, slot_count);
        }
        None
    }

    /// Prefetches the slot at which the probe for `tag` begins.
    #[inline]
    pub fn prefetch_slot(&self, tag: u32) {
        self.words
            .prefetch_word(reduce_hash(tag, self.slot_count()));
    }

    /// Increments the use count. Lock-free: does nothing if the slot no longer equals `observed`.
    #[inline]
    pub fn record_use(&self, position: usize, observed: Slot) {
        if observed.use_count() < MAX_USE_COUNT {
            let word = self.words.get_word(position);
            let _ = word.compare_exchange_weak(observed.0, observed.0 + 1, Relaxed, Relaxed);
        }
    }

    /// Inserts `slot`. `entry_count` is the current number of entries, and must be less than
    /// [`Self::max_entries`].
    pub fn insert(&self, slot: Slot, entry_count: usize) {
        if entry_count >= max_entries_for(self.slot_count()) {
            self.grow_slots();
        }
        self.insert_without_growing(slot);
    }

    pub fn set_slot(&self, position: usize, slot: Slot) {
        self.words.get_word(position).store(slot.0, Relaxed);
    }

    /// Backward-shift deletion: empties a slot, and moves later slots that a probe would no longer
    /// reach.
    pub fn remove(&self, mut vacant_position: usize) {
        let slot_count = self.slot_count();
        let mut position = vacant_position;
        loop {
            position = next_position(position, slot_count);
            let slot = self.get_slot(position);
            if slot.is_empty() {
                return self.set_slot(vacant_position, slot);
            }
            // Wrapping keeps the order of distances around the table's end.
            let ideal_position = reduce_hash(slot.tag(), slot_count);
            if position.wrapping_sub(ideal_position) >= position.wrapping_sub(vacant_position) {
                self.set_slot(vacant_position, slot);
                vacant_position = position;
            }
        }
    }

    pub fn clear(&self) {
        self.slot_count.store(0, Relaxed);
    }

    /// Grows by a third, which wastes less memory than doubling. Ideal positions keep their order,
    /// so reads and writes are sequential.
    #[cold]
    fn grow_slots(&self) {
        let previous_slot_count = self.slot_count();
        let mut occupied_slots = vec![Slot(0); previous_slot_count];
        let mut entry_count = 0;
        for position in 0..previous_slot_count {
            // Copying every slot and counting only the occupied ones avoids an unpredictable
            // branch.
            occupied_slots[entry_count] = self.get_slot(position);
            entry_count += usize::from(!occupied_slots[entry_count].is_empty());
        }
        let slot_count = (previous_slot_count + previous_slot_count / 3)
            .max(INITIAL_SLOT_COUNT)
            .min(self.words.len());
        self.slot_count.store(slot_count, Relaxed);
        (0..slot_count).for_each(|position| self.set_slot(position, Slot(0)));
        occupied_slots[..entry_count]
            .iter()
            .for_each(|&slot| self.insert_without_growing(slot));
    }

    fn insert_without_growing(&self, slot: Slot) {
        let slot_count = self.slot_count();
        let mut position = reduce_hash(slot.tag(), slot_count);
        while !self.get_slot(position).is_empty() {
            position = next_position(position, slot_count);
        }
        self.set_slot(position, slot);
    }

    #[inline]
    fn get_slot(&self, position: usize) -> Slot {
        Slot(self.words.get_word(position).load(Relaxed))
    }
}

fn max_entries_for(slot_count: usize) -> usize {
    slot_count / 4 * 3
}

#[inline]
fn next_position(position: usize, slot_count: usize) -> usize {
    if position + 1 == slot_count {
        0
    } else {
        position + 1
    }
}
