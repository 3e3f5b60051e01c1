//! The HTTP server: listeners, event loops and timeouts. It calls a [`Handler`] and has no
//! knowledge of links.
//!
//! A request, from `recv` to `send`:
//!
//! 1. `EventLoop::run_iteration` calls `read_into_batch` for each ready connection.
//! 2. `Connection::read_for_batch` calls `recv`, into the batch's shared buffer.
//! 3. `process_batch` calls [`Engine::handle_input`], which parses the requests in place.
//! 4. `dispatch_request` calls [`Handler::handle_request`].
//! 5. The handler writes to the loop's output buffer through its [`RequestContext`].
//! 6. `Connection::send_or_buffer` calls `send`, and [`Engine::mark_sent`] reports the latency.
//!
//! A connection owns buffers only while a request or response is incomplete, and `memory_budget`
//! limits their total. An event loop never blocks: asynchronous results return through
//! `completion`. HTTP/1 responses are sent in request order; `engine::http2` describes HTTP/2.
//! [`Engine`] and [`ConnectionState`] do no I/O
//! and are passed the time, so they can be tested without sockets.

mod access_log;
mod client_address;
mod completion;
mod connection;
mod connection_state;
mod engine;
mod event_loop;
pub mod http1;
pub mod http2;
mod lifecycle;
mod limits;
mod listeners;
mod memory_budget;
pub mod message;
mod request_buffer;
mod request_context;
mod response_writer;
mod stats;
mod sys;
pub mod tls;
mod transport;

use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

pub use self::client_address::parse_forwarded_address;
pub use self::completion::{Completion, Responder, Resumer, WakeupBatch};
pub use self::connection_state::ConnectionState;
pub use self::request_context::{Handled, RequestContext};
pub use engine::Engine;
pub use lifecycle::Server;
pub use limits::{RESERVED_DESCRIPTORS, ServerCapacity};
pub use listeners::{ListenError, Listeners, TlsListenConfig};
pub use stats::ServerStats;

use crate::metrics::ResponseSource;
use crate::server::message::{Request, Response};

/// Handles requests for one event loop. Each loop has its own instance, and no method may block.
pub trait Handler: Send + 'static {
    /// The value that a suspended request is resumed with.
    type ResumeValue: Send + 'static;

    /// Receives the paths, without their leading slash, that are likely to be requested next. They
    /// are unvalidated hints, usable only for prefetching into the CPU cache.
    fn prefetch_paths<'a>(&mut self, _paths: impl Iterator<Item = &'a [u8]> + Clone) {}

    fn handle_request(
        &mut self,
        request: &Request,
        context: RequestContext<'_, Self::ResumeValue>,
    ) -> Handled;

    /// Returns the maximum body size in bytes, or a response that rejects the request without
    /// reading its body. Called before any `100 Continue`. For a body that is already complete,
    /// only the size applies.
    fn check_body_limit(
        &mut self,
        head: &Request,
        listener_kind: ListenerKind,
    ) -> Result<usize, Response>;

    /// May [defer](RequestContext::defer_response) the decision on a body that passed
    /// [`Self::check_body_limit`]; reading pauses meanwhile. A deferred response with status 100
    /// accepts the body, and any other status rejects it.
    fn authorize_body(
        &mut self,
        _head: &Request,
        _: RequestContext<'_, Self::ResumeValue>,
    ) -> Option<Handled> {
        None
    }

    /// Adds headers to the response to a request that is rejected before [`Self::handle_request`]:
    /// by the server, by [`Self::check_body_limit`] or by [`Self::authorize_body`].
    fn add_rejection_headers(
        &self,
        _head: &Request,
        _listener_kind: ListenerKind,
        rejection: Response,
    ) -> Response {
        rejection
    }

    /// The 503 response to send if a pending request times out or is dropped. `None` selects
    /// problem details, for API clients.
    fn build_unavailable_response(
        &self,
        _request: &Request,
        _listener_kind: ListenerKind,
    ) -> Option<&'static Response> {
        None
    }

    /// Called once per request. `latency` runs from the start of the iteration that read its last
    /// byte to the return of its `send`. Status 499 means that the connection closed first.
    fn record_response(&mut self, source: ResponseSource, status: u16, latency: Duration);

    /// Called at the end of each loop iteration, before the loop polls again.
    fn end_iteration(&mut self);

    /// Called about every 100 ms, idle or not.
    fn handle_tick(&mut self);
}

/// The listener that accepted a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    Public,
    Admin,
}

#[derive(Clone, Debug, Default)]
pub struct ServerConfig {
    /// The number of event loops; there is always at least one.
    pub loop_count: usize,
    /// Peers that are trusted to report the client's address.
    pub trusted_proxies: Vec<IpNet>,
    /// Whether trusted peers send a PROXY protocol header on the public port.
    pub proxy_protocol: bool,
    /// A file to append JSON lines to; `-` is standard output.
    pub access_log: Option<PathBuf>,
}
