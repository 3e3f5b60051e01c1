//! The Redis client, against real servers.

use std::time::Duration;
use std::{fs, thread};

use carom::redis_client::{Error, RedisClient, RedisConfig, RedisEntry};

use crate::support::{
    Certificates, FaultProxy, Redis, RedisCluster, ReservedPort, wait_for_value, wait_until,
};

const PASSWORD: &str = "s3cr/et@#?";
const ONE_HOUR: Duration = Duration::from_secs(3600);

fn build_config(url: &str) -> RedisConfig {
    RedisConfig {
        url: url.into(),
        is_cluster: false,
        ca_file: None,
    }
}

fn open_client(url: &str) -> RedisClient {
    RedisClient::new(build_config(url)).unwrap()
}

fn open_cluster_client(url: &str) -> RedisClient {
    let mut config = build_config(url);
    config.is_cluster = true;
    RedisClient::new(config).unwrap()
}

/// Retries `operation` until it returns something other than a timeout, which a loaded machine can
/// cause at any time.
#[track_caller]
fn retry_on_timeout<T>(
    client: &RedisClient,
    operation: impl Fn(&RedisClient) -> Result<T, Error>,
) -> Result<T, Error> {
    wait_for_value("a call completes before its timeout", || {
        match operation(client) {
            Err(error) if error.to_string().contains("no response before the timeout") => None,
            Err(error) if error.to_string() == "Redis is down" => None,
            outcome => Some(outcome),
        }
    })
}

fn build_entries(count: usize) -> Vec<RedisEntry> {
    let build_entry = |index| RedisEntry {
        key: format!("carom:{index}").into(),
        value: [b"\0\xff\r\n", format!("{index}").as_bytes()].concat(),
        ttl: ONE_HOUR,
    };
    (0..count).map(build_entry).collect()
}

fn collect_keys(entries: &[RedisEntry]) -> Vec<Vec<u8>> {
    entries.iter().map(|entry| entry.key.clone()).collect()
}

#[track_caller]
fn write_entries(client: &RedisClient, entries: &[RedisEntry]) {
    retry_on_timeout(client, |client| client.set_many(entries)).unwrap();
}

#[track_caller]
fn assert_contains_entries(client: &RedisClient, entries: &[RedisEntry]) {
    let mut keys = collect_keys(entries);
    keys.push(b"carom:absent".into());
    let expected_values = entries.iter().map(|entry| Some(entry.value.clone()));
    // In a cluster, a timeout on one master yields no values for its keys instead of an error.
    let actual_values = wait_for_value("every server responds", || {
        let (error_count, was_healthy) = (client.error_count(), client.is_healthy());
        let values = retry_on_timeout(client, |client| client.get_many(&keys)).unwrap();
        (was_healthy && client.error_count() == error_count).then_some(values)
    });
    assert!(
        actual_values.into_iter().eq(expected_values.chain([None])),
        "wrong values"
    );
}

#[track_caller]
fn assert_client_works(client: &RedisClient) {
    retry_on_timeout(client, RedisClient::check_connection).unwrap();
    let entries = build_entries(10_000);
    write_entries(client, &entries);
    assert_contains_entries(client, &entries);
    let take_token = || {
        retry_on_timeout(client, |client| {
            client.take_tokens("carom:bucket", 1, 0.001, 1)
        })
        .unwrap()
    };
    take_token();
    assert!(take_token().is_some());
}

#[track_caller]
fn assert_permanent_error(client: &RedisClient, expected_error: &str) {
    let error = retry_on_timeout(client, RedisClient::check_connection).unwrap_err();
    let text = format!("{error} {client}");
    assert!(
        error.is_permanent() && text.contains(expected_error),
        "{error:?}"
    );
    assert!(!text.contains("s3cr"), "{text}");
}

#[test]
fn entries_are_returned_in_order_until_expiry() {
    let redis = Redis::start();
    let client = open_client(&redis.url());
    assert_client_works(&client);
    assert!((3000..=3600).contains(&redis.query::<i64>("TTL carom:7")));
    assert!(
        retry_on_timeout(&client, |client| client.get_many(&[]))
            .unwrap()
            .is_empty()
    );
    write_entries(&client, &[]);

    let mut expiring_entries = build_entries(1);
    expiring_entries[0].ttl = Duration::ZERO;
    write_entries(&client, &expiring_entries);
    wait_until("the key expires", || !redis.query::<bool>("EXISTS carom:0"));
}

#[test]
fn client_works_with_valkey() {
    let valkey = Redis::builder().valkey().start();
    assert!(valkey.query::<String>("INFO").contains("valkey_version"));
    assert_client_works(&open_client(&valkey.url()));
}

#[test]
fn invalid_url_is_rejected_without_leaking_password() {
    for url in [
        "",
        "http://:s3cr@h",
        "redis://:s3cr/et@h",
        "redis://u:1/s3cr@h",
    ] {
        let error = RedisClient::new(build_config(url)).unwrap_err();
        assert!(error.is_permanent() && !format!("{error:?}").contains("s3cr"));
    }
}

#[test]
fn configuration_errors_are_permanent() {
    let redis = Redis::builder().password(PASSWORD).start();
    let address = redis.address();
    assert_client_works(&open_client(&format!("{}/3", redis.url())));
    assert_permanent_error(
        &open_client(&format!("redis://:s3cr@{address}")),
        "was refused",
    );
    assert_permanent_error(
        &open_client(&format!("redis://{address}")),
        "wants a password",
    );
    assert_permanent_error(&open_client(&format!("{}/99", redis.url())), "DB index");
    assert_permanent_error(&open_cluster_client(&redis.url()), "cluster support");
}

#[test]
fn tls_verifies_certificate_unless_insecure() {
    let (trusted_certificates, untrusted_certificates) =
        (Certificates::generate(), Certificates::generate());
    let redis = Redis::builder()
        .password(PASSWORD)
        .tls(&trusted_certificates)
        .start();
    let open_with_ca = |url: &str, certificates: &Certificates| {
        let mut config = build_config(url);
        config.ca_file = Some(certificates.certificate_path("ca"));
        RedisClient::new(config).unwrap()
    };
    let url = redis.url();
    assert_client_works(&open_with_ca(&url, &trusted_certificates));
    assert_permanent_error(&open_with_ca(&url, &untrusted_certificates), "certificate");
    assert_permanent_error(&open_client(&url), "certificate");
    let ip_url = format!("rediss://{}", redis.address());
    assert_permanent_error(
        &open_with_ca(&ip_url, &trusted_certificates),
        "not valid for name",
    );
    assert_client_works(&open_client(&format!("{url}/#insecure")));
}

#[test]
fn circuit_breaker_opens_on_first_failure_and_closes_on_recovery() {
    type FaultStep = fn(&mut Redis);
    let faults: [(FaultStep, FaultStep); 2] = [
        (Redis::kill, Redis::restart),
        (Redis::suspend, Redis::resume),
    ];
    let mut redis = Redis::start();
    let client = open_client(&redis.url());
    let entries = build_entries(3);
    for (inject_fault, recover) in faults {
        write_entries(&client, &entries);
        let initial_errors = client.error_count();
        inject_fault(&mut redis);
        assert!(!client.set_many(&entries).unwrap_err().is_permanent());
        assert!(!client.is_up());
        let error = client.get_many(&collect_keys(&entries)).unwrap_err();
        assert_eq!(error.to_string(), "Redis is down");
        assert_eq!(client.error_count(), initial_errors + 1);

        recover(&mut redis);
        wait_until("the breaker closes", || client.is_up());
        write_entries(&client, &entries);
        assert_contains_entries(&client, &entries);
    }
}

#[test]
fn outage_and_recovery_are_each_logged_once() {
    // The health probe runs on its own thread, so only a global subscriber receives its events.
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_ansi(false);
    subscriber.with_writer(log.reopen().unwrap()).init();

    let mut redis = Redis::builder().password(PASSWORD).start();
    let client = open_client(&redis.url());
    redis.kill();
    for _ in 0..3 {
        client.set_many(&build_entries(1)).unwrap_err();
        client.check_connection().unwrap_err();
    }
    redis.restart();
    wait_until("the breaker closes", || client.is_up());

    let log = fs::read_to_string(log.path()).unwrap();
    let client_lines = log
        .lines()
        .filter(|line| line.contains(&client.to_string()));
    let [outage_line, recovery_line] = client_lines.collect::<Vec<_>>()[..] else {
        panic!("expected two log lines about {client}:\n{log}");
    };
    assert!(outage_line.contains("Redis is down") && recovery_line.contains("Redis is back"));
    assert!(!log.contains("s3cr"));
}

#[test]
fn large_write_to_suspended_server_times_out() {
    let mut redis = Redis::start();
    let client = open_client(&redis.url());
    let mut large_entries = build_entries(1);
    write_entries(&client, &large_entries);
    large_entries[0].value = vec![0; 16 << 20];
    redis.suspend();
    let error = client.set_many(&large_entries).unwrap_err();
    assert_eq!(error.to_string(), "no response before the timeout");
}

#[test]
fn client_connects_to_server_that_was_down_at_startup() {
    let mut redis = Redis::start();
    redis.kill();
    let client = open_client(&redis.url());
    assert!(!client.check_connection().unwrap_err().is_permanent());
    assert!(!client.is_up());
    redis.restart();
    wait_until("the breaker closes", || client.is_up());
}

#[test]
fn stale_connection_is_not_treated_as_outage() {
    let mut redis = Redis::start();
    let client = open_client(&redis.url());
    let entries = build_entries(3);
    write_entries(&client, &entries);
    let snapshot = redis.create_snapshot();
    redis.flush_all();
    // These would panic on the error of a closed connection.
    redis.restore_snapshot(&snapshot);
    assert_contains_entries(&client, &entries);
    redis.execute("CLIENT KILL TYPE normal");
    write_entries(&client, &entries);
}

#[test]
fn calls_reuse_connection() {
    let redis = Redis::start();
    let proxy = FaultProxy::start(redis.address());
    let client = open_client(&format!("redis://{}", proxy.address()));
    for _ in 0..100 {
        write_entries(&client, &build_entries(2));
    }
    assert!(proxy.connection_count() as u64 <= 1 + 2 * client.error_count());
}

#[test]
fn full_server_or_replica_rejects_writes_and_serves_reads() {
    let redis = Redis::start();
    let client = open_client(&redis.url());
    let entries = build_entries(100);
    write_entries(&client, &entries);
    let assert_read_only = |expected_error: &str| {
        let error = retry_on_timeout(&client, |client| client.set_many(&entries)).unwrap_err();
        assert!(error.to_string().contains(expected_error), "{error}");
        assert!(client.is_up());
        retry_on_timeout(&client, |client| {
            client.take_tokens("carom:bucket", 5, 1.0, 1)
        })
        .unwrap_err();
        assert!(client.is_up());
        assert_contains_entries(&client, &entries);
    };

    redis.set_maxmemory(1);
    assert_read_only("OOM");
    redis.set_maxmemory(0);
    let absent_primary = ReservedPort::reserve();
    redis.execute(&format!("REPLICAOF 127.0.0.1 {}", absent_primary.number()));
    assert_read_only("READONLY");
    redis.execute("REPLICAOF NO ONE");
    write_entries(&client, &entries);
}

#[test]
fn token_bucket_grants_exactly_its_capacity_to_concurrent_clients() {
    let redis = Redis::start();
    let run_consumer = || {
        let client = open_client(&redis.url());
        let take_token = || {
            retry_on_timeout(&client, |client| {
                client.take_tokens("carom:bucket", 100, 0.0001, 1)
            })
            .unwrap()
        };
        let granted_count = (0..50).filter(|_| take_token().is_none()).count() as u64;
        (granted_count, client.error_count())
    };
    let (granted_count, timeout_count) = thread::scope(|scope| {
        let handles = [(); 8].map(|()| scope.spawn(run_consumer));
        let counts = handles.map(|handle| handle.join().unwrap()).into_iter();
        counts.fold((0, 0), |totals, thread_counts| {
            (totals.0 + thread_counts.0, totals.1 + thread_counts.1)
        })
    });
    // A call that timed out may have consumed a token without reporting it.
    assert!(
        granted_count <= 100 && granted_count + timeout_count >= 100,
        "{granted_count} and {timeout_count}"
    );
}

#[test]
fn token_bucket_reports_retry_delay_refills_and_expires() {
    let redis = Redis::start();
    let client = open_client(&redis.url());
    let take_token = |key, refill_rate| {
        retry_on_timeout(&client, |client| client.take_tokens(key, 1, refill_rate, 1)).unwrap()
    };

    take_token("slow", 0.001);
    let retry_delay = take_token("slow", 0.001).unwrap();
    assert!(
        (900..=1000).contains(&retry_delay.as_secs()),
        "{retry_delay:?}"
    );
    assert!((900..=1000).contains(&redis.query::<i64>("TTL slow")));
    wait_until("the bucket refills", || take_token("slow", 50.0).is_none());
    wait_until("the bucket expires", || !redis.query::<bool>("EXISTS slow"));

    redis.execute("SCRIPT FLUSH");
    take_token("never", 0.0);
    assert!(take_token("never", 0.0).unwrap() > ONE_HOUR);
}

#[test]
fn cluster_serves_every_key_during_reshard() {
    let cluster = RedisCluster::start();
    assert_permanent_error(&open_client(&cluster.url()), "--redis-cluster");
    let client = open_cluster_client(&cluster.url());
    assert_client_works(&client);
    let entries = build_entries(2000);

    let get_slot =
        |index| cluster.masters[0].query::<u16>(&format!("CLUSTER KEYSLOT carom:{index}"));
    let slot = (0..).map(get_slot).find(|slot| (1000..5000).contains(slot));
    cluster.migrate_keys(slot.unwrap(), 0, 2);
    assert_contains_entries(&client, &entries);
    write_entries(&client, &entries);
    cluster.reassign_slot(slot.unwrap(), 0, 2);
    assert_contains_entries(&client, &entries);

    thread::scope(|scope| {
        let reshard_thread = scope.spawn(|| cluster.reshard(0..200, 0, 1));
        while !reshard_thread.is_finished() {
            assert_contains_entries(&client, &entries);
            write_entries(&client, &entries);
        }
    });

    // The client has refreshed its slot map and receives no more MOVED redirections.
    assert_contains_entries(&client, &entries);
    cluster.masters[0].execute("CONFIG RESETSTAT");
    assert_contains_entries(&client, &entries);
    let error_stats: String = cluster.masters[0].query("INFO errorstats");
    assert!(!error_stats.contains("MOVED"), "{error_stats}");
}

#[test]
fn failed_master_bypasses_only_its_slots() {
    type FaultStep = fn(&mut Redis);
    let faults: [(FaultStep, FaultStep); 2] = [
        (Redis::suspend, Redis::resume),
        (Redis::kill, Redis::restart),
    ];
    let mut cluster = RedisCluster::start();
    let client = open_cluster_client(&cluster.url());
    let entries = build_entries(100);
    for (inject_fault, recover) in faults {
        write_entries(&client, &entries);
        let failed_keys: Vec<Vec<u8>> = cluster.masters[0].query("KEYS *");
        let expected_values = Vec::from_iter(
            (entries.iter())
                .map(|entry| (!failed_keys.contains(&entry.key)).then(|| entry.value.clone())),
        );
        inject_fault(&mut cluster.masters[0]);
        wait_until("the other masters' keys are read", || {
            (client.get_many(&collect_keys(&entries))).is_ok_and(|values| values == expected_values)
        });
        assert!(client.is_up() && !client.is_healthy());
        let error = client.get_many(&failed_keys).unwrap_err();
        assert_eq!(error.to_string(), "Redis is down");
        recover(&mut cluster.masters[0]);
        wait_until("the breaker closes", || client.is_healthy());
    }
    write_entries(&client, &entries);
    assert_contains_entries(&client, &entries);
}

#[test]
fn renewed_ca_file_is_used_for_new_connections() {
    let (old_certificates, new_certificates) = (Certificates::generate(), Certificates::generate());
    let redis = Redis::builder().tls(&new_certificates).start();
    let ca_file = old_certificates.certificate_path("ca");
    let mut config = build_config(&redis.url());
    config.ca_file = Some(ca_file.clone());
    let client = RedisClient::new(config).unwrap();
    assert_permanent_error(&client, "certificate");
    fs::copy(new_certificates.certificate_path("ca"), ca_file).unwrap();
    assert_client_works(&client);
}

#[test]
fn client_follows_cluster_failover_of_seed_node() {
    let mut cluster = RedisCluster::start();
    let client = open_cluster_client(&cluster.url());
    let entries = build_entries(100);
    write_entries(&client, &entries);
    let replica = cluster.add_replica(0);
    cluster.masters[0].kill();
    client.set_many(&entries).unwrap_err();
    replica.execute("CLUSTER FAILOVER TAKEOVER");
    wait_until("the breaker closes", || client.is_healthy());
    assert_contains_entries(&client, &entries);
}
