//! Rebuilds a corrupt totals page from the time series, which contain the same clicks.
//!
//! Readers rebuild it in memory, and the next aggregation that changes the page stores the result.
//! A deleted link has no time series, so its totals are not recovered.

use super::segment::{SegmentReader, is_valid_segment};
use super::{SLOT_MS, SeriesId, load_rollup_sets};
use crate::clicks::totals_page::{LINKS_PER_PAGE, TotalsPage};
use crate::model::ClickTotals;
use crate::store::{DbConnection, Result};

/// Decodes `bytes`, or rebuilds the page `page_number` if they are undecodable.
pub fn decode_or_rebuild_page(
    db: &mut DbConnection,
    page_number: i64,
    bytes: &[u8],
) -> Result<TotalsPage> {
    TotalsPage::decode(bytes).or_else(|_| rebuild_page(db, page_number))
}

/// A link's last click time becomes the start of its latest slot.
pub fn rebuild_page(db: &mut DbConnection, page_number: i64) -> Result<TotalsPage> {
    tracing::warn!(
        page = page_number,
        "rebuilding an undecodable row of carom.click_pages from the time series"
    );
    let links = Vec::from_iter((page_number * LINKS_PER_PAGE as i64..).take(LINKS_PER_PAGE));
    let partition = SeriesId(links[0]).partition();
    let mut page = TotalsPage::default();
    for (&link, rollup_set) in links.iter().zip(load_rollup_sets(db, &links)?) {
        page.set_rollup_set(link, &rollup_set);
    }
    let dedicated_ids = db.find_series_with_dedicated_segments(links.iter().copied())?;
    for series_id in dedicated_ids.into_iter().map(Some).chain([None]) {
        let segments = db.get_segments(partition, series_id)?;
        for segment in segments.iter().filter(|segment| is_valid_segment(segment)) {
            for series in SegmentReader::new(segment)?.decode_series()? {
                let link = series.series_id.0;
                if links.binary_search(&link).is_err() {
                    continue;
                }
                series.for_each_count(|slot, count| {
                    let totals = ClickTotals {
                        clicks: count.clicks as u64,
                        bots: count.bots as u64,
                        last_click_at: slot * SLOT_MS,
                    };
                    page.add_totals(link, totals);
                })?;
            }
        }
    }
    Ok(page)
}
