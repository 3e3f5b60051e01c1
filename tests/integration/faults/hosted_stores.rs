//! End-to-end tests on production-like store configurations: TLS, passwords, PgBouncer, Valkey and
//! restricted roles.

use super::fleet::{SMALL_CACHE_FLAGS, assert_consistent_state, mutate_links, node_builder_for};
use super::model::ReferenceModel;
use super::redis::wait_for_redis_hits;
use super::traffic::TrafficGenerator;
use crate::support::{
    Certificates, FaultAction, FaultProxy, Node, NodeBuilder, PgBouncer, Postgres, Redis,
};

const PASSWORD: &str = "s3cr/et p@ss";

/// Starts two nodes concurrently on an empty database, then exercises creates, edits, redirects and
/// click counting.
fn assert_fleet_works(build_node: impl Fn() -> NodeBuilder + Sync) {
    let mut nodes = std::thread::scope(|scope| {
        let handles =
            [(); 2].map(|()| scope.spawn(|| build_node().args(SMALL_CACHE_FLAGS).start()));
        handles.map(|handle| handle.join().unwrap())
    });
    let model = ReferenceModel::with_links(&nodes[0], 60);
    model.add_links(&nodes[1], 60);
    let traffic = TrafficGenerator::start(&model, &nodes);
    mutate_links(&model, &nodes);
    wait_for_redis_hits(&nodes);
    assert_consistent_state(&model, traffic, &mut nodes);
    let mut log = nodes.iter().flat_map(Node::log_lines);
    assert!(!log.any(|line| line.raw.contains("s3cr")));
}

#[test]
fn nodes_work_with_tls_and_passwords() {
    let certificates = Certificates::generate();
    let postgres = Postgres::builder()
        .password(PASSWORD)
        .tls(&certificates, "server")
        .hba_rule("hostssl all all all scram-sha-256")
        .start();
    let redis = Redis::builder().password(PASSWORD).tls(&certificates);
    let (redis, ca_path) = (redis.start(), certificates.certificate_path("ca"));
    let ca_path = ca_path.to_str().unwrap();
    let database_url = postgres.url().replace("127.0.0.1", "localhost");
    let database_url =
        format!("{database_url}?sslmode=verify-full&sslrootcert={ca_path}&connect_timeout=60");
    let redis_url = redis.url();
    let build_node = |database_url: &str, redis_url: &str| {
        node_builder_for(database_url).args(["--redis", redis_url, "--redis-ca-file", ca_path])
    };
    assert_fleet_works(|| build_node(&database_url, &redis_url));

    let with_wrong_password = |url: &str| url.replace("s3cr", "s3crx");
    for (node, store) in [
        (
            node_builder_for(&with_wrong_password(&database_url)),
            "Postgres",
        ),
        (
            build_node(&database_url, &with_wrong_password(&redis_url)),
            "Redis",
        ),
    ] {
        let log = node.expect_start_failure();
        let [line] = &log[..] else {
            panic!("expected one log line: {log:?}");
        };
        let line_contains = |text| line.raw.contains(text);
        assert!(
            line_contains(store) && line_contains("password") && !line_contains("s3cr"),
            "{line:?}"
        );
    }
}

#[test]
fn wrong_redis_password_fails_startup_after_first_attempt_times_out() {
    let (postgres, redis) = (
        Postgres::start(),
        Redis::builder().password(PASSWORD).start(),
    );
    let proxy = FaultProxy::start(redis.address());
    let _trigger = proxy.inject_once("AUTH", FaultAction::Stall);
    let redis_url = format!("redis://:wrong@{}", proxy.address());
    let log = node_builder_for(&postgres.url())
        .args(["--redis", &redis_url])
        .expect_start_failure();
    assert!(log[0].raw.contains("password was refused"), "{log:?}");
}

#[test]
fn nodes_work_with_pgbouncer_transaction_mode_and_valkey() {
    let postgres = Postgres::builder().password(PASSWORD).start();
    let pgbouncer = PgBouncer::start(&postgres);
    let valkey = Redis::builder().valkey().start();
    let (database_url, redis_url) = (pgbouncer.url(), valkey.url());
    assert_fleet_works(|| node_builder_for(&database_url).args(["--redis", &redis_url]));
}

#[test]
fn nodes_work_with_role_that_owns_only_schema() {
    let (postgres, redis) = (Postgres::start(), Redis::start());
    postgres.execute("CREATE ROLE app LOGIN");
    let (database_url, redis_url) = (postgres.url().replace("carom@", "app@"), redis.url());
    let log = node_builder_for(&database_url).expect_start_failure();
    let is_permission_error = log.len() == 1 && log[0].raw.contains("permission denied");
    assert!(is_permission_error, "{log:?}");

    postgres.execute("CREATE SCHEMA carom AUTHORIZATION app");
    assert_fleet_works(|| node_builder_for(&database_url).args(["--redis", &redis_url]));
}
