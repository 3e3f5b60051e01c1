//! Link creation: group commit of many requests, and batch creation of many links in one request.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::route::HandlerResult;
use super::{ApiRequest, AppState, json, submit_request};
use crate::management::WorkerPools;
use crate::model::Role;
use crate::server::WakeupBatch;
use crate::server::message::{Problem, Response};
use crate::service::{
    self, CreatedLink, Fields, Idempotency, LinkService, LinkView, ValidatedLink,
};

pub(super) const SHORTEN_PATH: &str = "/api/v1/shorten";
const MAX_BATCH_LINKS: usize = 10_000;
/// Hashing one password takes tens of milliseconds.
const MAX_BATCH_PASSWORDS: usize = 100;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Batch<'a> {
    /// Each item is the body of a create request. An invalid item does not affect the others.
    #[serde(borrow)]
    #[schema(value_type = Vec<Fields>, max_items = 10_000, example = json!([{ "url": "https://example.com" }]))]
    urls: Vec<&'a RawValue>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct BatchResults<'a> {
    /// In the order of the request.
    results: Vec<Outcome<'a>>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Outcome<'a> {
    Link(Box<LinkView<'a>>),
    Problem(&'a Problem),
}

#[derive(Serialize, ToSchema)]
pub(super) struct Shortened<'a> {
    key: &'a str,
    long_url: &'a str,
    short_url: &'a str,
}

/// Whether this create could delay a group commit by waiting for a target probe or a rate limit
/// check in Redis.
pub(super) fn may_block(state: &AppState, request: &ApiRequest) -> bool {
    state.checks_targets
        || state
            .get_services()
            .is_ok_and(|services| services.links.is_rate_limited(&request.principal))
}

/// Creates the links of all requests queued during the previous commit in one transaction, and
/// responds to each. A request that sets a password is moved to `shared_pools`, because hashing
/// would delay the whole batch.
pub(super) fn create_batched(shared_pools: &WorkerPools, mut requests: Vec<ApiRequest>) {
    requests.retain(|request| !request.responder.is_expired());
    // A dropped request receives a 503.
    let Ok(services) = shared_pools.state.get_services() else {
        return;
    };
    let validate_or_move = |request: ApiRequest| {
        let fields = json::parse_body::<Fields>(&request.body);
        if fields.as_ref().is_ok_and(sets_password) {
            submit_request(shared_pools, request);
            return None;
        }
        let link = fields.and_then(|fields| validate_request(&services.links, &request, &fields));
        Some((request, link))
    };
    let (requests, links): (Vec<_>, Vec<_>) =
        requests.into_iter().filter_map(validate_or_move).unzip();
    let outcomes = services.links.create_links(links);
    let mut wakeups = WakeupBatch::default();
    for (request, outcome) in requests.into_iter().zip(outcomes) {
        let response = outcome.map_or_else(json::build_error_response, |created| {
            build_created_response(&services.links, &request, &created)
        });
        request.responder.send_response(response, &mut wakeups);
    }
}

/// Creates one link outside the group commit, for a request that [`may_block`] or sets a password.
pub(super) fn create_single(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    links.check_rate_limit(&request.principal, request.client_ip, 1)?;
    let link = json::parse_body(&request.body)
        .and_then(|fields| validate_request(links, request, &fields));
    let created = links
        .create_links(vec![link])
        .remove(0)
        .map_err(json::build_error_response)?;
    Ok(build_created_response(links, request, &created))
}

pub(super) fn create_links(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    service::require_role(&request.principal, Role::Write)?;
    let Batch { urls } = json::parse_body(&request.body)?;
    let limit_error = |limit, item_kind| {
        let detail = format!("a batch may contain at most {limit} {item_kind}");
        Response::field_problem(413, "urls", &detail)
    };
    if urls.len() > MAX_BATCH_LINKS {
        return Err(limit_error(MAX_BATCH_LINKS, "links"));
    }
    let rows: Vec<_> = urls
        .iter()
        .map(|row| json::parse_body::<Fields>(row.get().as_bytes()))
        .collect();
    if rows
        .iter()
        .flatten()
        .filter(|row| sets_password(row))
        .count()
        > MAX_BATCH_PASSWORDS
    {
        return Err(limit_error(MAX_BATCH_PASSWORDS, "passwords"));
    }
    links.check_rate_limit(&request.principal, request.client_ip, rows.len() as u32)?;
    let idempotency = parse_idempotency_key(request)?;
    let validate_row = |(index, row): (usize, Result<Fields, Problem>)| {
        Ok(links
            .validate_link(&request.principal, &row?, false)?
            .with_idempotency(idempotency, index))
    };
    let outcomes: Vec<Result<_, Problem>> =
        links.create_links(rows.into_iter().enumerate().map(validate_row).collect());
    // An outage or a reused idempotency key fails the whole request, not individual rows.
    if outcomes.iter().all(Result::is_err)
        && let Some(problem) = outcomes
            .iter()
            .filter_map(|outcome| outcome.as_ref().err())
            .find(|problem| matches!(problem.status, 422 | 503))
    {
        return Err(json::build_error_response(problem.clone()));
    }
    let results = outcomes.iter().map(|outcome| match outcome {
        Ok(created) => Outcome::Link(LinkView::new(links, &created.link).into()),
        Err(problem) => Outcome::Problem(problem),
    });
    let results = results.collect();
    Ok(Response::json(200, &BatchResults { results }))
}

fn sets_password(fields: &Fields) -> bool {
    matches!(fields.password, Some(Some(_)))
}

fn validate_request(
    links: &LinkService,
    request: &ApiRequest,
    fields: &Fields,
) -> Result<ValidatedLink, Problem> {
    let validated_link = links.validate_link(&request.principal, fields, true)?;
    Ok(validated_link.with_idempotency(parse_idempotency_key(request)?, 0))
}

fn parse_idempotency_key(request: &ApiRequest) -> service::Result<Option<Idempotency>> {
    let key = request.idempotency_key.as_deref();
    key.map(|key| Idempotency::new(&request.principal.owner, key, &request.body))
        .transpose()
}

fn build_created_response(
    links: &LinkService,
    request: &ApiRequest,
    created: &CreatedLink,
) -> Response {
    let status = if created.is_new { 201 } else { 200 };
    let view = LinkView::new(links, &created.link);
    let response = match request.route.path {
        SHORTEN_PATH => Response::json(
            status,
            &Shortened {
                key: view.code,
                long_url: view.url,
                short_url: &view.short_url,
            },
        ),
        _ => Response::json(status, &view),
    };
    response.header("Location", view.short_url)
}
