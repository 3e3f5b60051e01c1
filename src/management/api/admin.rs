//! API handlers for keys, plans, owners, domains and certificates.

use serde::Serialize;
use utoipa::ToSchema;

use super::route::HandlerResult;
use super::{ApiRequest, AppState, json};
use crate::model::Role;
use crate::server::message::Response;
use crate::service::{DomainView, KeyView, OwnerView, Page, Pagination, PlanView};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct KeyList {
    keys: Vec<KeyView>,
    /// Present only if another page follows.
    #[serde(skip_serializing_if = "Option::is_none")]
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct PlanList {
    plans: Vec<PlanView>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct OwnerPage {
    owners: Vec<OwnerView>,
    next_cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Me {
    role: Role,
    owner: OwnerView,
    /// The teams that a JWT can select with `Carom-Team`. Present only if there are any.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    teams: Vec<Membership>,
}

#[derive(Serialize, ToSchema)]
struct Membership {
    owner: String,
    role: Role,
}

#[derive(Serialize, ToSchema)]
pub(super) struct DomainList {
    domains: Vec<DomainView>,
}

pub(super) fn create_key(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    let issued_key = accounts.create_key(&request.principal, &json::parse_body(&request.body)?)?;
    Ok(Response::json(201, &issued_key))
}

pub(super) fn list_keys(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    let paging: Pagination = request.params.deserialize()?;
    let (keys, next_cursor) = if paging.limit.is_none() && paging.cursor.is_none() {
        (accounts.list_keys(&request.principal)?, None)
    } else {
        let page = accounts.list_key_page(&request.principal, &paging)?;
        (page.items, page.next_cursor)
    };
    Ok(Response::json(200, &KeyList { keys, next_cursor }))
}

pub(super) fn revoke_key(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let force = request.params.parse_value("force")?.unwrap_or(false);
    let accounts = &state.get_services()?.accounts;
    accounts.revoke_key(&request.principal, &request.path_param, force)?;
    Ok(Response::new(204))
}

pub(super) fn list_plans(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    let plans = accounts.list_plans(&request.principal)?;
    Ok(Response::json(200, &PlanList { plans }))
}

pub(super) fn put_plan(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    let limits = json::parse_body(&request.body)?;
    let plan = accounts.put_plan(&request.principal, &request.path_param, limits)?;
    Ok(Response::json(200, &plan))
}

pub(super) fn remove_plan(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    accounts.remove_plan(&request.principal, &request.path_param)?;
    Ok(Response::new(204))
}

pub(super) fn list_owners(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    let Page { items, next_cursor } =
        accounts.list_owners(&request.principal, &request.params.deserialize()?)?;
    let page = OwnerPage {
        owners: items,
        next_cursor,
    };
    Ok(Response::json(200, &page))
}

pub(super) fn get_owner(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let accounts = &state.get_services()?.accounts;
    let owner = accounts.get_owner(&request.principal, &request.path_param)?;
    Ok(Response::json(200, &owner))
}

pub(super) fn edit_owner(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let change = json::parse_body(&request.body)?;
    let accounts = &state.get_services()?.accounts;
    let owner = accounts.edit_owner(&request.principal, &request.path_param, &change)?;
    Ok(Response::json(200, &owner))
}

pub(super) fn get_current_principal(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let (accounts, role) = (&state.get_services()?.accounts, request.principal.role);
    let owner = accounts.get_owner(&request.principal, request.principal.owner.as_str())?;
    let memberships = state
        .keys
        .list_memberships(&request.principal, None)
        .into_iter();
    let teams = Vec::from_iter(memberships.map(|(owner, role)| Membership {
        owner: owner.to_string(),
        role,
    }));
    Ok(Response::json(200, &Me { role, owner, teams }))
}

pub(super) fn list_domains(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let service = &state.get_services()?.domains;
    let domains = service.list_domains_with_certificates(&request.principal)?;
    Ok(Response::json(200, &DomainList { domains }))
}

pub(super) fn add_domain(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let domains = &state.get_services()?.domains;
    let domain = domains.add_domain(&request.principal, &json::parse_body(&request.body)?)?;
    Ok(Response::json(201, &domain))
}

pub(super) fn edit_domain(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let targets = json::parse_body(&request.body)?;
    let domains = &state.get_services()?.domains;
    let domain = domains.edit_domain(&request.principal, &request.path_param, &targets)?;
    Ok(Response::json(200, &domain))
}

pub(super) fn remove_domain(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let domains = &state.get_services()?.domains;
    domains.remove_domain(&request.principal, &request.path_param)?;
    Ok(Response::new(204))
}

pub(super) fn list_certificates(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let service = &state.get_services()?.certificates;
    let list = service.list_certificates(&request.principal)?;
    Ok(Response::json(200, &list))
}

pub(super) fn renew_certificate(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let service = &state.get_services()?.certificates;
    let view = service.renew_certificate(&request.principal, &request.path_param)?;
    Ok(Response::json(202, &view))
}
