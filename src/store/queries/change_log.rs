//! Queries for the change log and the epoch.
//!
//! A transaction that changes cacheable data ends by logging the change under the next position.
//! The position counter is a single row that stays locked until the commit, so positions become
//! visible in order and without gaps.

use crate::model::{LinkId, LinkKey, LogPosition, Millis, now_ms};
use crate::store::connection::{Param, Row};
use crate::store::{DbConnection, Result, generate_random_id};

/// How far the id counter advances in a new epoch: past any id that lost transactions can have
/// allocated.
const EPOCH_JUMP_IDS: i64 = 1 << 30;
/// The counter also advances by this much per millisecond of the old epoch's duration, so that two
/// restores of one backup do not allocate the same ids.
const EPOCH_JUMP_IDS_PER_MS: i64 = 1;

/// Markers logged instead of a link key. A link key never contains a question mark.
const ACCESS_CHANGED: &str = "?access";
/// Starts an entry that lists changed sessions, as hexadecimal digests separated by spaces. Nodes of
/// schema version 1 read the first line, and reload all sessions.
const SESSIONS_CHANGED: &str = "?access\n?sessions ";
const DOMAINS_CHANGED: &str = "?domains";
const BLOCKS_CHANGED: &str = "?blocks";
/// Precedes the host on each line of an entry.
const CERTIFICATE_CHANGED: &str = "?certificate ";
/// Written by the `log_unlogged_keys` trigger.
const UNLOGGED_KEYS: &str = "?unlogged";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Link(&'a str),
    /// An API key, an owner or a plan changed.
    Access,
    Domains,
    /// The blocked domains changed, or a sweep was requested.
    Blocks,
    /// The certificate, the pending challenge or the order schedule of this host changed.
    Certificate(&'a str),
    /// Links were inserted without logging their keys.
    UnloggedKeys,
}

/// What one transaction changed.
pub struct LogEntry {
    pub position: i64,
    /// Random, to distinguish this entry from one that reused its position after a database
    /// rollback.
    pub nonce: i64,
    keys: String,
}

impl LogEntry {
    #[cfg(test)]
    pub fn for_test(position: i64, code: &str) -> Self {
        Self {
            position,
            nonce: 0,
            keys: code.to_owned(),
        }
    }

    /// The digests of the dashboard sessions that were created or deleted.
    pub fn session_digests(&self) -> impl Iterator<Item = [u8; 32]> {
        let digests = self.keys.strip_prefix(SESSIONS_CHANGED).unwrap_or_default();
        (digests.split_whitespace()).filter_map(|digest| hex::FromHex::from_hex(digest).ok())
    }

    /// The changes other than [`Self::session_digests`].
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        let is_session_entry = self.keys.starts_with(SESSIONS_CHANGED);
        let keys = if is_session_entry { "" } else { &self.keys };
        keys.lines().map(|key| match key {
            ACCESS_CHANGED => Change::Access,
            DOMAINS_CHANGED => Change::Domains,
            BLOCKS_CHANGED => Change::Blocks,
            UNLOGGED_KEYS => Change::UnloggedKeys,
            key => (key.strip_prefix(CERTIFICATE_CHANGED))
                .map_or(Change::Link(key), Change::Certificate),
        })
    }
}

/// The current state of the change log, read in one statement.
pub struct LogHead {
    pub log_position: LogPosition,
    /// Entries up to this position have been removed.
    pub pruned_position: i64,
    pub next_id: LinkId,
    /// Whether the database was promoted or reloaded since the epoch began.
    pub has_new_lineage: bool,
    /// The nonce of the entry at `nonce_position`, if the log contains it.
    pub nonce: Option<i64>,
    /// The server's start time, if no node has verified the epoch since the server started.
    pub unverified_server_start: Option<i64>,
}

impl DbConnection<'_> {
    pub(in crate::store) fn initialize_change_log(&mut self) -> Result<()> {
        let sql = format!(
            "INSERT INTO carom.history (epoch, epoch_at, lineage, position, pruned) \
             VALUES ($1, $2, {}, 0, 0)",
            self.dialect().lineage
        );
        self.execute(
            &sql,
            &[Param::Int(generate_random_id()), Param::Int(now_ms())],
        )
    }

    /// Must be the last statement of its transaction: it blocks every other writer until the
    /// commit.
    pub fn log_link_changes(&mut self, keys: &[LinkKey]) -> Result<LogPosition> {
        self.append_log_entry(&join_keys(keys))
    }

    /// Must be the last statement of its transaction, like [`Self::log_link_changes`].
    pub fn log_access_change(&mut self) -> Result<LogPosition> {
        self.append_log_entry(ACCESS_CHANGED)
    }

    /// Must be the last statement of its transaction, like [`Self::log_link_changes`].
    pub fn log_domain_change(&mut self) -> Result<LogPosition> {
        self.append_log_entry(DOMAINS_CHANGED)
    }

    /// Must be the last statement of its transaction, like [`Self::log_link_changes`].
    pub fn log_block_change(&mut self) -> Result<LogPosition> {
        self.append_log_entry(BLOCKS_CHANGED)
    }

    /// Must be the last statement of its transaction, like [`Self::log_link_changes`].
    pub fn log_session_changes(&mut self, digests: &[[u8; 32]]) -> Result<LogPosition> {
        let digests = Vec::from_iter(digests.iter().map(hex::encode)).join(" ");
        self.append_log_entry(&format!("{SESSIONS_CHANGED}{digests}"))
    }

    /// Must be the last statement of its transaction, like [`Self::log_link_changes`].
    pub fn log_certificate_changes(&mut self, hosts: &[&str]) -> Result<LogPosition> {
        let lines = (hosts.iter()).map(|host| format!("{CERTIFICATE_CHANGED}{host}"));
        self.append_log_entry(&Vec::from_iter(lines).join("\n"))
    }

    fn append_log_entry(&mut self, keys: &str) -> Result<LogPosition> {
        if self.dialect().has_writable_ctes {
            let sql = format!(
                "WITH {} SELECT epoch, position FROM head",
                build_append_ctes("")
            );
            let [timestamp, nonce] = [now_ms(), generate_random_id()].map(Param::Int);
            return self.query_one(
                &sql,
                &[timestamp, nonce, Param::Text(keys)],
                read_log_position,
            );
        }
        let sql = "UPDATE carom.history SET position = position + 1 RETURNING epoch, position";
        let log_position = self.query_one(sql, &[], read_log_position)?;
        let [position, timestamp, nonce] =
            [log_position.position, now_ms(), generate_random_id()].map(Param::Int);
        self.execute(
            "INSERT INTO carom.changes (position, at, mark, keys) VALUES ($1, $2, $3, $4)",
            &[position, timestamp, nonce, Param::Text(keys)],
        )?;
        Ok(log_position)
    }

    /// Returns the log's position and the id counter. Postgres plans this several times faster than
    /// [`Self::read_log_head`].
    pub fn read_log_counters(&mut self) -> Result<(LogPosition, LinkId)> {
        let sql = "SELECT epoch, position, next_id FROM carom.history, carom.installation";
        self.query_one(sql, &[], |row| {
            let (epoch, position) = (row.get_int(0)?, row.get_int(1)?);
            Ok((LogPosition { epoch, position }, row.get_int(2)?))
        })
    }

    pub fn read_log_head(&mut self, nonce_position: i64) -> Result<LogHead> {
        let sql = format!(
            "SELECT epoch, position, pruned, (SELECT next_id FROM carom.installation), lineage, {}, \
             (SELECT mark FROM carom.changes WHERE position = $1), \
             nullif({}, verified_server_start) FROM carom.history",
            self.dialect().lineage,
            self.dialect().server_start
        );
        self.query_one(&sql, &[Param::Int(nonce_position)], |row| {
            Ok(LogHead {
                log_position: LogPosition {
                    epoch: row.get_int(0)?,
                    position: row.get_int(1)?,
                },
                pruned_position: row.get_int(2)?,
                next_id: row.get_int(3)?,
                has_new_lineage: row.get_text(4)? != row.get_text(5)?,
                nonce: row.get_optional_int(6)?,
                unverified_server_start: row.get_optional_int(7)?,
            })
        })
    }

    /// Records that the server that started at `server_start` was not rolled back.
    pub fn mark_server_verified(&mut self, server_start: i64) -> Result<()> {
        let sql = "UPDATE carom.history SET verified_server_start = $1";
        self.execute(sql, &[Param::Int(server_start)])
    }

    /// Returns the entries from `after_position` (exclusive) to `last_position` (inclusive).
    pub fn read_log_entries(
        &mut self,
        after_position: i64,
        last_position: i64,
    ) -> Result<Vec<LogEntry>> {
        self.query_all(
            "SELECT position, mark, keys FROM carom.changes \
             WHERE position > $1 AND position <= $2 ORDER BY position",
            &[Param::Int(after_position), Param::Int(last_position)],
            |row| {
                Ok(LogEntry {
                    position: row.get_int(0)?,
                    nonce: row.get_int(1)?,
                    keys: row.get_text(2)?.into(),
                })
            },
        )
    }

    /// Deletes the entries logged before `cutoff` among the oldest `limit`. Returns whether any
    /// were deleted.
    pub fn prune_log(&mut self, cutoff: Millis, limit: i64) -> Result<bool> {
        let Some(last_position) = self.query_one(
            "SELECT max(position) FROM \
             (SELECT position, at FROM carom.changes ORDER BY position LIMIT $2) AS oldest \
             WHERE at < $1",
            &[Param::Int(cutoff), Param::Int(limit)],
            |row| row.get_optional_int(0),
        )?
        else {
            return Ok(false);
        };
        self.execute(
            "DELETE FROM carom.changes WHERE position <= $1",
            &[Param::Int(last_position)],
        )?;
        self.execute(
            "UPDATE carom.history SET pruned = $1 WHERE pruned < $1",
            &[Param::Int(last_position)],
        )?;
        Ok(true)
    }

    /// Starts a new epoch, unless another process has already ended `epoch`, and advances the id
    /// counter far past both its value and `highest_seen_id`. Returns whether it started one.
    pub fn rotate_epoch(&mut self, epoch: i64, highest_seen_id: LinkId) -> Result<bool> {
        // The counter's row is locked first, as in every transaction that locks both.
        let dialect = self.dialect();
        let sql = format!(
            "SELECT next_id FROM carom.installation {}",
            dialect.for_update
        );
        let next_id = self.query_one(&sql, &[], |row| row.get_int(0))?;
        let sql = "SELECT epoch_at FROM carom.history WHERE epoch = $1";
        let Some(epoch_started_at) =
            self.query_optional(sql, &[Param::Int(epoch)], |row| row.get_int(0))?
        else {
            return Ok(false);
        };
        let now = now_ms();
        let id_offset = EPOCH_JUMP_IDS + EPOCH_JUMP_IDS_PER_MS * (now - epoch_started_at).max(0);
        self.execute(
            "UPDATE carom.installation SET next_id = $1",
            &[Param::Int(next_id.max(highest_seen_id) + id_offset)],
        )?;
        let sql = format!(
            "UPDATE carom.history SET epoch = $1, epoch_at = $2, lineage = {}, \
             verified_server_start = {}",
            dialect.lineage, dialect.server_start
        );
        self.execute(&sql, &[Param::Int(generate_random_id()), Param::Int(now)])?;
        Ok(true)
    }
}

/// Returns the CTEs that append an entry if `where_clause` is true. `$1` to `$3` are its time, nonce
/// and keys, and the CTE `head` returns its epoch and position.
pub(super) fn build_append_ctes(where_clause: &str) -> String {
    format!(
        "head AS (UPDATE carom.history SET position = position + 1 {where_clause} RETURNING epoch, position), \
         entry AS (INSERT INTO carom.changes (position, at, mark, keys) SELECT position, $1, $2, $3 FROM head)"
    )
}

pub(super) fn join_keys(keys: &[LinkKey]) -> String {
    Vec::from_iter(keys.iter().map(LinkKey::as_str)).join("\n")
}

pub(super) fn read_log_position(row: &dyn Row) -> Result<LogPosition> {
    Ok(LogPosition {
        epoch: row.get_int(0)?,
        position: row.get_int(1)?,
    })
}
