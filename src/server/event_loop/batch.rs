//! Processes ready connections in batches, one phase at a time: read, handle, send, update state.
//!
//! The handler's cache misses thus overlap across requests, and no `send` between two requests
//! evicts its code from the CPU caches. A slot must not be reused while it is in the batch, so the
//! batch is processed before any connection is accepted or adopted.

use std::ops::Range;
use std::time::Instant;

use super::EventLoop;
use crate::server::limits::{
    MAX_BATCH_BYTES, MAX_BATCH_CONNECTIONS, OUTPUT_PAUSE_BYTES, READ_BUFFER_BYTES,
};
use crate::server::{Completion, Engine, Handler};

pub struct ConnectionBatch {
    input: Box<[u8]>,
    entries: Vec<BatchEntry>,
}

struct BatchEntry {
    slot: usize,
    input_range: Range<usize>,
    /// This connection's range in the engine's output buffer, which contains `response_count`
    /// responses.
    output_range: Range<usize>,
    response_count: usize,
    sent_at: Instant,
    has_failed: bool,
}

impl BatchEntry {
    fn new(slot: usize, input_range: Range<usize>, now: Instant) -> Self {
        Self {
            slot,
            input_range,
            output_range: 0..0,
            response_count: 0,
            sent_at: now,
            has_failed: false,
        }
    }

    /// Runs `operation`, and adds the responses that it writes to this entry's, which must be the last in the output.
    #[inline]
    fn record_output<H: Handler>(
        &mut self,
        engine: &mut Engine<H>,
        operation: impl FnOnce(&mut Engine<H>),
    ) {
        let (output_start, previous_response_count) =
            (engine.output().len(), engine.unsent_response_count());
        operation(engine);
        self.output_range = output_start - self.output_range.len()..engine.output().len();
        self.response_count += engine.unsent_response_count() - previous_response_count;
    }
}

impl ConnectionBatch {
    pub fn new() -> Self {
        Self {
            input: vec![0; MAX_BATCH_BYTES + READ_BUFFER_BYTES].into(),
            entries: Vec::with_capacity(MAX_BATCH_CONNECTIONS),
        }
    }

    fn input_len(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.input_range.end)
    }
}

impl<H: Handler> EventLoop<H> {
    /// Reads from the connection at `slot` and adds it to the batch. If no new request bytes were
    /// read, processes it immediately instead.
    pub(super) fn read_into_batch(&mut self, slot: usize) {
        let start = self.batch.input_len();
        let read_buffer = &mut self.batch.input[start..][..READ_BUFFER_BYTES];
        let end = start + self.connections[slot].read_for_batch(read_buffer, self.engine.stats());
        if end == start {
            return self.process_connection(slot);
        }
        let entry = BatchEntry::new(slot, start..end, self.engine.now());
        self.batch.entries.push(entry);
        if end >= MAX_BATCH_BYTES || self.batch.entries.len() == MAX_BATCH_CONNECTIONS {
            self.process_batch();
        }
    }

    /// Completes a pending request, and adds its response to the batch. Call [`Self::finish_batch`]
    /// before anything else uses the batch or the engine's output.
    pub(super) fn complete_into_batch(&mut self, completion: Completion<H::ResumeValue>) {
        let (slot, engine) = (completion.slot(), &mut self.engine);
        let Some(connection) = self.connections.get_mut(slot) else {
            return;
        };
        // Consecutive responses on one HTTP/2 connection share a `send`.
        let previous_entry = self.batch.entries.pop_if(|entry| entry.slot == slot);
        let mut entry = previous_entry.unwrap_or_else(|| BatchEntry::new(slot, 0..0, engine.now()));
        entry.record_output(engine, |engine| {
            engine.apply_completion(&mut connection.state, completion)
        });
        self.batch.entries.push(entry);
        if self.batch.entries.len() == MAX_BATCH_CONNECTIONS
            || engine.output().len() >= OUTPUT_PAUSE_BYTES
        {
            self.finish_batch();
        }
    }

    pub(super) fn process_batch(&mut self) {
        self.handle_batch();
        self.finish_batch();
    }

    pub(super) fn finish_batch(&mut self) {
        self.send_batch();
        while let Some(entry) = self.batch.entries.pop() {
            match self.connections.contains(entry.slot) {
                true if entry.has_failed => self.close_connection(entry.slot),
                true => self.process_connection(entry.slot),
                false => {}
            }
        }
    }

    fn handle_batch(&mut self) {
        let (engine, connections) = (&mut self.engine, &mut self.connections);
        engine.prefetch_paths(&self.batch.input[..self.batch.input_len()]);
        let ConnectionBatch { input, entries } = &mut self.batch;
        // Processing one connection may have evicted others.
        entries.retain(|entry| connections.contains(entry.slot));
        for entry in &mut *entries {
            let (state, input) = (
                &mut connections[entry.slot].state,
                &input[entry.input_range.clone()],
            );
            entry.record_output(engine, |engine| engine.handle_input(state, input));
        }
    }

    fn send_batch(&mut self) {
        let (engine, connections) = (&mut self.engine, &mut self.connections);
        let entries = &mut self.batch.entries;
        for entry in entries
            .iter_mut()
            .filter(|entry| !entry.output_range.is_empty())
        {
            let output = &engine.output()[entry.output_range.clone()];
            entry.has_failed = connections[entry.slot]
                .send_or_buffer(output, engine)
                .is_err();
            entry.sent_at = Instant::now();
        }
        engine.mark_sent_in_parts(
            entries
                .iter()
                .map(|entry| (entry.response_count, entry.sent_at)),
        );
    }
}
