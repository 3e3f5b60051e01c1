//! The expiry and failure metrics, for automatic certificates and those from files alike.

use super::{CertificateRegistry, policy};
use crate::metrics::Metrics;
use crate::model::now_ms;
use crate::server::tls::CertificateTable;
use crate::store::Validity;

/// A longer lifetime counts as this one, so that a file is not reported months before its expiry.
const MAX_FILE_LIFETIME_SECONDS: i64 = 90 * 86_400;

/// `registry` is `None` without ACME.
pub fn update_certificate_metrics(
    metrics: &Metrics,
    table: &CertificateTable,
    registry: Option<&CertificateRegistry>,
) {
    let mut validities = registry.map_or_else(Vec::new, CertificateRegistry::list_validities);
    validities.extend(table.list_file_validities().iter().map(|period| Validity {
        issued_at: period.start.max(period.end - MAX_FILE_LIFETIME_SECONDS) * 1000,
        expires_at: period.end * 1000,
    }));
    let earliest_expiry = validities.iter().map(|period| period.expires_at).min();
    let now = now_ms();
    let expiring = (validities.into_iter()).filter(|&validity| policy::is_expiring(validity, now));
    let failing_count = registry.map_or(0, CertificateRegistry::count_failing_hosts);
    (metrics.certificate_expiry_timestamp_seconds).set(earliest_expiry.unwrap_or(0) / 1000);
    metrics.certificates_expiring.set(expiring.count() as i64);
    metrics.certificates_failing.set(failing_count as i64);
}
