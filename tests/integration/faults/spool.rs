//! Clicks spooled on the node's local disk, and disk write failures.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::fleet::{
    assert_click_count, assert_consistent_state, node_builder_for, wait_for_metric,
    wait_for_metric_increase,
};
use super::model::ReferenceModel;
use super::traffic::TrafficGenerator;
use crate::support::helpers::create_alias;
use crate::support::{FaultProxy, Node, NodeBuilder, Postgres, Signal, wait_until};

const SPOOL_WRITE_ERROR: &str = "cannot write to the click spool";

struct SpoolHarness {
    nodes: [Node; 1],
    proxy: FaultProxy,
    model: ReferenceModel,
    postgres: Postgres,
}

impl SpoolHarness {
    fn start(configure: impl FnOnce(NodeBuilder) -> NodeBuilder) -> Self {
        let postgres = Postgres::start();
        let proxy = FaultProxy::start(postgres.address());
        let nodes = [configure(node_builder_for(&postgres.url_via(&[proxy.address()]))).start()];
        let model = ReferenceModel::with_links(&nodes[0], 200);
        model.wait_for_convergence(&nodes);
        Self {
            nodes,
            proxy,
            model,
            postgres,
        }
    }

    /// Writes at least one batch of clicks to the spool and returns the click count.
    fn spool_clicks(&self) -> u64 {
        let [node] = &self.nodes;
        let initial_count = node.get_metric("carom_clicks_spooled_total") as u64;
        let requests = TrafficGenerator::start(&self.model, &self.nodes)
            .stop()
            .assert_all_served();
        wait_for_metric(
            node,
            "carom_clicks_spooled_total",
            initial_count + requests.click_count(),
        );
        requests.click_count()
    }
}

/// Returns the spool files under `directory`, oldest first.
fn list_spool_files(directory: &Path) -> Vec<PathBuf> {
    let list_directory = |path: PathBuf| {
        fs::read_dir(path)
            .unwrap()
            .map(|entry| entry.unwrap().path())
    };
    let mut files: Vec<_> = list_directory(directory.join("spool"))
        .flat_map(list_directory)
        .collect();
    files.sort();
    files
}

#[test]
fn shutdown_logs_pending_clicks_and_restart_uploads_them() {
    let mut harness = SpoolHarness::start(|node| node);
    harness.proxy.disconnect_all();
    let spooled_clicks = harness.spool_clicks();
    let expected_clicks = spooled_clicks
        + TrafficGenerator::start(&harness.model, &harness.nodes)
            .stop()
            .click_count();
    harness.nodes[0].stop();
    let line = harness.nodes[0].wait_for_log("clicks wait");
    assert_eq!(line.fields["clicks"], expected_clicks);

    harness.proxy.resume_forwarding();
    harness.nodes[0].restart();
    assert_click_count(&mut harness.nodes, expected_clicks);
    assert_eq!(
        list_spool_files(harness.nodes[0].data_dir()),
        [] as [PathBuf; 0]
    );
}

#[test]
fn id_of_lost_link_with_spooled_clicks_is_not_reused() {
    let mut harness = SpoolHarness::start(|node| node);
    harness.proxy.disconnect_all();
    harness.spool_clicks();
    harness.nodes[0].kill();
    let max_id_sql = "SELECT max(id) FROM carom.links";
    let max_lost_id: i64 = harness.postgres.query_value(max_id_sql);
    // The state of a backup from before the first link, in the same epoch.
    (harness.postgres)
        .execute("DELETE FROM carom.links; UPDATE carom.installation SET next_id = 0");
    harness.proxy.resume_forwarding();
    harness.nodes[0].restart();
    create_alias(&harness.nodes[0], "new");
    let new_id: i64 = harness.postgres.query_value(max_id_sql);
    assert!(new_id > max_lost_id, "{new_id} <= {max_lost_id}");
}

#[test]
fn spool_corruption_is_reported_and_loses_only_one_batch() {
    let mut harness = SpoolHarness::start(|node| node);
    harness.proxy.disconnect_all();
    let retained_clicks = harness.spool_clicks() + harness.spool_clicks();
    harness.nodes[0].get(&format!("/{}", harness.model.get_code(0)));
    wait_for_metric(
        &harness.nodes[0],
        "carom_clicks_waiting",
        retained_clicks + 1,
    );
    harness.nodes[0].kill();
    let newest_file = list_spool_files(harness.nodes[0].data_dir()).pop().unwrap();
    let mut bytes = fs::read(&newest_file).unwrap();
    // A frame has its length at offset 4 of a 24-byte header. The last one is the batch's supplement.
    let frame_offsets = Vec::from_iter(std::iter::successors(Some(0), |&offset: &usize| {
        let length = u32::from_le_bytes(*bytes.get(offset + 4..)?.first_chunk()?);
        Some(offset + 24 + length as usize)
    }));
    bytes[frame_offsets[frame_offsets.len() - 2] - 1] ^= 1;
    fs::write(newest_file, bytes).unwrap();

    harness.proxy.resume_forwarding();
    harness.nodes[0].restart();
    harness.nodes[0].wait_for_log("damaged");
    assert_eq!(harness.nodes[0].get_metric("carom_spool_errors_total"), 1.0);
    assert_click_count(&mut harness.nodes, retained_clicks);
}

#[test]
fn full_spool_respects_size_limit_and_counts_dropped_clicks() {
    let spool_full_error = "the click spool is full";
    let mut harness = SpoolHarness::start(|node| {
        node.args(["--spool-size", "1KiB"])
            .expect_error(spool_full_error)
    });
    let [node] = &harness.nodes;
    harness.proxy.disconnect_all();
    let traffic = TrafficGenerator::start(&harness.model, &harness.nodes);
    wait_for_metric_increase(node, "carom_clicks_dropped_total");
    node.wait_for_log(spool_full_error);
    let served_clicks = traffic.stop().assert_all_served().click_count();
    let get_counter = |name| node.get_metric(name) as u64;
    wait_until("every click is kept or counted as dropped", || {
        get_counter("carom_clicks_waiting") + get_counter("carom_clicks_dropped_total")
            == served_clicks
    });
    let files = list_spool_files(node.data_dir());
    let total_bytes: u64 = files
        .iter()
        .map(|file| file.metadata().unwrap().len())
        .sum();
    assert!((1..=1024).contains(&total_bytes));

    let retained_clicks = get_counter("carom_clicks_waiting");
    harness.proxy.resume_forwarding();
    wait_for_metric(node, "carom_spool_bytes", 0);
    let expected_clicks = retained_clicks + harness.spool_clicks();
    assert_click_count(&mut harness.nodes, expected_clicks);
}

#[test]
fn clicks_reach_postgres_without_data_directory() {
    // Use a regular file as the data directory: unlike permissions, this also fails for root.
    let file = NamedTempFile::new().unwrap();
    let flags = ["--data-dir", file.path().to_str().unwrap()];
    let mut harness = SpoolHarness::start(|node| node.args(flags).expect_error(SPOOL_WRITE_ERROR));
    let traffic = TrafficGenerator::start(&harness.model, &harness.nodes);
    harness.nodes[0].wait_for_log(SPOOL_WRITE_ERROR);
    // The clicks also survive a database outage, buffered in memory.
    harness.proxy.disconnect_all();
    wait_for_metric_increase(&harness.nodes[0], "carom_spool_errors_total");
    harness.proxy.resume_forwarding();
    assert_consistent_state(&harness.model, traffic, &mut harness.nodes);
}

#[test]
fn shutdown_that_loses_clicks_exits_with_failure() {
    let file = NamedTempFile::new().unwrap();
    let mut harness = SpoolHarness::start(|node| {
        node.args(["--data-dir", file.path().to_str().unwrap()])
            .expect_error(SPOOL_WRITE_ERROR)
            .expect_error("lost")
    });
    harness.proxy.disconnect_all();
    let click_count = harness.spool_clicks();
    let [node] = &mut harness.nodes;
    node.process().send_signal(Signal::TERM);
    assert_eq!(node.wait_for_exit().code(), Some(1));
    node.wait_for_log(&format!("carom: {click_count} clicks were lost"));
}

/// Only Linux can change the limits of another process.
#[cfg(target_os = "linux")]
mod limits {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
    use serde_json::json;

    use super::super::fleet::{SMALL_CACHE_FLAGS, get_total_clicks};
    use super::*;
    use crate::support::FaultAction;

    /// A `soft_limit` of `None` restores the hard limit. Writes beyond `Fsize` fail for any
    /// file, also for root.
    fn set_resource_limit(node: &mut Node, resource: Resource, soft_limit: Option<u64>) {
        let pid = Pid::from_raw(node.process().id() as i32);
        let maximum = getrlimit(resource).maximum;
        let current = soft_limit.or(maximum);
        prlimit(pid, resource, Rlimit { current, maximum }).unwrap();
    }

    #[test]
    fn clicks_reach_postgres_when_disk_is_full() {
        let mut harness = SpoolHarness::start(|node| node.expect_error(SPOOL_WRITE_ERROR));
        let traffic = TrafficGenerator::start(&harness.model, &harness.nodes);
        let [node] = &mut harness.nodes;
        // Every batch write is truncated.
        set_resource_limit(node, Resource::Fsize, Some(10));
        node.wait_for_log(SPOOL_WRITE_ERROR);
        let spooled_clicks = node.get_metric("carom_clicks_spooled_total") as u64;
        wait_until("later clicks arrive", || {
            get_total_clicks(node) > Some(spooled_clicks)
        });
        assert!(node.get_metric("carom_spool_errors_total") > 0.0);
        set_resource_limit(node, Resource::Fsize, None);
        node.wait_for_log("can be written again");
        assert_consistent_state(&harness.model, traffic, &mut harness.nodes);
    }

    #[test]
    fn spooled_clicks_survive_descriptor_exhaustion() {
        let mut harness = SpoolHarness::start(|node| node);
        // Stall the upload of the first batch, so that the next one stays in a spool file.
        let trigger = harness
            .proxy
            .inject_once("INTO carom.click_runs", FaultAction::Stall);
        let first_batch_clicks = harness.spool_clicks();
        trigger.wait_until_fired();
        let total_clicks = first_batch_clicks + harness.spool_clicks();
        let [node] = &mut harness.nodes;
        set_resource_limit(node, Resource::Nofile, Some(3));
        harness.proxy.resume_forwarding();
        wait_until("the first batch is uploaded", || {
            node.get_metric("carom_clicks_waiting") < total_clicks as f64
        });
        set_resource_limit(node, Resource::Nofile, None);
        assert_click_count(&mut harness.nodes, total_clicks);
    }

    #[test]
    fn sqlite_rejects_writes_and_serves_redirects_when_disk_is_full() {
        let node = Node::builder().args(SMALL_CACHE_FLAGS);
        let mut nodes = [node.expect_error(SPOOL_WRITE_ERROR).start()];
        let model = ReferenceModel::with_links(&nodes[0], 200);
        let traffic = TrafficGenerator::start(&model, &nodes);
        let [node] = &mut nodes;
        set_resource_limit(node, Resource::Fsize, Some(0));
        node.wait_for_log(SPOOL_WRITE_ERROR);
        let link = json!({ "url": "https://example.com/new" });
        for _ in 0..20 {
            node.api_client()
                .post("/api/v1/urls", &link)
                .expect_status(503);
            traffic.wait_for_requests(10);
        }
        assert_eq!(node.get_metric("carom_database_up"), 0.0);
        set_resource_limit(node, Resource::Fsize, None);
        wait_for_metric(node, "carom_database_up", 1);
        model.edit_with_retry(node, 0);
        assert_consistent_state(&model, traffic, &mut nodes);
    }
}
