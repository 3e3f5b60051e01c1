//! Counts the daily visitors of a link or of a rollup, and distributes them over time slots.
//!
//! A rollup's sketch still contains the visitors of links that have left it. Where those matter, a
//! day is recounted from the sketches of the current links, unless that would read too much.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{ClickCount, RollupScope, SLOTS_PER_DAY, SeriesId, Slot};
use crate::clicks::visitors::{Day, count_daily_visitors};
use crate::store::{DbConnection, LinkQuery, Result};

/// Departed visitors below this share of a day's count are within the sketch's error.
const MIN_DEPARTED_PERCENT: u64 = 1;
const MAX_RECOUNTED_LINKS: usize = 20_000;
const MAX_RECOUNTED_BYTES: i64 = 32 << 20;

/// Returns the visitor count of each day that overlaps `slots` and has visitors.
pub(super) fn count_scope_visitors(
    db: &mut DbConnection,
    scope: RollupScope,
    slots: Range<Slot>,
) -> Result<BTreeMap<Day, u64>> {
    let rollup_id = scope.rollup_id();
    let mut counts = count_daily_visitors(db, &[SeriesId::for_rollup_visitors(rollup_id)], &slots)?;
    let mut stale_days =
        count_daily_visitors(db, &[SeriesId::for_departed_visitors(rollup_id)], &slots)?;
    stale_days.retain(|day, departed| {
        counts
            .get(day)
            .is_some_and(|count| 100 * *departed > MIN_DEPARTED_PERCENT * count)
    });
    let (Some(first_day), Some(last_day)) =
        (stale_days.keys().next(), stale_days.keys().next_back())
    else {
        return Ok(counts);
    };
    let selection = LinkQuery {
        owner: scope.owner,
        tag: scope.tag,
        ..LinkQuery::default()
    };
    let cursors = db.list_link_cursors(&selection, MAX_RECOUNTED_LINKS as i64 + 1)?;
    let mut series_ids = Vec::from_iter(
        cursors
            .iter()
            .map(|&(_, link)| SeriesId::for_visitors(link)),
    );
    series_ids.sort_unstable();
    let slots = first_day * SLOTS_PER_DAY..(last_day + 1) * SLOTS_PER_DAY;
    if series_ids.len() <= MAX_RECOUNTED_LINKS
        && db.measure_segment_bytes(&SeriesId::select_segments(&series_ids, &slots))?
            <= MAX_RECOUNTED_BYTES
    {
        let recounts = count_daily_visitors(db, &series_ids, &slots)?;
        counts.extend(
            stale_days
                .into_keys()
                .map(|day| (day, recounts.get(&day).copied().unwrap_or(0))),
        );
    }
    Ok(counts)
}

/// Distributes each day's visitors over its slots, in proportion to their clicks by people. A day
/// has at most as many visitors as such clicks.
pub(super) fn distribute_visitors(
    counts: &BTreeMap<Slot, ClickCount>,
    daily_visitors: &BTreeMap<Day, u64>,
) -> BTreeMap<Slot, u64> {
    let mut visitors_by_slot = BTreeMap::new();
    for (&day, &visitors) in daily_visitors {
        let first_slot = day.saturating_mul(SLOTS_PER_DAY);
        let day_counts = counts.range(first_slot..first_slot.saturating_add(SLOTS_PER_DAY));
        let human_clicks = day_counts
            .map(|(&slot, count)| (slot, (count.clicks - count.bots).max(0) as u128))
            .filter(|&(_, clicks)| clicks > 0);
        let day_clicks: u128 = human_clicks.clone().map(|(_, clicks)| clicks).sum();
        let (mut cumulative_clicks, mut assigned_visitors) = (0, 0);
        for (slot, clicks) in human_clicks {
            cumulative_clicks += clicks;
            let cumulative_visitors =
                (day_clicks.min(visitors.into()) * cumulative_clicks).div_ceil(day_clicks) as u64;
            visitors_by_slot.insert(slot, cumulative_visitors - assigned_visitors);
            assigned_visitors = cumulative_visitors;
        }
    }
    visitors_by_slot
}
