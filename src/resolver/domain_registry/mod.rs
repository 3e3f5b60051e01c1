//! The registered domains, cached in memory on every node. Maps a `Host` header to its code
//! namespace, its redirect map and files, and the targets for its root and for unknown codes.

mod file_loader;
mod map_loader;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};

use self::file_loader::{DomainFiles, LoadedFiles};
pub use self::map_loader::ActiveMap;
use crate::change_log::{LogEvent, Subscriber};
use crate::model::{BaseUrl, Domain, Owner, Target};
use crate::store::{self, Change, QueryTimeout, Store, StoredDomain};

#[derive(Clone, Default)]
pub struct DomainConfig {
    pub domain: Domain,
    pub root_target: Option<Target>,
    pub not_found_target: Option<Target>,
    pub files: Option<Arc<DomainFiles>>,
    pub map: Option<Arc<ActiveMap>>,
    /// Lets a request on a domain with neither skip both with one branch.
    pub has_files_or_map: bool,
    /// Whether the host is an unregistered subdomain of this domain, which shares all but its files.
    pub is_subdomain: bool,
    /// The base URL's path without its final slash, if this is the default domain and it has one.
    pub base_path: Option<Box<str>>,
    /// See [`StoredDomain::owners`].
    pub owners: Option<Arc<BTreeSet<Owner>>>,
}

impl DomainConfig {
    pub fn has_corrupt_map(&self) -> bool {
        self.map.as_ref().is_some_and(|map| map.is_corrupt)
    }
}

#[derive(Default)]
pub struct DomainTable {
    by_host: HashMap<Box<[u8]>, DomainConfig>,
    /// For the unregistered subdomains of each host whose map has rules for them.
    by_parent_host: HashMap<Box<[u8]>, DomainConfig>,
    /// Used for every other unregistered host.
    default: DomainConfig,
    /// The base URL's host, which no parent's map applies to.
    base_host: Box<[u8]>,
}

impl DomainTable {
    /// `host` is in lower case, without a port or a final dot.
    pub fn find_registered(&self, host: &str) -> Option<&DomainConfig> {
        self.by_host.get(host.as_bytes())
    }

    pub fn find_by_domain(&self, domain: &Domain) -> Option<&DomainConfig> {
        (domain.host()).map_or(Some(&self.default), |host| self.find_registered(host))
    }

    /// Like [`Self::find_registered`], but also for an unregistered host.
    #[inline]
    pub fn find_by_hostname(&self, host: &[u8]) -> &DomainConfig {
        let find_parent = || {
            if self.by_parent_host.is_empty() || *host == *self.base_host {
                return None;
            }
            memchr::memchr_iter(b'.', host)
                .find_map(|dot_index| self.by_parent_host.get(&host[dot_index + 1..]))
        };
        (self.by_host.get(host).or_else(find_parent)).unwrap_or(&self.default)
    }

    fn from_state(state: &RegistryState) -> Self {
        let mut table = Self {
            base_host: state.base_host.as_bytes().into(),
            default: DomainConfig {
                base_path: state.base_path.clone(),
                ..DomainConfig::default()
            },
            ..Self::default()
        };
        for stored in &state.domains {
            let files = state.files.by_host.get(&stored.host).cloned();
            let map = state.maps.get(&stored.host).cloned();
            let domain_config = DomainConfig {
                domain: Domain::new_unchecked(if stored.is_default { "" } else { &stored.host }),
                root_target: stored.root.clone(),
                not_found_target: stored.not_found.clone(),
                has_files_or_map: files.is_some() || map.is_some(),
                files,
                map,
                is_subdomain: false,
                owners: stored.owners.clone(),
                base_path: state.base_path.clone().filter(|_| stored.is_default),
            };
            if stored.is_default {
                table.default = domain_config.clone();
            }
            (table.by_host).insert(stored.host.as_bytes().into(), domain_config);
        }
        for (host, map) in &state.maps {
            if map.may_match_subdomains() {
                let domain_config = DomainConfig {
                    files: None,
                    is_subdomain: true,
                    ..table.by_host[host.as_bytes()].clone()
                };
                (table.by_parent_host).insert(host.as_bytes().into(), domain_config);
            }
        }
        table
    }
}

pub struct DomainRegistry {
    store: Arc<Store>,
    /// False in a command, which loads no files, and a map only on demand.
    serves_maps: bool,
    state: Mutex<RegistryState>,
    /// Held while a map is loaded, so that each is loaded once.
    load_lock: Mutex<()>,
    table: RwLock<Arc<DomainTable>>,
    /// Lets an event loop check that its snapshot is current without writing to shared memory.
    version: AtomicU64,
}

/// What a [`DomainTable`] is built from.
#[derive(Default)]
struct RegistryState {
    domains: Vec<StoredDomain>,
    base_host: String,
    base_path: Option<Box<str>>,
    files: Arc<LoadedFiles>,
    active_map_ids: HashMap<String, i64>,
    /// The latest loaded version for each host, which may no longer be the active one.
    maps: HashMap<String, Arc<ActiveMap>>,
    /// Replaced versions, until no event loop uses them.
    retired_maps: Vec<Arc<ActiveMap>>,
    /// See [`DomainRegistry::offer_map`].
    offered_maps: Vec<Weak<ActiveMap>>,
    has_loaded_maps: bool,
}

impl DomainRegistry {
    pub fn new(store: Arc<Store>, serves_maps: bool) -> Self {
        let (state, load_lock, table, version) = Default::default();
        Self {
            store,
            serves_maps,
            state,
            load_lock,
            table,
            version,
        }
    }

    pub fn get_table(&self) -> Arc<DomainTable> {
        Arc::clone(&self.table.read())
    }

    pub fn list_domains(&self) -> Vec<StoredDomain> {
        self.state.lock().domains.clone()
    }

    fn publish_table(&self, state: &RegistryState) {
        *self.table.write() = Arc::new(DomainTable::from_state(state));
        self.version.fetch_add(1, Ordering::Release);
    }

    fn reload_domains(&self) -> store::Result<()> {
        let (domains, installation) = self.store.read(QueryTimeout::Interactive, |db| {
            Ok((db.list_domains()?, db.get_installation()?))
        })?;
        let base_url = (installation.base_url).and_then(|url| url.parse::<BaseUrl>().ok());
        let mut files = Arc::clone(&self.state.lock().files);
        if self.serves_maps {
            files = Arc::new(files.load_current(&self.store)?);
        }
        let state = &mut *self.state.lock();
        state.files = files;
        state.base_path = (base_url.as_ref())
            .map(|url| url.path().trim_end_matches('/'))
            .filter(|path| !path.is_empty())
            .map(Box::from);
        state.base_host = base_url
            .map(|url| url.host().to_owned())
            .unwrap_or_default();
        state.active_map_ids = (domains.iter())
            .filter_map(|domain| Some((domain.host.clone(), domain.map_id?)))
            .collect();
        state.domains = domains;
        state.install_offered_maps();
        let removed_maps =
            (state.maps).extract_if(|host, _| !state.active_map_ids.contains_key(host));
        state.retired_maps.extend(removed_maps.map(|(_, map)| map));
        self.publish_table(state);
        Ok(())
    }
}

impl Subscriber for DomainRegistry {
    fn handle_event(&self, event: LogEvent) -> store::Result<()> {
        if !event.affects_table(Change::Domains) {
            return Ok(());
        }
        self.reload_domains()?;
        // A node responds with 503 until it has read the log once, so no rule gets a false 404.
        if self.serves_maps && !self.state.lock().has_loaded_maps {
            self.load_active_maps()?;
            self.state.lock().has_loaded_maps = true;
        }
        Ok(())
    }
}

/// One event loop's snapshot of the registry, refreshed when the version changes.
pub struct DomainSnapshot {
    registry: Arc<DomainRegistry>,
    version: u64,
    table: Arc<DomainTable>,
    host_buffer: Vec<u8>,
}

impl DomainSnapshot {
    pub fn new(registry: Arc<DomainRegistry>) -> Self {
        Self {
            registry,
            version: 0,
            table: Arc::default(),
            host_buffer: Vec::with_capacity(256),
        }
    }

    /// Returns the domain configuration for a request's `Host` header.
    #[inline]
    pub fn find_by_host(&mut self, host: Option<&[u8]>) -> &DomainConfig {
        self.refresh_table();
        let Some(host) = host.filter(|_| !self.table.by_host.is_empty()) else {
            return &self.table.default;
        };
        self.table
            .find_by_hostname(normalize_hostname(host, &mut self.host_buffer))
    }

    /// Call this periodically too, so that an idle loop does not keep a replaced map in memory.
    #[inline]
    pub fn refresh_table(&mut self) {
        let version = self.registry.version.load(Ordering::Acquire);
        if version != self.version {
            (self.version, self.table) = (version, self.registry.get_table());
        }
    }

    /// Returns the map of the host that was last passed to [`Self::find_by_host`], as a guess of
    /// what the next requests need.
    #[inline]
    pub fn get_recent_map(&self) -> Option<&ActiveMap> {
        self.table
            .find_by_hostname(&self.host_buffer)
            .map
            .as_deref()
    }
}

/// Returns a `Host` header's value in lower case, without a port or a final dot.
#[inline]
pub fn normalize_hostname<'a>(host: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    let port_digit_count = host
        .iter()
        .rev()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    let hostname = host[..host.len() - port_digit_count]
        .strip_suffix(b":")
        .unwrap_or(host);
    buffer.clear();
    buffer.extend(
        hostname
            .strip_suffix(b".")
            .unwrap_or(hostname)
            .iter()
            .map(u8::to_ascii_lowercase),
    );
    buffer
}
