//! The home page: the form that creates a link, and the filtered list of links.

use askama::Template;

use super::HOME_PATH;
use super::context::{HandlerResult, PageContext};
use super::editor::LinkEditor;
use super::link_card::{self, LinkCardList};
use super::page::{self, PageError};
use crate::management::form::Form;
use crate::service::{self, LinkFilter, ListedLink, Page};

const MAX_TAG_SUGGESTIONS: u32 = 1_000;
const FILTER_PARAMS: [&str; 5] = ["tag", "host", "prefix", "domain", "owner"];
const STATE_OPTIONS: [(&str, &str); 7] = [
    ("", "Any state"),
    ("active", "Not disabled, blocked or expired"),
    ("disabled", "Disabled"),
    ("expired", "Expired"),
    ("blocked", "Blocked"),
    ("broken", "Broken"),
    ("reported", "Reported"),
];

const CLICKED_OPTIONS: [(&str, &str); 3] = [
    ("", "Clicked or not"),
    ("true", "Clicked by a person"),
    ("false", "Not clicked by a person"),
];
const SORT_OPTIONS: [(&str, &str); 3] = [
    ("", "Newest"),
    ("clicks", "Most clicks"),
    ("lastClickAt", "Last click"),
];

#[derive(Template)]
#[template(path = "list.html", config = "src/management/dashboard/askama.toml")]
struct LinkListPage<'a> {
    context: &'a PageContext<'a>,
    editor: LinkEditor<'a>,
    /// The short URL that was just created, and the query string of its detail page.
    created_link: Option<(String, String)>,
    /// Each active filter's name and value, and the page URL without that filter.
    filters: Vec<(&'a str, &'a str, String)>,
    is_filtered: bool,
    cards: LinkCardList,
    filter_error: Option<&'a PageError>,
}

pub(super) fn show_list_page(context: &PageContext) -> HandlerResult {
    if context.query.has_value("state", "deleted") {
        let query = Form::from_pairs(&[("q", context.query.get("q"))]);
        return Ok(page::redirect_to(
            &query.to_url(super::history::DELETED_LINKS_PATH),
        ));
    }
    render_list_page(context, Form::default(), None)
}

/// Responds with the viewer's first tags in sorted order, as a JSON array for input suggestions.
pub(super) fn list_tag_suggestions(context: &PageContext) -> HandlerResult {
    let pagination = service::Pagination {
        cursor: None,
        limit: Some(MAX_TAG_SUGGESTIONS),
    };
    let tags = (context.services.links).list_tags(&context.principal, &None, &pagination)?;
    let names = serde_json::Value::from_iter(tags.items.into_iter().map(|item| item.tag));
    Ok(page::build_private_response(200).body("application/json", names.to_string().into_bytes()))
}

pub(super) fn create_link(context: &PageContext) -> HandlerResult {
    let form = context.form();
    let created =
        super::editor::parse_changed_fields(context, &form, &Form::default()).and_then(|fields| {
            context.services.links.create_link_rate_limited(
                &context.principal,
                context.request.client_ip,
                &fields,
            )
        });
    match created {
        Ok(service::CreatedLink { link, .. }) => {
            let host = link.domain.host().unwrap_or_default();
            let redirect_query = Form::from_pairs(&[("made", link.code.as_str()), ("on", host)]);
            Ok(page::redirect_to(
                &context.append_time_zone(&redirect_query.to_url(HOME_PATH)),
            ))
        }
        Err(error) => render_list_page(context, form, Some(&error.into())),
    }
}

fn render_list_page(context: &PageContext, form: Form, error: Option<&PageError>) -> HandlerResult {
    let links = &context.services.links;
    let query = &context.query;
    let (cards, filter_error) = match find_links(context) {
        Ok(page) => (LinkCardList::new(context, page), None),
        Err(error) => (LinkCardList::default(), Some(PageError::from(error))),
    };
    let created_link = (query.get_trimmed("made"))
        .and_then(|code| links.parse_link_key(Some(query.get("on")), &code).ok())
        .and_then(|key| links.get_link(&context.principal, &key).ok());
    let url_without = |name| context.current_url_with(&[(name, ""), ("cursor", "")]);
    let filters: Vec<_> = (FILTER_PARAMS
        .into_iter()
        .chain(["state", "clicked", "sort"]))
    .filter(|name| query.has_field(name))
    .map(|name| (name, query.get(name), url_without(name)))
    .collect();
    let list_page = LinkListPage {
        context,
        editor: LinkEditor::new(context, form, error),
        created_link: created_link.map(|link| {
            (
                context.services.targets.build_short_url(&link),
                link_card::build_link_query(&link),
            )
        }),
        is_filtered: !filters.is_empty() || query.has_field("q") || query.has_field("cursor"),
        filters,
        cards,
        filter_error: filter_error.as_ref(),
    };
    context.render_page("Links", error.or(list_page.filter_error), &list_page)
}

fn find_links(context: &PageContext) -> service::Result<Page<ListedLink>> {
    let links = &context.services.links;
    let [tag, host, prefix, domain, owner] =
        FILTER_PARAMS.map(|name| context.query.get_trimmed(name));
    let filter = LinkFilter {
        q: context.query.get_trimmed("q"),
        state: context.query.parse_variant("state")?,
        clicked: (context.query.find("clicked").map(str::parse).transpose())
            .map_err(|_| service::Error::invalid_field("clicked", "must be true or false"))?,
        sort: context.query.parse_variant("sort")?,
        tag,
        prefix,
        host,
        domain,
        owner,
    };
    links.list_links(&context.principal, &filter, &context.get_paging())
}
