//! Moderation pages: reported, blocked and broken links, and blocked domains.

use askama::Template;

use super::context::{HandlerResult, PageContext};
use super::link_card::LinkCardList;
use super::page::{self, PageError};
use crate::management::form::Form;
use crate::service::{LinkFilter, ListState};
use crate::store::BlockedDomain;

const BLOCKED_DOMAINS_URL: &str = "/admin/safety?show=domains";

struct Tab {
    /// The value of the `show` query parameter.
    query_value: &'static str,
    name: &'static str,
    /// `None` for the blocked domains tab.
    state: Option<ListState>,
    empty_message: &'static str,
}

#[rustfmt::skip]
static TABS: [Tab; 4] = [
    Tab { query_value: "reported", name: "Reported links", state: Some(ListState::Reported),
        empty_message: "Visitors can report a link from its preview: its address with a + at the end." },
    Tab { query_value: "blocked", name: "Blocked links", state: Some(ListState::Blocked),
        empty_message: "A link is blocked by a blocklist, by a blocked domain, or from its own page." },
    Tab { query_value: "broken", name: "Broken links", state: Some(ListState::Broken),
        empty_message: "Where reachability checks are on, links whose targets keep failing show here." },
    Tab { query_value: "domains", name: "Blocked domains", state: None,
        empty_message: "Blocking a domain stops every link to it and its subdomains, and refuses new ones." },
];

#[derive(Template)]
#[template(path = "safety.html", config = "src/management/dashboard/askama.toml")]
struct ModerationPage<'a> {
    context: &'a PageContext<'a>,
    tab: &'a Tab,
    cards: LinkCardList,
    /// Host, note and date.
    domains: Vec<(String, String, String)>,
    form: Form,
    error: Option<&'a PageError>,
}

pub(super) fn show_moderation_page(context: &PageContext) -> HandlerResult {
    render_moderation_page(context, Form::default(), None)
}

fn render_moderation_page(
    context: &PageContext,
    form: Form,
    error: Option<&PageError>,
) -> HandlerResult {
    let moderation = &context.services.moderation;
    let links = &context.services.links;
    let tab = TABS
        .iter()
        .find(|tab| tab.query_value == context.query.get("show"));
    let mut page = ModerationPage {
        tab: tab.unwrap_or(&TABS[0]),
        cards: LinkCardList::default(),
        domains: Vec::new(),
        context,
        form,
        error,
    };
    if let state @ Some(_) = page.tab.state {
        let filter = LinkFilter {
            state,
            ..LinkFilter::default()
        };
        let listed = links.list_links(&context.principal, &filter, &context.get_paging())?;
        page.cards = LinkCardList::new(context, listed);
    } else {
        let format_row = |domain: BlockedDomain| {
            let date = context.format_date(domain.created_at);
            (domain.host, domain.note.unwrap_or_default(), date)
        };
        let domains = moderation.list_blocked_domains(&context.principal)?;
        page.domains = domains.into_iter().map(format_row).collect();
    }
    context.render_page(page.tab.name, error, &page)
}

pub(super) fn block_domain(context: &PageContext) -> HandlerResult {
    let moderation = &context.services.moderation;
    let form = context.form();
    let (host, note) = (form.get("host").trim(), form.get_trimmed("note"));
    let note = match note {
        Some(note) => Some(note),
        None => moderation.get_block_note(&context.principal, host)?,
    };
    match moderation.block_domain(&context.principal, host, note.as_deref()) {
        Ok(_) => Ok(page::redirect_with_notice(BLOCKED_DOMAINS_URL, "banned")),
        Err(error) => render_moderation_page(context, form, Some(&error.into())),
    }
}

pub(super) fn unblock_domain(context: &PageContext) -> HandlerResult {
    let moderation = &context.services.moderation;
    moderation.unblock_domain(&context.principal, context.form().get("host"))?;
    Ok(page::redirect_with_notice(BLOCKED_DOMAINS_URL, "lifted"))
}

pub(super) fn start_sweeps(context: &PageContext) -> HandlerResult {
    let moderation = &context.services.moderation;
    moderation.start_sweeps(&context.principal)?;
    context.redirect_back("swept")
}

pub(super) fn block_link(context: &PageContext) -> HandlerResult {
    let moderation = &context.services.moderation;
    let key = context.parse_link_key()?;
    moderation.block_link(&context.principal, &key, context.form().get("reason"))?;
    context.redirect_back("blocked")
}

pub(super) fn unblock_link(context: &PageContext) -> HandlerResult {
    let moderation = &context.services.moderation;
    moderation.unblock_link(&context.principal, &context.parse_link_key()?)?;
    context.redirect_back("unblocked")
}

pub(super) fn dismiss_reports(context: &PageContext) -> HandlerResult {
    let moderation = &context.services.moderation;
    moderation.dismiss_reports(&context.principal, &context.parse_link_key()?)?;
    context.redirect_back("dismissed")
}
