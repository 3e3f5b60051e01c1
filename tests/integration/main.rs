//! Tests against real servers and the real binary, in one executable so that they link once.
//!
//! `tests/run` installs the programs that the tests start. A test that runs on both backends groups
//! related checks, so that they share one Postgres.

#[macro_use]
pub mod support;

mod acme;
mod analytics;
mod api;
mod cli;
mod dashboard;
#[cfg(target_os = "linux")]
mod deployment;
mod faults;
mod import_export;
mod integrations;
mod postgres_connection;
mod redirect;
mod redirect_maps;
mod redis_client;
mod released;
mod safety;
mod store;
mod tls;
