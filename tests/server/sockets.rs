//! Single-connection behavior over real sockets.

use std::net::Shutdown;

use carom::metrics::ResponseSource;
use carom::server::{ServerCapacity, WakeupBatch};

use crate::client_address::{PROXY_V1_HEADER, build_proxy_v2_header, make_proxy_config};
use crate::loopback::{
    Client, TestServer, format_get, format_post, format_post_with_body, wait_until,
};
use crate::mock_handler::{generate_pattern, make_text_response};

#[test]
fn response_order_is_preserved_around_suspended_request() {
    let test_server = TestServer::start(2);
    let mut client = test_server.connect();
    client.send(format_get("/hit?1") + &format_get("/miss") + &format_get("/hit?2"));
    assert_eq!(client.read_response().get_header("Location"), Some("1"));
    client.send(format_get("/hit?3"));
    test_server.handler.resume_request("found");
    assert_eq!(client.read_response().body, "found");
    assert_eq!(client.read_response().get_header("Location"), Some("2"));
    assert_eq!(client.read_response().get_header("Location"), Some("3"));
}

#[test]
fn completion_batch_wakes_every_event_loop() {
    let test_server = TestServer::start(3);
    let mut clients: Vec<_> = (0..12).map(|_| test_server.connect_established()).collect();
    let mut wakeups = WakeupBatch::default();
    for (index, client) in clients.iter_mut().enumerate() {
        client.send(format_get("/defer"));
        test_server
            .handler
            .take_responder()
            .send_response(make_text_response(index.to_string()), &mut wakeups);
    }
    drop(wakeups);
    for (index, client) in clients.iter_mut().enumerate() {
        assert_eq!(client.read_response().body, index.to_string());
    }
}

#[test]
fn missed_deadline_or_dropped_completion_sender_returns_503() {
    let test_server = TestServer::start(1);
    let mut client = test_server.connect_established();
    assert!(client.get("/miss?1").is_retryable_503());
    assert!(client.get("/dropped?3600000").is_retryable_503());
    assert_eq!(client.get("/hit").status, 302);
}

#[test]
fn half_closed_client_receives_all_responses_before_close() {
    let test_server = TestServer::start(1);
    let mut client = test_server.connect();
    client.send(format_get("/miss"));
    let resumer = test_server.handler.take_resumer();
    // The event loop does not read while a request is suspended, so it receives this request and
    // the FIN together.
    client
        .send(format_get("/hit"))
        .stream()
        .shutdown(Shutdown::Write)
        .unwrap();
    test_server.wait_until_idle();
    resumer.resume_request("found", &mut WakeupBatch::default());
    assert_eq!(
        [client.read_response().status, client.read_response().status],
        [200, 302]
    );
    assert!(client.is_closed());
}

#[test]
fn response_larger_than_socket_buffer_is_sent_completely() {
    let test_server = TestServer::start(1);
    let stats = test_server.server.stats();
    let body = generate_pattern(8 << 20);
    let mut client = test_server.connect();
    client.send(format_post_with_body("/body", &body) + "GET /bytes?3000000 HTTP/1.0\r\n\r\n");
    wait_until("the response has started", || {
        !test_server.handler.get_reported_responses().is_empty()
    });
    assert!(stats.buffered_bytes() > 0);
    assert!(client.read_response().body == body);
    assert!(client.read_response().body == generate_pattern(3_000_000));
    assert!(client.is_closed());
    assert_eq!(stats.buffered_bytes(), 0);
}

#[test]
fn error_response_reaches_client_that_is_still_sending() {
    let test_server = TestServer::start(1);
    let mut client = test_server.connect();
    client.send(format_post_with_body("/body", &"a".repeat(9 << 20)));
    assert_eq!(client.read_response().status, 413);
    assert!(client.is_closed());
    // The client never closes its side.
    wait_until("the server closes the connection", || {
        test_server.server.stats().open_connections() == 0
    });
}

#[test]
fn expect_header_gets_100_continue() {
    let test_server = TestServer::start(1);
    let mut client = test_server.connect();
    client.send(format_post(
        "/body",
        "Expect: 100-continue\r\nContent-Length: 2",
    ));
    assert_eq!(client.read_response().status, 100);
    assert_eq!(client.send("ab").read_response().body, "ab");
}

#[test]
fn http_1_0_stays_open_only_with_keep_alive() {
    let test_server = TestServer::start(1);
    let mut client = test_server.connect();
    let keep_alive_response = client
        .send("GET /hit HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        .read_response();
    assert_eq!(
        keep_alive_response.get_header("Connection"),
        Some("keep-alive")
    );
    assert!(
        client
            .send("GET /hit HTTP/1.0\r\n\r\n")
            .read_response()
            .has_connection_close()
    );
    assert!(client.is_closed());
}

#[test]
fn reset_during_suspended_request_is_reported_once_and_released() {
    let test_server = TestServer::start(1);
    let mut client = test_server.connect();
    client.send(format_get("/miss"));
    let resumer = test_server.handler.take_resumer();
    socket2::SockRef::from(client.stream())
        .set_linger(Some(Default::default()))
        .unwrap();
    drop(client);
    resumer.resume_request("found", &mut WakeupBatch::default());
    wait_until("the connection is closed", || {
        test_server.server.stats().open_connections() == 0
    });
    test_server.server.stop();
    assert_eq!(
        test_server.handler.get_reported_responses(),
        [(ResponseSource::Database, 200)]
    );
}

#[test]
fn proxy_header_is_required_only_on_public_port() {
    let test_server = TestServer::with_config(make_proxy_config(), ServerCapacity::default());
    for header in [PROXY_V1_HEADER.into(), build_proxy_v2_header(0x21)] {
        let mut client = test_server.connect();
        assert_eq!(client.send(header).get("/client").body, "198.51.100.7");
        assert_eq!(client.get("/port").body, "Public");
    }
    assert!(test_server.connect().send(format_get("/hit")).is_closed());
    assert_eq!(
        Client::connect(test_server.admin_address).get("/port").body,
        "Admin"
    );
}
