//! Stores, merges and reads visitor sketches, in partitions of their own in the time series table.
//!
//! Small sketches are appended in shared segments, which are compacted like those of clicks. A
//! large one is merged into the one dedicated segment of its series and day. A day's visitors are
//! the union of both.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use super::Day;
use super::segment::{SketchEntry, SketchReader, SketchWriter, decode_entries};
use super::sketch::{LazyUnion, Sketch};
use crate::clicks::timeseries::{RollupSet, SLOTS_PER_DAY, SeriesId, Slot, quarantine_segment};
use crate::store::{self, DbConnection, EncodedSegment, Result, StoredSegment};

/// Bounds how much data of other series a query fetches. A row's overhead is about a third of this.
const MIN_DEDICATED_SKETCH_BYTES: usize = 384;
const BYTES_PER_STATEMENT: usize = 1 << 20;
/// Each may merge with a stored bitmap, so this bounds the size of a statement too.
const DEDICATED_SKETCHES_PER_STATEMENT: usize = 256;
const MAX_BUFFERED_ROLLUP_BYTES: usize = 32 << 20;

/// Entries whose sketches are stored in one allocation.
#[derive(Default)]
struct EntryBuffer {
    entries: Vec<(Day, SeriesId, Range<usize>)>,
    sketches: Vec<u8>,
}

impl EntryBuffer {
    #[inline]
    fn push(&mut self, entry: SketchEntry) {
        let start = self.sketches.len();
        self.sketches.extend_from_slice(entry.sketch);
        (self.entries).push((entry.day, entry.series_id, start..self.sketches.len()));
    }

    fn to_entries(&self) -> Vec<SketchEntry<'_>> {
        let to_entry = |(day, series_id, range): &(Day, SeriesId, Range<usize>)| SketchEntry {
            day: *day,
            series_id: *series_id,
            sketch: &self.sketches[range.clone()],
        };
        self.entries.iter().map(to_entry).collect()
    }
}

/// May be used only in a transaction that has the aggregation lock.
#[derive(Default)]
pub struct SketchPartitionWriter {
    /// The level of the shared segments.
    level: i64,
    /// The small sketches of the current partition.
    shared: EntryBuffer,
    dedicated: EntryBuffer,
    rows: Vec<StoredSegment>,
    buffered_bytes: usize,
    partitions: Vec<i64>,
}

impl SketchPartitionWriter {
    /// Entries must be grouped by partition.
    #[inline]
    pub fn write_entry(&mut self, db: &mut DbConnection, entry: SketchEntry) -> Result<()> {
        if entry.sketch.len() >= MIN_DEDICATED_SKETCH_BYTES {
            self.dedicated.push(entry);
            return match self.dedicated.entries.len() {
                DEDICATED_SKETCHES_PER_STATEMENT => self.flush_dedicated(db),
                _ => Ok(()),
            };
        }
        let first_entry = self.shared.entries.first();
        if first_entry.is_some_and(|first| first.1.partition() != entry.series_id.partition()) {
            self.finish_partition();
            if self.buffered_bytes >= BYTES_PER_STATEMENT {
                db.insert_segments(&std::mem::take(&mut self.rows))?;
                self.buffered_bytes = 0;
            }
        }
        self.shared.push(entry);
        Ok(())
    }

    /// Returns the partitions that have new shared segments.
    pub fn finish(mut self, db: &mut DbConnection) -> Result<Vec<i64>> {
        self.flush_dedicated(db)?;
        self.finish_partition();
        db.insert_segments(&self.rows)?;
        Ok(self.partitions)
    }

    fn finish_partition(&mut self) {
        let mut entries = self.shared.to_entries();
        if entries.is_empty() {
            return;
        }
        entries.sort_by_key(|entry| (entry.day, entry.series_id));
        let row = build_row(&entries, None, self.level);
        self.buffered_bytes += row.segment.data.len();
        self.partitions.push(row.partition);
        self.rows.push(row);
        self.shared.entries.clear();
        self.shared.sketches.clear();
    }

    fn flush_dedicated(&mut self, db: &mut DbConnection) -> Result<()> {
        let buffer = std::mem::take(&mut self.dedicated);
        let (mut entries, mut stored_segments) = (buffer.to_entries(), Vec::new());
        entries.sort_by_key(|entry| entry.day);
        for group in entries.chunk_by(|a, b| a.day == b.day) {
            let series_ids = group.iter().map(|entry| entry.series_id.0);
            stored_segments
                .extend(db.take_dedicated_segments(series_ids, to_last_slot(group[0].day))?);
        }
        for segment in &stored_segments {
            entries.extend(decode_or_quarantine(db, segment)?);
        }
        let mut rows = Vec::new();
        merge_entries(entries, |entry| {
            rows.push(build_row(&[entry], Some(entry.series_id.0), 0));
            Ok(())
        })?;
        db.insert_segments(&rows)
    }
}

fn to_last_slot(day: Day) -> Slot {
    (day + 1) * SLOTS_PER_DAY - 1
}

/// `entries` must be sorted, and not empty.
fn build_row(entries: &[SketchEntry], series_id: Option<i64>, level: i64) -> StoredSegment {
    let mut writer = SketchWriter::default();
    entries.iter().for_each(|&entry| writer.add_entry(entry));
    StoredSegment {
        partition: entries[0].series_id.partition(),
        series_id,
        level,
        id: store::generate_random_id(),
        segment: EncodedSegment {
            first_slot: entries[0].day * SLOTS_PER_DAY,
            last_slot: to_last_slot(entries[entries.len() - 1].day),
            data: writer.finish(),
            ..EncodedSegment::default()
        },
    }
}

/// Returns the entries of the just-deleted `segment`, or moves it to `click_quarantine` if it is
/// undecodable.
fn decode_or_quarantine<'a>(
    db: &mut DbConnection,
    segment: &'a [u8],
) -> Result<Vec<SketchEntry<'a>>> {
    decode_entries(segment).or_else(|_| quarantine_segment(db, segment).map(|()| Vec::new()))
}

/// Calls `callback` with the union of the entries of each day and series, in that order.
fn merge_entries(
    mut entries: Vec<SketchEntry>,
    mut callback: impl FnMut(SketchEntry) -> Result<()>,
) -> Result<()> {
    let (mut union, get_key) = (Sketch::default(), |entry: &SketchEntry| {
        (entry.day, entry.series_id)
    });
    entries.sort_by_key(get_key);
    for group in entries.chunk_by(|a, b| get_key(a) == get_key(b)) {
        let sketch = union.replace_with_union(group.iter().map(|entry| entry.sketch));
        callback(SketchEntry { sketch, ..group[0] })?;
    }
    Ok(())
}

/// Merges the just-deleted `segments` of one partition at `level`, without the series in the sorted
/// `deleted_ids`. Returns the partition, unless it is now empty.
pub fn rewrite_sketch_segments<'a>(
    db: &mut DbConnection,
    segments: impl Iterator<Item = &'a [u8]>,
    level: i64,
    deleted_ids: &[i64],
) -> Result<Vec<i64>> {
    let mut entries = Vec::new();
    for segment in segments {
        entries.extend(decode_or_quarantine(db, segment)?);
    }
    entries.retain(|entry| deleted_ids.binary_search(&entry.series_id.0).is_err());
    let mut writer = SketchPartitionWriter {
        level,
        ..SketchPartitionWriter::default()
    };
    merge_entries(entries, |entry| writer.write_entry(db, entry))?;
    writer.finish(db)
}

/// Returns the visitor count of the union of the sorted `series_ids`, for each day that overlaps
/// `slots` and has visitors.
pub fn count_daily_visitors(
    db: &mut DbConnection,
    series_ids: &[SeriesId],
    slots: &Range<Slot>,
) -> Result<BTreeMap<Day, u64>> {
    let (mut unions, days) = (
        BTreeMap::<Day, LazyUnion>::new(),
        slots.start / SLOTS_PER_DAY..=(slots.end - 1) / SLOTS_PER_DAY,
    );
    db.for_each_selected_segment(&SeriesId::select_segments(series_ids, slots), |segment| {
        let mut reader = SketchReader::new(segment)?;
        while let Some(entry) = reader.next_entry()? {
            if days.contains(&entry.day) && series_ids.binary_search(&entry.series_id).is_ok() {
                unions
                    .entry(entry.day)
                    .or_default()
                    .add_encoded(entry.sketch);
            }
        }
        Ok(())
    })?;
    let mut sketch = Sketch::default();
    let estimate_day = |(day, union): (Day, LazyUnion)| {
        sketch.clear();
        union.merge_into(&mut sketch);
        (day, sketch.estimate_cardinality())
    };
    Ok(unions.into_iter().map(estimate_day).collect())
}

/// Merges links' sketches by rollup set, which many links share, and only then by rollup.
#[derive(Default)]
pub struct RollupSketches {
    unions: HashMap<(RollupSet, Day), LazyUnion>,
    buffered_bytes: usize,
    partitions: Vec<i64>,
}

impl RollupSketches {
    #[inline]
    pub fn add_entry(
        &mut self,
        db: &mut DbConnection,
        rollup_set: &RollupSet,
        entry: SketchEntry,
    ) -> Result<()> {
        let union = self
            .unions
            .entry((Rc::clone(rollup_set), entry.day))
            .or_insert_with(|| {
                self.buffered_bytes += size_of::<LazyUnion>() + size_of_val(&**rollup_set);
                LazyUnion::default()
            });
        self.buffered_bytes += union.add_encoded(entry.sketch);
        match self.buffered_bytes {
            ..MAX_BUFFERED_ROLLUP_BYTES => Ok(()),
            _ => self.flush(db),
        }
    }

    /// Returns the partitions that have new shared segments.
    pub fn finish(mut self, db: &mut DbConnection) -> Result<Vec<i64>> {
        self.flush(db)?;
        Ok(self.partitions)
    }

    fn flush(&mut self, db: &mut DbConnection) -> Result<()> {
        let mut parts = Vec::new();
        for ((rollup_set, day), union) in &self.unions {
            parts.extend(
                rollup_set
                    .iter()
                    .map(|&rollup_id| ((rollup_id, *day), union)),
            );
        }
        parts.sort_unstable_by_key(|&(key, _)| key);
        let (mut writer, mut sketch) = (SketchPartitionWriter::default(), Sketch::default());
        for group in parts.chunk_by(|a, b| a.0 == b.0) {
            let (rollup_id, day) = group[0].0;
            sketch.clear();
            group
                .iter()
                .for_each(|(_, union)| union.merge_into(&mut sketch));
            let entry = SketchEntry {
                day,
                series_id: SeriesId::for_rollup_visitors(rollup_id),
                sketch: sketch.as_encoded(),
            };
            writer.write_entry(db, entry)?;
        }
        self.partitions.extend(writer.finish(db)?);
        self.unions.clear();
        self.buffered_bytes = 0;
        Ok(())
    }
}
