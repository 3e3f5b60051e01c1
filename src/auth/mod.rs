//! Authentication and rate limiting.

mod api_keys;
mod jwks;
mod jwt;
mod oidc;
mod rate_limit;
mod teams;

pub use self::api_keys::{ApiKey, AuthError, KeyRegistry, compute_digest};
pub use self::jwks::IdentityProvider;
pub use self::jwt::{JwtValidator, TokenError, TokenIdentity};
pub use self::oidc::{OidcClient, OidcConfig, PendingSignIn, SignInError};
pub use self::rate_limit::{RateLimit, RateLimitKey, RateLimiter, get_client_network};
pub use self::teams::Memberships;
use crate::model::{Actor, Groups, Owner, Role};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principal {
    pub owner: Owner,
    pub role: Role,
    /// Who is acting for `owner`.
    pub actor: Actor,
    /// The groups of a user or a JWT, which determine the teams that it can select.
    pub groups: Groups,
}

impl Principal {
    /// The principal of CLI commands that access the database directly.
    pub const ADMIN: Self = Self {
        owner: Owner::ADMIN,
        role: Role::Admin,
        actor: Actor::CommandLine,
        groups: Groups::NONE,
    };
    /// A client without a key, on a node that runs with `--public`. It may create links, but not
    /// modify them.
    pub const ANONYMOUS: Self = Self {
        owner: Owner::ANONYMOUS,
        role: Role::Read,
        actor: Actor::Anonymous,
        groups: Groups::NONE,
    };

    pub fn is_anonymous(&self) -> bool {
        *self == Self::ANONYMOUS
    }

    /// Returns the owner whose links this principal can access, or `None` if it can access all
    /// links.
    pub fn owner_scope(&self) -> Option<&Owner> {
        (self.role != Role::Admin).then_some(&self.owner)
    }
}
