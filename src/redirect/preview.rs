//! `/{code}+`: shows a link's targets and an abuse report form. It counts no click and consumes no
//! click limit.

use std::net::IpAddr;
use std::sync::Arc;

use askama::Template;
use serde::Deserialize;
use url::Url;

use super::liveness::{LinkError, LiveLink, check_liveness};
use super::{LinkMatch, RESPONSE_TIMEOUT, pages};
use crate::model::{CacheRecord, Kind, LinkId};
use crate::resolver::LookupProgress;
use crate::runtime::{WorkerPool, threads};
use crate::server::message::{Method, Request, Response};
use crate::server::{Handled, RequestContext, Responder, WakeupBatch};
use crate::service::{Error, Services, SharedServices};

const CATEGORIES: [(&str, &str); 5] = [
    (
        "phishing",
        "It asks for passwords or money under a false name",
    ),
    ("malware", "It spreads harmful software"),
    ("spam", "It came in spam"),
    ("illegal", "It leads to something illegal"),
    ("other", "Something else"),
];
const MAX_DETAILS_CHARACTERS: usize = 400;
/// The query of the page that confirms a report.
const CONFIRMATION_QUERY: &str = "report-sent";

#[derive(Template)]
#[template(
    ext = "html",
    source = r#"<style>
body{margin-top:14vh}
ul{list-style:none;margin:0 0 1.4rem;padding:0;max-height:40vh;overflow:auto}
li{overflow-wrap:anywhere;border-left:3px solid #888;padding:.1rem .8rem;margin-bottom:.6rem}
li b{display:block;font-size:1.15rem}
li code{font-size:.85rem;opacity:.8}
.go{display:inline-block;padding:.6rem 1rem;border-radius:.5rem;background:CanvasText;color:Canvas;text-decoration:none}
details{margin:2rem 0}
summary{cursor:pointer}
details form{flex-direction:column;margin-top:.8rem}
select,textarea{font:inherit;padding:.6rem;border:1px solid #888;border-radius:.5rem;background:Canvas;resize:vertical}
</style>
{% if !targets.is_empty() -%}
<ul>
{% for (host, url) in targets -%}
<li><b>{{ host }}</b><code>{{ url }}</code></li>
{% endfor -%}
</ul>
{% endif -%}
<a class="go" href="./{{ name }}{% if let Some(query) = query %}?{{ query }}{% endif %}" rel="nofollow">Open the link</a>
<details>
<summary>Report this link</summary>
<form method="post">
<label for="category">What is wrong with it?</label>
<input type="hidden" name="redirect" value="true">
<select id="category" name="category" required>
<option value="">Choose a reason</option>
{% for (value, label) in CATEGORIES -%}
<option value="{{ value }}">{{ label }}</option>
{% endfor -%}
</select>
<label for="details">Anything more? (optional)</label>
<textarea id="details" name="details" rows="3" maxlength="{{ MAX_DETAILS_CHARACTERS }}"></textarea>
<button>Send the report</button>
</form>
</details>"#
)]
struct PreviewTemplate<'a> {
    /// `(host, url)` pairs. The host is in Punycode, which exposes homograph domains.
    targets: Vec<(String, String)>,
    /// The last segment of the link's path.
    name: &'a str,
    /// The request's query, which the link may forward.
    query: Option<&'a str>,
}

struct AbuseReport {
    link_id: LinkId,
    reason: String,
    /// Whether to redirect to the confirmation, so that a reload does not repeat the report.
    should_redirect: bool,
    client: IpAddr,
    responder: Responder,
}

/// Clones share the thread that stores reports.
#[derive(Clone)]
pub struct PreviewHandler(WorkerPool<AbuseReport>);

/// Returns `path` without its `+` suffix, if it requests a preview. Some mail clients
/// percent-encode the `+`.
pub(super) fn strip_preview_suffix(path: &str) -> Option<&str> {
    ["+", "%2B", "%2b"]
        .iter()
        .find_map(|suffix| path.strip_suffix(suffix))
}

impl PreviewHandler {
    /// `services` is set after the first database connection.
    pub fn start(services: &SharedServices) -> Self {
        Self(WorkerPool::start(threads::ABUSE_REPORT_POOL, || {
            let services = Arc::clone(services);
            move |reports: Vec<AbuseReport>| {
                let Some(services) = services.get() else {
                    return;
                };
                for report in reports
                    .into_iter()
                    .filter(|report| !report.responder.is_expired())
                {
                    let page = store_report(services, &report);
                    report
                        .responder
                        .send_response(page, &mut WakeupBatch::default());
                }
            }
        }))
    }

    /// `path` is the link's path, without the `+` suffix.
    pub(super) fn handle_request(
        &self,
        link_match: &LinkMatch,
        path: &str,
        request: &Request,
        context: RequestContext<LookupProgress>,
    ) -> Handled {
        let page = match (
            get_public_targets(link_match.record, context.now_ms()),
            request.method,
        ) {
            (Err(page), _) => page,
            (Ok(_), Method::Get) if request.query == Some(CONFIRMATION_QUERY) => {
                render_confirmation()
            }
            (Ok((_, urls)), Method::Get | Method::Head) => {
                render_preview(&urls, path, request.query)
            }
            (Ok((link_id, _)), Method::Post) => match parse_report_form(request) {
                Ok((reason, should_redirect)) => {
                    let client = context.client_ip(request);
                    let (responder, handled) =
                        context.defer_response(link_match.source, RESPONSE_TIMEOUT);
                    // If the queue is full, the report is dropped, which responds with 503.
                    drop(self.0.try_submit(vec![AbuseReport {
                        link_id,
                        reason,
                        should_redirect,
                        client,
                        responder,
                    }]));
                    return handled;
                }
                Err(page) => page,
            },
            (Ok(_), method) => pages::build_form_method_response(method),
        };
        context.write_response(link_match.source, &page)
    }
}

/// Returns the link's id and the targets that any client could obtain, or else the error page that
/// a redirect request would get.
fn get_public_targets(record: CacheRecord<'_>, now: i64) -> Result<(LinkId, Vec<&[u8]>), Response> {
    match check_liveness(record, now) {
        Err(LinkError::Blocked) => Err(pages::render_blocked()),
        Err(LinkError::Gone) => Err(pages::render_gone()),
        Err(LinkError::Unsupported) => Err(pages::UNAVAILABLE_PAGE.clone()),
        Err(_) => Err(pages::render_not_found()),
        Ok(LiveLink::Plain { id, url }) => Ok((id, vec![url])),
        Ok(LiveLink::Extended { id, link }) => {
            let mut urls = Vec::new();
            if !link.has_access_check() && link.kind == Kind::Redirect {
                for url in std::iter::once(link.url).chain(link.rules.active_urls(now)) {
                    if !urls.contains(&url) {
                        urls.push(url);
                    }
                }
            }
            Ok((id, urls))
        }
    }
}

fn render_preview(urls: &[&[u8]], path: &str, query: Option<&str>) -> Response {
    let pair_with_host = |url: &&[u8]| {
        let url = String::from_utf8_lossy(url).into_owned();
        let host = Url::parse(&url)
            .ok()
            .and_then(|parsed_url| parsed_url.host_str().map(String::from));
        (host.unwrap_or_default(), url)
    };
    let preview = PreviewTemplate {
        targets: urls.iter().map(pair_with_host).collect(),
        name: path.rsplit('/').next().unwrap_or_default(),
        query,
    };
    let (title, text) = match urls.len() {
        0 => (
            "This link's address is not shown",
            "Only opening the link tells where it leads.",
        ),
        1 => (
            "Where this link leads",
            "Open it only if you trust the address.",
        ),
        _ => (
            "Where this link can lead",
            "Which of these you get depends on your visit.",
        ),
    };
    pages::render_page(200, title, text, &preview.to_string())
}

/// Returns the reason, and whether the form asks for a redirect.
fn parse_report_form(request: &Request) -> Result<(String, bool), Response> {
    #[derive(Deserialize)]
    struct ReportForm {
        category: String,
        #[serde(default)]
        details: String,
        #[serde(default)]
        redirect: bool,
    }

    let render_error =
        |status, text| pages::render_page(status, "The report was not sent", text, "");
    // CSRF protection: another site could make all its visitors report a link, each from their own
    // address.
    if request.header("sec-fetch-site") == Some(b"cross-site") {
        return Err(render_error(
            403,
            "Send it from the link's own preview page.",
        ));
    }
    let ReportForm {
        category,
        details,
        redirect,
    } = serde_urlencoded::from_bytes(request.body)
        .ok()
        .filter(|form: &ReportForm| CATEGORIES.iter().any(|(name, _)| *name == form.category))
        .ok_or_else(|| render_error(400, "Go back, and choose what is wrong with the link."))?;
    // A browser counts a line break as one character, and sends two.
    match details.trim().replace("\r\n", "\n") {
        details if details.is_empty() => Ok((category, redirect)),
        details if details.chars().count() <= MAX_DETAILS_CHARACTERS => {
            Ok((format!("{category}: {details}"), redirect))
        }
        _ => Err(render_error(400, "Go back, and make its text shorter.")),
    }
}

fn render_confirmation() -> Response {
    pages::render_page(
        200,
        "Thank you",
        "Your report has reached the people who run this service.",
        "",
    )
}

fn store_report(services: &Services, report: &AbuseReport) -> Response {
    match services
        .moderation
        .report_abuse(report.client, report.link_id, &report.reason)
    {
        Ok(()) if report.should_redirect => {
            Response::new(303).header("Location", format!("?{CONFIRMATION_QUERY}"))
        }
        Ok(()) => render_confirmation(),
        Err(Error::RateLimited(retry_after)) => pages::render_page(
            429,
            "Too many reports",
            "Wait a moment, and send yours again.",
            "",
        )
        .header("Retry-After", retry_after.as_secs_f64().ceil().to_string()),
        Err(Error::NotFound) => pages::render_gone(),
        Err(_) => pages::render_page(503, "The report was not sent", "Try again in a moment.", "")
            .header("Retry-After", "1"),
    }
}
