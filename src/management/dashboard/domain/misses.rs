//! The most requested unknown paths, of one domain or of all.

use askama::Template;

use super::DomainContext;
use crate::management::dashboard::context::{HandlerResult, PageContext};
use crate::management::dashboard::format::{format_count, truncate_text};
use crate::service::statistics::MissView;

const MAX_LISTED_MISSES: usize = 200;

#[derive(Template)]
#[template(
    path = "domain_misses.html",
    config = "src/management/dashboard/askama.toml"
)]
struct MissesPage<'a> {
    context: &'a PageContext<'a>,
    has_all_domains: bool,
    misses: Vec<MissView>,
}

/// Without `host`, the page includes the default domain, which need not be registered.
pub fn show_misses_page(context: &PageContext) -> HandlerResult {
    let domain = (context
        .query
        .has_field("host")
        .then(|| DomainContext::load(context)))
    .transpose()?;
    let host = domain.as_ref().map(|domain| &*domain.host);
    let report = (context.services.statistics).list_misses(
        &context.principal,
        host,
        Some(MAX_LISTED_MISSES),
    )?;
    let page = MissesPage {
        context,
        has_all_domains: domain.is_none(),
        misses: report.misses,
    };
    match domain {
        Some(domain) => domain.render_tab("misses", None, &page),
        None => context.render_page("Misses", None, &page),
    }
}
