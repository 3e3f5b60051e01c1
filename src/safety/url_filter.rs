//! Checks targets against this process's lists and the cluster-wide blocked domains.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashSet;
use parking_lot::RwLock;

use super::blocklist::FilterList;
use super::{CanonicalUrl, FilterLists};
use crate::change_log::{LogEvent, Subscriber};
use crate::model::{Block, BlockSource, Millis, TargetError};
use crate::store::{self, Change, QueryTimeout, Store};

pub struct UrlFilter {
    store: Arc<Store>,
    lists: Arc<FilterLists>,
    blocked_domains: RwLock<HashSet<String>>,
    change_count: AtomicU64,
}

impl UrlFilter {
    pub fn new(store: Arc<Store>, lists: Arc<FilterLists>) -> Self {
        Self {
            store,
            lists,
            blocked_domains: RwLock::default(),
            change_count: AtomicU64::new(0),
        }
    }

    /// Checks whether `url` is permitted as the target of a new link.
    pub fn check_target(&self, url: &str) -> Result<(), TargetError> {
        if let Some(block) = self.find_block(url) {
            return Err(TargetError::Blocked(block.reason));
        }
        let allowlists = &self.lists.allowlists;
        let is_allowed = |url: CanonicalUrl| allowlists.iter().any(|list| list.matches_url(&url));
        // Any other scheme was explicitly allowed by the operator, and has no meaningful domain.
        let is_http = url.starts_with("http://") || url.starts_with("https://");
        let is_allowlisted = || {
            CanonicalUrl::parse(url).is_some() && CanonicalUrl::parse_variants(url).all(is_allowed)
        };
        match allowlists.is_empty() || !is_http || is_allowlisted() {
            true => Ok(()),
            false => Err(TargetError::NotAllowed),
        }
    }

    pub fn find_block(&self, url: &str) -> Option<Block> {
        if self.has_no_block_rules() {
            return None;
        }
        CanonicalUrl::parse_variants(url).find_map(|url| self.find_block_for_variant(&url))
    }

    /// Without block rules this takes no lock and does not allocate.
    #[inline]
    pub fn is_blocked(&self, location: &[u8]) -> bool {
        !self.has_no_block_rules()
            && str::from_utf8(location).is_ok_and(|url| self.find_block(url).is_some())
    }

    /// Checks a `location` that includes a forwarded path or query, which no sweep has checked.
    /// Without blocklists this takes no lock and does not allocate.
    #[inline]
    pub fn is_blocklisted(&self, location: &[u8]) -> bool {
        let blocklists = &self.lists.blocklists;
        let is_listed = |url: CanonicalUrl| blocklists.iter().any(|list| list.matches_url(&url));
        !blocklists.is_empty()
            && str::from_utf8(location)
                .is_ok_and(|url| CanonicalUrl::parse_variants(url).any(is_listed))
    }

    fn find_block_for_variant(&self, url: &CanonicalUrl) -> Option<Block> {
        let build_block = |reason, blocker| Block {
            reason,
            by: blocker,
            hop: None,
        };
        let blocked_domains = self.blocked_domains.read();
        if let Some(domain) = url
            .domain_suffixes()
            .find(|&domain| blocked_domains.contains(domain))
        {
            return Some(build_block(
                format!("{domain} is a blocked domain"),
                BlockSource::Domains,
            ));
        }
        let list = self
            .lists
            .blocklists
            .iter()
            .find(|list| list.matches_url(url))?;
        let reason = format!(
            "this address on {} is listed in {}",
            url.host(),
            list.file_name()
        );
        let (path, changed_at) = (list.path.clone(), list.changed_at());
        Some(build_block(
            reason,
            BlockSource::List {
                path,
                changed: changed_at,
            },
        ))
    }

    /// The block for a target that redirects to `hop`.
    pub fn find_redirect_block(&self, hop: &str) -> Option<Block> {
        self.find_block(hop).map(|block| Block {
            reason: format!("it redirects, and {}", block.reason),
            hop: Some(hop.to_owned()),
            ..block
        })
    }

    /// Returns the block that a stored link with the targets `urls` should have, given its
    /// `current_block`.
    pub fn reevaluate_block<'a>(
        &self,
        mut urls: impl Iterator<Item = &'a str>,
        current_block: Option<&Block>,
    ) -> Option<Block> {
        let new_block = urls.find_map(|url| self.find_block(url));
        let Some(current_block) = current_block else {
            return new_block;
        };
        if !self.can_unblock(current_block) {
            return Some(current_block.clone());
        }
        let new_block =
            new_block.or_else(|| self.find_redirect_block(current_block.hop.as_deref()?))?;
        // Keep the current block if only the list's version changed, to avoid rewriting every
        // blocked link.
        Some(if new_block.reason == current_block.reason {
            current_block.clone()
        } else {
            new_block
        })
    }

    /// A block from a list can be removed only by a node that has the same or a newer version of
    /// that list.
    fn can_unblock(&self, block: &Block) -> bool {
        match &block.by {
            BlockSource::Admin => false,
            BlockSource::Domains => true,
            BlockSource::List {
                path,
                changed: changed_at,
            } => (self.lists.blocklists.iter()).any(|list| {
                list.path == *path && list.changed_at() >= *changed_at && !list.is_file_empty()
            }),
        }
    }

    pub fn has_no_block_rules(&self) -> bool {
        self.lists.blocklists.is_empty() && self.blocked_domains.read().is_empty()
    }

    /// The paths of the blocklists, sorted.
    pub fn get_blocklist_paths(&self) -> Vec<&str> {
        let mut paths: Vec<_> = self
            .lists
            .blocklists
            .iter()
            .map(|list| &*list.path)
            .collect();
        paths.sort_unstable();
        paths
    }

    /// Returns the latest change time of any blocklist.
    pub fn get_blocklists_changed_at(&self) -> Millis {
        let change_times = self.lists.blocklists.iter().map(FilterList::changed_at);
        change_times.max().unwrap_or(0)
    }

    /// Increases whenever the blocked domains may have changed, or a sweep was requested.
    pub fn change_count(&self) -> u64 {
        self.change_count.load(Ordering::Acquire)
    }
}

impl Subscriber for UrlFilter {
    fn handle_event(&self, event: LogEvent) -> store::Result<()> {
        if event.affects_table(Change::Blocks) {
            let stored_domains = self
                .store
                .read(QueryTimeout::Interactive, |db| db.list_blocked_domains())?;
            let hosts = stored_domains
                .into_iter()
                .map(|domain| domain.host)
                .collect();
            *self.blocked_domains.write() = hosts;
            self.change_count.fetch_add(1, Ordering::Release);
        }
        Ok(())
    }
}
