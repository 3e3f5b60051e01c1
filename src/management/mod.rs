//! Infrastructure shared by the API and the dashboard: the worker pools that run all blocking work,
//! request timeouts, body size limits, and the HTTP status of each error.
//!
//! Authenticated requests, anonymous requests, searches and metrics use separate pools, so that
//! none delays another. Within a pool, owners are served round-robin, and one that exceeds its share
//! receives 429.

pub mod api;
pub mod dashboard;
mod form;
mod router;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::auth::{
    AuthError, JwtValidator, KeyRegistry, OidcClient, OidcConfig, Principal, get_client_network,
};
use crate::metrics::latency::LatencyTracker;
use crate::model::Owner;
use crate::resolver::Resolver;
use crate::runtime::{FairPool, threads};
use crate::server::message::Problem;
use crate::service::{Error, SharedServices};
use crate::store;

/// Including the time that a request is queued in the kernel, a 503 is sent within 2 s.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(1_800);
/// Probing a link's targets takes at most 10 s.
const PROBE_REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// A sign-in sends up to six requests to the identity provider, each with a timeout of 5 s.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(32);
/// Sufficient for a search of about ten million links.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(12);
/// A search that was queued for longer would probably time out. Since queues are served round-robin,
/// such a delay is normally caused by the owner's other searches.
const MAX_SEARCH_QUEUE_TIME: Duration = Duration::from_secs(6);
/// Each statement of a bulk request has its own timeout, so an outage fails the request much
/// sooner.
const BULK_REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

/// Sufficient for the longest URL, even with every character escaped.
const MAX_ANONYMOUS_BODY_BYTES: usize = 256 << 10;
const MAX_BODY_BYTES: usize = 8 << 20;

/// State shared by the API and the dashboard. They respond with 503 until `services` is set.
pub struct AppState {
    pub keys: Arc<KeyRegistry>,
    /// `None` without an identity provider.
    pub jwt_validator: Option<Arc<JwtValidator>>,
    /// `None` without single sign-on.
    pub oidc_client: Option<OidcClient>,
    pub is_public: bool,
    pub cors_policy: api::CorsPolicy,
    /// Whether this node serves management routes in addition to monitoring.
    pub manages_links: bool,
    /// Whether creates and edits wait for a reachability probe of their targets.
    pub checks_targets: bool,
    pub services: SharedServices,
    pub resolver: Resolver,
    pub latency: Arc<LatencyTracker>,
    /// Renders the metrics in the Prometheus text format.
    pub render_metrics: Box<dyn Fn() -> String + Send + Sync>,
}

impl AppState {
    fn get_oidc_config(&self) -> Option<&OidcConfig> {
        self.oidc_client.as_ref().map(|client| &client.config)
    }
}

/// Selects the worker pool and the timeout of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PoolKind {
    /// Runs a few SQL statements.
    General,
    /// Uses group commit with other creates.
    Create,
    /// Runs a few SQL statements, which may change a link's targets.
    Edit,
    /// Reads one page of results, which may scan every link.
    Search,
    /// Processes many links.
    Bulk,
    /// Waits for the identity provider.
    SignIn,
    /// Needs no database, and is served in every role.
    Monitoring,
}

/// Identifies a request's queue within a worker pool.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum QueueKey {
    Owner(Owner),
    /// An unauthenticated client's IPv4 address or IPv6 /64.
    Address(IpAddr),
}

impl QueueKey {
    pub fn new(principal: &Principal, client_ip: IpAddr) -> Self {
        match principal.is_anonymous() {
            true => Self::Address(get_client_network(client_ip)),
            false => Self::Owner(principal.owner.clone()),
        }
    }
}

/// The error for a request whose [`QueueKey`] exceeds its share of a worker pool.
pub struct TooManyRequests;

impl From<TooManyRequests> for Problem {
    fn from(_: TooManyRequests) -> Self {
        Self::new(429, None, "too many concurrent requests; try again")
    }
}

type Job = Box<dyn FnOnce(Result<&AppState, TooManyRequests>) + Send>;
type JobPool = FairPool<QueueKey, Job>;

pub struct WorkerPools {
    pub state: Arc<AppState>,
    authenticated_pool: JobPool,
    anonymous_pool: JobPool,
    bulk_pool: JobPool,
    search_pool: JobPool,
    monitoring_pool: JobPool,
    /// Present with single sign-on.
    sign_in_pool: Option<JobPool>,
    /// Present if reachability checks are enabled: one pool for authenticated requests and one for
    /// anonymous requests.
    probe_pools: Option<[JobPool; 2]>,
}

impl WorkerPools {
    pub fn start(state: Arc<AppState>) -> Self {
        let start_pool = |config| {
            let state = Arc::clone(&state);
            FairPool::start(config, move |jobs: Vec<Job>| {
                jobs.into_iter().for_each(|job| job(Ok(&state)));
            })
        };
        Self {
            authenticated_pool: start_pool(threads::AUTHENTICATED_POOL),
            anonymous_pool: start_pool(threads::ANONYMOUS_POOL),
            bulk_pool: start_pool(threads::BULK_POOL),
            search_pool: start_pool(threads::SEARCH_POOL),
            monitoring_pool: start_pool(threads::MONITORING_POOL),
            sign_in_pool: (state.oidc_client.as_ref()).map(|_| start_pool(threads::SIGN_IN_POOL)),
            probe_pools: state
                .checks_targets
                .then(|| [threads::PROBE_POOL; 2].map(start_pool)),
            state,
        }
    }

    pub fn get_timeout(&self, pool_kind: PoolKind) -> Duration {
        match pool_kind {
            PoolKind::Create | PoolKind::Edit if self.state.checks_targets => PROBE_REQUEST_TIMEOUT,
            PoolKind::Bulk => BULK_REQUEST_TIMEOUT,
            PoolKind::Search => SEARCH_TIMEOUT,
            PoolKind::SignIn => SIGN_IN_TIMEOUT,
            _ => REQUEST_TIMEOUT,
        }
    }

    /// Never blocks. `job` is called with an error if `queue_key` exceeds its share. If the queue
    /// is full, `job` is dropped, which responds with 503. A bulk or search job that was queued
    /// while the database stalled is also dropped; otherwise each would wait for its own timeout in
    /// sequence.
    pub fn try_submit(
        &self,
        pool_kind: PoolKind,
        queue_key: QueueKey,
        job: impl FnOnce(Result<&AppState, TooManyRequests>) + Send + 'static,
    ) {
        let is_anonymous = matches!(queue_key, QueueKey::Address(_));
        let pool = match pool_kind {
            PoolKind::Monitoring => &self.monitoring_pool,
            PoolKind::SignIn => self.sign_in_pool.as_ref().unwrap_or(&self.anonymous_pool),
            PoolKind::Create | PoolKind::Edit if let Some(pools) = &self.probe_pools => {
                &pools[usize::from(is_anonymous)]
            }
            _ if is_anonymous => &self.anonymous_pool,
            PoolKind::Create | PoolKind::Edit | PoolKind::General => &self.authenticated_pool,
            PoolKind::Search => &self.search_pool,
            PoolKind::Bulk => &self.bulk_pool,
        };
        let queued_at = matches!(pool_kind, PoolKind::Bulk | PoolKind::Search).then(Instant::now);
        let job: Job = Box::new(move |admission| {
            let (Ok(state), Some(queued_at)) = (&admission, queued_at) else {
                return job(admission);
            };
            let store = &state.resolver.tiers().store;
            if state.services.get().is_some() && store.has_stalled_since(queued_at) {
                return;
            }
            match pool_kind == PoolKind::Search && queued_at.elapsed() > MAX_SEARCH_QUEUE_TIME {
                true => job(Err(TooManyRequests)),
                false => job(admission),
            }
        });
        for rejected_job in pool.try_submit([(queue_key, job)]) {
            rejected_job(Err(TooManyRequests));
        }
    }
}

/// The limit is lower for unauthenticated clients, so that they cannot make the node buffer a large
/// body.
pub fn get_max_body_bytes(principal: &Principal) -> usize {
    match principal.is_anonymous() {
        true => MAX_ANONYMOUS_BODY_BYTES,
        false => MAX_BODY_BYTES,
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, field) = match &error {
            Error::Invalid { field, .. } => (400, Some(&**field)),
            Error::ApiKeyRequired { field } => (401, Some(*field)),
            Error::RoleRequired(_) | Error::QuotaExceeded => (403, None),
            Error::DomainRestricted(_) => (403, Some("domain")),
            Error::Denied(AuthError::Starting) => (503, None),
            Error::Denied(_) => (403, None),
            Error::NotFound | Error::ResourceNotFound(_) => (404, None),
            Error::Conflict(_) => (409, None),
            Error::PreconditionFailed(_) => (412, None),
            Error::AliasTaken => (409, Some("alias")),
            Error::BatchExceedsRateLimit(_) => (413, Some("urls")),
            Error::IdempotencyKeyReused => (422, Some("Idempotency-Key")),
            Error::RateLimited(_) => (429, None),
            Error::NoFreeCode => (503, None),
            // The database's error text is only for the operator: it can contain host and user
            // names.
            Error::Store(store::Error::Unavailable(_) | store::Error::Unusable(_)) => {
                return Self::new(503, None, "the database is unavailable; try again");
            }
            Error::Store(cause) => {
                tracing::error!("an API call failed: {cause}");
                return Self::new(
                    500,
                    None,
                    "the database rejected the request; see the server log",
                );
            }
        };
        Self::new(status, field, &error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anonymous_clients_of_one_ipv6_network_share_a_queue() {
        let build_key =
            |address: &str| QueueKey::new(&Principal::ANONYMOUS, address.parse().unwrap());
        assert!(build_key("2001:db8::1") == build_key("2001:db8::2"));
        assert!(build_key("2001:db8::1") != build_key("2001:db8:0:1::1"));
        assert!(build_key("::ffff:192.0.2.1") != build_key("::ffff:192.0.2.2"));
    }
}
