//! Builds frames, and summarizes the server's output for each stream.

use std::collections::BTreeMap;

use crate::engine_harness::EngineHarness;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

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

pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;
pub const PADDED: u8 = 8;

pub const NO_ERROR: u32 = 0;
pub const PROTOCOL_ERROR: u32 = 1;
pub const INTERNAL_ERROR: u32 = 2;
pub const FLOW_CONTROL_ERROR: u32 = 3;
pub const STREAM_CLOSED: u32 = 5;
pub const FRAME_SIZE_ERROR: u32 = 6;
pub const REFUSED_STREAM: u32 = 7;
pub const CANCEL: u32 = 8;
pub const COMPRESSION_ERROR: u32 = 9;
pub const ENHANCE_YOUR_CALM: u32 = 11;

pub fn build_frame(kind: u8, flags: u8, stream_id: u32, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let payload = payload.as_ref();
    let length = (payload.len() as u32).to_be_bytes();
    [
        &length[1..],
        &[kind, flags],
        &stream_id.to_be_bytes(),
        payload,
    ]
    .concat()
}

pub fn build_window_update(stream_id: u32, increment: u32) -> Vec<u8> {
    build_frame(WINDOW_UPDATE, 0, stream_id, increment.to_be_bytes())
}

pub fn build_reset(stream_id: u32) -> Vec<u8> {
    build_frame(RST_STREAM, 0, stream_id, CANCEL.to_be_bytes())
}

pub fn build_initial_window(window: u32) -> Vec<u8> {
    build_frame(
        SETTINGS,
        0,
        0,
        [&[0, 4][..], &window.to_be_bytes()].concat(),
    )
}

pub fn encode_string(text: &str) -> Vec<u8> {
    let mut bytes = vec![text.len().min(127) as u8];
    if let Some(mut excess) = text.len().checked_sub(127) {
        while excess >= 128 {
            bytes.push(excess as u8 | 128);
            excess >>= 7;
        }
        bytes.push(excess as u8);
    }
    [&bytes, text.as_bytes()].concat()
}

/// Encodes each field as a literal without indexing.
pub fn encode_fields(fields: &[(&str, &str)]) -> Vec<u8> {
    (fields.iter())
        .flat_map(|(name, value)| [vec![0], encode_string(name), encode_string(value)].concat())
        .collect()
}

pub fn encode_head(method: &str, path: &str, fields: &[(&str, &str)]) -> Vec<u8> {
    let pseudo_headers = [
        (":method", method),
        (":scheme", "http"),
        (":authority", "h"),
        (":path", path),
    ];
    encode_fields(&[&pseudo_headers, fields].concat())
}

/// Splits `block` into `HEADERS` and `CONTINUATION` frames of `fragment_bytes`.
pub fn build_header_frames(
    stream_id: u32,
    flags: u8,
    block: &[u8],
    fragment_bytes: usize,
) -> Vec<u8> {
    let last_index = (block.len() - 1) / fragment_bytes;
    let build_fragment = |(index, fragment)| {
        let (kind, flags) = if index == 0 {
            (HEADERS, flags)
        } else {
            (CONTINUATION, 0)
        };
        let end_flag = if index == last_index { END_HEADERS } else { 0 };
        build_frame(kind, flags | end_flag, stream_id, fragment)
    };
    block
        .chunks(fragment_bytes)
        .enumerate()
        .flat_map(build_fragment)
        .collect()
}

pub fn build_request(stream_id: u32, block: &[u8]) -> Vec<u8> {
    build_header_frames(stream_id, END_STREAM, block, 1 << 14)
}

pub fn build_get(stream_id: u32, path: &str) -> Vec<u8> {
    build_request(stream_id, &encode_head("GET", path, &[]))
}

pub fn build_post_head(stream_id: u32, path: &str, fields: &[(&str, &str)]) -> Vec<u8> {
    build_frame(
        HEADERS,
        END_HEADERS,
        stream_id,
        encode_head("POST", path, fields),
    )
}

#[derive(Debug, Default, PartialEq)]
pub struct StreamOutput {
    pub statuses: Vec<u16>,
    pub body: String,
    pub is_ended: bool,
    pub reset_code: Option<u32>,
    pub window_increment: u32,
}

#[derive(Debug, Default, PartialEq)]
pub struct Output {
    pub streams: BTreeMap<u32, StreamOutput>,
    /// The last stream id and the error code of each `GOAWAY`.
    pub goaways: Vec<(u32, u32)>,
    pub ping_payloads: Vec<Vec<u8>>,
}

impl Output {
    pub fn parse(mut bytes: &[u8]) -> Self {
        let read_u32 = |bytes: &[u8]| u32::from_be_bytes(*bytes.first_chunk().unwrap());
        let mut output = Self::default();
        while let Some(header) = bytes.split_off(..9) {
            let payload = bytes.split_off(..read_u32(header) as usize >> 8).unwrap();
            assert!(payload.len() <= 1 << 14);
            let (kind, flags, stream_id) = (header[3], header[4], read_u32(&header[5..]));
            if stream_id == 0 {
                match kind {
                    GOAWAY => output
                        .goaways
                        .push((read_u32(payload), read_u32(&payload[4..]))),
                    PING => output.ping_payloads.push(payload.to_vec()),
                    _ => {}
                }
                continue;
            }
            let stream = output.streams.entry(stream_id).or_default();
            assert!(!(stream.is_ended && matches!(kind, HEADERS | DATA)));
            match kind {
                // After a table size update, and the name and length of `:status`.
                HEADERS => stream
                    .statuses
                    .push(str::from_utf8(&payload[3..6]).unwrap().parse().unwrap()),
                DATA => stream.body += &String::from_utf8_lossy(payload),
                RST_STREAM => stream.reset_code = Some(read_u32(payload)),
                WINDOW_UPDATE => stream.window_increment += read_u32(payload),
                _ => assert_eq!(kind, CONTINUATION),
            }
            stream.is_ended |= matches!(kind, HEADERS | DATA) && flags & END_STREAM != 0;
        }
        assert_eq!(bytes, b"");
        output
    }

    /// The status of each stream that has ended.
    pub fn get_statuses(&self) -> Vec<(u32, u16)> {
        (self.streams.iter().filter(|(_, stream)| stream.is_ended))
            .filter_map(|(&id, stream)| Some((id, *stream.statuses.last()?)))
            .collect()
    }

    pub fn get_resets(&self) -> Vec<(u32, u32)> {
        (self.streams.iter())
            .filter_map(|(&id, stream)| Some((id, stream.reset_code?)))
            .collect()
    }
}

impl EngineHarness {
    /// A connection that has exchanged the preface and the settings.
    pub fn open_http2() -> Self {
        let mut harness = Self::new();
        harness
            .send([PREFACE, &build_frame(SETTINGS, 0, 0, [])].concat())
            .take_frames();
        harness
    }

    pub fn take_frames(&mut self) -> Output {
        Output::parse(&self.take_bytes())
    }
}
