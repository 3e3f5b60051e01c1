//! Input that is not one complete, valid request: PROXY headers, partial requests, chunked bodies
//! and parse errors.

use super::Engine;
use crate::metrics::ResponseSource;
use crate::server::client_address::{ProxyHeader, parse_proxy_header};
use crate::server::connection_state::{ConnectionBuffers, ConnectionPhase, PendingRequest};
use crate::server::http1;
use crate::server::limits::MAX_PROXY_HEADER_BYTES;
use crate::server::message::{ProtocolError, Request, Response};
use crate::server::request_buffer::ParseProgress;
use crate::server::request_context::HandlerOutcome;
use crate::server::{ConnectionState, Handled, Handler, RequestContext};

/// Consumes the PROXY header from `input`. Returns true once requests may follow. An invalid header
/// gets no response, as the protocol specifies.
pub(super) fn read_proxy_header(
    state: &mut ConnectionState,
    buffers: &mut ConnectionBuffers,
    input: &mut &[u8],
) -> bool {
    let previous_len = buffers.proxy_header.len();
    let new_bytes = &input[..input.len().min(MAX_PROXY_HEADER_BYTES - previous_len)];
    buffers.proxy_header.extend_from_slice(new_bytes);
    match parse_proxy_header(&buffers.proxy_header) {
        ProxyHeader::Partial => return false,
        ProxyHeader::Invalid => state.phase = ConnectionPhase::ServerClosing,
        ProxyHeader::Complete { length, source } => {
            *input = &input[length - previous_len..];
            state.peer = source.map_or(state.peer, |source| source.to_canonical());
            state.phase = ConnectionPhase::Undetected;
        }
    }
    buffers.proxy_header.clear();
    state.phase == ConnectionPhase::Undetected
}

impl<H: Handler> Engine<H> {
    /// Handles the client's half-close. Call this only when no request is pending and the backlog
    /// is empty.
    pub fn handle_eof(&mut self, state: &mut ConnectionState) {
        self.close_session(state);
        self.with_buffers(state, |engine, state, buffers| {
            if let Some(error) = buffers.request.get_eof_error() {
                engine.reject_request(state, buffers, &error.into());
            }
            state.phase = ConnectionPhase::CloseRequested;
        });
    }

    /// Appends `input` to the buffered request, and dispatches the request once it is complete.
    pub(super) fn buffer_partial_request(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        input: &mut &[u8],
    ) {
        match buffers.request.consume_input(input, self.context.now) {
            Ok(ParseProgress::Partial) => self.reserve_request_memory(state, buffers),
            Ok(ParseProgress::HeadComplete) => self.accept_request_head(state, buffers),
            Ok(ParseProgress::Complete) => {
                let body_check = (buffers
                    .request
                    .parse_request(&mut http1::new_header_slots()))
                .map(|parsed| self.check_complete_body(state, &parsed.request));
                match body_check {
                    Some(Err(error)) => self.reject_request(state, buffers, &error.into()),
                    _ => self.dispatch_buffered_request(state, buffers, None),
                }
            }
            Err(error) => self.reject_request(state, buffers, &error.into()),
        }
    }

    /// Applies the handler's body limit to a request whose body may have arrived with its head, so
    /// that the limit does not depend on read boundaries. Any other rejection is left to
    /// [`Handler::handle_request`], which keeps the connection open.
    #[inline]
    pub(super) fn check_complete_body(
        &mut self,
        state: &ConnectionState,
        request: &Request,
    ) -> Result<(), ProtocolError> {
        if !request.body.is_empty()
            && let Ok(limit_bytes) = self.handler.check_body_limit(request, state.listener_kind)
            && request.body.len() > limit_bytes
        {
            return Err(ProtocolError::BodyTooLarge { limit_bytes });
        }
        Ok(())
    }

    /// Lets the handler limit, authorize or reject the body of the buffered request.
    pub(super) fn accept_request_head(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
    ) {
        match self.check_request_body(state, buffers) {
            Ok(()) => self.reserve_request_memory(state, buffers),
            Err(rejection) => self.reject_request(state, buffers, &rejection),
        }
    }

    fn check_request_body(
        &mut self,
        state: &ConnectionState,
        buffers: &mut ConnectionBuffers,
    ) -> Result<(), Response> {
        let mut header_slots = http1::new_header_slots();
        let parsed = buffers
            .request
            .parse_request(&mut header_slots)
            .ok_or(ProtocolError::Malformed)?;
        let limit_bytes = self
            .handler
            .check_body_limit(&parsed.request, state.listener_kind)?;
        let request_context = RequestContext {
            engine: &mut self.context,
            state,
            options: parsed.options,
            body_bytes: 0,
            resume_value: None,
            deadline: None,
        };
        let authorization = self
            .handler
            .authorize_body(&parsed.request, request_context);
        let expects_continue = parsed.expects_continue;
        buffers.request.lower_body_limit(limit_bytes)?;
        if let Some(Handled(HandlerOutcome::Deferred(source, request_id, deadline))) = authorization
        {
            buffers.pending = Some(PendingRequest {
                request_id,
                deadline,
                source,
                options: buffers.request.get_rejection_options(),
                log_entry: None,
                stream: None,
                unavailable_response: None,
            });
        } else if expects_continue {
            self.context
                .output
                .write_continue(buffers.request.get_rejection_options());
        }
        Ok(())
    }

    /// Handles the deferred result of [`Handler::authorize_body`]: status 100 accepts the body, and
    /// any other rejects it.
    pub(super) fn finish_body_authorization(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        response: &Response,
    ) {
        let mut header_slots = http1::new_header_slots();
        if response.status() != 100 {
            self.reject_request(state, buffers, response);
        } else if (buffers.request.parse_request(&mut header_slots))
            .is_some_and(|parsed| parsed.expects_continue)
        {
            self.context
                .output
                .write_continue(buffers.request.get_rejection_options());
        }
    }

    /// Dispatches the request in the connection's own buffers to the handler.
    pub(super) fn dispatch_buffered_request(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        resume_value: Option<H::ResumeValue>,
    ) {
        let mut header_slots = http1::new_header_slots();
        let is_suspended =
            (buffers.request.parse_request(&mut header_slots)).is_some_and(|parsed| {
                self.dispatch_request(state, &mut buffers.pending, &parsed, resume_value)
            });
        if is_suspended {
            self.reserve_request_memory(state, buffers);
        } else {
            buffers.clear_request();
        }
    }

    /// Reserves memory for the buffered request, or responds with 503 if the budget is exceeded.
    pub(super) fn reserve_request_memory(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
    ) {
        let budget = &self.context.stats.request_budget;
        if !buffers
            .request_reservation
            .resize(budget, buffers.request.buffered_bytes())
        {
            let reason = "The server's memory limit for incomplete requests is reached.";
            if buffers.pending.is_some() {
                self.fail_pending_request(state, buffers, reason);
            } else {
                self.reject_request(state, buffers, &Response::unavailable(reason));
            }
        }
    }

    /// Responds to a request that will not be read to its end, and stops accepting requests on the
    /// connection.
    pub(super) fn reject_request(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        rejection: &Response,
    ) {
        let mut header_slots = http1::new_header_slots();
        let parsed = buffers.request.parse_request(&mut header_slots);
        let log_entry = self.create_log_entry(state, parsed.as_ref());
        let mut rejection = rejection.clone();
        if let Some(parsed) = parsed {
            rejection = (self.handler).add_rejection_headers(
                &parsed.request,
                state.listener_kind,
                rejection,
            );
        }
        let options = buffers.request.get_rejection_options();
        state.phase = ConnectionPhase::ServerClosing;
        self.context.output.write_response(options, &rejection);
        self.finish_response(
            state,
            options,
            ResponseSource::Other,
            rejection.status(),
            log_entry,
        );
        buffers.clear_request();
    }
}
