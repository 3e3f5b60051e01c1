//! Access checks that must pass before a target URL is disclosed: a password, a click limit, or a
//! confirmation button. The checks block, so they run in worker pools.

use super::pages;
use super::password_checks::{PasswordAttempt, PasswordChecker};
use super::resubmission::{Resubmission, respond_to_resubmissions};
use crate::clicks::{Click, ClickBuffer, ClickDetails, ClickSender};
use crate::model::now_ms;
use crate::resolver::Resolver;
use crate::runtime::{WorkerPool, threads};
use crate::server::message::Response;
use crate::server::{Responder, WakeupBatch};
use crate::service::{self, ClickClaim, ClickDecision, SharedServices};

/// A request that receives `redirect` if its checks pass. Dropping it responds with 503.
pub(super) struct AccessRequest {
    /// `None` if the link has no click limit.
    pub claim: Option<ClickClaim>,
    pub click: Click,
    pub referrer: Box<[u8]>,
    /// See [`ClickDetails`].
    pub key: Box<str>,
    pub target: Box<[u8]>,
    pub has_rules: bool,
    pub redirect: Response,
    pub expired_url: Option<Box<[u8]>>,
    pub responder: Responder,
}

#[derive(Clone)]
pub struct AccessChecker {
    password_checker: PasswordChecker,
    grant_pool: WorkerPool<AccessRequest>,
    resubmission_pool: WorkerPool<Resubmission>,
}

impl AccessChecker {
    /// `services` is set after the first database connection, which precedes any successful lookup.
    pub fn start(
        resolver: &Resolver,
        click_sender: &ClickSender,
        services: &SharedServices,
    ) -> Self {
        let grant_pool = WorkerPool::start(threads::CLICK_GRANT_POOL, || {
            let (resolver, mut click_buffer) =
                (resolver.clone(), ClickBuffer::new(click_sender.clone()));
            move |requests| grant_access(&resolver, &mut click_buffer, requests)
        });
        let password_checker = PasswordChecker::start(services, {
            let grant_pool = grant_pool.clone();
            move |requests| drop(grant_pool.try_submit(requests))
        });
        let resubmission_pool = WorkerPool::start(threads::RESUBMISSION_POOL, || {
            let resolver = resolver.clone();
            move |resubmissions| respond_to_resubmissions(&resolver, resubmissions)
        });
        Self {
            password_checker,
            grant_pool,
            resubmission_pool,
        }
    }

    pub(super) fn submit_resubmission(&self, resubmission: Resubmission) {
        drop(self.resubmission_pool.try_submit(vec![resubmission]));
    }

    pub(super) fn submit_request(&self, request: AccessRequest, attempt: Option<PasswordAttempt>) {
        match attempt {
            Some(attempt) => self.password_checker.submit_attempt(attempt, request),
            None => drop(self.grant_pool.try_submit(vec![request])),
        }
    }
}

fn grant_access(
    resolver: &Resolver,
    click_buffer: &mut ClickBuffer,
    mut requests: Vec<AccessRequest>,
) {
    // A request that has timed out with 503 must not consume the click limit.
    requests.retain(|request| !request.responder.is_expired());
    let (limited, unlimited): (Vec<_>, Vec<_>) = requests
        .into_iter()
        .partition(|request| request.claim.is_some());
    send_responses(
        click_buffer,
        unlimited,
        std::iter::repeat(ClickDecision::Granted),
    );
    let claims: Vec<_> = limited.iter().filter_map(|request| request.claim).collect();
    if !claims.is_empty()
        && let Ok(decisions) = service::consume_click_limit(resolver, &claims)
    {
        send_responses(click_buffer, limited, decisions);
    }
}

fn send_responses(
    click_buffer: &mut ClickBuffer,
    requests: Vec<AccessRequest>,
    decisions: impl IntoIterator<Item = ClickDecision>,
) {
    let decisions: Vec<_> = requests.into_iter().zip(decisions).collect();
    for (request, _) in decisions
        .iter()
        .filter(|(_, decision)| *decision == ClickDecision::Granted)
    {
        let details = ClickDetails {
            timestamp: now_ms(),
            key: &request.key,
            target: &request.target,
            has_rules: request.has_rules,
        };
        click_buffer.record_click(request.click, &request.referrer, details);
    }
    // Flush before responding, so that a shutdown that waits for the responses does not lose these
    // clicks.
    click_buffer.flush();
    let mut wakeups = WakeupBatch::default();
    for (request, decision) in decisions {
        let response = match decision {
            ClickDecision::Granted | ClickDecision::Repeated => request.redirect,
            ClickDecision::Denied => pages::build_expired_response(request.expired_url.as_deref()),
        };
        request.responder.send_response(response, &mut wakeups);
    }
}
