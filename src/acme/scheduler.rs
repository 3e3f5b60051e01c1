//! Keeps a scheduled order for each host, and claims and starts the orders that are due.
//!
//! Every node runs a scheduler. Claims are made under the lock of the account's row, so the order
//! rate limit applies to all nodes together. Retries may use only half of a node's order threads.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::select;
use parking_lot::Mutex;

use super::order::{OrderContext, run_order};
use super::policy::{self, OrderBucket};
use super::{AcmeConfig, CertificateRegistry};
use crate::model::{Millis, now_ms};
use crate::runtime::threads::MAX_CONCURRENT_ACME_ORDERS;
use crate::runtime::{self, threads};
use crate::store::{self, DbConnection, DueOrderFilter, OrderClaim, QueryTimeout, Store};

/// Another node resumes an order whose claim was not extended for this long.
const CLAIM_TTL_MS: Millis = 10_000;
/// Applies while orders are running or waiting for capacity, and after a database error.
const BUSY_INTERVAL_MS: Millis = 2_000;
/// Bounds the delay for changes that are not logged, such as that of the base URL.
const IDLE_INTERVAL_MS: Millis = 60_000;

struct Scheduler {
    context: Arc<OrderContext>,
    running_orders: Arc<Mutex<Vec<OrderClaim>>>,
    started_at: Millis,
    next_host_sync_at: Millis,
    next_claim_extension_at: Millis,
}

/// Starts the scheduler thread. Call it once the schema is migrated and the base URL is stored.
pub fn start_scheduler(config: AcmeConfig, store: Arc<Store>, registry: Arc<CertificateRegistry>) {
    let wakeups = registry.get_wakeup_receiver();
    let mut scheduler = Scheduler {
        context: Arc::new(OrderContext {
            config,
            store,
            registry,
        }),
        running_orders: Arc::default(),
        started_at: now_ms(),
        next_host_sync_at: 0,
        next_claim_extension_at: 0,
    };
    runtime::spawn_named(threads::ACME_SCHEDULER, move || {
        loop {
            let delay_ms = scheduler.run_iteration().unwrap_or_else(|error| {
                // The store itself reports a database that cannot be reached.
                if !matches!(error, store::Error::Unavailable(_)) {
                    tracing::error!(%error, "cannot schedule certificate orders");
                }
                BUSY_INTERVAL_MS
            });
            select! {
                recv(runtime::get_shutdown_receiver()) -> _ => return,
                recv(wakeups) -> _ => {}
                default(Duration::from_millis(delay_ms.max(0) as u64)) => {}
            }
        }
    });
}

impl Scheduler {
    /// Returns the delay until the next iteration.
    fn run_iteration(&mut self) -> store::Result<Millis> {
        self.extend_claims()?;
        if self.context.registry.take_domain_change() || self.next_host_sync_at <= now_ms() {
            self.next_host_sync_at = 0;
            self.sync_hosts()?;
            self.next_host_sync_at = now_ms() + IDLE_INTERVAL_MS;
        }
        let filter = DueOrderFilter {
            now: now_ms(),
            directory: &self.context.config.directory_url,
            node_started_at: self.started_at,
        };
        let store = &self.context.store;
        let (plan, next_order_at) = store.read(QueryTimeout::Background, |db| {
            let plan = self.plan_orders(db, filter)?;
            Ok((plan, db.find_next_order_time(filter.now)?))
        })?;
        if !plan.hosts.is_empty() {
            let claims = store.write(QueryTimeout::Background, |db| self.claim_orders(db, filter));
            (claims?.into_iter()).for_each(|claim| self.spawn_order(claim));
        }
        let interval_ms = match plan.has_due_orders || !self.running_orders.lock().is_empty() {
            true => BUSY_INTERVAL_MS,
            false => IDLE_INTERVAL_MS,
        };
        Ok(next_order_at.map_or(interval_ms, |time| interval_ms.min(time - now_ms())))
    }

    fn extend_claims(&mut self) -> store::Result<()> {
        let (claims, now) = (self.running_orders.lock().clone(), now_ms());
        if !claims.is_empty() && self.next_claim_extension_at <= now {
            self.context.store.write(QueryTimeout::Background, |db| {
                (claims.iter())
                    .try_for_each(|claim| db.extend_claim(claim, now + CLAIM_TTL_MS).map(drop))
            })?;
            self.next_claim_extension_at = now + BUSY_INTERVAL_MS;
        }
        Ok(())
    }

    /// Schedules an order for each new host, and deletes the certificates of former hosts.
    fn sync_hosts(&self) -> store::Result<()> {
        let store = &self.context.store;
        let changes = store.read(QueryTimeout::Background, |db| self.diff_hosts(db))?;
        if changes.added.is_empty() && changes.removed.is_empty() {
            return Ok(());
        }
        store.write(QueryTimeout::Background, |db| {
            db.lock_installation()?;
            let HostChanges { added, removed } = self.diff_hosts(db)?;
            let added = Vec::from_iter(added.iter().map(|(host, time)| (&**host, *time)));
            db.insert_orders(&added)?;
            let removed = Vec::from_iter(removed.iter().map(String::as_str));
            if db.delete_certificates(&removed)? {
                db.log_certificate_changes(&removed)?;
            }
            Ok(())
        })
    }

    /// A host that a certificate file covers is not added. It is removed only once an order fails,
    /// since another node may lack the file.
    fn diff_hosts(&self, db: &mut DbConnection) -> store::Result<HostChanges> {
        let has_file = |host: &str| self.context.registry.has_file_certificate(host);
        let base_host = db.get_installation()?.parse_base_host();
        let mut hosts = BTreeSet::from_iter(db.list_domains()?.into_iter().map(|row| row.host));
        hosts.extend(base_host.clone());
        let removed = (db.list_order_hosts()?.into_iter())
            .filter(|(host, is_failing)| !hosts.remove(host) || *is_failing && has_file(host))
            .map(|(host, _)| host)
            .collect();
        let now = now_ms();
        let added = (hosts.into_iter())
            .filter(|host| policy::is_eligible_host(host) && !has_file(host))
            .map(|host| {
                // The base URL's host is ordered first.
                let due_at = now - Millis::from(base_host.as_ref() == Some(&host));
                (host, due_at)
            })
            .collect();
        Ok(HostChanges { added, removed })
    }

    /// Selects the due orders that fit the node's free threads and the account's rate limit.
    fn plan_orders(&self, db: &mut DbConnection, filter: DueOrderFilter) -> store::Result<Plan> {
        let due_orders = db.list_due_orders(filter, MAX_CONCURRENT_ACME_ORDERS)?;
        let account = db.get_acme_account(filter.directory)?;
        let running_orders = self.running_orders.lock().clone();
        let max_order_count = match account.credentials {
            Some(_) => MAX_CONCURRENT_ACME_ORDERS - running_orders.len(),
            None => usize::from(running_orders.is_empty() && !db.has_claimed_order(filter.now)?),
        };
        let mut retry_count = (running_orders.iter())
            .filter(|claim| claim.is_retry())
            .count();
        let mut plan = Plan {
            hosts: Vec::new(),
            has_due_orders: !due_orders.is_empty(),
            bucket: OrderBucket {
                full_at: account.bucket_full_at,
            },
        };
        for order in due_orders {
            // After a database outage, the claim of a running order may have expired.
            if running_orders.iter().any(|claim| claim.host == order.host) {
                continue;
            }
            retry_count += usize::from(order.is_retry);
            if plan.hosts.len() == max_order_count
                || order.is_retry && retry_count > MAX_CONCURRENT_ACME_ORDERS / 2
                || !plan.bucket.try_acquire(filter.now, order.is_retry)
            {
                break;
            }
            plan.hosts.push(order.host);
        }
        Ok(plan)
    }

    fn claim_orders(
        &self,
        db: &mut DbConnection,
        filter: DueOrderFilter,
    ) -> store::Result<Vec<OrderClaim>> {
        db.lock_acme_account(filter.directory)?;
        let plan = self.plan_orders(db, filter)?;
        db.set_acme_bucket(filter.directory, plan.bucket.full_at)?;
        let mut claims = Vec::new();
        for host in &plan.hosts {
            let claim_id = store::generate_random_id();
            claims.extend(db.claim_order(filter, host, claim_id, now_ms() + CLAIM_TTL_MS)?);
        }
        Ok(claims)
    }

    fn spawn_order(&self, claim: OrderClaim) {
        let (context, running_orders) = (self.context.clone(), self.running_orders.clone());
        let thread_claim = claim.clone();
        // Held across the spawn, so that the thread cannot remove its entry before it is added.
        let mut running_claims = self.running_orders.lock();
        let spawn_result = runtime::try_spawn(threads::ACME_ORDER, move || {
            run_order(&context, &thread_claim);
            (running_orders.lock()).retain(|claim| claim.id != thread_claim.id);
            context.registry.wake_scheduler();
        });
        match spawn_result {
            Ok(()) => running_claims.push(claim),
            Err(error) => tracing::warn!(%error, "cannot start the thread of a certificate order"),
        }
    }
}

struct HostChanges {
    /// Each host with the time of its first order.
    added: Vec<(String, Millis)>,
    removed: Vec<String>,
}

struct Plan {
    hosts: Vec<String>,
    has_due_orders: bool,
    /// The state after `hosts` have taken their tokens.
    bucket: OrderBucket,
}
