//! Listeners, connection balancing, access logging, draining and shutdown.

use std::fs::File;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, thread};

use carom::server::{Listeners, Server, ServerCapacity, ServerConfig, ServerStats, WakeupBatch};
use serde_json::{Value, json};

use crate::loopback::{
    Client, TestServer, format_get, format_post, make_ephemeral_address, wait_until,
};
use crate::mock_handler::{MockHandler, make_text_response};

#[test]
fn second_listener_on_same_port_fails() {
    let test_server = TestServer::start(2);
    let error = Listeners::open(test_server.public_address, None)
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains(&test_server.public_address.to_string()) && error.contains("in use"),
        "{error}"
    );
}

#[test]
fn long_lived_connections_are_balanced_across_event_loops() {
    for first_path in ["/hit", "/dropped"] {
        let test_server = TestServer::start(4);
        let stats = test_server.server.stats();
        let mut clients: Vec<_> = (0..8)
            .map(|_| {
                let mut client = test_server.connect();
                client.get(first_path);
                // By the second response, the connection has been assigned to its event loop.
                client.get("/hit");
                client
            })
            .collect();
        assert_eq!(stats.open_counts_by_loop().collect::<Vec<_>>(), [2; 4]);
        assert!(
            clients
                .iter_mut()
                .all(|client| client.get("/hit").status == 302)
        );
        drop(clients);
        wait_until("all connections are closed", || {
            stats.open_connections() == 0
        });
        assert_eq!(stats.accepted_count(), 8);
    }
}

#[test]
fn draining_closes_after_each_response_and_accepts_new_clients() {
    let test_server = TestServer::start(2);
    let (mut existing_client, mut suspended_client) = (
        test_server.connect_established(),
        test_server.connect_established(),
    );
    suspended_client.send(format_get("/miss"));
    let resumer = test_server.handler.take_resumer();
    test_server.server.start_draining();
    resumer.resume_request("found", &mut WakeupBatch::default());
    assert!(
        suspended_client.read_response().has_connection_close() && suspended_client.is_closed()
    );
    for client in [&mut existing_client, &mut test_server.connect()] {
        let response = client.get("/hit");
        assert!(response.status == 302 && response.has_connection_close() && client.is_closed());
    }
}

#[test]
fn shutdown_closes_idle_connections_completes_requests_and_drops_handlers() {
    let test_server = TestServer::start(2);
    let [mut idle_client, mut suspended_client, mut uploading_client] =
        [(); 3].map(|()| test_server.connect_established());
    suspended_client.send(format_get("/defer"));
    let responder = test_server.handler.take_responder();
    let head = format_post("/body", "Expect: 100-continue\r\nContent-Length: 2");
    assert_eq!(uploading_client.send(head).read_response().status, 100);

    let shutdown_thread = thread::spawn(|| test_server.server.stop());
    assert!(idle_client.is_closed());
    wait_until("the port is closed", || {
        TcpStream::connect(test_server.public_address).is_err()
    });
    responder.send_response(make_text_response("done"), &mut WakeupBatch::default());
    uploading_client.send("ab");
    for (mut client, body) in [(suspended_client, "done"), (uploading_client, "ab")] {
        let response = client.read_response();
        assert!(response.body == body && response.has_connection_close());
    }
    shutdown_thread.join().unwrap();
    assert_eq!(Arc::strong_count(&test_server.handler.stats), 1);
}

#[test]
fn shutdown_serves_connections_in_accept_queue() {
    let listeners = Listeners::open(make_ephemeral_address(), None).unwrap();
    let mut clients: Vec<_> = (0..100)
        .map(|_| Client::connect(listeners.public_addr()))
        .collect();
    for client in &mut clients {
        client.send("GET /hit HTTP/1.0\r\n\r\n");
    }
    Server::start(
        listeners,
        ServerConfig::default(),
        create_stats(),
        MockHandler::new,
    )
    .unwrap()
    .stop();
    assert!(
        clients
            .iter_mut()
            .all(|client| client.read_response().status == 302)
    );
}

fn make_access_log_config(path: impl Into<std::path::PathBuf>) -> ServerConfig {
    ServerConfig {
        access_log: Some(path.into()),
        ..ServerConfig::default()
    }
}

#[test]
fn access_log_has_one_line_per_request_without_secrets() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let test_server = TestServer::with_config(
        make_access_log_config(file.path()),
        ServerCapacity::default(),
    );
    let mut client = test_server.connect();
    client.send(format_post(
        "/miss?secret",
        "Authorization: Bearer secret\r\nUser-Agent: \"a\"\u{9b}b",
    ));
    test_server.handler.resume_request("found");
    assert_eq!(
        [
            client.read_response().status,
            client.send("?\r\n").read_response().status
        ],
        [200, 400]
    );
    drop(client);
    test_server.server.stop();

    let log = std::fs::read_to_string(file.path()).unwrap();
    assert!(!log.contains("secret"));
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let [first_entry, second_entry] = &lines[..] else {
        panic!("{log}")
    };
    assert!(humantime::parse_rfc3339(first_entry["time"].as_str().unwrap()).is_ok());
    let expected = json!({
        "time": first_entry["time"], "client": "127.0.0.1", "method": "POST", "host": "h", "path": "/miss",
        "status": 200, "micros": first_entry["micros"].as_u64().unwrap(), "userAgent": "\"a\" b",
    });
    assert_eq!(
        (first_entry, &second_entry["status"]),
        (&expected, &json!(400))
    );
}

#[test]
fn blocked_access_log_drops_lines_without_blocking_requests() {
    let directory = tempfile::tempdir().unwrap();
    let pipe = directory.path().join("log");
    assert!(
        Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let unread_pipe = File::options().read(true).write(true).open(&pipe).unwrap();
    let test_server =
        TestServer::with_config(make_access_log_config(pipe), ServerCapacity::default());
    let mut client = test_server.connect();
    wait_until("lines are dropped", || {
        client.send(format_get("/hit").repeat(500));
        assert!((0..500).all(|_| client.read_response().status == 302));
        test_server.server.stats().access_log_dropped() > 0
    });
    drop((client, unread_pipe));
}

#[test]
fn access_log_open_error_includes_path() {
    let listeners = Listeners::open(make_ephemeral_address(), None).unwrap();
    let error = Server::start(
        listeners,
        make_access_log_config("/dev/null/log"),
        create_stats(),
        MockHandler::new,
    )
    .err()
    .unwrap();
    assert!(error.to_string().contains("/dev/null/log"), "{error}");
}

/// Reruns the calling test in a child process that inherits its listeners by systemd socket
/// activation and is limited to 64 file descriptors. `prepare` runs in the child next to the
/// server; `check` runs in the parent.
fn run_with_activated_server<T>(prepare: impl FnOnce() -> T, check: impl FnOnce([SocketAddr; 2])) {
    if env::var_os("ACTIVATED_SERVER").is_some() {
        let listeners = Listeners::open(make_ephemeral_address(), None).unwrap();
        let handler = MockHandler::new();
        let _server = Server::start(listeners, ServerConfig::default(), create_stats(), || {
            handler.clone()
        })
        .unwrap();
        let _prepared = prepare();
        // The first deferred request signals readiness, and the second terminates the process.
        for _ in 0..2 {
            handler
                .take_responder()
                .send_response(make_text_response("ok"), &mut WakeupBatch::default());
        }
        return;
    }
    let [public_socket, admin_socket] =
        [(); 2].map(|()| TcpListener::bind(make_ephemeral_address()).unwrap());
    let addresses = [&public_socket, &admin_socket].map(|listener| listener.local_addr().unwrap());
    let mut child = Command::new("sh")
        .args([
            "-c",
            r#"ulimit -n 64; LISTEN_PID=$$ exec "$@" 3<&0 4<&2 0</dev/null 2>&1"#,
            "sh",
        ])
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .envs([("ACTIVATED_SERVER", "1"), ("LISTEN_FDS", "2")])
        .stdin(OwnedFd::from(public_socket))
        .stderr(OwnedFd::from(admin_socket))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let signal_child = || assert_eq!(Client::connect(addresses[0]).get("/defer").body, "ok");
    signal_child();
    check(addresses);
    signal_child();
    assert!(child.wait().unwrap().success());
}

#[test]
fn inherited_sockets_are_used_as_public_and_admin_listeners() {
    run_with_activated_server(
        || (),
        |addresses| {
            let ports = addresses.map(|address| Client::connect(address).get("/port").body);
            assert_eq!(ports, ["Public", "Admin"]);
        },
    );
}

#[test]
fn descriptor_exhaustion_evicts_longest_idle_connection() {
    // Simulates other code in the process using far more descriptors than the server reserves.
    let exhaust_descriptors = || {
        (0..45)
            .map(|_| File::open("/dev/null").unwrap())
            .collect::<Vec<_>>()
    };
    run_with_activated_server(exhaust_descriptors, |[public_address, _]| {
        let mut clients: Vec<_> = (0..30)
            .map(|_| {
                let mut client = Client::connect(public_address);
                assert_eq!(client.get("/hit").status, 302);
                client
            })
            .collect();
        assert!(clients[0].is_closed());
        assert_eq!(clients[29].get("/hit").status, 302);
    });
}

fn create_stats() -> std::sync::Arc<ServerStats> {
    ServerStats::new(1, ServerCapacity::default())
}
