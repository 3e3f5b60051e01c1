//! Sign-in through OpenID Connect. A cookie contains the secrets of a sign-in in progress, which binds
//! it to one browser and to no node.

use std::time::Duration;

use askama::Template;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};

use super::context::{HandlerResult, PageContext};
use super::page::{self, PageError};
use super::session::{self, SESSION_COOKIE};
use super::{HOME_PATH, is_dashboard_url};
use crate::auth::{OidcClient, PendingSignIn, SignInError};
use crate::http_client::parse_endpoint_url;
use crate::server::message::Problem;
use crate::service::USER_SESSION_TTL;

pub(super) const SIGN_IN_COOKIE: &str = "carom_sign_in";
pub(super) const CALLBACK_PATH: &str = "/admin/sign-in/callback";
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(900);
/// Keeps the cookie within the 4,096 bytes that browsers store.
const MAX_RETURN_URL_BYTES: usize = 2_000;

#[derive(Serialize, Deserialize)]
struct SignInCookie {
    pending: PendingSignIn,
    return_url: String,
}

#[derive(Template)]
#[template(
    path = "provider_redirect.html",
    config = "src/management/dashboard/askama.toml"
)]
struct ProviderRedirectPage<'a> {
    url: &'a str,
}

pub(super) fn start_sign_in(context: &PageContext) -> HandlerResult {
    let mut return_url = context.return_url();
    if return_url.len() > MAX_RETURN_URL_BYTES {
        return_url = HOME_PATH.into();
    }
    redirect_to_provider(context, &return_url)
        .or_else(|error| session::render_sign_in_page(context, &return_url, Some(&error)))
}

fn redirect_to_provider(context: &PageContext, return_url: &str) -> HandlerResult {
    // The dashboard's origin can differ from the base URL. The provider accepts only registered ones.
    let origin = String::from_utf8_lossy(context.request.origin.as_deref().unwrap_or_default());
    let callback_url = parse_endpoint_url(&format!("{origin}{CALLBACK_PATH}"))
        .map_err(|_| Problem::new(400, None, "the request has no valid Origin header"))?;
    let (url, pending) = get_client(context)?.start_sign_in(callback_url)?;
    let cookie = SignInCookie {
        pending,
        return_url: return_url.into(),
    };
    let value = BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(cookie).to_string());
    let cookie = session::format_cookie(SIGN_IN_COOKIE, &value, SIGN_IN_TIMEOUT, &origin);
    // `form-action 'self'` forbids a form's 303 to another origin, but not a refresh.
    let page = ProviderRedirectPage { url: url.as_str() };
    let response = context.render_page("Sign in", None, &page)?;
    Ok(response
        .header("Refresh", format!("0; url={url}"))
        .header("Set-Cookie", cookie))
}

pub(super) fn finish_sign_in(context: &PageContext) -> HandlerResult {
    let cookie = context.request.sign_in_cookie.as_ref().and_then(|value| {
        let json = BASE64_URL_SAFE_NO_PAD.decode(value).ok()?;
        let cookie: SignInCookie = serde_json::from_slice(&json).ok()?;
        is_dashboard_url(&cookie.return_url).then_some(cookie)
    });
    let (return_url, result) = match &cookie {
        Some(cookie) => (&*cookie.return_url, create_session(context, cookie)),
        None if !context.principal.is_anonymous() => return Ok(page::redirect_to(HOME_PATH)),
        None => {
            let detail = "the sign-in has expired, or began in another browser; sign in again";
            (HOME_PATH, Err(Problem::new(400, None, detail).into()))
        }
    };
    result.or_else(|error| session::render_sign_in_page(context, return_url, Some(&error)))
}

fn create_session(context: &PageContext, cookie: &SignInCookie) -> HandlerResult {
    let (client, query) = (get_client(context)?, &context.query);
    let provider_error = query
        .find("error_description")
        .unwrap_or(query.get("error"));
    let provider_response = query.find("code").ok_or(provider_error);
    let user = client.finish_sign_in(&cookie.pending, query.get("state"), provider_response)?;
    let token = (context.services.accounts).create_user_session(&client.config, user)?;
    let url = cookie.pending.redirect_url.as_str();
    let session_cookie = session::format_cookie(SESSION_COOKIE, &token, USER_SESSION_TTL, url);
    let expired_cookie = session::format_cookie(SIGN_IN_COOKIE, "", Duration::ZERO, url);
    Ok(page::redirect_to(&cookie.return_url)
        .header("Set-Cookie", session_cookie)
        .header("Set-Cookie", expired_cookie))
}

fn get_client<'a>(context: &PageContext<'a>) -> Result<&'a OidcClient, Problem> {
    (context.state.oidc_client.as_ref())
        .ok_or_else(|| Problem::new(404, None, "this node has no --oidc-issuer"))
}

impl From<SignInError> for PageError {
    fn from(error: SignInError) -> Self {
        let (status, detail) = match &error {
            SignInError::StateMismatch => (400, error.to_string()),
            SignInError::Rejected(_) => (403, error.to_string()),
            // The cause can contain internal host names.
            SignInError::Provider(cause) => {
                tracing::warn!("cannot sign in through the identity provider: {cause}");
                let detail =
                    "the identity provider is unavailable or misconfigured; see the server log";
                (503, detail.into())
            }
        };
        Problem::new(status, None, &detail).into()
    }
}
