//! Queries for ACME accounts and the schedule of orders.
//!
//! A node claims a host's order with a lease. Every write for that order is conditional on the
//! claim's id, so it has no effect after another node took over or the domain was removed.

use crate::model::Millis;
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

/// For the time `$1`, the directory `$2` and the node's start time `$3`. A node replaces another
/// directory's certificate only if it was ordered before the node started, so that nodes with
/// different directories do not replace each other's indefinitely.
const IS_DUE: &str =
    "claimed_until <= $1 AND (next_order_at <= $1 OR directory <> $2 AND claimed_at < $3)";

/// An order counts as a retry after this many consecutive failures. The second attempt is not one,
/// since it may be the first with a challenge type that can reach the nodes.
const MIN_RETRY_FAILURE_COUNT: i64 = 2;

#[derive(Clone, Default)]
pub struct AcmeAccount {
    /// JSON that includes the private key. `None` until the account is registered.
    pub credentials: Option<String>,
    /// The registered email address, or an empty string.
    pub email: String,
    /// The time at which the token bucket for orders is full again.
    pub bucket_full_at: Millis,
}

/// Selects the orders that are due for one node.
#[derive(Clone, Copy)]
pub struct DueOrderFilter<'a> {
    pub now: Millis,
    pub directory: &'a str,
    pub node_started_at: Millis,
}

impl<'a> DueOrderFilter<'a> {
    fn build_params(self, others: impl IntoIterator<Item = Param<'a>>) -> Vec<Param<'a>> {
        let params = [
            Param::Int(self.now),
            Param::Text(self.directory),
            Param::Int(self.node_started_at),
        ];
        params.into_iter().chain(others).collect()
    }
}

pub struct DueOrder {
    pub host: String,
    pub is_retry: bool,
}

#[derive(Clone)]
pub struct OrderClaim {
    pub host: String,
    pub id: i64,
    /// Consecutive failures before this attempt.
    pub failure_count: i64,
    pub prefers_tls_alpn: bool,
    pub unfinished_order: Option<UnfinishedOrder>,
}

impl OrderClaim {
    pub fn is_retry(&self) -> bool {
        self.failure_count >= MIN_RETRY_FAILURE_COUNT
    }
}

/// An order that the certificate authority has accepted, which any node can resume.
#[derive(Clone)]
pub struct UnfinishedOrder {
    pub url: String,
    /// The PEM key of the requested certificate.
    pub private_key: String,
}

pub struct OrderOutcome<'a> {
    pub next_order_at: Millis,
    /// `None` for a success.
    pub error: Option<&'a str>,
    pub prefers_tls_alpn: bool,
    /// Whether the next attempt continues the unfinished order.
    pub is_resumable: bool,
}

impl DbConnection<'_> {
    pub fn get_acme_account(&mut self, directory: &str) -> Result<AcmeAccount> {
        let sql = "SELECT credentials, email, bucket_full_at FROM carom.acme_accounts \
                   WHERE directory = $1";
        let account = self.query_optional(sql, &[Param::Text(directory)], |row| {
            Ok(AcmeAccount {
                credentials: row.get_optional_text(0)?.map(str::to_owned),
                email: row.get_text(1)?.to_owned(),
                bucket_full_at: row.get_int(2)?,
            })
        })?;
        Ok(account.unwrap_or_default())
    }

    /// Creates the account's row if needed, and locks it until the transaction ends.
    pub fn lock_acme_account(&mut self, directory: &str) -> Result<()> {
        self.execute(
            "INSERT INTO carom.acme_accounts (directory) VALUES ($1) \
             ON CONFLICT (directory) DO UPDATE SET directory = $1",
            &[Param::Text(directory)],
        )
    }

    pub fn set_acme_bucket(&mut self, directory: &str, full_at: Millis) -> Result<()> {
        self.execute(
            "UPDATE carom.acme_accounts SET bucket_full_at = $2 WHERE directory = $1",
            &[Param::Text(directory), Param::Int(full_at)],
        )
    }

    pub fn set_acme_credentials(
        &mut self,
        directory: &str,
        credentials: &str,
        email: &str,
    ) -> Result<()> {
        self.execute(
            "UPDATE carom.acme_accounts SET credentials = $2, email = $3 WHERE directory = $1",
            &[directory, credentials, email].map(Param::Text),
        )
    }

    /// Has no effect if `credentials` have already been replaced.
    pub fn clear_acme_credentials(&mut self, directory: &str, credentials: &str) -> Result<()> {
        self.execute(
            "UPDATE carom.acme_accounts SET credentials = NULL \
             WHERE directory = $1 AND credentials = $2",
            &[directory, credentials].map(Param::Text),
        )
    }

    /// Returns each scheduled host, and whether its last order failed.
    pub fn list_order_hosts(&mut self) -> Result<Vec<(String, bool)>> {
        self.query_all(
            "SELECT host, failure_count FROM carom.acme_orders",
            &[],
            |row| Ok((row.get_text(0)?.to_owned(), row.get_int(1)? > 0)),
        )
    }

    /// Schedules each host's first order at the given time.
    pub fn insert_orders(&mut self, orders: &[(&str, Millis)]) -> Result<()> {
        let columns = [
            Param::from_texts(orders.iter().map(|&(host, _)| host)),
            Param::from_ints(orders.iter().map(|&(_, due_at)| due_at)),
        ];
        let table_and_columns = "carom.acme_orders (host, next_order_at)";
        self.execute_insert(table_and_columns, &columns, "ON CONFLICT DO NOTHING")
    }

    pub fn reschedule_order(&mut self, host: &str, due_at: Millis) -> Result<()> {
        self.execute(
            "UPDATE carom.acme_orders SET next_order_at = $2 WHERE host = $1",
            &[Param::Text(host), Param::Int(due_at)],
        )
    }

    /// Returns up to `limit` orders by priority: renewals, then first orders, then retries. Within
    /// the first two groups, a second attempt precedes the first attempts of other hosts.
    pub fn list_due_orders(
        &mut self,
        filter: DueOrderFilter,
        limit: usize,
    ) -> Result<Vec<DueOrder>> {
        let sql = format!(
            "SELECT host, failure_count FROM carom.acme_orders \
             LEFT JOIN carom.certificates USING (host) WHERE {IS_DUE} \
             ORDER BY failure_count >= {MIN_RETRY_FAILURE_COUNT}, expires_at IS NULL, \
             failure_count = 0, next_order_at LIMIT $4"
        );
        let params = filter.build_params([Param::Int(limit as i64)]);
        self.query_all(&sql, &params, |row| {
            Ok(DueOrder {
                host: row.get_text(0)?.to_owned(),
                is_retry: row.get_int(1)? >= MIN_RETRY_FAILURE_COUNT,
            })
        })
    }

    /// Returns the first time after `now` at which an order becomes due or a claim expires.
    pub fn find_next_order_time(&mut self, now: Millis) -> Result<Option<Millis>> {
        let sql = "SELECT min(CASE WHEN claimed_until > $1 THEN claimed_until \
                   WHEN next_order_at > $1 THEN next_order_at END) FROM carom.acme_orders";
        self.query_one(sql, &[Param::Int(now)], |row| row.get_optional_int(0))
    }

    pub fn has_claimed_order(&mut self, now: Millis) -> Result<bool> {
        let sql = "SELECT 1 FROM carom.acme_orders WHERE claimed_until > $1 LIMIT 1";
        self.query_exists(sql, &[Param::Int(now)])
    }

    /// Returns `None` if the order of `host` is no longer due. Discards the failures and the
    /// unfinished order of another directory.
    pub fn claim_order(
        &mut self,
        filter: DueOrderFilter,
        host: &str,
        claim_id: i64,
        claimed_until: Millis,
    ) -> Result<Option<OrderClaim>> {
        let sql = format!(
            "UPDATE carom.acme_orders SET claim_id = $5, claimed_until = $6, \
             claimed_at = $1, next_order_at = $1, directory = $2, \
             failure_count = CASE WHEN directory = $2 THEN failure_count ELSE 0 END, \
             order_url = CASE WHEN directory = $2 THEN order_url END \
             WHERE host = $4 AND {IS_DUE} \
             RETURNING failure_count, prefers_tls_alpn, order_url, order_key"
        );
        let params = filter.build_params([
            Param::Text(host),
            Param::Int(claim_id),
            Param::Int(claimed_until),
        ]);
        self.query_optional(&sql, &params, |row| {
            let order = row.get_optional_text(2)?.zip(row.get_optional_text(3)?);
            Ok(OrderClaim {
                host: host.to_owned(),
                id: claim_id,
                failure_count: row.get_int(0)?,
                prefers_tls_alpn: row.get_int(1)? != 0,
                unfinished_order: order.map(|(url, private_key)| UnfinishedOrder {
                    url: url.to_owned(),
                    private_key: private_key.to_owned(),
                }),
            })
        })
    }

    /// Like the following methods, returns whether `claim` is still held.
    pub fn extend_claim(&mut self, claim: &OrderClaim, claimed_until: Millis) -> Result<bool> {
        self.update_claimed_order(claim, "claimed_until = $3", [Param::Int(claimed_until)])
    }

    pub fn set_unfinished_order(
        &mut self,
        claim: &OrderClaim,
        order: &UnfinishedOrder,
    ) -> Result<bool> {
        let params = [Param::Text(&order.url), Param::Text(&order.private_key)];
        self.update_claimed_order(claim, "order_url = $3, order_key = $4", params)
    }

    pub fn set_key_authorization(&mut self, claim: &OrderClaim, response: &str) -> Result<bool> {
        self.update_claimed_order(claim, "key_authorization = $3", [Param::Text(response)])
    }

    /// Records `outcome`, withdraws the challenge response and releases `claim`.
    pub fn finish_order(&mut self, claim: &OrderClaim, outcome: &OrderOutcome) -> Result<bool> {
        let mut assignments = "claim_id = 0, claimed_until = 0, key_authorization = NULL, \
                               next_order_at = $3, failure_count = $4, prefers_tls_alpn = $5, \
                               last_error = nullif($6, '')"
            .to_owned();
        if !outcome.is_resumable {
            assignments += ", order_url = NULL, order_key = NULL";
        }
        let params = [
            Param::Int(outcome.next_order_at),
            Param::Int(outcome.error.map_or(0, |_| claim.failure_count + 1)),
            Param::Int(outcome.prefers_tls_alpn.into()),
            Param::Text(outcome.error.unwrap_or_default()),
        ];
        self.update_claimed_order(claim, &assignments, params)
    }

    /// `params` are numbered from `$3`.
    fn update_claimed_order<'a>(
        &mut self,
        claim: &'a OrderClaim,
        assignments: &str,
        params: impl IntoIterator<Item = Param<'a>>,
    ) -> Result<bool> {
        let sql = format!(
            "UPDATE carom.acme_orders SET {assignments} \
             WHERE host = $1 AND claim_id = $2 RETURNING 1"
        );
        let claim_params = [Param::Text(&claim.host), Param::Int(claim.id)];
        let params = Vec::from_iter(claim_params.into_iter().chain(params));
        self.query_exists(&sql, &params)
    }
}
