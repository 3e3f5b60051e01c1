//! Restores and purges deleted links.
//!
//! A restored link has its id, and therefore its clicks, and passes the checks of a new link. It is
//! blocked if it was blocked when it was deleted, or if its target is blocked now. A transaction
//! locks a link's copy before its row.

use super::create::InsertMode;
use super::history::{LinkAction, LinkChange, build_audit_entries};
use super::update_batch::{UpdateBatch, WriteSet};
use crate::auth::Principal;
use crate::model::{Kind, Link, LinkKey, Millis, Role, now_ms};
use crate::service::{Error, Fields, LinkService, Result, require_role, require_visible};
use crate::store::{DbConnection, QueryTimeout};
use crate::webhooks::Topic;

pub const RESTORE_PERIOD_DAYS: i64 = 30;

/// Returns the earliest time of deletion of a link that can be restored.
pub(in crate::service) fn get_restore_cutoff() -> Millis {
    now_ms() - RESTORE_PERIOD_DAYS * 86_400_000
}

impl LinkService {
    /// Returns the link that [`Self::restore_link`] would restore.
    pub(super) fn find_deleted_link(
        &self,
        principal: &Principal,
        key: &LinkKey,
    ) -> Result<Option<Link>> {
        let links = self.store.read(QueryTimeout::Interactive, |db| {
            db.find_deleted_links(key, principal.owner_scope(), get_restore_cutoff())
        })?;
        Ok(links.into_iter().next())
    }

    /// Restores the link that was most recently deleted at `key`.
    pub fn restore_link(&self, principal: &Principal, key: &LinkKey) -> Result<Link> {
        require_role(principal, Role::Write)?;
        let not_found_error = || Error::ResourceNotFound("deleted link");
        let id = self
            .find_deleted_link(principal, key)?
            .ok_or_else(not_found_error)?
            .id;
        self.targets.domains.preload_maps()?;
        let mut links = self.commit_link_updates(|db| {
            let mut link = db
                .take_deleted_links(&[id])?
                .pop()
                .ok_or_else(not_found_error)?;
            let tombstone = Link {
                revision: link.revision,
                ..link.to_tombstone()
            };
            self.validate_restored_link(principal, &mut link)?;
            // A create also locks the owner before a tombstone.
            db.add_link_counts([(&link.owner, 0)])?;
            let mut batch = UpdateBatch::new(vec![tombstone]);
            batch.push_change(0, &principal.actor, LinkAction::Restore, link);
            let write_set = batch.write_changes(db, true)?;
            self.emit_link_events(db, Topic::LinkCreated, [(batch.get_link(0), ())])?;
            Ok(write_set)
        })?;
        let link = links.swap_remove(0);
        if link.options.block.is_none() {
            self.recheck_blocklists(&[&link], InsertMode::Request);
        }
        Ok(link)
    }

    fn validate_restored_link(&self, principal: &Principal, link: &mut Link) -> Result<()> {
        self.apply_fields(principal, &Fields::default(), link, now_ms())?;
        self.targets.check_domain_access(principal, &link.domain)?;
        self.targets.check_link_for_conflict(link)?;
        if let Some(url) = self.targets.find_loop_target(link) {
            return Err(Error::Conflict(format!(
                "the link could make a loop: {url} belongs to this installation"
            )));
        }
        self.targets.check_link_for_loops(&self.store, link)?;
        let block = (self.url_filter).reevaluate_block(link.urls(), link.options.block.as_deref());
        link.options.block = block.map(Box::new);
        Ok(())
    }

    /// Deletes the link at `key` if there is one, and erases it and every deleted link at `key`: their
    /// fields, time series and historical values. The code stays reserved, and reports remain.
    pub fn purge_link(&self, principal: &Principal, key: &LinkKey) -> Result<()> {
        require_role(principal, Role::Write)?;
        let purge = |db: &mut DbConnection| {
            let mut purged_links = take_deleted_links(db, principal, key)?;
            let mut write_set = WriteSet::default();
            if let Ok(link) = require_visible(principal, db.lock_link(key)?) {
                let (id, mut batch) = (link.id, UpdateBatch::new(vec![link]));
                batch.delete_link(principal, 0)?;
                write_set = batch.write_changes(db, true)?;
                self.emit_change_events(db, batch.changes())?;
                purged_links.extend(db.take_deleted_links(&[id])?);
            }
            erase_history(db, principal, purged_links)?;
            Ok(write_set)
        };
        self.commit_link_updates(purge).map(drop)
    }

    /// Like [`Self::purge_link`], but never affects a link that is not deleted.
    pub fn purge_deleted_link(&self, principal: &Principal, key: &LinkKey) -> Result<()> {
        require_role(principal, Role::Write)?;
        self.store.write(QueryTimeout::Interactive, |db| {
            let purged_links = take_deleted_links(db, principal, key)?;
            erase_history(db, principal, purged_links)
        })
    }
}

fn erase_history(
    db: &mut DbConnection,
    principal: &Principal,
    purged_links: Vec<Link>,
) -> Result<()> {
    if purged_links.is_empty() {
        return Err(Error::NotFound);
    }
    if purged_links
        .iter()
        .any(|link| link.options.kind == Kind::Route)
    {
        require_role(principal, Role::Admin)?;
    }
    let ids = Vec::from_iter(purged_links.iter().map(|link| link.id));
    // The entries from before a transfer belong to the previous owner.
    db.erase_link_values(&ids, principal.owner_scope())?;
    let changes = Vec::from_iter(purged_links.into_iter().map(|link| {
        let tombstone = link.to_tombstone();
        LinkChange::new(&principal.actor, LinkAction::Purge, link, tombstone)
    }));
    Ok(db.write_audit_entries(&build_audit_entries(&changes, true))?)
}

fn take_deleted_links(
    db: &mut DbConnection,
    principal: &Principal,
    key: &LinkKey,
) -> Result<Vec<Link>> {
    let links = db.find_deleted_links(key, principal.owner_scope(), Millis::MIN)?;
    Ok(db.take_deleted_links(&Vec::from_iter(links.iter().map(|link| link.id)))?)
}
