//! `X-Forwarded-For`: no client-supplied value overrides the address that the trusted proxy
//! appends.
#![no_main]

use std::net::IpAddr;

use carom_fuzz::record_transcript;

fn resolve_clients(client_value: &[u8], proxy_suffix: &str) -> Vec<IpAddr> {
    let head = b"GET /a HTTP/1.1\r\nHost: h\r\nX-Forwarded-For: ";
    record_transcript(
        &[head, client_value, proxy_suffix.as_bytes(), b"\r\n\r\n"].concat(),
        false,
    )
    .clients
}

libfuzzer_sys::fuzz_target!(|client_value: &[u8]| {
    if client_value.contains(&b'\n') {
        return;
    }
    let baseline_clients = resolve_clients(client_value, "");
    assert!(
        baseline_clients
            .iter()
            .all(|client| *client == client.to_canonical())
    );
    assert_eq!(
        resolve_clients(client_value, ", 10.0.0.1"),
        baseline_clients
    );
    let expected_clients = vec![IpAddr::from([192, 0, 2, 7]); baseline_clients.len()];
    assert_eq!(
        resolve_clients(client_value, ", 192.0.2.7"),
        expected_clients
    );
    assert_eq!(
        resolve_clients(client_value, "\r\nX-Forwarded-For: 192.0.2.7:80"),
        expected_clients
    );
});
