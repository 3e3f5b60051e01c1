//! Requests, responses, and their limits and errors, in any version of HTTP (RFC 9110).

mod body_stream;
mod error;
mod known_headers;
pub mod limits;
mod request;
mod response;
mod response_head;

pub use self::body_stream::BodyStream;
pub use self::error::ProtocolError;
pub(super) use self::known_headers::{KnownHeader, KnownHeaders, eq_lowercase, is_valid_host};
pub(super) use self::request::{Framing, Headers, split_query};
pub use self::request::{Method, ParsedRequest, Request};
pub(super) use self::response::get_reason_phrase;
pub use self::response::{Problem, Response};
pub(super) use self::response_head::{
    BodyLength, HttpDateBytes, Persistence, ResponseHead, ResponseOptions, Version, format_status,
};
