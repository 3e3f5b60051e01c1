//! Malformed frames, header blocks and requests (RFC 9113, sections 4 to 8).

use super::frames::*;
use crate::engine_harness::EngineHarness;

#[test]
fn connection_errors_send_goaway_after_earlier_responses() {
    let head = encode_head("GET", "/hit", &[]);
    let build_block = |suffix: &[u8]| build_request(5, &[&head, suffix].concat());
    let open_block = build_frame(HEADERS, 0, 5, &head);
    for (description, frames, expected_code) in [
        ("an even stream id", build_get(4, "/hit"), PROTOCOL_ERROR),
        ("stream id 0", build_get(0, "/hit"), PROTOCOL_ERROR),
        ("a lower stream id", build_get(1, "/hit"), PROTOCOL_ERROR),
        (
            "DATA on an idle stream",
            build_frame(DATA, 0, 5, "a"),
            PROTOCOL_ERROR,
        ),
        ("a reset of an idle stream", build_reset(5), PROTOCOL_ERROR),
        (
            "a window of an idle stream",
            build_window_update(5, 1),
            PROTOCOL_ERROR,
        ),
        (
            "a window increment of 0",
            build_window_update(0, 0),
            PROTOCOL_ERROR,
        ),
        (
            "a window overflow",
            build_window_update(0, u32::MAX >> 1),
            FLOW_CONTROL_ERROR,
        ),
        (
            "an initial window overflow",
            build_initial_window(1 << 31),
            FLOW_CONTROL_ERROR,
        ),
        (
            "a small frame size setting",
            build_frame(SETTINGS, 0, 0, [0, 5, 0, 0, 1, 0]),
            PROTOCOL_ERROR,
        ),
        (
            "a short SETTINGS",
            build_frame(SETTINGS, 0, 0, [0]),
            FRAME_SIZE_ERROR,
        ),
        (
            "a short PING",
            build_frame(PING, 0, 0, [0]),
            FRAME_SIZE_ERROR,
        ),
        (
            "PING on a stream",
            build_frame(PING, 0, 3, [0; 8]),
            PROTOCOL_ERROR,
        ),
        (
            "a push",
            build_frame(PUSH_PROMISE, END_HEADERS, 3, [0; 4]),
            PROTOCOL_ERROR,
        ),
        (
            "an oversized frame",
            build_frame(DATA, 0, 3, [0; 16_385]),
            FRAME_SIZE_ERROR,
        ),
        (
            "excess padding",
            build_frame(HEADERS, END_HEADERS | PADDED, 5, [1]),
            PROTOCOL_ERROR,
        ),
        (
            "a stray CONTINUATION",
            build_frame(CONTINUATION, END_HEADERS, 3, &head),
            PROTOCOL_ERROR,
        ),
        (
            "an interrupted block",
            [open_block, build_get(7, "/hit")].concat(),
            PROTOCOL_ERROR,
        ),
        ("index 0", build_block(&[0x80]), COMPRESSION_ERROR),
        (
            "an index beyond the table",
            build_block(&[0x80 | 62]),
            COMPRESSION_ERROR,
        ),
        (
            "a truncated string",
            build_block(&[0x0f, 43, 5, b'a']),
            COMPRESSION_ERROR,
        ),
        (
            "an overlong integer",
            build_block(&[0xff; 12]),
            COMPRESSION_ERROR,
        ),
        ("a late table size", build_block(&[0x20]), COMPRESSION_ERROR),
        (
            "an oversized table",
            build_request(5, &[0x3f, 0xe2, 0x1f]),
            COMPRESSION_ERROR,
        ),
        (
            "Huffman padding of zeros",
            build_block(&[0x0f, 43, 0x81, 0x18]),
            COMPRESSION_ERROR,
        ),
        (
            "a byte of Huffman padding",
            build_block(&[0x0f, 43, 0x82, 0x1f, 0xff]),
            COMPRESSION_ERROR,
        ),
        (
            "Huffman EOS",
            build_block(&[0x0f, 43, 0x84, 0xff, 0xff, 0xff, 0xff]),
            COMPRESSION_ERROR,
        ),
    ] {
        let mut harness = EngineHarness::open_http2();
        let output = harness
            .send([build_get(3, "/hit"), frames, build_get(9, "/hit")].concat())
            .take_frames();
        assert_eq!(output.get_statuses(), [(3, 302)], "{description}");
        assert_eq!(output.goaways, [(3, expected_code)], "{description}");
        assert!(harness.connection.is_finished(), "{description}");
    }
}

#[test]
fn invalid_preface_closes_connection() {
    for input in [
        b"PRI * HTTP/2.0\r\n\r\nXX\r\n\r\n".to_vec(),
        [PREFACE, &build_get(1, "/hit")].concat(),
    ] {
        let output = EngineHarness::new().send(input).take_frames();
        assert_eq!(
            (output.goaways, output.streams.len()),
            (vec![(0, PROTOCOL_ERROR)], 0)
        );
    }
}

#[test]
fn malformed_request_resets_only_its_stream() {
    let (method, scheme, path) = ((":method", "GET"), (":scheme", "http"), (":path", "/hit"));
    let invalid_fields = [
        ("Upper", "a"),
        ("a b", "a"),
        ("a:b", "a"),
        ("", "a"),
        ("é", "a"),
        (":status", "200"),
        (":path", "/hit"),
        ("a", " a"),
        ("a", "a\t"),
        ("a", "a\r\nb: c"),
        ("a", "a long value that ends in \0"),
        ("connection", "close"),
        ("keep-alive", "1"),
        ("proxy-connection", "a"),
        ("upgrade", "h2c"),
        ("transfer-encoding", "chunked"),
        ("te", "gzip"),
        ("host", "other"),
        ("content-length", "1"),
        ("content-length", "+0"),
    ];
    let blocks = (invalid_fields
        .iter()
        .map(|&field| encode_head("GET", "/hit", &[field])))
    .chain([
        encode_fields(&[scheme, path]),
        encode_fields(&[method, path]),
        encode_fields(&[method, scheme]),
        encode_fields(&[method, scheme, ("a", "b"), path]),
        encode_head("GET", "", &[]),
        encode_head("GET", "*", &[]),
        encode_head("G T", "/hit", &[]),
    ]);
    for block in blocks {
        let frames = [build_request(1, &block), build_get(3, "/hit")].concat();
        let output = EngineHarness::open_http2().send(frames).take_frames();
        let actual = (output.get_resets(), output.get_statuses());
        assert_eq!(
            actual,
            (vec![(1, PROTOCOL_ERROR)], vec![(3, 302)]),
            "{}",
            block.escape_ascii()
        );
    }
}

/// A load balancer would turn a reset into a 502.
#[test]
fn client_errors_get_same_status_as_over_http1() {
    let long_value = "a".repeat(70_000);
    for (block, expected_status) in [
        (encode_head("GET", "/a b", &[]), 400),
        (encode_head("GET", "/hit", &[("a", "b\x01")]), 400),
        (encode_head("GET", "/hit", &[("expect", "more")]), 417),
        (encode_head("GET", "/hit", &[("a", &long_value)]), 431),
        (
            encode_fields(&[(":method", "CONNECT"), (":authority", "h:1")]),
            501,
        ),
        (
            encode_head(
                "GET",
                "/hit",
                &[("te", "trailers"), ("host", "H"), ("x_1", "a\tb")],
            ),
            302,
        ),
    ] {
        let frames = [build_request(1, &block), build_get(3, "/hit")].concat();
        let output = EngineHarness::open_http2().send(frames).take_frames();
        assert_eq!(output.get_statuses(), [(1, expected_status), (3, 302)]);
    }
}

#[test]
fn body_must_match_content_length() {
    for (length, frames, expected_code) in [
        ("2", build_frame(DATA, END_STREAM, 1, "a"), PROTOCOL_ERROR),
        ("2", build_frame(DATA, 0, 1, "abc"), PROTOCOL_ERROR),
        (
            "0",
            build_request(1, &encode_fields(&[(":path", "/")])),
            PROTOCOL_ERROR,
        ),
        (
            "0",
            build_frame(DATA, END_STREAM, 1, "").repeat(2),
            STREAM_CLOSED,
        ),
    ] {
        let mut harness = EngineHarness::open_http2();
        harness.send(build_post_head(1, "/defer", &[("content-length", length)]));
        assert_eq!(
            harness.send(frames).take_frames().get_resets(),
            [(1, expected_code)]
        );
    }
}

#[test]
fn padding_priority_and_unknown_frames_are_ignored() {
    let block = [
        &[2, 0, 0, 0, 0, 9][..],
        &encode_head("POST", "/body", &[]),
        &[0, 0],
    ]
    .concat();
    let frames = [
        build_frame(PRIORITY, 0, 7, [0; 5]),
        build_frame(HEADERS, END_HEADERS | PADDED | 0x20, 1, block),
        build_frame(0xee, 0xff, 1, "unknown"),
        build_frame(PING, 0, 0, "12345678"),
        build_frame(DATA, PADDED, 1, "\x03ab\0\0\0"),
        build_request(1, &encode_fields(&[("trailer", "a")])),
    ];
    let output = EngineHarness::open_http2()
        .send(frames.concat())
        .take_frames();
    assert_eq!(
        (output.get_statuses(), &*output.streams[&1].body),
        (vec![(1, 200)], "ab")
    );
    assert_eq!(output.ping_payloads, [b"12345678"]);
}
