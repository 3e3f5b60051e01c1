//! Serializes response heads and chunks.

use crate::server::message::{
    BodyLength, HttpDateBytes, Persistence, ResponseHead, ResponseOptions, Version, format_status,
    get_reason_phrase,
};

/// The interim response to `Expect: 100-continue`.
pub const CONTINUE_RESPONSE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

#[inline(always)]
pub fn write_head(
    output: &mut Vec<u8>,
    options: ResponseOptions,
    date: &HttpDateBytes,
    head: &ResponseHead,
) {
    output.extend_from_slice(b"HTTP/1.1 ");
    output.extend_from_slice(&format_status(head.status));
    output.push(b' ');
    output.extend_from_slice(get_reason_phrase(head.status).as_bytes());
    output.extend_from_slice(b"\r\nDate: ");
    output.extend_from_slice(date);
    if let Some(location) = head.location {
        output.extend_from_slice(b"\r\nLocation: ");
        output.extend_from_slice(location);
    }
    output.extend_from_slice(b"\r\n");
    output.extend_from_slice(head.header_lines);
    match head.body_length {
        BodyLength::Known(0) => output.extend_from_slice(b"Content-Length: 0\r\n"),
        BodyLength::Known(length) => {
            output.extend_from_slice(b"Content-Length: ");
            output.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
            output.extend_from_slice(b"\r\n");
        }
        BodyLength::Streamed if options.version == Version::Http11 => {
            output.extend_from_slice(b"Transfer-Encoding: chunked\r\n");
        }
        BodyLength::Streamed | BodyLength::Absent => {}
    }
    match options.persistence {
        Persistence::Implicit => output.extend_from_slice(b"\r\n"),
        Persistence::KeepAlive => output.extend_from_slice(b"Connection: keep-alive\r\n\r\n"),
        Persistence::Close => output.extend_from_slice(b"Connection: close\r\n\r\n"),
    }
}

/// Empty `bytes` end the response.
pub fn write_chunk(output: &mut Vec<u8>, bytes: &[u8]) {
    output.extend_from_slice(format!("{:x}\r\n", bytes.len()).as_bytes());
    output.extend_from_slice(bytes);
    output.extend_from_slice(b"\r\n");
}
