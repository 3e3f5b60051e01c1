//! A failover or a restore rolls the database back: nodes serve the restored state, later edits
//! propagate, and no code is issued twice.

use std::collections::HashSet;
use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::fleet::{Fleet, NO_WARM_UP_FLAGS, get_total_clicks, mutate_links, node_builder_for};
use super::model::{ReferenceModel, RequestOutcome, build_versioned_url};
use super::traffic::TrafficGenerator;
use crate::support::helpers::*;
use crate::support::{
    Backend, HttpResponse, Node, Postgres, Redis, build_carom_command, run_command, wait_for_value,
    wait_until,
};

/// Number of links that survive the rollback and receive traffic.
const RETAINED_LINK_COUNT: usize = 12;
/// More than a node's first block of ids.
const LOST_LINK_COUNT: usize = 300;

/// Links that a backup or a standby has, and others that it lacks.
struct RollbackFixture {
    retained_links: ReferenceModel,
    reverted_code: String,
    lost_links: ReferenceModel,
}

impl RollbackFixture {
    fn new(node: &Node) -> Self {
        Self {
            retained_links: ReferenceModel::with_links(node, RETAINED_LINK_COUNT),
            reverted_code: node.create_link(&build_versioned_url(RETAINED_LINK_COUNT, 0)),
            lost_links: ReferenceModel::default(),
        }
    }

    /// Makes changes that the rollback will discard, and loads them into every cache.
    fn write_after_backup(&self, nodes: &[Node]) {
        self.lost_links.add_links(&nodes[0], LOST_LINK_COUNT);
        for version in 1..=20 {
            self.edit_reverted_link(&nodes[0], version)
                .expect_status(200);
        }
        self.wait_for_link_version(nodes, 20);
        for node in nodes {
            assert!(self.lost_links.is_up_to_date(&node.public_client(), 0));
        }
    }

    fn edit_reverted_link(&self, node: &Node, version: usize) -> HttpResponse {
        let path = format!("/api/v1/urls/{}", self.reverted_code);
        (node.api_client()).patch(
            &path,
            &json!({ "url": build_versioned_url(RETAINED_LINK_COUNT, version) }),
        )
    }

    #[track_caller]
    fn wait_for_link_version(&self, nodes: &[Node], version: usize) {
        for node in nodes {
            wait_until(&format!("version {version} is served"), || {
                node.get(&format!("/{}", self.reverted_code)).location()
                    == Some(&build_versioned_url(RETAINED_LINK_COUNT, version))
            });
        }
    }

    /// Asserts that `nodes` serve the restored state and accept new writes and clicks.
    #[track_caller]
    fn assert_rolled_back(&self, nodes: &[Node]) {
        self.wait_for_link_version(nodes, 0);
        let lost_path = format!("/{}", self.lost_links.get_code(0));
        for node in nodes {
            wait_until("a lost link is unknown", || {
                node.get(&lost_path).status == 404
            });
            self.retained_links.edit_with_retry(node, 1);
        }
        self.edit_reverted_link(&nodes[0], 21).expect_status(200);
        self.wait_for_link_version(nodes, 21);
        mutate_links(&self.retained_links, nodes);
        // The model panics on a duplicate code.
        for node in nodes {
            self.lost_links.add_links(node, LOST_LINK_COUNT);
        }
        let initial_clicks = wait_for_value("the totals", || get_total_clicks(&nodes[0]));
        self.wait_for_link_version(nodes, 21);
        wait_until("clicks count again", || {
            get_total_clicks(&nodes[0]) > Some(initial_clicks)
        });
    }
}

fn assert_no_lost_connections(traffic: TrafficGenerator) {
    let requests = traffic.stop();
    assert_eq!(requests.count_outcome(RequestOutcome::ConnectionLost), 0);
    assert!(requests.click_count() > 0);
}

fn run_failover_scenario(fail_primary: fn(&mut Postgres)) {
    let (mut primary, redis) = (Postgres::start(), Redis::start());
    let standby = primary.start_standby();
    let database_url = primary.url_via(&[primary.address(), standby.address()]);
    let start_node = || {
        node_builder_for(&database_url)
            .args(["--redis", &redis.url()])
            .start()
    };
    let mut nodes = vec![start_node(), start_node()];
    let fixture = RollbackFixture::new(&nodes[0]);
    standby.wait_for_replay(&primary);
    let traffic = TrafficGenerator::start(&fixture.retained_links, &nodes);
    standby.replication_proxy().disconnect_all();
    fixture.write_after_backup(&nodes);

    fail_primary(&mut primary);
    standby.promote();
    nodes.push(start_node());
    fixture.assert_rolled_back(&nodes);
    assert_no_lost_connections(traffic);
}

#[test]
fn nodes_follow_failover_to_lagging_standby() {
    run_failover_scenario(Postgres::kill);
}

#[test]
fn nodes_follow_failover_from_suspended_primary_to_lagging_standby() {
    run_failover_scenario(Postgres::suspend);
}

/// Takes a backup and returns a closure that restores it.
type BackupMethod = fn(&Postgres) -> Box<dyn FnOnce(&mut Postgres)>;

const PHYSICAL_BACKUP: BackupMethod = |postgres| {
    let backup = postgres.create_backup();
    Box::new(move |postgres| postgres.restore_backup(&backup))
};

const LOGICAL_BACKUP: BackupMethod = |postgres| {
    let dump = postgres.create_dump();
    Box::new(move |postgres| postgres.restore_dump(&dump))
};

#[derive(Clone, Copy, PartialEq)]
enum NodeStatus {
    Running,
    Stopped,
}

fn run_restore_scenario(
    create_backup: BackupMethod,
    node_status: NodeStatus,
    should_run_restored: bool,
) {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let fixture = RollbackFixture::new(&fleet.nodes[0]);
    let restore_backup = create_backup(&fleet.postgres);
    fixture.write_after_backup(&fleet.nodes);
    let traffic = (node_status == NodeStatus::Running)
        .then(|| TrafficGenerator::start(&fixture.retained_links, &fleet.nodes));
    if node_status == NodeStatus::Stopped {
        fleet.nodes.iter_mut().for_each(Node::stop);
    }

    restore_backup(&mut fleet.postgres);
    if should_run_restored {
        run_command(build_carom_command().args(["restored", "--database", &fleet.postgres.url()]));
    }
    let traffic = traffic.unwrap_or_else(|| {
        fleet.nodes.iter_mut().for_each(Node::restart);
        TrafficGenerator::start(&fixture.retained_links, &fleet.nodes)
    });
    fixture.assert_rolled_back(&fleet.nodes);
    assert_no_lost_connections(traffic);
}

#[test]
fn running_nodes_detect_physical_restore() {
    run_restore_scenario(PHYSICAL_BACKUP, NodeStatus::Running, false);
}

#[test]
fn running_nodes_detect_dump_restore() {
    run_restore_scenario(LOGICAL_BACKUP, NodeStatus::Running, false);
}

#[test]
fn restored_command_notifies_running_nodes_of_dump_restore() {
    run_restore_scenario(LOGICAL_BACKUP, NodeStatus::Running, true);
}

#[test]
fn restarted_nodes_detect_dump_restore() {
    run_restore_scenario(LOGICAL_BACKUP, NodeStatus::Stopped, false);
}

#[test]
fn restored_command_notifies_restarted_nodes_of_physical_restore() {
    run_restore_scenario(PHYSICAL_BACKUP, NodeStatus::Stopped, true);
}

#[test]
fn restarted_nodes_detect_physical_restore() {
    run_restore_scenario(PHYSICAL_BACKUP, NodeStatus::Stopped, false);
}

#[test]
fn restarted_nodes_detect_physical_restore_after_log_has_grown() {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let fixture = RollbackFixture::new(&fleet.nodes[0]);
    let backup = fleet.postgres.create_backup();
    fixture.write_after_backup(&fleet.nodes);
    fleet.nodes.iter_mut().for_each(Node::stop);
    let get_position =
        |postgres: &Postgres| -> i64 { postgres.query_value("SELECT position FROM carom.history") };
    let lost_position = get_position(&fleet.postgres);

    fleet.postgres.restore_backup(&backup);
    let database_url = fleet.postgres.url();
    while get_position(&fleet.postgres) <= lost_position {
        run_command(build_carom_command().args(["keys", "create", "--database", &database_url]));
    }
    fleet.nodes.iter_mut().for_each(Node::restart);
    let restored_url = build_versioned_url(RETAINED_LINK_COUNT, 0);
    for node in &fleet.nodes {
        assert_redirects_to(node, &fixture.reverted_code, &restored_url);
    }
}

#[test]
fn postgres_restart_that_running_node_verifies_keeps_epoch() {
    let mut fleet = Fleet::start(&NO_WARM_UP_FLAGS);
    let get_history_column = |postgres: &Postgres, column: &str| -> i64 {
        postgres.query_value(&format!("SELECT {column} FROM carom.history"))
    };
    let epoch = get_history_column(&fleet.postgres, "epoch");
    let server_start = get_history_column(&fleet.postgres, "verified_server_start");
    fleet.nodes[0].stop();
    fleet.postgres.kill();
    fleet.postgres.restart();
    wait_until("the running node verifies the server", || {
        get_history_column(&fleet.postgres, "verified_server_start") != server_start
    });
    fleet.nodes[0].restart();
    assert_eq!(get_history_column(&fleet.postgres, "epoch"), epoch);
}

#[test]
fn node_serves_restored_sqlite_file() {
    let mut nodes = [Node::start()];
    let fixture = RollbackFixture::new(&nodes[0]);
    let (database_path, backup_directory) = (
        nodes[0].data_dir().join("carom.db"),
        TempDir::new().unwrap(),
    );
    let backup_path = backup_directory.path().join("copy");
    nodes[0].stop();
    fs::copy(&database_path, &backup_path).unwrap();
    nodes[0].restart();
    fixture.write_after_backup(&nodes);
    let restore_backup = |node: &mut Node| {
        node.stop();
        fs::copy(&backup_path, &database_path).unwrap();
    };

    // The node has no state from which to detect the restore, but it serves the backup's contents.
    restore_backup(&mut nodes[0]);
    nodes[0].restart();
    fixture.wait_for_link_version(&nodes, 0);
    fixture.retained_links.wait_for_convergence(&nodes);
    // The model panics on a duplicate code.
    fixture.lost_links.add_links(&nodes[0], LOST_LINK_COUNT);

    restore_backup(&mut nodes[0]);
    run_command(
        build_carom_command()
            .args(["restored", "--data-dir"])
            .arg(nodes[0].data_dir()),
    );
    nodes[0].restart();
    fixture.assert_rolled_back(&nodes);
}

on_both_backends!(undetected_restore_reissues_no_code);

fn undetected_restore_reissues_no_code(backend: &Backend) {
    let create_codes = |node: &Node, name: &str| {
        let rows = (0..200).map(|index| json!({ "url": make_target(format!("{name}{index}")) }));
        HashSet::<String>::from_iter(create_batch(node, rows).iter().map(get_code))
    };
    let mut node = backend.start_node();
    let lost_codes = create_codes(&node, "lost");
    node.stop();
    // The state of a backup from before the first link, in the same epoch and with an empty Redis.
    let sql = "DELETE FROM carom.links; DELETE FROM carom.code_ranges; \
               UPDATE carom.installation SET next_id = 0";
    match get_stores(backend) {
        Some((postgres, redis)) => {
            postgres.execute(sql);
            redis.flush_all();
        }
        None => open_sqlite(&node).execute_batch(sql).unwrap(),
    }
    node.restart();
    assert!(create_codes(&node, "new").is_disjoint(&lost_codes));
    for code in &lost_codes {
        node.get(&format!("/{code}")).expect_status(404);
    }
}
