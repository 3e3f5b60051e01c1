//! Queries a time series for a period. The clicks and their breakdowns come from one statement,
//! and therefore from one snapshot. Visitors and targets are read afterwards, and capped by them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::segment::SegmentReader;
use super::visitor_counts::{count_scope_visitors, distribute_visitors};
use super::{
    ClickCount, Period, PeriodError, Point, RollupScope, RollupSeries, SLOTS_PER_DAY, SeriesId,
    Slot, UNDATED_SLOT,
};
use crate::clicks::dimensions::{Dimension, OTHER_LABEL};
use crate::clicks::varint::DecodeError;
use crate::clicks::visitors::{Day, count_daily_visitors};
use crate::model::{Link, LinkId};
use crate::store::{DbConnection, Result};

const BOTS_LABEL: &str = "(bots)";
const IMPORTED_LABEL: &str = "(imported)";
const EXPIRED_LABEL: &str = "(not kept)";
const UNKNOWN_LABEL: &str = "(unknown)";
const MAX_REFERRERS: usize = 100;
const LINKS_PER_STATEMENT: usize = 256;
const MAX_RECOUNTED_LINKS: usize = 16;
const MAX_TOP_LINKS: usize = 10;
/// When one dimension reaches this many values in memory, the half with the fewest clicks is
/// dropped.
const MAX_VALUES: usize = 20_000;

/// The series and each breakdown add up to `clicks`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Analytics {
    /// Every redirect of the period.
    pub clicks: u64,
    /// How many of those were not to people.
    pub bots: u64,
    /// How many of those were counted elsewhere, and imported.
    pub imported: u64,
    /// The people who clicked, counted once per UTC day and summed over the period. An estimate.
    #[serde(default)]
    pub visitors: u64,
    pub series: Vec<Point>,
    pub referrers: Vec<Share>,
    pub countries: Vec<Share>,
    pub browsers: Vec<Share>,
    pub systems: Vec<Share>,
    pub devices: Vec<Share>,
    /// The URLs that a link's rules selected. Empty for a link without rules, and for many links.
    #[serde(default)]
    pub targets: Vec<Share>,
}

/// One line of a breakdown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Share {
    /// A value, or in parentheses one of: direct, other, unknown, not kept, bots, imported.
    pub name: String,
    pub clicks: u64,
}

/// The click counts and dimension totals of a period.
#[derive(Default)]
pub struct PeriodTotals {
    /// Covers the whole UTC days that the period overlaps.
    counts: Vec<(Slot, ClickCount)>,
    daily_visitors: BTreeMap<Day, u64>,
    values: [HashMap<String, i64>; Dimension::ALL.len()],
}

/// A slot range of one series, and whether its counts are read as well as its dimension values.
struct SeriesRange {
    series_id: SeriesId,
    slots: Range<Slot>,
    includes_counts: bool,
}

impl SeriesRange {
    /// Counts are read for whole UTC days, to distribute those days' visitors.
    fn get_read_slots(&self) -> Range<Slot> {
        let Range { start, end } = self.slots;
        match self.includes_counts {
            true => {
                start - start % SLOTS_PER_DAY..end.saturating_add((-end).rem_euclid(SLOTS_PER_DAY))
            }
            false => start..end,
        }
    }
}

/// Returns a link's click count in `period` without decoding its whole time series.
fn count_link_clicks(db: &mut DbConnection, link: LinkId, period: &Period) -> Result<u64> {
    let (series_id, slots) = (SeriesId(link), period.slot_range());
    let mut sum = 0;
    let contained_clicks =
        db.sum_clicks_in_range(series_id.partition(), link, &slots, |segment| {
            let series_list = SegmentReader::new(segment)?.decode_series()?;
            for series in series_list
                .into_iter()
                .filter(|series| series.series_id == series_id)
            {
                series.for_each_count(|slot, count| {
                    sum += count.clicks * i64::from(slots.contains(&slot))
                })?;
            }
            Ok(())
        })?;
    Ok((sum + contained_clicks) as u64)
}

impl PeriodTotals {
    pub fn load_for_link(db: &mut DbConnection, link: LinkId, period: &Period) -> Result<Self> {
        let range = SeriesRange {
            series_id: SeriesId(link),
            slots: period.slot_range(),
            includes_counts: true,
        };
        let mut totals = Self::default();
        totals.load_ranges(db, &[range])?;
        let target_range = SeriesRange {
            series_id: SeriesId::for_targets(link),
            slots: period.slot_range(),
            includes_counts: false,
        };
        totals.load_ranges(db, &[target_range])?;
        totals.daily_visitors =
            count_daily_visitors(db, &[SeriesId::for_visitors(link)], &period.slot_range())?;
        Ok(totals)
    }

    pub fn load_for_scope(
        db: &mut DbConnection,
        scope: RollupScope,
        period: &Period,
    ) -> Result<Self> {
        let (rollup_id, Range { start, end }) = (scope.rollup_id(), period.slot_range());
        let days_start = ((start + SLOTS_PER_DAY - 1) / SLOTS_PER_DAY * SLOTS_PER_DAY).min(end);
        let days_end = (end / SLOTS_PER_DAY * SLOTS_PER_DAY).max(days_start);
        let ranges = [
            (RollupSeries::CountsOnly, start..end),
            (RollupSeries::QuarterHourly, start..days_start),
            (RollupSeries::Daily, days_start..days_end),
            (RollupSeries::QuarterHourly, days_end..end),
        ];
        let to_range = |(series, slots)| SeriesRange {
            series_id: SeriesId::from_rollup(rollup_id, series),
            includes_counts: series == RollupSeries::CountsOnly,
            slots,
        };
        let mut totals = Self::default();
        totals.load_ranges(db, &ranges.map(to_range))?;
        totals.daily_visitors = count_scope_visitors(db, scope, start..end)?;
        Ok(totals)
    }

    /// Returns the most clicked links in `scope`, with their clicks. The rollup supplies the
    /// candidates, but its counts may be incomplete and its links may have left the scope, so each
    /// is rechecked and recounted.
    pub fn find_top_links(
        &self,
        db: &mut DbConnection,
        scope: RollupScope,
        period: &Period,
    ) -> Result<Vec<(Link, u64)>> {
        let ranked = self.rank_values(Dimension::Link).into_iter();
        let ids: Vec<LinkId> = ranked.filter_map(|(id, _)| id.parse().ok()).collect();
        let mut links = Vec::new();
        for ids in ids.chunks(LINKS_PER_STATEMENT) {
            let mut candidates = db.get_links_by_ids(ids)?;
            candidates.retain(|link| scope.contains(link));
            candidates.sort_by_cached_key(|link| ids.iter().position(|&id| id == link.id));
            links.extend(candidates);
            if links.len() >= MAX_RECOUNTED_LINKS {
                break;
            }
        }
        let mut top_links = Vec::new();
        for link in links.into_iter().take(MAX_RECOUNTED_LINKS) {
            let clicks = count_link_clicks(db, link.id, period)?;
            top_links.extend((clicks > 0).then_some((link, clicks)));
        }
        top_links.sort_by_key(|&(_, clicks)| Reverse(clicks));
        top_links.truncate(MAX_TOP_LINKS);
        Ok(top_links)
    }

    pub fn to_analytics(&self, period: &Period) -> Result<Analytics, PeriodError> {
        let (mut dated, mut imported) = (ClickCount::default(), ClickCount::default());
        let mut counts = self.counts.clone();
        counts.sort_by_key(|&(slot, _)| slot);
        let mut counts = BTreeMap::from_iter(counts.chunk_by(|a, b| a.0 == b.0).map(|group| {
            let mut sum = ClickCount::default();
            group.iter().for_each(|&(_, count)| sum += count);
            (group[0].0, sum)
        }));
        let (visitors, slots) = (
            distribute_visitors(&counts, &self.daily_visitors),
            period.slot_range(),
        );
        counts.retain(|slot, _| slots.contains(slot));
        for (&slot, &count) in &counts {
            *if slot == UNDATED_SLOT {
                &mut imported
            } else {
                &mut dated
            } += count;
        }
        let series = period.build_points(&counts, &visitors)?;
        let human_clicks = dated.clicks - dated.bots;
        let devices = self.rank_values(Dimension::Device).into_iter();
        let detailed_clicks = devices
            .map(|(_, clicks)| clicks)
            .sum::<i64>()
            .min(human_clicks);
        let build_breakdown = |dimension: Dimension, limit, remainder_label| {
            let detailed_clicks = if dimension.describes_client() {
                detailed_clicks
            } else {
                human_clicks
            };
            let (mut rows, mut remaining_clicks) = (Vec::new(), detailed_clicks);
            let named_values = self
                .rank_values(dimension)
                .into_iter()
                .filter(|&(name, _)| name != remainder_label);
            for (name, clicks) in named_values.take(limit) {
                // Clamped, because a link that leaves a rollup cannot subtract values that its own
                // bucket limits dropped.
                rows.push((name, clicks.min(remaining_clicks)));
                remaining_clicks -= clicks.min(remaining_clicks);
            }
            rows.extend([
                (remainder_label, remaining_clicks),
                (EXPIRED_LABEL, human_clicks - detailed_clicks),
                (BOTS_LABEL, dated.bots),
                (IMPORTED_LABEL, imported.clicks),
            ]);
            let rows = rows.into_iter().filter(|&(_, clicks)| clicks > 0);
            rows.map(|(name, clicks)| Share {
                name: name.into(),
                clicks: clicks as u64,
            })
            .collect()
        };
        let mut total = dated;
        total += imported;
        Ok(Analytics {
            clicks: total.clicks.max(0) as u64,
            bots: total.bots.max(0) as u64,
            imported: imported.clicks.max(0) as u64,
            visitors: series.iter().map(|point| point.visitors).sum(),
            series,
            targets: match self.values[Dimension::Target as usize].is_empty() {
                true => Vec::new(),
                false => build_breakdown(Dimension::Target, usize::MAX, OTHER_LABEL),
            },
            referrers: build_breakdown(Dimension::Referrer, MAX_REFERRERS, OTHER_LABEL),
            countries: build_breakdown(Dimension::Country, usize::MAX, UNKNOWN_LABEL),
            browsers: build_breakdown(Dimension::Browser, usize::MAX, OTHER_LABEL),
            systems: build_breakdown(Dimension::System, usize::MAX, OTHER_LABEL),
            devices: build_breakdown(Dimension::Device, usize::MAX, OTHER_LABEL),
        })
    }

    fn rank_values(&self, dimension: Dimension) -> Vec<(&str, i64)> {
        let values = self.values[dimension as usize].iter();
        let mut ranked: Vec<_> = values.map(|(name, &clicks)| (&**name, clicks)).collect();
        ranked.retain(|&(_, clicks)| clicks > 0);
        ranked.sort_unstable_by_key(|&(name, clicks)| (Reverse(clicks), name));
        ranked
    }

    /// All series in `ranges` must be in the same partition.
    fn load_ranges(&mut self, db: &mut DbConnection, ranges: &[SeriesRange]) -> Result<()> {
        let requests: Vec<_> = ranges
            .iter()
            .map(|range| (range.series_id.0, range.get_read_slots()))
            .collect();
        db.for_each_segment(
            ranges[0].series_id.partition(),
            &requests,
            |range_index, segment| {
                Ok(self.add_segment(
                    range_index.map_or(ranges, |index| &ranges[index..=index]),
                    segment,
                )?)
            },
        )
    }

    fn add_segment(&mut self, ranges: &[SeriesRange], segment: &[u8]) -> Result<(), DecodeError> {
        let reader = SegmentReader::new(segment)?;
        let (mut sums, mut scratch) = (vec![0_i64; reader.names.len()], Vec::new());
        let series_list = reader.decode_series()?;
        for series in &series_list {
            for range in ranges
                .iter()
                .filter(|range| range.series_id == series.series_id)
            {
                let mut covers_whole_segment = series_list.len() == 1;
                let read_slots = range.get_read_slots();
                series.for_each_count(|slot, count| {
                    covers_whole_segment &= range.slots.contains(&slot);
                    if range.includes_counts && read_slots.contains(&slot) {
                        self.counts.push((slot, count));
                    }
                })?;
                if covers_whole_segment {
                    sums.clone_from(&reader.sums);
                    continue;
                }
                series.for_each_bucket(&mut scratch, |bucket| {
                    if range.slots.contains(&bucket.slot) {
                        for &(value, clicks) in bucket.values {
                            sums[value as usize] = sums[value as usize].saturating_add(clicks);
                        }
                    }
                })?;
            }
        }
        for (&(dimension, name), clicks) in
            reader.names.iter().zip(sums).filter(|entry| entry.1 != 0)
        {
            let values = &mut self.values[dimension as usize];
            match values.get_mut(name) {
                Some(sum) => *sum = sum.saturating_add(clicks),
                None => drop(values.insert(name.to_owned(), clicks)),
            }
            if values.len() == MAX_VALUES {
                let mut entries: Vec<_> = values.drain().collect();
                entries.select_nth_unstable_by_key(MAX_VALUES / 2, |entry| {
                    Reverse(entry.1.unsigned_abs())
                });
                values.extend(entries.into_iter().take(MAX_VALUES / 2));
            }
        }
        Ok(())
    }
}
