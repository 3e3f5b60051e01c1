//! Verification of JWTs that this node has not cached. Each is verified off the event loop, and the
//! request is then dispatched to its worker pool like any other.

use std::net::IpAddr;
use std::sync::Arc;

use super::{ApiRequest, ApiResponder, ApiWorkerPools, json};
use crate::auth::{JwtValidator, Principal, TokenError, TokenIdentity, get_client_network};
use crate::management::TooManyRequests;
use crate::model::Owner;
use crate::runtime::{FairPool, threads};
use crate::server::WakeupBatch;
use crate::server::message::Response;

/// A request that is waiting for token verification.
pub(super) enum PendingRequest {
    Complete(Box<ApiRequest>),
    /// A request whose body is not read until the token is verified.
    AwaitingBody(ApiResponder),
}

pub(super) struct UnverifiedToken {
    pub token: Vec<u8>,
    /// The team that the request selects.
    pub team: Option<Owner>,
}

/// The client's network, the token and the request. An unverified token has no owner, so the queues
/// are by network.
type VerificationJob = (IpAddr, UnverifiedToken, PendingRequest);
type VerificationPool = FairPool<IpAddr, VerificationJob>;

pub(super) struct JwtVerifier {
    pub validator: Arc<JwtValidator>,
    verify_pool: VerificationPool,
}

impl JwtVerifier {
    pub fn start(validator: &Arc<JwtValidator>, pools: &Arc<ApiWorkerPools>) -> Self {
        let jwks_pool = Arc::new(FairPool::start(threads::JWKS_POOL, {
            let (validator, pools) = (Arc::clone(validator), Arc::clone(pools));
            move |jobs: Vec<VerificationJob>| {
                for (_, UnverifiedToken { token, team }, pending) in jobs {
                    resume_request(&pools, validator.refresh_and_verify(&token), team, pending);
                }
            }
        }));
        let verify_pool = FairPool::start(threads::JWT_POOL, {
            let (validator, pools) = (Arc::clone(validator), Arc::clone(pools));
            move |jobs: Vec<VerificationJob>| {
                for (network, unverified, pending) in jobs {
                    match validator.verify_token(&unverified.token) {
                        Err(TokenError::UnknownKey) => {
                            submit_job(&jwks_pool, (network, unverified, pending))
                        }
                        result => resume_request(&pools, result, unverified.team, pending),
                    }
                }
            }
        });
        Self {
            validator: Arc::clone(validator),
            verify_pool,
        }
    }

    pub fn try_submit(&self, client_ip: IpAddr, token: UnverifiedToken, pending: PendingRequest) {
        submit_job(
            &self.verify_pool,
            (get_client_network(client_ip), token, pending),
        );
    }
}

/// A network that exceeds its share gets 429. If the queue is full the job is dropped, which responds
/// with 503.
fn submit_job(pool: &VerificationPool, job: VerificationJob) {
    for (_, _, pending) in pool.try_submit([(job.0, job)]) {
        let responder = match pending {
            PendingRequest::Complete(request) => request.responder,
            PendingRequest::AwaitingBody(responder) => responder,
        };
        responder.send_response(TooManyRequests.into(), &mut WakeupBatch::default());
    }
}

fn resume_request(
    pools: &ApiWorkerPools,
    result: Result<TokenIdentity, TokenError>,
    team: Option<Owner>,
    pending: PendingRequest,
) {
    let (responder, response) = match (resolve_principal(pools, result, team), pending) {
        (Ok(principal), PendingRequest::Complete(request)) => {
            let batched_write = pools.dispatch_request(ApiRequest {
                principal,
                ..*request
            });
            return pools.submit_writes(batched_write);
        }
        (Ok(_), PendingRequest::AwaitingBody(responder)) => (responder, Response::new(100)),
        (Err(error_response), PendingRequest::Complete(request)) => {
            (request.responder, error_response)
        }
        (Err(error_response), PendingRequest::AwaitingBody(responder)) => {
            (responder, error_response)
        }
    };
    responder.send_response(response, &mut WakeupBatch::default());
}

fn resolve_principal(
    pools: &ApiWorkerPools,
    result: Result<TokenIdentity, TokenError>,
    team: Option<Owner>,
) -> Result<Principal, Response> {
    match result {
        Ok(identity) => Ok(pools.state.keys.authenticate_token(identity, team)?),
        Err(error @ TokenError::ProviderUnavailable) => {
            Err(Response::unavailable(&error.to_string()))
        }
        Err(error) => Err(json::build_unauthorized_response(&error.to_string())),
    }
}
