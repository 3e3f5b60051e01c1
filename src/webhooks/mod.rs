//! Delivers events to the operator's endpoints, according to the Standard Webhooks specification.
//!
//! An event is inserted into the outbox in the transaction that causes it, so both commit
//! atomically. Every node caches the endpoints in memory, so an event without subscribers costs
//! nothing.
//!
//! ```text
//! emit_events ─▶ outbox ─▶ dispatcher (per node) ─▶ delivery worker (per endpoint) ─▶ senders
//! metrics ─▶ alerts ─▶ directly to the endpoint, and to the outbox only if that fails
//! ```

mod alerts;
mod delivery_worker;
mod dispatcher;
mod endpoints;
mod event;
mod sender;

use std::sync::Arc;

use parking_lot::RwLock;
use serde::Serialize;

pub use self::dispatcher::Dispatcher;
pub use self::endpoints::{EndpointView, Error, NewEndpoint, Trial};
pub use self::event::Topic;
use crate::model::Owner;
use crate::store::{self, DbConnection, Endpoint, QueryTimeout, Store};

/// The maximum number of concurrent delivery connections per node.
pub const MAX_CONNECTIONS: usize = endpoints::MAX_ENDPOINTS * sender::MAX_ENDPOINT_CONNECTIONS;

pub struct Webhooks {
    store: Arc<Store>,
    /// The enabled endpoints.
    endpoints: RwLock<Arc<[Endpoint]>>,
}

impl Webhooks {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            endpoints: RwLock::default(),
        }
    }

    /// Inserts `events` into the outbox in the transaction of `db`. Each event is its owner and its
    /// `data` payload. If no endpoint subscribes to `topic`, `events` is not iterated.
    pub fn emit_events<'a>(
        &self,
        db: &mut DbConnection,
        topic: Topic,
        events: impl IntoIterator<Item = (&'a Owner, impl Serialize)>,
    ) -> store::Result<()> {
        let endpoints = self.endpoints();
        let subscribers: Vec<_> = endpoints
            .iter()
            .filter(|endpoint| is_subscribed(endpoint, topic))
            .collect();
        if subscribers.is_empty() {
            return Ok(());
        }
        let (mut unshared, mut shared) = (Vec::new(), Vec::new());
        for (owner, data) in events {
            let mut recipients = subscribers
                .iter()
                .filter(|endpoint| accepts_owner(endpoint, owner));
            let Some(first_recipient) = recipients.next() else {
                continue;
            };
            let message = event::build_message(topic.name(), data);
            match recipients.next() {
                None => unshared.push((&*first_recipient.id, message)),
                Some(_) => shared.push((owner, message)),
            }
        }
        let rows = Vec::from_iter(unshared.iter().map(|(id, message)| (*id, message)));
        db.upsert_messages(&rows)?;
        // Grouped by endpoint, which is the order of the indexes.
        let deliveries = subscribers.iter().flat_map(|endpoint| {
            (shared.iter())
                .filter(|(owner, _)| accepts_owner(endpoint, owner))
                .map(|(_, message)| (&*endpoint.id, message))
        });
        let messages = Vec::from_iter(shared.iter().map(|(_, message)| message));
        db.insert_shared_messages(&messages, deliveries)
    }

    /// Whether any endpoint subscribes to `topic`.
    pub fn has_subscribers(&self, topic: Topic) -> bool {
        self.endpoints
            .read()
            .iter()
            .any(|endpoint| is_subscribed(endpoint, topic))
    }

    fn endpoints(&self) -> Arc<[Endpoint]> {
        Arc::clone(&self.endpoints.read())
    }

    pub fn reload_endpoints(&self) -> store::Result<()> {
        let endpoints = self
            .store
            .read(QueryTimeout::Interactive, |db| db.list_endpoints())?;
        *self.endpoints.write() = endpoints
            .into_iter()
            .filter(|endpoint| !endpoint.is_disabled)
            .collect();
        Ok(())
    }
}

fn is_subscribed(endpoint: &Endpoint, topic: Topic) -> bool {
    (endpoint.owner.is_none() || !event::is_admin_only(topic.name()))
        && (endpoint.events.is_empty() || endpoint.events.iter().any(|name| name == topic.name()))
}

fn accepts_owner(endpoint: &Endpoint, owner: &Owner) -> bool {
    (endpoint.owner.as_ref()).is_none_or(|endpoint_owner| endpoint_owner == owner)
}
