//! One thread's event loop: polls for events, processes each ready connection, and enforces
//! timeouts.
//!
//! A timeout costs a request only a stored timestamp. The loop tracks a lower bound on all
//! deadlines, and scans its connections only after that time. See `accept` for accepting, balancing
//! and eviction, and `handshakes` for TLS.

mod accept;
mod batch;
mod handshakes;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Token};
use parking_lot::Mutex;
use slab::Slab;

use self::batch::ConnectionBatch;
use super::completion::CompletionQueue;
use super::connection::{Connection, NextAction};
use super::limits::{
    MAX_EVENTS_PER_ITERATION, READ_BUFFER_BYTES, STOP_HANDSHAKE_TIMEOUT, STOP_IDLE_TIMEOUT,
    STOP_TIMEOUT, TICK_INTERVAL,
};
use super::stats::LoopStats;
use super::{Engine, Handler, Listeners, ServerStats};
use crate::server::message::limits::HEAD_TIMEOUT;
use accept::Acceptor;

/// A connection's token is its slot. A stale event for a slot's previous connection costs one empty
/// read.
pub const WAKER_TOKEN: Token = Token(usize::MAX);
const FIRST_ACCEPTOR_TOKEN: usize = usize::MAX - 3;

/// State shared by the event loops and their [`Server`](super::Server).
pub struct SharedLoopState {
    pub stats: Arc<ServerStats>,
    /// For each loop, the connections that other loops have handed off to it.
    pub handoff_queues: Vec<Arc<CompletionQueue<Connection>>>,
    /// For each loop, the number of its HTTP/2 connections.
    pub http2_counts: Mutex<Vec<usize>>,
    pub max_connections: usize,
    pub is_draining: AtomicBool,
    pub is_stopping: AtomicBool,
    /// The number of loops that have not begun shutdown, and so may still hand off a connection.
    pub running_loop_count: AtomicUsize,
}

impl SharedLoopState {
    pub fn wake_all_loops(&self) {
        self.handoff_queues
            .iter()
            .for_each(|queue| queue.notifier.notify());
    }
}

pub struct EventLoop<H: Handler> {
    index: usize,
    shared: Arc<SharedLoopState>,
    poll: Poll,
    engine: Engine<H>,
    read_buffer: Box<[u8]>,
    batch: ConnectionBatch,
    acceptors: Vec<Acceptor>,
    connections: Slab<Connection>,
    /// Connections whose time slice ended with work remaining, which raises no new edge-triggered
    /// event.
    ready_queue: VecDeque<usize>,
    handshake_queue: VecDeque<usize>,
    /// The next connections to evict at the connection limit, longest idle last.
    eviction_candidates: Vec<(Instant, usize)>,
    next_tick_at: Instant,
    /// A lower bound on the deadlines of all connections.
    next_timeout_scan_at: Instant,
    stop_deadline: Option<Instant>,
}

impl<H: Handler> EventLoop<H> {
    pub fn new(
        index: usize,
        shared: Arc<SharedLoopState>,
        poll: Poll,
        engine: Engine<H>,
        listeners: &Listeners,
    ) -> io::Result<Self> {
        Ok(Self {
            index,
            shared,
            acceptors: Acceptor::register_all(listeners, poll.registry())?,
            poll,
            read_buffer: vec![0; READ_BUFFER_BYTES].into(),
            batch: ConnectionBatch::new(),
            connections: Slab::new(),
            ready_queue: VecDeque::new(),
            handshake_queue: VecDeque::new(),
            eviction_candidates: Vec::new(),
            next_tick_at: engine.now() + TICK_INTERVAL,
            next_timeout_scan_at: engine.now(),
            stop_deadline: None,
            engine,
        })
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(MAX_EVENTS_PER_ITERATION);
        while !self.has_stopped() {
            match self
                .poll
                .poll(&mut events, Some(self.compute_poll_timeout()))
            {
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    panic!("cannot poll: {error}")
                }
                _ => self.run_iteration(&events),
            }
        }
        while let Some((slot, _)) = self.connections.iter().next_back() {
            self.close_connection(slot);
        }
        self.engine.handle_tick();
    }

    /// How long `poll` may block.
    fn compute_poll_timeout(&self) -> Duration {
        if !self.ready_queue.is_empty() || !self.handshake_queue.is_empty() {
            return Duration::ZERO;
        }
        let wake_at = (self
            .acceptors
            .iter()
            .filter_map(|acceptor| acceptor.next_accept_at))
        .fold(self.next_tick_at, Instant::min);
        wake_at.saturating_duration_since(self.engine.now())
    }

    fn run_iteration(&mut self, events: &Events) {
        let now = Instant::now();
        self.engine.set_time(now, crate::model::get_time_at(now));
        if self.shared.is_draining.load(Relaxed) {
            self.engine.start_draining();
        }
        let queued_count = self.ready_queue.len();
        for event in events {
            match event.token() {
                WAKER_TOKEN => {
                    self.process_batch();
                    self.handle_wakeup();
                }
                Token(token @ FIRST_ACCEPTOR_TOKEN..) => {
                    if let Some(acceptor) = self.acceptors.get_mut(token - FIRST_ACCEPTOR_TOKEN) {
                        acceptor.next_accept_at = Some(now);
                    }
                }
                Token(slot) => {
                    if let Some(connection) = self.connections.get_mut(slot) {
                        connection.update_readiness(event);
                        self.read_into_batch(slot);
                    }
                }
            }
        }
        self.process_batch();
        self.process_ready_queue(queued_count);
        self.accept_connections();
        self.process_handshakes();
        if now >= self.next_tick_at {
            self.next_tick_at = now + TICK_INTERVAL;
            self.scan_timeouts(now);
            self.engine.handle_tick();
        }
        self.engine.handler_mut().end_iteration();
    }

    #[inline]
    fn process_connection(&mut self, slot: usize) {
        match self.connections[slot].is_handshaking() {
            true => self.queue_handshake(slot),
            false => self.run_time_slice(slot),
        }
    }

    fn run_time_slice(&mut self, slot: usize) {
        let connection = &mut self.connections[slot];
        match connection.process_io(&mut self.engine, &mut self.read_buffer) {
            Ok(NextAction::Wait) => {}
            Ok(NextAction::Reschedule) if connection.is_queued => {}
            Ok(NextAction::Reschedule) => {
                connection.is_queued = true;
                self.ready_queue.push_back(slot);
            }
            Ok(NextAction::AssignToLoop) => return self.assign_http2_connection(slot),
            Ok(NextAction::Close) | Err(_) => return self.close_connection(slot),
        }
        if !connection.is_idle() {
            self.next_timeout_scan_at = self.next_timeout_scan_at.min(connection.next_deadline());
        } else if !connection.is_assigned_to_loop && self.rebalance_connection(slot) {
            return;
        }
        let connection = &mut self.connections[slot];
        if connection.register_interest(self.poll.registry()).is_err() {
            self.close_connection(slot);
        } else if connection.send_deadline().is_some() {
            self.evict_stalled_connections();
        }
    }

    fn process_ready_queue(&mut self, queued_count: usize) {
        for _ in 0..queued_count {
            if let Some(slot) = self.ready_queue.pop_front()
                && let Some(connection) = self.connections.get_mut(slot)
                && std::mem::take(&mut connection.is_queued)
            {
                self.process_connection(slot);
            }
        }
    }

    /// Handles notifications from other threads: completions, handed-off connections, and the
    /// shutdown request.
    fn handle_wakeup(&mut self) {
        self.shared.handoff_queues[self.index].notifier.reset();
        self.engine.collect_completions();
        while let Some(completion) = self.engine.pop_completion() {
            self.complete_into_batch(completion);
        }
        self.finish_batch();
        self.adopt_handoffs();
        self.evict_excess_connections();
        if self.stop_deadline.is_none() && self.shared.is_stopping.load(SeqCst) {
            self.begin_shutdown();
        }
    }

    fn scan_timeouts(&mut self, now: Instant) {
        let is_stopping = self.stop_deadline.is_some();
        if now < self.next_timeout_scan_at && !is_stopping {
            return;
        }
        // A connection that is accepted or becomes idle from now on has at least this timeout.
        self.next_timeout_scan_at = now + HEAD_TIMEOUT;
        for slot in 0..self.connections.capacity() {
            if is_stopping
                && let Some(connection) = self.connections.get_mut(slot)
                && connection.state.http2.is_some()
            {
                self.engine.announce_stop(&mut connection.state);
                self.process_connection(slot);
            }
            let Some(connection) = self.connections.get_mut(slot) else {
                continue;
            };
            let deadline = connection.next_deadline();
            let idle_time = now - connection.state.read_at;
            if is_stopping
                && ((connection.is_idle() && idle_time >= STOP_IDLE_TIMEOUT)
                    || (connection.is_handshaking() && idle_time >= STOP_HANDSHAKE_TIMEOUT))
            {
                self.close_connection(slot);
            } else if now < deadline {
                self.next_timeout_scan_at = self.next_timeout_scan_at.min(deadline);
            } else if connection.socket_deadline().is_some() {
                self.close_connection(slot);
            } else {
                self.engine.handle_timeout(&mut connection.state);
                self.process_connection(slot);
            }
        }
    }

    fn close_connection(&mut self, slot: usize) {
        self.loop_stats().open_count.fetch_sub(1, Relaxed);
        let connection = self.connections.remove(slot);
        if connection.is_assigned_as_http2 {
            self.shared.http2_counts.lock()[self.index] -= 1;
        }
        self.engine.close_connection(connection.state);
    }

    fn begin_shutdown(&mut self) {
        self.stop_deadline = Some(self.engine.now() + STOP_TIMEOUT);
        self.engine.start_draining();
        self.close_acceptors();
        if self.shared.running_loop_count.fetch_sub(1, SeqCst) == 1 {
            self.shared.wake_all_loops();
        }
    }

    fn has_stopped(&self) -> bool {
        self.stop_deadline.is_some_and(|deadline| {
            let is_drained = self.shared.running_loop_count.load(SeqCst) == 0
                && self.loop_stats().open_count.load(SeqCst) == 0;
            is_drained || self.engine.now() >= deadline
        })
    }

    fn loop_stats(&self) -> &LoopStats {
        &self.shared.stats.loops[self.index]
    }
}
