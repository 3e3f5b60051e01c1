//! Clients that try to exhaust resources. Memory stays bounded, no event loop busy-waits, and other
//! clients are served. `tests/server` covers the details; these tests run the whole process, with
//! its real limits and stores.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};
use tempfile::TempDir;

use super::{TARGET_URL, build_longest_target, build_serve_command, raw_http};
use crate::support::resource_usage::ResourceUsage;
use crate::support::{
    API_KEY, HttpClient, Node, Postgres, Process, Redis, ReservedPort, wait_until,
};

const MIB: u64 = 1 << 20;

/// Waits for an interval in which the process uses at most 10% of a CPU. A busy-waiting event loop
/// makes this time out.
fn wait_until_idle(pid: u32) -> ResourceUsage {
    const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
    wait_until("the node is idle", || {
        let cpu_before = ResourceUsage::from_pid(pid).cpu_time;
        thread::sleep(SAMPLE_INTERVAL);
        ResourceUsage::from_pid(pid).cpu_time - cpu_before <= SAMPLE_INTERVAL / 10
    });
    ResourceUsage::from_pid(pid)
}

/// Opens `count` connections. Every second one sends `request_prefix`; the others send nothing.
fn open_idle_connections(
    address: SocketAddr,
    count: usize,
    request_prefix: &str,
) -> Vec<TcpStream> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let prefixes = [request_prefix, ""].into_iter().cycle().take(count);
    prefixes
        .map(|request_prefix| raw_http::connect_and_send(address, request_prefix))
        .collect()
}

fn assert_serves_new_client(address: SocketAddr) {
    let client = HttpClient::new(address).with_api_key(API_KEY);
    let code = client.create_link(TARGET_URL);
    assert_eq!(client.get(&format!("/{code}")).location(), Some(TARGET_URL));
    client.get("/unknown").expect_status(404);
}

#[test]
fn descriptor_exhaustion_allows_new_clients_and_store_reconnects() {
    let (mut postgres, mut redis) = (Postgres::start(), Redis::start());
    let (port, data_dir) = (ReservedPort::reserve(), TempDir::new().unwrap());
    let mut command =
        build_serve_command(r#"ulimit -n 300 && exec "$@" >/dev/null"#, data_dir.path());
    command.args([
        "--listen",
        &port.address().to_string(),
        "--workers=2",
        "--log-level=off",
    ]);
    let mut node =
        Process::spawn(command.args(["--database", &postgres.url(), "--redis", &redis.url()]));
    let client = HttpClient::new(port.address()).with_api_key(API_KEY);
    let responds_with = |path: &str, status| {
        client
            .send_request("GET", path, None)
            .is_ok_and(|response| response.status == status)
    };
    node.wait_until("the node is ready", || responds_with("/readyz", 200));

    let _connections = open_idle_connections(port.address(), 1000, "GET /");
    postgres.restart();
    redis.restart();
    wait_until("both stores are in use again", || {
        responds_with(&format!("/{}", fastrand::u64(..)), 404) && redis.query::<u64>("DBSIZE") > 0
    });
    assert_serves_new_client(port.address());
    assert!(wait_until_idle(node.id()).descriptor_count < 300);
}

#[test]
fn slow_and_idle_clients_use_bounded_memory() {
    let mut node = Node::start();
    let baseline = wait_until_idle(node.process().id());
    let _connections = open_idle_connections(node.address(), 3000, "GET /slow HTTP/1.1\r\nHost:");
    wait_until("all connections are accepted", || {
        node.get_metric("carom_connections_accepted_total") > 3000.0
    });
    assert_serves_new_client(node.address());
    assert!(
        wait_until_idle(node.process().id()).resident_bytes < baseline.resident_bytes + 16 * MIB
    );
}

#[test]
fn incomplete_large_bodies_share_one_memory_limit() {
    let mut node = Node::start();
    let baseline = wait_until_idle(node.process().id());
    let head = format!(
        "POST /api/v1/urls/batch HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {API_KEY}\r\n\
         Content-Length: {}\r\n\r\n",
        8 * MIB
    );
    let partial_body = vec![b' '; 7 * MIB as usize];
    let _senders = [(); 80].map(|()| {
        let mut stream = raw_http::connect_and_send(node.address(), &head);
        // The node may close rejected connections.
        drop(stream.write_all(&partial_body));
        stream
    });
    // 560 MiB were sent. The limit is 128 MiB, and the allocator retains some freed memory.
    assert!(
        wait_until_idle(node.process().id()).resident_bytes < baseline.resident_bytes + 256 * MIB
    );
    assert!(node.get_metric(r#"carom_requests_total{source="other",status="503"}"#) > 0.0);
    assert_serves_new_client(node.address());
}

#[test]
fn pipelining_client_that_never_reads_gets_backpressure() {
    let mut node = Node::start();
    let code = node.create_link(&build_longest_target());
    let baseline = wait_until_idle(node.process().id());
    // The responses to these requests would total 1 GiB.
    let requests = format!("GET /{code} HTTP/1.1\r\nHost: h\r\n\r\n").repeat(32_768);
    let mut stream = raw_http::connect_and_send(node.address(), "");
    stream
        .set_write_timeout(Some(Duration::from_millis(100)))
        .unwrap();
    wait_until("the node stops reading", || {
        stream.write_all(requests.as_bytes()).is_err()
    });
    assert!(
        wait_until_idle(node.process().id()).resident_bytes < baseline.resident_bytes + 16 * MIB
    );
    assert_serves_new_client(node.address());
}
