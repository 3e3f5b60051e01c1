//! The blocklist sweep: checks stored targets against the current blocklists and blocked domains.

use std::time::Duration;

use super::ChunkResult;
use crate::model::LinkId;
use crate::service::{FlagCounts, ModerationService};
use crate::store::{self, QueryTimeout};

pub(super) const LEASE_DURATION: Duration = Duration::from_secs(5);
const LINKS_PER_READ: i64 = 20_000;
/// Creates wait for a sweep's commit, so each transaction is kept short.
const LINKS_PER_COMMIT: usize = 1_000;

/// A domain's own targets are checked on each request, so the sweep only logs a warning.
pub(super) fn warn_blocked_domain_targets(moderation: &ModerationService) -> store::Result<()> {
    for domain in moderation.core.read(|db| db.list_domains())? {
        for (field, url) in [("rootUrl", domain.root), ("notFoundUrl", domain.not_found)] {
            if let Some(block) =
                url.and_then(|url| moderation.core.url_filter.find_block(url.as_str()))
            {
                tracing::warn!(domain = domain.host, "{field} is blocked: {}", block.reason);
            }
        }
    }
    Ok(())
}

/// Reads without locks, and locks only the links whose block is out of date.
pub(super) fn sweep_chunk(
    moderation: &ModerationService,
    after_id: LinkId,
) -> store::Result<Option<ChunkResult>> {
    let (store, url_filter) = (&moderation.core.store, &moderation.core.url_filter);
    let (last_id, checked_count, stale_ids) = store.read(QueryTimeout::Background, |db| {
        let (mut last_id, mut checked_count, mut stale_ids) = (None, 0, Vec::new());
        db.scan_targets(after_id, LINKS_PER_READ, |id, url, options| {
            (last_id, checked_count) = (Some(id), checked_count + 1);
            let urls = std::iter::once(url).chain(options.rules.urls());
            let block = options.block.as_deref();
            if url_filter.reevaluate_block(urls, block).as_ref() != block {
                stale_ids.push(id);
            }
        })?;
        Ok((last_id, checked_count, stale_ids))
    })?;
    let mut flag_counts = FlagCounts::default();
    for ids in stale_ids.chunks(LINKS_PER_COMMIT) {
        flag_counts += moderation.reevaluate_blocks(ids)?;
    }
    Ok(last_id.map(|last_id| ChunkResult {
        last_id,
        checked_count,
        flag_counts,
    }))
}
