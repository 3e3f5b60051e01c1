//! The map operations, on the database or through a node's API, with the same results.

use serde::Deserialize;
use serde_json::json;
use ureq::http::Method;

use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::api_client::{ApiCall, ApiClient, ApiError, ApiResponse};
use crate::redirect_map::formats::MapFormat;
use crate::service::Pagination;
use crate::service::redirect_maps::{
    ApplyOptions, ApplyReport, Explanation, Precondition, RedirectMapService, RollbackOptions,
    RulePage, VersionList,
};

pub enum MapBackend {
    Database(Box<RedirectMapService>),
    Server(Box<ApiClient>),
}

impl MapBackend {
    pub fn apply_file(
        &self,
        host: &str,
        file: &[u8],
        options: &ApplyOptions,
    ) -> CommandResult<ApplyReport> {
        match self {
            Self::Database(maps) => Ok(maps.apply_file(&Principal::ADMIN, host, file, options)?),
            Self::Server(client) => {
                let call = (client.build_call(Method::PUT, &["domains", host, "redirects"]))
                    .with_param("format", options.format.map(MapFormat::as_str))
                    .with_param("status", options.default_status)
                    .with_param("dryRun", Some(options.dry_run))
                    .with_param("skipInvalid", Some(options.skip_invalid));
                read_report(add_precondition(call, &options.precondition).send_file(file))
            }
        }
    }

    pub fn roll_back_map(
        &self,
        host: &str,
        options: &RollbackOptions,
    ) -> CommandResult<ApplyReport> {
        match self {
            Self::Database(maps) => Ok(maps.roll_back_map(&Principal::ADMIN, host, options)?),
            Self::Server(client) => {
                let call =
                    client.build_call(Method::POST, &["domains", host, "redirects", "rollback"]);
                read_report(
                    add_precondition(call, &options.precondition)
                        .send_json(&json!({ "to": options.version })),
                )
            }
        }
    }

    pub fn remove_map(&self, host: &str, precondition: &Precondition) -> CommandResult {
        match self {
            Self::Database(maps) => maps.remove_map(&Principal::ADMIN, host, precondition)?,
            Self::Server(client) => {
                let call = client.build_call(Method::DELETE, &["domains", host, "redirects"]);
                add_precondition(call, precondition).send()?;
            }
        }
        Ok(())
    }

    pub fn list_rules(
        &self,
        host: &str,
        search_text: Option<&str>,
        pagination: &Pagination,
    ) -> CommandResult<RulePage> {
        Ok(match self {
            Self::Database(maps) => {
                maps.list_rules(&Principal::ADMIN, host, search_text, pagination)?
            }
            Self::Server(client) => (client
                .build_call(Method::GET, &["domains", host, "redirects"]))
            .with_param("q", search_text)
            .with_param("cursor", pagination.cursor.as_ref())
            .with_param("limit", pagination.limit)
            .send()?
            .read_json()?,
        })
    }

    pub fn list_versions(&self, host: &str) -> CommandResult<VersionList> {
        Ok(match self {
            Self::Database(maps) => maps.list_versions(&Principal::ADMIN, host)?,
            Self::Server(client) => client
                .build_call(Method::GET, &["domains", host, "redirects", "versions"])
                .send()?
                .read_json()?,
        })
    }

    pub fn explain_url(&self, url: &str) -> CommandResult<Explanation> {
        Ok(match self {
            Self::Database(maps) => maps.explain_url(&Principal::ADMIN, url)?,
            Self::Server(client) => client
                .build_call(Method::GET, &["redirects", "explain"])
                .with_param("url", Some(url))
                .send()?
                .read_json()?,
        })
    }
}

fn add_precondition<'a>(call: ApiCall<'a>, precondition: &Precondition) -> ApiCall<'a> {
    let entity_tags = match precondition {
        Precondition::None => None,
        Precondition::AnyVersion => Some("*".to_owned()),
        Precondition::Versions(numbers) => {
            Some(Vec::from_iter(numbers.iter().map(|number| format!("\"{number}\""))).join(","))
        }
    };
    call.with_header("If-Match", entity_tags)
}

/// Also reads the report of a rejected map, which is part of the problem details.
fn read_report(result: Result<ApiResponse, ApiError>) -> CommandResult<ApplyReport> {
    #[derive(Deserialize)]
    struct RejectedMap {
        report: ApplyReport,
    }
    match result {
        Err(ApiError::Problem {
            status: 422, body, ..
        }) => Ok(serde_json::from_slice::<RejectedMap>(&body)?.report),
        result => Ok(result?.read_json()?),
    }
}
