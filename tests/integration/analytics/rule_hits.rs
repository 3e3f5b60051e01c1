//! The hits of a redirect map's rules, and the misses of a domain that has a map.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::misses::{list_misses, wait_for_misses};
use crate::support::helpers::*;
use crate::support::{
    API_KEY, Backend, FaultAction, FaultProxy, Node, Postgres, build_carom_command, run_command,
    wait_for_value, wait_until,
};

on_both_backends!(
    hits_are_summed_across_nodes_and_versions_until_pruned,
    misses_keep_only_matched_parameters_until_rule_matches,
);

const HOST: &str = "old.example.com";
const MAP_PATH: &str = "/api/v1/domains/old.example.com/redirects";

fn apply_map(node: &Node, rules: &str) {
    let response = node
        .api_client()
        .send_request("PUT", MAP_PATH, Some(rules.as_bytes()));
    response.unwrap().expect_status(200);
}

fn get_status(node: &Node, path: &str) -> u16 {
    node.public_client()
        .with_header("Host", HOST)
        .get(path)
        .status
}

/// Waits until the active rules have `expected_hits`, and returns the rules.
#[track_caller]
fn wait_for_hits(node: &Node, expected_hits: &[u64]) -> Vec<Value> {
    wait_for_value(&format!("the hits are {expected_hits:?}"), || {
        let page = node.api_client().get(MAP_PATH).json();
        let rules = page["rules"].as_array()?;
        let hits = rules.iter().map(|rule| &rule["hits"]);
        hits.eq(expected_hits).then(|| rules.clone())
    })
}

fn hits_are_summed_across_nodes_and_versions_until_pruned(backend: &Backend) {
    let first_rules = "/a /x 301\n/unused /x 301\n/retired /x 410\n/blog/* /news/:splat 302\n";
    let mut nodes = start_nodes(backend);
    apply_map(&nodes[0], first_rules);
    let start_time = Timestamp::now().as_second();
    for node in nodes.iter().cycle().take(2) {
        wait_until("the map is live", || get_status(node, "/retired") == 410);
        for path in ["/a", "/A/", "/blog/1", "/blog/2", "/blog/3"] {
            assert!(matches!(get_status(node, path), 301 | 302), "{path}");
        }
    }
    let rules = wait_for_hits(&nodes[0], &[4, 0, 2, 6]);
    let last_hit_at: Timestamp = rules[0]["lastHitAt"].as_str().unwrap().parse().unwrap();
    assert!(start_time <= last_hit_at.as_second() && last_hit_at <= Timestamp::now());
    assert!(rules[1]["lastHitAt"].is_null());

    // The last hit on the first version is not written before the second replaces it.
    assert_eq!(get_status(&nodes[0], "/a"), 301);
    apply_map(&nodes[0], "/blog/* /articles/:splat 301\n/a /y 302\n");
    assert_eq!(get_status(&nodes[0], "/a"), 302);
    nodes.iter_mut().for_each(Node::stop);
    let node = &mut nodes[0];
    let restart_and_wait_for_pruning = |node: &mut Node| {
        execute_sql(backend, node, "DELETE FROM carom.rule_hit_prunings");
        node.restart();
        wait_until("the hits are pruned", || {
            query_integer(
                backend,
                node,
                "SELECT count(*) FROM carom.rule_hit_prunings",
            ) == 1
        });
    };
    restart_and_wait_for_pruning(node);
    wait_for_hits(node, &[6, 6]);
    apply_map(node, first_rules);
    wait_for_hits(node, &[6, 0, 2, 6]);

    for index in 0..carom::service::redirect_maps::MAX_VERSIONS {
        apply_map(node, &format!("/a /{index} 301\n"));
    }
    node.stop();
    restart_and_wait_for_pruning(node);
    assert_eq!(
        query_integer(backend, node, "SELECT count(*) FROM carom.rule_hit_pages"),
        1
    );
    apply_map(node, first_rules);
    wait_for_hits(node, &[6, 0, 0, 0]);
}

fn misses_keep_only_matched_parameters_until_rule_matches(backend: &Backend) {
    let node = backend.start_node();
    let rules = "source,target\n/item?id=1&lang=en,/one\n";
    apply_map(&node, rules);
    for path in [
        "/item?id=2&token=secret&lang=de",
        "/item?lang=de&id=2",
        "/item?token=secret",
    ] {
        assert_eq!(get_status(&node, path), 404);
    }
    let misses = wait_for_misses(&node, "", &[("/item?id=2&lang=de", 2), ("/item", 1)]);
    let mut direct_command = build_carom_command();
    match get_stores(backend) {
        Some((postgres, _)) => direct_command.env("CAROM_DATABASE", postgres.url()),
        None => direct_command.env("CAROM_DATA_DIR", node.data_dir()),
    };
    let mut remote_command = build_carom_command();
    remote_command
        .env("CAROM_SERVER", format!("http://{}", node.admin_address()))
        .env("CAROM_API_KEY", API_KEY);
    for mut command in [direct_command, remote_command] {
        let table = run_command(command.args(["misses", "--domain", HOST, "--limit", "1"]));
        let lines = Vec::from_iter(table.lines());
        assert!(
            matches!(lines[..], [_, row] if row.starts_with("2 ") && row.ends_with(" /item?id=2&lang=de")),
            "{table}"
        );
    }

    apply_map(&node, &format!("{rules}/item?id=2,/two\n"));
    assert_eq!(list_misses(&node, ""), misses[1..]);
}

#[test]
fn counts_are_exact_after_outage_and_lost_commit_response() {
    let mut postgres = Postgres::start();
    let proxy = FaultProxy::start(postgres.address());
    let node = Node::builder()
        .args(["--database", &postgres.url_via(&[proxy.address()])])
        .start();
    apply_map(&node, "/a /x 301\n");
    let send_requests = || {
        for _ in 0..10 {
            // `$` makes the path an invalid code, so its 404 needs no database.
            assert_eq!(
                [get_status(&node, "/a"), get_status(&node, "/no$code")],
                [301, 404]
            );
        }
    };

    let (sender, receiver) = std::sync::mpsc::channel();
    let (mut sender, mut writer_connection) = (Some(sender), None);
    proxy.set_hook(move |chunk| {
        if chunk.contains("INTO carom.rule_hit_pages") {
            writer_connection = Some(chunk.connection_id);
        }
        let is_commit = chunk.is_from_client
            && writer_connection == Some(chunk.connection_id)
            && chunk.contains("COMMIT");
        match sender.take_if(|_| is_commit) {
            Some(sender) => {
                sender.send(()).unwrap();
                FaultAction::DropResponse
            }
            None => FaultAction::Forward,
        }
    });
    send_requests();
    wait_for_value("the commit response is dropped", || {
        receiver.try_recv().ok()
    });
    send_requests();
    wait_for_hits(&node, &[20]);

    postgres.kill();
    send_requests();
    wait_until("the node detects the outage", || {
        node.get_metric("carom_database_up") == 0.0
    });
    send_requests();
    postgres.restart();
    wait_for_hits(&node, &[40]);
    assert_eq!(
        wait_for_misses(&node, "", &[("/no$code", 40)])[0]["domain"],
        json!(HOST)
    );
}
