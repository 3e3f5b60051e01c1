//! Streamed responses, such as exports.
//!
//! The request stays pending until the last chunk. The next chunk is requested only after the
//! socket has accepted the previous ones, so a slow client occupies two chunks of memory and no
//! thread. If a response cannot be completed, the connection closes without the terminating chunk,
//! so the client detects the truncation.

use std::sync::{Arc, LazyLock};

use super::Engine;
use crate::runtime::{FairPool, threads};
use crate::server::completion::CompletionSender;
use crate::server::connection_state::{ConnectionBuffers, ConnectionPhase, ResponseStream};
use crate::server::limits::CHUNK_TIMEOUT;
use crate::server::message::{BodyStream, Response};
use crate::server::message::{Persistence, Version};
use crate::server::{ConnectionState, Handler, WakeupBatch};

/// Started lazily by the first thread that returns a streamed response.
pub(in crate::server) static CHUNK_PRODUCER_POOL: LazyLock<FairPool<Arc<str>, ChunkJob>> =
    LazyLock::new(|| FairPool::start(threads::BODY_STREAM_POOL, produce_chunks));

type ChunkJob = (BodyStream, CompletionSender<Response>);

fn produce_chunks(jobs: Vec<ChunkJob>) {
    for (body_stream, sender) in jobs {
        match body_stream.next_chunk() {
            Ok(chunk) => sender.complete(
                Response::new(200).body("", chunk),
                &mut WakeupBatch::default(),
            ),
            Err(error) => tracing::warn!("a streamed response was cut short: {error}"),
        }
    }
}

impl<H: Handler> Engine<H> {
    /// Writes the head and the first chunk, or a subsequent chunk. An empty subsequent chunk ends
    /// the response.
    pub(super) fn write_stream_chunk(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        chunk: &Response,
    ) {
        let Some(pending) = &mut buffers.pending else {
            return;
        };
        let is_last = match (&mut pending.stream, chunk.body_stream()) {
            (Some(stream), _) => {
                stream.needs_next_chunk = true;
                (self.context.output).write_chunk(pending.options, chunk.body_bytes());
                chunk.body_bytes().is_empty()
            }
            (stream @ None, body_stream) => {
                // Without chunked encoding, only closing the connection can delimit the body.
                if pending.options.version == Version::Http10 {
                    pending.options.persistence = Persistence::Close;
                }
                *stream = body_stream.cloned().map(|body| ResponseStream {
                    body,
                    needs_next_chunk: true,
                });
                let options = self.resolve_response_options(state, pending.options);
                self.context.output.write_stream_head(options, chunk);
                pending.options.is_head_request
            }
        };
        pending.deadline = self.context.now + CHUNK_TIMEOUT;
        if is_last {
            self.finish_stream(state, buffers);
        }
    }

    pub(super) fn request_next_chunk(&mut self, buffers: &mut ConnectionBuffers) {
        if let Some(pending) = &mut buffers.pending
            && let Some(stream) = &mut pending.stream
            && std::mem::take(&mut stream.needs_next_chunk)
        {
            pending.deadline = self.context.now + CHUNK_TIMEOUT;
            let sender = CompletionSender {
                queue: Some(Arc::clone(&self.context.response_queue)),
                request_id: pending.request_id,
                deadline: pending.deadline,
            };
            // If the queue is full, the job is dropped, which aborts the response.
            drop(CHUNK_PRODUCER_POOL.try_submit([(
                Arc::clone(&stream.body.queue_key),
                (stream.body.clone(), sender),
            )]));
        }
    }

    pub(super) fn abort_stream(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
    ) {
        state.phase = ConnectionPhase::ServerClosing;
        self.finish_stream(state, buffers);
    }

    fn finish_stream(&mut self, state: &mut ConnectionState, buffers: &mut ConnectionBuffers) {
        if let Some(pending) = buffers.pending.take() {
            self.finish_response(
                state,
                pending.options,
                pending.source,
                200,
                pending.log_entry,
            );
            state.read_at = self.context.now;
            buffers.clear_request();
        }
    }
}
