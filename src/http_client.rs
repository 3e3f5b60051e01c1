//! The HTTP client for operator-configured URLs: webhook endpoints and the identity provider.
//!
//! It uses no proxy and follows no redirects. It trusts the system's certificate authorities, since
//! such services often use a private CA.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::{self, PemObject};
use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use url::Url;

static SYSTEM_ROOTS: LazyLock<RootCerts> = LazyLock::new(|| {
    let certificates = rustls_native_certs::load_native_certs().certs;
    let certificates = certificates.iter();
    RootCerts::from(certificates.map(|der| Certificate::from_der(der).to_owned()))
});

/// No HTTP status is treated as an error. `timeout` covers a whole request, and up to
/// `max_idle_connections` are kept for reuse.
pub fn build_agent(timeout: Duration, max_idle_connections: usize) -> Agent {
    build_agent_config(timeout, max_idle_connections)
        .build()
        .into()
}

/// The configuration of [`build_agent`], for a client that requests untrusted URLs with its own
/// SSRF protection.
pub fn build_agent_config(
    timeout: Duration,
    max_idle_connections: usize,
) -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder().root_certs(SYSTEM_ROOTS.clone());
    Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(timeout))
        .max_idle_connections(max_idle_connections)
        .max_idle_connections_per_host(max_idle_connections)
        .user_agent(concat!("carom/", env!("CARGO_PKG_VERSION")))
        .tls_config(tls.build())
}

/// Returns a TLS configuration that trusts only the certificates in the PEM file `ca_file`.
pub fn load_tls_config(ca_file: &Path) -> Result<TlsConfig, pem::Error> {
    let certificates = CertificateDer::pem_file_iter(ca_file)?
        .map(|der| Ok(Certificate::from_der(&der?).to_owned()))
        .collect::<Result<Vec<_>, pem::Error>>()?;
    if certificates.is_empty() {
        return Err(pem::Error::NoItemsFound);
    }
    Ok(TlsConfig::builder().root_certs(certificates.into()).build())
}

/// Parses a URL that [`build_agent`]'s client can request.
pub fn parse_endpoint_url(text: &str) -> Result<Url, &'static str> {
    let is_valid_uri = |url: &Url| url.as_str().parse::<ureq::http::Uri>().is_ok();
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && is_valid_uri(url))
        .ok_or("must be a URL that starts with https:// or http://")
}
