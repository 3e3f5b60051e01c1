//! Statistics of redirect traffic other than clicks: the hits of each map rule, and the misses,
//! which are requests for unknown paths.
//!
//! ```text
//! buffer (one per event loop) ─▶ collector ─▶ accumulator ─▶ writer ┬▶ rule_hit_pages
//!                                                                   └▶ miss_reports
//! ```
//!
//! Counts stay in bounded memory until the database accepts them, and a graceful shutdown writes
//! them. Nothing is counted twice: batches have sequence numbers, and the database stores the last
//! one of each writer.

mod accumulator;
mod buffer;
pub mod hit_page;
pub mod miss_table;
mod pruning;
mod report;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender, select};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

use self::accumulator::Accumulator;
use self::buffer::Chunk;
pub use self::buffer::StatisticsBuffer;
pub use self::hit_page::{RuleHits, get_rule_hits};
pub use self::report::{MAX_REPORTED_MISSES, MissReport, MissView};
use self::writer::Writer;
use super::{CoreComponents, TargetValidator};
use crate::runtime::{self, threads};

const PRUNING_INTERVAL: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct StatisticsService {
    core: CoreComponents,
    targets: Arc<TargetValidator>,
}

impl StatisticsService {
    pub(super) fn new(core: &CoreComponents, targets: &Arc<TargetValidator>) -> Self {
        Self {
            core: core.clone(),
            targets: Arc::clone(targets),
        }
    }

    /// Spawns the thread that deletes obsolete statistics, at once and then periodically.
    pub fn spawn_pruner(&self) {
        let service = self.clone();
        runtime::spawn_named(threads::STATISTICS_PRUNER, move || {
            loop {
                if let Err(error) = service.prune_statistics() {
                    tracing::debug!("cannot prune rule hits and misses: {error}");
                }
                if runtime::wait_for_shutdown(PRUNING_INTERVAL) {
                    return;
                }
            }
        });
    }
}

/// A node's collector and writer threads. The collector never waits for the database.
pub struct StatisticsPipeline {
    sender: Sender<Chunk>,
    dropped_counter: Counter,
}

impl StatisticsPipeline {
    /// Does not access the database until a request has been counted.
    pub fn start(core: &CoreComponents) -> Self {
        let (sender, receiver) = channel::bounded(threads::MAX_QUEUED_STATISTICS_CHUNKS);
        let (exit_sender, collector_exit) = channel::bounded(0);
        let accumulator = Arc::<Mutex<Accumulator>>::default();
        runtime::spawn_named(threads::STATISTICS_COLLECTOR, {
            let accumulator = Arc::clone(&accumulator);
            move || {
                run_collector(&receiver, &accumulator);
                drop(exit_sender);
            }
        });
        let writer = Writer::new(Arc::clone(&core.store));
        runtime::spawn_named(threads::STATISTICS_WRITER, move || {
            writer.run(&accumulator, &collector_exit)
        });
        Self {
            sender,
            dropped_counter: core.metrics.statistics_dropped.clone(),
        }
    }

    /// Creates the buffer for one event loop.
    pub fn create_buffer(&self) -> StatisticsBuffer {
        StatisticsBuffer::new(self.sender.clone(), self.dropped_counter.clone())
    }
}

/// Returns after it has added every chunk that was sent before the shutdown signal.
fn run_collector(receiver: &Receiver<Chunk>, accumulator: &Mutex<Accumulator>) {
    let add_chunk = |chunk: Chunk| accumulator.lock().add_chunk(&chunk);
    loop {
        select! {
            recv(receiver) -> chunk => match chunk {
                Ok(chunk) => add_chunk(chunk),
                Err(_) => return,
            },
            recv(runtime::get_shutdown_receiver()) -> _ => return receiver.try_iter().for_each(add_chunk),
        }
    }
}
