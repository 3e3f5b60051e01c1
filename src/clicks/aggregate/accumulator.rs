//! Applies links' new clicks to their totals pages, their time series and their rollups. All three
//! change in one transaction, so they are always consistent.

use foldhash::HashMap;

use super::supplements::SupplementAggregator;
use crate::clicks::dimensions::{ValueId, ValueInterner};
use crate::clicks::timeseries::{
    self, BucketList, ClickCount, PartitionWriter, RollupAccumulator, SeriesId, Slot, UNDATED_SLOT,
};
use crate::clicks::totals_page::{self, TotalsPage};
use crate::model::{ClickTotals, LinkId, Millis};
use crate::store::{DbConnection, Result};

const PAGES_PER_STATEMENT: usize = 128;
/// The largest integer that JSON parsers represent exactly.
const MAX_IMPORTED_CLICKS: u64 = 1 << 53;

/// May be used only in a transaction that has the aggregation lock.
pub(super) struct ClickAccumulator<'a> {
    pub interner: ValueInterner,
    pub supplements: Option<SupplementAggregator<'a>>,
    buckets: BucketList,
    /// The links that own `buckets`, in id order.
    updates: Vec<LinkUpdate>,
    page_numbers: Vec<i64>,
    partition_writer: PartitionWriter,
    rollups: RollupAccumulator,
}

struct LinkUpdate {
    link: LinkId,
    buckets: std::ops::Range<usize>,
    last_click_at: Millis,
}

/// Adds imported click totals to links that the caller's transaction has stored.
///
/// Takes the aggregation lock until the commit, waiting for any running aggregation. Call it late
/// in the transaction, just before writing the change log, and with `QueryTimeout::Background`.
pub fn record_imported_clicks(
    db: &mut DbConnection,
    imported: &[(LinkId, ClickTotals)],
) -> Result<()> {
    let mut imported = imported.to_vec();
    imported.retain(|(_, totals)| totals.clicks > 0);
    if imported.is_empty() {
        return Ok(());
    }
    imported.sort_unstable_by_key(|&(link, _)| link);
    db.lock_aggregation()?;
    let mut accumulator = ClickAccumulator::new();
    for group in imported.chunk_by(|a, b| a.0 == b.0) {
        let mut totals = ClickTotals::default();
        group.iter().for_each(|&(_, addend)| totals += addend);
        let clicks = totals.clicks.min(MAX_IMPORTED_CLICKS);
        let (clicks, bots) = (clicks as i64, totals.bots.min(clicks) as i64);
        accumulator.start_link(db, group[0].0, totals.last_click_at)?;
        accumulator.finish_slot(UNDATED_SLOT, ClickCount { clicks, bots });
    }
    accumulator.finish(db).map(drop)
}

impl ClickAccumulator<'_> {
    pub fn new() -> Self {
        Self {
            interner: ValueInterner::default(),
            supplements: None,
            buckets: BucketList::default(),
            updates: Vec::new(),
            page_numbers: Vec::new(),
            partition_writer: PartitionWriter::new(),
            rollups: RollupAccumulator::default(),
        }
    }

    /// Must be called once per link, in id order.
    pub fn start_link(
        &mut self,
        db: &mut DbConnection,
        link: LinkId,
        last_click_at: Millis,
    ) -> Result<()> {
        if self.page_numbers.last() != Some(&totals_page::to_page_number(link)) {
            if self.page_numbers.len() == PAGES_PER_STATEMENT {
                self.flush(db)?;
            }
            self.page_numbers.push(totals_page::to_page_number(link));
        }
        self.updates.push(LinkUpdate {
            link,
            buckets: self.buckets.len()..self.buckets.len(),
            last_click_at,
        });
        Ok(())
    }

    #[inline]
    pub fn add_value(&mut self, value: ValueId, clicks: i64) {
        self.buckets.add_value(value, clicks);
    }

    /// Closes a bucket for the current link with the values added since its previous bucket. Slots
    /// must be in ascending order.
    pub fn finish_slot(&mut self, slot: Slot, count: ClickCount) {
        if let Some(update) = self.updates.last_mut() {
            self.buckets
                .finish_bucket(SeriesId(update.link), slot, count, &self.interner);
            update.buckets.end = self.buckets.len();
        }
    }

    /// Returns the partitions that have new segments.
    pub fn finish(mut self, db: &mut DbConnection) -> Result<Vec<i64>> {
        self.flush(db)?;
        let mut partitions = self.partition_writer.finish(db, &self.interner)?;
        partitions.extend(self.rollups.finish(db, &self.interner)?);
        if let Some(supplements) = self.supplements {
            partitions.extend(supplements.finish(db)?);
        }
        Ok(partitions)
    }

    fn flush(&mut self, db: &mut DbConnection) -> Result<()> {
        let mut pages = read_pages(db, &self.page_numbers)?;
        let updates = || {
            (self.updates).chunk_by(|a, b| {
                totals_page::to_page_number(a.link) == totals_page::to_page_number(b.link)
            })
        };
        let mut unassigned_links = Vec::new();
        for (page, updates) in pages.iter().zip(updates()) {
            let links = updates.iter().map(|update| update.link);
            unassigned_links.extend(links.filter(|&link| page.get_rollup_set(link).is_none()));
        }
        let mut rollup_sets = timeseries::load_rollup_sets(db, &unassigned_links)?.into_iter();
        for (page, updates) in pages.iter_mut().zip(updates()) {
            for LinkUpdate {
                link,
                buckets,
                last_click_at,
            } in updates
            {
                if page.get_rollup_set(*link).is_none()
                    && let Some(rollup_set) = rollup_sets.next()
                {
                    page.set_rollup_set(*link, &rollup_set);
                }
                let buckets = self.buckets.slice(buckets.clone());
                for bucket in buckets.clone() {
                    let totals = ClickTotals {
                        clicks: bucket.count.clicks as u64,
                        bots: bucket.count.bots as u64,
                        last_click_at: *last_click_at,
                    };
                    page.add_totals(*link, totals);
                }
                let Some(rollup_set) = page.get_rollup_set(*link) else {
                    continue;
                };
                for bucket in buckets.clone() {
                    self.rollups.add_bucket(rollup_set, *link, bucket, 1);
                }
                if let Some(supplements) = &mut self.supplements {
                    supplements.apply_link(db, *link, rollup_set)?;
                }
                if !timeseries::is_deleted(rollup_set) {
                    self.partition_writer.write_series(
                        db,
                        &self.interner,
                        SeriesId(*link),
                        0,
                        buckets,
                    )?;
                }
            }
            self.rollups.flush_if_full(db, &self.interner)?;
        }
        write_pages(db, &self.page_numbers, &pages)?;
        self.page_numbers.clear();
        self.updates.clear();
        self.buckets.clear();
        Ok(())
    }
}

/// Returns a page for each of `page_numbers`, empty if it is not stored.
pub(in crate::clicks) fn read_pages(
    db: &mut DbConnection,
    page_numbers: &[i64],
) -> Result<Vec<TotalsPage>> {
    let stored: HashMap<_, _> = db.get_totals_pages(page_numbers)?.into_iter().collect();
    let decode_page = |number: &i64| match stored.get(number) {
        Some(bytes) => timeseries::decode_or_rebuild_page(db, *number, bytes),
        None => Ok(TotalsPage::default()),
    };
    page_numbers.iter().map(decode_page).collect()
}

pub(in crate::clicks) fn write_pages(
    db: &mut DbConnection,
    page_numbers: &[i64],
    pages: &[TotalsPage],
) -> Result<()> {
    let encoded = page_numbers
        .iter()
        .copied()
        .zip(pages.iter().map(TotalsPage::encode));
    db.upsert_totals_pages(&encoded.collect::<Vec<_>>())
}
