//! Failed and interrupted orders, and invalid flags.

use jiff::{SignedDuration, Timestamp};

use super::*;
use crate::support::helpers::{execute_sql, query_integer};
use crate::support::{FaultAction, FaultProxy, wait_until};

const BROKEN_DOMAIN: &str = "broken.carom.test";

on_both_backends!(
    a_dns_failure_is_reported_and_delays_no_other_domain,
    an_order_is_resumed_after_a_crash,
    the_second_challenge_type_does_not_wait_for_a_backlog,
);

fn a_dns_failure_is_reported_and_delays_no_other_domain(backend: &Backend) {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let mut node = testbed.configure_node(backend.node_builder()).start();
    testbed.pebble.set_dns_failure(BROKEN_DOMAIN, true);
    add_domain(&node, BROKEN_DOMAIN);
    add_domain(&node, DOMAIN);
    testbed.wait_for_leaf(BASE_HOST);
    testbed.wait_for_leaf(DOMAIN);

    let status = wait_for_value("both challenge types have failed", || {
        let status = get_status(&node, BROKEN_DOMAIN);
        let error = status["lastError"].as_str()?;
        (error.starts_with("TLS-ALPN-01 validation failed: ")).then_some(status)
    });
    assert_eq!(status["state"], "failed");
    let next_order_at: Timestamp = status["nextOrderAt"].as_str().unwrap().parse().unwrap();
    assert!(next_order_at > Timestamp::now() + SignedDuration::from_secs(60));
    let domains = node.api_client().get("/api/v1/domains").json();
    assert_eq!(domains["domains"][0]["certificate"], status);
    let table = run_cli(backend, &node, &["certificates", "list"]);
    assert!(
        table.contains(status["lastError"].as_str().unwrap()),
        "{table}"
    );
    let table = run_cli(backend, &node, &["domains", "list"]);
    assert!(
        table.contains("failed") && table.contains("valid"),
        "{table}"
    );

    // An order that the restart had made due would precede that of the new domain.
    node.restart();
    add_domain(&node, "later.carom.test");
    testbed.wait_for_leaf("later.carom.test");
    assert_eq!(get_status(&node, BROKEN_DOMAIN), status);
    assert_eq!(testbed.pebble.count_orders(), 5);
    assert_eq!(node.get_metric("carom_certificates_failing"), 1.0);

    testbed.pebble.set_dns_failure(BROKEN_DOMAIN, false);
    run_cli(backend, &node, &["certificates", "renew", BROKEN_DOMAIN]);
    testbed.wait_for_leaf(BROKEN_DOMAIN);
    let status = get_status(&node, BROKEN_DOMAIN);
    assert_eq!(
        (&status["state"], &status["lastError"]),
        (&json!("valid"), &Value::Null)
    );
    assert_eq!(node.get_metric("carom_certificates_failing"), 0.0);
}

#[test]
fn a_failed_renewal_keeps_the_certificate_and_raises_the_expiry_metric() {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let (backend, node) = (
        Backend::Sqlite,
        testbed.configure_node(Node::builder()).start(),
    );
    let leaf = testbed.wait_for_leaf(BASE_HOST);
    let expires_at = query_integer(&backend, &node, "SELECT expires_at FROM carom.certificates");
    let expiry_seconds = node.get_metric("carom_certificate_expiry_timestamp_seconds");
    assert_eq!(expiry_seconds * 1000.0, expires_at as f64);
    let remaining_seconds = expires_at / 1000 - Timestamp::now().as_second();
    assert!(remaining_seconds.abs_diff(LONG_LIFETIME_SECONDS.into()) < 120);
    assert_eq!(node.get_metric("carom_certificates_expiring"), 0.0);

    // With this issue time, the remaining 90 days are less than a sixth of the lifetime.
    execute_sql(
        &backend,
        &node,
        "UPDATE carom.certificates SET issued_at = 0",
    );
    testbed.pebble.set_dns_failure(BASE_HOST, true);
    request_renewal(&node, BASE_HOST);
    wait_until("the renewal fails", || {
        node.get_metric("carom_certificates_failing") == 1.0
    });
    assert_eq!(node.get_metric("carom_certificates_expiring"), 1.0);
    assert_eq!(get_status(&node, BASE_HOST)["state"], "valid");
    assert_eq!(testbed.wait_for_leaf(BASE_HOST), leaf);
}

fn the_second_challenge_type_does_not_wait_for_a_backlog(backend: &Backend) {
    let testbed = Testbed::start(Challenge::TlsAlpn, LONG_LIFETIME_SECONDS);
    let node = testbed.configure_node(backend.node_builder()).start();
    testbed.wait_for_leaf(BASE_HOST);
    // The bucket after 200 first orders: 80 tokens remain.
    let full_at = Timestamp::now().as_millisecond() + 200 * 36_000;
    let sql = format!("UPDATE carom.acme_accounts SET bucket_full_at = {full_at}");
    execute_sql(backend, &node, &sql);
    add_domain(&node, DOMAIN);
    testbed.wait_for_leaf(DOMAIN);
}

fn an_order_is_resumed_after_a_crash(backend: &Backend) {
    let [http_port, tls_port, closed_port] = std::array::from_fn(|_| ReservedPort::reserve());
    let proxy = FaultProxy::start(http_port.address());
    let testbed = Testbed {
        pebble: Pebble::start(
            proxy.address().port(),
            closed_port.number(),
            LONG_LIFETIME_SECONDS,
        ),
        http_port,
        tls_port,
        _closed_port: closed_port,
    };
    // Pebble sends three validation requests.
    let (sender, responses) = std::sync::mpsc::channel();
    proxy.set_hook(move |chunk| match chunk.contains("200 OK") {
        true => sender
            .send(())
            .map_or(FaultAction::Forward, |()| FaultAction::Stall),
        false => FaultAction::Forward,
    });
    let mut node = testbed.configure_node(backend.node_builder()).start();
    (0..3).for_each(|_| responses.recv_timeout(TEST_TIMEOUT).unwrap());
    node.kill();
    proxy.resume_forwarding();

    execute_sql(
        backend,
        &node,
        "UPDATE carom.acme_orders SET claimed_until = 0",
    );
    node.restart();
    testbed.wait_for_leaf(BASE_HOST);
    assert_eq!(testbed.pebble.count_orders(), 1);
}

#[test]
fn an_account_that_the_authority_does_not_know_is_replaced() {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let builder = Node::builder().args(["--acme-email", "ops@carom.test"]);
    let node = testbed.configure_node(builder).start();
    let leaf = testbed.wait_for_leaf(BASE_HOST);
    let sql = "UPDATE carom.acme_accounts \
               SET credentials = replace(credentials, '/my-account/', '/my-account/ff')";
    execute_sql(&Backend::Sqlite, &node, sql);
    request_renewal(&node, BASE_HOST);
    testbed.wait_for_new_leaf(BASE_HOST, &leaf);
    assert_eq!(testbed.pebble.count_accounts(), 2);
}

#[test]
fn invalid_flags_and_an_untrusted_directory_are_reported() {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let url = testbed.pebble.directory_url();
    let plain_url = url.replace("https:", "http:");
    let create_builder = |directory: &str, flags: &str| {
        (Node::builder().args(["--acme-directory", directory])).args(flags.split(' '))
    };
    let enabled = "--acme --tls-listen 127.0.0.1:0";
    for (directory, flags, expected_error) in [
        (&url, "--acme", "--tls-listen"),
        (&url, "--workers 1", "need --acme"),
        (&plain_url, enabled, "starts with https://"),
        (&url, &format!("{enabled} --acme-email ops"), "one address"),
        (
            &url,
            &format!("{enabled} --acme-ca-file /dev/null"),
            "no PEM certificate",
        ),
    ] {
        let log = create_builder(directory, flags).expect_start_failure();
        assert!(
            log.iter().any(|line| line.raw.contains(expected_error)),
            "{log:?}"
        );
    }

    let node = create_builder(&url, enabled).start();
    add_domain(&node, DOMAIN);
    let error = wait_for_value("the order fails", || {
        Some(get_status(&node, DOMAIN)["lastError"].as_str()?.to_owned())
    });
    assert!(error.contains("invalid peer certificate"), "{error}");
}
