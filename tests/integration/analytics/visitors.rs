//! Unique visitors, sticky splits and clicks by target.

use std::collections::BTreeMap;
use std::ops::Range;

use carom::clicks::batch::BatchWriter;
use carom::clicks::client_info::{UserAgentClassifier, VisitorHash};
use carom::clicks::visitors::DailyKey;
use carom::clicks::{Click, ClickChunk, aggregate_pending};
use carom::metrics::Metrics;
use carom::model::{LinkId, Millis, now_ms};
use carom::store::{ClickBatch, QueryTimeout, Store, generate_random_id};
use serde_json::{Value, json};

use crate::support::analytics::*;
use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

on_both_backends!(
    splits_are_sticky_and_visitors_are_counted_once_on_all_nodes,
    daily_visitors_survive_compaction_retagging_and_deletion,
    keys_of_past_days_are_deleted,
);

const DAY_MS: Millis = 86_400_000;
/// Selects the rows of links' visitor sketches.
const LINK_SKETCHES_SQL: &str = "carom.click_history WHERE shelf >> 52 = 1";

#[track_caller]
fn assert_visitors(report: &Value, expected: u64) {
    let visitors = report["visitors"].as_u64().unwrap();
    assert!(
        visitors.abs_diff(expected) <= (expected * 3).div_ceil(100),
        "{visitors} instead of {expected}"
    );
}

fn splits_are_sticky_and_visitors_are_counted_once_on_all_nodes(backend: &Backend) {
    let nodes = start_nodes(backend);
    let split =
        json!([{ "url": make_target("a"), "weight": 3 }, { "url": make_target("b"), "weight": 1 }]);
    let rules = json!([{ "languages": ["de"], "url": make_target("de") }, { "systems": ["linux"], "split": split }]);
    let make_link = |code| json!({ "alias": code, "url": make_target("default"), "rules": rules, "tags": ["t"] });
    create_batch(&nodes[0], ["x", "y"].map(make_link));
    let clients = Vec::from_iter(nodes.iter().map(Node::public_client));
    let (mut clicks_by_target, mut differing_count) = (BTreeMap::<_, u64>::new(), 0);
    for visitor in 0..300 {
        let get_target = |client_index: usize, path| {
            let response = send_visit(&clients[client_index % clients.len()], path, visitor);
            assert_eq!(response.header("set-cookie"), None);
            response.location().unwrap().to_owned()
        };
        let target = get_target(0, "/x");
        assert_eq!(get_target(1, "/x"), target);
        differing_count += u32::from(get_target(1, "/y") != target);
        *clicks_by_target.entry(target).or_default() += 2;
    }
    assert!(
        (360..540).contains(&clicks_by_target[&make_target("a")]),
        "{clicks_by_target:?}"
    );
    assert!(differing_count > 60, "two links must split independently");
    send_visit(&clients[0].with_header("Accept-Language", "de"), "/x", 0);
    clients[0]
        .with_header("User-Agent", "Mozilla/5.0 (iPhone) Safari/1")
        .get("/x");
    clients[0].get("/x");
    clicks_by_target
        .extend([make_target("de"), make_target("default"), "(bots)".into()].map(|name| (name, 1)));

    let api = nodes[0].api_client();
    let tag_report = wait_for_analytics(&api, "/api/v1/analytics?tag=t", 903);
    api.patch("/api/v1/urls/x", &json!({ "rules": [] }))
        .expect_status(200);
    let link_report = fetch_analytics(&api, "/api/v1/urls/x/analytics");
    assert_eq!(
        breakdown_to_object(&link_report, "targets"),
        json!(clicks_by_target)
    );
    assert_eq!(tag_report["targets"], json!([]));
    // A run across midnight counts the visitors of that second twice, which is within the tolerance.
    assert_visitors(&link_report, 301);
    assert_visitors(&tag_report, 301);
}

/// Uploads and aggregates a batch with one click for each link and visitor.
fn record_visits(
    store: &Store,
    timestamp: Millis,
    visits: impl IntoIterator<Item = (LinkId, u32)>,
) {
    let agent = UserAgentClassifier::new().classify_user_agent(FIREFOX_USER_AGENT.as_bytes());
    let key = DailyKey::new(timestamp, (timestamp / DAY_MS) as u128);
    let (mut writer, mut chunk) = (
        BatchWriter::new(true).with_visitor_key(Some(key)),
        ClickChunk::default(),
    );
    for (link, visitor) in visits {
        chunk.push(
            Click::new(link, agent, None).with_visitor(VisitorHash(visitor)),
            b"",
        );
    }
    writer.add_clicks(&chunk);
    let encoded = writer.finish(timestamp);
    let batches = [ClickBatch {
        sequence: 1,
        counts: &encoded.counts,
        supplement: Some(&encoded.supplement),
    }];
    store
        .write(QueryTimeout::Background, |db| {
            db.insert_click_batches(generate_random_id(), &batches)
        })
        .unwrap();
    aggregate_pending(store, &Metrics::default());
}

fn daily_visitors_survive_compaction_retagging_and_deletion(backend: &Backend) {
    let node = backend.start_node();
    let (api, store) = (node.api_client(), open_store(backend, &node));
    create_batch(
        &node,
        (0..300).map(|index| json!({ "alias": index.to_string(), "url": make_target(index) })),
    );
    let ids = find_link_ids(&store, 300);
    let first_day = (now_ms() / DAY_MS - 3) * DAY_MS;
    let visit_link = |index: usize, visitors: Range<u32>| {
        let link = ids[index];
        visitors.map(move |visitor| (link, visitor))
    };
    // Consecutive hours share half of their visitors.
    for hour in 0..20 {
        let visits = (visit_link(0, 1000 * hour..1000 * hour + 2000))
            .chain(visit_link(1, 20 * hour..20 * hour + 40))
            .chain(visit_link(2, hour..hour + 2))
            .chain((3..300).map(|index| (ids[index], hour)));
        record_visits(&store, first_day + Millis::from(hour) * 3_600_000, visits);
    }
    record_visits(&store, first_day + DAY_MS, visit_link(1, 0..100));

    let fetch_report = |path: &str| fetch_analytics(&api, &format!("/api/v1/{path}"));
    for (path, expected) in [
        ("urls/0/analytics", 21_000),
        ("urls/1/analytics", 520),
        ("urls/2/analytics", 21),
        ("urls/299/analytics", 20),
        ("analytics", 21_100),
    ] {
        assert_visitors(&fetch_report(path), expected);
    }
    let report = fetch_report("urls/1/analytics");
    assert_visitors(&report["series"][0], 420);
    assert_visitors(&report["series"][1], 100);
    let tenth_hour = carom::service::to_timestamp(first_day + 10 * 3_600_000);
    assert_visitors(
        &fetch_report(&format!("urls/1/analytics?to={tenth_hour}")),
        210,
    );
    assert_visitors(
        &fetch_report(&format!("urls/1/analytics?from={tenth_hour}&tz=Asia/Tokyo")),
        310,
    );
    let sum_sql =
        format!("SELECT CAST(coalesce(sum(length(data)), 0) AS bigint) FROM {LINK_SKETCHES_SQL}");
    let click_count = fetch_report("analytics")["clicks"].as_i64().unwrap();
    assert!((1..click_count).contains(&query_integer(backend, &node, &sum_sql)));

    let tag_link = |code: &str, tags: Value| {
        api.patch(&make_link_path(code), &json!({ "tags": tags }))
            .expect_status(200)
    };
    tag_link("1", json!(["t"]));
    tag_link("2", json!(["t"]));
    assert_visitors(
        &wait_for_analytics(&api, "/api/v1/analytics?tag=t", 940),
        520,
    );
    tag_link("1", json!([]));
    assert_visitors(&wait_for_analytics(&api, "/api/v1/analytics?tag=t", 40), 21);
    api.delete("/api/v1/urls/0").expect_status(204);
    let remaining_clicks = click_count as u64 - 40_000;
    assert_visitors(
        &wait_for_analytics(&api, "/api/v1/analytics?owner=admin", remaining_clicks),
        520,
    );
    assert_visitors(&fetch_report("analytics"), 21_100);
}

fn keys_of_past_days_are_deleted(backend: &Backend) {
    let mut node = backend.start_node();
    let today = query_integer(backend, &node, "SELECT min(day) FROM carom.visitor_keys");
    execute_sql(
        backend,
        &node,
        "UPDATE carom.visitor_keys SET day = day - 2",
    );
    node.stop();
    node.restart();
    wait_until("only current keys remain", || {
        query_integer(backend, &node, "SELECT min(day) FROM carom.visitor_keys") >= today
    });
}

#[test]
fn zero_retention_counts_no_visitors() {
    let node = Node::builder().args(["--analytics-retention=0"]).start();
    create_alias(&node, "a");
    send_visit(&node.public_client(), "/a", 1);
    assert_visitors(
        &wait_for_analytics(&node.api_client(), "/api/v1/analytics", 1),
        0,
    );
}
