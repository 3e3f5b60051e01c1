//! Counters and latency histograms. A cache hit touches only its event loop's own recorder.

pub mod latency;

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

/// The origin of a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ResponseSource {
    /// A redirect served from this node's memory.
    Lru,
    /// A redirect served from Redis.
    Redis,
    /// A redirect served from the database.
    Database,
    /// An API request.
    Api,
    /// Everything else: health checks, the root page, malformed requests, and redirect requests
    /// without a lookup.
    Other,
}

macro_rules! metrics {
    ($($name:ident: $kind:ty = $help:literal,)*) => {
        /// All metrics except the latencies. Clones share their values.
        #[derive(Clone, Default)]
        pub struct Metrics {
            $(#[doc = $help] pub $name: $kind,)*
        }

        impl Metrics {
            pub fn register(&self, registry: &mut Registry) {
                $(registry.register(stringify!($name), $help, self.$name.clone());)*
            }
        }
    };
}

metrics! {
    open_connections: Gauge = "Client connections that are open",
    connections_accepted: Counter = "Client connections accepted",
    connections_evicted: Counter = "Connections closed because descriptors ran out",
    access_log_dropped: Counter = "Access log lines dropped because the log could not keep up",
    certificate_expiry_timestamp_seconds: Gauge = "The earliest expiry of a TLS certificate, or 0",
    certificates_expiring: Gauge = "TLS certificates with less than a sixth of their lifetime left",
    certificates_failing: Gauge = "Hosts whose last certificate order failed",
    cache_links: Gauge = "Links in this node's LRU",
    cache_absent: Gauge = "Unknown codes cached in this node's LRU",
    cache_bytes: Gauge = "Memory that the LRU uses",
    cache_capacity_bytes: Gauge = "Memory that the LRU may use",
    cache_evictions: Counter = "Entries evicted from the LRU to free capacity",
    cache_warm: Gauge = "1 once the warm-up has ended",
    redis_up: Gauge = "0 while a configured Redis is unavailable or rejects commands",
    redis_errors: Counter = "Calls to Redis that failed",
    redis_lookups: Counter = "Codes looked up in Redis",
    database_up: Gauge = "1 while the database is available and its disk accepts writes",
    database_lookups: Counter = "Codes looked up in the database for redirects",
    stale_records: Counter = "Records that were looked up again because their link had changed",
    key_filter_keys: Gauge = "Keys in the key filter, which omits block-generated codes",
    key_filter_bytes: Gauge = "Memory used by the key filter, or 0 until it is loaded",
    read_barriers: Counter = "Reads of the change log's head, each shared by requests for unknown paths",
    change_log_position: Gauge = "The last position of the change log that this node has applied",
    change_log_age_seconds: Gauge<f64, AtomicU64> = "Time since this node last read the change log",
    change_log_resets: Counter = "Times that the LRU was emptied for a new epoch or a gap in the log",
    links_created: Counter = "Links created through this node",
    create_commits: Counter = "Transactions that those creates shared",
    update_commits: Counter = "Transactions that edits and deletes of single links shared",
    code_collisions: Counter = "Generated codes that were taken, not counting the first try of a hash",
    codes_exhausted: Counter = "Creates that failed because ten codes in a row were taken",
    id_blocks: Counter = "Blocks of ids allocated",
    id_block_failures: Counter = "Failed attempts to allocate a block of ids",
    rate_limited: Counter = "Requests refused by the token bucket",
    blocklist_entries: Gauge = "Entries of the blocklists in force on this node",
    lists_stale: Gauge = "Blocklists and allowlists whose latest file was refused",
    links_flagged: Counter = "Links that this node blocked or found broken",
    abuse_reports: Counter = "Reports of abuse that visitors sent to this node",
    webhooks_delivered: Counter = "Messages from the outbox that their endpoint accepted",
    webhook_failures: Counter = "Failed attempts to deliver a message from the outbox",
    webhooks_dropped: Counter = "Messages discarded because they expired or exceeded the backlog",
    clicks_spooled: Counter = "Clicks written to the spool",
    clicks_waiting: Gauge = "Clicks in the spool that the database does not have yet",
    statistics_dropped: Counter = "Rule hits and misses not counted because their queue was full",
    clicks_dropped: Counter = "Clicks lost because the spool could not store them",
    click_folds: Counter = "Times that this node aggregated batches into the totals",
    click_batches_quarantined: Counter = "Click batches that this node moved to the table click_quarantine",
    click_events_delivered: Counter = "Click events that the sink accepted",
    click_events_waiting: Gauge = "Click events in the spool that the sink does not have yet",
    click_events_dropped: Counter = "Click events lost because their spool could not store them",
    click_event_failures: Counter = "Failed attempts to deliver click events",
    click_event_spool_bytes: Gauge = "Bytes used by spooled click events",
    spool_bytes: Gauge = "Bytes used by spooled clicks",
    spool_capacity_bytes: Gauge = "Maximum bytes for spooled clicks",
    spool_errors: Counter = "Failed writes to the spool's directory, and damaged files found in it",
}
