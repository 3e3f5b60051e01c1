//! The page layout, security headers, redirects and error pages.

use std::fmt::Display;
use std::time::Duration;

use askama::Template;

use super::context::PageContext;
use super::{HOME_PATH, assets, format};
use crate::model::Role;
use crate::server::message::{Problem, Response};
use crate::service;

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; \
                      connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// URL, icon, label, and the minimum role that sees the section.
const NAV_SECTIONS: &[(&str, &str, &str, Role)] = &[
    (HOME_PATH, "link", "Links", Role::Read),
    ("/admin/analytics", "chart", "Analytics", Role::Read),
    ("/admin/files", "files", "Import and export", Role::Read),
    ("/admin/audit", "history", "Audit log", Role::Read),
    ("/admin/live", "pulse", "Live", Role::Admin),
    ("/admin/safety", "shield", "Safety", Role::Admin),
    ("/admin/domains", "globe", "Domains", Role::Admin),
    ("/admin/teams", "team", "Teams", Role::Admin),
    ("/admin/keys", "key", "Keys", Role::Admin),
];

/// The notices that `?done=` can select. A URL cannot inject its own text into a page.
const NOTICES: &[(&str, &str)] = &[
    ("saved", "Your changes are saved."),
    ("disabled", "The link is disabled."),
    ("enabled", "The link is enabled."),
    ("deleted", "The link is deleted."),
    ("restored", "The link is restored."),
    ("purged", "The link is purged."),
    ("reverted", "The edit is reverted."),
    ("transferred", "The link is transferred."),
    ("blocked", "The link is blocked."),
    ("unblocked", "The link is no longer blocked."),
    ("dismissed", "The reports are dismissed."),
    ("revoked", "The key is revoked."),
    ("team-removed", "The group no longer has access."),
    ("registered", "The domain is added."),
    ("removed", "The domain is removed."),
    ("ordered", "The certificate will be ordered shortly."),
    ("activated", "The version is active."),
    ("file-stored", "The file is stored."),
    ("file-removed", "The file is removed."),
    ("banned", "The domain is blocked. Its links follow shortly."),
    ("lifted", "The block is lifted. Its links follow shortly."),
    ("swept", "The stored links will be checked shortly."),
    ("left", "You are signed out."),
];

/// An error displayed on a page.
pub(super) struct PageError {
    pub problem: Problem,
    retry_after: Option<Duration>,
}

impl PageError {
    pub fn message(&self) -> String {
        format::format_problem(&self.problem)
    }

    pub fn field_name(&self) -> &str {
        self.problem.field.as_deref().unwrap_or_default()
    }
}

/// Whether `error` is about one of the fields in `names`.
pub(super) fn is_field_error(error: Option<&PageError>, names: &[&str]) -> bool {
    error.is_some_and(|error| names.contains(&error.field_name()))
}

impl From<Problem> for PageError {
    fn from(problem: Problem) -> Self {
        Self {
            retry_after: matches!(problem.status, 429 | 503).then_some(Duration::from_secs(1)),
            problem,
        }
    }
}

impl From<service::Error> for PageError {
    fn from(error: service::Error) -> Self {
        match error {
            service::Error::RateLimited(retry_after) => Self {
                retry_after: Some(retry_after),
                problem: error.into(),
            },
            _ => Problem::from(error).into(),
        }
    }
}

#[derive(Template)]
#[template(path = "layout.html", config = "src/management/dashboard/askama.toml")]
struct Layout<'a> {
    title: &'a str,
    /// The path from which assets are requested.
    assets: &'a str,
    version: &'a str,
    /// `None` unless signed in.
    viewer: Option<&'a PageContext<'a>>,
    /// URL, icon, label, and whether the section contains the current page.
    sections: Vec<(&'a str, &'a str, &'a str, bool)>,
    notice: Option<&'a str>,
    body: &'a dyn Display,
}

#[derive(Template)]
#[template(path = "error.html", config = "src/management/dashboard/askama.toml")]
struct ErrorPage<'a> {
    heading: &'a str,
    error: &'a PageError,
}

/// `body` must be a template, because it is not escaped again. If `context` is `None`, the
/// layout is that of the root page.
pub(super) fn render_layout(
    context: Option<&PageContext>,
    title: &str,
    error: Option<&PageError>,
    body: &dyn Display,
) -> Response {
    let viewer = context.filter(|context| !context.principal.is_anonymous());
    let path = context.map_or("", |context| context.request.route.path);
    let current_index = NAV_SECTIONS
        .iter()
        .rposition(|section| path.starts_with(section.0));
    let sections = (NAV_SECTIONS.iter().copied().enumerate())
        .filter(|(_, (.., role))| viewer.is_some_and(|context| context.principal.role >= *role))
        .map(|(index, (url, icon, name, _))| (url, icon, name, Some(index) == current_index));
    let notice_key = context.map_or("", |context| context.query.get("done"));
    let layout = Layout {
        title,
        assets: if context.is_some() { HOME_PATH } else { "" },
        version: &assets::ASSET_VERSION,
        viewer,
        sections: sections.collect(),
        notice: NOTICES
            .iter()
            .find(|notice| notice.0 == notice_key)
            .map(|notice| notice.1),
        body,
    };
    let mut response = build_private_response(error.map_or(200, |error| error.problem.status));
    if let Some(retry_after) = error.and_then(|error| error.retry_after) {
        response = response.header("Retry-After", retry_after.as_secs_f64().ceil().to_string());
    }
    response.body("text/html; charset=utf-8", layout.to_string().into_bytes())
}

/// Returns a response with the no-store and security headers required for user-specific content.
pub(super) fn build_private_response(status: u16) -> Response {
    Response::new(status)
        .header("Cache-Control", "no-store")
        .header("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        .header("Referrer-Policy", "same-origin")
        .header("X-Content-Type-Options", "nosniff")
}

pub(super) fn redirect_to(url: &str) -> Response {
    build_private_response(303).header("Location", url)
}

/// Redirects to `url`, which then displays the entry of [`NOTICES`] named by `notice_key`.
pub(super) fn redirect_with_notice(url: &str, notice_key: &str) -> Response {
    let separator = if url.contains('?') { '&' } else { '?' };
    redirect_to(&format!("{url}{separator}done={notice_key}"))
}

/// `context` is `None` when the principal is not known.
pub(super) fn render_error(context: Option<&PageContext>, error: impl Into<PageError>) -> Response {
    let error = &error.into();
    let heading = match error.problem.status {
        403 => "That is not allowed",
        404 => "Nothing is here",
        429 | 500.. => "This cannot be done right now",
        _ => "That did not work",
    };
    render_layout(context, heading, Some(error), &ErrorPage { heading, error })
}
