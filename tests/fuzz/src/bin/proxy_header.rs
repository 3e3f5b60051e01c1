//! PROXY v1 and v2: no response is sent without a header, and the client address is the header's
//! source address.
#![no_main]

use std::net::IpAddr;

use carom_fuzz::{FINAL_REQUEST, PROXY_ADDRESS, record_transcript};

const PROXY_V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let stream = [bytes, FINAL_REQUEST].concat();
    let transcript = record_transcript(&stream, true);
    if transcript.statuses.is_empty() {
        return;
    }
    let source_address = match stream.strip_prefix(PROXY_V2_SIGNATURE) {
        Some([0x21, 0x10..=0x12, _, _, address_bytes @ ..]) => {
            IpAddr::from(*address_bytes.first_chunk::<4>().unwrap())
        }
        Some([0x21, 0x20..=0x22, _, _, address_bytes @ ..]) => {
            IpAddr::from(*address_bytes.first_chunk::<16>().unwrap())
        }
        Some(_) => PROXY_ADDRESS.into(),
        None => match String::from_utf8_lossy(&stream)
            .split([' ', '\r'])
            .collect::<Vec<_>>()[..]
        {
            ["PROXY", "TCP4" | "TCP6", source, ..] => source.parse().unwrap(),
            ["PROXY", "UNKNOWN", ..] => PROXY_ADDRESS.into(),
            _ => panic!("responded without a PROXY header: {transcript:?}"),
        },
    };
    // A source that is itself a trusted proxy may specify another client in `X-Forwarded-For`.
    let source_address = source_address.to_canonical();
    let has_forwarded_for = String::from_utf8_lossy(bytes)
        .to_lowercase()
        .contains("x-forwarded-for");
    if source_address != IpAddr::from(PROXY_ADDRESS) || !has_forwarded_for {
        assert!(
            transcript
                .clients
                .iter()
                .all(|&client| client == source_address)
        );
    }
});
