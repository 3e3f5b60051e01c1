//! Explains which rule or link responds to a URL, without counting a click or a hit.

use serde::{Deserialize, Serialize};
use url::Url;
use utoipa::ToSchema;

use super::tracer::{Hop, Responder, Tracer};
use super::{RedirectMapService, RuleView};
use crate::auth::Principal;
use crate::model::{Link, LinkState, Role, now_ms};
use crate::service::{Error, Result, require_role};

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// The request for the URL, then each redirect that this installation serves too.
    pub hops: Vec<HopView>,
    pub is_loop: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum HopKind {
    Rule,
    Link,
    /// The domain's `rootUrl` or `notFoundUrl`.
    DomainTarget,
    /// One of the domain's files.
    File,
    /// Nothing matches.
    None,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HopView {
    pub url: String,
    pub kind: HopKind,
    pub status: u16,
    /// For a link, this is its default target, regardless of its routing rules.
    pub location: Option<String>,
    /// The domain whose map has `rule`.
    pub domain: Option<String>,
    pub rule: Option<RuleView>,
    /// The short URL of the link.
    pub link: Option<String>,
}

impl RedirectMapService {
    /// `url` may omit its scheme.
    pub fn explain_url(&self, principal: &Principal, url: &str) -> Result<Explanation> {
        require_role(principal, Role::Admin)?;
        let has_scheme = url
            .split_once('/')
            .is_some_and(|(prefix, _)| prefix.ends_with(':'));
        let url = Url::parse(&format!(
            "{}{}",
            if has_scheme { "" } else { "https://" },
            url.trim()
        ))
        .map_err(|error| Error::invalid_field("url", format!("is invalid: {error}")))?;
        self.core.follower.catch_up()?;
        let domains = self.core.domains.list_domains();
        let load_map = |host: &str| self.core.domains.get_map(host);
        let mut tracer = Tracer::new(self.targets.base_url(), &domains, &load_map);
        tracer.store = Some(&self.core.store);
        tracer.files = self.core.read(|db| db.list_domain_files())?;
        let (hops, is_loop) = tracer.trace_url(url)?;
        if hops.is_empty() {
            return Err(Error::ResourceNotFound("domain"));
        }
        let mut hops = Vec::from_iter(hops.into_iter().map(|hop| self.build_hop_view(hop)));
        // The tracer also follows links that currently do not redirect.
        let last_index = hops.iter().position(|hop| hop.location.is_none());
        hops.truncate(last_index.map_or(hops.len(), |index| index + 1));
        Ok(Explanation {
            hops,
            is_loop: is_loop && last_index.is_none(),
        })
    }

    fn build_hop_view(
        &self,
        Hop {
            url,
            responder,
            mut location,
        }: Hop,
    ) -> HopView {
        let (mut domain, mut rule, mut short_url) = (None, None, None);
        let (kind, status) = match responder {
            Responder::Rule {
                map,
                rule_index,
                status,
            } => {
                domain = Some(map.host.clone());
                rule = map
                    .rules
                    .get_rule(rule_index)
                    .as_ref()
                    .map(RuleView::from_rule);
                let is_blocked = location
                    .as_ref()
                    .is_some_and(|url| self.core.url_filter.find_block(url).is_some());
                (HopKind::Rule, if is_blocked { 410 } else { status })
            }
            Responder::Link(link) => {
                short_url = Some(self.targets.build_short_url(&link));
                let (status, source) = (get_link_status(&link), link.as_record_source());
                match source.get_expired_url() {
                    Some(url)
                        if status == 410 && self.core.url_filter.find_block(url).is_none() =>
                    {
                        location = Some(url.to_owned());
                        (HopKind::Link, 302)
                    }
                    _ => (HopKind::Link, status),
                }
            }
            Responder::DomainTarget => (HopKind::DomainTarget, 302),
            Responder::File => (HopKind::File, 200),
            Responder::Unavailable => (HopKind::None, 503),
            Responder::NotFound => (HopKind::None, 404),
        };
        let location = location.filter(|_| status < 400);
        HopView {
            url: url.into(),
            kind,
            status,
            location,
            domain,
            rule,
            link: short_url,
        }
    }
}

fn get_link_status(link: &Link) -> u16 {
    let (now, options) = (now_ms(), &link.options);
    let is_gone = link.state != LinkState::Active
        || options.block.is_some()
        || link.expires_at.is_some_and(|expires_at| expires_at <= now)
        || options
            .max_clicks
            .is_some_and(|limit| link.consumed_clicks >= limit);
    match options.starts_at {
        _ if is_gone => 410,
        Some(starts_at) if starts_at > now => 404,
        _ => options.status.as_u16(),
    }
}
