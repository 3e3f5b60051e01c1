//! Validation of imported links. They pass every check that a new link does, and may also set what
//! an API request cannot: creation time, click totals, a past expiry and a password hash.

use std::ops::ControlFlow;

use url::Url;

use super::row_identity::RowIdentity;
use crate::auth::Principal;
use crate::model::{
    Candidate, ClickTotals, Digest, Domain, KeyCandidates, Kind, Link, LinkKey, LinkOptions,
    LinkState, Millis, Owner, PasswordHash, Role, now_ms,
};
use crate::service::import_export::reader::ColumnSet;
use crate::service::links::fields::check_link_constraints;
use crate::service::links::validation::is_plain;
use crate::service::{
    Clearable, CodeSource, Fields, Result, Services, ValidatedLink, require_role, require_visible,
};

#[derive(Clone)]
pub struct ImportedLink {
    pub fields: Fields,
    /// An unregistered domain is registered by the import, which requires the admin role.
    pub domain: Domain,
    /// Defaults to the principal's owner.
    pub owner: Option<Owner>,
    pub created_at: Option<Millis>,
    pub expires_at: Clearable<Millis>,
    pub password: Option<PasswordHash>,
    pub totals: ClickTotals,
    /// How many of its `maxClicks` are used up.
    pub consumed_clicks: i64,
    pub(in crate::service::import_export) present_columns: ColumnSet,
    /// For a row without a code, identifies the link that an earlier import created from it.
    pub(in crate::service::import_export) row_identity: RowIdentity,
    /// The identities of the same row with its dates in another format.
    pub(in crate::service::import_export) alternate_identities: Vec<RowIdentity>,
}

/// Which requests a link redirects unchanged to its target, so that a redirect chain may skip it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PassThrough {
    Never,
    WithoutQuery,
    Always,
}

impl PassThrough {
    pub fn from_link(link: &Link) -> Self {
        let plain_options = LinkOptions {
            status: link.options.status,
            ignore_case: link.options.ignore_case,
            forward_path: link.options.forward_path,
            forward_query: link.options.forward_query,
            ..LinkOptions::default()
        };
        let is_unconditional = link.state == LinkState::Active
            && link.options == plain_options
            && link
                .expires_at
                .is_none_or(|expires_at| now_ms() < expires_at);
        match (is_unconditional, plain_options.forward_query) {
            (false, _) => Self::Never,
            (true, true) => Self::WithoutQuery,
            (true, false) => Self::Always,
        }
    }

    /// Whether a request for the target of `imported` is redirected unchanged.
    pub fn allows_target(self, imported: &ImportedLink) -> bool {
        match self {
            Self::WithoutQuery => {
                parse_target_url(imported).is_some_and(|url| url.query().is_none())
            }
            mode => mode == Self::Always,
        }
    }
}

/// Returns `principal` scoped to the links of `owner`. Another owner requires the admin role.
pub fn scope_to_owner(principal: &Principal, owner: Option<&Owner>) -> Result<Principal> {
    let owner = owner.unwrap_or(&principal.owner).clone();
    if owner != principal.owner {
        require_role(principal, Role::Admin)?;
    }
    Ok(Principal {
        owner,
        ..principal.clone()
    })
}

impl ImportedLink {
    /// Sets the attributes that `fields` cannot express, then validates `link`.
    pub(in crate::service) fn apply_import_attributes(&self, link: &mut Link) -> Result<()> {
        link.created_at = self.created_at.unwrap_or(link.created_at);
        link.expires_at = self.expires_at.unwrap_or(link.expires_at);
        if self.password.is_some() {
            link.options.password.clone_from(&self.password);
        }
        if link.options.max_clicks.is_some() {
            link.consumed_clicks = link.consumed_clicks.max(self.consumed_clicks);
        }
        check_link_constraints(link)
    }

    pub(super) fn compute_row_digest(&self, link: &Link, identity: RowIdentity) -> Digest {
        let fingerprint = match self.fields.password {
            Some(Some(_)) => PasswordHash::stretch_secret(identity.fingerprint),
            _ => identity.fingerprint,
        };
        Digest::from_parts(&[
            b"row",
            link.owner.as_str().as_bytes(),
            link.domain.host().unwrap_or_default().as_bytes(),
            &fingerprint.to_le_bytes(),
            &identity.occurrence.to_le_bytes(),
        ])
    }
}

pub fn validate_imported_link(
    services: &Services,
    principal: &Principal,
    imported: &ImportedLink,
) -> Result<ValidatedLink> {
    let principal = scope_to_owner(principal, imported.owner.as_ref())?;
    let mut validated = services.links.validate_link_on_domain(
        &principal,
        &imported.fields,
        imported.domain.clone(),
        false,
    )?;
    let link = &mut validated.link;

    // A row at a reserved path keeps its owner, so that it is rejected unless that is `admin`.
    if let Some(owner) = &imported.owner {
        link.owner.clone_from(owner);
    }
    imported.apply_import_attributes(link)?;
    link.digest = if imported.fields.dedupe == Some(true) && is_plain(link) {
        Some(link.compute_url_digest())
    } else if validated.code_source == CodeSource::Generated {
        Some(imported.compute_row_digest(link, imported.row_identity))
    } else {
        None
    };
    validated.totals = imported.totals;
    Ok(validated)
}

/// Returns the candidate keys of the target, if it is a short link of this installation.
pub fn get_chain_keys(services: &Services, imported: &ImportedLink) -> Vec<LinkKey> {
    let mut keys = Vec::new();
    if let Some(url) = parse_target_url(imported)
        && let Some(path) = services.targets.get_own_path(&url)
        && let Ok(domain) = services.targets.resolve_domain(url.host_str())
    {
        _ = KeyCandidates::default().for_each_candidate::<()>(
            &domain,
            path,
            |Candidate {
                 key, path_suffix, ..
             }| {
                keys.extend(path_suffix.is_none().then(|| LinkKey::new_unchecked(key)));
                ControlFlow::Continue(())
            },
        );
    }
    keys
}

/// For each imported link whose target is a short link, returns the URL which that redirects
/// to. Follows only links that `principal` can see and that redirect every client to the same
/// URL.
pub fn resolve_chain_targets(
    services: &Services,
    principal: &Principal,
    imported_links: &[&ImportedLink],
) -> Result<Vec<Option<String>>> {
    let keys: Vec<_> = imported_links
        .iter()
        .map(|imported| get_chain_keys(services, imported))
        .collect();
    let links_by_key = services.links.load_links_by_keys(&keys.concat())?;
    let resolve_target = |(imported, keys): (&&ImportedLink, &Vec<LinkKey>)| {
        let link = keys.iter().find_map(|key| links_by_key.get(key));
        let (link, request_url) = (
            require_visible(principal, link.cloned()).ok()?,
            parse_target_url(imported)?,
        );
        let is_unconditional = PassThrough::from_link(&link).allows_target(imported);
        // A browser keeps its fragment, unless the redirect has one.
        let url = link.target.as_str();
        is_unconditional.then(
            || match request_url.fragment().filter(|_| !url.contains('#')) {
                Some(fragment) => format!("{url}#{fragment}"),
                None => url.to_owned(),
            },
        )
    };
    Ok(imported_links
        .iter()
        .zip(&keys)
        .map(resolve_target)
        .collect())
}

fn parse_target_url(imported: &ImportedLink) -> Option<Url> {
    let is_route = imported.fields.kind == Some(Some(Kind::Route));
    let text = imported.fields.url.as_ref()?.as_ref().filter(|_| !is_route);
    text?.parse().ok()
}
