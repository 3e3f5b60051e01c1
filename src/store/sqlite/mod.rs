//! The SQLite driver: one file in WAL mode, synced at every commit.

pub(super) mod wal_limit;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use rusqlite::types::{Value, ValueRef};
use rusqlite::{Connection, ErrorCode, ffi};

use super::connection::{
    self, Dialect, DriverError, Param, QueryTimeout, RowCallback, Statement, TransientErrorKind,
};
use super::{Error, Result};

/// The page cache size of the single writer connection, which inserts index keys in random order.
const WRITER_CACHE_KIB: usize = 16 * 1024;
/// The WAL size, in pages, at which a commit triggers a checkpoint: SQLite's default, and a larger
/// value for bulk loads, whose commits each rewrite much of the key index.
const CHECKPOINT_PAGES: u32 = 1_000;
const LOAD_CHECKPOINT_PAGES: u32 = 16_000;
/// Bulk load mode lasts this long after the last load, since an import allocates ids in short
/// transactions between its chunks.
const BULK_LOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A statement checks its deadline after this many virtual machine instructions.
const DEADLINE_CHECK_INSTRUCTIONS: i32 = 1_000;

// A write transaction locks the whole database, so advisory and row locks are no-ops.
static DIALECT: Dialect = Dialect {
    in_array: "IN rarray",
    for_update: "",
    for_update_skip_locked: "",
    has_writable_ctes: false,
    for_key_share: "",
    lineage: "''",
    server_start: "0",
    try_lock: "SELECT $1",
    lock: "SELECT $1",
    has_schema: "SELECT 1 FROM carom.sqlite_schema WHERE name = 'migrations'",
    terminate_stalled: None,
    ascii_lowercase: str::to_owned,
    links_with_index: |index| format!("carom.links INDEXED BY {index}"),
    begin_snapshot: "BEGIN",
    prefer_indexes: None,
    analyze_link_tables: None,
    block_writers: None,
    list_columns: "SELECT tables.name, columns.name, columns.type, 'NO' FROM carom.sqlite_schema AS tables \
              JOIN pragma_table_info(tables.name, 'carom') AS columns WHERE tables.type = 'table' \
              AND tables.name NOT LIKE 'sqlite%' ORDER BY tables.name, columns.cid",
    migrations: &[include_str!("0001.sql"), include_str!("0002.sql")],
};

pub(super) struct Driver {
    connection: Connection,
    has_written: bool,
    loaded_at: Option<Instant>,
}

impl Driver {
    pub fn open(path: &Path) -> Result<Self> {
        match attach_database(path).inspect(|_| restrict_file_permissions(path)) {
            Ok(connection) => Ok(Self {
                connection,
                has_written: false,
                loaded_at: None,
            }),
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                Err(Error::Unavailable(error.to_string()))
            }
            Err(error) => Err(Error::Unusable(format!(
                "cannot open {}: {error}",
                path.display()
            ))),
        }
    }

    /// Interrupts any statement that is running `timeout` from now.
    fn set_deadline(&mut self, timeout: Duration) -> rusqlite::Result<()> {
        let deadline = Instant::now() + timeout;
        let is_expired = move || Instant::now() >= deadline;
        (self.connection).progress_handler(DEADLINE_CHECK_INSTRUCTIONS, Some(is_expired))
    }
}

/// Removes the permissions of other users from the database, which contains private keys, and from
/// its WAL files. SQLite gives the database's mode to those that it creates later.
fn restrict_file_permissions(path: &Path) {
    const OTHER_USERS_MASK: u32 = 0o007;
    let Ok(database_path) = fs::canonicalize(path) else {
        return;
    };
    for suffix in ["", "-wal", "-shm"] {
        let mut file_path = database_path.clone().into_os_string();
        file_path.push(suffix);
        if let Ok(mode) = fs::metadata(&file_path).map(|file| file.permissions().mode())
            && mode & OTHER_USERS_MASK != 0
            && let Err(error) =
                fs::set_permissions(&file_path, Permissions::from_mode(mode & !OTHER_USERS_MASK))
        {
            tracing::warn!(path = %file_path.display(), %error, "cannot restrict the file's mode");
        }
    }
}

/// Attaches the file under the name of the Postgres schema, so that both drivers run the same SQL.
fn attach_database(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open_in_memory()?;
    connection.busy_timeout(QueryTimeout::Interactive.statement_timeout())?;
    connection.set_prepared_statement_cache_capacity(64);
    rusqlite::vtab::array::load_module(&connection)?;
    connection.execute("ATTACH ?1 AS carom", [path.as_os_str().as_encoded_bytes()])?;
    connection.execute_batch(
        "PRAGMA carom.journal_mode = WAL; PRAGMA carom.synchronous = FULL; PRAGMA fullfsync = ON; \
         PRAGMA carom.journal_size_limit = 67108864",
    )?;
    Ok(connection)
}

impl connection::Driver for Driver {
    fn dialect(&self) -> &'static Dialect {
        &DIALECT
    }

    fn begin_transaction(&mut self, timeout: QueryTimeout) -> Result<(), DriverError> {
        self.set_deadline(timeout.statement_timeout())?;
        if !std::mem::replace(&mut self.has_written, true) {
            self.connection
                .execute_batch(&format!("PRAGMA carom.cache_size = -{WRITER_CACHE_KIB}"))?;
        }
        if (self
            .loaded_at
            .take_if(|loaded_at| loaded_at.elapsed() > BULK_LOAD_IDLE_TIMEOUT))
        .is_some()
        {
            self.connection
                .pragma_update(None, "wal_autocheckpoint", CHECKPOINT_PAGES)?;
        }
        // SQLite's own backoff grows to 100 ms, and would miss the gaps between an import's chunks.
        let max_attempts = timeout
            .statement_timeout()
            .div_duration_f64(LOCK_POLL_INTERVAL) as i32;
        self.connection.busy_handler(Some(move |attempt_count| {
            thread::sleep(LOCK_POLL_INTERVAL);
            attempt_count < max_attempts
        }))?;
        Ok(self.connection.execute_batch("BEGIN IMMEDIATE")?)
    }

    fn is_in_transaction(&self) -> bool {
        !self.connection.is_autocommit()
    }

    fn execute_batch(&mut self, sql: &str, timeout: Duration) -> Result<(), DriverError> {
        self.set_deadline(timeout)?;
        Ok(self.connection.execute_batch(sql)?)
    }

    fn execute_query(
        &mut self,
        statement: Statement,
        callback: RowCallback,
    ) -> Result<(), DriverError> {
        self.set_deadline(statement.timeout)?;
        let mut prepared = self.connection.prepare_cached(statement.sql)?;
        for (position, param) in (1..).zip(statement.params) {
            let name = &*format!("${position}");
            match param {
                Param::Int(value) => prepared.raw_bind_parameter(name, value),
                Param::Text(value) => prepared.raw_bind_parameter(name, value),
                Param::Blob(value) => prepared.raw_bind_parameter(name, value),
                Param::Ints(values) => {
                    prepared.raw_bind_parameter(name, to_array_param(values, i64::from))
                }
                Param::Texts(values) => {
                    prepared.raw_bind_parameter(name, to_array_param(values, String::from))
                }
                Param::Blobs(values) => {
                    prepared.raw_bind_parameter(name, to_array_param(values, Vec::from))
                }
            }?;
        }
        run_statement(&mut prepared, callback)
    }

    fn insert_rows(
        &mut self,
        table_and_columns: &str,
        statement: Statement,
        callback: RowCallback,
    ) -> Result<(), DriverError> {
        self.set_deadline(statement.timeout)?;
        let Statement {
            sql: sql_suffix,
            params: columns,
            ..
        } = statement;
        let placeholders = vec!["?"; columns.len()].join(", ");
        let sql = format!("INSERT INTO {table_and_columns} VALUES ({placeholders}) {sql_suffix}");
        let mut prepared = self.connection.prepare_cached(&sql)?;
        for row_index in 0..columns[0].row_count() {
            for (position, column) in (1_usize..).zip(columns) {
                match column {
                    Param::Ints(values) => prepared.raw_bind_parameter(position, values[row_index]),
                    Param::Texts(values) => {
                        prepared.raw_bind_parameter(position, values[row_index])
                    }
                    Param::Blobs(values) => {
                        prepared.raw_bind_parameter(position, values[row_index])
                    }
                    Param::Int(_) | Param::Text(_) | Param::Blob(_) => {
                        unreachable!("the columns of an insert are arrays")
                    }
                }?;
            }
            run_statement(&mut prepared, callback)?;
        }
        Ok(())
    }

    fn bulk_load(
        &mut self,
        table_and_columns: &str,
        statement: Statement,
    ) -> Result<(), DriverError> {
        self.set_deadline(statement.timeout)?;
        self.loaded_at = Some(Instant::now());
        self.connection
            .pragma_update(None, "wal_autocheckpoint", LOAD_CHECKPOINT_PAGES)?;
        self.insert_rows(table_and_columns, statement, &mut |_| Ok(()))
    }
}

fn to_array_param<T: Copy, U: Into<Value>>(
    values: &[Option<T>],
    to_owned: fn(T) -> U,
) -> Rc<Vec<Value>> {
    Rc::new(
        values
            .iter()
            .map(|value| value.map_or(Value::Null, |value| to_owned(value).into()))
            .collect(),
    )
}

fn run_statement(
    prepared: &mut rusqlite::Statement,
    callback: RowCallback,
) -> Result<(), DriverError> {
    let mut rows = prepared.raw_query();
    while let Some(row) = rows.next()? {
        callback(row)?;
    }
    Ok(())
}

impl From<rusqlite::Error> for DriverError {
    fn from(error: rusqlite::Error) -> Self {
        let message = error.to_string();
        match error
            .sqlite_error()
            .map(|error| (error.code, error.extended_code.get()))
        {
            Some((_, ffi::SQLITE_CONSTRAINT_UNIQUE)) => Self(Error::Conflict, None),
            Some((ErrorCode::OperationInterrupted, _)) => {
                Self(Error::Unavailable("a statement timed out".into()), None)
            }
            Some((ErrorCode::DatabaseBusy, _)) => Self(Error::Unavailable(message), None),
            // Keep connections open when the disk rejects writes: they can still read, and
            // reopening the file would need free space.
            Some((ErrorCode::DiskFull | ErrorCode::ReadOnly | ErrorCode::SystemIoFailure, _)) => {
                Self(
                    Error::Unavailable(message),
                    Some(TransientErrorKind::DiskFailure),
                )
            }
            Some((ErrorCode::ConstraintViolation | ErrorCode::TooBig | ErrorCode::Unknown, _))
            | None => Self(Error::Rejected(message), None),
            Some(_) => Self(
                Error::Unavailable(message),
                Some(TransientErrorKind::ConnectionBroken),
            ),
        }
    }
}

impl connection::Row for rusqlite::Row<'_> {
    fn get_optional_int(&self, column: usize) -> Result<Option<i64>> {
        get_value(self, column)?
            .as_i64_or_null()
            .map_err(to_rejected_error)
    }

    fn get_optional_text(&self, column: usize) -> Result<Option<&str>> {
        get_value(self, column)?
            .as_str_or_null()
            .map_err(to_rejected_error)
    }

    fn get_optional_blob(&self, column: usize) -> Result<Option<&[u8]>> {
        get_value(self, column)?
            .as_blob_or_null()
            .map_err(to_rejected_error)
    }
}

fn get_value<'a>(row: &'a rusqlite::Row, column: usize) -> Result<ValueRef<'a>> {
    row.get_ref(column).map_err(to_rejected_error)
}

fn to_rejected_error(error: impl ToString) -> Error {
    Error::Rejected(error.to_string())
}
