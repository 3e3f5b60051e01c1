//! The frame format (RFC 9113, sections 4 and 6).

use super::limits::MAX_FRAME_BYTES;

pub const FRAME_HEADER_BYTES: usize = 9;
pub const MAX_STREAM_ID: u32 = (1 << 31) - 1;
pub const DEFAULT_WINDOW_BYTES: usize = 65_535;
pub const MAX_WINDOW_BYTES: i64 = (1 << 31) - 1;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const PRIORITY: u8 = 2;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PUSH_PROMISE: u8 = 5;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM_FLAG: u8 = 0x1;
pub const ACK_FLAG: u8 = 0x1;
pub const END_HEADERS_FLAG: u8 = 0x4;
const PADDED_FLAG: u8 = 0x8;
const PRIORITY_FLAG: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;

const ENABLE_PUSH_SETTING: u16 = 2;
pub const MAX_CONCURRENT_STREAMS_SETTING: u16 = 3;
const INITIAL_WINDOW_SIZE_SETTING: u16 = 4;
const MAX_FRAME_SIZE_SETTING: u16 = 5;
pub const MAX_HEADER_LIST_SIZE_SETTING: u16 = 6;

/// The reason in a `RST_STREAM` or `GOAWAY`. As an `Err`, it closes the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    NoError = 0,
    Protocol = 1,
    Internal = 2,
    FlowControl = 3,
    StreamClosed = 5,
    FrameSize = 6,
    RefusedStream = 7,
    Cancel = 8,
    Compression = 9,
    EnhanceYourCalm = 11,
}

#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub kind: u8,
    pub flags: u8,
    pub stream_id: u32,
    pub payload: &'a [u8],
}

/// The size of the frame at the front of `input`, or only of its header if that is incomplete.
#[inline]
pub fn get_frame_size(input: &[u8]) -> Result<usize, ErrorCode> {
    let payload_bytes = match input.first_chunk::<FRAME_HEADER_BYTES>() {
        Some(&[high, middle, low, ..]) => u32::from_be_bytes([0, high, middle, low]) as usize,
        None => 0,
    };
    if payload_bytes > MAX_FRAME_BYTES {
        return Err(ErrorCode::FrameSize);
    }
    Ok(FRAME_HEADER_BYTES + payload_bytes)
}

/// Consumes the frame at the front of `input`, if it is complete.
#[inline]
pub fn split_frame<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, ErrorCode> {
    let bytes = input.split_off(..get_frame_size(input)?);
    let parts = bytes.and_then(<[u8]>::split_first_chunk::<FRAME_HEADER_BYTES>);
    Ok(
        parts.map(|(&[_, _, _, kind, flags, stream_id @ ..], payload)| Frame {
            kind,
            flags,
            stream_id: u32::from_be_bytes(stream_id) & MAX_STREAM_ID,
            payload,
        }),
    )
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn has_flag(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub fn is_complete_header_block(&self) -> bool {
        self.kind == HEADERS && self.has_flag(END_HEADERS_FLAG) && self.stream_id != 0
    }

    /// Whether the frame adds to a request. All others count as control frames.
    pub fn carries_request_data(&self) -> bool {
        matches!(self.kind, DATA | HEADERS | CONTINUATION)
            && self.get_content().is_ok_and(|content| !content.is_empty())
    }

    /// Checks the rules for the frame's length and stream id that need no connection state.
    pub fn validate(&self) -> Result<(), ErrorCode> {
        let (length, has_stream) = (self.payload.len(), self.stream_id != 0);
        let (is_valid_stream, is_valid_length) = match self.kind {
            DATA | HEADERS | CONTINUATION => (has_stream, true),
            PRIORITY => (has_stream, length == PRIORITY_BYTES),
            RST_STREAM => (has_stream, length == 4),
            SETTINGS if self.has_flag(ACK_FLAG) => (!has_stream, length == 0),
            SETTINGS => (!has_stream, length.is_multiple_of(6)),
            PUSH_PROMISE => (false, true),
            PING => (!has_stream, length == 8),
            GOAWAY => (!has_stream, length >= 8),
            WINDOW_UPDATE => (true, length == 4),
            _ => (true, true),
        };
        match (is_valid_stream, is_valid_length) {
            (false, _) => Err(ErrorCode::Protocol),
            (_, false) => Err(ErrorCode::FrameSize),
            _ => Ok(()),
        }
    }

    /// The payload of a `DATA`, `HEADERS` or `CONTINUATION` frame, without padding and priority.
    #[inline]
    pub fn get_content(&self) -> Result<&'a [u8], ErrorCode> {
        let (mut content, mut padding_bytes) = (self.payload, 0);
        if self.kind != CONTINUATION && self.has_flag(PADDED_FLAG) {
            padding_bytes = *content.split_off_first().ok_or(ErrorCode::FrameSize)?;
        }
        if self.kind == HEADERS && self.has_flag(PRIORITY_FLAG) {
            content = content.get(PRIORITY_BYTES..).ok_or(ErrorCode::FrameSize)?;
        }
        let length = content.len().checked_sub(padding_bytes.into());
        Ok(&content[..length.ok_or(ErrorCode::Protocol)?])
    }

    /// Adds the increment of a `WINDOW_UPDATE` to `window`.
    pub fn apply_window_update(&self, window: &mut i64) -> Result<(), ErrorCode> {
        let payload = self.payload.first_chunk().copied().unwrap_or_default();
        let increment = i64::from(u32::from_be_bytes(payload)) & MAX_WINDOW_BYTES;
        *window += increment;
        match (increment, *window) {
            (0, _) => Err(ErrorCode::Protocol),
            (_, ..=MAX_WINDOW_BYTES) => Ok(()),
            _ => Err(ErrorCode::FlowControl),
        }
    }

    /// Validates a `SETTINGS` frame, and returns the streams' initial window if it sets one. No
    /// other setting affects responses.
    pub fn parse_initial_window(&self) -> Result<Option<i64>, ErrorCode> {
        let mut initial_window = None;
        for &[high, low, value @ ..] in self.payload.as_chunks::<6>().0 {
            let value = i64::from(u32::from_be_bytes(value));
            match (u16::from_be_bytes([high, low]), value) {
                (INITIAL_WINDOW_SIZE_SETTING, ..=MAX_WINDOW_BYTES) => initial_window = Some(value),
                (INITIAL_WINDOW_SIZE_SETTING, _) => return Err(ErrorCode::FlowControl),
                (ENABLE_PUSH_SETTING, 2..) | (MAX_FRAME_SIZE_SETTING, ..0x4000 | 0x100_0000..) => {
                    return Err(ErrorCode::Protocol);
                }
                _ => {}
            }
        }
        Ok(initial_window)
    }
}

#[inline]
pub fn encode_frame_header(
    kind: u8,
    flags: u8,
    stream_id: u32,
    payload_bytes: usize,
) -> [u8; FRAME_HEADER_BYTES] {
    let mut header = [0; FRAME_HEADER_BYTES];
    header[..4].copy_from_slice(&((payload_bytes as u32) << 8 | u32::from(kind)).to_be_bytes());
    header[4] = flags;
    header[5..].copy_from_slice(&stream_id.to_be_bytes());
    header
}

pub fn write_frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream_id: u32, payload: &[u8]) {
    output.extend_from_slice(&encode_frame_header(kind, flags, stream_id, payload.len()));
    output.extend_from_slice(payload);
}

pub fn write_settings(output: &mut Vec<u8>, settings: &[(u16, usize)]) {
    output.extend_from_slice(&encode_frame_header(SETTINGS, 0, 0, 6 * settings.len()));
    for &(identifier, value) in settings {
        output.extend_from_slice(&identifier.to_be_bytes());
        output.extend_from_slice(&(value as u32).to_be_bytes());
    }
}

pub fn write_window_update(output: &mut Vec<u8>, stream_id: u32, increment: usize) {
    write_frame(
        output,
        WINDOW_UPDATE,
        0,
        stream_id,
        &(increment as u32).to_be_bytes(),
    );
}

pub fn write_reset(output: &mut Vec<u8>, stream_id: u32, code: ErrorCode) {
    write_frame(
        output,
        RST_STREAM,
        0,
        stream_id,
        &(code as u32).to_be_bytes(),
    );
}

pub fn write_goaway(output: &mut Vec<u8>, last_stream_id: u32, code: ErrorCode) {
    let payload = [last_stream_id, code as u32].map(u32::to_be_bytes);
    write_frame(output, GOAWAY, 0, 0, payload.as_flattened());
}
