//! Delivers one endpoint's messages in batches, as long as any are due.
//!
//! A worker holds a lease on its endpoint, so the cluster has one worker per endpoint and no
//! concurrent duplicates. A message is removed from the outbox only after the endpoint has accepted
//! it: if a node crashes in between, its lease expires and another node resends the message.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, RecvTimeoutError};
use crossbeam::queue::ArrayQueue;

use super::dispatcher::Dispatcher;
use super::endpoints::Failure;
use super::sender::{DeliveryError, MAX_ENDPOINT_CONNECTIONS, WebhookSender, compute_backoff};
use crate::model::{Millis, now_ms};
use crate::runtime::{self, threads};
use crate::store::{self, DbConnection, EndpointHealth, OutboxMessage, QueryTimeout};

const MAX_BATCH_MESSAGES: i64 = 1_000;
const LEASE_DURATION_MS: Millis = 5_000;
/// The interval at which results are written and the lease is renewed during a batch.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
/// After this many consecutive failures the endpoint is considered down, and the rest of the batch
/// is not sent.
const MAX_CONSECUTIVE_FAILURES: usize = MAX_ENDPOINT_CONNECTIONS;
const MAX_PAUSE: Duration = Duration::from_secs(60);
const MAX_STORED_FAILURES: usize = 20;

pub(super) struct DeliveryWorker<'a> {
    state: &'a Dispatcher,
    sender: &'a WebhookSender,
    lease_holder: i64,
    /// Results that have not been written to the database yet.
    delivered: Vec<String>,
    failed: Vec<(OutboxMessage, Failure)>,
    batch: BatchState,
}

#[derive(Default)]
struct BatchState {
    has_delivered: bool,
    consecutive_failures: usize,
    /// The minimum delay before the next request to the endpoint.
    pause: Option<Duration>,
    is_gone: bool,
}

impl<'a> DeliveryWorker<'a> {
    pub fn new(state: &'a Dispatcher, sender: &'a WebhookSender) -> Self {
        Self {
            state,
            sender,
            lease_holder: store::generate_random_id(),
            delivered: Vec::new(),
            failed: Vec::new(),
            batch: BatchState::default(),
        }
    }

    pub fn run(mut self) {
        loop {
            match self.write_checkpoint(Self::fetch_next_batch) {
                Ok(Some(due_messages)) if !due_messages.is_empty() => {
                    self.deliver_batch(due_messages)
                }
                Ok(_) => return,
                // Delivered ids stay in memory during an outage, so those messages are not resent.
                Err(store::Error::Unavailable(_)) if !runtime::is_shutting_down() => {
                    thread::sleep(CHECKPOINT_INTERVAL);
                }
                Err(error) => {
                    tracing::warn!(
                        webhook = self.endpoint_id(),
                        "cannot update the outbox: {error}"
                    );
                    return thread::sleep(CHECKPOINT_INTERVAL);
                }
            }
        }
    }

    fn endpoint_id(&self) -> &'a str {
        &self.sender.endpoint.id
    }

    fn deliver_batch(&mut self, due_messages: Vec<OutboxMessage>) {
        self.batch = BatchState::default();
        let sender = self.sender;
        let (queue, is_halted) = (
            &ArrayQueue::new(due_messages.len()),
            &AtomicBool::new(false),
        );
        due_messages
            .into_iter()
            .for_each(|message| drop(queue.push(message)));
        let (result_sender, result_receiver) = channel::bounded(MAX_ENDPOINT_CONNECTIONS);
        thread::scope(|scope| {
            for result_sender in vec![result_sender; MAX_ENDPOINT_CONNECTIONS.min(queue.len())] {
                let send_messages = move || {
                    while !is_halted.load(Ordering::Relaxed)
                        && !runtime::is_shutting_down()
                        && let Some(message) = queue.pop()
                    {
                        let result = sender.send_message(&message);
                        drop(result_sender.send((message, result)));
                    }
                };
                // If a thread cannot be spawned, the batch only takes longer.
                drop(
                    thread::Builder::new()
                        .name(threads::WEBHOOK_SENDER.into())
                        .spawn_scoped(scope, send_messages),
                );
            }
            let mut checkpoint_at = Instant::now() + CHECKPOINT_INTERVAL;
            loop {
                match result_receiver.recv_deadline(checkpoint_at) {
                    Ok((message, result)) => self.record_result(message, result),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                let mut must_halt = self.batch.pause.is_some();
                if checkpoint_at <= Instant::now() {
                    must_halt |= !matches!(self.write_checkpoint(|_, _, _| Ok(())), Ok(Some(())));
                    checkpoint_at = Instant::now() + CHECKPOINT_INTERVAL;
                }
                is_halted.fetch_or(must_halt, Ordering::Relaxed);
            }
        });
        if self.batch.is_gone {
            tracing::warn!(
                webhook = self.endpoint_id(),
                "disabled an endpoint that responded with 410 Gone"
            );
        }
    }

    fn record_result(&mut self, mut message: OutboxMessage, result: Result<(), DeliveryError>) {
        let (batch, metrics) = (&mut self.batch, &self.state.metrics);
        let Err(error) = result else {
            metrics.webhooks_delivered.inc();
            (batch.has_delivered, batch.consecutive_failures) = (true, 0);
            return self.delivered.push(message.id);
        };
        metrics.webhook_failures.inc();
        batch.consecutive_failures += 1;
        batch.is_gone |= error.is_gone();
        if batch.is_gone
            || error.is_overloaded()
            || batch.consecutive_failures >= MAX_CONSECUTIVE_FAILURES
        {
            batch.pause = batch.pause.max(Some(error.retry_after));
        }
        message.attempts += 1;
        message.due_at =
            now_ms() + error.compute_retry_delay(message.attempts).as_millis() as Millis;
        let failure = Failure::new(&message, error);
        self.failed.push((message, failure));
    }

    /// Writes the pending results and renews the lease, then runs `continuation` in the same
    /// transaction. Returns `None` if the lease cannot be acquired.
    fn write_checkpoint<T>(
        &mut self,
        continuation: impl Fn(&Self, &mut DbConnection, &mut EndpointHealth) -> store::Result<T>,
    ) -> store::Result<Option<T>> {
        let endpoint_id = self.endpoint_id();
        let delivered: Vec<_> = self.delivered.iter().map(String::as_str).collect();
        let failed: Vec<_> = self.failed.iter().map(|(message, _)| message).collect();
        let _write_guard = self.state.write_lock.lock();
        let result = self
            .state
            .webhooks
            .store
            .write(QueryTimeout::Interactive, |db| {
                let now = now_ms();
                let health = db.lease_endpoint(
                    endpoint_id,
                    self.lease_holder,
                    now,
                    now + LEASE_DURATION_MS,
                )?;
                db.remove_messages(endpoint_id, &delivered)?;
                let Some(mut health) = health else {
                    return Ok(None);
                };
                db.reschedule_messages(endpoint_id, &failed)?;
                if !delivered.is_empty() {
                    (health.delivered_at, health.consecutive_failures) = (Some(now), 0);
                }
                let new_failures = self.failed.iter().rev().map(|(_, failure)| failure.clone());
                let failures = new_failures
                    .chain(Failure::parse_history(&health))
                    .take(MAX_STORED_FAILURES);
                health.recent_failures_json =
                    serde_json::json!(failures.collect::<Vec<_>>()).to_string();
                let value = continuation(self, db, &mut health)?;
                db.set_endpoint_health(endpoint_id, &health)?;
                if self.batch.is_gone {
                    db.disable_endpoint(endpoint_id)?;
                    db.log_access_change()?;
                }
                Ok::<_, store::Error>(Some(value))
            })?;
        self.delivered.clear();
        self.failed.clear();
        Ok(result)
    }

    /// Returns the next batch of due messages, or releases the lease and returns an empty batch.
    fn fetch_next_batch(
        &self,
        db: &mut DbConnection,
        health: &mut EndpointHealth,
    ) -> store::Result<Vec<OutboxMessage>> {
        let mut available_at = 0;
        if let Some(requested_pause) = self.batch.pause {
            health.consecutive_failures += i64::from(!self.batch.has_delivered);
            let pause =
                compute_backoff(health.consecutive_failures, MAX_PAUSE).max(requested_pause);
            available_at = now_ms() + pause.as_millis() as Millis;
        } else if !runtime::is_shutting_down() {
            let due_messages =
                db.list_due_messages(self.endpoint_id(), now_ms(), MAX_BATCH_MESSAGES)?;
            if !due_messages.is_empty() {
                return Ok(due_messages);
            }
        }
        db.release_endpoint(self.endpoint_id(), available_at)?;
        Ok(Vec::new())
    }
}
