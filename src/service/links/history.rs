//! A link's history: the audit entries of its changes, and reverting one.
//!
//! A create writes no entry: the link's row names its creator. An owner reads only the entries from
//! the time that it owned the link.

use serde_json::{Map, Value, json};

use crate::auth::Principal;
use crate::model::{Actor, Link, LinkKey, LinkState, Role, now_ms};
use crate::service::field_table::{Column, FieldValue, LINK_FIELDS};
use crate::service::{
    AuditEntryView, AuditPage, Error, Fields, LinkService, Pagination, Result, require_role,
};
use crate::store::{AuditEntry, QueryTimeout};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::service) enum LinkAction {
    Edit,
    Transfer,
    Delete,
    Restore,
    Purge,
    Block,
    Unblock,
}

impl LinkAction {
    /// The names are stored.
    fn as_str(self) -> &'static str {
        match self {
            Self::Edit => "link.edit",
            Self::Transfer => "link.transfer",
            Self::Delete => "link.delete",
            Self::Restore => "link.restore",
            Self::Purge => "link.purge",
            Self::Block => "link.block",
            Self::Unblock => "link.unblock",
        }
    }
}

/// A link before and after one change.
pub(in crate::service) struct LinkChange {
    actor: Actor,
    action: LinkAction,
    pub old: Link,
    pub new: Link,
}

impl LinkChange {
    /// Gives `new` the next revision, unless it is the result of an edit that changed nothing.
    pub fn new(actor: &Actor, action: LinkAction, old: Link, mut new: Link) -> Self {
        let digest = std::mem::replace(&mut new.digest, old.digest);
        if action != LinkAction::Edit || new != old {
            (new.revision, new.updated_at) = (old.revision + 1, Some(now_ms()));
        }
        new.digest = digest;
        Self {
            actor: actor.clone(),
            action,
            old,
            new,
        }
    }
}

impl LinkService {
    /// Returns the history of the link at `key`, or else of the restorable link that had that key.
    pub fn get_history(
        &self,
        principal: &Principal,
        key: &LinkKey,
        pagination: &Pagination,
    ) -> Result<AuditPage> {
        let link = match self.get_link(principal, key) {
            Err(Error::NotFound) => self
                .find_deleted_link(principal, key)?
                .ok_or(Error::NotFound)?,
            link => link?,
        };
        let previous_revision = pagination.decode_cursor(|text| text.parse::<u32>().ok())?;
        let max_revision = previous_revision.map_or(i64::MAX, |revision| i64::from(revision) - 1);
        let fetch_entries = |limit| {
            let mut entries = self.store.read(QueryTimeout::Interactive, |db| {
                db.list_link_entries(link.id, principal.owner_scope(), max_revision, limit)
            })?;
            entries.extend(build_creation_entry(&link).filter(|_| max_revision >= 0));
            Ok(entries)
        };
        AuditPage::fetch(pagination, fetch_entries, |entry| {
            entry.link_revision.unwrap_or_default().1.to_string()
        })
    }

    /// Sets the fields that `revision` changed to their previous values. This is an edit like any
    /// other, with the same checks.
    pub fn revert_edit(&self, principal: &Principal, key: &LinkKey, revision: i64) -> Result<Link> {
        require_role(principal, Role::Write)?;
        let id = self.get_link(principal, key)?.id;
        let mut entries = self.store.read(QueryTimeout::Interactive, |db| {
            db.list_link_entries(id, principal.owner_scope(), revision, 1)
        })?;
        let entry = (entries.pop_if(|entry| entry.link_revision == Some((id, revision))))
            .ok_or(Error::ResourceNotFound("revision"))?;
        let fields = AuditEntryView::from_stored(entry).build_revert_fields()?;
        self.edit_link(principal, key, &fields)
    }
}

/// Returns the entries to write in the transaction of `changes`.
pub(in crate::service) fn build_audit_entries(
    changes: &[LinkChange],
    is_listed: bool,
) -> Vec<AuditEntry> {
    let mut entries = Vec::with_capacity(changes.len());
    for LinkChange {
        actor,
        action,
        old,
        new,
    } in changes
    {
        if new.revision == old.revision {
            continue;
        }
        if *action == LinkAction::Transfer {
            // The creator is part of the previous owner's history.
            entries.extend(build_creation_entry(old));
        }
        let [old_values, new_values] = match action {
            LinkAction::Restore | LinkAction::Purge => Default::default(),
            _ => describe_change(old, new),
        };
        entries.push(AuditEntry {
            is_listed,
            at: new.updated_at.unwrap_or_default(),
            owner: Some(new.owner.clone()),
            link_revision: Some((new.id, new.revision)),
            ..AuditEntry::new(actor, action.as_str(), new.key().as_str())
                .with_values(old_values, new_values)
        });
    }
    entries
}

/// Returns the fields that differ, with their names and types in the API. Of a deleted link, returns
/// the fields that were set. A password appears only as `hasPassword`.
fn describe_change(old: &Link, new: &Link) -> [Value; 2] {
    if new.state == LinkState::Deleted {
        let values = list_audited_fields(old).filter(|(_, value)| !value.is_default());
        return [
            values.map(|(name, value)| (name, json!(value))).collect(),
            Value::Null,
        ];
    }
    let mut values = [json!({}), json!({})];
    for ((name, old_value), (_, new_value)) in
        list_audited_fields(old).zip(list_audited_fields(new))
    {
        if old_value != new_value {
            (values[0][name], values[1][name]) = (json!(old_value), json!(new_value));
        }
    }
    if let (Some(old_hash), Some(new_hash)) = (&old.options.password, &new.options.password)
        && old_hash != new_hash
    {
        values[0]["passwordReplaced"] = false.into();
        values[1]["passwordReplaced"] = true.into();
    }
    values
}

fn list_audited_fields(link: &Link) -> impl Iterator<Item = (&'static str, FieldValue<'_>)> {
    let block_reason = link.options.block.as_ref().map(|block| &*block.reason);
    let own_fields = [
        ("code", FieldValue::Text(Some(link.code.as_str()))),
        ("domain", FieldValue::Text(link.domain.host())),
        ("url", FieldValue::Text(Some(link.target.as_str()))),
        ("owner", FieldValue::Text(Some(link.owner.as_str()))),
        (
            "disabled",
            FieldValue::Flag(link.state == LinkState::Disabled),
        ),
        ("blocked", FieldValue::Text(block_reason)),
    ];
    // An export's `disabled` includes blocks, and no edit sets the other columns directly.
    let omitted_columns = [
        Column::Disabled,
        Column::PasswordHash,
        Column::ConsumedClicks,
        Column::Dedupe,
    ];
    let table_fields =
        (LINK_FIELDS.iter()).filter(move |field| !omitted_columns.contains(&field.column));
    own_fields
        .into_iter()
        .chain(table_fields.map(|field| (field.name, (field.get_value)(link))))
}

impl AuditEntryView {
    /// Whether this is an edit that `principal` may try to revert.
    pub fn can_revert(&self, principal: &Principal) -> bool {
        (self.build_revert_fields())
            .is_ok_and(|fields| fields.owner.is_none() || principal.role == Role::Admin)
    }

    /// Returns the edit that undoes this entry's change.
    fn build_revert_fields(&self) -> Result<Fields> {
        let reject =
            |reason: &str| Error::Conflict(format!("this revision cannot be reverted: {reason}"));
        let is_edit = [LinkAction::Edit, LinkAction::Transfer]
            .map(LinkAction::as_str)
            .contains(&&*self.action);
        let old_values =
            (self.old.clone().filter(|_| is_edit)).ok_or_else(|| reject("it is not an edit"))?;
        let mut fields = Map::new();
        for (name, value) in old_values {
            match &*name {
                "hasPassword" if value == false => fields.insert("password".into(), Value::Null),
                "hasPassword" | "passwordReplaced" => {
                    return Err(reject("the history contains no passwords"));
                }
                "code" => fields.insert("alias".into(), value),
                // The edit evaluates the block of the restored target itself.
                "blocked" => None,
                _ => fields.insert(name, value),
            };
        }
        serde_json::from_value(fields.into()).map_err(|error| reject(&error.to_string()))
    }
}

fn build_creation_entry(link: &Link) -> Option<AuditEntry> {
    Some(AuditEntry {
        is_listed: false,
        at: link.created_at,
        actor: link.creator.as_deref()?.to_owned(),
        owner: Some(link.owner.clone()),
        link_revision: Some((link.id, 0)),
        ..AuditEntry::new(&Actor::System, "link.create", link.key().as_str())
    })
}
