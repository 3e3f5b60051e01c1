//! Stores a version, activates it, and deletes old versions.
//!
//! No transaction writes more than [`BYTES_PER_TRANSACTION`] of rules, so a large map never holds
//! SQLite's write lock for long. A version is invisible while it is staged, and a last short
//! transaction publishes and activates it.

use std::thread;
use std::time::Instant;

use foldhash::HashSet;
use serde_json::json;

use super::{MapState, RedirectMapService};
use crate::model::{Millis, now_ms};
use crate::redirect_map::RuleList;
use crate::service::audit::write_admin_entry;
use crate::service::{Error, Result};
use crate::store::{
    self, DatabaseLocation, DbConnection, MAP_CHUNK_BYTES, MapVersion, QueryTimeout, StoredDomain,
};

pub const MAX_VERSIONS: usize = 20;
const BYTES_PER_TRANSACTION: usize = 4 * MAP_CHUNK_BYTES;
/// After this time, a staged version belongs to a process that has crashed.
const STAGING_TIMEOUT_MS: Millis = 3_600_000;

impl RedirectMapService {
    /// Activates `version`, after storing `unstored_rules` as its rules. Returns false, with nothing
    /// changed, if `state` is outdated for its own host or one of `target_hosts`, or
    /// `has_conflict` returns true in the last transaction.
    pub(super) fn activate_version(
        &self,
        state: &MapState,
        version: &MapVersion,
        unstored_rules: Option<&RuleList>,
        target_hosts: &HashSet<String>,
        has_conflict: impl Fn(&mut DbConnection) -> Result<bool>,
    ) -> Result<bool> {
        let host = &state.host;
        let staging_result =
            unstored_rules.map_or(Ok(()), |rules| self.stage_version(host, version, rules));
        let result = staging_result.and_then(|()| {
            let action = if unstored_rules.is_some() {
                "map.apply"
            } else {
                "map.rollback"
            };
            self.commit_if_unchanged(state, target_hosts, |db| {
                if has_conflict(db)? {
                    return Ok(false);
                }
                if state.find_domain().is_none() {
                    self.targets.check_new_domain(host, &db.list_domains()?)?;
                    db.upsert_domain(&self.targets.build_domain(host))?;
                }
                if unstored_rules.is_some() && !db.publish_map_version(host, version)? {
                    return Err(Error::Conflict(
                        "the domain was removed while the map was being stored".into(),
                    ));
                }
                state.set_active_version(db, action, Some(version))?;
                Ok(true)
            })
        });
        if unstored_rules.is_some() && !matches!(result, Ok(true)) {
            // After a failure, the next apply deletes it.
            drop(self.write_and_yield(|db| db.delete_staged_map_version(host, version.id)));
        }
        result
    }

    /// Runs `operation` under the installation lock, unless the maps of `state.host` or
    /// `target_hosts` have changed since `state` was read. Returns whether it was committed.
    /// `operation` returns false to decline, before it has written anything.
    pub(super) fn commit_if_unchanged(
        &self,
        state: &MapState,
        target_hosts: &HashSet<String>,
        operation: impl Fn(&mut DbConnection) -> Result<bool>,
    ) -> Result<bool> {
        let get_map_ids = |domains: &[StoredDomain]| {
            let dependencies = (domains.iter())
                .filter(|domain| domain.host == state.host || target_hosts.contains(&domain.host));
            Vec::from_iter(dependencies.map(|domain| (domain.host.clone(), domain.map_id)))
        };
        let is_committed = self.core.store.write(QueryTimeout::Background, |db| {
            db.lock_installation()?;
            if get_map_ids(&db.list_domains()?) != get_map_ids(&state.domains)
                || db.list_map_versions(&state.host)? != state.versions
                || !operation(db)?
            {
                return Ok(false);
            }
            db.log_domain_change()?;
            Ok::<_, Error>(true)
        })?;
        // If this fails, the next change log poll applies the change.
        drop(self.core.follower.catch_up());
        Ok(is_committed)
    }

    /// Deletes all but the newest versions. After a failure, the next apply deletes the rest.
    pub(super) fn prune_versions(&self, host: &str) {
        let delete_next = || {
            self.write_and_yield(|db| {
                // Excludes a concurrent rollback to the version that is deleted.
                db.lock_installation()?;
                db.delete_obsolete_map_version(
                    host,
                    MAX_VERSIONS as i64,
                    now_ms() - STAGING_TIMEOUT_MS,
                )
            })
        };
        loop {
            match delete_next() {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => {
                    return tracing::warn!("cannot delete an old redirect map of {host}: {error}");
                }
            }
        }
    }

    fn stage_version(&self, host: &str, version: &MapVersion, rules: &RuleList) -> Result<()> {
        for (index, bytes) in rules.as_bytes().chunks(BYTES_PER_TRANSACTION).enumerate() {
            self.write_and_yield(|db| {
                if index == 0 {
                    db.stage_map_version(host, version)?;
                }
                db.insert_map_chunks(version.id, index * BYTES_PER_TRANSACTION, bytes)
            })?;
        }
        Ok(())
    }

    /// SQLite does not queue the writers of different processes: they poll for its lock. So the
    /// lock is left free for a third of the time.
    fn write_and_yield<T>(
        &self,
        operation: impl FnMut(&mut DbConnection) -> store::Result<T>,
    ) -> store::Result<T> {
        let started_at = Instant::now();
        let value = self.core.store.write(QueryTimeout::Background, operation)?;
        if let DatabaseLocation::Sqlite(_) = self.core.store.location() {
            thread::sleep(started_at.elapsed() / 2);
        }
        Ok(value)
    }
}

impl MapState {
    /// Switches the active version, and writes the audit entry `action`.
    pub(super) fn set_active_version(
        &self,
        db: &mut DbConnection,
        action: &str,
        version: Option<&MapVersion>,
    ) -> Result<()> {
        let active_version =
            (self.versions.iter()).find(|version| Some(version.id) == self.get_active_id());
        let [old, new] = [active_version, version].map(|version| {
            version.map(|version| json!({ "version": version.number, "rules": version.rule_count }))
        });
        write_admin_entry(db, &self.principal, action, &self.host, old, new)?;
        Ok(db.set_active_map(&self.host, version.map(|version| version.id))?)
    }
}
