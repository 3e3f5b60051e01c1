//! Components shared by a node and a CLI command: the store, and the subscribers to its change log.

use std::sync::Arc;

use ipnet::IpNet;

use crate::auth::{ApiKey, KeyRegistry};
use crate::change_log::{LogEvent, LogFollower, Subscriber};
use crate::codes::{IdAllocator, IdPool};
use crate::metrics::Metrics;
use crate::model::Schemes;
use crate::resolver::domain_registry::DomainRegistry;
use crate::safety::{FilterLists, UrlFilter};
use crate::store::{self, Change, DbConnection, QueryTimeout, Store};
use crate::webhooks::Webhooks;

/// The operator's policy for new links, applied by both nodes and commands.
#[derive(Clone, Default)]
pub struct LinkPolicy {
    pub schemes: Schemes,
    pub blocklists: Arc<FilterLists>,
    /// `Some` enables reachability checks, and lists the networks that they may contact in addition
    /// to public ones.
    pub probe_networks: Option<Vec<IpNet>>,
}

/// Clones share all components.
#[derive(Clone)]
pub struct CoreComponents {
    pub store: Arc<Store>,
    pub follower: Arc<LogFollower>,
    pub api_keys: Arc<KeyRegistry>,
    pub domains: Arc<DomainRegistry>,
    pub url_filter: Arc<UrlFilter>,
    pub webhooks: Arc<Webhooks>,
    pub metrics: Metrics,
    id_pool: Arc<IdPool>,
}

impl CoreComponents {
    /// `cache` is notified of each change before the other subscribers, and `certificates` after.
    pub fn new(
        store: Arc<Store>,
        api_key: Option<&ApiKey>,
        policy: &LinkPolicy,
        cache: Option<Arc<dyn Subscriber>>,
        certificates: Option<Arc<dyn Subscriber>>,
    ) -> Self {
        let metrics = Metrics::default();
        let api_keys = Arc::new(KeyRegistry::new(Arc::clone(&store), api_key));
        let domains = Arc::new(DomainRegistry::new(Arc::clone(&store), cache.is_some()));
        let webhooks = Arc::new(Webhooks::new(Arc::clone(&store)));
        let url_filter = Arc::new(UrlFilter::new(
            Arc::clone(&store),
            Arc::clone(&policy.blocklists),
        ));
        let id_pool = Arc::new(IdPool::default());
        let other_subscribers = [
            api_keys.clone() as _,
            domains.clone() as _,
            url_filter.clone() as _,
            webhooks.clone() as _,
            id_pool.clone() as _,
        ];
        let subscribers = cache
            .into_iter()
            .chain(other_subscribers)
            .chain(certificates)
            .collect();
        let follower = Arc::new(LogFollower::new(
            Arc::clone(&store),
            metrics.clone(),
            subscribers,
        ));
        Self {
            store,
            follower,
            api_keys,
            webhooks,
            domains,
            url_filter,
            metrics,
            id_pool,
        }
    }

    /// Runs read-only statements for a request that is waiting. `operation` may be retried.
    pub(super) fn read<T>(
        &self,
        operation: impl FnMut(&mut DbConnection) -> store::Result<T>,
    ) -> store::Result<T> {
        self.store.read(QueryTimeout::Interactive, operation)
    }

    /// Starts the thread that refills the id pool. Call it once the follower has caught up.
    pub fn start_id_allocator(&self) -> IdAllocator {
        let (store, follower) = (self.store.clone(), self.follower.clone());
        IdAllocator::start(self.id_pool.clone(), store, follower, self.metrics.clone())
    }
}

/// Implemented here, since `webhooks` and `change_log` are in the same layer and must not import
/// each other.
impl Subscriber for Webhooks {
    fn handle_event(&self, event: LogEvent) -> store::Result<()> {
        match event.affects_table(Change::Access) {
            true => self.reload_endpoints(),
            false => Ok(()),
        }
    }
}
