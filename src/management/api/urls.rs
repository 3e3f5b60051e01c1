//! API handlers for listing, reading, updating and deleting links.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::route::HandlerResult;
use super::{ApiRequest, AppState, json};
use crate::model::{Link, LinkKey};
use crate::server::message::Response;
use crate::service::{
    self, LinkService, LinkView, ListedView, Page, QrFormat, StatsView, TagCount,
};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct LinkPage<'a> {
    urls: Vec<ListedView<'a>>,
    /// Null on the last page.
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct TagPage {
    tags: Vec<TagCount>,
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Changed {
    changed: u64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Deleted {
    deleted: u64,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Sums {
    links: u64,
    clicks: u64,
    bots: u64,
    #[schema(value_type = Option<String>, format = DateTime)]
    last_click_at: Option<jiff::Timestamp>,
}

pub(super) fn list_links(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let (links, params) = (&state.get_services()?.links, &request.params);
    let (filter, paging) = (params.deserialize()?, params.deserialize()?);
    let Page { items, next_cursor } = links.list_links(&request.principal, &filter, &paging)?;
    let urls = items
        .iter()
        .map(|listed| ListedView::new(links, listed))
        .collect();
    Ok(Response::json(200, &LinkPage { urls, next_cursor }))
}

pub(super) fn list_tags(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let (links, params) = (&state.get_services()?.links, &request.params);
    let (owner, paging) = (params.parse_value("owner")?, params.deserialize()?);
    let page = links.list_tags(&request.principal, &owner, &paging)?;
    let (tags, next_cursor) = (page.items, page.next_cursor);
    Ok(Response::json(200, &TagPage { tags, next_cursor }))
}

pub(super) fn get_qr_code(state: &AppState, request: &ApiRequest) -> HandlerResult {
    #[derive(Deserialize)]
    struct QrQuery {
        #[serde(default)]
        format: QrFormat,
        size: Option<u32>,
    }

    let (links, QrQuery { format, size }) =
        (&state.get_services()?.links, request.params.deserialize()?);
    let link = load_link(links, request)?;
    let image = links.render_qr_code(&link, format, size)?;
    Ok(Response::new(200).body(format.media_type(), image))
}

pub(super) fn get_link(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let link = load_link(links, request)?;
    Ok(Response::json(200, &LinkView::new(links, &link)))
}

pub(super) fn edit_link(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let key = parse_link_key(links, request)?;
    let link = links.edit_link(&request.principal, &key, &json::parse_body(&request.body)?)?;
    Ok(Response::json(200, &LinkView::new(links, &link)))
}

pub(super) fn delete_link(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let key = parse_link_key(links, request)?;
    match request.params.parse_value("purge")? {
        Some(true) => links.purge_link(&request.principal, &key)?,
        Some(false) | None => links.delete_link(&request.principal, &key)?,
    }
    Ok(Response::new(204))
}

pub(super) fn edit_tagged(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let tag = request.params.get_required("tag")?;
    let fields = json::parse_body(&request.body)?;
    let links = &state.get_services()?.links;
    let changed = links.edit_links_by_tag(&request.principal, tag, &fields)?;
    Ok(Response::json(200, &Changed { changed }))
}

pub(super) fn delete_tagged(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let deleted =
        links.delete_links_by_tag(&request.principal, request.params.get_required("tag")?)?;
    Ok(Response::json(200, &Deleted { deleted }))
}

pub(super) fn get_link_stats(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let services = state.get_services()?;
    let link = load_link(&services.links, request)?;
    let totals = services.analytics.get_link_totals(&link)?;
    let stats = StatsView::new(&request.principal, &link, totals);
    Ok(Response::json(200, &stats))
}

pub(super) fn get_totals(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let analytics = &state.get_services()?.analytics;
    let (links, totals) =
        analytics.get_aggregate_totals(&request.principal, request.params.find("tag"))?;
    let sums = Sums {
        links,
        clicks: totals.clicks,
        bots: totals.bots,
        last_click_at: totals.get_last_click_time(),
    };
    Ok(Response::json(200, &sums))
}

pub(super) fn parse_link_key(
    links: &LinkService,
    request: &ApiRequest,
) -> service::Result<LinkKey> {
    links.parse_link_key(request.params.find("domain"), &request.path_param)
}

/// Reads the link named by the path and the `domain` parameter.
pub(super) fn load_link(links: &LinkService, request: &ApiRequest) -> service::Result<Link> {
    links.get_link(&request.principal, &parse_link_key(links, request)?)
}
