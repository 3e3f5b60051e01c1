//! Completes pending requests: on a result, a timeout, or connection close.

use std::time::Instant;

use super::{Engine, UnsentResponse};
use crate::server::completion::{CompletionPayload, RequestId};
use crate::server::connection_state::{ConnectionBuffers, ConnectionPhase};
use crate::server::message::Response;
use crate::server::{Completion, ConnectionState, Handler};

/// Never sent. The status reported for a request whose connection closed before its response.
const CLIENT_CLOSED_REQUEST: u16 = 499;

impl<H: Handler> Engine<H> {
    /// Drains the completion queues, for [`pop_completion`](Self::pop_completion).
    pub fn collect_completions(&mut self) {
        self.context
            .response_queue
            .drain_into(&mut self.completed_responses);
        self.context
            .resume_queue
            .drain_into(&mut self.completed_resumptions);
    }

    pub fn pop_completion(&mut self) -> Option<Completion<H::ResumeValue>> {
        self.pop_resumption().or_else(|| {
            let (request_id, response) = self.completed_responses.pop_front()?;
            let payload = response.map_or(CompletionPayload::Dropped, CompletionPayload::Response);
            Some(Completion {
                request_id,
                payload,
            })
        })
    }

    /// Like [`Self::pop_completion`], but only for suspended requests.
    fn pop_resumption(&mut self) -> Option<Completion<H::ResumeValue>> {
        let (request_id, value) = self.completed_resumptions.pop_front()?;
        let payload = value.map_or(CompletionPayload::Dropped, CompletionPayload::Resume);
        Some(Completion {
            request_id,
            payload,
        })
    }

    /// Completes the connection's pending request. Ignores a `completion` whose request id does not
    /// match.
    pub fn apply_completion(
        &mut self,
        state: &mut ConnectionState,
        completion: Completion<H::ResumeValue>,
    ) {
        if state.http2.is_some() {
            return self.apply_stream_completion(state, completion);
        }
        self.with_buffers(state, |engine, state, buffers| {
            if buffers.pending.as_ref().map(|pending| pending.request_id)
                != Some(completion.request_id)
            {
                return;
            }
            match completion.payload {
                CompletionPayload::Resume(value) => {
                    engine.dispatch_buffered_request(state, buffers, Some(value))
                }
                CompletionPayload::Response(chunk)
                    if chunk.body_stream().is_some() || buffers.get_stream().is_some() =>
                {
                    engine.write_stream_chunk(state, buffers, &chunk);
                }
                CompletionPayload::Response(response) => {
                    engine.complete_pending_request(state, buffers, &response)
                }
                CompletionPayload::Dropped => {
                    engine.fail_pending_request(
                        state,
                        buffers,
                        "The server cannot accept this request now.",
                    );
                }
            }
        });
    }

    /// If the connection's deadline has passed, responds with 503 to a pending request or 408 to an
    /// incomplete one, or closes an idle connection without a response.
    pub fn handle_timeout(&mut self, state: &mut ConnectionState) {
        if self.context.now < state.next_deadline() {
            return;
        }
        if state.http2.is_some() {
            return self.handle_session_timeout(state);
        }
        self.with_buffers(state, |engine, state, buffers| {
            if buffers.pending.is_some() {
                engine.fail_pending_request(state, buffers, "The response was not ready in time.");
            } else if let Some((_, error)) = buffers.request.get_timeout() {
                engine.reject_request(state, buffers, &error.into());
            } else {
                state.phase = ConnectionPhase::CloseRequested;
            }
        });
    }

    /// Releases a connection's state, and discards its unsent output.
    pub fn close_connection(&mut self, mut state: ConnectionState) {
        self.close_session(&mut state);
        self.abandon_pending_request(&mut state);
        if !self.output().is_empty() {
            self.mark_sent(Instant::now());
        }
    }

    /// Records a pending request as closed by the client, and returns its id.
    pub(super) fn abandon_pending_request(
        &mut self,
        state: &mut ConnectionState,
    ) -> Option<RequestId> {
        let pending = state.buffers.take()?.pending?;
        let response = UnsentResponse {
            source: pending.source,
            status: CLIENT_CLOSED_REQUEST,
            read_at: state.read_at,
            log_entry: pending.log_entry,
        };
        response.record(&mut self.handler, &mut self.access_log, Instant::now());
        Some(pending.request_id)
    }

    pub(super) fn fail_pending_request(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        reason: &str,
    ) {
        if buffers.get_stream().is_some() {
            return self.abort_stream(state, buffers);
        }
        match buffers
            .pending
            .as_ref()
            .and_then(|pending| pending.unavailable_response)
        {
            Some(unavailable_response) => {
                self.complete_pending_request(state, buffers, unavailable_response)
            }
            None => self.complete_pending_request(state, buffers, &Response::unavailable(reason)),
        }
    }

    pub(super) fn complete_pending_request(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        response: &Response,
    ) {
        if let Some(pending) = buffers.pending.take() {
            if buffers.request.get_eof_error().is_some() {
                return self.finish_body_authorization(state, buffers, response);
            }
            let options = self.resolve_response_options(state, pending.options);
            self.context.output.write_response(options, response);
            self.finish_response(
                state,
                pending.options,
                pending.source,
                response.status(),
                pending.log_entry,
            );
            buffers.clear_request();
        }
    }
}
