//! API handlers for webhook endpoints.

use serde::Serialize;
use utoipa::ToSchema;

use super::route::HandlerResult;
use super::{ApiRequest, AppState, json};
use crate::server::message::Response;
use crate::webhooks::EndpointView;

#[derive(Serialize, ToSchema)]
pub(super) struct WebhookList {
    webhooks: Vec<EndpointView>,
}

pub(super) fn add_webhook(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let new_endpoint = json::parse_body(&request.body)?;
    let webhooks = &state.get_services()?.webhooks;
    let endpoint = webhooks.run_as_admin(&request.principal, |service| {
        service.add_endpoint(new_endpoint)
    })?;
    Ok(Response::json(201, &endpoint))
}

pub(super) fn list_webhooks(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let service = &state.get_services()?.webhooks;
    let webhooks = service.run_as_admin(&request.principal, |service| service.list_endpoints())?;
    Ok(Response::json(200, &WebhookList { webhooks }))
}

pub(super) fn get_webhook(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let webhooks = &state.get_services()?.webhooks;
    let webhook = webhooks.run_as_admin(&request.principal, |service| {
        service.get_endpoint(&request.path_param)
    })?;
    Ok(Response::json(200, &webhook))
}

pub(super) fn remove_webhook(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let webhooks = &state.get_services()?.webhooks;
    webhooks.run_as_admin(&request.principal, |service| {
        service.remove_endpoint(&request.path_param)
    })?;
    Ok(Response::new(204))
}

pub(super) fn test_webhook(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let webhooks = &state.get_services()?.webhooks;
    let test_result = webhooks.run_as_admin(&request.principal, |service| {
        service.test_endpoint(&request.path_param)
    })?;
    Ok(Response::json(200, &test_result))
}

pub(super) fn resume_webhook(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let webhooks = &state.get_services()?.webhooks;
    webhooks.run_as_admin(&request.principal, |service| {
        service.resume_endpoint(&request.path_param)
    })?;
    Ok(Response::new(204))
}
