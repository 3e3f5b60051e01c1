//! The redirect map service: validates, stores, activates and lists the versions of a domain's map.
//!
//! Every operation needs the admin role. A version is immutable, and a domain has at most one active
//! version, which changes in a single transaction.

mod activation;
mod apply;
mod explain;
mod link_conflicts;
mod listing;
mod loops;
mod report;
mod tracer;
mod validation;

use std::sync::Arc;

pub use self::activation::MAX_VERSIONS;
pub use self::apply::{ApplyOptions, RollbackOptions};
pub use self::explain::{Explanation, HopKind, HopView};
pub use self::listing::{ListedRule, RulePage, VersionList, VersionView};
pub use self::report::{
    ApplyOutcome, ApplyReport, DiagnosticSummary, DiagnosticView, DiffView, RuleChange, RuleView,
};
pub use self::validation::{CheckedMap, check_file};
use crate::auth::Principal;
use crate::model::{Domain, Role};
use crate::resolver::domain_registry::ActiveMap;
use crate::service::{CoreComponents, Error, Result, TargetValidator, require_role};
use crate::store::{MapVersion, QueryTimeout, StoredDomain};

/// The state that a domain's map must be in for a change to proceed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Precondition {
    #[default]
    None,
    AnyVersion,
    /// The active version is one of these. Version 0 means that the domain has no map.
    Versions(Vec<i64>),
}

pub struct RedirectMapService {
    core: CoreComponents,
    targets: Arc<TargetValidator>,
}

/// A snapshot of the stored state that an operation on one domain's map depends on.
struct MapState {
    /// The caller, which is an administrator.
    principal: Principal,
    host: String,
    /// Every registered domain.
    domains: Vec<StoredDomain>,
    /// The versions of `host`'s map, newest first.
    versions: Vec<MapVersion>,
}

impl RedirectMapService {
    pub(super) fn new(core: &CoreComponents, targets: &Arc<TargetValidator>) -> Self {
        Self {
            core: core.clone(),
            targets: Arc::clone(targets),
        }
    }

    /// Authorizes `principal` and reads the state. The domain need not be registered.
    fn read_state(&self, principal: &Principal, host: &str) -> Result<MapState> {
        require_role(principal, Role::Admin)?;
        let domain: Domain = host
            .parse()
            .map_err(|error| Error::invalid_field("domain", error))?;
        let host = domain.host().unwrap_or_default();
        let state = self
            .core
            .store
            .read_snapshot(QueryTimeout::Interactive, |db| {
                Ok::<_, Error>(MapState {
                    principal: principal.clone(),
                    host: host.to_owned(),
                    domains: db.list_domains()?,
                    versions: db.list_map_versions(host)?,
                })
            })?;
        // The registry's maps and the blocked domains are then no older than the snapshot.
        self.core.follower.catch_up()?;
        Ok(state)
    }

    /// Returns the state together with the compiled map of its active version.
    fn read_state_and_map(
        &self,
        principal: &Principal,
        host: &str,
    ) -> Result<(MapState, Option<Arc<ActiveMap>>)> {
        retry_on_concurrent_change(|| {
            let state = self.read_state(principal, host)?;
            let map = self.core.domains.get_map(&state.host)?;
            let is_consistent = map.as_ref().map(|map| map.id) == state.get_active_id();
            Ok(is_consistent.then_some((state, map)))
        })
    }
}

impl MapState {
    fn find_domain(&self) -> Option<&StoredDomain> {
        self.domains.iter().find(|domain| domain.host == self.host)
    }

    fn require_domain(&self) -> Result<&StoredDomain> {
        self.find_domain().ok_or(Error::ResourceNotFound("domain"))
    }

    fn get_active_id(&self) -> Option<i64> {
        self.find_domain()?.map_id
    }

    fn get_active_version(&self) -> Option<&MapVersion> {
        let active_id = self.get_active_id()?;
        self.versions.iter().find(|version| version.id == active_id)
    }

    fn get_active_number(&self) -> Option<i64> {
        self.get_active_version().map(|version| version.number)
    }

    fn check_precondition(&self, precondition: &Precondition) -> Result<()> {
        let active_number = self.get_active_number();
        let is_satisfied = match precondition {
            Precondition::None => true,
            Precondition::AnyVersion => active_number.is_some(),
            Precondition::Versions(numbers) => numbers.contains(&active_number.unwrap_or(0)),
        };
        match active_number {
            _ if is_satisfied => Ok(()),
            Some(number) => Err(Error::PreconditionFailed(format!(
                "the active version of the redirect map is {number}"
            ))),
            None => Err(Error::PreconditionFailed(
                "the domain has no redirect map".into(),
            )),
        }
    }
}

/// Repeats `attempt` while it returns `None`, which means that the state it read has changed.
fn retry_on_concurrent_change<T>(mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    const MAX_ATTEMPTS: usize = 5;
    (0..MAX_ATTEMPTS)
        .find_map(|_| attempt().transpose())
        .unwrap_or_else(|| {
            Err(Error::Conflict(
                "the redirect map is being changed concurrently; try again".into(),
            ))
        })
}
