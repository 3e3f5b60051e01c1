//! The stored versions of a domain's redirect map, and rollback.

use askama::Template;

use super::DomainContext;
use super::report::ReportSection;
use crate::management::dashboard::context::{HandlerResult, PageContext};
use crate::management::dashboard::format::format_count_with_noun;
use crate::management::dashboard::page::PageError;
use crate::server::message::Problem;
use crate::service::Error;
use crate::service::redirect_maps::{
    ApplyOutcome, MAX_VERSIONS, Precondition, RollbackOptions, VersionView,
};

#[derive(Template)]
#[template(
    path = "domain_versions.html",
    config = "src/management/dashboard/askama.toml"
)]
struct VersionsPage<'a> {
    context: &'a PageContext<'a>,
    domain: &'a DomainContext<'a>,
    versions: Vec<VersionView>,
    /// 0 if no version is active.
    active_version: i64,
    rejected_rollback: Option<ReportSection>,
    error: Option<&'a PageError>,
}

pub fn show_versions_page(context: &PageContext) -> HandlerResult {
    render_versions_page(&DomainContext::load(context)?, None, None)
}

/// Fails if the active version is no longer the one that the page displayed.
pub fn roll_back_map(context: &PageContext) -> HandlerResult {
    let (domain, form) = (&DomainContext::load(context)?, context.form());
    let parse_version = |name| {
        form.parse_number(name)?
            .ok_or_else(|| Error::invalid_field(name, "is missing"))
    };
    let options = RollbackOptions {
        version: Some(parse_version("version")?),
        precondition: Precondition::Versions(vec![parse_version("activeVersion")?]),
    };
    match context
        .services
        .redirect_maps
        .roll_back_map(&context.principal, &domain.host, &options)
    {
        Ok(report) if report.outcome == ApplyOutcome::Rejected => {
            let problem = Problem::new(
                422,
                None,
                "nothing was changed, because that version now has errors",
            );
            render_versions_page(
                domain,
                Some(ReportSection { report }),
                Some(&problem.into()),
            )
        }
        Ok(_) => domain.redirect_to_tab("versions", "activated"),
        Err(Error::PreconditionFailed(reason)) => {
            let error = Error::Conflict(format!(
                "nothing was changed, because the page was outdated: {reason}"
            ));
            render_versions_page(domain, None, Some(&error.into()))
        }
        Err(error) => render_versions_page(domain, None, Some(&error.into())),
    }
}

fn render_versions_page(
    domain: &DomainContext,
    rejected_rollback: Option<ReportSection>,
    error: Option<&PageError>,
) -> HandlerResult {
    let context = domain.context;
    let versions = context
        .services
        .redirect_maps
        .list_versions(&context.principal, &domain.host)?
        .versions;
    let active_version =
        (versions.iter().find(|version| version.is_active)).map_or(0, |version| version.version);
    domain.render_tab(
        "versions",
        error,
        &VersionsPage {
            context,
            domain,
            versions,
            active_version,
            rejected_rollback,
            error,
        },
    )
}

impl VersionsPage<'_> {
    fn get_action_label(&self, version: &VersionView) -> &'static str {
        if version.version < self.active_version {
            "Roll back"
        } else {
            "Activate"
        }
    }
}
