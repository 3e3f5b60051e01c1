//! Reads the audit log, and expires its entries and the copies of deleted links.
//!
//! Each service writes its entries in the transaction of the change. An entry about a link belongs
//! to the link's owner at that time, and any other entry is only for administrators.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::links::deleted::get_restore_cutoff;
use super::links::list::{
    parse_optional_field, parse_position_cursor, parse_search_text, resolve_owner_scope,
};
use super::{CoreComponents, Page, Pagination, Result, to_timestamp};
use crate::auth::Principal;
use crate::model::{Actor, LinkKey, Millis, now_ms};
use crate::runtime::{self, threads};
use crate::store::{self, AuditEntry, AuditQuery, DbConnection, QueryTimeout, Store};

const CLEANUP_INTERVAL: Duration = Duration::from_secs(600);
const ROWS_PER_COMMIT: i64 = 2_000;

/// An entry must match every field that is present. An empty string counts as omitted.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AuditFilter {
    /// Another owner requires the admin role.
    pub owner: Option<String>,
    pub actor: Option<String>,
    pub action: Option<String>,
    pub subject: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditEntryView {
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// The key's name, the token's subject or the user. For a key without a name, its id.
    pub actor: String,
    /// `key`, `token`, `user`, `cli`, `system` or `anonymous`.
    pub actor_type: String,
    /// Null unless the actor is a stored API key.
    pub key_id: Option<String>,
    #[schema(example = "link.edit")]
    pub action: String,
    /// What was changed: a code, tag, host, key id, plan or owner.
    pub subject: String,
    /// The domain of a link that is not on the default domain.
    pub domain: Option<String>,
    /// The owner of the link at that time.
    pub owner: Option<String>,
    /// Counts the changes of one link. Its creation is 0.
    pub revision: Option<i64>,
    /// The changed fields before the change.
    #[schema(value_type = Option<Object>)]
    pub old: Option<Map<String, Value>>,
    /// The changed fields after the change.
    #[schema(value_type = Option<Object>)]
    pub new: Option<Map<String, Value>>,
    /// The number of links in a bulk change.
    pub links: Option<i64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AuditPage {
    /// Newest first.
    pub entries: Vec<AuditEntryView>,
    /// Null on the last page.
    pub next_cursor: Option<String>,
}

pub struct AuditService {
    store: Arc<Store>,
}

impl AuditService {
    pub(super) fn new(core: &CoreComponents) -> Self {
        Self {
            store: Arc::clone(&core.store),
        }
    }

    pub fn list_entries(
        &self,
        principal: &Principal,
        filter: &AuditFilter,
        pagination: &Pagination,
    ) -> Result<AuditPage> {
        let owner = resolve_owner_scope(principal, &filter.owner)?;
        let actor_name = parse_optional_field("actor", &filter.actor, parse_search_text)?;
        let action = parse_optional_field("action", &filter.action, parse_search_text)?;
        let subject = parse_optional_field("subject", &filter.subject, parse_search_text)?;
        let query = AuditQuery {
            owner: owner.as_ref(),
            actor_name: actor_name.as_deref(),
            action: action.as_deref(),
            subject: subject.as_deref(),
            before: (pagination.decode_cursor(parse_position_cursor)?)
                .unwrap_or((Millis::MAX, i64::MAX)),
        };
        let fetch_entries = |limit| {
            Ok((self.store).read(QueryTimeout::Background, |db| {
                db.list_audit_entries(&query, limit)
            })?)
        };
        AuditPage::fetch(pagination, fetch_entries, |entry| {
            format!("{} {}", entry.at, entry.id)
        })
    }

    /// Spawns the thread that deletes entries older than `retention`, and deleted links that can no
    /// longer be restored. It first runs at once.
    pub fn spawn_cleanup(&self, retention: Duration) {
        let store = Arc::clone(&self.store);
        let retention_ms = Millis::try_from(retention.as_millis()).unwrap_or(Millis::MAX);
        let delete_chunk = move |db: &mut DbConnection| -> store::Result<bool> {
            let ids = db.list_expired_deletions(get_restore_cutoff(), ROWS_PER_COMMIT)?;
            db.take_deleted_links(&ids)?;
            let has_deleted_entries =
                db.delete_audit_entries(now_ms() - retention_ms, ROWS_PER_COMMIT)?;
            Ok(has_deleted_entries || !ids.is_empty())
        };
        runtime::spawn_named(threads::AUDIT_CLEANUP, move || {
            loop {
                // After a failure, the next run deletes the rows.
                let started_at = std::time::Instant::now();
                let delay = match store.write(QueryTimeout::Background, delete_chunk) {
                    // Other writers get SQLite's lock for half of the time.
                    Ok(true) => started_at.elapsed(),
                    Ok(false) | Err(_) => CLEANUP_INTERVAL,
                };
                if runtime::wait_for_shutdown(delay) {
                    return;
                }
            }
        });
    }
}

/// Writes the entry of an administrator's change. See [`AuditEntry::with_values`] for `old` and `new`.
pub(super) fn write_admin_entry(
    db: &mut DbConnection,
    principal: &Principal,
    action: &str,
    subject: &str,
    old: impl Serialize,
    new: impl Serialize,
) -> Result<()> {
    let entry =
        AuditEntry::new(&principal.actor, action, subject).with_values(json!(old), json!(new));
    Ok(db.write_audit_entries(&[entry])?)
}

impl Principal {
    /// Returns the entry of a change to many links. An administrator's may span several owners.
    pub(super) fn build_bulk_entry(&self, action: &str, subject: &str) -> AuditEntry {
        AuditEntry {
            owner: self.owner_scope().cloned(),
            ..AuditEntry::new(&self.actor, action, subject)
        }
    }
}

impl AuditPage {
    pub(super) fn fetch(
        pagination: &Pagination,
        fetch_entries: impl FnOnce(i64) -> Result<Vec<AuditEntry>>,
        format_cursor: impl FnOnce(&AuditEntry) -> String,
    ) -> Result<Self> {
        let measure_bytes = |entry: &AuditEntry| {
            entry
                .old_values
                .iter()
                .chain(&entry.new_values)
                .map(String::len)
                .sum()
        };
        let Page { items, next_cursor } =
            pagination.fetch_sized_page(fetch_entries, format_cursor, measure_bytes)?;
        let entries = items.into_iter().map(AuditEntryView::from_stored).collect();
        Ok(Self {
            entries,
            next_cursor,
        })
    }
}

impl AuditEntryView {
    pub(super) fn from_stored(entry: AuditEntry) -> Self {
        let [actor_type, key_id, actor] = Actor::split_stored(&entry.actor);
        let (domain, subject) = match entry.link_revision {
            Some(_) => {
                let (domain, code) = LinkKey::split_domain_and_code(&entry.subject);
                (domain.host().map(str::to_owned), code.as_str().to_owned())
            }
            None => (None, entry.subject),
        };
        let parse_values = |json: Option<String>| serde_json::from_str(&json?).ok();
        Self {
            at: to_timestamp(entry.at),
            actor: actor.to_owned(),
            actor_type: actor_type.to_owned(),
            key_id: (!key_id.is_empty()).then(|| key_id.to_owned()),
            action: entry.action,
            subject,
            domain,
            owner: entry.owner.map(|owner| owner.to_string()),
            revision: entry.link_revision.map(|(_, revision)| revision),
            old: parse_values(entry.old_values),
            new: parse_values(entry.new_values),
            links: entry.link_count,
        }
    }

    /// Returns the subject as [`AuditFilter::subject`] accepts it.
    pub fn format_subject(&self) -> String {
        match &self.domain {
            Some(host) => format!("{}@{host}", self.subject),
            None => self.subject.clone(),
        }
    }

    /// Returns the name, old value and new value of each changed field, as text. A field that has no
    /// value on either side is omitted.
    pub fn list_changes(&self) -> Vec<(&str, Option<String>, Option<String>)> {
        let format_value =
            |values: &Option<Map<String, Value>>, name: &str| match values.as_ref()?.get(name)? {
                Value::Null => None,
                Value::Array(items) if items.is_empty() => None,
                Value::Bool(false) if self.new.is_none() => None,
                Value::String(text) => Some(text.clone()),
                value => Some(value.to_string()),
            };
        let names = self
            .new
            .as_ref()
            .or(self.old.as_ref())
            .into_iter()
            .flat_map(Map::keys);
        names
            .map(|name| {
                (
                    &**name,
                    format_value(&self.old, name),
                    format_value(&self.new, name),
                )
            })
            .filter(|(_, old, new)| old.is_some() || new.is_some())
            .collect()
    }
}
