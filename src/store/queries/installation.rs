//! Queries for the cluster-wide singleton row: installation id, secret, base URL and id counter.

use std::ops::Range;

use crate::model::{BaseUrl, LinkId};
use crate::store::connection::{Param, missing_value_error};
use crate::store::{DbConnection, Result, generate_random_id};

pub struct Installation {
    /// Distinguishes this database's spooled clicks and rate limits from another installation's.
    pub id: i64,
    /// The key of the permutation that turns ids into codes.
    pub secret: [u8; 16],
    pub base_url: Option<String>,
    /// Whether the base URL was configured, rather than derived from a node's listen address.
    pub is_base_url_explicit: bool,
    /// The code strategy of the most recently started node, used by CLI commands.
    pub code_strategy: i64,
    pub next_id: LinkId,
}

impl Installation {
    pub fn parse_base_host(&self) -> Option<String> {
        let base_url: BaseUrl = self.base_url.as_ref()?.parse().ok()?;
        Some(base_url.host().to_owned())
    }
}

impl DbConnection<'_> {
    pub(in crate::store) fn initialize_installation(&mut self) -> Result<()> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).expect("the system has no source of randomness");
        self.execute(
            "INSERT INTO carom.installation (name, secret, next_id) VALUES ($1, $2, 0)",
            &[Param::Int(generate_random_id()), Param::Blob(&secret)],
        )
    }

    pub fn get_installation(&mut self) -> Result<Installation> {
        self.query_one(
            "SELECT name, secret, base_url, is_chosen, codes, next_id FROM carom.installation",
            &[],
            |row| {
                Ok(Installation {
                    id: row.get_int(0)?,
                    secret: parse_secret(row.get_blob(1)?)?,
                    base_url: row.get_optional_text(2)?.map(str::to_owned),
                    is_base_url_explicit: row.get_int(3)? != 0,
                    code_strategy: row.get_int(4)?,
                    next_id: row.get_int(5)?,
                })
            },
        )
    }

    pub fn set_base_url(&mut self, url: &str, is_base_url_explicit: bool) -> Result<()> {
        let params = [Param::Text(url), Param::Int(is_base_url_explicit.into())];
        self.execute(
            "UPDATE carom.installation SET base_url = $1, is_chosen = $2",
            &params,
        )
    }

    pub fn set_code_strategy(&mut self, strategy: i64) -> Result<()> {
        self.execute(
            "UPDATE carom.installation SET codes = $1",
            &[Param::Int(strategy)],
        )
    }

    /// Allocates the next `count` ids, and returns them with the secret. Returns `None` if the database may have been rolled
    /// back, so that the ids may already be in use: its counter is below `highest_seen_id`, or its
    /// lineage has changed.
    pub fn allocate_ids(
        &mut self,
        count: i64,
        highest_seen_id: LinkId,
    ) -> Result<Option<(Range<LinkId>, [u8; 16])>> {
        let sql = format!(
            "UPDATE carom.installation SET next_id = next_id + $1 \
             WHERE next_id >= $2 AND (SELECT lineage FROM carom.history) = {} \
             RETURNING next_id, secret",
            self.dialect().lineage
        );
        self.query_optional(
            &sql,
            &[Param::Int(count), Param::Int(highest_seen_id)],
            |row| {
                let end = row.get_int(0)?;
                Ok((end - count..end, parse_secret(row.get_blob(1)?)?))
            },
        )
    }
}

fn parse_secret(bytes: &[u8]) -> Result<[u8; 16]> {
    bytes.try_into().map_err(|_| missing_value_error())
}
