//! The report of the most requested unknown paths.

use std::cmp::Reverse;
use std::ops::ControlFlow;

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::StatisticsService;
use super::miss_table::{MissStats, MissTable};
use crate::auth::Principal;
use crate::model::{Domain, KeyCandidates, LinkKey, Millis, Role, now_ms};
use crate::redirect_map::{MapRequest, MatchBuffers};
use crate::service::{Error, Result, require_role, to_timestamp};
use crate::store::{self, QueryTimeout};

pub const MAX_REPORTED_MISSES: usize = 1000;
const DEFAULT_REPORTED_MISSES: usize = 50;
/// A path that has not been requested for this long is obsolete.
const MISS_RETENTION_MS: Millis = 30 * 24 * 3600 * 1000;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct MissReport {
    /// Most requested first.
    pub misses: Vec<MissView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct MissView {
    /// Requests to unregistered hosts count as the base URL's host.
    pub domain: String,
    /// As it was sent, with only those query parameters that the domain's redirect map matches on.
    pub path: String,
    /// A lower bound, if the domain has more unknown paths than the report can hold.
    pub count: u64,
    #[schema(value_type = String, format = DateTime)]
    pub last_seen_at: Timestamp,
    /// The most frequent host in the `Referer` header.
    pub top_referrer: Option<String>,
}

pub(super) type MissEntry = (String, MissStats);

impl StatisticsService {
    /// Returns the unknown paths of `domain`, or of all domains, that nothing matches now.
    pub fn list_misses(
        &self,
        principal: &Principal,
        domain: Option<&str>,
        limit: Option<usize>,
    ) -> Result<MissReport> {
        require_role(principal, Role::Admin)?;
        let limit = limit.unwrap_or(DEFAULT_REPORTED_MISSES);
        if !(1..=MAX_REPORTED_MISSES).contains(&limit) {
            return Err(Error::invalid_field(
                "limit",
                format!("must be from 1 to {MAX_REPORTED_MISSES}"),
            ));
        }
        let domains = match domain {
            Some(_) => vec![
                self.targets
                    .resolve_domain(domain)
                    .map_err(|_| Error::ResourceNotFound("domain"))?,
            ],
            None => self.list_miss_domains()?,
        };
        let mut misses = Vec::<MissView>::new();
        for domain in domains {
            let mut entries = self.load_misses(&domain)?;
            let min_count = misses.get(limit - 1).map_or(0, |miss| miss.count);
            entries.retain(|(_, stats)| stats.count >= min_count);
            let obsolete_flags = self.find_obsolete_misses(&domain, &entries)?;
            let current_entries = entries
                .into_iter()
                .zip(obsolete_flags)
                .filter(|(_, is_obsolete)| !is_obsolete);
            misses.extend(current_entries.map(|((path, stats), _)| MissView {
                domain: self.get_host(&domain).to_owned(),
                path,
                count: stats.count,
                last_seen_at: to_timestamp(stats.last_seen_at),
                top_referrer: stats.find_top_referrer().map(String::from),
            }));
            misses.sort_by(|a, b| {
                (Reverse(a.count), &a.domain, &a.path).cmp(&(Reverse(b.count), &b.domain, &b.path))
            });
            misses.truncate(limit);
        }
        Ok(MissReport { misses })
    }

    pub(super) fn list_miss_domains(&self) -> store::Result<Vec<Domain>> {
        let hosts = self.core.read(|db| db.list_miss_domains())?;
        Ok(hosts
            .iter()
            .map(|host| Domain::new_unchecked(host))
            .collect())
    }

    pub(super) fn load_misses(&self, domain: &Domain) -> store::Result<Vec<MissEntry>> {
        let Some(bytes) = self
            .core
            .read(|db| db.get_miss_report(domain.host().unwrap_or_default()))?
        else {
            return Ok(Vec::new());
        };
        Ok(MissTable::decode(&bytes)?.into_entries().collect())
    }

    /// Returns for each entry whether it has expired, or a file, a rule or a link now matches its path.
    pub(super) fn find_obsolete_misses(
        &self,
        domain: &Domain,
        entries: &[MissEntry],
    ) -> store::Result<Vec<bool>> {
        let host = self.get_host(domain);
        let (map, cutoff) = (
            self.core.domains.get_map(host)?,
            now_ms() - MISS_RETENTION_MS,
        );
        let mut files = self.core.read(|db| db.list_domain_files())?;
        files.retain(|file| file.host == host);
        let (mut buffers, mut candidates) = (MatchBuffers::default(), KeyCandidates::default());
        let mut obsolete_flags = Vec::with_capacity(entries.len());
        // For each key, the entries that it would match, and whether that needs path forwarding.
        let mut entries_by_key = HashMap::<String, Vec<(usize, bool)>>::default();
        for (index, (target, stats)) in entries.iter().enumerate() {
            let request = MapRequest::from_target(host.as_bytes(), target.as_bytes());
            let is_obsolete = stats.last_seen_at < cutoff
                || (files.iter()).any(|file| request.path.get(1..) == Some(file.path.as_bytes()))
                || map
                    .as_ref()
                    .is_some_and(|map| map.rules.find(&mut buffers, request).is_some());
            obsolete_flags.push(is_obsolete);
            if !is_obsolete && let Some(path) = target.get(1..request.path.len()) {
                _ = candidates.for_each_candidate::<()>(domain, path, |candidate| {
                    let key_entries = entries_by_key.entry(candidate.key.to_owned()).or_default();
                    key_entries.push((index, candidate.path_suffix.is_some()));
                    ControlFlow::Continue(())
                });
            }
        }
        let keys = Vec::from_iter(entries_by_key.keys().map(|key| LinkKey::new_unchecked(key)));
        // As many keys per query as a redirect lookup batches, so that it uses the same plan.
        for keys in keys.chunks(512) {
            self.core.store.read(QueryTimeout::Background, |db| {
                db.read_records_by_keys(keys, &mut |_, key, record| {
                    for &(index, needs_forwarding) in entries_by_key.get(key).into_iter().flatten()
                    {
                        obsolete_flags[index] |= !needs_forwarding || record.options.forward_path;
                    }
                })
            })?;
        }
        Ok(obsolete_flags)
    }

    fn get_host<'a>(&'a self, domain: &'a Domain) -> &'a str {
        domain.host().unwrap_or(self.targets.base_url.host())
    }
}
