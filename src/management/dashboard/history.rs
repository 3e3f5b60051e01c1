//! The audit log, a link's history, the list of deleted links, and the actions that undo a change.

use askama::Template;

use super::context::{HandlerResult, PageContext};
use super::format::truncate_text;
use super::link_card::{LinkCardList, PageLinks, build_link_query, encode_link_query};
use super::page;
use crate::service::{
    self, AuditEntryView, AuditFilter, AuditPage, LinkFilter, ListState, RESTORE_PERIOD_DAYS,
};

pub(super) const DELETED_LINKS_PATH: &str = "/admin/deleted";

#[derive(Template)]
#[template(path = "history.html", config = "src/management/dashboard/askama.toml")]
struct HistoryPage<'a> {
    context: &'a PageContext<'a>,
    title: &'a str,
    /// The query string that identifies the link, or `None` for the whole audit log.
    link_query: Option<String>,
    can_revert: bool,
    entries: Vec<AuditEntryView>,
    pages: PageLinks,
}

#[derive(Template)]
#[template(path = "deleted.html", config = "src/management/dashboard/askama.toml")]
struct DeletedLinksPage<'a> {
    context: &'a PageContext<'a>,
    cards: LinkCardList,
    /// For each card.
    deletion_times: Vec<String>,
}

impl HistoryPage<'_> {
    /// Returns the query string of the history of the link that `entry` is about.
    fn find_link_query(&self, entry: &AuditEntryView) -> Option<String> {
        entry
            .revision
            .map(|_| encode_link_query(&entry.subject, entry.domain.as_deref()))
    }
}

pub(super) fn show_audit_page(context: &PageContext) -> HandlerResult {
    let [owner, actor, action, subject] =
        ["owner", "actor", "action", "subject"].map(|name| context.query.get_trimmed(name));
    let filter = AuditFilter {
        owner,
        actor,
        action,
        subject,
    };
    let page = (context.services.audit).list_entries(
        &context.principal,
        &filter,
        &context.get_paging(),
    )?;
    render_entries(context, "Audit log", None, page)
}

pub(super) fn show_history_page(context: &PageContext) -> HandlerResult {
    let key = context.parse_link_key()?;
    let page =
        (context.services.links).get_history(&context.principal, &key, &context.get_paging())?;
    let link_query = encode_link_query(context.query.get("code"), context.query.find("domain"));
    render_entries(
        context,
        &format!("History of {key}"),
        Some(link_query),
        page,
    )
}

fn render_entries(
    context: &PageContext,
    title: &str,
    link_query: Option<String>,
    page: AuditPage,
) -> HandlerResult {
    let page = HistoryPage {
        context,
        title,
        can_revert: link_query.is_some() && context.can_write() && context.load_link().is_ok(),
        link_query,
        entries: page.entries,
        pages: PageLinks::new(context, page.next_cursor.as_deref()),
    };
    context.render_page(title, None, &page)
}

pub(super) fn show_deleted_links_page(context: &PageContext) -> HandlerResult {
    let filter = LinkFilter {
        q: context.query.get_trimmed("q"),
        state: Some(ListState::Deleted),
        ..LinkFilter::default()
    };
    let listed =
        (context.services.links).list_links(&context.principal, &filter, &context.get_paging())?;
    let deletion_times = (listed.items.iter())
        .map(|listed| context.format_time(listed.link.updated_at.unwrap_or_default()))
        .collect();
    let cards = LinkCardList::new(context, listed);
    context.render_page(
        "Deleted links",
        None,
        &DeletedLinksPage {
            context,
            cards,
            deletion_times,
        },
    )
}

pub(super) fn revert_edit(context: &PageContext) -> HandlerResult {
    let revision = context.form().parse_number("revision")?;
    let revision =
        revision.ok_or_else(|| service::Error::invalid_field("revision", "is missing"))?;
    let link = (context.services.links).revert_edit(
        &context.principal,
        &context.parse_link_key()?,
        revision,
    )?;
    // The link may have moved back to another code.
    Ok(page::redirect_with_notice(
        &format!("/admin/link/history?{}", build_link_query(&link)),
        "reverted",
    ))
}

pub(super) fn restore_link(context: &PageContext) -> HandlerResult {
    let link =
        (context.services.links).restore_link(&context.principal, &context.parse_link_key()?)?;
    Ok(page::redirect_with_notice(
        &format!("/admin/link?{}", build_link_query(&link)),
        "restored",
    ))
}

pub(super) fn purge_link(context: &PageContext) -> HandlerResult {
    (context.services.links).purge_deleted_link(&context.principal, &context.parse_link_key()?)?;
    context.redirect_back("purged")
}
