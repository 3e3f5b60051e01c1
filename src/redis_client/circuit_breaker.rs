//! A circuit breaker for each server, which fails calls to it immediately while it is down, and
//! detects its recovery.
//!
//! The call that opens a breaker starts that server's probe thread, and only that thread closes it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{mem, thread};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::connection_pool::ConnectionPool;
use super::{ClientState, Error};
use crate::runtime::{self, threads};

const INITIAL_PROBE_INTERVAL: Duration = Duration::from_millis(50);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// A server that is out of memory rejects only some writes, so rejections are logged at a fixed
/// rate.
const REJECTION_LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct CircuitBreaker {
    is_open: AtomicBool,
}

impl CircuitBreaker {
    pub(super) fn is_up(&self) -> bool {
        !self.is_open.load(Relaxed)
    }
}

/// The errors of all servers of one client.
#[derive(Default)]
pub(super) struct ErrorStats {
    error_count: AtomicU64,
    rejection_logged_at: Mutex<Option<Instant>>,
}

impl ErrorStats {
    pub(super) fn error_count(&self) -> u64 {
        self.error_count.load(Relaxed)
    }
}

/// Counts a failed call, and opens the breaker of `server` unless it only rejected the command.
pub(super) fn record_error(state: &Arc<ClientState>, server: &Arc<ConnectionPool>, error: &Error) {
    state.errors.error_count.fetch_add(1, Relaxed);
    if error.is_rejection() {
        let mut logged_at = state.errors.rejection_logged_at.lock();
        if logged_at.is_none_or(|timestamp| timestamp.elapsed() >= REJECTION_LOG_INTERVAL) {
            *logged_at = Some(Instant::now());
            warn!(%server, %error, "Redis refuses commands");
        }
    } else if !server.breaker.is_open.swap(true, Relaxed) {
        warn!(%server, %error, "Redis is down; continuing without it");
        let (state, failed_server) = (Arc::downgrade(state), Arc::clone(server));
        let probe = move || probe_until_up(&state, &failed_server);
        if runtime::try_spawn(threads::REDIS_PROBE, probe).is_err() {
            // Without a probe thread, the breaker would stay open permanently.
            server.breaker.is_open.store(false, Relaxed);
        }
    }
}

fn probe_until_up(state: &Weak<ClientState>, server: &Arc<ConnectionPool>) {
    let mut interval = INITIAL_PROBE_INTERVAL;
    let mut has_logged_error = false;
    loop {
        thread::sleep(interval);
        let Some(state) = state.upgrade() else {
            return;
        };
        if (state.cluster.as_ref()).is_some_and(|cluster| cluster.has_replaced(server)) {
            info!(%server, "the Redis server's slots have moved to another master");
            break;
        }
        match state.probe_server(server) {
            // The outage may have had another cause, and this error requires operator action.
            Err(error) if error.is_permanent() && !mem::replace(&mut has_logged_error, true) => {
                warn!(%error, "Redis is reachable, but rejects this node's settings");
            }
            Err(error) if !error.is_rejection() => {}
            _ => {
                info!(%server, "Redis is back");
                break;
            }
        }
        interval = MAX_PROBE_INTERVAL.min(interval * 2);
    }
    server.breaker.is_open.store(false, Relaxed);
}
