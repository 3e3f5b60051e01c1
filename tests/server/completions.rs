//! Suspended and deferred requests, which another thread completes.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use carom::metrics::ResponseSource;
use carom::server::WakeupBatch;

use crate::engine_harness::EngineHarness;
use crate::loopback::{format_get, format_post_with_body};
use crate::mock_handler::make_text_response;

#[test]
fn resumed_request_keeps_its_body_and_blocks_later_requests() {
    let mut harness = EngineHarness::new();
    assert_eq!(
        harness
            .send(
                format_get("/hit") + &format_post_with_body("/miss", " it") + &format_get("/port")
            )
            .take_statuses(),
        [302]
    );
    assert_eq!(harness.handler.stats.request_count.load(SeqCst), 2);
    harness.handler.resume_request("found");
    let responses = harness.run_until_idle().take_responses();
    assert_eq!(
        [&responses[0].body, &responses[1].body],
        ["found it", "Public"]
    );
}

#[test]
fn each_response_is_reported_once_with_latency_since_read() {
    let mut harness = EngineHarness::new();
    harness
        .send(format_get("/hit") + &format_get("/miss") + &format_get("/defer"))
        .advance_ms(3);
    harness.handler.resume_request("found");
    harness.run_until_idle().advance_ms(4);
    harness
        .handler
        .take_responder()
        .send_response(make_text_response("done"), &mut WakeupBatch::default());
    harness.run_until_idle();
    let from_millis = Duration::from_millis;
    assert_eq!(
        *harness.handler.stats.responses.lock(),
        [
            (ResponseSource::Lru, 302, from_millis(0)),
            (ResponseSource::Database, 200, from_millis(3)),
            (ResponseSource::Api, 200, from_millis(7))
        ]
    );
}

#[test]
fn repeated_suspension_keeps_original_deadline() {
    let mut harness = EngineHarness::new();
    harness.send(format_get("/miss?1000")).advance_ms(999);
    harness.handler.resume_request("again");
    assert_eq!(harness.run_until_idle().take_output(), "");
    assert!(harness.advance_ms(1).take_response().is_retryable_503());
}

#[test]
fn late_completion_is_not_delivered_to_next_request() {
    let mut harness = EngineHarness::new();
    assert!(
        harness
            .send(format_get("/miss?5") + &format_get("/miss"))
            .advance_ms(5)
            .take_response()
            .is_retryable_503()
    );
    harness.handler.resume_request("late");
    assert_eq!(harness.run_until_idle().take_output(), "");
    harness.handler.resume_request("right");
    assert_eq!(harness.run_until_idle().take_response().body, "right");
}

#[test]
fn completion_for_closed_connection_is_not_delivered_to_reused_slot() {
    let mut harness = EngineHarness::new();
    harness.send(format_get("/miss"));
    let next_connection = harness.engine.open_connection(
        0,
        [192, 0, 2, 2].into(),
        carom::server::ListenerKind::Public,
    );
    harness
        .engine
        .close_connection(std::mem::replace(&mut harness.connection, next_connection));
    harness
        .send(format_get("/miss"))
        .handler
        .resume_request("for the first");
    assert_eq!(harness.run_until_idle().take_output(), "");
    assert_eq!(
        harness.handler.get_reported_responses(),
        [(ResponseSource::Other, 499)]
    );
}

#[test]
fn dropped_completion_sender_returns_503_and_keeps_connection_open() {
    let mut harness = EngineHarness::new();
    assert!(
        harness
            .send(format_get("/dropped") + &format_get("/defer") + &format_get("/hit"))
            .take_response()
            .is_retryable_503()
    );
    drop(harness.handler.take_responder());
    assert_eq!(harness.run_until_idle().take_statuses(), [503, 302]);
    assert_eq!(
        harness.handler.get_reported_responses(),
        [
            (ResponseSource::Other, 503),
            (ResponseSource::Api, 503),
            (ResponseSource::Lru, 302)
        ]
    );
}

#[test]
fn responder_reports_expired_deadline() {
    for (target, is_expired) in [("/defer?0", true), ("/defer", false)] {
        assert_eq!(
            EngineHarness::new()
                .send(format_get(target))
                .handler
                .take_responder()
                .is_expired(),
            is_expired
        );
    }
}

#[test]
fn pipelined_requests_pause_while_output_buffer_is_full() {
    let mut harness = EngineHarness::new();
    harness.engine.handle_input(
        &mut harness.connection,
        format_get("/bytes?40000").repeat(10).as_bytes(),
    );
    assert_eq!(harness.handler.stats.request_count.load(SeqCst), 2);
    assert_eq!(harness.run_until_idle().take_statuses(), [200; 10]);
}

#[test]
fn resumed_request_keeps_its_target_and_headers() {
    let mut harness = EngineHarness::new();
    harness.send(
        "GET http://other/miss?a:b HTTP/1.1\r\nHost: h\nA:  x: y \r\nUser-Agent: u\r\na:\r\n\r\n",
    );
    harness.handler.resume_request("describe");
    let response = harness.run_until_idle().take_response();
    assert_eq!(response.body, r#"a:b ["x: y", ""] ["other", "u", ""]"#);
}
