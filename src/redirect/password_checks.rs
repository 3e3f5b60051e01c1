//! Verifies the passwords that visitors submit.
//!
//! Only a wrong password consumes a rate limit token. The bucket is consulted after hashing, and
//! while it is empty, correct and wrong passwords get the same 429. So concurrent guesses, on any
//! number of nodes, reveal no more results than sequential ones.
//!
//! Clients are served round-robin, so that one address cannot fill the queue for the others.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::access_checks::AccessRequest;
use super::pages;
use crate::auth::{RateLimitKey, RateLimiter, get_client_network};
use crate::model::PasswordHash;
use crate::runtime::{WorkerPool, threads};
use crate::server::WakeupBatch;
use crate::service::SharedServices;

#[derive(PartialEq)]
pub(super) struct PasswordAttempt {
    pub expected_hash: PasswordHash,
    pub password: Option<String>,
    pub client_ip: IpAddr,
}

#[derive(Clone)]
pub(super) struct PasswordChecker {
    queue: Arc<Mutex<AttemptQueue>>,
    pool: WorkerPool<()>,
}

impl PasswordChecker {
    /// `on_verified` receives the requests whose password is correct.
    pub fn start(
        services: &SharedServices,
        on_verified: impl Fn(Vec<AccessRequest>) + Clone + Send + 'static,
    ) -> Self {
        let queue = Arc::new(Mutex::new(AttemptQueue::default()));
        let pool = WorkerPool::start(threads::PASSWORD_POOL, || {
            let (services, queue) = (Arc::clone(services), Arc::clone(&queue));
            let on_verified = on_verified.clone();
            move |_| {
                // The closure releases the lock before each verification.
                for (attempt, requests) in std::iter::from_fn(|| queue.lock().pop_attempt()) {
                    if let Some(services) = services.get() {
                        on_verified(verify_attempt(&services.limiter, &attempt, requests));
                    }
                }
            }
        });
        Self { queue, pool }
    }

    /// If the queue is full, `request` is dropped, which responds with 503.
    pub fn submit_attempt(&self, attempt: PasswordAttempt, request: AccessRequest) {
        self.queue.lock().push_attempt(attempt, request);
        // If this fails, a wakeup is already pending.
        drop(self.pool.try_submit(vec![()]));
    }
}

/// The pending attempts of each client network, in round-robin order. No entry is empty.
#[derive(Default)]
struct AttemptQueue(VecDeque<(IpAddr, Vec<(PasswordAttempt, AccessRequest)>)>);

impl AttemptQueue {
    fn push_attempt(&mut self, attempt: PasswordAttempt, request: AccessRequest) {
        let network = get_client_network(attempt.client_ip);
        if let Some((_, attempts)) = self.0.iter_mut().find(|(queued, _)| *queued == network) {
            if attempts.len() < threads::MAX_QUEUED_PASSWORD_ATTEMPTS_PER_CLIENT {
                attempts.push((attempt, request));
            }
        } else if self.0.len() < threads::MAX_QUEUED_PASSWORD_CLIENTS {
            self.0.push_back((network, vec![(attempt, request)]));
        }
    }

    /// Returns the next client's oldest attempt, and every queued request that made the same
    /// attempt: visitors behind one NAT who enter the same password share one hash.
    fn pop_attempt(&mut self) -> Option<(PasswordAttempt, Vec<AccessRequest>)> {
        let (network, mut attempts) = self.0.pop_front()?;
        let (attempt, request) = attempts.remove(0);
        let mut requests = vec![request];
        let duplicates = attempts.extract_if(.., |(queued, _)| *queued == attempt);
        requests.extend(duplicates.map(|(_, request)| request));
        if !attempts.is_empty() {
            self.0.push_back((network, attempts));
        }
        Some((attempt, requests))
    }
}

/// Returns `requests` if `attempt` is accepted, and otherwise responds to them.
fn verify_attempt(
    limiter: &RateLimiter,
    attempt: &PasswordAttempt,
    mut requests: Vec<AccessRequest>,
) -> Vec<AccessRequest> {
    requests.retain(|request| !request.responder.is_expired());
    if requests.is_empty() {
        return requests;
    }
    let limit_key = RateLimitKey::Address(attempt.client_ip);
    // The first check only saves the hash. The second one enforces the limit.
    let result = limiter.check_available(limit_key).and_then(|()| {
        let password = attempt.password.as_deref();
        match password.is_some_and(|password| attempt.expected_hash.verify_password(password)) {
            true => limiter.check_available(limit_key).map(|()| true),
            false => limiter.try_acquire(limit_key, 1).map(|()| false),
        }
    });
    if result == Ok(true) {
        return requests;
    }
    let mut wakeups = WakeupBatch::default();
    for request in requests {
        let page = result.map_or_else(pages::render_too_many_attempts, |_| {
            pages::render_wrong_password()
        });
        request.responder.send_response(page, &mut wakeups);
    }
    Vec::new()
}
