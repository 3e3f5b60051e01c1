//! Validation of create requests: every check that needs no database access.

use super::fields::check_anonymous_fields;
use crate::auth::Principal;
use crate::codes::RANDOM_CODE_LENGTHS;
use crate::model::{
    ClickTotals, Code, Digest, Domain, Link, LinkState, Owner, Role, TargetError, is_reserved_path,
    now_ms,
};
use crate::safety::is_private_target;
use crate::service::{Error, Fields, LinkService, Result, require_role};

const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

#[derive(Clone)]
pub struct ValidatedLink {
    /// Has no id yet, and no code unless it is an alias.
    pub link: Link,
    pub code_source: CodeSource,
    pub(in crate::service) idempotency: Option<Idempotency>,
    /// The click totals that an imported link had in its source system.
    pub(in crate::service) totals: ClickTotals,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CodeSource {
    Alias,
    Generated,
    Random { length: usize },
}

/// A client's guarantee that requests with the same idempotency key are identical.
#[derive(Clone, Copy)]
pub struct Idempotency {
    pub(in crate::service) key: Digest,
    pub(in crate::service) request: Digest,
}

impl Idempotency {
    pub fn new(owner: &Owner, key: &[u8], request: &[u8]) -> Result<Self> {
        if key.is_empty() || key.len() > MAX_IDEMPOTENCY_KEY_BYTES {
            let reason = format!("must be 1 to {MAX_IDEMPOTENCY_KEY_BYTES} bytes");
            return Err(Error::invalid_field("Idempotency-Key", reason));
        }
        // The request may contain a password, so its digest is salted with the raw key, which is
        // not stored.
        let owner = owner.as_str().as_bytes();
        Ok(Self {
            key: Digest::from_parts(&[b"key", owner, key]),
            request: Digest::from_parts(&[owner, key, request]),
        })
    }
}

impl ValidatedLink {
    /// Derives the link's digest from the request and `row_index`, so that a retry returns the same
    /// link.
    pub fn with_idempotency(mut self, idempotency: Option<Idempotency>, row_index: usize) -> Self {
        if let Some(Idempotency { request, .. }) = idempotency {
            // A reusable link keeps its URL digest, by which a retry finds it.
            self.link.digest.get_or_insert_with(|| {
                Digest::from_parts(&[&request.0, &(row_index as u64).to_le_bytes()])
            });
        }
        Self {
            idempotency,
            ..self
        }
    }
}

impl LinkService {
    /// `default_dedupe` applies if `fields.dedupe` is omitted.
    pub fn validate_link(
        &self,
        principal: &Principal,
        fields: &Fields,
        default_dedupe: bool,
    ) -> Result<ValidatedLink> {
        self.validate_link_on_domain(principal, fields, Domain::default(), default_dedupe)
    }

    /// `domain` applies if `fields.domain` is omitted.
    pub(in crate::service) fn validate_link_on_domain(
        &self,
        principal: &Principal,
        fields: &Fields,
        domain: Domain,
        default_dedupe: bool,
    ) -> Result<ValidatedLink> {
        if principal.is_anonymous() {
            check_anonymous_fields(fields)?;
        } else {
            require_role(principal, Role::Write)?;
        }
        if fields.url.is_none() {
            return Err(Error::invalid_field("url", "is missing"));
        }
        if fields.owner.is_some() {
            return Err(Error::invalid_field(
                "owner",
                "applies only when a link is edited",
            ));
        }
        let code_source = match (&fields.alias, fields.code_length) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid_field(
                    "codeLength",
                    "cannot be combined with alias",
                ));
            }
            (Some(_), None) => CodeSource::Alias,
            (None, Some(length)) if RANDOM_CODE_LENGTHS.contains(&length) => {
                CodeSource::Random { length }
            }
            (None, Some(_)) => {
                return Err(Error::invalid_field("codeLength", "must be from 8 to 22"));
            }
            (None, None) => CodeSource::Generated,
        };
        // Only links of the owner `admin` are served at a reserved path. `apply_fields` checks the role.
        let owner = match &fields.alias {
            Some(alias) if is_reserved_path(alias) => Owner::ADMIN,
            _ => principal.owner.clone(),
        };
        let now = now_ms();
        let mut link = Link::new_empty(0, domain, Code::new_unchecked(""), owner, now);
        link.creator = Some(principal.actor.to_stored().into());
        link.options.password = fields.hash_password()?.flatten();
        self.apply_fields(principal, fields, &mut link, now)?;
        self.targets.check_domain_access(principal, &link.domain)?;
        if principal.is_anonymous() && is_private_target(link.target.as_str()) {
            return Err(Error::invalid_field("url", TargetError::Private));
        }
        let is_plain = code_source == CodeSource::Generated && is_plain(&link);
        link.digest = (is_plain && fields.dedupe.unwrap_or(default_dedupe))
            .then(|| link.compute_url_digest());
        Ok(ValidatedLink {
            link,
            code_source,
            idempotency: None,
            totals: ClickTotals::default(),
        })
    }
}

/// Whether `link` has only the attributes that a request with just its URL would produce.
pub(in crate::service) fn is_plain(link: &Link) -> bool {
    link.state == LinkState::Active
        && link.options.is_default()
        && (link.expires_at, &link.title, link.tags.as_slice()) == (None, &None, &[])
}
