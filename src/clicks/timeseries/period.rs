//! A queried period, and its division into hours or days in the requested time zone.
//!
//! Clicks are stored per quarter hour, and every zone's hours and days start on a quarter hour.
//! Points are therefore exact, even for offsets of 30 or 45 minutes and for days of 23 or 25 hours.

use std::collections::BTreeMap;
use std::ops::Range;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::{ClickCount, SLOT_MS, SLOTS_PER_DAY, Slot, UNDATED_SLOT, timestamp_to_slot};
use crate::model::{Millis, now_ms};

/// More than a year of hours.
const MAX_POINTS: i64 = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    Hour,
    #[default]
    Day,
}

impl Step {
    fn slot_count(self) -> Slot {
        match self {
            Self::Hour => 4,
            Self::Day => SLOTS_PER_DAY,
        }
    }
}

/// Covers every quarter hour that overlaps `from..to`.
#[derive(Clone, Debug)]
pub struct Period {
    /// `None` means all time, including imported clicks.
    pub from: Option<Millis>,
    /// `None` is now.
    pub to: Option<Millis>,
    pub step: Step,
    pub zone: TimeZone,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("produces more than {MAX_POINTS} points; ask for days, or for a shorter period")]
pub struct PeriodError;

/// The clicks of one hour or day.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Point {
    /// RFC 3339, with the offset of the time zone. Null for the imported clicks, which come first.
    pub start: Option<String>,
    pub clicks: u64,
    /// How many of those were not people.
    pub bots: u64,
    /// The part of the period's `visitors` that falls into this hour or day.
    #[serde(default)]
    pub visitors: u64,
}

impl Period {
    pub(super) fn slot_range(&self) -> Range<Slot> {
        let to_end_slot = |to: Millis| timestamp_to_slot(to + SLOT_MS - 1);
        self.from.map_or(UNDATED_SLOT, timestamp_to_slot)..self.to.map_or(Slot::MAX, to_end_slot)
    }

    /// Returns a point for every step, including those without clicks. `counts` covers
    /// [`Self::slot_range`], and `visitors` has the same slots or fewer.
    pub(super) fn build_points(
        &self,
        counts: &BTreeMap<Slot, ClickCount>,
        visitors: &BTreeMap<Slot, u64>,
    ) -> Result<Vec<Point>, PeriodError> {
        let Range { mut start, mut end } = self.slot_range();
        let nonzero_slots = || {
            let dated = counts.range(UNDATED_SLOT + 1..);
            dated
                .filter(|(_, count)| count.clicks != 0)
                .map(|(&slot, _)| slot)
        };
        if self.to.is_none() {
            // Another node's clock may be ahead of this one's.
            end = timestamp_to_slot(now_ms()).max(nonzero_slots().next_back().unwrap_or_default())
                + 1;
        }
        if self.from.is_none() {
            start = nonzero_slots().next().unwrap_or(end - 1);
            while self.compute_step_key(start - 1) == self.compute_step_key(start) {
                start -= 1;
            }
        }
        if (end - start) / self.step.slot_count() > MAX_POINTS {
            return Err(PeriodError);
        }
        let undated = counts.get(&UNDATED_SLOT).filter(|count| count.clicks != 0);
        let mut sums = Vec::from_iter(undated.map(|&count| (None, count, 0)));
        let (mut counts, mut current_step) =
            (counts.range(start.max(UNDATED_SLOT + 1)..).peekable(), None);
        for slot in start..end {
            let step = Some(self.compute_step_key(slot));
            if std::mem::replace(&mut current_step, step) != step {
                sums.push((Some(slot), ClickCount::default(), 0));
            }
            if let Some((_, &count)) = counts.next_if(|&(&count_slot, _)| count_slot == slot)
                && let Some((_, sum, visitor_sum)) = sums.last_mut()
            {
                *sum += count;
                *visitor_sum += visitors.get(&slot).unwrap_or(&0);
            }
        }
        let to_point = |(slot, count, visitors): (Option<Slot>, ClickCount, u64)| Point {
            visitors,
            start: slot.map(slot_to_timestamp).map(|timestamp| {
                timestamp
                    .display_with_offset(self.zone.to_offset(timestamp))
                    .to_string()
            }),
            clicks: count.clicks.max(0) as u64,
            bots: count.bots.max(0) as u64,
        };
        Ok(sums.into_iter().map(to_point).collect())
    }

    /// Returns a key that is equal for all slots of one hour or day. An hour repeated at a DST
    /// transition gets two keys.
    fn compute_step_key(&self, slot: Slot) -> (i64, i64) {
        let offset =
            i64::from(self.zone.to_offset(slot_to_timestamp(slot)).seconds()) * 1000 / SLOT_MS;
        let local_index = (slot + offset).div_euclid(self.step.slot_count());
        (
            local_index,
            if self.step == Step::Hour { offset } else { 0 },
        )
    }
}

fn slot_to_timestamp(slot: Slot) -> Timestamp {
    Timestamp::from_millisecond(slot * SLOT_MS).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the points of a period with one click in each quarter hour.
    fn build_test_points(zone: &str, step: Step, from: &str, to: &str) -> Vec<(String, u64)> {
        let [from, to] =
            [from, to].map(|text| Some(text.parse::<Timestamp>().unwrap().as_millisecond()));
        let period = Period {
            from,
            to,
            step,
            zone: TimeZone::get(zone).unwrap(),
        };
        let counts = period
            .slot_range()
            .map(|slot| (slot, ClickCount { clicks: 1, bots: 0 }));
        let points = period
            .build_points(&counts.collect(), &BTreeMap::new())
            .unwrap()
            .into_iter();
        points
            .map(|point| (point.start.unwrap(), point.clicks))
            .collect()
    }

    #[test]
    fn days_have_23_or_25_hours_at_dst_transitions() {
        let spring = build_test_points(
            "Europe/Berlin",
            Step::Day,
            "2026-03-28T00:00+01",
            "2026-03-30T00:00+02",
        );
        assert_eq!(spring[0], ("2026-03-28T00:00:00+01:00".into(), 96));
        assert_eq!(spring[1..], [("2026-03-29T00:00:00+01:00".into(), 92)]);
        let autumn = build_test_points(
            "Europe/Berlin",
            Step::Day,
            "2026-10-25T00:00+02",
            "2026-10-26T00:00+01",
        );
        assert_eq!(autumn, [("2026-10-25T00:00:00+02:00".into(), 100)]);
    }

    #[test]
    fn repeated_dst_hour_yields_two_points() {
        let hours = build_test_points(
            "Europe/Berlin",
            Step::Hour,
            "2026-10-25T00:00Z",
            "2026-10-25T02:00Z",
        );
        let starts = ["2026-10-25T02:00:00+02:00", "2026-10-25T02:00:00+01:00"];
        assert_eq!(hours, starts.map(|start| (start.into(), 4)));
    }

    #[test]
    fn points_align_to_local_hour_and_period_to_quarter_hour() {
        let hours = build_test_points(
            "Asia/Kathmandu",
            Step::Hour,
            "2026-06-01T00:05Z",
            "2026-06-01T01:01Z",
        );
        assert_eq!(hours[0], ("2026-06-01T05:45:00+05:45".into(), 1));
        assert_eq!(hours[1..], [("2026-06-01T06:00:00+05:45".into(), 4)]);
    }
}
