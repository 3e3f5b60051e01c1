//! The server's and the node's limits on Postgres connections.

use std::thread;

use super::{TAGS_PATH, build_node, lock_tags, wait_for_blocked_queries};
use crate::support::helpers::{assert_redirects_to, create_alias, make_target};
use crate::support::{Node, Postgres, wait_until};

/// Returns the URL of a role named `app`.
fn create_role(postgres: &Postgres, connection_limit: i32) -> String {
    postgres.execute(&format!(
        "CREATE ROLE app LOGIN CONNECTION LIMIT {connection_limit}; \
         CREATE SCHEMA carom AUTHORIZATION app"
    ));
    postgres.url().replace("carom@", "app@")
}

fn count_connections(postgres: &Postgres) -> i64 {
    postgres.query_value("SELECT count(*) FROM pg_stat_activity WHERE usename = 'app'")
}

/// Calls `check` while at least `blocked_count` of eight searches each block a connection. Every
/// search must succeed afterwards.
fn run_with_blocked_searches(
    postgres: &Postgres,
    node: &Node,
    blocked_count: i64,
    check: impl FnOnce(),
) {
    thread::scope(|scope| {
        let _lock = lock_tags(postgres);
        for _ in 0..8 {
            scope.spawn(|| node.api_client().get(TAGS_PATH).expect_status(200));
        }
        wait_for_blocked_queries(postgres, blocked_count);
        check();
    });
}

#[test]
fn requests_queue_at_role_connection_limit_and_redirects_go_first() {
    let postgres = Postgres::start();
    let database_url = create_role(&postgres, 3);
    let mut node = build_node(&database_url).args(["--no-warm-up"]).start();
    create_alias(&node, "uncached");
    node.restart();
    run_with_blocked_searches(&postgres, &node, 1, || {
        node.wait_for_log("too many connections for role");
        assert_redirects_to(&node, "uncached", &make_target("uncached"));
        for index in 0..20 {
            node.get(&format!("/unknown{index}")).expect_status(404);
        }
        node.get("/readyz").expect_status(200);
    });
}

#[test]
fn database_connections_flag_limits_pool_size() {
    let postgres = Postgres::start();
    let database_url = create_role(&postgres, -1);
    let flags = ["--database-connections", "2"];
    let node = build_node(&database_url).args(flags).start();
    create_alias(&node, "first");
    run_with_blocked_searches(&postgres, &node, 1, || {
        node.get("/unknown").expect_status(404);
    });
    assert_eq!(count_connections(&postgres), 2);
}

#[test]
fn idle_connections_are_closed() {
    let postgres = Postgres::start();
    let node = build_node(&create_role(&postgres, -1)).start();
    run_with_blocked_searches(&postgres, &node, 3, || {});
    wait_until("idle connections are closed", || {
        count_connections(&postgres) <= 2
    });
}
