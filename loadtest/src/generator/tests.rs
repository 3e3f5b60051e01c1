use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::{HandshakeKind, ServerConfig, ServerConnection, StreamOwned};

use super::*;
use crate::{baseline_server, links};

fn start_server(serve: impl FnOnce(TcpListener) + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || serve(listener));
    address
}

fn start_baseline_server(protocol: Protocol) -> SocketAddr {
    start_server(move |listener| baseline_server::serve(listener, protocol).unwrap())
}

/// Starts a server that handles connections sequentially, calling `respond` for one request on
/// each.
fn start_responder(respond: fn(&TcpStream)) -> SocketAddr {
    start_server(move |listener| {
        for stream in listener.incoming().flatten() {
            let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
            if lines.any(|line| line.is_empty()) {
                respond(&stream);
            }
        }
    })
}

fn redirect_and_close(mut stream: impl Write, url: &str) {
    let head = "HTTP/1.1 302 Found\r\nConnection: close\r\nContent-Length: 0";
    write!(stream, "{head}\r\nLocation: {url}\r\n\r\n").unwrap();
}

fn build_load(max_requests: u64, connection_count: usize) -> LoadConfig {
    LoadConfig {
        max_requests,
        connection_count,
        should_busy_poll: false,
        ..LoadConfig::for_redirects(Duration::from_secs(60))
    }
}

fn run_load(load: &LoadConfig, address: SocketAddr) -> LoadResult {
    load.run(address, "localhost", &LinkSet::for_baseline(100))
        .unwrap()
}

#[test]
fn baseline_server_responds_in_every_load_mode() {
    let address = start_baseline_server(Protocol::Http1);
    let load = build_load(1000, 4);
    for load in [
        LoadConfig {
            requests_per_connection: 16,
            ..load.clone()
        },
        LoadConfig {
            requests_per_connection: 250,
            ..load.clone()
        },
        LoadConfig {
            should_reconnect: true,
            ..load.clone()
        },
        LoadConfig {
            rate: Some(50_000.0),
            ..load.clone()
        },
        load,
    ] {
        let result = run_load(&load, address);
        result.ensure_no_errors().unwrap();
        assert_eq!(
            (result.redirect_count, result.latencies.len()),
            (1000, 1000)
        );
    }
}

#[test]
fn http2_baseline_server_responds_on_every_stream() {
    let address = start_baseline_server(Protocol::Http2);
    for requests_per_connection in [1, 32, 256] {
        let load = LoadConfig {
            protocol: Protocol::Http2,
            requests_per_connection,
            ..build_load(2000, 4)
        };
        let result = run_load(&load, address);
        result.ensure_no_errors().unwrap();
        assert_eq!(result.redirect_count, 2000);

        let distinct_links = LinkSet::for_peer(100);
        let result = load.run(address, "localhost", &distinct_links).unwrap();
        assert_eq!(
            result.errors[&ResponseError::WrongLocation] + result.redirect_count,
            2000
        );
    }
}

/// Starts an HTTPS server that responds to one request on each connection. Returns its address and
/// its certificate, which is for `localhost`.
fn start_tls_responder() -> (SocketAddr, CertificateDer<'static>) {
    let generated = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let certificate = generated.cert.der().clone();
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.clone()], generated.signing_key.into());
    let config = Arc::new(config.unwrap());
    let address = start_server(move |listener| {
        for socket in listener.incoming().flatten() {
            let mut stream =
                StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
            let mut lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
            if lines.any(|line| line.is_empty()) {
                assert_eq!(stream.conn.handshake_kind(), Some(HandshakeKind::Full));
                redirect_and_close(&mut stream, &links::build_url(0));
            }
        }
    });
    (address, certificate)
}

#[test]
fn tls_client_verifies_server_name_and_alpn_and_never_resumes() {
    let (address, certificate) = start_tls_responder();
    let build_tls_load = |server_name| LoadConfig {
        tls: TlsClient::new(server_name, vec![certificate.clone()], default_provider()).ok(),
        ..build_load(5, 1)
    };
    let result = run_load(&build_tls_load("localhost"), address);
    result.ensure_no_errors().unwrap();
    assert_eq!(result.redirect_count, 5);

    let http2_load = LoadConfig {
        protocol: Protocol::Http2,
        ..build_tls_load("localhost")
    };
    for (load, expected_error) in [
        (build_tls_load("other.example"), "not valid for name"),
        (http2_load, "did not negotiate HTTP/2"),
    ] {
        let error = load
            .run(address, "localhost", &LinkSet::for_baseline(1))
            .err()
            .unwrap();
        assert!(format!("{error:#}").contains(expected_error), "{error:#}");
    }
}

#[test]
fn run_ends_when_keys_are_exhausted() {
    let result = run_load(
        &LoadConfig {
            key_distribution: KeyDistribution::Once(10..85),
            ..build_load(u64::MAX, 4)
        },
        start_baseline_server(Protocol::Http1),
    );
    assert_eq!(result.redirect_count, 75);
}

#[test]
fn incorrect_location_counts_as_error() {
    let address = start_responder(|stream| redirect_and_close(stream, &links::build_url(1)));
    let result = run_load(&build_load(20, 1), address);
    assert_eq!(result.redirect_count, 0);
    assert_eq!(
        result.ensure_no_errors().unwrap_err().to_string(),
        "wrong Location (20 times)"
    );
}

#[test]
fn disconnect_before_response_counts_as_error() {
    let result = run_load(&build_load(5, 1), start_responder(|_| {}));
    assert_eq!(
        result.errors,
        BTreeMap::from([(ResponseError::Disconnected, 5)])
    );
}

#[test]
fn open_loop_latency_includes_queueing_delay() {
    let address = start_responder(|stream| {
        thread::sleep(Duration::from_millis(10));
        redirect_and_close(stream, &links::build_url(0));
    });
    // All ten requests are scheduled at once, so the last one waits for the other nine.
    let result = run_load(
        &LoadConfig {
            rate: Some(1e6),
            ..build_load(10, 1)
        },
        address,
    );
    assert_eq!(result.redirect_count, 10);
    assert!(Duration::from_nanos(result.latencies.max()) > Duration::from_millis(99));
}
