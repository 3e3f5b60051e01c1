//! Renders `/metrics`. Components that keep their own counters are sampled at scrape time.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use crate::acme::{CertificateRegistry, update_certificate_metrics};
use crate::metrics::latency::LatencyTracker;
use crate::resolver::{Resolver, StorageTiers};
use crate::server::ServerStats;
use crate::server::tls::CertificateTable;

pub(super) struct MetricsExporter {
    registry: Registry,
    resolver: Resolver,
    server_stats: Arc<ServerStats>,
    certificate_table: Option<Arc<CertificateTable>>,
    certificates: Option<Arc<CertificateRegistry>>,
}

impl MetricsExporter {
    pub fn new(
        resolver: Resolver,
        latency: &Arc<LatencyTracker>,
        server_stats: Arc<ServerStats>,
        certificate_table: Option<Arc<CertificateTable>>,
        certificates: Option<Arc<CertificateRegistry>>,
    ) -> Self {
        let mut registry = Registry::with_prefix("carom");
        let build_info = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
        registry.register("build", "The version of this node", build_info);
        latency.register_metrics(&mut registry);
        resolver.tiers().metrics.register(&mut registry);
        Self {
            registry,
            resolver,
            server_stats,
            certificate_table,
            certificates,
        }
    }

    pub fn render_metrics(&self) -> String {
        let StorageTiers {
            cache,
            follower,
            redis,
            store,
            metrics,
            ..
        } = self.resolver.tiers();
        let set_counter =
            |counter: &Counter, value| counter.inner().store(value, Ordering::Relaxed);
        let stats = &self.server_stats;
        metrics
            .open_connections
            .set(stats.open_connections() as i64);
        set_counter(&metrics.connections_accepted, stats.accepted_count());
        set_counter(&metrics.connections_evicted, stats.evicted_count());
        set_counter(&metrics.access_log_dropped, stats.access_log_dropped());
        if let Some(table) = &self.certificate_table {
            update_certificate_metrics(metrics, table, self.certificates.as_deref());
        }
        let usage = cache.get_usage();
        metrics.cache_links.set(usage.link_count as i64);
        metrics.cache_absent.set(usage.negative_count as i64);
        metrics.cache_bytes.set(usage.used_bytes as i64);
        metrics
            .cache_capacity_bytes
            .set(usage.capacity_bytes as i64);
        set_counter(&metrics.cache_evictions, usage.eviction_count);
        metrics
            .redis_up
            .set(redis.as_ref().is_none_or(|redis| redis.is_healthy()).into());
        set_counter(
            &metrics.redis_errors,
            redis.as_ref().map_or(0, |redis| redis.error_count()),
        );
        metrics
            .database_up
            .set((store.is_up() && follower.has_started() && store.check_disk()).into());
        if follower.has_started() {
            metrics
                .change_log_age_seconds
                .set(follower.get_log_age().as_secs_f64());
        }

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string cannot fail");
        text
    }
}
