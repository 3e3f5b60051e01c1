//! Starts a delivery worker for each endpoint that has due messages, and bounds the size of the
//! outbox.
//!
//! Each worker has its own threads and connections, so a slow endpoint does not delay the others.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::delivery_worker::DeliveryWorker;
use super::sender::WebhookSender;
use super::{Webhooks, event};
use crate::metrics::Metrics;
use crate::model::{Millis, now_ms};
use crate::runtime::{self, threads};
use crate::store::{self, QueryTimeout};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const TRIM_INTERVAL: Duration = Duration::from_secs(30);
const MESSAGE_RETENTION_MS: Millis = 3 * 86_400_000;
const MAX_DELETES_PER_COMMIT: i64 = 5_000;

/// State shared by a node's delivery workers.
pub struct Dispatcher {
    pub(super) webhooks: Arc<Webhooks>,
    pub(super) metrics: Metrics,
    /// Held during each write, so that all workers together use one database connection.
    pub(super) write_lock: Mutex<()>,
    /// The ids of the endpoints that have a delivery worker on this node.
    active_endpoints: Mutex<HashSet<String>>,
}

impl Dispatcher {
    /// `max_backlog` is the maximum number of pending messages per endpoint.
    pub fn start(webhooks: Arc<Webhooks>, metrics: Metrics, max_backlog: u32) {
        let (write_lock, active_endpoints) = Default::default();
        let state = Arc::new(Self {
            webhooks,
            metrics,
            write_lock,
            active_endpoints,
        });
        // A failed step is retried at its next interval.
        runtime::spawn_periodic(threads::WEBHOOK_DISPATCHER, POLL_INTERVAL, {
            let (state, mut senders) = (Arc::clone(&state), HashMap::default());
            move || drop(state.start_due_workers(&mut senders))
        });
        runtime::spawn_named(threads::WEBHOOK_TRIMMER, move || {
            drop(state.trim_outbox(max_backlog.into()));
            while !runtime::wait_for_shutdown(TRIM_INTERVAL) {
                drop(state.trim_outbox(max_backlog.into()));
            }
        });
    }

    /// `senders` keeps connections open across successive workers.
    fn start_due_workers(
        self: &Arc<Self>,
        senders: &mut HashMap<String, Arc<WebhookSender>>,
    ) -> store::Result<()> {
        let endpoints = self.webhooks.endpoints();
        senders
            .retain(|endpoint_id, _| endpoints.iter().any(|endpoint| endpoint.id == *endpoint_id));
        if endpoints.is_empty() {
            return Ok(());
        }
        let due_endpoint_ids = (self.webhooks.store).read(QueryTimeout::Interactive, |db| {
            db.list_due_endpoints(now_ms())
        })?;
        for endpoint in endpoints
            .iter()
            .filter(|endpoint| due_endpoint_ids.contains(&endpoint.id))
        {
            // Shutdown waits only for the workers that have already started.
            if runtime::is_shutting_down() {
                break;
            }
            if !self.active_endpoints.lock().insert(endpoint.id.clone()) {
                continue;
            }
            let sender = (senders.entry(endpoint.id.clone()))
                .or_insert_with(|| WebhookSender::new(endpoint.clone()).into());
            let (state, sender) = (Arc::clone(self), Arc::clone(sender));
            let spawn_result = runtime::try_spawn(threads::WEBHOOK_DELIVERY, move || {
                DeliveryWorker::new(&state, &sender).run();
                state.active_endpoints.lock().remove(&sender.endpoint.id);
            });
            if spawn_result.is_err() {
                self.active_endpoints.lock().remove(&endpoint.id);
            }
        }
        Ok(())
    }

    /// Deletes messages that have expired, exceed `max_backlog`, or belong to a removed endpoint.
    fn trim_outbox(&self, max_backlog: i64) -> store::Result<()> {
        let store = &self.webhooks.store;
        let mut cursor = String::new();
        while let Some((endpoint_id, oldest_id)) =
            store.read(QueryTimeout::Background, |db| db.find_next_outbox(&cursor))?
        {
            let (endpoint_exists, overflow_id) = store.read(QueryTimeout::Background, |db| {
                let endpoint_exists = db
                    .list_endpoints()?
                    .iter()
                    .any(|endpoint| endpoint.id == endpoint_id);
                Ok((
                    endpoint_exists,
                    db.find_nth_newest_message(
                        &endpoint_id,
                        if endpoint_exists { max_backlog } else { 0 },
                    )?,
                ))
            })?;
            let expiry_id = event::format_id_prefix(now_ms() - MESSAGE_RETENTION_MS);
            let cutoff_id = overflow_id.unwrap_or_default().max(expiry_id);
            let mut dropped_count = 0;
            if oldest_id <= cutoff_id {
                let delete_chunk = |db: &mut store::DbConnection| {
                    db.drop_messages(&endpoint_id, &cutoff_id, MAX_DELETES_PER_COMMIT)
                };
                while let count @ 1.. = store.write(QueryTimeout::Background, delete_chunk)? {
                    dropped_count += count as u64;
                }
            }
            if endpoint_exists && dropped_count > 0 {
                self.metrics.webhooks_dropped.inc_by(dropped_count);
                tracing::warn!(
                    webhook = endpoint_id,
                    dropped = dropped_count,
                    "discarded messages that expired or exceeded --webhook-backlog"
                );
            }
            cursor = endpoint_id;
        }
        self.delete_unreferenced_bodies()
    }

    /// A body is committed together with all its deliveries, so an unreferenced body remains so.
    fn delete_unreferenced_bodies(&self) -> store::Result<()> {
        let (store, mut cursor) = (&self.webhooks.store, String::new());
        loop {
            let bodies = store.read(QueryTimeout::Background, |db| {
                db.list_shared_bodies(&cursor, MAX_DELETES_PER_COMMIT)
            })?;
            let unreferenced_ids: Vec<_> = (bodies.iter())
                .filter(|(_, is_referenced)| !is_referenced)
                .map(|(id, _)| id.as_str())
                .collect();
            if !unreferenced_ids.is_empty() {
                store.write(QueryTimeout::Background, |db| {
                    db.delete_shared_bodies(&unreferenced_ids)
                })?;
            }
            match bodies.get(MAX_DELETES_PER_COMMIT as usize - 1) {
                Some((last_id, _)) => cursor.clone_from(last_id),
                None => return Ok(()),
            }
        }
    }
}
