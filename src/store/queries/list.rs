//! Paginated listing of links (newest first) and of tags.
//!
//! A page is read by scanning one index ordered by creation time. Each such index also covers the
//! most common filter columns, so a non-matching link costs no row fetch. Filters that need the
//! row, such as a URL substring, are first evaluated that way on the newest links. They then fall
//! back to a full table scan, which is several times faster than reading the table in index order.

use crate::model::{Domain, FlagKind, Link, LinkId, LinkState, Millis, Owner};
use crate::store::connection::{Dialect, Param};
use crate::store::{DbConnection, Result};

/// Below this many rows, fetching and sorting is faster than an ordered index scan.
const MAX_SELECTIVE_INDEX_ROWS: i64 = 2_000;
/// How many rows a search scans in creation order, to fill its page without a table scan.
const MAX_ORDERED_SCAN_ROWS: i64 = 10_000;
/// Above this many rows, a full table scan is faster than an index scan.
const TABLE_SCAN_THRESHOLD_ROWS: i64 = 150_000;
/// Must match the predicates of the partial indexes verbatim, or the planner ignores them.
const NOT_DELETED_SQL: &str = "state <> 2";
const DISABLED_OR_EXPIRING_SQL: &str = "(state = 1 OR (state = 0 AND expires_at IS NOT NULL))";
const CREATION_ORDER_COLUMNS: [&str; 2] = ["created_at", "id"];

/// The filters for one page of links. A link must match every filter that is set.
#[derive(Clone, Copy)]
pub struct LinkQuery<'a> {
    pub owner: Option<&'a Owner>,
    pub tag: Option<&'a str>,
    pub host: Option<&'a str>,
    pub prefix: Option<&'a str>,
    pub domain: Option<&'a Domain>,
    pub status: Option<StatusFilter>,
    /// One entry per word. A link must match all of them.
    pub text: Option<&'a [SearchTerms]>,
    /// The cursor of the last link on the previous page.
    pub after: PageCursor,
}

impl Default for LinkQuery<'_> {
    /// The first page of all links.
    fn default() -> Self {
        Self {
            owner: None,
            tag: None,
            host: None,
            prefix: None,
            domain: None,
            status: None,
            text: None,
            after: (Millis::MAX, LinkId::MAX),
        }
    }
}

/// A link's position in creation order.
pub type PageCursor = (Millis, LinkId);

/// A link matches if it contains any of these terms, ignoring ASCII case.
pub struct SearchTerms {
    pub in_url: String,
    /// Searched in the code, the title and the tags.
    pub in_labels: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum StatusFilter {
    InState(LinkState),
    /// Active, not blocked, and not expired at this time.
    LiveAt(Millis),
    ExpiredAt(Millis),
    Flagged(FlagKind),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ScanIndex {
    /// Few links are flagged, so they are fetched and then sorted.
    Flag(FlagKind),
    Tag,
    Host,
    Owner,
    CreatedAt,
    /// Links that are disabled or have an expiry.
    DisabledOrExpiring,
    /// The index on the key, or the primary key. They are not ordered by creation time.
    Key,
    /// No index: a full table scan.
    TableScan,
}

/// The parameter values that are derived from a [`LinkQuery`].
pub(super) struct QueryPatterns {
    prefix_end: Option<String>,
    domain: Option<String>,
    text: Vec<Vec<(&'static str, String)>>,
}

impl LinkQuery<'_> {
    pub(super) fn build_patterns(&self) -> QueryPatterns {
        let host = self.domain.and_then(Domain::host);
        QueryPatterns {
            prefix_end: self.prefix.map(compute_prefix_end),
            domain: host.map(|host| format!("%@{}", escape_like(host))),
            text: Vec::from_iter(self.text.into_iter().flatten().map(build_like_patterns)),
        }
    }
}

/// Reads a page, given its two order columns, the rest of its query from `FROM` on, and the
/// parameters.
type PageReader<T> = fn(&mut DbConnection, [&str; 2], &str, &[Param]) -> Result<Vec<T>>;

const READ_LINKS: PageReader<Link> = |db, _, sql, params| {
    db.query_links(
        &format!("id IN (SELECT id {sql}) ORDER BY created_at DESC, id DESC"),
        params,
    )
};
const READ_CURSORS: PageReader<PageCursor> = |db, [created_at, id], sql, params| {
    db.query_all(&format!("SELECT {created_at}, {id} {sql}"), params, |row| {
        Ok((row.get_int(0)?, row.get_int(1)?))
    })
};

/// Narrows a query in addition to its filters.
#[derive(Clone, Copy)]
enum Restriction<'a> {
    None,
    NotOlderThan(PageCursor),
    Ids(&'a [LinkId]),
}

/// The conditions of a query, and their parameters.
#[derive(Default)]
pub(super) struct WhereClause<'a> {
    pub conditions: Vec<String>,
    pub params: Vec<Param<'a>>,
}

impl<'a> WhereClause<'a> {
    fn bind_param(&mut self, param: Param<'a>) -> String {
        self.params.push(param);
        format!("${}", self.params.len())
    }

    /// `?` in `sql` is the placeholder for `param`.
    pub fn add_condition(&mut self, sql: &str, param: Param<'a>) {
        let placeholder = self.bind_param(param);
        self.conditions.push(sql.replace('?', &placeholder));
    }

    pub fn add_text_condition(&mut self, sql: &str, text: Option<&'a str>) {
        if let Some(text) = text {
            self.add_condition(sql, Param::Text(text));
        }
    }

    pub fn add_cursor_condition(
        &mut self,
        columns: [&str; 2],
        comparison: &str,
        (created_at, id): PageCursor,
    ) {
        let [created_at, id] = [created_at, id].map(|number| self.bind_param(Param::Int(number)));
        let columns = columns.join(", ");
        self.conditions
            .push(format!("({columns}) {comparison} ({created_at}, {id})"));
    }

    /// Adds the filters `prefix`, `domain` and `text` of `query`.
    pub fn add_key_and_text_conditions(
        &mut self,
        dialect: &Dialect,
        query: &LinkQuery<'a>,
        patterns: &'a QueryPatterns,
    ) {
        self.add_text_condition("key >= ?", query.prefix);
        self.add_text_condition("key < ?", patterns.prefix_end.as_deref());
        self.add_text_condition(r"key LIKE ? ESCAPE '\'", patterns.domain.as_deref());
        if query.domain.is_some() && patterns.domain.is_none() {
            self.conditions.push("key NOT LIKE '%@%'".into());
        }
        for word_patterns in &patterns.text {
            let mut like_conditions = Vec::new();
            for (column, pattern) in word_patterns {
                let column = match pattern.contains(|c: char| c.is_ascii_alphabetic()) {
                    true => (dialect.ascii_lowercase)(column),
                    false => (*column).to_owned(),
                };
                let pattern = self.bind_param(Param::Text(pattern));
                like_conditions.push(format!(r"{column} LIKE {pattern} ESCAPE '\'"));
            }
            self.conditions
                .push(format!("({})", like_conditions.join(" OR ")));
        }
    }

    pub fn to_sql(&self) -> String {
        self.conditions.join(" AND ")
    }
}

impl DbConnection<'_> {
    pub fn list_links(&mut self, query: &LinkQuery, limit: i64) -> Result<Vec<Link>> {
        self.list_page(query, limit, READ_LINKS)
    }

    /// Like [`Self::list_links`], but returns only the links' cursors.
    pub fn list_link_cursors(&mut self, query: &LinkQuery, limit: i64) -> Result<Vec<PageCursor>> {
        self.list_page(query, limit, READ_CURSORS)
    }

    /// Like [`Self::list_links`], but considers only the links in `ids`.
    pub fn list_links_among(
        &mut self,
        query: &LinkQuery,
        ids: &[LinkId],
        limit: i64,
    ) -> Result<Vec<Link>> {
        let index = match query.status {
            Some(StatusFilter::Flagged(kind)) => ScanIndex::Flag(kind),
            _ => ScanIndex::Key,
        };
        self.query_page(query, index, Restriction::Ids(ids), limit, READ_LINKS)
    }

    fn list_page<T>(
        &mut self,
        query: &LinkQuery,
        limit: i64,
        read_page: PageReader<T>,
    ) -> Result<Vec<T>> {
        let mut index = self.choose_index(query)?;
        if matches!(index, ScanIndex::CreatedAt | ScanIndex::Owner)
            && (query.text.is_some() || query.status.is_some())
            && let Some(scan_boundary) = self.find_nth_cursor(query, MAX_ORDERED_SCAN_ROWS)?
        {
            let links = self.query_page(
                query,
                index,
                Restriction::NotOlderThan(scan_boundary),
                limit,
                read_page,
            )?;
            if links.len() as i64 == limit {
                return Ok(links);
            }
            if let (
                Some(StatusFilter::InState(LinkState::Disabled) | StatusFilter::ExpiredAt(_)),
                None,
            ) = (query.status, query.text)
            {
                index = ScanIndex::DisabledOrExpiring;
            } else if self
                .find_nth_cursor(query, TABLE_SCAN_THRESHOLD_ROWS)?
                .is_some()
            {
                index = ScanIndex::TableScan;
            }
        }
        self.query_page(query, index, Restriction::None, limit, read_page)
    }

    /// Returns the newest non-deleted link on `domain`.
    pub fn find_link_on_domain(&mut self, domain: &Domain) -> Result<Option<Link>> {
        let query = LinkQuery {
            domain: Some(domain),
            ..LinkQuery::default()
        };
        Ok(self.list_links(&query, 1)?.pop())
    }

    /// Counts the non-deleted links that have `owner` and `tag`, where those are set.
    pub fn count_links_in_scope(
        &mut self,
        owner: Option<&Owner>,
        tag: Option<&str>,
    ) -> Result<u64> {
        let (mut clause, owner) = (WhereClause::default(), owner.map(Owner::as_str));
        let table = if tag.is_some() {
            clause.add_text_condition("tag = ?", tag);
            clause.add_text_condition("link_owner = ?", owner);
            "carom.link_tags".into()
        } else {
            clause.conditions.push(NOT_DELETED_SQL.into());
            clause.add_text_condition("owner = ?", owner);
            (self.dialect().links_with_index)(owner.map_or("links_by_age", |_| "links_by_owner"))
        };
        let sql = format!("SELECT count(*) FROM {table} WHERE {}", clause.to_sql());
        self.query_one(&sql, &clause.params, |row| Ok(row.get_int(0)? as u64))
    }

    /// Returns the next `limit` tags in sorted order with their link counts, filtered by `owner` if
    /// set.
    pub fn list_tags(
        &mut self,
        owner: Option<&Owner>,
        after: &str,
        limit: i64,
    ) -> Result<Vec<(String, u64)>> {
        let mut clause = WhereClause::default();
        clause.add_condition("tag > ?", Param::Text(after));
        clause.add_text_condition("link_owner = ?", owner.map(Owner::as_str));
        let limit = clause.bind_param(Param::Int(limit));
        let sql = format!(
            "SELECT tag, count(*) FROM carom.link_tags WHERE {} \
             GROUP BY tag ORDER BY tag LIMIT {limit}",
            clause.to_sql()
        );
        self.query_all(&sql, &clause.params, |row| {
            Ok((row.get_text(0)?.to_owned(), row.get_int(1)? as u64))
        })
    }

    /// Returns an index that is selective for `query`, or else the one most likely to be. The query
    /// planners cannot decide this: their statistics are stale after an import, or not collected.
    fn choose_index(&mut self, query: &LinkQuery) -> Result<ScanIndex> {
        if let Some(StatusFilter::Flagged(kind)) = query.status {
            return Ok(ScanIndex::Flag(kind));
        }
        let ranges = [
            (ScanIndex::Tag, "tag = ?", query.tag),
            (ScanIndex::Host, "host = ?", query.host),
            (
                ScanIndex::Owner,
                "owner = ?",
                query.owner.map(Owner::as_str),
            ),
            (ScanIndex::Key, "key >= ?", query.prefix),
        ];
        let active_filters = || ranges.iter().filter(|(.., value)| value.is_some());
        let default_index = (active_filters().map(|&(index, ..)| index))
            .find(|&index| index != ScanIndex::Key)
            .unwrap_or(ScanIndex::CreatedAt);
        if active_filters().all(|&(index, ..)| index == default_index) {
            return Ok(default_index);
        }
        let prefix_end = query.prefix.map(compute_prefix_end);
        for &(index, condition, value) in active_filters() {
            let mut clause = WhereClause::default();
            clause.add_text_condition(condition, value);
            match index {
                ScanIndex::Key => clause.add_text_condition("key < ?", prefix_end.as_deref()),
                ScanIndex::Owner => clause.conditions.push(NOT_DELETED_SQL.into()),
                _ => {}
            }
            let table = if index == ScanIndex::Tag {
                "link_tags"
            } else {
                "links"
            };
            let sql = format!(
                "SELECT count(*) FROM (SELECT 1 FROM carom.{table} WHERE {} LIMIT {MAX_SELECTIVE_INDEX_ROWS}) AS found",
                clause.to_sql()
            );
            if self.query_one(&sql, &clause.params, |row| row.get_int(0))?
                < MAX_SELECTIVE_INDEX_ROWS
            {
                return Ok(index);
            }
        }
        Ok(default_index)
    }

    /// Applies only the owner filter and the cursor of `query`.
    fn find_nth_cursor(&mut self, query: &LinkQuery, offset: i64) -> Result<Option<PageCursor>> {
        let mut clause = WhereClause::default();
        clause.add_text_condition("owner = ?", query.owner.map(Owner::as_str));
        clause.add_cursor_condition(CREATION_ORDER_COLUMNS, "<", query.after);
        let sql = format!(
            "SELECT created_at, id FROM carom.links WHERE {NOT_DELETED_SQL} AND {} \
             ORDER BY created_at DESC, id DESC LIMIT 1 OFFSET {offset}",
            clause.to_sql()
        );
        self.query_optional(&sql, &clause.params, |row| {
            Ok((row.get_int(0)?, row.get_int(1)?))
        })
    }

    fn query_page<T>(
        &mut self,
        query: &LinkQuery,
        index: ScanIndex,
        restriction: Restriction,
        limit: i64,
        read_page: PageReader<T>,
    ) -> Result<Vec<T>> {
        let dialect = self.dialect();
        let patterns = query.build_patterns();

        let links_with_index = dialect.links_with_index;
        let (from_clause, base_condition, order) = match index {
            ScanIndex::Tag => (
                "carom.link_tags CROSS JOIN carom.links".into(),
                "id = link",
                ["link_at", "link"],
            ),
            ScanIndex::Flag(kind) => (
                format!(
                    "(SELECT DISTINCT link AS flagged FROM carom.flags WHERE kind = {}) AS few \
                     CROSS JOIN carom.links",
                    kind as i64
                ),
                "id = flagged AND state + 0 <> 2",
                ["created_at + 0", "id + 0"],
            ),
            // A deleted link has no host. Omitting the state condition rules out the other indexes.
            ScanIndex::Host => (
                links_with_index("links_by_host"),
                "host IS NOT NULL",
                CREATION_ORDER_COLUMNS,
            ),
            ScanIndex::Owner => (
                links_with_index("links_by_owner"),
                NOT_DELETED_SQL,
                CREATION_ORDER_COLUMNS,
            ),
            ScanIndex::CreatedAt => (
                links_with_index("links_by_age"),
                NOT_DELETED_SQL,
                CREATION_ORDER_COLUMNS,
            ),
            ScanIndex::DisabledOrExpiring => (
                links_with_index("links_ending"),
                DISABLED_OR_EXPIRING_SQL,
                CREATION_ORDER_COLUMNS,
            ),
            // Adding zero prevents the planner from using an index on the column.
            ScanIndex::Key | ScanIndex::TableScan => (
                "carom.links".into(),
                "state + 0 <> 2",
                ["created_at + 0", "id"],
            ),
        };
        let mut clause = WhereClause::default();
        clause.conditions.push(base_condition.into());
        let (tag_condition, owner_condition) = match index {
            ScanIndex::Tag => ("tag = ?", "link_owner = ?"),
            _ => (
                "(SELECT 1 FROM carom.link_tags WHERE tag = ? AND link = id) = 1",
                "owner = ?",
            ),
        };
        clause.add_text_condition(tag_condition, query.tag);
        clause.add_text_condition(owner_condition, query.owner.map(Owner::as_str));
        clause.add_text_condition(
            if index == ScanIndex::Key {
                "host || '' = ?"
            } else {
                "host = ?"
            },
            query.host,
        );
        clause.add_key_and_text_conditions(dialect, query, &patterns);
        match query.status {
            None | Some(StatusFilter::Flagged(_)) => {}
            Some(StatusFilter::InState(state)) => {
                clause.add_condition("state = ?", Param::Int(state as i64))
            }
            Some(StatusFilter::ExpiredAt(now)) => {
                clause.add_condition("expires_at <= ?", Param::Int(now))
            }
            Some(StatusFilter::LiveAt(now)) => {
                clause.add_condition("state = ?", Param::Int(LinkState::Active as i64));
                let not_blocked_condition = "(options IS NULL OR \
                               (SELECT count(*) FROM carom.flags WHERE link = id AND kind = ?) = 0)";
                clause.add_condition(not_blocked_condition, Param::Int(FlagKind::Blocked as i64));
                clause.add_condition("(expires_at IS NULL OR expires_at > ?)", Param::Int(now));
            }
        }
        clause.add_cursor_condition(order, "<", query.after);
        match restriction {
            Restriction::None => {}
            Restriction::NotOlderThan(oldest) => clause.add_cursor_condition(order, ">=", oldest),
            Restriction::Ids(ids) => {
                clause.add_condition(&format!("id {}(?)", dialect.in_array), Param::from_ids(ids))
            }
        }
        let ([created_at, id], limit) = (order, clause.bind_param(Param::Int(limit)));
        let sql = format!(
            "FROM {from_clause} WHERE {} ORDER BY {created_at} DESC, {id} DESC LIMIT {limit}",
            clause.to_sql()
        );
        read_page(self, order, &sql, &clause.params)
    }
}

/// Returns an upper bound for all keys that start with `prefix`.
fn compute_prefix_end(prefix: &str) -> String {
    format!("{prefix}{}", char::MAX)
}

/// Returns each searched column with its `LIKE` pattern.
fn build_like_patterns(text: &SearchTerms) -> Vec<(&'static str, String)> {
    let label_terms = (text.in_labels.iter())
        .flat_map(|term| [("key", term), ("title", term), ("tags", term)])
        // The column `tags` is a JSON array, whose syntax must not match.
        .filter(|(column, term)| *column != "tags" || !term.contains(['[', ']', '"', ',', '\\']));
    let to_pattern = |text: &String| format!("%{}%", escape_like(&text.to_ascii_lowercase()));
    let column_terms = [("url", &text.in_url)].into_iter().chain(label_terms);
    column_terms
        .map(|(column, text)| (column, to_pattern(text)))
        .collect()
}

/// Escapes `text` so that it matches literally in a `LIKE` pattern.
fn escape_like(text: &str) -> String {
    text.replace('\\', r"\\")
        .replace('%', r"\%")
        .replace('_', r"\_")
}
