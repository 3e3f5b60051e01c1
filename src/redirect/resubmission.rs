//! Recognizes a form that is submitted twice, as by a double click, so that the second submission
//! reaches the target even if the first one exhausted the link.
//!
//! Each rendered form has a random nonce, which is not stored. A submission is identified by a
//! digest of its body (the nonce and any password), its URL, and its client's network and
//! `User-Agent`, so no other client can replay it.

use std::net::IpAddr;
use std::sync::Arc;

use super::forward::Forwarder;
use super::liveness::{LiveLink, check_liveness};
use super::pages;
use crate::auth::get_client_network;
use crate::clicks::client_info::VisitorHash;
use crate::model::{CacheRecord, ClientAttributes, Country, Device, Digest, System, now_ms};
use crate::resolver::Resolver;
use crate::safety::UrlFilter;
use crate::server::message::{Method, Request, Response};
use crate::server::{Responder, WakeupBatch};
use crate::service;

/// Returns `None` unless `request` submits a form with a nonce.
pub(super) fn compute_form_digest(request: &Request, client_ip: IpAddr) -> Option<Digest> {
    let is_submission =
        request.method == Method::Post && !request.is_prefetch && pages::has_nonce(request.body);
    is_submission.then(|| {
        Digest::from_parts(&[
            b"click receipt",
            request.body,
            request.path.as_bytes(),
            request.query.unwrap_or_default().as_bytes(),
            get_client_network(client_ip).to_string().as_bytes(),
            request.user_agent,
        ])
    })
}

/// A form submitted to a link whose cache record is gone. Dropping it responds with 503.
pub(super) struct Resubmission {
    pub form_digest: Digest,
    pub client: ClientSnapshot,
    pub visitor: VisitorHash,
    pub path_suffix: Option<String>,
    pub query: Option<String>,
    pub expired_url: Option<Box<[u8]>>,
    pub url_filter: Arc<UrlFilter>,
    pub responder: Responder,
}

/// Redirects each of `resubmissions` that has a valid receipt, and responds to the others as expired.
pub(super) fn respond_to_resubmissions(resolver: &Resolver, mut resubmissions: Vec<Resubmission>) {
    resubmissions.retain(|resubmission| !resubmission.responder.is_expired());
    let form_digests = Vec::from_iter(resubmissions.iter().map(|form| form.form_digest));
    let Ok(records) = service::find_granted_records(resolver, &form_digests) else {
        return;
    };
    let mut wakeups = WakeupBatch::default();
    for mut resubmission in resubmissions {
        let response = records
            .get(&resubmission.form_digest)
            .and_then(|record| resubmission.build_redirect(record))
            .unwrap_or_else(|| pages::build_expired_response(resubmission.expired_url.as_deref()));
        resubmission.responder.send_response(response, &mut wakeups);
    }
}

impl Resubmission {
    /// Returns `None` if the link has expired or the forwarded URL is not allowed.
    fn build_redirect(&mut self, record: &[u8]) -> Option<Response> {
        let now = now_ms();
        let Ok(LiveLink::Extended { id, link }) = check_liveness(CacheRecord::decode(record)?, now)
        else {
            return None;
        };
        let mut forwarder = Forwarder::default();
        let location = forwarder.build_allowed_location(
            link.rules
                .select_target(now, self.visitor.compute_split_point(id), &mut self.client)
                .unwrap_or(link.url),
            self.path_suffix.as_deref(),
            self.query.as_deref().filter(|_| link.forward_query),
            &self.url_filter,
        );
        Some(pages::build_redirect(303, location.ok()?))
    }
}

/// An owned copy of the attributes that rules match, for use on a worker thread.
pub(super) struct ClientSnapshot {
    platform: (Device, System),
    language: Option<Vec<u8>>,
    country: Option<Country>,
}

impl ClientSnapshot {
    pub fn new(client: &mut impl ClientAttributes) -> Self {
        Self {
            platform: client.get_platform(),
            language: client.get_language().map(Vec::from),
            country: client.get_country(),
        }
    }
}

impl ClientAttributes for ClientSnapshot {
    fn get_platform(&mut self) -> (Device, System) {
        self.platform
    }

    fn get_language(&mut self) -> Option<&[u8]> {
        self.language.as_deref()
    }

    fn get_country(&mut self) -> Option<Country> {
        self.country
    }
}
