//! Link edits and deletes. Each is visible on this node before the call returns, and reaches other
//! nodes through the change log.

use foldhash::HashMap;
use serde_json::Value;

use super::forwarded_tombstones::restore_forwarding;
use super::update_batch::{UpdateBatch, WriteSet};
use crate::auth::Principal;
use crate::model::{
    Actor, Block, BlockSource, Link, LinkId, LinkKey, Millis, Owner, PasswordHash, Role, Tags,
    now_ms,
};
use crate::service::{Error, Fields, LinkService, Result, require_role, require_visible};
use crate::store::{self, AuditEntry, DbConnection, LockWait, QueryTimeout};
use crate::webhooks::Topic;

const LINKS_PER_COMMIT: i64 = 1_000;

/// A request to edit or delete one link.
#[derive(Clone, Copy)]
pub struct LinkUpdate<'a> {
    pub principal: &'a Principal,
    pub key: &'a LinkKey,
    /// `None` deletes the link.
    pub fields: Option<&'a Fields>,
}

struct PreparedUpdate<'a> {
    principal: &'a Principal,
    key: &'a LinkKey,
    /// `None` for a delete.
    edit: Option<PreparedEdit<'a>>,
    /// The id for the tombstone of the old code, if the edit may move the link.
    tombstone_id: Option<LinkId>,
}

/// An edit whose password is already hashed, because hashing is too slow for a transaction.
struct PreparedEdit<'a> {
    principal: &'a Principal,
    fields: &'a Fields,
    password: Option<Option<PasswordHash>>,
    new_owner: Option<Owner>,
    now: Millis,
}

impl LinkService {
    /// A new alias or domain moves the link with its clicks, and leaves its old code deleted.
    pub fn edit_link(&self, principal: &Principal, key: &LinkKey, fields: &Fields) -> Result<Link> {
        let fields = Some(fields);
        self.update_links(&[LinkUpdate {
            principal,
            key,
            fields,
        }])
        .remove(0)
    }

    pub fn delete_link(&self, principal: &Principal, key: &LinkKey) -> Result<()> {
        let fields = None;
        self.update_links(&[LinkUpdate {
            principal,
            key,
            fields,
        }])
        .remove(0)
        .map(drop)
    }

    /// False for an edit that would delay a batch, by hashing a password or probing a target, and for
    /// one that may give the link a new key, on which other edits could depend.
    pub fn can_share_commit(&self, fields: &Fields) -> bool {
        let has_new_key = may_move(fields) || fields.ignore_case == Some(Some(true));
        let is_probed =
            self.targets.prober.is_some() && (fields.url.is_some() || fields.rules.is_some());
        !(has_new_key || is_probed || matches!(fields.password, Some(Some(_))))
    }

    /// Applies `updates` in order in one commit, and returns the result of each. If there are several,
    /// each must satisfy [`Self::can_share_commit`].
    pub fn update_links(&self, updates: &[LinkUpdate]) -> Vec<Result<Link>> {
        let results = self
            .prepare_and_commit(updates, LockWait::Block)
            .into_iter();
        Vec::from_iter(results.map(|result| result.unwrap_or(Err(Error::NotFound))))
    }

    /// Like [`Self::update_links`], but no update waits for the lock on another link. Returns `None`
    /// for an update whose link is locked or does not exist.
    pub fn update_unlocked_links(&self, updates: &[LinkUpdate]) -> Vec<Option<Result<Link>>> {
        match updates.iter().all(|update| update.key == updates[0].key) {
            true => self.update_links(updates).into_iter().map(Some).collect(),
            false => self.prepare_and_commit(updates, LockWait::Skip),
        }
    }

    fn prepare_and_commit(
        &self,
        updates: &[LinkUpdate],
        lock_wait: LockWait,
    ) -> Vec<Option<Result<Link>>> {
        let prepared = Vec::from_iter(updates.iter().map(|&update| self.prepare_update(update)));
        let valid_updates = Vec::from_iter(prepared.iter().flatten());
        let mut results = self.commit_or_bisect(&valid_updates, lock_wait).into_iter();
        let to_result = |prepared: Result<_>| match prepared {
            Ok(_) => results.next().expect("one result per valid update"),
            Err(error) => Some(Err(error)),
        };
        prepared.into_iter().map(to_result).collect()
    }

    fn prepare_update<'a>(&self, update: LinkUpdate<'a>) -> Result<PreparedUpdate<'a>> {
        let LinkUpdate {
            principal,
            key,
            fields,
        } = update;
        require_role(principal, Role::Write)?;
        let edit = fields
            .map(|fields| PreparedEdit::new(principal, fields))
            .transpose()?;
        let mut tombstone_id = None;
        if let Some(fields) = fields {
            self.probe_edited_targets(principal, fields, Some(key))?;
            if may_move(fields) || fields.url.is_some() {
                self.targets.domains.preload_maps()?;
            }
            if may_move(fields) {
                tombstone_id = self
                    .codes
                    .allocate_ids(1)?
                    .pop()
                    .map(|reserved| reserved.id);
            }
        }
        Ok(PreparedUpdate {
            principal,
            key,
            edit,
            tombstone_id,
        })
    }

    /// Bisects a batch that fails, so that one update that the database rejects does not fail the
    /// others.
    fn commit_or_bisect(
        &self,
        updates: &[&PreparedUpdate],
        lock_wait: LockWait,
    ) -> Vec<Option<Result<Link>>> {
        if updates.is_empty() {
            return Vec::new();
        }
        let mut results = Vec::new();
        let commit_result = self.commit_link_updates(|db| {
            results.clear();
            self.apply_updates(db, updates, lock_wait, &mut results)
        });
        match commit_result {
            Ok(_) => {
                self.metrics.update_commits.inc();
                results
            }
            Err(error)
                if updates.len() == 1
                    || matches!(
                        error,
                        Error::Store(store::Error::Unavailable(_) | store::Error::Unusable(_))
                    ) =>
            {
                vec![Some(Err(error)); updates.len()]
            }
            Err(_) => (updates.chunks(updates.len().div_ceil(2)))
                .flat_map(|half| self.commit_or_bisect(half, lock_wait))
                .collect(),
        }
    }

    /// Appends the result of each of `updates` to `results`.
    fn apply_updates(
        &self,
        db: &mut DbConnection,
        updates: &[&PreparedUpdate],
        lock_wait: LockWait,
        results: &mut Vec<Option<Result<Link>>>,
    ) -> Result<WriteSet> {
        let links = db.lock_links_by_keys(updates.iter().map(|update| update.key), lock_wait)?;
        let indexes: HashMap<_, _> = links.iter().map(Link::key).zip(0..).collect();
        let mut batch = UpdateBatch::new(links);
        let mut moved_links = Vec::new();
        for update in updates {
            let Some(&index) = indexes.get(update.key) else {
                results.push(None);
                continue;
            };
            let result = require_visible(update.principal, Some(batch.get_link(index).clone()))
                .and_then(|old| {
                    match &update.edit {
                        Some(edit) => self.apply_edit(db, &mut batch, index, edit)?,
                        None => batch.delete_link(update.principal, index)?,
                    }
                    let new = batch.get_link(index);
                    if let Some(id) = update.tombstone_id
                        && old.key() != new.key()
                    {
                        moved_links.push((
                            Link {
                                id,
                                ..old.to_tombstone()
                            },
                            index,
                        ));
                    }
                    Ok(new.clone())
                });
            // A failed statement aborts the transaction.
            if let Err(error @ Error::Store(_)) = result {
                return Err(error);
            }
            results.push(Some(result));
        }
        let mut write_set = batch.write_changes(db, true)?;
        for (tombstone, index) in moved_links {
            reserve_old_code(db, tombstone, batch.get_link(index), &mut write_set)?;
        }
        self.emit_change_events(db, batch.changes())?;
        Ok(write_set)
    }

    /// Returns the number of links changed.
    pub fn edit_links_by_tag(
        &self,
        principal: &Principal,
        tag: &str,
        fields: &Fields,
    ) -> Result<u64> {
        let reason = "can be changed on only one link at a time";
        reject_field("alias", &fields.alias, reason)?;
        reject_field("domain", &fields.domain, reason)?;
        let edit = PreparedEdit::new(principal, fields)?;
        self.probe_edited_targets(principal, fields, None)?;
        self.update_links_by_tag(principal, tag, Some(fields), |db, batch, index| {
            self.apply_edit(db, batch, index, &edit)
        })
    }

    /// Returns the number of links deleted.
    pub fn delete_links_by_tag(&self, principal: &Principal, tag: &str) -> Result<u64> {
        require_role(principal, Role::Write)?;
        self.update_links_by_tag(principal, tag, None, |_, batch, index| {
            batch.delete_link(principal, index)
        })
    }

    fn apply_edit(
        &self,
        db: &mut DbConnection,
        batch: &mut UpdateBatch,
        index: usize,
        edit: &PreparedEdit,
    ) -> Result<()> {
        batch.edit_link(
            db,
            index,
            &edit.principal.actor,
            edit.new_owner.as_ref(),
            |link| {
                if let Some(password) = &edit.password {
                    link.options.password.clone_from(password);
                }
                self.apply_fields(edit.principal, edit.fields, link, edit.now)
            },
        )
    }

    pub(in crate::service) fn update_locked_links(
        &self,
        db: &mut DbConnection,
        actor: &Actor,
        bulk_entry: &AuditEntry,
        old: Vec<Link>,
        update: impl Fn(&mut Link) -> Result<()>,
    ) -> Result<WriteSet> {
        let mut batch = UpdateBatch::new(old);
        for index in 0..batch.link_count() {
            batch.edit_link(db, index, actor, None, &update)?;
        }
        let write_set = batch.write_changes(db, false)?;
        db.write_bulk_entry(bulk_entry, write_set.links.len())?;
        Ok(write_set)
    }

    /// Uses many short transactions so that other writers are not starved. After an error, earlier
    /// transactions stay committed, and repeating the call processes the remaining links.
    /// `fields` is `None` for a delete.
    fn update_links_by_tag(
        &self,
        principal: &Principal,
        tag: &str,
        fields: Option<&Fields>,
        operation: impl Fn(&mut DbConnection, &mut UpdateBatch, usize) -> Result<()>,
    ) -> Result<u64> {
        let tag = Tags::parse_tag(tag).map_err(|error| Error::invalid_field("tag", error))?;
        let (topic, action) = match fields {
            Some(_) => (Topic::CampaignChanged, "tag.edit"),
            None => (Topic::CampaignDeleted, "tag.delete"),
        };
        let new_values = fields.map_or(Value::Null, Fields::to_redacted_json);
        let entry = principal
            .build_bulk_entry(action, &tag)
            .with_values(Value::Null, new_values);
        let (mut link_count, mut after_id) = (0, -1);
        loop {
            let ids = (self.store).read(QueryTimeout::Background, |db| {
                db.list_ids_by_tag(&tag, principal.owner_scope(), after_id, LINKS_PER_COMMIT)
            })?;
            let Some(&last_id) = ids.last() else {
                return Ok(link_count);
            };
            let written_links = self.commit_link_updates(|db| {
                let mut links = db.lock_links(&ids)?;
                // It may have been untagged, deleted or transferred since its id was read.
                links.retain(|link| {
                    link.tags.as_slice().contains(&tag)
                        && (principal.owner_scope()).is_none_or(|owner| link.owner == *owner)
                });
                let mut batch = UpdateBatch::new(links);
                for index in 0..batch.link_count() {
                    operation(db, &mut batch, index)?;
                }
                let write_set = batch.write_changes(db, false)?;
                db.write_bulk_entry(&entry, write_set.links.len())?;
                self.emit_campaign_events(db, topic, &tag, &write_set.links)?;
                Ok(write_set)
            })?;
            (link_count, after_id) = (link_count + written_links.len() as u64, last_id);
        }
    }

    /// Commits the writes of `operation`, appends them to the change log and publishes them to the
    /// caches.
    pub(in crate::service) fn commit_link_updates(
        &self,
        mut operation: impl FnMut(&mut DbConnection) -> Result<WriteSet>,
    ) -> Result<Vec<Link>> {
        let (write_set, log_position) = self.store.write(QueryTimeout::Interactive, |db| {
            let write_set = operation(db)?;
            let log_position = (!write_set.affected_keys.is_empty())
                .then(|| db.log_link_changes(&write_set.affected_keys))
                .transpose()?;
            Ok::<_, Error>((write_set, log_position))
        })?;
        if let Some(log_position) = log_position {
            let links = Vec::from_iter(
                write_set
                    .links
                    .iter()
                    .filter(|link| !link.options.is_placeholder),
            );
            self.publish_changes(log_position, &write_set.affected_keys, &links);
        }
        Ok(write_set.links)
    }

    /// Restricts edits of a blocked link. Its code may be in phishing emails, so its owner can
    /// neither enable it nor change it to a target that no blocklist contains yet.
    pub(super) fn check_blocked_link_edit(
        &self,
        principal: &Principal,
        old: &Link,
        new: &mut Link,
        is_enabling: bool,
    ) -> Result<()> {
        let is_retargeted = !old.urls().eq(new.urls());
        let is_admin = principal.role == Role::Admin;
        // A manual block does not depend on the targets, so only an explicit unblock removes it.
        let is_manual_block =
            (old.options.block.as_ref()).is_some_and(|block| block.by == BlockSource::Admin);
        if is_retargeted && is_admin && !is_manual_block {
            new.options.block = self
                .targets
                .url_filter
                .reevaluate_block(new.urls(), None)
                .map(Box::new);
        }
        match &new.options.block {
            Some(block) if is_enabling || (is_retargeted && !(is_admin && is_manual_block)) => {
                Err(build_blocked_error(old, block))
            }
            _ => Ok(()),
        }
    }
}

impl<'a> PreparedEdit<'a> {
    fn new(principal: &'a Principal, fields: &'a Fields) -> Result<Self> {
        require_role(principal, Role::Write)?;
        let reason = "applies only when a link is created";
        reject_field("dedupe", &fields.dedupe, reason)?;
        reject_field("codeLength", &fields.code_length, reason)?;
        let new_owner = (fields.owner.as_deref())
            .map(|name| parse_new_owner(principal, name))
            .transpose()?;
        Ok(Self {
            principal,
            fields,
            password: fields.hash_password()?,
            new_owner,
            now: now_ms(),
        })
    }
}

/// Fails with `reason` if the request contains the field `name`.
fn reject_field<T>(name: &str, value: &Option<T>, reason: &str) -> Result<()> {
    value
        .is_none()
        .ok_or_else(|| Error::invalid_field(name, reason))
}

fn parse_new_owner(principal: &Principal, name: &str) -> Result<Owner> {
    require_role(principal, Role::Admin)?;
    name.parse()
        .map_err(|error| Error::invalid_field("owner", error))
}

fn may_move(fields: &Fields) -> bool {
    fields.alias.is_some() || fields.domain.is_some()
}

/// Inserts `tombstone`, which has the code that `moved_link` had.
fn reserve_old_code(
    db: &mut DbConnection,
    mut tombstone: Link,
    moved_link: &Link,
    write_set: &mut WriteSet,
) -> Result<()> {
    // A case-insensitive link that moves from `sale` to `Sale` still matches its old code. A
    // placeholder reserves that code for the owner in case `ignore_case` is later turned off.
    let old_key = LinkKey::new_case_folded(&tombstone.domain, &tombstone.code);
    if moved_link.case_folded_key() == Some(old_key) {
        (
            tombstone.options.is_placeholder,
            tombstone.options.ignore_case,
        ) = (true, false);
    } else {
        restore_forwarding(db, std::slice::from_mut(&mut tombstone))?;
        write_set.links.push(tombstone.clone());
    }
    db.insert_links(&[&tombstone])?;
    Ok(())
}

pub(in crate::service) fn build_blocked_error(link: &Link, block: &Block) -> Error {
    Error::Conflict(format!(
        "the link {} is blocked: {}",
        link.key(),
        block.reason
    ))
}
