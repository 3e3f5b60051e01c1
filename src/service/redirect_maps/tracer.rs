//! Follows a URL through this installation's maps and links, in the order in which a node serves it.

use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::HashMap;
use url::Url;

use crate::model::{
    BaseUrl, Domain, KeyCandidates, Link, LinkKey, LinkState, Target, is_reserved_path,
};
use crate::redirect_map::{MapRequest, MatchBuffers, RuleMatch};
use crate::resolver::domain_registry::ActiveMap;
use crate::service::Result;
use crate::store::{self, FileMetadata, QueryTimeout, Store, StoredDomain};

/// Browsers stop after this many redirects, so a longer chain is equivalent to a loop.
const MAX_HOPS: usize = 20;

pub type LinksByKey = HashMap<LinkKey, Link>;
type MapLoader<'a> = &'a dyn Fn(&str) -> store::Result<Option<Arc<ActiveMap>>>;

pub struct Tracer<'a> {
    base_url: &'a BaseUrl,
    domains: HashMap<&'a str, &'a StoredDomain>,
    load_map: MapLoader<'a>,
    /// Take precedence over the links in `store`.
    pub links: LinksByKey,
    /// With `None`, only `links` exist.
    pub store: Option<&'a Store>,
    /// The files of all domains, which precede rules and links.
    pub files: Vec<FileMetadata>,
    buffers: MatchBuffers,
    candidates: KeyCandidates,
}

pub struct Hop {
    pub url: Url,
    pub responder: Responder,
    /// May be relative to `url`. `None` unless the response is a redirect.
    pub location: Option<String>,
}

pub enum Responder {
    Rule {
        map: Arc<ActiveMap>,
        rule_index: usize,
        status: u16,
    },
    Link(Box<Link>),
    /// The domain's `rootUrl` or `notFoundUrl`.
    DomainTarget,
    File,
    /// The domain's stored map is corrupt.
    Unavailable,
    NotFound,
}

/// What serves the requests for a host.
pub struct Site<'a> {
    stored_domain: Option<&'a StoredDomain>,
    pub map: Option<Arc<ActiveMap>>,
    is_subdomain: bool,
}

impl<'a> Tracer<'a> {
    pub fn new(
        base_url: &'a BaseUrl,
        domains: &'a [StoredDomain],
        load_map: MapLoader<'a>,
    ) -> Self {
        Self {
            base_url,
            domains: domains
                .iter()
                .map(|domain| (&*domain.host, domain))
                .collect(),
            load_map,
            links: LinksByKey::default(),
            store: None,
            files: Vec::new(),
            buffers: MatchBuffers::default(),
            candidates: KeyCandidates::default(),
        }
    }

    /// Returns the requests that this installation serves, starting at `url`, and whether they form
    /// a loop.
    pub fn trace_url(&mut self, url: Url) -> Result<(Vec<Hop>, bool)> {
        let (mut hops, mut next_url) = (Vec::<Hop>::new(), Some(url));
        while let Some(mut url) = next_url {
            url.set_fragment(None);
            if hops.len() > MAX_HOPS || hops.iter().any(|hop| hop.url == url) {
                return Ok((hops, true));
            }
            let Some(hop) = self.resolve_url(url)? else {
                break;
            };
            next_url = (hop.location.as_ref()).and_then(|location| hop.url.join(location).ok());
            hops.push(hop);
        }
        Ok((hops, false))
    }

    /// Returns `None` if this installation does not serve `url`.
    pub fn find_site(&self, url: &Url) -> Result<Option<Site<'a>>> {
        let host = url.host_str().unwrap_or_default().trim_end_matches('.');
        let is_own_port = url
            .port()
            .is_none_or(|port| Some(port) == self.base_url.port());
        if !matches!(url.scheme(), "http" | "https") || !is_own_port {
            return Ok(None);
        }
        let default_domain = || {
            self.domains
                .values()
                .copied()
                .find(|domain| domain.is_default)
        };
        let stored_domain = self.domains.get(host).copied();
        if stored_domain.is_some() || host == self.base_url.host() {
            let stored_domain = stored_domain.or_else(default_domain);
            let map = stored_domain
                .map(|domain| (self.load_map)(&domain.host))
                .transpose()?
                .flatten();
            return Ok(Some(Site {
                stored_domain,
                map,
                is_subdomain: false,
            }));
        }
        for parent_host in host.match_indices('.').map(|(index, _)| &host[index + 1..]) {
            if self.domains.contains_key(parent_host)
                && let Some(map) = (self.load_map)(parent_host)?
                && map.may_match_subdomains()
            {
                return Ok(Some(Site {
                    stored_domain: self.domains.get(parent_host).copied(),
                    map: Some(map),
                    is_subdomain: true,
                }));
            }
        }
        Ok(None)
    }

    fn resolve_url(&mut self, url: Url) -> Result<Option<Hop>> {
        let Some(site) = self.find_site(&url)? else {
            return Ok(None);
        };
        let host = url.host_str().unwrap_or_default().trim_end_matches('.');
        // A proxy strips the base URL's path.
        let path = match self.base_url.get_relative_path(&url, |_| false) {
            Some(path) => &url.path()[url.path().len() - path.len() - 1..],
            None => url.path(),
        };
        let request = MapRequest {
            host: host.as_bytes(),
            is_subdomain: site.is_subdomain,
            path: path.as_bytes(),
            query: url.query().unwrap_or_default().as_bytes(),
        };
        let to_response = |map: &Arc<ActiveMap>, rule_match: Option<RuleMatch>| {
            let RuleMatch {
                rule_index,
                status,
                location,
                ..
            } = rule_match?;
            let location = (status < 400).then(|| String::from_utf8_lossy(location).into_owned());
            Some((
                Responder::Rule {
                    map: Arc::clone(map),
                    rule_index,
                    status,
                },
                location,
            ))
        };
        let is_file = !site.is_subdomain
            && site.stored_domain.is_some_and(|domain| {
                (self.files.iter()).any(|file| file.host == domain.host && file.path == path[1..])
            });
        let (responder, location) = if is_file {
            (Responder::File, None)
        } else if let Some(map) = &site.map
            && let Some(response) =
                to_response(map, map.rules.find_exact(&mut self.buffers, request))
        {
            response
        } else if let Some((link, location)) = self.find_link(site.stored_domain, &path[1..])? {
            (Responder::Link(link.into()), Some(location))
        } else if let Some(map) = &site.map
            && let Some(response) =
                to_response(map, map.rules.find_pattern(&mut self.buffers, request))
        {
            response
        } else if site.map.as_ref().is_some_and(|map| map.is_corrupt) {
            (Responder::Unavailable, None)
        } else if is_reserved_path(&path[1..]) {
            (Responder::NotFound, None)
        } else {
            let target = (site.stored_domain).and_then(|domain| {
                if path == "/" {
                    &domain.root
                } else {
                    &domain.not_found
                }
                .as_ref()
            });
            match target.map(Target::as_str) {
                Some(target) => (Responder::DomainTarget, Some(target.to_owned())),
                None => (Responder::NotFound, None),
            }
        };
        Ok(Some(Hop {
            url,
            responder,
            location,
        }))
    }

    /// Returns the link for `path`, with its default target and any forwarded path. A link that is
    /// disabled or expired is included, since it can be activated without another check for loops.
    fn find_link(
        &mut self,
        stored_domain: Option<&StoredDomain>,
        path: &str,
    ) -> Result<Option<(Link, String)>> {
        if self.links.is_empty() && self.store.is_none() {
            return Ok(None);
        }
        let domain = stored_domain.map(get_namespace).unwrap_or_default();
        let (mut keys, mut path_suffixes) = (Vec::new(), Vec::new());
        _ = self
            .candidates
            .for_each_candidate::<()>(&domain, path, |candidate| {
                keys.push(LinkKey::new_unchecked(candidate.key));
                path_suffixes.push(candidate.path_suffix);
                ControlFlow::Continue(())
            });
        let stored_links = match self.store {
            Some(store) if !keys.is_empty() => {
                store.read(QueryTimeout::Interactive, |db| db.get_links_by_keys(&keys))?
            }
            _ => Vec::new(),
        };
        Ok(keys
            .iter()
            .zip(path_suffixes)
            .find_map(|(key, path_suffix)| {
                let find_stored_link = || {
                    stored_links
                        .iter()
                        .find(|link| link.keys().any(|other| other == *key))
                };
                let link = (self.links.get(key).or_else(find_stored_link)).filter(|link| {
                    link.state != LinkState::Deleted && !link.violates_reservation()
                })?;
                let location = match path_suffix {
                    None => link.target.as_str().to_owned(),
                    Some(suffix) if link.options.forward_path => {
                        let target = link.target.as_str();
                        let (base, rest) =
                            target.split_at(target.find(['?', '#']).unwrap_or(target.len()));
                        format!("{}/{suffix}{rest}", base.trim_end_matches('/'))
                    }
                    Some(_) => return None,
                };
                Some((link.clone(), location))
            }))
    }
}

/// Returns the code namespace of `stored_domain`.
pub fn get_namespace(stored_domain: &StoredDomain) -> Domain {
    Domain::new_unchecked(if stored_domain.is_default {
        ""
    } else {
        &stored_domain.host
    })
}

/// Formats the start of a loop for an error message.
pub fn format_loop(hops: &[Hop]) -> String {
    const MAX_LISTED_HOPS: usize = 4;
    let urls = Vec::from_iter(
        hops.iter()
            .take(MAX_LISTED_HOPS)
            .map(|hop| hop.url.as_str()),
    );
    urls.join(" -> ") + " -> ..."
}
