//! The files that a node opens at startup and again on SIGHUP.

use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::TARGET_URL;
use crate::support::geoip::{build_database, build_database_with_field};
use crate::support::helpers::{assert_redirects_to, make_target, wait_for_clicks};
use crate::support::{Node, Signal, wait_until};

const LOOPBACK_NETWORK: &str = "127.0.0.0/8";

/// Creates a link that redirects to `make_target(country)`, and returns its code.
fn create_country_link(node: &Node) -> String {
    let rules = ["AT", "JP"].map(|code| json!({ "countries": [code], "url": make_target(code) }));
    (node.api_client()).create_link_with(&json!({ "url": TARGET_URL, "rules": rules }))
}

#[test]
fn sighup_reopens_access_log_and_loses_no_click() {
    let directory = TempDir::new().unwrap();
    let [log_path, rotated_path] = ["log", "log.1"].map(|name| directory.path().join(name));
    let mut node = Node::builder()
        .args(["--access-log", log_path.to_str().unwrap()])
        .start();
    let code = node.create_link(TARGET_URL);
    let count_lines = |path: &Path| fs::read_to_string(path).unwrap().matches(&code).count();
    for _ in 0..200 {
        assert_redirects_to(&node, &code, TARGET_URL);
    }
    fs::rename(&log_path, &rotated_path).unwrap();
    node.process().send_signal(Signal::HUP);
    (node.process()).wait_until("the log is reopened", || log_path.exists());
    assert_redirects_to(&node, &code, TARGET_URL);
    wait_until("every request is logged, the last in the new file", || {
        count_lines(&log_path) > 0 && count_lines(&log_path) + count_lines(&rotated_path) == 201
    });
    wait_for_clicks(&node, &code, 201);
    node.stop();
}

#[test]
fn sighup_reloads_geoip_database_unless_it_is_invalid() {
    let reload_error = "the previous GeoIP database stays in use";
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, build_database(&[(LOOPBACK_NETWORK, "AT")])).unwrap();
    let node = Node::builder().args(["--geoip", file.path().to_str().unwrap()]);
    let mut node = node.expect_error(reload_error).start();
    let code = create_country_link(&node);
    for (bytes, log_message, country) in [
        (b"truncated".to_vec(), reload_error, "AT"),
        (
            build_database(&[(LOOPBACK_NETWORK, "JP")]),
            "reloaded the GeoIP",
            "JP",
        ),
    ] {
        fs::write(&file, bytes).unwrap();
        node.process().send_signal(Signal::HUP);
        node.wait_for_log(log_message);
        assert_redirects_to(&node, &code, &make_target(country));
    }
}

#[test]
fn geoip_database_may_have_flat_country_field() {
    for field in ["country_code", "country"] {
        let file = NamedTempFile::new().unwrap();
        let networks = [("10.0.0.0/8", ""), (LOOPBACK_NETWORK, "JP")];
        fs::write(&file, build_database_with_field(&[field], &networks)).unwrap();
        let node = Node::builder()
            .args(["--geoip", file.path().to_str().unwrap()])
            .start();
        assert_redirects_to(&node, &create_country_link(&node), &make_target("JP"));
    }
}

#[test]
fn geoip_database_without_country_codes_fails_startup() {
    for (field, value) in [("as_name", "AT"), ("country", "Japan")] {
        let file = NamedTempFile::new().unwrap();
        let bytes = build_database_with_field(&[field], &[(LOOPBACK_NETWORK, value)]);
        fs::write(&file, bytes).unwrap();
        let node = Node::builder().args(["--geoip", file.path().to_str().unwrap()]);
        let log = node.expect_start_failure();
        assert!(
            log.iter()
                .any(|line| line.raw.contains("has no country codes")),
            "{log:?}"
        );
    }
}
