//! Buffers one request across reads, because it arrived incomplete or was suspended. It consumes
//! only that request's bytes from the input, and its buffers are reused for the next request.

use std::time::Instant;

use super::http1::{
    BodyDecoder, HeadLayout, HeaderSlots, new_header_slots, parse_head, skip_line_ends,
};
use super::http2::{self, Field, FieldList};
use super::message::limits::{
    BODY_TIMEOUT, HEAD_TIMEOUT, MAX_BODY_BYTES, MAX_HEAD_BYTES, UPLOAD_TIMEOUT,
};
use super::message::{
    Headers, ParsedRequest, Persistence, ProtocolError, ResponseOptions, Version,
};

/// A buffer with a larger capacity is freed instead of reused.
const MAX_RETAINED_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct RequestBuffer {
    /// An HTTP/1 head, or the names and values of `http2_fields`.
    head: Vec<u8>,
    http1_layout: Option<HeadLayout>,
    http2_fields: Vec<Field>,
    http2_stream_id: Option<u32>,
    body: Vec<u8>,
    stage: ParseStage,
}

#[derive(Default)]
enum ParseStage {
    #[default]
    Empty,
    Head {
        deadline: Instant,
    },
    Body {
        deadline: Instant,
        decoder: BodyDecoder,
    },
    Complete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParseProgress {
    /// The input is exhausted, and more is needed.
    Partial,
    /// Like `Partial`, but the head has just completed, so the caller may reject the body or lower
    /// its limit.
    HeadComplete,
    Complete,
}

impl RequestBuffer {
    /// Consumes the HTTP/1 bytes of `input` that belong to this request.
    pub fn consume_input(
        &mut self,
        input: &mut &[u8],
        now: Instant,
    ) -> Result<ParseProgress, ProtocolError> {
        let mut partial_progress = ParseProgress::Partial;
        loop {
            match &mut self.stage {
                ParseStage::Empty => {
                    *input = skip_line_ends(input);
                    if input.is_empty() {
                        return Ok(ParseProgress::Partial);
                    }
                    let deadline = now + HEAD_TIMEOUT;
                    self.stage = ParseStage::Head { deadline };
                }
                ParseStage::Head { .. } => {
                    let Some(decoder) = self.consume_head(input)? else {
                        return Ok(ParseProgress::Partial);
                    };
                    let deadline = now + BODY_TIMEOUT;
                    self.stage = ParseStage::Body { deadline, decoder };
                    partial_progress = ParseProgress::HeadComplete;
                }
                ParseStage::Body { decoder, .. } => {
                    if !decoder.decode_input(input, &mut self.body)? {
                        return Ok(partial_progress);
                    }
                    self.stage = ParseStage::Complete;
                }
                ParseStage::Complete => return Ok(ParseProgress::Complete),
            }
        }
    }

    fn consume_head(&mut self, input: &mut &[u8]) -> Result<Option<BodyDecoder>, ProtocolError> {
        let previous_len = self.head.len();
        let new_bytes = &input[..input.len().min(MAX_HEAD_BYTES - previous_len)];
        self.head.extend_from_slice(new_bytes);
        // httparse restarts from the beginning on each call, so a slowly arriving head is parsed
        // once per line.
        let should_parse =
            previous_len == 0 || new_bytes.contains(&b'\n') || self.head.len() == MAX_HEAD_BYTES;
        let mut decoder = None;
        if should_parse && let Some(parsed) = parse_head(&self.head, &mut new_header_slots())? {
            decoder = Some(BodyDecoder::new(parsed.framing));
            self.head.truncate(parsed.head.len());
        }
        *input = &input[self.head.len() - previous_len..];
        Ok(decoder)
    }

    /// Lowers the size limit of the body that is being received to `limit_bytes`.
    pub fn lower_body_limit(&mut self, limit_bytes: usize) -> Result<(), ProtocolError> {
        match &mut self.stage {
            ParseStage::Body { decoder, deadline } => {
                if limit_bytes > MAX_BODY_BYTES {
                    *deadline += UPLOAD_TIMEOUT - BODY_TIMEOUT;
                }
                decoder.lower_limit(limit_bytes, &self.body)
            }
            _ => Ok(()),
        }
    }

    /// Copies a request that was parsed in place into this buffer.
    pub fn store_request(&mut self, parsed: &ParsedRequest) {
        self.head.extend_from_slice(parsed.head);
        if let Headers::Http2(list) = &parsed.request.headers {
            list.copy_to(&mut self.http2_fields, &mut self.head);
        } else {
            self.http1_layout = HeadLayout::new(parsed);
        }
        self.http2_stream_id = parsed.options.get_stream_id();
        self.body.extend_from_slice(parsed.request.body);
        self.stage = ParseStage::Complete;
    }

    /// Copies the head of an HTTP/2 request, whose body follows through [`Self::append_body`] and
    /// [`Self::finish_body`].
    pub fn store_head(&mut self, parsed: &ParsedRequest, now: Instant) {
        self.store_request(parsed);
        self.stage = ParseStage::Body {
            deadline: now + BODY_TIMEOUT,
            decoder: BodyDecoder::new(parsed.framing),
        };
    }

    pub fn append_body(&mut self, data: &[u8]) -> Result<(), ProtocolError> {
        match &mut self.stage {
            ParseStage::Body { decoder, .. } => decoder.append_data(data, &mut self.body),
            _ => Ok(()),
        }
    }

    pub fn finish_body(&mut self) {
        self.stage = ParseStage::Complete;
    }

    /// The HTTP/1 head, as far as it has arrived.
    pub fn head_bytes(&self) -> &[u8] {
        &self.head
    }

    /// Returns the request once its head is complete. Its body is empty until all of it has
    /// arrived.
    pub fn parse_request<'a>(
        &'a self,
        slots: &'a mut HeaderSlots<'a>,
    ) -> Option<ParsedRequest<'a>> {
        let mut parsed = match self.http2_stream_id {
            Some(stream_id) => http2::parse_fields(&self.get_http2_fields(), stream_id).ok()?,
            None if let Some(layout) = &self.http1_layout => layout.build_request(&self.head)?,
            None => parse_head(&self.head, slots).ok()??,
        };
        if matches!(self.stage, ParseStage::Complete) {
            parsed.request.body = &self.body;
        }
        Some(parsed)
    }

    fn get_http2_fields(&self) -> FieldList<'_> {
        FieldList::from_copy(&self.http2_fields, &self.head)
    }

    /// The deadline of an incomplete request, and the error to respond with after it.
    pub fn get_timeout(&self) -> Option<(Instant, ProtocolError)> {
        match self.stage {
            ParseStage::Head { deadline } => Some((deadline, ProtocolError::HeadTimeout)),
            ParseStage::Body { deadline, .. } => Some((deadline, ProtocolError::BodyTimeout)),
            ParseStage::Empty | ParseStage::Complete => None,
        }
    }

    /// The error to respond with if the input ends now.
    pub fn get_eof_error(&self) -> Option<ProtocolError> {
        match self.stage {
            ParseStage::Head { .. } => Some(ProtocolError::Malformed),
            ParseStage::Body { .. } => Some(ProtocolError::BodyTruncated),
            ParseStage::Empty | ParseStage::Complete => None,
        }
    }

    /// The options for a response that rejects this request before it is complete.
    pub fn get_rejection_options(&self) -> ResponseOptions {
        if let Some(stream_id) = self.http2_stream_id {
            return http2::get_response_options(
                stream_id,
                self.get_http2_fields().is_head_request(),
            );
        }
        ResponseOptions {
            is_head_request: self.head.starts_with(b"HEAD "),
            persistence: Persistence::Close,
            version: Version::Http10,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        matches!(self.stage, ParseStage::Empty)
    }

    /// An upload counts as [`MAX_BODY_BYTES`], so that it cannot exhaust the memory budget of other
    /// requests. The budget still bounds the number of large uploads.
    pub fn buffered_bytes(&self) -> usize {
        self.head.len() + size_of_val(&*self.http2_fields) + self.body.len().min(MAX_BODY_BYTES)
    }

    pub fn clear(&mut self) {
        for buffer in [&mut self.head, &mut self.body] {
            buffer.clear();
            if buffer.capacity() > MAX_RETAINED_BYTES {
                *buffer = Vec::new();
            }
        }
        self.http2_fields.clear();
        self.http2_fields
            .shrink_to(MAX_RETAINED_BYTES / size_of::<Field>());
        self.http2_stream_id = None;
        self.http1_layout = None;
        self.stage = ParseStage::Empty;
    }
}
