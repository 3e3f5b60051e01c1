//! Queries for automatic certificates, as nodes serve them and administrators see them.
//!
//! `acme_orders` has a row for each host that should have a certificate. A transaction that writes
//! both tables locks that row first.

use crate::model::Millis;
use crate::store::connection::{Param, Row};
use crate::store::{DbConnection, Result};

const STATUS_COLUMNS: &str = "host, issued_at, expires_at, next_order_at, last_error";
const JOINED_TABLES: &str = "carom.acme_orders LEFT JOIN carom.certificates USING (host)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    /// When it was received. Its `notBefore` may be backdated.
    pub issued_at: Millis,
    pub expires_at: Millis,
}

pub struct PemCertificate {
    pub chain: String,
    pub private_key: String,
}

#[derive(Clone, Debug)]
pub struct CertificateStatus {
    pub host: String,
    /// `None` until the first order succeeds.
    pub validity: Option<Validity>,
    pub next_order_at: Millis,
    /// `None` unless the last order failed.
    pub last_error: Option<String>,
}

pub struct StoredCertificate {
    pub status: CertificateStatus,
    pub certificate: Option<PemCertificate>,
    /// The response to the host's pending challenge.
    pub key_authorization: Option<String>,
}

impl DbConnection<'_> {
    /// Returns the status of every host, ordered by host.
    pub fn list_certificate_statuses(&mut self) -> Result<Vec<CertificateStatus>> {
        let sql = format!("SELECT {STATUS_COLUMNS} FROM {JOINED_TABLES} ORDER BY host");
        self.query_all(&sql, &[], read_status)
    }

    /// Returns the rows of `hosts`, or all rows for `None`.
    pub fn read_certificates(&mut self, hosts: Option<&[&str]>) -> Result<Vec<StoredCertificate>> {
        let mut sql = format!(
            "SELECT {STATUS_COLUMNS}, chain, private_key, key_authorization FROM {JOINED_TABLES}"
        );
        let params = hosts.map(|hosts| Param::from_texts(hosts.iter().copied()));
        if params.is_some() {
            sql += &format!(" WHERE host {}($1)", self.dialect().in_array);
        }
        self.query_all(&sql, params.as_slice(), |row| {
            let pem_texts = row.get_optional_text(5)?.zip(row.get_optional_text(6)?);
            Ok(StoredCertificate {
                status: read_status(row)?,
                certificate: pem_texts.map(|(chain, private_key)| PemCertificate {
                    chain: chain.to_owned(),
                    private_key: private_key.to_owned(),
                }),
                key_authorization: row.get_optional_text(7)?.map(str::to_owned),
            })
        })
    }

    pub fn upsert_certificate(
        &mut self,
        host: &str,
        certificate: &PemCertificate,
        validity: Validity,
    ) -> Result<()> {
        self.execute(
            "INSERT INTO carom.certificates (host, issued_at, expires_at, chain, private_key) \
             VALUES ($1, $2, $3, $4, $5) ON CONFLICT (host) DO UPDATE \
             SET issued_at = $2, expires_at = $3, chain = $4, private_key = $5",
            &[
                Param::Text(host),
                Param::Int(validity.issued_at),
                Param::Int(validity.expires_at),
                Param::Text(&certificate.chain),
                Param::Text(&certificate.private_key),
            ],
        )
    }

    /// Deletes the certificates of `hosts` and cancels their orders. Returns whether any had one.
    pub fn delete_certificates(&mut self, hosts: &[&str]) -> Result<bool> {
        let mut has_deleted = false;
        for table in ["acme_orders", "certificates"] {
            let sql = format!(
                "DELETE FROM carom.{table} WHERE host {}($1) RETURNING 1",
                self.dialect().in_array
            );
            has_deleted |= self.query_exists(&sql, &[Param::from_texts(hosts.iter().copied())])?;
        }
        Ok(has_deleted)
    }
}

fn read_status(row: &dyn Row) -> Result<CertificateStatus> {
    let period = row.get_optional_int(1)?.zip(row.get_optional_int(2)?);
    Ok(CertificateStatus {
        host: row.get_text(0)?.to_owned(),
        validity: period.map(|(issued_at, expires_at)| Validity {
            issued_at,
            expires_at,
        }),
        next_order_at: row.get_int(3)?,
        last_error: row.get_optional_text(4)?.map(str::to_owned),
    })
}
