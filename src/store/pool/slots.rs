//! Decides which caller gets a connection, and how many connections stay open.
//!
//! Callers wait in priority order, then in arrival order. If the limit exceeds one, one connection
//! is reserved for high priority, so that slow queries cannot block redirects. That connection stays
//! open, since the server might refuse a new one.
//!
//! When the server refuses a connection because of its own limit, the pool's limit drops below the
//! number that it has open, and then rises by one per second. This additive increase and
//! multiplicative decrease lets several nodes share one server-side limit.

use std::collections::{BTreeSet, VecDeque};
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::priority::Priority;
use crate::store::connection::PooledConnection;

/// Neither the idle timeout nor a refusal closes connections below this count.
const MIN_OPEN_CONNECTIONS: usize = 2;

pub(super) struct ConnectionSlots {
    max_connections: usize,
    idle_timeout: Duration,
    state: Mutex<State>,
    state_changed: Condvar,
}

#[derive(Default)]
struct State {
    /// With their release times, oldest first.
    idle_connections: VecDeque<(PooledConnection, Instant)>,
    /// Includes the slots whose connection is being opened.
    used_count: usize,
    normal_priority_count: usize,
    /// The priority and sequence number of each waiting caller.
    waiters: BTreeSet<(Priority, u64)>,
    next_sequence: u64,
    /// The limit that the server's last refusal set, and the time of that refusal.
    reduced_limit: Option<(usize, Instant)>,
}

/// The right to use one connection. Dropping it returns `connection` to the pool.
pub(super) struct Slot<'a> {
    slots: &'a ConnectionSlots,
    priority: Priority,
    /// If `None`, the holder may open a connection.
    connection: Option<PooledConnection>,
}

impl ConnectionSlots {
    pub fn new(max_connections: usize, idle_timeout: Duration) -> Self {
        Self {
            max_connections,
            idle_timeout,
            state: Mutex::default(),
            state_changed: Condvar::new(),
        }
    }

    /// Returns `None` if no slot is available by `deadline`.
    pub fn acquire_slot(&self, priority: Priority, deadline: Instant) -> Option<Slot<'_>> {
        if Instant::now() >= deadline {
            return None;
        }
        let mut state = self.state.lock();
        let waiter = (priority, state.next_sequence);
        state.next_sequence += 1;
        state.waiters.insert(waiter);
        let must_wait = |state: &mut State| {
            state.waiters.first() != Some(&waiter) || !self.has_free_slot(state, priority)
        };
        (self.state_changed).wait_while_until(&mut state, must_wait, deadline);
        let has_timed_out = must_wait(&mut state);
        state.waiters.remove(&waiter);
        self.state_changed.notify_all();
        if has_timed_out {
            return None;
        }
        let may_take_idle = self.may_take_idle_connection(&state, priority);
        let idle_connection = state.idle_connections.pop_back_if(|_| may_take_idle);
        state.used_count += 1;
        state.normal_priority_count += usize::from(priority == Priority::Normal);
        Some(Slot {
            slots: self,
            priority,
            connection: idle_connection.map(|(connection, _)| connection),
        })
    }

    /// Records that the server refused the connection of the caller's slot. Returns whether the
    /// pool has another connection that the caller can wait for.
    pub fn reduce_limit(&self) -> bool {
        let mut state = self.state.lock();
        let open_count = state.used_count - 1 + state.idle_connections.len();
        let limit = (open_count * 3 / 4).max(open_count.clamp(1, MIN_OPEN_CONNECTIONS));
        state.reduced_limit = Some((limit, Instant::now()));
        open_count > 0
    }

    pub fn close_idle_connections(&self) {
        let idle_connections = std::mem::take(&mut self.state.lock().idle_connections);
        drop(idle_connections);
    }

    fn compute_limit(&self, state: &State) -> usize {
        (state.reduced_limit).map_or(self.max_connections, |(limit, refused_at)| {
            (self.max_connections).min(limit + refused_at.elapsed().as_secs() as usize)
        })
    }

    fn has_free_slot(&self, state: &State, priority: Priority) -> bool {
        let limit = self.compute_limit(state);
        (priority == Priority::High || state.normal_priority_count < (limit - 1).max(1))
            && (self.may_take_idle_connection(state, priority)
                || state.used_count + state.idle_connections.len() < limit)
    }

    fn may_take_idle_connection(&self, state: &State, priority: Priority) -> bool {
        let is_reserved = priority == Priority::Normal
            && state.idle_connections.len() == 1
            && state.used_count == state.normal_priority_count
            && self.compute_limit(state) > 1;
        !state.idle_connections.is_empty() && !is_reserved
    }

    /// Removes the oldest idle connection if it exceeds the limit or the idle timeout. The last
    /// one is kept for high priority.
    fn take_surplus_connection(&self, state: &mut State) -> Option<(PooledConnection, Instant)> {
        let open_count = state.used_count + state.idle_connections.len();
        let exceeds_limit = open_count > self.compute_limit(state);
        if state.idle_connections.len() <= 1 {
            return None;
        }
        state.idle_connections.pop_front_if(|(_, released_at)| {
            exceeds_limit
                || open_count > MIN_OPEN_CONNECTIONS && released_at.elapsed() > self.idle_timeout
        })
    }
}

impl Deref for Slot<'_> {
    type Target = Option<PooledConnection>;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}

impl DerefMut for Slot<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.connection
    }
}

impl Drop for Slot<'_> {
    // A node polls the change log continuously, so closing idle connections needs no timer.
    fn drop(&mut self) {
        let mut state = self.slots.state.lock();
        if let Some(connection) = self.connection.take() {
            (state.idle_connections).push_back((connection, Instant::now()));
        }
        state.used_count -= 1;
        state.normal_priority_count -= usize::from(self.priority == Priority::Normal);
        let surplus_connection = self.slots.take_surplus_connection(&mut state);
        // Closing a connection does I/O, so the lock is released first.
        drop(state);
        self.slots.state_changed.notify_all();
        drop(surplus_connection);
    }
}
