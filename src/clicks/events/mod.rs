//! Click events: one JSON line per click, delivered to a file or a URL at least once.
//!
//! ```text
//! click writer ─▶ encoder ─▶ event spool ─▶ sender ─▶ file or URL
//! ```
//!
//! Only the sender waits for the sink. While the sink is unavailable, events wait in a bounded
//! spool that survives restarts. An event's id is assigned before it is spooled, so a resent event
//! has the same id.

mod encoder;
mod sink;

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};

use self::encoder::EventEncoder;
pub use self::sink::EventSink;
use self::sink::SinkClient;
use super::ingest::spool::{Spool, SpoolMetrics};
use super::ingest::spool_segment::Frame;
use super::{ClickChunk, SPOOL_INTERVAL, SpoolConfig};
use crate::metrics::Metrics;
use crate::runtime::{self, threads};
use crate::store::Store;

/// Events are spooled early once they reach this size.
const MAX_FRAME_BYTES: usize = 1 << 20;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

/// The input of the event pipeline, which stops when this is dropped.
pub(super) struct EventSender {
    sender: Sender<ClickChunk>,
    metrics: Metrics,
}

impl EventSender {
    /// Never blocks.
    pub fn send_chunk(&self, chunk: ClickChunk) {
        if let Err(error) = self.sender.try_send(chunk) {
            let events = error.into_inner().clicks.len() as u64;
            self.metrics.click_events_dropped.inc_by(events);
            tracing::error!(
                events,
                "dropping click events: the spool's disk does not keep up"
            );
        }
    }
}

/// Starts the encoder and the sender. Their spool is a subdirectory of the click spool's.
pub(super) fn start_event_pipeline(
    sink: EventSink,
    config: &SpoolConfig,
    store: Arc<Store>,
    metrics: &Metrics,
) -> (EventSender, Arc<Spool>) {
    let config = SpoolConfig {
        directory: config.directory.join("events"),
        ..*config
    };
    let spool = Arc::new(Spool::open(&config, SpoolMetrics::for_events(metrics)));
    let (sender, receiver) = channel::bounded(threads::MAX_QUEUED_EVENT_CHUNKS);
    runtime::spawn_named(threads::EVENT_ENCODER, {
        let spool = Arc::clone(&spool);
        move || {
            run_encoder(&receiver, &spool, &store);
            spool.close();
        }
    });
    runtime::spawn_named(threads::EVENT_SENDER, {
        let (spool, metrics, client) = (Arc::clone(&spool), metrics.clone(), SinkClient::new(sink));
        move || spool.consume_segments(|_, frames| deliver_frames(&client, frames, &metrics))
    });
    let metrics = metrics.clone();
    (EventSender { sender, metrics }, spool)
}

fn run_encoder(receiver: &Receiver<ClickChunk>, spool: &Spool, store: &Store) {
    let mut encoder = EventEncoder::new();
    while let Ok(chunk) = receiver.recv() {
        let flush_at = Instant::now() + SPOOL_INTERVAL;
        encoder.encode_chunk(&chunk, store);
        while encoder.lines.len() < MAX_FRAME_BYTES
            && let Ok(chunk) = receiver.recv_deadline(flush_at)
        {
            encoder.encode_chunk(&chunk, store);
        }
        spool.append_batch(&encoder.lines, None, encoder.line_count);
        encoder.clear_lines();
    }
}

/// Retries until the sink accepts `frames`. Returns false if it has not by shutdown.
fn deliver_frames(client: &SinkClient, frames: &[Frame], metrics: &Metrics) -> bool {
    let lines = Vec::from_iter(frames.iter().map(|frame| frame.batch)).concat();
    let (mut remaining, mut retry_delay) = (&lines[..], MIN_RETRY_DELAY);
    while let Err(error) = client.deliver_lines(&mut remaining) {
        metrics.click_event_failures.inc();
        if retry_delay == MIN_RETRY_DELAY {
            tracing::warn!("cannot deliver click events yet: {error}");
        }
        if runtime::wait_for_shutdown(retry_delay) {
            return false;
        }
        retry_delay = MAX_RETRY_DELAY.min(2 * retry_delay);
    }
    (metrics.click_events_delivered).inc_by(frames.iter().map(|frame| frame.clicks).sum());
    true
}
