//! Queries for API keys, dashboard sessions, owners and their plans.

use foldhash::HashMap;

use crate::model::{Millis, Owner, Role};
use crate::store::connection::{Param, Row, missing_value_error};
use crate::store::{DbConnection, Result};

/// Joins an owner's plan: the assigned one, or else the plan named `default` if it exists.
const JOIN_PLAN_SQL: &str =
    "LEFT JOIN carom.plans ON plans.name = coalesce(owners.plan, 'default')";

pub(super) type Sha256 = [u8; 32];

#[derive(Clone, Debug)]
pub struct StoredKey {
    pub digest: [u8; 32],
    pub owner: Owner,
    pub role: Role,
    /// The key's purpose, as entered by the administrator.
    pub name: Option<String>,
    pub created_at: Millis,
    pub revoked_at: Option<Millis>,
}

impl StoredKey {
    pub fn is_active(&self) -> bool {
        self.revoked_at.is_none()
    }
}

/// A limit of `None` means unlimited.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub name: String,
    pub max_links: Option<i64>,
    pub creates_per_minute: Option<i64>,
}

impl DbConnection<'_> {
    /// Includes revoked keys.
    pub fn list_api_keys(&mut self) -> Result<Vec<StoredKey>> {
        self.query_api_keys("ORDER BY created_at, digest", &[])
    }

    /// Returns up to `limit` active keys that sort after `created_at` and `digest`.
    pub fn list_active_keys_after(
        &mut self,
        (created_at, digest): (Millis, &[u8]),
        limit: i64,
    ) -> Result<Vec<StoredKey>> {
        self.query_api_keys(
            "WHERE revoked_at IS NULL AND (created_at, digest) > ($1, $2) \
             ORDER BY created_at, digest LIMIT $3",
            &[
                Param::Int(created_at),
                Param::Blob(digest),
                Param::Int(limit),
            ],
        )
    }

    fn query_api_keys(&mut self, sql_suffix: &str, params: &[Param]) -> Result<Vec<StoredKey>> {
        let sql = format!(
            "SELECT digest, owner, role, name, created_at, revoked_at FROM carom.api_keys {sql_suffix}"
        );
        self.query_all(&sql, params, |row| {
            Ok(StoredKey {
                digest: read_digest(row, 0)?,
                owner: Owner::new_unchecked(row.get_text(1)?),
                role: read_role(row, 2)?,
                name: row.get_optional_text(3)?.map(str::to_owned),
                created_at: row.get_int(4)?,
                revoked_at: row.get_optional_int(5)?,
            })
        })
    }

    /// Does nothing if a key with the same digest exists.
    pub fn add_api_key(&mut self, key: &StoredKey) -> Result<()> {
        let columns = [
            Param::from_blobs([&key.digest[..]]),
            Param::from_texts([key.owner.as_str()]),
            Param::from_ints([key.role as i64]),
            Param::from_texts([key.name.as_deref()]),
            Param::from_ints([key.created_at]),
            Param::from_ints([key.revoked_at]),
        ];
        let table_and_columns =
            "carom.api_keys (digest, owner, role, name, created_at, revoked_at)";
        self.execute_insert(table_and_columns, &columns, "ON CONFLICT DO NOTHING")
    }

    pub fn revoke_api_key(&mut self, digest: &[u8], now: Millis) -> Result<()> {
        self.execute(
            "UPDATE carom.api_keys SET revoked_at = $2 WHERE digest = $1",
            &[Param::Blob(digest), Param::Int(now)],
        )
    }

    /// Returns each session's cookie digest, with its API key digest and expiry time.
    pub fn list_sessions(&mut self) -> Result<Vec<(Sha256, (Sha256, Millis))>> {
        let sql = "SELECT digest, key_digest, expires_at FROM carom.sign_ins";
        self.query_all(sql, &[], read_session)
    }

    /// Like [`Self::list_sessions`], for the sessions in `digests` that exist.
    pub fn get_sessions(&mut self, digests: &[Sha256]) -> Result<Vec<(Sha256, (Sha256, Millis))>> {
        let sql = format!(
            "SELECT digest, key_digest, expires_at FROM carom.sign_ins WHERE digest {}($1)",
            self.dialect().in_array
        );
        let digests = Param::from_blobs(digests.iter().map(|digest| &digest[..]));
        self.query_all(&sql, &[digests], read_session)
    }

    pub fn insert_session(
        &mut self,
        digest: &[u8],
        key_digest: &[u8],
        expires_at: Millis,
    ) -> Result<()> {
        self.execute(
            "INSERT INTO carom.sign_ins (digest, key_digest, expires_at) VALUES ($1, $2, $3)",
            &[
                Param::Blob(digest),
                Param::Blob(key_digest),
                Param::Int(expires_at),
            ],
        )
    }

    /// Deletes all expired sessions, and all but the newest `keep_count` sessions of `key_digest`.
    /// Returns their digests.
    pub fn prune_sessions(
        &mut self,
        key_digest: &[u8],
        keep_count: i64,
        now: Millis,
    ) -> Result<Vec<Sha256>> {
        self.query_all(
            "DELETE FROM carom.sign_ins WHERE expires_at <= $3 OR key_digest = $1 AND digest NOT IN
             (SELECT digest FROM carom.sign_ins WHERE key_digest = $1 ORDER BY expires_at DESC LIMIT $2)
             RETURNING digest",
            &[Param::Blob(key_digest), Param::Int(keep_count), Param::Int(now)],
            |row| read_digest(row, 0),
        )
    }

    /// Deletes the session of a key or of a user.
    pub fn delete_session(&mut self, digest: &[u8]) -> Result<()> {
        ["sign_ins", "user_sessions"].iter().try_for_each(|table| {
            let sql = format!("DELETE FROM carom.{table} WHERE digest = $1");
            self.execute(&sql, &[Param::Blob(digest)])
        })
    }

    /// Deletes the sessions of the keys of `owner`, and of the user whose subject it is.
    pub fn delete_sessions_by_owner(&mut self, owner: &Owner) -> Result<()> {
        let sql = "DELETE FROM carom.user_sessions WHERE subject = $1";
        self.execute(sql, &[Param::Text(owner.as_str())])?;
        self.execute(
            "DELETE FROM carom.sign_ins
             WHERE key_digest IN (SELECT digest FROM carom.api_keys WHERE owner = $1)",
            &[Param::Text(owner.as_str())],
        )
    }

    /// Locks the installation row until the transaction ends, to serialize nodes that start
    /// concurrently.
    pub fn lock_installation(&mut self) -> Result<()> {
        let for_update = self.dialect().for_update;
        self.execute(
            &format!("SELECT 1 FROM carom.installation {for_update}"),
            &[],
        )
    }

    pub fn list_plans(&mut self) -> Result<Vec<Plan>> {
        let sql = "SELECT name, max_links, creates_per_minute FROM carom.plans ORDER BY name";
        self.query_all(sql, &[], |row| {
            Ok(Plan {
                name: row.get_text(0)?.to_owned(),
                max_links: row.get_optional_int(1)?,
                creates_per_minute: row.get_optional_int(2)?,
            })
        })
    }

    /// Returns the owners with an assigned plan, and the plan's name.
    pub fn list_plan_assignments(&mut self) -> Result<Vec<(Owner, String)>> {
        let owners = self.query_owners("plan IS NOT NULL", &[])?.into_iter();
        Ok(owners
            .filter_map(|owner| Some((owner.name, owner.plan?)))
            .collect())
    }

    /// Adds `deltas` to the owners' link counts and locks their rows until the transaction ends.
    /// Returns the names of the owners whose links are counted.
    pub fn add_link_counts<'a>(
        &mut self,
        deltas: impl IntoIterator<Item = (&'a Owner, i64)>,
    ) -> Result<Vec<&'a str>> {
        // Sorted, so that concurrent transactions lock rows in the same order and cannot deadlock.
        let mut delta_by_owner = std::collections::BTreeMap::<&str, i64>::new();
        for (owner, delta) in deltas.into_iter().filter(|(owner, _)| !owner.is_built_in()) {
            *delta_by_owner.entry(owner.as_str()).or_default() += delta;
        }
        let sql_suffix = "ON CONFLICT (name) DO UPDATE SET links = owners.links + excluded.links";
        let columns = [
            Param::from_texts(delta_by_owner.keys().copied()),
            Param::from_ints(delta_by_owner.values().copied()),
        ];
        self.execute_insert("carom.owners (name, links)", &columns, sql_suffix)?;
        Ok(delta_by_owner.into_keys().collect())
    }

    /// Like [`Self::add_link_counts`], but returns the remaining link quota of each owner that has a
    /// limit.
    pub fn adjust_link_counts<'a>(
        &mut self,
        deltas: impl IntoIterator<Item = (&'a Owner, i64)>,
    ) -> Result<HashMap<Owner, i64>> {
        let owner_names = self.add_link_counts(deltas)?;
        if owner_names.is_empty() {
            return Ok(HashMap::default());
        }
        let sql = format!(
            "SELECT owners.name, max_links - links FROM carom.owners {JOIN_PLAN_SQL} \
             WHERE max_links IS NOT NULL AND owners.name {}($1)",
            self.dialect().in_array
        );
        let remaining_quotas = self.query_all(&sql, &[Param::from_texts(owner_names)], |row| {
            Ok((Owner::new_unchecked(row.get_text(0)?), row.get_int(1)?))
        })?;
        Ok(remaining_quotas.into_iter().collect())
    }
}

pub(super) fn read_role(row: &dyn Row, column: usize) -> Result<Role> {
    let number = row.get_int(column)?;
    (Role::ALL.into_iter().find(|&role| role as i64 == number)).ok_or_else(missing_value_error)
}

pub(super) fn read_digest(row: &dyn Row, column: usize) -> Result<Sha256> {
    Sha256::try_from(row.get_blob(column)?).map_err(|_| missing_value_error())
}

fn read_session(row: &dyn Row) -> Result<(Sha256, (Sha256, Millis))> {
    let (digest, key_digest) = (read_digest(row, 0)?, read_digest(row, 1)?);
    Ok((digest, (key_digest, row.get_int(2)?)))
}
