//! The Postgres driver.
//!
//! It works behind PgBouncer in transaction mode: it uses no `SET`, and named statements only if
//! the server itself is the socket's peer.

pub mod connect;
mod copy;
mod statement_cache;

use std::time::Duration;

use postgres::error::SqlState;
use postgres::types::{FromSql, ToSql, Type};

use self::connect::{CallError, ConnectError, PostgresAddress, PostgresConnection, format_error};
use self::statement_cache::StatementCache;
use super::connection::{
    self, Dialect, DriverError, Param, QueryTimeout, RowCallback, Statement, TransientErrorKind,
};
use super::{Error, Result};

/// The lineage on a server whose WAL functions fail. A promoted or restored server has another start
/// time, and a table restored from a dump has another oid.
macro_rules! fallback_lineage {
    () => {
        "(extract(epoch FROM pg_postmaster_start_time())::text || '/' \
         || 'carom.history'::regclass::oid)"
    };
}

static DIALECT: Dialect = Dialect {
    in_array: "= ANY",
    for_update: "FOR UPDATE",
    for_update_skip_locked: "FOR UPDATE SKIP LOCKED",
    has_writable_ctes: true,
    for_key_share: "FOR KEY SHARE",
    // A WAL file name starts with the timeline id. While another connection's fallback lineage is
    // current it is kept, since the two would otherwise start new epochs in turn.
    lineage: concat!(
        "coalesce((SELECT lineage FROM carom.history WHERE lineage = ",
        fallback_lineage!(),
        "), substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8) || '/' \
         || 'carom.history'::regclass::oid)"
    ),
    server_start: "(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint",
    try_lock: "SELECT 1 WHERE pg_try_advisory_xact_lock($1)",
    lock: "SELECT pg_advisory_xact_lock($1)",
    has_schema: "SELECT 1 FROM pg_tables WHERE schemaname = 'carom' AND tablename = 'migrations'",
    terminate_stalled: Some(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
         WHERE datname = current_database() AND usename = current_user \
         AND application_name = current_setting('application_name') AND query LIKE '%carom.%' \
         AND backend_xid IS NOT NULL AND state = 'active' AND wait_event_type = 'Client' \
         AND query_start < now() - $1 * interval '1 ms'",
    ),
    ascii_lowercase: |column| format!(r#"lower({column} COLLATE "C")"#),
    links_with_index: |_| "carom.links".into(),
    begin_snapshot: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    // Disabling sequential scans inflates the cost of tables without an index enough to trigger JIT
    // compilation, so JIT is off. A generic plan avoids a selectivity estimate for each of
    // thousands of keys.
    prefer_indexes: Some(
        "SET LOCAL enable_seqscan = off; SET LOCAL jit = off; \
         SET LOCAL plan_cache_mode = force_generic_plan",
    ),
    analyze_link_tables: Some("ANALYZE carom.links, carom.link_tags"),
    // All or none: waiting for one table while holding others would deadlock with a running node.
    block_writers: Some(|tables| {
        format!(
            "DO $$ DECLARE previous_timeout text := current_setting('lock_timeout'); BEGIN LOOP BEGIN \
             SET LOCAL lock_timeout = 100; LOCK {tables} IN EXCLUSIVE MODE; \
             PERFORM set_config('lock_timeout', previous_timeout, true); RETURN; \
             EXCEPTION WHEN lock_not_available OR deadlock_detected THEN PERFORM pg_sleep(0.1); \
             END; END LOOP; END $$"
        )
    }),
    list_columns: "SELECT table_name::text, column_name::text, data_type::text, is_identity::text \
              FROM information_schema.columns JOIN information_schema.tables \
              USING (table_schema, table_name) WHERE table_schema = 'carom' \
              AND table_type = 'BASE TABLE' ORDER BY table_name, ordinal_position",
    migrations: &[include_str!("0001.sql"), include_str!("0002.sql")],
};

static DIALECT_WITHOUT_WAL_FUNCTIONS: Dialect = Dialect {
    lineage: fallback_lineage!(),
    ..DIALECT
};

pub(super) struct Driver {
    connection: PostgresConnection,
    dialect: &'static Dialect,
    /// Whether the server is configured to acknowledge commits before they are on disk.
    is_async_commit: bool,
    /// Whether the server's default isolation level is `READ COMMITTED`.
    is_read_committed: bool,
    /// `None` behind a proxy, which may give each transaction another server session.
    statement_cache: Option<StatementCache>,
}

impl Driver {
    pub fn open(address: &PostgresAddress) -> Result<Self, DriverError> {
        let mut connection = address.connect()?;
        let sql = "SELECT current_setting('synchronous_commit'), current_setting('server_encoding'), \
             current_setting('default_transaction_isolation'), \
             host(inet_client_addr()), inet_client_port()::bigint";
        let row = (connection
            .client_with_timeout(QueryTimeout::Interactive.statement_timeout())
            .run_operation(async |client| client.query_typed_one(sql, &[]).await))
        .map_err(|error| Error::Unavailable(error.to_string()))?;
        let client_address = (connection::Row::get_optional_text(&row, 3)?)
            .zip(connection::Row::get_optional_int(&row, 4)?);
        let is_direct = connection.local_address.is_some_and(|address| {
            client_address == Some((&address.ip().to_string(), address.port().into()))
        });
        match connection::Row::get_text(&row, 1)? {
            "UTF8" | "SQL_ASCII" => Ok(Self {
                dialect: select_dialect(&mut connection)?,
                statement_cache: is_direct.then(StatementCache::new),
                connection,
                is_async_commit: connection::Row::get_text(&row, 0)? == "off",
                is_read_committed: connection::Row::get_text(&row, 2)? == "read committed",
            }),
            encoding => Err(Error::Unusable(format!(
                "the database's encoding is {encoding}; create it with ENCODING 'UTF8'"
            ))
            .into()),
        }
    }
}

/// Hosted databases such as Aurora may disable, omit or restrict the WAL functions.
fn select_dialect(connection: &mut PostgresConnection) -> Result<&'static Dialect, DriverError> {
    let result = connection
        .client_with_timeout(QueryTimeout::Interactive.statement_timeout())
        .batch_execute("SELECT pg_walfile_name(pg_current_wal_lsn())");
    match result {
        Ok(()) => Ok(&DIALECT),
        Err(CallError::Postgres(error))
            if let Some(
                &(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE
                | SqlState::FEATURE_NOT_SUPPORTED
                | SqlState::UNDEFINED_FUNCTION
                | SqlState::INSUFFICIENT_PRIVILEGE),
            ) = error.code() =>
        {
            Ok(&DIALECT_WITHOUT_WAL_FUNCTIONS)
        }
        Err(error) => Err(Error::Unavailable(error.to_string()).into()),
    }
}

impl connection::Driver for Driver {
    fn dialect(&self) -> &'static Dialect {
        self.dialect
    }

    fn begin_transaction(&mut self, timeout: QueryTimeout) -> Result<(), DriverError> {
        // The TCP timeout releases the locks of a node that hung while the server was sending.
        let sql = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {lock}; \
             SET LOCAL idle_in_transaction_session_timeout = {idle}; \
             SET LOCAL tcp_user_timeout = {idle}; SET LOCAL carom.logs_keys = on{durable}",
            lock = timeout.lock_timeout().as_millis(),
            idle = timeout.idle_timeout().as_millis(),
            durable = if self.is_async_commit {
                "; SET LOCAL synchronous_commit = on"
            } else {
                ""
            },
        );
        // `BEGIN` always uses the interactive timeout: a server that misses it is unavailable.
        let result = self.execute_batch(&sql, QueryTimeout::Interactive.statement_timeout());
        result.map_err(|DriverError(error, _)| {
            DriverError(error, Some(TransientErrorKind::ConnectionBroken))
        })
    }

    fn can_autocommit(&self) -> bool {
        !self.is_async_commit && self.is_read_committed
    }

    fn execute_batch(&mut self, sql: &str, timeout: Duration) -> Result<(), DriverError> {
        Ok(self
            .connection
            .client_with_timeout(timeout)
            .batch_execute(sql)?)
    }

    fn execute_query(
        &mut self,
        statement: Statement,
        callback: RowCallback,
    ) -> Result<(), DriverError> {
        let mut client = self.connection.client_with_timeout(statement.timeout);
        let (values, types): (Vec<_>, Vec<_>) = statement.params.iter().map(to_typed_param).unzip();
        // The best plan of a longer query, such as a search, depends on its parameters.
        let prepared = match &mut self.statement_cache {
            Some(cache) if statement.timeout < QueryTimeout::Background.statement_timeout() => {
                cache.get_or_prepare(&mut client, statement.sql, &types)?
            }
            _ => None,
        };
        let rows = client.query_rows(async |client| match prepared {
            Some(prepared) => client.query_raw(prepared, values).await,
            None => {
                client
                    .query_typed_raw(statement.sql, values.into_iter().zip(types))
                    .await
            }
        })?;
        for row in rows {
            callback(&row?)?;
        }
        Ok(())
    }

    fn insert_rows(
        &mut self,
        table_and_columns: &str,
        statement: Statement,
        callback: RowCallback,
    ) -> Result<(), DriverError> {
        let arrays: Vec<_> = (1..=statement.params.len())
            .map(|position| format!("unnest(${position})"))
            .collect();
        let sql = format!(
            "INSERT INTO {table_and_columns} SELECT {} {}",
            arrays.join(", "),
            statement.sql
        );
        self.execute_query(
            Statement {
                sql: &sql,
                ..statement
            },
            callback,
        )
    }

    fn bulk_load(
        &mut self,
        table_and_columns: &str,
        statement: Statement,
    ) -> Result<(), DriverError> {
        let mut client = self.connection.client_with_timeout(statement.timeout);
        Ok(client.run_operation(async |client| {
            copy::copy_rows(client, table_and_columns, statement.params).await
        })?)
    }
}

fn to_typed_param<'a>(param: &'a Param) -> (&'a (dyn ToSql + Sync), Type) {
    match param {
        Param::Int(value) => (value, Type::INT8),
        Param::Text(value) => (value, Type::TEXT),
        Param::Blob(value) => (value, Type::BYTEA),
        Param::Ints(values) => (values, Type::INT8_ARRAY),
        Param::Texts(values) => (values, Type::TEXT_ARRAY),
        Param::Blobs(values) => (values, Type::BYTEA_ARRAY),
    }
}

impl From<ConnectError> for DriverError {
    fn from(error: ConnectError) -> Self {
        let error_kind =
            (error.is_connection_limit()).then_some(TransientErrorKind::ConnectionLimit);
        match error.is_permanent() {
            true => Self(Error::Unusable(error.to_string()), error_kind),
            false => Self(Error::Unavailable(error.to_string()), error_kind),
        }
    }
}

impl From<CallError> for DriverError {
    fn from(error: CallError) -> Self {
        let message = error.to_string();
        let sql_state = match &error {
            CallError::Postgres(error) => error.code(),
            CallError::Timeout => None,
        };
        let Some(sql_state) = sql_state else {
            return Self(
                Error::Unavailable(message),
                Some(TransientErrorKind::ConnectionBroken),
            );
        };
        match (sql_state, &sql_state.code()[..2]) {
            (&SqlState::UNIQUE_VIOLATION, _) => Self(Error::Conflict, None),
            (&SqlState::LOCK_NOT_AVAILABLE, _) => Self(Error::Unavailable(message), None),
            (_, "40") => Self(
                Error::Unavailable(message),
                Some(TransientErrorKind::Deadlock),
            ),
            // Invalid data, a constraint violation, a missing privilege, an exceeded limit or a
            // trigger error.
            (_, "22" | "23" | "42" | "54" | "P0") => Self(Error::Rejected(message), None),
            // Shutting down, out of resources, or demoted to standby: reconnect to find a writable
            // host.
            _ => Self(
                Error::Unavailable(message),
                Some(TransientErrorKind::ConnectionBroken),
            ),
        }
    }
}

impl connection::Row for postgres::Row {
    fn get_optional_int(&self, column: usize) -> Result<Option<i64>> {
        get_column(self, column)
    }

    fn get_optional_text(&self, column: usize) -> Result<Option<&str>> {
        get_column(self, column)
    }

    fn get_optional_blob(&self, column: usize) -> Result<Option<&[u8]>> {
        get_column(self, column)
    }
}

fn get_column<'a, T: FromSql<'a>>(row: &'a postgres::Row, column: usize) -> Result<T> {
    row.try_get(column)
        .map_err(|error| Error::Rejected(format_error(&error)))
}
