//! Queries for webhook endpoints and their outbox of pending messages.
//!
//! The outbox stores each event's body once. An event for one endpoint is a row of
//! `webhook_outbox`, which includes the body. An event for several endpoints is a row of
//! `webhook_events` plus a row of `webhook_deliveries` per endpoint. A message is in only one of
//! the two forms, and a body in `webhook_events` outlives its deliveries.

use foldhash::HashSet;

use crate::model::{Millis, Owner};
use crate::store::connection::{Param, Row};
use crate::store::{DbConnection, Result};

/// Does not implement `Debug`, so that the secret cannot leak into a log.
#[derive(Clone)]
pub struct Endpoint {
    pub id: String,
    pub url: String,
    pub secret: Vec<u8>,
    /// The subscribed event types. Empty means all.
    pub events: Vec<String>,
    /// If set, the endpoint receives events only for this owner's links.
    pub owner: Option<Owner>,
    pub created_at: Millis,
    pub is_disabled: bool,
}

#[derive(Clone)]
pub struct OutboxMessage {
    /// Ids sort by event time.
    pub id: String,
    pub body: String,
    /// The number of failed delivery attempts.
    pub attempts: i64,
    pub due_at: Millis,
}

/// An endpoint's delivery status.
pub struct EndpointHealth {
    /// Consecutive delivery cycles that were aborted with nothing delivered.
    pub consecutive_failures: i64,
    pub delivered_at: Option<Millis>,
    /// The number of messages discarded without delivery.
    pub dropped_count: i64,
    /// The most recent failures, as JSON.
    pub recent_failures_json: String,
}

const HEALTH_COLUMNS: &str = "bad_rounds, delivered_at, dropped, failures";
const MESSAGE_TABLES: [&str; 2] = ["carom.webhook_outbox", "carom.webhook_deliveries"];
/// A subquery for the rows of both `MESSAGE_TABLES`.
const ALL_MESSAGES_SQL: &str = "(SELECT endpoint, id, due_at FROM carom.webhook_outbox UNION ALL \
     SELECT endpoint, id, due_at FROM carom.webhook_deliveries) AS messages";
/// Bounds the memory for one statement's parameters.
const DELIVERIES_PER_STATEMENT: usize = 10_000;
const RESCHEDULE_SQL: &str = "ON CONFLICT (endpoint, id) \
     DO UPDATE SET attempts = excluded.attempts, due_at = excluded.due_at";

impl DbConnection<'_> {
    pub fn list_endpoints(&mut self) -> Result<Vec<Endpoint>> {
        let sql = "SELECT id, url, secret, events, owner, created_at, is_disabled \
                   FROM carom.webhooks ORDER BY created_at, id";
        self.query_all(sql, &[], |row| {
            Ok(Endpoint {
                id: row.get_text(0)?.to_owned(),
                url: row.get_text(1)?.to_owned(),
                secret: row.get_blob(2)?.to_vec(),
                events: row.get_text(3)?.lines().map(str::to_owned).collect(),
                owner: row.get_optional_text(4)?.map(Owner::new_unchecked),
                created_at: row.get_int(5)?,
                is_disabled: row.get_int(6)? != 0,
            })
        })
    }

    pub fn add_endpoint(&mut self, endpoint: &Endpoint) -> Result<()> {
        let events = endpoint.events.join("\n");
        let columns = [
            Param::from_texts([&*endpoint.id]),
            Param::from_texts([&*endpoint.url]),
            Param::from_blobs([&*endpoint.secret]),
            Param::from_texts([&*events]),
            Param::from_texts([endpoint.owner.as_ref().map(Owner::as_str)]),
            Param::from_ints([endpoint.created_at]),
        ];
        let table_and_columns = "carom.webhooks (id, url, secret, events, owner, created_at)";
        self.execute_insert(table_and_columns, &columns, "")
    }

    /// The endpoint's messages remain until [`Self::drop_messages`] deletes them.
    pub fn remove_endpoint(&mut self, id: &str) -> Result<()> {
        self.execute(
            "DELETE FROM carom.webhooks WHERE id = $1",
            &[Param::Text(id)],
        )
    }

    pub fn disable_endpoint(&mut self, id: &str) -> Result<()> {
        let sql = "UPDATE carom.webhooks SET is_disabled = 1 WHERE id = $1";
        self.execute(sql, &[Param::Text(id)])
    }

    /// Enables the endpoint, resets its backoff, and makes all its messages due.
    pub fn resume_endpoint(&mut self, id: &str, now: Millis) -> Result<()> {
        self.execute(
            "UPDATE carom.webhooks SET is_disabled = 0, bad_rounds = 0, \
             free_at = CASE WHEN courier IS NULL THEN 0 ELSE free_at END WHERE id = $1",
            &[Param::Text(id)],
        )?;
        MESSAGE_TABLES.iter().try_for_each(|table| {
            let sql = format!("UPDATE {table} SET due_at = $2 WHERE endpoint = $1 AND due_at > $2");
            self.execute(&sql, &[Param::Text(id), Param::Int(now)])
        })
    }

    /// Also returns the number of pending messages.
    pub fn get_endpoint_health(&mut self, id: &str) -> Result<Option<(EndpointHealth, i64)>> {
        let sql = format!(
            "SELECT {HEALTH_COLUMNS}, (SELECT count(*) FROM {ALL_MESSAGES_SQL} WHERE endpoint = $1) \
             FROM carom.webhooks WHERE id = $1"
        );
        self.query_optional(&sql, &[Param::Text(id)], |row| {
            Ok((read_health(row)?, row.get_int(4)?))
        })
    }

    /// Returns the ids of enabled endpoints that have a due message and are neither leased nor
    /// paused.
    pub fn list_due_endpoints(&mut self, now: Millis) -> Result<Vec<String>> {
        let due_conditions = MESSAGE_TABLES.map(|table| {
            format!("(SELECT min(due_at) FROM {table} WHERE endpoint = webhooks.id) <= $1")
        });
        let sql = format!(
            "SELECT id FROM carom.webhooks WHERE is_disabled = 0 AND free_at <= $1 AND ({})",
            due_conditions.join(" OR ")
        );
        self.query_all(&sql, &[Param::Int(now)], read_id)
    }

    /// Acquires or extends the delivery lease. Returns `None` if the endpoint is leased to
    /// another worker, paused or deleted.
    pub fn lease_endpoint(
        &mut self,
        id: &str,
        worker_id: i64,
        now: Millis,
        expires_at: Millis,
    ) -> Result<Option<EndpointHealth>> {
        let sql = format!(
            "UPDATE carom.webhooks SET courier = $2, free_at = $4 \
             WHERE id = $1 AND is_disabled = 0 AND (courier = $2 OR free_at <= $3) \
             RETURNING {HEALTH_COLUMNS}"
        );
        let [worker_id, now, expires_at] = [worker_id, now, expires_at].map(Param::Int);
        self.query_optional(
            &sql,
            &[Param::Text(id), worker_id, now, expires_at],
            read_health,
        )
    }

    /// Releases the lease that this transaction has extended. The next lease may start at
    /// `available_at`.
    pub fn release_endpoint(&mut self, id: &str, available_at: Millis) -> Result<()> {
        let sql = "UPDATE carom.webhooks SET courier = NULL, free_at = $2 WHERE id = $1";
        self.execute(sql, &[Param::Text(id), Param::Int(available_at)])
    }

    pub fn set_endpoint_health(&mut self, id: &str, health: &EndpointHealth) -> Result<()> {
        self.execute(
            "UPDATE carom.webhooks SET bad_rounds = $2, delivered_at = nullif($3, 0), failures = $4 \
             WHERE id = $1",
            &[
                Param::Text(id),
                Param::Int(health.consecutive_failures),
                Param::Int(health.delivered_at.unwrap_or(0)),
                Param::Text(&health.recent_failures_json),
            ],
        )
    }

    /// Inserts or updates each message, with its body, in the outbox of the endpoint id paired with
    /// it.
    pub fn upsert_messages(&mut self, messages: &[(&str, &OutboxMessage)]) -> Result<()> {
        let mut columns = build_delivery_columns(messages);
        columns.push(Param::from_texts(
            messages.iter().map(|(_, message)| &*message.body),
        ));
        let table_and_columns = "carom.webhook_outbox (endpoint, id, attempts, due_at, body)";
        self.execute_insert(table_and_columns, &columns, RESCHEDULE_SQL)
    }

    /// Stores the bodies of `messages`, and queues `deliveries`, which pair endpoint ids with those
    /// messages.
    pub fn insert_shared_messages<'a>(
        &mut self,
        messages: &[&OutboxMessage],
        deliveries: impl IntoIterator<Item = (&'a str, &'a OutboxMessage)>,
    ) -> Result<()> {
        let columns = [
            Param::from_texts(messages.iter().map(|message| &*message.id)),
            Param::from_texts(messages.iter().map(|message| &*message.body)),
        ];
        self.execute_insert("carom.webhook_events (id, body)", &columns, "")?;
        let mut deliveries = deliveries.into_iter().peekable();
        while deliveries.peek().is_some() {
            let chunk = Vec::from_iter(deliveries.by_ref().take(DELIVERIES_PER_STATEMENT));
            self.upsert_deliveries(&chunk)?;
        }
        Ok(())
    }

    /// Stores the new attempt count and due time of each of `messages`. The transaction must have
    /// locked the row of `endpoint`.
    pub fn reschedule_messages(
        &mut self,
        endpoint: &str,
        messages: &[&OutboxMessage],
    ) -> Result<()> {
        if messages.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "SELECT id FROM carom.webhook_deliveries WHERE endpoint = $1 AND id {}($2)",
            self.dialect().in_array
        );
        let ids = Param::from_texts(messages.iter().map(|message| &*message.id));
        let shared_ids =
            HashSet::from_iter(self.query_all(&sql, &[Param::Text(endpoint), ids], read_id)?);
        let (shared, unshared): (Vec<_>, Vec<_>) = (messages.iter())
            .map(|&message| (endpoint, message))
            .partition(|(_, message)| shared_ids.contains(&message.id));
        self.upsert_deliveries(&shared)?;
        self.upsert_messages(&unshared)
    }

    fn upsert_deliveries(&mut self, deliveries: &[(&str, &OutboxMessage)]) -> Result<()> {
        let table_and_columns = "carom.webhook_deliveries (endpoint, id, attempts, due_at)";
        let columns = build_delivery_columns(deliveries);
        self.execute_insert(table_and_columns, &columns, RESCHEDULE_SQL)
    }

    /// Returns up to `limit` due messages, earliest due time first.
    pub fn list_due_messages(
        &mut self,
        endpoint: &str,
        now: Millis,
        limit: i64,
    ) -> Result<Vec<OutboxMessage>> {
        let body_expressions = [
            "body",
            "(SELECT body FROM carom.webhook_events WHERE id = webhook_deliveries.id)",
        ];
        let params = [Param::Text(endpoint), Param::Int(now), Param::Int(limit)];
        let mut messages = Vec::new();
        for (table, body) in MESSAGE_TABLES.iter().zip(body_expressions) {
            let sql = format!(
                "SELECT id, {body}, attempts, due_at FROM {table} \
                 WHERE endpoint = $1 AND due_at <= $2 ORDER BY due_at, id LIMIT $3"
            );
            messages.extend(self.query_all(&sql, &params, |row| {
                Ok(OutboxMessage {
                    id: row.get_text(0)?.to_owned(),
                    body: row.get_text(1)?.to_owned(),
                    attempts: row.get_int(2)?,
                    due_at: row.get_int(3)?,
                })
            })?);
        }
        messages.sort_by(|a, b| (a.due_at, &a.id).cmp(&(b.due_at, &b.id)));
        messages.truncate(limit as usize);
        Ok(messages)
    }

    pub fn remove_messages(&mut self, endpoint: &str, ids: &[&str]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let in_array = self.dialect().in_array;
        let params = [
            Param::Text(endpoint),
            Param::from_texts(ids.iter().copied()),
        ];
        MESSAGE_TABLES.iter().try_for_each(|table| {
            let sql = format!("DELETE FROM {table} WHERE endpoint = $1 AND id {in_array}($2)");
            self.execute(&sql, &params)
        })
    }

    /// Returns the ids of up to `limit` shared bodies after `after_id`, in order, each with whether
    /// an existing endpoint has a pending delivery of it.
    pub fn list_shared_bodies(
        &mut self,
        after_id: &str,
        limit: i64,
    ) -> Result<Vec<(String, bool)>> {
        self.query_all(
            "SELECT id, (SELECT CAST(1 AS bigint) FROM carom.webhooks WHERE \
             (SELECT attempts FROM carom.webhook_deliveries AS deliveries \
              WHERE endpoint = webhooks.id AND deliveries.id = webhook_events.id) IS NOT NULL LIMIT 1) \
             FROM carom.webhook_events WHERE id > $1 ORDER BY id LIMIT $2",
            &[Param::Text(after_id), Param::Int(limit)],
            |row| Ok((read_id(row)?, row.get_optional_int(1)?.is_some())),
        )
    }

    pub fn delete_shared_bodies(&mut self, ids: &[&str]) -> Result<()> {
        let in_array = self.dialect().in_array;
        let sql = format!("DELETE FROM carom.webhook_events WHERE id {in_array}($1)");
        self.execute(&sql, &[Param::from_texts(ids.iter().copied())])
    }

    /// Returns the next endpoint id that has messages, and the id of its oldest message.
    pub fn find_next_outbox(&mut self, after_endpoint: &str) -> Result<Option<(String, String)>> {
        self.query_optional(
            &format!(
                "SELECT endpoint, id FROM {ALL_MESSAGES_SQL} WHERE endpoint > $1 \
                 ORDER BY endpoint, id LIMIT 1"
            ),
            &[Param::Text(after_endpoint)],
            |row| Ok((row.get_text(0)?.to_owned(), row.get_text(1)?.to_owned())),
        )
    }

    /// Returns the id of the message that has `offset` newer messages.
    pub fn find_nth_newest_message(
        &mut self,
        endpoint: &str,
        offset: i64,
    ) -> Result<Option<String>> {
        self.query_optional(
            &format!(
                "SELECT id FROM {ALL_MESSAGES_SQL} WHERE endpoint = $1 \
                 ORDER BY id DESC LIMIT 1 OFFSET $2"
            ),
            &[Param::Text(endpoint), Param::Int(offset)],
            read_id,
        )
    }

    /// Discards the oldest `limit` messages with ids up to `last_id`, and returns their count.
    pub fn drop_messages(&mut self, endpoint: &str, last_id: &str, limit: i64) -> Result<usize> {
        // The endpoint's row is locked before its messages, as in a delivery.
        let sql = format!(
            "SELECT 1 FROM carom.webhooks WHERE id = $1 {}",
            self.dialect().for_update
        );
        self.execute(&sql, &[Param::Text(endpoint)])?;
        let ids = self.query_all(
            &format!(
                "SELECT id FROM {ALL_MESSAGES_SQL} WHERE endpoint = $1 AND id <= $2 \
                 ORDER BY id LIMIT $3"
            ),
            &[
                Param::Text(endpoint),
                Param::Text(last_id),
                Param::Int(limit),
            ],
            read_id,
        )?;
        self.remove_messages(
            endpoint,
            &ids.iter().map(String::as_str).collect::<Vec<_>>(),
        )?;
        self.execute(
            "UPDATE carom.webhooks SET dropped = dropped + $2 WHERE id = $1",
            &[Param::Text(endpoint), Param::Int(ids.len() as i64)],
        )?;
        Ok(ids.len())
    }
}

/// Returns the columns `endpoint`, `id`, `attempts` and `due_at`.
fn build_delivery_columns<'a>(deliveries: &[(&'a str, &'a OutboxMessage)]) -> Vec<Param<'a>> {
    let iter_messages = || deliveries.iter().map(|&(_, message)| message);
    vec![
        Param::from_texts(deliveries.iter().map(|&(endpoint, _)| endpoint)),
        Param::from_texts(iter_messages().map(|message| &*message.id)),
        Param::from_ints(iter_messages().map(|message| message.attempts)),
        Param::from_ints(iter_messages().map(|message| message.due_at)),
    ]
}

fn read_id(row: &dyn Row) -> Result<String> {
    Ok(row.get_text(0)?.to_owned())
}

fn read_health(row: &dyn Row) -> Result<EndpointHealth> {
    Ok(EndpointHealth {
        consecutive_failures: row.get_int(0)?,
        delivered_at: row.get_optional_int(1)?,
        dropped_count: row.get_int(2)?,
        recent_failures_json: row.get_text(3)?.to_owned(),
    })
}
