//! The pages of one registered domain, which the `host` query parameter names. They share a header
//! with a tab for each.

pub mod files;
pub mod misses;
mod report;
pub mod rules;
pub mod upload;
pub mod versions;

use std::fmt::Display;

use askama::Template;

use super::context::{HandlerResult, PageContext};
use super::page::{self, PageError};
use crate::management::form::Form;
use crate::service;

const PATH_PREFIX: &str = "/admin/domains/";
/// The path below [`PATH_PREFIX`] and the label of each tab.
const TABS: [(&str, &str); 5] = [
    ("rules", "Rules"),
    ("upload", "Upload"),
    ("versions", "Versions"),
    ("misses", "Misses"),
    ("files", "Files"),
];

struct DomainContext<'a> {
    context: &'a PageContext<'a>,
    /// Normalized.
    host: String,
}

#[derive(Template)]
#[template(path = "domain.html", config = "src/management/dashboard/askama.toml")]
struct DomainLayout<'a> {
    domain: &'a DomainContext<'a>,
    current_tab: &'a str,
    body: &'a dyn Display,
}

impl<'a> DomainContext<'a> {
    fn load(context: &'a PageContext<'a>) -> service::Result<Self> {
        let host = context
            .services
            .domains
            .get_domain(context.query.get("host"))?
            .host;
        Ok(Self { context, host })
    }

    /// Returns the URL of `path` below [`PATH_PREFIX`] for this domain.
    fn build_url(&self, path: &str) -> String {
        Form::from_pairs(&[("host", &self.host)]).to_url(&format!("{PATH_PREFIX}{path}"))
    }

    fn redirect_to_tab(&self, tab: &str, notice_key: &str) -> HandlerResult {
        Ok(page::redirect_with_notice(&self.build_url(tab), notice_key))
    }

    /// `body` must be a template, because it is not escaped again.
    fn render_tab(
        &self,
        current_tab: &str,
        error: Option<&PageError>,
        body: &dyn Display,
    ) -> HandlerResult {
        let title = format!(
            "{} of {}",
            super::format::capitalize(current_tab),
            self.host
        );
        self.context.render_page(
            &title,
            error,
            &DomainLayout {
                domain: self,
                current_tab,
                body,
            },
        )
    }
}
