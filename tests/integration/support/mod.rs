//! Temporary servers on free ports. On drop, also during a panic, each is killed and its files are
//! removed. A missing program fails the test with the name of the package to install.

pub mod analytics;
pub mod geoip;
pub mod helpers;
mod mock_server;
#[cfg(target_os = "linux")]
pub mod resource_usage;
pub mod webhook_receiver;
#[macro_use]
mod backend;
mod browser;
mod certificates;
mod clickhouse;
mod cluster;
mod fault_proxy;
mod http;
mod http2_clients;
mod node;
mod pebble;
mod pgbouncer;
mod postgres;
mod process;
mod redis;
mod reverse_proxy;
mod terminal;

use std::thread;
use std::time::{Duration, Instant};

pub use self::backend::Backend;
pub use self::browser::{Browser, Element};
pub use self::certificates::Certificates;
pub use self::clickhouse::ClickHouse;
pub use self::cluster::RedisCluster;
pub use self::fault_proxy::{Chunk, FaultAction, FaultProxy, FaultTrigger};
pub use self::http::{HttpClient, HttpResponse};
pub use self::http2_clients::HTTP2_CLIENT_NAMES;
pub use self::mock_server::MockServer;
pub use self::node::{API_KEY, LogLine, Node, NodeBuilder, build_carom_command, create_client};
pub use self::pebble::Pebble;
pub use self::pgbouncer::PgBouncer;
pub use self::postgres::{Backup, Postgres, PostgresBuilder};
pub use self::process::{Process, ReservedPort, Sandbox, find_program, run_command};
pub use self::redis::{Redis, RedisBuilder};
pub use self::reverse_proxy::ReverseProxy;
pub use self::terminal::open_pty;
pub use rustix::process::Signal;

/// Timeout for every wait in a test. Only a failing test reaches it.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `condition` returns true. Panics after `TEST_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Calls `poll` until it returns a value. Panics after `TEST_TIMEOUT`.
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started_at = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(
            started_at.elapsed() < TEST_TIMEOUT,
            "timed out waiting for: {description}"
        );
        thread::sleep(Duration::from_millis(10));
    }
}
