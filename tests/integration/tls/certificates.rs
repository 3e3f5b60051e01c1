//! Certificate selection, loading and reloading.

use std::fs;
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use super::Authority;
use crate::support::{Node, Signal, wait_until};

fn fetch_certificate(
    authority: &Authority,
    node: &Node,
    host: &str,
) -> std::io::Result<CertificateDer<'static>> {
    let mut stream = authority.connect(node, host);
    stream.conn.complete_io(&mut stream.sock)?;
    Ok(stream.conn.peer_certificates().unwrap()[0].clone())
}

#[test]
fn certificate_is_selected_by_sni() {
    let authority = Authority::new();
    let wildcard = authority.issue_certificate("wildcard", &["*.example.com"]);
    let exact = authority.issue_certificate("exact", &["exact.example.com"]);
    let default = authority.issue_certificate("default", &["go.test", "127.0.0.1"]);
    let node = (authority.configure_node(&["wildcard", "exact", "default"]))
        .args(["--base-url", "https://go.test"])
        .start();
    for (host, expected) in [
        ("any.example.com", &wildcard),
        ("EXACT.example.com", &exact),
        // A client sends no SNI for an address.
        ("127.0.0.1", &default),
    ] {
        assert_eq!(
            &fetch_certificate(&authority, &node, host).unwrap(),
            expected,
            "{host}"
        );
    }
    let error = fetch_certificate(&authority, &node, "a.b.example.com").unwrap_err();
    assert!(error.to_string().contains("go.test"), "{error}");
}

#[test]
fn changed_files_are_reloaded_and_invalid_ones_are_ignored() {
    let authority = Authority::new();
    authority.issue_certificate("server", &["localhost"]);
    let builder = authority.configure_node(&["server"]);
    let mut node = builder.expect_error("does not match").start();
    node.process().send_signal(Signal::HUP);
    node.wait_for_log("reloaded a certificate");

    let renewed = authority.issue_certificate("server", &["localhost"]);
    let serves_renewed = || fetch_certificate(&authority, &node, "localhost").unwrap() == renewed;
    wait_until("the node serves the renewed certificate", serves_renewed);

    authority.issue_certificate("other", &["localhost"]);
    fs::rename(
        authority.get_path("other.crt"),
        authority.get_path("server.crt"),
    )
    .unwrap();
    node.wait_for_log("keeping the previous certificate");
    assert!(serves_renewed());
}

#[test]
fn invalid_files_and_flags_stop_the_start_with_their_cause() {
    let authority = Authority::new();
    for stem in ["first", "second"] {
        authority.issue_certificate(stem, &["localhost"]);
    }
    let pem = fs::read_to_string(authority.get_path("first.crt")).unwrap();
    fs::write(authority.get_path("truncated.crt"), &pem[..200]).unwrap();
    for (file_names, expected_error) in [
        (&["first.crt", "second.key"][..], "does not match"),
        (&["first.key", "first.key"], "no PEM certificate"),
        (&["first.crt", "first.crt"], "no PEM private key"),
        (&["truncated.crt", "first.key"], "invalid PEM"),
        (&["first.crt", "missing.key"], "missing.key: No such file"),
        (&["first.crt"], "needs one --tls-key"),
        (&[], "--tls-listen needs"),
    ] {
        let flags = (["--tls-cert", "--tls-key"].iter().zip(file_names))
            .map(|(flag, name)| format!("{flag}={}", authority.get_path(name).display()));
        let log = authority
            .configure_node(&[])
            .args(flags)
            .expect_start_failure();
        assert!(
            log.iter().any(|line| line.raw.contains(expected_error)),
            "{log:?}"
        );
    }
}

#[test]
fn expiry_metrics_follow_the_certificate_files() {
    let authority = Authority::new();
    let write_certificate = |remaining_days: u64| {
        let mut params = rcgen::CertificateParams::new(["localhost".to_owned()]).unwrap();
        let expires_at = jiff::Timestamp::now().as_second() as u64 + remaining_days * 86_400;
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(expires_at);
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap();
        fs::write(authority.get_path("server.key"), key.serialize_pem()).unwrap();
        fs::write(authority.get_path("server.crt"), certificate.pem()).unwrap();
        expires_at as f64
    };
    let expires_at = write_certificate(14);
    authority.issue_certificate("other", &["other.test"]);
    let builder = authority.configure_node(&["other", "server"]);
    let node = builder.expect_error("does not match").start();
    let get_expiry = || node.get_metric("carom_certificate_expiry_timestamp_seconds");
    assert_eq!(get_expiry(), expires_at);
    assert_eq!(node.get_metric("carom_certificates_expiring"), 1.0);

    let expires_at = write_certificate(16);
    wait_until("the file is reloaded", || get_expiry() == expires_at);
    assert_eq!(node.get_metric("carom_certificates_expiring"), 0.0);
}
