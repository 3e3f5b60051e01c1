//! Team membership: the owners for which a user may act, and with which role.
//!
//! It is derived from the user's groups on every request, so a change to a team applies to existing
//! sessions and tokens.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::model::{Groups, Owner, Role};
use crate::store::{self, DbConnection, TeamGroup};

/// A user's role in each of their teams.
pub type Memberships = BTreeMap<Owner, Role>;

pub(super) struct TeamTable {
    by_group: HashMap<String, TeamGroup>,
    team_owners: HashSet<Owner>,
}

impl TeamTable {
    pub fn load(db: &mut DbConnection) -> store::Result<Self> {
        let teams = db.list_team_groups()?.into_iter();
        Ok(Self {
            by_group: teams.map(|team| (team.group.clone(), team)).collect(),
            team_owners: db.list_team_owners()?.into_iter().collect(),
        })
    }

    /// If several of `groups` belong to one team, the highest role applies. The members of
    /// `admin_group` are administrators, whose owner is `admin`.
    pub fn list_memberships(&self, groups: &Groups, admin_group: Option<&str>) -> Memberships {
        let mut memberships = Memberships::new();
        for group in groups.iter() {
            if Some(group) == admin_group {
                memberships.insert(Owner::ADMIN, Role::Admin);
            }
            if let Some(team) = self.by_group.get(group) {
                let role = memberships.entry(team.owner.clone()).or_insert(team.role);
                *role = team.role.max(*role);
            }
        }
        memberships
    }

    /// Whether `owner` was created as a team, so that a token's subject gives no access to it.
    pub fn requires_membership(&self, owner: &Owner) -> bool {
        self.team_owners.contains(owner)
    }
}
