//! Reassigns a link's past clicks between rollups when it is retagged or deleted.
//!
//! Its buckets are added to the rollups that it joined and subtracted from those that it left. A
//! deleted link's own time series is then removed. The changes are computed by comparing its totals
//! page with its row, so enqueueing a link is idempotent.
//!
//! A sketch cannot be subtracted, so the visitors of a link that leaves a rollup are recorded as
//! departed. See `visitor_counts`.

use std::collections::BTreeMap;
use std::time::Instant;

use super::partitions::{
    MAINTENANCE_COMMIT_INTERVAL, RewriteOptions, compact_partitions, rewrite_segments,
};
use super::rollup::compute_next_rollup_set;
use super::segment::{SegmentReader, is_valid_segment};
use super::{
    Bucket, RollupAccumulator, RollupSet, SeriesId, is_deleted, load_rollup_sets, to_departures_id,
};
use crate::clicks::aggregate::accumulator;
use crate::clicks::dimensions::ValueInterner;
use crate::clicks::totals_page;
use crate::clicks::visitors::RollupSketches;
use crate::clicks::visitors::segment::decode_entries;
use crate::model::LinkId;
use crate::store::{DbConnection, QueryTimeout, Result, Store};

const MAX_LINKS_PER_COMMIT: i64 = 8192;

struct Reassignment {
    link: LinkId,
    /// The index of its page among the loaded pages.
    page_index: usize,
    rollup_set: RollupSet,
    removed_rollups: RollupSet,
    added_rollups: RollupSet,
}

#[derive(Default)]
struct Reassigner {
    interner: ValueInterner,
    rollups: RollupAccumulator,
    visitors: RollupSketches,
}

/// Processes the queue for one short transaction. Returns false if the queue is empty or another
/// node has the aggregation lock.
pub fn process_reassignments(store: &Store) -> Result<bool> {
    if !store.read(QueryTimeout::Interactive, |db| {
        db.has_pending_reassignments()
    })? {
        return Ok(false);
    }
    let partitions = store.write(QueryTimeout::Background, |db| {
        match db.try_lock_aggregation()? {
            true => reassign_queued_links(db).map(Some),
            false => Ok(None),
        }
    })?;
    partitions.map_or(Ok(false), |partitions| {
        compact_partitions(store, partitions).map(|()| true)
    })
}

fn reassign_queued_links(db: &mut DbConnection) -> Result<Vec<i64>> {
    let links = db.dequeue_reassignments(MAX_LINKS_PER_COMMIT)?;
    let mut page_numbers: Vec<_> = links
        .iter()
        .map(|&link| totals_page::to_page_number(link))
        .collect();
    page_numbers.dedup();
    let mut pages = accumulator::read_pages(db, &page_numbers)?;
    let mut reassignments = Vec::new();
    for (&link, loaded_set) in links.iter().zip(load_rollup_sets(db, &links)?) {
        let page_index = page_numbers
            .partition_point(|&page_number| page_number < totals_page::to_page_number(link));
        if let Some(old_set) = pages[page_index].get_rollup_set(link)
            && let rollup_set = compute_next_rollup_set(old_set, loaded_set)
            && rollup_set != *old_set
        {
            let (removed_rollups, added_rollups) = (
                set_difference(old_set, &rollup_set),
                set_difference(&rollup_set, old_set),
            );
            reassignments.push(Reassignment {
                link,
                page_index,
                rollup_set,
                removed_rollups,
                added_rollups,
            });
        }
    }

    let (mut reassigner, mut completed_count, deadline) = (
        Reassigner::default(),
        0,
        Instant::now() + MAINTENANCE_COMMIT_INTERVAL,
    );
    for group in
        reassignments.chunk_by(|a, b| SeriesId(a.link).partition() == SeriesId(b.link).partition())
    {
        completed_count += reassigner.reassign_partition(db, group, deadline)?;
        if Instant::now() >= deadline {
            break;
        }
    }
    let (completed, deferred) = reassignments.split_at(completed_count);
    for group in completed.chunk_by(|a, b| a.page_index == b.page_index) {
        let page_index = group[0].page_index;
        group.iter().for_each(|reassignment| {
            pages[page_index].set_rollup_set(reassignment.link, &reassignment.rollup_set)
        });
        accumulator::write_pages(
            db,
            &page_numbers[page_index..=page_index],
            &pages[page_index..=page_index],
        )?;
    }
    db.enqueue_reassignments(deferred.iter().map(|reassignment| reassignment.link))?;
    let mut partitions = reassigner.rollups.finish(db, &reassigner.interner)?;
    partitions.extend(reassigner.visitors.finish(db)?);
    Ok(partitions)
}

fn set_difference(rollup_set: &RollupSet, excluded: &RollupSet) -> RollupSet {
    let rollup_ids = rollup_set.iter().copied();
    rollup_ids
        .filter(|rollup_id| !excluded.contains(rollup_id))
        .collect()
}

/// Deletes the clicks, targets and visitors of `links`, which must be sorted and in one partition.
fn delete_link_series(db: &mut DbConnection, links: &[LinkId]) -> Result<()> {
    let Some(&first_link) = links.first() else {
        return Ok(());
    };
    for to_series_id in [SeriesId, SeriesId::for_targets, SeriesId::for_visitors] {
        let partition = to_series_id(first_link).partition();
        let deleted_ids = &Vec::from_iter(links.iter().map(|&link| to_series_id(link).0));
        db.delete_dedicated_segments(partition, deleted_ids)?;
        let segments = db.take_shared_segments(&[partition], 0..i64::MAX)?;
        rewrite_segments(
            db,
            segments,
            &RewriteOptions {
                deleted_ids,
                ..RewriteOptions::default()
            },
        )?;
    }
    Ok(())
}

impl Reassigner {
    /// Returns the number of links reassigned: all of them, unless `deadline` passed.
    fn reassign_partition(
        &mut self,
        db: &mut DbConnection,
        mut reassignments: &[Reassignment],
        deadline: Instant,
    ) -> Result<usize> {
        let partition = SeriesId(reassignments[0].link).partition();
        for link in db.find_series_with_dedicated_segments(
            reassignments.iter().map(|reassignment| reassignment.link),
        )? {
            for segment in db.get_segments(partition, Some(link))? {
                self.reassign_segment(db, &segment, reassignments)?;
            }
            if Instant::now() >= deadline {
                reassignments = &reassignments
                    [..reassignments.partition_point(|reassignment| reassignment.link <= link)];
                break;
            }
        }
        for segment in db.get_segments(partition, None)? {
            self.reassign_segment(db, &segment, reassignments)?;
        }
        self.add_visitors(db, reassignments)?;
        let deleted = reassignments
            .iter()
            .filter(|reassignment| is_deleted(&reassignment.rollup_set));
        delete_link_series(
            db,
            &Vec::from_iter(deleted.map(|reassignment| reassignment.link)),
        )?;
        Ok(reassignments.len())
    }

    fn add_visitors(
        &mut self,
        db: &mut DbConnection,
        reassignments: &[Reassignment],
    ) -> Result<()> {
        let additions = BTreeMap::from_iter(reassignments.iter().map(|reassignment| {
            let departures = reassignment
                .removed_rollups
                .iter()
                .copied()
                .map(to_departures_id);
            let rollup_ids = reassignment.added_rollups.iter().copied().chain(departures);
            (
                SeriesId::for_visitors(reassignment.link),
                RollupSet::from_iter(rollup_ids),
            )
        }));
        let Some(partition) = additions
            .keys()
            .next()
            .map(|series_id| series_id.partition())
        else {
            return Ok(());
        };
        let dedicated_ids =
            db.find_series_with_dedicated_segments(additions.keys().map(|id| id.0))?;
        for series_id in dedicated_ids.into_iter().map(Some).chain([None]) {
            for segment in db.get_segments(partition, series_id)? {
                for entry in decode_entries(&segment).unwrap_or_default() {
                    if let Some(added_rollups) = additions.get(&entry.series_id) {
                        self.visitors.add_entry(db, added_rollups, entry)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn reassign_segment(
        &mut self,
        db: &mut DbConnection,
        segment: &[u8],
        reassignments: &[Reassignment],
    ) -> Result<()> {
        if !is_valid_segment(segment) {
            return Ok(());
        }
        let reader = SegmentReader::new(segment)?;
        let value_ids = self.interner.intern_all(&reader.names);
        let (mut scratch, mut value_counts) = (Vec::new(), Vec::new());
        for series in reader.decode_series()? {
            let Ok(index) = reassignments
                .binary_search_by_key(&series.series_id.0, |reassignment| reassignment.link)
            else {
                continue;
            };
            let Reassignment {
                link,
                removed_rollups,
                added_rollups,
                ..
            } = &reassignments[index];
            series.for_each_bucket(&mut scratch, |bucket| {
                value_counts.clear();
                value_counts.extend(
                    bucket
                        .values
                        .iter()
                        .map(|&(value, clicks)| (value_ids[value as usize], clicks)),
                );
                for (rollup_set, sign) in [(removed_rollups, -1), (added_rollups, 1)] {
                    if !rollup_set.is_empty() {
                        self.rollups.add_bucket(
                            rollup_set,
                            *link,
                            Bucket {
                                values: &value_counts,
                                ..bucket
                            },
                            sign,
                        );
                    }
                }
            })?;
        }
        if self.rollups.flush_if_full(db, &self.interner)? {
            self.interner = ValueInterner::default();
        }
        Ok(())
    }
}
