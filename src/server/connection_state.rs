//! Per-connection state between reads. An idle connection owns no buffers.

use std::net::IpAddr;
use std::time::Instant;

use super::access_log::AccessLogEntry;
use super::completion::RequestId;
use super::engine::Http2Session;
use super::memory_budget::Reservation;
use super::request_buffer::RequestBuffer;
use super::transport::Transport;
use super::{ListenerKind, ServerStats};
use crate::metrics::ResponseSource;
use crate::server::message::ResponseOptions;
use crate::server::message::limits::{HEAD_TIMEOUT, IDLE_TIMEOUT};
use crate::server::message::{BodyStream, Response};

/// A connection's state, without its socket. An [`Engine`](super::Engine) creates and advances it.
pub struct ConnectionState {
    /// The socket's peer address, or the source address from its PROXY header.
    pub(super) peer: IpAddr,
    pub(super) listener_kind: ListenerKind,
    pub(super) transport: Transport,
    pub(super) phase: ConnectionPhase,
    /// The connection's index in its event loop's slab.
    pub(super) slot: usize,
    /// The start of the loop iteration that last read from the socket. Nothing is read while a
    /// request is pending or others are queued behind it, so this is also when their last bytes
    /// arrived.
    pub(super) read_at: Instant,
    pub(super) buffers: Option<Box<ConnectionBuffers>>,
    pub(super) http2: Option<Box<Http2Session>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ConnectionPhase {
    /// A PROXY header must come first.
    ProxyHeader,
    /// The first bytes will select the protocol.
    Undetected,
    Http1,
    Http2,
    /// The client will send no more requests.
    CloseRequested,
    /// The server accepts no more requests, but the client may still be sending.
    ServerClosing,
}

/// A connection's incomplete input and pending request. Returned to the engine's pool when empty.
#[derive(Default)]
pub(super) struct ConnectionBuffers {
    pub proxy_header: Vec<u8>,
    pub request: RequestBuffer,
    pub request_reservation: Reservation,
    pub pending: Option<PendingRequest>,
    /// Pipelined requests that have been read but not yet processed.
    pub backlog: ByteQueue,
}

impl ConnectionBuffers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pending.is_none()
            && self.request.is_empty()
            && self.backlog.is_empty()
            && self.proxy_header.is_empty()
    }

    pub fn get_stream(&self) -> Option<&ResponseStream> {
        self.pending.as_ref()?.stream.as_ref()
    }

    fn needs_next_chunk(&self) -> bool {
        self.get_stream()
            .is_some_and(|stream| stream.needs_next_chunk)
    }

    pub fn clear_request(&mut self) {
        self.request.clear();
        self.request_reservation = Reservation::default();
    }
}

/// A request that was deferred or suspended.
pub(super) struct PendingRequest {
    pub request_id: RequestId,
    pub deadline: Instant,
    pub source: ResponseSource,
    pub options: ResponseOptions,
    pub log_entry: Option<Box<AccessLogEntry>>,
    pub stream: Option<ResponseStream>,
    pub unavailable_response: Option<&'static Response>,
}

/// A streamed response whose head has been written.
pub(super) struct ResponseStream {
    pub body: BodyStream,
    /// Whether the next chunk has yet to be requested.
    pub needs_next_chunk: bool,
}

/// A FIFO byte buffer and its memory reservation.
#[derive(Default)]
pub(super) struct ByteQueue {
    bytes: Vec<u8>,
    consumed_bytes: usize,
    reservation: Reservation,
}

impl ByteQueue {
    /// Returns false if the memory budget is now exceeded.
    pub fn push(&mut self, bytes: &[u8], stats: &ServerStats) -> bool {
        self.bytes.extend_from_slice(bytes);
        self.reservation
            .resize(&stats.stalled_budget, self.bytes.len())
    }

    pub fn remaining(&self) -> &[u8] {
        &self.bytes[self.consumed_bytes..]
    }

    pub fn advance(&mut self, byte_count: usize) {
        self.consumed_bytes += byte_count;
        if self.consumed_bytes == self.bytes.len() {
            *self = Self::default();
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }
}

impl ConnectionState {
    /// The state of one request on this HTTP/2 connection.
    #[inline]
    pub(super) fn create_exchange(&self) -> Self {
        Self {
            phase: ConnectionPhase::Http1,
            buffers: None,
            http2: None,
            ..*self
        }
    }

    /// Whether the connection is between requests, with no buffered input.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.buffers.is_none() && self.http2.as_ref().is_none_or(|session| session.is_idle())
    }

    /// Whether closing the connection would lose a response that another thread is producing.
    pub(super) fn is_busy(&self) -> bool {
        self.has_pending_request()
            || (self.http2.as_ref()).is_some_and(|session| session.has_pending_request())
    }

    /// Whether the handler has accepted the request's head, and the request is not yet dispatched.
    pub(super) fn is_receiving_body(&self) -> bool {
        (self.buffers.as_ref()).is_some_and(|buffers| {
            buffers.pending.is_none() && buffers.request.get_eof_error().is_some()
        })
    }

    /// Whether a request is waiting for a result from another thread, which pauses reading. HTTP/2
    /// streams never do.
    #[inline]
    pub fn has_pending_request(&self) -> bool {
        self.buffers
            .as_ref()
            .is_some_and(|buffers| buffers.pending.is_some() && !buffers.needs_next_chunk())
    }

    /// Whether [`Engine::process_backlog`](super::Engine::process_backlog) has work: buffered
    /// requests to handle, or more of a response to request or send.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.buffers
            .as_ref()
            .is_some_and(|buffers| !buffers.backlog.is_empty() || buffers.needs_next_chunk())
            || (self.http2.as_ref()).is_some_and(|session| session.has_ready_streams)
    }

    /// Whether the last response has been written, so that the connection closes once it is sent.
    #[inline]
    pub fn is_finished(&self) -> bool {
        matches!(
            self.phase,
            ConnectionPhase::CloseRequested | ConnectionPhase::ServerClosing
        ) && self
            .buffers
            .as_ref()
            .is_none_or(|buffers| buffers.pending.is_none())
    }

    /// When to call [`Engine::handle_timeout`](super::Engine::handle_timeout).
    pub fn next_deadline(&self) -> Instant {
        if let Some(session) = &self.http2 {
            return session.next_deadline(self.read_at);
        }
        let request_deadline = self
            .buffers
            .as_ref()
            .and_then(|buffers| match &buffers.pending {
                Some(pending) => Some(pending.deadline),
                None => buffers.request.get_timeout().map(|(deadline, _)| deadline),
            });
        request_deadline.unwrap_or_else(|| match self.phase {
            ConnectionPhase::ProxyHeader => self.read_at + HEAD_TIMEOUT,
            _ => self.read_at + IDLE_TIMEOUT,
        })
    }
}
