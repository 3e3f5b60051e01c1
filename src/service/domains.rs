//! Domain registration, and each domain's owners and its redirect targets for `/` and for unknown codes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::Principal;
use crate::model::{Domain, Owner, Role, Target, TargetError, now_ms};
use crate::service::audit::write_admin_entry;
use crate::service::links::fields::deserialize_clearable;
use crate::service::{
    CertificateView, Clearable, CoreComponents, Error, Result, TargetValidator, require_role,
    run_admin_transaction, to_timestamp,
};
use crate::store::{DbConnection, QueryTimeout, StoredDomain};

const MAX_DOMAIN_OWNERS: usize = 1_000;

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewDomain {
    /// Without a scheme or port.
    #[schema(example = "go.example.com")]
    pub host: String,
    /// The redirect target for `/`.
    pub root_url: Option<String>,
    /// The redirect target for unknown codes.
    pub not_found_url: Option<String>,
    /// The owners that may add links to it. Null allows every owner.
    #[schema(min_items = 1, max_items = 1000)]
    pub owners: Option<Vec<String>>,
}

/// An omitted field is unchanged, and a null field is cleared.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct DomainTargets {
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>)]
    pub root_url: Clearable<String>,
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>)]
    pub not_found_url: Clearable<String>,
    /// The owners that may add links to it. Null allows every owner.
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<Vec<String>>, min_items = 1, max_items = 1000)]
    pub owners: Clearable<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DomainView {
    pub host: String,
    /// Whether it shares the base URL's codes. Its targets then also apply to every unregistered
    /// host.
    pub is_default: bool,
    pub root_url: Option<String>,
    pub not_found_url: Option<String>,
    /// The owners that may add links to it, or null for every owner. Without the admin role, it
    /// lists no owner but the caller's.
    pub owners: Option<Vec<String>>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// Only in an administrator's list of domains, and only if the certificate is automatic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate: Option<CertificateView>,
}

pub struct DomainService {
    core: CoreComponents,
    targets: Arc<TargetValidator>,
}

impl DomainService {
    pub(super) fn new(core: &CoreComponents, targets: &Arc<TargetValidator>) -> Self {
        Self {
            core: core.clone(),
            targets: Arc::clone(targets),
        }
    }

    /// Lists domains, oldest first. It includes every domain's owners, so it is not for a response.
    pub fn list_domains(&self) -> Result<Vec<DomainView>> {
        let domains = self.core.read(|db| db.list_domains())?;
        Ok(domains.into_iter().map(DomainView::from_stored).collect())
    }

    /// Like [`Self::list_domains`]. Only an administrator sees certificates and other owners.
    pub fn list_domains_with_certificates(&self, principal: &Principal) -> Result<Vec<DomainView>> {
        let mut domains = self.list_domains()?;
        if let Some(scope) = principal.owner_scope() {
            for owners in domains.iter_mut().flat_map(|domain| &mut domain.owners) {
                owners.retain(|owner| owner == scope.as_str());
            }
        } else {
            let statuses = self.core.read(|db| db.list_certificate_statuses())?;
            let mut by_host: HashMap<_, _> = (statuses.into_iter())
                .map(|status| (status.host.clone(), status))
                .collect();
            for domain in &mut domains {
                domain.certificate = by_host
                    .remove(&domain.host)
                    .map(CertificateView::from_status);
            }
        }
        Ok(domains)
    }

    pub fn get_domain(&self, host: &str) -> Result<DomainView> {
        find_domain(self.core.read(|db| db.list_domains())?, host).map(DomainView::from_stored)
    }

    pub fn add_domain(&self, principal: &Principal, request: &NewDomain) -> Result<DomainView> {
        let domain: Domain =
            (request.host.parse()).map_err(|error| Error::invalid_field("host", error))?;
        let host = domain.host().unwrap_or_default();
        let mut stored_domain = self.targets.build_domain(host);
        let targets = DomainTargets {
            root_url: Some(request.root_url.clone()),
            not_found_url: Some(request.not_found_url.clone()),
            owners: Some(request.owners.clone()),
        };
        self.update_domains(principal, |db| {
            self.apply_domain_targets(&mut stored_domain, &targets)?;
            let existing_domains = db.list_domains()?;
            if existing_domains
                .iter()
                .any(|existing| existing.host == host)
            {
                return Err(Error::Conflict("this domain is registered already".into()));
            }
            self.targets.check_new_domain(host, &existing_domains)?;
            write_admin_entry(
                db,
                principal,
                "domain.add",
                host,
                (),
                DomainView::from_stored(stored_domain.clone()),
            )?;
            Ok(db.upsert_domain(&stored_domain)?)
        })?;
        Ok(DomainView::from_stored(stored_domain))
    }

    pub fn edit_domain(
        &self,
        principal: &Principal,
        host: &str,
        targets: &DomainTargets,
    ) -> Result<DomainView> {
        self.update_domains(principal, |db| {
            // Otherwise the upsert could undo a concurrent removal.
            db.lock_domains(&host.parse::<Domain>().ok())?;
            let mut stored_domain = find_domain(db.list_domains()?, host)?;
            let old = DomainView::from_stored(stored_domain.clone());
            self.apply_domain_targets(&mut stored_domain, targets)?;
            db.upsert_domain(&stored_domain)?;
            let new = DomainView::from_stored(stored_domain);
            write_admin_entry(db, principal, "domain.edit", &new.host, old, &new)?;
            Ok(new)
        })
    }

    /// Rejects a domain that has links of its own: their short URLs would resolve to other links.
    /// Deletes the domain's certificate, unless it is the base URL's host.
    pub fn remove_domain(&self, principal: &Principal, host: &str) -> Result<()> {
        require_role(principal, Role::Admin)?;
        // The search may scan every link, so it does not hold the installation lock.
        self.core.store.write(QueryTimeout::Background, |db| {
            let stored_domain = find_domain(db.list_domains()?, host)?;
            // Deleting first waits for concurrent creates on the domain, and blocks later ones.
            db.remove_domain(&stored_domain.host)?;
            let domain = Domain::new_unchecked(&stored_domain.host);
            if !stored_domain.is_default
                && let Some(link) = db.find_link_on_domain(&domain)?
            {
                return Err(Error::Conflict(format!(
                    "this domain has links, such as {}: delete or move them first",
                    self.targets.build_short_url(&link)
                )));
            }
            let hosts = [stored_domain.host.as_str()];
            let base_host = db.get_installation()?.parse_base_host();
            if base_host.as_deref() != Some(hosts[0]) && db.delete_certificates(&hosts)? {
                db.log_certificate_changes(&hosts)?;
            }
            let old = DomainView::from_stored(stored_domain);
            write_admin_entry(db, principal, "domain.remove", &old.host, &old, ())?;
            Ok(db.log_domain_change()?)
        })?;
        // The change is committed. If this sync fails, the next change log poll applies it.
        drop(self.core.follower.catch_up());
        Ok(())
    }

    fn update_domains<T>(
        &self,
        principal: &Principal,
        operation: impl FnMut(&mut DbConnection) -> Result<T>,
    ) -> Result<T> {
        let (store, follower) = (&self.core.store, &self.core.follower);
        run_admin_transaction(store, follower, principal, operation, |db| {
            db.log_domain_change()
        })
    }

    /// Validates `targets` and sets them on `domain`. No target may point to this installation,
    /// including the domain that is being added.
    fn apply_domain_targets(
        &self,
        domain: &mut StoredDomain,
        targets: &DomainTargets,
    ) -> Result<()> {
        if let Some(names) = &targets.owners {
            domain.owners = names.as_deref().map(parse_owners).transpose()?;
        }
        let StoredDomain {
            host,
            root,
            not_found,
            ..
        } = domain;
        let validate_target = |text: &str| {
            let target = self.targets.validate_external_target(text)?;
            match self.targets.is_own_target(&target, host) {
                true => Err(TargetError::SelfReference),
                false => Ok(target),
            }
        };
        for (field, requested, target) in [
            ("rootUrl", &targets.root_url, root),
            ("notFoundUrl", &targets.not_found_url, not_found),
        ] {
            if let Some(text) = requested {
                let validated_target = text.as_deref().map(validate_target).transpose();
                *target = validated_target.map_err(|error| Error::invalid_field(field, error))?;
            }
        }
        Ok(())
    }
}

impl TargetValidator {
    /// Returns the row for a new domain without targets.
    pub(super) fn build_domain(&self, host: &str) -> StoredDomain {
        StoredDomain {
            host: host.to_owned(),
            is_default: host == self.base_url.host(),
            created_at: now_ms(),
            ..StoredDomain::default()
        }
    }

    /// Rejects a `host` that one of `existing_domains` has as a target.
    pub(super) fn check_new_domain(
        &self,
        host: &str,
        existing_domains: &[StoredDomain],
    ) -> Result<()> {
        let targets_new_host = |existing: &&StoredDomain| {
            (existing.root.iter().chain(&existing.not_found))
                .any(|target| self.is_own_target(target, host))
        };
        if let Some(StoredDomain { host, .. }) = existing_domains.iter().find(targets_new_host) {
            let reason = format!("is the host of the rootUrl or notFoundUrl of {host}");
            return Err(Error::invalid_field("host", reason + ": change that first"));
        }
        Ok(())
    }

    /// Whether `target` would point to this installation once `host` is registered.
    fn is_own_target(&self, target: &Target, host: &str) -> bool {
        let is_own = |url| (self.base_url.get_relative_path(&url, |other| other == host)).is_some();
        target.host() == Some(host) && target.as_str().parse().is_ok_and(is_own)
    }
}

fn parse_owners(names: &[String]) -> Result<Arc<BTreeSet<Owner>>> {
    if !(1..=MAX_DOMAIN_OWNERS).contains(&names.len()) {
        let reason = format!("must have 1 to {MAX_DOMAIN_OWNERS} names");
        return Err(Error::invalid_field("owners", reason));
    }
    let owners: Result<_, &str> = names.iter().map(|name| name.parse::<Owner>()).collect();
    (owners.map(Arc::new)).map_err(|reason| Error::invalid_field("owners", reason))
}

pub(super) fn find_domain(domains: Vec<StoredDomain>, host: &str) -> Result<StoredDomain> {
    let requested_domain: Domain = host
        .parse()
        .map_err(|_| Error::ResourceNotFound("domain"))?;
    let is_requested = |domain: &StoredDomain| requested_domain.host() == Some(&domain.host);
    domains
        .into_iter()
        .find(is_requested)
        .ok_or(Error::ResourceNotFound("domain"))
}

impl DomainView {
    fn from_stored(domain: StoredDomain) -> Self {
        let to_string = |target: Target| target.as_str().to_owned();
        Self {
            host: domain.host,
            is_default: domain.is_default,
            root_url: domain.root.map(to_string),
            not_found_url: domain.not_found.map(to_string),
            owners: (domain.owners).map(|owners| owners.iter().map(Owner::to_string).collect()),
            created_at: to_timestamp(domain.created_at),
            certificate: None,
        }
    }
}
