//! Moderation: link and domain blocks, abuse reports, and sweep requests.
//!
//! A block is independent of the owner's `disabled` flag: neither changes the other.

pub mod sweep;

use std::net::IpAddr;
use std::sync::Arc;

use serde_json::{Value, json};

use super::links::history::{LinkAction, LinkChange, build_audit_entries};
use super::links::update::build_blocked_error;
use super::{Error, LinkService, Result, require_role};
use crate::auth::{Principal, RateLimitKey, RateLimiter};
use crate::model::{
    Actor, Block, BlockSource, Domain, Flag, FlagKind, Link, LinkId, LinkKey, LinkState, Role,
    now_ms,
};
use crate::safety::canonicalize_host;
use crate::service::audit::write_admin_entry;
use crate::service::{CoreComponents, FlagView, TargetValidator};
use crate::store::{self, BlockedDomain, DbConnection, QueryTimeout, Sweep, SweepKind};
use crate::webhooks::Topic;

const MAX_REASON_CHARACTERS: usize = 500;
/// Further reports add no information, and unbounded reports could fill the database.
pub(super) const MAX_REPORTS_PER_LINK: usize = 20;

/// The number of links newly flagged as blocked or broken, and the number cleared.
#[derive(Clone, Copy, Default)]
pub struct FlagCounts {
    pub flagged: i64,
    pub cleared: i64,
}

impl std::ops::AddAssign for FlagCounts {
    fn add_assign(&mut self, other: Self) {
        self.flagged += other.flagged;
        self.cleared += other.cleared;
    }
}

pub struct ModerationService {
    core: CoreComponents,
    targets: Arc<TargetValidator>,
    limiter: Arc<RateLimiter>,
    links: Arc<LinkService>,
}

impl ModerationService {
    pub(super) fn new(
        core: &CoreComponents,
        targets: &Arc<TargetValidator>,
        limiter: &Arc<RateLimiter>,
        links: &Arc<LinkService>,
    ) -> Self {
        Self {
            core: core.clone(),
            targets: Arc::clone(targets),
            limiter: Arc::clone(limiter),
            links: Arc::clone(links),
        }
    }

    pub fn list_blocked_domains(&self, principal: &Principal) -> Result<Vec<BlockedDomain>> {
        require_role(principal, Role::Admin)?;
        Ok(self.core.read(|db| db.list_blocked_domains())?)
    }

    /// Returns the note of the blocked domain `name`, or `None` if there is none.
    pub fn get_block_note(&self, principal: &Principal, name: &str) -> Result<Option<String>> {
        require_role(principal, Role::Admin)?;
        let Ok(host) = parse_blocked_host(name) else {
            return Ok(None);
        };
        let domain = self.core.read(|db| db.get_blocked_domain(&host))?;
        Ok(domain.and_then(|domain| domain.note))
    }

    /// Blocks the domain and its subdomains, and requests a sweep of the links that target them.
    pub fn block_domain(
        &self,
        principal: &Principal,
        name: &str,
        note: Option<&str>,
    ) -> Result<BlockedDomain> {
        let mut domain = BlockedDomain {
            host: parse_blocked_host(name)?,
            note: note
                .map(|note| normalize_single_line("note", note))
                .transpose()?,
            created_at: now_ms(),
        };
        domain.created_at = self.write_and_request_sweep(principal, |db| {
            let old = db
                .get_blocked_domain(&domain.host)?
                .as_ref()
                .map(describe_block);
            write_admin_entry(
                db,
                principal,
                "block.add",
                &domain.host,
                old,
                describe_block(&domain),
            )?;
            Ok(db.upsert_blocked_domain(&domain)?)
        })?;
        Ok(domain)
    }

    pub fn unblock_domain(&self, principal: &Principal, name: &str) -> Result<()> {
        let host = parse_blocked_host(name)?;
        self.write_and_request_sweep(principal, |db| {
            let old = db
                .remove_blocked_domain(&host)?
                .ok_or(Error::ResourceNotFound("blocked domain"))?;
            write_admin_entry(
                db,
                principal,
                "block.remove",
                &host,
                describe_block(&old),
                (),
            )
        })
    }

    pub fn list_sweeps(&self, principal: &Principal) -> Result<Vec<Sweep>> {
        require_role(principal, Role::Admin)?;
        Ok(self.core.read(|db| db.list_sweeps())?)
    }

    /// Requests every kind of sweep that the nodes run.
    pub fn start_sweeps(&self, principal: &Principal) -> Result<()> {
        self.write_and_request_sweep(principal, |db| {
            Ok(db.request_sweeps(SweepKind::Reachability)?)
        })
    }

    fn write_and_request_sweep<T>(
        &self,
        principal: &Principal,
        operation: impl Fn(&mut DbConnection) -> Result<T>,
    ) -> Result<T> {
        require_role(principal, Role::Admin)?;
        let value = self.core.store.write(QueryTimeout::Interactive, |db| {
            let value = operation(db)?;
            db.request_sweeps(SweepKind::Blocks)?;
            db.log_block_change()?;
            Ok::<_, Error>(value)
        })?;
        self.core.follower.catch_up()?;
        Ok(value)
    }

    /// Blocks one link until an admin unblocks it.
    pub fn block_link(&self, principal: &Principal, key: &LinkKey, reason: &str) -> Result<Link> {
        let block = Block {
            reason: normalize_single_line("reason", reason)?,
            by: BlockSource::Admin,
            hop: None,
        };
        self.set_block(principal, key, |_| Ok(Some(block.clone())))
    }

    /// Removes a block of any origin, unless the next sweep would restore it.
    pub fn unblock_link(&self, principal: &Principal, key: &LinkKey) -> Result<Link> {
        self.set_block(principal, key, |link| {
            (self.core.url_filter.reevaluate_block(link.urls(), None))
                .map_or(Ok(None), |block| Err(build_blocked_error(link, &block)))
        })
    }

    fn set_block(
        &self,
        principal: &Principal,
        key: &LinkKey,
        compute_block: impl Fn(&Link) -> Result<Option<Block>>,
    ) -> Result<Link> {
        require_role(principal, Role::Admin)?;
        self.moderate_links(
            &principal.actor,
            &[self.links.get_link(principal, key)?.id],
            |_, links| {
                let link = links.first_mut().ok_or(Error::NotFound)?;
                link.options.block = compute_block(link)?.map(Box::new);
                Ok::<_, Error>(FlagCounts::default())
            },
        )?;
        self.links.get_link(principal, key)
    }

    /// Re-evaluates and updates the block of each link in `ids`.
    fn reevaluate_blocks(&self, ids: &[LinkId]) -> store::Result<FlagCounts> {
        self.moderate_links(&Actor::System, ids, |_, links| {
            for link in links {
                let old_block = link.options.block.as_deref();
                let block = self
                    .core
                    .url_filter
                    .reevaluate_block(link.urls(), old_block);
                link.options.block = block.map(Box::new);
            }
            Ok(FlagCounts::default())
        })
    }

    /// Records an abuse report, charged to the rate limit of `client_address`. The address is not
    /// stored.
    pub fn report_abuse(&self, client_address: IpAddr, id: LinkId, reason: &str) -> Result<()> {
        let reason = normalize_single_line("reason", reason)?;
        (self
            .limiter
            .try_acquire(RateLimitKey::Address(client_address), 1))
        .map_err(Error::RateLimited)?;
        self.core.store.write(QueryTimeout::Interactive, |db| {
            let link = super::require_visible(&Principal::ADMIN, db.lock_links(&[id])?.pop())?;
            let report_count = db.get_reports(&[id])?.len();
            if report_count < MAX_REPORTS_PER_LINK {
                let report = Flag {
                    kind: FlagKind::Reported,
                    reason: reason.clone(),
                    created_at: now_ms(),
                    urls: link.urls().map(Into::into).collect(),
                };
                db.add_reports(id, report_count, &[report])?;
                let event = (&link, json!({ "reason": reason }));
                self.links
                    .emit_link_events(db, Topic::LinkReported, [event])?;
            }
            Ok::<_, Error>(())
        })?;
        self.core.metrics.abuse_reports.inc();
        Ok(())
    }

    pub fn dismiss_reports(&self, principal: &Principal, key: &LinkKey) -> Result<()> {
        require_role(principal, Role::Admin)?;
        self.core.store.write(QueryTimeout::Interactive, |db| {
            // The reports of a deleted link remain until they are dismissed.
            let link = db.lock_link(key)?.ok_or(Error::NotFound)?;
            let reports = db.get_reports(&[link.id])?;
            if !reports.is_empty() {
                let old = json!({ "reports": Vec::from_iter(reports.iter().map(FlagView::from)) });
                write_admin_entry(db, principal, "reports.dismiss", key.as_str(), old, ())?;
            }
            Ok(db.remove_flags(FlagKind::Reported, &[link.id])?)
        })
    }

    /// Runs `operation` on the locked links in `ids`. Then stores the changed links, emits their
    /// events, publishes them, and adds the new and removed blocks to the counts from `operation`.
    fn moderate_links<E: From<store::Error>>(
        &self,
        actor: &Actor,
        ids: &[LinkId],
        mut operation: impl FnMut(&mut DbConnection, &mut [Link]) -> Result<FlagCounts, E>,
    ) -> Result<FlagCounts, E> {
        let store = &self.core.store;
        let (flag_counts, committed) = store.write(QueryTimeout::Interactive, |db| {
            let mut old = db.lock_links(ids)?;
            old.retain(|link| link.state != LinkState::Deleted);
            let mut new = old.clone();
            let mut flag_counts = operation(db, &mut new)?;
            let to_change = |(old, new): (Link, Link)| {
                let action = match &new.options.block {
                    block if *block == old.options.block => LinkAction::Edit,
                    Some(_) => LinkAction::Block,
                    None => LinkAction::Unblock,
                };
                (old != new).then(|| LinkChange::new(actor, action, old, new))
            };
            let changes = Vec::from_iter(old.into_iter().zip(new).filter_map(to_change));
            // A sweep may change any number of links.
            let is_listed = *actor != Actor::System;
            db.write_audit_entries(&build_audit_entries(&changes, is_listed))?;
            let (old, new): (Vec<_>, Vec<_>) = changes
                .into_iter()
                .map(|change| (change.old, change.new))
                .unzip();
            if new.is_empty() {
                return Ok::<_, E>((flag_counts, None));
            }
            db.replace_links(&old, &new)?;
            let (mut blocked_links, mut unblocked_links) = (Vec::new(), Vec::new());
            for (old, new) in old.iter().zip(&new) {
                match (&old.options.block, &new.options.block) {
                    (None, Some(block)) => {
                        blocked_links.push((new, json!({ "reason": block.reason })))
                    }
                    (Some(_), None) => unblocked_links.push((new, ())),
                    _ => {}
                }
            }
            flag_counts.flagged += blocked_links.len() as i64;
            flag_counts.cleared += unblocked_links.len() as i64;
            self.links
                .emit_link_events(db, Topic::LinkBlocked, blocked_links)?;
            self.links
                .emit_link_events(db, Topic::LinkChanged, unblocked_links)?;
            let keys: Vec<_> = new.iter().flat_map(Link::keys).collect();
            Ok((flag_counts, Some((db.log_link_changes(&keys)?, keys, new))))
        })?;
        if let Some((log_position, keys, links)) = committed {
            self.links
                .publish_changes(log_position, &keys, &links.iter().collect::<Vec<_>>());
        }
        let flagged_count = flag_counts.flagged as u64;
        self.core.metrics.links_flagged.inc_by(flagged_count);
        Ok(flag_counts)
    }
}

fn describe_block(domain: &BlockedDomain) -> Value {
    json!({ "note": domain.note })
}

/// Rejects a whole top-level domain, which is most likely a mistake.
fn parse_blocked_host(name: &str) -> Result<String> {
    let domain: Option<Domain> = name.trim_start_matches("*.").parse().ok();
    let host = domain
        .as_ref()
        .and_then(Domain::host)
        .and_then(canonicalize_host);
    let reason = "must be a domain or an address, without a scheme or port, such as bad.example";
    (host
        .filter(|host| host.contains(['.', ':']))
        .map(Into::into))
    .ok_or_else(|| Error::invalid_field("host", reason))
}

/// Replaces line breaks and other control characters with spaces, and validates the length.
fn normalize_single_line(field: &str, text: &str) -> Result<String> {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    let line = words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    match line.chars().count() {
        1..=MAX_REASON_CHARACTERS => Ok(line),
        _ => Err(Error::invalid_field(
            field,
            format!("must be 1 to {MAX_REASON_CHARACTERS} characters"),
        )),
    }
}
