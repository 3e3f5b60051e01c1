//! Routes each request to the redirect handler, the API, the dashboard, or a health check.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::acme::CertificateRegistry;
use crate::management::api::Api;
use crate::management::dashboard::{self, Dashboard};
use crate::metrics::ResponseSource;
use crate::metrics::latency::LatencyRecorder;
use crate::model::YOURLS_PATH;
use crate::redirect::{RedirectHandler, pages};
use crate::resolver::LookupProgress;
use crate::server::message::{Method, Request, Response};
use crate::server::{Handled, Handler, ListenerKind, RequestContext, WakeupBatch};

/// Large enough for the password form.
const MAX_REDIRECT_BODY_BYTES: usize = 16 << 10;
const REJECTION_TIMEOUT: Duration = Duration::from_secs(2);
const RESOLVE_PATH_PREFIX: &str = "/api/v1/resolve/";

pub struct Router {
    redirects: RedirectHandler,
    api: Api,
    /// `None` on a redirect-only node.
    dashboard: Option<Dashboard>,
    latency_recorder: LatencyRecorder,
    is_ready: Arc<AtomicBool>,
    api_listener: ListenerKind,
    /// `None` without ACME.
    certificates: Option<Arc<CertificateRegistry>>,
}

#[derive(PartialEq, Eq)]
enum Route {
    Redirect,
    Api,
    Dashboard,
    Resolve,
    Root,
    Health,
    Readiness,
    /// The path is served only on the other listener.
    WrongListener,
}

impl Router {
    pub(super) fn new(
        redirects: RedirectHandler,
        api: Api,
        dashboard: Option<Dashboard>,
        latency_recorder: LatencyRecorder,
        is_ready: Arc<AtomicBool>,
        has_admin_listener: bool,
    ) -> Self {
        let api_listener = if has_admin_listener {
            ListenerKind::Admin
        } else {
            ListenerKind::Public
        };
        Self {
            redirects,
            api,
            dashboard,
            latency_recorder,
            is_ready,
            api_listener,
            certificates: None,
        }
    }

    /// Responds to the pending HTTP-01 challenges of `certificates`, before any other route.
    pub(super) fn with_challenges(self, certificates: Option<Arc<CertificateRegistry>>) -> Self {
        Self {
            certificates,
            ..self
        }
    }

    /// Like [`Self::match_path`], but a rule of the host's redirect map can take precedence.
    #[inline]
    fn match_route(&mut self, request: &Request, listener: ListenerKind) -> Route {
        match self.match_path(request.path, listener) {
            Route::Redirect => Route::Redirect,
            _ if listener == ListenerKind::Public && self.redirects.overrides_route(request) => {
                Route::Redirect
            }
            route => route,
        }
    }

    #[inline]
    fn match_path(&self, path: &str, listener: ListenerKind) -> Route {
        let (route, expected_listener) = match path {
            "/" | "*" => (Route::Root, listener),
            "/healthz" => (Route::Health, listener),
            "/readyz" => (Route::Readiness, listener),
            YOURLS_PATH => (Route::Api, self.api_listener),
            _ if Dashboard::matches_path(path) => (Route::Dashboard, self.api_listener),
            _ if path != "/metrics" && !path.starts_with("/api/") => {
                (Route::Redirect, ListenerKind::Public)
            }
            _ if path.starts_with(RESOLVE_PATH_PREFIX) => (Route::Resolve, self.api_listener),
            _ => (Route::Api, self.api_listener),
        };
        if listener == expected_listener {
            route
        } else {
            Route::WrongListener
        }
    }

    #[cold]
    fn build_builtin_response(&mut self, route: &Route, request: &Request) -> Response {
        let build_text_response = |body: &'static str| {
            let response = Response::new(200).header("Cache-Control", "no-store");
            response.body("text/plain; charset=utf-8", body.as_bytes())
        };
        match (route, request.method) {
            (Route::WrongListener | Route::Dashboard, _) => pages::render_not_found(),
            (_, method) if !matches!(method, Method::Get | Method::Head | Method::Options) => {
                pages::build_method_response(method)
            }
            (Route::Health, _) => build_text_response("ok\n"),
            (Route::Readiness, _) if self.is_ready.load(Ordering::Relaxed) => {
                build_text_response("ready\n")
            }
            (Route::Readiness, _) => {
                Response::unavailable("this node is starting, stopping or behind on the change log")
            }
            (_, Method::Options) => pages::build_method_response(Method::Options),
            _ => self.redirects.build_root_response(request),
        }
    }

    /// Whether the request is for a dashboard page, or for the form that `--public` serves at a
    /// root that has no redirect.
    fn is_for_dashboard(&mut self, route: &Route, request: &Request) -> bool {
        let is_public_form = *route == Route::Root
            && self
                .dashboard
                .as_ref()
                .is_some_and(Dashboard::serves_root_form)
            && matches!(request.method, Method::Get | Method::Head | Method::Post)
            && self.redirects.build_root_response(request).status() == 200;
        is_public_form || *route == Route::Dashboard
    }

    fn handle_resolve_request(
        &mut self,
        request: &Request,
        context: RequestContext<LookupProgress>,
    ) -> Handled {
        let grant = self.api.get_cors_policy().check_request(request);
        match self.api.authorize_resolve(request) {
            Ok(domain) => {
                let host = domain
                    .as_ref()
                    .and_then(|domain| domain.host())
                    .map(str::as_bytes);
                self.redirects.handle_resolve_request(
                    host,
                    &request.path[RESOLVE_PATH_PREFIX.len()..],
                    |response| grant.add_headers(response),
                    context,
                )
            }
            Err(rejection) => {
                context.write_response(ResponseSource::Api, &grant.add_headers(rejection))
            }
        }
    }
}

/// Not a redirect, which would hide from the client that it sends its key in plaintext.
#[cold]
fn build_https_required_response() -> Response {
    Response::problem(
        403,
        "The API requires HTTPS: use an https:// URL. Any API key in this request crossed the \
         network unencrypted, so consider revoking it.",
    )
}

impl Handler for Router {
    type ResumeValue = LookupProgress;

    #[inline]
    fn prefetch_paths<'a>(&mut self, paths: impl Iterator<Item = &'a [u8]> + Clone) {
        self.redirects.prefetch_paths(paths);
    }

    #[inline]
    fn handle_request(
        &mut self,
        request: &Request,
        context: RequestContext<LookupProgress>,
    ) -> Handled {
        if let Some(certificates) = &self.certificates
            && let Some(response) = certificates.find_challenge_response(request.path)
        {
            return context.write_response(ResponseSource::Other, &response);
        }
        let listener = context.listener_kind();
        match self.match_route(request, listener) {
            Route::Redirect => self.redirects.handle_request(request, context),
            Route::Api | Route::Resolve if context.is_remote_plaintext() => {
                context.write_response(ResponseSource::Api, &build_https_required_response())
            }
            Route::Api | Route::Resolve
                if let Some(response) =
                    self.api.get_cors_policy().build_preflight_response(request) =>
            {
                context.write_response(ResponseSource::Api, &response)
            }
            Route::Api => {
                self.api
                    .handle_request(request, listener == ListenerKind::Admin, context)
            }
            Route::Resolve => self.handle_resolve_request(request, context),
            route
                if self.is_for_dashboard(&route, request)
                    && let Some(dashboard) = &self.dashboard =>
            {
                match context.build_https_redirect(request) {
                    Some(redirect) => context.write_response(ResponseSource::Other, &redirect),
                    None => dashboard.handle_request(request, context),
                }
            }
            route => context.write_response(
                ResponseSource::Other,
                &self.build_builtin_response(&route, request),
            ),
        }
    }

    fn check_body_limit(
        &mut self,
        head: &Request,
        listener: ListenerKind,
    ) -> Result<usize, Response> {
        match self.match_route(head, listener) {
            Route::Api => self
                .api
                .get_body_limit(head, listener == ListenerKind::Admin),
            Route::Dashboard | Route::Root if let Some(dashboard) = &self.dashboard => {
                Ok(dashboard.get_max_body_bytes(head))
            }
            _ => Ok(MAX_REDIRECT_BODY_BYTES),
        }
    }

    fn authorize_body(
        &mut self,
        head: &Request,
        context: RequestContext<LookupProgress>,
    ) -> Option<Handled> {
        match self.match_route(head, context.listener_kind()) {
            Route::Api if context.is_remote_plaintext() => {
                let (responder, handled) =
                    context.defer_response(ResponseSource::Api, REJECTION_TIMEOUT);
                responder
                    .send_response(build_https_required_response(), &mut WakeupBatch::default());
                Some(handled)
            }
            Route::Api => self.api.verify_token_before_body(head, context),
            _ => None,
        }
    }

    fn add_rejection_headers(
        &self,
        head: &Request,
        listener: ListenerKind,
        rejection: Response,
    ) -> Response {
        match self.match_path(head.path, listener) {
            Route::Api | Route::Resolve => {
                (self.api.get_cors_policy().check_request(head)).add_headers(rejection)
            }
            _ => rejection,
        }
    }

    fn build_unavailable_response(
        &self,
        request: &Request,
        listener: ListenerKind,
    ) -> Option<&'static Response> {
        match self.match_path(request.path, listener) {
            Route::Redirect => Some(&pages::UNAVAILABLE_PAGE),
            Route::Dashboard | Route::Root => Some(&dashboard::UNAVAILABLE_RESPONSE),
            Route::Api | Route::Resolve => {
                (self.api.get_cors_policy().check_request(request)).get_unavailable_response()
            }
            _ => None,
        }
    }

    #[inline]
    fn record_response(&mut self, source: ResponseSource, status: u16, latency: Duration) {
        self.latency_recorder
            .record_request(source, status, latency);
    }

    fn end_iteration(&mut self) {
        self.redirects.end_iteration();
        self.api.flush_pending_writes();
    }

    fn handle_tick(&mut self) {
        self.redirects.handle_tick();
        self.latency_recorder.flush();
    }
}
