//! The HTTP client of one order. It blocks, since each order has its own thread, and records the
//! `Retry-After` of an error response, which `instant_acme` does not expose.

use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use instant_acme::{BodyWrapper, BytesResponse, Error, HttpClient};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::AcmeConfig;
use crate::http_client;
use crate::model::Millis;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// Reads the PEM certificates in the file at `path`.
pub fn read_ca_file(path: &Path) -> Result<RootCerts, String> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| error.to_string())?;
    if certificates.is_empty() {
        return Err("no PEM certificate found".into());
    }
    let certificates = certificates.iter();
    Ok((certificates.map(|der| Certificate::from_der(der).to_owned())).into())
}

/// Clones share the connection and the recorded `Retry-After`.
#[derive(Clone)]
pub struct Transport {
    agent: Agent,
    retry_after_ms: Arc<AtomicI64>,
}

impl Transport {
    pub fn new(config: &AcmeConfig) -> Self {
        let mut builder = http_client::build_agent_config(REQUEST_TIMEOUT, 1).https_only(true);
        if let Some(roots) = config.ca_certificates.clone() {
            builder = builder.tls_config(TlsConfig::builder().root_certs(roots).build());
        }
        Self {
            agent: builder.build().into(),
            retry_after_ms: Arc::default(),
        }
    }

    /// Returns the longest delay that an error response has requested, or 0.
    pub fn get_retry_after(&self) -> Millis {
        self.retry_after_ms.load(Ordering::Relaxed)
    }

    fn send_request(&self, request: Request<&[u8]>) -> Result<BytesResponse, ureq::Error> {
        let response = match *request.method() {
            Method::POST => self.agent.run(request),
            _ => self.agent.run(request.map(drop)),
        };
        let (parts, mut body) = response?.into_parts();
        if let Some(delay) = parse_retry_after(parts.status, &parts.headers) {
            let delay_ms = delay.as_millis().try_into().unwrap_or(Millis::MAX);
            self.retry_after_ms.fetch_max(delay_ms, Ordering::Relaxed);
        }
        Ok(Response::from_parts(parts, BodyWrapper::from(body.read_to_vec()?)).into())
    }
}

impl HttpClient for Transport {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let transport = self.clone();
        Box::pin(async move {
            let (parts, body) = request.into_parts();
            let Ok(body) = body.collect().await;
            (transport.send_request(Request::from_parts(parts, &body.to_bytes())))
                .map_err(|error| Error::Other(error.into()))
        })
    }
}

/// Ignores a successful response, whose `Retry-After` is only a polling interval.
fn parse_retry_after(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let header = headers.get(RETRY_AFTER).filter(|_| !status.is_success())?;
    let text = header.to_str().ok()?;
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = httpdate::parse_http_date(text).ok()?;
        date.duration_since(SystemTime::now()).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_of_an_error_is_seconds_or_a_date() {
        let parse_seconds = |status, text: &str| {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            let delay = parse_retry_after(StatusCode::from_u16(status).unwrap(), &headers);
            delay.map(|delay| delay.as_secs())
        };
        assert_eq!(parse_seconds(429, "7200"), Some(7200));
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(7200));
        assert!(matches!(parse_seconds(503, &date), Some(7100..=7200)));
        assert_eq!(parse_seconds(429, "-1"), None);
        assert_eq!(parse_seconds(200, "3"), None);
    }
}
