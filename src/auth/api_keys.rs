//! API keys, sessions, teams and plans. Only digests are stored, and every node caches all of them in
//! memory, so an event loop can authenticate a key without blocking, even while the database is
//! unavailable.

use std::str::FromStr;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;

use super::teams::TeamTable;
use super::{Memberships, OidcConfig, Principal, RateLimit, TokenIdentity};
use crate::change_log::{LogEvent, Subscriber};
use crate::model::{Actor, Groups, Millis, Owner, Role, now_ms};
use crate::store::{
    self, Change, LogEntry, Plan, QueryTimeout, Store, StoredKey, User, UserSession,
};

const MIN_KEY_CHARS: usize = 16;
const NEW_KEY_BYTES: usize = 20;

/// A plaintext API key. It implements neither `Debug` nor `Display`, so that it cannot leak into a
/// log.
#[derive(Clone)]
pub struct ApiKey(String);

impl ApiKey {
    pub fn generate() -> Self {
        let mut bytes = [0_u8; NEW_KEY_BYTES];
        getrandom::fill(&mut bytes).expect("the system has no source of randomness");
        Self(format!("carom_{}", hex::encode(bytes)))
    }

    /// Returns the database record for this key, which contains only its digest.
    pub fn to_stored_key(&self, owner: Owner, role: Role, name: Option<String>) -> StoredKey {
        StoredKey {
            digest: compute_digest(self.0.as_bytes()),
            owner,
            role,
            name,
            created_at: now_ms(),
            revoked_at: None,
        }
    }

    pub fn expose_secret(&self) -> &str {
        &self.0
    }
}

impl FromStr for ApiKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.len() < MIN_KEY_CHARS || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!(
                "needs at least {MIN_KEY_CHARS} ASCII characters, and no space"
            ));
        }
        Ok(Self(text.to_owned()))
    }
}

/// The reason that authentication failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthError {
    #[error("this node has not reached its database yet")]
    Starting,
    #[error("the API key is not known")]
    UnknownKey,
    #[error("the owner is suspended")]
    Suspended,
    #[error("you are not a member of this team")]
    NotMember,
    #[error("none of your groups is a team; ask an administrator for access")]
    NoTeam,
}

pub struct KeyRegistry {
    store: Arc<Store>,
    /// The digest of this node's configured admin key, which is not in the database.
    configured_digest: Option<[u8; 32]>,
    /// `None` until first loaded from the database.
    snapshot: RwLock<Option<AuthSnapshot>>,
}

struct AuthSnapshot {
    principals: HashMap<[u8; 32], Principal>,
    /// Maps the digest of a session token to the digest of its API key and its expiry time.
    sessions: HashMap<[u8; 32], ([u8; 32], Millis)>,
    user_sessions: HashMap<[u8; 32], Arc<UserSession>>,
    teams: TeamTable,
    plans: HashMap<String, Plan>,
    plan_names: HashMap<Owner, String>,
    suspended_owners: HashSet<Owner>,
}

impl AuthSnapshot {
    /// Omits suspended teams.
    fn list_memberships(&self, groups: &Groups, admin_group: Option<&str>) -> Memberships {
        let mut memberships = self.teams.list_memberships(groups, admin_group);
        memberships.retain(|team, _| !self.suspended_owners.contains(team));
        memberships
    }

    fn check_not_suspended(&self, principal: Principal) -> Result<Principal, AuthError> {
        match self.suspended_owners.contains(&principal.owner) {
            true => Err(AuthError::Suspended),
            false => Ok(principal),
        }
    }
}

impl KeyRegistry {
    pub fn new(store: Arc<Store>, configured_key: Option<&ApiKey>) -> Self {
        let configured_digest = configured_key.map(|key| compute_digest(key.0.as_bytes()));
        Self {
            store,
            configured_digest,
            snapshot: RwLock::default(),
        }
    }

    /// Compares digests, so timing reveals nothing about a key.
    pub fn authenticate_key(&self, key: &[u8]) -> Result<Principal, AuthError> {
        self.find_principal(compute_digest(key))
    }

    /// Returns the principal of the API key or user for which the session `token` was issued. A
    /// user's session is valid only with the issuer that authenticated the user.
    pub fn authenticate_session(
        &self,
        token: &[u8],
        oidc_config: Option<&OidcConfig>,
    ) -> Option<Principal> {
        let digest = compute_digest(token);
        let user_session = self
            .snapshot
            .read()
            .as_ref()?
            .user_sessions
            .get(&digest)
            .cloned();
        if let Some(session) = user_session {
            let config = oidc_config.filter(|config| *config.issuer == session.user.issuer)?;
            let principal = self.authenticate_user(config, &session.user, Some(&session.team));
            return principal.ok().filter(|_| now_ms() < session.expires_at);
        }
        let (key_digest, expires_at) = *self.snapshot.read().as_ref()?.sessions.get(&digest)?;
        self.find_principal(key_digest)
            .ok()
            .filter(|_| now_ms() < expires_at)
    }

    fn find_principal(&self, digest: [u8; 32]) -> Result<Principal, AuthError> {
        if self.configured_digest == Some(digest) {
            return Ok(Principal {
                actor: Actor::ConfiguredKey,
                ..Principal::ADMIN
            });
        }
        let snapshot = self.snapshot.read();
        let snapshot = snapshot.as_ref().ok_or(AuthError::Starting)?;
        snapshot.check_not_suspended(
            snapshot
                .principals
                .get(&digest)
                .ok_or(AuthError::UnknownKey)?
                .clone(),
        )
    }

    /// Returns the principal of `user` in `preferred_team` if they are a member, or else in the team
    /// in which they have the highest role.
    pub fn authenticate_user(
        &self,
        config: &OidcConfig,
        user: &User,
        preferred_team: Option<&Owner>,
    ) -> Result<Principal, AuthError> {
        let snapshot = self.snapshot.read();
        let snapshot = snapshot.as_ref().ok_or(AuthError::Starting)?;
        if snapshot.suspended_owners.contains(&user.subject) {
            return Err(AuthError::Suspended);
        }
        let memberships = snapshot.list_memberships(&user.groups, config.admin_group.as_deref());
        let (owner, role) = (memberships.into_iter().rev())
            .max_by_key(|(team, role)| (Some(team) == preferred_team, *role))
            .ok_or(AuthError::NoTeam)?;
        Ok(Principal {
            owner,
            role,
            actor: Actor::User(user.name.as_str().into()),
            groups: user.groups.clone(),
        })
    }

    /// Returns the principal for a verified JWT, which acts for `team` or else for its subject.
    pub fn authenticate_token(
        &self,
        TokenIdentity { subject, groups }: TokenIdentity,
        team: Option<Owner>,
    ) -> Result<Principal, AuthError> {
        let snapshot = self.snapshot.read();
        let snapshot = snapshot.as_ref().ok_or(AuthError::Starting)?;
        if snapshot.suspended_owners.contains(&subject) {
            return Err(AuthError::Suspended);
        }
        let actor = Actor::Token(subject.as_str().into());
        let requires_membership = team.is_some() || snapshot.teams.requires_membership(&subject);
        let owner = team.unwrap_or(subject);
        let role = match requires_membership {
            true => (snapshot
                .teams
                .list_memberships(&groups, None)
                .remove(&owner))
            .ok_or(AuthError::NotMember)?,
            false => Role::Write,
        };
        snapshot.check_not_suspended(Principal {
            owner,
            role,
            actor,
            groups,
        })
    }

    /// Returns the teams that `principal` can select.
    pub fn list_memberships(
        &self,
        principal: &Principal,
        admin_group: Option<&str>,
    ) -> Memberships {
        (self.snapshot.read().as_ref())
            .map(|snapshot| snapshot.list_memberships(&principal.groups, admin_group))
            .unwrap_or_default()
    }

    /// Whether this node has a configured admin key, which is not in the database.
    pub fn has_configured_key(&self) -> bool {
        self.configured_digest.is_some()
    }

    /// Returns the link creation rate limit of the plan of `owner`, if it has one.
    pub fn get_create_rate_limit(&self, owner: &Owner) -> Option<RateLimit> {
        if owner.is_built_in() {
            return None;
        }
        let snapshot = self.snapshot.read();
        let AuthSnapshot {
            plans, plan_names, ..
        } = snapshot.as_ref()?;
        let plan = plans.get(plan_names.get(owner).map_or("default", String::as_str))?;
        let capacity = u32::try_from(plan.creates_per_minute?.max(1)).ok()?;
        Some(RateLimit {
            capacity,
            refill_per_second: f64::from(capacity) / 60.0,
        })
    }

    /// Creates the installation's first API key, unless this node has a configured key or the
    /// database has ever had one. The key is committed only after `publish_key` has made it
    /// available to the operator.
    pub fn create_initial_key<E: From<store::Error>>(
        &self,
        mut publish_key: impl FnMut(&ApiKey) -> Result<(), E>,
    ) -> Result<Option<ApiKey>, E> {
        if self.has_configured_key() {
            return Ok(None);
        }
        let stored_keys = self
            .store
            .read(QueryTimeout::Interactive, |db| db.list_api_keys())?;
        if !stored_keys.is_empty() {
            if !stored_keys
                .iter()
                .any(|key| key.is_active() && key.role == Role::Admin)
            {
                tracing::warn!("there is no admin key: `carom keys create --role admin` makes one");
            }
            return Ok(None);
        }
        let key = ApiKey::generate();
        let is_first_key = self.store.write(QueryTimeout::Background, |db| {
            db.lock_installation()?;
            let is_first_key = db.list_api_keys()?.is_empty();
            if is_first_key {
                db.add_api_key(&key.to_stored_key(
                    Owner::ADMIN,
                    Role::Admin,
                    Some("first".into()),
                ))?;
                publish_key(&key)?;
                db.log_access_change()?;
            }
            Ok::<_, E>(is_first_key)
        })?;
        Ok(is_first_key.then_some(key))
    }
}

impl Subscriber for KeyRegistry {
    fn handle_event(&self, event: LogEvent) -> store::Result<()> {
        match event {
            _ if event.affects_table(Change::Access) => self.reload_snapshot(),
            LogEvent::Entries(entries) => self.reload_sessions(entries),
            _ => Ok(()),
        }
    }
}

impl KeyRegistry {
    /// Reloads only the sessions that `entries` changed.
    fn reload_sessions(&self, entries: &[LogEntry]) -> store::Result<()> {
        let digests = Vec::from_iter(entries.iter().flat_map(LogEntry::session_digests));
        if digests.is_empty() {
            return Ok(());
        }
        let (sessions, user_sessions) = self.store.read(QueryTimeout::Interactive, |db| {
            Ok((db.get_sessions(&digests)?, db.get_user_sessions(&digests)?))
        })?;
        if let Some(snapshot) = &mut *self.snapshot.write() {
            for digest in &digests {
                snapshot.sessions.remove(digest);
                snapshot.user_sessions.remove(digest);
            }
            snapshot.sessions.extend(sessions);
            snapshot
                .user_sessions
                .extend(user_sessions.into_iter().map(share_session));
        }
        Ok(())
    }

    fn reload_snapshot(&self) -> store::Result<()> {
        let to_entry = |key: StoredKey| {
            (
                key.digest,
                Principal {
                    owner: key.owner,
                    role: key.role,
                    groups: Groups::NONE,
                    actor: Actor::Key {
                        id: std::array::from_fn(|index| key.digest[index]),
                        name: key.name.map(Into::into),
                    },
                },
            )
        };
        let snapshot = self.store.read(QueryTimeout::Interactive, |db| {
            Ok(AuthSnapshot {
                principals: db
                    .list_api_keys()?
                    .into_iter()
                    .filter(StoredKey::is_active)
                    .map(to_entry)
                    .collect(),
                sessions: db.list_sessions()?.into_iter().collect(),
                user_sessions: db
                    .list_user_sessions()?
                    .into_iter()
                    .map(share_session)
                    .collect(),
                teams: TeamTable::load(db)?,
                plans: db
                    .list_plans()?
                    .into_iter()
                    .map(|plan| (plan.name.clone(), plan))
                    .collect(),
                plan_names: db.list_plan_assignments()?.into_iter().collect(),
                suspended_owners: db.list_suspended_owners()?.into_iter().collect(),
            })
        })?;
        // The previous snapshot is freed after releasing the lock, which event loops acquire.
        let previous = self.snapshot.write().replace(snapshot);
        drop(previous);
        Ok(())
    }
}

fn share_session((digest, session): ([u8; 32], UserSession)) -> ([u8; 32], Arc<UserSession>) {
    (digest, Arc::new(session))
}

pub fn compute_digest(key: &[u8]) -> [u8; 32] {
    let hash = digest(&SHA256, key);
    std::array::from_fn(|index| hash.as_ref()[index])
}
