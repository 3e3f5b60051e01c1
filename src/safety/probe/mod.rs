//! Requests a target URL to check whether it exists and where it redirects.
//!
//! The URL is untrusted, so a probe connects only to public addresses. This SSRF guard is the HTTP
//! client's resolver: it validates the DNS result, the client connects to exactly those addresses,
//! and every redirect hop is a new request that is validated again.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{Connector, DefaultConnector, NextTimeout};
use ureq::{Agent, Error};
use url::Url;

use super::address::is_public;
use crate::http_client;
use crate::model::Block;
use crate::runtime::dns::resolve_host;

/// The total timeout for a target and all its redirect hops.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_HOPS: usize = 5;
/// The capacity of [`ResolvedSocketAddrs`].
const MAX_ADDRESSES: usize = 16;
/// The body is never read.
const MAX_HEAD_BYTES: usize = 64 << 10;
const USER_AGENT: &str = concat!("carom-bot/", env!("CARGO_PKG_VERSION"), " (link check)");

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProbeOutcome {
    /// The server responds, even if it rejects bots.
    Reachable,
    /// The target redirects to a blocked URL.
    Blocked(Block),
    /// The target does not exist, for the given reason.
    Missing(String),
    /// The target fails, for a reason that may be transient.
    Failing(String),
    /// The target is, or redirects to, an address that must not be contacted.
    Private,
    /// A host in the redirect chain is rate limited for this duration.
    RateLimited(Duration),
    /// The probe was inconclusive.
    Unknown,
}

pub struct Prober(Agent);

impl Prober {
    /// `allowed_networks` may be contacted although they are not public.
    pub fn new(allowed_networks: Vec<IpNet>) -> Self {
        Self::with_parts(allowed_networks, SystemResolver, DefaultConnector::new())
    }

    fn with_parts(
        allowed_networks: Vec<IpNet>,
        dns: impl Resolver,
        connector: impl Connector,
    ) -> Self {
        // No proxy, which would resolve names and bypass the SSRF guard, and no connection reuse.
        let config = http_client::build_agent_config(PROBE_TIMEOUT, 0)
            .max_response_header_size(MAX_HEAD_BYTES)
            .user_agent(USER_AGENT)
            .build();
        Self(Agent::with_parts(
            config,
            connector,
            SsrfGuard {
                dns,
                allowed_networks,
            },
        ))
    }

    /// Calls `check_rate_limit` with the host before each request, and `find_block` with the URL of
    /// each redirect hop.
    pub fn probe_target(
        &self,
        target: &str,
        mut check_rate_limit: impl FnMut(&str) -> Result<(), Duration>,
        find_block: impl Fn(&str) -> Option<Block>,
    ) -> ProbeOutcome {
        let (mut next_url, mut remaining_time) = (Url::parse(target), PROBE_TIMEOUT);
        for hop_count in 0.. {
            let Ok(mut url) = next_url else { break };
            if let Some(block) = (hop_count > 0).then(|| find_block(url.as_str())).flatten() {
                return ProbeOutcome::Blocked(block);
            }
            // Sites that require a cookie redirect endlessly, and others redirect to an app's
            // custom scheme.
            if hop_count > MAX_HOPS || !matches!(url.scheme(), "http" | "https") {
                break;
            }
            if let Err(retry_after) =
                check_rate_limit(url.host_str().unwrap_or_default().trim_matches('.'))
            {
                return ProbeOutcome::RateLimited(retry_after);
            }
            url.set_fragment(None);
            let started_at = Instant::now();
            let request = self.0.get(url.as_str()).config();
            let response = match request.timeout_global(Some(remaining_time)).build().call() {
                Ok(response) => response,
                Err(error) => return classify_error(error),
            };
            remaining_time = remaining_time.saturating_sub(started_at.elapsed());
            let (status, location) = (response.status(), response.headers().get("location"));
            next_url = match (status.as_u16(), location) {
                (300..400, Some(location)) => {
                    url.join(&String::from_utf8_lossy(location.as_bytes()))
                }
                (404 | 410, _) => {
                    return ProbeOutcome::Missing(format!("it responds with {status}"));
                }
                (500..600, _) => {
                    return ProbeOutcome::Failing(format!("it responds with {}", status.as_u16()));
                }
                _ => return ProbeOutcome::Reachable,
            };
        }
        ProbeOutcome::Unknown
    }
}

fn classify_error(error: Error) -> ProbeOutcome {
    match error {
        Error::Other(cause) => cause.downcast().map_or(
            ProbeOutcome::Unknown,
            |rejection: Box<ResolverRejection>| rejection.0,
        ),
        Error::Timeout(_) => ProbeOutcome::Failing("the request times out".into()),
        Error::Io(error) if error.kind() == ErrorKind::ConnectionRefused => {
            ProbeOutcome::Missing("its host refuses connections".into())
        }
        // A local network problem, or a URL or response that only a browser would tolerate.
        Error::Io(error) if error.kind() == ErrorKind::NetworkUnreachable => ProbeOutcome::Unknown,
        Error::Http(_) | Error::BadUri(_) | Error::LargeResponseHeader(..) => ProbeOutcome::Unknown,
        error => ProbeOutcome::Failing(format!("the request fails: {error}")),
    }
}

/// Carries an outcome out of the resolver, which can only return an error.
#[derive(Debug, thiserror::Error)]
#[error("{0:?}")]
struct ResolverRejection(ProbeOutcome);

/// Unlike ureq's default resolver, distinguishes a nonexistent host from a DNS outage.
#[derive(Debug)]
struct SystemResolver;

impl Resolver for SystemResolver {
    fn resolve(
        &self,
        uri: &Uri,
        _: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let default_port = if uri.scheme_str() == Some("https") {
            443
        } else {
            80
        };
        let mut addresses = self.empty();
        for ip in resolve_host(host, *timeout.after)?
            .into_iter()
            .take(MAX_ADDRESSES)
        {
            addresses.push(SocketAddr::new(ip, uri.port_u16().unwrap_or(default_port)));
        }
        Ok(addresses)
    }
}

#[derive(Debug)]
struct SsrfGuard<R> {
    dns: R,
    allowed_networks: Vec<IpNet>,
}

impl<R> SsrfGuard<R> {
    fn is_address_allowed(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        is_public(address)
            || self
                .allowed_networks
                .iter()
                .any(|network| network.contains(&address))
    }
}

impl<R: Resolver> Resolver for SsrfGuard<R> {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        let outcome = match self.dns.resolve(uri, config, timeout) {
            Ok(addresses)
                if addresses
                    .iter()
                    .all(|address| self.is_address_allowed(address.ip())) =>
            {
                return Ok(addresses);
            }
            Ok(_) => ProbeOutcome::Private,
            Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => {
                ProbeOutcome::Missing("its host is not in DNS".into())
            }
            Err(_) => ProbeOutcome::Unknown,
        };
        Err(Error::Other(Box::new(ResolverRejection(outcome))))
    }
}

#[cfg(test)]
mod tests;
