//! The service layer: the single implementation of all business rules and authorization.
//!
//! Each service has private fields. [`Services`] contains one instance of each.

mod accounts;
mod analytics;
mod analytics_csv;
mod audit;
mod certificates;
mod core_components;
mod domain_files;
mod domains;
pub mod field_table;
pub mod import_export;
mod links;
pub mod moderation;
pub mod redirect_maps;
pub mod statistics;
mod webhooks;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use self::accounts::{
    AccountService, IssuedKey, KeyView, Limits, NewKey, OwnerChange, OwnerView, PlanView,
    SESSION_TTL, TeamList, TeamRole, TeamSettings, TeamView, USER_SESSION_TTL,
};
pub use self::analytics::{AnalyticsService, Overview, TimeRangeQuery, TopLink};
pub use self::analytics_csv::{AnalyticsTable, CSV_MEDIA_TYPE};
pub use self::audit::{AuditEntryView, AuditFilter, AuditPage, AuditService};
pub use self::certificates::{
    CertificateList, CertificateService, CertificateState, CertificateView,
};
pub use self::core_components::{CoreComponents, LinkPolicy};
pub use self::domain_files::{
    DomainFileList, DomainFileService, DomainFileView, MAX_DOMAIN_FILE_BYTES, NewDomainFile,
};
pub use self::domains::{DomainService, DomainTargets, DomainView, NewDomain};
pub use self::import_export::import::importer::{ImportOutcome, Importer, StoredImport};
pub use self::import_export::import::validation::{ImportedLink, PassThrough, scope_to_owner};
pub use self::links::LinkService;
pub use self::links::click_limit::{
    ClickClaim, ClickDecision, consume_click_limit, find_granted_records,
};
pub use self::links::click_order::ListSort;
pub use self::links::create::CreatedLink;
pub use self::links::deleted::RESTORE_PERIOD_DAYS;
pub use self::links::fields::{Clearable, Fields};
pub use self::links::list::{
    LinkFilter, ListState, ListedLink, ListedView, MAX_PAGE_ITEMS, Page, Pagination, TagCount,
};
pub use self::links::qr::QrFormat;
pub use self::links::ranking::LinkRanking;
pub use self::links::scan::LinkScan;
pub use self::links::target_validation::TargetValidator;
pub use self::links::update::LinkUpdate;
pub use self::links::validation::{CodeSource, Idempotency, ValidatedLink};
pub use self::links::view::{FlagView, LinkView, StatsView, to_timestamp};
pub use self::moderation::sweep::BrokenLinkPolicy;
pub use self::moderation::{FlagCounts, ModerationService};
use self::redirect_maps::RedirectMapService;
use self::statistics::StatisticsService;
pub use self::webhooks::WebhookService;
use crate::auth::{AuthError, Principal, RateLimiter};
use crate::change_log::LogFollower;
use crate::codes::CodeAllocator;
use crate::model::{BaseUrl, Link, LinkState, LogPosition, Role};
use crate::resolver::Resolver;
use crate::safety::Prober;
use crate::store::{self, DbConnection, QueryTimeout, Store};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{field} {reason}")]
    Invalid { field: String, reason: String },
    #[error("{field} needs an API key")]
    ApiKeyRequired { field: &'static str },
    #[error("this needs a key with the role {}", if *.0 == Role::Admin { "admin" } else { "write" })]
    RoleRequired(Role),
    #[error("domain {0} is restricted to other owners")]
    DomainRestricted(String),
    #[error(transparent)]
    Denied(AuthError),
    #[error("the owner has as many links as its plan allows")]
    QuotaExceeded,
    #[error("too many new links; wait {} s", .0.as_secs_f64().ceil())]
    RateLimited(Duration),
    #[error("the owner's plan allows {0} new links a minute, which is also the maximum batch size")]
    BatchExceedsRateLimit(u32),
    #[error("alias is taken")]
    AliasTaken,
    #[error("no free code was found in ten tries")]
    NoFreeCode,
    #[error("this Idempotency-Key was used for a different request")]
    IdempotencyKeyReused,
    #[error("there is no such link")]
    NotFound,
    /// For every resource other than a link.
    #[error("there is no such {0}")]
    ResourceNotFound(&'static str),
    /// The request conflicts with stored state.
    #[error("{0}")]
    Conflict(String),
    /// The resource is not in the state that the request requires.
    #[error("{0}")]
    PreconditionFailed(String),
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl Error {
    pub fn invalid_field(field: impl Into<String>, reason: impl ToString) -> Self {
        Self::Invalid {
            field: field.into(),
            reason: reason.to_string(),
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A node's services, published once after its first database connection.
pub type SharedServices = Arc<OnceLock<Services>>;

pub struct Services {
    pub links: Arc<LinkService>,
    pub accounts: AccountService,
    pub moderation: Arc<ModerationService>,
    pub domains: DomainService,
    pub domain_files: DomainFileService,
    pub certificates: CertificateService,
    pub redirect_maps: RedirectMapService,
    pub webhooks: WebhookService,
    pub analytics: AnalyticsService,
    pub audit: AuditService,
    pub statistics: StatisticsService,
    pub targets: Arc<TargetValidator>,
    pub limiter: Arc<RateLimiter>,
    /// For imports and dumps, which span several services.
    store: Arc<Store>,
}

impl Services {
    pub fn new(
        core: &CoreComponents,
        policy: &LinkPolicy,
        base_url: BaseUrl,
        codes: CodeAllocator,
        limiter: RateLimiter,
        resolver: Option<Resolver>,
    ) -> Self {
        let targets = Arc::new(TargetValidator {
            base_url,
            schemes: policy.schemes.clone(),
            domains: Arc::clone(&core.domains),
            url_filter: Arc::clone(&core.url_filter),
            prober: policy.probe_networks.clone().map(Prober::new),
        });
        let limiter = Arc::new(limiter);
        let links = Arc::new(LinkService::new(core, &targets, &limiter, codes, resolver));
        Self {
            accounts: AccountService::new(core, &limiter),
            moderation: Arc::new(ModerationService::new(core, &targets, &limiter, &links)),
            domains: DomainService::new(core, &targets),
            redirect_maps: RedirectMapService::new(core, &targets),
            domain_files: DomainFileService::new(core),
            certificates: CertificateService::new(core),
            webhooks: WebhookService::new(core),
            analytics: AnalyticsService::new(core, &targets),
            audit: AuditService::new(core),
            statistics: StatisticsService::new(core, &targets),
            store: Arc::clone(&core.store),
            links,
            targets,
            limiter,
        }
    }
}

pub fn require_role(principal: &Principal, role: Role) -> Result<()> {
    if principal.role >= role {
        Ok(())
    } else {
        Err(Error::RoleRequired(role))
    }
}

/// Returns `NotFound` both for a missing link and for one that `principal` may not see.
fn require_visible(principal: &Principal, link: Option<Link>) -> Result<Link> {
    link.filter(|link| link.state != LinkState::Deleted)
        .filter(|link| {
            principal
                .owner_scope()
                .is_none_or(|owner| link.owner == *owner)
        })
        .ok_or(Error::NotFound)
}

/// Runs `operation` under the installation lock. Admin transactions are serialized, so what
/// `operation` has checked is still true at commit.
fn run_admin_transaction<T>(
    store: &Store,
    follower: &LogFollower,
    principal: &Principal,
    mut operation: impl FnMut(&mut DbConnection) -> Result<T>,
    log_change: fn(&mut DbConnection) -> store::Result<LogPosition>,
) -> Result<T> {
    require_role(principal, Role::Admin)?;
    let result = store.write(QueryTimeout::Interactive, |db| {
        db.lock_installation()?;
        let result = operation(db)?;
        log_change(db)?;
        Ok::<_, Error>(result)
    })?;
    // The change is committed. If this sync fails, the next change log poll applies it.
    drop(follower.catch_up());
    Ok(result)
}
