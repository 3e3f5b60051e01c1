//! Adds a node's accumulated counts to the stored rows.
//!
//! A failed batch may have been committed, so it is retried unchanged, with the same sequence
//! number. New counts stay in the accumulator meanwhile.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError};
use foldhash::HashMap;
use parking_lot::Mutex;

use super::accumulator::{Accumulator, RowUpdate};
use super::hit_page::HitPage;
use super::miss_table::MissTable;
use super::report::MAX_REPORTED_MISSES;
use crate::clicks::varint::DecodeError;
use crate::model::now_ms;
use crate::store::{self, DbConnection, QueryTimeout, Store};

const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_WRITE_INTERVAL: Duration = Duration::from_secs(60);
/// The interval grows with the size of the previous write, so that a large write is amortized over
/// many requests.
const TARGET_BYTES_PER_SECOND: f64 = 16_384.0;
/// The approximate cost of a row in the write-ahead log, apart from its data.
const ROW_OVERHEAD_BYTES: usize = 128;
/// Bounds how long a transaction blocks other writers.
const MAX_ROWS_PER_BATCH: usize = 64;

pub(super) struct Writer {
    store: Arc<Store>,
    id: i64,
    /// The sequence number of the batch at the start of `pending_updates`.
    sequence: i64,
    pending_updates: Vec<RowUpdate>,
}

impl Writer {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            id: store::generate_random_id(),
            sequence: 1,
            pending_updates: Vec::new(),
        }
    }

    /// Writes periodically, and a last time when `collector_exit` disconnects.
    pub fn run(mut self, accumulator: &Mutex<Accumulator>, collector_exit: &Receiver<()>) {
        let (mut interval, mut was_failing) = (MIN_WRITE_INTERVAL, false);
        loop {
            let is_last =
                collector_exit.recv_timeout(interval) == Err(RecvTimeoutError::Disconnected);
            let result = self.write_accumulated(accumulator);
            if let Err(error) = &result
                && (is_last || !was_failing)
            {
                let outcome = if is_last { "discarding" } else { "buffering" };
                tracing::warn!("{outcome} rule hits and misses: {error}");
            }
            if is_last {
                return;
            }
            was_failing = result.is_err();
            let extra_seconds = result.unwrap_or(0) as f64 / TARGET_BYTES_PER_SECOND;
            interval =
                MAX_WRITE_INTERVAL.min(MIN_WRITE_INTERVAL + Duration::from_secs_f64(extra_seconds));
        }
    }

    /// Returns the number of bytes written.
    fn write_accumulated(&mut self, accumulator: &Mutex<Accumulator>) -> store::Result<usize> {
        let retried_bytes = self.write_pending_updates()?;
        let counts = std::mem::take(&mut *accumulator.lock());
        self.pending_updates = counts.into_updates();
        Ok(retried_bytes + self.write_pending_updates()?)
    }

    fn write_pending_updates(&mut self) -> store::Result<usize> {
        let mut written_bytes = 0;
        while let Some(batch) = self.pending_updates.chunks(MAX_ROWS_PER_BATCH).next() {
            written_bytes += self.write_batch(batch)?;
            self.pending_updates.drain(..batch.len());
            self.sequence += 1;
        }
        Ok(written_bytes)
    }

    fn write_batch(&self, batch: &[RowUpdate]) -> store::Result<usize> {
        self.store.write(QueryTimeout::Background, |db| {
            db.lock_statistics()?;
            if !db.advance_statistics_sequence(self.id, self.sequence, now_ms())? {
                return Ok(0);
            }
            Ok(add_hits(db, batch)? + add_misses(db, batch)? + batch.len() * ROW_OVERHEAD_BYTES)
        })
    }
}

fn add_hits(db: &mut DbConnection, batch: &[RowUpdate]) -> store::Result<usize> {
    let updates = Vec::from_iter(batch.iter().filter_map(|update| match update {
        RowUpdate::Hits {
            page_id,
            host,
            page,
        } => Some((*page_id, host.as_str(), page)),
        RowUpdate::Misses { .. } => None,
    }));
    let page_ids = Vec::from_iter(updates.iter().map(|&(page_id, ..)| page_id));
    let stored_pages = HashMap::from_iter(db.get_hit_pages(&page_ids)?);
    let rows = Vec::from_iter(updates.into_iter().filter_map(|(page_id, host, page)| {
        let stored_page = decode_row(stored_pages.get(&page_id), HitPage::decode)?;
        Some((page_id, host, stored_page.merge_page(page).encode()))
    }));
    db.upsert_hit_pages(&rows)?;
    Ok(rows.iter().map(|(.., bytes)| bytes.len()).sum())
}

fn add_misses(db: &mut DbConnection, batch: &[RowUpdate]) -> store::Result<usize> {
    let mut written_bytes = 0;
    for update in batch {
        if let RowUpdate::Misses { domain, table } = update
            && let Some(mut stored_table) =
                decode_row(db.get_miss_report(domain)?.as_ref(), MissTable::decode)
        {
            stored_table.merge_table(table);
            stored_table.trim_to(2 * MAX_REPORTED_MISSES);
            let bytes = stored_table.encode();
            db.upsert_miss_report(domain, &bytes)?;
            written_bytes += bytes.len();
        }
    }
    Ok(written_bytes)
}

/// Returns `None` for an undecodable row, which is left unchanged and must not block other rows.
fn decode_row<T: Default>(
    bytes: Option<&Vec<u8>>,
    decode: fn(&[u8]) -> Result<T, DecodeError>,
) -> Option<T> {
    (bytes.map_or_else(|| Ok(T::default()), |bytes| decode(bytes)))
        .inspect_err(|_| {
            tracing::warn!("discarding rule hits or misses: their row cannot be decoded")
        })
        .ok()
}

#[cfg(test)]
mod tests {
    use super::super::hit_page::{RuleHits, compute_first_page_id, get_rule_hits, to_page_id};
    use super::*;
    use crate::store::DatabaseLocation;

    #[test]
    fn retry_of_committed_batch_is_not_counted_twice() {
        let directory = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::new(DatabaseLocation::Sqlite(
            directory.path().join("carom.db"),
        )));
        store.migrate().unwrap();
        let create_update = || RowUpdate::Hits {
            page_id: to_page_id(compute_first_page_id("a.example"), 7),
            host: "a.example".into(),
            page: HitPage::from_entries(vec![(7, RuleHits::new(5, 1))]),
        };
        let mut writer = Writer::new(Arc::clone(&store));
        writer.write_batch(&[create_update()]).unwrap();
        for expected_count in [5, 10] {
            writer.pending_updates.push(create_update());
            writer.write_pending_updates().unwrap();
            let hits = store.read(QueryTimeout::Background, |db| {
                get_rule_hits(db, "a.example", &[7])
            });
            assert_eq!(hits.unwrap()[0].count, expected_count);
        }
    }
}
