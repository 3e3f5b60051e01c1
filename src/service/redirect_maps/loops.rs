//! Detects redirect loops that span domains or include a link. `redirect_map::lint` detects those
//! within one map.
//!
//! Such a loop includes a rule with an absolute target or a link that targets this installation, so
//! tracing starts at each of those. A pattern is traced with one sample for its captures.

use std::sync::Arc;

use foldhash::HashSet;
use url::Url;

use super::RedirectMapService;
use super::tracer::{Hop, LinksByKey, Responder, Tracer, format_loop};
use crate::model::{Link, LinkId, Millis, Target};
use crate::redirect_map::Diagnostic;
use crate::resolver::domain_registry::ActiveMap;
use crate::service::{Error, Result, TargetValidator};
use crate::store::{LinkQuery, QueryTimeout, Store, StoredDomain};

const LINK_PAGE_SIZE: i64 = 5_000;

/// The result of [`RedirectMapService::find_loops`].
#[derive(Default)]
pub(super) struct LoopCheck {
    pub errors: Vec<Diagnostic>,
    /// The hosts that the map redirects to. The result is valid while their maps are unchanged.
    pub target_hosts: HashSet<String>,
}

impl RedirectMapService {
    /// Checks `new_map` as if it were active. `domains` must include its domain.
    pub(super) fn find_loops(
        &self,
        new_map: &Arc<ActiveMap>,
        domains: &[StoredDomain],
    ) -> Result<LoopCheck> {
        let load_map = |host: &str| match host == new_map.host {
            true => Ok(Some(Arc::clone(new_map))),
            false => self.core.domains.get_map(host),
        };
        let mut tracer = Tracer::new(self.targets.base_url(), domains, &load_map);
        tracer.links = self.load_inbound_links(domains)?;
        let mut search = LoopSearch {
            new_map,
            reached_maps: vec![Arc::clone(new_map)],
            result: LoopCheck::default(),
        };
        let link_targets = tracer.links.values().flat_map(Link::urls);
        for url in HashSet::from_iter(link_targets.filter_map(|url| Url::parse(url).ok())) {
            search.trace_url(&mut tracer, url)?;
        }
        let mut map_index = 0;
        while let Some(map) = search.reached_maps.get(map_index).cloned() {
            search.trace_rules(&mut tracer, &map)?;
            map_index += 1;
        }
        search.result.errors.sort_unstable();
        search.result.errors.dedup_by_key(|error| error.line);
        Ok(search.result)
    }

    /// Returns the links whose default target is on one of `domains`. No other link can be in a loop.
    fn load_inbound_links(&self, domains: &[StoredDomain]) -> Result<LinksByKey> {
        let mut links = LinksByKey::default();
        for domain in domains {
            let mut cursor = Some((Millis::MAX, LinkId::MAX));
            while let Some(after) = cursor {
                let query = LinkQuery {
                    host: Some(&domain.host),
                    after,
                    owner: None,
                    tag: None,
                    prefix: None,
                    domain: None,
                    status: None,
                    text: None,
                };
                let page = (self.core.store).read(QueryTimeout::Background, |db| {
                    db.list_links(&query, LINK_PAGE_SIZE)
                })?;
                cursor = page.last().map(|link| (link.created_at, link.id));
                links.extend(
                    page.iter()
                        .flat_map(|link| link.keys().map(|key| (key, link.clone()))),
                );
            }
        }
        Ok(links)
    }
}

struct LoopSearch<'a> {
    new_map: &'a Arc<ActiveMap>,
    /// `new_map`, and the maps that it redirects to directly or indirectly.
    reached_maps: Vec<Arc<ActiveMap>>,
    result: LoopCheck,
}

impl LoopSearch<'_> {
    fn trace_rules(&mut self, tracer: &mut Tracer, map: &ActiveMap) -> Result<()> {
        let (mut origin, mut is_served) = ("", false);
        for target in map.rules.rules().iter_absolute_targets() {
            if target.origin != origin {
                origin = target.origin;
                is_served = self.visit_origin(tracer, origin, map)?;
            }
            if is_served && let Ok(url) = Url::parse(&target.url) {
                self.trace_url(tracer, url)?;
            }
        }
        Ok(())
    }

    /// Records that `map` redirects to `origin`. Returns whether that is another host of this
    /// installation.
    fn visit_origin(&mut self, tracer: &Tracer, origin: &str, map: &ActiveMap) -> Result<bool> {
        let Some(url) = Url::parse(origin)
            .ok()
            .filter(|url| url.host_str() != Some(&map.host))
        else {
            return Ok(false);
        };
        (self.result.target_hosts).extend(url.host_str().map(str::to_owned));
        let Some(site) = tracer.find_site(&url)? else {
            return Ok(false);
        };
        let is_new = |map: &Arc<ActiveMap>| {
            !self
                .reached_maps
                .iter()
                .any(|reached| reached.host == map.host)
        };
        if let Some(map) = site.map.filter(is_new) {
            self.result.target_hosts.insert(map.host.clone());
            self.reached_maps.push(map);
        }
        Ok(true)
    }

    /// Reports a loop at the last rule of the new map in it.
    fn trace_url(&mut self, tracer: &mut Tracer, url: Url) -> Result<()> {
        let (hops, is_loop) = tracer.trace_url(url)?;
        let get_line = |hop: &Hop| match &hop.responder {
            Responder::Rule {
                map, rule_index, ..
            } if Arc::ptr_eq(map, self.new_map) => Some(map.rules.get_rule(*rule_index)?.line),
            _ => None,
        };
        if is_loop && let Some(line) = hops.iter().rev().find_map(get_line) {
            let message = format!(
                "the rule is part of a redirect loop: {}",
                format_loop(&hops)
            );
            self.result.errors.push(Diagnostic::error(line, message));
        }
        Ok(())
    }
}

impl TargetValidator {
    /// Rejects `link` if one of its targets is on a domain with a map and leads into a loop.
    pub(in crate::service) fn check_link_for_loops(
        &self,
        store: &Store,
        link: &Link,
    ) -> Result<()> {
        for (index, url) in link.urls().enumerate() {
            let target = Target::new_unchecked(url);
            let has_map = target
                .host()
                .is_some_and(|host| self.domains.may_have_map(host));
            let Some(Ok(parsed_url)) = has_map.then(|| Url::parse(url)) else {
                continue;
            };
            let domains = self.domains.list_domains();
            let load_map = |host: &str| self.domains.get_served_map(host);
            let mut tracer = Tracer::new(self.base_url(), &domains, &load_map);
            let variant = Link {
                target,
                ..link.clone()
            };
            tracer.links = link.keys().map(|key| (key, variant.clone())).collect();
            tracer.store = Some(store);
            if let (hops, true) = tracer.trace_url(parsed_url)? {
                let reason = format!("would form a redirect loop: {}", format_loop(&hops));
                return Err(Error::invalid_field(
                    if index == 0 { "url" } else { "rules" },
                    reason,
                ));
            }
        }
        Ok(())
    }
}
