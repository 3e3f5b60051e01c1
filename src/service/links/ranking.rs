//! Ranks all of a principal's links with one scan, in memory that is bounded by the last rank.

use std::collections::BTreeMap;

use crate::auth::Principal;
use crate::model::{ClickTotals, Link};
use crate::service::{Error, LinkService, Result, require_visible};

const MAX_RANKED_LINKS: usize = 1_000;
const MAX_START_RANK: usize = 100_000;

#[derive(Clone, Copy)]
pub enum LinkRanking {
    MostClicks,
    FewestClicks,
    Newest,
    Random,
}

impl LinkService {
    /// Skips the first `start` links of `ranking`, and returns at most `limit`. Ties are ordered by
    /// descending id.
    pub fn rank_links(
        &self,
        principal: &Principal,
        ranking: LinkRanking,
        start: usize,
        limit: usize,
    ) -> Result<Vec<(Link, ClickTotals)>> {
        for (field, value, maximum) in [
            ("start", start, MAX_START_RANK),
            ("limit", limit, MAX_RANKED_LINKS),
        ] {
            if value > maximum {
                return Err(Error::invalid_field(
                    field,
                    format!("must be at most {maximum}"),
                ));
            }
        }
        if limit == 0 {
            return Ok(Vec::new());
        }
        let mut best_entries = BTreeMap::new();
        for page in self.scan_links(principal, None, None)? {
            let (links, totals) = page?;
            for (link, totals) in links.iter().zip(totals) {
                let score = match ranking {
                    LinkRanking::MostClicks => i128::from(totals.clicks),
                    LinkRanking::FewestClicks => -i128::from(totals.clicks),
                    LinkRanking::Newest => link.created_at.into(),
                    LinkRanking::Random => fastrand::i128(..),
                };
                best_entries.insert((score, link.id), (link.key(), totals));
                if best_entries.len() > start + limit {
                    best_entries.pop_first();
                }
            }
        }
        let (keys, totals): (Vec<_>, Vec<_>) = best_entries.into_values().rev().skip(start).unzip();
        let mut links = self.load_links_by_keys(&keys)?;
        // A link may have been deleted or transferred since the scan.
        let load_entry =
            |(key, totals)| Some((require_visible(principal, links.remove(key)).ok()?, totals));
        Ok(keys.iter().zip(totals).filter_map(load_entry).collect())
    }
}
