//! A node's copy of the stored certificates and challenge responses, kept current by the change log.
//!
//! Handshakes, challenges and metrics are served from memory, so they survive a database outage.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::digest::{SHA256, digest};
use crossbeam::channel::{self, Receiver, Sender};
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use rcgen::{CertificateParams, CustomExtension, KeyPair};

use crate::change_log::{LogEvent, Subscriber};
use crate::server::message::Response;
use crate::server::tls::{Certificate, CertificateTable};
use crate::store::{
    self, CertificateStatus, Change, QueryTimeout, Store, StoredCertificate, Validity,
};

const CHALLENGE_PATH_PREFIX: &str = "/.well-known/acme-challenge/";

pub struct CertificateRegistry {
    store: Arc<Store>,
    table: Arc<CertificateTable>,
    statuses: Mutex<HashMap<String, CertificateStatus>>,
    /// By host, for each pending challenge: `<token>.<account key thumbprint>`.
    key_authorizations: RwLock<HashMap<String, String>>,
    has_domain_change: AtomicBool,
    wakeups: (Sender<()>, Receiver<()>),
}

impl CertificateRegistry {
    pub fn new(store: Arc<Store>, table: Arc<CertificateTable>) -> Self {
        let (statuses, key_authorizations, has_domain_change) = Default::default();
        Self {
            store,
            table,
            statuses,
            key_authorizations,
            has_domain_change,
            wakeups: channel::bounded(1),
        }
    }

    /// Returns the response if `path` is that of a pending HTTP-01 challenge.
    #[inline]
    pub fn find_challenge_response(&self, path: &str) -> Option<Response> {
        self.build_challenge_response(path.strip_prefix(CHALLENGE_PATH_PREFIX)?)
    }

    #[cold]
    fn build_challenge_response(&self, token: &str) -> Option<Response> {
        let has_token = |body: &&String| body.split('.').next() == Some(token);
        let body = (self.key_authorizations.read().values().find(has_token)).cloned()?;
        let response = Response::new(200).header("Cache-Control", "no-store");
        Some(response.body("text/plain", body.into_bytes()))
    }

    pub(super) fn list_validities(&self) -> Vec<Validity> {
        let statuses = self.statuses.lock();
        (statuses.values().filter_map(|status| status.validity)).collect()
    }

    pub(super) fn count_failing_hosts(&self) -> usize {
        let statuses = self.statuses.lock();
        (statuses
            .values()
            .filter(|status| status.last_error.is_some()))
        .count()
    }

    pub(super) fn has_file_certificate(&self, host: &str) -> bool {
        self.table.has_file_certificate(host)
    }

    /// Returns whether the domains may have changed since the previous call.
    pub(super) fn take_domain_change(&self) -> bool {
        self.has_domain_change.swap(false, Ordering::AcqRel)
    }

    pub(super) fn get_wakeup_receiver(&self) -> Receiver<()> {
        self.wakeups.1.clone()
    }

    pub(super) fn wake_scheduler(&self) {
        // If the channel is full, a wakeup is already pending.
        _ = self.wakeups.0.try_send(());
    }

    /// Reloads `hosts`, or every host for `None`.
    fn reload_hosts(&self, hosts: Option<&[&str]>) -> store::Result<()> {
        let rows = (self.store).read(QueryTimeout::Background, |db| db.read_certificates(hosts))?;
        let mut statuses = self.statuses.lock();
        let mut removed_hosts: BTreeSet<String> = match hosts {
            Some(hosts) => hosts.iter().map(|&host| host.to_owned()).collect(),
            None => statuses.keys().cloned().collect(),
        };
        for row in rows {
            let StoredCertificate { status, .. } = row;
            let host = &status.host;
            removed_hosts.remove(host);
            match row.certificate {
                Some(pem) => {
                    let certificate = Certificate::from_trusted_pem(pem.chain, pem.private_key);
                    self.table.set_certificate(host, certificate);
                }
                None => self.table.remove_certificate(host),
            }
            self.set_challenge(host, row.key_authorization);
            statuses.insert(host.clone(), status);
        }
        for host in &removed_hosts {
            self.table.remove_certificate(host);
            self.set_challenge(host, None);
            statuses.remove(host);
        }
        self.wake_scheduler();
        Ok(())
    }

    /// Publishes or withdraws the response for both challenge types.
    fn set_challenge(&self, host: &str, key_authorization: Option<String>) {
        let Some(key_authorization) = key_authorization else {
            self.key_authorizations.write().remove(host);
            return self.table.remove_challenge_certificate(host);
        };
        match build_challenge_certificate(host, &key_authorization) {
            Ok(certificate) => self.table.set_challenge_certificate(host, certificate),
            Err(error) => tracing::error!(host, %error, "cannot create a challenge certificate"),
        }
        (self.key_authorizations.write()).insert(host.to_owned(), key_authorization);
    }
}

impl Subscriber for CertificateRegistry {
    fn handle_event(&self, event: LogEvent) -> store::Result<()> {
        if event.affects_table(Change::Domains) {
            self.has_domain_change.store(true, Ordering::Release);
            self.wake_scheduler();
        }
        match event {
            LogEvent::Reset { .. } => self.reload_hosts(None),
            LogEvent::Entries(entries) => {
                let hosts = Vec::from_iter(entries.iter().flat_map(|entry| {
                    entry.changes().map_while(|change| match change {
                        Change::Certificate(host) => Some(host),
                        _ => None,
                    })
                }));
                match hosts.is_empty() {
                    true => Ok(()),
                    false => self.reload_hosts(Some(&hosts)),
                }
            }
            LogEvent::IdsAllocated | LogEvent::Pruned { .. } => Ok(()),
        }
    }
}

/// Returns the self-signed certificate of a TLS-ALPN-01 challenge (RFC 8737).
fn build_challenge_certificate(
    host: &str,
    key_authorization: &str,
) -> Result<Certificate, rcgen::Error> {
    let response_digest = digest(&SHA256, key_authorization.as_bytes());
    let mut params = CertificateParams::new([host.to_owned()])?;
    params.custom_extensions = vec![CustomExtension::new_acme_identifier(
        response_digest.as_ref(),
    )];
    let key = KeyPair::generate()?;
    let chain = params.self_signed(&key)?.pem();
    Ok(Certificate::from_trusted_pem(chain, key.serialize_pem()))
}
