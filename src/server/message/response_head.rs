//! What each version of HTTP needs to serialize the head of a response.

/// The properties of a request that determine how its response is serialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResponseOptions {
    pub is_head_request: bool,
    pub persistence: Persistence,
    pub version: Version,
}

impl ResponseOptions {
    pub fn get_stream_id(&self) -> Option<u32> {
        match self.version {
            Version::Http2 { stream_id } => Some(stream_id),
            Version::Http10 | Version::Http11 => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Has no chunked encoding.
    Http10,
    Http11,
    Http2 {
        stream_id: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persistence {
    /// HTTP/1.1 and HTTP/2 are persistent by default, with no `Connection` header.
    Implicit,
    /// HTTP/1.0 is persistent only if both sides send `Connection: keep-alive`.
    KeepAlive,
    Close,
}

/// The value of a `Date` header.
pub type HttpDateBytes = [u8; "Thu, 01 Jan 1970 00:00:00 GMT".len()];

pub struct ResponseHead<'a> {
    pub status: u16,
    /// A valid header value.
    pub location: Option<&'a [u8]>,
    /// Complete CRLF-terminated lines.
    pub header_lines: &'a [u8],
    pub body_length: BodyLength,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyLength {
    /// The status allows no body.
    Absent,
    Known(usize),
    Streamed,
}

#[inline]
pub fn format_status(status: u16) -> [u8; 3] {
    [100, 10, 1].map(|divisor| b'0' + (status / divisor % 10) as u8)
}
