//! Queries for blocked domains and for link flags: blocks, failed reachability checks and abuse
//! reports.

use foldhash::HashMap;

use crate::model::{Flag, FlagKind, Link, LinkId, LinkState, Millis, now_ms};
use crate::store::connection::{Param, missing_value_error};
use crate::store::{DbConnection, Result};

pub struct BlockedDomain {
    pub host: String,
    /// Visible to administrators only.
    pub note: Option<String>,
    pub created_at: Millis,
}

/// Consecutive failed reachability checks of a link's targets.
#[derive(Clone, Copy)]
pub struct CheckFailureStreak {
    pub count: i64,
    pub first_failed_at: Millis,
}

impl DbConnection<'_> {
    pub fn list_blocked_domains(&mut self) -> Result<Vec<BlockedDomain>> {
        self.query_blocked_domains("ORDER BY host", &[])
    }

    pub fn get_blocked_domain(&mut self, host: &str) -> Result<Option<BlockedDomain>> {
        Ok(self
            .query_blocked_domains("WHERE host = $1", &[Param::Text(host)])?
            .pop())
    }

    fn query_blocked_domains(
        &mut self,
        sql_suffix: &str,
        params: &[Param],
    ) -> Result<Vec<BlockedDomain>> {
        let sql = format!("SELECT host, note, created_at FROM carom.blocked_domains {sql_suffix}");
        self.query_all(&sql, params, |row| {
            Ok(BlockedDomain {
                host: row.get_text(0)?.to_owned(),
                note: row.get_optional_text(1)?.map(str::to_owned),
                created_at: row.get_int(2)?,
            })
        })
    }

    /// Inserts `domain` or updates its note. Returns its original creation time.
    pub fn upsert_blocked_domain(&mut self, domain: &BlockedDomain) -> Result<Millis> {
        let columns = [
            Param::from_texts([&*domain.host]),
            Param::from_texts([domain.note.as_deref()]),
            Param::from_ints([domain.created_at]),
        ];
        let table_and_columns = "carom.blocked_domains (host, note, created_at)";
        let sql_suffix =
            "ON CONFLICT (host) DO UPDATE SET note = excluded.note RETURNING created_at";
        let mut created_at = None;
        self.insert_rows(table_and_columns, &columns, sql_suffix, |row| {
            row.get_int(0).map(|timestamp| created_at = Some(timestamp))
        })?;
        created_at.ok_or_else(missing_value_error)
    }

    /// Returns the removed block, if the domain had one.
    pub fn remove_blocked_domain(&mut self, host: &str) -> Result<Option<BlockedDomain>> {
        let domain = self.get_blocked_domain(host)?;
        let sql = "DELETE FROM carom.blocked_domains WHERE host = $1";
        self.execute(sql, &[Param::Text(host)]).map(|()| domain)
    }

    /// Returns each link's flags, sorted by kind and then oldest first.
    pub fn get_flags(&mut self, ids: &[LinkId]) -> Result<HashMap<LinkId, Vec<Flag>>> {
        let sql = format!(
            "SELECT link, kind, reason, at, urls FROM carom.flags WHERE link {}($1) \
             ORDER BY link, kind, number",
            self.dialect().in_array
        );
        let mut flags = HashMap::<_, Vec<_>>::default();
        self.query_for_each(&sql, &[Param::from_ids(ids)], |row| {
            let kind = FlagKind::ALL.get(row.get_int(1)? as usize);
            flags.entry(row.get_int(0)?).or_default().push(Flag {
                kind: *kind.ok_or_else(missing_value_error)?,
                reason: row.get_text(2)?.to_owned(),
                created_at: row.get_int(3)?,
                urls: Vec::from_iter(
                    row.get_optional_text(4)?
                        .unwrap_or_default()
                        .lines()
                        .map(Into::into),
                ),
            });
            Ok(())
        })?;
        Ok(flags)
    }

    /// `flags` contains the ids of locked links with their reasons. `sequence` distinguishes a
    /// link's flags of the same kind.
    pub fn add_flags(
        &mut self,
        kind: FlagKind,
        sequence: i64,
        flags: &[(LinkId, &str)],
    ) -> Result<()> {
        let [kinds, sequences, timestamps] = [kind as i64, sequence, now_ms()]
            .map(|value| Param::from_ints(vec![value; flags.len()]));
        let links = Param::from_ints(flags.iter().map(|&(link, _)| link));
        let reasons = Param::from_texts(flags.iter().map(|&(_, reason)| reason));
        let table_and_columns = "carom.flags (link, kind, number, reason, at)";
        self.execute_insert(
            table_and_columns,
            &[links, kinds, sequences, reasons, timestamps],
            "",
        )
    }

    /// Returns the abuse reports of all links in `ids`, oldest first.
    pub fn get_reports(&mut self, ids: &[LinkId]) -> Result<Vec<Flag>> {
        let mut reports = Vec::from_iter(self.get_flags(ids)?.into_values().flatten());
        reports.retain(|flag| flag.kind == FlagKind::Reported);
        reports.sort_by_key(|report| report.created_at);
        Ok(reports)
    }

    /// Appends `reports` to the `report_count` reports of the locked link `id`.
    pub fn add_reports(&mut self, id: LinkId, report_count: usize, reports: &[Flag]) -> Result<()> {
        let urls = Vec::from_iter(reports.iter().map(|report| report.urls.join("\n")));
        let columns = [
            Param::from_ints(vec![id; reports.len()]),
            Param::from_ints(vec![FlagKind::Reported as i64; reports.len()]),
            Param::from_ints((report_count as i64..).take(reports.len())),
            Param::from_texts(reports.iter().map(|report| &*report.reason)),
            Param::from_ints(reports.iter().map(|report| report.created_at)),
            Param::from_texts(urls.iter().map(String::as_str)),
        ];
        self.execute_insert(
            "carom.flags (link, kind, number, reason, at, urls)",
            &columns,
            "",
        )
    }

    pub fn remove_flags(&mut self, kind: FlagKind, ids: &[LinkId]) -> Result<()> {
        self.delete_by_link_ids(&format!("flags WHERE kind = {} AND", kind as i64), ids)
    }

    /// Increments the failed check count of a locked link.
    pub fn record_check_failure(&mut self, id: LinkId, now: Millis) -> Result<CheckFailureStreak> {
        self.query_one(
            "INSERT INTO carom.failures AS old (link, count, since) VALUES ($1, 1, $2) \
             ON CONFLICT (link) DO UPDATE SET count = old.count + 1 RETURNING count, since",
            &[Param::Int(id), Param::Int(now)],
            |row| {
                Ok(CheckFailureStreak {
                    count: row.get_int(0)?,
                    first_failed_at: row.get_int(1)?,
                })
            },
        )
    }

    /// Clears the failure counts and `Broken` flags of the links in `ids`.
    pub fn clear_check_failures(&mut self, ids: &[LinkId]) -> Result<()> {
        self.delete_by_link_ids("failures WHERE", ids)?;
        self.remove_flags(FlagKind::Broken, ids)
    }

    /// Updates the flags of links that are being replaced to match `new_links`. Reports remain.
    pub(super) fn sync_flags(&mut self, old_links: &[Link], new_links: &[Link]) -> Result<()> {
        let changed_links = |predicate: fn(&Link, &Link) -> bool| {
            let pairs = old_links.iter().zip(new_links);
            pairs.filter_map(move |(old, new)| predicate(old, new).then_some(new))
        };
        let changed_ids = |predicate| {
            changed_links(predicate)
                .map(|link| link.id)
                .collect::<Vec<_>>()
        };
        let has_block_changed = |old: &Link, new: &Link| {
            old.options.block != new.options.block
                || [old.state, new.state].contains(&LinkState::Deleted)
                    && new.options.block.is_some()
        };
        self.remove_flags(FlagKind::Blocked, &changed_ids(has_block_changed))?;
        let blocks: Vec<_> = changed_links(has_block_changed)
            .filter(|link| link.state != LinkState::Deleted)
            .filter_map(|link| Some((link.id, &*link.options.block.as_ref()?.reason)))
            .collect();
        self.add_flags(FlagKind::Blocked, 0, &blocks)?;
        self.clear_check_failures(&changed_ids(|old, new| !old.urls().eq(new.urls())))
    }

    /// `sql_prefix` is a table name followed by the start of a `WHERE` clause.
    fn delete_by_link_ids(&mut self, sql_prefix: &str, ids: &[LinkId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "DELETE FROM carom.{sql_prefix} link {}($1)",
            self.dialect().in_array
        );
        self.execute(&sql, &[Param::from_ids(ids)])
    }
}
