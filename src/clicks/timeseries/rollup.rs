//! Rollups: the combined time series of an owner's links, of a tag's links, and of all links.
//!
//! A link's [`RollupSet`] lists the rollups that contain its clicks. It is stored in the link's
//! totals page, so the links table is read only at the link's first click and after it changes.
//!
//! A load test's links are in no global rollup, so their clicks are gone once they are deleted.

use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::LazyLock;

use foldhash::HashMap;

use super::buckets::MAX_VALUES_PER_DAY;
use super::{
    Bucket, BucketList, ClickCount, MIN_ROLLUP_ID, PartitionWriter, RollupSeries, SeriesId, Slot,
};
use crate::clicks::dimensions::{Dimension, ValueId, ValueInterner};
use crate::model::{Digest, Link, LinkId, LinkState, Owner};
use crate::store::{DELETED_LINKS_OWNER, DbConnection, Result};

/// The sums are flushed when this many are buffered, and later ones go into further segments. With
/// more tags or owners than this, an aggregation writes the same rollups many times.
const MAX_BUFFERED_SUMS: usize = 16_384;

/// A link with a tag that starts with this prefix belongs to a load test.
const LOAD_TEST_TAG_PREFIX: &str = "carom-loadtest-";

/// A set of links, optionally filtered by owner and by tag.
#[derive(Clone, Copy, Default)]
pub struct RollupScope<'a> {
    pub owner: Option<&'a Owner>,
    pub tag: Option<&'a str>,
}

impl RollupScope<'_> {
    /// Whether `link` is currently in this scope.
    pub fn contains(self, link: &Link) -> bool {
        link.state != LinkState::Deleted
            && self.owner.is_none_or(|owner| link.owner == *owner)
            && (self.tag)
                .is_none_or(|tag| link.tags.as_slice().iter().any(|link_tag| link_tag == tag))
    }

    /// Derived from 60 bits of a digest, so that no table of rollups is needed. The ids are
    /// persisted.
    pub(in crate::clicks) fn rollup_id(self) -> i64 {
        let parts = [self.owner.map(Owner::as_str), self.tag];
        let Digest(digest) =
            Digest::from_parts(&parts.map(|part| part.unwrap_or_default().as_bytes()));
        let bits = u64::from_le_bytes(std::array::from_fn(|index| digest[index]));
        MIN_ROLLUP_ID | (bits >> 4 << 2) as i64
    }
}

static GLOBAL_ROLLUP_ID: LazyLock<i64> = LazyLock::new(|| RollupScope::default().rollup_id());

/// Sorted rollup ids.
pub type RollupSet = Rc<[i64]>;

/// A deleted link remains in at most one rollup once it cannot be restored, or at once if it belongs
/// to a load test. Any other link is in at least two.
pub fn is_deleted(rollup_set: &RollupSet) -> bool {
    rollup_set.len() <= 1
}

/// Whether the link's clicks count toward those of the whole installation.
fn has_global_rollup(rollup_set: &RollupSet) -> bool {
    rollup_set.contains(&GLOBAL_ROLLUP_ID)
}

/// Returns the set that replaces `old_set`, given the `loaded_set` from [`load_rollup_sets`].
/// Deletion never adds a link to the global rollup.
pub fn compute_next_rollup_set(old_set: &RollupSet, loaded_set: RollupSet) -> RollupSet {
    match is_deleted(&loaded_set) && !has_global_rollup(old_set) {
        true => RollupSet::default(),
        false => loaded_set,
    }
}

/// Returns the rollup set that each link should currently have. `links` must be sorted.
pub fn load_rollup_sets(db: &mut DbConnection, links: &[LinkId]) -> Result<Vec<RollupSet>> {
    let mut rollup_sets = vec![RollupSet::from([*GLOBAL_ROLLUP_ID]); links.len()];
    for (owner, tags, ids) in db.group_links_by_owner_and_tags(links)? {
        let is_restorable = owner.as_str() == DELETED_LINKS_OWNER;
        let owner = Some(&owner);
        let mut rollup_ids = vec![RollupScope { owner, tag: None }.rollup_id()];
        if !(tags.as_slice().iter()).any(|tag| tag.starts_with(LOAD_TEST_TAG_PREFIX)) {
            rollup_ids.push(*GLOBAL_ROLLUP_ID);
        }
        for tag in tags.as_slice().iter().filter(|_| !is_restorable) {
            rollup_ids.extend([None, owner].map(|owner| {
                RollupScope {
                    owner,
                    tag: Some(tag),
                }
                .rollup_id()
            }));
        }
        rollup_ids.sort_unstable();
        let rollup_set = RollupSet::from(rollup_ids);
        for index in ids.iter().filter_map(|id| links.binary_search(id).ok()) {
            rollup_sets[index] = Rc::clone(&rollup_set);
        }
    }
    Ok(rollup_sets)
}

/// Sums buckets by rollup set, which many links share, and only then by rollup.
#[derive(Default)]
pub struct RollupAccumulator {
    sums: HashMap<RollupSet, HashMap<Slot, SlotSum>>,
    sum_count: usize,
    partitions: Vec<i64>,
}

#[derive(Default)]
struct SlotSum {
    count: ClickCount,
    values: HashMap<ValueId, i64>,
    links: Vec<(LinkId, i64)>,
    /// A link with at most this many clicks is not among the top links.
    top_links_threshold: u64,
}

impl RollupAccumulator {
    /// A `sign` of -1 subtracts the bucket.
    #[inline]
    pub fn add_bucket(&mut self, rollup_set: &RollupSet, link: LinkId, bucket: Bucket, sign: i64) {
        let slots = self.sums.entry(Rc::clone(rollup_set)).or_default();
        let sum = slots.entry(bucket.slot).or_insert_with(|| {
            self.sum_count += 1;
            SlotSum::default()
        });
        let [clicks, bots] = [bucket.count.clicks, bucket.count.bots].map(|count| count * sign);
        sum.count += ClickCount { clicks, bots };
        for &(value, clicks) in bucket.values {
            *sum.values.entry(value).or_default() += clicks * sign;
        }
        if clicks.unsigned_abs() > sum.top_links_threshold {
            sum.links.push((link, clicks));
        }
        if sum.links.len() == 2 * MAX_VALUES_PER_DAY {
            sum.retain_top_links();
        }
    }

    /// Returns whether it flushed, after which it references no value id of `interner`.
    pub fn flush_if_full(
        &mut self,
        db: &mut DbConnection,
        interner: &ValueInterner,
    ) -> Result<bool> {
        let is_full = self.sum_count >= MAX_BUFFERED_SUMS;
        if is_full {
            self.flush(db, interner)?;
        }
        Ok(is_full)
    }

    /// Returns the partitions that have new segments.
    pub fn finish(mut self, db: &mut DbConnection, interner: &ValueInterner) -> Result<Vec<i64>> {
        self.flush(db, interner)?;
        Ok(self.partitions)
    }

    fn flush(&mut self, db: &mut DbConnection, source_interner: &ValueInterner) -> Result<()> {
        // Link ids are not interned in `source_interner`, which lives for a whole aggregation.
        let (mut interner, mut sums, mut entries) =
            (ValueInterner::default(), BucketList::default(), Vec::new());
        for (rollup_set, slots) in self.sums.drain() {
            for (slot, sum) in slots {
                entries.extend(
                    rollup_set
                        .iter()
                        .map(|&rollup_id| (rollup_id, slot, sums.len())),
                );
                let mut value_counts = Vec::with_capacity(sum.values.len() + sum.links.len());
                for (value, clicks) in sum.values {
                    value_counts.push((
                        interner.intern_value(source_interner.resolve_id(value)),
                        clicks,
                    ));
                }
                for (link, clicks) in sum.links {
                    let mut id_buffer = itoa::Buffer::new();
                    value_counts.push((
                        interner.intern_value((Dimension::Link, id_buffer.format(link))),
                        clicks,
                    ));
                }
                sums.push(slot, sum.count, value_counts.into_iter());
            }
        }
        self.sum_count = 0;
        entries.sort_unstable();
        let (mut writer, mut buckets) = (PartitionWriter::new(), BucketList::default());
        for entries in entries.chunk_by(|a, b| a.0 == b.0) {
            for series in [
                RollupSeries::QuarterHourly,
                RollupSeries::Daily,
                RollupSeries::CountsOnly,
            ] {
                let series_id = SeriesId::from_rollup(entries[0].0, series);
                let bucket_start = |slot: Slot| slot - slot % series_id.slots_per_bucket();
                for group in entries.chunk_by(|a, b| bucket_start(a.1) == bucket_start(b.1)) {
                    let mut count = ClickCount::default();
                    for sum in group
                        .iter()
                        .flat_map(|&(.., index)| sums.slice(index..index + 1))
                    {
                        count += sum.count;
                        if series != RollupSeries::CountsOnly {
                            (sum.values.iter())
                                .for_each(|&(value, clicks)| buckets.add_value(value, clicks));
                        }
                    }
                    buckets.finish_bucket(series_id, bucket_start(group[0].1), count, &interner);
                }
                writer.write_series(db, &interner, series_id, 0, buckets.iter())?;
                buckets.clear();
            }
        }
        self.partitions.extend(writer.finish(db, &interner)?);
        Ok(())
    }
}

impl SlotSum {
    #[cold]
    fn retain_top_links(&mut self) {
        let rank = |&(_, clicks): &(LinkId, i64)| Reverse(clicks.unsigned_abs());
        let (_, first_excluded, _) = self
            .links
            .select_nth_unstable_by_key(MAX_VALUES_PER_DAY, rank);
        self.top_links_threshold = first_excluded.1.unsigned_abs();
        self.links.truncate(MAX_VALUES_PER_DAY);
    }
}
