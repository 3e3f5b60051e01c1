//! Reads the aggregated click totals.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::for_each_clicked_link;
use super::timeseries::{RollupScope, decode_or_rebuild_page};
use super::totals_page;
use crate::model::{ClickTotals, LinkId};
use crate::store::{DbConnection, Result, Store};

pub fn sum_link_totals(db: &mut DbConnection, links: &[LinkId]) -> Result<ClickTotals> {
    let mut sum = ClickTotals::default();
    get_link_totals(db, links)?
        .into_iter()
        .for_each(|totals| sum += totals);
    Ok(sum)
}

/// Returns each link's totals, in the order of `links`.
pub fn get_link_totals(db: &mut DbConnection, links: &[LinkId]) -> Result<Vec<ClickTotals>> {
    let mut indices_by_page = HashMap::<i64, Vec<usize>>::default();
    for (index, &link) in links.iter().enumerate() {
        (indices_by_page
            .entry(totals_page::to_page_number(link))
            .or_default())
        .push(index);
    }
    let mut totals = vec![ClickTotals::default(); links.len()];
    for (page_number, bytes) in
        db.get_totals_pages(&Vec::from_iter(indices_by_page.keys().copied()))?
    {
        let page = decode_or_rebuild_page(db, page_number, &bytes)?;
        for &index in &indices_by_page[&page_number] {
            totals[index] = page.get(links[index]);
        }
    }
    Ok(totals)
}

/// Returns the sum over the links in `scope`. The scope of all links includes deleted ones, and
/// excludes those of load tests.
pub fn sum_scope_totals(store: &Store, scope: RollupScope) -> Result<ClickTotals> {
    let mut sum = ClickTotals::default();
    for_each_clicked_link(store, Some(scope), |_, totals| sum += totals)?;
    Ok(sum)
}

/// Returns up to `limit` link ids, most clicked first.
pub fn find_most_clicked(store: &Store, limit: usize) -> Result<Vec<LinkId>> {
    let mut top_links = Vec::new();
    let mut threshold = 0;
    for_each_clicked_link(store, Some(RollupScope::default()), |link, totals| {
        if totals.clicks > threshold {
            top_links.push((Reverse(totals.clicks), link));
        }
        if top_links.len() > limit + limit / 2 {
            threshold = top_links.select_nth_unstable(limit).1.0.0;
            top_links.truncate(limit);
        }
    })?;
    top_links.sort_unstable();
    Ok(top_links
        .into_iter()
        .take(limit)
        .map(|(_, link)| link)
        .collect())
}
