//! The entries of one class in one shard: an index, an arena, and the CLOCK eviction policy.
//!
//! ```text
//!  0         write_offset  clock_hand        end_offset      arena.len()
//!  │ swept records │    gap     │ records to sweep │     unused     │
//! ```
//!
//! A new record is written into the gap, or else at the end. If neither is possible, the clock hand
//! advances. It drops dead and unused records, which widens the gap, and moves the others across
//! the gap, decrementing their use counts. At the end it wraps to the front. While the table has
//! spare capacity the hand drops only dead records, so memory usage is proportional to the number
//! of entries, not of updates.

use super::HashedKey;
use super::arena::{Arena, RecordHeader};
use super::index::{HashIndex, Slot};
use super::mmap::{WORD_BYTES, WordArray};

/// The number of records that an insert may move, plus one per eight words of the new record,
/// before it evicts regardless of use count. This bounds how long it holds the shard's lock.
const MAX_MOVES_PER_INSERT: usize = 128;
/// The arena is compacted instead of extended once its dead space exceeds 1/8 of its live words.
const MAX_WASTE_DIVISOR: usize = 8;

/// The part of a table that lock-free readers access.
pub struct Table {
    index: HashIndex,
    arena: Arena,
}

/// The part of a table that is protected by the shard's lock. Offsets and lengths are in words.
#[derive(Default)]
pub struct TableState {
    write_offset: usize,
    clock_hand: usize,
    end_offset: usize,
    live_words: usize,
    pub entry_count: usize,
    pub eviction_count: u64,
}

impl Table {
    /// Allocates `table_count` tables of `bytes` each, of which `bytes / index_divisor` are for the
    /// index.
    pub fn allocate_tables(
        table_count: usize,
        bytes: usize,
        index_divisor: usize,
    ) -> impl Iterator<Item = Self> {
        let index_bytes = bytes / index_divisor;
        let indexes = WordArray::allocate_interleaved(table_count, index_bytes).map(HashIndex::new);
        let arenas = WordArray::allocate_interleaved(table_count, bytes - index_bytes).map(Arena);
        indexes
            .zip(arenas)
            .map(|(index, arena)| Self { index, arena })
    }

    /// Copies the value of `key` to the front of `destination`, increments its use count, and
    /// returns its length.
    #[inline]
    pub fn read_value(&self, key: HashedKey, destination: &mut [u8]) -> Option<usize> {
        let (position, slot) = self.find_slot(key)?;
        let len = self
            .arena
            .copy_value(slot.record_offset(), key.bytes, destination);
        self.index.record_use(position, slot);
        len
    }

    #[inline]
    pub fn prefetch_slot(&self, tag: u32) {
        self.index.prefetch_slot(tag);
    }

    #[inline]
    pub fn prefetch_record(&self, tag: u32) {
        if let Some((_, slot)) = self.index.find_slot(tag, |_| true) {
            self.arena.prefetch_record(slot.record_offset());
        }
    }

    pub fn get_used_bytes(&self, state: &TableState) -> usize {
        (self.index.slot_count() + state.live_words) * WORD_BYTES
    }

    #[inline]
    fn find_slot(&self, key: HashedKey) -> Option<(usize, Slot)> {
        let has_key = |slot: Slot| self.arena.has_key(slot.record_offset(), key.bytes);
        self.index.find_slot(key.tag, has_key)
    }
}

/// A table under its shard's lock.
pub struct TableWriter<'a> {
    pub table: &'a Table,
    pub state: &'a mut TableState,
}

impl TableWriter<'_> {
    /// Inserts `key`, which must not be in the table. Does nothing if the record is too large.
    pub fn insert(&mut self, key: HashedKey, value: &[u8]) {
        let Some(header) = self.build_header(key, value) else {
            return;
        };
        let start = self.allocate_record(header.word_count());
        self.table
            .arena
            .write_record(start, header, key.bytes, value);
        let slot = Slot::new(key.tag, start, 0);
        self.table.index.insert(slot, self.state.entry_count);
        self.state.entry_count += 1;
        self.state.live_words += header.word_count();
    }

    /// Whether adding this record might evict another.
    pub fn is_full_for(&self, key: HashedKey, value: &[u8]) -> bool {
        self.build_header(key, value).is_some_and(|header| {
            let word_count = header.word_count();
            self.is_index_full() || !(self.fits_in_gap(word_count) || self.fits_at_end(word_count))
        })
    }

    pub fn remove(&mut self, key: HashedKey) {
        if let Some((position, slot)) = self.table.find_slot(key) {
            self.remove_slot(position, slot);
        }
    }

    pub fn clear(&mut self) {
        self.table.index.clear();
        *self.state = TableState {
            eviction_count: self.state.eviction_count,
            ..TableState::default()
        };
    }

    /// Returns `None` if the record is too large for this table.
    fn build_header(&self, key: HashedKey, value: &[u8]) -> Option<RecordHeader> {
        let Table { index, arena } = self.table;
        RecordHeader::new(key, value)
            .filter(|header| header.word_count() <= arena.len() / 2 && index.max_entries() > 0)
    }

    /// Allocates `word_count` words in the arena, and ensures that the index has capacity for one
    /// more entry.
    fn allocate_record(&mut self, word_count: usize) -> usize {
        let mut remaining_moves = MAX_MOVES_PER_INSERT + word_count / 8;
        loop {
            let TableState {
                write_offset,
                end_offset,
                ..
            } = *self.state;
            let live_words = self.state.live_words;
            let max_end_offset = live_words + live_words / MAX_WASTE_DIVISOR;
            let index_has_capacity = !self.is_index_full();
            let can_extend = index_has_capacity && self.fits_at_end(word_count);
            if index_has_capacity && self.fits_in_gap(word_count) {
                self.state.write_offset += word_count;
                return write_offset;
            }
            if can_extend && (end_offset <= max_end_offset || remaining_moves == 0) {
                self.state.end_offset += word_count;
                return end_offset;
            }
            let has_spare_capacity = can_extend
                || index_has_capacity && max_end_offset + word_count <= self.table.arena.len();
            self.advance_clock_hand(has_spare_capacity, &mut remaining_moves);
        }
    }

    /// Advances the clock hand past one record, or wraps it to the front.
    fn advance_clock_hand(&mut self, has_spare_capacity: bool, remaining_moves: &mut usize) {
        let Table { index, arena } = self.table;
        let TableState {
            write_offset,
            clock_hand,
            ..
        } = *self.state;
        if clock_hand == self.state.end_offset {
            (
                self.state.write_offset,
                self.state.clock_hand,
                self.state.end_offset,
            ) = (0, 0, write_offset);
            return;
        }
        let header = arena.read_header(clock_hand);
        self.state.clock_hand += header.word_count();
        if header.is_dead() {
            return;
        }
        let (position, slot) = index
            .find_slot(header.tag(), |slot| slot.record_offset() == clock_hand)
            .expect("a record is in the index until it is marked dead");
        match slot.use_count().checked_sub(u64::from(!has_spare_capacity)) {
            Some(use_count) if *remaining_moves > 0 => {
                *remaining_moves -= 1;
                arena.move_record(clock_hand, write_offset);
                index.set_slot(position, Slot::new(header.tag(), write_offset, use_count));
                self.state.write_offset += header.word_count();
            }
            _ => {
                self.remove_slot(position, slot);
                self.state.eviction_count += 1;
            }
        }
    }

    fn remove_slot(&mut self, position: usize, slot: Slot) {
        self.table.index.remove(position);
        self.table.arena.mark_dead(slot.record_offset());
        self.state.entry_count -= 1;
        self.state.live_words -= self
            .table
            .arena
            .read_header(slot.record_offset())
            .word_count();
    }

    fn is_index_full(&self) -> bool {
        self.state.entry_count == self.table.index.max_entries()
    }

    fn fits_in_gap(&self, word_count: usize) -> bool {
        self.state.write_offset + word_count <= self.state.clock_hand
    }

    fn fits_at_end(&self, word_count: usize) -> bool {
        self.state.end_offset + word_count <= self.table.arena.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn updates_reuse_arena_memory() {
        let table = &Table::allocate_tables(1, 8 << 20, 8).next().unwrap();
        let state = &mut TableState::default();
        let mut writer = TableWriter { table, state };
        let mut rng = fastrand::Rng::with_seed(1);
        let edits = (0..30_000).map(|step| rng.u32(..if step < 15_000 { 3 } else { 1000 }));
        for key_number in (0..1000).chain(edits) {
            let bytes = &key_number.to_le_bytes();
            let tag = key_number.wrapping_mul(0x9e37_79b9) | 1;
            writer.remove(HashedKey { bytes, tag });
            writer.insert(HashedKey { bytes, tag }, &[0; 95]);
            assert!(writer.state.end_offset <= 2 * writer.state.live_words);
        }
        assert_eq!(state.entry_count, 1000);
    }
}
