//! The one certificate that every TLS server uses, and a client that allows only one key exchange
//! and one cipher suite, so that all servers do the same cryptography.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustls::crypto::{CryptoProvider, aws_lc_rs};

use crate::generator::TlsClient;

pub const TLS_PARAMETERS: &str =
    "TLS 1.3 with an ECDSA P-256 certificate, X25519 and AES-128-GCM, without resumption.";
const SERVER_NAME: &str = "localhost";

pub struct Certificate {
    pub certificate_path: PathBuf,
    pub key_path: PathBuf,
    pub client: TlsClient,
}

impl Certificate {
    /// Writes a new self-signed certificate and its key to `directory`.
    pub fn generate(directory: &Path) -> Result<Self> {
        let generated = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
        let (certificate_path, key_path) = (directory.join("cert.pem"), directory.join("key.pem"));
        fs::write(&certificate_path, generated.cert.pem())?;
        fs::write(&key_path, generated.signing_key.serialize_pem())?;
        let provider = CryptoProvider {
            cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![aws_lc_rs::kx_group::X25519],
            ..aws_lc_rs::default_provider()
        };
        Ok(Self {
            certificate_path,
            key_path,
            client: TlsClient::new(SERVER_NAME, vec![generated.cert.der().clone()], provider)?,
        })
    }
}
