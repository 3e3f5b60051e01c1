//! The limits of an HTTP/2 connection. Those of a request are in `message::limits`.

use std::time::Duration;

pub const MAX_CONCURRENT_STREAMS: usize = 256;
/// Streams that the client has reset and whose work is still running on another thread. At this
/// number, new streams are refused. Resets never close the connection.
pub const MAX_CANCELLED_STREAMS: usize = 1024;
/// What an unfinished stream is charged to the stream budget, for its state and small buffers.
pub const STREAM_STATE_BYTES: usize = 4 << 10;
/// This many streams of a connection are accepted even if the stream budget is exhausted.
pub const MAX_UNRESERVED_STREAMS: usize = 8;

/// The protocol's default, in both directions.
pub const MAX_FRAME_BYTES: usize = 16 << 10;
/// The protocol's default size of the dynamic table.
pub const MAX_TABLE_BYTES: usize = 4 << 10;
/// A header block over `MAX_HEAD_BYTES` is decoded and gets a 431. Over this size, encoded or
/// decoded, the connection closes.
pub const MAX_HEADER_BLOCK_BYTES: usize = 256 << 10;
/// Header blocks are decoded in batches of this many, so that their cache misses overlap.
pub const MAX_BATCH_REQUESTS: usize = 32;

/// The receive window of a stream whose body the handler has accepted.
pub const STREAM_WINDOW_BYTES: usize = 1 << 20;
pub const CONNECTION_WINDOW_BYTES: usize = 16 << 20;

/// Frames that carry no request data, such as `PING`, `SETTINGS` and empty `DATA`, that a client may
/// send per second. One more closes the connection.
pub const MAX_CONTROL_FRAMES_PER_SECOND: usize = 1000;
/// Each request allows this many more control frames, such as its `RST_STREAM`.
pub const CONTROL_FRAMES_PER_REQUEST: usize = 4;
/// This many bytes of response body allow one more control frame, for `WINDOW_UPDATE`.
pub const BODY_BYTES_PER_CONTROL_FRAME: usize = 128;

/// From the first byte of the preface, a frame or a header block to its last.
pub const FRAME_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a draining node waits before the first `GOAWAY`, so that health checks take it out of
/// rotation first. HAProxy fails a request that it has assigned to a connection and not yet sent
/// when any `GOAWAY` arrives.
pub const DRAIN_ANNOUNCEMENT_DELAY: Duration = Duration::from_secs(2);
/// How long streams are still accepted after the first `GOAWAY`, since they may be in transit.
pub const GOAWAY_DELAY: Duration = Duration::from_secs(1);
