//! Two nodes that share one Postgres and one Redis, and assertions on nodes.

use std::ops::RangeInclusive;

use super::model::ReferenceModel;
use super::traffic::TrafficGenerator;
use crate::support::analytics::fetch_analytics;
use crate::support::{
    FaultProxy, Node, NodeBuilder, Postgres, Redis, ReservedPort, wait_for_value, wait_until,
};

/// A cache with capacity for a few dozen links, so that most requests miss.
pub const SMALL_CACHE_FLAGS: [&str; 2] = ["--cache-size", "2KiB"];
pub const NO_WARM_UP_FLAGS: [&str; 1] = ["--no-warm-up"];

pub struct Fleet {
    /// The nodes keep their addresses across restarts.
    pub nodes: [Node; 2],
    /// The proxy between each node and Postgres.
    pub proxies: [FaultProxy; 2],
    pub postgres: Postgres,
    pub redis: Redis,
    _ports: [ReservedPort; 2],
}

impl Fleet {
    pub fn start(flags: &[&str]) -> Self {
        let (postgres, redis) = (Postgres::start(), Redis::start());
        let proxies = [(); 2].map(|()| FaultProxy::start(postgres.address()));
        let ports = [(); 2].map(|()| ReservedPort::reserve());
        let nodes = [0, 1].map(|node_index| {
            let node = node_builder_for(&postgres.url_via(&[proxies[node_index].address()]));
            let listen_address = ports[node_index].address().to_string();
            let node = node.args(["--redis", &redis.url(), "--listen", &listen_address]);
            node.args(flags.iter().copied()).start()
        });
        Self {
            nodes,
            proxies,
            postgres,
            redis,
            _ports: ports,
        }
    }
}

pub fn node_builder_for(database_url: &str) -> NodeBuilder {
    Node::builder().args(["--database", database_url, "--workers", "2"])
}

#[track_caller]
pub fn wait_for_metric(node: &Node, name: &str, expected_value: u64) {
    let description = format!("{name} is {expected_value}");
    wait_until(&description, || {
        node.get_metric(name) == expected_value as f64
    });
}

#[track_caller]
pub fn wait_for_metric_increase(node: &Node, name: &str) {
    let initial_value = node.get_metric(name);
    wait_until(&format!("{name} increases"), || {
        node.get_metric(name) > initial_value
    });
}

/// Returns the click total of all links, or `None` if the node responds with 503.
#[track_caller]
pub fn get_total_clicks(node: &Node) -> Option<u64> {
    let response = node.api_client().get("/api/v1/stats");
    (response.status != 503).then(|| {
        response.expect_status(200).json()["clicks"]
            .as_u64()
            .unwrap()
    })
}

/// Waits until the lower bound of `expected` is counted without a flush, then restarts the nodes to
/// flush their buffered clicks. Returns the final count, to which each breakdown must sum.
#[track_caller]
pub fn assert_clicks_in_range(nodes: &mut [Node], expected: RangeInclusive<u64>) -> u64 {
    let description = format!("{expected:?} clicks are counted");
    wait_until(&description, || {
        get_total_clicks(&nodes[0]) >= Some(*expected.start())
    });
    nodes[1..].iter_mut().for_each(Node::stop);
    nodes[0].restart();
    let counted_clicks = wait_for_value("the totals", || get_total_clicks(&nodes[0]));
    assert!(
        expected.contains(&counted_clicks),
        "{counted_clicks} for {expected:?}"
    );
    let report = fetch_analytics(&nodes[0].api_client(), "/api/v1/analytics");
    assert_eq!(report["clicks"], counted_clicks);
    counted_clicks
}

#[track_caller]
pub fn assert_click_count(nodes: &mut [Node], expected_clicks: u64) {
    assert_clicks_in_range(nodes, expected_clicks..=expected_clicks);
}

/// Asserts that every link converges to its latest version, no request failed, and each click is
/// counted once.
#[track_caller]
pub fn assert_consistent_state(
    model: &ReferenceModel,
    traffic: TrafficGenerator,
    nodes: &mut [Node],
) {
    model.wait_for_convergence(nodes);
    assert_click_count(nodes, traffic.stop().assert_all_served().click_count());
}

/// Edits, deletes and recreates a few links, alternating between `nodes`, and waits for the changes
/// to propagate.
#[track_caller]
pub fn mutate_links(model: &ReferenceModel, nodes: &[Node]) {
    for (link_index, node) in (0..8).zip(nodes.iter().cycle()) {
        model.apply_change(node, link_index, link_index % 3 == 0);
    }
    model.wait_for_convergence(nodes);
}
