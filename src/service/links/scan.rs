//! Scans every link that a principal can see, with its totals, in pages of bounded size.
//!
//! Each page is read in its own snapshot. A link that exists throughout a scan is returned exactly
//! once.

use std::sync::Arc;

use crate::auth::Principal;
use crate::clicks;
use crate::model::{ClickTotals, Link, LinkId, Millis, Owner, Tags};
use crate::service::{Error, LinkService, Result, scope_to_owner};
use crate::store::{self, DbConnection, QueryTimeout, Store};

const MAX_PAGE_LINKS: usize = 5_000;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// The creation time and id of the last link returned.
type ScanCursor = (Millis, LinkId);

/// Yields at least one page. Any page may be empty.
pub struct LinkScan {
    store: Arc<Store>,
    owner: Option<Owner>,
    tag: Option<String>,
    /// `None` at the end.
    cursor: Option<ScanCursor>,
    limit: usize,
}

impl LinkService {
    pub fn scan_links(
        &self,
        principal: &Principal,
        owner: Option<&Owner>,
        tag: Option<&str>,
    ) -> Result<LinkScan> {
        scope_to_owner(principal, owner)?;
        let tag = tag.map(Tags::parse_tag).transpose();
        Ok(LinkScan {
            store: Arc::clone(&self.store),
            owner: owner.or(principal.owner_scope()).cloned(),
            tag: tag.map_err(|error| Error::invalid_field("tag", error))?,
            cursor: Some((Millis::MIN, -1)),
            limit: MAX_PAGE_LINKS,
        })
    }
}

impl LinkScan {
    fn read_page(
        &self,
        db: &mut DbConnection,
        cursor: ScanCursor,
    ) -> store::Result<(Vec<Link>, Vec<ClickTotals>)> {
        let (owner, tag) = (self.owner.as_ref(), self.tag.as_deref());
        let links = db.list_links_after(cursor, (owner, tag), self.limit as i64, MAX_PAGE_BYTES)?;
        let ids: Vec<_> = links.iter().map(|link| link.id).collect();
        Ok((links, clicks::get_link_totals(db, &ids)?))
    }
}

impl Iterator for LinkScan {
    /// Links, and the totals of each.
    type Item = Result<(Vec<Link>, Vec<ClickTotals>)>;

    fn next(&mut self) -> Option<Self::Item> {
        let cursor = self.cursor.take()?;
        let page = self
            .store
            .read_snapshot(QueryTimeout::Background, |db| self.read_page(db, cursor));
        Some(page.map_err(Error::from).inspect(|(links, _)| {
            self.cursor = links.last().map(|link| (link.created_at, link.id));
            // If links are large, most rows of a full page would be read and then discarded.
            self.limit = (2 * links.len()).clamp(1, MAX_PAGE_LINKS);
        }))
    }
}
