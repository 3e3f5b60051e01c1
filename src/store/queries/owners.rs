//! Queries for administering owners and plans.

use crate::model::Owner;
use crate::store::connection::Param;
use crate::store::{DbConnection, Plan, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredOwner {
    pub name: Owner,
    pub plan: Option<String>,
    /// The number of non-deleted links.
    pub link_count: i64,
    pub is_suspended: bool,
}

impl DbConnection<'_> {
    /// Inserts `plan`, or replaces the plan with the same name.
    pub fn upsert_plan(&mut self, plan: &Plan) -> Result<()> {
        let columns = [
            Param::from_texts([&*plan.name]),
            Param::from_ints([plan.max_links]),
            Param::from_ints([plan.creates_per_minute]),
        ];
        let sql_suffix = "ON CONFLICT (name) DO UPDATE SET max_links = excluded.max_links, \
                    creates_per_minute = excluded.creates_per_minute";
        let table_and_columns = "carom.plans (name, max_links, creates_per_minute)";
        self.execute_insert(table_and_columns, &columns, sql_suffix)
    }

    /// Returns whether the plan existed.
    pub fn remove_plan(&mut self, name: &str) -> Result<bool> {
        let sql = "DELETE FROM carom.plans WHERE name = $1 RETURNING name";
        self.query_exists(sql, &[Param::Text(name)])
    }

    pub fn set_plan(&mut self, owner: &Owner, plan: Option<&str>) -> Result<()> {
        let columns = [
            Param::from_texts([owner.as_str()]),
            Param::from_texts([plan]),
        ];
        let sql_suffix = "ON CONFLICT (name) DO UPDATE SET plan = excluded.plan";
        self.execute_insert("carom.owners (name, plan)", &columns, sql_suffix)
    }

    pub fn set_suspended(&mut self, owner: &Owner, is_suspended: bool) -> Result<()> {
        let columns = [
            Param::from_texts([owner.as_str()]),
            Param::from_ints([i64::from(is_suspended)]),
        ];
        let sql_suffix = "ON CONFLICT (name) DO UPDATE SET is_suspended = excluded.is_suspended";
        self.execute_insert("carom.owners (name, is_suspended)", &columns, sql_suffix)
    }

    pub fn list_suspended_owners(&mut self) -> Result<Vec<Owner>> {
        let owners = self.query_owners("is_suspended = 1", &[])?;
        Ok(owners.into_iter().map(|owner| owner.name).collect())
    }

    pub fn get_owner(&mut self, name: &Owner) -> Result<Option<StoredOwner>> {
        Ok(self
            .query_owners("name = $1", &[Param::Text(name.as_str())])?
            .pop())
    }

    /// Returns the next `limit` owners after `name`, sorted by name.
    pub fn list_owners_after(&mut self, name: &str, limit: i64) -> Result<Vec<StoredOwner>> {
        let params = [Param::Text(name), Param::Int(limit)];
        self.query_owners("name > $1 ORDER BY name LIMIT $2", &params)
    }

    pub(super) fn query_owners(
        &mut self,
        condition: &str,
        params: &[Param],
    ) -> Result<Vec<StoredOwner>> {
        let sql =
            format!("SELECT name, plan, links, is_suspended FROM carom.owners WHERE {condition}");
        self.query_all(&sql, params, |row| {
            Ok(StoredOwner {
                name: Owner::new_unchecked(row.get_text(0)?),
                plan: row.get_optional_text(1)?.map(str::to_owned),
                link_count: row.get_int(2)?,
                is_suspended: row.get_int(3)? != 0,
            })
        })
    }
}
