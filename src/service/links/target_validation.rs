//! Validation of target URLs, shared by links, rules and domains.

use std::sync::Arc;

use url::Url;

use crate::auth::Principal;
use crate::model::{BaseUrl, Domain, Link, Role, Schemes, Target, TargetError};
use crate::resolver::domain_registry::DomainRegistry;
use crate::safety::{Prober, UrlFilter};
use crate::service::{Error, Result};

pub struct TargetValidator {
    pub(in crate::service) base_url: BaseUrl,
    pub(in crate::service) schemes: Schemes,
    pub(in crate::service) domains: Arc<DomainRegistry>,
    pub(in crate::service) url_filter: Arc<UrlFilter>,
    /// `None` unless the operator has turned reachability checks on.
    pub(in crate::service) prober: Option<Prober>,
}

impl TargetValidator {
    pub fn base_url(&self) -> &BaseUrl {
        &self.base_url
    }

    /// Rejects any URL that is or could become a short link of this installation. A link can
    /// therefore target only a domain that was registered after its own, so no redirect loop can
    /// form. A domain with a redirect map is exempt: see [`Self::check_link_for_loops`].
    pub fn validate_target(&self, text: &str) -> Result<Target, TargetError> {
        self.parse_and_filter(text, |url| {
            self.get_own_path(url).is_some_and(|path| !path.is_empty())
                && !self.is_on_map_domain(url)
        })
    }

    /// Validates a domain's target, which cannot be a root of this installation either.
    pub fn validate_external_target(&self, text: &str) -> Result<Target, TargetError> {
        self.parse_and_filter(text, |url| self.get_own_path(url).is_some())
    }

    /// Returns the first target of `link` through which a request could reach a short link of this
    /// installation.
    pub fn find_loop_target<'a>(&self, link: &'a Link) -> Option<&'a str> {
        let is_own = |url: Url| {
            self.get_own_path(&url).is_some_and(|path| {
                link.options.forward_path || !(path.is_empty() || self.is_on_map_domain(&url))
            })
        };
        let expired_url = link.options.expired_url.as_ref().map(Target::as_str);
        (link.urls().chain(expired_url)).find(|url| url.parse().is_ok_and(is_own))
    }

    fn is_on_map_domain(&self, url: &Url) -> bool {
        (url.host_str()).is_some_and(|host| self.domains.has_map(host.trim_end_matches('.')))
    }

    fn parse_and_filter(
        &self,
        text: &str,
        is_own: impl FnOnce(&Url) -> bool,
    ) -> Result<Target, TargetError> {
        let target = Target::parse(text, &self.schemes, is_own)?;
        self.url_filter.check_target(target.as_str())?;
        Ok(target)
    }

    /// Returns the path of `url` relative to this installation's root, if it points to this
    /// installation.
    pub fn get_own_path<'a>(&self, url: &'a Url) -> Option<&'a str> {
        self.base_url.get_relative_path(url, |host| {
            self.domains.get_table().find_registered(host).is_some()
        })
    }

    /// Resolves `name` to a registered domain or the default domain.
    pub fn resolve_domain(&self, name: Option<&str>) -> Result<Domain> {
        let Some(name) = name.filter(|name| !name.trim().is_empty()) else {
            return Ok(Domain::default());
        };
        let requested_domain: Domain = name
            .parse()
            .map_err(|error| Error::invalid_field("domain", error))?;
        let host = requested_domain.host().unwrap_or_default();
        match self.domains.get_table().find_registered(host) {
            Some(site) => Ok(site.domain.clone()),
            None if host == self.base_url.host() => Ok(Domain::default()),
            None => Err(Error::invalid_field("domain", "is not registered")),
        }
    }

    /// Checks that `principal` may give a link a code on `domain`. An administrator always may.
    pub fn check_domain_access(&self, principal: &Principal, domain: &Domain) -> Result<()> {
        if principal.role == Role::Admin {
            return Ok(());
        }
        let table = self.domains.get_table();
        match table
            .find_by_domain(domain)
            .and_then(|config| config.owners.as_ref())
        {
            Some(owners) if !owners.contains(&principal.owner) => {
                let host = domain.host().unwrap_or(self.base_url.host());
                Err(Error::DomainRestricted(host.to_owned()))
            }
            _ => Ok(()),
        }
    }

    pub fn build_short_url(&self, link: &Link) -> String {
        self.base_url.build_short_url(&link.domain, &link.code)
    }
}
