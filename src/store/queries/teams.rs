//! Queries for teams, and for the sessions of users who signed in through an identity provider.

use super::auth::{Sha256, read_digest, read_role};
use crate::model::{Groups, Millis, Owner, Role};
use crate::store::connection::Param;
use crate::store::{DbConnection, Result};

/// Gives the members of `group` a role for the links of `owner`.
#[derive(Clone, Debug)]
pub struct TeamGroup {
    pub group: String,
    pub owner: Owner,
    pub role: Role,
}

/// A user, as the identity provider described them at sign-in.
#[derive(Clone, Debug)]
pub struct User {
    pub issuer: String,
    pub subject: Owner,
    pub name: String,
    pub groups: Groups,
}

#[derive(Clone, Debug)]
pub struct UserSession {
    pub user: User,
    /// The owner that the user has selected.
    pub team: Owner,
    pub expires_at: Millis,
}

impl DbConnection<'_> {
    pub fn list_team_groups(&mut self) -> Result<Vec<TeamGroup>> {
        let sql = "SELECT name, owner, role FROM carom.team_groups ORDER BY owner, name";
        self.query_all(sql, &[], |row| {
            Ok(TeamGroup {
                group: row.get_text(0)?.to_owned(),
                owner: Owner::new_unchecked(row.get_text(1)?),
                role: read_role(row, 2)?,
            })
        })
    }

    pub fn upsert_team_group(&mut self, team: &TeamGroup) -> Result<()> {
        let columns = [
            Param::from_texts([&*team.group]),
            Param::from_texts([team.owner.as_str()]),
            Param::from_ints([team.role as i64]),
        ];
        let sql_suffix =
            "ON CONFLICT (name) DO UPDATE SET owner = excluded.owner, role = excluded.role";
        self.execute_insert(
            "carom.team_groups (name, owner, role)",
            &columns,
            sql_suffix,
        )
    }

    pub fn remove_team_group(&mut self, group: &str) -> Result<()> {
        let sql = "DELETE FROM carom.team_groups WHERE name = $1";
        self.execute(sql, &[Param::Text(group)])
    }

    /// Returns the owners that were created as teams.
    pub fn list_team_owners(&mut self) -> Result<Vec<Owner>> {
        self.query_all("SELECT name FROM carom.team_owners", &[], |row| {
            Ok(Owner::new_unchecked(row.get_text(0)?))
        })
    }

    pub fn add_team_owner(&mut self, owner: &Owner) -> Result<()> {
        let columns = [Param::from_texts([owner.as_str()])];
        self.execute_insert(
            "carom.team_owners (name)",
            &columns,
            "ON CONFLICT DO NOTHING",
        )
    }

    /// Returns each session with the digest of its token.
    pub fn list_user_sessions(&mut self) -> Result<Vec<(Sha256, UserSession)>> {
        self.query_user_sessions("", &[])
    }

    pub fn get_user_sessions(&mut self, digests: &[Sha256]) -> Result<Vec<(Sha256, UserSession)>> {
        let condition = format!("WHERE digest {}($1)", self.dialect().in_array);
        let digests = Param::from_blobs(digests.iter().map(|digest| &digest[..]));
        self.query_user_sessions(&condition, &[digests])
    }

    fn query_user_sessions(
        &mut self,
        sql_suffix: &str,
        params: &[Param],
    ) -> Result<Vec<(Sha256, UserSession)>> {
        let sql = format!(
            "SELECT digest, issuer, subject, name, group_names, team, expires_at \
             FROM carom.user_sessions {sql_suffix}"
        );
        self.query_all(&sql, params, |row| {
            let session = UserSession {
                user: User {
                    issuer: row.get_text(1)?.to_owned(),
                    subject: Owner::new_unchecked(row.get_text(2)?),
                    name: row.get_text(3)?.to_owned(),
                    groups: Groups::from_stored(row.get_text(4)?),
                },
                team: Owner::new_unchecked(row.get_text(5)?),
                expires_at: row.get_int(6)?,
            };
            Ok((read_digest(row, 0)?, session))
        })
    }

    pub fn insert_user_session(&mut self, digest: &[u8], session: &UserSession) -> Result<()> {
        let user = &session.user;
        self.execute(
            "INSERT INTO carom.user_sessions (digest, issuer, subject, name, group_names, team, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7)",
            &[
                Param::Blob(digest),
                Param::Text(&user.issuer),
                Param::Text(user.subject.as_str()),
                Param::Text(&user.name),
                Param::Text(user.groups.as_stored()),
                Param::Text(session.team.as_str()),
                Param::Int(session.expires_at),
            ],
        )
    }

    /// Sets the groups of every session of `user`, and returns the digests of those that changed.
    pub fn update_session_groups(&mut self, user: &User) -> Result<Vec<Sha256>> {
        self.query_all(
            "UPDATE carom.user_sessions SET group_names = $3
             WHERE issuer = $1 AND subject = $2 AND group_names <> $3 RETURNING digest",
            &[
                Param::Text(&user.issuer),
                Param::Text(user.subject.as_str()),
                Param::Text(user.groups.as_stored()),
            ],
            |row| read_digest(row, 0),
        )
    }

    pub fn set_session_team(&mut self, digest: &[u8], team: &Owner) -> Result<()> {
        let sql = "UPDATE carom.user_sessions SET team = $2 WHERE digest = $1";
        self.execute(sql, &[Param::Blob(digest), Param::Text(team.as_str())])
    }

    /// Deletes all expired user sessions, and all but the newest `keep_count` sessions of `subject`.
    /// Returns their digests.
    pub fn prune_user_sessions(
        &mut self,
        subject: &Owner,
        keep_count: i64,
        now: Millis,
    ) -> Result<Vec<Sha256>> {
        self.query_all(
            "DELETE FROM carom.user_sessions WHERE expires_at <= $3 OR subject = $1 AND digest NOT IN
             (SELECT digest FROM carom.user_sessions WHERE subject = $1 ORDER BY expires_at DESC LIMIT $2)
             RETURNING digest",
            &[Param::Text(subject.as_str()), Param::Int(keep_count), Param::Int(now)],
            |row| read_digest(row, 0),
        )
    }
}
