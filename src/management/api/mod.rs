//! The JSON API over `Services`. It contains no business rules.
//!
//! An event loop routes each request and authenticates its API key; all blocking work runs on the
//! shared worker pools in `management`. Creates, and edits and deletes, have their own pools here, for
//! group commit.

mod admin;
mod analytics;
mod cors;
mod create;
mod domain_files;
mod history;
mod import_export;
mod json;
mod jwt_verification;
mod moderation;
mod monitoring;
mod openapi;
mod redirect_maps;
mod route;
mod routes;
mod teams;
mod update;
mod urls;
mod webhooks;
mod yourls;

use std::net::IpAddr;
use std::sync::Arc;

use self::cors::{ApiResponder, CorsGrant};
pub use self::cors::{CorsPolicy, Origin};
use self::jwt_verification::{JwtVerifier, PendingRequest, UnverifiedToken};
use self::route::{AuthRequirement, Route};
use crate::auth::{AuthError, JwtValidator, Principal};
use crate::management::form::Form;
use crate::management::router::PathParams;
use crate::management::{self, AppState, PoolKind, QueueKey, TooManyRequests};
use crate::metrics::ResponseSource;
use crate::model::{Domain, Owner, Role, YOURLS_PATH};
use crate::redirect_map::limits::MAX_MAP_BYTES;
use crate::runtime::{FairPool, threads};
use crate::server::message::{Method, Request, Response};
use crate::server::{Handled, RequestContext, WakeupBatch};
use crate::service::{self, Services};

/// Selects the team for which a JWT acts.
pub const TEAM_HEADER: &str = "carom-team";

struct ApiRequest {
    route: &'static Route,
    /// The value of the route's `{name}` path parameter.
    path_param: String,
    /// The value of its final `{path}` parameter.
    trailing_path: String,
    params: Form,
    principal: Principal,
    client_ip: IpAddr,
    idempotency_key: Option<Vec<u8>>,
    if_match: Option<String>,
    content_type: Option<String>,
    body: Vec<u8>,
    responder: ApiResponder,
}

/// The result of authenticating a request on the event loop.
enum Authentication<'a> {
    Authenticated(Principal),
    /// A JWT that has not been verified yet.
    UnverifiedToken(&'a JwtVerifier, UnverifiedToken),
}

/// One event loop's handle to the API. Clones share the worker pools.
pub struct Api {
    pools: Arc<ApiWorkerPools>,
    jwt_verifier: Option<Arc<JwtVerifier>>,
    /// The writes of this loop iteration, which are submitted to their pools as one batch.
    pending_writes: Vec<ApiRequest>,
}

struct ApiWorkerPools {
    state: Arc<AppState>,
    shared_pools: Arc<management::WorkerPools>,
    create_pool: FairPool<Owner, ApiRequest>,
    update_pool: FairPool<Owner, ApiRequest>,
}

impl Api {
    pub fn start(shared_pools: Arc<management::WorkerPools>) -> Self {
        let create_pool = FairPool::start(threads::CREATE_POOL, {
            let shared_pools = Arc::clone(&shared_pools);
            move |requests| create::create_batched(&shared_pools, requests)
        });
        let update_pool = FairPool::start(threads::UPDATE_POOL, {
            let shared_pools = Arc::clone(&shared_pools);
            move |requests| update::update_batched(&shared_pools, requests)
        });
        let pools = Arc::new(ApiWorkerPools {
            state: Arc::clone(&shared_pools.state),
            shared_pools,
            create_pool,
            update_pool,
        });
        let validator = pools.state.jwt_validator.as_ref();
        Self {
            jwt_verifier: validator.map(|validator| JwtVerifier::start(validator, &pools).into()),
            pools,
            pending_writes: Vec::new(),
        }
    }

    /// If `is_admin_port` is true, `/metrics` requires no API key.
    pub fn handle_request<Completion>(
        &mut self,
        request: &Request,
        is_admin_port: bool,
        context: RequestContext<Completion>,
    ) -> Handled {
        if request.path == YOURLS_PATH {
            return self.handle_yourls_request(request, context);
        }
        let grant = self.get_cors_policy().check_request(request);
        let (route, path_params, params, authentication) =
            match self.route_and_authenticate(request, is_admin_port) {
                Ok(routed) => routed,
                Err(error_response) => {
                    let response = grant.add_headers(error_response);
                    return context.write_response(ResponseSource::Api, &response);
                }
            };
        let client_ip = context.client_ip(request);
        let timeout = self.pools.shared_pools.get_timeout(route.pool_kind);
        let (responder, handled) = context.defer_response(ResponseSource::Api, timeout);
        let idempotency_key = request.header("idempotency-key").map(<[u8]>::to_vec);
        let if_match = request
            .header("if-match")
            .map(|value| String::from_utf8_lossy(value).into_owned());
        let content_type =
            (request.header("content-type")).map(|value| String::from_utf8_lossy(value).into());
        let body = request.body.to_vec();
        let build_request = |principal| ApiRequest {
            route,
            path_param: path_params.name,
            trailing_path: path_params.trailing_path,
            params,
            principal,
            client_ip,
            idempotency_key,
            if_match,
            content_type,
            body,
            responder: grant.wrap_responder(responder),
        };
        match authentication {
            Authentication::Authenticated(principal) => self
                .pending_writes
                .extend(self.pools.dispatch_request(build_request(principal))),
            Authentication::UnverifiedToken(jwt_verifier, token) => jwt_verifier.try_submit(
                client_ip,
                token,
                PendingRequest::Complete(build_request(Principal::ANONYMOUS).into()),
            ),
        }
        handled
    }

    pub fn get_cors_policy(&self) -> CorsPolicy {
        self.pools.state.cors_policy
    }

    /// Returns the maximum body size in bytes for this request, so that an unauthenticated client
    /// cannot make the node buffer a large body.
    pub fn get_body_limit(&self, head: &Request, is_admin_port: bool) -> Result<usize, Response> {
        if head.path == YOURLS_PATH {
            return Ok(management::get_max_body_bytes(&Principal::ANONYMOUS));
        }
        let routed = self.route_and_authenticate(head, is_admin_port)?;
        Ok(match routed {
            (route, ..) if redirect_maps::is_upload_route(route) => MAX_MAP_BYTES,
            (.., Authentication::Authenticated(principal)) => {
                management::get_max_body_bytes(&principal)
            }
            (.., Authentication::UnverifiedToken(..)) => {
                management::get_max_body_bytes(&Principal::ADMIN)
            }
        })
    }

    /// Verifies an uncached JWT before reading a body that may exceed the limit for unauthenticated
    /// clients.
    pub fn verify_token_before_body<Completion>(
        &self,
        head: &Request,
        context: RequestContext<Completion>,
    ) -> Option<Handled> {
        if self.jwt_verifier.is_none() || has_small_body(head) {
            return None;
        }
        let Ok(Authentication::UnverifiedToken(jwt_verifier, token)) =
            self.authenticate(head, AuthRequirement::Key)
        else {
            return None;
        };
        let timeout = self.pools.shared_pools.get_timeout(PoolKind::General);
        let client_ip = context.client_ip(head);
        let (responder, handled) = context.defer_response(ResponseSource::Api, timeout);
        // The router adds the CORS headers to the rejection of a body.
        let responder = CorsGrant::default().wrap_responder(responder);
        jwt_verifier.try_submit(client_ip, token, PendingRequest::AwaitingBody(responder));
        Some(handled)
    }

    /// Authorizes a request to `/api/v1/resolve`, which the event loop serves from the caches, and
    /// returns its `domain` parameter. The route exposes every owner's links, so it requires one of
    /// the administrator's keys; a read-only one is sufficient.
    pub fn authorize_resolve(&self, request: &Request) -> Result<Option<Domain>, Response> {
        if !matches!(request.method, Method::Get | Method::Head) {
            return Err(
                Response::problem(405, "this route takes GET, HEAD").header("Allow", "GET, HEAD")
            );
        }
        let is_administrator = |principal: &Principal| {
            principal.owner == Owner::ADMIN || principal.role == Role::Admin
        };
        if !matches!(self.authenticate(request, AuthRequirement::Key)?, Authentication::Authenticated(principal) if is_administrator(&principal))
        {
            return Err(service::Error::RoleRequired(Role::Admin).into());
        }
        let domain = routes::RESOLVE_ROUTE
            .parse_query(request)?
            .find("domain")
            .map(str::parse)
            .transpose();
        Ok(domain.map_err(|_| service::Error::ResourceNotFound("domain"))?)
    }

    pub fn flush_pending_writes(&mut self) {
        if !self.pending_writes.is_empty() {
            self.pools.submit_writes(self.pending_writes.drain(..));
        }
    }

    fn route_and_authenticate<'a>(
        &'a self,
        request: &Request<'a>,
        is_admin_port: bool,
    ) -> Result<(&'static Route, PathParams, Form, Authentication<'a>), Response> {
        let (route, path_params) = Route::from_request(request)?;
        if route.pool_kind != PoolKind::Monitoring && !self.pools.state.manages_links {
            return Err(Response::problem(404, "this node serves only redirects"));
        }
        let authentication = match route.auth {
            AuthRequirement::Unauthenticated => Authentication::Authenticated(Principal::ANONYMOUS),
            AuthRequirement::AdminKeyOrAdminPort if is_admin_port => {
                Authentication::Authenticated(Principal::ANONYMOUS)
            }
            requirement => self.authenticate(request, requirement)?,
        };
        Ok((
            route,
            path_params,
            route.parse_query(request)?,
            authentication,
        ))
    }

    fn authenticate<'a>(
        &'a self,
        request: &Request<'a>,
        requirement: AuthRequirement,
    ) -> Result<Authentication<'a>, Response> {
        let AppState {
            keys, is_public, ..
        } = &*self.pools.state;
        let Some(header) = request.header("authorization") else {
            return match requirement == AuthRequirement::KeyOrPublic && *is_public {
                true => Ok(Authentication::Authenticated(Principal::ANONYMOUS)),
                false => Err(json::build_unauthorized_response(
                    "send Authorization: Bearer KEY",
                )),
            };
        };
        let credential = parse_bearer_credential(header).unwrap_or_default();
        let team = request.header(TEAM_HEADER).map(parse_team).transpose()?;
        let authentication = match (
            keys.authenticate_key(credential),
            self.jwt_verifier.as_deref(),
        ) {
            (Err(AuthError::UnknownKey), Some(jwt_verifier))
                if JwtValidator::has_jwt_format(credential) =>
            {
                match jwt_verifier.validator.lookup_cached(credential) {
                    Some(identity) => {
                        Authentication::Authenticated(keys.authenticate_token(identity, team)?)
                    }
                    None => {
                        let token = credential.to_vec();
                        Authentication::UnverifiedToken(
                            jwt_verifier,
                            UnverifiedToken { token, team },
                        )
                    }
                }
            }
            // A key cannot change its owner, and must not act for one that the request did not select.
            (Ok(principal), _) if team.is_some_and(|team| team != principal.owner) => {
                return Err(AuthError::NotMember.into());
            }
            (principal, _) => Authentication::Authenticated(principal?),
        };
        // A JWT never has the admin role, so it need not be verified for this check.
        let is_admin = matches!(&authentication, Authentication::Authenticated(principal) if principal.role == Role::Admin);
        if matches!(
            requirement,
            AuthRequirement::AdminKey | AuthRequirement::AdminKeyOrAdminPort
        ) && !is_admin
        {
            return Err(service::Error::RoleRequired(Role::Admin).into());
        }
        Ok(authentication)
    }
}

impl ApiWorkerPools {
    /// Submits `request` to its worker pool, or returns it if it is eligible for group commit.
    fn dispatch_request(&self, request: ApiRequest) -> Option<ApiRequest> {
        let is_batched_create = request.route.pool_kind == PoolKind::Create
            && !request.principal.is_anonymous()
            && !create::may_block(&self.state, &request);
        if is_batched_create || update::is_link_update(&request) {
            return Some(request);
        }
        submit_request(&self.shared_pools, request);
        None
    }

    fn submit_writes(&self, requests: impl IntoIterator<Item = ApiRequest>) {
        let jobs = (requests.into_iter()).map(|request| (request.principal.owner.clone(), request));
        let (updates, creates): (Vec<_>, Vec<_>) =
            jobs.partition(|(_, request)| update::is_link_update(request));
        for (pool, jobs) in [(&self.create_pool, creates), (&self.update_pool, updates)] {
            if !jobs.is_empty() {
                for rejected_request in pool.try_submit(jobs) {
                    run_handler(Err(TooManyRequests), rejected_request);
                }
            }
        }
    }
}

impl Clone for Api {
    fn clone(&self) -> Self {
        Self {
            pools: Arc::clone(&self.pools),
            jwt_verifier: self.jwt_verifier.clone(),
            pending_writes: Vec::new(),
        }
    }
}

impl AppState {
    fn get_services(&self) -> Result<&Services, Response> {
        self.services
            .get()
            .ok_or_else(json::build_starting_response)
    }
}

fn submit_request(shared_pools: &management::WorkerPools, request: ApiRequest) {
    let pool_kind = request.route.pool_kind;
    let queue_key = QueueKey::new(&request.principal, request.client_ip);
    shared_pools.try_submit(pool_kind, queue_key, |admission| {
        run_handler(admission, request)
    });
}

fn run_handler(admission: Result<&AppState, TooManyRequests>, request: ApiRequest) {
    // The client of an expired request has already received a 503, and may be retrying.
    if !request.responder.is_expired() {
        let (Ok(response) | Err(response)) = admission
            .map_err(Response::from)
            .and_then(|state| (request.route.handler)(state, &request));
        request
            .responder
            .send_response(response, &mut WakeupBatch::default());
    }
}

/// Whether `Content-Length` is present and within the body limit for unauthenticated clients.
fn has_small_body(head: &Request) -> bool {
    let parse_length = |text| str::from_utf8(text).ok()?.parse::<usize>().ok();
    (head.header("content-length").and_then(parse_length)).is_some_and(|content_length| {
        content_length <= management::get_max_body_bytes(&Principal::ANONYMOUS)
    })
}

fn parse_team(header: &[u8]) -> Result<Owner, AuthError> {
    (str::from_utf8(header)
        .ok()
        .and_then(|name| name.parse().ok()))
    .ok_or(AuthError::NotMember)
}

fn parse_bearer_credential(header: &[u8]) -> Option<&[u8]> {
    let (scheme, credential) = header.split_at_checked("Bearer ".len())?;
    scheme
        .eq_ignore_ascii_case(b"Bearer ")
        .then(|| credential.trim_ascii())
}
