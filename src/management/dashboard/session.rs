//! Sign-in, sign-out and the session cookie.

use std::time::Duration;

use askama::Template;

use super::HOME_PATH;
use super::context::{HandlerResult, PageContext};
use super::page::{self, PageError};
use crate::management::form::Form;
use crate::server::message::{Problem, Request, Response};
use crate::service::SESSION_TTL;

pub(super) const SESSION_COOKIE: &str = "carom_session";
const SIGN_IN_PATH: &str = "/admin/sign-in";

#[derive(Template)]
#[template(path = "sign_in.html", config = "src/management/dashboard/askama.toml")]
struct SignInPage<'a> {
    return_url: &'a str,
    has_single_sign_on: bool,
    error: Option<&'a PageError>,
}

#[derive(Template)]
#[template(
    path = "resubmission.html",
    config = "src/management/dashboard/askama.toml"
)]
struct ResubmissionPage {
    action: String,
    form: Form,
}

/// Whether the request is a URL-encoded form with a field other than its return URL.
pub(super) fn has_typed_input(context: &PageContext) -> bool {
    (context.request.content_type).starts_with("application/x-www-form-urlencoded")
        && context
            .form()
            .pairs()
            .iter()
            .any(|(name, _)| name != "back")
}

/// Returns a form that was submitted without a session, so that it can be repeated after sign-in.
pub(super) fn render_resubmission_page(context: &PageContext) -> HandlerResult {
    let page = ResubmissionPage {
        action: context.query.to_url(context.request.route.path),
        form: context.form(),
    };
    let error = Problem::new(403, None, "the session has ended").into();
    context.render_page("Your session has ended", Some(&error), &page)
}

pub(super) fn find_cookie<'a>(request: &Request<'a>, name: &str) -> Option<&'a [u8]> {
    (request.header_values("cookie"))
        .flat_map(|header| header.split(|&byte| byte == b';'))
        .find_map(|pair| {
            let suffix = pair.trim_ascii().strip_prefix(name.as_bytes())?;
            suffix.strip_prefix(b"=")
        })
}

pub(super) fn get_session_token<'a>(request: &Request<'a>) -> Option<&'a [u8]> {
    find_cookie(request, SESSION_COOKIE)
}

/// Redirects to the sign-in page, which then redirects to `return_url`.
pub(super) fn redirect_to_sign_in(return_url: Option<String>) -> Response {
    page::redirect_to(
        &Form::from_pairs(&[("back", &return_url.unwrap_or_default())]).to_url(SIGN_IN_PATH),
    )
}

pub(super) fn show_sign_in_page(context: &PageContext) -> HandlerResult {
    if !context.principal.is_anonymous() {
        return Ok(page::redirect_to(HOME_PATH));
    }
    render_sign_in_page(context, context.query.get("back"), None)
}

pub(super) fn render_sign_in_page(
    context: &PageContext,
    return_url: &str,
    error: Option<&PageError>,
) -> HandlerResult {
    let page = SignInPage {
        return_url,
        has_single_sign_on: context.state.oidc_client.is_some(),
        error,
    };
    context.render_page("Sign in", error, &page)
}

pub(super) fn sign_in(context: &PageContext) -> HandlerResult {
    let accounts = &context.services.accounts;
    let return_url = &context.return_url();
    match accounts.create_session(context.form().get("key").trim(), context.request.client_ip) {
        Ok(token) => {
            let response = page::redirect_to(return_url);
            Ok(set_session_cookie(context, response, &token, SESSION_TTL))
        }
        Err(error) => {
            let mut error = PageError::from(error);
            match error.problem.status {
                400 => error.problem.status = 403,
                429 => error.problem.detail = "too many wrong keys; wait a moment".into(),
                _ => {}
            }
            render_sign_in_page(context, return_url, Some(&error))
        }
    }
}

pub(super) fn sign_out(context: &PageContext) -> HandlerResult {
    let accounts = &context.services.accounts;
    accounts.delete_session(context.request.session_token.as_deref().unwrap_or_default())?;
    let response = page::redirect_with_notice(SIGN_IN_PATH, "left");
    Ok(set_session_cookie(context, response, "", Duration::ZERO))
}

/// The `Secure` attribute follows the request's `Origin`: the admin port may use HTTP even if the
/// short links use HTTPS.
fn set_session_cookie(
    context: &PageContext,
    response: Response,
    token: &str,
    max_age: Duration,
) -> Response {
    let base_url = context.services.targets.base_url().as_str().as_bytes();
    let origin = String::from_utf8_lossy(context.request.origin.as_deref().unwrap_or(base_url));
    response.header(
        "Set-Cookie",
        format_cookie(SESSION_COOKIE, token, max_age, &origin),
    )
}

/// The cookie is `Secure` if `dashboard_url` uses HTTPS.
pub(super) fn format_cookie(
    name: &str,
    value: &str,
    max_age: Duration,
    dashboard_url: &str,
) -> String {
    let max_age_seconds = max_age.as_secs();
    let secure_attribute = match dashboard_url.starts_with("https:") {
        true => "; Secure",
        false => "",
    };
    format!(
        "{name}={value}; Path={HOME_PATH}; Max-Age={max_age_seconds}; HttpOnly; SameSite=Lax{secure_attribute}"
    )
}
