//! API handlers for analytics: clicks over time and by dimension, and unknown paths.

use serde::Deserialize;
use utoipa::ToSchema;

use super::route::HandlerResult;
use super::urls::load_link;
use super::{ApiRequest, AppState};
use crate::management::form::Form;
use crate::server::message::Response;
use crate::service::{self, AnalyticsTable, CSV_MEDIA_TYPE};

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum AnalyticsFormat {
    Json,
    Csv,
}

/// Returns the table to send as CSV, or `None` for the whole report as JSON.
fn parse_csv_table(params: &Form) -> service::Result<Option<AnalyticsTable>> {
    match (
        params.parse_variant("format")?,
        params.parse_variant("table")?,
    ) {
        (Some(AnalyticsFormat::Csv), table) => Ok(Some(table.unwrap_or_default())),
        _ => Ok(None),
    }
}

pub(super) fn get_link_analytics(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let (services, params) = (state.get_services()?, &request.params);
    let link = load_link(&services.links, request)?;
    let service = &services.analytics;
    let analytics =
        service.get_link_analytics(&request.principal, &link, &params.deserialize()?)?;
    Ok(match parse_csv_table(params)? {
        Some(table) => Response::new(200).body(
            CSV_MEDIA_TYPE,
            table.format_csv(&analytics, &[]).into_bytes(),
        ),
        None => Response::json(200, &analytics),
    })
}

pub(super) fn get_analytics_overview(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let (analytics, params) = (&state.get_services()?.analytics, &request.params);
    let (owner, tag) = (params.parse_value("owner")?, params.parse_value("tag")?);
    let range = params.deserialize()?;
    let overview = analytics.get_analytics_overview(&request.principal, &owner, &tag, &range)?;
    Ok(match parse_csv_table(params)? {
        Some(table) => Response::new(200).body(
            CSV_MEDIA_TYPE,
            table
                .format_csv(&overview.analytics, &overview.top_links)
                .into_bytes(),
        ),
        None => Response::json(200, &overview),
    })
}

pub(super) fn list_misses(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let (statistics, params) = (&state.get_services()?.statistics, &request.params);
    let (domain, limit) = (params.find("domain"), params.parse_value("limit")?);
    let report = statistics.list_misses(&request.principal, domain, limit)?;
    Ok(Response::json(200, &report))
}
