//! TLS 1.2 and 1.3, between the socket and the HTTP codecs.
//!
//! All event loops share one [`TlsAcceptor`], so a session ticket from any loop resumes on any
//! other. A plain connection has no [`TlsSession`], and runs none of this code.

mod certificate_files;
mod certificates;
mod session;

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::{Ticketer, default_provider};

pub use certificate_files::{CertificateFileError, CertificateFiles, KeyPairPaths};
pub use certificates::{Certificate, CertificateError, CertificateTable};
pub(super) use session::TlsSession;

/// In order of preference.
const ALPN_PROTOCOLS: &[&[u8]] = &[b"h2", b"http/1.1", certificates::ACME_ALPN_PROTOCOL];

/// The configuration of the TLS listener's connections.
#[derive(Clone)]
pub struct TlsAcceptor(Arc<ServerConfig>);

impl TlsAcceptor {
    pub fn new(certificates: Arc<CertificateTable>) -> Result<Self, rustls::Error> {
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(certificates);
        config.alpn_protocols = ALPN_PROTOCOLS.iter().map(|name| name.to_vec()).collect();
        // Its keys exist only in memory, and rotate every 6 hours.
        config.ticketer = Ticketer::new()?;
        // A visitor opens one connection at a time, and each resumption issues a new ticket.
        config.send_tls13_tickets = 1;
        Ok(Self(Arc::new(config)))
    }
}
