//! Aggregates pending batches into the totals and the time series, and deletes them, in one
//! transaction.
//!
//! One node aggregates at a time. Under load it delays, since aggregating many batches touches
//! hardly more rows than aggregating one.

pub(super) mod accumulator;
mod quarantine;
mod supplements;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use self::accumulator::ClickAccumulator;
use self::supplements::SupplementAggregator;
use super::batch::{BatchEntry, BatchReader};
use super::dimensions::ValueId;
use super::timeseries::{self, ClickCount, Slot};
use super::totals_page::{self, LINKS_PER_PAGE};
use super::visitors::DailyKeys;
use crate::metrics::Metrics;
use crate::model::{Millis, now_ms};
use crate::runtime::{self, threads};
use crate::store::{self, DatabaseLocation, DbConnection, PendingBatch, QueryTimeout, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A backlog of up to this size, about 1,000 links, is aggregated immediately. Above it, the delay
/// grows with the click rate.
const LOW_TRAFFIC_BYTES: f64 = 4_000.0;
/// Longer than a node's interval between batches, so it indicates that traffic has stopped.
const IDLE_TIMEOUT: Duration = Duration::from_millis(750);
const MAX_AGGREGATION_DELAY: Duration = Duration::from_secs(40);
const MAX_AGGREGATION_BYTES: usize = 16 << 20;
/// An aggregation blocks SQLite's other writers, which must still meet their deadlines. The cost
/// per byte depends on the machine and the number of tags, so each aggregation's size is derived
/// from the previous one's duration.
const SQLITE_TARGET_DURATION: Duration = Duration::from_millis(400);
const MIN_SQLITE_AGGREGATION_BYTES: usize = 256 << 10;
const MAX_SQLITE_AGGREGATION_BYTES: usize = 6 << 20;
const MAX_AGGREGATION_BATCHES: i64 = 1_000;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);

/// If `retention` is set, the thread also expires visitor dimensions older than that.
pub(super) fn spawn_aggregator(
    store: Arc<Store>,
    retention: Option<Duration>,
    visitor_keys: Arc<DailyKeys>,
    metrics: Metrics,
) {
    let (mut scheduler, mut next_expiry_at) = (AggregationScheduler::default(), Instant::now());
    let (mut max_bytes, threshold_bytes) = get_size_limits(&store);
    let mut next_prune_at = Instant::now();
    let mut run_iteration = move || {
        let batches = list_pending_batches(&store)?;
        let is_due = scheduler.is_due(&batches, threshold_bytes, Instant::now());
        if is_due {
            aggregate_batches(&store, &batches, &mut max_bytes, &metrics)?;
        }
        // After the aggregation, so that the pending batches of an old backup are still counted.
        if (is_due || batches.is_empty())
            && next_prune_at <= Instant::now()
            && quarantine::prune_high_water_marks(&store)?
        {
            next_prune_at = Instant::now() + EXPIRY_INTERVAL;
        }
        timeseries::process_reassignments(&store)?;
        visitor_keys.refresh_if_due(&store)?;
        if let Some(retention) = retention.filter(|_| next_expiry_at <= Instant::now()) {
            let retention_ms = Millis::try_from(retention.as_millis()).unwrap_or(Millis::MAX);
            if !timeseries::expire_dimensions(&store, now_ms() - retention_ms)? {
                next_expiry_at = Instant::now() + EXPIRY_INTERVAL;
            }
        }
        Ok(())
    };
    let mut has_logged_error = false;
    runtime::spawn_periodic(
        threads::CLICK_AGGREGATOR,
        POLL_INTERVAL,
        move || match run_iteration() {
            Ok(()) => has_logged_error = false,
            Err(store::Error::Unavailable(_)) => {}
            Err(error) if !std::mem::replace(&mut has_logged_error, true) => {
                tracing::error!("cannot aggregate clicks: {error}");
            }
            Err(_) => {}
        },
    );
}

/// Aggregates the currently pending batches, so that the totals are exact once this node has
/// stopped. On an error the batches stay in the database for the next node to aggregate.
pub fn aggregate_pending(store: &Store, metrics: &Metrics) {
    let Ok(mut batches) = list_pending_batches(store) else {
        return;
    };
    let (mut max_bytes, _) = get_size_limits(store);
    let newest_id = batches.last().map(|&(id, _)| id);
    while batches
        .first()
        .zip(newest_id)
        .is_some_and(|(&(id, _), newest_id)| id <= newest_id)
    {
        match aggregate_batches(store, &batches, &mut max_bytes, metrics) {
            Ok(true) => {}
            Ok(false) => thread::sleep(POLL_INTERVAL / 10),
            Err(_) => return,
        }
        batches = list_pending_batches(store).unwrap_or_default();
    }
}

/// Returns the byte limit of the first aggregation, and the backlog size at which one is due.
fn get_size_limits(store: &Store) -> (usize, usize) {
    match store.location() {
        DatabaseLocation::Postgres(_) => (MAX_AGGREGATION_BYTES, MAX_AGGREGATION_BYTES),
        DatabaseLocation::Sqlite(_) => (MIN_SQLITE_AGGREGATION_BYTES, MAX_SQLITE_AGGREGATION_BYTES),
    }
}

/// Returns the next limit for SQLite after aggregating `bytes` in `elapsed`. An aggregation that
/// was neither full nor slow leaves it unchanged.
fn adjust_max_bytes(max_bytes: usize, bytes: usize, elapsed: Duration) -> usize {
    if bytes < max_bytes && elapsed < SQLITE_TARGET_DURATION {
        return max_bytes;
    }
    let factor = SQLITE_TARGET_DURATION.div_duration_f64(elapsed).min(2.0);
    ((bytes as f64 * factor) as usize)
        .clamp(MIN_SQLITE_AGGREGATION_BYTES, MAX_SQLITE_AGGREGATION_BYTES)
}

fn list_pending_batches(store: &Store) -> store::Result<Vec<(i64, usize)>> {
    store.read(QueryTimeout::Interactive, |db| {
        db.list_pending_batches(MAX_AGGREGATION_BATCHES)
    })
}

/// Decides when to aggregate, from how long the oldest and newest pending batch ids have been
/// unchanged. It needs no synchronized clock.
#[derive(Default)]
struct AggregationScheduler {
    oldest: Option<(i64, Instant)>,
    newest: Option<(i64, Instant)>,
    /// Batches up to this id were due, and remain due if they need several aggregations.
    last_due_id: Option<i64>,
}

impl AggregationScheduler {
    fn is_due(&mut self, batches: &[(i64, usize)], max_bytes: usize, now: Instant) -> bool {
        let (Some(oldest), Some(newest)) = (batches.first(), batches.last()) else {
            return false;
        };
        let update_age = |observed: &mut Option<(i64, Instant)>, id| {
            *observed = observed.filter(|&(observed_id, _)| observed_id == id);
            now - observed.get_or_insert((id, now)).1
        };
        let (oldest_age, idle_time) = (
            update_age(&mut self.oldest, oldest.0),
            update_age(&mut self.newest, newest.0),
        );
        let bytes: usize = batches.iter().map(|&(_, bytes)| bytes).sum();
        if bytes as f64 <= LOW_TRAFFIC_BYTES * (1.0 + oldest_age.as_secs_f64()).powi(2)
            || bytes >= max_bytes
            || batches.len() as i64 == MAX_AGGREGATION_BATCHES
            || oldest_age >= MAX_AGGREGATION_DELAY
            || idle_time >= IDLE_TIMEOUT
        {
            self.last_due_id = Some(newest.0);
        }
        Some(oldest.0) <= self.last_due_id
    }
}

/// Aggregates the oldest batches in `pending`. Returns false if another node has the aggregation
/// lock.
fn aggregate_batches(
    store: &Store,
    pending: &[(i64, usize)],
    max_bytes: &mut usize,
    metrics: &Metrics,
) -> store::Result<bool> {
    let (mut ids, mut bytes) = (Vec::new(), 0);
    for &(id, size) in pending {
        if bytes < *max_bytes {
            ids.push(id);
            bytes += size;
        }
    }
    let result = store.write(QueryTimeout::Background, |db| {
        if !db.try_lock_aggregation()? {
            return Ok(None);
        }
        let (started_at, batches) = (Instant::now(), db.take_batches(&ids)?);
        let (batches, quarantine_reasons) = quarantine::quarantine_invalid_batches(db, &batches)?;
        apply_batches(db, &batches)
            .map(|partitions| Some((partitions, quarantine_reasons, started_at.elapsed())))
    })?;
    let Some((partitions, quarantine_reasons, elapsed)) = result else {
        return Ok(false);
    };
    for reason in quarantine_reasons {
        metrics.click_batches_quarantined.inc();
        tracing::error!(reason, "moved a click batch to carom.click_quarantine");
    }
    if let DatabaseLocation::Sqlite(_) = store.location() {
        *max_bytes = adjust_max_bytes(*max_bytes, bytes, elapsed);
    }
    metrics.click_folds.inc();
    timeseries::compact_partitions(store, partitions).map(|()| true)
}

/// The read position in one batch.
struct BatchCursor<'a> {
    supplement: Option<&'a [u8]>,
    reader: BatchReader<'a>,
    slot: Slot,
    /// The accumulator's value id for each of the batch's names.
    values: Vec<ValueId>,
    next_entry: Option<BatchEntry>,
}

/// Merges the batches one totals page at a time, so that memory does not grow with their link
/// count. Returns the partitions that have new segments.
fn apply_batches(db: &mut DbConnection, batches: &[&PendingBatch]) -> store::Result<Vec<i64>> {
    let (mut accumulator, mut cursors) = (ClickAccumulator::new(), Vec::new());
    for batch in batches {
        let mut reader = BatchReader::new(&batch.counts)?;
        // A future timestamp would never expire, and would remain the link's last click.
        reader.timestamp = reader.timestamp.clamp(0, now_ms());
        cursors.push(BatchCursor {
            supplement: batch.supplement.as_deref(),
            slot: timeseries::timestamp_to_slot(reader.timestamp),
            values: accumulator.interner.intern_all(&reader.names),
            next_entry: reader.next_entry()?,
            reader,
        });
    }
    cursors.sort_by_key(|cursor| cursor.reader.timestamp);
    let supplements = cursors
        .iter()
        .filter_map(|cursor| Some((cursor.slot, cursor.supplement?)));
    accumulator.supplements = Some(SupplementAggregator::new(supplements));
    let mut entries_by_link = vec![Vec::new(); LINKS_PER_PAGE];
    while let Some(min_link_id) = cursors
        .iter()
        .filter_map(|cursor| Some(cursor.next_entry?.link))
        .min()
    {
        let is_on_page = |entry: &BatchEntry| {
            totals_page::to_page_number(entry.link) == totals_page::to_page_number(min_link_id)
        };
        for (cursor_index, cursor) in cursors.iter_mut().enumerate() {
            while let Some(entry) = cursor.next_entry.filter(is_on_page) {
                entries_by_link[totals_page::to_page_index(entry.link)].push((cursor_index, entry));
                cursor.next_entry = cursor.reader.next_entry()?;
            }
        }
        for entries in &mut entries_by_link {
            let Some(&(latest_index, BatchEntry { link, .. })) = entries.last() else {
                continue;
            };
            accumulator.start_link(db, link, cursors[latest_index].reader.timestamp)?;
            for group in entries.chunk_by(|a, b| cursors[a.0].slot == cursors[b.0].slot) {
                let mut count = ClickCount::default();
                for (
                    cursor_index,
                    BatchEntry {
                        profile, clicks, ..
                    },
                ) in group
                {
                    let clicks = i64::from(*clicks);
                    count += ClickCount {
                        clicks,
                        bots: clicks * i64::from(profile.is_bot),
                    };
                    profile.value_indices().for_each(|index| {
                        accumulator.add_value(cursors[*cursor_index].values[index], clicks)
                    });
                }
                accumulator.finish_slot(cursors[group[0].0].slot, count);
            }
            entries.clear();
        }
    }
    accumulator.finish(db)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn low_traffic_is_aggregated_immediately_and_high_traffic_after_max_delay() {
        let (mut scheduler, start) = (AggregationScheduler::default(), Instant::now());
        assert!(!scheduler.is_due(&[], MAX_AGGREGATION_BYTES, start));
        assert!(scheduler.is_due(&[(1, 100)], MAX_AGGREGATION_BYTES, start));
        let mut batches = Vec::new();
        for tick in 0..=40 {
            batches.push((2 + i64::from(tick), 300_000));
            assert_eq!(
                scheduler.is_due(
                    &batches,
                    MAX_AGGREGATION_BYTES,
                    start + MAX_AGGREGATION_DELAY * tick / 40
                ),
                tick == 40
            );
        }
    }

    #[test]
    fn low_traffic_backlog_is_due_before_max_delay() {
        let (mut scheduler, start) = (AggregationScheduler::default(), Instant::now());
        let mut batches: Vec<_> = (0..8).map(|id| (id, 1_000)).collect();
        assert!(!scheduler.is_due(&batches, MAX_AGGREGATION_BYTES, start));
        batches.push((8, 1_000));
        assert!(scheduler.is_due(
            &batches,
            MAX_AGGREGATION_BYTES,
            start + Duration::from_millis(600)
        ));
    }

    #[test]
    fn due_batches_stay_due_after_partial_aggregation() {
        let (mut scheduler, now) = (AggregationScheduler::default(), Instant::now());
        let batches = [1, 2, 3].map(|id| (id, 100_000));
        assert!(scheduler.is_due(&batches[..2], 200_000, now));
        assert!(scheduler.is_due(&batches[1..], 300_000, now));
        assert!(!scheduler.is_due(&batches[2..], 300_000, now));
    }

    #[test]
    fn sqlite_size_limit_adapts_to_aggregation_duration() {
        let adjust = |bytes, elapsed| adjust_max_bytes(2 << 20, bytes, elapsed);
        assert_eq!(adjust(2 << 20, 4 * SQLITE_TARGET_DURATION), 512 << 10);
        assert_eq!(adjust(2 << 20, Duration::ZERO), 4 << 20);
        assert_eq!(adjust(100, Duration::ZERO), 2 << 20);
        assert_eq!(
            adjust(100, SQLITE_TARGET_DURATION),
            MIN_SQLITE_AGGREGATION_BYTES
        );
    }

    #[test]
    fn high_traffic_is_aggregated_after_idle_timeout() {
        let (mut scheduler, start) = (AggregationScheduler::default(), Instant::now());
        assert!(!scheduler.is_due(&[(1, 100_000)], MAX_AGGREGATION_BYTES, start));
        assert!(scheduler.is_due(&[(1, 100_000)], MAX_AGGREGATION_BYTES, start + IDLE_TIMEOUT));
    }
}
