//! A minimal client for the carom API endpoints that load tests use.

use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::{Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::interrupt;
use crate::links::{self, Code, LinkSet};

const LINKS_PER_BATCH: usize = 10_000;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(300);
const AGGREGATION_TIMEOUT: Duration = Duration::from_secs(60);
const AGGREGATION_POLL_INTERVAL: Duration = Duration::from_millis(250);
const REDIRECT_POLL_INTERVAL: Duration = Duration::from_millis(5);

static SYSTEM_ROOTS: LazyLock<RootCerts> = LazyLock::new(|| {
    let roots = rustls_native_certs::load_native_certs().certs;
    (roots
        .iter()
        .map(|root| Certificate::from_der(root).to_owned()))
    .into()
});

/// An API response whose status is not 2xx.
#[derive(Debug)]
pub struct StatusError {
    pub status: StatusCode,
    /// The start of the body, unless that is an HTML page.
    body_excerpt: String,
}

impl fmt::Display for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.status, self.body_excerpt)
    }
}

impl std::error::Error for StatusError {}

pub struct ApiClient {
    agent: Agent,
    base_url: String,
    authorization: String,
}

impl ApiClient {
    /// `base_url` consists of a scheme and an authority.
    pub fn new(base_url: String, api_key: &str) -> Self {
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .timeout_global(Some(REQUEST_TIMEOUT));
        if base_url.starts_with("https:") {
            config = config.tls_config(
                TlsConfig::builder()
                    .root_certs(SYSTEM_ROOTS.clone())
                    .build(),
            );
        }
        Self {
            agent: config.build().into(),
            base_url,
            authorization: format!("Bearer {api_key}"),
        }
    }

    /// Creates links 0 to `count - 1`, with generated codes.
    pub fn create_links(&self, count: usize, tag: Option<&str>) -> Result<LinkSet> {
        self.create_links_with(count, |number| build_link_body(number, tag))
    }

    /// Creates `count` links, each with the JSON body that `build_fields` returns for its number.
    pub fn create_links_with(
        &self,
        count: usize,
        build_fields: impl Fn(u64) -> Value + Sync,
    ) -> Result<LinkSet> {
        // Two concurrent requests keep both the node and its database busy.
        let code_batches = thread::scope(|scope| {
            let second_half = scope.spawn(|| self.create_range(count / 2..count, &build_fields));
            let first_half = self.create_range(0..count / 2, &build_fields);
            anyhow::Ok([
                first_half?,
                second_half.join().expect("creating does not panic")?,
            ])
        })?;
        let codes = code_batches.concat();
        ensure!(
            codes.len() == count,
            "requested {count} links but received {}",
            codes.len()
        );
        Ok(LinkSet::new(codes))
    }

    fn create_range(
        &self,
        numbers: Range<usize>,
        build_fields: impl Fn(u64) -> Value,
    ) -> Result<Vec<Code>> {
        #[derive(Deserialize)]
        struct BatchResponse {
            results: Vec<BatchResult>,
        }
        #[derive(Deserialize)]
        struct BatchResult {
            code: Option<String>,
            detail: Option<String>,
        }

        let mut codes = Vec::with_capacity(numbers.len());
        for batch_start in numbers.clone().step_by(LINKS_PER_BATCH) {
            interrupt::ensure_not_interrupted()?;
            let urls: Vec<_> = (batch_start..numbers.end.min(batch_start + LINKS_PER_BATCH))
                .map(|number| build_fields(number as u64))
                .collect();
            let request = self
                .agent
                .post(format!("{}/api/v1/urls/batch", self.base_url));
            let request = request.header("Authorization", &self.authorization);
            let body = self.read_body(
                "creating links",
                request.send(json!({ "urls": urls }).to_string()),
            )?;
            for row in serde_json::from_str::<BatchResponse>(&body)?.results {
                let Some(code) = row.code else {
                    bail!("a link was rejected: {:?}", row.detail.unwrap_or_default());
                };
                codes.push(Code::parse(&code)?);
            }
        }
        Ok(codes)
    }

    /// Deletes the links with `tag` and returns their count.
    pub fn delete_tagged_links(&self, tag: &str) -> Result<u64> {
        let request = self
            .agent
            .delete(format!("{}/api/v1/urls?tag={tag}", self.base_url));
        let request = request.header("Authorization", &self.authorization);
        parse_u64_field(
            &self.read_body("deleting links", request.call())?,
            "deleted",
        )
    }

    /// Polls the click total of all links, or of those with `tag`, until it reaches `expected` or
    /// `AGGREGATION_TIMEOUT` expires. Returns the last total.
    pub fn wait_for_clicks(&self, tag: Option<&str>, expected: u64) -> Result<u64> {
        let query = tag.map(|tag| format!("?tag={tag}")).unwrap_or_default();
        let mut clicks = 0;
        interrupt::poll_until(AGGREGATION_POLL_INTERVAL, AGGREGATION_TIMEOUT, || {
            clicks = parse_u64_field(&self.get_body(&format!("/api/v1/stats{query}"))?, "clicks")?;
            Ok(clicks >= expected)
        })?;
        Ok(clicks)
    }

    pub fn register_domain(&self, host: &str) -> Result<()> {
        let request = self.agent.post(format!("{}/api/v1/domains", self.base_url));
        let request = request.header("Authorization", &self.authorization);
        self.read_body(
            "registering a domain",
            request.send_json(json!({ "host": host })),
        )
        .map(drop)
    }

    /// Replaces the redirect map of `host` with `csv_rows` of source, target and status.
    pub fn apply_map(&self, host: &str, csv_rows: &str) -> Result<()> {
        let url = format!(
            "{}/api/v1/domains/{host}/redirects?format=csv",
            self.base_url
        );
        let request = self
            .agent
            .put(url)
            .header("Authorization", &self.authorization);
        self.read_body("applying a map", request.send(csv_rows))
            .map(drop)
    }

    /// Polls `code` on `host` until it redirects to the URL of link `number`.
    pub fn wait_for_redirect(&self, host: &str, code: Code, number: u64) -> Result<()> {
        let (url, expected_location) = (
            format!("{}/{code}", self.base_url),
            links::build_url(number),
        );
        let is_redirected = interrupt::poll_until(REDIRECT_POLL_INTERVAL, REQUEST_TIMEOUT, || {
            let response = self.agent.get(&url).header("Host", host).call()?;
            let location = response.headers().get("location");
            Ok(location.is_some_and(|location| *location == expected_location))
        })?;
        ensure!(
            is_redirected,
            "timed out waiting for {host}/{code} to redirect to {expected_location}"
        );
        Ok(())
    }

    pub fn list_sweeps(&self) -> Result<Vec<Value>> {
        let mut response: Value = serde_json::from_str(&self.get_body("/api/v1/sweeps")?)?;
        Ok(serde_json::from_value(response["sweeps"].take())?)
    }

    pub fn start_sweeps(&self) -> Result<()> {
        let request = self.agent.post(format!("{}/api/v1/sweeps", self.base_url));
        let request = request.header("Authorization", &self.authorization);
        self.read_body("starting a sweep", request.send_empty())
            .map(drop)
    }

    /// Returns the version of the node that responds. Needs no admin key.
    pub fn fetch_version(&self) -> Result<String> {
        let document: Value = serde_json::from_str(&self.get_body("/api/v1/openapi.json")?)?;
        let version = document["info"]["version"]
            .as_str()
            .context("the API description has no version")?;
        Ok(version.replace(char::is_control, " "))
    }

    pub fn fetch_metrics(&self) -> Result<MetricsSnapshot> {
        self.get_body("/metrics").map(MetricsSnapshot)
    }

    pub fn is_ready(&self) -> bool {
        self.get_body("/readyz").is_ok()
    }

    fn get_body(&self, path: &str) -> Result<String> {
        let request = self.agent.get(format!("{}{path}", self.base_url));
        self.read_body(
            path,
            request.header("Authorization", &self.authorization).call(),
        )
    }

    fn read_body(
        &self,
        operation: &str,
        response: Result<Response<Body>, ureq::Error>,
    ) -> Result<String> {
        let mut response =
            response.with_context(|| format!("{operation}: no response from {}", self.base_url))?;
        let body = response.body_mut().read_to_string()?;
        let status = response.status();
        if !status.is_success() {
            let body_excerpt = match body.trim_start().starts_with('<') {
                true => String::new(),
                false => format!(": {:.300}", body.replace(char::is_control, " ")),
            };
            return Err(StatusError {
                status,
                body_excerpt,
            })
            .context(operation.to_owned());
        }
        Ok(body)
    }
}

/// Builds the JSON body that creates link `number`.
pub fn build_link_body(number: u64, tag: Option<&str>) -> Value {
    match tag {
        Some(tag) => json!({ "url": links::build_url(number), "tags": [tag] }),
        None => json!({ "url": links::build_url(number) }),
    }
}

fn parse_u64_field(body: &str, field: &str) -> Result<u64> {
    serde_json::from_str::<Value>(body)?[field]
        .as_u64()
        .with_context(|| format!("the response has no field {field:?}"))
}

/// The body of one `/metrics` scrape.
pub struct MetricsSnapshot(String);

impl MetricsSnapshot {
    /// The sum of the series called `name` that have all of `labels`, each written `key="value"`.
    pub fn sum_series(&self, name: &str, labels: &[&str]) -> f64 {
        self.0
            .lines()
            .filter_map(|line| line.rsplit_once(' '))
            .filter(|(series, _)| series.split('{').next() == Some(name))
            .filter(|(series, _)| labels.iter().all(|label| series.contains(label)))
            .filter_map(|(_, value)| value.parse::<f64>().ok())
            .fold(0.0, |sum, value| sum + value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metrics_are_summed_by_exact_name_and_labels() {
        let metrics = MetricsSnapshot(
            "# TYPE hits counter\nhits{source=\"lru\",status=\"302\"} 5\n\
             hits{source=\"lru\",status=\"404\"} 2\nhits_lost 100\n"
                .into(),
        );
        assert_eq!(metrics.sum_series("hits", &[]), 7.0);
        assert_eq!(
            metrics.sum_series("hits", &["status=\"302\"", "source=\"lru\""]),
            5.0
        );
    }
}
