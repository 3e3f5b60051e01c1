//! The URL of a deployment under test, and how to connect to it.

use std::fmt;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::crypto::aws_lc_rs;
use ureq::http::Uri;
use ureq::http::uri::Authority;

use crate::generator::TlsClient;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// An `http` or `https` URL without credentials, a path or a query.
#[derive(Clone)]
pub struct ServerUrl {
    has_tls: bool,
    pub authority: Authority,
}

impl FromStr for ServerUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const ERROR: &str = "expected http://host:port or https://host:port";
        let url: Uri = text.parse().or(Err(ERROR))?;
        match (url.scheme_str(), url.authority(), url.path(), url.query()) {
            (Some(scheme @ ("http" | "https")), Some(authority), "/", None)
                if !authority.as_str().contains('@')
                    && (authority.port().is_some() || authority.as_str() == authority.host()) =>
            {
                Ok(Self {
                    has_tls: scheme == "https",
                    authority: authority.clone(),
                })
            }
            _ => Err(ERROR),
        }
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = if self.has_tls { "https" } else { "http" };
        write!(f, "{scheme}://{}", self.authority)
    }
}

impl ServerUrl {
    /// Returns the host, without the brackets of an IPv6 address, and the port.
    fn get_host_and_port(&self) -> (&str, u16) {
        let default_port = if self.has_tls { 443 } else { 80 };
        let port = self.authority.port_u16().unwrap_or(default_port);
        (self.authority.host().trim_matches(['[', ']']), port)
    }

    /// Returns the first of the host's addresses that accepts a connection. `localhost` often
    /// resolves to ::1 first, while the node listens only on 127.0.0.1.
    pub fn resolve_address(&self) -> Result<SocketAddr> {
        (self.get_host_and_port().to_socket_addrs())
            .with_context(|| format!("cannot resolve {}", self.authority))?
            .find(|address| TcpStream::connect_timeout(address, CONNECT_TIMEOUT).is_ok())
            .with_context(|| format!("cannot connect to {}", self.authority))
    }

    /// Returns `None` for `http`. The client trusts the system's certificate authorities.
    pub fn build_tls_client(&self) -> Result<Option<TlsClient>> {
        let build_client = || {
            let roots = rustls_native_certs::load_native_certs().certs;
            TlsClient::new(
                self.get_host_and_port().0,
                roots,
                aws_lc_rs::default_provider(),
            )
        };
        self.has_tls.then(build_client).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_defaults_by_scheme() {
        for (text, expected) in [
            ("http://go.example", ("go.example", 80)),
            ("https://go.example/", ("go.example", 443)),
            ("https://[::1]:8443", ("::1", 8443)),
        ] {
            assert_eq!(
                text.parse::<ServerUrl>().unwrap().get_host_and_port(),
                expected
            );
        }
    }

    #[test]
    fn url_with_path_credentials_or_invalid_port_is_rejected() {
        for text in [
            "localhost:80",
            "ftp://a",
            "http://a/b",
            "http://a/?b",
            "http://u:p@a",
            "http://a:99999",
        ] {
            assert!(text.parse::<ServerUrl>().is_err(), "{text}");
        }
    }
}
