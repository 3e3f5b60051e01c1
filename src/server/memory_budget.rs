//! A limit on the total bytes that all connections keep in buffers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::limits::MAX_UNRESERVED_BYTES;

pub struct MemoryBudget {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
}

impl MemoryBudget {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        let used_bytes = AtomicUsize::new(0);
        Arc::new(Self {
            limit_bytes,
            used_bytes,
        })
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Whether reserving `bytes` more would exceed the limit.
    pub fn would_exceed(&self, bytes: usize) -> bool {
        self.used_bytes() + bytes > self.limit_bytes
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }
}

/// One buffer's reservation in a [`MemoryBudget`], released on drop.
#[derive(Default)]
pub struct Reservation(Option<(Arc<MemoryBudget>, usize)>);

impl Reservation {
    /// Sets the reservation to `bytes`. Returns false if it grew and the budget is now exceeded, in
    /// which case the caller must free a buffer.
    pub fn resize(&mut self, budget: &Arc<MemoryBudget>, bytes: usize) -> bool {
        if bytes <= MAX_UNRESERVED_BYTES {
            *self = Self::default();
            return true;
        }
        let (budget, reserved_bytes) = self.0.get_or_insert_with(|| (Arc::clone(budget), 0));
        let previous_bytes = std::mem::replace(reserved_bytes, bytes);
        if bytes <= previous_bytes {
            budget.used_bytes.fetch_sub(previous_bytes - bytes, Relaxed);
            return true;
        }
        let added_bytes = bytes - previous_bytes;
        budget.used_bytes.fetch_add(added_bytes, Relaxed) + added_bytes <= budget.limit_bytes
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some((budget, bytes)) = &self.0 {
            budget.used_bytes.fetch_sub(*bytes, Relaxed);
        }
    }
}
