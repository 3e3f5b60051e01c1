//! Identifies a row without a code, so that a repeated import finds the link that it created.
//!
//! A fingerprint covers all cells, including unused ones, independently of quoting, delimiter and
//! column order. It is part of stored digests, so its definition must not change.

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{Column, FileLayout, Row, join_lines};
use crate::model::Millis;
use crate::service::import_export::values::{DateOrder, ParsedTime};

const MILLIS_PER_MINUTE: Millis = 60_000;
const MILLIS_PER_DAY: Millis = 86_400_000;
#[rustfmt::skip]
const TIME_COLUMNS: [Column; 4] = [Column::CreatedAt, Column::StartsAt, Column::ExpiresAt, Column::LastClickAt];

pub struct Fingerprints {
    /// With each date normalized to its minute, since a spreadsheet reformats dates and drops their
    /// seconds. Where the order is unknown, the day comes first.
    pub normalized: u128,
    /// The same, but where the order is unknown, the month comes first.
    pub month_first: u128,
    /// With dates as they are written, which is what release 0.1.0 stored.
    pub literal: u128,
}

impl FileLayout {
    pub(in crate::service::import_export) fn compute_fingerprints(
        &self,
        row: &Row,
        order: Option<DateOrder>,
    ) -> Fingerprints {
        let mut sums = [0_u128; 3];
        match row.record {
            Some(record) => {
                let cells = record.iter().map(<[u8]>::trim_ascii).enumerate();
                for (index, cell) in cells.filter(|(_, cell)| !cell.is_empty()) {
                    let literal = hash_text(cell);
                    let time = self.parse_date_cell(index, cell);
                    let hash_in_order = |default_order| {
                        let millis = time?.resolve_millis(order.or(Some(default_order)));
                        millis.map(hash_time)
                    };
                    let hashes = [
                        hash_in_order(DateOrder::Dmy),
                        hash_in_order(DateOrder::Mdy),
                        None,
                    ];
                    for (sum, hash) in sums.iter_mut().zip(hashes) {
                        *sum = sum.wrapping_add(hash.unwrap_or(literal));
                    }
                }
            }
            None => sums = [hash_text(join_lines(row.text).trim_ascii()); 3],
        }
        let [normalized, month_first, literal] = sums;
        Fingerprints {
            normalized,
            month_first,
            literal,
        }
    }

    /// Returns `None` for `2030-01-31`, which is already normalized, and for any other text.
    fn parse_date_cell(&self, index: usize, cell: &[u8]) -> Option<ParsedTime> {
        if !(5..=48).contains(&cell.len()) || matches!(cell, [_, _, _, _, b'-', _, _, b'-', _, _]) {
            return None;
        }
        let columns = &self.header.as_ref()?.columns;
        let is_time_column =
            (TIME_COLUMNS.iter()).any(|&column| columns.get_index(column) == Some(index));
        (is_time_column || may_be_formatted_date(cell))
            .then(|| ParsedTime::parse(str::from_utf8(cell).ok()?).ok())?
    }
}

/// A cheap test that excludes URLs, email addresses, numbers and most other text.
fn may_be_formatted_date(cell: &[u8]) -> bool {
    let count_bytes = |is_match: fn(&u8) -> bool| cell.iter().filter(|byte| is_match(byte)).count();
    !cell.starts_with(b"http")
        && !cell.contains(&b'@')
        && count_bytes(u8::is_ascii_digit) >= 3
        && count_bytes(|byte| matches!(byte, b'-' | b'/' | b'.' | b' ')) >= 2
}

fn hash_text(text: &[u8]) -> u128 {
    xxh3_128_with_seed(text, 0)
}

/// Midnight hashes like the text `2030-01-31`.
fn hash_time(millis: Millis) -> u128 {
    let minute = millis - millis.rem_euclid(MILLIS_PER_MINUTE);
    match minute % MILLIS_PER_DAY {
        0 => hash_text(
            crate::service::to_timestamp(minute)
                .strftime("%F")
                .to_string()
                .as_bytes(),
        ),
        _ => xxh3_128_with_seed(&minute.to_le_bytes(), 1),
    }
}
