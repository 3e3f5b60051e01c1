//! The table of a node's worker pools, background threads and queue bounds.
//!
//! A name is also the operating system's thread name, which Linux truncates to 15 bytes.

use std::time::Duration;

use super::{FairPoolConfig, PoolConfig};

macro_rules! worker_pools {
    ($($(#[$doc:meta])* $pool:ident: $name:literal, $threads:literal threads,
        $submissions:literal queued_submissions, $jobs:literal batch_jobs;)*) => {$(
        $(#[$doc])*
        pub const $pool: PoolConfig = PoolConfig {
            name: $name,
            thread_count: $threads,
            max_queued_submissions: $submissions,
            target_batch_jobs: $jobs,
        };
    )*};
}

worker_pools! {
    // Redirects
    REDIS_LOOKUP_POOL:    "resolver",       2 threads, 4096 queued_submissions,  512 batch_jobs;
    DATABASE_LOOKUP_POOL: "db-resolver",    2 threads, 4096 queued_submissions,  512 batch_jobs;
    READ_BARRIER_POOL:    "read-barrier",   1 threads, 8192 queued_submissions, 65536 batch_jobs;
    REDIS_WRITER_POOL:    "redis-writer",   1 threads,  256 queued_submissions, 1000 batch_jobs;
    CLICK_GRANT_POOL:     "grants",         2 threads, 8192 queued_submissions,  512 batch_jobs;
    RESUBMISSION_POOL:    "resubmissions",  1 threads, 4096 queued_submissions,  512 batch_jobs;
    /// Each password verification uses a core, so concurrency is low. A submission only wakes a
    /// thread: the attempts are queued by client.
    PASSWORD_POOL:        "passwords",      2 threads,    2 queued_submissions,    1 batch_jobs;
    ABUSE_REPORT_POOL:    "reports",        1 threads, 1024 queued_submissions,    1 batch_jobs;
}

macro_rules! fair_pools {
    ($($(#[$doc:meta])* $pool:ident: $name:literal, $threads:literal threads, $batch:literal batch,
        $queued:literal queued, per_key($key_running:literal running, $key_queued:literal queued);)*) => {$(
        $(#[$doc])*
        pub const $pool: FairPoolConfig = FairPoolConfig {
            name: $name,
            thread_count: $threads,
            max_batch_jobs: $batch,
            max_running_jobs_per_key: $key_running,
            max_queued_jobs_per_key: $key_queued,
            max_queued_jobs: $queued,
        };
    )*};
}

// The API and the dashboard. A job is a request, and a key is an owner or a client address.
fair_pools! {
    AUTHENTICATED_POOL: "api",            5 threads,   1 batch,  4096 queued, per_key(  4 running, 2048 queued);
    ANONYMOUS_POOL:     "api-anonymous",  3 threads,   1 batch,  4096 queued, per_key(  2 running, 2048 queued);
    /// While one thread's commit waits for the disk, the other collects and sends the next batch.
    /// Owners share each batch, so none needs a reserved thread.
    CREATE_POOL:        "api-create",     2 threads, 256 batch, 32768 queued, per_key(512 running, 16384 queued);
    UPDATE_POOL:        "api-update",     2 threads, 256 batch,  8192 queued, per_key(512 running, 4096 queued);
    BULK_POOL:          "api-bulk",       3 threads,   1 batch,   256 queued, per_key(  2 running,  256 queued);
    SEARCH_POOL:        "api-search",     4 threads,   1 batch,   256 queued, per_key(  3 running,  256 queued);
    /// These threads mostly block on remote servers.
    PROBE_POOL:         "api-fetch",     20 threads,   1 batch,   256 queued, per_key( 16 running,  256 queued);
    JWT_POOL:           "api-tokens",     2 threads,   1 batch,  4096 queued, per_key(  2 running, 4096 queued);
    /// Blocks on the identity provider, so that tokens signed with known keys do not wait.
    JWKS_POOL:          "api-token-keys", 1 threads,   1 batch,   256 queued, per_key(  1 running,  256 queued);
    /// A job is the next chunk of an export.
    BODY_STREAM_POOL:   "body-stream",    2 threads,   1 batch,  4096 queued, per_key(  2 running, 1024 queued);
    /// Blocks on the identity provider.
    SIGN_IN_POOL:       "sign-in",        4 threads,   1 batch,   256 queued, per_key(  2 running,   64 queued);
    MONITORING_POOL:    "api-metrics",    1 threads,   1 batch,  4096 queued, per_key(  1 running, 2048 queued);
}

// Long-running threads: one of each, except for the event loops (`--workers`) and the sweepers.
pub const EVENT_LOOP: &str = "loop";
pub const ACCESS_LOG_WRITER: &str = "access-log";
pub const SIGNAL_LISTENER: &str = "signals";
pub const CHANGE_LOG_POLLER: &str = "change-log";
pub const CHANGE_LOG_MAINTENANCE: &str = "log-maintenance";
pub const KEY_FILTER_LOADER: &str = "key-filter";
pub const MAP_LOADER: &str = "map-loader";
pub const CLICK_WRITER: &str = "click-writer";
pub const CLICK_UPLOADER: &str = "click-uploader";
pub const CLICK_AGGREGATOR: &str = "click-aggregate";
pub const EVENT_ENCODER: &str = "event-encoder";
pub const EVENT_SENDER: &str = "event-sender";
pub const STATISTICS_COLLECTOR: &str = "stats-collector";
pub const STATISTICS_WRITER: &str = "stats-writer";
pub const STATISTICS_PRUNER: &str = "stats-pruner";
pub const ID_ALLOCATOR: &str = "id-allocator";
pub const NODE_ID_HEARTBEAT: &str = "node-id";
pub const JWKS_REFRESHER: &str = "token-keys";
pub const BLOCKLIST_RELOADER: &str = "lists";
pub const SWEEPER: &str = "sweep";
pub const AUDIT_CLEANUP: &str = "audit-cleanup";
pub const IDEMPOTENCY_CLEANUP: &str = "cleanup";
pub const TIMELINE_SAMPLER: &str = "timeline";
pub const WEBHOOK_DISPATCHER: &str = "webhooks";
pub const WEBHOOK_TRIMMER: &str = "webhook-trim";
pub const ALERT_MONITOR: &str = "alerts";
pub const ACME_SCHEDULER: &str = "acme";

// Threads that exit when their task is complete.
pub const CACHE_WARMUP: &str = "warm-up";
pub const DNS_LOOKUP: &str = "dns";
pub const REDIS_CONNECTOR: &str = "redis-connect";
pub const REDIS_PROBE: &str = "redis-probe";
pub const TARGET_PROBE: &str = "probe";
pub const WEBHOOK_DELIVERY: &str = "webhook-deliver";
pub const WEBHOOK_SENDER: &str = "webhook-sender";
pub const ALERT_SENDER: &str = "alert";
pub const ACME_ORDER: &str = "acme-order";

/// An event loop sends ten chunks per second, or one per 16,384 clicks if that is more.
pub const MAX_QUEUED_CLICK_CHUNKS: usize = 1024;
/// With click events, a chunk has at most 1 MiB.
pub const MAX_QUEUED_EVENT_CHUNKS: usize = 256;
/// A chunk of rule hits and misses has at most 280 KiB.
pub const MAX_QUEUED_STATISTICS_CHUNKS: usize = 256;
pub const MAX_QUEUED_ACCESS_LOG_BATCHES: usize = 64;
/// Each runs on its own thread.
pub const MAX_CONCURRENT_ACME_ORDERS: usize = 8;
pub const MAX_QUEUED_PASSWORD_CLIENTS: usize = 256;
pub const MAX_QUEUED_PASSWORD_ATTEMPTS_PER_CLIENT: usize = 256;

/// The threads that shutdown waits for, in this order, each with its timeout. It waits for no other
/// thread, since any of them may be blocked on an unresponsive store.
pub(super) const SHUTDOWN_TIMEOUTS: [(&str, Duration); 7] = [
    // Messages without a response by then are resent.
    (WEBHOOK_DELIVERY, Duration::from_secs(3)),
    // Writes only to the spool, and has the only copy of the last clicks.
    (CLICK_WRITER, Duration::MAX),
    // The next start uploads the clicks that remain in the spool.
    (CLICK_UPLOADER, Duration::from_secs(8)),
    // Has the only copy of the last click events.
    (EVENT_ENCODER, Duration::from_secs(5)),
    // The next start delivers the events that remain in their spool.
    (EVENT_SENDER, Duration::from_secs(2)),
    // Rule hits and misses that are not written by then are lost.
    (STATISTICS_WRITER, Duration::from_secs(3)),
    // A lease that was not released expires, as after a crash.
    (NODE_ID_HEARTBEAT, Duration::from_secs(5)),
];
