//! Compares two versions of a map. Rules correspond by source, and line numbers are ignored.

use std::hash::BuildHasher;

use hashbrown::HashTable;

use super::RuleList;

/// Every list is in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleDiff {
    /// Indexes in the new list.
    pub added: Vec<usize>,
    /// The old and new index of each rule whose status, target or query forwarding differs.
    pub changed: Vec<(usize, usize)>,
    /// Indexes in the old list.
    pub removed: Vec<usize>,
    /// Whether the rules that both lists have are in another order.
    pub is_reordered: bool,
}

impl RuleDiff {
    /// Whether the lists differ in nothing but line numbers.
    pub fn is_empty(&self) -> bool {
        self.added.is_empty()
            && self.changed.is_empty()
            && self.removed.is_empty()
            && !self.is_reordered
    }
}

/// The nth occurrence of a source in `old` corresponds to its nth occurrence in `new`.
pub fn diff_rules(old: &RuleList, new: &RuleList) -> RuleDiff {
    let get_old_key = |index: u32| old.get_record(index).get_source_key();
    let common_prefix_length = (old.iter_records().zip(new.iter_records()))
        .take_while(|((_, old), (_, new))| old.get_source_key() == new.get_source_key())
        .count();

    // For each source, the first old rule that has no counterpart yet.
    let mut unpaired = HashTable::<u32>::with_capacity(old.len() - common_prefix_length);
    let mut next_occurrences = vec![None; old.len()];
    let hasher = foldhash::fast::RandomState::default();
    let hash_old_key = |index: &u32| hasher.hash_one(get_old_key(*index));
    for index in (common_prefix_length as u32..old.len() as u32).rev() {
        let has_key = |other: &u32| get_old_key(*other) == get_old_key(index);
        let first = unpaired
            .entry(hash_old_key(&index), has_key, hash_old_key)
            .or_insert(index)
            .into_mut();
        next_occurrences[index as usize] =
            Some(std::mem::replace(first, index)).filter(|&next| next != index);
    }
    let mut take_old_index = |key| {
        let mut entry = unpaired
            .find_entry(hasher.hash_one(key), |&index| get_old_key(index) == key)
            .ok()?;
        Some(match next_occurrences[*entry.get() as usize] {
            Some(next) => std::mem::replace(entry.get_mut(), next),
            None => entry.remove().0,
        })
    };

    let mut diff = RuleDiff::default();
    let mut is_paired = vec![false; old.len()];
    let mut previous_old_index = 0;
    for (new_index, record) in new.iter_records() {
        let in_prefix = Some(new_index).filter(|&index| (index as usize) < common_prefix_length);
        let Some(old_index) = in_prefix.or_else(|| take_old_index(record.get_source_key())) else {
            diff.added.push(new_index as usize);
            continue;
        };
        is_paired[old_index as usize] = true;
        diff.is_reordered |= old_index < std::mem::replace(&mut previous_old_index, old_index);
        let old_record = old.get_record(old_index);
        if (
            old_record.status(),
            old_record.target,
            old_record.query_forwarding(),
        ) != (record.status(), record.target, record.query_forwarding())
        {
            diff.changed.push((old_index as usize, new_index as usize));
        }
    }
    diff.removed
        .extend((0..old.len()).filter(|&index| !is_paired[index]));
    diff
}
