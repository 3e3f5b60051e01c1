//! Floods and stalled peers cost bounded memory and time.

use std::sync::atomic::Ordering::SeqCst;

use carom::server::http2::limits::{MAX_CANCELLED_STREAMS, MAX_CONCURRENT_STREAMS};

use super::frames::*;
use crate::engine_harness::EngineHarness;

fn iter_stream_ids(count: usize) -> impl Iterator<Item = u32> {
    (1..).step_by(2).take(count)
}

#[test]
fn excess_streams_are_refused_and_still_update_hpack_table() {
    let mut harness = EngineHarness::open_http2();
    harness.send(
        iter_stream_ids(MAX_CONCURRENT_STREAMS)
            .flat_map(|id| build_get(id, "/miss"))
            .collect::<Vec<_>>(),
    );
    let head = encode_head("GET", "/header?a", &[]);
    let block = [
        head.clone(),
        vec![0x40],
        encode_string("a"),
        encode_string("indexed"),
    ]
    .concat();
    assert_eq!(
        harness
            .send(build_request(1001, &block))
            .take_frames()
            .get_resets(),
        [(1001, REFUSED_STREAM)]
    );
    harness.handler.resume_request("");
    let output = harness
        .run_until_idle()
        .send(build_request(1003, &[head, vec![0x80 | 62]].concat()))
        .take_frames();
    assert_eq!(output.streams[&1003].body, "indexed");
}

#[test]
fn rapid_resets_start_bounded_work_and_keep_connection() {
    let mut harness = EngineHarness::open_http2();
    for id in iter_stream_ids(20_000) {
        harness.send([build_get(id, "/miss"), build_reset(id)].concat());
    }
    assert_eq!(harness.take_frames().goaways, []);
    assert_eq!(
        harness.handler.stats.request_count.load(SeqCst),
        MAX_CANCELLED_STREAMS
    );
    let statuses = harness.handler.get_reported_responses();
    assert_eq!(
        statuses.iter().filter(|(_, status)| *status == 499).count(),
        MAX_CANCELLED_STREAMS
    );

    while harness.handler.try_resume_request("late") {}
    let output = harness
        .run_until_idle()
        .send(build_get(50_001, "/hit"))
        .take_frames();
    assert_eq!(output.get_statuses(), [(50_001, 302)]);
}

#[test]
fn control_frame_floods_close_connection() {
    let open_block = build_frame(HEADERS, 0, 3, [0x82]);
    for (prefix, frame) in [
        (vec![], build_frame(PING, 0, 0, [0; 8])),
        (vec![], build_frame(SETTINGS, 0, 0, [])),
        (vec![], build_frame(PRIORITY, 0, 1, [0; 5])),
        (vec![], build_frame(0xee, 0, 0, [])),
        (vec![], build_frame(DATA, 0, 1, [])),
        (vec![], build_frame(DATA, PADDED, 1, [0])),
        (vec![], build_window_update(0, 1)),
        (vec![], build_reset(1)),
        (open_block.clone(), build_frame(CONTINUATION, 0, 3, [])),
        (open_block, build_frame(CONTINUATION, 0, 3, [0x82; 300])),
    ] {
        let mut harness = EngineHarness::open_http2();
        harness.send([build_post_head(1, "/body", &[]), prefix, frame.repeat(500)].concat());
        assert_eq!(harness.take_frames().goaways, []);
        assert_eq!(
            harness.send(frame.repeat(600)).take_frames().goaways,
            [(1, ENHANCE_YOUR_CALM)]
        );
    }
}

#[test]
fn steady_pings_are_allowed() {
    let mut harness = EngineHarness::open_http2();
    for _ in 0..5 {
        let output = harness
            .advance_ms(1000)
            .send(build_frame(PING, 0, 0, [0; 8]).repeat(900))
            .take_frames();
        assert_eq!(output.ping_payloads.len(), 900);
    }
}

#[test]
fn hpack_expansion_is_bounded() {
    let mut harness = EngineHarness::open_http2();
    let head = encode_head("GET", "/hit", &[]);
    let entry = [
        vec![0x40],
        encode_string("a"),
        encode_string(&"b".repeat(4000)),
    ]
    .concat();
    let build_block = |reference_count| {
        [
            head.clone(),
            entry.clone(),
            vec![0x80 | 62; reference_count],
        ]
        .concat()
    };
    assert_eq!(
        harness
            .send(build_request(1, &build_block(20)))
            .take_frames()
            .get_statuses(),
        [(1, 431)]
    );
    assert_eq!(
        harness
            .send(build_request(3, &build_block(10_000)))
            .take_frames()
            .goaways,
        [(1, ENHANCE_YOUR_CALM)]
    );
}

#[test]
fn small_requests_cannot_fill_output_buffer() {
    let mut harness = EngineHarness::open_http2();
    let path = format!("/hit?{}", "a".repeat(4000));
    let first_block = [vec![0x82, 0x86, 0x44], encode_string(&path)].concat();
    harness.send(build_request(1, &first_block)).take_frames();
    let frames = iter_stream_ids(5000)
        .skip(1)
        .flat_map(|id| build_request(id, &[0x82, 0x86, 0x80 | 62]));
    harness
        .engine
        .handle_input(&mut harness.connection, &frames.collect::<Vec<_>>());
    assert!(harness.engine.output().len() < 256 << 10);
    assert_eq!(
        harness.run_until_idle().take_frames().get_statuses().len(),
        4999
    );
}

#[test]
fn stalled_streams_cannot_fill_output_buffer() {
    let mut harness = EngineHarness::open_http2();
    harness.send([build_initial_window(0), build_window_update(0, 1 << 30)].concat());
    for id in iter_stream_ids(20) {
        harness.send(build_get(id, "/bytes?100000"));
    }
    (harness.engine).handle_input(&mut harness.connection, &build_initial_window(1 << 20));
    harness.engine.process_backlog(&mut harness.connection);
    assert!(harness.engine.output().len() < 256 << 10);
    assert_eq!(
        harness.run_until_idle().take_frames().get_statuses().len(),
        20
    );
}

#[test]
fn stream_without_window_is_reset() {
    let mut harness = EngineHarness::open_http2();
    harness.send(
        [
            build_initial_window(0),
            build_get(1, "/bytes?100000"),
            build_get(3, "/bytes?100000"),
        ]
        .concat(),
    );
    harness.advance_ms(59_000).send(build_window_update(3, 1));
    assert_eq!(
        harness.advance_ms(1000).take_frames().get_resets(),
        [(1, CANCEL)]
    );
    assert_eq!(
        harness.advance_ms(59_000).take_frames().get_resets(),
        [(3, CANCEL)]
    );
}

#[test]
fn incomplete_frame_or_header_block_times_out() {
    let fragment = build_frame(CONTINUATION, 0, 1, [0x82]);
    for (first, second) in [
        (vec![0], vec![0]),
        (build_frame(HEADERS, 0, 1, [0x82]), fragment),
    ] {
        let mut harness = EngineHarness::open_http2();
        harness.send(first).advance_ms(29_000).send(second);
        assert!(!harness.connection.is_finished());
        assert!(harness.advance_ms(1000).connection.is_finished());
    }
}
