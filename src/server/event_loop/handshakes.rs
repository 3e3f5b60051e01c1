//! Schedules TLS handshakes, which cost as much as dozens of requests each.
//!
//! They wait in a queue that is processed after the established connections, for a limited time
//! per iteration, so a flood of handshakes cannot starve those. While the queue is full, new TLS
//! connections wait in the kernel's listen backlog.

use std::time::Instant;

use super::EventLoop;
use crate::server::Handler;
use crate::server::limits::MIN_HANDSHAKE_TIME_SLICE;

impl<H: Handler> EventLoop<H> {
    pub(super) fn queue_handshake(&mut self, slot: usize) {
        if !std::mem::replace(&mut self.connections[slot].is_queued, true) {
            self.handshake_queue.push_back(slot);
        }
    }

    /// Spends at most as long as the rest of the iteration took, so neither side starves.
    pub(super) fn process_handshakes(&mut self) {
        if self.handshake_queue.is_empty() {
            return;
        }
        let started_at = Instant::now();
        let time_slice = (started_at - self.engine.now()).max(MIN_HANDSHAKE_TIME_SLICE);
        while let Some(slot) = self.handshake_queue.pop_front() {
            if let Some(connection) = self.connections.get_mut(slot)
                && std::mem::take(&mut connection.is_queued)
            {
                self.run_time_slice(slot);
                if started_at.elapsed() >= time_slice {
                    return;
                }
            }
        }
    }
}
