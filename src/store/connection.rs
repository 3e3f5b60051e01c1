//! A checked-out database connection, and the driver-independent query interface.
//!
//! Every stored number is a 64-bit integer, so there are three types: integer, text and bytes.

use std::time::Duration;

use super::{Error, Result, postgres, sqlite};

/// Added to a statement's timeout for each input row.
const TIMEOUT_PER_ROW: Duration = Duration::from_millis(1);

/// The timeout class of a database operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QueryTimeout {
    /// A request is waiting.
    Interactive,
    /// Background work over many rows.
    Background,
    /// A migration or a scan of a whole table.
    Maintenance,
    /// A full export or restore streamed through a pipe.
    Streaming,
}

impl QueryTimeout {
    pub(super) fn statement_timeout(self) -> Duration {
        Duration::from_millis(match self {
            Self::Interactive => 1_500,
            Self::Background => 10_000,
            Self::Maintenance => 600_000,
            Self::Streaming => 86_400_000,
        })
    }

    /// Fires just before the client-side deadline, which would close the connection.
    pub(super) fn lock_timeout(self) -> Duration {
        self.statement_timeout() - Duration::from_millis(100)
    }

    /// How long a transaction may be idle between statements. Shorter than the statement timeout,
    /// so that a statement blocked on a hung node's locks still acquires them in time.
    pub(super) fn idle_timeout(self) -> Duration {
        Duration::from_millis(match self {
            Self::Interactive => 1_000,
            Self::Background | Self::Maintenance => 5_000,
            Self::Streaming => 600_000,
        })
    }
}

pub(super) enum Param<'a> {
    Int(i64),
    Text(&'a str),
    Blob(&'a [u8]),
    Ints(Vec<Option<i64>>),
    Texts(Vec<Option<&'a str>>),
    Blobs(Vec<Option<&'a [u8]>>),
}

impl<'a> Param<'a> {
    pub fn from_ints<T: Into<Option<i64>>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::Ints(values.into_iter().map(Into::into).collect())
    }

    pub fn from_ids(ids: &[i64]) -> Self {
        Self::from_ints(ids.iter().copied())
    }

    pub fn from_texts<T: Into<Option<&'a str>>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::Texts(values.into_iter().map(Into::into).collect())
    }

    pub fn from_blobs<T: Into<Option<&'a [u8]>>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::Blobs(values.into_iter().map(Into::into).collect())
    }

    /// False for an array that contains only NULL.
    pub fn has_values(&self) -> bool {
        match self {
            Self::Int(_) | Self::Text(_) | Self::Blob(_) => true,
            Self::Ints(values) => values.iter().any(Option::is_some),
            Self::Texts(values) => values.iter().any(Option::is_some),
            Self::Blobs(values) => values.iter().any(Option::is_some),
        }
    }

    pub fn row_count(&self) -> usize {
        match self {
            Self::Int(_) | Self::Text(_) | Self::Blob(_) => 1,
            Self::Ints(values) => values.len(),
            Self::Texts(values) => values.len(),
            Self::Blobs(values) => values.len(),
        }
    }
}

/// A row of either driver. `None` is NULL.
pub(super) trait Row {
    fn get_optional_int(&self, column: usize) -> Result<Option<i64>>;
    fn get_optional_text(&self, column: usize) -> Result<Option<&str>>;
    fn get_optional_blob(&self, column: usize) -> Result<Option<&[u8]>>;

    fn get_int(&self, column: usize) -> Result<i64> {
        self.get_optional_int(column)?
            .ok_or_else(missing_value_error)
    }

    fn get_text(&self, column: usize) -> Result<&str> {
        self.get_optional_text(column)?
            .ok_or_else(missing_value_error)
    }

    fn get_blob(&self, column: usize) -> Result<&[u8]> {
        self.get_optional_blob(column)?
            .ok_or_else(missing_value_error)
    }
}

pub(super) fn missing_value_error() -> Error {
    Error::Rejected("a required value is missing".into())
}

pub(super) type RowCallback<'a> = &'a mut dyn FnMut(&dyn Row) -> Result<()>;

/// The SQL fragments that differ between Postgres and SQLite.
pub(super) struct Dialect {
    /// An operator that, followed by `($n)`, tests membership in an array parameter.
    pub in_array: &'static str,
    /// A query suffix that locks the selected rows until the transaction ends.
    pub for_update: &'static str,
    /// Like `for_update`, but omits the rows that another transaction has locked.
    pub for_update_skip_locked: &'static str,
    /// Whether a `WITH` clause may contain `INSERT` and `UPDATE`.
    pub has_writable_ctes: bool,
    /// A query suffix that prevents deletion of the selected rows until the transaction ends.
    pub for_key_share: &'static str,
    /// A text expression that changes when the database is promoted or restored from a dump.
    pub lineage: &'static str,
    /// An integer expression that changes when the database server restarts.
    pub server_start: &'static str,
    /// Returns a row if this transaction acquired the cluster-wide advisory lock `$1`.
    pub try_lock: &'static str,
    /// Blocks until it acquires the advisory lock `$1`.
    pub lock: &'static str,
    /// Returns a row if the first migration has run.
    pub has_schema: &'static str,
    /// Terminates other nodes' transactions that have waited for their client in mid-statement for
    /// `$1` milliseconds. Returns a row for each.
    pub terminate_stalled: Option<&'static str>,
    /// Wraps a text column so that a lowercase `LIKE` pattern matches it regardless of ASCII case.
    pub ascii_lowercase: fn(&str) -> String,
    /// The links table with a hint to use the given index, if the database supports index hints.
    pub links_with_index: fn(&str) -> String,
    /// Starts a read-only transaction with snapshot isolation.
    pub begin_snapshot: &'static str,
    /// Forces index scans for the rest of the transaction, regardless of statistics.
    pub prefer_indexes: Option<&'static str>,
    pub analyze_link_tables: Option<&'static str>,
    /// Locks a comma-separated list of tables against writes, for the rest of the transaction.
    pub block_writers: Option<fn(&str) -> String>,
    /// Returns each stored column in order: its table, name and type, and `YES` if it has a
    /// sequence.
    pub list_columns: &'static str,
    pub migrations: &'static [&'static str],
}

/// A retryable error that concerns the connection or the transaction rather than the statement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TransientErrorKind {
    ConnectionBroken,
    /// The server refused a new connection because it has too many.
    ConnectionLimit,
    Deadlock,
    /// SQLite's disk is full, read-only or failing. The operation is not retried.
    DiskFailure,
}

/// A driver error, and its effect on the connection.
pub(super) struct DriverError(pub Error, pub Option<TransientErrorKind>);

impl From<Error> for DriverError {
    fn from(error: Error) -> Self {
        Self(error, None)
    }
}

pub(super) trait Driver: Send {
    fn dialect(&self) -> &'static Dialect;
    fn begin_transaction(&mut self, timeout: QueryTimeout) -> Result<(), DriverError>;
    /// Whether a statement outside a transaction is on disk when its response arrives, and has the
    /// isolation level of a transaction.
    fn can_autocommit(&self) -> bool {
        false
    }
    /// False if an error has rolled the transaction back automatically.
    fn is_in_transaction(&self) -> bool {
        true
    }
    /// Runs statements that take no parameters and return no rows.
    fn execute_batch(&mut self, sql: &str, timeout: Duration) -> Result<(), DriverError>;
    fn execute_query(
        &mut self,
        statement: Statement,
        callback: RowCallback,
    ) -> Result<(), DriverError>;
    /// Inserts a row for each index of the arrays in `statement.params`. `statement.sql` follows
    /// the values, for `ON CONFLICT` and `RETURNING`.
    fn insert_rows(
        &mut self,
        table_and_columns: &str,
        statement: Statement,
        callback: RowCallback,
    ) -> Result<(), DriverError>;
    /// Like [`Self::insert_rows`], using the driver's fastest bulk path.
    fn bulk_load(
        &mut self,
        table_and_columns: &str,
        statement: Statement,
    ) -> Result<(), DriverError> {
        self.insert_rows(table_and_columns, statement, &mut |_| Ok(()))
    }
}

pub(super) struct Statement<'a> {
    pub sql: &'a str,
    pub params: &'a [Param<'a>],
    pub timeout: Duration,
}

pub(super) struct PooledConnection(Box<dyn Driver>);

impl From<postgres::Driver> for PooledConnection {
    fn from(driver: postgres::Driver) -> Self {
        Self(Box::new(driver))
    }
}

impl From<sqlite::Driver> for PooledConnection {
    fn from(driver: sqlite::Driver) -> Self {
        Self(Box::new(driver))
    }
}

pub struct DbConnection<'a> {
    driver: &'a mut dyn Driver,
    timeout: QueryTimeout,
    /// The largest input row count of any statement so far. It also extends the commit's timeout.
    max_row_count: usize,
    error_kind: Option<TransientErrorKind>,
    /// The first error of any statement, other than a unique violation.
    first_error: Option<Error>,
    may_have_committed: bool,
    pub(super) has_disk_failed: bool,
}

impl<'a> DbConnection<'a> {
    pub(super) fn new(connection: &'a mut PooledConnection, timeout: QueryTimeout) -> Self {
        let driver = &mut *connection.0;
        Self {
            driver,
            timeout,
            max_row_count: 0,
            error_kind: None,
            first_error: None,
            may_have_committed: false,
            has_disk_failed: false,
        }
    }

    pub(super) fn take_first_error(&mut self) -> Option<Error> {
        self.first_error.take()
    }

    pub(super) fn into_status(self) -> (Option<TransientErrorKind>, bool) {
        (self.error_kind, self.may_have_committed)
    }

    pub(super) fn dialect(&self) -> &'static Dialect {
        self.driver.dialect()
    }

    pub(super) fn run_transaction<T, E: From<Error>>(
        &mut self,
        operation: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        let begin_result = self.driver.begin_transaction(self.timeout);
        self.record_result(begin_result)?;
        let result = operation(self).and_then(|value| {
            self.may_have_committed = true;
            self.execute_batch("COMMIT")?;
            Ok(value)
        });
        if result.is_err()
            && self.error_kind != Some(TransientErrorKind::ConnectionBroken)
            && self.driver.is_in_transaction()
            && self.execute_batch("ROLLBACK").is_err()
        {
            self.error_kind = Some(TransientErrorKind::ConnectionBroken);
        }
        result
    }

    pub(super) fn can_autocommit(&self) -> bool {
        self.driver.can_autocommit()
    }

    /// Releases the locks of nodes that hung or were partitioned with a statement partially sent, a
    /// state in which no server-side timeout applies.
    pub fn terminate_stalled_transactions(&mut self) -> Result<()> {
        let Some(sql) = self.dialect().terminate_stalled else {
            return Ok(());
        };
        let max_wait_ms = Param::Int(QueryTimeout::Background.idle_timeout().as_millis() as i64);
        self.query_for_each(sql, &[max_wait_ms], |_| {
            tracing::warn!("terminated a transaction of an unresponsive node");
            Ok(())
        })
    }

    pub(super) fn execute_batch(&mut self, sql: &str) -> Result<()> {
        let result = self.driver.execute_batch(sql, self.compute_timeout());
        self.record_result(result)
    }

    pub(super) fn query_for_each(
        &mut self,
        sql: &str,
        params: &[Param],
        mut callback: impl FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()> {
        let statement = self.build_statement(sql, params);
        let result = self.driver.execute_query(statement, &mut callback);
        self.record_result(result)
    }

    pub(super) fn query_all<T>(
        &mut self,
        sql: &str,
        params: &[Param],
        mut read_row: impl FnMut(&dyn Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        self.query_for_each(sql, params, |row| {
            read_row(row).map(|value| rows.push(value))
        })?;
        Ok(rows)
    }

    pub(super) fn query_optional<T>(
        &mut self,
        sql: &str,
        params: &[Param],
        read_row: impl FnMut(&dyn Row) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.query_all(sql, params, read_row)?.pop())
    }

    pub(super) fn query_one<T>(
        &mut self,
        sql: &str,
        params: &[Param],
        read_row: impl FnMut(&dyn Row) -> Result<T>,
    ) -> Result<T> {
        self.query_optional(sql, params, read_row)?
            .ok_or_else(missing_value_error)
    }

    pub(super) fn execute(&mut self, sql: &str, params: &[Param]) -> Result<()> {
        self.query_for_each(sql, params, |_| Ok(()))
    }

    /// Whether the statement returns a row.
    pub(super) fn query_exists(&mut self, sql: &str, params: &[Param]) -> Result<bool> {
        Ok(self.query_optional(sql, params, |_| Ok(()))?.is_some())
    }

    /// Like [`Self::insert_rows`], for an `sql_suffix` that returns no rows.
    pub(super) fn execute_insert(
        &mut self,
        table_and_columns: &str,
        columns: &[Param],
        sql_suffix: &str,
    ) -> Result<()> {
        self.insert_rows(table_and_columns, columns, sql_suffix, |_| Ok(()))
    }

    /// Inserts the arrays in `columns` into `table_and_columns`, a table name with its column list
    /// in the same order.
    pub(super) fn insert_rows(
        &mut self,
        table_and_columns: &str,
        columns: &[Param],
        sql_suffix: &str,
        mut callback: impl FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()> {
        if columns[0].row_count() == 0 {
            return Ok(());
        }
        let statement = self.build_statement(sql_suffix, columns);
        let result = self
            .driver
            .insert_rows(table_and_columns, statement, &mut callback);
        self.record_result(result)
    }

    /// Like [`Self::insert_rows`], for thousands of rows and without an SQL suffix.
    pub(super) fn bulk_load(&mut self, table_and_columns: &str, columns: &[Param]) -> Result<()> {
        if columns[0].row_count() == 0 {
            return Ok(());
        }
        let statement = self.build_statement("", columns);
        let result = self.driver.bulk_load(table_and_columns, statement);
        self.record_result(result)
    }

    fn build_statement<'s>(&mut self, sql: &'s str, params: &'s [Param<'s>]) -> Statement<'s> {
        self.max_row_count = params
            .iter()
            .map(Param::row_count)
            .fold(self.max_row_count, usize::max);
        Statement {
            sql,
            params,
            timeout: self.compute_timeout(),
        }
    }

    fn compute_timeout(&self) -> Duration {
        self.timeout.statement_timeout() + TIMEOUT_PER_ROW * self.max_row_count as u32
    }

    fn record_result(&mut self, result: Result<(), DriverError>) -> Result<()> {
        result.map_err(|DriverError(error, error_kind)| {
            match error_kind {
                Some(TransientErrorKind::DiskFailure) => self.has_disk_failed = true,
                _ => self.error_kind = error_kind.or(self.error_kind),
            }
            if !matches!(error, Error::Conflict) {
                self.first_error.get_or_insert_with(|| error.clone());
            }
            error
        })
    }
}
