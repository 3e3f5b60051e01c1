//! Writes segments, and rewrites them to compact them, to expire visitor dimensions, or to remove
//! links.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::segment::{SegmentReader, SegmentWriter, is_valid_segment};
use super::{
    Bucket, BucketList, SLOTS_PER_DAY, SeriesId, Slot, is_visitor_partition, timestamp_to_slot,
};
use crate::clicks::dimensions::ValueInterner;
use crate::clicks::visitors::rewrite_sketch_segments;
use crate::model::{Millis, now_ms};
use crate::store::{
    self, DbConnection, EncodedSegment, QueryTimeout, Result, Store, StoredSegment,
};

/// A series' completed buckets move to dedicated segments once they reach about this size. This
/// bounds how much data of other series a query fetches.
const MIN_DEDICATED_SEGMENT_BYTES: usize = 4 << 10;
const MAX_DEDICATED_SEGMENT_BYTES: usize = 32 << 10;
const BYTES_PER_STATEMENT: usize = 1 << 20;
const PARTITIONS_PER_STATEMENT: usize = 16;
const EXPIRED_SEGMENTS_PER_STATEMENT: i64 = 16;
/// Maintenance commits about this often, since it blocks SQLite's other writers.
pub(super) const MAINTENANCE_COMMIT_INTERVAL: Duration = Duration::from_millis(100);

/// Encodes the buckets of series as segment rows.
pub struct PartitionWriter {
    current_slot: Slot,
    /// The partition and level of the segment in `shared_writer`.
    partition_and_level: (i64, i64),
    shared_writer: SegmentWriter,
    dedicated_writer: SegmentWriter,
    rows: Vec<StoredSegment>,
    buffered_bytes: usize,
    last_id: i64,
    partitions: Vec<i64>,
}

impl PartitionWriter {
    pub fn new() -> Self {
        Self {
            current_slot: timestamp_to_slot(now_ms()),
            partition_and_level: (0, 0),
            shared_writer: SegmentWriter::default(),
            dedicated_writer: SegmentWriter::default(),
            rows: Vec::new(),
            buffered_bytes: 0,
            last_id: store::generate_random_id() / 2,
            partitions: Vec::new(),
        }
    }

    /// Series must be grouped by partition and sorted by id, and `buckets` must be sorted by slot.
    pub fn write_series<'a>(
        &mut self,
        db: &mut DbConnection,
        interner: &ValueInterner,
        series_id: SeriesId,
        level: i64,
        buckets: impl Iterator<Item = Bucket<'a>> + Clone,
    ) -> Result<()> {
        if self.partition_and_level != (series_id.partition(), level) {
            self.finish_partition(interner);
            self.partition_and_level = (series_id.partition(), level);
        }
        let estimate_size = |bucket: &Bucket| 4 + 2 * bucket.values.len();
        let last_complete_slot = self.current_slot - series_id.slots_per_bucket();
        let is_complete = |bucket: &Bucket| bucket.slot <= last_complete_slot;
        let complete_buckets = buckets.clone().take_while(is_complete);
        let mut remaining_bytes: usize =
            complete_buckets.map(|bucket| estimate_size(&bucket)).sum();
        let mut buckets = buckets.peekable();
        while remaining_bytes >= MIN_DEDICATED_SEGMENT_BYTES {
            let leftover_bytes = remaining_bytes.saturating_sub(MAX_DEDICATED_SEGMENT_BYTES);
            let next_bucket = || {
                let bucket = buckets.next_if(|_| remaining_bytes > leftover_bytes)?;
                remaining_bytes -= estimate_size(&bucket);
                Some(bucket)
            };
            self.dedicated_writer
                .add_series(interner, series_id, std::iter::from_fn(next_bucket));
            let segment = self.dedicated_writer.finish(interner);
            self.buffer_segment(Some(series_id.0), segment);
        }
        self.shared_writer.add_series(interner, series_id, buckets);
        if self.buffered_bytes >= BYTES_PER_STATEMENT {
            db.insert_segments(&std::mem::take(&mut self.rows))?;
            self.buffered_bytes = 0;
        }
        Ok(())
    }

    /// Returns the partitions that have new segments.
    pub fn finish(mut self, db: &mut DbConnection, interner: &ValueInterner) -> Result<Vec<i64>> {
        self.finish_partition(interner);
        db.insert_segments(&self.rows)?;
        Ok(self.partitions)
    }

    fn finish_partition(&mut self, interner: &ValueInterner) {
        let segment = self.shared_writer.finish(interner);
        self.partitions
            .extend(segment.is_some().then_some(self.partition_and_level.0));
        self.buffer_segment(None, segment);
    }

    fn buffer_segment(&mut self, series_id: Option<i64>, segment: Option<EncodedSegment>) {
        let ((partition, level), Some(segment)) = (self.partition_and_level, segment) else {
            return;
        };
        self.buffered_bytes += segment.data.len();
        self.last_id += 1;
        self.rows.push(StoredSegment {
            partition,
            series_id,
            level,
            id: self.last_id,
            segment,
        });
    }
}

/// The changes to apply when rewriting segments.
#[derive(Default)]
pub(super) struct RewriteOptions<'a> {
    pub increments_level: bool,
    /// Buckets before this slot lose their visitor dimensions.
    pub detail_from: Slot,
    /// Series ids, which must be sorted.
    pub deleted_ids: &'a [i64],
}

/// Merges just-deleted `segments`, given as `(partition, level, data)`, into one segment per
/// partition. An undecodable segment is moved to `click_quarantine`.
pub(super) fn rewrite_segments(
    db: &mut DbConnection,
    mut segments: Vec<(i64, i64, Vec<u8>)>,
    options: &RewriteOptions,
) -> Result<Vec<i64>> {
    let is_invalid = |(partition, _, data): &mut (i64, i64, Vec<u8>)| {
        !is_visitor_partition(*partition) && !is_valid_segment(data)
    };
    for (.., data) in segments.extract_if(.., is_invalid) {
        quarantine_segment(db, &data)?;
    }
    segments.sort_unstable_by_key(|&(partition, level, _)| (partition, level));
    let (mut interner, mut writer) = (ValueInterner::default(), PartitionWriter::new());
    let (mut buckets, mut merged, mut scratch) =
        (BucketList::default(), BucketList::default(), Vec::new());
    let mut partitions = Vec::new();
    for segments in segments.chunk_by(|a, b| a.0 == b.0) {
        let level = segments[segments.len() - 1].1 + i64::from(options.increments_level);
        if is_visitor_partition(segments[0].0) {
            let segments = segments.iter().map(|(.., data)| &data[..]);
            partitions.extend(rewrite_sketch_segments(
                db,
                segments,
                level,
                options.deleted_ids,
            )?);
            continue;
        }
        let (mut value_ids, mut series_list) = (Vec::new(), Vec::new());
        for (_, _, data) in segments {
            let reader = SegmentReader::new(data)?;
            series_list.extend(
                reader
                    .decode_series()?
                    .into_iter()
                    .map(|series| (series, value_ids.len())),
            );
            value_ids.push(interner.intern_all(&reader.names));
        }
        series_list.retain(|(series, _)| {
            options
                .deleted_ids
                .binary_search(&series.series_id.0)
                .is_err()
        });
        series_list.sort_by_key(|(series, _)| series.series_id);
        for group in series_list.chunk_by(|a, b| a.0.series_id == b.0.series_id) {
            for &(series, segment_index) in group {
                series.for_each_bucket(&mut scratch, |bucket| {
                    let value_counts = (bucket.values.iter())
                        .map(|&(value, clicks)| (value_ids[segment_index][value as usize], clicks))
                        .filter(|&(value, _)| {
                            bucket.slot >= options.detail_from
                                || !interner.resolve_id(value).0.describes_client()
                        });
                    buckets.push(bucket.slot, bucket.count, value_counts);
                })?;
            }
            let series_id = group[0].0.series_id;
            buckets.merge_into(&mut merged, series_id, &interner);
            writer.write_series(db, &interner, series_id, level, merged.iter())?;
            merged.clear();
        }
    }
    partitions.extend(writer.finish(db, &interner)?);
    Ok(partitions)
}

/// Stores the just-deleted, undecodable `segment` in `click_quarantine`.
pub fn quarantine_segment(db: &mut DbConnection, segment: &[u8]) -> Result<()> {
    tracing::error!("moving an undecodable row of carom.click_history to carom.click_quarantine");
    db.quarantine_batches(&[(segment, "undecodable segment")], now_ms())
}

/// Whether a partition has enough segments at `level` to compact them into one at the next level.
/// The threshold varies by partition, so that steady traffic does not make all of them due in the
/// same aggregation.
fn needs_compaction(partition: i64, level: i64, segment_count: i64) -> bool {
    segment_count
        >= if level == 0 {
            8 + partition.rem_euclid(8)
        } else {
            3
        }
}

/// Compacts those of `partitions` that need it. Any that it skips are rechecked when they next get
/// a segment.
pub fn compact_partitions(store: &Store, mut partitions: Vec<i64>) -> Result<()> {
    while !partitions.is_empty() {
        let mut due_by_level = BTreeMap::<i64, Vec<i64>>::new();
        for (partition, level, segment_count) in store.read(QueryTimeout::Background, |db| {
            db.count_shared_segments(&partitions)
        })? {
            if needs_compaction(partition, level, segment_count) {
                due_by_level.entry(level).or_default().push(partition);
            }
        }
        partitions.clear();
        let steps = due_by_level.iter().flat_map(|(&level, partitions)| {
            (partitions.chunks(PARTITIONS_PER_STATEMENT)).map(move |partitions| (level, partitions))
        });
        let steps: Vec<_> = steps.collect();
        let mut completed_count = 0;
        while completed_count < steps.len() {
            let step_count = store.write(QueryTimeout::Background, |db| {
                run_compaction_steps(db, &steps[completed_count..])
            })?;
            if step_count == 0 {
                return Ok(());
            }
            completed_count += step_count;
        }
        partitions.extend(due_by_level.into_values().flatten());
    }
    Ok(())
}

/// Returns the number of steps completed, which is zero if another node has the aggregation lock.
fn run_compaction_steps(db: &mut DbConnection, steps: &[(i64, &[i64])]) -> Result<usize> {
    if !db.try_lock_aggregation()? {
        return Ok(0);
    }
    let started_at = Instant::now();
    for (completed_count, &(level, partitions)) in (1..).zip(steps) {
        let segments = db.take_shared_segments(partitions, level..level + 1)?;
        rewrite_segments(
            db,
            segments,
            &RewriteOptions {
                increments_level: true,
                ..RewriteOptions::default()
            },
        )?;
        if started_at.elapsed() >= MAINTENANCE_COMMIT_INTERVAL {
            return Ok(completed_count);
        }
    }
    Ok(steps.len())
}

/// Removes the visitor dimensions of the UTC days that ended before `cutoff`. Returns whether more
/// work may remain.
pub fn expire_dimensions(store: &Store, cutoff: Millis) -> Result<bool> {
    let detail_from = timestamp_to_slot(cutoff) / SLOTS_PER_DAY * SLOTS_PER_DAY;
    if !store.read(QueryTimeout::Interactive, |db| {
        db.has_detail_before(detail_from)
    })? {
        return Ok(false);
    }
    let partitions = store.write(QueryTimeout::Background, |db| {
        let (started_at, mut partitions) = (Instant::now(), Vec::new());
        let has_lock = db.try_lock_aggregation()?;
        while has_lock && started_at.elapsed() < MAINTENANCE_COMMIT_INTERVAL {
            let segments =
                db.take_segments_with_detail(detail_from, EXPIRED_SEGMENTS_PER_STATEMENT)?;
            if segments.is_empty() {
                break;
            }
            partitions.extend(rewrite_segments(
                db,
                segments,
                &RewriteOptions {
                    detail_from,
                    ..RewriteOptions::default()
                },
            )?);
        }
        Ok::<_, store::Error>(partitions)
    })?;
    compact_partitions(store, partitions).map(|()| true)
}
