//! The link service: creates, reads, lists, edits and deletes links.

pub(super) mod click_limit;
pub(super) mod click_order;
pub(super) mod code_conflicts;
pub(super) mod create;
mod create_batch;
pub(super) mod deleted;
pub(super) mod events;
pub(super) mod fields;
mod forwarded_tombstones;
pub(super) mod history;
pub(super) mod list;
pub(super) mod qr;
pub(super) mod ranking;
pub(super) mod reachability;
pub(super) mod read;
pub(super) mod scan;
pub(super) mod target_validation;
pub(super) mod update;
mod update_batch;
pub(super) mod validation;
pub(super) mod view;

use std::net::IpAddr;
use std::sync::Arc;

use super::{CoreComponents, CreatedLink, Error, Fields, Result, TargetValidator};
use crate::auth::{KeyRegistry, Principal, RateLimitKey, RateLimiter};
use crate::change_log::LogFollower;
use crate::codes::CodeAllocator;
use crate::metrics::Metrics;
use crate::model::{Link, LinkKey, LogPosition, Role};
use crate::resolver::Resolver;
use crate::safety::UrlFilter;
use crate::store::Store;
use crate::webhooks::Webhooks;

pub struct LinkService {
    store: Arc<Store>,
    keys: Arc<KeyRegistry>,
    webhooks: Arc<Webhooks>,
    metrics: Metrics,
    follower: Arc<LogFollower>,
    url_filter: Arc<UrlFilter>,
    targets: Arc<TargetValidator>,
    limiter: Arc<RateLimiter>,
    codes: CodeAllocator,
    /// `None` in a CLI command, which has no cache.
    resolver: Option<Resolver>,
}

impl LinkService {
    pub(super) fn new(
        core: &CoreComponents,
        targets: &Arc<TargetValidator>,
        limiter: &Arc<RateLimiter>,
        codes: CodeAllocator,
        resolver: Option<Resolver>,
    ) -> Self {
        Self {
            store: Arc::clone(&core.store),
            follower: Arc::clone(&core.follower),
            url_filter: Arc::clone(&core.url_filter),
            keys: Arc::clone(&core.api_keys),
            webhooks: Arc::clone(&core.webhooks),
            metrics: core.metrics.clone(),
            targets: Arc::clone(targets),
            limiter: Arc::clone(limiter),
            codes,
            resolver,
        }
    }

    /// Whether [`Self::check_rate_limit`] applies a limit to `principal`. Never blocks.
    pub fn is_rate_limited(&self, principal: &Principal) -> bool {
        principal.is_anonymous() || self.keys.get_create_rate_limit(&principal.owner).is_some()
    }

    /// Charges `count` creates to `client_address` if `principal` is anonymous, or else to its
    /// owner's plan.
    pub fn check_rate_limit(
        &self,
        principal: &Principal,
        client_address: IpAddr,
        count: u32,
    ) -> Result<()> {
        let bucket_key = match self.keys.get_create_rate_limit(&principal.owner) {
            _ if principal.is_anonymous() => RateLimitKey::Address(client_address),
            // The create will be rejected, and must not consume the rate limit shared with the
            // owner's other keys.
            _ if principal.role < Role::Write => return Ok(()),
            Some(rate) if count > rate.capacity => {
                return Err(Error::BatchExceedsRateLimit(rate.capacity));
            }
            Some(rate) => RateLimitKey::Owner(&principal.owner, rate),
            None => return Ok(()),
        };
        self.limiter
            .try_acquire(bucket_key, count)
            .map_err(Error::RateLimited)
    }

    /// Rate-limits, validates and creates one link, in its own commit.
    pub fn create_link_rate_limited(
        &self,
        principal: &Principal,
        client_address: IpAddr,
        fields: &Fields,
    ) -> Result<CreatedLink> {
        self.check_rate_limit(principal, client_address, 1)?;
        self.create_links(vec![self.validate_link(principal, fields, true)])
            .remove(0)
    }

    pub(super) fn publish_changes(
        &self,
        log_position: LogPosition,
        affected_keys: &[LinkKey],
        links: &[&Link],
    ) {
        if let Some(resolver) = &self.resolver {
            resolver.publish_commit(log_position, affected_keys, links);
        }
    }

    /// Returns a log position that is no later than that of any commit after this call.
    fn get_log_position(&self) -> LogPosition {
        self.resolver
            .as_ref()
            .map(|resolver| resolver.tiers().invalidator.get_applied_position())
            .unwrap_or_default()
    }
}
