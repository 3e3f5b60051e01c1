//! The event loops against the `h2` crate's client, which uses Huffman coding and the dynamic table.

use std::io::{Read, Write};
use std::net::TcpStream;

use bytes::Bytes;
use carom::server::{ServerCapacity, ServerConfig};

use h2::client::SendRequest;
use http::{HeaderMap, Request};
use tokio::task::JoinSet;

use super::frames::*;
use crate::loopback::{TestServer, wait_until};
use crate::mock_handler::generate_pattern;

fn run_client(server: &TestServer, scenario: impl AsyncFnOnce(SendRequest<Bytes>)) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build();
    runtime.unwrap().block_on(async {
        let socket = tokio::net::TcpStream::connect(server.public_address)
            .await
            .unwrap();
        let (client, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        scenario(client).await;
    });
}

/// Returns the response's headers and body.
async fn send_request(
    client: SendRequest<Bytes>,
    path: &str,
    header: &[u8],
    body: String,
) -> (HeaderMap, Vec<u8>) {
    let request = Request::post(format!("http://h{path}"))
        .header("a", header)
        .body(())
        .unwrap();
    let mut client = client.ready().await.unwrap();
    let (response, mut request_body) = client.send_request(request, body.is_empty()).unwrap();
    if !body.is_empty() {
        request_body.send_data(body.into(), true).unwrap();
    }
    let (head, mut response_body) = response.await.unwrap().into_parts();
    let mut bytes = Vec::new();
    while let Some(chunk) = response_body.data().await.transpose().unwrap() {
        response_body
            .flow_control()
            .release_capacity(chunk.len())
            .unwrap();
        bytes.extend(chunk);
    }
    (head.headers, bytes)
}

#[test]
fn decodes_every_allowed_byte_through_table_evictions() {
    let mut rng = fastrand::Rng::with_seed(1);
    let allowed_bytes: Vec<u8> = (b'!'..=u8::MAX).filter(|&byte| byte != 0x7f).collect();
    let values: Vec<Vec<u8>> = (0..40)
        .map(|index| {
            (0..index * index)
                .map(|_| *rng.choice(&allowed_bytes).unwrap())
                .collect()
        })
        .collect();
    run_client(&TestServer::start(1), async |client| {
        for _ in 0..20 {
            let tasks = JoinSet::from_iter((0..50).map(|_| {
                let (client, value) = (client.clone(), rng.choice(&values).unwrap().clone());
                async move {
                    assert_eq!(
                        send_request(client, "/header?a", &value, String::new())
                            .await
                            .1,
                        value
                    )
                }
            }));
            tasks.join_all().await;
        }
    });
}

#[test]
fn transfers_large_bodies_and_locations() {
    run_client(&TestServer::start(1), async |client| {
        let body = generate_pattern(5 << 20);
        let tasks = [(); 4].map(|()| send_request(client.clone(), "/body", b"", body.clone()));
        let responses = JoinSet::from_iter(tasks).join_all().await;
        assert!(responses.iter().all(|(_, bytes)| bytes == body.as_bytes()));

        let location = "a".repeat(33_000);
        let (headers, _) =
            send_request(client, &format!("/hit?{location}"), b"", String::new()).await;
        assert_eq!(headers["location"], location);
        assert_eq!(headers["cache-control"], "no-store");
    });
}

fn connect_and_send(server: &TestServer, frames: &[u8]) -> TcpStream {
    let mut socket = server.connect().stream().try_clone().unwrap();
    socket
        .write_all(&[PREFACE, &build_frame(SETTINGS, 0, 0, []), frames].concat())
        .unwrap();
    socket
}

fn read_until(socket: &mut TcpStream, is_complete: impl Fn(&Output) -> bool) -> Output {
    let mut bytes = Vec::new();
    while !is_complete(&Output::parse(&bytes)) {
        let mut header = [0; 9];
        socket.read_exact(&mut header).unwrap();
        bytes.extend(header);
        let length = u64::from(u16::from_be_bytes([header[1], header[2]]));
        Read::take(&*socket, length)
            .read_to_end(&mut bytes)
            .unwrap();
    }
    Output::parse(&bytes)
}

#[test]
fn busy_connections_spread_over_event_loops() {
    let server = TestServer::start(4);
    let _idle_clients = [(); 3].map(|()| server.connect_established());
    let mut sockets = [(); 8].map(|()| {
        connect_and_send(
            &server,
            &[build_get(1, "/defer"), build_get(3, "/thread")].concat(),
        )
    });
    let mut connection_counts = std::collections::BTreeMap::<String, usize>::new();
    for socket in &mut sockets {
        let output = read_until(socket, |output| !output.get_statuses().is_empty());
        *connection_counts
            .entry(output.streams[&3].body.clone())
            .or_default() += 1;
    }
    assert_eq!(connection_counts.into_values().collect::<Vec<_>>(), [2; 4]);
}

#[test]
fn only_longest_stalled_stream_is_reset_at_memory_limit() {
    let capacity = ServerCapacity {
        max_stalled_bytes: 1 << 20,
        ..ServerCapacity::default()
    };
    let server = TestServer::with_config(ServerConfig::default(), capacity);
    let frames = [
        build_initial_window(0),
        build_get(1, "/bytes?600000"),
        build_get(3, "/bytes?600000"),
    ];
    let mut socket = connect_and_send(&server, &frames.concat());
    let output = read_until(&mut socket, |output| !output.get_resets().is_empty());
    assert_eq!(output.get_resets(), [(1, ENHANCE_YOUR_CALM)]);
    let frames = [0, 3].map(|stream_id| build_window_update(stream_id, 1 << 20));
    socket.write_all(&frames.concat()).unwrap();
    let output = read_until(&mut socket, |output| {
        assert_eq!(output.get_resets(), []);
        output.streams.values().any(|stream| stream.is_ended)
    });
    assert_eq!(output.streams[&3].body.len(), 600_000);
    wait_until("the responses are freed", || {
        server.server.stats().buffered_bytes() == 0
    });
}

#[test]
fn backlog_over_memory_limit_keeps_connection_open() {
    let capacity = ServerCapacity {
        max_stalled_bytes: 0,
        ..ServerCapacity::default()
    };
    let server = TestServer::with_config(ServerConfig::default(), capacity);
    // Frames that arrive with the preface wait in the backlog.
    let frames: Vec<_> = (1..200)
        .step_by(2)
        .flat_map(|id| build_get(id, "/hit"))
        .collect();
    let mut socket = connect_and_send(&server, &frames);
    read_until(&mut socket, |output| output.get_statuses().len() == 100);
}

#[test]
fn stop_sends_goaway_to_idle_connection() {
    let server = TestServer::start(1);
    let mut socket = connect_and_send(&server, &build_get(1, "/hit"));
    read_until(&mut socket, |output| !output.get_statuses().is_empty());
    std::thread::scope(|scope| {
        scope.spawn(|| server.server.stop());
        let output = read_until(&mut socket, |output| output.goaways.len() == 2);
        assert_eq!(output.goaways[1], (1, NO_ERROR));
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
        drop(socket);
    });
}
