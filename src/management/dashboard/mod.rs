//! The HTML interface over `Services`: `/admin`, and the form at `/` under `--public`. It contains no
//! business rules.
//!
//! An event loop routes the request, rejects cross-site form submissions and serves static assets.
//! Pages are rendered on the worker pools shared with the API. Only `POST` requests modify data,
//! and they work without JavaScript.

mod admin;
mod analytics;
mod assets;
mod certificates;
mod chart;
mod context;
mod domain;
mod editor;
mod format;
mod history;
mod host_page;
mod import_export;
pub mod latency_report;
mod link;
mod link_card;
mod list;
mod live;
mod moderation;
mod page;
mod public;
mod routes;
mod rule_form;
mod session;
mod single_sign_on;
mod teams;
mod utm;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use self::context::PageRequest;
use self::routes::{ROUTES, Route};
use crate::auth::Principal;
use crate::management::form::Form;
use crate::management::{self, PoolKind, QueueKey, WorkerPools, router};
use crate::metrics::ResponseSource;
use crate::runtime::{self, threads};
use crate::server::message::{Method, Problem, Request, Response};
use crate::server::{Handled, RequestContext, WakeupBatch};

const HOME_PATH: &str = "/admin";
/// Well below the one-minute retention of the latency histograms.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(30);

/// The response when the worker pool is saturated or the database times out.
pub static UNAVAILABLE_RESPONSE: LazyLock<Response> = LazyLock::new(|| {
    let detail = "the server or its database is busy or unavailable; try again in a moment";
    page::render_error(None, Problem::new(503, None, detail))
});

#[derive(Clone)]
pub struct Dashboard {
    pools: Arc<WorkerPools>,
}

impl Dashboard {
    pub fn start(pools: Arc<WorkerPools>) -> Self {
        let latency = Arc::clone(&pools.state.latency);
        runtime::spawn_periodic(threads::TIMELINE_SAMPLER, SAMPLE_INTERVAL, move || {
            drop(latency.update_timeline());
        });
        Self { pools }
    }

    #[inline]
    pub fn matches_path(path: &str) -> bool {
        path.strip_prefix(HOME_PATH)
            .is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('/'))
    }

    /// Whether `/` serves the public form for creating links.
    pub fn serves_root_form(&self) -> bool {
        self.pools.state.is_public
    }

    pub fn handle_request<Completion>(
        &self,
        request: &Request,
        context: RequestContext<Completion>,
    ) -> Handled {
        if let Some(asset) = assets::serve_asset(request) {
            return context.write_response(ResponseSource::Other, &asset);
        }
        // Load balancers request `/`, so it must not depend on a worker pool.
        if request.path == "/" && request.method != Method::Post {
            return context.write_response(ResponseSource::Other, &public::EMPTY_FORM_RESPONSE);
        }
        let route = match route_request(request) {
            Ok(route) => route,
            Err(problem) => {
                // Reloading the error page of a form action requests the action's path with `GET`.
                let response = match routes::find_parent_page(request.path) {
                    Some(path) if request.method == Method::Get => {
                        let query = Form::parse(request.query.unwrap_or_default().as_bytes());
                        page::redirect_to(&query.to_url(path))
                    }
                    _ => page::render_error(None, problem),
                };
                return context.write_response(ResponseSource::Api, &response);
            }
        };
        let (principal, client_ip) = (self.get_principal(request), context.client_ip(request));
        let page_request = PageRequest::new(route, request, client_ip);
        // An unknown session cookie requires a database lookup, which must not block the monitoring
        // pool.
        let pool_kind = match route.pool_kind {
            PoolKind::Monitoring if principal.is_anonymous() => PoolKind::General,
            pool_kind => pool_kind,
        };
        let (responder, handled) =
            context.defer_response(ResponseSource::Api, self.pools.get_timeout(pool_kind));
        self.pools.try_submit(
            pool_kind,
            QueueKey::new(&principal, client_ip),
            move |admission| {
                if !responder.is_expired() {
                    let response = match admission {
                        Ok(state) => page_request.run(state),
                        Err(error) => page::render_error(None, Problem::from(error)),
                    };
                    responder.send_response(response, &mut WakeupBatch::default());
                }
            },
        );
        handled
    }

    pub fn get_max_body_bytes(&self, head: &Request) -> usize {
        management::get_max_body_bytes(&self.get_principal(head))
    }

    /// Returns the principal according to this node's cached sessions. It only selects the worker
    /// pool; the worker authenticates again.
    fn get_principal(&self, request: &Request) -> Principal {
        let state = &self.pools.state;
        session::get_session_token(request)
            .and_then(|token| {
                state
                    .keys
                    .authenticate_session(token, state.get_oidc_config())
            })
            .unwrap_or(Principal::ANONYMOUS)
    }
}

fn is_dashboard_url(url: &str) -> bool {
    url.starts_with(HOME_PATH)
}

fn route_request(request: &Request) -> Result<&'static Route, Problem> {
    let (route, _) = router::find_route(ROUTES, |route| (route.method, route.path), request)
        .map_err(|_| Problem::new(404, None, "there is no such page"))?;
    if route.method == Method::Post
        && !is_same_origin(request).unwrap_or(route.required_role.is_none())
    {
        let detail = "this form was not sent from one of the dashboard's own pages";
        return Err(Problem::new(403, None, detail));
    }
    Ok(route)
}

/// CSRF check. Browsers report a form's origin in headers that scripts cannot set: `Sec-Fetch-Site`
/// over HTTPS, and `Origin` everywhere. Returns `None` for a non-browser client.
fn is_same_origin(request: &Request) -> Option<bool> {
    if let Some(fetch_site) = request.header("sec-fetch-site") {
        return Some(fetch_site == b"same-origin");
    }
    let origin = request.header("origin")?;
    let host = (origin.strip_prefix(b"http://")).or_else(|| origin.strip_prefix(b"https://"));
    Some(
        (host.zip(request.host)).is_some_and(|(origin_host, request_host)| {
            origin_host.eq_ignore_ascii_case(request_host)
        }),
    )
}
