//! Certificates are ordered, renewed, shared between nodes, exported and removed.

use std::fs;

use super::*;
use crate::support::helpers::{execute_sql, query_integer};
use crate::support::{Postgres, create_client, wait_until};

on_both_backends!(
    http_01_issues_and_renews_by_lifetime,
    tls_alpn_01_issues_and_renews_by_lifetime,
    removing_a_domain_deletes_its_certificate,
    full_export_contains_the_account_and_certificates,
);

fn http_01_issues_and_renews_by_lifetime(backend: &Backend) {
    assert_issues_and_renews(backend, Challenge::Http);
}

fn tls_alpn_01_issues_and_renews_by_lifetime(backend: &Backend) {
    assert_issues_and_renews(backend, Challenge::TlsAlpn);
}

/// Runs one node on SQLite, and two on Postgres.
fn assert_issues_and_renews(backend: &Backend, challenge: Challenge) {
    let (testbed, other_port) = (Testbed::start(challenge, 6), ReservedPort::reserve());
    let node = testbed.configure_node(backend.node_builder()).start();
    let other_node = get_stores(backend)
        .map(|_| (testbed.configure_other_node(backend.node_builder(), &other_port)).start());

    // This registers the domain, with a rule that matches the path of every challenge.
    let map_path = node.data_dir().join("_redirects");
    fs::write(&map_path, "/.well-known/* /moved 301!\n").unwrap();
    let map_path = map_path.to_str().unwrap();
    run_cli(
        backend,
        &node,
        &["redirects", "apply", map_path, "--domain", DOMAIN],
    );

    let hosts = [BASE_HOST, DOMAIN];
    let first_leaves = hosts.map(|host| testbed.wait_for_leaf(host));
    for (host, first_leaf) in hosts.into_iter().zip(first_leaves) {
        testbed.wait_for_new_leaf(host, &first_leaf);
        if other_node.is_some() {
            wait_until("the other node serves a renewed certificate", || {
                (testbed.fetch_leaf(other_port.address(), host))
                    .is_some_and(|leaf| leaf != first_leaf)
            });
        }
    }
    let domain_client = node.public_client().with_header("Host", DOMAIN);
    (domain_client.get("/.well-known/acme-challenge/unknown")).expect_status(301);
    assert_eq!(testbed.pebble.count_accounts(), 1);
}

#[test]
fn a_node_responds_to_the_challenges_of_another_nodes_orders() {
    for challenge in [Challenge::Http, Challenge::TlsAlpn] {
        let testbed = Testbed::start(challenge, LONG_LIFETIME_SECONDS);
        let (postgres, other_port) = (Postgres::start(), ReservedPort::reserve());
        let create_builder = || Node::builder().args(["--database", &postgres.url()]);
        let _node = testbed.configure_node(create_builder()).start();
        let other_node = (testbed.configure_other_node(create_builder(), &other_port)).start();
        let mut leaf = testbed.wait_for_leaf(BASE_HOST);
        // Either node may claim a renewal.
        wait_until("the unreachable node obtains a certificate", || {
            request_renewal(&other_node, BASE_HOST);
            leaf = testbed.wait_for_new_leaf(BASE_HOST, &leaf);
            (other_node.log_lines().iter()).any(|line| line.message == "obtained a certificate")
        });
    }
}

#[test]
fn a_fleet_orders_each_certificate_once_and_serves_it_without_the_database() {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let (mut postgres, other_port) = (Postgres::start(), ReservedPort::reserve());
    let database_url = postgres.url();
    let create_builder =
        || (Node::builder().args(["--database", &database_url])).expect_error("database");
    let nodes = [
        testbed.configure_node(create_builder()).start(),
        (testbed.configure_other_node(create_builder(), &other_port))
            .args(["--role", "redirect"])
            .start(),
    ];
    let mut hosts = Vec::from_iter((0..20).map(|index| format!("d{index}.carom.test")));
    hosts.iter().for_each(|host| add_domain(&nodes[0], host));
    hosts.push(BASE_HOST.into());
    let leaves = Vec::from_iter(hosts.iter().map(|host| testbed.wait_for_leaf(host)));
    postgres.wait_for_change_log_sync(&nodes[1]);
    assert_eq!(testbed.pebble.count_orders(), hosts.len());
    assert_eq!(testbed.pebble.count_accounts(), 1);

    postgres.kill();
    for (node, port) in nodes.iter().zip([&testbed.tls_port, &other_port]) {
        wait_until("the node detects the outage", || {
            node.get_metric("carom_database_up") == 0.0
        });
        for (host, leaf) in hosts.iter().zip(&leaves) {
            assert_eq!(
                testbed.fetch_leaf(port.address(), host).as_ref(),
                Some(leaf)
            );
        }
        assert!(node.get_metric("carom_certificate_expiry_timestamp_seconds") > 0.0);
    }
}

fn removing_a_domain_deletes_its_certificate(backend: &Backend) {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let node = testbed.configure_node(backend.node_builder()).start();
    let hosts = [BASE_HOST, DOMAIN, "192.0.2.1"];
    hosts.iter().for_each(|host| add_domain(&node, host));
    let base_leaf = testbed.wait_for_leaf(BASE_HOST);
    testbed.wait_for_leaf(DOMAIN);
    assert_eq!(get_status(&node, hosts[2]), Value::Null);

    let reader = create_client(&node, "alice", "read");
    reader.get("/api/v1/certificates").expect_status(403);
    assert!(!reader.get("/api/v1/domains").text().contains("certificate"));

    for host in hosts {
        (node.api_client().delete(&format!("/api/v1/domains/{host}"))).expect_status(204);
    }
    let address = testbed.tls_port.address();
    assert_eq!(testbed.fetch_leaf(address, DOMAIN), None);
    assert_eq!(testbed.fetch_leaf(address, BASE_HOST), Some(base_leaf));
    let count_sql = "SELECT count(*) FROM carom.certificates";
    assert_eq!(query_integer(backend, &node, count_sql), 1);
    let renew_path = format!("/api/v1/certificates/{DOMAIN}/renew");
    (node.api_client().post(&renew_path, &json!({}))).expect_status(404);
    assert_eq!(testbed.pebble.count_orders(), 2);
}

fn full_export_contains_the_account_and_certificates(backend: &Backend) {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let mut source = testbed.configure_node(backend.node_builder()).start();
    add_domain(&source, DOMAIN);
    let leaves = [BASE_HOST, DOMAIN].map(|host| testbed.wait_for_leaf(host));
    source.stop();

    let directory = tempfile::tempdir().unwrap();
    let export_path = directory.path().join("export.jsonl");
    fs::write(
        &export_path,
        run_cli(backend, &source, &["export", "--all"]),
    )
    .unwrap();
    let data_flags = ["--data-dir", directory.path().to_str().unwrap()];
    let mut import_command = build_carom_command();
    run_command((import_command.arg("import").arg(export_path)).args(data_flags));

    let node = (testbed.configure_node(Node::builder().args(data_flags))).start();
    let restored_leaves =
        [BASE_HOST, DOMAIN].map(|host| testbed.fetch_leaf(testbed.tls_port.address(), host));
    assert_eq!(restored_leaves, leaves.clone().map(Some));
    request_renewal(&node, DOMAIN);
    testbed.wait_for_new_leaf(DOMAIN, &leaves[1]);
    assert_eq!(testbed.pebble.count_orders(), 3);
    assert_eq!(testbed.pebble.count_accounts(), 1);
}

#[test]
fn another_directory_replaces_the_certificates() {
    let mut testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let mut first_node = testbed.configure_node(Node::builder()).start();
    testbed.wait_for_leaf(BASE_HOST);
    first_node.stop();

    let ports = [&testbed.http_port, &testbed.tls_port].map(ReservedPort::number);
    testbed.pebble = Pebble::start(ports[0], ports[1], LONG_LIFETIME_SECONDS);
    let data_flags = ["--data-dir", first_node.data_dir().to_str().unwrap()];
    let _node = (testbed.configure_node(Node::builder().args(data_flags))).start();
    testbed.wait_for_leaf(BASE_HOST);
    assert_eq!(testbed.pebble.count_orders(), 1);
}

#[test]
fn a_host_with_a_certificate_file_is_not_ordered() {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let wildcard = rcgen::generate_simple_self_signed(["*.files.test".to_owned()]).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let mut builder = testbed.configure_node(Node::builder());
    for (flag, pem) in [
        ("--tls-cert", wildcard.cert.pem()),
        ("--tls-key", wildcard.signing_key.serialize_pem()),
    ] {
        let path = directory.path().join(flag);
        fs::write(&path, pem).unwrap();
        builder = builder.args([flag, path.to_str().unwrap()]);
    }
    let node = builder.start();
    let sql = format!(
        "INSERT INTO carom.domains (host, is_default, created_at) VALUES ('failed.files.test', 0, 0); \
               INSERT INTO carom.acme_orders (host, next_order_at, failure_count, directory) \
               VALUES ('failed.files.test', 1 << 42, 1, '{}')",
        testbed.pebble.directory_url()
    );
    execute_sql(
        &Backend::Sqlite,
        &node,
        &format!("BEGIN IMMEDIATE; {sql}; COMMIT"),
    );
    add_domain(&node, "a.files.test");
    add_domain(&node, DOMAIN);
    testbed.wait_for_leaf(DOMAIN);
    assert_eq!(get_status(&node, "a.files.test"), Value::Null);
    assert_eq!(get_status(&node, "failed.files.test"), Value::Null);
}

#[test]
fn an_order_waits_for_the_accounts_rate_limit() {
    let testbed = Testbed::start(Challenge::Http, LONG_LIFETIME_SECONDS);
    let (backend, node) = (
        Backend::Sqlite,
        testbed.configure_node(Node::builder()).start(),
    );
    testbed.wait_for_leaf(BASE_HOST);
    // The bucket has 280 tokens, and gains one every 36 s.
    let next_token_at = jiff::Timestamp::now().as_millisecond() + 3000;
    let full_at = next_token_at + 279 * 36_000;
    let sql = format!("UPDATE carom.acme_accounts SET bucket_full_at = {full_at}");
    execute_sql(&backend, &node, &sql);
    add_domain(&node, DOMAIN);
    testbed.wait_for_leaf(DOMAIN);
    let sql = format!("SELECT claimed_at FROM carom.acme_orders WHERE host = '{DOMAIN}'");
    assert!(query_integer(&backend, &node, &sql) >= next_token_at);
    let sql = "SELECT bucket_full_at FROM carom.acme_accounts";
    assert_eq!(query_integer(&backend, &node, sql), full_at + 36_000);
}
