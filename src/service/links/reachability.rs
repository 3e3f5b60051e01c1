//! Reachability checks: which targets are probed, and which results reject a create or an edit.
//!
//! A probe takes seconds, so it never runs in a transaction or on a thread that others wait for.

use std::thread;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use crate::auth::{Principal, RateLimit, RateLimitKey};
use crate::model::{Code, Domain, Kind, Link, LinkKey, Owner, TargetError, now_ms};
use crate::runtime::threads;
use crate::safety::ProbeOutcome;
use crate::service::{Error, Fields, LinkService, Result, ValidatedLink};

/// No probe for an API request starts after this timeout. The sweep checks the remaining targets.
const REQUEST_PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for an import's chunk on a single host, at [`PER_HOST_PROBE_RATE`].
const IMPORT_PROBE_TIMEOUT: Duration = Duration::from_hours(24);
const MAX_CONCURRENT_PROBES: usize = 8;
const PER_HOST_PROBE_RATE: RateLimit = RateLimit {
    capacity: 10,
    refill_per_second: 2.0,
};

/// Each variant has its own rate limit bucket per host, so that a sweep cannot starve creates. The
/// `Debug` text is part of the bucket name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::service) enum ProbeTrigger {
    Call,
    Sweep,
    Import,
}

/// The outcome of each URL that was probed.
pub(in crate::service) struct ProbeResults(HashMap<String, ProbeOutcome>);

impl ProbeResults {
    /// An anonymous client cannot get a link whose probe was skipped for a reason that it controls.
    pub(in crate::service) fn check_link(&self, link: &Link, is_anonymous: bool) -> Result<()> {
        for (index, url) in link.urls().enumerate() {
            let error = match self.0.get(url).filter(|_| may_probe(link)) {
                Some(ProbeOutcome::Blocked(block)) => TargetError::Blocked(block.reason.clone()),
                Some(ProbeOutcome::Missing(reason)) => TargetError::Missing(reason.clone()),
                Some(ProbeOutcome::Private) if is_anonymous => TargetError::Private,
                Some(ProbeOutcome::RateLimited(retry_after)) if is_anonymous => {
                    return Err(Error::RateLimited(*retry_after));
                }
                _ => continue,
            };
            return Err(match index {
                0 => Error::invalid_field("url", error),
                _ => Error::invalid_field("rules", format!("lead to {url}, which {error}")),
            });
        }
        Ok(())
    }

    pub(in crate::service) fn iter_outcomes<'a>(
        &'a self,
        link: &'a Link,
    ) -> impl Iterator<Item = (&'a str, &'a ProbeOutcome)> {
        (link.urls()).map(|url| (url, self.0.get(url).unwrap_or(&ProbeOutcome::Unknown)))
    }
}

/// A probe could consume the single-use target of an access-controlled link. The target of a link
/// that has not started may not exist yet, and that of a path-forwarding link need not exist at
/// all.
pub(in crate::service) fn may_probe(link: &Link) -> bool {
    let (options, now) = (&link.options, now_ms());
    !link.as_record_source().is_gone()
        && options.kind == Kind::Redirect
        && !(options.confirm || options.max_clicks.is_some() || options.forward_path)
        && options.starts_at.is_none_or(|starts_at| starts_at <= now)
        && link.expires_at.is_none_or(|expires_at| now < expires_at)
}

impl LinkService {
    /// Replaces each entry that has a definitely invalid target with its error.
    pub(super) fn probe_new_links<E: From<Error>>(
        &self,
        validated_links: &mut [Result<ValidatedLink, E>],
    ) {
        if self.targets.prober.is_none() {
            return;
        }
        let links = validated_links
            .iter()
            .flatten()
            .map(|validated| &validated.link);
        let probe_results = self.probe_targets(links, ProbeTrigger::Call, REQUEST_PROBE_TIMEOUT);
        for validated in validated_links {
            if let Ok(ValidatedLink { link, .. }) = validated
                && let Err(error) = probe_results.check_link(link, link.owner == Owner::ANONYMOUS)
            {
                *validated = Err(error.into());
            }
        }
    }

    /// Probes every target, waiting for each host's rate limit. Returns `None` if probing is off.
    pub(in crate::service) fn probe_imported_links<'a>(
        &self,
        links: impl Iterator<Item = &'a Link>,
    ) -> Option<ProbeResults> {
        (self.targets.prober.as_ref())
            .map(|_| self.probe_targets(links, ProbeTrigger::Import, IMPORT_PROBE_TIMEOUT))
    }

    /// Probes an edit's new targets on a copy of the link, or on an empty link if `key` is
    /// `None`.
    pub(super) fn probe_edited_targets(
        &self,
        principal: &Principal,
        fields: &Fields,
        key: Option<&LinkKey>,
    ) -> Result<()> {
        if self.targets.prober.is_none() || fields.url.is_none() && fields.rules.is_none() {
            return Ok(());
        }
        let old = match key {
            Some(key) => self.get_link(principal, key)?,
            None => Link::new_empty(
                0,
                Domain::default(),
                Code::new_unchecked(""),
                principal.owner.clone(),
                0,
            ),
        };
        let mut new = old.clone();
        // The edit itself reports any other validation error.
        if self
            .apply_fields(principal, fields, &mut new, now_ms())
            .is_err()
            || old.urls().eq(new.urls())
        {
            return Ok(());
        }
        let probe_results = self.probe_targets(
            std::iter::once(&new),
            ProbeTrigger::Call,
            REQUEST_PROBE_TIMEOUT,
        );
        probe_results.check_link(&new, false)
    }

    pub(in crate::service) fn probe_targets<'a>(
        &self,
        links: impl Iterator<Item = &'a Link>,
        trigger: ProbeTrigger,
        timeout: Duration,
    ) -> ProbeResults {
        let Some(prober) = &self.targets.prober else {
            return ProbeResults(HashMap::default());
        };
        let deadline = Instant::now() + timeout;
        let acquire_host_permit = |host: &str| loop {
            let bucket = format!("{trigger:?} {host}");
            match self
                .limiter
                .try_acquire(RateLimitKey::Host(&bucket, PER_HOST_PROBE_RATE), 1)
            {
                Err(retry_after)
                    if trigger != ProbeTrigger::Call && Instant::now() + retry_after < deadline =>
                {
                    thread::sleep(retry_after);
                }
                outcome => return outcome,
            }
        };
        let urls: HashSet<_> = links
            .filter(|link| may_probe(link))
            .flat_map(Link::urls)
            .collect();
        let (pending_urls, outcomes) = (Mutex::new(urls.iter()), Mutex::new(HashMap::default()));
        let next_url = || {
            pending_urls
                .lock()
                .next()
                .filter(|_| Instant::now() < deadline)
        };
        let run_worker = || {
            while let Some(&url) = next_url() {
                let url_filter = &self.targets.url_filter;
                let outcome = prober.probe_target(url, acquire_host_permit, |hop| {
                    url_filter.find_redirect_block(hop)
                });
                // Recheck: the sweep for a block added during the probe cannot see a link that is
                // not stored yet.
                let outcome = url_filter
                    .find_block(url)
                    .map_or(outcome, ProbeOutcome::Blocked);
                outcomes.lock().insert(url.to_owned(), outcome);
            }
        };
        thread::scope(|scope| {
            for _ in 1..urls.len().min(MAX_CONCURRENT_PROBES) {
                // If the spawn fails, probing only takes longer.
                drop(
                    thread::Builder::new()
                        .name(threads::TARGET_PROBE.into())
                        .spawn_scoped(scope, run_worker),
                );
            }
            run_worker();
        });
        ProbeResults(outcomes.into_inner())
    }
}
