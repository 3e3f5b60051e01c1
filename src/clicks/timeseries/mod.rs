//! Click time series by dimension, for each link and for each rollup of links.
//!
//! A *series* belongs to a link, or is one of the three series of a rollup. It is a list of
//! *buckets*, each with the counts of one quarter hour or day. Buckets are additive, so nothing is
//! updated in place: an aggregation appends one *segment* to each *partition* of adjacent series
//! that it touched, and segments of the same level are compacted periodically. Once a series has a
//! few kilobytes of completed buckets, they move from the partition's shared segments to dedicated
//! segments, which are not compacted again.
//!
//! A link's clicks by target, and the visitor sketches of links and rollups, are further series.
//! They have partitions of their own, which a node of an earlier release never reads.

mod buckets;
mod partitions;
mod period;
mod query;
mod reassignment;
mod rollup;
pub mod segment;
mod totals_recovery;
mod visitor_counts;

use std::ops::Range;

pub(super) use self::buckets::BucketList;
pub use self::buckets::{Bucket, ClickCount};
pub(super) use self::partitions::{
    PartitionWriter, compact_partitions, expire_dimensions, quarantine_segment,
};
pub use self::period::{Period, PeriodError, Point, Step};
pub use self::query::{Analytics, PeriodTotals, Share};
pub use self::reassignment::process_reassignments;
pub(super) use self::rollup::{RollupAccumulator, is_deleted, load_rollup_sets};
pub use self::rollup::{RollupScope, RollupSet};
pub(super) use self::totals_recovery::{decode_or_rebuild_page, rebuild_page};
use crate::model::{LinkId, Millis};
use crate::store::SegmentSelection;

/// The index of a quarter hour since the Unix epoch. Every time zone offset is a whole number of
/// slots.
pub type Slot = i64;

const SLOT_MS: Millis = 15 * 60 * 1000;
pub(super) const SLOTS_PER_DAY: Slot = 96;
/// The slot for imported clicks, whose times are unknown. No other click is assigned to its day.
pub(super) const UNDATED_SLOT: Slot = 0;
const LINKS_PER_PARTITION: i64 = 256;
const _: () = assert!(
    LINKS_PER_PARTITION % super::totals_page::LINKS_PER_PAGE as i64 == 0,
    "a totals page must be within one partition"
);
/// Link ids have 55 bits, so these prefixes make disjoint ranges of series ids.
const MIN_VISITOR_SERIES_ID: i64 = 1 << 60;
const MIN_TARGET_SERIES_ID: i64 = 1 << 61;
const MIN_ROLLUP_ID: i64 = 1 << 62;
const ROLLUP_PARTITION_COUNT: i64 = 1024;

pub(super) fn timestamp_to_slot(timestamp: Millis) -> Slot {
    (timestamp / SLOT_MS).max(SLOTS_PER_DAY)
}

/// A link id with an optional prefix, or a rollup id with its [`RollupSeries`] in the lowest two
/// bits. The values are persisted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeriesId(pub i64);

/// A rollup's clicks are stored as three series, so that a long period is read in days and only its ends in
/// quarter hours.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RollupSeries {
    QuarterHourly = 0,
    /// UTC days.
    Daily = 1,
    /// Quarter hours without dimension values, for the chart's points.
    CountsOnly = 2,
    /// Daily sketches instead of buckets.
    Visitors = 3,
}

impl SeriesId {
    fn from_rollup(rollup_id: i64, series: RollupSeries) -> Self {
        Self(rollup_id | series as i64)
    }

    pub(super) fn for_targets(link: LinkId) -> Self {
        Self(MIN_TARGET_SERIES_ID | link)
    }

    pub(super) fn for_visitors(link: LinkId) -> Self {
        Self(MIN_VISITOR_SERIES_ID | link)
    }

    pub(super) fn for_rollup_visitors(rollup_id: i64) -> Self {
        Self::from_rollup(rollup_id, RollupSeries::Visitors)
    }

    /// The visitors of the links that have left the rollup. See [`to_departures_id`].
    fn for_departed_visitors(rollup_id: i64) -> Self {
        Self::for_rollup_visitors(to_departures_id(rollup_id))
    }

    /// Rollups are distributed over 1,024 partitions, and their visitors over as many others.
    pub(super) fn partition(self) -> i64 {
        match self.0 {
            link @ ..MIN_ROLLUP_ID => link / LINKS_PER_PARTITION,
            id if id & 3 == RollupSeries::Visitors as i64 => -(id >> 52) - ROLLUP_PARTITION_COUNT,
            id => -(id >> 52),
        }
    }

    /// Selects the segments that may contain `slots` of the sorted `series_ids`.
    pub(super) fn select_segments(series_ids: &[Self], slots: &Range<Slot>) -> SegmentSelection {
        let mut partitions = Vec::from_iter(series_ids.iter().map(|id| id.partition()));
        partitions.dedup();
        SegmentSelection {
            partitions,
            series_ids: series_ids.iter().map(|id| id.0).collect(),
            slots: slots.clone(),
        }
    }

    /// The number of slots that one bucket of this series covers.
    fn slots_per_bucket(self) -> Slot {
        match self.0 >= MIN_ROLLUP_ID && self.0 & 3 == RollupSeries::Daily as i64 {
            true => SLOTS_PER_DAY,
            false => 1,
        }
    }
}

/// Whether the segments of `partition` contain visitor sketches instead of buckets.
fn is_visitor_partition(partition: i64) -> bool {
    let link_partitions =
        SeriesId::for_visitors(0).partition()..SeriesId::for_targets(0).partition();
    link_partitions.contains(&partition)
        || partition <= SeriesId::for_rollup_visitors(MIN_ROLLUP_ID).partition()
}

/// Returns the id of the rollup that collects the visitors of the links that have left `rollup_id`.
/// Ids are digests, so it is as unlikely to collide as any other.
fn to_departures_id(rollup_id: i64) -> i64 {
    rollup_id ^ 4
}
