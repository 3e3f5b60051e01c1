//! The per-request state of the dashboard: the data copied on the event loop, and the context
//! passed to page handlers.

use std::fmt::Display;
use std::net::IpAddr;

use bytes::Bytes;
use jiff::tz::TimeZone;

use super::page::{self, PageError};
use super::routes::Route;
use super::single_sign_on::SIGN_IN_COOKIE;
use super::{HOME_PATH, is_dashboard_url, session};
use crate::auth::{AuthError, Memberships, Principal};
use crate::management::form::Form;
use crate::management::{AppState, get_max_body_bytes};
use crate::model::{Actor, Link, LinkKey, Millis, Role};
use crate::server::message::{Method, Problem, Request, Response};
use crate::service::{self, Pagination, Services, to_timestamp};

/// Set by the dashboard's script to the browser's time zone.
const TIME_ZONE_COOKIE: &str = "carom_zone";
/// In the action of a form that creates links: the owner for which its page was rendered.
const FORM_OWNER_PARAM: &str = "formOwner";
/// Makes a node sync the change log first, because another node may have just changed the session.
pub(super) const SYNC_PARAM: &str = "sync";
/// The part of the body limit reserved for an upload's other fields.
const FORM_OVERHEAD_BYTES: usize = 4096;

pub(super) type HandlerResult = Result<Response, PageError>;

/// The parts of a request that the event loop copies for a worker.
pub(super) struct PageRequest {
    pub route: &'static Route,
    pub client_ip: IpAddr,
    pub session_token: Option<Vec<u8>>,
    pub sign_in_cookie: Option<Vec<u8>>,
    pub origin: Option<Vec<u8>>,
    pub content_type: String,
    pub body: Bytes,
    query: String,
    time_zone: Option<String>,
}

pub(super) struct PageContext<'a> {
    pub request: &'a PageRequest,
    pub state: &'a AppState,
    pub services: &'a Services,
    /// Anonymous unless signed in.
    pub principal: Principal,
    pub query: Form,
    pub time_zone: TimeZone,
}

impl PageRequest {
    pub fn new(route: &'static Route, request: &Request, client_ip: IpAddr) -> Self {
        let time_zone = session::find_cookie(request, TIME_ZONE_COOKIE);
        let content_type = request.header("content-type").unwrap_or_default();
        Self {
            route,
            client_ip,
            session_token: session::get_session_token(request).map(<[u8]>::to_vec),
            sign_in_cookie: session::find_cookie(request, SIGN_IN_COOKIE).map(<[u8]>::to_vec),
            origin: request.header("origin").map(<[u8]>::to_vec),
            content_type: String::from_utf8_lossy(content_type).into_owned(),
            body: Bytes::copy_from_slice(request.body),
            query: request.query.unwrap_or_default().to_owned(),
            time_zone: time_zone.map(|name| String::from_utf8_lossy(name).into_owned()),
        }
    }

    pub fn run(&self, state: &AppState) -> Response {
        let Some(services) = state.services.get() else {
            let problem = Problem::new(503, None, &AuthError::Starting.to_string());
            return page::render_error(None, problem);
        };
        // A form's `tz` parameter is the time zone in which its times were displayed.
        let query = Form::parse(self.query.as_bytes());
        let time_zone = query.get_trimmed("tz").or_else(|| self.time_zone.clone());
        let time_zone = time_zone.and_then(|name| TimeZone::get(&name).ok());
        let must_sync = query.has_field(SYNC_PARAM);
        let principal = (self.session_token.as_deref()).and_then(|token| {
            services
                .accounts
                .authenticate_session(token, state.get_oidc_config(), must_sync)
        });
        let context = PageContext {
            request: self,
            state,
            services,
            principal: principal.unwrap_or(Principal::ANONYMOUS),
            query,
            time_zone: (time_zone.filter(|time_zone| time_zone.iana_name().is_some()))
                .unwrap_or(TimeZone::UTC),
        };
        context
            .handle_request()
            .unwrap_or_else(|error| page::render_error(Some(&context), error))
    }
}

impl PageContext<'_> {
    fn handle_request(&self) -> HandlerResult {
        let route = self.request.route;
        if let Some(role) = route.required_role {
            if self.principal.is_anonymous() {
                if route.method == Method::Post && session::has_typed_input(self) {
                    return session::render_resubmission_page(self);
                }
                let return_url = (route.method == Method::Get).then(|| self.current_url());
                return Ok(session::redirect_to_sign_in(
                    return_url.filter(|return_url| return_url != HOME_PATH),
                ));
            }
            service::require_role(&self.principal, role)?;
        }
        if route.method == Method::Post
            && (self.query.find(FORM_OWNER_PARAM))
                .is_some_and(|owner| owner != self.principal.owner.as_str())
        {
            let detail = format!(
                "this session has switched to {} since the form was opened; switch back, and submit it again",
                self.principal.owner
            );
            return Err(Problem::new(409, None, &detail).into());
        }
        (route.run)(self)
    }

    /// Returns `None` unless the session was opened through the identity provider.
    pub fn get_user_name(&self) -> Option<&str> {
        match &self.principal.actor {
            Actor::User(name) => Some(name),
            _ => None,
        }
    }

    pub fn list_memberships(&self) -> Memberships {
        let admin_group =
            (self.state.get_oidc_config()).and_then(|config| config.admin_group.as_deref());
        self.state
            .keys
            .list_memberships(&self.principal, admin_group)
    }

    pub fn can_write(&self) -> bool {
        self.principal.role >= Role::Write
    }

    pub fn is_admin(&self) -> bool {
        self.principal.role == Role::Admin
    }

    pub fn form(&self) -> Form {
        Form::parse(&self.request.body)
    }

    /// Returns the fields of a multipart form, and the content of its field `file`.
    pub fn parse_upload(&self) -> service::Result<(Form, Bytes)> {
        Form::parse_upload(&self.request.content_type, self.request.body.clone())
            .ok_or_else(|| service::Error::invalid_field("file", "is missing"))
    }

    pub fn get_max_upload_bytes(&self) -> usize {
        get_max_body_bytes(&self.principal) - FORM_OVERHEAD_BYTES
    }

    /// Returns the key of the link named by the `domain` and `code` query parameters.
    pub fn parse_link_key(&self) -> service::Result<LinkKey> {
        self.services
            .links
            .parse_link_key(Some(self.query.get("domain")), self.query.get("code"))
    }

    /// Reads the link named by the `domain` and `code` query parameters.
    pub fn load_link(&self) -> service::Result<Link> {
        let key = self.parse_link_key()?;
        self.services.links.get_link(&self.principal, &key)
    }

    /// Redirects to [`Self::return_url`], which then displays the notice named by `notice_key`.
    pub fn redirect_back(&self, notice_key: &str) -> HandlerResult {
        Ok(page::redirect_with_notice(&self.return_url(), notice_key))
    }

    pub fn get_paging(&self) -> Pagination {
        Pagination {
            cursor: self.query.get_trimmed("cursor"),
            limit: None,
        }
    }

    /// Returns this page's URL without the one-time parameters, such as `done`.
    pub fn current_url(&self) -> String {
        self.current_url_with(&[])
    }

    /// Returns this page's URL with `overrides` applied. An empty value removes the parameter.
    pub fn current_url_with(&self, overrides: &[(&str, &str)]) -> String {
        let mut query = self.query.clone();
        for (name, value) in [
            ("done", ""),
            ("made", ""),
            ("on", ""),
            (FORM_OWNER_PARAM, ""),
            (SYNC_PARAM, ""),
        ]
        .iter()
        .chain(overrides)
        {
            query.set(name, value);
        }
        query.to_url(self.request.route.path)
    }

    /// Returns the form's `back` URL if it is within the dashboard, or else the home page.
    pub fn return_url(&self) -> String {
        let return_url = self.form().get_trimmed("back");
        (return_url.filter(|return_url| is_dashboard_url(return_url)))
            .unwrap_or_else(|| HOME_PATH.into())
    }

    /// Returns the `tz` parameter, or an empty string if it is absent or is the browser's time zone.
    pub fn get_time_zone_override(&self) -> &str {
        let name = self.query.get("tz");
        match name == self.request.time_zone.as_deref().unwrap_or("UTC") {
            true => "",
            false => name,
        }
    }

    /// Appends [`Self::get_time_zone_override`] to `url`, a path with an optional query.
    pub fn append_time_zone(&self, url: &str) -> String {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let mut query = Form::parse(query.as_bytes());
        query.set("tz", self.get_time_zone_override());
        query.to_url(path)
    }

    pub fn time_zone_name(&self) -> &str {
        self.time_zone.iana_name().unwrap_or("UTC")
    }

    pub fn format_timestamp(&self, timestamp_ms: Millis, pattern: &str) -> String {
        let local_time = to_timestamp(timestamp_ms).to_zoned_datetime(self.time_zone.clone());
        local_time.strftime(pattern).to_string()
    }

    pub fn format_date(&self, timestamp_ms: Millis) -> String {
        self.format_timestamp(timestamp_ms, "%-d %b %Y")
    }

    pub fn format_time(&self, timestamp_ms: Millis) -> String {
        self.format_timestamp(timestamp_ms, "%-d %b %Y, %H:%M")
    }

    /// Renders `body` in the layout. If `error` is set, it determines the response status.
    pub fn render_page(
        &self,
        title: &str,
        error: Option<&PageError>,
        body: &dyn Display,
    ) -> HandlerResult {
        Ok(page::render_layout(Some(self), title, error, body))
    }
}
