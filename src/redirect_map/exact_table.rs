//! An immutable hash table from a path to its exact rules: open addressing with linear probing.
//!
//! The key ignores letter case and trailing slashes, so one lookup serves the strict match and the
//! fallback. A hit reads one slot and one record. A miss almost never reads a record.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::RandomState;

use super::RuleList;
use super::case_fold::{fold_case, is_equal};
use super::limits::{MAX_MAP_BYTES, MAX_RULES};
use super::record::{Record, SourceKind};
use super::rule_groups::RuleGroups;
use crate::cache::prefetch_address;

const OFFSET_BITS: u32 = 28;
const INDEX_BITS: u32 = 21;
const IS_GROUP: u64 = 1 << (OFFSET_BITS + INDEX_BITS);
const MAY_BE_SHADOWED: u64 = IS_GROUP << 1;
const TAG_SHIFT: u32 = OFFSET_BITS + INDEX_BITS + 2;
const _: () = assert!(MAX_MAP_BYTES <= 1 << OFFSET_BITS && MAX_RULES <= 1 << INDEX_BITS);

/// About the number of outstanding memory loads that a core supports.
const PREFETCH_BATCH_SIZE: usize = 32;

/// A tag (13 bits), two flags, an index (21) and a record's offset (28). Zero means empty.
#[derive(Clone, Copy)]
pub struct Slot(u64);

impl Slot {
    /// The offset of the first rule that has this key.
    #[inline]
    pub fn record_offset(self) -> usize {
        (self.0 & ((1 << OFFSET_BITS) - 1)) as usize
    }

    /// The id of a group if [`Self::is_group`], and otherwise the index of the only rule.
    #[inline]
    pub fn index(self) -> u32 {
        (self.0 >> OFFSET_BITS) as u32 & ((1 << INDEX_BITS) - 1)
    }

    #[inline]
    pub fn is_group(self) -> bool {
        self.0 & IS_GROUP != 0
    }

    /// If `false`, no pattern that precedes one of these rules matches a request that it matches.
    #[inline]
    pub fn may_be_shadowed(self) -> bool {
        self.0 & MAY_BE_SHADOWED != 0
    }
}

pub struct ExactTable {
    /// More than a third of the slots are empty.
    slots: Box<[u64]>,
    hasher: RandomState,
    /// One bit per rule. See [`Self::is_contested`].
    contested_rules: Box<[u64]>,
}

impl ExactTable {
    /// `may_be_shadowed` receives `groups`, each exact rule and its index.
    pub fn build(
        rules: &RuleList,
        groups: &mut RuleGroups,
        mut may_be_shadowed: impl FnMut(&RuleGroups, &Record, u32) -> bool,
    ) -> Self {
        let exact_count = rules.len() - rules.pattern_count();
        let slots = vec![0; exact_count + exact_count * 2 / 3 + 1].into();
        let mut table = Self {
            slots,
            hasher: RandomState::default(),
            contested_rules: vec![0; rules.len().div_ceil(64)].into(),
        };
        let mut fold_buffer = Vec::new();
        // The slot's position and the rule's index, for each rule but the first of its key.
        let mut later_rules = Vec::new();
        let mut exact_rules =
            (rules.iter_records()).filter(|(_, record)| record.kind() == SourceKind::Exact);
        let mut batch = Vec::with_capacity(PREFETCH_BATCH_SIZE);
        loop {
            for (index, record) in exact_rules.by_ref().take(PREFETCH_BATCH_SIZE) {
                let hash = table.hash_path(record.path, &mut fold_buffer);
                prefetch_address(&table.slots[table.get_ideal_position(hash)], u64::clone);
                batch.push((index, record, hash));
            }
            if batch.is_empty() {
                break;
            }
            for (index, record, hash) in batch.drain(..) {
                let position = table.probe(hash, |slot| has_key(rules, slot, record.path));
                let slot = Slot(table.slots[position]);
                if slot.0 == 0 {
                    let offset = rules.get_offset(index) as u64;
                    table.slots[position] =
                        hash << TAG_SHIFT | u64::from(index) << OFFSET_BITS | offset;
                } else {
                    later_rules.push((position as u32, index));
                    table.mark_contested(slot.index());
                    table.mark_contested(index);
                }
                if may_be_shadowed(groups, &record, index) {
                    table.slots[position] |= MAY_BE_SHADOWED;
                    table.mark_contested(index);
                }
            }
        }
        later_rules.sort_unstable();
        for run in later_rules.chunk_by(|left, right| left.0 == right.0) {
            let slot = &mut table.slots[run[0].0 as usize];
            let mut rule_indexes = vec![Slot(*slot).index()];
            rule_indexes.extend(run.iter().map(|&(_, index)| index));
            let group_id = groups.add_group(rules, &rule_indexes);
            *slot &= !(u64::from(rule_indexes[0]) << OFFSET_BITS);
            *slot |= u64::from(group_id) << OFFSET_BITS | IS_GROUP;
        }
        table
    }

    /// If `false`, the exact rule `index` wins every request that it matches strictly.
    pub fn is_contested(&self, index: usize) -> bool {
        self.contested_rules[index / 64] >> (index % 64) & 1 != 0
    }

    fn mark_contested(&mut self, index: u32) {
        self.contested_rules[index as usize / 64] |= 1 << (index % 64);
    }

    /// Returns the slot for the normalized `path`.
    #[inline]
    pub fn find_slot(
        &self,
        rules: &RuleList,
        path: &[u8],
        fold_buffer: &mut Vec<u8>,
    ) -> Option<Slot> {
        let hash = self.hash_path(path, fold_buffer);
        let slot = self.slots[self.probe(hash, |slot| has_key(rules, slot, path))];
        (slot != 0).then_some(Slot(slot))
    }

    /// Prefetches the slots of `paths` and then their records, so that the latencies overlap.
    #[inline]
    pub fn prefetch_paths<'a>(&self, rules: &RuleList, paths: impl Iterator<Item = &'a [u8]>) {
        let mut hashes = [0; PREFETCH_BATCH_SIZE];
        let mut paths = paths.peekable();
        while paths.peek().is_some() {
            let mut hash_count = 0;
            for (hash, path) in hashes.iter_mut().zip(&mut paths) {
                *hash = self.hash_key(get_key(path));
                prefetch_address(&self.slots[self.get_ideal_position(*hash)], u64::clone);
                hash_count += 1;
            }
            for &hash in &hashes[..hash_count] {
                let slot = self.slots[self.probe(hash, |_| true)];
                let record = &rules.as_bytes()[Slot(slot).record_offset()..];
                for byte in record.iter().step_by(64).take(3) {
                    prefetch_address(byte, u8::clone);
                }
            }
        }
    }

    /// Returns the position of the first slot that is empty, or has the tag and satisfies `is_match`.
    #[inline]
    fn probe(&self, hash: u64, is_match: impl Fn(Slot) -> bool) -> usize {
        let mut position = self.get_ideal_position(hash);
        loop {
            let slot = self.slots[position];
            if slot == 0 || ((slot ^ hash << TAG_SHIFT) >> TAG_SHIFT == 0 && is_match(Slot(slot))) {
                return position;
            }
            position = if position + 1 == self.slots.len() {
                0
            } else {
                position + 1
            };
        }
    }

    /// Uses the high bits of `hash`. The tag is its low bits.
    #[inline]
    fn get_ideal_position(&self, hash: u64) -> usize {
        (((hash >> 32) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline]
    fn hash_path(&self, path: &[u8], fold_buffer: &mut Vec<u8>) -> u64 {
        if path.is_ascii() {
            return self.hash_key(get_key(path));
        }
        fold_case(path, fold_buffer);
        self.hash_key(get_key(fold_buffer))
    }

    /// Ignores the case of ASCII letters without a copy, by setting bit 5 of every byte.
    #[inline]
    fn hash_key(&self, key: &[u8]) -> u64 {
        const CASE_BITS: u64 = 0x2020_2020_2020_2020;
        let mut hasher = self.hasher.build_hasher();
        for &word in key.as_chunks().0 {
            hasher.write_u64(u64::from_le_bytes(word) | CASE_BITS);
        }
        let last_word = match key.last_chunk() {
            Some(&word) => u64::from_le_bytes(word),
            None => key
                .iter()
                .fold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        hasher.write_u64(last_word | CASE_BITS);
        hasher.write_usize(key.len());
        hasher.finish()
    }
}

/// Removes the leading slash, if there is one, and all trailing slashes.
#[inline]
fn get_key(path: &[u8]) -> &[u8] {
    let mut key = path.strip_prefix(b"/").unwrap_or(path);
    while let [rest @ .., b'/'] = key {
        key = rest;
    }
    key
}

#[inline]
fn has_key(rules: &RuleList, slot: Slot, path: &[u8]) -> bool {
    is_equal(
        get_key(rules.get_record_at(slot.record_offset()).path),
        get_key(path),
        true,
    )
}
