//! API handlers for a domain's static files.

use super::route::HandlerResult;
use super::{ApiRequest, AppState};
use crate::server::message::Response;
use crate::service::NewDomainFile;

/// curl sends this type unless another one is specified, so it is treated as absent.
const CURL_DEFAULT_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

pub(super) fn list_files(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let service = &state.get_services()?.domain_files;
    let files = service.list_files(&request.principal, &request.path_param)?;
    Ok(Response::json(200, &files))
}

pub(super) fn put_file(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let file = NewDomainFile {
        path: &request.trailing_path,
        content_type: (request.content_type.as_deref())
            .filter(|&content_type| content_type != CURL_DEFAULT_CONTENT_TYPE),
        content: &request.body,
    };
    let service = &state.get_services()?.domain_files;
    let view = service.put_file(&request.principal, &request.path_param, &file)?;
    Ok(Response::json(200, &view))
}

pub(super) fn remove_file(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let service = &state.get_services()?.domain_files;
    service.remove_file(
        &request.principal,
        &request.path_param,
        &request.trailing_path,
    )?;
    Ok(Response::new(204))
}
