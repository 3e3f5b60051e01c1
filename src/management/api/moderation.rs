//! API handlers for blocked domains, link blocks, abuse reports and sweeps.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::route::HandlerResult;
use super::urls::parse_link_key;
use super::{ApiRequest, AppState, json};
use crate::server::message::Response;
use crate::service::{FlagView, LinkView, to_timestamp};
use crate::store::{BlockedDomain, Sweep, SweepKind};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DomainBlock {
    /// Shown to administrators only.
    note: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct LinkBlock {
    /// Shown to the link's owner.
    reason: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct BlockedDomainView {
    host: String,
    note: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
pub(super) struct BlockedDomainList {
    domains: Vec<BlockedDomainView>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct FlagList<'a> {
    flags: Vec<FlagView<'a>>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SweepView<'a> {
    kind: SweepKind,
    /// The blocklists of the nodes that run it.
    lists: Vec<&'a str>,
    /// Whether another sweep has been requested.
    pending: bool,
    #[schema(value_type = Option<String>, format = DateTime)]
    started_at: Option<Timestamp>,
    /// Null while the sweep is running.
    #[schema(value_type = Option<String>, format = DateTime)]
    finished_at: Option<Timestamp>,
    checked: i64,
    /// Links that it blocked, or found broken.
    flagged: i64,
    /// Links that it restored, or found working again.
    cleared: i64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct SweepList<'a> {
    sweeps: Vec<SweepView<'a>>,
}

impl From<BlockedDomain> for BlockedDomainView {
    fn from(domain: BlockedDomain) -> Self {
        Self {
            host: domain.host,
            note: domain.note,
            created_at: to_timestamp(domain.created_at),
        }
    }
}

impl<'a> From<&'a Sweep> for SweepView<'a> {
    fn from(sweep: &'a Sweep) -> Self {
        Self {
            kind: sweep.kind,
            lists: sweep.blocklist_paths.lines().collect(),
            pending: sweep.is_requested,
            started_at: sweep.started_at.map(to_timestamp),
            finished_at: sweep.finished_at.map(to_timestamp),
            checked: sweep.checked_count,
            flagged: sweep.flagged_count,
            cleared: sweep.cleared_count,
        }
    }
}

pub(super) fn list_blocked_domains(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let moderation = &state.get_services()?.moderation;
    let domains = moderation.list_blocked_domains(&request.principal)?;
    let domains = domains.into_iter().map(Into::into).collect();
    Ok(Response::json(200, &BlockedDomainList { domains }))
}

pub(super) fn block_domain(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let DomainBlock { note } = json::parse_body(&request.body)?;
    let moderation = &state.get_services()?.moderation;
    let domain =
        moderation.block_domain(&request.principal, &request.path_param, note.as_deref())?;
    Ok(Response::json(200, &BlockedDomainView::from(domain)))
}

pub(super) fn unblock_domain(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let moderation = &state.get_services()?.moderation;
    moderation.unblock_domain(&request.principal, &request.path_param)?;
    Ok(Response::new(204))
}

pub(super) fn block_link(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let services = state.get_services()?;
    let LinkBlock { reason } = json::parse_body(&request.body)?;
    let key = parse_link_key(&services.links, request)?;
    let moderation = &services.moderation;
    let link = moderation.block_link(&request.principal, &key, &reason)?;
    Ok(Response::json(200, &LinkView::new(&services.links, &link)))
}

pub(super) fn unblock_link(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let services = state.get_services()?;
    let key = parse_link_key(&services.links, request)?;
    let moderation = &services.moderation;
    let link = moderation.unblock_link(&request.principal, &key)?;
    Ok(Response::json(200, &LinkView::new(&services.links, &link)))
}

pub(super) fn list_link_flags(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let links = &state.get_services()?.links;
    let id = links.get_flagged_id(&request.principal, &parse_link_key(links, request)?)?;
    let flags = links.get_flags(&request.principal, &[id])?;
    let flags = flags.values().flatten().map(Into::into).collect();
    Ok(Response::json(200, &FlagList { flags }))
}

pub(super) fn dismiss_reports(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let services = state.get_services()?;
    let key = parse_link_key(&services.links, request)?;
    let moderation = &services.moderation;
    moderation.dismiss_reports(&request.principal, &key)?;
    Ok(Response::new(204))
}

pub(super) fn list_sweeps(state: &AppState, request: &ApiRequest) -> HandlerResult {
    build_sweeps_response(200, state, request)
}

pub(super) fn start_sweeps(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let moderation = &state.get_services()?.moderation;
    moderation.start_sweeps(&request.principal)?;
    build_sweeps_response(202, state, request)
}

fn build_sweeps_response(status: u16, state: &AppState, request: &ApiRequest) -> HandlerResult {
    let moderation = &state.get_services()?.moderation;
    let sweeps = moderation.list_sweeps(&request.principal)?;
    let sweeps = sweeps.iter().map(Into::into).collect();
    Ok(Response::json(status, &SweepList { sweeps }))
}
