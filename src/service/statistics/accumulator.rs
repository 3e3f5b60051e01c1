//! The counts that a node has not yet passed to its writer.
//!
//! Memory does not grow with the number of requests: it is 8 bytes per rule of each map with a hit,
//! and one bounded table of misses for all domains.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::buffer::{Chunk, Miss};
use super::hit_page::{self, HitPage, RuleHits};
use super::miss_table::{MAX_MISS_PATH_BYTES, MissStats, MissTable};
use crate::clicks::referrer;
use crate::resolver::domain_registry::ActiveMap;

/// The table of misses is trimmed to this size whenever it reaches twice as many entries.
const RETAINED_MISSES: usize = 8192;
/// Beyond this many entries, a new path enters the table on its second request. A scan of distinct
/// paths then costs only a hash each.
const UNFILTERED_MISSES: usize = 2048;
const MAX_SEEN_KEY_HASHES: usize = 1 << 16;

struct MapCounters {
    map: Arc<ActiveMap>,
    /// By rule index: the hit count, and the Unix time in seconds of the last hit.
    counters: Vec<[u32; 2]>,
}

/// The counts to add to one row.
pub(super) enum RowUpdate {
    Hits {
        page_id: i64,
        host: String,
        page: HitPage,
    },
    Misses {
        domain: String,
        table: MissTable,
    },
}

#[derive(Default)]
pub(super) struct Accumulator {
    counters_by_map_id: HashMap<i64, MapCounters>,
    /// A key is the domain, a space and the path.
    misses: MissTable,
    /// The hashes of keys that were requested once and are not in `misses`.
    seen_key_hashes: HashSet<u64>,
    key_buffer: String,
}

impl Accumulator {
    pub fn add_chunk(&mut self, chunk: &Chunk) {
        let seconds = (chunk.sent_at / 1000) as u32;
        for hits in chunk.hits.chunk_by(|a, b| a.map_index == b.map_index) {
            let map = &chunk.maps[usize::from(hits[0].map_index)];
            let map_counters =
                self.counters_by_map_id
                    .entry(map.id)
                    .or_insert_with(|| MapCounters {
                        map: Arc::clone(map),
                        counters: vec![[0; 2]; map.rules.rule_count()],
                    });
            for hit in hits {
                let counter = &mut map_counters.counters[hit.rule_index as usize];
                *counter = [counter[0].saturating_add(1), seconds];
            }
        }
        for miss in chunk.iter_misses() {
            if write_miss_key(&miss, &mut self.key_buffer) && self.admit_key() {
                let stats = MissStats::new(chunk.sent_at, referrer::normalize_host(miss.referrer));
                self.misses.add_stats(&self.key_buffer, stats);
            }
            if self.misses.len() == 2 * RETAINED_MISSES {
                self.misses.trim_to(RETAINED_MISSES);
            }
        }
    }

    /// Returns whether to count a request for the key in `key_buffer`.
    fn admit_key(&mut self) -> bool {
        if self.misses.len() < UNFILTERED_MISSES || self.misses.contains_path(&self.key_buffer) {
            return true;
        }
        if self.seen_key_hashes.len() == MAX_SEEN_KEY_HASHES {
            self.seen_key_hashes.clear();
        }
        let hash = self.seen_key_hashes.hasher().hash_one(&self.key_buffer);
        !self.seen_key_hashes.insert(hash)
    }

    /// Returns at most one update per row.
    pub fn into_updates(self) -> Vec<RowUpdate> {
        let mut hits_by_page = BTreeMap::<i64, (String, Vec<_>)>::new();
        for MapCounters { map, counters } in self.counters_by_map_id.into_values() {
            let first_page_id = hit_page::compute_first_page_id(&map.host);
            for (rule_index, [count, seconds]) in counters.into_iter().enumerate() {
                if count > 0
                    && let Some(rule) = map.rules.get_rule(rule_index)
                {
                    let source_id = rule.compute_source_id();
                    let page_id = hit_page::to_page_id(first_page_id, source_id);
                    let (_, entries) = hits_by_page
                        .entry(page_id)
                        .or_insert_with(|| (map.host.clone(), Vec::new()));
                    entries.push((source_id, RuleHits::new(count.into(), seconds)));
                }
            }
        }
        let mut misses_by_domain = BTreeMap::<String, MissTable>::new();
        for (key, stats) in self.misses.into_entries() {
            let (domain, path) = key.split_once(' ').expect("a space follows the domain");
            misses_by_domain
                .entry(domain.to_owned())
                .or_default()
                .add_stats(path, stats);
        }
        let hit_updates =
            hits_by_page
                .into_iter()
                .map(|(page_id, (host, entries))| RowUpdate::Hits {
                    page_id,
                    host,
                    page: HitPage::from_entries(entries),
                });
        let miss_updates = misses_by_domain
            .into_iter()
            .map(|(domain, table)| RowUpdate::Misses { domain, table });
        hit_updates.chain(miss_updates).collect()
    }
}

/// Keeps only the query parameters that the map matches on, sorted, since any other may contain a
/// secret. Returns false if the path with those parameters exceeds [`MAX_MISS_PATH_BYTES`].
fn write_miss_key(miss: &Miss, key: &mut String) -> bool {
    key.clear();
    key.extend([miss.domain, " ", miss.path]);
    if let Some(map) = miss.map {
        let mut parameters = Vec::from_iter(miss.query.split('&').filter(|parameter| {
            let name = parameter
                .split_once('=')
                .map_or(*parameter, |(name, _)| name);
            map.rules.matches_query_parameter(name)
        }));
        parameters.sort_unstable();
        for (index, parameter) in parameters.into_iter().enumerate() {
            key.extend([if index == 0 { "?" } else { "&" }, parameter]);
        }
    }
    key.len() - miss.domain.len() - 1 <= MAX_MISS_PATH_BYTES
}
