//! The lookup order (LRU, Redis, database), verified through the node's metrics.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::{Backend, Node, Redis, wait_for_value, wait_until};

on_both_backends!(warmup_loads_most_clicked_links_first);

/// Waits until Redis contains `code`, and returns its remaining TTL in seconds.
fn wait_for_redis_ttl(redis: &Redis, code: &str) -> i64 {
    let find_key = || redis.query::<Vec<String>>(&format!("KEYS *:{code}")).pop();
    redis.query(&format!(
        "TTL {}",
        wait_for_value("Redis has the code", find_key)
    ))
}

#[test]
fn miss_falls_through_to_next_tier() {
    let backend = Backend::start_fleet();
    let (postgres, redis) = get_stores(&backend).unwrap();
    let flags = "--no-warm-up --cache-ttl 10h --negative-cache-ttl 10m".split(' ');
    let [first_node, second_node] =
        [(); 2].map(|()| backend.node_builder().args(flags.clone()).start());

    [&first_node, &second_node]
        .into_iter()
        .for_each(wait_for_key_filter);

    let [cached_code, flushed_code] =
        ["shared", "flushed"].map(|name| first_node.create_link(&make_target(name)));
    for code in [&cached_code, &flushed_code] {
        assert!((30_000..40_000).contains(&wait_for_redis_ttl(redis, code)));
    }
    assert_eq!(trace_request(&second_node, &cached_code), (302, "redis"));
    assert_eq!(trace_request(&second_node, &cached_code), (302, "lru"));
    assert_eq!(second_node.get_metric("carom_database_lookups_total"), 0.0);

    redis.flush_all();
    assert_eq!(
        trace_request(&second_node, &flushed_code),
        (302, "database")
    );
    assert_eq!(trace_request(&second_node, &flushed_code), (302, "lru"));
    wait_for_redis_ttl(redis, &flushed_code);
    assert_eq!(trace_request(&first_node, &flushed_code), (302, "redis"));

    // The key filter still contains the key of a purged link, as it would a false positive.
    create_alias(&first_node, "new");
    postgres.execute("DELETE FROM carom.links WHERE key = 'new'");
    postgres.wait_for_change_log_sync(&first_node);
    postgres.wait_for_change_log_sync(&second_node);
    wait_for_redis_ttl(redis, "new");
    redis.flush_all();
    for node in [&first_node, &first_node, &second_node] {
        node.get("/new").expect_status(404);
        assert!((500..=600).contains(&wait_for_redis_ttl(redis, "new")));
        assert_eq!(node.get_metric("carom_cache_absent"), 1.0);
    }
    assert_eq!(first_node.get_metric("carom_database_lookups_total"), 1.0);
    assert_eq!(second_node.get_metric("carom_database_lookups_total"), 1.0);

    // The negative entry's TTL exceeds the test timeout, so only invalidation can remove it.
    create_alias(&first_node, "new");
    assert_redirects_to(&first_node, "new", &make_target("new"));
    wait_until("the alias is visible", || {
        second_node.get("/new").status == 302
    });
    first_node
        .api_client()
        .delete(&make_link_path("new"))
        .expect_status(204);
    wait_until("the deletion is visible", || {
        second_node.get("/new").status == 410
    });
}

#[test]
fn miss_queries_database_once_without_redis() {
    let node = Node::builder().args(["--no-warm-up"]).start();
    let code = node.create_link(&make_target("x"));
    assert_eq!(trace_request(&node, &code), (302, "database"));
    assert_eq!(trace_request(&node, &code), (302, "lru"));
    assert_eq!(node.get_metric("carom_database_lookups_total"), 1.0);
}

fn warmup_loads_most_clicked_links_first(backend: &Backend) {
    const LINK_COUNT: usize = 3_000;
    let mut seed_node = backend.start_node();
    let rows = (0..LINK_COUNT).map(|index| json!({ "url": make_target(format!("{index:0300}")) }));
    let codes = Vec::from_iter(create_batch(&seed_node, rows).iter().map(get_code));
    let clicked_codes = Vec::from_iter(codes.iter().skip(100).step_by(300));
    let request_clicked_links = |node: &Node| {
        for code in &clicked_codes {
            node.get(&format!("/{code}")).expect_status(302);
        }
    };
    request_clicked_links(&seed_node);
    seed_node.stop();

    for (cache_size, expected) in [
        ("256KiB", 100..LINK_COUNT / 3),
        ("16MiB", LINK_COUNT..LINK_COUNT + 1),
    ] {
        let data_directory = seed_node.data_dir().to_str().unwrap();
        let flags = ["--data-dir", data_directory, "--cache-size", cache_size];
        let mut node = backend.node_builder().args(flags).start();
        wait_until("warm-up ends", || {
            node.get_metric("carom_cache_warm") == 1.0
        });
        let loaded_count = node.get_metric("carom_cache_links") as usize;
        assert!(
            expected.contains(&loaded_count),
            "{loaded_count} links in {cache_size}"
        );
        assert!(
            node.get_metric("carom_cache_bytes") <= node.get_metric("carom_cache_capacity_bytes")
        );
        request_clicked_links(&node);
        assert_eq!(node.get_metric("carom_redis_lookups_total"), 0.0);
        assert_eq!(node.get_metric("carom_database_lookups_total"), 0.0);
        node.stop();
    }
}
