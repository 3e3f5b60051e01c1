//! Queries for bulk import and export of links.

use super::links::{LINK_COLUMNS, read_link};
use crate::model::{Link, LinkId, LinkState, Millis, Owner};
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

impl DbConnection<'_> {
    /// Forces index scans for a transaction that looks up thousands of keys. The planner would
    /// otherwise choose sequential scans, which makes an import quadratic in its row count.
    pub fn prefer_indexes(&mut self) -> Result<()> {
        (self.dialect().prefer_indexes).map_or(Ok(()), |sql| self.execute_batch(sql))
    }

    /// Updates the planner's statistics immediately instead of waiting for autovacuum.
    pub fn analyze_link_tables(&mut self) -> Result<()> {
        (self.dialect().analyze_link_tables).map_or(Ok(()), |sql| self.execute_batch(sql))
    }

    /// Returns the next `limit` non-deleted links, filtered by `owner` and `tag` if set, in the
    /// order of the index used. Stops early once their text reaches `max_bytes`.
    pub fn list_links_after(
        &mut self,
        (created_at, id): (Millis, LinkId),
        (owner, tag): (Option<&Owner>, Option<&str>),
        limit: i64,
        max_bytes: usize,
    ) -> Result<Vec<Link>> {
        let deleted_state = LinkState::Deleted as i64;
        let mut params = vec![Param::Int(id), Param::Int(limit)];
        let from_clause = match (owner, tag) {
            (None, None) => {
                format!("carom.links WHERE id > $1 AND state <> {deleted_state} ORDER BY id")
            }
            (Some(owner), None) => {
                params.extend([Param::Text(owner.as_str()), Param::Int(created_at)]);
                format!(
                    "{} WHERE owner = $3 AND (created_at, id) > ($4, $1) AND state <> {deleted_state} \
                     ORDER BY created_at, id",
                    (self.dialect().links_with_index)("links_by_owner")
                )
            }
            (owner, Some(tag)) => {
                let ids = self.list_ids_by_tag(tag, owner, id, limit)?;
                // The id range prevents a query plan that scans the whole table for each page.
                params.extend([
                    Param::Int(*ids.last().unwrap_or(&id)),
                    Param::from_ints(ids),
                ]);
                let in_array = self.dialect().in_array;
                format!("carom.links WHERE id > $1 AND id <= $3 AND id {in_array}($4) ORDER BY id")
            }
        };
        let sql = format!("SELECT {LINK_COLUMNS} FROM {from_clause} LIMIT $2");
        let (mut links, mut total_bytes) = (Vec::with_capacity(limit as usize), 0);
        self.query_for_each(&sql, &params, |row| {
            if total_bytes < max_bytes {
                let link = read_link(row)?;
                let labels = link.tags.as_slice().iter().map(String::as_str);
                let labels = labels.chain(link.title.as_ref().map(|title| title.as_str()));
                let expired_url = link.options.expired_url.as_ref().map(|url| url.as_str());
                total_bytes += link
                    .urls()
                    .chain(expired_url)
                    .chain(labels)
                    .map(str::len)
                    .sum::<usize>();
                links.push(link);
            }
            Ok(())
        })?;
        Ok(links)
    }
}
