//! Concurrent streams, flow control, timeouts and graceful shutdown.

use carom::server::WakeupBatch;
use carom::server::message::{BodyStream, Response};
use crossbeam::channel::unbounded;

use super::frames::*;
use crate::engine_harness::EngineHarness;
use crate::mock_handler::{generate_pattern, make_text_response};

fn send_deferred_response(harness: &mut EngineHarness, response: Response) -> Output {
    (harness.handler.take_responder()).send_response(response, &mut WakeupBatch::default());
    harness.run_until_idle().take_frames()
}

#[test]
fn pending_request_delays_no_other_stream() {
    let mut harness = EngineHarness::open_http2();
    let frames = [
        build_get(1, "/defer"),
        build_get(3, "/miss"),
        build_post_head(5, "/body", &[]),
        build_get(7, "/hit"),
    ];
    assert_eq!(
        harness.send(frames.concat()).take_frames().get_statuses(),
        [(7, 302)]
    );
    harness.handler.resume_request("found");
    assert_eq!(
        harness.run_until_idle().take_frames().streams[&3].body,
        "found"
    );
    let output = send_deferred_response(&mut harness, make_text_response("late"));
    assert_eq!(output.streams[&1].body, "late");
}

#[test]
fn each_stream_has_its_own_timeout() {
    let mut harness = EngineHarness::open_http2();
    harness.send(
        [
            build_get(1, "/miss?2000"),
            build_get(3, "/miss?1000"),
            build_post_head(5, "/body", &[]),
        ]
        .concat(),
    );
    assert_eq!(harness.advance_ms(999).take_frames().get_statuses(), []);
    assert_eq!(
        harness.advance_ms(1).take_frames().get_statuses(),
        [(3, 503)]
    );
    assert_eq!(
        harness.advance_ms(1000).take_frames().get_statuses(),
        [(1, 503)]
    );
    assert_eq!(
        harness.advance_ms(28_000).take_frames().get_statuses(),
        [(5, 408)]
    );
    assert_eq!(
        harness
            .send(build_get(7, "/hit"))
            .take_frames()
            .get_statuses(),
        [(7, 302)]
    );
}

#[test]
fn response_body_obeys_stream_and_connection_windows() {
    let mut harness = EngineHarness::open_http2();
    let mut body = String::new();
    for (frames, expected_length) in [
        (
            [build_initial_window(10), build_get(1, "/bytes?300000")].concat(),
            10,
        ),
        // The window becomes negative.
        (
            [build_initial_window(0), build_window_update(1, 15)].concat(),
            15,
        ),
        (build_initial_window(1 << 20), 65_535),
        (build_window_update(0, 1), 65_536),
        (build_window_update(0, 1 << 20), 300_000),
    ] {
        let stream = harness
            .send(frames)
            .take_frames()
            .streams
            .remove(&1)
            .unwrap();
        body += &stream.body;
        assert_eq!(
            (body.len(), stream.is_ended),
            (expected_length, expected_length == 300_000)
        );
    }
    assert_eq!(body, generate_pattern(300_000));
}

#[test]
fn stalled_streams_share_connection_window() {
    let mut harness = EngineHarness::open_http2();
    harness.send(
        [
            build_initial_window(1 << 20),
            build_get(1, "/bytes?1000000"),
            build_get(3, "/bytes?10"),
        ]
        .concat(),
    );
    for _ in 0..2 {
        harness.send([build_window_update(0, 1000), build_window_update(1, 1000)].concat());
    }
    assert_eq!(harness.take_frames().get_statuses(), [(3, 200)]);
}

#[test]
fn streamed_response_waits_for_window_and_reports_truncation() {
    let mut harness = EngineHarness::open_http2();
    harness.send([build_initial_window(0), build_get(1, "/defer")].concat());
    let (chunk_sender, chunks) = unbounded();
    chunk_sender.send(Ok(b"second".to_vec())).unwrap();
    chunk_sender.send(Err("the database is gone")).unwrap();
    let response =
        make_text_response("first").with_body_stream(BodyStream::new("owner", chunks.into_iter()));
    assert_eq!(
        send_deferred_response(&mut harness, response).streams[&1].body,
        ""
    );
    assert_eq!(chunk_sender.len(), 2);

    let mut bytes = harness.send(build_window_update(1, 100)).take_bytes();
    crate::loopback::wait_until("the stream is reset", || {
        bytes.extend(harness.run_until_idle().take_bytes());
        !Output::parse(&bytes).get_resets().is_empty()
    });
    let stream = &Output::parse(&bytes).streams[&1];
    assert_eq!(
        (&*stream.body, stream.is_ended, stream.reset_code),
        ("firstsecond", false, Some(INTERNAL_ERROR))
    );
}

#[test]
fn chunk_timeout_excludes_time_without_window() {
    let mut harness = EngineHarness::open_http2();
    harness.send([build_initial_window(0), build_get(1, "/defer")].concat());
    let chunks = std::iter::empty::<Result<Vec<u8>, String>>();
    let response = make_text_response("ab").with_body_stream(BodyStream::new("owner", chunks));
    send_deferred_response(&mut harness, response);
    harness
        .advance_ms(40_000)
        .send(build_window_update(1, 1))
        .advance_ms(40_000);

    // The timeout check runs after the chunk's last byte, and before the next chunk is requested.
    (harness.engine).handle_input(&mut harness.connection, &build_window_update(1, 1));
    harness.engine.process_backlog(&mut harness.connection);
    harness.engine.handle_timeout(&mut harness.connection);
    let mut bytes = Vec::new();
    crate::loopback::wait_until("the stream ends", || {
        bytes.extend(harness.run_until_idle().take_bytes());
        let stream = &Output::parse(&bytes).streams[&1];
        assert_eq!(stream.reset_code, None);
        stream.is_ended
    });
}

#[test]
fn body_gets_window_only_after_authorization() {
    let mut harness = EngineHarness::open_http2();
    let head = build_post_head(1, "/body?authorize", &[("expect", "100-continue")]);
    let output = harness
        .send([head, build_frame(DATA, 0, 1, "early")].concat())
        .take_frames();
    assert_eq!(output, Output::default());
    let stream = &send_deferred_response(&mut harness, Response::new(100)).streams[&1];
    assert!(stream.statuses == [100] && stream.window_increment > 0);
    assert_eq!(
        harness
            .send(build_frame(DATA, END_STREAM, 1, "!"))
            .take_frames()
            .streams[&1]
            .body,
        "early!"
    );

    harness.send(
        [
            build_post_head(3, "/body?authorize", &[]),
            build_frame(DATA, END_STREAM, 3, "a"),
        ]
        .concat(),
    );
    assert_eq!(
        send_deferred_response(&mut harness, Response::new(403)).get_statuses(),
        [(3, 403)]
    );

    let frames = [
        build_post_head(5, "/body?authorize", &[]),
        build_frame(DATA, 0, 5, [0; 1 << 14]).repeat(4),
    ];
    assert_eq!(
        harness.send(frames.concat()).take_frames().get_resets(),
        [(5, FLOW_CONTROL_ERROR)]
    );
}

#[test]
fn rejected_body_keeps_connection_open() {
    let mut harness = EngineHarness::open_http2();
    let frames = [
        build_post_head(1, "/locked", &[]),
        build_post_head(3, "/small", &[("content-length", "17")]),
        build_post_head(5, "/small", &[]),
        [1, 3, 5]
            .map(|id| build_frame(DATA, 0, id, [b'a'; 17]))
            .concat(),
        build_request(1, &encode_fields(&[("trailer", "a")])),
        build_request(7, &encode_head("HEAD", "/bytes?9", &[])),
    ];
    let output = harness.send(frames.concat()).take_frames();
    assert_eq!(
        output.get_statuses(),
        [(1, 401), (3, 413), (5, 413), (7, 200)]
    );
    assert_eq!(output.get_resets(), []);
    assert_eq!(
        harness.advance_ms(2000).take_frames().get_resets(),
        [(3, NO_ERROR), (5, NO_ERROR)]
    );
    assert_eq!((&*output.streams[&7].body, output.goaways.len()), ("", 0));
}

#[test]
fn drain_serves_streams_in_transit_and_refuses_later_ones() {
    let mut harness = EngineHarness::open_http2();
    harness.engine.start_draining();
    assert_eq!(
        harness.send(build_get(1, "/defer")).take_frames().goaways,
        []
    );
    assert_eq!(
        harness.advance_ms(2000).take_frames().goaways,
        [(u32::MAX >> 1, NO_ERROR)]
    );
    assert_eq!(
        harness
            .send(build_get(3, "/hit"))
            .take_frames()
            .get_statuses(),
        [(3, 302)]
    );
    assert_eq!(
        harness.advance_ms(1000).take_frames().goaways,
        [(3, NO_ERROR)]
    );
    assert_eq!(
        harness
            .send(build_get(5, "/hit"))
            .take_frames()
            .get_resets(),
        [(5, REFUSED_STREAM)]
    );
    assert!(!harness.connection.is_finished());
    assert_eq!(
        send_deferred_response(&mut harness, Response::new(201)).get_statuses(),
        [(1, 201)]
    );
    assert!(harness.connection.is_finished());
}

#[test]
fn connection_shuts_down_when_idle() {
    let mut harness = EngineHarness::open_http2();
    assert_eq!(harness.advance_ms(619_000).take_frames().goaways, []);
    assert_eq!(
        harness
            .advance_ms(1000)
            .advance_ms(1000)
            .take_frames()
            .goaways
            .len(),
        2
    );
    assert!(harness.connection.is_finished());
}

#[test]
fn highest_stream_id_times_out_like_any_other() {
    let (mut harness, stream_id) = (EngineHarness::open_http2(), u32::MAX >> 1);
    let output = harness
        .send(build_get(stream_id, "/miss?10"))
        .advance_ms(10)
        .take_frames();
    assert_eq!(output.get_statuses(), [(stream_id, 503)]);
}
