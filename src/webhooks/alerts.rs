//! Alerts for administrators, raised from a node's own metrics.
//!
//! Most alerts are raised while the database is unavailable, so they are sent directly to the
//! endpoints. A failed delivery is retried from memory until it can be stored in the outbox.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::sender::WebhookSender;
use super::{Topic, Webhooks, event, is_subscribed};
use crate::metrics::Metrics;
use crate::runtime::{self, threads};
use crate::store::{OutboxMessage, QueryTimeout};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A node raises each alert at most once per cooldown, and repeats it while the condition persists.
const ALERT_COOLDOWN: Duration = Duration::from_secs(15 * 60);
const COLLISION_WINDOW: Duration = Duration::from_secs(60);
const MIN_COLLISIONS: u64 = 10;
/// Imported codes cause occasional collisions. One collision per this many links raises the alert.
const LINKS_PER_COLLISION: u64 = 100;
/// A shorter failure is assumed to be a database restart.
const ALLOCATOR_FAILURE_THRESHOLD: Duration = Duration::from_secs(3);

impl Webhooks {
    /// Starts checking `metrics` periodically. `node_name` identifies this node in alerts.
    pub fn start_alert_monitor(self: &Arc<Self>, metrics: Metrics, node_name: String) {
        let (webhooks, mut monitor) = (Arc::clone(self), AlertMonitor::new(Instant::now()));
        runtime::spawn_periodic(threads::ALERT_MONITOR, CHECK_INTERVAL, move || {
            for (topic, text, mut data) in monitor.check_metrics(&metrics, Instant::now()) {
                tracing::warn!(alert = topic.name(), "{text}");
                (data["message"], data["node"]) = (text.into(), node_name.clone().into());
                webhooks.send_alert(topic, &event::build_message(topic.name(), data));
            }
        });
    }

    fn send_alert(self: &Arc<Self>, topic: Topic, message: &OutboxMessage) {
        let endpoints = self.endpoints();
        for endpoint in endpoints
            .iter()
            .filter(|endpoint| is_subscribed(endpoint, topic))
        {
            let (webhooks, endpoint, message) =
                (Arc::clone(self), endpoint.clone(), message.clone());
            let deliver = move || webhooks.send_with_retry(&WebhookSender::new(endpoint), &message);
            // If the thread cannot be spawned, the alert has still been logged.
            drop(runtime::try_spawn(threads::ALERT_SENDER, deliver));
        }
    }

    fn send_with_retry(&self, sender: &WebhookSender, message: &OutboxMessage) {
        let superseded_at = Instant::now() + ALERT_COOLDOWN;
        for attempts in 1.. {
            let Err(error) = sender.send_message(message) else {
                return;
            };
            let row = [(&*sender.endpoint.id, message)];
            let is_stored = self
                .store
                .write(QueryTimeout::Interactive, |db| db.upsert_messages(&row))
                .is_ok();
            let retry_delay = error.compute_retry_delay(attempts);
            if is_stored || error.is_gone() || superseded_at < Instant::now() + retry_delay {
                return;
            }
            thread::sleep(retry_delay);
        }
    }
}

/// Evaluates the alert conditions against a node's metrics.
struct AlertMonitor {
    recent_alerts: Vec<(Topic, Instant)>,
    /// The start of the window, and the collision and link counters at that time.
    collision_window: (Instant, u64, u64),
    id_blocks: u64,
    id_block_failures: u64,
    /// The time of the first failure since the last successful id block allocation.
    failing_since: Option<Instant>,
    clicks_dropped: u64,
}

type AlertCondition = Option<(&'static str, Value)>;

impl AlertMonitor {
    fn new(now: Instant) -> Self {
        Self {
            recent_alerts: Vec::new(),
            collision_window: (now, 0, 0),
            id_blocks: 0,
            id_block_failures: 0,
            failing_since: None,
            clicks_dropped: 0,
        }
    }

    fn check_metrics(
        &mut self,
        metrics: &Metrics,
        now: Instant,
    ) -> Vec<(Topic, &'static str, Value)> {
        self.recent_alerts
            .retain(|&(_, raised_at)| now < raised_at + ALERT_COOLDOWN);
        let conditions = [
            (Topic::CodeCollisions, self.check_collisions(metrics, now)),
            (Topic::IdAllocator, self.check_allocator(metrics, now)),
            (Topic::ClickSpool, self.check_spool(metrics)),
        ];
        let mut alerts = Vec::new();
        for (topic, condition) in conditions {
            if let Some((text, data)) = condition
                && self
                    .recent_alerts
                    .iter()
                    .all(|&(recent_topic, _)| recent_topic != topic)
            {
                self.recent_alerts.push((topic, now));
                alerts.push((topic, text, data));
            }
        }
        alerts
    }

    fn check_collisions(&mut self, metrics: &Metrics, now: Instant) -> AlertCondition {
        let (window_start, collisions_before, links_before) = self.collision_window;
        let totals = (
            now,
            metrics.code_collisions.get(),
            metrics.links_created.get(),
        );
        if window_start + COLLISION_WINDOW <= now {
            self.collision_window = totals;
        }
        let (collisions, links) = (totals.1 - collisions_before, totals.2 - links_before);
        (collisions >= MIN_COLLISIONS.max(links / LINKS_PER_COLLISION)).then(|| {
            let data = json!({ "collisions": collisions, "linksCreated": links });
            (
                "generated codes keep colliding with codes that are taken",
                data,
            )
        })
    }

    fn check_allocator(&mut self, metrics: &Metrics, now: Instant) -> AlertCondition {
        let (blocks, failures) = (metrics.id_blocks.get(), metrics.id_block_failures.get());
        if std::mem::replace(&mut self.id_blocks, blocks) != blocks {
            self.failing_since = None;
        }
        if std::mem::replace(&mut self.id_block_failures, failures) == failures {
            return None;
        }
        let failure_duration = now - *self.failing_since.get_or_insert(now);
        (failure_duration >= ALLOCATOR_FAILURE_THRESHOLD).then(|| {
            let data = json!({ "failingForSeconds": failure_duration.as_secs() });
            (
                "the id allocator cannot allocate a block of ids from the database",
                data,
            )
        })
    }

    fn check_spool(&mut self, metrics: &Metrics) -> AlertCondition {
        let (bytes, capacity) = (
            metrics.spool_bytes.get(),
            metrics.spool_capacity_bytes.get(),
        );
        let dropped = metrics.clicks_dropped.get();
        let text = match std::mem::replace(&mut self.clicks_dropped, dropped) {
            previous_dropped if previous_dropped < dropped => "the click spool is losing clicks",
            _ if bytes > capacity / 2 => "the click spool is more than half full",
            _ => return None,
        };
        let data = json!({ "bytes": bytes, "capacityBytes": capacity, "clicksDropped": dropped });
        Some((text, data))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns metrics, and a function that returns the alerts raised at a given number of seconds
    /// after the start.
    fn create_monitor() -> (Metrics, impl FnMut(u64) -> Vec<Topic>) {
        let (metrics, start) = (Metrics::default(), Instant::now());
        let mut monitor = AlertMonitor::new(start);
        (metrics.clone(), move |seconds| {
            let alerts = monitor.check_metrics(&metrics, start + Duration::from_secs(seconds));
            alerts.into_iter().map(|(topic, ..)| topic).collect()
        })
    }

    #[test]
    fn alert_repeats_only_after_cooldown() {
        let (metrics, mut alerts_at) = create_monitor();
        metrics.spool_capacity_bytes.set(1000);
        metrics.spool_bytes.set(500);
        assert_eq!(alerts_at(1), []);
        metrics.spool_bytes.set(501);
        assert_eq!(alerts_at(2), [Topic::ClickSpool]);
        assert_eq!(alerts_at(901), []);
        assert_eq!(alerts_at(902), [Topic::ClickSpool]);
        metrics.spool_bytes.set(0);
        assert_eq!(alerts_at(2000), []);
        metrics.clicks_dropped.inc();
        assert_eq!(alerts_at(2001), [Topic::ClickSpool]);
    }

    #[test]
    fn collision_alert_uses_one_minute_window_relative_to_links_created() {
        let (metrics, mut alerts_at) = create_monitor();
        metrics.code_collisions.inc_by(9);
        assert_eq!(alerts_at(60), []);
        metrics.code_collisions.inc_by(50);
        metrics.links_created.inc_by(10_000);
        assert_eq!(alerts_at(120), []);
        metrics.code_collisions.inc_by(10);
        assert_eq!(alerts_at(121), [Topic::CodeCollisions]);
    }

    #[test]
    fn transient_allocator_failure_raises_no_alert() {
        let (metrics, mut alerts_at) = create_monitor();
        metrics.id_block_failures.inc();
        assert_eq!(alerts_at(1), []);
        metrics.id_blocks.inc();
        assert_eq!(alerts_at(2), []);
        metrics.id_block_failures.inc();
        assert_eq!(alerts_at(10), []);
        metrics.id_block_failures.inc();
        assert_eq!(alerts_at(13), [Topic::IdAllocator]);
    }
}
