//! A bounded pool of database connections, which retries operations that fail transiently.
//!
//! While the database is unavailable, calls fail immediately, and one caller at a time tries to
//! reconnect with exponential backoff.

mod error_log;
mod priority;
mod slots;

use std::ops::DerefMut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::error_log::ErrorLog;
use self::priority::{Priority, PriorityGuard};
use self::slots::{ConnectionSlots, Slot};
use super::connection::{
    DbConnection, DriverError, PooledConnection, QueryTimeout, TransientErrorKind,
};
use super::sqlite::wal_limit::{TRUNCATE_WAL_SQL, WalLimiter};
use super::{DatabaseLocation, Error, Result, postgres, sqlite};

const INITIAL_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_millis(500);
/// An operation that fails within this time is retried: its connection died while idle, or it was a
/// deadlock victim. Later failures are timeouts, and the caller's own deadline is close.
const RETRY_WINDOW: Duration = Duration::from_millis(700);
const MAX_ATTEMPTS: u32 = 3;
/// Well above the number of threads that read for long.
const MAX_SQLITE_READERS: usize = 24;
const POSTGRES_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct ConnectionPool {
    location: DatabaseLocation,
    slots: ConnectionSlots,
    /// `None` for Postgres.
    wal_limiter: Option<WalLimiter>,
    error_log: ErrorLog,
    /// SQLite allows one writer at a time. Queueing on this mutex is faster than SQLite's
    /// sleep-based busy handler, and keeps the writer's page cache warm.
    sqlite_writer: Mutex<Option<PooledConnection>>,
    outage: Mutex<Option<Outage>>,
    is_down: AtomicBool,
    /// When a call last timed out on an unresponsive connection.
    stalled_at: Mutex<Option<Instant>>,
}

struct Outage {
    error: Error,
    /// The message of the error that was logged when the outage began.
    logged_message: Option<String>,
    backoff: Duration,
    /// `None` while a reconnection attempt is in progress.
    retry_at: Option<Instant>,
}

impl ConnectionPool {
    pub fn new(location: DatabaseLocation) -> Self {
        let (slots, wal_limiter) = match &location {
            DatabaseLocation::Postgres(address) => (
                ConnectionSlots::new(address.max_connections.into(), POSTGRES_IDLE_TIMEOUT),
                None,
            ),
            DatabaseLocation::Sqlite(path) => (
                ConnectionSlots::new(MAX_SQLITE_READERS, Duration::MAX),
                Some(WalLimiter::new(path)),
            ),
        };
        Self {
            location,
            slots,
            wal_limiter,
            error_log: ErrorLog::default(),
            sqlite_writer: Mutex::default(),
            outage: Mutex::default(),
            is_down: AtomicBool::new(false),
            stalled_at: Mutex::default(),
        }
    }

    pub fn location(&self) -> &DatabaseLocation {
        &self.location
    }

    pub fn is_up(&self) -> bool {
        !self.is_down.load(Ordering::Relaxed)
    }

    pub fn has_stalled_since(&self, since: Instant) -> bool {
        self.stalled_at
            .lock()
            .is_some_and(|stalled_at| stalled_at > since)
    }

    pub fn with_connection<T, E: From<Error>>(
        &self,
        timeout: QueryTimeout,
        operation: impl FnMut(&mut DbConnection) -> Result<T, E>,
    ) -> Result<T, E> {
        let priority = priority::get_priority();
        let _long_read_lock = (self.wal_limiter.as_ref())
            .filter(|_| priority == Priority::Normal)
            .and_then(|wal_limiter| wal_limiter.admit_read(timeout, || self.truncate_wal()));
        // A nested operation must not wait behind callers that wait for this one's connection.
        let _priority = PriorityGuard::new();
        self.run_with_retry(
            || self.check_out_connection(priority, timeout),
            timeout,
            operation,
        )
    }

    pub fn with_sqlite_writer<T, E: From<Error>>(
        &self,
        timeout: QueryTimeout,
        operation: impl FnMut(&mut DbConnection) -> Result<T, E>,
    ) -> Result<T, E> {
        let _priority = PriorityGuard::new();
        let lock_writer = || {
            let mut writer = (self.sqlite_writer.try_lock_for(timeout.statement_timeout()))
                .ok_or_else(|| self.record_overload("another write is taking too long"))?;
            if writer.is_none() {
                *writer = Some(self.open_connection(|| false).map_err(|error| error.0)?);
            }
            Ok(writer)
        };
        self.run_with_retry(lock_writer, timeout, operation)
    }

    fn truncate_wal(&self) {
        // The error log records a failure, and `WalLimiter` tries again.
        _ = self.with_sqlite_writer(QueryTimeout::Background, |db| {
            db.execute_batch(TRUNCATE_WAL_SQL)
        });
    }

    /// Returns a slot that contains a connection. If the server is at its connection limit, waits
    /// for one of the pool's connections.
    fn check_out_connection(&self, priority: Priority, timeout: QueryTimeout) -> Result<Slot<'_>> {
        let max_wait = QueryTimeout::Background.statement_timeout();
        let deadline = Instant::now() + timeout.statement_timeout().min(max_wait);
        loop {
            let mut slot = (self.slots.acquire_slot(priority, deadline))
                .ok_or_else(|| self.record_overload("every connection is busy"))?;
            if slot.is_none() {
                *slot = match self.open_connection(|| self.slots.reduce_limit()) {
                    Ok(connection) => Some(connection),
                    Err(DriverError(_, Some(TransientErrorKind::ConnectionLimit))) => continue,
                    Err(DriverError(error, _)) => return Err(error),
                };
            }
            return Ok(slot);
        }
    }

    fn record_overload(&self, reason: &str) -> Error {
        let error = Error::Unavailable(reason.into());
        self.error_log.record_error(&self.location, &error);
        error
    }

    /// `check_out` returns a guard that contains a connection. A broken connection is removed from
    /// its guard.
    fn run_with_retry<T, E: From<Error>, Guard: DerefMut<Target = Option<PooledConnection>>>(
        &self,
        check_out: impl Fn() -> Result<Guard>,
        timeout: QueryTimeout,
        mut operation: impl FnMut(&mut DbConnection) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut guard = check_out()?;
        let started_at = Instant::now();
        let mut attempt_count = 0;
        loop {
            let Some(pooled_connection) = &mut *guard else {
                drop(guard);
                guard = check_out()?;
                continue;
            };
            let mut connection = DbConnection::new(pooled_connection, timeout);
            let result = operation(&mut connection);
            let first_error = connection.take_first_error();
            let (error_kind, may_have_committed) = connection.into_status();
            if error_kind == Some(TransientErrorKind::ConnectionBroken) {
                // The idle connections have most likely failed for the same reason.
                *guard = None;
                self.slots.close_idle_connections();
                if started_at.elapsed() >= RETRY_WINDOW {
                    *self.stalled_at.lock() = Some(Instant::now());
                }
            }
            if result.is_ok() && !self.is_up() {
                self.end_outage_if_due();
            }
            attempt_count += 1;
            let should_retry = error_kind.is_some()
                && !may_have_committed
                && attempt_count < MAX_ATTEMPTS
                && started_at.elapsed() < RETRY_WINDOW;
            if result.is_ok() || !should_retry {
                if let (Err(_), Some(error)) = (&result, &first_error) {
                    self.error_log.record_error(&self.location, error);
                }
                return result;
            }
        }
    }

    /// If the server is at its connection limit, `handle_refusal` returns whether the caller can
    /// wait for another connection. Only then is the error's kind `ConnectionLimit`; every other
    /// error is an outage.
    fn open_connection(
        &self,
        handle_refusal: impl FnOnce() -> bool,
    ) -> Result<PooledConnection, DriverError> {
        if let Some(outage) = &mut *self.outage.lock()
            && outage
                .retry_at
                .take_if(|retry_at| *retry_at <= Instant::now())
                .is_none()
        {
            return Err(outage.error.clone().into());
        }
        let result = match &self.location {
            DatabaseLocation::Postgres(address) => {
                postgres::Driver::open(address).map(PooledConnection::from)
            }
            DatabaseLocation::Sqlite(path) => sqlite::Driver::open(path)
                .map(PooledConnection::from)
                .map_err(Into::into),
        };
        if let Err(DriverError(error, Some(TransientErrorKind::ConnectionLimit))) = &result
            && handle_refusal()
        {
            self.error_log.record_error(&self.location, error);
            self.update_outage(&mut self.outage.lock(), None);
            return result;
        }
        let result = result.map_err(|DriverError(error, _)| error);
        self.update_outage(&mut self.outage.lock(), result.as_ref().err());
        Ok(result?)
    }

    /// A successful call on a connection that survived an outage ends the outage. With enough such
    /// connections in the pool, no caller would reconnect and detect the recovery.
    fn end_outage_if_due(&self) {
        let mut outage = self.outage.lock();
        let retry_at = outage.as_ref().and_then(|outage| outage.retry_at);
        if retry_at.is_some_and(|retry_at| retry_at <= Instant::now()) {
            self.update_outage(&mut outage, None);
        }
    }

    fn update_outage(&self, outage: &mut Option<Outage>, error: Option<&Error>) {
        let mut logged_message = outage
            .as_ref()
            .and_then(|outage| outage.logged_message.clone());
        match (&*outage, error) {
            (None, Some(error @ Error::Unavailable(_))) => {
                tracing::warn!(database = %self.location, "{error}; retrying until it responds");
                logged_message = Some(error.to_string());
            }
            (_, Some(error)) if logged_message != Some(error.to_string()) => {
                self.error_log.record_error(&self.location, error);
            }
            (Some(_), None) => tracing::info!(database = %self.location, "the database is back"),
            _ => {}
        }
        let backoff = outage.as_ref().map_or(INITIAL_BACKOFF, |outage| {
            MAX_BACKOFF.min(2 * outage.backoff)
        });
        let retry_at = Some(Instant::now() + backoff);
        *outage = error.map(|error| Outage {
            error: error.clone(),
            logged_message,
            backoff,
            retry_at,
        });
        self.is_down.store(error.is_some(), Ordering::Relaxed);
    }
}
