//! Frequent statements are prepared, except behind a connection pooler.

use super::build_node;
use crate::support::helpers::make_target;
use crate::support::{PgBouncer, Postgres, wait_until};

/// Records how many prepared statements the session of each insert has.
const CREATE_TRIGGER_SQL: &str = "\
    CREATE TABLE public.observed (statement_count bigint); \
    CREATE FUNCTION public.observe() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
    INSERT INTO public.observed SELECT count(*) FROM pg_prepared_statements; RETURN NULL; END $$; \
    CREATE TRIGGER observe AFTER INSERT ON carom.links EXECUTE FUNCTION public.observe()";

#[test]
fn statements_are_prepared_only_on_direct_connections() {
    let postgres = Postgres::start();
    let pgbouncer = PgBouncer::start(&postgres);
    let pooled_node = build_node(&pgbouncer.url()).start();
    postgres.execute(CREATE_TRIGGER_SQL);
    let get_max_count =
        || postgres.query_value::<i64>("SELECT max(statement_count) FROM public.observed");
    for index in 0..100 {
        pooled_node.create_link(&make_target(format!("pooled/{index}")));
    }
    assert_eq!(get_max_count(), 0);

    let direct_node = build_node(&postgres.url()).start();
    let mut indexes = 0..;
    wait_until("a statement is prepared", || {
        for index in indexes.by_ref().take(30) {
            direct_node.create_link(&make_target(format!("direct/{index}")));
        }
        get_max_count() > 0
    });
}
