//! Serializes responses, in the request's version of HTTP, into one buffer that is reused after
//! every send.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use httpdate::HttpDate;

use super::http1;
use super::http2::ResponseEncoder;
use super::message::{BodyLength, HttpDateBytes, Response, ResponseHead, ResponseOptions, Version};

/// After a large response, a buffer's capacity shrinks to this.
const MAX_RETAINED_BYTES: usize = 256 << 10;

pub struct ResponseWriter {
    pub bytes: Vec<u8>,
    pub staged_body: StagedBody,
    http2_encoder: ResponseEncoder,
    /// Reused, so that an internal redirect allocates nothing.
    header_line: Vec<u8>,
    date: HttpDateBytes,
    date_unix_seconds: u64,
}

/// The body bytes last written for an HTTP/2 stream. They are subject to flow control, so the stream
/// takes them from here and frames them.
#[derive(Default)]
pub struct StagedBody {
    pub bytes: Vec<u8>,
    pub end: Option<ResponseEnd>,
}

/// Where the frame with `END_STREAM` is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResponseEnd {
    Written,
    /// It will carry the last of the body.
    AfterBody,
}

impl Default for ResponseWriter {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            staged_body: StagedBody::default(),
            http2_encoder: ResponseEncoder::default(),
            header_line: Vec::new(),
            date: format_date(0),
            date_unix_seconds: 0,
        }
    }
}

impl ResponseWriter {
    /// Sets the `Date` header of subsequent responses.
    #[inline]
    pub fn set_date(&mut self, unix_seconds: u64) {
        if unix_seconds != self.date_unix_seconds {
            self.date_unix_seconds = unix_seconds;
            self.date = format_date(unix_seconds);
        }
    }

    /// `location` must be a valid header value, and `header_lines` complete CRLF-terminated lines.
    #[inline]
    pub fn write_redirect(
        &mut self,
        options: ResponseOptions,
        status: u16,
        location: &[u8],
        header_lines: &[u8],
    ) {
        let head = ResponseHead {
            status,
            location: Some(location),
            header_lines,
            body_length: BodyLength::Known(0),
        };
        self.write_head(options, &head);
    }

    /// Tells the reverse proxy to serve `path` instead. Omits `Cache-Control`, which nginx would
    /// forward to the client.
    pub fn write_internal_redirect(&mut self, options: ResponseOptions, path: &[u8]) {
        let mut line = std::mem::take(&mut self.header_line);
        line.clear();
        for part in [b"X-Accel-Redirect: ", path, b"\r\n"] {
            line.extend_from_slice(part);
        }
        self.write_plain_head(options, 200, &line, BodyLength::Known(0));
        self.header_line = line;
    }

    pub fn write_response(&mut self, options: ResponseOptions, response: &Response) {
        let body_length = match response.status() {
            204 | 304 => BodyLength::Absent,
            _ => BodyLength::Known(response.body.len()),
        };
        if self.write_plain_head(
            options,
            response.status(),
            response.headers.as_bytes(),
            body_length,
        ) {
            match options.version {
                Version::Http2 { .. } => {
                    self.stage_body(&response.body, Some(ResponseEnd::AfterBody))
                }
                Version::Http10 | Version::Http11 => self.bytes.extend_from_slice(&response.body),
            }
        }
    }

    /// Writes the head and the first chunk of a response of unknown length.
    pub fn write_stream_head(&mut self, options: ResponseOptions, response: &Response) {
        if self.write_plain_head(
            options,
            response.status(),
            response.headers.as_bytes(),
            BodyLength::Streamed,
        ) && !response.body.is_empty()
        {
            self.write_chunk(options, &response.body);
        }
    }

    /// Empty `bytes` end the response.
    pub fn write_chunk(&mut self, options: ResponseOptions, bytes: &[u8]) {
        match options.version {
            Version::Http10 => self.bytes.extend_from_slice(bytes),
            Version::Http11 => http1::write_chunk(&mut self.bytes, bytes),
            Version::Http2 { .. } => {
                self.stage_body(bytes, bytes.is_empty().then_some(ResponseEnd::AfterBody))
            }
        }
    }

    /// Writes the interim response to `Expect: 100-continue`.
    pub fn write_continue(&mut self, options: ResponseOptions) {
        let Some(stream_id) = options.get_stream_id() else {
            return self.bytes.extend_from_slice(http1::CONTINUE_RESPONSE);
        };
        let head = ResponseHead {
            status: 100,
            location: None,
            header_lines: &[],
            body_length: BodyLength::Absent,
        };
        (self.http2_encoder).write_head(&mut self.bytes, stream_id, &self.date, &head, false);
    }

    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(MAX_RETAINED_BYTES);
        self.staged_body.bytes.shrink_to(MAX_RETAINED_BYTES);
    }

    fn stage_body(&mut self, bytes: &[u8], end: Option<ResponseEnd>) {
        self.staged_body.bytes.extend_from_slice(bytes);
        self.staged_body.end = end;
    }

    /// Like [`Self::write_head`], for a head whose headers are all in `header_lines`.
    fn write_plain_head(
        &mut self,
        options: ResponseOptions,
        status: u16,
        header_lines: &[u8],
        body_length: BodyLength,
    ) -> bool {
        self.write_head(
            options,
            &ResponseHead {
                status,
                location: None,
                header_lines,
                body_length,
            },
        )
    }

    /// Returns whether body bytes must follow.
    #[inline(always)]
    fn write_head(&mut self, options: ResponseOptions, head: &ResponseHead) -> bool {
        let has_body = !options.is_head_request
            && !matches!(head.body_length, BodyLength::Absent | BodyLength::Known(0));
        match options.get_stream_id() {
            Some(stream_id) => {
                (self.http2_encoder).write_head(
                    &mut self.bytes,
                    stream_id,
                    &self.date,
                    head,
                    !has_body,
                );
                self.staged_body.end = (!has_body).then_some(ResponseEnd::Written);
            }
            None => http1::write_head(&mut self.bytes, options, &self.date, head),
        }
        has_body
    }
}

fn format_date(unix_seconds: u64) -> HttpDateBytes {
    let date = HttpDate::from(UNIX_EPOCH + Duration::from_secs(unix_seconds));
    let mut bytes = HttpDateBytes::default();
    write!(&mut bytes[..], "{date}").expect("an HTTP date has a fixed length");
    bytes
}
