//! Responses do not depend on how the input stream is split into reads.

use carom::server::ListenerKind;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::client_address::{PROXY_V1_HEADER, build_proxy_v2_header, make_proxy_config};
use crate::engine_harness::EngineHarness;
use crate::loopback::{format_get, format_post, format_post_with_body};

fn generate_request() -> impl Strategy<Value = String> {
    let path = || select(vec!["/body", "/miss"]);
    let body = || "[a0-2\r\n:; ]{1,40}";
    let chunked = (
        path(),
        vec(body(), 0..4),
        select(vec!["", ";a=b"]),
        select(vec!["", "A: b\r\n"]),
    );
    prop_oneof![
        8 => select(vec!["/hit?a", "/miss", "/dropped", "/client", "/empty", "http://x/y?z"]).prop_map(format_get),
        4 => (path(), body()).prop_map(|(path, body)| format_post_with_body(path, &body)),
        4 => chunked.prop_map(|(path, chunks, extension, trailer)| {
            let encode_chunk = |data: &String| format!("{:x}{extension}\r\n{data}\r\n", data.len());
            let chunks: String = chunks.iter().map(encode_chunk).collect();
            format!("{}{chunks}0\r\n{trailer}\r\n", format_post(path, "Transfer-Encoding: chunked"))
        }),
        2 => select(vec![
            "\r\n",
            "HEAD /bytes?9 HTTP/1.1\nHost: h\n\n",
            "GET /hit HTTP/1.0\r\nConnection: keep-alive\r\n\r\n",
            "GET /miss HTTP/1.0\r\n\r\n",
        ]).prop_map(String::from),
    ]
}

/// Generates a PROXY header and requests. In half of the cases, one or two bytes are corrupted.
fn generate_stream() -> impl Strategy<Value = Vec<u8>> {
    let preamble = select(vec![PROXY_V1_HEADER.into(), build_proxy_v2_header(0x21)]);
    let corruptions = prop_oneof![Just(vec![]), vec(any::<(Index, u8)>(), 1..3)];
    (preamble, vec(generate_request(), 1..8), corruptions).prop_map(
        |(mut bytes, requests, corruptions)| {
            bytes.extend(requests.concat().bytes());
            for (position, byte) in corruptions {
                *position.get_mut(&mut bytes) = byte & 0x7f;
            }
            bytes
        },
    )
}

fn collect_output<'a>(reads: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut harness =
        EngineHarness::with_config(&make_proxy_config(), "10.0.0.1", ListenerKind::Public);
    for read in reads {
        harness.send(read);
        while harness.handler.try_resume_request("found") {
            harness.run_until_idle();
        }
    }
    harness.close_input().take_output()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(9112),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn responses_are_independent_of_read_boundaries(bytes in generate_stream(), split_points in vec(any::<Index>(), 1..8)) {
        let mut split_points: Vec<_> = split_points.iter().map(|split| split.index(bytes.len())).collect();
        split_points.extend([0, bytes.len()]);
        split_points.sort_unstable();
        let expected_output = collect_output([&bytes[..]]);
        prop_assert_eq!(&collect_output(split_points.windows(2).map(|split| &bytes[split[0]..split[1]])), &expected_output);
        prop_assert_eq!(&collect_output(bytes.chunks(1)), &expected_output);
    }
}
