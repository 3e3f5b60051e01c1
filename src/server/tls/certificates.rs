//! The server's certificates, in memory, selected by SNI.
//!
//! A certificate from a file takes precedence over a managed (ACME) one. A client with no SNI or an
//! unknown name gets the default certificate, and causes no other work. A TLS-ALPN-01 challenge
//! certificate is served only for the ALPN protocol `acme-tls/1`.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use parking_lot::RwLock;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{InconsistentKeys, SignatureScheme};

/// The ALPN protocol of the TLS-ALPN-01 challenge (RFC 8737).
pub(super) const ACME_ALPN_PROTOCOL: &[u8] = b"acme-tls/1";

#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("no PEM certificate found (expected `-----BEGIN CERTIFICATE-----`)")]
    NoCertificate,
    #[error("no PEM private key found (expected an unencrypted PKCS #8, PKCS #1 or SEC1 key)")]
    NoPrivateKey,
    #[error("invalid PEM: {0}")]
    Pem(#[from] pem::Error),
    #[error("unsupported private key (expected ECDSA, Ed25519, or RSA of at least 2048 bits)")]
    UnsupportedKey,
    #[error("the private key does not match the first certificate of the chain")]
    KeyMismatch,
    #[error("invalid X.509 certificate: {0}")]
    Invalid(rustls::Error),
}

type KeyLoader = Box<dyn FnOnce() -> Option<Arc<CertifiedKey>> + Send>;

/// A certificate chain and its private key. Clones share them.
#[derive(Clone)]
pub struct Certificate(Arc<LazyLock<Option<Arc<CertifiedKey>>, KeyLoader>>);

impl Certificate {
    /// Parses a chain, leaf first, and verifies that the private key matches the leaf.
    pub fn from_pem(chain_pem: &[u8], key_pem: &[u8]) -> Result<Self, CertificateError> {
        let certified_key = parse_certified_key(chain_pem, key_pem)?;
        certified_key.keys_match().map_err(|error| match error {
            rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
                CertificateError::KeyMismatch
            }
            error => CertificateError::Invalid(error),
        })?;
        Ok(Self(Arc::new(LazyLock::new(Box::new(|| {
            Some(certified_key)
        })))))
    }

    /// Defers parsing until the first handshake, so that startup time does not depend on the
    /// number of certificates. The leaf is never parsed, so this also accepts a TLS-ALPN-01
    /// challenge certificate, whose critical extension [`Self::from_pem`] rejects.
    pub fn from_trusted_pem(chain_pem: impl Into<Vec<u8>>, key_pem: impl Into<Vec<u8>>) -> Self {
        let (chain_pem, key_pem) = (chain_pem.into(), key_pem.into());
        Self(Arc::new(LazyLock::new(Box::new(move || {
            parse_certified_key(&chain_pem, &key_pem)
                .inspect_err(|error| tracing::error!(%error, "cannot load a stored certificate"))
                .ok()
        }))))
    }

    fn get_certified_key(&self) -> Option<Arc<CertifiedKey>> {
        (**self.0).clone()
    }

    /// The leaf's DNS names in lowercase, including wildcards such as `*.example.com`.
    fn list_dns_names(&self) -> Vec<String> {
        let leaf = (**self.0).as_ref().and_then(|key| key.cert.first());
        let leaf = leaf.and_then(|leaf| webpki::EndEntityCert::try_from(leaf).ok());
        (leaf.iter().flat_map(|leaf| leaf.valid_dns_names()))
            .map(str::to_ascii_lowercase)
            .collect()
    }

    /// The leaf's `notBefore` and `notAfter`, in Unix seconds.
    fn parse_validity(&self) -> Option<Range<i64>> {
        let certified_key = self.get_certified_key()?;
        let (_, leaf) = x509_parser::parse_x509_certificate(certified_key.cert.first()?).ok()?;
        Some(leaf.validity().not_before.timestamp()..leaf.validity().not_after.timestamp())
    }
}

fn parse_certified_key(
    chain_pem: &[u8],
    key_pem: &[u8],
) -> Result<Arc<CertifiedKey>, CertificateError> {
    let chain = CertificateDer::pem_slice_iter(chain_pem).collect::<Result<Vec<_>, _>>()?;
    if chain.is_empty() {
        return Err(CertificateError::NoCertificate);
    }
    let key = PrivateKeyDer::from_pem_slice(key_pem).map_err(|error| match error {
        pem::Error::NoItemsFound => CertificateError::NoPrivateKey,
        error => error.into(),
    })?;
    let key = any_supported_type(&key).map_err(|_| CertificateError::UnsupportedKey)?;
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}

/// Shared by the event loops and the threads that update it. Hosts are lowercase ASCII, without a
/// port.
#[derive(Default)]
pub struct CertificateTable(RwLock<Entries>);

#[derive(Default)]
struct Entries {
    /// By DNS name or wildcard. One name may have several key types, such as ECDSA and RSA.
    from_files: HashMap<String, Vec<Certificate>>,
    first_from_files: Option<Certificate>,
    file_validities: Vec<Range<i64>>,
    managed: HashMap<String, Certificate>,
    challenges: HashMap<String, Certificate>,
    default_host: String,
}

impl CertificateTable {
    /// The default certificate is that of `host`, or else the first from a file.
    pub fn set_default_host(&self, host: &str) {
        self.0.write().default_host = host.to_owned();
    }

    /// Adds or replaces the managed certificate of `host`.
    pub fn set_certificate(&self, host: &str, certificate: Certificate) {
        self.0.write().managed.insert(host.to_owned(), certificate);
    }

    pub fn remove_certificate(&self, host: &str) {
        self.0.write().managed.remove(host);
    }

    /// Adds or replaces the TLS-ALPN-01 challenge certificate of `host`.
    pub fn set_challenge_certificate(&self, host: &str, certificate: Certificate) {
        (self.0.write().challenges).insert(host.to_owned(), certificate);
    }

    pub fn remove_challenge_certificate(&self, host: &str) {
        self.0.write().challenges.remove(host);
    }

    /// Replaces all certificates from files. Each serves the DNS names that it lists.
    pub fn set_file_certificates(&self, certificates: &[Certificate]) {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for certificate in certificates {
            for name in certificate.list_dns_names() {
                by_name.entry(name).or_default().push(certificate.clone());
            }
        }
        let validities =
            Vec::from_iter(certificates.iter().filter_map(Certificate::parse_validity));
        let mut entries = self.0.write();
        entries.from_files = by_name;
        entries.file_validities = validities;
        entries.first_from_files = certificates.first().cloned();
    }

    /// Returns the validity period of each certificate from a file, in Unix seconds.
    pub fn list_file_validities(&self) -> Vec<Range<i64>> {
        self.0.read().file_validities.clone()
    }

    /// Whether a certificate from a file covers `host`, which then needs no managed one.
    pub fn has_file_certificate(&self, host: &str) -> bool {
        self.0.read().find_file_certificates(host).is_some()
    }
}

impl Entries {
    fn find_file_certificates(&self, host: &str) -> Option<&Vec<Certificate>> {
        let find_wildcard = || {
            self.from_files
                .get(&format!("*.{}", host.split_once('.')?.1))
        };
        self.from_files.get(host).or_else(find_wildcard)
    }

    /// Returns the first certificate of `host` that can sign with one of the client's `schemes`.
    fn find_key(&self, host: &str, schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        (self.find_file_certificates(host).into_iter().flatten())
            .chain(self.managed.get(host))
            .filter_map(Certificate::get_certified_key)
            .find(|certified_key| certified_key.key.choose_scheme(schemes).is_some())
    }
}

impl ResolvesServerCert for CertificateTable {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let entries = self.0.read();
        let host = hello.server_name().map(|name| name.trim_end_matches('.'));
        if (hello.alpn()).is_some_and(|protocols| protocols.eq([ACME_ALPN_PROTOCOL])) {
            return entries.challenges.get(host?)?.get_certified_key();
        }
        let schemes = hello.signature_schemes();
        host.and_then(|host| entries.find_key(host, schemes))
            .or_else(|| entries.find_key(&entries.default_host, schemes))
            .or_else(|| entries.first_from_files.as_ref()?.get_certified_key())
    }
}

impl fmt::Debug for CertificateTable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("CertificateTable")).finish_non_exhaustive()
    }
}
