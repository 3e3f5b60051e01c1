//! Group commit of the requests that edit or delete one link.

use super::urls::parse_link_key;
use super::{ApiRequest, json, submit_request};
use crate::management::WorkerPools;
use crate::model::{Link, LinkKey};
use crate::server::WakeupBatch;
use crate::server::message::{Method, Response};
use crate::service::{self, Fields, LinkService, LinkUpdate, LinkView};

const LINK_PATH: &str = "/api/v1/urls/{code}";

struct ParsedRequest {
    request: ApiRequest,
    key: LinkKey,
    /// `None` for a delete.
    fields: Option<Fields>,
}

pub(super) fn is_link_update(request: &ApiRequest) -> bool {
    matches!(request.route.method, Method::Patch | Method::Delete)
        && request.route.path == LINK_PATH
        && request.params.find("purge").is_none()
}

/// Applies the requests queued during the previous commit in one transaction, and responds to each.
/// Those whose links are locked by another transaction follow in a second one, so that they delay no
/// other response.
pub(super) fn update_batched(shared_pools: &WorkerPools, mut requests: Vec<ApiRequest>) {
    requests.retain(|request| !request.responder.is_expired());
    // A dropped request receives a 503.
    let Ok(services) = shared_pools.state.get_services() else {
        return;
    };
    let links = &*services.links;
    let parse_or_move = |request| parse_or_move(shared_pools, links, request);
    let requests = Vec::from_iter(requests.into_iter().filter_map(parse_or_move));
    let results = links.update_unlocked_links(&build_updates(&requests));
    let locked_requests = send_results(links, requests, results);
    let results = links.update_links(&build_updates(&locked_requests));
    send_results(links, locked_requests, results.into_iter().map(Some));
}

/// Moves a request that is invalid, or cannot share a commit, to its route's handler.
fn parse_or_move(
    shared_pools: &WorkerPools,
    links: &LinkService,
    request: ApiRequest,
) -> Option<ParsedRequest> {
    let fields = (request.route.method == Method::Patch).then(|| json::parse_body(&request.body));
    if let (Ok(key), Ok(fields)) = (parse_link_key(links, &request), fields.transpose())
        && (fields.as_ref()).is_none_or(|fields| links.can_share_commit(fields))
    {
        return Some(ParsedRequest {
            request,
            key,
            fields,
        });
    }
    submit_request(shared_pools, request);
    None
}

fn build_updates(requests: &[ParsedRequest]) -> Vec<LinkUpdate<'_>> {
    Vec::from_iter(requests.iter().map(|parsed| LinkUpdate {
        principal: &parsed.request.principal,
        key: &parsed.key,
        fields: parsed.fields.as_ref(),
    }))
}

/// Returns the requests that have no result.
fn send_results(
    links: &LinkService,
    requests: Vec<ParsedRequest>,
    results: impl IntoIterator<Item = Option<service::Result<Link>>>,
) -> Vec<ParsedRequest> {
    let (mut wakeups, mut remaining_requests) = (WakeupBatch::default(), Vec::new());
    for (parsed, result) in requests.into_iter().zip(results) {
        let response = match result {
            Some(Ok(_)) if parsed.fields.is_none() => Response::new(204),
            Some(Ok(link)) => Response::json(200, &LinkView::new(links, &link)),
            Some(Err(error)) => error.into(),
            None => {
                remaining_requests.push(parsed);
                continue;
            }
        };
        (parsed.request.responder).send_response(response, &mut wakeups);
    }
    remaining_requests
}
