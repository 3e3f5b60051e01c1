//! Responds to a request that matches a rule of its domain's redirect map.

use std::time::Duration;

use super::cors::{self, ANY_ORIGIN_HEADER, NO_STORE_HEADERS};
use super::pages::PrebuiltPages;
use super::respond::RedirectRequest;
use crate::metrics::ResponseSource;
use crate::redirect_map::{MapRequest, MatchBuffers, RuleMatch};
use crate::resolver::domain_registry::{DomainConfig, normalize_hostname};
use crate::safety::UrlFilter;
use crate::server::Handled;
use crate::server::message::Request;
use crate::service::statistics::StatisticsBuffer;

/// Exact rules take precedence over links, and links over all other rules.
#[derive(Clone, Copy)]
pub(super) enum RuleKind {
    Exact,
    Pattern,
}

pub(super) struct MapResponder {
    pub statistics_buffer: StatisticsBuffer,
    buffers: MatchBuffers,
    hostname_buffer: Vec<u8>,
    permanent_redirect_header: String,
}

impl MapResponder {
    pub fn new(cache_ttl: Duration, statistics_buffer: StatisticsBuffer) -> Self {
        Self {
            statistics_buffer,
            buffers: MatchBuffers::default(),
            hostname_buffer: Vec::new(),
            permanent_redirect_header: format!(
                "Cache-Control: public, max-age={}\r\n{ANY_ORIGIN_HEADER}",
                cache_ttl.as_secs()
            ),
        }
    }

    /// A corrupt map is assumed to have a rule for the root.
    pub fn has_matching_rule(&mut self, domain_config: &DomainConfig, request: &Request) -> bool {
        if domain_config.has_corrupt_map() {
            return request.path == "/";
        }
        [RuleKind::Exact, RuleKind::Pattern]
            .into_iter()
            .any(|kind| {
                find_rule(
                    &mut self.buffers,
                    &mut self.hostname_buffer,
                    kind,
                    domain_config,
                    request,
                )
                .is_some()
            })
    }

    /// Returns `redirect_request` as the error if no rule of this `kind` matches.
    #[inline]
    pub fn try_respond<'a, 'e>(
        &mut self,
        kind: RuleKind,
        redirect_request: RedirectRequest<'a, 'e>,
        url_filter: &UrlFilter,
        pages: &PrebuiltPages,
    ) -> Result<Handled, RedirectRequest<'a, 'e>> {
        let (domain_config, request) = (redirect_request.domain_config, redirect_request.request);
        let Some(rule) = find_rule(
            &mut self.buffers,
            &mut self.hostname_buffer,
            kind,
            domain_config,
            request,
        ) else {
            return Err(redirect_request);
        };
        if let Some(map) = &domain_config.map {
            self.statistics_buffer.record_hit(map, rule.rule_index);
        }
        let (context, source) = (redirect_request.context, ResponseSource::Lru);
        let headers = match rule.status {
            404 => return Ok(context.write_response(source, &pages.not_found)),
            410 => return Ok(context.write_response(source, &pages.removed)),
            301 | 308 => self.permanent_redirect_header.as_bytes(),
            _ => NO_STORE_HEADERS,
        };
        if let Some(response) = cors::build_preflight_response(request) {
            return Ok(context.write_response(source, &response));
        }
        // The target may have been blocked after the map was applied.
        if url_filter.is_blocked(rule.location) {
            return Ok(context.write_response(source, &pages.blocked));
        }
        Ok(context.write_redirect(source, rule.status, rule.location, headers))
    }
}

#[inline]
fn find_rule<'a>(
    buffers: &'a mut MatchBuffers,
    hostname_buffer: &mut Vec<u8>,
    kind: RuleKind,
    domain_config: &'a DomainConfig,
    request: &Request,
) -> Option<RuleMatch<'a>> {
    let map = domain_config.map.as_ref()?;
    let map_request = MapRequest {
        host: match request.host {
            Some(host) if domain_config.is_subdomain => normalize_hostname(host, hostname_buffer),
            _ => map.host.as_bytes(),
        },
        is_subdomain: domain_config.is_subdomain,
        path: request.path.as_bytes(),
        query: request.query.unwrap_or_default().as_bytes(),
    };
    match kind {
        RuleKind::Exact => map.rules.find_exact(buffers, map_request),
        RuleKind::Pattern => map.rules.find_pattern(buffers, map_request),
    }
}
