//! Queries for links and their tags.

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use crate::model::{
    Digest, Link, LinkId, LinkKey, LinkOptions, LinkState, Millis, Owner, Tags, Target, Title,
};
use crate::store::connection::{Param, Row, missing_value_error};
use crate::store::{DbConnection, Error, Result};

pub(super) const LINK_COLUMNS: &str = "id, state, created_at, expires_at, spent, key, folded_key, owner, url, digest, title, tags, options, expired_url, creator, revision, updated_at";
/// Columns that are only used in search conditions and never read back.
const INDEX_ONLY_COLUMNS: &str = "host, forwarding_key";
pub(super) const TAGS_TABLE_AND_COLUMNS: &str = "carom.link_tags (tag, link, link_at, link_owner)";

/// The result of inserting one link.
pub enum LinkInsertResult {
    Inserted,
    /// An existing link has the same digest.
    Duplicate(Box<Link>),
    CodeTaken,
}

/// What a query does with a row that another transaction has locked.
#[derive(Clone, Copy)]
pub enum LockWait {
    Block,
    Skip,
}

impl DbConnection<'_> {
    /// Inserts `links` in the given order and returns the results in that order. Every transaction
    /// that may insert the same keys must use the same order. The caller must update the owners'
    /// link counts.
    pub fn insert_links(&mut self, links: &[&Link]) -> Result<Vec<LinkInsertResult>> {
        let mut inserted_ids = HashSet::with_capacity(links.len());
        self.insert_link_rows(links, "ON CONFLICT DO NOTHING RETURNING id", |row| {
            inserted_ids.insert(row.get_int(0)?);
            Ok(())
        })?;
        let (inserted_links, conflicting_links): (Vec<_>, Vec<_>) = links
            .iter()
            .partition(|link| inserted_ids.contains(&link.id));
        self.add_tags(inserted_links)?;
        let duplicates = self.find_duplicates(&conflicting_links)?;
        let to_result = |link: &&Link| match link.digest.and_then(|digest| duplicates.get(&digest))
        {
            _ if inserted_ids.contains(&link.id) => LinkInsertResult::Inserted,
            Some(duplicate) => LinkInsertResult::Duplicate(duplicate.clone().into()),
            None => LinkInsertResult::CodeTaken,
        };
        Ok(links.iter().map(to_result).collect())
    }

    /// Much faster than [`Self::insert_links`], but any collision fails the whole batch with
    /// [`Error::Conflict`].
    pub fn bulk_load_links(&mut self, links: &[&Link]) -> Result<()> {
        with_link_columns("links", links, |table_and_columns, columns| {
            self.bulk_load(table_and_columns, &columns)
        })?;
        self.bulk_load(
            TAGS_TABLE_AND_COLUMNS,
            &build_tag_columns(links.iter().copied()),
        )
    }

    /// Returns the stored links that have the same digests as `links`.
    pub fn find_duplicates(&mut self, links: &[&Link]) -> Result<HashMap<Digest, Link>> {
        self.find_links_by_digests(links.iter().filter_map(|link| link.digest.as_ref()))
    }

    pub fn find_links_by_digests<'a>(
        &mut self,
        digests: impl Iterator<Item = &'a Digest>,
    ) -> Result<HashMap<Digest, Link>> {
        let digests = Param::from_blobs(digests.map(|digest| &digest.0[..]));
        if digests.row_count() == 0 {
            return Ok(HashMap::new());
        }
        let condition = format!("digest {}($1)", self.dialect().in_array);
        let duplicates = self.query_links(&condition, &[digests])?;
        Ok(duplicates
            .into_iter()
            .filter_map(|duplicate| Some((duplicate.digest?, duplicate)))
            .collect())
    }

    /// Overwrites the locked `old_links` with `new_links`, which have the same ids.
    pub fn replace_links(&mut self, old_links: &[Link], new_links: &[Link]) -> Result<()> {
        let retagged = || {
            old_links.iter().zip(new_links).filter(|(old, new)| {
                (&old.tags, old.created_at, &old.owner) != (&new.tags, new.created_at, &new.owner)
            })
        };
        let mut ids_by_tag = HashMap::<&str, Vec<LinkId>>::new();
        for (tag, link) in iter_tag_rows(retagged().map(|(old, _)| old)) {
            ids_by_tag.entry(tag).or_default().push(link.id);
        }
        let in_array = self.dialect().in_array;
        let untag_sql =
            format!("DELETE FROM carom.link_tags WHERE tag = $1 AND link {in_array}($2)");
        for (tag, ids) in ids_by_tag {
            self.execute(&untag_sql, &[Param::Text(tag), Param::from_ints(ids)])?;
        }
        let columns = (LINK_COLUMNS.split(", ").skip(1)).chain(INDEX_ONLY_COLUMNS.split(", "));
        let assignments: Vec<_> = columns
            .map(|column| format!("{column} = excluded.{column}"))
            .collect();
        let sql_suffix = format!("ON CONFLICT (id) DO UPDATE SET {}", assignments.join(", "));
        self.insert_link_rows(&Vec::from_iter(new_links), &sql_suffix, |_| Ok(()))?;
        self.sync_flags(old_links, new_links)?;
        let reassigned = old_links.iter().zip(new_links).filter(|(old, new)| {
            old.tags != new.tags || old.owner != new.owner || new.state == LinkState::Deleted
        });
        self.enqueue_reassignments(reassigned.map(|(link, _)| link.id))?;
        self.add_tags(retagged().map(|(_, new)| new))
    }

    /// Removes the tombstones in `ids`, except those of links that were restored meanwhile.
    pub fn purge_links(&mut self, ids: &[LinkId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let sql = format!(
            "DELETE FROM carom.links WHERE state = 2 AND id {}($1)",
            self.dialect().in_array
        );
        self.execute(&sql, &[Param::from_ids(ids)])
    }

    /// Looks up links by exact or case-folded key, including deleted links.
    pub fn get_links_by_keys(&mut self, keys: &[LinkKey]) -> Result<Vec<Link>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let (condition, params) = self.build_key_condition(keys);
        self.query_links(&condition, &params)
    }

    /// Returns the path-forwarding links whose case-folded keys are in `case_folded_keys`,
    /// including deleted links.
    pub fn find_forwarding_links(&mut self, case_folded_keys: &[&LinkKey]) -> Result<Vec<Link>> {
        if case_folded_keys.is_empty() {
            return Ok(Vec::new());
        }
        let condition = format!("forwarding_key {}($1)", self.dialect().in_array);
        let keys = Param::from_texts(case_folded_keys.iter().map(|key| key.as_str()));
        self.query_links(&condition, &[keys])
    }

    pub fn lock_link(&mut self, key: &LinkKey) -> Result<Option<Link>> {
        Ok(self.lock_links_by_keys([key], LockWait::Block)?.pop())
    }

    /// Locks the links with these exact keys in id order, like [`Self::lock_links`].
    pub fn lock_links_by_keys<'a>(
        &mut self,
        keys: impl IntoIterator<Item = &'a LinkKey>,
        lock_wait: LockWait,
    ) -> Result<Vec<Link>> {
        let dialect = self.dialect();
        let lock_clause = match lock_wait {
            LockWait::Block => dialect.for_update,
            LockWait::Skip => dialect.for_update_skip_locked,
        };
        let condition = format!("key {}($1) ORDER BY id + 0 {lock_clause}", dialect.in_array);
        self.query_links(
            &condition,
            &[Param::from_texts(keys.into_iter().map(LinkKey::as_str))],
        )
    }

    pub fn lock_links(&mut self, ids: &[LinkId]) -> Result<Vec<Link>> {
        let dialect = self.dialect();
        let condition = format!(
            "id {}($1) ORDER BY id {}",
            dialect.in_array, dialect.for_update
        );
        self.query_links(&condition, &[Param::from_ids(ids)])
    }

    /// Returns those of `ids` that are stored.
    pub fn find_stored_ids(&mut self, ids: &[LinkId]) -> Result<Vec<LinkId>> {
        let sql = format!(
            "SELECT id FROM carom.links WHERE id {}($1)",
            self.dialect().in_array
        );
        self.query_all(&sql, &[Param::from_ids(ids)], |row| row.get_int(0))
    }

    /// Returns the next `limit` ids of links with `tag`, sorted, and filtered by `owner` if set.
    pub fn list_ids_by_tag(
        &mut self,
        tag: &str,
        owner: Option<&Owner>,
        after_id: LinkId,
        limit: i64,
    ) -> Result<Vec<LinkId>> {
        let mut params = vec![Param::Text(tag), Param::Int(after_id), Param::Int(limit)];
        params.extend(owner.map(|owner| Param::Text(owner.as_str())));
        let owner_condition = "AND link_owner = $4";
        let sql = format!(
            "SELECT link FROM carom.link_tags WHERE tag = $1 AND link > $2 {} ORDER BY link LIMIT $3",
            if owner.is_some() { owner_condition } else { "" }
        );
        self.query_all(&sql, &params, |row| row.get_int(0))
    }

    /// Counts non-deleted links, up to `limit`.
    pub fn count_links(&mut self, limit: i64) -> Result<i64> {
        let sql = format!(
            "SELECT count(*) FROM (SELECT 1 FROM {} WHERE state <> {} LIMIT $1) AS found",
            (self.dialect().links_with_index)("links_by_age"),
            LinkState::Deleted as i64
        );
        self.query_one(&sql, &[Param::Int(limit)], |row| row.get_int(0))
    }

    /// Stores each new idempotency key with its request digest. Returns the request digest that
    /// each key is bound to.
    pub fn claim_idempotency_keys(
        &mut self,
        claims: &[(Digest, Digest)],
        now: Millis,
    ) -> Result<HashMap<Digest, Digest>> {
        let columns = [
            Param::from_blobs(claims.iter().map(|(key, _)| &key.0[..])),
            Param::from_blobs(claims.iter().map(|(_, request)| &request.0[..])),
            Param::from_ints(claims.iter().map(|_| now)),
        ];
        let table_and_columns = "carom.idempotency_keys (digest, request, at)";
        let sql_suffix =
            "ON CONFLICT (digest) DO UPDATE SET at = excluded.at RETURNING digest, request";
        let mut requests = HashMap::new();
        self.insert_rows(table_and_columns, &columns, sql_suffix, |row| {
            requests.insert(
                parse_digest(row.get_blob(0)?)?,
                parse_digest(row.get_blob(1)?)?,
            );
            Ok(())
        })?;
        Ok(requests)
    }

    pub fn delete_expired_idempotency_keys(&mut self, cutoff: Millis) -> Result<()> {
        self.execute(
            "DELETE FROM carom.idempotency_keys WHERE at < $1",
            &[Param::Int(cutoff)],
        )
    }

    pub(super) fn query_links(&mut self, condition: &str, params: &[Param]) -> Result<Vec<Link>> {
        let sql = format!("SELECT {LINK_COLUMNS} FROM carom.links WHERE {condition}");
        self.query_all(&sql, params, read_link)
    }

    fn insert_link_rows(
        &mut self,
        links: &[&Link],
        sql_suffix: &str,
        callback: impl FnMut(&dyn Row) -> Result<()>,
    ) -> Result<()> {
        with_link_columns("links", links, |table_and_columns, columns| {
            self.insert_rows(table_and_columns, &columns, sql_suffix, callback)
        })
    }

    fn add_tags<'a>(&mut self, links: impl IntoIterator<Item = &'a Link>) -> Result<()> {
        self.execute_insert(TAGS_TABLE_AND_COLUMNS, &build_tag_columns(links), "")
    }
}

/// Omits the columns that are NULL in every row, since Postgres parses and plans each one.
pub(super) fn with_link_columns(
    table: &str,
    links: &[&Link],
    write_columns: impl FnOnce(&str, Vec<Param>) -> Result<()>,
) -> Result<()> {
    if links.is_empty() {
        return Ok(());
    }
    let derived: Vec<_> = links
        .iter()
        .map(|link| DerivedColumns::from_link(link))
        .collect();
    let (links, derived) = (|| links.iter(), || derived.iter());
    let columns = [
        Param::from_ints(links().map(|link| link.id)),
        Param::from_ints(links().map(|link| link.state as i64)),
        Param::from_ints(links().map(|link| link.created_at)),
        Param::from_ints(links().map(|link| link.expires_at)),
        Param::from_ints(
            links().map(|link| (link.consumed_clicks != 0).then_some(link.consumed_clicks)),
        ),
        Param::from_texts(derived().map(|columns| columns.key.as_str())),
        Param::from_texts(
            derived().map(|columns| columns.case_folded_key.as_ref().map(LinkKey::as_str)),
        ),
        Param::from_texts(links().map(|link| link.owner.as_str())),
        Param::from_texts(links().map(|link| link.target.as_str())),
        Param::from_blobs(links().map(|link| link.digest.as_ref().map(|digest| &digest.0[..]))),
        Param::from_texts(links().map(|link| link.title.as_ref().map(Title::as_str))),
        Param::from_texts(derived().map(|columns| columns.tags.as_deref())),
        Param::from_texts(derived().map(|columns| columns.options.as_deref())),
        Param::from_texts(
            links().map(|link| link.options.expired_url.as_ref().map(Target::as_str)),
        ),
        Param::from_texts(links().map(|link| link.creator.as_deref())),
        Param::from_ints(links().map(|link| (link.revision != 0).then_some(link.revision))),
        Param::from_ints(links().map(|link| link.updated_at)),
        Param::from_texts(links().map(|link| link.target.host())),
        Param::from_texts(
            derived().map(|columns| columns.forwarding_key.as_ref().map(LinkKey::as_str)),
        ),
    ];
    let names = LINK_COLUMNS
        .split(", ")
        .chain(INDEX_ONLY_COLUMNS.split(", "));
    let (names, columns): (Vec<_>, Vec<_>) = names
        .zip(columns)
        .filter(|(_, column)| column.has_values())
        .unzip();
    write_columns(&format!("carom.{table} ({})", names.join(", ")), columns)
}

fn build_tag_columns<'a>(links: impl IntoIterator<Item = &'a Link>) -> [Param<'a>; 4] {
    let (tags, links): (Vec<_>, Vec<_>) = iter_tag_rows(links).unzip();
    [
        Param::from_texts(tags),
        Param::from_ints(links.iter().map(|link| link.id)),
        Param::from_ints(links.iter().map(|link| link.created_at)),
        Param::from_texts(links.iter().map(|link| link.owner.as_str())),
    ]
}

/// Column values that are computed from a [`Link`] rather than stored in it.
struct DerivedColumns {
    key: LinkKey,
    case_folded_key: Option<LinkKey>,
    forwarding_key: Option<LinkKey>,
    tags: Option<String>,
    options: Option<String>,
}

impl DerivedColumns {
    fn from_link(link: &Link) -> Self {
        let (tags, options) = (link.tags.as_slice(), &link.options);
        Self {
            key: link.key(),
            case_folded_key: link.case_folded_key(),
            forwarding_key: (options.forward_path)
                .then(|| LinkKey::new_case_folded(&link.domain, &link.code)),
            tags: (!tags.is_empty()).then(|| serde_json::json!(tags).to_string()),
            options: (!options.is_default()).then(|| options.to_stored()),
        }
    }
}

fn iter_tag_rows<'a>(
    links: impl IntoIterator<Item = &'a Link>,
) -> impl Iterator<Item = (&'a str, &'a Link)> {
    links
        .into_iter()
        .flat_map(|link| link.tags.as_slice().iter().map(move |tag| (&**tag, link)))
}

pub(super) fn parse_digest(bytes: &[u8]) -> Result<Digest> {
    bytes
        .try_into()
        .map(Digest)
        .map_err(|_| missing_value_error())
}

pub(super) fn parse_state(number: i64) -> Result<LinkState> {
    [LinkState::Active, LinkState::Disabled, LinkState::Deleted]
        .into_iter()
        .find(|&state| state as i64 == number)
        .ok_or_else(|| Error::Rejected(format!("a link has the unknown state {number}")))
}

pub(super) fn parse_options(text: Option<&str>) -> Result<LinkOptions> {
    parse_json_column(text, LinkOptions::from_stored)
}

pub(super) fn parse_tags(text: Option<&str>) -> Result<Tags> {
    parse_json_column(text, serde_json::from_str).map(Tags::new_unchecked)
}

fn parse_json_column<'a, T: Default>(
    text: Option<&'a str>,
    parse: impl FnOnce(&'a str) -> serde_json::Result<T>,
) -> Result<T> {
    let value = text.map(parse).transpose().map(Option::unwrap_or_default);
    value.map_err(|error| Error::Rejected(format!("a stored link cannot be read: {error}")))
}

pub(super) fn read_link(row: &dyn Row) -> Result<Link> {
    let (domain, code) = LinkKey::split_domain_and_code(row.get_text(5)?);
    let mut options = parse_options(row.get_optional_text(12)?)?;
    options.expired_url = row.get_optional_text(13)?.map(Target::new_unchecked);
    // A state of a newer release makes only its own link unavailable, like an unknown option.
    let state = parse_state(row.get_int(1)?).unwrap_or_else(|_| {
        options.unknown.get_or_insert_default();
        LinkState::Disabled
    });
    Ok(Link {
        id: row.get_int(0)?,
        state,
        created_at: row.get_int(2)?,
        expires_at: row.get_optional_int(3)?,
        consumed_clicks: row.get_optional_int(4)?.unwrap_or(0),
        domain,
        code,
        owner: Owner::new_unchecked(row.get_text(7)?),
        target: Target::new_unchecked(row.get_text(8)?),
        digest: row.get_optional_blob(9)?.map(parse_digest).transpose()?,
        title: row.get_optional_text(10)?.map(Title::new_unchecked),
        tags: parse_tags(row.get_optional_text(11)?)?,
        creator: row.get_optional_text(14)?.map(Into::into),
        revision: row.get_optional_int(15)?.unwrap_or(0),
        updated_at: row.get_optional_int(16)?,
        options,
    })
}
