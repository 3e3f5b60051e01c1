//! Deletes the hits of sources that no stored map version has, and obsolete misses.
//!
//! Each step reads without the statistics lock, and takes it only to remove what it has found.

use foldhash::HashSet;

use super::StatisticsService;
use super::hit_page::{self, HitPage};
use super::miss_table::MissTable;
use crate::model::{Domain, Millis, now_ms};
use crate::redirect_map::RuleList;
use crate::store::{self, QueryTimeout, Store};

/// How long after a writer's last batch a retry of that batch is still recognized.
const SEQUENCE_RETENTION_MS: Millis = 30 * 24 * 3600 * 1000;

impl StatisticsService {
    /// Tries every domain, and returns the first error.
    pub(super) fn prune_statistics(&self) -> store::Result<()> {
        let store = &self.core.store;
        store.write(QueryTimeout::Background, |db| {
            db.lock_statistics()?;
            db.delete_orphaned_statistics(now_ms() - SEQUENCE_RETENTION_MS)
        })?;
        let (hosts, domains) = (
            self.core.read(|db| db.list_unpruned_hosts())?,
            self.list_miss_domains()?,
        );
        let mut results = Vec::from_iter(hosts.iter().map(|host| prune_hits(store, host)));
        results.extend(domains.iter().map(|domain| self.prune_misses(domain)));
        results.into_iter().collect()
    }

    fn prune_misses(&self, domain: &Domain) -> store::Result<()> {
        let entries = self.load_misses(domain)?;
        let obsolete_flags = self.find_obsolete_misses(domain, &entries)?;
        if !obsolete_flags.contains(&true) {
            return Ok(());
        }
        let host = domain.host().unwrap_or_default();
        self.core.store.write(QueryTimeout::Background, |db| {
            db.lock_statistics()?;
            let Some(bytes) = db.get_miss_report(host)? else {
                return Ok(());
            };
            let mut table = MissTable::decode(&bytes)?;
            for ((path, _), _) in entries
                .iter()
                .zip(&obsolete_flags)
                .filter(|(_, is_obsolete)| **is_obsolete)
            {
                table.remove_path(path);
            }
            match table.is_empty() {
                true => db.delete_miss_report(host),
                false => db.upsert_miss_report(host, &table.encode()),
            }
        })
    }
}

fn prune_hits(store: &Store, host: &str) -> store::Result<()> {
    let first_page_id = hit_page::compute_first_page_id(host);
    let page_ids = Vec::from_iter(first_page_id..=hit_page::to_page_id(first_page_id, u64::MAX));
    let (versions, pages) = store.read(QueryTimeout::Background, |db| {
        Ok((db.list_map_versions(host)?, db.get_hit_pages(&page_ids)?))
    })?;
    let mut orphaned_ids = HashSet::default();
    for (_, bytes) in pages {
        orphaned_ids.extend(HitPage::decode(&bytes)?.iter_source_ids());
    }
    // The newest version usually has every source, and then no other is read.
    for version in &versions {
        if !orphaned_ids.is_empty()
            && let Some(bytes) = store.read(QueryTimeout::Maintenance, |db| {
                db.read_map_rules(version.id)
            })?
        {
            let rules = RuleList::from_bytes(bytes)
                .map_err(|error| store::Error::Unusable(error.to_string()))?;
            for rule in rules.iter() {
                orphaned_ids.remove(&rule.compute_source_id());
            }
        }
    }
    let page_ids = HashSet::from_iter(
        orphaned_ids
            .iter()
            .map(|&id| hit_page::to_page_id(first_page_id, id)),
    );
    let page_ids = Vec::from_iter(page_ids);
    store.write(QueryTimeout::Background, |db| {
        db.lock_statistics()?;
        let Some(oldest_version) = versions.last() else {
            return Ok(());
        };
        // A version that was applied meanwhile may have one of the sources. The next run retries.
        if db.list_map_versions(host)? != versions {
            return Ok(());
        }
        let mut rows = Vec::new();
        for (page_id, bytes) in db.get_hit_pages(&page_ids)? {
            let mut page = HitPage::decode(&bytes)?;
            page.retain_sources(|source_id| !orphaned_ids.contains(&source_id));
            if !page.is_empty() {
                rows.push((page_id, host, page.encode()));
            }
        }
        db.delete_hit_pages(&page_ids)?;
        db.upsert_hit_pages(&rows)?;
        db.mark_hits_pruned(oldest_version.id)
    })
}
