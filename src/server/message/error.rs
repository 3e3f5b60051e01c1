//! Errors in receiving or parsing a request. After any of them, an HTTP/1 connection must close.

use bytesize::ByteSize;

use super::Response;
use super::limits::{
    BODY_TIMEOUT, HEAD_TIMEOUT, MAX_CHUNK_EXTRA_BYTES, MAX_HEAD_BYTES, MAX_HEADERS,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("This is not a well-formed HTTP request.")]
    Malformed,
    #[error("The request target must be a path or an http or https URL.")]
    InvalidTarget,
    #[error("The CONNECT method is not supported: this server is not a proxy.")]
    UnsupportedMethod,
    #[error("The request target is over the limit of {} KiB.", MAX_HEAD_BYTES >> 10)]
    TargetTooLong,
    #[error("The request needs exactly one valid Host header.")]
    InvalidHost,
    #[error("The body needs either one decimal Content-Length or, in HTTP/1.1, chunked encoding.")]
    InvalidFraming,
    #[error("The only supported transfer coding is chunked.")]
    UnsupportedCoding,
    #[error("The chunked encoding of the body is broken.")]
    InvalidChunk,
    #[error("The connection was closed before the end of the body.")]
    BodyTruncated,
    #[error("The only supported expectation is 100-continue.")]
    UnsupportedExpectation,
    #[error("The request head is over the limit of {} KiB.", MAX_HEAD_BYTES >> 10)]
    HeadTooLarge,
    #[error("The request is over the limit of {MAX_HEADERS} headers.")]
    TooManyHeaders,
    #[error("The request body is over the limit of {}.", ByteSize(*.limit_bytes as u64))]
    BodyTooLarge { limit_bytes: usize },
    #[error("Chunk extensions and trailers are over the limit of {} KiB.", MAX_CHUNK_EXTRA_BYTES >> 10)]
    ChunkExtrasTooLarge,
    #[error("The request head was not complete within {} s.", HEAD_TIMEOUT.as_secs())]
    HeadTimeout,
    #[error("The request body was not complete within {} s.", BODY_TIMEOUT.as_secs())]
    BodyTimeout,
}

impl ProtocolError {
    pub fn status_code(self) -> u16 {
        match self {
            Self::Malformed
            | Self::InvalidTarget
            | Self::InvalidHost
            | Self::InvalidFraming
            | Self::InvalidChunk
            | Self::BodyTruncated => 400,
            Self::HeadTimeout | Self::BodyTimeout => 408,
            Self::BodyTooLarge { .. } | Self::ChunkExtrasTooLarge => 413,
            Self::TargetTooLong => 414,
            Self::UnsupportedExpectation => 417,
            Self::HeadTooLarge | Self::TooManyHeaders => 431,
            Self::UnsupportedCoding | Self::UnsupportedMethod => 501,
        }
    }
}

impl From<ProtocolError> for Response {
    fn from(error: ProtocolError) -> Self {
        Self::problem(error.status_code(), &error.to_string())
    }
}
