//! Loads and compiles each domain's active redirect map.
//!
//! A large map takes a second to load, so a running node does it on a thread of its own, and serves
//! the previous version meanwhile.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{DomainRegistry, RegistryState};
use crate::model::Domain;
use crate::redirect_map::{RedirectMap, RuleList};
use crate::runtime::{self, threads};
use crate::store::{self, QueryTimeout};

const LOAD_CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// A compiled version of a domain's map.
pub struct ActiveMap {
    pub id: i64,
    pub host: String,
    pub rules: RedirectMap,
    /// If true, `rules` is empty, and a path that no link matches gets 503 instead of 404.
    pub is_corrupt: bool,
}

impl ActiveMap {
    pub fn new(id: i64, host: &str, rules: RedirectMap) -> Self {
        let host = host.to_owned();
        Self {
            id,
            host,
            rules,
            is_corrupt: false,
        }
    }

    pub fn may_match_subdomains(&self) -> bool {
        self.is_corrupt || self.rules.has_subdomain_rules()
    }
}

impl DomainRegistry {
    /// Whether `host` has a redirect map.
    pub fn has_map(&self, host: &str) -> bool {
        self.state.lock().active_map_ids.contains_key(host)
    }

    /// Whether `host` or one of its parent domains has a redirect map.
    pub fn may_have_map(&self, host: &str) -> bool {
        let map_ids = &self.state.lock().active_map_ids;
        let mut suffixes = std::iter::successors(Some(host), |host| Some(host.split_once('.')?.1));
        !map_ids.is_empty() && suffixes.any(|suffix| map_ids.contains_key(suffix))
    }

    /// Returns the version that this node serves, without waiting for a newer one to load. In a
    /// command, this is [`Self::get_map`].
    pub fn get_served_map(&self, host: &str) -> store::Result<Option<Arc<ActiveMap>>> {
        match self.serves_maps {
            true => Ok(self.state.lock().maps.get(host).cloned()),
            false => self.get_map(host),
        }
    }

    /// Like [`Self::get_served_map`], for the host whose code namespace is `domain`.
    pub fn get_served_map_by_domain(
        &self,
        domain: &Domain,
    ) -> store::Result<Option<Arc<ActiveMap>>> {
        if let Some(host) = domain.host() {
            return self.get_served_map(host);
        }
        let default_host = (self.state.lock().domains.iter())
            .find(|domain| domain.is_default && domain.map_id.is_some())
            .map(|domain| domain.host.clone());
        default_host.map_or(Ok(None), |host| self.get_served_map(&host))
    }

    /// In a command, loads every map, so that [`Self::get_served_map`] does not stall a transaction.
    pub fn preload_maps(&self) -> store::Result<()> {
        if self.serves_maps {
            Ok(())
        } else {
            self.load_active_maps()
        }
    }

    /// Returns the map that is active on `host` as of the applied change log position. Blocks while
    /// it is loaded, if it is not in memory yet.
    pub fn get_map(&self, host: &str) -> store::Result<Option<Arc<ActiveMap>>> {
        let mut load_guard = None;
        loop {
            let state = self.state.lock();
            let Some(&id) = state.active_map_ids.get(host) else {
                return Ok(None);
            };
            if let Some(map) = state.maps.get(host).filter(|map| map.id == id) {
                return Ok(Some(Arc::clone(map)));
            }
            drop(state);
            match load_guard {
                // Another thread may be loading this map, so check again afterwards.
                None => load_guard = Some(self.load_lock.lock()),
                Some(_) => self.install_map(self.load_map(host, id)?),
            }
        }
    }

    /// Lets the registry serve `map` as soon as its version becomes active, instead of loading and
    /// compiling it again. The offer lapses when the caller drops `map`.
    pub fn offer_map(&self, map: &Arc<ActiveMap>) {
        let offered_maps = &mut self.state.lock().offered_maps;
        offered_maps.retain(|map| map.strong_count() > 0);
        offered_maps.push(Arc::downgrade(map));
    }

    fn install_map(&self, map: ActiveMap) {
        let mut state = self.state.lock();
        state.replace_map_if_active(Arc::new(map));
        self.publish_table(&state);
    }

    /// Spawns the thread that loads each new version.
    pub fn spawn_map_loader(self: &Arc<Self>) {
        let (registry, mut was_failing) = (Arc::clone(self), false);
        runtime::spawn_periodic(threads::MAP_LOADER, LOAD_CHECK_INTERVAL, move || {
            let result = registry.load_active_maps();
            if let (Err(error), false) = (&result, was_failing) {
                tracing::warn!("cannot load a redirect map: {error}");
            }
            was_failing = result.is_err();
            // Freed here, without the lock, because freeing a large map would stall an event loop.
            let unused_maps = registry.state.lock().take_unused_maps();
            drop(unused_maps);
        });
    }

    /// Tries every map, and returns the first error.
    pub(super) fn load_active_maps(&self) -> store::Result<()> {
        let hosts = self.state.lock().list_outdated_hosts();
        let results = Vec::from_iter(hosts.iter().map(|host| self.get_map(host).map(drop)));
        results.into_iter().collect()
    }

    fn load_map(&self, host: &str, id: i64) -> store::Result<ActiveMap> {
        let mut bytes = (self
            .store
            .read(QueryTimeout::Maintenance, |db| db.read_map_rules(id))?)
        .ok_or_else(|| store::Error::Unavailable(format!("the map of {host} was replaced")))?;
        bytes.shrink_to_fit();
        let rules = (RuleList::from_bytes(bytes).map_err(|error| error.to_string()))
            .and_then(|rules| RedirectMap::compile(rules).map_err(|error| error.to_string()));
        // An error would keep a starting node from serving any link, and `apply` from replacing the map.
        let is_corrupt = rules.is_err();
        let rules = rules.unwrap_or_else(|error| {
            tracing::error!("the map of {host} is corrupt, so its paths get 503 until it is applied again: {error}");
            RedirectMap::compile(RuleList::new()).expect("an empty list is within all limits")
        });
        Ok(ActiveMap {
            is_corrupt,
            ..ActiveMap::new(id, host, rules)
        })
    }
}

impl RegistryState {
    pub(super) fn install_offered_maps(&mut self) {
        for map in Vec::from_iter(self.offered_maps.iter().filter_map(Weak::upgrade)) {
            self.replace_map_if_active(map);
        }
    }

    fn replace_map_if_active(&mut self, map: Arc<ActiveMap>) {
        let is_installed = (self.maps.get(&map.host)).is_some_and(|other| Arc::ptr_eq(other, &map));
        if !is_installed && self.active_map_ids.get(&map.host) == Some(&map.id) {
            let previous_map = self.maps.insert(map.host.clone(), map);
            self.retired_maps.extend(previous_map);
        }
    }

    fn list_outdated_hosts(&self) -> Vec<String> {
        (self.active_map_ids.iter())
            .filter(|&(host, &id)| self.maps.get(host).is_none_or(|map| map.id != id))
            .map(|(host, _)| host.clone())
            .collect()
    }

    fn take_unused_maps(&mut self) -> Vec<Arc<ActiveMap>> {
        Vec::from_iter(
            self.retired_maps
                .extract_if(.., |map| Arc::strong_count(map) == 1),
        )
    }
}
