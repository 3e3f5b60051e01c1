//! Queries for the ranges of numbers from which block-generated codes are derived.

use std::ops::Range;

use crate::model::LinkId;
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

/// The installation's secret and id counter, with ranges that were reserved up to that counter.
pub struct CodeReservations {
    pub secret: [u8; 16],
    pub next_id: LinkId,
    pub ranges: Vec<Range<i64>>,
}

impl DbConnection<'_> {
    /// Creates or extends the range that starts at `numbers.start`. Returns false if it would
    /// overlap another. Call it in the transaction that advanced the id counter to `next_id`, whose
    /// row lock serializes reservations.
    pub fn reserve_code_range(&mut self, numbers: &Range<i64>, next_id: LinkId) -> Result<bool> {
        let [start, end] = [numbers.start, numbers.end].map(Param::Int);
        let preceding_end = self.query_optional(
            "SELECT end_number FROM carom.code_ranges \
             WHERE first_number < $2 AND first_number <> $1 ORDER BY first_number DESC LIMIT 1",
            &[start, end],
            |row| row.get_int(0),
        )?;
        if preceding_end.is_some_and(|end| end > numbers.start) {
            return Ok(false);
        }
        self.execute(
            "INSERT INTO carom.code_ranges (first_number, end_number, next_id) VALUES ($1, $2, $3) \
             ON CONFLICT (first_number) \
             DO UPDATE SET end_number = excluded.end_number, next_id = excluded.next_id",
            &[numbers.start, numbers.end, next_id].map(Param::Int),
        )?;
        Ok(true)
    }

    /// Returns the ranges that were created or extended since the id counter was `known_next_id`.
    pub fn read_code_reservations(&mut self, known_next_id: LinkId) -> Result<CodeReservations> {
        // The counter is read first, so that the ranges are complete up to it.
        let installation = self.get_installation()?;
        let ranges = self.query_all(
            "SELECT first_number, end_number FROM carom.code_ranges WHERE next_id > $1",
            &[Param::Int(known_next_id)],
            |row| Ok(row.get_int(0)?..row.get_int(1)?),
        )?;
        Ok(CodeReservations {
            secret: installation.secret,
            next_id: installation.next_id,
            ranges,
        })
    }
}
