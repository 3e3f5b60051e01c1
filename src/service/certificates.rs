//! The state of automatic certificates, for administrators. No view contains a private key.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::Principal;
use crate::model::{Domain, Role, now_ms};
use crate::service::{CoreComponents, Error, Result, require_role, to_timestamp};
use crate::store::{CertificateStatus, QueryTimeout};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum CertificateState {
    /// The first order has not finished.
    Pending,
    /// No order has succeeded, and the last one failed.
    Failed,
    /// A failed renewal keeps this state until the expiry, and sets `lastError`.
    Valid,
    Expired,
}

impl CertificateState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Failed => "failed",
            Self::Valid => "valid",
            Self::Expired => "expired",
        }
    }
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CertificateView {
    pub host: String,
    pub state: CertificateState,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// The earliest time of the next renewal or retry.
    #[schema(value_type = String, format = DateTime)]
    pub next_order_at: Timestamp,
    /// Null unless the last order failed.
    pub last_error: Option<String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct CertificateList {
    pub certificates: Vec<CertificateView>,
}

pub struct CertificateService {
    core: CoreComponents,
}

impl CertificateService {
    pub(super) fn new(core: &CoreComponents) -> Self {
        Self { core: core.clone() }
    }

    /// Lists the hosts that a node with ACME has scheduled, in alphabetical order.
    pub fn list_certificates(&self, principal: &Principal) -> Result<CertificateList> {
        require_role(principal, Role::Admin)?;
        let statuses = self.core.read(|db| db.list_certificate_statuses())?;
        let views = statuses.into_iter().map(CertificateView::from_status);
        Ok(CertificateList {
            certificates: views.collect(),
        })
    }

    /// Schedules an order for `host` now, regardless of its backoff and its certificate's age.
    pub fn renew_certificate(&self, principal: &Principal, host: &str) -> Result<CertificateView> {
        require_role(principal, Role::Admin)?;
        let not_found = || Error::ResourceNotFound("automatic certificate");
        let domain: Domain = host.parse().map_err(|_| not_found())?;
        let host = domain.host().unwrap_or_default();
        self.core.store.write(QueryTimeout::Interactive, |db| {
            db.reschedule_order(host, now_ms())?;
            let row = db.read_certificates(Some(&[host]))?.pop();
            let view = CertificateView::from_status(row.ok_or_else(not_found)?.status);
            db.log_certificate_changes(&[host])?;
            Ok(view)
        })
    }
}

impl CertificateView {
    pub(super) fn from_status(status: CertificateStatus) -> Self {
        let expires_at = status.validity.map(|validity| validity.expires_at);
        Self {
            state: match expires_at {
                Some(expires_at) if expires_at > now_ms() => CertificateState::Valid,
                Some(_) => CertificateState::Expired,
                None if status.last_error.is_some() => CertificateState::Failed,
                None => CertificateState::Pending,
            },
            host: status.host,
            expires_at: expires_at.map(to_timestamp),
            next_order_at: to_timestamp(status.next_order_at),
            last_error: status.last_error,
        }
    }
}
