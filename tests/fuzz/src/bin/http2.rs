//! HTTP/2 frames and HPACK: the output is independent of read boundaries, consists of valid frames,
//! and the handler sees only valid requests.
#![no_main]

use carom_fuzz::{ResponseMode, record_transcript_in_mode, run_echo_connection, split_randomly};

const PREFACE_AND_SETTINGS: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
/// `:method: GET` and `:scheme: http`.
const REQUEST_PREFIX: &[u8] = b"\x82\x86";

/// Expands a compact encoding, in which most mutations keep the framing valid: the type, the flags,
/// the stream id and the length take one byte each.
fn expand_frames(mut input: &[u8]) -> Vec<u8> {
    let mut bytes = PREFACE_AND_SETTINGS.to_vec();
    while let Some((&[kind, flags, stream_id, length], remainder)) = input.split_first_chunk() {
        let payload;
        (payload, input) = remainder.split_at(remainder.len().min(length.into()));
        let (kind, payload) = match kind % 16 {
            11 => return [&bytes, remainder].concat(),
            12 => (0, payload.repeat(64)),
            13 => (9, payload.repeat(64)),
            14 | 15 => (1, [REQUEST_PREFIX, payload].concat()),
            kind => (kind, payload.to_vec()),
        };
        bytes.extend(&(payload.len() as u32).to_be_bytes()[1..]);
        bytes.extend([kind, flags, 0, 0, 0, stream_id]);
        bytes.extend(payload);
    }
    bytes
}

fn assert_valid_frames(mut output: &[u8]) {
    let mut ended_streams = Vec::new();
    while let Some(&[0, high, low, kind, flags, _, _, _, stream_id]) = output.split_off(..9) {
        let length = usize::from(u16::from_be_bytes([high, low]));
        assert!(length <= 1 << 14 && output.split_off(..length).is_some());
        if kind <= 1 {
            assert!(stream_id % 2 == 1 && !ended_streams.contains(&stream_id));
            ended_streams.extend((flags & 1 == 1).then_some(stream_id));
        }
    }
    assert_eq!(output, b"");
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let bytes = expand_frames(input);
    if bytes.len() < 40_000 {
        record_transcript_in_mode(&bytes, false, ResponseMode::Empty);
    }
    // Whether a reset or a window update precedes an asynchronous response does depend on the reads.
    for reads in [vec![&bytes[..]], split_randomly(&bytes)] {
        assert_valid_frames(&run_echo_connection(reads, false, ResponseMode::Echo).1);
    }
});
