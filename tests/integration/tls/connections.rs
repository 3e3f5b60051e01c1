//! Handshakes, records, resumption and closing.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustls::HandshakeKind;
use serde_json::json;

use super::*;
use crate::support::helpers::{create_batch, read_until_closed};
use crate::support::{API_KEY, build_carom_command, run_command};

#[test]
fn curl_and_openssl_use_both_versions_and_resume_sessions() {
    let authority = Authority::new();
    let node = authority.start_node(&[]);
    let (address, code) = (get_tls_address(&node), node.create_link(TARGET_URL));
    let request_path = authority.get_path("request");
    fs::write(&request_path, format!("GET /{code} HTTP/1.0\r\n\r\n")).unwrap();
    for (version, openssl_flag) in [("1.2", "-tls1_2"), ("1.3", "-tls1_3")] {
        let mut curl = authority.build_curl_command();
        curl.args([
            "--tls-max",
            version,
            "--write-out",
            "%{http_version} %{redirect_url}",
        ]);
        assert_eq!(
            run_command(curl.arg(format!("https://{address}/{code}"))),
            format!("2 {TARGET_URL}")
        );

        for (session_flag, expected_kind) in [("-sess_out", "New"), ("-sess_in", "Reused")] {
            let mut openssl = Command::new(find_program("openssl", "openssl"));
            openssl.args(["s_client", "-ign_eof", "-alpn", "http/1.1", openssl_flag]);
            openssl.args(["-connect", &address.to_string(), session_flag]);
            openssl.arg(authority.get_path("session"));
            let output = openssl
                .stdin(fs::File::open(&request_path).unwrap())
                .output()
                .unwrap();
            let text = String::from_utf8_lossy(&output.stdout);
            let expected_texts = [
                &format!("{expected_kind}, TLSv{version}"),
                "ALPN protocol: http/1.1",
                TARGET_URL,
            ];
            assert!(
                expected_texts
                    .iter()
                    .all(|expected| text.contains(expected)),
                "{text}"
            );
            assert!(output.status.success(), "{output:?}");
        }
    }
}

#[test]
fn sessions_resume_and_connections_move_between_event_loops() {
    let authority = Authority::new();
    let node = authority.start_node(&["--workers", "4"]);
    let (address, code) = (get_tls_address(&node), node.create_link(TARGET_URL));
    let config = Arc::new(authority.build_client_config());
    let mut streams = Vec::new();
    for index in 0..20 {
        let mut stream = open_tls_stream(Arc::clone(&config), address, "localhost");
        assert_redirects(&mut stream, &code);
        let is_resumed = stream.conn.handshake_kind() == Some(HandshakeKind::Resumed);
        assert_eq!(is_resumed, index > 0);
        streams.push(stream);
    }
    for stream in &mut streams {
        stream.conn.refresh_traffic_keys().unwrap();
        assert_redirects(stream, &code);
    }
}

#[test]
fn fragmented_records_and_pipelined_requests_are_served() {
    let authority = Authority::new();
    let node = authority.start_node(&[]);
    let code = node.create_link(TARGET_URL);
    let mut config = authority.build_client_config();
    config.max_fragment_size = Some(32);
    let mut stream = open_tls_stream(config.into(), get_tls_address(&node), "localhost");
    let mut client_hello = Vec::new();
    stream.conn.write_tls(&mut client_hello).unwrap();
    for byte in client_hello {
        stream.sock.write_all(&[byte]).unwrap();
    }
    assert_redirects(&mut stream, &code);

    let mut stream = authority.connect(&node, "localhost");
    stream
        .write_all(build_request(&code).repeat(500).as_bytes())
        .unwrap();
    stream.conn.send_close_notify();
    stream.flush().unwrap();
    // rustls reports an error unless the server sends `close_notify` too.
    let mut responses = String::new();
    stream.read_to_string(&mut responses).unwrap();
    assert_eq!(responses.matches("HTTP/1.1 302").count(), 500);
}

#[test]
fn commands_transfer_large_bodies_and_verify_the_server() {
    let authority = Authority::new();
    let node = authority.start_node(&[]);
    let long_url = format!("{TARGET_URL}{}", "a".repeat(20_000));
    create_batch(&node, (0..100).map(|_| json!({ "url": long_url })));
    let build_command = |arguments: &[&str]| {
        let mut command = build_carom_command();
        command.args(arguments).args(["--api-key", API_KEY]);
        command.arg(format!("--server=https://{}", get_tls_address(&node)));
        command.env("CAROM_CA_FILE", authority.get_path("ca.crt"));
        command
    };
    let export = run_command(&mut build_command(&["export"]));
    assert_eq!(export.matches(&long_url).count(), 100);
    let import_path = authority.get_path("import.csv");
    let rows = (0..100).map(|index| format!("link-{index},{long_url}\n"));
    fs::write(
        &import_path,
        format!("code,url\n{}", String::from_iter(rows)),
    )
    .unwrap();
    run_command(build_command(&["import"]).arg(import_path));
    assert_eq!(node.get("/link-99").location(), Some(&*long_url));
    run_command(&mut build_command(&["latency"]));

    let mut curl = authority.build_curl_command();
    curl.args(["--http2", "--oauth2-bearer", API_KEY]);
    let export = run_command(curl.arg(format!("https://{}/api/v1/export", get_tls_address(&node))));
    assert_eq!(export.matches(&long_url).count(), 200);

    let other_authority = Authority::new();
    for (ca_file, expected_error) in [
        (
            other_authority.get_path("ca.crt"),
            "invalid peer certificate",
        ),
        (authority.get_path("server.key"), "--ca-file"),
    ] {
        let mut command = build_command(&["list"]);
        let output = command
            .arg("--ca-file")
            .arg(ca_file)
            .stdin(Stdio::null())
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(expected_error),
            "{output:?}"
        );
    }
}

#[test]
fn invalid_and_stalled_handshakes_are_closed() {
    let authority = Authority::new();
    let node = authority.start_node(&["--workers", "1"]);
    let (address, code) = (get_tls_address(&node), node.create_link(TARGET_URL));
    let send_bytes = |bytes: &[u8]| {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    };
    let mut established = authority.connect(&node, "localhost");
    assert_redirects(&mut established, &code);
    // More than the handshake queue's limit.
    let stalled = Vec::from_iter((0..200).map(|index| send_bytes(&[22, 3, 1][..index % 4])));

    let response = read_until_closed(send_bytes(build_request(&code).as_bytes()));
    assert!(
        response.starts_with("HTTP/1.1 400") && response.contains("https://"),
        "{response}"
    );
    let mut alert = Vec::new();
    send_bytes(&[22, 3, 1, 0, 4, 1, 0, 0, 0])
        .read_to_end(&mut alert)
        .unwrap();
    assert_eq!((alert[0], alert.len()), (21, 7));
    assert_redirects(&mut authority.connect(&node, "localhost"), &code);

    let mut corrupted = authority.connect(&node, "localhost");
    assert_redirects(&mut corrupted, &code);
    corrupted
        .sock
        .write_all(&[[23, 3, 3, 0, 20].as_slice(), &[0; 20]].concat())
        .unwrap();
    let error = corrupted.read(&mut [0]).unwrap_err();
    assert!(error.to_string().contains("BadRecordMac"), "{error}");

    for socket in stalled {
        assert_eq!(read_until_closed(socket), "");
    }
    assert_redirects(&mut established, &code);
}

#[test]
fn proxy_header_precedes_the_handshake() {
    let authority = Authority::new();
    let log_path = authority.get_path("access.log");
    let node = authority.start_node(&[
        "--proxy-protocol",
        "--trusted-proxy=127.0.0.1",
        "--admin-listen=127.0.0.1:0",
        &format!("--access-log={}", log_path.display()),
    ]);
    let code = node.create_link(TARGET_URL);
    let mut stream = authority.connect(&node, "localhost");
    stream.sock.write_all(b"PROXY TCP4 203.0.113.7 ").unwrap();
    let mut bytes = b"127.0.0.1 1234 443\r\n".to_vec();
    stream.conn.write_tls(&mut bytes).unwrap();
    stream.sock.write_all(&bytes).unwrap();
    assert_redirects(&mut stream, &code);
    crate::support::wait_until("the access log has the source address", || {
        fs::read_to_string(&log_path)
            .unwrap()
            .contains("203.0.113.7")
    });
}

#[cfg(target_os = "linux")]
#[test]
fn idle_connection_takes_less_than_16_kilobytes() {
    const CONNECTION_COUNT: u64 = 400;
    let authority = Authority::new();
    let mut node = authority.start_node(&["--workers", "1"]);
    let (code, process_id) = (node.create_link(TARGET_URL), node.process().id());
    let read_anonymous_bytes = || {
        let status = fs::read_to_string(format!("/proc/{process_id}/status")).unwrap();
        let mut words = status
            .split_whitespace()
            .skip_while(|word| *word != "RssAnon:");
        words.nth(1).unwrap().parse::<u64>().unwrap() << 10
    };
    let open_connection = |_| {
        let mut stream = authority.connect(&node, "localhost");
        assert_redirects(&mut stream, &code);
        stream
    };
    let _first_stream = open_connection(0);
    let initial_bytes = read_anonymous_bytes();
    let _streams = Vec::from_iter((0..CONNECTION_COUNT).map(open_connection));
    let connection_bytes = (read_anonymous_bytes() - initial_bytes) / CONNECTION_COUNT;
    println!("{connection_bytes} bytes per connection");
    assert!(connection_bytes < 16_000);
}

#[cfg(target_os = "linux")]
#[test]
fn inherited_socket_on_the_tls_port_serves_tls() {
    use std::net::TcpListener;
    use std::os::fd::OwnedFd;

    let authority = Authority::new();
    authority.issue_certificate("server", &["localhost"]);
    let [plain, tls] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [plain_address, tls_address] = [&plain, &tls].map(|socket| socket.local_addr().unwrap());
    let script = r#"LISTEN_FDS=2 LISTEN_PID=$$ exec "$@" 3>&2 4>&1 2>/dev/null >/dev/null"#;
    let mut command = Command::new("/bin/sh");
    command.env_clear().current_dir(&authority.directory);
    command.args([
        "-c",
        script,
        "sh",
        env!("CARGO_BIN_EXE_carom"),
        "serve",
        "--log-level=warn",
    ]);
    command.args([
        "--tls-cert=server.crt",
        "--tls-key=server.key",
        &format!("--tls-listen={tls_address}"),
    ]);
    let _process = crate::support::Process::spawn(
        command
            .stderr(OwnedFd::from(plain))
            .stdout(OwnedFd::from(tls)),
    );

    let request = build_request("healthz");
    let mut stream = open_tls_stream(
        authority.build_client_config().into(),
        tls_address,
        "localhost",
    );
    assert!(exchange_request(&mut stream, &request).starts_with("HTTP/1.1 200"));
    let mut socket = TcpStream::connect(plain_address).unwrap();
    assert!(exchange_request(&mut socket, &request).starts_with("HTTP/1.1 200"));
}
