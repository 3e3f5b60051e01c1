//! Queries for registered domains.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::model::{Domain, Millis, Owner, Target};
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredDomain {
    pub host: String,
    /// Whether this was the base URL's host when it was added. If so, it shares the default
    /// domain's codes, and its `root` and `not_found` targets apply to every unregistered host.
    pub is_default: bool,
    pub root: Option<Target>,
    pub not_found: Option<Target>,
    pub created_at: Millis,
    /// The active version of its redirect map. See [`DbConnection::set_active_map`].
    pub map_id: Option<i64>,
    /// The owners that may add links to it. `None` allows every owner.
    pub owners: Option<Arc<BTreeSet<Owner>>>,
}

impl DbConnection<'_> {
    /// Returns all domains, oldest first.
    pub fn list_domains(&mut self) -> Result<Vec<StoredDomain>> {
        let sql = "SELECT host, is_default, root_url, not_found_url, created_at, map_id, owners \
                   FROM carom.domains ORDER BY created_at, host";
        self.query_all(sql, &[], |row| {
            Ok(StoredDomain {
                host: row.get_text(0)?.to_owned(),
                is_default: row.get_int(1)? != 0,
                root: row.get_optional_text(2)?.map(Target::new_unchecked),
                not_found: row.get_optional_text(3)?.map(Target::new_unchecked),
                created_at: row.get_int(4)?,
                map_id: row.get_optional_int(5)?,
                owners: (row.get_optional_text(6)?)
                    .map(|text| Arc::new(text.lines().map(Owner::new_unchecked).collect())),
            })
        })
    }

    /// Prevents the removal of `domains` until the transaction ends. Returns the hosts of those that
    /// are not registered. The default domain needs no query.
    pub fn lock_domains<'a>(
        &mut self,
        domains: impl IntoIterator<Item = &'a Domain>,
    ) -> Result<BTreeSet<&'a str>> {
        let mut missing_hosts: BTreeSet<_> = domains.into_iter().filter_map(Domain::host).collect();
        if !missing_hosts.is_empty() {
            let dialect = self.dialect();
            let sql = format!(
                "SELECT host FROM carom.domains WHERE host {}($1) {}",
                dialect.in_array, dialect.for_key_share
            );
            let hosts = Param::from_texts(missing_hosts.iter().copied());
            self.query_for_each(&sql, &[hosts], |row| {
                missing_hosts.remove(row.get_text(0)?);
                Ok(())
            })?;
        }
        Ok(missing_hosts)
    }

    /// Waits for every transaction that has locked the domain with [`Self::lock_domains`].
    /// Also deletes its files and every version of its redirect map.
    pub fn remove_domain(&mut self, host: &str) -> Result<()> {
        self.delete_all_domain_files(host)?;
        self.delete_map_versions(host)?;
        self.execute(
            "DELETE FROM carom.domains WHERE host = $1",
            &[Param::Text(host)],
        )
    }

    /// Inserts `domain`, or updates the targets and owners of the domain with the same host.
    pub fn upsert_domain(&mut self, domain: &StoredDomain) -> Result<()> {
        let owners = (domain.owners.as_ref())
            .map(|owners| Vec::from_iter(owners.iter().map(Owner::as_str)).join("\n"));
        let columns = [
            Param::from_texts([&*domain.host]),
            Param::from_ints([i64::from(domain.is_default)]),
            Param::from_texts([domain.root.as_ref().map(Target::as_str)]),
            Param::from_texts([domain.not_found.as_ref().map(Target::as_str)]),
            Param::from_ints([domain.created_at]),
            Param::from_texts([owners.as_deref()]),
        ];
        let table_and_columns =
            "carom.domains (host, is_default, root_url, not_found_url, created_at, owners)";
        let sql_suffix = "ON CONFLICT (host) DO UPDATE \
                    SET root_url = excluded.root_url, not_found_url = excluded.not_found_url, \
                    owners = excluded.owners";
        self.execute_insert(table_and_columns, &columns, sql_suffix)
    }
}
