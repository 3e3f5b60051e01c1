//! Serializes response heads as `HEADERS` frames.
//!
//! Every field is a literal without Huffman coding, and nothing is added to the dynamic table. So
//! the encoder has no state for each connection, and one serves a whole event loop.

use super::frame::{
    CONTINUATION, END_HEADERS_FLAG, END_STREAM_FLAG, FRAME_HEADER_BYTES, HEADERS,
    encode_frame_header, write_frame,
};
use super::limits::MAX_FRAME_BYTES;
use crate::server::message::{BodyLength, HttpDateBytes, ResponseHead, format_status};

/// Sets the dynamic table's size to 0, which satisfies any `SETTINGS_HEADER_TABLE_SIZE`, and starts
/// a three-byte `:status`.
const STATUS_PREFIX: [u8; 3] = [0x20, 0x08, 3];
// Literals without indexing, with a name from the static table.
const CONTENT_LENGTH_NAME: [u8; 2] = [0x0f, 28 - 15];
const DATE_NAME: [u8; 2] = [0x0f, 33 - 15];
const LOCATION_NAME: [u8; 2] = [0x0f, 46 - 15];

#[derive(Default)]
pub struct ResponseEncoder {
    /// The header lines of the previous response, which the next one usually repeats.
    previous_lines: Vec<u8>,
    previous_fields: Vec<u8>,
}

impl ResponseEncoder {
    #[inline(always)]
    pub fn write_head(
        &mut self,
        output: &mut Vec<u8>,
        stream_id: u32,
        date: &HttpDateBytes,
        head: &ResponseHead,
        ends_stream: bool,
    ) {
        let start = output.len();
        output.extend_from_slice(&[0; FRAME_HEADER_BYTES]);
        output.extend_from_slice(&STATUS_PREFIX);
        output.extend_from_slice(&format_status(head.status));
        write_field(output, DATE_NAME, date);
        if let Some(location) = head.location {
            write_field(output, LOCATION_NAME, location);
        }
        match head.body_length {
            BodyLength::Known(0) => write_field(output, CONTENT_LENGTH_NAME, b"0"),
            BodyLength::Known(length) => {
                write_field(
                    output,
                    CONTENT_LENGTH_NAME,
                    itoa::Buffer::new().format(length).as_bytes(),
                );
            }
            BodyLength::Absent | BodyLength::Streamed => {}
        }
        if head.header_lines != self.previous_lines {
            self.encode_lines(head.header_lines);
        }
        output.extend_from_slice(&self.previous_fields);

        let flags = if ends_stream { END_STREAM_FLAG } else { 0 };
        let block_bytes = output.len() - start - FRAME_HEADER_BYTES;
        if block_bytes > MAX_FRAME_BYTES {
            return split_block(output, start, flags, stream_id);
        }
        let header = encode_frame_header(HEADERS, flags | END_HEADERS_FLAG, stream_id, block_bytes);
        output[start..][..FRAME_HEADER_BYTES].copy_from_slice(&header);
    }

    fn encode_lines(&mut self, lines: &[u8]) {
        lines.clone_into(&mut self.previous_lines);
        let fields = &mut self.previous_fields;
        fields.clear();
        for line in lines.split(|&byte| byte == b'\n') {
            if let Some(colon_index) = memchr::memchr(b':', line) {
                fields.push(0);
                write_string(fields, &line[..colon_index]);
                let name_start = fields.len() - colon_index;
                fields[name_start..].make_ascii_lowercase();
                write_string(fields, line[colon_index + 1..].trim_ascii());
            }
        }
    }
}

/// Rewrites the oversized frame at `start` as `HEADERS` and `CONTINUATION` frames.
#[cold]
fn split_block(output: &mut Vec<u8>, start: usize, first_flags: u8, stream_id: u32) {
    let frame = output.split_off(start);
    let mut fragments = frame[FRAME_HEADER_BYTES..].chunks(MAX_FRAME_BYTES);
    let (mut kind, mut flags) = (HEADERS, first_flags);
    while let Some(fragment) = fragments.next() {
        if fragments.len() == 0 {
            flags |= END_HEADERS_FLAG;
        }
        write_frame(output, kind, flags, stream_id, fragment);
        (kind, flags) = (CONTINUATION, 0);
    }
}

#[inline]
fn write_field(output: &mut Vec<u8>, indexed_name: [u8; 2], value: &[u8]) {
    output.extend_from_slice(&indexed_name);
    write_string(output, value);
}

#[inline]
fn write_string(output: &mut Vec<u8>, bytes: &[u8]) {
    match bytes.len().checked_sub(0x7f) {
        None => output.push(bytes.len() as u8),
        Some(mut excess) => {
            output.push(0x7f);
            while excess >= 0x80 {
                output.push(excess as u8 | 0x80);
                excess >>= 7;
            }
            output.push(excess as u8);
        }
    }
    output.extend_from_slice(bytes);
}
