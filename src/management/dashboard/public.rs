//! The form at `/`, which lets anonymous clients create links under `--public`.

use std::sync::LazyLock;

use askama::Template;

use super::context::{HandlerResult, PageContext};
use super::page::{self, PageError};
use crate::auth::Principal;
use crate::management::form::Form;
use crate::server::message::Response;
use crate::service::{self, Fields};

const TTL_OPTIONS: [(&str, &str); 5] = [
    ("", "Never expires"),
    ("3600", "Expires in an hour"),
    ("86400", "Expires in a day"),
    ("604800", "Expires in a week"),
    ("2592000", "Expires in 30 days"),
];

pub(super) static EMPTY_FORM_RESPONSE: LazyLock<Response> =
    LazyLock::new(|| PublicPage::default().to_response());

#[derive(Default, Template)]
#[template(path = "public.html", config = "src/management/dashboard/askama.toml")]
struct PublicPage {
    form: Form,
    short_url: Option<String>,
    error: Option<PageError>,
}

impl PublicPage {
    fn to_response(&self) -> Response {
        page::render_layout(None, "Shorten a link", self.error.as_ref(), self)
    }
}

pub(super) fn submit_public_form(context: &PageContext) -> HandlerResult {
    let (form, mut page) = (context.form(), PublicPage::default());
    match create_anonymous_link(context, &form) {
        Ok(short_url) => page.short_url = Some(short_url),
        Err(error) => (page.form, page.error) = (form, Some(error.into())),
    }
    Ok(page.to_response())
}

fn create_anonymous_link(context: &PageContext, form: &Form) -> service::Result<String> {
    let fields = Fields {
        url: Some(form.get_trimmed("url")),
        ttl_seconds: form.parse_number("ttlSeconds")?.map(Some),
        ..Fields::default()
    };
    let created = context.services.links.create_link_rate_limited(
        &Principal::ANONYMOUS,
        context.request.client_ip,
        &fields,
    )?;
    Ok(context.services.targets.build_short_url(&created.link))
}
