//! Automatic certificates by ACME (RFC 8555), for the base URL's host and each registered domain.
//!
//! The account, the schedule, the pending challenges and the certificates are in the database. The
//! `scheduler` claims each due order for one node, `order` runs it on a thread of its own, and the
//! change log carries challenges and certificates to the `registry` of every node.

mod account;
mod error;
mod metrics;
mod order;
mod policy;
mod registry;
mod scheduler;
mod transport;

use ureq::tls::RootCerts;

pub use self::metrics::update_certificate_metrics;
pub use self::registry::CertificateRegistry;
pub use self::scheduler::start_scheduler;
pub use self::transport::read_ca_file;

#[derive(Clone)]
pub struct AcmeConfig {
    pub directory_url: String,
    pub email: Option<String>,
    /// The roots that verify the directory's server. `None` selects the system trust store.
    pub ca_certificates: Option<RootCerts>,
}
