//! Plans and their assignment to owners.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::Principal;
use crate::model::{Owner, Role};
use crate::service::audit::write_admin_entry;
use crate::service::links::fields::deserialize_clearable;
use crate::service::{AccountService, Clearable, Error, Page, Pagination, Result, require_role};
use crate::store::{DbConnection, Plan, QueryTimeout, StoredOwner};

/// The plan of every owner that has none assigned.
const DEFAULT_PLAN: &str = "default";
const MAX_PLAN_NAME_BYTES: usize = 64;
const MAX_CREATES_PER_MINUTE: i64 = 1_000_000_000;

/// A null or omitted limit means unlimited.
#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    /// How many links an owner may have. Deleted ones do not count.
    #[schema(minimum = 0)]
    pub max_links: Option<i64>,
    /// Also the maximum batch size.
    #[schema(minimum = 1, maximum = 1_000_000_000)]
    pub creates_per_minute: Option<i64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanView {
    pub name: String,
    pub max_links: Option<i64>,
    pub creates_per_minute: Option<i64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct OwnerView {
    pub name: String,
    /// Null if no plan is assigned. The plan named `default` then applies, if it exists.
    pub plan: Option<String>,
    /// How many links it has. Null for `admin` and `anonymous`, whose links are not counted.
    pub links: Option<i64>,
    /// The effective limits.
    pub max_links: Option<i64>,
    pub creates_per_minute: Option<i64>,
    /// Its keys and tokens are rejected. Its links keep redirecting.
    pub suspended: bool,
}

/// An omitted field is unchanged.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OwnerChange {
    /// Null unassigns the owner's plan.
    #[serde(deserialize_with = "deserialize_clearable")]
    #[schema(value_type = Option<String>)]
    pub plan: Clearable<String>,
    pub suspended: Option<bool>,
}

impl AccountService {
    pub fn list_plans(&self, principal: &Principal) -> Result<Vec<PlanView>> {
        require_role(principal, Role::Admin)?;
        let plans = self
            .store
            .read(QueryTimeout::Interactive, |db| db.list_plans())?;
        Ok(plans.into_iter().map(PlanView::from_stored).collect())
    }

    /// Adds a plan, or replaces its limits. Owners that exceed a new quota keep their links.
    pub fn put_plan(&self, principal: &Principal, name: &str, limits: Limits) -> Result<PlanView> {
        if !is_plan_name(name) {
            let reason =
                format!("must be 1 to {MAX_PLAN_NAME_BYTES} ASCII letters, digits, '-' or '_'");
            return Err(Error::invalid_field("name", reason));
        }
        if limits.max_links.is_some_and(i64::is_negative) {
            return Err(Error::invalid_field("maxLinks", "cannot be negative"));
        }
        let valid_rates = 1..=MAX_CREATES_PER_MINUTE;
        if (limits.creates_per_minute).is_some_and(|rate| !valid_rates.contains(&rate)) {
            let reason = format!("must be from 1 to {MAX_CREATES_PER_MINUTE}");
            return Err(Error::invalid_field("createsPerMinute", reason));
        }
        let plan = Plan {
            name: name.to_owned(),
            max_links: limits.max_links,
            creates_per_minute: limits.creates_per_minute,
        };
        self.update_auth_state(principal, |db| {
            let (old, new) = (find_plan(db, name)?, PlanView::from_stored(plan.clone()));
            write_admin_entry(db, principal, "plan.set", name, old, new)?;
            Ok(db.upsert_plan(&plan)?)
        })?;
        Ok(PlanView::from_stored(plan))
    }

    /// Rejects a plan that is assigned to an owner, whose limits would otherwise change silently.
    pub fn remove_plan(&self, principal: &Principal, name: &str) -> Result<()> {
        self.update_auth_state(principal, |db| {
            let old = find_plan(db, name)?.ok_or(Error::ResourceNotFound("plan"))?;
            db.remove_plan(name)?;
            write_admin_entry(db, principal, "plan.remove", name, old, ())?;
            match db
                .list_plan_assignments()?
                .iter()
                .find(|(_, plan)| plan == name)
            {
                Some((owner, _)) => Err(Error::Conflict(format!(
                    "the owner {owner} is on this plan: give it another first"
                ))),
                None => Ok(()),
            }
        })
    }

    /// Lists every owner that has had a key, a link or a plan, except the two built-in owners.
    pub fn list_owners(
        &self,
        principal: &Principal,
        paging: &Pagination,
    ) -> Result<Page<OwnerView>> {
        require_role(principal, Role::Admin)?;
        let after_name = paging.decode_name_cursor()?;
        let fetch_owners = |limit| {
            let (owners, plans) = self.store.read(QueryTimeout::Interactive, |db| {
                Ok((db.list_owners_after(&after_name, limit)?, db.list_plans()?))
            })?;
            let to_view = |owner| OwnerView::from_stored(owner, &plans);
            Ok(owners.into_iter().map(to_view).collect())
        };
        paging.fetch_page(fetch_owners, |owner: &OwnerView| owner.name.clone())
    }

    /// Any principal may read its own owner; other owners require the admin role.
    pub fn get_owner(&self, principal: &Principal, name: &str) -> Result<OwnerView> {
        let name: Owner = name.parse().map_err(|_| Error::ResourceNotFound("owner"))?;
        if name != principal.owner {
            require_role(principal, Role::Admin)?;
        }
        let (stored_owner, plans) = (self.store).read(QueryTimeout::Interactive, |db| {
            Ok((db.get_owner(&name)?, db.list_plans()?))
        })?;
        let exists_implicitly = name.is_built_in() || name == principal.owner;
        let default_owner = exists_implicitly.then_some(StoredOwner {
            name,
            plan: None,
            link_count: 0,
            is_suspended: false,
        });
        let owner = stored_owner
            .or(default_owner)
            .ok_or(Error::ResourceNotFound("owner"))?;
        Ok(OwnerView::from_stored(owner, &plans))
    }

    /// An owner can have a plan, or be suspended, before its first key or token.
    pub fn edit_owner(
        &self,
        principal: &Principal,
        name: &str,
        change: &OwnerChange,
    ) -> Result<OwnerView> {
        let owner: Owner = name
            .parse()
            .map_err(|error| Error::invalid_field("owner", error))?;
        if owner.is_built_in() {
            return Err(Error::invalid_field(
                "owner",
                "is built in: it has no plan, and cannot be suspended",
            ));
        }
        if change.plan.is_none() && change.suspended.is_none() {
            return Err(Error::invalid_field("plan", "or suspended must be given"));
        }
        self.update_auth_state(principal, |db| {
            let old = describe_owner(db, &owner)?;
            if let Some(plan) = change.plan.as_ref().map(Option::as_deref) {
                let plans = db.list_plans()?;
                if plan.is_some_and(|name| plans.iter().all(|plan| plan.name != name)) {
                    return Err(Error::invalid_field("plan", "does not exist"));
                }
                db.set_plan(&owner, plan)?;
            }
            if let Some(is_suspended) = change.suspended {
                db.set_suspended(&owner, is_suspended)?;
            }
            if change.suspended == Some(true) {
                db.delete_sessions_by_owner(&owner)?;
            }
            let new = describe_owner(db, &owner)?;
            write_admin_entry(db, principal, "owner.edit", owner.as_str(), old, new)
        })?;
        self.get_owner(principal, name)
    }
}

fn find_plan(db: &mut DbConnection, name: &str) -> Result<Option<PlanView>> {
    let plan = db.list_plans()?.into_iter().find(|plan| plan.name == name);
    Ok(plan.map(PlanView::from_stored))
}

/// Returns the fields of an [`OwnerChange`].
fn describe_owner(db: &mut DbConnection, name: &Owner) -> Result<serde_json::Value> {
    let (plan, is_suspended) = db
        .get_owner(name)?
        .map(|owner| (owner.plan, owner.is_suspended))
        .unwrap_or_default();
    Ok(serde_json::json!({ "plan": plan, "suspended": is_suspended }))
}

fn is_plan_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    (1..=MAX_PLAN_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed)
}

impl PlanView {
    fn from_stored(plan: Plan) -> Self {
        Self {
            name: plan.name,
            max_links: plan.max_links,
            creates_per_minute: plan.creates_per_minute,
        }
    }
}

impl OwnerView {
    fn from_stored(owner: StoredOwner, plans: &[Plan]) -> Self {
        let is_counted = !owner.name.is_built_in();
        let name = owner.plan.as_deref().unwrap_or(DEFAULT_PLAN);
        let plan = plans.iter().find(|plan| is_counted && plan.name == name);
        Self {
            name: owner.name.to_string(),
            links: is_counted.then_some(owner.link_count),
            max_links: plan.and_then(|plan| plan.max_links),
            creates_per_minute: plan.and_then(|plan| plan.creates_per_minute),
            plan: owner.plan,
            suspended: owner.is_suspended,
        }
    }
}
