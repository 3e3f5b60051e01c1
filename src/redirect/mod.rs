//! Handles redirect requests: the hot path.
//!
//! A cache hit is one cache read, one append to the event loop's click buffer, and one copy of the
//! URL into the response. A miss suspends the request, which is dispatched again once its record is
//! resolved.
//!
//! On a domain with a redirect map, exact rules are tried before links, and patterns after them.
//! A domain's own files precede all of these.

mod access_checks;
mod cors;
mod forward;
mod liveness;
mod lookup;
mod map_rules;
pub mod pages;
mod password_checks;
mod preview;
mod resolution;
mod respond;
mod resubmission;

use std::sync::Arc;
use std::time::Duration;

pub use self::access_checks::AccessChecker;
use self::lookup::{LinkLookup, LinkMatch, LookupPath, UnconfirmedMiss};
use self::map_rules::{MapResponder, RuleKind};
pub use self::preview::PreviewHandler;
use self::respond::{LinkResponder, RedirectRequest};
use crate::clicks::ClickBuffer;
use crate::clicks::client_info::CountryResolver;
use crate::metrics::ResponseSource;
use crate::model::CacheRecord;
use crate::resolver::domain_registry::{DomainConfig, DomainRegistry, DomainSnapshot};
use crate::resolver::{LookupProgress, Resolver};
use crate::safety::UrlFilter;
use crate::server::message::{Method, Request, Response};
use crate::server::{Handled, RequestContext};
use crate::service::statistics::StatisticsBuffer;

/// A request that has no response after this timeout gets a 503.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(1_700);

/// One event loop's handler for redirect requests.
pub struct RedirectHandler {
    domains: DomainSnapshot,
    lookup: LinkLookup,
    responder: LinkResponder,
    preview_handler: PreviewHandler,
}

impl RedirectHandler {
    #[expect(clippy::too_many_arguments, reason = "each has a distinct type")]
    pub fn new(
        resolver: Resolver,
        domains: Arc<DomainRegistry>,
        click_buffer: ClickBuffer,
        access_checker: AccessChecker,
        preview_handler: PreviewHandler,
        country_resolver: Arc<CountryResolver>,
        url_filter: Arc<UrlFilter>,
        map_cache_ttl: Duration,
        statistics_buffer: StatisticsBuffer,
    ) -> Self {
        Self {
            domains: DomainSnapshot::new(domains),
            lookup: LinkLookup::new(resolver),
            preview_handler,
            responder: LinkResponder::new(
                click_buffer,
                access_checker,
                country_resolver,
                url_filter,
                MapResponder::new(map_cache_ttl, statistics_buffer),
            ),
        }
    }

    #[inline]
    pub fn prefetch_paths<'a>(&mut self, paths: impl Iterator<Item = &'a [u8]> + Clone) {
        if let Some(map) = self.domains.get_recent_map() {
            map.rules.prefetch_paths(paths.clone());
        }
        self.lookup.prefetch_paths(paths);
    }

    /// Whether a map rule takes precedence over the node's own route for `request`. On the default
    /// domain and on unregistered subdomains, only the root can be overridden.
    pub fn overrides_route(&mut self, request: &Request) -> bool {
        let domain_config = self.domains.find_by_host(request.host);
        let is_registered = domain_config.domain.host().is_some() && !domain_config.is_subdomain;
        (is_registered || request.path == "/")
            && self
                .responder
                .map_responder
                .has_matching_rule(domain_config, request)
    }

    /// Handles a request for any path that is not a reserved route.
    #[inline]
    pub fn handle_request(
        &mut self,
        request: &Request,
        context: RequestContext<LookupProgress>,
    ) -> Handled {
        let domain_config = self.domains.find_by_host(request.host);
        let mut stripped_request;
        let (request, fallback_path) = match strip_base_path(domain_config, request.path) {
            None => (request, None),
            Some(path) => {
                stripped_request = *request;
                stripped_request.path = path;
                if path == "/"
                    && matches!(request.method, Method::Get | Method::Head)
                    && !(self.responder.map_responder)
                        .has_matching_rule(domain_config, &stripped_request)
                {
                    return context
                        .write_response(ResponseSource::Other, &self.build_root_response(request));
                }
                (&stripped_request, Some(&request.path[1..]))
            }
        };
        let mut redirect_request = RedirectRequest {
            request,
            domain_config,
            context,
        };
        if domain_config.has_files_or_map {
            if let Some(file) =
                (domain_config.files.as_ref()).and_then(|files| files.get(request.path))
            {
                let response = match request.method {
                    Method::Get | Method::Head => &**file,
                    method => &pages::build_method_response(method),
                };
                return redirect_request
                    .context
                    .write_response(ResponseSource::Other, response);
            }
            match self
                .responder
                .try_respond_to_rule(RuleKind::Exact, redirect_request)
            {
                Ok(handled) => return handled,
                Err(unmatched_request) => redirect_request = unmatched_request,
            }
        }
        let path = request.path.get(1..).unwrap_or_default();
        let preview_path = preview::strip_preview_suffix(path);
        let domain = &domain_config.domain;
        let lookup_path = LookupPath {
            path,
            fallback: fallback_path,
            preview_suffix_length: path.len() - preview_path.unwrap_or(path).len(),
        };
        let respond = |responder: &mut LinkResponder,
                       link_match: &LinkMatch,
                       context: RequestContext<LookupProgress>| {
            if let Some(link_path) = preview_path
                && (link_match.is_preview
                    || matches!(link_match.record, CacheRecord::Absent { .. }))
            {
                return (self.preview_handler)
                    .handle_request(link_match, link_path, request, context);
            }
            responder.respond_to_link(
                link_match,
                RedirectRequest {
                    request,
                    domain_config,
                    context,
                },
            )
        };
        let lookup_result = self.lookup.lookup_or_suspend(
            domain,
            lookup_path,
            redirect_request.context,
            |link_match, context| respond(&mut self.responder, link_match, context),
        );
        lookup_result.unwrap_or_else(|UnconfirmedMiss { context, search }| {
            let redirect_request = RedirectRequest {
                request,
                domain_config,
                context,
            };
            let rule_result = self
                .responder
                .try_respond_to_rule(RuleKind::Pattern, redirect_request);
            rule_result.unwrap_or_else(|RedirectRequest { context, .. }| {
                let miss = UnconfirmedMiss { context, search };
                self.lookup
                    .confirm_miss(domain, path, miss, |link_match, context| {
                        respond(&mut self.responder, link_match, context)
                    })
            })
        })
    }

    /// Handles `/api/v1/resolve`: reports what a request for `path` would match, without counting a
    /// click.
    pub fn handle_resolve_request(
        &mut self,
        host: Option<&[u8]>,
        path: &str,
        add_headers: impl Fn(Response) -> Response,
        context: RequestContext<LookupProgress>,
    ) -> Handled {
        let domain = &self.domains.find_by_host(host).domain;
        let respond = |link_match: &LinkMatch, context: RequestContext<LookupProgress>| {
            let response = resolution::build_response(
                link_match,
                &self.responder.url_filter,
                context.now_ms(),
            );
            context.write_response(ResponseSource::Api, &add_headers(response))
        };
        (self.lookup.lookup_or_suspend(
            domain,
            LookupPath {
                path,
                fallback: None,
                preview_suffix_length: 0,
            },
            context,
            respond,
        ))
        .unwrap_or_else(|miss| self.lookup.confirm_miss(domain, path, miss, respond))
    }

    pub fn build_root_response(&mut self, request: &Request) -> Response {
        match &self.domains.find_by_host(request.host).root_target {
            Some(url) if self.responder.url_filter.find_block(url.as_str()).is_some() => {
                pages::render_blocked()
            }
            Some(url) => {
                cors::allow_any_origin(pages::build_redirect(302, url.as_str().as_bytes()))
            }
            None => pages::render_root(),
        }
    }

    pub fn end_iteration(&mut self) {
        self.lookup.end_iteration();
    }

    pub fn handle_tick(&mut self) {
        self.domains.refresh_table();
        self.responder.click_buffer.flush();
        self.responder.map_responder.statistics_buffer.flush();
    }
}

/// Returns `path` without the base URL's path, or `None` if it lacks that prefix, as after a proxy
/// has stripped it.
#[inline]
fn strip_base_path<'a>(domain_config: &DomainConfig, path: &'a str) -> Option<&'a str> {
    path.strip_prefix(domain_config.base_path.as_deref()?)
        .filter(|remainder| remainder.starts_with('/'))
}
