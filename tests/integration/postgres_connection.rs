//! Postgres URL parsing and connection establishment, against real servers.

use std::time::Duration;

use carom::store::postgres::connect::{
    AddressError, ConnectError, PostgresAddress, PostgresConnection,
};

use crate::support::{
    Certificates, FaultAction, FaultProxy, PgBouncer, Postgres, ReservedPort, TEST_TIMEOUT,
};

const PASSWORD: &str = "s3cr/et@ ?&%";
const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

/// Connects with `connect_timeout=60`, to tolerate a loaded machine.
fn open_connection(url: &str, parameters: &str) -> Result<PostgresConnection, ConnectError> {
    let url = format!("{url}?connect_timeout=60&{parameters}");
    PostgresAddress::parse(&url).unwrap().connect()
}

fn query_string(connection: &mut PostgresConnection, sql: &str) -> String {
    let rows = connection
        .client_with_timeout(TEST_TIMEOUT)
        .run_operation(async |client| client.query_typed(sql, &[]).await)
        .unwrap();
    rows[0].get(0)
}

#[track_caller]
fn is_encrypted(url: &str, parameters: &str) -> bool {
    let sql = "SELECT ssl::text FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    query_string(&mut open_connection(url, parameters).unwrap(), sql) == "true"
}

#[track_caller]
fn assert_permanent_error(url: &str, parameters: &str, expected_error: &str) {
    let error = open_connection(url, parameters)
        .err()
        .expect("the connection unexpectedly succeeded");
    let text = error.to_string();
    assert!(
        error.is_permanent() && text.contains(expected_error),
        "{error:?}"
    );
    assert!(!text.contains("s3cr") && !text.contains('\n'), "{text}");
}

fn get_server_port(connection: &mut PostgresConnection) -> u16 {
    let port = query_string(connection, "SELECT current_setting('port')");
    port.parse().unwrap()
}

fn build_root_cert_parameter(certificates: &Certificates) -> String {
    format!(
        "sslrootcert={}",
        certificates.certificate_path("ca").display()
    )
}

fn build_hostname_url(server: &Postgres) -> String {
    server.url().replace("127.0.0.1", "localhost")
}

#[test]
fn hosted_service_urls_parse_and_display_without_password() {
    for (url, expected_display) in [
        (
            "postgresql://o:s3cr@ep.example/db?sslmode=require&channel_binding=require&options=endpoint%3Dep",
            "postgres://o@ep.example:5432/db",
        ),
        (
            "postgres://postgres.ref:s3cr@pooler.example:6543/postgres?pgbouncer=true&supa=base-pooler.x",
            "postgres://postgres.ref@pooler.example:6543/postgres",
        ),
        (
            "postgres://me@server:s3cr@@azure.example/db?ssl=true",
            "postgres://me@server@azure.example:5432/db",
        ),
        (
            "postgresql://u:s3cr@h/db?schema=public&connection_limit=5&pool_timeout=2&sslaccept=strict",
            "postgres://u@h:5432/db",
        ),
        (
            "postgres://u@a:1,[::1],[::2]:3/db?password=s3cr&target_session_attrs=read-write",
            "postgres://u@a:1,[::1]:5432,[::2]:3/db",
        ),
        (
            "postgres://?host=a,b&port=7&dbname=db&sslrootcert=system&keepalives_idle=30",
            "postgres://a:7,b:7/db",
        ),
        ("postgres:///db", "postgres://localhost:5432/db"),
    ] {
        let address = PostgresAddress::parse(url).unwrap();
        assert_eq!(address.to_string(), expected_display);
        assert_eq!(format!("{address:?}"), expected_display);
    }
}

#[test]
fn invalid_url_error_names_cause_without_password() {
    for (url, expected_error) in [
        ("mysql://u:s3cr@h/db", "postgres://"),
        ("postgres://u:s3cr@h/db?sslmod=require", "\"sslmod\""),
        ("postgres://u:s3cr@h/db?colour=red", "\"colour\""),
        ("postgres://u:s3cr@h/db?colour=", "\"colour\""),
        ("postgres://u:s3cr@h/db?sslmode=yes", "verify-full"),
        ("postgres://u:s3cr@h:99999/db", "port"),
        ("postgres://u:s3cr/et@h/db", "%2F"),
        ("postgres://u:12/s3cr@h/db", "%2F"),
        ("postgres://u:s3cr?et@h/db", "%3F"),
        ("postgres://u:12?s3cr@h/db?sslmode=require", "%3F"),
        ("postgres://h/db?password=a&s3cr", "%26"),
        ("postgres://u:s3cr%00@h/db", "escape"),
        ("postgres://h?connect_timeout=soon", "connect_timeout"),
        ("postgres://h?target_session_attrs=standby", "read-write"),
        ("postgres://h?sslrootcert=system&sslmode=require", "full"),
        ("postgres://h?sslnegotiation=direct", "require"),
        ("postgres://h?sslcert=file", "sslkey"),
        ("postgres://a,b,c?port=1,2", "each host"),
    ] {
        let error: AddressError = PostgresAddress::parse(url).unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(text.contains(expected_error), "{url}: {text}");
        assert!(!text.contains("s3cr"), "{url}: {text}");
    }
}

#[test]
fn login_errors_are_permanent_and_unreachable_server_is_transient() {
    let mut server = Postgres::builder().password(PASSWORD).start();
    let url = server.url();
    assert!(!is_encrypted(&url, ""));
    assert_permanent_error(&url, "password=s3cr", "password authentication failed");
    assert_permanent_error(&url, "dbname=absent", "does not exist");
    assert_permanent_error(&url, "sslmode=require", "does not offer TLS");
    assert_permanent_error(&url, "channel_binding=require", "channel binding");
    let passwordless_url = format!("postgres://carom@{}/postgres", server.address());
    assert_permanent_error(&passwordless_url, "", "password missing");

    server.kill();
    assert!(!open_connection(&url, "").err().unwrap().is_permanent());
    server.restart();
    assert!(!is_encrypted(&url, ""));
}

#[test]
fn sslmode_semantics_match_libpq() {
    let (trusted_certificates, untrusted_certificates) =
        (Certificates::generate(), Certificates::generate());
    let builder = Postgres::builder().password(PASSWORD);
    let server = builder.tls(&trusted_certificates, "server").start();
    let (ip_url, hostname_url) = (server.url(), build_hostname_url(&server));
    let (trusted_root, untrusted_root) = (
        build_root_cert_parameter(&trusted_certificates),
        build_root_cert_parameter(&untrusted_certificates),
    );

    assert!(!is_encrypted(&ip_url, "sslmode=disable"));
    assert!(!is_encrypted(&ip_url, "sslmode=allow"));
    assert!(is_encrypted(&ip_url, ""));
    assert!(!is_encrypted(
        &ip_url,
        &format!("sslmode=prefer&{untrusted_root}")
    ));
    assert!(is_encrypted(&ip_url, "sslmode=require"));
    assert!(is_encrypted(&ip_url, "channel_binding=require"));
    assert_permanent_error(
        &ip_url,
        &format!("sslmode=require&{untrusted_root}"),
        "certificate",
    );
    assert!(is_encrypted(
        &ip_url,
        &format!("sslmode=verify-ca&{trusted_root}")
    ));
    assert_permanent_error(
        &ip_url,
        &format!("sslmode=verify-ca&{untrusted_root}"),
        "certificate",
    );

    let verify_full = format!("sslmode=verify-full&{trusted_root}");
    assert!(is_encrypted(&hostname_url, &verify_full));
    let with_hostaddr = format!("{verify_full}&host=localhost&hostaddr=127.0.0.1");
    assert!(is_encrypted(&ip_url, &with_hostaddr));
    assert_permanent_error(&ip_url, &verify_full, "not valid for name");
    assert_permanent_error(&hostname_url, "sslrootcert=system", "certificate");
    assert_permanent_error(&hostname_url, "sslrootcert=/absent.crt", "/absent.crt");
}

#[test]
fn self_signed_certificate_is_accepted_as_root() {
    let (trusted_certificates, untrusted_certificates) =
        (Certificates::generate(), Certificates::generate());
    let server = Postgres::builder().tls(&trusted_certificates, "ca").start();
    let build_verify_full = |certificates| {
        format!(
            "sslmode=verify-full&{}",
            build_root_cert_parameter(certificates)
        )
    };
    assert!(is_encrypted(
        &build_hostname_url(&server),
        &build_verify_full(&trusted_certificates)
    ));
    assert_permanent_error(
        &build_hostname_url(&server),
        &build_verify_full(&untrusted_certificates),
        "certificate",
    );
    assert_permanent_error(
        &server.url(),
        &build_verify_full(&trusted_certificates),
        "not valid for name",
    );
}

#[test]
fn sslmode_require_accepts_certificate_without_extensions() {
    let builder = Postgres::builder().password(PASSWORD);
    let server = builder.tls(&Certificates::generate(), "bare").start();
    assert!(is_encrypted(
        &server.url(),
        "sslmode=require&channel_binding=require"
    ));
}

#[test]
fn unverifiable_certificate_error_explains_how_to_reissue() {
    let certificates = Certificates::generate();
    let root = build_root_cert_parameter(&certificates);
    let verify_full = format!("sslmode=verify-full&{root}&host=carom&hostaddr=127.0.0.1");

    let server = Postgres::builder().tls(&certificates, "bare").start();
    assert_permanent_error(&server.url(), &verify_full, "reissue it as version 3");

    let server = Postgres::builder()
        .tls(&certificates, "common_name")
        .start();
    assert_permanent_error(&server.url(), &verify_full, "has no subjectAltName");
    assert_permanent_error(&server.url(), &verify_full, "subjectAltName=DNS:HOST");
    assert!(is_encrypted(
        &server.url(),
        &format!("sslmode=verify-ca&{root}")
    ));
}

#[test]
fn sslmode_allow_and_prefer_follow_hba_rules() {
    let certificates = Certificates::generate();
    let builder_with_rule = |rule| {
        Postgres::builder()
            .tls(&certificates, "server")
            .hba_rule(rule)
    };
    let tls_only_server = builder_with_rule("hostssl all all all trust").start();
    assert!(is_encrypted(&tls_only_server.url(), "sslmode=allow"));
    assert_permanent_error(&tls_only_server.url(), "sslmode=disable", "pg_hba.conf");
    let plaintext_server = builder_with_rule("hostnossl all all all trust").start();
    assert!(!is_encrypted(&plaintext_server.url(), "sslmode=prefer"));
    assert_permanent_error(&plaintext_server.url(), "sslmode=require", "pg_hba.conf");
}

#[test]
fn client_certificate_authenticates() {
    let certificates = Certificates::generate();
    let builder = Postgres::builder().tls(&certificates, "server");
    let server = builder.hba_rule("hostssl all all all cert").start();
    let certificate_parameters = format!(
        "sslcert={}&sslkey={}",
        certificates.certificate_path("client").display(),
        certificates.key_path("client").display()
    );
    assert!(is_encrypted(&server.url(), &certificate_parameters));
    assert_permanent_error(&server.url(), "", "client certificate");
}

#[test]
fn query_to_suspended_server_times_out_and_closes_connection() {
    let certificates = Certificates::generate();
    let mut server = Postgres::builder().tls(&certificates, "server").start();
    for mode in ["sslmode=disable", "sslmode=require"] {
        let connect = || open_connection(&server.url(), mode).unwrap();
        let (mut read_connection, mut write_connection, idle_connection) =
            (connect(), connect(), connect());
        server.suspend();

        let error = read_connection
            .client_with_timeout(SHORT_TIMEOUT)
            .batch_execute("SELECT 1")
            .unwrap_err();
        assert!(
            error.to_string().contains("no response before the timeout"),
            "{error:?}"
        );
        assert!(read_connection.is_closed());

        let oversized_query = " ".repeat(32 << 20);
        let outcome = write_connection
            .client_with_timeout(SHORT_TIMEOUT)
            .batch_execute(&oversized_query);
        assert!(outcome.is_err() && write_connection.is_closed());
        drop((write_connection, idle_connection));

        let address = PostgresAddress::parse(&server.url()).unwrap();
        assert!(!address.connect().err().unwrap().is_permanent());
        server.resume();
        assert!(
            read_connection
                .client_with_timeout(TEST_TIMEOUT)
                .batch_execute("SELECT 1")
                .is_err()
        );
    }
}

#[test]
fn each_deadline_replaces_previous_deadline() {
    let server = Postgres::start();
    let mut connection = open_connection(&server.url(), "").unwrap();
    connection.client_with_timeout(Duration::ZERO);
    assert_eq!(
        query_string(&mut connection, "SELECT pg_sleep(0.05)::text"),
        ""
    );
    let error = connection
        .client_with_timeout(Duration::MAX)
        .batch_execute("SELECT 1/0");
    assert_eq!(
        error.unwrap_err().to_string(),
        "division by zero (SQLSTATE 22012)"
    );
    assert!(!connection.is_closed());
    let outcome = connection
        .client_with_timeout(SHORT_TIMEOUT)
        .batch_execute("SELECT pg_sleep(30)");
    assert!(outcome.is_err() && connection.is_closed());
}

#[test]
fn stalled_commit_times_out_and_lost_response_fails_after_commit() {
    let server = Postgres::start();
    server.execute("CREATE TABLE t (n int)");
    let proxy = FaultProxy::start(server.address());
    let url = server.url_via(&[proxy.address()]);
    for (action, timeout, expected_row_count) in [
        (FaultAction::Stall, SHORT_TIMEOUT, 0),
        (FaultAction::DropResponse, TEST_TIMEOUT, 1),
    ] {
        let mut connection = open_connection(&url, "sslmode=disable").unwrap();
        proxy.inject_once("COMMIT", action);
        let insert_sql = "BEGIN; INSERT INTO t VALUES (1)";
        connection
            .client_with_timeout(TEST_TIMEOUT)
            .batch_execute(insert_sql)
            .unwrap();
        assert!(
            connection
                .client_with_timeout(timeout)
                .batch_execute("COMMIT")
                .is_err()
        );
        assert!(connection.is_closed());
        assert_eq!(
            server.query_value::<i64>("SELECT count(*) FROM t"),
            expected_row_count
        );
    }
}

#[test]
fn unresponsive_host_is_skipped_and_last_working_host_is_tried_first() {
    let server = Postgres::start();
    let (closed_port, unresponsive_proxy) =
        (ReservedPort::reserve(), FaultProxy::start(server.address()));
    unresponsive_proxy.start_black_hole();
    let url = server.url_via(&[
        closed_port.address(),
        unresponsive_proxy.address(),
        server.address(),
    ]);
    let address = PostgresAddress::parse(&format!("{url}?connect_timeout=3")).unwrap();
    for address in [address.clone(), address] {
        let mut connection = address.connect().unwrap();
        assert_eq!(get_server_port(&mut connection), server.address().port());
        assert_eq!(unresponsive_proxy.connection_count(), 1);
    }
}

#[test]
fn writable_host_is_selected_before_and_after_failover() {
    let mut primary = Postgres::start();
    let standby = primary.start_standby();
    let url = primary.url_via(&[standby.address(), primary.address()]);
    let address = PostgresAddress::parse(&format!("{url}?connect_timeout=60")).unwrap();
    let mut connection = address.connect().unwrap();
    assert_eq!(get_server_port(&mut connection), primary.address().port());

    primary.execute("CREATE TABLE t AS SELECT 'kept' AS note");
    standby.wait_for_replay(&primary);
    standby.replication_proxy().disconnect_all();
    primary.execute("UPDATE t SET note = 'lost'");
    primary.kill();
    let error = address.connect().err().unwrap();
    assert!(!error.is_permanent());
    assert!(error.to_string().contains("does not allow writes"));

    standby.promote();
    let mut connection = address.connect().unwrap();
    assert_eq!(query_string(&mut connection, "SELECT note FROM t"), "kept");
}

#[test]
fn same_address_connects_to_restored_database() {
    let mut server = Postgres::start();
    let url = server.url();
    let query_note = || {
        query_string(
            &mut open_connection(&url, "").unwrap(),
            "SELECT note FROM t",
        )
    };
    server.execute("CREATE TABLE t AS SELECT 'backup' AS note");
    let backup = server.create_backup();
    server.execute("UPDATE t SET note = 'dump'");
    let dump = server.create_dump();
    server.execute("UPDATE t SET note = 'latest'");
    server.restart();
    assert_eq!(query_note(), "latest");
    server.restore_dump(&dump);
    assert_eq!(query_note(), "dump");
    server.restore_backup(&backup);
    assert_eq!(query_note(), "backup");
}

#[test]
fn pgbouncer_connects_and_login_errors_are_permanent() {
    let server = Postgres::builder().password(PASSWORD).start();
    let pgbouncer = PgBouncer::start(&server);
    let mut connection = open_connection(&pgbouncer.url(), "pgbouncer=true").unwrap();
    assert_eq!(get_server_port(&mut connection), server.address().port());
    assert_permanent_error(&pgbouncer.url(), "password=s3cr", "authentication failed");
    assert_permanent_error(&pgbouncer.url(), "dbname=absent", "no such database");
}

#[test]
fn url_accepts_unix_socket_and_schema() {
    let server = Postgres::start();
    server.execute(r#"CREATE SCHEMA "My ""links""""#);
    let directory = server.socket_directory().display();
    let parameters = format!("host={directory}&schema=My%20%22links%22");
    let mut connection = open_connection(&server.url(), &parameters).unwrap();
    let sql = "SELECT concat(current_schema(), inet_server_addr())";
    assert_eq!(query_string(&mut connection, sql), r#"My "links""#);
}
