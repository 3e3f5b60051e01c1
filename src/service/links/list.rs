//! Paginated listing of links (filtered and sorted) and of tags.
//!
//! Pagination is keyset-based: a cursor identifies the last item of its page, so concurrent creates
//! and deletes never make a later page skip or repeat a link. In a list sorted by totals, a link
//! that is clicked between two pages can move to a page that was already read.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::click_order::{ClickOrderQuery, FIRST_CURSOR, ListSort, Rank, attach_totals};
use super::deleted::get_restore_cutoff;
use crate::auth::Principal;
use crate::model::{
    ClickTotals, Code, Domain, Flag, FlagKind, Link, LinkState, Owner, Role, Tags, now_ms,
};
use crate::service::{Error, FlagView, LinkService, LinkView, Result, require_role};
use crate::store::{LinkQuery, PageCursor, QueryTimeout, SearchTerms, StatusFilter};

const DEFAULT_PAGE_ITEMS: u32 = 50;
pub const MAX_PAGE_ITEMS: u32 = 1_000;
/// A page ends early once its items exceed this size, so that a response stays far below the
/// server's memory limit for unsent responses.
const MAX_PAGE_BYTES: usize = 4 << 20;
const MAX_SEARCH_BYTES: usize = 2048;
/// The text from the last of these words on is matched as one phrase.
const MAX_SEARCH_WORDS: usize = 8;
/// The characters that are percent-encoded in every component of a URL.
const URL_ESCAPE_SET: &AsciiSet = &CONTROLS.add(b' ');

/// A link must match every field that is present. An empty string counts as omitted.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct LinkFilter {
    /// A case-insensitive substring of the code, URL or title.
    pub q: Option<String>,
    pub tag: Option<String>,
    /// The start of the code.
    pub prefix: Option<String>,
    /// The host of the target.
    pub host: Option<String>,
    pub domain: Option<String>,
    pub state: Option<ListState>,
    /// Another owner requires the admin role.
    pub owner: Option<String>,
    /// Whether a person, not a bot, has clicked the link.
    pub clicked: Option<bool>,
    pub sort: Option<ListSort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ListState {
    /// Not disabled, blocked or expired
    Active,
    Disabled,
    Expired,
    /// Stopped by a blocklist, a blocked domain or an administrator
    Blocked,
    /// Its target has been failing for days
    Broken,
    /// A visitor has reported it; for administrators only
    Reported,
    /// Deleted in the last 30 days, and can be restored
    Deleted,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pagination {
    /// The previous page's `next_cursor`.
    pub cursor: Option<String>,
    pub limit: Option<u32>,
}

pub struct Page<T> {
    pub items: Vec<T>,
    /// `None` on the last page.
    pub next_cursor: Option<String>,
}

pub struct ListedLink {
    pub link: Link,
    pub totals: ClickTotals,
    pub flags: Vec<Flag>,
}

/// A link with its click totals.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListedView<'a> {
    #[serde(flatten)]
    pub link: LinkView<'a>,
    pub clicks: u64,
    /// How many of the clicks came from bots.
    pub bots: u64,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub last_click_at: Option<jiff::Timestamp>,
    /// Why it is blocked, broken or reported.
    pub flags: Vec<FlagView<'a>>,
}

impl<'a> ListedView<'a> {
    pub fn new(links: &LinkService, listed: &'a ListedLink) -> Self {
        let totals = listed.totals;
        Self {
            link: LinkView::new(links, &listed.link),
            clicks: totals.clicks,
            bots: totals.bots,
            last_click_at: totals.get_last_click_time(),
            flags: listed.flags.iter().map(Into::into).collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct TagCount {
    pub tag: String,
    pub links: u64,
}

impl LinkService {
    /// Splits `text` into words, and replaces each short URL with its code.
    fn parse_search_words(&self, text: &str) -> Vec<SearchTerms> {
        let words = text
            .splitn(MAX_SEARCH_WORDS, ' ')
            .map(str::trim)
            .filter(|word| !word.is_empty());
        let to_term = |word: &str| self.extract_code(word).unwrap_or_else(|| word.to_owned());
        words.map(to_term).map(build_search_variants).collect()
    }

    /// Returns the code of `short_url`, whose scheme is optional, or `None` for any other text.
    fn extract_code(&self, short_url: &str) -> Option<String> {
        fn strip_scheme(url: &str) -> &str {
            url.split_once("://").map_or(url, |(_, suffix)| suffix)
        }
        let short_url = strip_scheme(short_url);
        let base_url = strip_scheme(self.targets.base_url().as_str()).trim_end_matches('/');
        let path = (short_url
            .strip_prefix(base_url)
            .and_then(|path| path.strip_prefix('/')))
        .or_else(|| {
            let (authority, path) = short_url.split_once('/')?;
            let domain = self
                .targets
                .resolve_domain(authority.split(':').next())
                .ok()?;
            domain.host().map(|_| path)
        })?;
        let code = percent_decode_str(path.split(['?', '#']).next()?)
            .decode_utf8()
            .ok()?;
        parse_search_text(&code)
            .ok()
            .filter(|code| !code.is_empty())
    }

    pub fn list_links(
        &self,
        principal: &Principal,
        filter: &LinkFilter,
        pagination: &Pagination,
    ) -> Result<Page<ListedLink>> {
        if filter.state == Some(ListState::Reported) {
            require_role(principal, Role::Admin)?;
        }
        let owner = resolve_owner_scope(principal, &filter.owner)?;
        let tag = parse_optional_field("tag", &filter.tag, Tags::parse_tag)?;
        let host = parse_optional_field("host", &filter.host, str::parse::<Domain>)?;
        let prefix = parse_optional_field("prefix", &filter.prefix, parse_search_text)?;
        let search_variants = parse_optional_field("q", &filter.q, parse_search_text)?
            .map(|text| self.parse_search_words(&text));
        let domain =
            trim_non_empty(&filter.domain).map(|name| self.targets.resolve_domain(Some(name)));
        let domain = domain.transpose()?;
        let sort = filter.sort.unwrap_or_default();
        let (after, after_rank) = (pagination
            .decode_cursor(|text| parse_link_cursor(text, sort))?)
        .unwrap_or((FIRST_CURSOR, None));
        let selection = LinkQuery {
            owner: owner.as_ref(),
            tag: tag.as_deref(),
            host: host.as_ref().and_then(Domain::host),
            prefix: prefix.as_deref(),
            domain: domain.as_ref(),
            status: filter.state.and_then(|state| {
                Some(match state {
                    ListState::Deleted => return None,
                    ListState::Active => StatusFilter::LiveAt(now_ms()),
                    ListState::Disabled => StatusFilter::InState(LinkState::Disabled),
                    ListState::Expired => StatusFilter::ExpiredAt(now_ms()),
                    ListState::Blocked => StatusFilter::Flagged(FlagKind::Blocked),
                    ListState::Broken => StatusFilter::Flagged(FlagKind::Broken),
                    ListState::Reported => StatusFilter::Flagged(FlagKind::Reported),
                })
            }),
            text: search_variants.as_deref(),
            after,
        };
        let query = ClickOrderQuery {
            store: &self.store,
            selection,
            sort,
            clicked: filter.clicked,
            after_rank,
        };
        let is_deleted = filter.state == Some(ListState::Deleted);
        if is_deleted && (sort != ListSort::CreatedAt || filter.clicked.is_some()) {
            return Err(Error::invalid_field(
                "state",
                "deleted cannot be combined with sort or clicked",
            ));
        }
        let Page { items, next_cursor } = pagination.fetch_sized_page(
            |limit| match is_deleted {
                true => Ok(self.store.read(QueryTimeout::Background, |db| {
                    let links = db.list_deleted_links(&selection, get_restore_cutoff(), limit)?;
                    attach_totals(db, links)
                })?),
                false => Ok(query.list_links(limit as usize)?),
            },
            |(link, totals)| match sort.get_rank(link.id, *totals) {
                Some((value, id)) => format!("{sort:?} {value} {id}"),
                None => {
                    let deleted_at = link.updated_at.filter(|_| is_deleted);
                    format!("{} {}", deleted_at.unwrap_or(link.created_at), link.id)
                }
            },
            |(link, _)| measure_link_bytes(link),
        )?;
        let ids: Vec<_> = items.iter().map(|(link, _)| link.id).collect();
        let mut flags = self.get_flags(principal, &ids)?;
        let to_listed_link = |(link, totals): (Link, _)| ListedLink {
            flags: flags.remove(&link.id).unwrap_or_default(),
            link,
            totals,
        };
        let items = items.into_iter().map(to_listed_link).collect();
        Ok(Page { items, next_cursor })
    }

    /// Lists the tags on the principal's links, in byte order.
    pub fn list_tags(
        &self,
        principal: &Principal,
        owner: &Option<String>,
        pagination: &Pagination,
    ) -> Result<Page<TagCount>> {
        let owner = resolve_owner_scope(principal, owner)?;
        let after_name = pagination.decode_name_cursor()?;
        let fetch_tags = |limit| {
            let tags = (self.store).read(QueryTimeout::Background, |db| {
                db.list_tags(owner.as_ref(), &after_name, limit)
            })?;
            let to_tag_count = |(tag, links)| TagCount { tag, links };
            Ok(tags.into_iter().map(to_tag_count).collect())
        };
        pagination.fetch_page(fetch_tags, |tag_count: &TagCount| tag_count.tag.clone())
    }
}

impl Pagination {
    /// Decodes the position where the previous page ended, which [`Self::fetch_page`] wrote to its
    /// cursor.
    pub fn decode_cursor<T>(
        &self,
        parse_position: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        parse_optional_field("cursor", &self.cursor, |cursor| {
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(cursor).ok();
            let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            text.filter(|text| !text.contains('\0'))
                .and_then(|text| parse_position(&text))
                .ok_or("must be the nextCursor of an earlier page")
        })
    }

    /// Decodes the cursor of a list sorted by name. Empty for the first page.
    pub fn decode_name_cursor(&self) -> Result<String> {
        Ok(self
            .decode_cursor(|name| Some(name.into()))?
            .unwrap_or_default())
    }

    /// `fetch_items` returns at most the given number of items. `format_cursor` returns an item's
    /// cursor text. For items of at most a few hundred bytes.
    pub fn fetch_page<T>(
        &self,
        fetch_items: impl FnOnce(i64) -> Result<Vec<T>>,
        format_cursor: impl FnOnce(&T) -> String,
    ) -> Result<Page<T>> {
        self.fetch_sized_page(fetch_items, format_cursor, |_| 0)
    }

    /// Like [`Self::fetch_page`], but ends the page with the item that exceeds `MAX_PAGE_BYTES`.
    pub(in crate::service) fn fetch_sized_page<T>(
        &self,
        fetch_items: impl FnOnce(i64) -> Result<Vec<T>>,
        format_cursor: impl FnOnce(&T) -> String,
        measure_bytes: impl Fn(&T) -> usize,
    ) -> Result<Page<T>> {
        let limit = self.limit.unwrap_or(DEFAULT_PAGE_ITEMS);
        if !(1..=MAX_PAGE_ITEMS).contains(&limit) {
            let reason = format!("must be from 1 to {MAX_PAGE_ITEMS}");
            return Err(Error::invalid_field("limit", reason));
        }
        let mut items = fetch_items(i64::from(limit) + 1)?;
        let mut page_bytes = 0;
        let fits_page = |item: &&T| {
            let has_capacity = page_bytes <= MAX_PAGE_BYTES;
            page_bytes += measure_bytes(item);
            has_capacity
        };
        let item_count = items
            .iter()
            .take(limit as usize)
            .take_while(fits_page)
            .count();
        let has_more = items.len() > item_count;
        items.truncate(item_count);
        let last_item = items.last().filter(|_| has_more);
        let next_cursor =
            last_item.map(|last_item| BASE64_URL_SAFE_NO_PAD.encode(format_cursor(last_item)));
        Ok(Page { items, next_cursor })
    }
}

/// Returns the size of the fields that can be large: the target and the options.
fn measure_link_bytes(link: &Link) -> usize {
    let expired_url_bytes = (link.options.expired_url.as_ref()).map_or(0, |url| url.as_str().len());
    link.target.as_str().len()
        + expired_url_bytes
        + serde_json::to_vec(&link.options).map_or(0, |json| json.len())
}

/// Parses a time and an id.
pub(in crate::service) fn parse_position_cursor(text: &str) -> Option<PageCursor> {
    let (created_at, id) = text.split_once(' ')?;
    Some((created_at.parse().ok()?, id.parse().ok()?))
}

/// Parses a position in creation order, or a rank prefixed with the name of `sort`.
fn parse_link_cursor(text: &str, sort: ListSort) -> Option<(PageCursor, Option<Rank>)> {
    let rank_text = text.strip_prefix(&format!("{sort:?} "));
    let position = parse_position_cursor(rank_text.unwrap_or(text))?;
    Some(match rank_text {
        Some(_) => (FIRST_CURSOR, Some(position)),
        None => (position, None),
    })
}

/// Returns the owner whose links are listed, or `None` for all owners.
pub(in crate::service) fn resolve_owner_scope(
    principal: &Principal,
    requested_owner: &Option<String>,
) -> Result<Option<Owner>> {
    let requested_owner = parse_optional_field("owner", requested_owner, str::parse::<Owner>)?;
    if requested_owner
        .as_ref()
        .is_some_and(|owner| *owner != principal.owner)
    {
        require_role(principal, Role::Admin)?;
    }
    Ok(requested_owner.or_else(|| principal.owner_scope().cloned()))
}

fn trim_non_empty(text: &Option<String>) -> Option<&str> {
    text.as_deref()
        .map(str::trim)
        .filter(|trimmed| !trimmed.is_empty())
}

pub(in crate::service) fn parse_optional_field<T, E: ToString>(
    field: &str,
    text: &Option<String>,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    (trim_non_empty(text).map(parse).transpose())
        .map_err(|error| Error::invalid_field(field, error))
}

pub(in crate::service) fn parse_search_text(text: &str) -> Result<String, String> {
    if text.len() > MAX_SEARCH_BYTES || text.contains('\0') {
        return Err(format!(
            "must be at most {MAX_SEARCH_BYTES} bytes, with no NUL"
        ));
    }
    Ok(Code::normalize_nfc(text).into_owned())
}

/// SQLite and Postgres agree only on ASCII case folding. Other text is searched as typed, in lower
/// case, in upper case, capitalised, and percent-encoded.
fn build_search_variants(text: String) -> SearchTerms {
    let url_encoded = utf8_percent_encode(&text, URL_ESCAPE_SET).to_string();
    let lowercase = text.to_lowercase();
    let (first_char, remainder) = lowercase.split_at(lowercase.ceil_char_boundary(1));
    let mut variants = [
        first_char.to_uppercase() + remainder,
        text.to_uppercase(),
        lowercase,
        text,
    ]
    .map(|variant| variant.to_ascii_lowercase())
    .to_vec();
    variants.sort_unstable();
    variants.dedup();
    SearchTerms {
        in_url: url_encoded,
        in_labels: variants,
    }
}
