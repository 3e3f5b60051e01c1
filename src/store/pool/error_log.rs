//! Logs database errors that persist, whatever their callers do with them.
//!
//! An error is logged once it recurs after `MIN_ERROR_DURATION`, and then at most once per
//! `LOG_INTERVAL`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::store::{DatabaseLocation, Error};

const MIN_ERROR_DURATION: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(60);
/// Longer than the retry interval of periodic tasks.
const RETENTION: Duration = Duration::from_secs(2 * 60 * 60);
const MAX_TRACKED_ERRORS: usize = 64;

#[derive(Default)]
pub(super) struct ErrorLog {
    /// For each error message, the earliest time at which it is logged.
    log_times: Mutex<HashMap<String, Instant>>,
}

impl ErrorLog {
    pub fn record_error(&self, location: &DatabaseLocation, error: &Error) {
        let (message, now) = (error.to_string(), Instant::now());
        let mut log_times = self.log_times.lock();
        log_times.retain(|_, log_at| now < *log_at + RETENTION);
        if log_times.len() >= MAX_TRACKED_ERRORS && !log_times.contains_key(&message) {
            log_times.clear();
        }
        let log_at = log_times.entry(message).or_insert(now + MIN_ERROR_DURATION);
        if *log_at <= now {
            *log_at = now + LOG_INTERVAL;
            drop(log_times);
            tracing::warn!(database = %location, "recurring error: {error}");
        }
    }
}
