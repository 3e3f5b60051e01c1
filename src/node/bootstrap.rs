//! Builds the services from the settings stored in the database.

use std::sync::Arc;

use super::Error;
use crate::auth::{RateLimit, RateLimiter};
use crate::codes::{CodeAllocator, CodeGenerator, IdAllocator, Strategy};
use crate::resolver::Resolver;
use crate::service::{CoreComponents, LinkPolicy, Services};
use crate::store::{DatabaseLocation, Installation, QueryTimeout, Store};

/// The base URL that commands use until a node has stored one.
const DEFAULT_BASE_URL: &str = "http://127.0.0.1:8080";

/// For a command or a redirect-only node, which use the settings that other nodes stored in
/// `installation`.
pub(super) fn build_services_from_installation(
    core: &CoreComponents,
    installation: &Installation,
    policy: &LinkPolicy,
    limiter: RateLimiter,
    resolver: Option<Resolver>,
) -> Result<Services, Error> {
    let base_url = installation.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL);
    let base_url = base_url.parse().map_err(|_| Error::NoBaseUrl)?;
    let strategy = Strategy::from_number(installation.code_strategy);
    let codes = CodeAllocator::new(
        IdAllocator::Direct(
            core.store.clone(),
            core.follower.clone(),
            Default::default(),
        ),
        CodeGenerator::new(strategy, None, core.store.clone()),
    );
    Ok(Services::new(
        core, policy, base_url, codes, limiter, resolver,
    ))
}

/// Builds the services for a command, which accesses the database directly. Unless
/// `may_initialize` is true, an uninitialized database is an error.
pub fn open_services(
    location: DatabaseLocation,
    policy: &LinkPolicy,
    may_initialize: bool,
) -> Result<Services, Error> {
    let core = CoreComponents::new(Arc::new(Store::new(location)), None, policy, None, None);
    if may_initialize {
        core.store.migrate()
    } else {
        core.store.migrate_existing()
    }?;
    let installation = core
        .store
        .read(QueryTimeout::Interactive, |db| db.get_installation())?;
    core.follower.skip_history()?;
    // A command runs as the administrator, who is exempt from rate limits.
    let rate = RateLimit {
        capacity: 1,
        refill_per_second: 1.0,
    };
    let limiter = RateLimiter::new(rate, None, &installation.secret, core.metrics.clone());
    build_services_from_installation(&core, &installation, policy, limiter, None)
}
