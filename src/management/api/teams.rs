//! API handlers for teams.

use super::route::HandlerResult;
use super::{ApiRequest, AppState, json};
use crate::server::message::Response;

pub(super) fn list_teams(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    Ok(Response::json(
        200,
        &accounts.list_teams(&request.principal)?,
    ))
}

pub(super) fn put_team(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let settings = json::parse_body(&request.body)?;
    let accounts = &state.get_services()?.accounts;
    let team = accounts.put_team(&request.principal, &request.path_param, &settings)?;
    Ok(Response::json(200, &team))
}

pub(super) fn remove_team(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    accounts.remove_team(&request.principal, &request.path_param)?;
    Ok(Response::new(204))
}
