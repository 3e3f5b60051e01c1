//! Queries for the copies of deleted links, from which they can be restored.
//!
//! A copy is independent of its tombstone, so it survives the reuse of its code. Its `updated_at` is
//! the time of deletion. A link's time series is kept for as long as its copy exists.

use super::links::{LINK_COLUMNS, read_link, with_link_columns};
use super::list::WhereClause;
use crate::model::{Link, LinkId, LinkKey, Millis, Owner};
use crate::store::connection::Param;
use crate::store::{DbConnection, LinkQuery, Result};

/// The owner whose rollup contains the clicks of restorable links. No real name has a control
/// character.
pub const DELETED_LINKS_OWNER: &str = "\tdeleted";

impl DbConnection<'_> {
    pub fn insert_deleted_links(&mut self, links: &[&Link]) -> Result<()> {
        with_link_columns("deleted_links", links, |table_and_columns, columns| {
            self.execute_insert(table_and_columns, &columns, "")
        })
    }

    /// Returns the links with `key` that were deleted since `cutoff`, newest deletion first, filtered
    /// by `owner` if set.
    pub fn find_deleted_links(
        &mut self,
        key: &LinkKey,
        owner: Option<&Owner>,
        cutoff: Millis,
    ) -> Result<Vec<Link>> {
        let mut clause = WhereClause::default();
        clause.add_condition("key = ?", Param::Text(key.as_str()));
        clause.add_condition("updated_at >= ?", Param::Int(cutoff));
        clause.add_text_condition("owner = ?", owner.map(Owner::as_str));
        self.query_deleted_links(&clause, i64::MAX)
    }

    /// Lists the links that were deleted since `cutoff`, newest deletion first. It omits a link whose
    /// code now refers to a later link, and ignores `query.status`.
    pub fn list_deleted_links(
        &mut self,
        query: &LinkQuery,
        cutoff: Millis,
        limit: i64,
    ) -> Result<Vec<Link>> {
        let patterns = query.build_patterns();
        let quoted_tag = query.tag.map(|tag| serde_json::json!(tag).to_string());
        let mut clause = WhereClause::default();
        clause.add_cursor_condition(["updated_at", "id"], "<", query.after);
        clause.add_condition("updated_at >= ?", Param::Int(cutoff));
        clause.add_text_condition("owner = ?", query.owner.map(Owner::as_str));
        clause.add_text_condition("host = ?", query.host);
        clause.add_text_condition("replace(tags, ?, '') <> tags", quoted_tag.as_deref());
        clause.add_key_and_text_conditions(self.dialect(), query, &patterns);
        clause.conditions.push(
            "NOT EXISTS (SELECT 1 FROM carom.links WHERE links.key = deleted_links.key AND links.state <> 2) \
             AND NOT EXISTS (SELECT 1 FROM carom.deleted_links AS later WHERE later.key = deleted_links.key \
             AND (later.updated_at, later.id) > (deleted_links.updated_at, deleted_links.id))"
                .into(),
        );
        self.query_deleted_links(&clause, limit)
    }

    /// Returns up to `limit` ids of links that were deleted before `cutoff`.
    pub fn list_expired_deletions(&mut self, cutoff: Millis, limit: i64) -> Result<Vec<LinkId>> {
        let sql =
            "SELECT id FROM carom.deleted_links WHERE updated_at < $1 ORDER BY updated_at LIMIT $2";
        self.query_all(sql, &[cutoff, limit].map(Param::Int), |row| row.get_int(0))
    }

    /// Removes and returns the copies of `ids`. The time series of a link that is not restored in the
    /// same transaction is then removed too.
    pub fn take_deleted_links(&mut self, ids: &[LinkId]) -> Result<Vec<Link>> {
        let sql = format!(
            "DELETE FROM carom.deleted_links WHERE id {}($1) RETURNING {LINK_COLUMNS}",
            self.dialect().in_array
        );
        let links = self.query_all(&sql, &[Param::from_ids(ids)], read_link)?;
        self.enqueue_reassignments(links.iter().map(|link| link.id))?;
        Ok(links)
    }

    fn query_deleted_links(&mut self, clause: &WhereClause, limit: i64) -> Result<Vec<Link>> {
        let sql = format!(
            "SELECT {LINK_COLUMNS} FROM carom.deleted_links WHERE {} \
             ORDER BY updated_at DESC, id DESC LIMIT {limit}",
            clause.to_sql()
        );
        self.query_all(&sql, &clause.params, read_link)
    }
}
