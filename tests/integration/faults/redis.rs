//! Under any Redis fault, no redirect fails, no stale target is served, and the cache is
//! repopulated.

use super::fleet::{
    Fleet, SMALL_CACHE_FLAGS, assert_consistent_state, mutate_links, node_builder_for,
    wait_for_metric, wait_for_metric_increase,
};
use super::model::ReferenceModel;
use super::traffic::TrafficGenerator;
use crate::support::{Node, Postgres, Redis, RedisCluster, wait_until};

const LINK_COUNT: usize = 120;
const REDIS_HIT_METRIC: &str = r#"carom_requests_total{source="redis",status="302"}"#;

/// Runs `inject_fault` under traffic whose working set exceeds the nodes' local caches.
fn assert_survives_fault(inject_fault: impl FnOnce(&mut Redis, &ReferenceModel, &[Node])) {
    let mut fleet = Fleet::start(&SMALL_CACHE_FLAGS);
    let model = ReferenceModel::with_links(&fleet.nodes[0], LINK_COUNT);
    let traffic = TrafficGenerator::start(&model, &fleet.nodes);
    wait_until_populated(&[&fleet.redis]);
    inject_fault(&mut fleet.redis, &model, &fleet.nodes);
    wait_until_populated(&[&fleet.redis]);
    wait_for_redis_hits(&fleet.nodes);
    assert_consistent_state(&model, traffic, &mut fleet.nodes);
}

fn wait_until_populated(servers: &[&Redis]) {
    wait_until("Redis contains most links", || {
        let sizes = servers.iter().map(|redis| redis.query::<usize>("DBSIZE"));
        sizes.sum::<usize>() > LINK_COUNT / 2
    });
}

pub fn wait_for_redis_hits(nodes: &[Node]) {
    for node in nodes {
        wait_until("a request is served from Redis", || {
            node.api_client()
                .get("/metrics")
                .text()
                .contains(REDIS_HIT_METRIC)
        });
        wait_for_metric_increase(node, REDIS_HIT_METRIC);
    }
}

fn wait_until_outage_detected(nodes: &[Node]) {
    for node in nodes {
        wait_for_metric(node, "carom_redis_up", 0);
        node.wait_for_log("Redis is down");
    }
}

#[test]
fn nodes_survive_killed_and_flushed_redis() {
    assert_survives_fault(|redis, model, nodes| {
        redis.kill();
        wait_until_outage_detected(nodes);
        mutate_links(model, nodes);
        redis.restart();
        wait_until_populated(&[redis]);
        redis.flush_all();
        mutate_links(model, nodes);
    });
}

#[test]
fn suspended_redis_is_bypassed_and_resumes_with_stale_records() {
    assert_survives_fault(|redis, model, nodes| {
        redis.suspend();
        wait_until_outage_detected(nodes);
        mutate_links(model, nodes);
        let read_counters = || {
            ["carom_database_lookups_total", "carom_redis_errors_total"]
                .map(|name| nodes[0].get_metric(name) as usize)
        };
        let [initial_lookup_count, initial_error_count] = read_counters();
        for link_index in 0..LINK_COUNT {
            assert!(model.is_up_to_date(&nodes[0].public_client(), link_index));
        }
        let [lookup_count, error_count] = read_counters();
        assert!(lookup_count - initial_lookup_count > LINK_COUNT / 2);
        // Every call to the suspended server times out and counts as an error. Only calls that
        // started before the circuit breaker opened may do so.
        assert!(error_count - initial_error_count < LINK_COUNT / 10);
        redis.resume();
    });
}

#[test]
fn stale_records_in_full_redis_are_never_served() {
    assert_survives_fault(|redis, model, nodes| {
        redis.set_maxmemory(1);
        mutate_links(model, nodes);
        for node in nodes {
            node.wait_for_log("Redis refuses commands");
            wait_for_metric_increase(node, "carom_stale_records_total");
        }
        wait_for_redis_hits(nodes);
        redis.set_maxmemory(0);
    });
}

#[test]
fn records_from_old_redis_snapshot_are_rejected() {
    assert_survives_fault(|redis, model, nodes| {
        let snapshot = redis.create_snapshot();
        mutate_links(model, nodes);
        let count_stale_records = || -> f64 {
            let counts = nodes
                .iter()
                .map(|node| node.get_metric("carom_stale_records_total"));
            counts.sum()
        };
        let initial_count = count_stale_records();
        redis.restore_snapshot(&snapshot);
        wait_until("a stale record is rejected", || {
            count_stale_records() > initial_count
        });
    });
}

#[test]
fn redis_up_is_zero_while_acl_denies_required_command() {
    let (postgres, redis) = (Postgres::start(), Redis::start());
    redis.execute("ACL SETUSER carom on >secret ~carom:* +@all -time");
    let url = format!("redis://carom:secret@{}", redis.address());
    let node = node_builder_for(&postgres.url())
        .args(["--redis", &url])
        .start();
    assert_eq!(node.get_metric("carom_redis_up"), 0.0);
    node.wait_for_log("Redis refuses commands");
    node.create_link("https://example.com/");
    wait_until("the link is still cached", || redis.count_records() > 0);

    for (rule, expected_value) in [("+time", 1), ("-psetex", 0), ("+psetex", 1)] {
        redis.execute(&format!("ACL SETUSER carom {rule}"));
        wait_for_metric(&node, "carom_redis_up", expected_value);
    }
}

#[test]
fn changed_redis_password_is_logged() {
    assert_survives_fault(|redis, _, nodes| {
        let mut admin_connection = redis.open_connection();
        let mut set_password = |password| {
            let mut commands = ::redis::pipe();
            commands.cmd("CONFIG").arg(("SET", "requirepass", password));
            commands.cmd("CLIENT").arg(("KILL", "TYPE", "normal"));
            commands.exec(&mut admin_connection).unwrap();
        };
        redis.suspend();
        wait_until_outage_detected(nodes);
        redis.resume();
        set_password("another");
        for node in nodes {
            node.wait_for_log("the server wants a password");
        }
        set_password("");
    });
}

#[test]
fn nodes_survive_cluster_reshard_and_master_failure() {
    let (postgres, mut cluster) = (Postgres::start(), RedisCluster::start());
    let mut nodes = [(); 2].map(|()| {
        let node = node_builder_for(&postgres.url()).args(SMALL_CACHE_FLAGS);
        node.args(["--redis", &cluster.url(), "--redis-cluster"])
            .start()
    });
    let model = ReferenceModel::with_links(&nodes[0], LINK_COUNT);
    let traffic = TrafficGenerator::start(&model, &nodes);
    wait_until_populated(&cluster.masters.each_ref());

    let first_master = &cluster.masters[0];
    let get_slot = |key| first_master.query(&format!("CLUSTER KEYSLOT {key}"));
    let keys: Vec<String> = first_master.query("KEYS *");
    let slots: std::collections::BTreeSet<u16> = keys.iter().map(get_slot).collect();
    for &slot in &slots {
        cluster.migrate_keys(slot, 0, 1);
    }
    mutate_links(&model, &nodes);
    for &slot in &slots {
        cluster.reassign_slot(slot, 0, 1);
    }
    mutate_links(&model, &nodes);
    wait_for_redis_hits(&nodes);

    cluster.masters[1].kill();
    wait_until_outage_detected(&nodes);
    mutate_links(&model, &nodes);
    // The other masters are still written and read.
    cluster.masters[2].flush_all();
    wait_until("the live master is repopulated", || {
        cluster.masters[2].query::<usize>("DBSIZE") > LINK_COUNT / 10
    });
    wait_for_redis_hits(&nodes);
    cluster.masters[1].restart();
    wait_until("the master is repopulated", || {
        cluster.masters[1].query::<usize>("DBSIZE") > slots.len()
    });
    assert_consistent_state(&model, traffic, &mut nodes);
}
