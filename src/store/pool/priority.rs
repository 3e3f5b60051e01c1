//! The priority of the current thread's database operations.
//!
//! It is thread-local so that it also applies to the queries of callbacks, such as the change log's
//! subscribers.

use std::cell::Cell;
use std::marker::PhantomData;

use crate::store::Store;

/// In the order in which waiting operations get a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    High,
    Normal,
}

thread_local! {
    static CURRENT_PRIORITY: Cell<Priority> = const { Cell::new(Priority::Normal) };
}

pub(super) fn get_priority() -> Priority {
    CURRENT_PRIORITY.get()
}

impl Store {
    /// Gives the current thread's database operations high priority until the guard is dropped. For
    /// short operations that redirects depend on.
    pub fn raise_priority(&self) -> PriorityGuard {
        PriorityGuard::new()
    }
}

#[must_use]
pub struct PriorityGuard {
    previous_priority: Priority,
    not_send: PhantomData<*const ()>,
}

impl PriorityGuard {
    pub(super) fn new() -> Self {
        Self {
            previous_priority: CURRENT_PRIORITY.replace(Priority::High),
            not_send: PhantomData,
        }
    }
}

impl Drop for PriorityGuard {
    fn drop(&mut self) {
        CURRENT_PRIORITY.set(self.previous_priority);
    }
}
