//! The load generator: one thread, many connections, and every response validated.
//!
//! A run waits for the responses to all requests that it sent, so its redirect count is exactly the
//! number of clicks that the server should have recorded.

mod driver;
mod http2;
mod key_distribution;
mod requests;
mod response_checker;
mod session;
#[cfg(test)]
mod tests;
mod transport;
mod write_requests;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;

pub use self::driver::Driver;
pub use self::key_distribution::KeyDistribution;
pub use self::requests::{build_header_lists, build_request_suffixes};
use self::response_checker::ResponseError;
pub use self::transport::TlsClient;
pub use self::write_requests::WriteKind;
use crate::links::LinkSet;

const MAX_LATENCY_NS: u64 = 3_600_000_000_000;

/// Latencies in nanoseconds.
pub type LatencyHistogram = Histogram<u64>;

pub fn new_latency_histogram() -> LatencyHistogram {
    Histogram::new_with_max(MAX_LATENCY_NS, 3).expect("the bounds are valid")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http1,
    /// By prior knowledge, or by ALPN over TLS.
    Http2,
}

impl Protocol {
    pub fn from_http2_flag(is_http2: bool) -> Self {
        if is_http2 { Self::Http2 } else { Self::Http1 }
    }
}

/// The request mix and the sending parameters of one run.
#[derive(Clone)]
pub struct LoadConfig {
    /// When to stop sending, unless `key_distribution` or `max_requests` is exhausted first.
    pub duration: Duration,
    /// Requests scheduled in this initial period are validated but not timed, because the server is
    /// still accepting connections.
    pub warm_up: Duration,
    pub max_requests: u64,
    pub protocol: Protocol,
    pub tls: Option<TlsClient>,
    pub connection_count: usize,
    /// Number of requests that a connection sends together, pipelined or as concurrent streams.
    pub requests_per_connection: usize,
    /// Whether to open a new connection for each request. Requires HTTP/1.1.
    pub should_reconnect: bool,
    /// Requests per second, each timed from its scheduled send time (open loop). With `None`,
    /// a connection sends as soon as it has received its responses (closed loop).
    pub rate: Option<f64>,
    pub key_distribution: KeyDistribution,
    pub unknown_ratio: f64,
    /// How many distinct addresses `X-Forwarded-For` has, up to 1,000,000. With 0 it is not sent.
    pub visitor_count: u32,
    /// The fraction of requests that are of `write_kind`. Requires HTTP/1.1.
    pub write_ratio: f64,
    pub write_kind: WriteKind,
    pub api_key: String,
    /// The tag for links that the load creates.
    pub tag: Option<String>,
    /// Whether to poll without blocking, for a client with a dedicated core: requests are sent on
    /// schedule, and the server does not pay for waking the client, as it would not over a network.
    pub should_busy_poll: bool,
}

impl LoadConfig {
    /// Keep-alive redirect requests with Zipf-distributed keys over 256 connections, in a closed
    /// loop.
    pub fn for_redirects(duration: Duration) -> Self {
        Self {
            duration,
            warm_up: Duration::ZERO,
            max_requests: u64::MAX,
            protocol: Protocol::Http1,
            tls: None,
            connection_count: 256,
            requests_per_connection: 1,
            should_reconnect: false,
            rate: None,
            key_distribution: KeyDistribution::Zipf,
            unknown_ratio: 0.0,
            visitor_count: 0,
            write_ratio: 0.0,
            write_kind: WriteKind::Create,
            api_key: String::new(),
            tag: None,
            should_busy_poll: true,
        }
    }

    /// Sends this load to `address`, with `host` as the `Host` header.
    pub fn run(&self, address: SocketAddr, host: &str, links: &LinkSet) -> Result<LoadResult> {
        Driver::connect(address, host, links, self)?.run()
    }
}

/// The counts and latencies of one run.
pub struct LoadResult {
    pub elapsed: Duration,
    pub redirect_count: u64,
    pub not_found_count: u64,
    pub write_count: u64,
    pub errors: BTreeMap<ResponseError, u64>,
    /// Open-loop requests that were scheduled but never got an idle connection. Each is recorded in
    /// `latencies` with its queueing delay. Also counts streams that a `GOAWAY` left unprocessed.
    pub unsent_count: u64,
    pub latencies: LatencyHistogram,
    /// The fraction of the time in which the client was busy.
    pub client_utilization: f64,
}

impl LoadResult {
    fn new() -> Self {
        Self {
            elapsed: Duration::ZERO,
            redirect_count: 0,
            not_found_count: 0,
            write_count: 0,
            errors: BTreeMap::new(),
            unsent_count: 0,
            latencies: new_latency_histogram(),
            client_utilization: 0.0,
        }
    }

    /// Correct responses per second.
    pub fn response_rate(&self) -> f64 {
        (self.redirect_count + self.not_found_count + self.write_count) as f64
            / self.elapsed.as_secs_f64()
    }

    /// Fails unless every response was correct.
    pub fn ensure_no_errors(&self) -> Result<()> {
        let errors: Vec<_> = self
            .errors
            .iter()
            .map(|(error, count)| format!("{error} ({count} times)"))
            .collect();
        ensure!(errors.is_empty(), "{}", errors.join(", "));
        Ok(())
    }
}
