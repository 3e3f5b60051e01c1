//! Size limits and timeouts for a request. The messages of [`ProtocolError`](super::ProtocolError)
//! quote them.

use std::time::Duration;

/// The request line and the headers together.
pub const MAX_HEAD_BYTES: usize = 64 << 10;
pub const MAX_HEADERS: usize = 128;
/// An ordinary body after de-chunking.
pub const MAX_BODY_BYTES: usize = 8 << 20;
/// The body of an upload: a request for which the handler allows more than [`MAX_BODY_BYTES`].
pub const MAX_UPLOAD_BYTES: usize = 256 << 20;
/// All chunk extensions and trailers of one body, which are read and discarded.
pub const MAX_CHUNK_EXTRA_BYTES: usize = 64 << 10;

/// From the first byte of a head to its last.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// From the end of a head to the end of its body.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// Replaces [`BODY_TIMEOUT`] for an upload.
pub const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);
/// Longer than any cloud load balancer's, so that the balancer always closes first.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
