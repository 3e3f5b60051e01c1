//! API handlers for exporting links, and for importing a file that fits in one request body.

use serde::Deserialize;

use super::openapi::QueryParam;
use super::route::HandlerResult;
use super::{ApiRequest, AppState};
use crate::server::message::Response;
use crate::service;
use crate::service::import_export::{
    self, DateOrder, Error, Export, ExportFormat, ExportSelection, Format, ImportOptions,
    ImportReport,
};

pub(super) const EXPORT_PARAMS: &[QueryParam] = &[
    QueryParam::new::<ExportFormat>("format", "`jsonl` if left out."),
    QueryParam::string("tag", "Only links with this tag."),
    QueryParam::string("owner", "Only this owner's links. Needs an admin key."),
    QueryParam::string("domain", "Only the links on this domain, or on `default`."),
];
pub(super) const IMPORT_PARAMS: &[QueryParam] = &[
    QueryParam::new::<Format>("format", "What the file's first lines show, if left out."),
    QueryParam::new::<bool>("dryRun", "Check every row, and store nothing."),
    QueryParam::new::<bool>("overwrite", "Change links whose codes are in the file."),
    QueryParam::new::<bool>(
        "dedupe",
        "Give a plain row without a code the link for its URL.",
    ),
    QueryParam::new::<bool>(
        "output",
        "Give the file's rows back, with `shortUrl` added.",
    ),
    QueryParam::string(
        "owner",
        "Give every link to this owner. Needs an admin key.",
    ),
    QueryParam::string("domain", "Put every link on this domain, or on `default`."),
    QueryParam::new::<DateOrder>("dates", "How to read a date such as 01/02/2030."),
    QueryParam::string(
        "columns",
        "Which column is which, such as `Website=url,Short=code,Notes=ignore`.",
    ),
    QueryParam::string(
        "tag",
        "Add this tag, or these separated by commas, to every link.",
    ),
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct ExportQuery {
    format: ExportFormat,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ImportQuery {
    format: Option<Format>,
    dry_run: bool,
    overwrite: bool,
    dedupe: bool,
    output: bool,
    domain: Option<String>,
    dates: Option<DateOrder>,
}

pub(super) fn export_links(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let ExportQuery { format } = request.params.deserialize()?;
    let owner = request.params.parse_value("owner")?;
    let selection = ExportSelection {
        owner: owner.as_ref(),
        tag: request.params.find("tag"),
        domain: request.params.find("domain"),
    };
    let export = Export::new(state.get_services()?, &request.principal, selection, format)?;
    Ok(export.into_response()?)
}

pub(super) fn import_links(state: &AppState, request: &ApiRequest) -> HandlerResult {
    let query: ImportQuery = request.params.deserialize()?;
    let split_list = |name| request.params.get(name).split_terminator(',');
    let columns: Result<_, String> = split_list("columns").map(str::parse).collect();
    let options = ImportOptions {
        format: query.format,
        columns: columns.map_err(|reason| service::Error::invalid_field("columns", reason))?,
        tags: split_list("tag").map(String::from).collect(),
        dry_run: query.dry_run,
        overwrite: query.overwrite,
        dedupe: query.dedupe,
        owner: request.params.parse_value("owner")?,
        domain: query.domain,
        date_order: query.dates,
        ..ImportOptions::default()
    };
    let services = state.get_services()?;
    let requester = (&request.principal, request.client_ip);
    match import_export::import_upload(services, requester, &request.body, &options, query.output) {
        Ok(result) => Ok(Response::json(200, &ImportReport::from(result))),
        Err(Error::Service(error)) => Err(error.into()),
        Err(error) => Err(Response::problem(400, &error.to_string())),
    }
}
