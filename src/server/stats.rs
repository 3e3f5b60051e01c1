//! Counters shared by all event loops. A request on an established connection updates none of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use super::ServerCapacity;
use super::memory_budget::MemoryBudget;

pub struct ServerStats {
    pub(super) loops: Box<[CachePadded<LoopStats>]>,
    pub(super) access_log_dropped: AtomicU64,
    pub(super) request_budget: Arc<MemoryBudget>,
    pub(super) stalled_budget: Arc<MemoryBudget>,
    /// For the state of HTTP/2 streams. It is separate, so that uploads cannot make a node refuse them.
    pub(super) stream_budget: Arc<MemoryBudget>,
}

#[derive(Default)]
pub(super) struct LoopStats {
    /// Includes connections that are being handed off to this loop.
    pub open_count: AtomicUsize,
    pub accepted_count: AtomicU64,
    pub evicted_count: AtomicU64,
}

impl ServerStats {
    /// Creates the counters and memory budgets of `loop_count` event loops, and of at least one.
    pub fn new(loop_count: usize, capacity: ServerCapacity) -> Arc<Self> {
        let loop_count = loop_count.max(1);
        Arc::new(Self {
            loops: (0..loop_count).map(|_| CachePadded::default()).collect(),
            access_log_dropped: AtomicU64::new(0),
            request_budget: MemoryBudget::new(capacity.max_request_bytes),
            stream_budget: MemoryBudget::new(capacity.max_request_bytes),
            stalled_budget: MemoryBudget::new(capacity.max_stalled_bytes),
        })
    }

    pub fn open_connections(&self) -> usize {
        self.open_counts_by_loop().sum()
    }

    pub fn open_counts_by_loop(&self) -> impl Iterator<Item = usize> {
        self.loops
            .iter()
            .map(|loop_stats| loop_stats.open_count.load(Relaxed))
    }

    pub fn accepted_count(&self) -> u64 {
        self.loops
            .iter()
            .map(|loop_stats| loop_stats.accepted_count.load(Relaxed))
            .sum()
    }

    /// Connections closed because the descriptor limit or a memory budget was reached.
    pub fn evicted_count(&self) -> u64 {
        self.loops
            .iter()
            .map(|loop_stats| loop_stats.evicted_count.load(Relaxed))
            .sum()
    }

    pub fn access_log_dropped(&self) -> u64 {
        self.access_log_dropped.load(Relaxed)
    }

    /// Bytes buffered for incomplete requests and unsent responses, excluding buffers too small to
    /// need a reservation.
    pub fn buffered_bytes(&self) -> usize {
        self.request_budget.used_bytes()
            + self.stalled_budget.used_bytes()
            + self.stream_budget.used_bytes()
    }
}
