//! TLS configuration: `sslmode`, `sslrootcert`, `sslcert` and `sslkey`, with libpq's semantics.
//!
//! Below `verify-ca`, the server certificate is verified only if a root certificate file exists.
//! Unlike in libpq, `verify-full` without such a file uses the system's root certificates.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

/// libpq's default root certificate file, relative to the home directory.
const DEFAULT_ROOT_CERT_PATH: &str = ".postgresql/root.crt";

/// The values of `sslmode`, weakest first.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, PartialEq)]
pub(super) enum RootCertSource {
    System,
    File(PathBuf),
}

#[derive(Clone, Default)]
pub(super) struct TlsSettings {
    pub mode: Option<Mode>,
    pub roots: Option<RootCertSource>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// `sslnegotiation=direct`.
    pub is_direct: bool,
}

impl TlsSettings {
    pub(super) fn mode(&self) -> Mode {
        self.mode.unwrap_or(match self.roots {
            Some(RootCertSource::System) => Mode::VerifyFull,
            _ => Mode::Prefer,
        })
    }

    /// Returns an error message if the settings contradict each other.
    pub(super) fn find_conflict(&self) -> Option<&'static str> {
        if self.roots == Some(RootCertSource::System) && self.mode() != Mode::VerifyFull {
            Some("sslrootcert=system needs sslmode=verify-full")
        } else if self.is_direct && self.mode() < Mode::Require {
            Some("sslnegotiation=direct needs sslmode=require or stronger")
        } else if self.certificate.is_some() != self.key.is_some() {
            Some("sslcert and sslkey go together")
        } else {
            None
        }
    }

    /// Reads the certificate and key files that the settings name.
    pub(super) fn build_client_config(&self) -> Result<ClientConfig, String> {
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let verifier = CertificateVerifier {
            trust_store: self.load_trusted_roots()?.map(TrustStore::new),
            should_verify_hostname: self.mode() == Mode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match (&self.certificate, &self.key) {
            (Some(certificate), Some(key)) if self.mode() != Mode::Disable => {
                let key = PrivateKeyDer::from_pem_file(key)
                    .map_err(|error| format!("cannot read sslkey {key:?}: {error}"))?;
                builder
                    .with_client_auth_cert(read_certificates("sslcert", certificate)?, key)
                    .map_err(|error| format!("cannot use sslcert with sslkey: {error}"))?
            }
            _ => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(config)
    }

    /// Returns the root certificates to verify the server against, or `None` to accept any
    /// certificate.
    fn load_trusted_roots(&self) -> Result<Option<Vec<CertificateDer<'static>>>, String> {
        let roots = self.roots.clone().or_else(|| {
            let file = env::home_dir()?.join(DEFAULT_ROOT_CERT_PATH);
            file.exists().then_some(RootCertSource::File(file))
        });
        match (self.mode(), roots) {
            (Mode::Disable, _) => Ok(None),
            (_, Some(RootCertSource::File(file))) => {
                read_certificates("sslrootcert", &file).map(Some)
            }
            (Mode::VerifyFull, _) => Ok(Some(rustls_native_certs::load_native_certs().certs)),
            // Anyone can obtain a certificate from a public CA, so the system's roots are
            // insufficient without hostname verification.
            (Mode::VerifyCa, _) => Err("sslmode=verify-ca needs sslrootcert=FILE".into()),
            _ => Ok(None),
        }
    }
}

fn read_certificates(
    parameter_name: &str,
    file: &Path,
) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(certificates) if certificates.is_empty() => Err(format!(
            "{parameter_name} {file:?} holds no PEM certificate"
        )),
        Ok(certificates) => Ok(certificates),
        Err(error) => Err(format!("cannot read {parameter_name} {file:?}: {error}")),
    }
}

#[derive(Debug)]
struct TrustStore {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

impl TrustStore {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Self {
            certificates,
            roots,
        }
    }
}

#[derive(Debug)]
struct CertificateVerifier {
    trust_store: Option<TrustStore>,
    should_verify_hostname: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for CertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trust_store) = &self.trust_store else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(certificate)?;
        let (roots, algorithms) = (&trust_store.roots, self.algorithms.all);
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            algorithms,
        ) {
            // A self-signed certificate that is its own root. After checking the validity period,
            // rustls rejects a CA certificate used as a server certificate; libpq accepts it.
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if trust_store.certificates.contains(certificate) => {}
            result => result?,
        }
        if self.should_verify_hostname {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        // Verify with the raw public key: rustls cannot parse the X.509 v1 certificates that plain
        // `openssl x509 -req` creates, and `sslmode=require` must accept them.
        let anchor = webpki::anchor_from_trusted_cert(certificate)
            .map_err(|_| CertificateError::BadEncoding)?;
        let key = webpki::spki_for_anchor(&anchor);
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
