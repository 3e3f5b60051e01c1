//! The sans-I/O core of an event loop: parses input bytes, calls the handler, and buffers output
//! bytes.
//!
//! One engine serves many connections through one output buffer. After a call that takes a
//! [`ConnectionState`], send [`Engine::output`] and call [`Engine::mark_sent`] before processing
//! another connection, or else track which output range belongs to which connection.
//!
//! This file handles requests that arrive complete and get an immediate response. See
//! `partial_input` for incomplete requests, `pending` for asynchronous responses, and `streaming`
//! for streamed bodies. `http2` applies all of these to streams.

mod http2;
mod partial_input;
mod pending;
mod streaming;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use memchr::memmem::Finder;

pub(super) use self::http2::Http2Session;
use self::http2::RequestBatch;
pub(super) use self::streaming::CHUNK_PRODUCER_POOL;
use super::access_log::{AccessLog, AccessLogEntry};
use super::client_address::{is_trusted_proxy, resolve_client_ip};
use super::completion::{CompletionQueue, Notifier, RequestId};
use super::connection_state::{ByteQueue, ConnectionBuffers, ConnectionPhase, PendingRequest};
use super::limits::{MAX_POOLED_BUFFERS, OUTPUT_PAUSE_BYTES};
use super::request_context::{EngineContext, HandlerOutcome};
use super::response_writer::ResponseWriter;
use super::transport::Transport;
use super::{
    ConnectionState, Handler, ListenerKind, RequestContext, ServerCapacity, ServerConfig,
    ServerStats,
};
use crate::metrics::ResponseSource;
use crate::server::http1;
use crate::server::message::limits::MAX_BODY_BYTES;
use crate::server::message::{ParsedRequest, Persistence, Response, ResponseOptions};

const GET_REQUEST_PREFIX: &[u8] = b"GET /";

pub struct Engine<H: Handler> {
    handler: H,
    get_prefix_finder: Finder<'static>,
    context: EngineContext<H::ResumeValue>,
    proxy_protocol: bool,
    is_draining: bool,
    /// One entry per response in the output buffer.
    unsent_responses: Vec<UnsentResponse>,
    #[expect(
        clippy::vec_box,
        reason = "the boxes move between the pool and connections"
    )]
    buffer_pool: Vec<Box<ConnectionBuffers>>,
    completed_responses: VecDeque<(RequestId, Option<Response>)>,
    completed_resumptions: VecDeque<(RequestId, Option<H::ResumeValue>)>,
    access_log: Option<AccessLog>,
    /// Taken while in use.
    request_batch: Option<Box<RequestBatch>>,
}

struct UnsentResponse {
    source: ResponseSource,
    status: u16,
    read_at: Instant,
    log_entry: Option<Box<AccessLogEntry>>,
}

impl UnsentResponse {
    #[inline]
    fn record(
        self,
        handler: &mut impl Handler,
        access_log: &mut Option<AccessLog>,
        sent_at: Instant,
    ) {
        let latency = sent_at.saturating_duration_since(self.read_at);
        handler.record_response(self.source, self.status, latency);
        if let (Some(access_log), Some(log_entry)) = (access_log, self.log_entry) {
            access_log.record_request(*log_entry, self.status, latency);
        }
    }
}

impl<H: Handler> Engine<H> {
    /// A standalone engine, with no event loop to wake and no access log.
    pub fn new(handler: H, config: &ServerConfig) -> Self {
        let stats = ServerStats::new(1, ServerCapacity::default());
        Self::for_event_loop(handler, config, stats, &Notifier::new(None), None)
    }

    pub(super) fn for_event_loop(
        handler: H,
        config: &ServerConfig,
        stats: Arc<ServerStats>,
        notifier: &Arc<Notifier>,
        access_log: Option<AccessLog>,
    ) -> Self {
        let mut engine = Self {
            handler,
            get_prefix_finder: Finder::new(GET_REQUEST_PREFIX),
            context: EngineContext {
                output: ResponseWriter::default(),
                now: Instant::now(),
                now_ms: 0,
                trusted_proxies: config.trusted_proxies.clone(),
                response_queue: CompletionQueue::new(notifier),
                resume_queue: CompletionQueue::new(notifier),
                last_sequence: 0,
                stats,
            },
            proxy_protocol: config.proxy_protocol,
            is_draining: false,
            unsent_responses: Vec::new(),
            buffer_pool: Vec::new(),
            completed_responses: VecDeque::new(),
            completed_resumptions: VecDeque::new(),
            access_log,
            request_batch: None,
        };
        engine.set_time(Instant::now(), SystemTime::now());
        engine
    }

    pub fn handler_mut(&mut self) -> &mut H {
        &mut self.handler
    }

    /// Sets the cached time for subsequent calls. An event loop calls this once per iteration.
    pub fn set_time(&mut self, now: Instant, system_time: SystemTime) {
        let unix_time = system_time.duration_since(UNIX_EPOCH).unwrap_or_default();
        self.context.now = now;
        self.context.now_ms = unix_time.as_millis() as i64;
        self.context.output.set_date(unix_time.as_secs());
    }

    /// Creates the state of a new connection. Its completions will carry `slot`.
    pub fn open_connection(
        &self,
        slot: usize,
        peer: IpAddr,
        listener_kind: ListenerKind,
    ) -> ConnectionState {
        let peer = peer.to_canonical();
        let expects_proxy_header = self.proxy_protocol
            && listener_kind == ListenerKind::Public
            && is_trusted_proxy(&self.context.trusted_proxies, peer);
        ConnectionState {
            peer,
            listener_kind,
            transport: Transport::Plain,
            phase: if expects_proxy_header {
                ConnectionPhase::ProxyHeader
            } else {
                ConnectionPhase::Undetected
            },
            slot,
            read_at: self.context.now,
            buffers: None,
            http2: None,
        }
    }

    /// Scans `input` for likely `GET` paths, without parsing it, and passes them to the handler to
    /// prefetch.
    pub fn prefetch_paths(&mut self, input: &[u8]) {
        let paths = self.get_prefix_finder.find_iter(input).map(|start| {
            let target = &input[start + GET_REQUEST_PREFIX.len()..];
            &target[..memchr::memchr2(b' ', b'?', target).unwrap_or(0)]
        });
        self.handler.prefetch_paths(paths);
    }

    /// Handles the requests in `input`, and buffers the bytes that cannot be handled yet.
    pub fn handle_input(&mut self, state: &mut ConnectionState, mut input: &[u8]) {
        self.with_buffers(state, |engine, state, buffers| {
            if state.phase == ConnectionPhase::ProxyHeader
                && !partial_input::read_proxy_header(state, buffers, &mut input)
            {
                return;
            }
            state.read_at = engine.context.now;
            if buffers.backlog.is_empty() {
                engine.process_requests(state, buffers, &mut input);
            }
            // An HTTP/2 backlog may exceed the budget. It is at most one read, and persists only while
            // the socket is stalled, in which case the event loop can evict the connection.
            if !input.is_empty()
                && !buffers.backlog.push(input, &engine.context.stats)
                && state.http2.is_none()
            {
                buffers.backlog = ByteQueue::default();
                state.phase = ConnectionPhase::ServerClosing;
            }
        });
    }

    /// Processes buffered pipelined requests until one is pending or the output buffer is full.
    pub fn process_backlog(&mut self, state: &mut ConnectionState) {
        self.with_buffers(state, |engine, state, buffers| {
            engine.request_next_chunk(buffers);
            let mut backlog = std::mem::take(&mut buffers.backlog);
            let mut input = backlog.remaining();
            engine.process_requests(state, buffers, &mut input);
            backlog.advance(backlog.remaining().len() - input.len());
            buffers.backlog = backlog;
        });
        self.advance_ready_streams(state);
    }

    /// The response bytes written since the last call to [`mark_sent`](Self::mark_sent).
    pub fn output(&self) -> &[u8] {
        &self.context.output.bytes
    }

    /// The number of responses in the output buffer.
    pub(super) fn unsent_response_count(&self) -> usize {
        self.unsent_responses.len()
    }

    /// Clears the output buffer, and reports its responses as sent at `now`.
    pub fn mark_sent(&mut self, now: Instant) {
        self.mark_sent_in_parts([(self.unsent_response_count(), now)].into_iter());
    }

    /// Like [`Self::mark_sent`], for output split over several sends. `parts` yields the response
    /// count and the time of each send.
    pub(super) fn mark_sent_in_parts(&mut self, parts: impl Iterator<Item = (usize, Instant)>) {
        self.context.output.clear();
        let send_times = parts
            .flat_map(|(response_count, sent_at)| std::iter::repeat_n(sent_at, response_count));
        for (response, now) in self.unsent_responses.drain(..).zip(send_times) {
            response.record(&mut self.handler, &mut self.access_log, now);
        }
    }

    /// Makes every subsequent response close its connection, or in HTTP/2 start its shutdown.
    pub fn start_draining(&mut self) {
        self.is_draining = true;
    }

    pub(super) fn handle_tick(&mut self) {
        self.handler.handle_tick();
        if let Some(access_log) = &mut self.access_log {
            access_log.flush();
        }
    }

    pub(super) fn now(&self) -> Instant {
        self.context.now
    }

    pub(super) fn stats(&self) -> &ServerStats {
        &self.context.stats
    }

    /// Runs `operation` with the connection's buffers, or with pooled ones. The connection retains
    /// them only if they are non-empty afterwards.
    #[inline]
    fn with_buffers(
        &mut self,
        state: &mut ConnectionState,
        operation: impl FnOnce(&mut Self, &mut ConnectionState, &mut ConnectionBuffers),
    ) {
        let reused_buffers = state.buffers.take().or_else(|| self.buffer_pool.pop());
        let mut buffers = reused_buffers.unwrap_or_default();
        operation(self, state, &mut buffers);
        if !buffers.is_empty() {
            state.buffers = Some(buffers);
        } else if self.buffer_pool.len() < MAX_POOLED_BUFFERS {
            self.buffer_pool.push(buffers);
        }
    }

    /// Handles requests in order, and leaves in `input` those that cannot be processed yet.
    #[inline]
    fn process_requests(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        input: &mut &[u8],
    ) {
        while !input.is_empty() {
            if state.phase == ConnectionPhase::Undetected {
                self.detect_protocol(state, buffers, input);
                // The event loop may move an HTTP/2 connection before its first request.
                if state.phase == ConnectionPhase::Http2 {
                    return;
                }
            } else if state.phase == ConnectionPhase::Http2 {
                return self.process_frames(state, input);
            } else if state.phase != ConnectionPhase::Http1 {
                state.phase = ConnectionPhase::ServerClosing;
                *input = &[];
            } else if buffers.pending.is_some() || self.output().len() >= OUTPUT_PAUSE_BYTES {
                return;
            } else if buffers.request.is_empty()
                && let Some(parsed) =
                    http1::parse_complete_request(input, &mut http1::new_header_slots())
            {
                if let Err(error) = self.check_complete_body(state, &parsed.request) {
                    buffers.request.store_request(&parsed);
                    self.reject_request(state, buffers, &error.into());
                    continue;
                }
                let is_suspended =
                    self.dispatch_request(state, &mut buffers.pending, &parsed, None);
                if is_suspended {
                    buffers.request.store_request(&parsed);
                    self.reserve_request_memory(state, buffers);
                }
            } else {
                self.buffer_partial_request(state, buffers, input);
            }
        }
    }

    /// Calls the handler. Returns true if it suspended the request, whose bytes must then be
    /// retained.
    #[inline]
    fn dispatch_request(
        &mut self,
        state: &mut ConnectionState,
        pending: &mut Option<PendingRequest>,
        parsed: &ParsedRequest,
        resume_value: Option<H::ResumeValue>,
    ) -> bool {
        let (deadline, log_entry) = match pending.take() {
            Some(previous) => (Some(previous.deadline), previous.log_entry),
            None => (None, self.create_log_entry(state, Some(parsed))),
        };
        let options = parsed.options;
        let request_context = RequestContext {
            options: self.resolve_response_options(state, options),
            engine: &mut self.context,
            state,
            body_bytes: parsed.request.body.len().min(MAX_BODY_BYTES) as u32,
            resume_value,
            deadline,
        };
        let (is_suspended, source, request_id, deadline) = match self
            .handler
            .handle_request(&parsed.request, request_context)
            .0
        {
            HandlerOutcome::Responded(source, status) => {
                self.finish_response(state, options, source, status, log_entry);
                return false;
            }
            HandlerOutcome::Deferred(source, request_id, deadline) => {
                (false, source, request_id, deadline)
            }
            HandlerOutcome::Suspended(request_id, deadline) => {
                (true, ResponseSource::Other, request_id, deadline)
            }
        };
        *pending = Some(PendingRequest {
            stream: None,
            request_id,
            deadline,
            source,
            options,
            log_entry,
            unavailable_response: self
                .handler
                .build_unavailable_response(&parsed.request, state.listener_kind),
        });
        is_suspended
    }

    /// Returns the `requested` options, with `Connection: close` forced if the server is closing
    /// the connection.
    #[inline]
    fn resolve_response_options(
        &self,
        state: &ConnectionState,
        mut requested: ResponseOptions,
    ) -> ResponseOptions {
        if self.is_draining || state.phase != ConnectionPhase::Http1 {
            requested.persistence = Persistence::Close;
        }
        requested
    }

    /// Records that a response is in the output buffer, and updates the phase if it is the
    /// connection's last.
    #[inline]
    fn finish_response(
        &mut self,
        state: &mut ConnectionState,
        requested: ResponseOptions,
        source: ResponseSource,
        status: u16,
        log_entry: Option<Box<AccessLogEntry>>,
    ) {
        let read_at = state.read_at;
        self.unsent_responses.push(UnsentResponse {
            source,
            status,
            read_at,
            log_entry,
        });
        match state.phase {
            ConnectionPhase::Http1 if requested.persistence == Persistence::Close => {
                state.phase = ConnectionPhase::CloseRequested
            }
            ConnectionPhase::Http1 if self.is_draining => {
                state.phase = ConnectionPhase::ServerClosing
            }
            _ => {}
        }
    }

    #[inline]
    fn create_log_entry(
        &self,
        state: &ConnectionState,
        parsed: Option<&ParsedRequest>,
    ) -> Option<Box<AccessLogEntry>> {
        self.access_log.as_ref()?;
        let client = parsed.map_or(state.peer, |parsed| {
            resolve_client_ip(&self.context.trusted_proxies, state.peer, &parsed.request)
        });
        Some(AccessLogEntry::new(self.context.now_ms, client, parsed))
    }
}
