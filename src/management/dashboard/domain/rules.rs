//! The rules of a domain's active redirect map, with their hits.

use askama::Template;

use super::DomainContext;
use crate::management::dashboard::context::{HandlerResult, PageContext};
use crate::management::dashboard::format::{format_count, format_count_with_noun, truncate_text};
use crate::management::dashboard::page::PageError;
use crate::service::Error;
use crate::service::redirect_maps::RulePage;

#[derive(Template)]
#[template(
    path = "domain_rules.html",
    config = "src/management/dashboard/askama.toml"
)]
struct RulesPage<'a> {
    context: &'a PageContext<'a>,
    domain: &'a DomainContext<'a>,
    /// `None` without an active map, or with an error.
    page: Option<RulePage>,
    error: Option<&'a PageError>,
}

pub fn show_rules_page(context: &PageContext) -> HandlerResult {
    let domain = &DomainContext::load(context)?;
    let search_text = context.query.get_trimmed("q");
    let (page, error) = match context.services.redirect_maps.list_rules(
        &context.principal,
        &domain.host,
        search_text.as_deref(),
        &context.get_paging(),
    ) {
        Ok(page) => (Some(page), None),
        Err(Error::ResourceNotFound(_)) => (None, None),
        Err(error) => (None, Some(PageError::from(error))),
    };
    let error = error.as_ref();
    domain.render_tab(
        "rules",
        error,
        &RulesPage {
            context,
            domain,
            page,
            error,
        },
    )
}

impl RulesPage<'_> {
    fn build_page_url(&self, cursor: &str) -> String {
        self.context.current_url_with(&[("cursor", cursor)])
    }
}
