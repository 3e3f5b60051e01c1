//! API handlers for redirect maps. A map's entity tag is the number of its active version.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::openapi::QueryParam;
use super::route::{HandlerResult, Route};
use super::{ApiRequest, AppState, json};
use crate::redirect_map::formats::MapFormat;
use crate::server::message::{Method, Problem, Response};
use crate::service::redirect_maps::{
    ApplyOptions, ApplyOutcome, ApplyReport, Precondition, RollbackOptions,
};

pub(super) const APPLY_PARAMS: &[QueryParam] = &[
    QueryParam::new::<MapFormat>("format", "Detected from the file if left out."),
    QueryParam::integer::<301, 308>("status", "The status of a rule that specifies none."),
    QueryParam::new::<bool>(
        "dryRun",
        "Validate the file and return the diff, and change nothing.",
    ),
    QueryParam::new::<bool>(
        "skipInvalid",
        "Omit the rules that have errors, and apply the others.",
    ),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ApplyQuery {
    format: Option<MapFormat>,
    status: Option<u16>,
    dry_run: bool,
    skip_invalid: bool,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RollbackRequest {
    /// The version to activate. If left out: the one that the active version replaced.
    to: Option<i64>,
}

/// Problem details for a map that has errors.
#[derive(Serialize, ToSchema)]
pub(super) struct RejectedMap {
    #[serde(flatten)]
    problem: Problem,
    report: ApplyReport,
}

/// Whether the body of `route` is a map file. Only an admin key is routed there.
pub(super) fn is_upload_route(route: &Route) -> bool {
    route.method == Method::Put && route.path.ends_with("/redirects")
}

pub(super) fn list_rules(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let maps = &state.get_services()?.redirect_maps;
    let (search_text, pagination) = (request.params.find("q"), request.params.deserialize()?);
    let page = maps.list_rules(
        &request.principal,
        &request.path_param,
        search_text,
        &pagination,
    )?;
    Ok(Response::json(200, &page).header("ETag", format_entity_tag(page.version.version)))
}

pub(super) fn apply_map(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let query: ApplyQuery = request.params.deserialize()?;
    let options = ApplyOptions {
        format: query.format,
        default_status: query.status,
        dry_run: query.dry_run,
        skip_invalid: query.skip_invalid,
        precondition: parse_precondition(request)?,
    };
    let maps = &state.get_services()?.redirect_maps;
    Ok(build_report_response(maps.apply_file(
        &request.principal,
        &request.path_param,
        &request.body,
        &options,
    )?))
}

pub(super) fn remove_map(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let maps = &state.get_services()?.redirect_maps;
    maps.remove_map(
        &request.principal,
        &request.path_param,
        &parse_precondition(request)?,
    )?;
    Ok(Response::new(204))
}

pub(super) fn list_versions(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let maps = &state.get_services()?.redirect_maps;
    Ok(Response::json(
        200,
        &maps.list_versions(&request.principal, &request.path_param)?,
    ))
}

pub(super) fn roll_back_map(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let RollbackRequest { to } = match request.body.is_empty() {
        true => RollbackRequest::default(),
        false => json::parse_body(&request.body)?,
    };
    let options = RollbackOptions {
        version: to,
        precondition: parse_precondition(request)?,
    };
    let maps = &state.get_services()?.redirect_maps;
    Ok(build_report_response(maps.roll_back_map(
        &request.principal,
        &request.path_param,
        &options,
    )?))
}

pub(super) fn explain_url(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let maps = &state.get_services()?.redirect_maps;
    Ok(Response::json(
        200,
        &maps.explain_url(&request.principal, request.params.get_required("url")?)?,
    ))
}

fn build_report_response(report: ApplyReport) -> Response {
    if report.outcome != ApplyOutcome::Rejected {
        return Response::json(200, &report)
            .header("ETag", format_entity_tag(report.version.unwrap_or(0)));
    }
    let problem = Problem::new(422, None, &report.format_rejection());
    let body = serde_json::to_vec(&RejectedMap { problem, report })
        .expect("strings and numbers always serialize");
    (Response::new(422).header("Cache-Control", "no-store")).body("application/problem+json", body)
}

fn format_entity_tag(version: i64) -> String {
    format!("\"{version}\"")
}

/// Accepts weak entity tags too, because a compressing proxy makes them weak.
fn parse_precondition(request: &ApiRequest) -> Result<Precondition, Problem> {
    let parse_tag = |tag: &str| {
        tag.trim()
            .trim_start_matches("W/")
            .trim_matches('"')
            .parse()
            .ok()
    };
    match request.if_match.as_deref().map(str::trim) {
        None => Ok(Precondition::None),
        Some("*") => Ok(Precondition::AnyVersion),
        Some(tags) => (tags.split(',').map(parse_tag).collect::<Option<_>>())
            .map(Precondition::Versions)
            .ok_or_else(|| {
                Problem::new(
                    400,
                    Some("If-Match"),
                    r#"If-Match must be * or a map's ETag, such as "3""#,
                )
            }),
    }
}
