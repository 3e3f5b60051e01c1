//! Chunked bodies: any bytes round-trip through chunked encoding, and parsing is independent of
//! read boundaries.
#![no_main]

use carom_fuzz::{FINAL_REQUEST, record_transcript};

const HEAD_PREFIX: &str = "POST /body HTTP/1.1\r\nHost: h\r\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let head = format!("{HEAD_PREFIX}Transfer-Encoding: chunked\r\n\r\n");
    record_transcript(&[head.as_bytes(), bytes, FINAL_REQUEST].concat(), false);

    let mut chunked_request = head.into_bytes();
    for chunk in bytes.split_inclusive(|&byte| byte == b'\n') {
        chunked_request
            .extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    chunked_request.extend([b"0\r\n\r\n", FINAL_REQUEST].concat());
    let head = format!("{HEAD_PREFIX}Content-Length: {}\r\n\r\n", bytes.len());
    let expected_transcript =
        record_transcript(&[head.as_bytes(), bytes, FINAL_REQUEST].concat(), false);
    assert_eq!(expected_transcript.statuses, [200, 200]);
    assert_eq!(
        record_transcript(&chunked_request, false),
        expected_transcript
    );
});
