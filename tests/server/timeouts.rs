//! Connection timeouts, verified to the millisecond.

use carom::metrics::ResponseSource;
use carom::server::ListenerKind;

use crate::client_address::make_proxy_config;
use crate::engine_harness::EngineHarness;
use crate::loopback::{format_get, format_post};

#[test]
fn head_times_out_ten_seconds_after_first_byte() {
    let mut harness = EngineHarness::new();
    harness.advance_ms(60_000).send("GET / HTTP/1.1\r\n");
    assert_eq!(
        harness.advance_ms(9_999).send("Host: h\r\n").take_output(),
        ""
    );
    let response = harness.advance_ms(1).take_response();
    assert!(response.status == 408 && response.body.contains("10 s"));
    assert!(harness.connection.is_finished());
    assert_eq!(
        harness.handler.get_reported_responses(),
        [(ResponseSource::Other, 408)]
    );
}

#[test]
fn body_times_out_thirty_seconds_after_head() {
    let head = format_post("/body", "Content-Length: 2");
    let mut harness = EngineHarness::new();
    harness.send(&head[..5]).advance_ms(9_000).send(&head[5..]);
    assert_eq!(harness.advance_ms(29_999).send("a").take_output(), "");
    let response = harness.advance_ms(1).take_response();
    assert!(response.status == 408 && response.body.contains("30 s"));
}

#[test]
fn head_timeout_restarts_for_each_pipelined_request() {
    let mut harness = EngineHarness::new();
    harness.send("GET /hit HTTP/1.1\r\n");
    for _ in 0..3 {
        assert_eq!(
            harness
                .advance_ms(9_000)
                .send("Host: h\r\n\r\nGET /hit HTTP/1.1\r\n")
                .take_statuses(),
            [302]
        );
    }
}

#[test]
fn idle_connection_closes_without_response_after_620_seconds() {
    let mut harness = EngineHarness::new();
    assert_eq!(
        harness
            .advance_ms(619_999)
            .send(format_get("/hit"))
            .take_statuses(),
        [302]
    );
    assert!(!harness.advance_ms(619_999).connection.is_finished());
    assert!(harness.advance_ms(1).connection.is_finished());
    assert_eq!(harness.take_output(), "");
}

#[test]
fn proxy_header_times_out_after_ten_seconds() {
    let mut harness =
        EngineHarness::with_config(&make_proxy_config(), "10.0.0.1", ListenerKind::Public);
    assert!(
        !harness
            .advance_ms(9_999)
            .send("PROXY ")
            .connection
            .is_finished()
    );
    assert!(harness.advance_ms(1).connection.is_finished());
}
