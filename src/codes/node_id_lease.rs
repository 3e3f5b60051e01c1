//! A node's lease on its snowflake node id.
//!
//! The holder increments a heartbeat counter in the id's row. Another node that requests the id
//! polls that counter: if it changes, the id is in use, and otherwise the holder is considered
//! dead. This compares no clocks and keeps no database session state, so it works behind a
//! connection pooler. The lease detects a misconfigured cluster; codes are unique without it.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::runtime::{self, threads};
use crate::store::{self, QueryTimeout, Store};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// Acquires `node_id`, and holds it until shutdown. Returns false if a running node holds it. Blocks
/// for `HEARTBEAT_TIMEOUT` if a dead node holds it.
pub fn acquire_node_id(store: Arc<Store>, node_id: u16) -> store::Result<bool> {
    let mut claim = LeaseClaim {
        store,
        node_id,
        holder_id: store::generate_random_id(),
        observed_heartbeat: None,
    };
    loop {
        match claim.try_acquire()? {
            LeaseStatus::Acquired => break,
            LeaseStatus::InUse => return Ok(false),
            LeaseStatus::Unknown => thread::sleep(POLL_INTERVAL),
        }
    }
    runtime::spawn_named(threads::NODE_ID_HEARTBEAT, move || {
        let mut was_in_use = false;
        while !runtime::wait_for_shutdown(HEARTBEAT_INTERVAL) {
            match claim.try_acquire() {
                Ok(LeaseStatus::Acquired) => was_in_use = false,
                Ok(LeaseStatus::InUse) if !std::mem::replace(&mut was_in_use, true) => {
                    tracing::error!(
                        "another node took --node-id {node_id} while this node's heartbeat was interrupted"
                    );
                }
                // The store logs outages.
                _ => {}
            }
        }
        // If the release fails, the next holder waits for the timeout, as after a crash.
        drop((claim.store).write(QueryTimeout::Interactive, |db| {
            db.release_node_id(node_id, claim.holder_id)
        }));
    });
    Ok(true)
}

struct LeaseClaim {
    store: Arc<Store>,
    node_id: u16,
    holder_id: i64,
    /// Another holder's heartbeat counter, and the time at which that value was first observed.
    observed_heartbeat: Option<(i64, Instant)>,
}

enum LeaseStatus {
    Acquired,
    InUse,
    Unknown,
}

impl LeaseClaim {
    /// Acquires or renews the lease if possible.
    fn try_acquire(&mut self) -> store::Result<LeaseStatus> {
        // An error resets the observation: the holder could not have reached the database either.
        let observed_heartbeat = self.observed_heartbeat.take();
        let expired = observed_heartbeat
            .filter(|(_, observed_at)| observed_at.elapsed() >= HEARTBEAT_TIMEOUT);
        let competing_heartbeat = self.store.write(QueryTimeout::Interactive, |db| {
            db.acquire_node_id(
                self.node_id,
                self.holder_id,
                expired.map(|(heartbeat_count, _)| heartbeat_count),
            )
        })?;
        let Some(heartbeat_count) = competing_heartbeat else {
            return Ok(LeaseStatus::Acquired);
        };
        let unchanged =
            observed_heartbeat.filter(|&(observed_count, _)| observed_count == heartbeat_count);
        self.observed_heartbeat = unchanged.or(Some((heartbeat_count, Instant::now())));
        Ok(match (observed_heartbeat, unchanged) {
            (Some(_), None) => LeaseStatus::InUse,
            _ => LeaseStatus::Unknown,
        })
    }
}
