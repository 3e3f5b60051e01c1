//! Sorts and filters a list of links by their click totals.
//!
//! Totals are packed many links to a row, so the database cannot order by them. Instead a scan of
//! the totals keeps the best candidates, and the database applies the other filters to those. In a
//! list sorted by totals, the links without clicks come last, newest first.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::clicks::timeseries::RollupScope;
use crate::clicks::totals_page::{to_page_index, to_page_number};
use crate::clicks::{for_each_clicked_link, get_link_totals};
use crate::model::{ClickTotals, Link, LinkId, Millis};
use crate::store::{DbConnection, LinkQuery, PageCursor, QueryTimeout, Result, Store};

/// This many links are read individually rather than by a scan. It exceeds the largest page.
const MAX_CANDIDATES: usize = 2_000;
const MAX_CURSORS_PER_READ: usize = 256_000;
pub(super) const FIRST_CURSOR: PageCursor = (Millis::MAX, LinkId::MAX);

/// Every order is descending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum ListSort {
    #[default]
    CreatedAt,
    Clicks,
    LastClickAt,
}

/// A clicked link's position in a list sorted by totals: its sort value and its id.
pub(super) type Rank = (i64, LinkId);

type Candidate = (Rank, ClickTotals);

impl ListSort {
    /// Returns `None` if the link is ordered by its creation time.
    pub(super) fn get_rank(self, link: LinkId, totals: ClickTotals) -> Option<Rank> {
        match self {
            Self::Clicks if totals.clicks > 0 => Some((totals.clicks as i64, link)),
            Self::LastClickAt if totals.clicks > 0 => Some((totals.last_click_at, link)),
            _ => None,
        }
    }
}

pub(super) struct ClickOrderQuery<'a> {
    pub store: &'a Store,
    pub selection: LinkQuery<'a>,
    pub sort: ListSort,
    /// Whether the link must, or must not, have a click by a person.
    pub clicked: Option<bool>,
    /// The rank of the previous page's last link, if it has one.
    pub after_rank: Option<Rank>,
}

impl ClickOrderQuery<'_> {
    /// Returns the next `limit` links, each with the totals by which it was selected.
    pub fn list_links(&self, limit: usize) -> Result<Vec<(Link, ClickTotals)>> {
        let is_sorted_by_totals = self.sort != ListSort::CreatedAt;
        let mut links = Vec::new();
        if is_sorted_by_totals && self.selection.after == FIRST_CURSOR {
            links = self.list_ranked_links(limit)?;
        }
        if links.len() < limit && !(is_sorted_by_totals && self.clicked == Some(true)) {
            links.extend(self.list_newest_links(limit - links.len())?);
        }
        Ok(links)
    }

    fn list_ranked_links(&self, limit: usize) -> Result<Vec<(Link, ClickTotals)>> {
        let mut cursors = self.list_cursors(FIRST_CURSOR, MAX_CANDIDATES)?;
        if cursors.len() < MAX_CANDIDATES {
            let links = self.load_totals(&cursors)?.into_iter();
            let mut candidates =
                Vec::from_iter(links.filter_map(|(link, totals)| self.rank_link(link, totals)));
            retain_best(&mut candidates, limit);
            return self.load_candidates(&candidates, limit);
        }
        let candidates = self.scan_candidates(|_| true)?;
        let links = self.load_candidates(&candidates, limit)?;
        if links.len() == limit || candidates.len() < MAX_CANDIDATES {
            return Ok(links);
        }
        // The filters reject most candidates, so the scan is repeated for the links that they match.
        let mut bitmaps = HashMap::<i64, u128>::default();
        while let Some(&last_cursor) = cursors.last() {
            for &(_, link) in &cursors {
                *bitmaps.entry(to_page_number(link)).or_default() |= 1 << to_page_index(link);
            }
            cursors = self.list_cursors(last_cursor, MAX_CURSORS_PER_READ)?;
        }
        let is_match = |link| {
            (bitmaps.get(&to_page_number(link)))
                .is_some_and(|bitmap| bitmap >> to_page_index(link) & 1 == 1)
        };
        self.load_candidates(&self.scan_candidates(is_match)?, limit)
    }

    /// Lists the links that have no rank, newest first.
    fn list_newest_links(&self, limit: usize) -> Result<Vec<(Link, ClickTotals)>> {
        if (self.sort, self.clicked) == (ListSort::CreatedAt, None) {
            return self.list_with_totals(None, limit);
        }
        let (mut links, mut after, mut read_limit) =
            (Vec::new(), self.selection.after, MAX_CANDIDATES);
        while links.len() < limit {
            let cursors = self.list_cursors(after, read_limit)?;
            let mut matches = self.load_totals(&cursors)?;
            matches.retain(|&(link, totals)| {
                self.matches_clicked(totals) && self.sort.get_rank(link, totals).is_none()
            });
            links.extend(self.load_links(&matches, limit - links.len())?);
            if cursors.len() < read_limit {
                break;
            }
            if links.len() < limit
                && read_limit == MAX_CANDIDATES
                && self.clicked == Some(true)
                && let Some(ids) = self.find_few_clicked_links()?
            {
                return self.list_with_totals(Some(&ids), limit);
            }
            (after, read_limit) = (
                cursors[read_limit - 1],
                MAX_CURSORS_PER_READ.min(4 * read_limit),
            );
        }
        Ok(links)
    }

    /// Returns the links in scope that a person clicked, unless there are too many.
    fn find_few_clicked_links(&self) -> Result<Option<Vec<LinkId>>> {
        let (mut ids, max_count) = (Vec::new(), 5 * MAX_CANDIDATES);
        for_each_clicked_link(self.store, self.get_scope(), |link, totals| {
            ids.extend((ids.len() < max_count && self.matches_clicked(totals)).then_some(link))
        })?;
        Ok((ids.len() < max_count).then_some(ids))
    }

    /// Returns the best ranked links in scope for which `is_match` is true, in order.
    fn scan_candidates(&self, is_match: impl Fn(LinkId) -> bool) -> Result<Vec<Candidate>> {
        let (mut candidates, mut min_rank) = (Vec::new(), (i64::MIN, 0));
        for_each_clicked_link(self.store, self.get_scope(), |link, totals| {
            let candidate = self.rank_link(link, totals);
            candidates.extend(candidate.filter(|&(rank, _)| rank > min_rank && is_match(link)));
            if candidates.len() == 4 * MAX_CANDIDATES {
                min_rank = candidates
                    .select_nth_unstable_by_key(MAX_CANDIDATES, |&(rank, _)| Reverse(rank))
                    .1
                    .0;
                candidates.truncate(MAX_CANDIDATES);
            }
        })?;
        retain_best(&mut candidates, MAX_CANDIDATES);
        Ok(candidates)
    }

    /// Returns `None` unless the link has a rank, and belongs on this page or a later one.
    #[inline]
    fn rank_link(&self, link: LinkId, totals: ClickTotals) -> Option<Candidate> {
        let rank = self.sort.get_rank(link, totals)?;
        let is_pending = self.after_rank.is_none_or(|after_rank| rank < after_rank);
        (is_pending && self.matches_clicked(totals)).then_some((rank, totals))
    }

    fn matches_clicked(&self, totals: ClickTotals) -> bool {
        (self.clicked).is_none_or(|clicked| clicked == (totals.clicks > totals.bots))
    }

    /// Returns a scope that contains every link of the selection.
    fn get_scope(&self) -> Option<RollupScope<'_>> {
        let LinkQuery { owner, tag, .. } = self.selection;
        (owner.is_some() || tag.is_some()).then_some(RollupScope { owner, tag })
    }

    fn load_candidates(
        &self,
        candidates: &[Candidate],
        limit: usize,
    ) -> Result<Vec<(Link, ClickTotals)>> {
        let links = candidates.iter().map(|&((_, link), totals)| (link, totals));
        self.load_links(&Vec::from_iter(links), limit)
    }

    /// Returns the first `limit` of `candidates` that match the selection, in the same order.
    fn load_links(
        &self,
        mut candidates: &[(LinkId, ClickTotals)],
        limit: usize,
    ) -> Result<Vec<(Link, ClickTotals)>> {
        let (mut links, mut chunk_size) = (Vec::new(), limit);
        while links.len() < limit && !candidates.is_empty() {
            let chunk;
            (chunk, candidates) = candidates.split_at(chunk_size.min(candidates.len()));
            let ids = Vec::from_iter(chunk.iter().map(|&(link, _)| link));
            let matches =
                self.read(|db| db.list_links_among(&self.selection, &ids, ids.len() as i64))?;
            let mut matches = HashMap::from_iter(matches.into_iter().map(|link| (link.id, link)));
            links.extend(
                chunk
                    .iter()
                    .filter_map(|(id, totals)| Some((matches.remove(id)?, *totals))),
            );
            chunk_size = MAX_CANDIDATES.min(4 * chunk_size);
        }
        links.truncate(limit);
        Ok(links)
    }

    /// Lists the newest links of the selection, limited to `ids` if that is set.
    fn list_with_totals(
        &self,
        ids: Option<&[LinkId]>,
        limit: usize,
    ) -> Result<Vec<(Link, ClickTotals)>> {
        self.read(|db| {
            let links = match ids {
                Some(ids) => db.list_links_among(&self.selection, ids, limit as i64)?,
                None => db.list_links(&self.selection, limit as i64)?,
            };
            attach_totals(db, links)
        })
    }

    fn list_cursors(&self, after: PageCursor, limit: usize) -> Result<Vec<PageCursor>> {
        let selection = LinkQuery {
            after,
            ..self.selection
        };
        self.read(|db| db.list_link_cursors(&selection, limit as i64))
    }

    fn load_totals(&self, cursors: &[PageCursor]) -> Result<Vec<(LinkId, ClickTotals)>> {
        let ids = Vec::from_iter(cursors.iter().map(|&(_, link)| link));
        let totals = self.read(|db| get_link_totals(db, &ids))?;
        Ok(ids.into_iter().zip(totals).collect())
    }

    fn read<T>(&self, operation: impl FnMut(&mut DbConnection) -> Result<T>) -> Result<T> {
        self.store.read(QueryTimeout::Background, operation)
    }
}

pub(super) fn attach_totals(
    db: &mut DbConnection,
    links: Vec<Link>,
) -> Result<Vec<(Link, ClickTotals)>> {
    let totals = get_link_totals(db, &Vec::from_iter(links.iter().map(|link| link.id)))?;
    Ok(links.into_iter().zip(totals).collect())
}

fn retain_best(candidates: &mut Vec<Candidate>, limit: usize) {
    candidates.sort_unstable_by_key(|&(rank, _)| Reverse(rank));
    candidates.truncate(limit);
}
