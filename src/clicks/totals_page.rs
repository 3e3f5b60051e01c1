//! The click totals of 128 consecutive link ids in one row, with each link's rollup set. This is a
//! persistent format.
//!
//! Ids are dense, so an aggregation that touches most links writes one row per 128 links. Layout: a
//! version byte and the time of the page's latest click. Then, for each link with clicks, its index
//! in the page, its clicks, its bots, the age of its last click relative to that time, and the
//! index of its rollup set. A rollup set is encoded inline at its first use.

use std::rc::Rc;

use integer_encoding::VarInt;

use super::timeseries::RollupSet;
use super::varint::{DecodeError, read_varint, write_varint};
use crate::model::{ClickTotals, LinkId, Millis};

const VERSION: u8 = 2;
pub const LINKS_PER_PAGE: usize = 128;
/// The length of a rollup id as a varint, since its bit 62 is set.
const ROLLUP_ID_BYTES: usize = 9;

pub struct TotalsPage {
    totals: [ClickTotals; LINKS_PER_PAGE],
    /// For each link with clicks, its index into `rollup_sets`.
    rollup_set_indices: [usize; LINKS_PER_PAGE],
    rollup_sets: Vec<RollupSet>,
}

pub fn to_page_number(link: LinkId) -> i64 {
    link / LINKS_PER_PAGE as i64
}

pub fn to_page_index(link: LinkId) -> usize {
    link as usize % LINKS_PER_PAGE
}

impl Default for TotalsPage {
    fn default() -> Self {
        Self {
            totals: [ClickTotals::default(); LINKS_PER_PAGE],
            rollup_set_indices: [0; LINKS_PER_PAGE],
            rollup_sets: Vec::new(),
        }
    }
}

impl TotalsPage {
    pub fn get(&self, link: LinkId) -> ClickTotals {
        self.totals[to_page_index(link)]
    }

    /// `None` until the link has clicks.
    pub fn get_rollup_set(&self, link: LinkId) -> Option<&RollupSet> {
        (self.get(link).clicks > 0)
            .then(|| &self.rollup_sets[self.rollup_set_indices[to_page_index(link)]])
    }

    /// Must be called before a link's first clicks are added.
    pub(super) fn set_rollup_set(&mut self, link: LinkId, rollup_set: &RollupSet) {
        let existing = self
            .rollup_sets
            .iter()
            .rposition(|existing| existing == rollup_set);
        self.rollup_set_indices[to_page_index(link)] = existing.unwrap_or_else(|| {
            self.rollup_sets.push(Rc::clone(rollup_set));
            self.rollup_sets.len() - 1
        });
    }

    pub(super) fn add_totals(&mut self, link: LinkId, totals: ClickTotals) {
        self.totals[to_page_index(link)] += totals;
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut page = Self::default();
        decode_entries(bytes, |index, totals, set_index, new_set| {
            page.totals[index] = totals;
            page.rollup_set_indices[index] = set_index;
            if let Some(encoded_ids) = new_set {
                let rollup_ids = encoded_ids.iter().map(|id| {
                    read_varint(&mut &id[..])
                        .ok()
                        .filter(|id| id >> 62 == 1)
                        .map(|id| id as i64)
                        .ok_or(DecodeError)
                });
                page.rollup_sets.push(rollup_ids.collect::<Result<_, _>>()?);
            }
            Ok(())
        })?;
        Ok(page)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(10 * LINKS_PER_PAGE);
        out.push(VERSION);
        let latest_click_at = self.totals.iter().map(|totals| totals.last_click_at).max();
        let latest_click_at = latest_click_at.unwrap_or_default();
        write_varint(&mut out, latest_click_at as u64);
        let (mut encoded_indices, mut encoded_set_count) = (vec![None; self.rollup_sets.len()], 0);
        for (index, totals) in self.iter_clicked_links(0) {
            let age_ms = latest_click_at.wrapping_sub(totals.last_click_at) as u64;
            let set_index = self.rollup_set_indices[index as usize];
            let encoded_index = *encoded_indices[set_index].get_or_insert(encoded_set_count);
            for field in [
                index as u64,
                totals.clicks,
                totals.bots,
                age_ms,
                encoded_index,
            ] {
                write_varint(&mut out, field);
            }
            if encoded_index == encoded_set_count {
                encoded_set_count += 1;
                write_varint(&mut out, self.rollup_sets[set_index].len() as u64);
                for &rollup_id in &*self.rollup_sets[set_index] {
                    write_varint(&mut out, rollup_id as u64);
                }
            }
        }
        out
    }

    /// Iterates over the links that have clicks. `page_number` is this page's number.
    pub fn iter_clicked_links(
        &self,
        page_number: i64,
    ) -> impl Iterator<Item = (LinkId, ClickTotals)> {
        (page_number * LINKS_PER_PAGE as i64..)
            .zip(self.totals.iter().copied())
            .filter(|(_, totals)| totals.clicks > 0)
    }
}

/// Replaces `entries` with the links that have clicks, each with its totals and whether it is in
/// the rollup `rollup_id`, if that is set. This is faster than [`TotalsPage::decode`].
pub(super) fn scan_page(
    bytes: &[u8],
    page_number: i64,
    rollup_id: Option<i64>,
    entries: &mut Vec<(LinkId, ClickTotals, bool)>,
) -> Result<(), DecodeError> {
    let encoded_id = rollup_id.map(|rollup_id| {
        let mut encoded_id = [0; ROLLUP_ID_BYTES];
        (rollup_id as u64).encode_var(&mut encoded_id);
        encoded_id
    });
    let mut is_in_rollup = [false; LINKS_PER_PAGE];
    entries.clear();
    decode_entries(bytes, |index, totals, set_index, new_set| {
        if let Some(encoded_ids) = new_set {
            is_in_rollup[set_index] = encoded_id.is_none_or(|id| encoded_ids.contains(&id));
        }
        let link = page_number * LINKS_PER_PAGE as i64 + index as i64;
        entries.push((link, totals, is_in_rollup[set_index]));
        Ok(())
    })
}

/// Calls `callback` with each link's index, its totals and the index of its rollup set, and at the
/// first use of a set with its encoded rollup ids. Both indices are below `LINKS_PER_PAGE`.
#[inline]
fn decode_entries(
    bytes: &[u8],
    mut callback: impl FnMut(
        usize,
        ClickTotals,
        usize,
        Option<&[[u8; ROLLUP_ID_BYTES]]>,
    ) -> Result<(), DecodeError>,
) -> Result<(), DecodeError> {
    let remaining = &mut bytes.strip_prefix(&[VERSION]).ok_or(DecodeError)?;
    let (latest_click_at, mut set_count) = (read_varint(remaining)? as Millis, 0);
    while !remaining.is_empty() {
        let index = read_varint(remaining)? as usize;
        let totals = ClickTotals {
            clicks: read_varint(remaining)?,
            bots: read_varint(remaining)?,
            last_click_at: latest_click_at.wrapping_sub(read_varint(remaining)? as Millis),
        };
        let (set_index, mut new_set) = (read_varint(remaining)? as usize, None);
        if index.max(set_index) >= LINKS_PER_PAGE || set_index > set_count {
            return Err(DecodeError);
        }
        if set_index == set_count {
            let set_bytes = (read_varint(remaining)? as usize).saturating_mul(ROLLUP_ID_BYTES);
            new_set = Some(
                remaining
                    .split_off(..set_bytes)
                    .ok_or(DecodeError)?
                    .as_chunks()
                    .0,
            );
            set_count += 1;
        }
        callback(index, totals, set_index, new_set)?;
    }
    Ok(())
}
