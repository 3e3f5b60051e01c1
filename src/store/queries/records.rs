//! Queries for the cache records that redirects need, each with the log position at which it was
//! read.

use super::links::{parse_options, parse_state};
use crate::model::{
    LinkId, LinkKey, LinkOptions, LinkState, LogPosition, RecordSource, Target, may_serve_code,
};
use crate::store::connection::{Param, missing_value_error};
use crate::store::{DbConnection, Result};

/// Returns at least one row, so that even an empty result includes the log position.
const SELECT_RECORDS_SQL: &str = "SELECT epoch, position, key, folded_key, id, state, expires_at, spent, url, \
                       options, owner, expired_url FROM carom.history LEFT JOIN carom.links";

/// Receives the statement's log position, a key, and the link fields that make up its record.
pub type RecordCallback<'a> = &'a mut dyn FnMut(LogPosition, &str, RecordSource);

impl DbConnection<'_> {
    /// Calls `callback` for every key of the links matching `keys`, and returns the log position of
    /// the read.
    pub fn read_records_by_keys(
        &mut self,
        keys: &[LinkKey],
        callback: RecordCallback,
    ) -> Result<LogPosition> {
        let (condition, params) = self.build_key_condition(keys);
        self.query_records(&condition, &params, callback)
    }

    pub fn read_records_by_ids(
        &mut self,
        ids: &[LinkId],
        callback: RecordCallback,
    ) -> Result<LogPosition> {
        let condition = format!("id {}($1)", self.dialect().in_array);
        self.query_records(
            &condition,
            &[Param::from_ints(ids.iter().copied())],
            callback,
        )
    }

    pub fn read_records_in_range(
        &mut self,
        first_id: LinkId,
        last_id: LinkId,
        callback: RecordCallback,
    ) -> Result<LogPosition> {
        self.query_records(
            "id BETWEEN $1 AND $2",
            &[Param::Int(first_id), Param::Int(last_id)],
            callback,
        )
    }

    /// Returns the highest id below `before_id`.
    pub fn find_previous_id(&mut self, before_id: LinkId) -> Result<Option<LinkId>> {
        let sql = "SELECT max(id) FROM carom.links WHERE id < $1";
        self.query_one(sql, &[Param::Int(before_id)], |row| row.get_optional_int(0))
    }

    /// Calls `callback` with up to `limit` exact or case-folded keys that follow `after_key`,
    /// including those of deleted links. Returns the last one.
    pub fn scan_keys(
        &mut self,
        is_case_folded: bool,
        after_key: &str,
        limit: i64,
        mut callback: impl FnMut(&str),
    ) -> Result<Option<String>> {
        let column = if is_case_folded { "folded_key" } else { "key" };
        let sql = format!(
            "SELECT {column} FROM carom.links WHERE {column} > $1 ORDER BY {column} LIMIT $2"
        );
        let mut last_key = None;
        self.query_for_each(&sql, &[Param::Text(after_key), Param::Int(limit)], |row| {
            let key = row.get_text(0)?;
            callback(key);
            key.clone_into(last_key.get_or_insert_default());
            Ok(())
        })?;
        Ok(last_key)
    }

    /// Builds a condition that uses only the indexes that can contain `keys`.
    pub(super) fn build_key_condition<'a>(&self, keys: &'a [LinkKey]) -> (String, Vec<Param<'a>>) {
        let in_array = self.dialect().in_array;
        let (case_folded_keys, exact_keys): (Vec<_>, Vec<_>) =
            keys.iter().partition(|key| key.is_case_folded());
        let to_param =
            |keys: Vec<&'a LinkKey>| Param::from_texts(keys.into_iter().map(LinkKey::as_str));
        if case_folded_keys.is_empty() {
            (format!("key {in_array}($1)"), vec![to_param(exact_keys)])
        } else if exact_keys.is_empty() {
            (
                format!("folded_key {in_array}($1)"),
                vec![to_param(case_folded_keys)],
            )
        } else {
            (
                format!("key {in_array}($1) OR folded_key {in_array}($2)"),
                vec![to_param(exact_keys), to_param(case_folded_keys)],
            )
        }
    }

    fn query_records(
        &mut self,
        condition: &str,
        params: &[Param],
        callback: RecordCallback,
    ) -> Result<LogPosition> {
        let mut log_position = None;
        self.query_for_each(
            &format!("{SELECT_RECORDS_SQL} ON {condition}"),
            params,
            |row| {
                let log_position = match log_position {
                    Some(log_position) => log_position,
                    None => *log_position.insert(LogPosition {
                        epoch: row.get_int(0)?,
                        position: row.get_int(1)?,
                    }),
                };
                let Some(key) = row.get_optional_text(2)? else {
                    return Ok(());
                };
                if !may_serve_code(row.get_text(10)?, LinkKey::strip_host(key)) {
                    return Ok(());
                }
                // An unreadable row makes only its own link unavailable, not the whole batch.
                let stored_options = parse_options(row.get_optional_text(9)?);
                let (state, mut options) = match (parse_state(row.get_int(5)?), stored_options) {
                    (Ok(state), Ok(options)) => (state, options),
                    (_, options) => (
                        LinkState::Active,
                        LinkOptions {
                            unknown: Some(Box::default()),
                            ..options.unwrap_or_default()
                        },
                    ),
                };
                options.expired_url = row.get_optional_text(11)?.map(Target::new_unchecked);
                let fields = RecordSource {
                    id: row.get_int(4)?,
                    state,
                    expires_at: row.get_optional_int(6)?,
                    consumed_clicks: row.get_optional_int(7)?.unwrap_or(0),
                    url: row.get_text(8)?,
                    options: &options,
                };
                if fields.options.is_placeholder {
                    return Ok(());
                }
                callback(log_position, key, fields);
                if let Some(case_folded_key) = row.get_optional_text(3)? {
                    callback(log_position, case_folded_key, fields);
                }
                Ok(())
            },
        )?;
        log_position.ok_or_else(missing_value_error)
    }
}
