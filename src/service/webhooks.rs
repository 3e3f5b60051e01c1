//! Authorization for webhook management.

use crate::auth::Principal;
use crate::model::Role;
use crate::service::{CoreComponents, Error, Result, require_role};
use crate::webhooks::{self, Webhooks};

pub struct WebhookService {
    core: CoreComponents,
}

impl WebhookService {
    pub(super) fn new(core: &CoreComponents) -> Self {
        Self { core: core.clone() }
    }

    /// Runs `operation` if `principal` has the admin role.
    pub fn run_as_admin<T>(
        &self,
        principal: &Principal,
        operation: impl FnOnce(&Webhooks) -> Result<T, webhooks::Error>,
    ) -> Result<T> {
        require_role(principal, Role::Admin)?;
        let result = operation(&self.core.webhooks).map_err(|error| match error {
            webhooks::Error::Invalid { field, reason } => Error::invalid_field(field, reason),
            webhooks::Error::TooMany => Error::Conflict(error.to_string()),
            webhooks::Error::NotFound => Error::ResourceNotFound("webhook"),
            webhooks::Error::Store(error) => error.into(),
        })?;
        // Any change is committed. If this sync fails, the next change log poll applies it.
        drop(self.core.follower.catch_up());
        Ok(result)
    }
}
