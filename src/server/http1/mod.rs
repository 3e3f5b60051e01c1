//! HTTP/1.0 and 1.1 (RFC 9112): parses requests from bytes and serializes responses.
//!
//! Nothing here does I/O or reads a clock. A request that arrived in one read is parsed in place
//! ([`parse_complete_request`]); any other is accumulated in a `RequestBuffer`. Both paths yield
//! the same request, and ambiguous framing is a [`ProtocolError`](super::message::ProtocolError).

mod body;
mod head_layout;
mod request;
mod response;

pub(super) use self::body::BodyDecoder;
pub(super) use self::head_layout::HeadLayout;
pub use self::request::{HeaderSlots, new_header_slots, parse_complete_request};
pub(super) use self::request::{parse_head, skip_line_ends};
pub(super) use self::response::{CONTINUE_RESPONSE, write_chunk, write_head};
