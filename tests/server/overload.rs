//! Under overload or with misbehaving clients, memory stays bounded, no event loop busy-waits, and
//! other clients are still served.

use std::io::{ErrorKind, Write};
use std::sync::atomic::Ordering::SeqCst;

use carom::server::{ServerCapacity, ServerConfig, WakeupBatch};

use crate::loopback::{TestServer, format_get, format_post, format_post_with_body, wait_until};
use crate::mock_handler::{generate_pattern, make_text_response};

fn start_with_capacity(workers: usize, restrict: impl FnOnce(&mut ServerCapacity)) -> TestServer {
    let mut capacity = ServerCapacity::default();
    restrict(&mut capacity);
    TestServer::with_config(
        ServerConfig {
            loop_count: workers,
            ..ServerConfig::default()
        },
        capacity,
    )
}

#[test]
fn connection_limit_evicts_longest_idle_but_not_suspended_connection() {
    let test_server = start_with_capacity(1, |capacity| capacity.max_connections = 4);
    let [
        mut suspended_client,
        mut active_client,
        mut longest_idle_client,
    ] = [(); 3].map(|()| test_server.connect_established());
    suspended_client.send(format_get("/miss"));
    let resumer = test_server.handler.take_resumer();
    assert_eq!(longest_idle_client.get("/hit").status, 302);
    assert_eq!(active_client.get("/hit").status, 302);
    let mut new_clients = [
        test_server.connect_established(),
        test_server.connect_established(),
    ];
    assert!(longest_idle_client.is_closed());
    resumer.resume_request("found", &mut WakeupBatch::default());
    assert_eq!(suspended_client.read_response().body, "found");
    for client in new_clients.iter_mut().chain([&mut active_client]) {
        assert_eq!(client.get("/hit").status, 302);
    }
    assert_eq!(test_server.server.stats().evicted_count(), 1);
}

#[test]
fn slow_and_idle_clients_do_not_block_new_client() {
    let test_server = start_with_capacity(2, |capacity| capacity.max_connections = 40);
    let stats = test_server.server.stats();
    let mut slow_clients: Vec<_> = (0..200).map(|_| test_server.connect()).collect();
    for client in slow_clients.iter_mut().step_by(2) {
        // It may have been evicted already.
        let _ = client.stream().write(b"GET / HT");
    }
    wait_until("all connections are accepted", || {
        stats.accepted_count() == 200
    });
    test_server.wait_until_idle();
    assert!(stats.open_connections() <= 40);
    assert_eq!(stats.evicted_count(), 200 - stats.open_connections() as u64);
    assert_eq!(test_server.connect_established().get("/hit").status, 302);
}

#[test]
fn bodies_over_memory_budget_return_503_until_memory_is_released() {
    let test_server = start_with_capacity(2, |capacity| capacity.max_request_bytes = 1 << 20);
    let stats = test_server.server.stats();
    let body = "a".repeat(700_000);
    let mut slow_client = test_server.connect();
    slow_client.send(format_post("/defer", "Content-Length: 700001") + &body);
    wait_until("the body is buffered", || {
        stats.buffered_bytes() > body.len()
    });
    let send_large_body = || {
        test_server
            .connect()
            .send(format_post_with_body("/body", &body))
            .read_response()
    };
    assert!(send_large_body().is_retryable_503());

    // The copy of the body held by a worker also counts against the budget.
    slow_client.send("a");
    let responder = test_server.handler.take_responder();
    assert!(send_large_body().is_retryable_503());
    test_server.connect_established();

    responder.send_response(make_text_response("done"), &mut WakeupBatch::default());
    assert_eq!(slow_client.read_response().body, "done");
    assert_eq!(send_large_body().status, 200);
    wait_until("all buffers are released", || stats.buffered_bytes() == 0);
}

#[test]
fn small_requests_need_no_memory_budget() {
    let test_server = start_with_capacity(1, |capacity| {
        (capacity.max_request_bytes, capacity.max_stalled_bytes) = (0, 0)
    });
    let mut client = test_server.connect();
    client.send(format_post_with_body("/miss", " it") + &format_get("/hit"));
    test_server.handler.resume_request("found");
    assert_eq!(client.read_response().body, "found it");
    assert_eq!(client.read_response().status, 302);
}

#[test]
fn pipelining_client_gets_backpressure_and_loses_no_response() {
    let test_server = TestServer::start(1);
    let mut pipelining_client = test_server.connect();
    let request = format_get(&format!("/hit?{}", "a".repeat(200)));
    let requests = request.repeat(100);
    let mut sent_bytes = 0;
    pipelining_client.stream().set_nonblocking(true).unwrap();
    wait_until("the server stops reading", || {
        let previous_sent_bytes = sent_bytes;
        loop {
            match pipelining_client
                .stream()
                .write(&requests.as_bytes()[sent_bytes % requests.len()..])
            {
                Ok(written_bytes) => sent_bytes += written_bytes,
                Err(error) => break assert_eq!(error.kind(), ErrorKind::WouldBlock),
            }
        }
        test_server.wait_until_idle();
        sent_bytes == previous_sent_bytes
    });
    assert!(test_server.handler.stats.request_count.load(SeqCst) < sent_bytes / request.len());
    assert!(test_server.server.stats().buffered_bytes() < 200 << 10);
    test_server.connect_established();

    pipelining_client.stream().set_nonblocking(false).unwrap();
    for _ in 0..sent_bytes / request.len() {
        assert_eq!(pipelining_client.read_response().status, 302);
    }
}

#[test]
fn stalled_clients_are_evicted_for_reading_client() {
    let test_server = start_with_capacity(1, |capacity| capacity.max_stalled_bytes = 5 << 20);
    let stats = test_server.server.stats();
    let mut stalled_clients: Vec<_> = (0..6).map(|_| test_server.connect()).collect();
    for client in &mut stalled_clients {
        client.send(format_get("/bytes?2000000"));
    }
    wait_until("all requests have a response", || {
        test_server.handler.get_reported_responses().len() == stalled_clients.len()
    });
    test_server.wait_until_idle();
    assert!(stats.evicted_count() > 0 && stats.buffered_bytes() <= 5 << 20);
    assert!(test_server.connect().get("/bytes?4000000").body == generate_pattern(4_000_000));
}
