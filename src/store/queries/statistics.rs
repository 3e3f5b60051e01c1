//! Queries for rule hits and misses. Both are opaque bytes at this layer, and every write requires
//! the statistics lock.

use crate::model::Millis;
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

const STATISTICS_LOCK_ID: i64 = i64::from_be_bytes(*b"carom:st");
/// A report of the default domain has an empty host.
const IS_REGISTERED_SQL: &str = "(host = '' OR host IN (SELECT host FROM carom.domains))";

impl DbConnection<'_> {
    /// Blocks until this transaction has the cluster-wide statistics lock.
    pub fn lock_statistics(&mut self) -> Result<()> {
        self.execute(self.dialect().lock, &[Param::Int(STATISTICS_LOCK_ID)])
    }

    /// Returns false if `writer_id` has already committed the batch numbered `sequence`.
    pub fn advance_statistics_sequence(
        &mut self,
        writer_id: i64,
        sequence: i64,
        now: Millis,
    ) -> Result<bool> {
        self.query_exists(
            "INSERT INTO carom.statistics_writers AS stored (id, last_sequence, written_at) \
             VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE \
             SET last_sequence = excluded.last_sequence, written_at = excluded.written_at \
             WHERE stored.last_sequence < excluded.last_sequence RETURNING id",
            &[writer_id, sequence, now].map(Param::Int),
        )
    }

    /// Returns the pages in `page_ids` that exist.
    pub fn get_hit_pages(&mut self, page_ids: &[i64]) -> Result<Vec<(i64, Vec<u8>)>> {
        let in_array = self.dialect().in_array;
        let sql = format!("SELECT id, data FROM carom.rule_hit_pages WHERE id {in_array}($1)");
        self.query_all(&sql, &[Param::from_ids(page_ids)], |row| {
            Ok((row.get_int(0)?, row.get_blob(1)?.to_vec()))
        })
    }

    /// Each of `pages` is an id, a host and the data.
    pub fn upsert_hit_pages(&mut self, pages: &[(i64, &str, Vec<u8>)]) -> Result<()> {
        let columns = [
            Param::from_ints(pages.iter().map(|&(id, ..)| id)),
            Param::from_texts(pages.iter().map(|&(_, host, _)| host)),
            Param::from_blobs(pages.iter().map(|(.., data)| &data[..])),
        ];
        let sql_suffix = "ON CONFLICT (id) DO UPDATE SET data = excluded.data";
        self.execute_insert(
            "carom.rule_hit_pages (id, host, data)",
            &columns,
            sql_suffix,
        )
    }

    pub fn delete_hit_pages(&mut self, page_ids: &[i64]) -> Result<()> {
        let in_array = self.dialect().in_array;
        let sql = format!("DELETE FROM carom.rule_hit_pages WHERE id {in_array}($1)");
        self.execute(&sql, &[Param::from_ids(page_ids)])
    }

    /// Returns the hosts whose oldest map version has changed since their hits were pruned.
    pub fn list_unpruned_hosts(&mut self) -> Result<Vec<String>> {
        let sql = "SELECT DISTINCT host FROM carom.map_versions WHERE host NOT IN \
                   (SELECT host FROM carom.map_versions JOIN carom.rule_hit_prunings ON id = map_id)";
        self.query_all(sql, &[], |row| Ok(row.get_text(0)?.to_owned()))
    }

    pub fn mark_hits_pruned(&mut self, oldest_map_id: i64) -> Result<()> {
        let sql = "INSERT INTO carom.rule_hit_prunings (map_id) VALUES ($1) ON CONFLICT DO NOTHING";
        self.execute(sql, &[Param::Int(oldest_map_id)])
    }

    pub fn list_miss_domains(&mut self) -> Result<Vec<String>> {
        let sql = format!("SELECT host FROM carom.miss_reports WHERE {IS_REGISTERED_SQL}");
        self.query_all(&sql, &[], |row| Ok(row.get_text(0)?.to_owned()))
    }

    pub fn get_miss_report(&mut self, host: &str) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT data FROM carom.miss_reports WHERE host = $1";
        self.query_optional(sql, &[Param::Text(host)], |row| {
            Ok(row.get_blob(0)?.to_vec())
        })
    }

    pub fn upsert_miss_report(&mut self, host: &str, data: &[u8]) -> Result<()> {
        self.execute(
            "INSERT INTO carom.miss_reports (host, data) VALUES ($1, $2) \
             ON CONFLICT (host) DO UPDATE SET data = excluded.data",
            &[Param::Text(host), Param::Blob(data)],
        )
    }

    pub fn delete_miss_report(&mut self, host: &str) -> Result<()> {
        self.execute(
            "DELETE FROM carom.miss_reports WHERE host = $1",
            &[Param::Text(host)],
        )
    }

    /// Deletes the rows of removed maps and domains, and of writers idle since `writer_cutoff`.
    pub fn delete_orphaned_statistics(&mut self, writer_cutoff: Millis) -> Result<()> {
        for sql in [
            "DELETE FROM carom.rule_hit_pages WHERE host NOT IN (SELECT host FROM carom.map_versions)",
            "DELETE FROM carom.rule_hit_prunings WHERE map_id NOT IN (SELECT id FROM carom.map_versions)",
            &format!("DELETE FROM carom.miss_reports WHERE NOT {IS_REGISTERED_SQL}"),
        ] {
            self.execute(sql, &[])?;
        }
        let sql = "DELETE FROM carom.statistics_writers WHERE written_at < $1";
        self.execute(sql, &[Param::Int(writer_cutoff)])
    }
}
