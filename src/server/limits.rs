//! The server's limits on memory, file descriptors and time. Per-request limits are in
//! `message::limits` and `http2::limits`.

use std::time::Duration;

use super::sys;

pub const READ_BUFFER_BYTES: usize = 64 << 10;
/// Processing of pipelined requests pauses while the output buffer contains this many bytes.
pub const OUTPUT_PAUSE_BYTES: usize = 64 << 10;
/// Buffers up to this size bypass the memory budget, so typical requests succeed when it is
/// exhausted.
pub const MAX_UNRESERVED_BYTES: usize = 2 << 10;
/// The size of each event loop's pool of connection buffers.
pub const MAX_POOLED_BUFFERS: usize = 1024;
/// Limits what the kernel buffers for a client that is not reading; the default would be megabytes.
#[cfg(target_os = "linux")]
pub const TCP_NOTSENT_LOWAT_BYTES: u32 = 128 << 10;
pub const MAX_PROXY_HEADER_BYTES: usize = 2 << 10;
/// An incomplete TLS record or handshake message. A record has at most about 18 KiB.
pub const MAX_PARTIAL_TLS_BYTES: usize = 32 << 10;
/// An event loop accepts no TLS connection while this many wait for their next handshake step.
pub const MAX_QUEUED_HANDSHAKES: usize = 64;

/// The kernel lowers this to its own limit.
pub const LISTEN_BACKLOG: i32 = 65_535;
pub const MAX_EVENTS_PER_ITERATION: usize = 1024;
pub const MAX_ACCEPTS_PER_ITERATION: usize = 32;
/// Reads on one connection before it yields to the others.
pub const MAX_READS_PER_TIME_SLICE: usize = 4;
/// A batch is processed once it has this many connections, or `MAX_BATCH_BYTES` of input. Its first
/// request waits while the others are read and handled, about a microsecond each.
pub const MAX_BATCH_CONNECTIONS: usize = 32;
pub const MAX_BATCH_BYTES: usize = 32 << 10;
/// File descriptors reserved for stores, files, the event loops and outbound requests. At most half
/// of the limit is reserved.
pub const RESERVED_DESCRIPTORS: usize = 1024;

/// The interval between calls to `Handler::handle_tick` and between timeout checks.
pub const TICK_INTERVAL: Duration = Duration::from_millis(100);
/// The delay before accepting again after hitting the connection or descriptor limit.
pub const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(5);
/// From accepting a TLS connection to the end of its handshake.
pub const HANDSHAKE_TIMEOUT: Duration = super::message::limits::HEAD_TIMEOUT;
/// The time that each loop iteration may always spend on TLS handshakes.
pub const MIN_HANDSHAKE_TIME_SLICE: Duration = Duration::from_micros(500);
/// How long a client may go without reading any of its response.
pub const SEND_TIMEOUT: Duration = Duration::from_secs(60);
/// How long producing the next chunk of a streamed response may take.
pub const CHUNK_TIMEOUT: Duration = Duration::from_secs(60);
/// How long input is discarded before closing, so that a TCP reset does not discard the last
/// response.
pub const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// During shutdown, how long an idle connection stays open in case a request is in transit.
pub const STOP_IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// Replaces `HANDSHAKE_TIMEOUT` during shutdown.
pub const STOP_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long shutdown waits for in-flight requests.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub const LOG_BATCH_ENTRIES: usize = 256;
/// A longer path, host or user agent is truncated in the access log.
pub const MAX_LOG_FIELD_BYTES: usize = 1 << 10;
/// How long shutdown waits for a blocked access log.
pub const LOG_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Resource limits shared by all event loops.
#[derive(Clone, Copy, Debug)]
pub struct ServerCapacity {
    /// Above this, the longest-idle connections are closed.
    pub max_connections: usize,
    /// Memory for incomplete, suspended and deferred requests. Above this, large requests get a
    /// 503.
    pub max_request_bytes: usize,
    /// Memory for unsent responses and for pipelined requests queued behind a response. Above this,
    /// the longest-stalled connections are closed.
    pub max_stalled_bytes: usize,
}

impl Default for ServerCapacity {
    fn default() -> Self {
        let descriptor_limit = sys::get_descriptor_limit();
        Self {
            max_connections: descriptor_limit - RESERVED_DESCRIPTORS.min(descriptor_limit / 2),
            max_request_bytes: 128 << 20,
            max_stalled_bytes: 64 << 20,
        }
    }
}
