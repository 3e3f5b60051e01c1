//! All components of a node except its listeners and event loops.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::bootstrap::build_services_from_installation;
use super::first_start::FirstStart;
use super::metrics_exporter::MetricsExporter;
use super::router::Router;
use super::{Error, NodeConfig, Role};
use crate::acme::{self, CertificateRegistry};
use crate::auth::{JwtValidator, OidcClient, RateLimiter};
use crate::cache::Cache;
use crate::clicks::{
    self, ClickBuffer, ClickPipeline, ClickReceiver, ClickSender, Retention, SpoolConfig,
};
use crate::codes::{CodeAllocator, CodeGenerator, acquire_node_id};
use crate::management::api::{Api, CorsPolicy};
use crate::management::dashboard::Dashboard;
use crate::management::{AppState, WorkerPools};
use crate::metrics::latency::LatencyTracker;
use crate::model::{BaseUrl, Millis, now_ms};
use crate::redirect::{AccessChecker, PreviewHandler, RedirectHandler};
use crate::redis_client::RedisClient;
use crate::resolver::{self, CacheInvalidator, Resolver, StorageTiers};
use crate::runtime::{self, threads};
use crate::server::{self, ServerCapacity, ServerStats};
use crate::service::moderation::sweep;
use crate::service::statistics::StatisticsPipeline;
use crate::service::{CoreComponents, Services};
use crate::store::{self, DatabaseLocation, Installation, QueryTimeout, Store};
use crate::webhooks::{self, Dispatcher};

/// The change log is retained for twice the Redis record TTL and at least this long, so that a node
/// that was disconnected can catch up without clearing its LRU.
const MIN_LOG_RETENTION: Duration = Duration::from_secs(3600);
const IDEMPOTENCY_KEY_RETENTION: Duration = Duration::from_secs(24 * 3600);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(3600);
const WARMUP_RETRY_DELAY: Duration = Duration::from_secs(5);

// The other half is for stores, files, and reachability checks, which can use about 300
// descriptors.
const _: () = assert!(webhooks::MAX_CONNECTIONS <= server::RESERVED_DESCRIPTORS / 2);

pub struct NodeComponents {
    config: NodeConfig,
    resolver: Resolver,
    core: CoreComponents,
    access_checker: AccessChecker,
    preview_handler: PreviewHandler,
    app_state: Arc<AppState>,
    api: Api,
    dashboard: Option<Dashboard>,
    first_start: FirstStart,
    /// `None` without ACME.
    certificates: Option<Arc<CertificateRegistry>>,
    click_sender: ClickSender,
    /// `Some` until the first database connection, which moves it into `clicks`.
    click_receiver: Option<ClickReceiver>,
    clicks: Option<ClickPipeline>,
    statistics: StatisticsPipeline,
    has_node_id_lease: bool,
    pub(super) server_stats: Arc<ServerStats>,
    pub(super) is_ready: Arc<AtomicBool>,
}

impl NodeComponents {
    /// Does not connect to the database.
    pub fn build(config: NodeConfig) -> Result<Self, Error> {
        assert!(
            !runtime::is_shutting_down(),
            "the shutdown signal is per process, and another node has already sent it"
        );
        let create_result = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&config.data_dir);
        // With Postgres the directory contains only the click spool, which works without it and
        // logs that.
        if let DatabaseLocation::Sqlite(_) = config.database {
            create_result.map_err(Error::wrap_io(format!(
                "create {}",
                config.data_dir.display()
            )))?;
        }
        let cache = Arc::new(Cache::new(config.cache_bytes));
        let store = Arc::new(Store::new(config.database.clone()));
        let invalidator = Arc::new(CacheInvalidator::new(
            Arc::clone(&cache),
            Arc::clone(&store),
        ));
        let certificates = (config.tls.as_ref())
            .filter(|_| config.acme.is_some())
            .map(|tls| {
                Arc::new(CertificateRegistry::new(
                    store.clone(),
                    tls.certificates.clone(),
                ))
            });
        let core = CoreComponents::new(
            store,
            config.api_key.as_ref(),
            &config.policy,
            Some(invalidator.clone()),
            certificates.clone().map(|registry| registry as _),
        );
        Arc::clone(&config.policy.blocklists)
            .start_watching(&config.data_dir, core.metrics.clone());
        let resolver = Resolver::start(StorageTiers {
            store: Arc::clone(&core.store),
            follower: Arc::clone(&core.follower),
            redis: config.redis.clone().map(open_redis).transpose()?,
            ttls: config.ttls,
            metrics: core.metrics.clone(),
            cache,
            invalidator,
        });
        let latency = LatencyTracker::new();
        let server_stats = ServerStats::new(config.server.loop_count, ServerCapacity::default());
        let exporter = MetricsExporter::new(
            resolver.clone(),
            &latency,
            Arc::clone(&server_stats),
            config.tls.as_ref().map(|tls| Arc::clone(&tls.certificates)),
            certificates.clone(),
        );
        let app_state = Arc::new(AppState {
            jwt_validator: config
                .identity_provider
                .clone()
                .filter(|_| config.role == Role::All)
                .map(JwtValidator::start),
            oidc_client: config
                .oidc
                .clone()
                .filter(|_| config.role == Role::All)
                .map(OidcClient::new),
            is_public: config.is_public,
            cors_policy: CorsPolicy::new(&config.cors_origins),
            manages_links: config.role == Role::All,
            checks_targets: config.policy.probe_networks.is_some(),
            services: Arc::default(),
            resolver: resolver.clone(),
            render_metrics: Box::new(move || exporter.render_metrics()),
            keys: Arc::clone(&core.api_keys),
            latency,
        });
        let (click_sender, click_receiver) =
            clicks::channel(core.metrics.clone(), config.click_event_sink.clone());
        let worker_pools = Arc::new(WorkerPools::start(Arc::clone(&app_state)));
        Ok(Self {
            access_checker: AccessChecker::start(&resolver, &click_sender, &app_state.services),
            preview_handler: PreviewHandler::start(&app_state.services),
            api: Api::start(Arc::clone(&worker_pools)),
            dashboard: app_state
                .manages_links
                .then(|| Dashboard::start(worker_pools)),
            first_start: FirstStart::new(&config),
            certificates,
            click_receiver: Some(click_receiver),
            clicks: None,
            statistics: StatisticsPipeline::start(&core),
            has_node_id_lease: false,
            is_ready: Arc::default(),
            config,
            resolver,
            core,
            app_state,
            click_sender,
            server_stats,
        })
    }

    /// Creates the request handler for one event loop.
    pub fn create_router(&self) -> Router {
        Router::new(
            RedirectHandler::new(
                self.resolver.clone(),
                Arc::clone(&self.core.domains),
                ClickBuffer::new(self.click_sender.clone()),
                self.access_checker.clone(),
                self.preview_handler.clone(),
                Arc::clone(&self.config.country_resolver),
                Arc::clone(&self.core.url_filter),
                self.config.map_cache_ttl,
                self.statistics.create_buffer(),
            ),
            self.api.clone(),
            self.dashboard.clone(),
            self.app_state.latency.create_recorder(),
            Arc::clone(&self.is_ready),
            self.config.admin_listen_address.is_some(),
        )
        .with_challenges(self.certificates.clone())
    }

    pub fn resolver(&self) -> &Resolver {
        &self.resolver
    }

    /// Starts the components that need the database, and marks the node ready. Returns false if the
    /// database is still unavailable.
    pub fn try_connect(&mut self) -> Result<bool, Error> {
        let (installation, base_url) = match self.prepare_database() {
            Err(Error::Store(store::Error::Unavailable(_))) => return Ok(false),
            result => result?,
        };
        let StorageTiers {
            store,
            follower,
            invalidator,
            ttls,
            redis,
            metrics,
            ..
        } = self.resolver.tiers();
        follower.start_polling(MIN_LOG_RETENTION.max(2 * ttls.record));
        invalidator.key_filter.spawn_loader(metrics.clone());
        self.core.domains.spawn_map_loader();
        let spool_config = self.build_spool_config(&installation);
        let retention = Retention {
            period: self.config.analytics_retention,
            is_enforced: self.config.role == Role::All,
        };
        self.clicks = self.click_receiver.take().map(|click_receiver| {
            ClickPipeline::start(click_receiver, &spool_config, retention, store)
        });
        let limiter = RateLimiter::new(
            self.config.rate_limit,
            redis.clone(),
            &installation.secret,
            metrics.clone(),
        );
        let (core, policy, resolver) =
            (&self.core, &self.config.policy, Some(self.resolver.clone()));
        let services = match base_url {
            Some(base_url) => {
                let (strategy, node_id) = (self.config.code_strategy, self.config.node_id);
                let generator = CodeGenerator::new(strategy, node_id, Arc::clone(store));
                let codes = CodeAllocator::new(core.start_id_allocator(), generator);
                Services::new(core, policy, base_url, codes, limiter, resolver)
            }
            // Used only for abuse reports and password attempts: the API is disabled in this role.
            None => {
                build_services_from_installation(core, &installation, policy, limiter, resolver)?
            }
        };
        let services = self.app_state.services.get_or_init(|| services);
        if let Some(tls) = &self.config.tls {
            (tls.certificates).set_default_host(services.targets.base_url().host());
        }
        if let Some((config, registry)) = self.config.acme.clone().zip(self.certificates.clone()) {
            acme::start_scheduler(config, Arc::clone(store), registry);
        }
        if self.config.role == Role::All {
            sweep::start_sweepers(&services.moderation, self.config.sweeps);
            spawn_idempotency_cleanup(Arc::clone(store));
            services.statistics.spawn_pruner();
            services.audit.spawn_cleanup(self.config.audit_retention);
            let (webhooks, backlog) =
                (Arc::clone(&self.core.webhooks), self.config.webhook_backlog);
            Dispatcher::start(webhooks, metrics.clone(), backlog);
        }
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname");
        let host = host.unwrap_or_else(|_| self.config.listen_address.ip().to_string());
        let node_name = format!("{}:{}", host.trim(), self.config.listen_address.port());
        self.core
            .webhooks
            .start_alert_monitor(metrics.clone(), node_name);
        self.is_ready.store(true, Ordering::Relaxed);
        Ok(true)
    }

    /// Prints the startup message, and warms the cache in the background.
    pub(super) fn start_warmup(&self) {
        if self.config.role == Role::All {
            self.first_start.print_startup_message();
        }
        let (resolver, is_warmup_enabled) = (self.resolver.clone(), self.config.is_warmup_enabled);
        runtime::spawn_named(threads::CACHE_WARMUP, move || {
            let tiers = resolver.tiers();
            let find_most_clicked = |count| clicks::find_most_clicked(&tiers.store, count);
            while is_warmup_enabled
                && let Err(error) = resolver::warm_cache(tiers, find_most_clicked)
            {
                tracing::debug!("retrying the cache warm-up: {error}");
                if runtime::wait_for_shutdown(WARMUP_RETRY_DELAY) {
                    return;
                }
            }
            tiers.metrics.cache_warm.set(1);
        });
    }

    /// Stops the process's background threads, which write the last clicks. Call it after every
    /// handler has been dropped.
    pub fn stop(self) {
        runtime::stop_threads();
        if let Some(clicks) = self.clicks {
            clicks.sync_spool();
            if let Err(error) = self.resolver.tiers().store.checkpoint_wal() {
                tracing::warn!("cannot checkpoint the write-ahead log: {error}");
            }
        }
        tracing::info!(latency = %self.app_state.latency.build_report(), "stopped");
    }

    /// The fallible startup steps, all idempotent.
    fn prepare_database(&mut self) -> Result<(Installation, Option<BaseUrl>), Error> {
        let StorageTiers {
            store, follower, ..
        } = self.resolver.tiers();
        store.migrate()?;
        let installation = store.read(QueryTimeout::Interactive, |db| db.get_installation())?;
        let mut base_url = None;
        if self.config.role == Role::All {
            if let Some(id) = self.config.node_id
                && !self.has_node_id_lease
            {
                self.has_node_id_lease = acquire_node_id(Arc::clone(store), id)?;
                if !self.has_node_id_lease {
                    return Err(Error::NodeIdInUse(id));
                }
            }
            base_url = Some(self.resolve_base_url(store, &installation)?);
            let code_strategy = self.config.code_strategy as i64;
            if installation.code_strategy != code_strategy {
                store.write(QueryTimeout::Interactive, |db| {
                    db.set_code_strategy(code_strategy)
                })?;
            }
            self.first_start.create_first_key(&self.app_state.keys)?;
        }
        // If a restore has lost a link whose clicks are spooled, the follower starts a new epoch, so
        // that no new link gets its id and its clicks.
        if let Some(link_id) = clicks::find_max_spooled_id(&self.build_spool_config(&installation))
        {
            follower.record_seen_id(link_id + 1);
        }
        follower.catch_up()?;
        Ok((installation, base_url))
    }

    fn build_spool_config(&self, installation: &Installation) -> SpoolConfig {
        SpoolConfig {
            directory: self.config.data_dir.join("spool"),
            capacity_bytes: self.config.spool_bytes,
            installation_id: installation.id,
        }
    }

    /// Returns `--base-url`, or else one that was configured earlier and stored, or else
    /// `--default-base-url`, or else the listener's address.
    fn resolve_base_url(
        &self,
        store: &Store,
        installation: &Installation,
    ) -> Result<BaseUrl, Error> {
        let stored_url = installation.base_url.as_deref();
        let configured_url = (self.config.base_url.clone()).or_else(|| {
            stored_url
                .filter(|_| installation.is_base_url_explicit)?
                .parse()
                .ok()
        });
        let is_configured = configured_url.is_some();
        let (scheme, listen_address) = match &self.config.tls {
            Some(tls) => ("https", tls.listen_address),
            None => ("http", self.config.listen_address),
        };
        let derive_listener_url = || {
            format!("{scheme}://{listen_address}")
                .parse()
                .ok()
                .filter(|_| !listen_address.ip().is_unspecified())
        };
        let base_url = configured_url
            .or_else(|| self.config.default_base_url.clone())
            .or_else(derive_listener_url)
            .ok_or(Error::NoBaseUrl)?;
        if (stored_url, installation.is_base_url_explicit)
            != (Some(base_url.as_str()), is_configured)
        {
            let domains = store.read(QueryTimeout::Interactive, |db| db.list_domains())?;
            if domains
                .iter()
                .any(|domain| domain.host == base_url.host() && !domain.is_default)
            {
                return Err(Error::BaseUrlConflict(base_url.host().to_owned()));
            }
            store.write(QueryTimeout::Interactive, |db| {
                db.set_base_url(base_url.as_str(), is_configured)
            })?;
        }
        Ok(base_url)
    }
}

fn spawn_idempotency_cleanup(store: Arc<Store>) {
    runtime::spawn_periodic(threads::IDEMPOTENCY_CLEANUP, CLEANUP_INTERVAL, move || {
        let cutoff_ms = now_ms() - IDEMPOTENCY_KEY_RETENTION.as_millis() as Millis;
        // After a failure, the next run deletes the keys.
        drop(store.write(QueryTimeout::Maintenance, |db| {
            db.delete_expired_idempotency_keys(cutoff_ms)
        }));
    });
}

/// An unavailable Redis does not prevent startup, but a permanent error such as rejected
/// credentials does.
fn open_redis(config: crate::redis_client::RedisConfig) -> Result<Arc<RedisClient>, Error> {
    let redis = RedisClient::new(config)?;
    match redis.check_connection() {
        Err(error) if error.is_permanent() => Err(error.into()),
        _ => Ok(Arc::new(redis)),
    }
}
