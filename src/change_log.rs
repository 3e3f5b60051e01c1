//! Polls the change log and notifies subscribers in log order.
//!
//! It also detects a database rollback: after a failover or a restore, the follower starts a new
//! epoch for all nodes. A restored disk snapshot looks like a restart of the server, except to a
//! node that was running before it. So unless such a node verifies the restarted server, the next
//! node that starts assumes a restore.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::metrics::Metrics;
use crate::model::{LinkId, LogPosition, Millis, now_ms};
use crate::runtime::{self, threads};
use crate::store::{self, Change, DbConnection, LogEntry, LogHead, QueryTimeout, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// An entry contains up to 10,000 codes, so this bounds the size of one read.
const ENTRIES_PER_READ: i64 = 256;
const ENTRIES_PER_PRUNE: i64 = 10_000;
/// If the log has not been read for this long, negative cache entries are no longer valid.
const MAX_LOG_AGE_MS: Millis = 1_000;
/// How long a starting node waits for a running node to verify a restarted server. This exceeds the
/// reconnection backoff.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum LogEvent<'a> {
    /// Anything may have changed up to `position`: the node has just started, the epoch is new,
    /// or the log has a gap. The entries after that position follow.
    Reset {
        epoch: i64,
        position: i64,
    },
    Entries(&'a [LogEntry]),
    /// The id counter has advanced, or was read for the first time since a reset.
    IdsAllocated,
    /// No external cache contains a record from before this position any more.
    Pruned {
        position: i64,
    },
}

impl LogEvent<'_> {
    /// Whether a subscriber that caches all of `table` in memory must reload it.
    pub fn affects_table(self, table: Change) -> bool {
        match self {
            Self::Reset { .. } => true,
            Self::Entries(entries) => entries
                .iter()
                .any(|entry| entry.changes().next() == Some(table)),
            Self::IdsAllocated | Self::Pruned { .. } => false,
        }
    }
}

pub trait Subscriber: Send + Sync {
    /// If any subscriber returns an error, the event is redelivered to all of them.
    fn handle_event(&self, event: LogEvent) -> store::Result<()>;

    /// The highest log position that the subscriber has seen from another source, such as a record
    /// in Redis.
    fn max_observed_position(&self) -> Option<LogPosition> {
        None
    }
}

pub struct LogFollower {
    store: Arc<Store>,
    metrics: Metrics,
    subscribers: Vec<Arc<dyn Subscriber>>,
    /// Locked while catching up, so that events stay in order.
    cursor: Mutex<LogCursor>,
    event_count: AtomicU64,
    max_seen_id: AtomicI64,
    last_read_at: AtomicI64,
}

#[derive(Default)]
struct LogCursor {
    epoch: Option<i64>,
    position: i64,
    /// The marker of the entry at `position`.
    entry_marker: Option<i64>,
    pruned_position: i64,
    /// The id counter, as of the last [`LogEvent::IdsAllocated`].
    next_id: Option<LinkId>,
    /// The start time of a server that passed the rollback checks, and is not marked as verified.
    unmarked_server_start: Option<i64>,
}

impl LogFollower {
    pub fn new(store: Arc<Store>, metrics: Metrics, subscribers: Vec<Arc<dyn Subscriber>>) -> Self {
        let (cursor, event_count, max_seen_id, last_read_at) = Default::default();
        Self {
            store,
            metrics,
            subscribers,
            cursor,
            event_count,
            max_seen_id,
            last_read_at,
        }
    }

    /// Spawns threads that poll the log, prune entries older than `retention`, synchronize the
    /// clock, and terminate stalled transactions so that a frozen node cannot hold the log's lock
    /// indefinitely.
    pub fn start_polling(self: &Arc<Self>, retention: Duration) {
        let follower = Arc::clone(self);
        let mut was_failing = false;
        runtime::spawn_periodic(threads::CHANGE_LOG_POLLER, POLL_INTERVAL, move || {
            let result = follower
                .catch_up()
                .and_then(|()| follower.mark_server_verified());
            // The store itself reports a database that cannot be reached.
            if let Err(error @ (store::Error::Rejected(_) | store::Error::Unusable(_))) = &result
                && !was_failing
            {
                tracing::error!("cannot read the change log: {error}");
            }
            was_failing = result.is_err();
        });
        let store = Arc::clone(&self.store);
        let mut prune_at = Instant::now();
        // A step that fails is retried on its next run.
        runtime::spawn_periodic(
            threads::CHANGE_LOG_MAINTENANCE,
            MAINTENANCE_INTERVAL,
            move || {
                drop(store.read(QueryTimeout::Interactive, |db| {
                    db.terminate_stalled_transactions()
                }));
                drop(store.synchronize_clock());
                if prune_at <= Instant::now() {
                    prune_at = Instant::now() + PRUNE_INTERVAL;
                    let cutoff = now_ms() - retention.as_millis() as Millis;
                    let prune = |db: &mut DbConnection| db.prune_log(cutoff, ENTRIES_PER_PRUNE);
                    while let Ok(true) = store.write(QueryTimeout::Interactive, prune) {}
                }
            },
        );
    }

    /// Returns once the subscribers have been notified of everything that was committed before the
    /// call.
    pub fn catch_up(&self) -> store::Result<()> {
        let started_at = Instant::now();
        let _priority = self.store.raise_priority();
        let mut cursor = self.cursor.lock();
        let mut verification_deadline = None;
        loop {
            // Read these before the head, so that a concurrent commit is not mistaken for a
            // rollback.
            let max_seen_id = self.max_seen_id();
            let max_observed_position = self
                .subscribers
                .iter()
                .find_map(|subscriber| subscriber.max_observed_position());
            let head = self.store.read(QueryTimeout::Interactive, |db| {
                db.read_log_head(cursor.position)
            })?;
            let has_lost_record = max_observed_position.is_some_and(|observed| {
                observed.epoch == head.log_position.epoch
                    && observed.position > head.log_position.position
            });
            if cursor.is_ahead_of(&head, max_seen_id) || has_lost_record || head.has_new_lineage {
                self.end_epoch(head.log_position.epoch, max_seen_id)?;
                continue;
            }
            if cursor.epoch.is_none() && head.unverified_server_start.is_some() {
                if *verification_deadline.get_or_insert(Instant::now() + VERIFICATION_TIMEOUT)
                    <= Instant::now()
                {
                    self.end_epoch(head.log_position.epoch, max_seen_id)?;
                } else {
                    std::thread::sleep(POLL_INTERVAL);
                }
                continue;
            }
            if cursor.epoch != Some(head.log_position.epoch)
                || cursor.position < head.pruned_position
            {
                self.reset_cursor(&mut cursor, &head)?;
            }
            cursor.unmarked_server_start = head.unverified_server_start;
            self.record_seen_id(head.next_id);
            if cursor.next_id != Some(head.next_id) {
                self.notify_subscribers(LogEvent::IdsAllocated)?;
                cursor.next_id = Some(head.next_id);
            }
            if cursor.pruned_position < head.pruned_position {
                self.notify_subscribers(LogEvent::Pruned {
                    position: head.pruned_position,
                })?;
                cursor.pruned_position = head.pruned_position;
            }
            self.read_entries(&mut cursor, head.log_position.position)?;
            // After a gap, the subscribers need the id counter again.
            if cursor.position == head.log_position.position && cursor.next_id.is_some() {
                self.last_read_at.store(
                    now_ms() - started_at.elapsed().as_millis() as Millis,
                    Ordering::Relaxed,
                );
                self.metrics.change_log_position.set(cursor.position);
                return Ok(());
            }
        }
    }

    /// Like [`Self::catch_up`], but cheaper if nothing has changed. Then it leaves the checks for a
    /// rollback to the next poll.
    pub fn catch_up_if_behind(&self) -> store::Result<()> {
        let _priority = self.store.raise_priority();
        let (head, next_id) = self
            .store
            .read(QueryTimeout::Interactive, |db| db.read_log_counters())?;
        let cursor = self.cursor.lock();
        let is_current = (cursor.epoch, cursor.position, cursor.next_id)
            == (Some(head.epoch), head.position, Some(next_id));
        drop(cursor);
        if is_current { Ok(()) } else { self.catch_up() }
    }

    /// Changes after the subscribers have handled an event.
    #[inline]
    pub fn event_count(&self) -> u64 {
        self.event_count.load(Ordering::Acquire)
    }

    /// Starts at the current head without reading earlier entries, for subscribers that cache no
    /// links.
    pub fn skip_history(&self) -> store::Result<()> {
        let head = self
            .store
            .read(QueryTimeout::Interactive, |db| db.read_log_head(0))?;
        let pruned = head.log_position.position;
        self.reset_cursor(
            &mut self.cursor.lock(),
            &LogHead {
                pruned_position: pruned,
                ..head
            },
        )?;
        self.catch_up()
    }

    /// Whether the log has been read to its end at least once. Until then, no record can be
    /// validated.
    pub fn has_started(&self) -> bool {
        self.last_read_at.load(Ordering::Relaxed) != 0
    }

    /// The time since the log was last read to its end.
    pub fn get_log_age(&self) -> Duration {
        Duration::from_millis((now_ms() - self.last_read_at.load(Ordering::Relaxed)).max(0) as u64)
    }

    /// Whether the log was read recently enough that this node would have seen a new alias.
    pub fn is_current(&self, now: Millis) -> bool {
        now - self.last_read_at.load(Ordering::Relaxed) < MAX_LOG_AGE_MS && self.store.is_up()
    }

    /// The highest value of the id counter that this node has observed.
    pub fn max_seen_id(&self) -> LinkId {
        self.max_seen_id.load(Ordering::Acquire)
    }

    pub fn record_seen_id(&self, next_id: LinkId) {
        self.max_seen_id.fetch_max(next_id, Ordering::AcqRel);
    }

    /// Only the poller calls this: a command has no earlier state with which to detect a rollback.
    fn mark_server_verified(&self) -> store::Result<()> {
        let Some(server_start) = self.cursor.lock().unmarked_server_start else {
            return Ok(());
        };
        self.store.write(QueryTimeout::Interactive, |db| {
            db.mark_server_verified(server_start)
        })
    }

    fn end_epoch(&self, epoch: i64, max_seen_id: LinkId) -> store::Result<()> {
        if self.store.write(QueryTimeout::Interactive, |db| {
            db.rotate_epoch(epoch, max_seen_id)
        })? {
            tracing::warn!(
                "the database was promoted or restored, or restarted while no node ran: starting a new epoch"
            );
        }
        Ok(())
    }

    fn reset_cursor(&self, cursor: &mut LogCursor, head: &LogHead) -> store::Result<()> {
        let (epoch, position) = (head.log_position.epoch, head.pruned_position);
        self.notify_subscribers(LogEvent::Reset { epoch, position })?;
        if let Some(previous_epoch) = cursor.epoch {
            let cause = if previous_epoch == epoch {
                "the change log has a gap"
            } else {
                "the epoch is new"
            };
            tracing::warn!("{cause}: clearing the LRU");
            self.metrics.change_log_resets.inc();
        }
        *cursor = LogCursor {
            epoch: Some(epoch),
            position,
            entry_marker: None,
            pruned_position: position,
            next_id: None,
            unmarked_server_start: None,
        };
        Ok(())
    }

    /// Reads entries up to `end_position`. Stops early if entries were pruned concurrently.
    fn read_entries(&self, cursor: &mut LogCursor, end_position: i64) -> store::Result<()> {
        while cursor.position < end_position {
            let batch_end = end_position.min(cursor.position + ENTRIES_PER_READ);
            let entries = self.store.read(QueryTimeout::Background, |db| {
                db.read_log_entries(cursor.position, batch_end)
            })?;
            if entries.len() as i64 != batch_end - cursor.position {
                return self.skip_gap(cursor, batch_end);
            }
            self.notify_subscribers(LogEvent::Entries(&entries))?;
            (cursor.position, cursor.entry_marker) =
                (batch_end, entries.last().map(|entry| entry.nonce));
        }
        Ok(())
    }

    /// Handles missing entries before `batch_end`. Their changes are unknown, so the subscribers
    /// are reset.
    fn skip_gap(&self, cursor: &mut LogCursor, batch_end: i64) -> store::Result<()> {
        let head = self.store.read(QueryTimeout::Interactive, |db| {
            db.read_log_head(cursor.position)
        })?;
        if cursor.epoch == Some(head.log_position.epoch) && batch_end <= head.log_position.position
        {
            self.reset_cursor(
                cursor,
                &LogHead {
                    pruned_position: head.pruned_position.max(batch_end),
                    ..head
                },
            )?;
        }
        Ok(())
    }

    fn notify_subscribers(&self, event: LogEvent) -> store::Result<()> {
        self.subscribers
            .iter()
            .try_for_each(|subscriber| subscriber.handle_event(event))?;
        self.event_count.fetch_add(1, Ordering::Release);
        Ok(())
    }
}

impl LogCursor {
    /// Whether this node has seen a history that the database no longer has.
    fn is_ahead_of(&self, head: &LogHead, max_seen_id: LinkId) -> bool {
        let has_diverged = self
            .entry_marker
            .zip(head.nonce)
            .is_some_and(|(local_marker, stored_marker)| local_marker != stored_marker);
        head.next_id < max_seen_id
            || self.epoch == Some(head.log_position.epoch)
                && (head.log_position.position < self.position || has_diverged)
    }
}
