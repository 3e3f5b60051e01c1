//! The HTML pages and error responses of the redirect routes.

use std::sync::LazyLock;
use std::time::Duration;

use crate::server::message::{Method, Response};

const PAGE_TEMPLATE: &str = include_str!("page.html");
/// Only pages with controls include this, which keeps the frequent 404 small.
const CONTROL_STYLE: &str = "form{display:flex;gap:.5rem}\
    input,button{font:inherit;padding:.6rem 1rem;border:1px solid #888;border-radius:.5rem;outline-offset:2px}\
    input{flex:1;min-width:0;background:none}\
    button{background:CanvasText;color:Canvas;border-color:CanvasText;cursor:pointer}";
/// Forbids framing, to prevent clickjacking of a button that consumes a link's click limit.
const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";
const ALLOWED_METHODS: &str = "GET, HEAD, OPTIONS";
const ALLOWED_FORM_METHODS: &str = "GET, HEAD, POST, OPTIONS";

const NONCE_BYTES: usize = 16;
const CONFIRM_CONTROLS: &str = "<button autofocus>Open the link</button>";
const PASSWORD_CONTROLS: &str = r#"<input type="password" name="password" aria-label="Password" placeholder="Password" autocomplete="off" required autofocus><button>Open</button>"#;

pub static UNAVAILABLE_PAGE: LazyLock<Response> = LazyLock::new(|| {
    let text = "The trouble is on our side, not with your link. Try again in a moment.";
    render_page(503, "This link cannot be opened right now", text, "").header("Retry-After", "1")
});

/// The most frequent pages, rendered once per event loop.
pub(super) struct PrebuiltPages {
    pub not_found: Response,
    pub gone: Response,
    pub removed: Response,
    pub blocked: Response,
}

impl PrebuiltPages {
    pub fn new() -> Self {
        Self {
            not_found: render_not_found(),
            gone: render_gone(),
            removed: render_removed(),
            blocked: render_blocked(),
        }
    }
}

pub fn render_not_found() -> Response {
    render_page(
        404,
        "There is no such link",
        "Check that the address is complete. Capital letters matter.",
        "",
    )
}

pub(super) fn render_gone() -> Response {
    let text =
        "It has expired, been used up or been turned off. Whoever sent it may have a new one.";
    render_page(410, "This link is no longer active", text, "")
}

/// For a request that is denied because its link has expired or reached its click limit.
pub(super) fn build_expired_response(expired_url: Option<&[u8]>) -> Response {
    expired_url.map_or_else(render_gone, |url| build_redirect(303, url))
}

/// The response of a map rule with status 410. Its header lets a proxy that passes an inactive link's
/// path on to an application return this status instead.
fn render_removed() -> Response {
    render_page(
        410,
        "This page has been removed",
        "It has no new address.",
        "",
    )
    .header("Carom-Source", "map")
}

pub(super) fn render_blocked() -> Response {
    let text = "It led to a site that is believed to be harmful, such as one that steals passwords. \
                Do not trust the message that it came in.";
    render_page(410, "Warning: this link has been blocked", text, "")
}

pub(super) fn render_root() -> Response {
    render_page(
        200,
        "Short links",
        "This address forwards short links. Yours may be missing its last part.",
        "",
    )
}

pub(super) fn render_confirm_prompt() -> Response {
    let text = "It may work only a limited number of times.";
    render_page(200, "Open this link?", text, &render_form(CONFIRM_CONTROLS))
}

pub(super) fn render_password_prompt() -> Response {
    let (title, text) = ("This link has a password", "Whoever sent it can tell you.");
    render_page(200, title, text, &render_form(PASSWORD_CONTROLS))
}

pub(super) fn render_wrong_password() -> Response {
    render_page(
        403,
        "That password is wrong",
        "Check it, and try again.",
        &render_form(PASSWORD_CONTROLS),
    )
}

pub(super) fn render_too_many_attempts(retry_after: Duration) -> Response {
    render_page(
        429,
        "Too many attempts",
        "Wait a moment, and try again.",
        &render_form(PASSWORD_CONTROLS),
    )
    .header("Retry-After", retry_after.as_secs_f64().ceil().to_string())
}

/// Renders a form with a new nonce, by which [`super::resubmission`] recognizes a double click.
fn render_form(controls: &str) -> String {
    let mut nonce = [0; NONCE_BYTES];
    getrandom::fill(&mut nonce).expect("the system has no source of randomness");
    let nonce = hex::encode(nonce);
    // A form without an `action` is submitted to the current URL, including its query string.
    format!(
        r#"<form method="post">{controls}<input type="hidden" name="nonce" value="{nonce}"></form>"#
    )
}

pub(super) fn has_nonce(form_body: &[u8]) -> bool {
    find_form_field(form_body, "nonce").is_some_and(|nonce| nonce.len() == 2 * NONCE_BYTES)
}

pub(super) fn find_form_field(form_body: &[u8], field_name: &str) -> Option<String> {
    let field = url::form_urlencoded::parse(form_body).find(|(name, _)| name == field_name);
    field.map(|(_, value)| value.into_owned())
}

pub(super) fn build_uri_too_long() -> Response {
    Response::problem(
        414,
        "the forwarded URL would be longer than the limit of 32 KiB",
    )
}

/// For a request that is neither a `GET` nor a `HEAD`.
pub fn build_method_response(method: Method) -> Response {
    build_allow_response(method, ALLOWED_METHODS)
}

/// Like [`build_method_response`], for a page whose form is submitted with `POST`.
pub(super) fn build_form_method_response(method: Method) -> Response {
    build_allow_response(method, ALLOWED_FORM_METHODS)
}

fn build_allow_response(method: Method, allowed_methods: &'static str) -> Response {
    match method {
        Method::Options => Response::new(200),
        _ => Response::problem(405, &format!("this route takes {allowed_methods}")),
    }
    .header("Allow", allowed_methods)
}

pub(super) fn build_redirect(status: u16, location: &[u8]) -> Response {
    let response = Response::new(status).header("Location", String::from_utf8_lossy(location));
    response.header("Cache-Control", "no-store")
}

/// `form` is HTML, in which anything from a request or a link has been escaped.
pub(super) fn render_page(
    status: u16,
    title: &'static str,
    text: &'static str,
    form: &str,
) -> Response {
    let html = PAGE_TEMPLATE
        .replace(
            "{control_style}",
            if form.is_empty() { "" } else { CONTROL_STYLE },
        )
        .replace("{title}", title)
        .replace("{text}", text)
        .replace("{form}", form);
    Response::new(status)
        .header("Cache-Control", "no-store")
        .header("Content-Security-Policy", CONTENT_SECURITY_POLICY)
        .body("text/html; charset=utf-8", html.into_bytes())
}
