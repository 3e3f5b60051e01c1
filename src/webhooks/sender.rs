//! One delivery attempt: sends a signed request and classifies the response.

use std::io::{self, Read};
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ureq::Agent;

use crate::http_client;
use crate::model::now_ms;
use crate::store::{Endpoint, OutboxMessage};

/// The maximum number of concurrent requests per endpoint.
pub(super) const MAX_ENDPOINT_CONNECTIONS: usize = 16;
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);
/// The response body is read only so that the connection can be reused.
const MAX_RESPONSE_BYTES: u64 = 64 << 10;
const INITIAL_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3600);

pub(super) struct WebhookSender {
    pub endpoint: Endpoint,
    agent: Agent,
}

pub(super) struct DeliveryError {
    /// `None` if no response was received.
    pub status: Option<u16>,
    pub reason: String,
    /// Zero unless the response has a `Retry-After` header.
    pub retry_after: Duration,
}

impl WebhookSender {
    pub fn new(endpoint: Endpoint) -> Self {
        let agent = http_client::build_agent(RESPONSE_TIMEOUT, MAX_ENDPOINT_CONNECTIONS);
        Self { endpoint, agent }
    }

    pub fn send_message(&self, message: &OutboxMessage) -> Result<(), DeliveryError> {
        let timestamp = (now_ms() / 1000).to_string();
        let signed_content = [&*message.id, &timestamp, &message.body].join(".");
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.endpoint.secret);
        let signature = BASE64_STANDARD.encode(hmac::sign(&key, signed_content.as_bytes()));
        let mut response = (self.agent.post(&self.endpoint.url))
            .content_type("application/json")
            .header("webhook-id", &message.id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", format!("v1,{signature}"))
            .send(&message.body)
            .map_err(|error| DeliveryError {
                status: None,
                reason: error.to_string(),
                retry_after: Duration::ZERO,
            })?;
        let mut body = response.body_mut().as_reader().take(MAX_RESPONSE_BYTES);
        _ = io::copy(&mut body, &mut io::sink());
        drop(body);
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let retry_after = response.headers().get("retry-after");
        Err(DeliveryError {
            status: Some(status.as_u16()),
            reason: format!("the endpoint responded with {status}"),
            retry_after: (retry_after.and_then(|value| parse_retry_after(value.to_str().ok()?)))
                .map_or(Duration::ZERO, |delay| delay.min(MAX_RETRY_DELAY)),
        })
    }
}

impl DeliveryError {
    /// Whether the endpoint responded with 410 Gone, which disables it.
    pub fn is_gone(&self) -> bool {
        self.status == Some(410)
    }

    /// Whether the endpoint is overloaded, so that its other messages should wait too.
    pub fn is_overloaded(&self) -> bool {
        matches!(self.status, Some(429 | 502..=504))
    }

    /// Returns the delay before retrying a message that has failed `attempts` times, most recently
    /// with this error.
    pub fn compute_retry_delay(&self, attempts: i64) -> Duration {
        compute_backoff(attempts, MAX_RETRY_DELAY).max(self.retry_after)
    }
}

/// Exponential backoff, capped at `max_delay`. Jitter prevents messages that failed together from
/// being retried together.
pub(super) fn compute_backoff(failure_count: i64, max_delay: Duration) -> Duration {
    let exponential_delay = INITIAL_RETRY_DELAY * (1 << (failure_count - 1).clamp(0, 20));
    exponential_delay
        .min(max_delay)
        .mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Parses a `Retry-After` value: a number of seconds or an HTTP date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    let parse_date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(crate::model::get_time_at(std::time::Instant::now()))
            .ok()
    };
    text.parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(parse_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_max_delay() {
        for (failure_count, max_delay) in [(1, 2), (2, 4), (5, 32), (12, 3600), (i64::MAX, 3600)] {
            let (delay, max_delay) = (
                compute_backoff(failure_count, MAX_RETRY_DELAY),
                Duration::from_secs(max_delay),
            );
            assert!(
                (max_delay / 2..=max_delay).contains(&delay),
                "{failure_count}: {delay:?}"
            );
        }
    }

    #[test]
    fn retry_after_parses_seconds_or_http_date() {
        assert_eq!(parse_retry_after("120"), Some(Duration::from_secs(120)));
        let date = httpdate::fmt_http_date(std::time::SystemTime::now() + MAX_RETRY_DELAY);
        assert!(parse_retry_after(&date).is_some_and(|delay| delay > MAX_RETRY_DELAY / 2));
        assert_eq!(parse_retry_after("Sun, 06 Nov 1994 08:49:37 GMT"), None);
        assert_eq!(parse_retry_after("soon"), None);
    }
}
