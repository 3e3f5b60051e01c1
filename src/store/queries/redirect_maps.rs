//! Queries for redirect maps. A version is immutable, and its rules are opaque bytes here,
//! stored in chunks that are each one LZ4 block.
//!
//! While its chunks are being written, a version is staged: it has a negative number, and is not listed.

use crate::model::Millis;
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

/// Bounds one row, and so one message of a query's result and one line of a full export.
pub const MAP_CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapVersion {
    /// Random, so that it identifies the rules even if a restore repeats a `number`.
    pub id: i64,
    /// Counts a domain's versions from 1.
    pub number: i64,
    /// The name of the applied file's format.
    pub format: String,
    pub rule_count: i64,
    pub applied_at: Millis,
    /// The version that was active when this one was applied.
    pub previous_id: Option<i64>,
}

impl DbConnection<'_> {
    /// Returns the stored versions of `host`'s map, newest first.
    pub fn list_map_versions(&mut self, host: &str) -> Result<Vec<MapVersion>> {
        let sql = "SELECT id, number, format, rule_count, applied_at, previous_id \
                   FROM carom.map_versions WHERE host = $1 AND number > 0 ORDER BY number DESC";
        self.query_all(sql, &[Param::Text(host)], |row| {
            Ok(MapVersion {
                id: row.get_int(0)?,
                number: row.get_int(1)?,
                format: row.get_text(2)?.to_owned(),
                rule_count: row.get_int(3)?,
                applied_at: row.get_int(4)?,
                previous_id: row.get_optional_int(5)?,
            })
        })
    }

    pub fn stage_map_version(&mut self, host: &str, version: &MapVersion) -> Result<()> {
        self.execute(
            "INSERT INTO carom.map_versions \
             (host, format, id, number, rule_count, applied_at, previous_id) \
             VALUES ($1, $2, $3, $4, $5, $6, nullif(CAST($7 AS bigint), -1))",
            &[
                Param::Text(host),
                Param::Text(&version.format),
                Param::Int(version.id),
                Param::Int(get_staged_number(version.id)),
                Param::Int(version.rule_count),
                Param::Int(version.applied_at),
                Param::Int(version.previous_id.unwrap_or(-1)),
            ],
        )
    }

    /// Stores `bytes`, which start at `offset` in the rules: a multiple of [`MAP_CHUNK_BYTES`].
    pub fn insert_map_chunks(&mut self, map_id: i64, offset: usize, bytes: &[u8]) -> Result<()> {
        let chunk_indexes = (offset / MAP_CHUNK_BYTES) as i64..;
        chunk_indexes
            .zip(bytes.chunks(MAP_CHUNK_BYTES))
            .try_for_each(|(chunk_index, chunk)| {
                self.execute(
                    "INSERT INTO carom.map_chunks (map_id, chunk_index, data) VALUES ($1, $2, $3)",
                    &[
                        Param::Int(map_id),
                        Param::Int(chunk_index),
                        Param::Blob(&lz4_flex::block::compress(chunk)),
                    ],
                )
            })
    }

    /// Gives a staged version its number. Returns false if it has been deleted.
    pub fn publish_map_version(&mut self, host: &str, version: &MapVersion) -> Result<bool> {
        self.query_exists(
            "UPDATE carom.map_versions SET number = $3 WHERE host = $1 AND number = $2 RETURNING 1",
            &[
                Param::Text(host),
                Param::Int(get_staged_number(version.id)),
                Param::Int(version.number),
            ],
        )
    }

    /// Returns `None` if the version has been deleted, and no bytes, which are never valid rules, if a
    /// chunk is corrupt.
    pub fn read_map_rules(&mut self, map_id: i64) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT data FROM carom.map_chunks WHERE map_id = $1 ORDER BY chunk_index";
        let (mut rules, mut is_corrupt) = (None::<Vec<u8>>, false);
        let mut chunk = vec![0; MAP_CHUNK_BYTES];
        self.query_for_each(sql, &[Param::Int(map_id)], |row| {
            let length =
                lz4_flex::block::decompress_into(row.get_blob(0)?, &mut chunk).unwrap_or(0);
            is_corrupt |= length == 0;
            rules
                .get_or_insert_default()
                .extend_from_slice(&chunk[..length]);
            Ok(())
        })?;
        Ok(if is_corrupt { Some(Vec::new()) } else { rules })
    }

    /// Deletes every version of `host`'s map.
    pub fn delete_map_versions(&mut self, host: &str) -> Result<()> {
        let params = [Param::Text(host)];
        self.execute(
            "DELETE FROM carom.map_chunks WHERE map_id IN \
             (SELECT id FROM carom.map_versions WHERE host = $1)",
            &params,
        )?;
        self.execute("DELETE FROM carom.map_versions WHERE host = $1", &params)
    }

    /// Does nothing if the version has been published.
    pub fn delete_staged_map_version(&mut self, host: &str, map_id: i64) -> Result<()> {
        let is_deleted = self.query_exists(
            "DELETE FROM carom.map_versions WHERE host = $1 AND number = $2 RETURNING 1",
            &[Param::Text(host), Param::Int(get_staged_number(map_id))],
        )?;
        is_deleted
            .then_some(map_id)
            .map_or(Ok(()), |map_id| self.delete_map_chunks(map_id))
    }

    /// Deletes one version of `host`'s map that is not active, the active one's predecessor, or among
    /// the newest `retained_count`, or one of any map that was staged before `staging_cutoff`.
    /// Returns whether there was one.
    pub fn delete_obsolete_map_version(
        &mut self,
        host: &str,
        retained_count: i64,
        staging_cutoff: Millis,
    ) -> Result<bool> {
        let sql = "DELETE FROM carom.map_versions WHERE id = ( \
                       SELECT min(id) FROM carom.map_versions \
                       WHERE (number < 0 AND applied_at < $3) OR (host = $1 AND number > 0 \
                           AND number <= (SELECT max(number) FROM carom.map_versions WHERE host = $1) - $2 \
                           AND id NOT IN (SELECT map_id FROM carom.domains WHERE map_id IS NOT NULL) \
                           AND id NOT IN (SELECT previous_id FROM carom.map_versions \
                               JOIN carom.domains ON map_id = id WHERE previous_id IS NOT NULL))) \
                   RETURNING id";
        let params = [
            Param::Text(host),
            Param::Int(retained_count),
            Param::Int(staging_cutoff),
        ];
        match self.query_optional(sql, &params, |row| row.get_int(0))? {
            Some(map_id) => self.delete_map_chunks(map_id).map(|()| true),
            None => Ok(false),
        }
    }

    /// Returns the change log's position, and blocks its other writers until the commit, so that no
    /// alias is committed while a map is activated.
    pub fn lock_log_position(&mut self) -> Result<i64> {
        let sql = format!(
            "SELECT position FROM carom.history {}",
            self.dialect().for_update
        );
        self.query_one(&sql, &[], |row| row.get_int(0))
    }

    fn delete_map_chunks(&mut self, map_id: i64) -> Result<()> {
        self.execute(
            "DELETE FROM carom.map_chunks WHERE map_id = $1",
            &[Param::Int(map_id)],
        )
    }

    /// Call [`Self::log_domain_change`] in the same transaction.
    pub fn set_active_map(&mut self, host: &str, map_id: Option<i64>) -> Result<()> {
        self.execute(
            "UPDATE carom.domains SET map_id = nullif(CAST($2 AS bigint), -1) WHERE host = $1",
            &[Param::Text(host), Param::Int(map_id.unwrap_or(-1))],
        )
    }
}

/// Unique and negative, since `map_id` is random and not negative.
fn get_staged_number(map_id: i64) -> i64 {
    -1 - map_id
}
