//! The link operations of the commands, on the database or through a node's API.
//!
//! Both implementations return the API's representation, so a command formats its output once.

mod database;
mod server;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use self::database::DatabaseBackend;
use self::server::ServerBackend;
use super::CommandResult;
use super::backend_args::BackendArgs;
use super::link_reference::LinkSelector;
use crate::clicks::timeseries::Analytics;
use crate::model::Owner;
use crate::service::{
    AuditFilter, AuditPage, Fields, LinkFilter, Overview, Pagination, QrFormat, Services,
    TimeRangeQuery,
};

/// A serialized `LinkView`.
pub type LinkJson = Box<RawValue>;

pub trait LinkBackend {
    /// Without `owner`, the link belongs to the caller.
    fn create_link(&self, owner: Option<Owner>, fields: &Fields) -> CommandResult<LinkJson>;
    fn get_link(&self, selector: &LinkSelector) -> CommandResult<LinkJson>;
    fn edit_link(&self, selector: &LinkSelector, fields: &Fields) -> CommandResult<LinkJson>;
    fn delete_link(&self, selector: &LinkSelector) -> CommandResult;
    fn purge_link(&self, selector: &LinkSelector) -> CommandResult;
    fn restore_link(&self, selector: &LinkSelector) -> CommandResult<LinkJson>;
    fn revert_edit(&self, selector: &LinkSelector, revision: i64) -> CommandResult<LinkJson>;
    fn get_history(
        &self,
        selector: &LinkSelector,
        pagination: &Pagination,
    ) -> CommandResult<AuditPage>;
    fn list_audit_entries(
        &self,
        filter: &AuditFilter,
        pagination: &Pagination,
    ) -> CommandResult<AuditPage>;
    /// Returns the number of changed links.
    fn edit_links_by_tag(&self, tag: &str, fields: &Fields) -> CommandResult<u64>;
    /// Returns the number of deleted links.
    fn delete_links_by_tag(&self, tag: &str) -> CommandResult<u64>;
    /// Returns the body of `GET /urls`.
    fn list_links(&self, filter: &LinkFilter, pagination: &Pagination) -> CommandResult<Value>;
    fn render_qr_code(
        &self,
        selector: &LinkSelector,
        format: QrFormat,
        size: Option<u32>,
    ) -> CommandResult<Vec<u8>>;
    /// Returns the body of `GET /urls/{code}/stats`, and the analytics of `period`.
    fn get_link_stats(
        &self,
        selector: &LinkSelector,
        period: &TimeRangeQuery,
    ) -> CommandResult<(Value, Analytics)>;
    /// Returns the body of `GET /stats`.
    fn get_aggregate_totals(&self, tag: Option<&str>) -> CommandResult<Value>;
    fn get_overview(&self, tag: Option<&str>, period: &TimeRangeQuery) -> CommandResult<Overview>;
}

/// Calls `open_database` unless `args` selects a server.
pub fn open_backend(
    args: &BackendArgs,
    open_database: impl FnOnce(&super::database::Args) -> CommandResult<Services>,
) -> CommandResult<Box<dyn LinkBackend>> {
    Ok(match args.connect_to_server()? {
        Some(client) => Box::new(ServerBackend(client)),
        None => Box::new(DatabaseBackend(open_database(&args.database)?)),
    })
}

/// Opens the backend for a command that stores no target URL and initializes no database.
pub fn open_without_policy(args: &BackendArgs) -> CommandResult<Box<dyn LinkBackend>> {
    open_backend(args, |database| database.open_without_policy(false))
}

pub fn parse_short_url(link: &RawValue) -> serde_json::Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Link {
        short_url: String,
    }
    serde_json::from_str(link.get()).map(|link: Link| link.short_url)
}
