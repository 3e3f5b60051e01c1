//! Sweeps: periodic checks of stored links.
//!
//! A node sweeps under a lease, in chunks, and stores its cursor after each chunk. If it dies,
//! another node with the same blocklists resumes from there. Nodes with other blocklists have their
//! own sweeps, which run one at a time. Processing a chunk is idempotent.

mod blocks;
mod reachability;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use self::reachability::BrokenLinkPolicy;
use crate::model::{LinkId, Millis, now_ms};
use crate::runtime::{self, threads};
use crate::service::{self, ModerationService};
use crate::store::{self, DbConnection, QueryTimeout, Sweep, SweepKind};

/// Polling is cheap: the database is queried only when a sweep may be due.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Until this delay has passed, other nodes may accept a newly blocked target, and a sweep would
/// miss those links.
const PROPAGATION_DELAY: Duration = Duration::from_millis(300);
const RETRY_DELAY_MS: Millis = 1_000;
const SWEEP_RETENTION_MS: Millis = 90 * 86_400_000;

#[derive(Clone, Copy)]
pub struct SweepConfig {
    pub blocklist_interval: Duration,
    pub reachability_interval: Duration,
    pub broken_link_policy: BrokenLinkPolicy,
}

/// The result of sweeping one chunk of links, whose highest id is `last_id`.
struct ChunkResult {
    last_id: LinkId,
    checked_count: usize,
    flag_counts: service::FlagCounts,
}

/// Starts one thread per kind of sweep. The reachability sweep runs only if probes are enabled.
pub fn start_sweepers(moderation: &Arc<ModerationService>, config: SweepConfig) {
    let kinds = [SweepKind::Blocks, SweepKind::Reachability];
    for &kind in &kinds[..1 + usize::from(moderation.targets.prober.is_some())] {
        let (moderation, mut sweeper) = (Arc::clone(moderation), Sweeper::new(kind, config));
        runtime::spawn_periodic(threads::SWEEPER, POLL_INTERVAL, move || {
            sweeper.poll_sweep(&moderation)
        });
    }
}

struct Sweeper {
    kind: SweepKind,
    config: SweepConfig,
    lease_holder: i64,
    /// The URL filter's notification count and blocklist modification time at the last database
    /// query.
    filter_version: Option<(u64, Millis)>,
    next_check_at: Millis,
}

impl Sweeper {
    fn new(kind: SweepKind, config: SweepConfig) -> Self {
        Self {
            kind,
            config,
            lease_holder: store::generate_random_id(),
            filter_version: None,
            next_check_at: 0,
        }
    }

    fn poll_sweep(&mut self, moderation: &ModerationService) {
        let url_filter = &moderation.core.url_filter;
        let filter_version = Some((
            url_filter.change_count(),
            url_filter.get_blocklists_changed_at(),
        ));
        match std::mem::replace(&mut self.filter_version, filter_version) {
            previous_version
                if previous_version == filter_version && now_ms() < self.next_check_at =>
            {
                return;
            }
            previous_version @ Some(_) if previous_version != filter_version => {
                thread::sleep(PROPAGATION_DELAY)
            }
            _ => {}
        }
        let store = &moderation.core.store;
        let claim_result = store.write(QueryTimeout::Interactive, |db| {
            self.claim_sweep(moderation, db)
        });
        let next_check_at = claim_result.and_then(|claim| match claim {
            Ok(sweep) => self.run_sweep(moderation, sweep).map(|()| 0),
            Err(next_check_at) => Ok(next_check_at),
        });
        self.next_check_at = next_check_at.unwrap_or_else(|error| {
            // The store itself reports a database that cannot be reached.
            if !matches!(error, store::Error::Unavailable(_)) {
                tracing::warn!(kind = ?self.kind, "sweep failed and will be retried: {error}");
            }
            now_ms() + RETRY_DELAY_MS
        });
    }

    /// Returns the sweep that this node should run, or else the time of the next attempt.
    fn claim_sweep(
        &self,
        moderation: &ModerationService,
        db: &mut DbConnection,
    ) -> store::Result<Result<Sweep, Millis>> {
        let (url_filter, now) = (&moderation.core.url_filter, now_ms());
        let (list_paths, lists_modified_at, interval) = match self.kind {
            SweepKind::Blocks => (
                url_filter.get_blocklist_paths().join("\n"),
                url_filter.get_blocklists_changed_at(),
                (!url_filter.has_no_block_rules()).then_some(self.config.blocklist_interval),
            ),
            SweepKind::Reachability => (String::new(), 0, Some(self.config.reachability_interval)),
        };
        let mut sweep = db.lock_sweep(self.kind, &list_paths)?;
        let due_at = interval.map_or(Millis::MAX, |interval| {
            (sweep.finished_at.unwrap_or(0)).saturating_add(interval.as_millis() as Millis)
        });
        if sweep.after_id.is_some() {
            // If this node's blocklists are older, a node with the newer ones will sweep again.
            sweep.blocklists_modified_at = sweep.blocklists_modified_at.min(lists_modified_at);
        } else if sweep.is_requested
            || sweep.blocklists_modified_at < lists_modified_at
            || due_at <= now
        {
            sweep = Sweep {
                is_requested: false,
                after_id: Some(-1),
                blocklists_modified_at: lists_modified_at,
                started_at: Some(now),
                finished_at: None,
                checked_count: 0,
                flagged_count: 0,
                cleared_count: 0,
                ..sweep
            };
        } else {
            return Ok(Err(due_at));
        }
        if db.is_sweeping(self.kind, self.lease_holder, now)? {
            return Ok(Err(now + RETRY_DELAY_MS));
        }
        db.acquire_sweep_lease(&sweep, self.lease_holder)?;
        self.save_progress(db, &sweep)?;
        db.delete_stale_sweeps(now - SWEEP_RETENTION_MS)?;
        Ok(Ok(sweep))
    }

    /// Returns when the sweep finishes, or when another node has taken over its lease.
    fn run_sweep(&self, moderation: &ModerationService, mut sweep: Sweep) -> store::Result<()> {
        // The sweep may have been requested for a blocked domain that this node has not loaded yet.
        moderation.core.follower.catch_up()?;
        if let Some(after @ 0..) = sweep.after_id {
            tracing::info!(kind = ?self.kind, after, "resuming a sweep");
        }
        if self.kind == SweepKind::Blocks {
            blocks::warn_blocked_domain_targets(moderation)?;
        }
        while let Some(after_id) = sweep.after_id {
            let chunk = match self.kind {
                SweepKind::Blocks => blocks::sweep_chunk(moderation, after_id),
                SweepKind::Reachability => {
                    reachability::sweep_chunk(moderation, after_id, self.config.broken_link_policy)
                }
            }?;
            sweep.after_id = chunk.as_ref().map(|chunk| chunk.last_id);
            match chunk {
                Some(chunk) => {
                    sweep.checked_count += chunk.checked_count as i64;
                    sweep.flagged_count += chunk.flag_counts.flagged;
                    sweep.cleared_count += chunk.flag_counts.cleared;
                }
                None => sweep.finished_at = Some(now_ms()),
            }
            let store = &moderation.core.store;
            if !store.write(QueryTimeout::Interactive, |db| {
                self.save_progress(db, &sweep)
            })? {
                return Ok(());
            }
        }
        let Sweep {
            kind,
            checked_count: checked,
            flagged_count: flagged,
            cleared_count: cleared,
            ..
        } = sweep;
        tracing::info!(?kind, checked, flagged, cleared, "finished a sweep");
        Ok(())
    }

    fn save_progress(&self, db: &mut DbConnection, sweep: &Sweep) -> store::Result<bool> {
        let lease_duration = match self.kind {
            SweepKind::Blocks => blocks::LEASE_DURATION,
            SweepKind::Reachability => reachability::LEASE_DURATION,
        };
        let lease_expires_at = sweep
            .after_id
            .map_or(0, |_| now_ms() + lease_duration.as_millis() as Millis);
        db.save_sweep(sweep, self.lease_holder, lease_expires_at)
    }
}
