//! HTTP/2 framing (RFC 9113), shared by the generator and the baseline server. Performs no I/O.

pub const CLIENT_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const HEADER_BYTES: usize = 9;
/// The default `SETTINGS_MAX_FRAME_SIZE`, which neither side raises.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 14;
pub const MAX_STREAM_ID: u32 = u32::MAX >> 1;

pub mod frame_type {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
    pub const CONTINUATION: u8 = 9;
}

pub mod flag {
    pub const ACK: u8 = 0x1;
    pub const END_STREAM: u8 = 0x1;
    pub const END_HEADERS: u8 = 0x4;
    pub const PADDED: u8 = 0x8;
    pub const PRIORITY: u8 = 0x20;
}

pub struct Frame<'a> {
    pub frame_type: u8,
    pub flags: u8,
    pub stream_id: u32,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Removes the first frame from `input`. Returns `None` if it is incomplete.
    pub fn split_from(input: &mut &'a [u8]) -> Option<Self> {
        let (header, rest) = input.split_first_chunk::<HEADER_BYTES>()?;
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        let (payload, rest) = rest.split_at_checked(length as usize)?;
        *input = rest;
        Some(Self {
            frame_type: header[3],
            flags: header[4],
            stream_id: u32::from_be_bytes(*header.last_chunk()?) & MAX_STREAM_ID,
            payload,
        })
    }

    pub fn has_flag(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// Returns the header block fragment of a `HEADERS` frame, or `None` if its padding is invalid.
    pub fn get_header_fragment(&self) -> Option<&'a [u8]> {
        const PRIORITY_BYTES: usize = 5;
        let (padding_bytes, payload) = match self.has_flag(flag::PADDED) {
            true => self.payload.split_first()?,
            false => (&0, self.payload),
        };
        let start = usize::from(self.has_flag(flag::PRIORITY)) * PRIORITY_BYTES;
        payload.get(start..payload.len().checked_sub(usize::from(*padding_bytes))?)
    }

    /// Appends the acknowledgement of this frame, if it is a `SETTINGS` or `PING` that needs one.
    pub fn write_acknowledgement(&self, output: &mut Vec<u8>) {
        let payload = match self.frame_type {
            _ if self.has_flag(flag::ACK) => return,
            frame_type::SETTINGS => &[],
            frame_type::PING => self.payload,
            _ => return,
        };
        write_frame(output, self.frame_type, flag::ACK, 0, payload);
    }
}

pub fn write_frame(
    output: &mut Vec<u8>,
    frame_type: u8,
    flags: u8,
    stream_id: u32,
    payload: &[u8],
) {
    output.extend_from_slice(&((payload.len() as u32) << 8 | u32::from(frame_type)).to_be_bytes());
    output.push(flags);
    output.extend_from_slice(&stream_id.to_be_bytes());
    output.extend_from_slice(payload);
}
