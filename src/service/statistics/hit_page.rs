//! The hits of a domain's rules, in up to 1,024 rows. This is a persistent format.
//!
//! The high bits of a rule's source id select its page, so a count does not depend on the rule's
//! position in a version. Layout: a version byte and then, in order of source id, the id (8 bytes),
//! the Unix time in seconds of the last hit (4 bytes) and the count (a varint).

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use crate::clicks::varint::{DecodeError, read_varint, write_varint};
use crate::model::Millis;
use crate::store::{self, DbConnection};

const VERSION: u8 = 1;
const PAGE_INDEX_BITS: u32 = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RuleHits {
    pub count: u64,
    last_hit_seconds: u32,
}

impl RuleHits {
    pub(super) fn new(count: u64, last_hit_seconds: u32) -> Self {
        Self {
            count,
            last_hit_seconds,
        }
    }

    /// Has a precision of one second. `None` if the rule has no hits.
    pub fn last_hit_at(self) -> Option<Millis> {
        (self.count > 0).then(|| Millis::from(self.last_hit_seconds) * 1000)
    }
}

/// Returns the hits of each of `source_ids` in the map of `host`, in the same order.
pub fn get_rule_hits(
    db: &mut DbConnection,
    host: &str,
    source_ids: &[u64],
) -> store::Result<Vec<RuleHits>> {
    let first_page_id = compute_first_page_id(host);
    let mut page_ids = Vec::from_iter(source_ids.iter().map(|&id| to_page_id(first_page_id, id)));
    page_ids.sort_unstable();
    page_ids.dedup();
    let mut pages = HashMap::default();
    for (page_id, bytes) in db.get_hit_pages(&page_ids)? {
        pages.insert(page_id, HitPage::decode(&bytes)?);
    }
    let find_hits = |source_id| {
        pages
            .get(&to_page_id(first_page_id, source_id))?
            .find_hits(source_id)
    };
    Ok(source_ids
        .iter()
        .map(|&id| find_hits(id).unwrap_or_default())
        .collect())
}

/// A page id starts with a hash of the host, so that one query reads pages of many domains.
pub(super) fn compute_first_page_id(host: &str) -> i64 {
    (xxh3_64(host.as_bytes()) << PAGE_INDEX_BITS) as i64
}

pub(super) fn to_page_id(first_page_id: i64, source_id: u64) -> i64 {
    first_page_id | (source_id >> (u64::BITS - PAGE_INDEX_BITS)) as i64
}

/// Entries with distinct source ids, in ascending order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct HitPage(Vec<(u64, RuleHits)>);

impl HitPage {
    /// Sums the entries that have the same source id.
    pub fn from_entries(mut entries: Vec<(u64, RuleHits)>) -> Self {
        // The stable sort merges two sorted runs in linear time.
        entries.sort_by_key(|&(source_id, _)| source_id);
        entries.dedup_by(|(source_id, hits), (retained_id, sum)| {
            if source_id == retained_id {
                sum.count = sum.count.saturating_add(hits.count);
                sum.last_hit_seconds = sum.last_hit_seconds.max(hits.last_hit_seconds);
            }
            source_id == retained_id
        });
        Self(entries)
    }

    pub fn merge_page(mut self, other: &Self) -> Self {
        self.0.extend_from_slice(&other.0);
        Self::from_entries(self.0)
    }

    pub fn iter_source_ids(&self) -> impl Iterator<Item = u64> {
        self.0.iter().map(|&(source_id, _)| source_id)
    }

    pub fn retain_sources(&mut self, mut is_retained: impl FnMut(u64) -> bool) {
        self.0.retain(|&(source_id, _)| is_retained(source_id));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn find_hits(&self, source_id: u64) -> Option<RuleHits> {
        let index = self
            .0
            .binary_search_by_key(&source_id, |&(id, _)| id)
            .ok()?;
        Some(self.0[index].1)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut remaining = bytes.strip_prefix(&[VERSION]).ok_or(DecodeError)?;
        let mut entries = Vec::with_capacity(remaining.len() / 13);
        while !remaining.is_empty() {
            let (source_id, rest) = remaining.split_first_chunk().ok_or(DecodeError)?;
            let (seconds, rest) = rest.split_first_chunk().ok_or(DecodeError)?;
            remaining = rest;
            let hits = RuleHits::new(read_varint(&mut remaining)?, u32::from_le_bytes(*seconds));
            entries.push((u64::from_le_bytes(*source_id), hits));
        }
        Ok(Self(entries))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(1 + 16 * self.0.len());
        out.push(VERSION);
        for (source_id, hits) in &self.0 {
            out.extend(source_id.to_le_bytes());
            out.extend(hits.last_hit_seconds.to_le_bytes());
            write_varint(&mut out, hits.count);
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_page_has_sums_and_latest_times_in_stored_format() {
        let first =
            HitPage::from_entries(vec![(9, RuleHits::new(100, 7)), (2, RuleHits::new(1, 3))]);
        let page = first.merge_page(&HitPage::from_entries(vec![(9, RuleHits::new(200, 5))]));
        let bytes = b"\x01\x02\0\0\0\0\0\0\0\x03\0\0\0\x01\x09\0\0\0\0\0\0\0\x07\0\0\0\xac\x02";
        assert_eq!(page.encode(), bytes);
        assert_eq!(HitPage::decode(bytes), Ok(page));
        assert_eq!(HitPage::decode(&bytes[..bytes.len() - 1]), Err(DecodeError));
    }
}
