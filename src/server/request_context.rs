//! The handler's per-request context. The handler consumes it by writing a redirect or a response,
//! deferring the response, or suspending the request.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::client_address::{is_trusted_proxy, resolve_client_ip};
use super::completion::{CompletionSender, RequestId, ResultQueue};
use super::memory_budget::Reservation;
use super::response_writer::ResponseWriter;
use super::{ConnectionState, ListenerKind, Responder, Resumer, ServerStats};
use crate::metrics::ResponseSource;
use crate::server::message::ResponseOptions;
use crate::server::message::{Request, Response};

/// The engine state that every [`RequestContext`] borrows.
pub(super) struct EngineContext<ResumeValue> {
    pub output: ResponseWriter,
    /// The start time of the current loop iteration.
    pub now: Instant,
    pub now_ms: i64,
    pub trusted_proxies: Vec<IpNet>,
    pub response_queue: Arc<ResultQueue<Response>>,
    pub resume_queue: Arc<ResultQueue<ResumeValue>>,
    pub last_sequence: u64,
    pub stats: Arc<ServerStats>,
}

pub struct RequestContext<'a, ResumeValue> {
    pub(super) engine: &'a mut EngineContext<ResumeValue>,
    pub(super) state: &'a ConnectionState,
    pub(super) options: ResponseOptions,
    pub(super) body_bytes: u32,
    pub(super) resume_value: Option<ResumeValue>,
    /// Set once the request has been suspended.
    pub(super) deadline: Option<Instant>,
}

/// Proof that a response was written, or that the request was deferred or suspended.
#[must_use]
pub struct Handled(pub(super) HandlerOutcome);

pub(super) enum HandlerOutcome {
    Responded(ResponseSource, u16),
    Deferred(ResponseSource, RequestId, Instant),
    Suspended(RequestId, Instant),
}

impl<ResumeValue> RequestContext<'_, ResumeValue> {
    pub fn listener_kind(&self) -> ListenerKind {
        self.state.listener_kind
    }

    /// Unix time in milliseconds, as of the start of the current loop iteration.
    pub fn now_ms(&self) -> i64 {
        self.engine.now_ms
    }

    /// The first address, from the peer backwards through `X-Forwarded-For`, that is not a trusted
    /// proxy.
    pub fn client_ip(&self, request: &Request) -> IpAddr {
        resolve_client_ip(&self.engine.trusted_proxies, self.state.peer, request)
    }

    /// Whether the peer is a trusted proxy, whose headers about the client are honored.
    pub fn is_from_trusted_proxy(&self) -> bool {
        is_trusted_proxy(&self.engine.trusted_proxies, self.state.peer)
    }

    /// Takes the value that this request was resumed with, if any.
    pub fn take_resume_value(&mut self) -> Option<ResumeValue> {
        self.resume_value.take()
    }

    /// The fast path. `location` must be a valid header value, and `headers` complete
    /// CRLF-terminated lines.
    #[inline]
    pub fn write_redirect(
        self,
        source: ResponseSource,
        status: u16,
        location: &[u8],
        headers: &[u8],
    ) -> Handled {
        self.engine
            .output
            .write_redirect(self.options, status, location, headers);
        Handled(HandlerOutcome::Responded(source, status))
    }

    /// Tells the reverse proxy to serve `path` instead (`X-Accel-Redirect`). `path` must be a valid
    /// header value.
    pub fn write_internal_redirect(self, source: ResponseSource, path: &[u8]) -> Handled {
        self.engine
            .output
            .write_internal_redirect(self.options, path);
        Handled(HandlerOutcome::Responded(source, 200))
    }

    pub fn write_response(self, source: ResponseSource, response: &Response) -> Handled {
        self.engine.output.write_response(self.options, response);
        Handled(HandlerOutcome::Responded(source, response.status()))
    }

    /// Lets another thread respond within `timeout`. The handler must copy the request data that it
    /// needs.
    pub fn defer_response(
        mut self,
        source: ResponseSource,
        timeout: Duration,
    ) -> (Responder, Handled) {
        let sender =
            self.create_completion_sender(Arc::clone(&self.engine.response_queue), timeout);
        let outcome = HandlerOutcome::Deferred(source, sender.request_id, sender.deadline);
        // The body is already in memory, so exceeding the budget only rejects later requests.
        let mut body_reservation = Reservation::default();
        body_reservation.resize(&self.engine.stats.request_budget, self.body_bytes as usize);
        (
            Responder {
                body_reservation,
                sender,
            },
            Handled(outcome),
        )
    }

    /// Retains the request, to be dispatched again when it is resumed. Suspending it again keeps
    /// the first deadline.
    pub fn suspend_request(mut self, timeout: Duration) -> (Resumer<ResumeValue>, Handled) {
        let sender = self.create_completion_sender(Arc::clone(&self.engine.resume_queue), timeout);
        let outcome = HandlerOutcome::Suspended(sender.request_id, sender.deadline);
        (Resumer(sender), Handled(outcome))
    }

    fn create_completion_sender<T>(
        &mut self,
        queue: Arc<ResultQueue<T>>,
        timeout: Duration,
    ) -> CompletionSender<T> {
        self.engine.last_sequence += 1;
        CompletionSender {
            queue: Some(queue),
            request_id: RequestId {
                slot: self.state.slot,
                stream_id: self.options.get_stream_id(),
                sequence: self.engine.last_sequence,
            },
            deadline: self.deadline.unwrap_or_else(|| self.engine.now + timeout),
        }
    }
}
