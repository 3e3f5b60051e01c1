//! Runs one claimed order, and stores its certificate or its error.
//!
//! The order's URL and the certificate's key are stored before validation starts. After a crash or
//! a database outage, the next claim therefore resumes the order instead of placing a second one.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use instant_acme::{
    Account, AuthorizationStatus, ChallengeStatus, ChallengeType, Identifier, NewOrder, Order,
    OrderStatus, RetryPolicy,
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use tokio::runtime::{self, Runtime};
use x509_parser::pem::parse_x509_pem;

use super::error::OrderError;
use super::transport::Transport;
use super::{AcmeConfig, CertificateRegistry, account, policy};
use crate::model::now_ms;
use crate::server::tls::Certificate;
use crate::store::{
    self, DbConnection, OrderClaim, OrderOutcome, PemCertificate, QueryTimeout, Store,
    UnfinishedOrder, Validity,
};

/// Twice the time within which the change log reaches every node.
const PROPAGATION_DELAY: Duration = Duration::from_millis(500);
const POLL_POLICY: RetryPolicy = RetryPolicy::new()
    .backoff(1.5)
    .timeout(Duration::from_secs(120));

/// What all orders of a node share.
pub struct OrderContext {
    pub config: AcmeConfig,
    pub store: Arc<Store>,
    pub registry: Arc<CertificateRegistry>,
}

struct OrderRunner<'a> {
    context: &'a OrderContext,
    claim: &'a OrderClaim,
    transport: Transport,
    /// Runs only the calls of `instant_acme`: the Postgres driver panics inside a runtime.
    runtime: Runtime,
}

/// Blocks until the order has succeeded or failed.
pub fn run_order(context: &OrderContext, claim: &OrderClaim) {
    let runtime = runtime::Builder::new_current_thread().enable_time().build();
    let result = runtime.map_err(OrderError::from).and_then(|runtime| {
        let runner = OrderRunner {
            context,
            claim,
            transport: Transport::new(&context.config),
            runtime,
        };
        (runner.obtain_certificate()).or_else(|error| runner.record_failure(error))
    });
    if let Err(error) = result {
        tracing::warn!(host = claim.host, %error, "a certificate order was interrupted");
    }
}

impl OrderRunner<'_> {
    fn obtain_certificate(&self) -> Result<(), OrderError> {
        let OrderContext { config, store, .. } = self.context;
        let (account, credentials) =
            account::load_account(config, store, &self.transport, &self.runtime)?;
        // Other orders may be waiting for the account.
        self.context.registry.wake_scheduler();
        let opened_order = self.open_order(&account);
        if (opened_order.as_ref()).is_err_and(OrderError::is_unknown_account) {
            store.write(QueryTimeout::Background, |db| {
                db.clear_acme_credentials(&config.directory_url, &credentials)
            })?;
        }
        let (mut order, private_key) = opened_order?;
        if order.state().status == OrderStatus::Pending {
            self.validate_host(&mut order)?;
        }
        if order.state().status == OrderStatus::Ready {
            let mut params = CertificateParams::new([self.claim.host.clone()])?;
            params.distinguished_name = DistinguishedName::new();
            let request = params.serialize_request(&KeyPair::from_pem(&private_key)?)?;
            self.runtime.block_on(order.finalize_csr(request.der()))?;
        }
        let chain = self
            .runtime
            .block_on(order.poll_certificate(&POLL_POLICY))?;
        self.store_certificate(&PemCertificate { chain, private_key })
    }

    /// Resumes the unfinished order, or places a new one. Also returns the certificate's PEM key.
    fn open_order(&self, account: &Account) -> Result<(Order, String), OrderError> {
        if let Some(UnfinishedOrder { url, private_key }) = self.claim.unfinished_order.clone() {
            let mut order = self.runtime.block_on(account.order(url))?;
            if order.state().status != OrderStatus::Invalid {
                return Ok((order, private_key));
            }
        }
        let identifiers = [Identifier::Dns(self.claim.host.clone())];
        let order = self
            .runtime
            .block_on(account.new_order(&NewOrder::new(&identifiers)))?;
        let unfinished_order = UnfinishedOrder {
            url: order.url().to_owned(),
            private_key: KeyPair::generate()?.serialize_pem(),
        };
        self.write_if_claimed(|db| db.set_unfinished_order(self.claim, &unfinished_order))?;
        Ok((order, unfinished_order.private_key))
    }

    /// Returns once `order` is ready to be finalized.
    fn validate_host(&self, order: &mut Order) -> Result<(), OrderError> {
        let result = self.respond_to_challenges(order).and_then(|()| {
            match self.runtime.block_on(order.poll_ready(&POLL_POLICY))? {
                OrderStatus::Ready => Ok(()),
                _ => Err(OrderError::InvalidResponse("an invalid order".into())),
            }
        });
        match result {
            Err(error @ (OrderError::Rejected(_) | OrderError::InvalidResponse(_))) => Err(self
                .runtime
                .block_on(find_validation_error(order))
                .unwrap_or(error)),
            result => result,
        }
    }

    fn respond_to_challenges(&self, order: &mut Order) -> Result<(), OrderError> {
        let mut challenge_types = [ChallengeType::Http01, ChallengeType::TlsAlpn01];
        if self.claim.prefers_tls_alpn {
            challenge_types.reverse();
        }
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) =
            self.runtime.block_on(authorizations.next()).transpose()?
        {
            if authorization.status != AuthorizationStatus::Pending {
                continue;
            }
            let offered_type = challenge_types.iter().find(|&challenge_type| {
                (authorization.challenges.iter()).any(|offered| offered.r#type == *challenge_type)
            });
            let Some(mut challenge) =
                (offered_type.cloned()).and_then(|offered| authorization.challenge(offered))
            else {
                let description = "neither an HTTP-01 nor a TLS-ALPN-01 challenge";
                return Err(OrderError::InvalidResponse(description.into()));
            };
            let response = challenge.key_authorization();
            self.write_if_claimed(|db| db.set_key_authorization(self.claim, response.as_str()))?;
            if challenge.status == ChallengeStatus::Pending {
                thread::sleep(PROPAGATION_DELAY);
                self.runtime.block_on(challenge.set_ready())?;
            }
        }
        Ok(())
    }

    fn store_certificate(&self, certificate: &PemCertificate) -> Result<(), OrderError> {
        let validity = verify_certificate(certificate).map_err(|reason| {
            OrderError::InvalidResponse(format!("an unusable certificate: {reason}"))
        })?;
        let outcome = OrderOutcome {
            next_order_at: policy::choose_renewal_time(validity),
            error: None,
            prefers_tls_alpn: self.claim.prefers_tls_alpn,
            is_resumable: false,
        };
        self.write_if_claimed(|db| {
            let is_claimed = db.finish_order(self.claim, &outcome)?;
            db.upsert_certificate(&self.claim.host, certificate, validity)?;
            Ok(is_claimed)
        })?;
        let lifetime =
            Duration::from_secs((validity.expires_at - validity.issued_at) as u64 / 1000);
        let lifetime = humantime::format_duration(lifetime);
        tracing::info!(host = self.claim.host, %lifetime, "obtained a certificate");
        Ok(())
    }

    /// Schedules a retry. Returns an `error` that is not a failure of the order: the claim then
    /// expires, and the order is resumed.
    fn record_failure(&self, error: OrderError) -> Result<(), OrderError> {
        if let OrderError::Store(_) | OrderError::ClaimLost = error {
            return Err(error);
        }
        let message = error.format_message();
        let delay_ms =
            policy::compute_retry_delay(self.claim.failure_count, self.transport.get_retry_after());
        let should_switch_challenge = matches!(error, OrderError::Validation { .. });
        let outcome = OrderOutcome {
            next_order_at: now_ms() + delay_ms,
            error: Some(&message),
            prefers_tls_alpn: self.claim.prefers_tls_alpn != should_switch_challenge,
            is_resumable: error.is_transient(),
        };
        self.write_if_claimed(|db| db.finish_order(self.claim, &outcome))?;
        tracing::warn!(
            host = self.claim.host,
            error = message,
            retryIn = %humantime::format_duration(Duration::from_secs(delay_ms as u64 / 1000)),
            "cannot obtain a certificate"
        );
        Ok(())
    }

    /// Runs `operation` in a transaction and notifies every node. Rolls back if `operation` returns
    /// false, which means that the claim is lost.
    fn write_if_claimed(
        &self,
        mut operation: impl FnMut(&mut DbConnection) -> store::Result<bool>,
    ) -> Result<(), OrderError> {
        self.context.store.write(QueryTimeout::Background, |db| {
            if !operation(db)? {
                return Err(OrderError::ClaimLost);
            }
            db.log_certificate_changes(&[&self.claim.host])?;
            Ok(())
        })
    }
}

/// Returns the error of the challenge that invalidated `order`, which the order itself may omit.
async fn find_validation_error(order: &mut Order) -> Option<OrderError> {
    let mut authorizations = order.authorizations();
    let mut authorization = authorizations.next().await?.ok()?;
    let challenges = &authorization.refresh().await.ok()?.challenges;
    challenges.iter().find_map(|challenge| {
        Some(OrderError::Validation {
            problem: challenge.error.clone()?,
            challenge_name: match challenge.r#type {
                ChallengeType::Http01 => "HTTP-01",
                _ => "TLS-ALPN-01",
            },
        })
    })
}

/// Checks that the leaf matches the private key and has not expired.
fn verify_certificate(
    certificate: &PemCertificate,
) -> Result<Validity, Box<dyn std::error::Error>> {
    let chain = certificate.chain.as_bytes();
    Certificate::from_pem(chain, certificate.private_key.as_bytes())?;
    let (_, leaf_pem) = parse_x509_pem(chain)?;
    let not_after = leaf_pem.parse_x509()?.validity().not_after;
    let validity = Validity {
        issued_at: now_ms(),
        expires_at: not_after.timestamp() * 1000,
    };
    match validity.expires_at > validity.issued_at {
        true => Ok(validity),
        false => Err(format!("it expired on {not_after}").into()),
    }
}
