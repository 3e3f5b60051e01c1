//! Measures the scheduling delay of a node and its clients by polling `/healthz` continuously.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::traffic::PeriodicTask;
use crate::support::{HttpClient, Node};

const PROBE_INTERVAL: Duration = Duration::from_millis(5);

pub struct LatencyProbe {
    poller: PeriodicTask,
    max_delay: Arc<Mutex<Duration>>,
}

impl LatencyProbe {
    pub fn start(node: &Node) -> Self {
        let (client, max_delay) = (
            HttpClient::for_node(node.address()),
            Arc::<Mutex<Duration>>::default(),
        );
        let (shared_max_delay, mut last_probe_at) = (Arc::clone(&max_delay), Instant::now());
        let poller = PeriodicTask::start(PROBE_INTERVAL, move || {
            // A failed request to a killed node is not recorded as a delay.
            if let Ok(response) = client.send_request("GET", "/healthz", None) {
                response.expect_status(200);
                let mut max_delay = shared_max_delay.lock();
                *max_delay = last_probe_at
                    .elapsed()
                    .saturating_sub(PROBE_INTERVAL)
                    .max(*max_delay);
            }
            last_probe_at = Instant::now();
        });
        Self { poller, max_delay }
    }

    pub fn stop_and_get_max_delay(self) -> Duration {
        drop(self.poller);
        *self.max_delay.lock()
    }
}
