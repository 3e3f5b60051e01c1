//! Resumes requests once this node has applied everything that was committed before they arrived
//! (Raft calls this a read index).
//!
//! One read of the change log's head serves all requests that were queued before it started, so any
//! number of unknown paths cost one small query. If the read fails, they get a 503.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::LookupProgress;
use crate::change_log::LogFollower;
use crate::metrics::Metrics;
use crate::runtime::{WorkerPool, threads};
use crate::server::{Resumer, WakeupBatch};

/// The minimum time between the starts of two reads: at most 800 queries per second.
const MIN_READ_INTERVAL: Duration = Duration::from_micros(1_250);

pub struct BarrierWaiter {
    /// If a search ruled out every candidate key: [`LogFollower::event_count`] before that search.
    pub ruled_out_at: Option<u64>,
    pub resumer: Resumer<LookupProgress>,
}

pub(super) fn start_pool(
    follower: &Arc<LogFollower>,
    metrics: &Metrics,
) -> WorkerPool<BarrierWaiter> {
    WorkerPool::start(threads::READ_BARRIER_POOL, || {
        let (follower, metrics) = (Arc::clone(follower), metrics.clone());
        move |waiters: Vec<BarrierWaiter>| {
            let started_at = Instant::now();
            metrics.read_barriers.inc();
            // The polling thread logs errors.
            let waiters = follower.catch_up_if_behind().map(|()| waiters);
            let event_count = follower.event_count();
            let mut wakeups = WakeupBatch::default();
            for waiter in waiters.into_iter().flatten() {
                let progress = LookupProgress {
                    has_passed_barrier: true,
                    is_miss_confirmed: waiter.ruled_out_at == Some(event_count),
                    resolved: None,
                };
                waiter.resumer.resume_request(progress, &mut wakeups);
            }
            drop(wakeups);
            thread::sleep(MIN_READ_INTERVAL.saturating_sub(started_at.elapsed()));
        }
    })
}
