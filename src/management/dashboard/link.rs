//! A link's detail page, its QR code download, and the actions that disable, enable, transfer or
//! delete it.

use askama::Template;

use super::analytics::{self, AnalyticsCharts};
use super::context::{HandlerResult, PageContext};
use super::format::{format_count, format_count_with_noun, get_variant_name};
use super::link_card::LinkCard;
use super::page::{self, PageError};
use super::rule_form::describe_rule;
use crate::service::field_table::{FieldInput, LINK_FIELDS};
use crate::service::{Fields, ListedLink, QrFormat};

/// Sufficient resolution for printing at several centimeters.
const QR_SIZE_PIXELS: u32 = 1024;

#[derive(Template)]
#[template(path = "link.html", config = "src/management/dashboard/askama.toml")]
struct LinkPage<'a> {
    context: &'a PageContext<'a>,
    card: LinkCard,
    url: &'a str,
    properties: Vec<(&'static str, String)>,
    rules: Vec<String>,
    charts: AnalyticsCharts<'a>,
}

pub(super) fn show_link_page(context: &PageContext) -> HandlerResult {
    let service = &context.services.analytics;
    let links = &context.services.links;
    let link = context.load_link()?;
    let analytics = analytics::parse_period(context)
        .and_then(|period| service.get_link_analytics(&context.principal, &link, &period));
    let analytics = analytics.map_err(PageError::from);
    let totals = service.get_link_totals(&link)?;
    let mut flags = links.get_flags(&context.principal, &[link.id])?;
    let listed = ListedLink {
        flags: flags.remove(&link.id).unwrap_or_default(),
        totals,
        link,
    };
    let page = LinkPage {
        context,
        card: LinkCard::new(context, &listed),
        url: listed.link.target.as_str(),
        properties: build_properties(context, &listed),
        rules: (listed.link.options.rules.as_slice().iter())
            .map(|rule| describe_rule(context, rule))
            .collect(),
        charts: AnalyticsCharts::new(context, analytics.as_ref()),
    };
    context.render_page(&page.card.label, analytics.as_ref().err(), &page)
}

fn build_properties(
    context: &PageContext,
    ListedLink { link, totals, .. }: &ListedLink,
) -> Vec<(&'static str, String)> {
    let options = &link.options;
    let format_time = |timestamp_ms| context.format_time(timestamp_ms);
    let mut redirect_summary = options.status.as_u16().to_string();
    for field in LINK_FIELDS {
        if let FieldInput::Flag { summary, .. } = field.input
            && !(field.get_value)(link).is_default()
        {
            redirect_summary.extend([", ", summary]);
        }
    }
    let format_limit = |max_clicks| {
        let consumed_clicks = format_count(link.consumed_clicks as u64);
        format!("{consumed_clicks} of {}", format_count(max_clicks as u64))
    };
    let last_click = (totals.last_click_at > 0).then_some(totals.last_click_at);
    let properties = [
        ("Created", Some(format_time(link.created_at))),
        ("Updated", link.updated_at.map(format_time)),
        ("Owner", context.is_admin().then(|| link.owner.to_string())),
        (
            "In all",
            Some(format_count_with_noun(totals.clicks, "click")),
        ),
        ("Last click", last_click.map(format_time)),
        ("Starts", options.starts_at.map(format_time)),
        ("Expires", link.expires_at.map(format_time)),
        ("Limit", options.max_clicks.map(format_limit)),
        (
            "After expiry",
            (options.expired_url.as_ref()).map(|url| url.as_str().to_owned()),
        ),
        ("Redirect", Some(redirect_summary)),
    ];
    let keep_present = |(label, value): (_, Option<_>)| Some((label, value?));
    properties.into_iter().filter_map(keep_present).collect()
}

pub(super) fn download_qr_code(context: &PageContext) -> HandlerResult {
    let links = &context.services.links;
    let link = context.load_link()?;
    let format: QrFormat = context.query.parse_variant("format")?.unwrap_or_default();
    let image = links.render_qr_code(&link, format, Some(QR_SIZE_PIXELS))?;
    let file_stem =
        (link.code.as_str()).replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    let content_disposition = format!(
        "attachment; filename=\"qr-{file_stem}.{}\"",
        get_variant_name(&format)
    );
    let response =
        page::build_private_response(200).header("Content-Disposition", content_disposition);
    Ok(response.body(format.media_type(), image))
}

pub(super) fn disable_link(context: &PageContext) -> HandlerResult {
    set_disabled(context, true, "disabled")
}

pub(super) fn enable_link(context: &PageContext) -> HandlerResult {
    set_disabled(context, false, "enabled")
}

fn set_disabled(context: &PageContext, is_disabled: bool, notice: &str) -> HandlerResult {
    let links = &context.services.links;
    let fields = Fields {
        disabled: Some(Some(is_disabled)),
        ..Fields::default()
    };
    links.edit_link(&context.principal, &context.parse_link_key()?, &fields)?;
    context.redirect_back(notice)
}

pub(super) fn transfer_link(context: &PageContext) -> HandlerResult {
    let fields = Fields {
        owner: Some(context.form().get("owner").to_owned()),
        ..Fields::default()
    };
    (context.services.links).edit_link(&context.principal, &context.parse_link_key()?, &fields)?;
    context.redirect_back("transferred")
}

pub(super) fn delete_link(context: &PageContext) -> HandlerResult {
    let links = &context.services.links;
    links.delete_link(&context.principal, &context.parse_link_key()?)?;
    context.redirect_back("deleted")
}
