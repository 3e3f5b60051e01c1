//! Applies the supplements of the aggregated batches to the series of targets and of visitors.
//!
//! An undecodable supplement is skipped from the point of the error. Its batch is still counted.

use crate::clicks::dimensions::{Dimension, ValueId, ValueInterner};
use crate::clicks::supplement::Supplement;
use crate::clicks::timeseries::{
    self, BucketList, ClickCount, PartitionWriter, RollupSet, SLOTS_PER_DAY, SeriesId, Slot,
};
use crate::clicks::totals_page::{LINKS_PER_PAGE, to_page_index, to_page_number};
use crate::clicks::varint::DecodeError;
use crate::clicks::visitors::segment::{SketchEntry, SketchReader};
use crate::clicks::visitors::sketch::Sketch;
use crate::clicks::visitors::{Day, RollupSketches, SketchPartitionWriter};
use crate::model::LinkId;
use crate::store::{DbConnection, Result};

/// The read position in one supplement's sketches.
struct SketchCursor<'a> {
    reader: SketchReader<'a>,
    day: Day,
    next_entry: Option<SketchEntry<'a>>,
}

pub(super) struct SupplementAggregator<'a> {
    interner: ValueInterner,
    /// The target counts that remain, sorted by link and slot.
    targets: std::collections::VecDeque<(LinkId, Slot, ValueId, u32)>,
    buckets: BucketList,
    target_writer: PartitionWriter,
    cursors: Vec<SketchCursor<'a>>,
    /// The totals page whose sketches are in `sketches_by_link`.
    page_number: Option<i64>,
    sketches_by_link: Vec<Vec<(Day, &'a [u8])>>,
    union: Sketch,
    sketch_writer: SketchPartitionWriter,
    rollups: RollupSketches,
}

impl<'a> SupplementAggregator<'a> {
    /// `supplements` has each supplement with its batch's slot, sorted by slot.
    pub fn new(supplements: impl IntoIterator<Item = (Slot, &'a [u8])>) -> Self {
        let (mut interner, mut targets, mut cursors) =
            (ValueInterner::default(), Vec::new(), Vec::new());
        for (slot, bytes) in supplements {
            let Some(mut supplement) = log_decode_error(Supplement::decode(bytes).map(Some)) else {
                continue;
            };
            targets.extend(supplement.targets.iter().map(|&(link, target, clicks)| {
                (
                    link,
                    slot,
                    interner.intern_value((Dimension::Target, target)),
                    clicks,
                )
            }));
            cursors.push(SketchCursor {
                day: slot / SLOTS_PER_DAY,
                next_entry: log_decode_error(supplement.sketches.next_entry()),
                reader: supplement.sketches,
            });
        }
        targets.sort_unstable();
        Self {
            interner,
            targets: targets.into(),
            buckets: BucketList::default(),
            target_writer: PartitionWriter::new(),
            cursors,
            page_number: None,
            sketches_by_link: vec![Vec::new(); LINKS_PER_PAGE],
            union: Sketch::default(),
            sketch_writer: SketchPartitionWriter::default(),
            rollups: RollupSketches::default(),
        }
    }

    /// Must be called once per link, in id order.
    pub fn apply_link(
        &mut self,
        db: &mut DbConnection,
        link: LinkId,
        rollup_set: &RollupSet,
    ) -> Result<()> {
        let keeps_series = !timeseries::is_deleted(rollup_set);
        if self.targets.front().is_some_and(|target| target.0 <= link) {
            self.load_target_buckets(link);
            let buckets = self.buckets.iter().filter(|_| keeps_series);
            (self.target_writer).write_series(
                db,
                &self.interner,
                SeriesId::for_targets(link),
                0,
                buckets,
            )?;
        }
        if self.page_number != Some(to_page_number(link)) {
            self.load_page_sketches(to_page_number(link));
        }
        for group in self.sketches_by_link[to_page_index(link)].chunk_by(|a, b| a.0 == b.0) {
            let entry = SketchEntry {
                day: group[0].0,
                series_id: SeriesId::for_visitors(link),
                sketch: self
                    .union
                    .replace_with_union(group.iter().map(|&(_, sketch)| sketch)),
            };
            self.rollups.add_entry(db, rollup_set, entry)?;
            if keeps_series {
                self.sketch_writer.write_entry(db, entry)?;
            }
        }
        Ok(())
    }

    /// Returns the partitions that have new segments.
    pub fn finish(self, db: &mut DbConnection) -> Result<Vec<i64>> {
        let mut partitions = self.target_writer.finish(db, &self.interner)?;
        partitions.extend(self.sketch_writer.finish(db)?);
        partitions.extend(self.rollups.finish(db)?);
        Ok(partitions)
    }

    fn load_target_buckets(&mut self, link: LinkId) {
        self.buckets.clear();
        while self
            .targets
            .pop_front_if(|target| target.0 < link)
            .is_some()
        {}
        while let Some(&(_, slot, ..)) = self.targets.front().filter(|target| target.0 == link) {
            let mut count = ClickCount::default();
            while let Some((.., value, clicks)) =
                (self.targets).pop_front_if(|target| (target.0, target.1) == (link, slot))
            {
                count.clicks += i64::from(clicks);
                self.buckets.add_value(value, clicks.into());
            }
            (self.buckets).finish_bucket(SeriesId::for_targets(link), slot, count, &self.interner);
        }
    }

    fn load_page_sketches(&mut self, page_number: i64) {
        self.page_number = Some(page_number);
        self.sketches_by_link.iter_mut().for_each(Vec::clear);
        for cursor in &mut self.cursors {
            while let Some(SketchEntry {
                series_id: SeriesId(link),
                sketch,
                ..
            }) = cursor.next_entry
                && to_page_number(link) <= page_number
            {
                if to_page_number(link) == page_number {
                    self.sketches_by_link[to_page_index(link)].push((cursor.day, sketch));
                }
                cursor.next_entry = log_decode_error(cursor.reader.next_entry());
            }
        }
    }
}

#[inline]
fn log_decode_error<T>(result: Result<Option<T>, DecodeError>) -> Option<T> {
    result.unwrap_or_else(|error| {
        tracing::warn!("skipping the visitors and targets of a click batch: {error}");
        None
    })
}
