//! The servers that a comparison can measure, and the programs that each requires.

use anyhow::Result;
use clap::ValueEnum;

use super::machine::find_program;
use super::peers;
use crate::generator::Protocol;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ServerKind {
    /// The baseline server: one recv and one send of a fixed redirect
    Floor,
    /// The baseline server over HTTP/2, without HPACK decoding
    FloorH2,
    /// nginx with a map
    Nginx,
    /// nginx with a map, over HTTP/2
    NginxH2,
    /// nginx with a map, over TLS
    NginxTls,
    /// H2O with one fixed redirect, over HTTP/2
    H2o,
    /// nginx with patterns as a map of regular expressions, which it tries in order
    NginxRegexMap,
    /// nginx with patterns as locations, indexed by their prefixes
    NginxLocations,
    /// HAProxy with a map file
    Haproxy,
    /// nginx with Lua, doing a GET and an INCR in Redis
    NginxRedis,
    /// pgbench, inserting directly into carom's table
    Pgbench,
    /// carom on Postgres with Redis
    Carom,
    /// carom on SQLite
    CaromSqlite,
    /// carom on Postgres with Redis, and ten times the links
    CaromLarge,
}

impl ServerKind {
    pub fn name(self) -> String {
        self.to_possible_value()
            .expect("no kind is hidden")
            .get_name()
            .into()
    }

    pub fn is_carom(self) -> bool {
        matches!(self, Self::Carom | Self::CaromSqlite | Self::CaromLarge)
    }

    pub fn is_baseline(self) -> bool {
        matches!(self, Self::Floor | Self::FloorH2)
    }

    /// Returns HTTP/2 if the server's plain listener accepts it.
    pub fn get_preferred_protocol(self) -> Protocol {
        match self {
            Self::FloorH2 | Self::NginxH2 | Self::H2o => Protocol::Http2,
            _ if self.is_carom() => Protocol::Http2,
            _ => Protocol::Http1,
        }
    }

    pub fn has_database(self) -> bool {
        self.is_carom() || self == Self::Pgbench
    }

    /// Fails with the name of the package to install if a required program is missing.
    pub fn check_prerequisites(self) -> Result<()> {
        let programs: &[&str] = match self {
            Self::Floor | Self::FloorH2 | Self::CaromSqlite => &[],
            Self::H2o => &["h2o"],
            Self::Nginx
            | Self::NginxH2
            | Self::NginxTls
            | Self::NginxRegexMap
            | Self::NginxLocations => &["nginx"],
            Self::Haproxy => &["haproxy"],
            Self::NginxRedis => &["nginx", "redis-server", "redis-cli"],
            Self::Pgbench => &["initdb", "psql", "pgbench"],
            Self::Carom | Self::CaromLarge => &["initdb", "psql", "redis-server"],
        };
        for name in programs.iter().chain(&["setpriv", "taskset"]) {
            find_program(name)?;
        }
        if self == Self::NginxRedis {
            peers::require_lua()
        } else {
            Ok(())
        }
    }
}
