//! Queries for the audit log.
//!
//! Entries are listed by time. A link's history is ordered by its revision numbers instead, which do
//! not depend on the clocks of different nodes.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};

use serde_json::Value;

use super::list::WhereClause;
use crate::model::{Actor, LinkId, Millis, Owner, now_ms};
use crate::store::connection::{Param, Row};
use crate::store::{DbConnection, Result, generate_random_id};

const ENTRY_COLUMNS: &str = "is_listed, at, id, actor, action, subject, owner, link, revision, old_values, new_values, link_count";

/// Consecutive, so that the entries of one process in one millisecond keep their order.
static NEXT_ENTRY_ID: LazyLock<AtomicI64> = LazyLock::new(|| (generate_random_id() / 2).into());

#[derive(Clone)]
pub struct AuditEntry {
    /// False for one link's part of a bulk change, which appears only in that link's history.
    pub is_listed: bool,
    pub at: Millis,
    pub id: i64,
    /// From [`Actor::to_stored`].
    pub actor: String,
    pub action: String,
    pub subject: String,
    /// The only owner that may read the entry without the admin role.
    pub owner: Option<Owner>,
    /// The link's id, and the revision that the change produced.
    pub link_revision: Option<(LinkId, i64)>,
    /// JSON objects.
    pub old_values: Option<String>,
    pub new_values: Option<String>,
    /// The number of links in a bulk change.
    pub link_count: Option<i64>,
}

impl AuditEntry {
    /// Returns a listed entry that only administrators may read.
    pub fn new(actor: &Actor, action: &str, subject: impl ToString) -> Self {
        Self {
            is_listed: true,
            at: now_ms(),
            id: NEXT_ENTRY_ID.fetch_add(1, Ordering::Relaxed),
            actor: actor.to_stored(),
            action: action.to_owned(),
            subject: subject.to_string(),
            owner: None,
            link_revision: None,
            old_values: None,
            new_values: None,
            link_count: None,
        }
    }

    /// `old` is null for a creation and `new` for a removal. Of two objects, only the fields that
    /// differ are kept. Neither may contain a secret.
    pub fn with_values(self, mut old: Value, mut new: Value) -> Self {
        if let (Value::Object(old), Value::Object(new)) = (&mut old, &mut new) {
            old.retain(|name, value| new.get(name) != Some(value) || new.remove(name).is_none());
        }
        let to_text = |value: Value| (!value.is_null()).then(|| value.to_string());
        Self {
            old_values: to_text(old),
            new_values: to_text(new),
            ..self
        }
    }
}

/// An entry must match every filter that is set.
pub struct AuditQuery<'a> {
    pub owner: Option<&'a Owner>,
    pub actor_name: Option<&'a str>,
    /// An action, or the part of it before the dot.
    pub action: Option<&'a str>,
    pub subject: Option<&'a str>,
    /// The time and id of the last entry on the previous page.
    pub before: (Millis, i64),
}

impl DbConnection<'_> {
    /// An entry that is already stored gains the `link_count` of its copy, so that a bulk change has
    /// one entry for all its transactions.
    pub fn write_audit_entries(&mut self, entries: &[AuditEntry]) -> Result<()> {
        let entries = || entries.iter();
        let columns = [
            Param::from_ints(entries().map(|entry| i64::from(entry.is_listed))),
            Param::from_ints(entries().map(|entry| entry.at)),
            Param::from_ints(entries().map(|entry| entry.id)),
            Param::from_texts(entries().map(|entry| &*entry.actor)),
            Param::from_texts(entries().map(|entry| &*entry.action)),
            Param::from_texts(entries().map(|entry| &*entry.subject)),
            Param::from_texts(entries().map(|entry| entry.owner.as_ref().map(Owner::as_str))),
            Param::from_ints(entries().map(|entry| entry.link_revision.map(|(id, _)| id))),
            Param::from_ints(
                entries().map(|entry| entry.link_revision.map(|(_, revision)| revision)),
            ),
            Param::from_texts(entries().map(|entry| entry.old_values.as_deref())),
            Param::from_texts(entries().map(|entry| entry.new_values.as_deref())),
            Param::from_ints(entries().map(|entry| entry.link_count)),
        ];
        let sql_suffix = match entries().any(|entry| entry.link_count.is_some()) {
            true => {
                "ON CONFLICT (is_listed, at, id) DO UPDATE SET link_count = audit_log.link_count + excluded.link_count"
            }
            false => "",
        };
        self.execute_insert(
            &format!("carom.audit_log ({ENTRY_COLUMNS})"),
            &columns,
            sql_suffix,
        )
    }

    /// Adds `link_count` links to the entry of a bulk change.
    pub fn write_bulk_entry(&mut self, entry: &AuditEntry, link_count: usize) -> Result<()> {
        if link_count == 0 {
            return Ok(());
        }
        self.write_audit_entries(&[AuditEntry {
            link_count: Some(link_count as i64),
            ..entry.clone()
        }])
    }

    /// Returns listed entries, newest first.
    pub fn list_audit_entries(
        &mut self,
        query: &AuditQuery,
        limit: i64,
    ) -> Result<Vec<AuditEntry>> {
        let actor_suffix = query.actor_name.map(|name| format!(":{name}"));
        let mut clause = WhereClause::default();
        clause.add_cursor_condition(["at", "id"], "<", query.before);
        clause.add_text_condition("owner = ?", query.owner.map(Owner::as_str));
        clause.add_text_condition("subject = ?", query.subject);
        clause.add_text_condition(
            "substr(action || '.', 1, length(?) + 1) = ? || '.'",
            query.action,
        );
        clause.add_text_condition(
            "substr(actor, length(actor) - length(?) + 1) = ?",
            actor_suffix.as_deref(),
        );
        let sql = format!(
            "SELECT {ENTRY_COLUMNS} FROM carom.audit_log WHERE is_listed = 1 AND {} \
             ORDER BY at DESC, id DESC LIMIT {limit}",
            clause.to_sql()
        );
        self.query_all(&sql, &clause.params, read_entry)
    }

    /// Returns the entries of `link` up to `max_revision`, newest first, filtered by `owner` if set.
    pub fn list_link_entries(
        &mut self,
        link: LinkId,
        owner: Option<&Owner>,
        max_revision: i64,
        limit: i64,
    ) -> Result<Vec<AuditEntry>> {
        let mut clause = WhereClause::default();
        clause.add_condition("link = ?", Param::Int(link));
        clause.add_condition("revision <= ?", Param::Int(max_revision));
        clause.add_text_condition("owner = ?", owner.map(Owner::as_str));
        let sql = format!(
            "SELECT {ENTRY_COLUMNS} FROM carom.audit_log WHERE {} ORDER BY revision DESC LIMIT {limit}",
            clause.to_sql()
        );
        self.query_all(&sql, &clause.params, read_entry)
    }

    /// Erases the values in the entries of `links`, filtered by `owner` if set. Their actors, actions
    /// and times remain.
    pub fn erase_link_values(&mut self, links: &[LinkId], owner: Option<&Owner>) -> Result<()> {
        let mut clause = WhereClause::default();
        let link_condition = format!("link {}(?)", self.dialect().in_array);
        clause.add_condition(&link_condition, Param::from_ids(links));
        clause.add_text_condition("owner = ?", owner.map(Owner::as_str));
        let sql = format!(
            "UPDATE carom.audit_log SET old_values = NULL, new_values = NULL WHERE {}",
            clause.to_sql()
        );
        self.execute(&sql, &clause.params)
    }

    /// Deletes up to `limit` entries from before `cutoff`. Returns whether it deleted any.
    pub fn delete_audit_entries(&mut self, cutoff: Millis, limit: i64) -> Result<bool> {
        let sql = "DELETE FROM carom.audit_log WHERE (is_listed, at, id) IN (SELECT is_listed, at, id \
                   FROM carom.audit_log WHERE is_listed IN (0, 1) AND at < $1 LIMIT $2) RETURNING id";
        self.query_exists(sql, &[cutoff, limit].map(Param::Int))
    }
}

fn read_entry(row: &dyn Row) -> Result<AuditEntry> {
    Ok(AuditEntry {
        is_listed: row.get_int(0)? != 0,
        at: row.get_int(1)?,
        id: row.get_int(2)?,
        actor: row.get_text(3)?.to_owned(),
        action: row.get_text(4)?.to_owned(),
        subject: row.get_text(5)?.to_owned(),
        owner: row.get_optional_text(6)?.map(Owner::new_unchecked),
        link_revision: row.get_optional_int(7)?.zip(row.get_optional_int(8)?),
        old_values: row.get_optional_text(9)?.map(str::to_owned),
        new_values: row.get_optional_text(10)?.map(str::to_owned),
        link_count: row.get_optional_int(11)?,
    })
}
