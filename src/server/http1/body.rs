//! Decodes a request body incrementally, reading each byte once.
//!
//! Chunk framing is strict: every line ends in CRLF and contains no other control character, since
//! a lenient parser behind a stricter proxy enables request smuggling.

use crate::server::message::Framing;
use crate::server::message::ProtocolError;
use crate::server::message::limits::{MAX_CHUNK_EXTRA_BYTES, MAX_UPLOAD_BYTES};

const MAX_SIZE_DIGITS: u8 = 16;

pub struct BodyDecoder {
    state: DecoderState,
    is_chunked: bool,
    /// Bytes declared by `Content-Length` or the latest chunk size, and not yet received.
    remaining_bytes: usize,
    extra_bytes: usize,
    limit_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum DecoderState {
    Size { digits: u8 },
    BeforeExtension,
    Extension,
    SizeLf,
    Data,
    DataCr,
    DataLf,
    TrailerStart,
    Trailer,
    TrailerLf,
    LastLf,
    Done,
}

impl BodyDecoder {
    pub fn new(framing: Framing) -> Self {
        let (state, remaining_bytes) = match framing {
            Framing::Length(0) => (DecoderState::Done, 0),
            Framing::Length(length) => (DecoderState::Data, length),
            Framing::Delimited => (DecoderState::Size { digits: 0 }, 0),
        };
        Self {
            state,
            is_chunked: matches!(framing, Framing::Delimited),
            remaining_bytes,
            extra_bytes: 0,
            limit_bytes: MAX_UPLOAD_BYTES,
        }
    }

    pub fn lower_limit(&mut self, limit_bytes: usize, body: &[u8]) -> Result<(), ProtocolError> {
        self.limit_bytes = self.limit_bytes.min(limit_bytes);
        self.check_size(body)
    }

    /// Moves body bytes from `input` to `body`. Returns true once the body is complete.
    pub fn decode_input(
        &mut self,
        input: &mut &[u8],
        body: &mut Vec<u8>,
    ) -> Result<bool, ProtocolError> {
        while self.state != DecoderState::Done {
            let Some((&byte, remaining_input)) = input.split_first() else {
                return Ok(false);
            };
            if self.state == DecoderState::Data {
                self.copy_data(input, body);
            } else {
                *input = remaining_input;
                self.state = self.compute_next_state(byte)?;
                self.check_size(body)?;
            }
        }
        Ok(true)
    }

    /// Appends bytes that HTTP/2 has already unframed.
    pub fn append_data(&mut self, data: &[u8], body: &mut Vec<u8>) -> Result<(), ProtocolError> {
        self.remaining_bytes = self.remaining_bytes.saturating_sub(data.len());
        body.extend_from_slice(data);
        self.check_size(body)
    }

    fn copy_data(&mut self, input: &mut &[u8], body: &mut Vec<u8>) {
        let (data, remaining_input) = input.split_at(self.remaining_bytes.min(input.len()));
        body.extend_from_slice(data);
        *input = remaining_input;
        self.remaining_bytes -= data.len();
        if self.remaining_bytes == 0 {
            self.state = if self.is_chunked {
                DecoderState::DataCr
            } else {
                DecoderState::Done
            };
        }
    }

    fn compute_next_state(&mut self, byte: u8) -> Result<DecoderState, ProtocolError> {
        use DecoderState::*;
        if let (
            Size {
                digits: digits @ ..MAX_SIZE_DIGITS,
            },
            Some(digit_value),
        ) = (self.state, char::from(byte).to_digit(16))
        {
            // The size is checked after every digit, so this cannot overflow.
            self.remaining_bytes = self.remaining_bytes * 16 + digit_value as usize;
            return Ok(Size { digits: digits + 1 });
        }
        let is_text = byte == b'\t' || !byte.is_ascii_control();
        let next_state = match (self.state, byte) {
            (Size { digits: 1.. } | BeforeExtension, b' ' | b'\t') => BeforeExtension,
            (Size { digits: 1.. } | BeforeExtension, b';') => Extension,
            (Size { digits: 1.. } | Extension, b'\r') => SizeLf,
            (Extension, _) if is_text => Extension,
            (SizeLf, b'\n') if self.remaining_bytes == 0 => TrailerStart,
            (SizeLf, b'\n') => Data,
            (DataCr, b'\r') => DataLf,
            (DataLf, b'\n') => Size { digits: 0 },
            (TrailerStart, b'\r') => LastLf,
            (TrailerStart | Trailer, _) if is_text => Trailer,
            (Trailer, b'\r') => TrailerLf,
            (TrailerLf, b'\n') => TrailerStart,
            (LastLf, b'\n') => Done,
            _ => return Err(ProtocolError::InvalidChunk),
        };
        self.extra_bytes +=
            usize::from(matches!(next_state, BeforeExtension | Extension | Trailer));
        if self.extra_bytes > MAX_CHUNK_EXTRA_BYTES {
            return Err(ProtocolError::ChunkExtrasTooLarge);
        }
        Ok(next_state)
    }

    fn check_size(&self, body: &[u8]) -> Result<(), ProtocolError> {
        let limit_bytes = self.limit_bytes;
        if body.len() + self.remaining_bytes > limit_bytes {
            return Err(ProtocolError::BodyTooLarge { limit_bytes });
        }
        Ok(())
    }
}
