//! Accepts connections, balances them across event loops, and evicts them at the connection or
//! memory limit.
//!
//! Any loop accepts and serves the first request itself, so a single-request connection never
//! changes threads. A persistent connection moves to the least loaded loop when it first becomes
//! idle, and an HTTP/2 connection before its first request.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Registry, Token};
use rustix::io::Errno;

use super::{EventLoop, FIRST_ACCEPTOR_TOKEN};
use crate::server::connection::Connection;
use crate::server::limits::{
    ACCEPT_RETRY_DELAY, LISTEN_BACKLOG, MAX_ACCEPTS_PER_ITERATION, MAX_QUEUED_HANDSHAKES,
};
use crate::server::listeners::Listener;
use crate::server::{Handler, Listeners, sys};

/// One eviction scan selects 1/16 of the connections, or of their memory budget, which keeps the
/// amortized cost of an eviction constant.
const EVICTION_BATCH_DIVISOR: usize = 16;

/// One event loop's registration of a shared listener.
pub struct Acceptor {
    listener: Listener,
    /// When to call `accept` next. `None` if the accept queue is known to be empty.
    pub next_accept_at: Option<Instant>,
}

impl Acceptor {
    pub fn register_all(listeners: &Listeners, registry: &Registry) -> io::Result<Vec<Self>> {
        let register_listener = |(token, listener): (usize, &Listener)| {
            sys::watch_listener(registry, &listener.socket, Token(token))?;
            Ok(Self {
                listener: listener.clone(),
                next_accept_at: None,
            })
        };
        (FIRST_ACCEPTOR_TOKEN..usize::MAX)
            .zip(listeners.iter_listeners())
            .map(register_listener)
            .collect()
    }
}

impl<H: Handler> EventLoop<H> {
    pub(super) fn accept_connections(&mut self) {
        for acceptor_index in 0..self.acceptors.len() {
            let acceptor = &self.acceptors[acceptor_index];
            if (acceptor.next_accept_at).is_some_and(|accept_at| accept_at <= self.engine.now())
                && (acceptor.listener.tls_acceptor.is_none()
                    || self.handshake_queue.len() < MAX_QUEUED_HANDSHAKES)
            {
                self.acceptors[acceptor_index].next_accept_at =
                    self.accept_from_listener(acceptor_index, MAX_ACCEPTS_PER_ITERATION);
            }
        }
    }

    /// Accepts up to `max_count` connections. Returns when to accept again, or `None` if the
    /// queue is empty.
    fn accept_from_listener(&mut self, acceptor_index: usize, max_count: usize) -> Option<Instant> {
        let now = self.engine.now();
        for _ in 0..max_count {
            // Another loop may have to do the eviction, so the connection limit may be exceeded by
            // a small, bounded number.
            if self.count_excess_connections() > MAX_ACCEPTS_PER_ITERATION {
                self.evict_excess_connections();
                return Some(now + ACCEPT_RETRY_DELAY);
            }
            match self.acceptors[acceptor_index].listener.socket.accept() {
                Ok((stream, peer)) => self.open_connection(acceptor_index, stream, peer.ip()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    let is_out_of_descriptors = Errno::from_io_error(&error) == Some(Errno::MFILE);
                    if !(is_out_of_descriptors && self.evict_longest_idle()) {
                        return Some(now + ACCEPT_RETRY_DELAY);
                    }
                }
            }
        }
        Some(now)
    }

    fn open_connection(&mut self, acceptor_index: usize, stream: TcpStream, peer: IpAddr) {
        let listener = &self.acceptors[acceptor_index].listener;
        let slot = self.connections.vacant_key();
        let mut state = self.engine.open_connection(slot, peer, listener.kind);
        state.transport = listener.transport;
        let mut connection = Connection::new(stream, state);
        if let Some(tls_acceptor) = &listener.tls_acceptor
            && let Err(error) = connection.start_tls(tls_acceptor)
        {
            return tracing::warn!(%error, "cannot start a TLS session");
        }
        self.loop_stats().accepted_count.fetch_add(1, Relaxed);
        self.loop_stats().open_count.fetch_add(1, Relaxed);
        self.connections.insert(connection);
        self.process_connection(slot);
        self.evict_excess_connections();
    }

    /// Accepts the connections that are already queued, and releases the listeners. The last loop
    /// to do so closes them.
    pub(super) fn close_acceptors(&mut self) {
        for acceptor_index in 0..self.acceptors.len() {
            self.accept_from_listener(acceptor_index, LISTEN_BACKLOG as usize);
        }
        for acceptor in self.acceptors.drain(..) {
            let mut source = SourceFd(&acceptor.listener.socket.as_raw_fd());
            if let Err(error) = self.poll.registry().deregister(&mut source) {
                tracing::warn!(%error, "cannot deregister a listener");
            }
        }
    }

    /// Assigns an idle connection to an event loop. Returns true if it was handed off to another
    /// loop.
    pub(super) fn rebalance_connection(&mut self, slot: usize) -> bool {
        let connection = &mut self.connections[slot];
        connection.is_assigned_to_loop = true;
        let other_local_count = self.shared.stats.loops[self.index].open_count.load(Relaxed) - 1;
        let least_loaded = (self.shared.stats.open_counts_by_loop().enumerate())
            .filter(|&(index, _)| index != self.index)
            .min_by_key(|&(_, open_count)| open_count);
        // With many connections, a small imbalance does not justify waking another thread.
        let Some((target_index, _)) = least_loaded
            .filter(|&(_, open_count)| open_count + open_count / 16 < other_local_count)
        else {
            return false;
        };
        self.hand_off_connection(slot, target_index)
    }

    /// Assigns a new HTTP/2 connection to the loop that has the fewest. One carries the load of many
    /// HTTP/1 connections, so they are balanced separately.
    pub(super) fn assign_http2_connection(&mut self, slot: usize) {
        let connection = &mut self.connections[slot];
        (
            connection.is_assigned_to_loop,
            connection.is_assigned_as_http2,
        ) = (true, true);
        let shared = Arc::clone(&self.shared);
        let mut counts = shared.http2_counts.lock();
        let target_index = (0..counts.len())
            .min_by_key(|&index| (counts[index], index != self.index))
            .filter(|&index| index != self.index && self.hand_off_connection(slot, index));
        counts[target_index.unwrap_or(self.index)] += 1;
        drop(counts);
        if target_index.is_none() {
            self.process_connection(slot);
        }
    }

    /// Returns false if the connection stays on this loop.
    fn hand_off_connection(&mut self, slot: usize, target_index: usize) -> bool {
        if self.stop_deadline.is_some()
            || self.connections[slot]
                .deregister_interest(self.poll.registry())
                .is_err()
        {
            return false;
        }
        self.loop_stats().open_count.fetch_sub(1, Relaxed);
        self.shared.stats.loops[target_index]
            .open_count
            .fetch_add(1, Relaxed);
        let handoff_queue = &self.shared.handoff_queues[target_index];
        handoff_queue.push(self.connections.remove(slot));
        handoff_queue.notifier.notify();
        true
    }

    pub(super) fn adopt_handoffs(&mut self) {
        let mut handoffs = VecDeque::new();
        self.shared.handoff_queues[self.index].drain_into(&mut handoffs);
        for mut connection in handoffs {
            connection.state.slot = self.connections.vacant_key();
            connection.is_queued = false;
            self.next_timeout_scan_at = self.next_timeout_scan_at.min(connection.next_deadline());
            let slot = self.connections.insert(connection);
            self.process_connection(slot);
        }
    }

    /// While the connection limit is exceeded, the most loaded loop closes its longest-idle
    /// connection.
    pub(super) fn evict_excess_connections(&mut self) {
        while self.count_excess_connections() > 0 {
            let open_counts = self.shared.stats.open_counts_by_loop().enumerate();
            let most_loaded = open_counts
                .max_by_key(|&(_, open_count)| open_count)
                .map_or(self.index, |(index, _)| index);
            if most_loaded != self.index {
                return self.shared.handoff_queues[most_loaded].notifier.notify();
            }
            if !self.evict_longest_idle() {
                return;
            }
        }
    }

    fn count_excess_connections(&self) -> usize {
        let open_count = self.shared.stats.open_connections();
        open_count.saturating_sub(self.shared.max_connections)
    }

    /// Returns false if every connection has a pending request.
    fn evict_longest_idle(&mut self) -> bool {
        loop {
            if self.eviction_candidates.is_empty() {
                self.find_eviction_candidates();
            }
            let Some((read_at, slot)) = self.eviction_candidates.pop() else {
                return false;
            };
            let state = self
                .connections
                .get(slot)
                .map(|connection| &connection.state);
            if state.is_some_and(|state| state.read_at == read_at && !state.is_busy()) {
                self.evict_connection(slot);
                return true;
            }
        }
    }

    fn find_eviction_candidates(&mut self) {
        let states = self
            .connections
            .iter()
            .map(|(_, connection)| &connection.state);
        let mut candidates: Vec<_> = (states.filter(|state| !state.is_busy()))
            .map(|state| (state.read_at, state.slot))
            .collect();
        let candidate_count = candidates.len() / EVICTION_BATCH_DIVISOR + 1;
        if candidate_count < candidates.len() {
            candidates.select_nth_unstable(candidate_count);
            candidates.truncate(candidate_count);
        }
        candidates.sort_unstable_by_key(|&candidate| Reverse(candidate));
        self.eviction_candidates.extend(candidates);
    }

    /// If unsent responses exceed their memory budget, closes the longest-stalled connections and
    /// HTTP/2 streams, so that clients that do read still get their responses.
    pub(super) fn evict_stalled_connections(&mut self) {
        if !self.shared.stats.stalled_budget.would_exceed(0) {
            return;
        }
        let mut stalled: BinaryHeap<_> = (self.connections.iter())
            .filter_map(|(slot, connection)| Some(Reverse((connection.send_deadline()?, slot))))
            .collect();
        let margin_bytes = self.shared.stats.stalled_budget.limit_bytes() / EVICTION_BATCH_DIVISOR;
        while let Some(Reverse((_, slot))) = stalled.pop() {
            let connection = &mut self.connections[slot];
            if !connection.reset_longest_stalled_stream(&mut self.engine) {
                self.evict_connection(slot);
            } else if let Some(deadline) = connection.send_deadline() {
                stalled.push(Reverse((deadline, slot)));
            }
            if !self.shared.stats.stalled_budget.would_exceed(margin_bytes) {
                break;
            }
        }
    }

    fn evict_connection(&mut self, slot: usize) {
        self.loop_stats().evicted_count.fetch_add(1, Relaxed);
        self.close_connection(slot);
    }
}
