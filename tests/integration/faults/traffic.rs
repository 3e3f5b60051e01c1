//! Background clients that request random links until stopped, and record the outcomes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::model::{ReferenceModel, RequestOutcome};
use crate::support::{HttpClient, Node, wait_until};

const CLIENTS_PER_NODE: u64 = 2;
/// Leaves CPU time for the servers and for concurrent tests.
const REQUEST_INTERVAL: Duration = Duration::from_millis(2);

/// A thread that runs a closure periodically. A panic in it propagates to the owner on drop.
pub struct PeriodicTask {
    stop_flag: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl PeriodicTask {
    pub fn start(interval: Duration, mut step: impl FnMut() + Send + 'static) -> Self {
        let stop_flag = Arc::new(AtomicBool::new(false));
        let should_stop = Arc::clone(&stop_flag);
        let thread = Some(thread::spawn(move || {
            while !should_stop.load(Relaxed) {
                step();
                thread::sleep(interval);
            }
        }));
        Self { stop_flag, thread }
    }

    #[track_caller]
    pub fn assert_running(&self) {
        let is_finished = self.thread.as_ref().is_none_or(JoinHandle::is_finished);
        assert!(!is_finished, "a background check failed");
    }
}

impl Drop for PeriodicTask {
    fn drop(&mut self) {
        self.stop_flag.store(true, Relaxed);
        if let Some(thread) = self.thread.take().filter(|_| !thread::panicking()) {
            thread.join().expect("a background check failed");
        }
    }
}

#[derive(Clone, Copy)]
pub struct RequestSample {
    pub outcome: RequestOutcome,
    pub finished_at: Instant,
}

#[derive(Clone, Default)]
pub struct RequestSamples(pub Vec<RequestSample>);

impl RequestSamples {
    pub fn count_outcome(&self, outcome: RequestOutcome) -> u64 {
        self.0
            .iter()
            .filter(|sample| sample.outcome == outcome)
            .count() as u64
    }

    pub fn click_count(&self) -> u64 {
        self.count_outcome(RequestOutcome::Redirect)
    }

    pub fn filter_by_time(&self, window: Range<Instant>) -> Self {
        let samples = self
            .0
            .iter()
            .filter(|sample| window.contains(&sample.finished_at));
        Self(samples.copied().collect())
    }

    #[track_caller]
    pub fn assert_all_served(self) -> Self {
        for failure in [
            RequestOutcome::Unavailable,
            RequestOutcome::ConnectionRefused,
            RequestOutcome::ConnectionLost,
        ] {
            assert_eq!(
                self.count_outcome(failure),
                0,
                "requests failed with {failure:?}"
            );
        }
        self
    }
}

pub struct TrafficGenerator {
    clients: Vec<PeriodicTask>,
    samples: Arc<Mutex<RequestSamples>>,
}

impl TrafficGenerator {
    /// Requests all links, including those added later. Returns after the first 20 requests
    /// complete.
    pub fn start(model: &ReferenceModel, nodes: &[Node]) -> Self {
        Self::start_for_links(model, nodes, 0..usize::MAX)
    }

    pub fn start_for_links(
        model: &ReferenceModel,
        nodes: &[Node],
        link_range: Range<usize>,
    ) -> Self {
        let samples = Arc::<Mutex<RequestSamples>>::default();
        let start_client = |(seed, node): (u64, &Node)| {
            let (model, samples, link_range) =
                (model.clone(), Arc::clone(&samples), link_range.clone());
            let (client, mut rng) = (
                HttpClient::for_node(node.address()),
                fastrand::Rng::with_seed(seed),
            );
            PeriodicTask::start(REQUEST_INTERVAL, move || {
                let link_index = rng.usize(link_range.start..link_range.end.min(model.len()));
                let outcome = model.request_link(&client, "GET", link_index);
                let finished_at = Instant::now();
                samples.lock().0.push(RequestSample {
                    outcome,
                    finished_at,
                });
            })
        };
        let target_nodes = (0..CLIENTS_PER_NODE).flat_map(|_| nodes);
        let traffic = Self {
            clients: (0..).zip(target_nodes).map(start_client).collect(),
            samples,
        };
        traffic.wait_for_requests(20);
        traffic
    }

    /// Waits until `request_count` more requests have completed.
    #[track_caller]
    pub fn wait_for_requests(&self, request_count: usize) {
        let target_count = self.samples.lock().0.len() + request_count;
        wait_until("requests complete", || {
            self.clients.iter().for_each(PeriodicTask::assert_running);
            self.samples.lock().0.len() >= target_count
        });
    }

    /// Keeps the traffic running for `duration`, for a fault that must exceed one of the node's
    /// timers.
    pub fn run_for(&self, duration: Duration) {
        thread::sleep(duration);
        self.wait_for_requests(1);
    }

    pub fn stop(self) -> RequestSamples {
        drop(self.clients);
        self.samples.lock().clone()
    }
}
