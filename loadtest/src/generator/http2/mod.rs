//! The client side of one HTTP/2 connection, for `GET` requests. Performs no I/O.
//!
//! Streams are opened in batches, and a batch starts only when the previous one is complete.

mod hpack;

use self::hpack::{RequestEncoder, ResponseDecoder};
use super::requests::HeaderList;
use super::response_checker::{ExpectedResponse, MAX_RESPONSE_BYTES, ResponseError};
use crate::http2_frame::{self, Frame, flag, frame_type, write_frame};

const SETTINGS_HEADER_TABLE_SIZE: [u8; 2] = [0, 1];
/// `SETTINGS_ENABLE_PUSH` is 0, and `SETTINGS_INITIAL_WINDOW_SIZE` is 16 MiB.
const CLIENT_SETTINGS: [u8; 12] = [0, 2, 0, 0, 0, 0, 0, 4, 1, 0, 0, 0];
/// The connection's window is extended by this much, initially and whenever that much is consumed.
const WINDOW_INCREMENT_BYTES: u32 = 16 << 20;

struct Stream {
    expected: ExpectedResponse,
    /// Set until a correct header block arrives.
    error: Option<ResponseError>,
}

#[derive(Default)]
pub struct Http2Session {
    encoder: RequestEncoder,
    decoder: ResponseDecoder,
    /// The streams of the current batch in order of their IDs, with `None` for a closed one.
    streams: Vec<Option<Stream>>,
    /// The number of streams in earlier batches.
    previous_stream_count: u32,
    pub open_stream_count: usize,
    /// Whether no further stream may be opened.
    pub is_closing: bool,
    /// Streams that a graceful `GOAWAY` declared unprocessed.
    pub unprocessed_count: u64,
    has_sent_preface: bool,
    consumed_window_bytes: u32,
    request_block: Vec<u8>,
    /// The fragments of a header block that awaits `CONTINUATION`, and the flags of its `HEADERS`.
    partial_block: Vec<u8>,
    headers_flags: u8,
}

impl Http2Session {
    /// Opens a stream for a `GET` of `path`, and appends its frame to `output`.
    pub fn write_request(
        &mut self,
        path: &[u8],
        headers: &HeaderList,
        forwarded_for: Option<&[u8]>,
        expected: ExpectedResponse,
        output: &mut Vec<u8>,
    ) {
        if !std::mem::replace(&mut self.has_sent_preface, true) {
            output.extend_from_slice(http2_frame::CLIENT_PREFACE);
            write_frame(output, frame_type::SETTINGS, 0, 0, &CLIENT_SETTINGS);
            write_window_update(output);
        }
        if self.open_stream_count == 0 {
            self.previous_stream_count += self.streams.len() as u32;
            self.streams.clear();
        }
        let stream_id = 2 * (self.previous_stream_count + self.streams.len() as u32) + 1;
        // Leaves enough IDs for the rest of the batch.
        self.is_closing |= stream_id > http2_frame::MAX_STREAM_ID - (1 << 20);
        self.streams.push(Some(Stream {
            expected,
            error: Some(ResponseError::Malformed),
        }));
        self.open_stream_count += 1;
        self.request_block.clear();
        self.encoder
            .encode_get(path, headers, &mut self.request_block);
        if let Some(address) = forwarded_for {
            // A literal field without indexing, with a literal name.
            for part in [
                b"\0\x0fx-forwarded-for",
                &[address.len() as u8][..],
                address,
            ] {
                self.request_block.extend_from_slice(part);
            }
        }
        let flags = flag::END_HEADERS | flag::END_STREAM;
        write_frame(
            output,
            frame_type::HEADERS,
            flags,
            stream_id,
            &self.request_block,
        );
    }

    /// Removes the complete frames from `input`, and calls `on_response` for each stream that they
    /// close. Appends the frames that they require in reply to `output`.
    pub fn process_input(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
        mut on_response: impl FnMut(ExpectedResponse, Option<ResponseError>),
    ) -> Result<(), ResponseError> {
        while let Some(frame) = Frame::split_from(input) {
            if self.handle_frame(&frame, output)?
                && let Some(stream) = self.find_stream(frame.stream_id).and_then(Option::take)
            {
                self.open_stream_count -= 1;
                on_response(stream.expected, stream.error);
            }
        }
        // An HTTP/1.1 response, read as a frame header, exceeds the maximum frame size.
        match **input {
            [high, middle, low, ..]
                if usize::try_from(u32::from_be_bytes([0, high, middle, low]))
                    .is_ok_and(|length| length > http2_frame::MAX_PAYLOAD_BYTES) =>
            {
                Err(ResponseError::Malformed)
            }
            _ => Ok(()),
        }
    }

    /// Returns whether `frame` closes its stream.
    fn handle_frame(&mut self, frame: &Frame, output: &mut Vec<u8>) -> Result<bool, ResponseError> {
        let read_u32 = |offset: usize| {
            let bytes = frame.payload.get(offset..).and_then(<[u8]>::first_chunk);
            Ok(u32::from_be_bytes(*bytes.ok_or(ResponseError::Malformed)?))
        };
        match frame.frame_type {
            frame_type::HEADERS => {
                self.headers_flags = frame.flags;
                let fragment = frame.get_header_fragment();
                return self.handle_fragment(frame, fragment.ok_or(ResponseError::Malformed)?);
            }
            frame_type::CONTINUATION => return self.handle_fragment(frame, frame.payload),
            frame_type::DATA => {
                self.consumed_window_bytes += frame.payload.len() as u32;
                if self.consumed_window_bytes >= WINDOW_INCREMENT_BYTES {
                    self.consumed_window_bytes -= WINDOW_INCREMENT_BYTES;
                    write_window_update(output);
                }
                return Ok(frame.has_flag(flag::END_STREAM));
            }
            frame_type::RST_STREAM => {
                if let Some(Some(stream)) = self.find_stream(frame.stream_id) {
                    stream.error = Some(ResponseError::StreamReset(read_u32(0)?));
                }
                return Ok(true);
            }
            frame_type::SETTINGS => {
                for &[id_high, id_low, value @ ..] in frame.payload.as_chunks::<6>().0 {
                    if [id_high, id_low] == SETTINGS_HEADER_TABLE_SIZE {
                        self.encoder.limit_table_size(u32::from_be_bytes(value));
                    }
                }
            }
            frame_type::GOAWAY => match read_u32(4)? {
                0 => self.handle_graceful_goaway(read_u32(0)? & http2_frame::MAX_STREAM_ID),
                error_code => return Err(ResponseError::GoAway(error_code)),
            },
            _ => {}
        }
        frame.write_acknowledgement(output);
        Ok(false)
    }

    /// Returns whether `fragment` completes a header block that closes its stream.
    fn handle_fragment(&mut self, frame: &Frame, fragment: &[u8]) -> Result<bool, ResponseError> {
        let is_complete = frame.has_flag(flag::END_HEADERS);
        if !is_complete || !self.partial_block.is_empty() {
            self.partial_block.extend_from_slice(fragment);
            if self.partial_block.len() > MAX_RESPONSE_BYTES {
                return Err(ResponseError::Malformed);
            }
        }
        if !is_complete {
            return Ok(false);
        }
        let joined_block = std::mem::take(&mut self.partial_block);
        let block = match joined_block.is_empty() {
            true => fragment,
            false => &joined_block,
        };
        let stream = self.compute_stream_index(frame.stream_id);
        let Some(Some(stream)) = stream.and_then(|index| self.streams.get_mut(index)) else {
            return Err(ResponseError::Malformed);
        };
        stream.error = self.decoder.check_block(block, &stream.expected)?;
        Ok(self.headers_flags & flag::END_STREAM != 0)
    }

    fn handle_graceful_goaway(&mut self, last_stream_id: u32) {
        self.is_closing = true;
        let processed_count =
            (last_stream_id.div_ceil(2)).saturating_sub(self.previous_stream_count);
        let streams = self.streams.iter_mut().skip(processed_count as usize);
        let unprocessed_count = streams.filter_map(Option::take).count();
        self.open_stream_count -= unprocessed_count;
        self.unprocessed_count += unprocessed_count as u64;
    }

    fn compute_stream_index(&self, stream_id: u32) -> Option<usize> {
        let index = (stream_id / 2).checked_sub(self.previous_stream_count)?;
        (stream_id % 2 == 1).then_some(index as usize)
    }

    fn find_stream(&mut self, stream_id: u32) -> Option<&mut Option<Stream>> {
        let index = self.compute_stream_index(stream_id)?;
        self.streams.get_mut(index)
    }
}

fn write_window_update(output: &mut Vec<u8>) {
    let increment = WINDOW_INCREMENT_BYTES.to_be_bytes();
    write_frame(output, frame_type::WINDOW_UPDATE, 0, 0, &increment);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::generator::requests::build_header_lists;

    /// `:status: 404`, from the static table.
    const NOT_FOUND_BLOCK: &[u8] = &[0x8d];

    /// Opens streams 1, 3, 5 and 7, and passes `server_bytes` to the session in chunks.
    fn receive_in_chunks(
        server_bytes: &[u8],
        chunk_bytes: usize,
    ) -> Result<(Http2Session, Vec<Option<ResponseError>>), ResponseError> {
        let (mut session, mut output) = (Http2Session::default(), Vec::new());
        let headers = &build_header_lists("localhost", false, false)[0];
        for _ in 0..4 {
            session.write_request(
                b"/a",
                headers,
                None,
                ExpectedResponse::NotFound,
                &mut output,
            );
        }
        let (mut buffer, mut errors) = (Vec::new(), Vec::new());
        for chunk in server_bytes.chunks(chunk_bytes) {
            buffer.extend_from_slice(chunk);
            let mut input = &buffer[..];
            session.process_input(&mut input, &mut output, |_, error| errors.push(error))?;
            buffer = input.to_vec();
        }
        Ok((session, errors))
    }

    #[test]
    fn streams_complete_in_any_order_for_any_split() {
        let mut bytes = Vec::new();
        let output = &mut bytes;
        write_frame(
            output,
            frame_type::HEADERS,
            flag::PADDED,
            3,
            &[2, 0x8d, 0, 0],
        );
        write_frame(output, frame_type::CONTINUATION, flag::END_HEADERS, 3, &[]);
        write_frame(output, frame_type::RST_STREAM, 0, 1, &[0, 0, 0, 7]);
        write_frame(output, frame_type::GOAWAY, 0, 0, &[0, 0, 0, 5, 0, 0, 0, 0]);
        write_frame(output, frame_type::DATA, flag::END_STREAM, 3, b"body");
        write_frame(output, frame_type::DATA, flag::END_STREAM, 5, b"no headers");
        for chunk_bytes in 1..=bytes.len() {
            let (session, errors) = receive_in_chunks(&bytes, chunk_bytes).unwrap();
            let reset = ResponseError::StreamReset(7);
            assert_eq!(errors, [Some(reset), None, Some(ResponseError::Malformed)]);
            assert_eq!(
                (session.open_stream_count, session.unprocessed_count),
                (0, 1)
            );
        }
    }

    #[test]
    fn http1_response_and_unknown_stream_are_malformed() {
        let mut unknown_stream = Vec::new();
        write_frame(
            &mut unknown_stream,
            frame_type::HEADERS,
            flag::END_HEADERS,
            9,
            NOT_FOUND_BLOCK,
        );
        for bytes in [&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], &unknown_stream] {
            assert_eq!(
                receive_in_chunks(bytes, 64).err(),
                Some(ResponseError::Malformed)
            );
        }
    }
}
