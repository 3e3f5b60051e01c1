//! The flags of `carom serve` for the TLS listener.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::node::TlsConfig;
use crate::server::tls::KeyPairPaths;

#[derive(clap::Args)]
#[group(id = "tls")]
pub struct Args {
    /// Serve HTTPS on this address, in addition to HTTP on --listen
    #[arg(long, env = "CAROM_TLS_LISTEN", value_name = "IP:PORT")]
    tls_listen: Option<SocketAddr>,

    /// A PEM certificate chain, leaf first; repeatable, selected by SNI, and reloaded when it changes
    #[arg(
        long,
        env = "CAROM_TLS_CERT",
        value_name = "FILE",
        value_delimiter = ','
    )]
    tls_cert: Vec<PathBuf>,

    /// The PEM private key of each --tls-cert, in the same order
    #[arg(
        long,
        env = "CAROM_TLS_KEY",
        value_name = "FILE",
        value_delimiter = ','
    )]
    tls_key: Vec<PathBuf>,
}

impl Args {
    /// `is_acme_enabled` makes certificate files optional.
    pub fn into_config(self, is_acme_enabled: bool) -> Result<Option<TlsConfig>, String> {
        let (certificate_count, key_count) = (self.tls_cert.len(), self.tls_key.len());
        if certificate_count != key_count {
            return Err(format!(
                "each --tls-cert needs one --tls-key: got {certificate_count} and {key_count}"
            ));
        }
        let has_certificates = certificate_count > 0 || is_acme_enabled;
        let key_pairs = (self.tls_cert.into_iter().zip(self.tls_key))
            .map(|(certificate, key)| KeyPairPaths { certificate, key });
        match (self.tls_listen, has_certificates) {
            (None, false) => Ok(None),
            (None, true) => Err("--tls-cert and --acme need --tls-listen".into()),
            (Some(_), false) => {
                Err("--tls-listen needs --acme, or --tls-cert with --tls-key".into())
            }
            (Some(listen_address), true) => Ok(Some(TlsConfig {
                listen_address,
                key_pairs: key_pairs.collect(),
                certificates: Default::default(),
            })),
        }
    }
}
