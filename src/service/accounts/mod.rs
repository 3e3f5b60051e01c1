//! Administration of API keys, plans, owners, teams and sessions. Each change is in effect on this node
//! when the call returns, and reaches other nodes through the change log.

mod api_keys;
mod plans;
mod sessions;
mod teams;

use std::sync::Arc;

pub use self::api_keys::{IssuedKey, KeyView, NewKey};
pub use self::plans::{Limits, OwnerChange, OwnerView, PlanView};
pub use self::sessions::{SESSION_TTL, USER_SESSION_TTL};
pub use self::teams::{TeamList, TeamRole, TeamSettings, TeamView};
use super::{CoreComponents, Result, run_admin_transaction};
use crate::auth::{KeyRegistry, Principal, RateLimiter};
use crate::change_log::LogFollower;
use crate::store::{DbConnection, Store};

pub struct AccountService {
    store: Arc<Store>,
    follower: Arc<LogFollower>,
    keys: Arc<KeyRegistry>,
    limiter: Arc<RateLimiter>,
}

impl AccountService {
    pub(super) fn new(core: &CoreComponents, limiter: &Arc<RateLimiter>) -> Self {
        Self {
            store: Arc::clone(&core.store),
            follower: Arc::clone(&core.follower),
            keys: Arc::clone(&core.api_keys),
            limiter: Arc::clone(limiter),
        }
    }

    /// Runs an admin transaction that changes API keys, plans, owners or teams.
    fn update_auth_state<T>(
        &self,
        principal: &Principal,
        operation: impl FnMut(&mut DbConnection) -> Result<T>,
    ) -> Result<T> {
        run_admin_transaction(&self.store, &self.follower, principal, operation, |db| {
            db.log_access_change()
        })
    }
}
