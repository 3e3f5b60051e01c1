//! The click pipeline, from the event loops to the totals and the analytics.
//!
//! ```text
//! click buffer ─▶ writer ─▶ spool ─▶ uploader ─▶ click_batches ─▶ aggregator ┬▶ click_pages
//!                                                                            └▶ click_history
//! ```
//!
//! A graceful shutdown loses no click, `kill -9` loses at most the last second, and no click is
//! counted twice: batches have sequence numbers, and the database stores the last one for each node
//! instance.

mod aggregate;
pub mod batch;
pub mod client_info;
mod dimensions;
mod events;
pub mod ingest;
mod scan;
pub mod supplement;
pub mod timeseries;
mod totals;
pub mod totals_page;
pub(crate) mod varint;
pub mod visitors;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender, select};

pub use self::aggregate::accumulator::record_imported_clicks;
pub use self::aggregate::aggregate_pending;
use self::events::EventSender;
pub use self::events::EventSink;
pub use self::ingest::buffer::{Click, ClickBuffer, ClickChunk, ClickDetails};
pub(crate) use self::ingest::referrer;
pub use self::ingest::spool::find_max_spooled_id;
use self::ingest::spool::{Spool, SpoolMetrics};
pub use self::scan::for_each_clicked_link;
pub use self::totals::{find_most_clicked, get_link_totals, sum_link_totals, sum_scope_totals};
use self::visitors::{DailyKey, DailyKeys};
use crate::metrics::Metrics;
use crate::model::{Millis, now_ms};
use crate::runtime::{self, threads};
use crate::store::Store;

/// Together with the event loops' tick interval, this bounds what `kill -9` can lose.
const SPOOL_INTERVAL: Duration = Duration::from_millis(500);

pub struct SpoolConfig {
    pub directory: PathBuf,
    pub capacity_bytes: u64,
    /// The installation that the clicks' link ids belong to.
    pub installation_id: i64,
}

/// The retention policy for visitor dimensions. Click counts are always kept.
#[derive(Clone, Copy)]
pub struct Retention {
    /// If zero, no dimensions and no visitors are recorded.
    pub period: Duration,
    /// Whether this node expires older dimensions for the whole cluster.
    pub is_enforced: bool,
}

pub struct ClickPipeline {
    spool: Arc<Spool>,
    event_spool: Option<Arc<Spool>>,
}

/// The sending half of the click channel, used by each event loop's [`ClickBuffer`].
#[derive(Clone)]
pub struct ClickSender {
    sender: Sender<ClickChunk>,
    has_event_sink: bool,
    metrics: Metrics,
}

/// The receiving half, which queues chunks until [`ClickPipeline::start`] consumes it.
pub struct ClickReceiver(ClickSender, Receiver<ClickChunk>, Option<EventSink>);

pub fn channel(metrics: Metrics, event_sink: Option<EventSink>) -> (ClickSender, ClickReceiver) {
    let (sender, receiver) = channel::bounded(threads::MAX_QUEUED_CLICK_CHUNKS);
    let click_sender = ClickSender {
        sender,
        metrics,
        has_event_sink: event_sink.is_some(),
    };
    (
        click_sender.clone(),
        ClickReceiver(click_sender, receiver, event_sink),
    )
}

impl ClickPipeline {
    pub fn start(
        ClickReceiver(click_sender, receiver, event_sink): ClickReceiver,
        config: &SpoolConfig,
        retention: Retention,
        store: &Arc<Store>,
    ) -> Self {
        let metrics = &click_sender.metrics;
        let spool = Arc::new(Spool::open(config, SpoolMetrics::for_clicks(metrics)));
        let (event_sender, event_spool) = event_sink
            .map(|sink| events::start_event_pipeline(sink, config, Arc::clone(store), metrics))
            .unzip();
        let visitor_keys = Arc::new(DailyKeys::default());
        // After a failure, the aggregator retries.
        drop(visitor_keys.refresh_if_due(store));
        runtime::spawn_named(threads::CLICK_WRITER, {
            let spool = Arc::clone(&spool);
            let visitor_keys = (!retention.period.is_zero()).then(|| Arc::clone(&visitor_keys));
            move || {
                run_writer(&receiver, &spool, visitor_keys.as_deref(), event_sender);
                spool.close();
            }
        });
        runtime::spawn_named(threads::CLICK_UPLOADER, {
            let (spool, store, metrics) = (Arc::clone(&spool), Arc::clone(store), metrics.clone());
            move || {
                ingest::uploader::run_uploader(&spool, &store);
                aggregate::aggregate_pending(&store, &metrics);
            }
        });
        let enforced_retention = retention.is_enforced.then_some(retention.period);
        aggregate::spawn_aggregator(
            Arc::clone(store),
            enforced_retention,
            visitor_keys,
            metrics.clone(),
        );
        Self { spool, event_spool }
    }

    /// Makes the clicks that were not uploaded durable. Call it after [`runtime::stop_threads`].
    pub fn sync_spool(self) {
        self.spool.sync_on_shutdown();
        if let Some(spool) = self.event_spool {
            spool.sync_on_shutdown();
        }
    }
}

/// Without `visitor_keys`, it records no dimensions either.
fn run_writer(
    receiver: &Receiver<ClickChunk>,
    spool: &Spool,
    visitor_keys: Option<&DailyKeys>,
    event_sender: Option<EventSender>,
) {
    // The open batch, and its latest possible timestamp.
    let mut open_batch = None;
    let start_batch = || {
        let key = visitor_keys.map(DailyKeys::get_current_key);
        let batch = batch::BatchWriter::new(key.is_some()).with_visitor_key(key);
        (batch, key.map_or(Millis::MAX, DailyKey::last_timestamp))
    };
    let mut flush_at = Instant::now() + SPOOL_INTERVAL;
    loop {
        select! {
            recv(receiver) -> chunk => match chunk {
                Ok(chunk) => {
                    open_batch.get_or_insert_with(start_batch).0.add_clicks(&chunk);
                    if let Some(event_sender) = &event_sender {
                        event_sender.send_chunk(chunk);
                    }
                }
                // No sender remains, so only the shutdown signal or the flush can follow.
                Err(_) => _ = runtime::wait_for_shutdown(SPOOL_INTERVAL),
            },
            recv(runtime::get_shutdown_receiver()) -> _ => {}
            default(flush_at.saturating_duration_since(Instant::now())) => {}
        }
        // Checked in this order, so that every chunk sent before the signal is written.
        let is_last = runtime::is_shutting_down() && receiver.is_empty();
        let is_full = open_batch
            .as_ref()
            .is_some_and(|(batch, _)| batch.is_full());
        if is_last || is_full || Instant::now() >= flush_at {
            flush_at = Instant::now() + SPOOL_INTERVAL;
            if let Some((batch, max_timestamp)) = open_batch.take() {
                let click_count = batch.click_count() as u64;
                let batch = batch.finish(now_ms().min(max_timestamp));
                spool.append_batch(&batch.counts, Some(&batch.supplement), click_count);
            }
        }
        if is_last {
            return;
        }
    }
}
