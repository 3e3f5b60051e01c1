//! Postgres servers on which a function that a node uses fails.

use super::build_node;
use crate::support::helpers::{assert_redirects_to, create_alias, make_target};
use crate::support::{Postgres, wait_until};

const CREATE_FAILING_FUNCTION_SQL: &str = "\
    ALTER FUNCTION pg_catalog.pg_current_wal_lsn() RENAME TO original_wal_lsn; \
    CREATE FUNCTION pg_catalog.pg_current_wal_lsn() RETURNS pg_lsn LANGUAGE plpgsql \
    AS $$ BEGIN RAISE 'wal_level must be set to logical' USING ERRCODE = '55000'; END $$";

fn get_epoch(postgres: &Postgres) -> i64 {
    postgres.query_value("SELECT epoch FROM carom.history")
}

#[test]
fn node_works_and_detects_promotion_without_wal_functions() {
    let mut primary = Postgres::start();
    primary.execute(CREATE_FAILING_FUNCTION_SQL);
    let standby = primary.start_standby();
    let node = build_node(&primary.url_via(&[primary.address(), standby.address()])).start();
    let epoch = get_epoch(&primary);
    let code = node.create_link(&make_target("page"));
    assert_redirects_to(&node, &code, &make_target("page"));
    assert_eq!(get_epoch(&primary), epoch);

    wait_until("the standby has the link", || {
        let sql = "SELECT 1 FROM carom.links";
        standby.connect_as_superuser().query_one(sql, &[]).is_ok()
    });
    primary.kill();
    standby.promote();
    wait_until("a new epoch starts", || get_epoch(&standby) != epoch);
}

#[test]
fn nodes_with_and_without_wal_functions_share_one_epoch() {
    let postgres = Postgres::start();
    let unrestricted_node = build_node(&postgres.url()).start();
    let has_released_lineage: bool = postgres.query_value(
        "SELECT lineage = '00000001/' || 'carom.history'::regclass::oid FROM carom.history",
    );
    assert!(has_released_lineage);

    postgres.execute(
        "CREATE ROLE app LOGIN IN ROLE pg_read_all_data, pg_write_all_data; \
         REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn() FROM PUBLIC",
    );
    let restricted_node = build_node(&postgres.url().replace("carom@", "app@")).start();
    let epoch = get_epoch(&postgres);
    create_alias(&restricted_node, "page");
    postgres.wait_for_change_log_sync(&unrestricted_node);
    assert_eq!(get_epoch(&postgres), epoch);
}

#[test]
fn lasting_statement_error_is_logged_with_its_cause() {
    let postgres = Postgres::start();
    let node = build_node(&postgres.url()).start();
    postgres.execute(
        "CREATE FUNCTION fail() RETURNS boolean LANGUAGE plpgsql \
         AS $$ BEGIN RAISE 'the feature is disabled' USING ERRCODE = '55000'; END $$; \
         ALTER TABLE carom.history RENAME TO stored_history; \
         CREATE VIEW carom.history AS SELECT * FROM carom.stored_history WHERE fail()",
    );
    node.wait_for_log("the feature is disabled (SQLSTATE 55000)");
}
