//! The reachability sweep: probes stored targets, and flags the links that are blocked or broken.

use std::time::Duration;

use serde_json::json;

use super::ChunkResult;
use crate::model::{Actor, FlagKind, Link, LinkId, LinkState, Millis, now_ms};
use crate::safety::ProbeOutcome;
use crate::service::links::reachability::{ProbeTrigger, may_probe};
use crate::service::{FlagCounts, ModerationService};
use crate::store::{self, DbConnection, QueryTimeout};
use crate::webhooks::Topic;

pub(super) const LEASE_DURATION: Duration = Duration::from_secs(60);
const CHUNK_TIMEOUT: Duration = Duration::from_secs(45);
/// Even if all targets have the same host, its rate limit lets them be probed within
/// `CHUNK_TIMEOUT`.
const LINKS_PER_CHUNK: i64 = 64;
const BROKEN_FAILURE_THRESHOLD: i64 = 3;

/// How long a link must fail before it is flagged as broken, and whether it is then disabled.
#[derive(Clone, Copy)]
pub struct BrokenLinkPolicy {
    pub grace_period: Duration,
    pub should_disable: bool,
}

pub(super) fn sweep_chunk(
    moderation: &ModerationService,
    after_id: LinkId,
    broken_link_policy: BrokenLinkPolicy,
) -> store::Result<Option<ChunkResult>> {
    let chunk_links = (moderation.core.store).read(QueryTimeout::Background, |db| {
        db.list_links_after((0, after_id), (None, None), LINKS_PER_CHUNK, usize::MAX)
    })?;
    let Some(last_id) = chunk_links.last().map(|link| link.id) else {
        return Ok(None);
    };
    Ok(Some(ChunkResult {
        last_id,
        checked_count: chunk_links.len(),
        flag_counts: moderation.recheck_reachability(
            &chunk_links,
            broken_link_policy,
            CHUNK_TIMEOUT,
        )?,
    }))
}

impl ModerationService {
    /// Probes the targets of stored links. Blocks those that redirect to a blocked URL, and counts
    /// failures.
    fn recheck_reachability(
        &self,
        links: &[Link],
        broken_link_policy: BrokenLinkPolicy,
        timeout: Duration,
    ) -> store::Result<FlagCounts> {
        let probe_results = self
            .links
            .probe_targets(links.iter(), ProbeTrigger::Sweep, timeout);
        let ids: Vec<_> = links
            .iter()
            .filter(|link| may_probe(link))
            .map(|link| link.id)
            .collect();
        // A link that was edited concurrently has targets with no probe result.
        self.moderate_links(&Actor::System, &ids, |db, links| {
            let mut flag_counts = FlagCounts::default();
            let (flags, mut reachable_ids) = (db.get_flags(&ids)?, Vec::new());
            for link in links.iter_mut().filter(|link| may_probe(link)) {
                let flags = flags.get(&link.id).map_or(&[][..], Vec::as_slice);
                let is_broken = flags.iter().any(|flag| flag.kind == FlagKind::Broken);
                let outcomes = || probe_results.iter_outcomes(link);
                let block = outcomes().find_map(|(_, outcome)| match outcome {
                    ProbeOutcome::Blocked(block) => Some(block.clone().into()),
                    _ => None,
                });
                let failure = outcomes().find_map(|(url, outcome)| match outcome {
                    ProbeOutcome::Missing(reason) | ProbeOutcome::Failing(reason) => {
                        Some(format!("{url}: {reason}"))
                    }
                    _ => None,
                });
                if block.is_some() {
                    link.options.block = block;
                } else if let Some(reason) = failure {
                    flag_counts.flagged += i64::from(
                        !is_broken
                            && self.record_probe_failure(db, link, &reason, broken_link_policy)?,
                    );
                } else if outcomes().all(|(_, outcome)| *outcome == ProbeOutcome::Reachable) {
                    reachable_ids.push(link.id);
                    flag_counts.cleared += i64::from(is_broken);
                }
            }
            db.clear_check_failures(&reachable_ids)?;
            Ok(flag_counts)
        })
    }

    /// Records a failed probe, and returns whether the link is now broken.
    fn record_probe_failure(
        &self,
        db: &mut DbConnection,
        link: &mut Link,
        reason: &str,
        broken_link_policy: BrokenLinkPolicy,
    ) -> store::Result<bool> {
        let now = now_ms();
        let failures = db.record_check_failure(link.id, now)?;
        let is_broken = failures.count >= BROKEN_FAILURE_THRESHOLD
            && now - failures.first_failed_at
                >= broken_link_policy.grace_period.as_millis() as Millis;
        if is_broken {
            if broken_link_policy.should_disable {
                // A disabled link must not be reused for a later create request with the same URL.
                link.digest = link.digest.filter(|_| !link.is_reusable());
                link.state = LinkState::Disabled;
            }
            db.add_flags(FlagKind::Broken, 0, &[(link.id, reason)])?;
            let event = (&*link, json!({ "reason": reason }));
            self.links
                .emit_link_events(db, Topic::LinkBroken, [event])?;
        }
        Ok(is_broken)
    }
}
