//! Prepares the statements that a connection runs often, which saves the server their parsing and
//! planning.
//!
//! The cache is emptied often, so a plan that was made for a small table is not used for long after
//! the table has grown.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use postgres::Statement;
use postgres::types::Type;

use super::connect::{CallError, TimedClient};

/// Long enough for the queries that poll several times a second.
const MAX_LIFETIME: Duration = Duration::from_secs(10);
/// Applies once a statement has been used [`BUSY_USE_COUNT`] times.
const BUSY_LIFETIME: Duration = Duration::from_secs(1);
const BUSY_USE_COUNT: usize = 100;
/// Preparing costs a round trip, and the server plans a statement's first five executions anyway.
const MIN_USE_COUNT: usize = 8;

pub(super) struct StatementCache {
    entries: HashMap<String, CacheEntry>,
    cleared_at: Instant,
    lifetime: Duration,
}

#[derive(Default)]
struct CacheEntry {
    use_count: usize,
    statement: Option<Statement>,
}

impl StatementCache {
    pub fn new() -> Self {
        Self {
            entries: HashMap::default(),
            cleared_at: Instant::now(),
            lifetime: MAX_LIFETIME,
        }
    }

    /// Counts one use of `sql`, and returns its prepared statement if it is used often.
    pub fn get_or_prepare(
        &mut self,
        client: &mut TimedClient,
        sql: &str,
        param_types: &[Type],
    ) -> Result<Option<&Statement>, CallError> {
        let now = Instant::now();
        if now >= self.cleared_at + self.lifetime {
            self.entries.clear();
            (self.cleared_at, self.lifetime) = (now, MAX_LIFETIME);
        }
        let entry = self.entries.entry(sql.to_owned()).or_default();
        entry.use_count += 1;
        if entry.use_count >= BUSY_USE_COUNT {
            self.lifetime = BUSY_LIFETIME;
        }
        if entry.statement.is_none() && entry.use_count >= MIN_USE_COUNT {
            let statement = client
                .run_operation(async |client| client.prepare_typed(sql, param_types).await)?;
            entry.statement = Some(statement);
        }
        Ok((entry.statement.as_ref()).filter(|statement| statement.params() == param_types))
    }
}
