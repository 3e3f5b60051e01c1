//! An unknown path costs no lookup, and the key filter never causes a false 404.

use serde_json::json;

use super::fleet::{Fleet, NO_WARM_UP_FLAGS, wait_for_metric};
use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

on_both_backends!(
    unknown_paths_need_no_lookup,
    filter_grows_with_aliases_and_omits_generated_codes
);

fn count_lookups(node: &Node) -> f64 {
    node.get_metric("carom_database_lookups_total") + node.get_metric("carom_redis_lookups_total")
}

fn unknown_paths_need_no_lookup(backend: &Backend) {
    let node = backend.start_node();
    create_alias(&node, "docs/intro");
    wait_for_key_filter(&node);
    let mut rng = fastrand::Rng::with_seed(12);
    for depth in (1..=8).cycle().take(200) {
        let mut make_segment = |_| String::from_iter((0..7).map(|_| rng.alphanumeric()));
        let path = Vec::from_iter((0..depth).map(&mut make_segment)).join("/");
        for path in [format!("/{path}"), format!("/docs/{path}.PHP).")] {
            node.get(&path).expect_status(404);
        }
    }
    assert_eq!(count_lookups(&node), 0.0);
    assert_eq!(node.get_metric("carom_cache_absent"), 0.0);
    if let Some((_, redis)) = get_stores(backend) {
        let keys: Vec<String> = redis.query("KEYS *:link:*");
        assert!(
            keys.iter().all(|key| key.ends_with(":docs/intro")),
            "{keys:?}"
        );
    }
}

fn filter_grows_with_aliases_and_omits_generated_codes(backend: &Backend) {
    const ALIAS_COUNT: usize = 150_000;
    let mut node = backend.node_builder().args(NO_WARM_UP_FLAGS).start();
    let rows = (0..100).map(|index| json!({ "url": make_target(index) }));
    let generated_code = get_code(&create_batch(&node, rows)[99]);
    node.stop();
    let sql = format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {ALIAS_COUNT}) \
         INSERT INTO carom.links (id, created_at, key, owner, url) \
         SELECT 1000000 + n, 0, 'a' || n, 'admin', '{}' FROM numbers",
        make_target("alias")
    );
    match get_stores(backend) {
        Some((postgres, _)) => postgres.execute(&sql),
        None => open_sqlite(&node).execute_batch(&sql).unwrap(),
    }
    node.restart();
    wait_until("the filter has 2 to 3 bytes per alias", || {
        let size_bytes = node.get_metric("carom_key_filter_bytes") as usize;
        (2 * ALIAS_COUNT..=3 * ALIAS_COUNT).contains(&size_bytes)
    });
    wait_for_metric(&node, "carom_key_filter_keys", ALIAS_COUNT as u64);
    for index in (1..=ALIAS_COUNT).step_by(1_499) {
        assert_redirects_to(&node, &format!("a{index}"), &make_target("alias"));
    }
    assert_redirects_to(&node, &generated_code, &make_target(99));
}

#[test]
fn new_link_works_immediately_on_other_node() {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    // Redis rejects all writes, so the reader depends on its filter and the database.
    fleet.redis.set_maxmemory(1);
    let [writer, reader] = &mut fleet.nodes;
    wait_for_key_filter(reader);
    for index in 0..10 {
        let (url, alias) = (make_target(index), format!("alias{index}"));
        reader.get(&format!("/{alias}")).expect_status(404);
        let create_link = |link| writer.api_client().create_link_with(&link);
        create_link(json!({ "url": url, "alias": alias }));
        assert_redirects_to(reader, &alias, &url);
        create_link(json!({ "url": url, "alias": format!("case{index}"), "ignoreCase": true }));
        assert_redirects_to(reader, &format!("CASE{index})."), &url);
        let random_code = create_link(json!({ "url": format!("{url}?random"), "codeLength": 12 }));
        assert_redirects_to(reader, &random_code, &format!("{url}?random"));
        // Each start reserves a new range of codes.
        if index % 4 == 0 {
            writer.restart();
        }
        assert_redirects_to(reader, &writer.create_link(&url), &url);
    }
}

#[test]
fn random_code_inserted_without_log_entry_works_immediately() {
    let backend = Backend::start_fleet();
    let (node, (postgres, _)) = (backend.start_node(), get_stores(&backend).unwrap());
    wait_for_key_filter(&node);
    // As a node of release 0.1.0 does during a rolling upgrade.
    let url = make_target("unlogged");
    postgres.execute(&format!(
        "INSERT INTO carom.links (id, created_at, key, owner, url) \
         VALUES (1000000, 0, 'Xk29dLq0', 'admin', '{url}')"
    ));
    assert_redirects_to(&node, "Xk29dLq0", &url);
    wait_for_metric(&node, "carom_key_filter_keys", 1);
}

#[test]
fn code_from_block_of_previous_epoch_works_after_secret_changes() {
    let backend = Backend::start_fleet();
    let (node, (postgres, _)) = (backend.start_node(), get_stores(&backend).unwrap());
    let url = make_target("late");
    let code = node.create_link(&url);
    node.get("/unknown").expect_status(404);
    // As the import of a full export does. The link `loaded` shows when the filter has reloaded.
    postgres.execute(
        "UPDATE carom.links SET key = 'loaded'; \
         UPDATE carom.installation SET secret = decode(md5('imported'), 'hex'); \
         UPDATE carom.history SET epoch = epoch + 1",
    );
    wait_for_metric(&node, "carom_change_log_resets_total", 1);
    wait_for_metric(&node, "carom_key_filter_keys", 1);
    // As a peer does until it reads the new epoch.
    postgres.execute(&format!(
        "INSERT INTO carom.links (id, created_at, key, owner, url) \
         VALUES (1000000, 0, '{code}', 'admin', '{url}')"
    ));
    assert_redirects_to(&node, &code, &url);
}

#[test]
fn outage_serves_other_spellings_of_cached_link_and_never_404() {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let [node, _] = &fleet.nodes;
    fleet.redis.set_maxmemory(1);
    let url = make_target("promo");
    (node.api_client())
        .create_link_with(&json!({ "url": url, "alias": "promo", "ignoreCase": true }));
    create_alias(node, "Promo");
    fleet.postgres.wait_for_change_log_sync(node);
    wait_for_key_filter(node);
    // Caches the exact and the case-folded key.
    for code in ["promo", "pRoMo"] {
        assert_redirects_to(node, code, &url);
    }

    fleet.postgres.kill();
    node.get("/unknown").expect_status(503);
    wait_for_metric(node, "carom_database_up", 0);
    for code in ["PROMO", "promo).", "PROMO/"] {
        assert_redirects_to(node, code, &url);
    }
    // `Promo` is a better match that is not cached.
    for path in ["/Promo", "/Promo).", "/unknown", "/a/b/c"] {
        node.get(path).expect_status(503);
    }
}
