//! The SQL layer. Each query is written once, as a method of [`DbConnection`]; the two drivers
//! contain only what differs between Postgres and SQLite. No other module names a database crate.
//!
//! Every statement has a deadline.

mod clock;
mod connection;
mod migrate;
mod pool;
pub mod postgres;
mod queries;
mod sqlite;

use std::convert::Infallible;
use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use self::connection::{DbConnection, QueryTimeout};
use self::pool::ConnectionPool;
use self::postgres::connect::PostgresAddress;
pub use self::queries::acme::{DueOrderFilter, OrderClaim, OrderOutcome, UnfinishedOrder};
pub use self::queries::audit::{AuditEntry, AuditQuery};
pub use self::queries::auth::{Plan, StoredKey};
pub use self::queries::certificates::{
    CertificateStatus, PemCertificate, StoredCertificate, Validity,
};
pub use self::queries::change_log::{Change, LogEntry, LogHead};
pub use self::queries::click_receipts::ClickReceipt;
pub use self::queries::clicks::{ClickBatch, PendingBatch};
pub use self::queries::code_ranges::CodeReservations;
pub use self::queries::deleted_links::DELETED_LINKS_OWNER;
pub use self::queries::domain_files::FileMetadata;
pub use self::queries::domains::StoredDomain;
pub use self::queries::installation::Installation;
pub use self::queries::links::{LinkInsertResult, LockWait};
pub use self::queries::list::{LinkQuery, PageCursor, SearchTerms, StatusFilter};
pub use self::queries::moderation::{BlockedDomain, CheckFailureStreak};
pub use self::queries::owners::StoredOwner;
pub use self::queries::records::RecordCallback;
pub use self::queries::redirect_maps::{MAP_CHUNK_BYTES, MapVersion};
pub use self::queries::sweeps::{Sweep, SweepKind};
pub use self::queries::tables::{ColumnType, ColumnValue, Table};
pub use self::queries::teams::{TeamGroup, User, UserSession};
pub use self::queries::timeseries::{EncodedSegment, SegmentSelection, StoredSegment};
pub use self::queries::webhooks::{Endpoint, EndpointHealth, OutboxMessage};

/// A small write may fit on a disk that rejects larger ones, so a test write is attempted only
/// after this time without a failure.
const DISK_RECOVERY_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Transient. A write that fails with this error may or may not have been committed.
    #[error("the database is unavailable: {0}")]
    Unavailable(String),
    /// Requires operator action: a rejected password, a newer schema, or a file that is not a
    /// database.
    #[error("{0}")]
    Unusable(String),
    #[error("a unique index refused the row")]
    Conflict,
    #[error("the database refused a statement: {0}")]
    Rejected(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub enum DatabaseLocation {
    Postgres(Box<PostgresAddress>),
    Sqlite(PathBuf),
}

impl fmt::Display for DatabaseLocation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Postgres(address) => address.fmt(f),
            Self::Sqlite(path) => path.display().fmt(f),
        }
    }
}

pub struct Store {
    pool: ConnectionPool,
    /// When SQLite's disk last rejected a write, unless a test write has succeeded since.
    disk_failed_at: Mutex<Option<Instant>>,
}

impl Store {
    /// Connects on first use.
    pub fn new(location: DatabaseLocation) -> Self {
        Self {
            pool: ConnectionPool::new(location),
            disk_failed_at: Mutex::default(),
        }
    }

    pub fn location(&self) -> &DatabaseLocation {
        self.pool.location()
    }

    pub fn is_up(&self) -> bool {
        self.pool.is_up()
    }

    /// Returns false from the time that SQLite's disk rejects a write until it accepts a test write.
    pub fn check_disk(&self) -> bool {
        let Some(failed_at) = *self.disk_failed_at.lock() else {
            return true;
        };
        // This rewrites the database header, even though the value is unchanged.
        let write_header =
            |db: &mut DbConnection| db.execute_batch("PRAGMA carom.user_version = 0");
        failed_at.elapsed() >= DISK_RECOVERY_DELAY
            && self.write(QueryTimeout::Interactive, write_header).is_ok()
            && (self
                .disk_failed_at
                .lock()
                .take_if(|latest| *latest == failed_at))
            .is_some()
    }

    pub fn has_stalled_since(&self, since: Instant) -> bool {
        self.pool.has_stalled_since(since)
    }

    /// Runs read-only statements, each on its own snapshot. `operation` may be retried.
    pub fn read<T>(
        &self,
        timeout: QueryTimeout,
        operation: impl FnMut(&mut DbConnection) -> Result<T>,
    ) -> Result<T> {
        self.pool.with_connection(timeout, operation)
    }

    /// Runs `operation` in a transaction, which is durable once this returns `Ok` and is rolled
    /// back if `operation` fails. `operation` may be retried after a rollback.
    pub fn write<T, E: From<Error>>(
        &self,
        timeout: QueryTimeout,
        mut operation: impl FnMut(&mut DbConnection) -> Result<T, E>,
    ) -> Result<T, E> {
        let transaction = |connection: &mut DbConnection| {
            let result = connection.run_transaction(&mut operation);
            if connection.has_disk_failed {
                *self.disk_failed_at.lock() = Some(Instant::now());
            }
            result
        };
        if let DatabaseLocation::Postgres(_) = self.location() {
            return self.pool.with_connection(timeout, transaction);
        }
        self.pool.with_sqlite_writer(timeout, transaction)
    }

    /// Like [`Self::write`], for an `operation` that writes with a single statement and is safe to
    /// retry even after that was committed. This saves the `BEGIN` and `COMMIT` round trips on
    /// Postgres.
    pub fn write_statement<T>(
        &self,
        timeout: QueryTimeout,
        mut operation: impl FnMut(&mut DbConnection) -> Result<T>,
    ) -> Result<T> {
        match self.location() {
            DatabaseLocation::Sqlite(_) => self.write(timeout, operation),
            DatabaseLocation::Postgres(_) => {
                self.pool
                    .with_connection(timeout, |db| match db.can_autocommit() {
                        true => operation(db),
                        false => db.run_transaction(&mut operation),
                    })
            }
        }
    }

    /// Like [`Self::write`], but always rolled back.
    pub fn run_and_roll_back<T, E: From<Error>>(
        &self,
        timeout: QueryTimeout,
        mut operation: impl FnMut(&mut DbConnection) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut value = None;
        let Err(error) = self.write(timeout, |db| {
            value = Some(operation(db)?);
            Err::<Infallible, E>(Error::Conflict.into())
        });
        value.ok_or(error)
    }

    /// Runs read-only statements on one snapshot. It blocks no writer, and `operation` runs at most
    /// once.
    pub fn read_snapshot<T, E: From<Error>>(
        &self,
        timeout: QueryTimeout,
        operation: impl FnOnce(&mut DbConnection) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut operation = Some(operation);
        self.pool.with_connection(timeout, |db| {
            db.execute_batch(db.dialect().begin_snapshot)?;
            let connection_lost = || Error::Unavailable("the connection was lost".into()).into();
            let result = operation
                .take()
                .ok_or_else(connection_lost)
                .and_then(|operation| operation(db));
            let rollback_result = db.execute_batch("ROLLBACK");
            result.and_then(|value| Ok(rollback_result.map(|()| value)?))
        })
    }

    /// Checkpoints SQLite's write-ahead log into the main file, so that a copy of that file alone,
    /// taken after shutdown, is complete.
    pub fn checkpoint_wal(&self) -> Result<()> {
        match self.location() {
            DatabaseLocation::Postgres(_) => Ok(()),
            DatabaseLocation::Sqlite(_) => {
                self.pool.with_connection(QueryTimeout::Background, |db| {
                    db.execute_batch("PRAGMA carom.wal_checkpoint(TRUNCATE)")
                })
            }
        }
    }
}

/// Returns a non-negative number from the system's secure random source, for unique identifiers.
pub fn generate_random_id() -> i64 {
    (getrandom::u64().expect("the system has no source of randomness") >> 1) as i64
}
