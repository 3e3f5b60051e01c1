//! Builds the response to a redirect request from the matching record.

use std::io::Write;
use std::sync::Arc;

use super::access_checks::{AccessChecker, AccessRequest};
use super::cors::{self, ANY_ORIGIN_HEADER, NO_STORE_HEADERS};
use super::forward::Forwarder;
use super::liveness::{LinkError, LiveLink, check_liveness, find_expired_url};
use super::map_rules::{MapResponder, RuleKind};
use super::pages::{self, PrebuiltPages};
use super::password_checks::PasswordAttempt;
use super::resubmission::{ClientSnapshot, Resubmission, compute_form_digest};
use super::{LinkMatch, RESPONSE_TIMEOUT};
use crate::clicks::client_info::{
    CountryResolver, UserAgentClassifier, UserAgentInfo, VisitorHash, parse_preferred_language,
};
use crate::clicks::{Click, ClickBuffer, ClickDetails};
use crate::metrics::ResponseSource;
use crate::model::{
    ClientAttributes, Country, Device, ExtendedLink, Kind, LinkId, Millis, PasswordHash, System,
    is_reserved_path,
};
use crate::resolver::LookupProgress;
use crate::resolver::domain_registry::DomainConfig;
use crate::safety::UrlFilter;
use crate::server::message::{Method, Request, Response};
use crate::server::{Handled, RequestContext};
use crate::service::ClickClaim;

/// Limits caching of permanent redirects, so that they can still be corrected.
const MAX_AGE_SECONDS: Millis = 3600;

pub(super) struct RedirectRequest<'a, 'e> {
    pub request: &'a Request<'a>,
    pub domain_config: &'a DomainConfig,
    pub context: RequestContext<'e, LookupProgress>,
}

pub(super) struct LinkResponder {
    pub click_buffer: ClickBuffer,
    pub url_filter: Arc<UrlFilter>,
    pub map_responder: MapResponder,
    user_agents: UserAgentClassifier,
    country_resolver: Arc<CountryResolver>,
    forwarder: Forwarder,
    access_checker: AccessChecker,
    pages: PrebuiltPages,
    headers: Vec<u8>,
}

impl LinkResponder {
    pub fn new(
        click_buffer: ClickBuffer,
        access_checker: AccessChecker,
        country_resolver: Arc<CountryResolver>,
        url_filter: Arc<UrlFilter>,
        map_responder: MapResponder,
    ) -> Self {
        let (user_agents, forwarder, headers) = (
            UserAgentClassifier::new(),
            Forwarder::default(),
            Vec::with_capacity(128),
        );
        Self {
            click_buffer,
            url_filter,
            map_responder,
            user_agents,
            country_resolver,
            forwarder,
            access_checker,
            pages: PrebuiltPages::new(),
            headers,
        }
    }

    #[inline]
    pub fn respond_to_link(
        &mut self,
        link_match: &LinkMatch,
        redirect_request: RedirectRequest,
    ) -> Handled {
        let (source, method) = (link_match.source, redirect_request.request.method);
        match check_liveness(link_match.record, redirect_request.context.now_ms()) {
            Ok(LiveLink::Plain { id, url }) => {
                match method {
                    Method::Get => {
                        let RedirectRequest {
                            request, context, ..
                        } = &redirect_request;
                        let mut client = ClientInfo::new(
                            request,
                            context,
                            &mut self.user_agents,
                            &self.country_resolver,
                        );
                        let details = ClickDetails {
                            timestamp: context.now_ms(),
                            key: link_match.key,
                            target: url,
                            has_rules: false,
                        };
                        self.click_buffer.record_click(
                            client.build_click(id),
                            request.referrer,
                            details,
                        );
                    }
                    Method::Head => {}
                    _ => {
                        let response = cors::build_preflight_response(redirect_request.request)
                            .unwrap_or_else(|| pages::build_method_response(method));
                        return redirect_request.context.write_response(source, &response);
                    }
                }
                redirect_request
                    .context
                    .write_redirect(source, 302, url, NO_STORE_HEADERS)
            }
            Ok(LiveLink::Extended { id, link }) => {
                self.respond_to_extended_link(id, &link, link_match, redirect_request)
            }
            Err(LinkError::Gone) if method == Method::Post => {
                self.respond_to_gone_link_form(link_match, redirect_request)
            }
            Err(LinkError::Gone)
                if let Some(url) = find_expired_url(link_match.record, &self.url_filter) =>
            {
                let RedirectRequest {
                    request, context, ..
                } = redirect_request;
                if matches!(method, Method::Get | Method::Head) {
                    return context.write_redirect(source, 302, url, NO_STORE_HEADERS);
                }
                let preflight_response = cors::build_preflight_response(request);
                context.write_response(
                    source,
                    preflight_response.as_ref().unwrap_or(&self.pages.gone),
                )
            }
            // Includes a link that has not started, which must look like an unknown path.
            Err(LinkError::NotFound) => self.respond_to_unknown_path(source, redirect_request),
            Err(error) => self.respond_with_error(error, source, redirect_request),
        }
    }

    /// Returns `redirect_request` as the error if no rule of this `kind` matches.
    #[inline]
    pub fn try_respond_to_rule<'a, 'e>(
        &mut self,
        kind: RuleKind,
        redirect_request: RedirectRequest<'a, 'e>,
    ) -> Result<Handled, RedirectRequest<'a, 'e>> {
        (self.map_responder).try_respond(kind, redirect_request, &self.url_filter, &self.pages)
    }

    pub fn respond_to_unknown_path(
        &mut self,
        source: ResponseSource,
        redirect_request: RedirectRequest,
    ) -> Handled {
        self.try_respond_to_rule(RuleKind::Pattern, redirect_request)
            .unwrap_or_else(|redirect_request| {
                let RedirectRequest {
                    request,
                    domain_config,
                    ..
                } = redirect_request;
                if domain_config.has_corrupt_map() {
                    return (redirect_request.context)
                        .write_response(source, &super::pages::UNAVAILABLE_PAGE);
                }
                // After a probe, the proxy passes the request on to an application that may know the path.
                if matches!(request.method, Method::Get | Method::Head) && !is_proxy_probe(request)
                {
                    (self.map_responder.statistics_buffer).record_miss(domain_config, request);
                }
                self.respond_with_error(LinkError::NotFound, source, redirect_request)
            })
    }

    /// The link may be gone because an earlier submission of the same form exhausted it.
    #[cold]
    fn respond_to_gone_link_form(
        &mut self,
        link_match: &LinkMatch,
        RedirectRequest {
            request, context, ..
        }: RedirectRequest,
    ) -> Handled {
        let expired_url = find_expired_url(link_match.record, &self.url_filter);
        let Some(form_digest) = compute_form_digest(request, context.client_ip(request)) else {
            return context.write_response(
                link_match.source,
                &pages::build_expired_response(expired_url),
            );
        };
        let mut client = ClientInfo::new(
            request,
            &context,
            &mut self.user_agents,
            &self.country_resolver,
        );
        let (visitor, client) = (client.visitor, ClientSnapshot::new(&mut client));
        let (responder, handled) = context.defer_response(link_match.source, RESPONSE_TIMEOUT);
        self.access_checker.submit_resubmission(Resubmission {
            form_digest,
            client,
            visitor,
            path_suffix: link_match.path_suffix.map(String::from),
            query: request.query.map(String::from),
            expired_url: expired_url.map(Box::from),
            url_filter: Arc::clone(&self.url_filter),
            responder,
        });
        handled
    }

    fn respond_to_extended_link(
        &mut self,
        id: LinkId,
        link: &ExtendedLink,
        link_match: &LinkMatch,
        redirect_request: RedirectRequest,
    ) -> Handled {
        let (source, request, now) = (
            link_match.source,
            redirect_request.request,
            redirect_request.context.now_ms(),
        );
        let mut client = ClientInfo::new(
            request,
            &redirect_request.context,
            &mut self.user_agents,
            &self.country_resolver,
        );
        let (agent, click) = (client.agent, client.build_click(id));
        let target = link
            .rules
            .select_target(now, client.visitor.compute_split_point(id), &mut client)
            .unwrap_or(link.url);
        let query = request.query.filter(|_| link.forward_query);
        let location = match self.forwarder.build_allowed_location(
            target,
            link_match.path_suffix,
            query,
            &self.url_filter,
        ) {
            Ok(location) => location,
            Err(error) => return self.respond_with_error(error, source, redirect_request),
        };
        let context = redirect_request.context;

        if link.has_access_check() {
            if link.password_hash.is_some()
                && let Some(redirect) = context.build_https_redirect(request)
            {
                return context.write_response(source, &redirect);
            }
            // A link preview, a scanner or a browser prefetch must neither consume the click limit
            // nor receive the target URL.
            let status = match (request.method, link.password_hash) {
                (Method::Post, _) if !request.is_prefetch => 303,
                (Method::Get, None) if !link.confirm && !agent.is_bot => link.status.as_u16(),
                (Method::Get | Method::Head | Method::Post, None) => {
                    return context.write_response(source, &pages::render_confirm_prompt());
                }
                (Method::Get | Method::Head | Method::Post, Some(_)) => {
                    return context.write_response(source, &pages::render_password_prompt());
                }
                (method, _) => {
                    return context
                        .write_response(source, &pages::build_form_method_response(method));
                }
            };
            let client_ip = context.client_ip(request);
            let claim = link.has_click_limit.then(|| ClickClaim {
                link_id: id,
                form_digest: compute_form_digest(request, client_ip),
            });
            let attempt = link.password_hash.map(|hash| PasswordAttempt {
                expected_hash: PasswordHash::new_unchecked(hash),
                password: pages::find_form_field(request.body, "password"),
                client_ip,
            });
            let (responder, handled) = context.defer_response(source, RESPONSE_TIMEOUT);
            let redirect = pages::build_redirect(status, location);
            self.access_checker.submit_request(
                AccessRequest {
                    claim,
                    click,
                    referrer: request.referrer.into(),
                    key: link_match.key.into(),
                    target: target.into(),
                    has_rules: !link.rules.is_empty(),
                    redirect,
                    expired_url: find_expired_url(link_match.record, &self.url_filter)
                        .map(Box::from),
                    responder,
                },
                attempt,
            );
            return handled;
        }

        match request.method {
            Method::Get => {
                let details = ClickDetails {
                    timestamp: now,
                    key: link_match.key,
                    target,
                    has_rules: !link.rules.is_empty(),
                };
                self.click_buffer
                    .record_click(click, request.referrer, details);
            }
            Method::Head => {}
            Method::Options
                if link.kind != Kind::Route
                    && let Some(response) = cors::build_preflight_response(request) =>
            {
                return context.write_response(source, &response);
            }
            _ if link.status.preserves_method() || link.kind == Kind::Route => {}
            method => return context.write_response(source, &pages::build_method_response(method)),
        }
        if link.kind == Kind::Route {
            return context.write_internal_redirect(source, location);
        }
        // Rules may select a different target for the next request, so it is not cacheable.
        let headers = if link.status.is_permanent() && link.rules.is_empty() {
            let remaining_seconds = link
                .expires_at
                .map_or(MAX_AGE_SECONDS, |expires_at| (expires_at - now) / 1000);
            self.headers.clear();
            _ = write!(
                self.headers,
                "Cache-Control: private, max-age={}\r\n{ANY_ORIGIN_HEADER}",
                remaining_seconds.min(MAX_AGE_SECONDS)
            );
            &self.headers
        } else {
            NO_STORE_HEADERS
        };
        context.write_redirect(source, link.status.as_u16(), location, headers)
    }

    fn respond_with_error(
        &self,
        error: LinkError,
        source: ResponseSource,
        RedirectRequest {
            request,
            domain_config,
            context,
        }: RedirectRequest,
    ) -> Handled {
        let response = match error {
            // nginx would close its upstream connection rather than read a body that it does not need.
            LinkError::NotFound if is_proxy_probe(request) => &Response::new(404),
            LinkError::NotFound
                if let Some(target) = &domain_config.not_found_target
                    && matches!(request.method, Method::Get | Method::Head)
                    && !is_reserved_path(request.path)
                    && self.url_filter.find_block(target.as_str()).is_none() =>
            {
                let location = target.as_str().as_bytes();
                return context.write_redirect(source, 302, location, NO_STORE_HEADERS);
            }
            LinkError::NotFound | LinkError::PathTraversal => &self.pages.not_found,
            LinkError::Gone => &self.pages.gone,
            LinkError::Blocked => &self.pages.blocked,
            LinkError::Unsupported => &*pages::UNAVAILABLE_PAGE,
            LinkError::TooLong => &pages::build_uri_too_long(),
        };
        context.write_response(source, response)
    }
}

/// Whether a proxy sent `request` only to check whether the path is a link.
fn is_proxy_probe(request: &Request) -> bool {
    request.header("prefer") == Some(b"return=minimal")
}

struct ClientInfo<'a, 'e> {
    request: &'a Request<'a>,
    agent: UserAgentInfo,
    visitor: VisitorHash,
    context: &'a RequestContext<'e, LookupProgress>,
    country_resolver: &'a CountryResolver,
}

impl<'a, 'e> ClientInfo<'a, 'e> {
    /// A prefetch is classified as a bot, since no person has opened the link.
    #[inline]
    fn new(
        request: &'a Request<'a>,
        context: &'a RequestContext<'e, LookupProgress>,
        user_agents: &mut UserAgentClassifier,
        country_resolver: &'a CountryResolver,
    ) -> Self {
        let (mut agent, agent_hash) = user_agents.identify_user_agent(request.user_agent);
        agent.is_bot |= request.is_prefetch;

        let visitor = VisitorHash::compute(agent_hash, request.forwarded_for, || {
            context.client_ip(request)
        });
        Self {
            request,
            agent,
            visitor,
            context,
            country_resolver,
        }
    }

    #[inline]
    fn build_click(&mut self, link_id: LinkId) -> Click {
        Click::new(link_id, self.agent, self.get_country()).with_visitor(self.visitor)
    }
}

impl ClientAttributes for ClientInfo<'_, '_> {
    fn get_platform(&mut self) -> (Device, System) {
        (self.agent.device, self.agent.system)
    }

    fn get_language(&mut self) -> Option<&[u8]> {
        parse_preferred_language(self.request.header("accept-language")?)
    }

    #[inline]
    fn get_country(&mut self) -> Option<Country> {
        let get_trusted_header = |name: &str| {
            self.request
                .header(name)
                .filter(|_| self.context.is_from_trusted_proxy())
        };
        self.country_resolver
            .resolve_country(get_trusted_header, || self.context.client_ip(self.request))
    }
}
