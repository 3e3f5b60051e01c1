//! The administrator's choice of the identity provider's groups that are teams.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::auth::Principal;
use crate::model::{Groups, Owner, Role};
use crate::service::audit::write_admin_entry;
use crate::service::{AccountService, Error, Result, require_role};
use crate::store::{QueryTimeout, TeamGroup};

const MAX_TEAM_GROUPS: usize = 10_000;

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TeamRole {
    Read,
    Write,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TeamSettings {
    /// The team's name, which owns its links. If omitted, it is unchanged, or else the group's name.
    pub owner: Option<String>,
    pub role: TeamRole,
}

#[derive(Serialize, ToSchema)]
pub struct TeamView {
    /// A value of the groups claim.
    pub group: String,
    pub owner: String,
    pub role: Role,
}

#[derive(Serialize, ToSchema)]
pub struct TeamList {
    pub teams: Vec<TeamView>,
}

impl AccountService {
    /// Sorted by owner and group.
    pub fn list_teams(&self, principal: &Principal) -> Result<TeamList> {
        require_role(principal, Role::Admin)?;
        let teams = (self.store).read(QueryTimeout::Interactive, |db| db.list_team_groups())?;
        Ok(TeamList {
            teams: teams.iter().map(TeamView::from_stored).collect(),
        })
    }

    /// Makes the members of `group` members of a team, or changes their team or role.
    pub fn put_team(
        &self,
        principal: &Principal,
        group: &str,
        settings: &TeamSettings,
    ) -> Result<TeamView> {
        Groups::validate_name(group).map_err(|reason| Error::invalid_field("group", reason))?;
        let role = match settings.role {
            TeamRole::Read => Role::Read,
            TeamRole::Write => Role::Write,
        };
        self.update_auth_state(principal, |db| {
            let teams = db.list_team_groups()?;
            let old = teams.iter().find(|team| team.group == group);
            if old.is_none() && teams.len() >= MAX_TEAM_GROUPS {
                let message = format!("at most {MAX_TEAM_GROUPS} groups can be teams");
                return Err(Error::Conflict(message));
            }
            let owner: Owner = (settings.owner.as_deref())
                .unwrap_or(old.map_or(group, |team| team.owner.as_str()))
                .parse()
                .map_err(|reason| Error::invalid_field("owner", reason))?;
            if owner.is_built_in() {
                let reason = format!("cannot be {owner}, which is built in");
                return Err(Error::invalid_field("owner", reason));
            }
            // An existing owner may be the subject of tokens, which keep their access.
            if db.get_owner(&owner)?.is_none() {
                db.add_team_owner(&owner)?;
                db.add_link_counts([(&owner, 0)])?;
            }
            let team = TeamGroup {
                group: group.to_owned(),
                owner,
                role,
            };
            db.upsert_team_group(&team)?;
            let (old, new) = (old.map(TeamView::from_stored), TeamView::from_stored(&team));
            write_admin_entry(db, principal, "team.set", group, old, &new)?;
            Ok(new)
        })
    }

    /// Ends the access of the members of `group`. The team's links and keys remain.
    pub fn remove_team(&self, principal: &Principal, group: &str) -> Result<()> {
        self.update_auth_state(principal, |db| {
            let teams = db.list_team_groups()?;
            let old = (teams.iter().find(|team| team.group == group))
                .map(TeamView::from_stored)
                .ok_or(Error::ResourceNotFound("team"))?;
            db.remove_team_group(group)?;
            write_admin_entry(db, principal, "team.remove", group, old, ())
        })
    }
}

impl TeamView {
    fn from_stored(team: &TeamGroup) -> Self {
        Self {
            group: team.group.clone(),
            owner: team.owner.to_string(),
            role: team.role,
        }
    }
}
