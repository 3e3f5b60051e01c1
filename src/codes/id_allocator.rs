//! The id allocator: a background thread prefetches blocks of ids from the database's counter.
//!
//! A block is committed before any of its ids is used, so two nodes never overlap, and a restart
//! skips the unused ids. The block size adapts to the creation rate, which keeps ids dense.

use std::collections::VecDeque;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::id_block::{BlockReserver, IdBlock, ReservedId};
use crate::change_log::{LogEvent, LogFollower, Subscriber};
use crate::metrics::Metrics;

use crate::runtime::{self, threads};
use crate::store::{self, QueryTimeout, Store};

const MIN_BLOCK_IDS: usize = 128;
const MAX_BLOCK_IDS: usize = 1 << 20;
/// A block is sized to last about this long.
const TARGET_BLOCK_DURATION: Duration = Duration::from_secs(10);
const BLOCK_WAIT_TIMEOUT: Duration = Duration::from_millis(1_500);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// This node's allocated, unused ids. They are discarded when the epoch changes.
#[derive(Default)]
pub struct IdPool {
    state: Mutex<IdPoolState>,
    refill_needed: Condvar,
    refilled: Condvar,
}

#[derive(Default)]
struct IdPoolState {
    epoch: i64,
    blocks: VecDeque<IdBlock>,
    /// The number of ids that blocked callers have requested.
    requested_count: usize,
    /// The next block is fetched when no more than this many ids are left.
    low_watermark: usize,
}

impl IdPoolState {
    fn len(&self) -> usize {
        self.blocks.iter().map(IdBlock::remaining_count).sum()
    }

    fn needs_refill(&self) -> bool {
        self.len() <= self.low_watermark + self.requested_count
    }
}

impl Subscriber for IdPool {
    fn handle_event(&self, event: LogEvent) -> store::Result<()> {
        if let LogEvent::Reset { epoch, .. } = event {
            let mut state = self.state.lock();
            if std::mem::replace(&mut state.epoch, epoch) != epoch {
                state.blocks.clear();
                self.refill_needed.notify_one();
            }
        }
        Ok(())
    }
}

pub enum IdAllocator {
    /// For a node: a background thread refills the pool.
    Pooled(Arc<IdPool>),
    /// For a CLI command: allocates exactly the requested number of ids.
    Direct(Arc<Store>, Arc<LogFollower>, Mutex<BlockReserver>),
}

impl IdAllocator {
    pub fn start(
        pool: Arc<IdPool>,
        store: Arc<Store>,
        follower: Arc<LogFollower>,
        metrics: Metrics,
    ) -> Self {
        let refiller = IdPoolRefiller {
            reserver: BlockReserver::default(),
            pool: Arc::clone(&pool),
            store,
            follower,
            metrics,
        };
        runtime::spawn_named(threads::ID_ALLOCATOR, move || refiller.run());
        Self::Pooled(pool)
    }

    pub(super) fn allocate_ids(&self, count: usize) -> store::Result<Vec<ReservedId>> {
        match self {
            Self::Pooled(pool) => pool.allocate_ids(count),
            Self::Direct(..) if count == 0 => Ok(Vec::new()),
            Self::Direct(store, follower, reserver) => loop {
                match reserver.lock().reserve_block(
                    store,
                    follower,
                    count,
                    QueryTimeout::Background,
                )? {
                    Some(block) => return Ok(block.collect()),
                    None => follower.catch_up()?,
                }
            },
        }
    }
}

impl IdPool {
    fn allocate_ids(&self, count: usize) -> store::Result<Vec<ReservedId>> {
        let mut state = self.state.lock();
        if state.len() < count {
            state.requested_count += count;
            self.refill_needed.notify_one();
            self.refilled.wait_while_for(
                &mut state,
                |state| state.len() < count,
                BLOCK_WAIT_TIMEOUT,
            );
            state.requested_count -= count;
            if state.len() < count {
                return Err(store::Error::Unavailable(
                    "timed out waiting for a block of ids".into(),
                ));
            }
        }
        let ids = state.blocks.iter_mut().flatten().take(count).collect();
        state.blocks.retain(|block| block.remaining_count() > 0);
        if state.needs_refill() {
            self.refill_needed.notify_one();
        }
        Ok(ids)
    }
}

struct IdPoolRefiller {
    reserver: BlockReserver,
    pool: Arc<IdPool>,
    store: Arc<Store>,
    follower: Arc<LogFollower>,
    metrics: Metrics,
}

impl IdPoolRefiller {
    fn run(mut self) {
        let mut last_block: Option<(usize, Instant)> = None;
        loop {
            let mut state = self.pool.state.lock();
            self.pool
                .refill_needed
                .wait_while(&mut state, |state| !state.needs_refill());
            let size = last_block.map_or(MIN_BLOCK_IDS, |(size, allocated_at)| {
                compute_next_block_size(size, allocated_at.elapsed())
            });
            let (size, epoch) = (
                size.max(state.requested_count.next_power_of_two()),
                state.epoch,
            );
            drop(state);
            match self.refill_pool(size, epoch) {
                Ok(true) => last_block = Some((size, Instant::now())),
                // Blocked callers time out with their own error, and the store logs outages.
                result => {
                    self.metrics
                        .id_block_failures
                        .inc_by(result.is_err().into());
                    if runtime::wait_for_shutdown(RETRY_DELAY) {
                        return;
                    }
                }
            }
        }
    }

    /// Returns false if no block can be allocated until a new epoch starts.
    fn refill_pool(&mut self, size: usize, epoch: i64) -> store::Result<bool> {
        let Some(block) = self.reserver.reserve_block(
            &self.store,
            &self.follower,
            size,
            QueryTimeout::Interactive,
        )?
        else {
            return Ok(false);
        };
        self.metrics.id_blocks.inc();
        // Adds the block to this node's key filter before it is used. On failure the next poll does.
        drop(self.follower.catch_up());
        let mut state = self.pool.state.lock();
        if state.epoch == epoch {
            state.low_watermark = size / 2;
            state.blocks.push_back(block);
            self.pool.refilled.notify_all();
        }
        Ok(true)
    }
}

/// Returns the size that would have lasted [`TARGET_BLOCK_DURATION`], but at most four times
/// `size`.
fn compute_next_block_size(size: usize, elapsed: Duration) -> usize {
    let factor = TARGET_BLOCK_DURATION.div_duration_f64(elapsed).min(4.0);
    ((size as f64 * factor) as usize)
        .clamp(MIN_BLOCK_IDS, MAX_BLOCK_IDS)
        .next_power_of_two()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_size_tracks_creation_rate_within_bounds() {
        assert_eq!(compute_next_block_size(1024, Duration::ZERO), 4096);
        assert_eq!(compute_next_block_size(1024, TARGET_BLOCK_DURATION), 1024);
        assert_eq!(
            compute_next_block_size(1024, 4 * TARGET_BLOCK_DURATION),
            256
        );
        assert_eq!(
            compute_next_block_size(1024, Duration::from_secs(86_400)),
            MIN_BLOCK_IDS
        );
        assert_eq!(
            compute_next_block_size(MAX_BLOCK_IDS, Duration::ZERO),
            MAX_BLOCK_IDS
        );
    }
}
