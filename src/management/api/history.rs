//! API handlers for the audit log, a link's history, and undoing changes.

use serde::Deserialize;
use utoipa::ToSchema;

use super::route::HandlerResult;
use super::urls::parse_link_key;
use super::{ApiRequest, AppState, json};
use crate::server::message::Response;
use crate::service::LinkView;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RevertRequest {
    /// The `revision` of the edit to undo, from the link's history.
    #[schema(minimum = 1)]
    revision: i64,
}

pub(super) fn list_audit_entries(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let (audit, params) = (&state.get_services()?.audit, &request.params);
    let page = audit.list_entries(
        &request.principal,
        &params.deserialize()?,
        &params.deserialize()?,
    )?;
    Ok(Response::json(200, &page))
}

pub(super) fn get_link_history(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let key = parse_link_key(links, request)?;
    let page = links.get_history(&request.principal, &key, &request.params.deserialize()?)?;
    Ok(Response::json(200, &page))
}

pub(super) fn revert_edit(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let RevertRequest { revision } = json::parse_body(&request.body)?;
    let link = links.revert_edit(
        &request.principal,
        &parse_link_key(links, request)?,
        revision,
    )?;
    Ok(Response::json(200, &LinkView::new(links, &link)))
}

pub(super) fn restore_link(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let link = links.restore_link(&request.principal, &parse_link_key(links, request)?)?;
    Ok(Response::json(200, &LinkView::new(links, &link)))
}
