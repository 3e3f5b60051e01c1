//! Inserts links, their tags and their change log entry with one Postgres statement.
//!
//! The statement locks the change log only after it has inserted the links, like every transaction.

use foldhash::HashSet;

use super::change_log::{build_append_ctes, join_keys, read_log_position};
use super::links::{TAGS_TABLE_AND_COLUMNS, with_link_columns};
use crate::model::{Link, LinkId, LinkKey, LogPosition, now_ms};
use crate::store::connection::Param;
use crate::store::{DbConnection, QueryTimeout, Result, generate_random_id};

#[derive(Default)]
pub struct LoggedInsert {
    pub inserted_ids: HashSet<LinkId>,
    /// `None` if nothing was logged.
    pub log_position: Option<LogPosition>,
}

impl DbConnection<'_> {
    /// Inserts `links` in the given order, and skips those that violate a unique index. Inserts none
    /// if a stored link has one of `conflicting_keys`. Logs `logged_keys` if it inserted a link.
    pub fn insert_and_log_links(
        &mut self,
        links: &[&Link],
        conflicting_keys: &[LinkKey],
        logged_keys: &[LinkKey],
    ) -> Result<LoggedInsert> {
        let (case_folded_keys, exact_keys): (Vec<_>, Vec<_>) =
            (conflicting_keys.iter()).partition(|key| key.is_case_folded());
        let joined_keys = join_keys(logged_keys);
        let mut result = LoggedInsert::default();
        with_link_columns("links", links, |table_and_columns, columns| {
            let mut params = vec![
                Param::Int(now_ms()),
                Param::Int(generate_random_id()),
                Param::Text(&joined_keys),
            ];
            let mut conflict_checks = String::new();
            for (column, keys) in [("key", exact_keys), ("folded_key", case_folded_keys)] {
                if !keys.is_empty() {
                    params.push(Param::from_texts(keys.into_iter().map(LinkKey::as_str)));
                    // The subquery saves the planner a selectivity estimate for each key.
                    conflict_checks += &format!(
                        " AND (SELECT count(id) FROM carom.links WHERE {column} = ANY((SELECT ${})::text[])) = 0",
                        params.len()
                    );
                }
            }
            let positions = params.len() + 1..=params.len() + columns.len();
            let arrays = Vec::from_iter(positions.map(|position| format!("unnest(${position})")));
            params.extend(columns);
            let sql = format!(
                "WITH inserted AS (INSERT INTO {table_and_columns} SELECT {arrays} \
                 WHERE (SELECT set_config('carom.logs_keys', 'on', true) \
                 || set_config('lock_timeout', '{lock_timeout}', true)) <> ''{conflict_checks} \
                 ON CONFLICT DO NOTHING RETURNING id, created_at, owner, tags), \
                 tagged AS (INSERT INTO {TAGS_TABLE_AND_COLUMNS} \
                 SELECT json_array_elements_text(tags::json), id, created_at, owner FROM inserted), \
                 {append_ctes} SELECT epoch, position, id FROM inserted LEFT JOIN head ON true",
                arrays = arrays.join(", "),
                lock_timeout = QueryTimeout::Interactive.lock_timeout().as_millis(),
                append_ctes =
                    build_append_ctes("WHERE $3 <> '' AND (SELECT count(*) FROM inserted) > 0"),
            );
            self.query_for_each(&sql, &params, |row| {
                if row.get_optional_int(0)?.is_some() {
                    result.log_position = Some(read_log_position(row)?);
                }
                result.inserted_ids.insert(row.get_int(2)?);
                Ok(())
            })
        })?;
        Ok(result)
    }
}
