//! In-memory time buckets: summing them, and limiting their number of dimension values.

use std::cmp::Reverse;
use std::ops::{AddAssign, Range};

use super::{SeriesId, Slot};
use crate::clicks::dimensions::{Dimension, ValueId, ValueInterner};

/// The maximum number of referrers, and of links, in a bucket. Those with the fewest clicks are
/// dropped.
const MAX_VALUES_PER_QUARTER_HOUR: usize = 64;
pub(super) const MAX_VALUES_PER_DAY: usize = 256;

/// Negative in a bucket that subtracts a link's clicks from a rollup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClickCount {
    pub clicks: i64,
    /// How many of the clicks came from bots.
    pub bots: i64,
}

impl AddAssign for ClickCount {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.clicks = self.clicks.saturating_add(other.clicks);
        self.bots = self.bots.saturating_add(other.bots);
    }
}

/// Human clicks under none of a dimension's values count as its "other", so dropping a value keeps
/// the sum correct.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket<'a> {
    pub slot: Slot,
    pub count: ClickCount,
    pub values: &'a [(ValueId, i64)],
}

/// A list of buckets stored in a few shared allocations.
#[derive(Default)]
pub struct BucketList {
    headers: Vec<(Slot, ClickCount, Range<usize>)>,
    values: Vec<(ValueId, i64)>,
    /// For the open bucket: the clicks per value id, and the value ids that have any.
    sums: Vec<i64>,
    touched_values: Vec<ValueId>,
}

impl BucketList {
    pub fn len(&self) -> usize {
        self.headers.len()
    }

    pub fn clear(&mut self) {
        self.headers.clear();
        self.values.clear();
    }

    pub fn iter(&self) -> impl Iterator<Item = Bucket<'_>> + Clone {
        self.slice(0..self.len())
    }

    pub fn slice(&self, range: Range<usize>) -> impl Iterator<Item = Bucket<'_>> + Clone {
        self.headers[range]
            .iter()
            .map(|(slot, count, values)| Bucket {
                slot: *slot,
                count: *count,
                values: &self.values[values.clone()],
            })
    }

    /// Adds `clicks` for `value` to the open bucket.
    #[inline]
    pub fn add_value(&mut self, value: ValueId, clicks: i64) {
        if self.sums.len() <= value as usize {
            self.sums.resize(value as usize + 1, 0);
        }
        let sum = &mut self.sums[value as usize];
        if *sum == 0 {
            self.touched_values.push(value);
        }
        *sum = sum.saturating_add(clicks);
    }

    /// Closes the open bucket, omitting it if all its counts are zero.
    pub fn finish_bucket(
        &mut self,
        series_id: SeriesId,
        slot: Slot,
        count: ClickCount,
        interner: &ValueInterner,
    ) {
        let start = self.values.len();
        for value in self.touched_values.drain(..) {
            match std::mem::take(&mut self.sums[value as usize]) {
                0 => {}
                clicks => self.values.push((value, clicks)),
            }
        }
        let max_values = if series_id.slots_per_bucket() == 1 {
            MAX_VALUES_PER_QUARTER_HOUR
        } else {
            MAX_VALUES_PER_DAY
        };
        if self.values.len() - start > max_values {
            let mut candidates = self.values.split_off(start);
            candidates
                .sort_unstable_by_key(|&(value, clicks)| (Reverse(clicks.unsigned_abs()), value));
            let mut count_by_dimension = [0; Dimension::ALL.len()];
            self.values
                .extend(candidates.into_iter().filter(|&(value, _)| {
                    let (dimension, _) = interner.resolve_id(value);
                    count_by_dimension[dimension as usize] += 1;
                    count_by_dimension[dimension as usize] <= max_values
                        || !matches!(dimension, Dimension::Referrer | Dimension::Link)
                }));
        }
        if count != ClickCount::default() || self.values.len() > start {
            self.headers.push((slot, count, start..self.values.len()));
        }
    }

    /// Appends a bucket without summing or limiting its values.
    pub fn push(
        &mut self,
        slot: Slot,
        count: ClickCount,
        values: impl Iterator<Item = (ValueId, i64)>,
    ) {
        let start = self.values.len();
        self.values.extend(values);
        self.headers.push((slot, count, start..self.values.len()));
    }

    /// Drains the buckets into `output`, sorted and merged into one per slot.
    pub fn merge_into(&mut self, output: &mut Self, series_id: SeriesId, interner: &ValueInterner) {
        self.headers.sort_unstable_by_key(|&(slot, ..)| slot);
        for group in self.headers.chunk_by(|a, b| a.0 == b.0) {
            let mut sum = ClickCount::default();
            for (_, count, range) in group {
                sum += *count;
                for &(value, clicks) in &self.values[range.clone()] {
                    output.add_value(value, clicks);
                }
            }
            output.finish_bucket(series_id, group[0].0, sum, interner);
        }
        self.clear();
    }
}
