//! Scans the totals of all clicked links of an owner or a tag, without reading the links table.
//!
//! A totals page lists each link's rollups. The links whose reassignment is still queued are
//! checked against their rows instead, so a scan reflects every committed edit.

use foldhash::HashMap;

use super::timeseries::{RollupScope, load_rollup_sets, rebuild_page};
use super::totals_page;
use crate::model::{ClickTotals, LinkId};
use crate::store::{DbConnection, QueryTimeout, Result, Store};

const PAGES_PER_READ: i64 = 2_000;
const LINKS_PER_READ: usize = 10_000;

/// Calls `callback` once for each link in `scope` that has clicks, in id order. Without a scope,
/// and in the scope of the whole installation, that includes deleted links.
pub fn for_each_clicked_link(
    store: &Store,
    scope: Option<RollupScope>,
    mut callback: impl FnMut(LinkId, ClickTotals),
) -> Result<()> {
    let rollup_id = scope.map(RollupScope::rollup_id);
    let has_filter = scope.is_some_and(|scope| scope.owner.is_some() || scope.tag.is_some());
    let overrides = match rollup_id.filter(|_| has_filter) {
        Some(rollup_id) => store.read(QueryTimeout::Background, |db| {
            check_queued_links(db, rollup_id)
        })?,
        None => HashMap::default(),
    };
    let (mut after_page, mut entries) = (-1, Vec::new());
    loop {
        let pages = store.read(QueryTimeout::Background, |db| {
            db.list_totals_pages_after(after_page, PAGES_PER_READ)
        })?;
        for &(page_number, ref bytes) in &pages {
            if totals_page::scan_page(bytes, page_number, rollup_id, &mut entries).is_err() {
                let page =
                    store.read(QueryTimeout::Background, |db| rebuild_page(db, page_number))?;
                totals_page::scan_page(&page.encode(), page_number, rollup_id, &mut entries)?;
            }
            for &(link, totals, is_in_rollup) in &entries {
                if overrides.get(&link).copied().unwrap_or(is_in_rollup) {
                    callback(link, totals);
                }
            }
        }
        match pages.last() {
            Some(&(last_page, _)) if pages.len() as i64 == PAGES_PER_READ => after_page = last_page,
            _ => return Ok(()),
        }
    }
}

/// Returns whether each link with a queued reassignment now belongs to `rollup_id`.
fn check_queued_links(db: &mut DbConnection, rollup_id: i64) -> Result<HashMap<LinkId, bool>> {
    let mut overrides = HashMap::default();
    for links in db.list_queued_reassignments()?.chunks(LINKS_PER_READ) {
        for (&link, rollup_set) in links.iter().zip(load_rollup_sets(db, links)?) {
            overrides.insert(link, rollup_set.contains(&rollup_id));
        }
    }
    Ok(overrides)
}
