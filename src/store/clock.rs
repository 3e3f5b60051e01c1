//! Synchronizes the process's clock with the database's, and reports a skewed system clock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use jiff::Timestamp;

use super::{DatabaseLocation, QueryTimeout, Result, Store};
use crate::model::{self, Millis, now_ms};

const MAX_UNREPORTED_SKEW_MS: Millis = 5_000;

static IS_SKEWED: AtomicBool = AtomicBool::new(false);

impl Store {
    pub fn synchronize_clock(&self) -> Result<()> {
        let (started_at, database_ms) = match self.location() {
            // SQLite runs in this process, so its clock is the system clock.
            DatabaseLocation::Sqlite(_) => (Instant::now(), Timestamp::now().as_millisecond()),
            DatabaseLocation::Postgres(_) => self.read(QueryTimeout::Interactive, |db| {
                let sql = "SELECT (extract(epoch FROM clock_timestamp()) * 1000)::bigint";
                Ok((
                    Instant::now(),
                    db.query_one(sql, &[], |row| row.get_int(0))?,
                ))
            })?,
        };
        model::synchronize_clock(database_ms, started_at, Instant::now());
        let skew_ms = Timestamp::now().as_millisecond() - now_ms();
        let is_skewed = skew_ms.abs() > MAX_UNREPORTED_SKEW_MS;
        match (IS_SKEWED.swap(is_skewed, Ordering::Relaxed), is_skewed) {
            (false, true) => tracing::warn!(
                skew_seconds = skew_ms / 1000,
                "the system clock differs from the database's clock: using the database's"
            ),
            (true, false) => tracing::info!("the system clock matches the database's clock again"),
            _ => {}
        }
        Ok(())
    }
}
