//! SQL queries, by table group. Each is a method of [`DbConnection`](super::DbConnection) and is
//! written once for both drivers.

pub(super) mod acme;
pub(super) mod audit;
pub(super) mod auth;
pub(super) mod bulk;
pub(super) mod certificates;
pub(super) mod change_log;
pub(super) mod click_receipts;
pub(super) mod clicks;
pub(super) mod code_ranges;
pub(super) mod deleted_links;
pub(super) mod domain_files;
pub(super) mod domains;
pub(super) mod installation;
pub(super) mod links;
pub(super) mod list;
mod logged_insert;
pub(super) mod moderation;
pub(super) mod node_ids;
pub(super) mod owners;
pub(super) mod records;
pub(super) mod redirect_maps;
pub(super) mod statistics;
pub(super) mod sweeps;
pub(super) mod tables;
pub(super) mod teams;
pub(super) mod timeseries;
pub(super) mod webhooks;
