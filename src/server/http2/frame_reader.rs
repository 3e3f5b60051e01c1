//! Checks the connection preface, and reassembles a frame that spans reads. Complete frames are
//! parsed in place and never pass through here.

use super::frame::{ErrorCode, get_frame_size};

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// A buffer with a larger capacity is freed instead of reused.
const MAX_RETAINED_BYTES: usize = 2 << 10;

pub struct FrameReader {
    remaining_preface: &'static [u8],
    partial_frame: Vec<u8>,
}

impl FrameReader {
    /// `received_bytes` of the preface have already been checked.
    pub fn new(received_bytes: usize) -> Self {
        Self {
            remaining_preface: &PREFACE[received_bytes..],
            partial_frame: Vec::new(),
        }
    }

    /// Whether the next input byte starts a frame.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.remaining_preface.is_empty() && self.partial_frame.is_empty()
    }

    /// Consumes `input` up to the end of the next frame, and returns the frame's bytes once it is
    /// complete. Pass them back to [`Self::recycle_buffer`].
    pub fn read_frame(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>, ErrorCode> {
        let byte_count = self.remaining_preface.len().min(input.len());
        if input.split_off(..byte_count) != self.remaining_preface.split_off(..byte_count) {
            return Err(ErrorCode::Protocol);
        }
        loop {
            let missing_bytes = get_frame_size(&self.partial_frame)? - self.partial_frame.len();
            if missing_bytes == 0 {
                return Ok(Some(std::mem::take(&mut self.partial_frame)));
            }
            if input.is_empty() {
                return Ok(None);
            }
            let new_bytes;
            (new_bytes, *input) = input.split_at(missing_bytes.min(input.len()));
            self.partial_frame.extend_from_slice(new_bytes);
        }
    }

    pub fn recycle_buffer(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() <= MAX_RETAINED_BYTES {
            buffer.clear();
            self.partial_frame = buffer;
        }
    }
}
