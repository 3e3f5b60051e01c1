//! A forwarded path needs no store lookup, and an alias nested below the forwarding link still
//! takes precedence.

use serde_json::{Value, json};

use super::fleet::{Fleet, NO_WARM_UP_FLAGS, wait_for_metric};
use crate::support::{Backend, Node, wait_until};

const TARGET_ORIGIN: &str = "https://example.com";

fn build_plain_link(alias: &str) -> Value {
    json!({ "alias": alias, "url": format!("{TARGET_ORIGIN}/alias") })
}

fn build_forwarding_link(alias: &str) -> Value {
    json!({ "alias": alias, "url": TARGET_ORIGIN, "forwardPath": true, "ignoreCase": true })
}

/// Returns the path on [`TARGET_ORIGIN`] that a request for `path` is redirected to.
#[track_caller]
fn get_redirect_path(node: &Node, path: &str) -> String {
    let response = node.get(path).expect_status(302);
    response.location().unwrap().replace(TARGET_ORIGIN, "")
}

/// Waits until a previously unrequested path below `code` is forwarded without a lookup.
#[track_caller]
fn wait_for_lookup_free_forwarding(node: &Node, code: &str) {
    let get_lookup_counts = || {
        ["database", "redis"].map(|tier| node.get_metric(&format!("carom_{tier}_lookups_total")))
    };
    wait_until("a new path needs no lookup", || {
        let (initial_counts, new_path) = (
            get_lookup_counts(),
            format!("/new/{}.html", fastrand::u64(..)),
        );
        assert_eq!(
            get_redirect_path(node, &format!("/{code}{new_path}")),
            new_path
        );
        get_lookup_counts() == initial_counts
    });
}

on_both_backends!(forwarded_paths_skip_lookup_and_new_alias_takes_precedence_immediately);

fn forwarded_paths_skip_lookup_and_new_alias_takes_precedence_immediately(backend: &Backend) {
    let node = backend.start_node();
    for (code, index) in ["docs", "team/wiki", "%D0%AF"].into_iter().zip(0..) {
        let alias = code.replace("%D0%AF", "Я");
        node.api_client()
            .create_link_with(&build_forwarding_link(&alias));
        // Otherwise the change log would evict the link mid-test, and the resulting lookup would
        // mask an incorrect Bloom filter.
        wait_for_metric(&node, "carom_change_log_position", 2 * index + 1);
        wait_for_lookup_free_forwarding(&node, code);
        assert_eq!(
            get_redirect_path(&node, &format!("/{code}/Intro")),
            "/Intro"
        );
        node.api_client()
            .create_link_with(&build_plain_link(&format!("{alias}/Intro")));
        for (suffix, expected_path) in [
            ("Intro", "/alias"),
            ("Intro).", "/alias"),
            ("intro", "/intro"),
        ] {
            assert_eq!(
                get_redirect_path(&node, &format!("/{code}/{suffix}")),
                expected_path
            );
        }
        wait_for_lookup_free_forwarding(&node, code);
    }
    wait_for_lookup_free_forwarding(&node, "Team/WIKI");
}

#[test]
fn alias_from_other_node_takes_precedence_and_forwarding_survives_database_outage() {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let [writer, reader] = &fleet.nodes;
    // Redis rejects all writes, so new links are not cached anywhere.
    fleet.redis.set_maxmemory(1);
    writer
        .api_client()
        .create_link_with(&build_forwarding_link("docs"));
    wait_for_lookup_free_forwarding(reader, "docs");
    writer
        .api_client()
        .create_link_with(&build_plain_link("other/page"));
    assert_eq!(get_redirect_path(reader, "/other/page"), "/alias");
    for alias in ["docs/visited", "docs/cold"] {
        writer
            .api_client()
            .create_link_with(&build_plain_link(alias));
    }
    fleet.postgres.wait_for_change_log_sync(reader);
    assert_eq!(get_redirect_path(reader, "/docs/visited"), "/alias");
    wait_for_lookup_free_forwarding(reader, "docs");

    fleet.postgres.kill();
    wait_for_metric(reader, "carom_database_up", 0);
    assert_eq!(get_redirect_path(reader, "/docs/never/seen"), "/never/seen");
    assert_eq!(get_redirect_path(reader, "/docs/visited"), "/alias");
    for path in ["/docs/cold", "/other/unknown"] {
        reader.get(path).expect_status(503);
    }
}

#[test]
fn new_forwarding_link_does_not_shadow_older_alias() {
    let fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let [writer, reader] = &fleet.nodes;
    writer
        .api_client()
        .create_link_with(&build_forwarding_link("first"));
    wait_for_lookup_free_forwarding(reader, "first");
    // Most iterations fall between two of the reader's change log polls.
    for iteration in 0..10 {
        for code in [format!("docs{iteration}"), format!("team/wiki{iteration}")] {
            writer
                .api_client()
                .create_link_with(&build_plain_link(&format!("{code}/x")));
            writer
                .api_client()
                .create_link_with(&build_forwarding_link(&code));
            assert_eq!(get_redirect_path(reader, &format!("/{code}/y")), "/y");
            assert_eq!(get_redirect_path(reader, &format!("/{code}/x")), "/alias");
        }
    }
    wait_for_lookup_free_forwarding(reader, "docs9");
}

#[test]
fn aliases_pruned_from_change_log_take_precedence() {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let [writer, reader] = &mut fleet.nodes;
    writer
        .api_client()
        .create_link_with(&build_forwarding_link("docs"));
    wait_for_lookup_free_forwarding(reader, "docs");
    fleet.proxies[1].disconnect_all();
    // More aliases than a node reads in one batch.
    for numbers in [0..10_000, 10_000..10_002] {
        let urls: Vec<_> = numbers
            .map(|index| build_plain_link(&format!("docs/{index}")))
            .collect();
        let batch = json!({ "urls": urls });
        writer
            .api_client()
            .post("/api/v1/urls/batch", &batch)
            .expect_status(200);
    }
    writer
        .api_client()
        .delete("/api/v1/urls/docs%2F1")
        .expect_status(204);
    fleet.postgres.wait_for_change_log_sync(writer);
    fleet.postgres.execute("DELETE FROM carom.changes");
    fleet.proxies[1].resume_forwarding();
    reader.wait_for_log("the change log has a gap");
    let assert_aliases = |reader: &Node| {
        wait_for_lookup_free_forwarding(reader, "docs");
        // The deleted alias is forwarded again.
        assert_ne!(get_redirect_path(reader, "/docs/1"), "/alias");
        for index in [0, 9_999, 10_000, 10_001] {
            assert_eq!(
                get_redirect_path(reader, &format!("/docs/{index}")),
                "/alias"
            );
        }
    };
    assert_aliases(reader);
    reader.restart();
    assert_aliases(reader);
}
