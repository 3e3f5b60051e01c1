//! Loads `--tls-cert` and `--tls-key` into the certificate table, and reloads them when they change.
//!
//! A pair that fails to reload keeps its previous certificate, and does not affect the other pairs.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::{Certificate, CertificateError, CertificateTable};

#[derive(Clone, Debug)]
pub struct KeyPairPaths {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum CertificateFileError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot use --tls-cert {} with --tls-key {}: {cause}", paths.certificate.display(), paths.key.display())]
    Invalid {
        paths: KeyPairPaths,
        cause: CertificateError,
    },
}

/// The inode, size and change time of the certificate file and of the key file, if they exist.
type FileVersions = [Option<(u64, u64, i64, i64)>; 2];

impl KeyPairPaths {
    fn load_certificate(&self) -> Result<Certificate, CertificateFileError> {
        let read_file = |path: &Path| {
            fs::read(path).map_err(|cause| CertificateFileError::Read {
                path: path.to_owned(),
                cause,
            })
        };
        Certificate::from_pem(&read_file(&self.certificate)?, &read_file(&self.key)?).map_err(
            |cause| CertificateFileError::Invalid {
                paths: self.clone(),
                cause,
            },
        )
    }

    fn read_versions(&self) -> FileVersions {
        [&self.certificate, &self.key].map(|path| {
            let file = fs::metadata(path).ok()?;
            Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
        })
    }
}

struct WatchedPair {
    paths: KeyPairPaths,
    certificate: Certificate,
    /// At the last attempt to load the pair.
    loaded_versions: FileVersions,
    /// At the last poll.
    polled_versions: FileVersions,
}

pub struct CertificateFiles {
    table: Arc<CertificateTable>,
    pairs: Vec<WatchedPair>,
}

impl CertificateFiles {
    pub fn load(
        pairs: &[KeyPairPaths],
        table: Arc<CertificateTable>,
    ) -> Result<Self, CertificateFileError> {
        let load_pair = |paths: &KeyPairPaths| {
            let versions = paths.read_versions();
            Ok(WatchedPair {
                paths: paths.clone(),
                certificate: paths.load_certificate()?,
                loaded_versions: versions,
                polled_versions: versions,
            })
        };
        let pairs = pairs.iter().map(load_pair).collect::<Result<_, _>>()?;
        let files = Self { table, pairs };
        files.update_table();
        Ok(files)
    }

    /// Reloads every pair if `is_forced`. Otherwise reloads those that changed and were then stable
    /// for one poll, since a renewal writes two files.
    pub fn reload_files(&mut self, is_forced: bool) {
        let mut reloaded_paths = Vec::new();
        for pair in &mut self.pairs {
            let versions = pair.paths.read_versions();
            let is_stable = std::mem::replace(&mut pair.polled_versions, versions) == versions;
            if is_forced || (is_stable && versions != pair.loaded_versions) {
                pair.loaded_versions = versions;
                match pair.paths.load_certificate() {
                    Ok(certificate) => {
                        pair.certificate = certificate;
                        reloaded_paths.push(pair.paths.certificate.clone());
                    }
                    Err(error) => tracing::error!("keeping the previous certificate: {error}"),
                }
            }
        }
        if !reloaded_paths.is_empty() {
            self.update_table();
        }
        for path in reloaded_paths {
            tracing::info!(path = %path.display(), "reloaded a certificate");
        }
    }

    fn update_table(&self) {
        let certificates = self.pairs.iter().map(|pair| pair.certificate.clone());
        (self.table).set_file_certificates(&certificates.collect::<Vec<_>>());
    }
}
