//! Reads links and their flags from the database, bypassing the caches.

use foldhash::HashMap;

use crate::auth::Principal;
use crate::model::{Code, Flag, FlagKind, Link, LinkId, LinkKey, Role};
use crate::service::{Error, LinkService, Result, require_visible};
use crate::store::QueryTimeout;

impl LinkService {
    /// Builds the key for `domain` and `code`. An invalid code yields `NotFound`.
    pub fn parse_link_key(&self, domain: Option<&str>, code: &str) -> Result<LinkKey> {
        let domain = self.targets.resolve_domain(domain);
        let domain = domain.map_err(|_| Error::ResourceNotFound("domain"))?;
        Ok(LinkKey::new_exact(
            &domain,
            &Code::parse(code).map_err(|_| Error::NotFound)?,
        ))
    }

    pub fn get_link(&self, principal: &Principal, key: &LinkKey) -> Result<Link> {
        require_visible(principal, self.find_link_or_tombstone(key)?)
    }

    /// Returns the id under which the flags at `key` are stored. For an administrator, the link may
    /// be deleted, since its reports remain.
    pub fn get_flagged_id(&self, principal: &Principal, key: &LinkKey) -> Result<LinkId> {
        match self.find_link_or_tombstone(key)? {
            Some(link) if principal.role == Role::Admin => Ok(link.id),
            link => Ok(require_visible(principal, link)?.id),
        }
    }

    fn find_link_or_tombstone(&self, key: &LinkKey) -> Result<Option<Link>> {
        let mut links = self.store.read(QueryTimeout::Interactive, |db| {
            db.get_links_by_keys(std::slice::from_ref(key))
        })?;
        Ok(links.pop())
    }

    /// Returns the flags of the links in `ids`, which `principal` must be able to see. Only admins
    /// get reports.
    pub fn get_flags(
        &self,
        principal: &Principal,
        ids: &[LinkId],
    ) -> Result<HashMap<LinkId, Vec<Flag>>> {
        let mut flags = self
            .store
            .read(QueryTimeout::Interactive, |db| db.get_flags(ids))?;
        for flags in flags.values_mut().filter(|_| principal.role != Role::Admin) {
            flags.retain(|flag| flag.kind != FlagKind::Reported);
        }
        Ok(flags)
    }

    pub(in crate::service) fn load_links_by_keys(
        &self,
        keys: &[LinkKey],
    ) -> Result<HashMap<LinkKey, Link>> {
        if keys.is_empty() {
            return Ok(HashMap::default());
        }
        // The transaction exists only so that the query planner can be told to use the index.
        let links = self.store.read_snapshot(QueryTimeout::Background, |db| {
            db.prefer_indexes()?;
            db.get_links_by_keys(keys)
        })?;
        let to_entries = |link: Link| Vec::from_iter(link.keys().map(|key| (key, link.clone())));
        Ok(links.into_iter().flat_map(to_entries).collect())
    }
}
