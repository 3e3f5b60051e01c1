//! Client address resolution from `X-Forwarded-For` and the PROXY protocol.

use carom::server::{ListenerKind, ServerConfig};

use crate::engine_harness::EngineHarness;
use crate::loopback::{format_get, format_post};

pub const PROXY_V1_HEADER: &str = "PROXY TCP4 198.51.100.7 10.0.0.9 4711 80\r\n";

/// Builds a PROXY v2 header from 198.51.100.7 with one padding TLV. `command` is 0x21 for PROXY or
/// 0x20 for LOCAL.
pub fn build_proxy_v2_header(command: u8) -> Vec<u8> {
    let addresses = [198, 51, 100, 7, 10, 0, 0, 9, 0x12, 0x67, 0, 80];
    [
        b"\r\n\r\n\0\r\nQUIT\n",
        &[command, 0x11, 0, 16][..],
        &addresses,
        &[4, 0, 1, 0],
    ]
    .concat()
}

pub fn make_proxy_config() -> ServerConfig {
    ServerConfig {
        trusted_proxies: ["10.0.0.0/8", "127.0.0.1/32"]
            .map(|net| net.parse().unwrap())
            .into(),
        proxy_protocol: true,
        ..ServerConfig::default()
    }
}

#[test]
fn forwarded_for_is_followed_only_through_trusted_proxies() {
    let config = ServerConfig {
        proxy_protocol: false,
        ..make_proxy_config()
    };
    for (peer, forwarded_for, expected_client) in [
        (
            "10.0.0.1",
            "192.0.2.9, 198.51.100.7:4711, 10.0.0.2",
            "198.51.100.7",
        ),
        (
            "203.0.113.5",
            "192.0.2.9, 198.51.100.7:4711, 10.0.0.2",
            "203.0.113.5",
        ),
        (
            "10.0.0.1",
            "192.0.2.9\r\nx-forwarded-for: 198.51.100.7\r\nX-Forwarded-For: 10.0.0.2",
            "198.51.100.7",
        ),
        ("10.0.0.1", "[2001:db8::1]:80", "2001:db8::1"),
        ("10.0.0.1", "[2001:db8::1]", "2001:db8::1"),
        ("10.0.0.1", "2001:db8::1,,", "2001:db8::1"),
        ("10.0.0.1", "192.0.2.9, unknown, 10.0.0.2", "10.0.0.2"),
        ("10.0.0.1", "10.0.0.3, 10.0.0.2", "10.0.0.3"),
        ("10.0.0.1", "", "10.0.0.1"),
        (
            "::ffff:10.0.0.1",
            "::ffff:192.0.2.9, ::ffff:10.0.0.2",
            "192.0.2.9",
        ),
    ] {
        let request = format_post("/client", &format!("X-Forwarded-For: {forwarded_for}"));
        let response = EngineHarness::with_config(&config, peer, ListenerKind::Public)
            .send(request)
            .take_response();
        assert_eq!(
            response.body, expected_client,
            "{forwarded_for} from {peer}"
        );
    }
}

#[test]
fn proxy_v1_and_v2_headers_set_client_address() {
    for (header, expected_client) in [
        (PROXY_V1_HEADER.into(), "198.51.100.7"),
        (
            b"PROXY TCP6 2001:db8::1 ::1 1 2\r\n".to_vec(),
            "2001:db8::1",
        ),
        (
            b"PROXY TCP6 ::ffff:192.0.2.9 ::1 1 2\r\n".to_vec(),
            "192.0.2.9",
        ),
        (b"PROXY UNKNOWN\r\n".to_vec(), "10.0.0.1"),
        (build_proxy_v2_header(0x21), "198.51.100.7"),
        (build_proxy_v2_header(0x20), "10.0.0.1"),
    ] {
        let mut harness =
            EngineHarness::with_config(&make_proxy_config(), "10.0.0.1", ListenerKind::Public);
        assert_eq!(
            harness
                .send(header)
                .send(format_get("/client"))
                .take_response()
                .body,
            expected_client
        );
    }
}

#[test]
fn client_behind_tcp_proxy_cannot_spoof_forwarded_for() {
    let mut harness =
        EngineHarness::with_config(&make_proxy_config(), "10.0.0.1", ListenerKind::Public);
    let response = harness
        .send(PROXY_V1_HEADER)
        .send(format_post("/client", "X-Forwarded-For: 192.0.2.9"))
        .take_response();
    assert_eq!(response.body, "198.51.100.7");
}

#[test]
fn invalid_proxy_header_closes_connection() {
    let oversized_header = [&build_proxy_v2_header(0x21)[..14], &[0xff; 5000]].concat();
    for bytes in [
        format_get("/hit").into(),
        b"PROXY TCP4 x y 1 2\r\n".to_vec(),
        vec![b'P'; 200],
        build_proxy_v2_header(0x31),
        oversized_header,
    ] {
        let mut harness =
            EngineHarness::with_config(&make_proxy_config(), "10.0.0.1", ListenerKind::Public);
        assert_eq!(harness.send(bytes).take_output(), "");
        assert!(harness.connection.is_finished());
    }
}

#[test]
fn untrusted_peers_and_admin_port_do_not_use_proxy_protocol() {
    for (peer, port) in [
        ("203.0.113.5", ListenerKind::Public),
        ("10.0.0.1", ListenerKind::Admin),
    ] {
        let make_harness = || EngineHarness::with_config(&make_proxy_config(), peer, port);
        assert_eq!(
            make_harness()
                .send(format_get("/client"))
                .take_response()
                .body,
            peer
        );
        assert_eq!(
            make_harness()
                .send(PROXY_V1_HEADER)
                .send(format_get("/client"))
                .take_statuses(),
            [400]
        );
    }
}
