//! Dashboard sessions. A browser receives an opaque random token that maps to its API key or user.
//! The database stores only the token's digest, so a database copy cannot be used to authenticate.

use std::net::IpAddr;
use std::time::Duration;

use crate::auth::{AuthError, Memberships, OidcConfig, Principal, RateLimitKey, compute_digest};
use crate::model::{Millis, now_ms};
use crate::service::{AccountService, Error, Result};
use crate::store::{self, DbConnection, QueryTimeout, User, UserSession};

pub const SESSION_TTL: Duration = Duration::from_secs(7 * 24 * 3600);
/// Bounds the time for which a user keeps a group that the identity provider has withdrawn.
pub const USER_SESSION_TTL: Duration = Duration::from_secs(12 * 3600);
/// A session beyond this limit evicts the oldest.
const MAX_SESSIONS_PER_KEY: i64 = 50;
const MAX_SESSIONS_PER_USER: i64 = 20;

impl AccountService {
    /// Returns the session token. An invalid `key` is charged to the rate limit of
    /// `client_address`.
    pub fn create_session(&self, key: &str, client_address: IpAddr) -> Result<String> {
        if let Err(error) = self.keys.authenticate_key(key.as_bytes()) {
            (self
                .limiter
                .try_acquire(RateLimitKey::Address(client_address), 1))
            .map_err(Error::RateLimited)?;
            let reason = match error {
                AuthError::Suspended => "belongs to an owner who is suspended",
                _ => "is not known, or has been revoked",
            };
            return Err(Error::invalid_field("key", reason));
        }
        let token = generate_token();
        let key_digest = compute_digest(key.as_bytes());
        let now = now_ms();
        let expires_at = now + SESSION_TTL.as_millis() as Millis;
        let digest = compute_digest(token.as_bytes());
        self.update_sessions(|db| {
            // Serializes sign-ins with each other and with a suspension.
            db.lock_installation()?;
            let mut digests = db.prune_sessions(&key_digest, MAX_SESSIONS_PER_KEY - 1, now)?;
            db.insert_session(&digest, &key_digest, expires_at)?;
            digests.push(digest);
            Ok(digests)
        })?;
        Ok(token)
    }

    /// Returns the session token of a `user` whom the identity provider has authenticated. Their
    /// other sessions get the same groups, even if the sign-in is denied.
    pub fn create_user_session(&self, config: &OidcConfig, user: User) -> Result<String> {
        let team =
            (self.keys.authenticate_user(config, &user, None)).map(|principal| principal.owner);
        let (token, now) = (generate_token(), now_ms());
        let digest = compute_digest(token.as_bytes());
        self.update_sessions(|db| {
            db.lock_installation()?;
            let mut digests = db.update_session_groups(&user)?;
            if let Ok(team) = &team {
                digests.extend(db.prune_user_sessions(
                    &user.subject,
                    MAX_SESSIONS_PER_USER - 1,
                    now,
                )?);
                let session = UserSession {
                    user: user.clone(),
                    team: team.clone(),
                    expires_at: now + USER_SESSION_TTL.as_millis() as Millis,
                };
                db.insert_user_session(&digest, &session)?;
                digests.push(digest);
            }
            Ok(digests)
        })?;
        team.map(|_| token).map_err(Error::Denied)
    }

    /// Syncs the change log on a miss, because another node may have just issued `token`. It also does
    /// so if `must_sync` is true.
    pub fn authenticate_session(
        &self,
        token: &[u8],
        oidc_config: Option<&OidcConfig>,
        must_sync: bool,
    ) -> Option<Principal> {
        let authenticate = || self.keys.authenticate_session(token, oidc_config);
        authenticate().filter(|_| !must_sync).or_else(|| {
            drop(self.follower.catch_up());
            authenticate()
        })
    }

    /// Makes the session `token` act for the team `name`, which must be in `memberships`.
    pub fn switch_team(&self, token: &[u8], memberships: &Memberships, name: &str) -> Result<()> {
        let team = (memberships.keys().find(|team| team.as_str() == name))
            .ok_or(Error::Denied(AuthError::NotMember))?;
        let digest = compute_digest(token);
        self.update_sessions(|db| db.set_session_team(&digest, team).map(|()| vec![digest]))
    }

    pub fn delete_session(&self, token: &[u8]) -> Result<()> {
        let digest = compute_digest(token);
        self.update_sessions(|db| db.delete_session(&digest).map(|()| vec![digest]))
    }

    /// Runs `operation` in a transaction, and logs the session digests that it returns as changed.
    fn update_sessions(
        &self,
        mut operation: impl FnMut(&mut DbConnection) -> store::Result<Vec<[u8; 32]>>,
    ) -> Result<()> {
        self.store.write(QueryTimeout::Interactive, |db| {
            let digests = operation(db)?;
            (!digests.is_empty())
                .then(|| db.log_session_changes(&digests))
                .transpose()
        })?;
        // The change is committed. If this sync fails, the next change log poll applies it.
        drop(self.follower.catch_up());
        Ok(())
    }
}

fn generate_token() -> String {
    let mut bytes = [0_u8; 32];
    getrandom::fill(&mut bytes).expect("the system has no source of randomness");
    hex::encode(bytes)
}
