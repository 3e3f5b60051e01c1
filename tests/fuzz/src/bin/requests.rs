//! Request streams: responses are independent of read boundaries, and nothing is served after an
//! error response.
#![no_main]

use carom_fuzz::record_transcript;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if bytes.trim_ascii_start().starts_with(b"PRI * HTTP/2") {
        return;
    }
    let transcript = record_transcript(bytes, false);
    let served_count = transcript.clients.len();
    assert!(
        transcript.statuses[..served_count]
            .iter()
            .all(|&status| status == 200)
    );
    assert_eq!(
        transcript.output.matches("\r\nDate: ").count(),
        transcript.statuses.len()
    );
    let close_count = transcript
        .output
        .matches("\r\nConnection: close\r\n")
        .count();
    match transcript.statuses[served_count..] {
        [] => assert!(close_count <= 1),
        [400..=599] => assert_eq!(close_count, 1),
        _ => panic!("responses after an error response: {transcript:?}"),
    }
});
