//! The edits and deletes of one transaction.
//!
//! Each change is applied in memory, in order, so a rejected one affects no other. Each link's final
//! state is then written once, and the number of statements does not depend on the number of changes.

use super::code_conflicts::{self, CodeAvailability};
use super::fields::check_link_constraints;
use super::forwarded_tombstones::restore_forwarding;
use super::history::{LinkAction, LinkChange, build_audit_entries};
use crate::auth::Principal;
use crate::clicks;
use crate::model::{Actor, Kind, Link, LinkKey, LinkState, Owner, Role};
use crate::service::{Error, Result, require_role};
use crate::store::{self, DbConnection};

/// The links that a transaction has written, and the cache keys to invalidate.
#[derive(Default)]
pub(in crate::service) struct WriteSet {
    pub(super) links: Vec<Link>,
    /// Every current or former key of those links and of any tombstones purged for them.
    pub(super) affected_keys: Vec<LinkKey>,
}

pub(super) struct UpdateBatch {
    /// The locked rows.
    stored_links: Vec<Link>,
    /// For each of `stored_links`, the index of its last change.
    last_change_indexes: Vec<Option<usize>>,
    changes: Vec<LinkChange>,
}

impl UpdateBatch {
    pub fn new(stored_links: Vec<Link>) -> Self {
        Self {
            last_change_indexes: vec![None; stored_links.len()],
            stored_links,
            changes: Vec::new(),
        }
    }

    pub fn link_count(&self) -> usize {
        self.stored_links.len()
    }

    pub fn changes(&self) -> &[LinkChange] {
        &self.changes
    }

    /// Returns the link at `index`, with the changes so far.
    pub fn get_link(&self, index: usize) -> &Link {
        match self.last_change_indexes[index] {
            Some(change_index) => &self.changes[change_index].new,
            None => &self.stored_links[index],
        }
    }

    /// A transfer to `new_owner` is a separate change after `update`, so that neither owner's history or
    /// events contain the other's values.
    pub fn edit_link(
        &mut self,
        db: &mut DbConnection,
        index: usize,
        actor: &Actor,
        new_owner: Option<&Owner>,
        update: impl FnOnce(&mut Link) -> Result<()>,
    ) -> Result<()> {
        let old = self.get_link(index);
        let mut new = old.clone();
        // An edited link is never reused for a later create request with the same URL.
        new.digest = old.digest.filter(|_| !old.is_reusable());
        update(&mut new)?;
        if old.options.max_clicks.is_none() && new.options.max_clicks.is_some() {
            let click_count = clicks::sum_link_totals(db, &[new.id])?.clicks as i64;
            new.consumed_clicks = new.consumed_clicks.max(click_count);
        }
        let Some(new_owner) = new_owner.filter(|&owner| *owner != new.owner) else {
            self.push_change(index, actor, LinkAction::Edit, new);
            return Ok(());
        };
        // The digest would return the link to a repeated request of its previous owner.
        let transferred = Link {
            owner: new_owner.clone(),
            digest: None,
            creator: None,
            ..new.clone()
        };
        check_link_constraints(&transferred)?;
        if *old
            != (Link {
                digest: old.digest,
                ..new.clone()
            })
        {
            self.push_change(index, actor, LinkAction::Edit, new);
        }
        self.push_change(index, actor, LinkAction::Transfer, transferred);
        Ok(())
    }

    pub fn delete_link(&mut self, principal: &Principal, index: usize) -> Result<()> {
        let link = self.get_link(index);
        if link.options.kind == Kind::Route {
            require_role(principal, Role::Admin)?;
        }
        self.push_change(
            index,
            &principal.actor,
            LinkAction::Delete,
            link.to_tombstone(),
        );
        Ok(())
    }

    pub fn push_change(&mut self, index: usize, actor: &Actor, action: LinkAction, new: Link) {
        let old = self.get_link(index).clone();
        self.last_change_indexes[index] = Some(self.changes.len());
        self.changes.push(LinkChange::new(actor, action, old, new));
    }

    /// Fails as a whole if a link's new key is not available, or its new owner has no quota left.
    /// `is_listed` is false if the changes are part of a bulk change, which has its own audit entry.
    pub fn write_changes(&self, db: &mut DbConnection, is_listed: bool) -> Result<WriteSet> {
        let (old, mut new): (Vec<_>, Vec<_>) = (0..self.link_count())
            .filter(|&index| self.last_change_indexes[index].is_some())
            .map(|index| {
                (
                    self.stored_links[index].clone(),
                    self.get_link(index).clone(),
                )
            })
            .unzip();
        let mut affected_keys = claim_new_keys(db, &old, &new)?;
        restore_forwarding(db, &mut new)?;
        match db.replace_links(&old, &new) {
            Err(store::Error::Conflict) => return Err(Error::AliasTaken),
            result => result?,
        }
        update_link_counts(db, &old, &new)?;
        let deletions = self.changes.iter().filter(|change| is_deleted(&change.new));
        // A restored link has no digest, since another link may have it by then.
        let copies = Vec::from_iter(deletions.map(|LinkChange { old, new, .. }| Link {
            digest: None,
            revision: new.revision,
            updated_at: new.updated_at,
            ..old.clone()
        }));
        db.insert_deleted_links(&Vec::from_iter(&copies))?;
        db.write_audit_entries(&build_audit_entries(&self.changes, is_listed))?;
        affected_keys.extend(old.iter().chain(&new).flat_map(Link::keys));
        affected_keys.sort_unstable();
        affected_keys.dedup();
        Ok(WriteSet {
            links: new,
            affected_keys,
        })
    }
}

fn is_deleted(link: &Link) -> bool {
    link.state == LinkState::Deleted
}

fn update_link_counts(db: &mut DbConnection, old: &[Link], new: &[Link]) -> Result<()> {
    let mut deltas = Vec::new();
    for (old, new) in old.iter().zip(new) {
        let [old_owner, new_owner] =
            [old, new].map(|link| (!is_deleted(link)).then_some(&link.owner));
        if old_owner != new_owner {
            deltas.extend(old_owner.map(|owner| (owner, -1)));
            deltas.extend(new_owner.map(|owner| (owner, 1)));
        }
    }
    if deltas.iter().all(|&(_, delta)| delta < 0) {
        db.add_link_counts(deltas)?;
        return Ok(());
    }
    let remaining_quotas = db.adjust_link_counts(deltas.iter().copied())?;
    let exceeds_quota = |&(owner, delta): &(&Owner, i64)| {
        delta > 0 && remaining_quotas.get(owner).is_some_and(|&quota| quota < 0)
    };
    match deltas.iter().any(exceeds_quota) {
        true => Err(Error::QuotaExceeded),
        false => Ok(()),
    }
}

/// Checks the keys that `new` has and `old` lacks. Returns the keys of the tombstones that it purged.
fn claim_new_keys(db: &mut DbConnection, old: &[Link], new: &[Link]) -> Result<Vec<LinkKey>> {
    let has_new_key = |(old, new): &(&Link, &Link)| {
        is_deleted(old)
            || new
                .keys()
                .any(|key| old.keys().all(|old_key| old_key != key))
    };
    let links = Vec::from_iter(old.iter().zip(new).filter(has_new_key).map(|(_, new)| new));
    let missing_hosts = db.lock_domains(links.iter().map(|link| &link.domain))?;
    if !missing_hosts.is_empty() {
        return Err(Error::invalid_field("domain", "is not registered"));
    }
    let mut reuses = Vec::new();
    for (link, availability) in links.iter().zip(code_conflicts::check_codes(db, &links)?) {
        let CodeAvailability::Available(tombstones) = availability else {
            return Err(Error::AliasTaken);
        };
        reuses.push((link.id, tombstones));
    }
    let purged_keys = code_conflicts::purge_tombstones(db, &reuses)?;
    code_conflicts::inherit_reports(db, &reuses)?;
    Ok(purged_keys)
}
