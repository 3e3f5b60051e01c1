//! API handlers for this node's latency report and metrics. They do not use the database.

use super::route::HandlerResult;
use super::{ApiRequest, AppState};
use crate::server::message::Response;

const OPEN_METRICS_MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn get_latency(state: &AppState, _: &ApiRequest) -> HandlerResult {
    Ok(Response::json(200, &state.latency.build_report()))
}

pub(super) fn get_latency_histograms(state: &AppState, _: &ApiRequest) -> HandlerResult {
    Ok(Response::json(200, &state.latency.build_snapshot()))
}

pub(super) fn get_metrics(state: &AppState, _: &ApiRequest) -> HandlerResult {
    Ok(Response::new(200).body(
        OPEN_METRICS_MEDIA_TYPE,
        (state.render_metrics)().into_bytes(),
    ))
}
