//! Maps header names and JSON object keys to columns.
//!
//! Every name is either mapped or listed as unused.

use std::borrow::Cow;

use super::code_hints::{self, CodeHint};
use super::products::{self, Product, SpecialColumn};
use super::{Cells, Column, ColumnAssignment};
use crate::redirect_map::formats::tables::{SOURCE_NAMES, TARGET_NAMES};
use crate::service::field_table::LINK_FIELDS;
use crate::text_input::normalize_name;

/// Each column's accepted names in priority order, in lower case and without spaces or punctuation.
/// A column is also accepted under its name in [`LINK_FIELDS`].
#[rustfmt::skip]
const COLUMN_NAMES: [(Column, &[&str]); 19] = {
    use Column::*;
    [
        (Url, &["longurl", "destinationurl", "originalurl", "targeturl", "longlink", "redirecturl", "url",
                "target", "destination", "redirectto", "newurl", "to", "href", "urls", "link"]),
        (Code, &["code", "shortcode", "alias", "slug", "keyword", "backhalf", "customslug", "key",
                 "customalias", "customcode", "customkeyword", "custombackhalf"]),
        (ShortUrl, &["shorturl", "shortlink", "bitlink", "link"]),
        (CustomUrls, &["customlink", "customlinks", "custombitlinks"]),
        (Domain, &["domain", "shortdomain"]),
        (Owner, &["owner"]),
        (CreatedAt, &["createdat", "datecreated", "created", "creationdate", "createdon", "timestamp", "date"]),
        (StartsAt, &["startsat", "validsince", "metavalidsince", "validfrom"]),
        (ExpiresAt, &["expiresat", "expires", "expirein", "validuntil", "expiry", "expirationdate", "expirydate",
                      "metavaliduntil", "expiration", "expirationat", "expirationtime", "expirytime", "expireat",
                      "expireson"]),
        (Title, &["title", "description"]),
        (Tags, &["tags", "tag", "labels"]),
        (Clicks, &["clicks", "visits", "hits", "engagements", "visitcount", "visitscount", "clickcount", "totalclicks",
                   "visitssummarytotal"]),
        (Bots, &["bots", "visitssummarybots"]),
        (LastClickAt, &["lastclickat", "lastclicked"]),
        (Status, &["statuscode", "status", "httpstatus", "httpcode", "redirectcode", "redirecttype"]),
        (ForwardQuery, &["redirectwithquery"]),
        (MaxClicks, &["maxclicks", "maxvisits", "metamaxvisits", "maxhits", "clicklimit"]),
        (Password, &["password"]),
        (Disabled, &["disabled", "banned", "isdeleted"]),
    ]
};

/// These of [`SOURCE_NAMES`] denote a short link only if the URL column is one of
/// [`PAIRED_TARGET_NAMES`]. Next to `url`, `source` is more likely a campaign source, and `address`
/// a person's address.
const PAIRED_SOURCE_NAMES: [&str; 6] = ["source", "sourceurl", "from", "oldurl", "path", "address"];
#[rustfmt::skip]
const PAIRED_TARGET_NAMES: [&str; 6] = ["target", "targeturl", "destination", "redirectto", "newurl", "to"];
/// These of [`SOURCE_NAMES`] and [`TARGET_NAMES`] have too many other meanings to be mapped.
#[rustfmt::skip]
const AMBIGUOUS_NAMES: [&str; 6] = ["origin", "original", "originalurl", "request", "url", "location"];

/// The index of each column in a row.
#[derive(Clone, Default)]
pub struct ColumnMap {
    /// As displayed. A blank or repeated name is replaced by its position: `column 3`.
    pub names: Vec<String>,
    indexes: [Option<usize>; Column::COUNT],
    /// The entries of `indexes` that are set, so that a row costs nothing for the others.
    mapped_indexes: Vec<(usize, usize)>,
    special_columns: Vec<(usize, SpecialColumn)>,
    /// The unused columns that the user has not explicitly ignored.
    unknown_columns: Vec<(usize, CodeHint)>,
    /// In a redirect list, a column named `code` usually contains the HTTP status.
    may_code_be_status: bool,
    has_source_column: bool,
    pub product: Product,
}

impl ColumnMap {
    pub fn from_names(
        names: impl IntoIterator<Item = impl AsRef<str>>,
        assignments: &[ColumnAssignment],
    ) -> Self {
        let (mut columns, mut keys) = (Self::default(), Vec::new());
        let mut seen_names = foldhash::HashSet::default();
        for (index, name) in names.into_iter().enumerate() {
            let name = name.as_ref();
            let is_usable =
                name.contains(char::is_alphanumeric) && seen_names.insert(name.to_lowercase());
            columns.names.push(match is_usable {
                true => name.to_owned(),
                false => format!("column {}", index + 1),
            });
            keys.push(normalize_name(name));
        }
        columns.product = Product::detect(&keys);
        let mut assigned_indexes = Vec::new();
        for assignment in assignments {
            let mut names = columns.names.iter();
            if let Some(index) = names.position(|name| assignment.matches_name(name)) {
                assigned_indexes.push(index);
                keys[index].clear();
                if let Some(column) = assignment.column {
                    columns.indexes[column as usize] = Some(index);
                }
            }
        }
        columns.map_known_names(&keys);
        columns.mapped_indexes = (columns.indexes.iter().enumerate())
            .filter_map(|(column_index, index)| Some((column_index, (*index)?)))
            .collect();
        for (index, key) in keys.iter().enumerate() {
            if columns.is_mapped(index) || assigned_indexes.contains(&index) {
                continue;
            }
            match SpecialColumn::from_key(key) {
                Some(special_column) => columns.special_columns.push((index, special_column)),
                None => {
                    let hint = CodeHint::from_name(&columns.names[index], key);
                    columns.unknown_columns.push((index, hint));
                }
            }
        }
        columns
    }

    /// `keys` are the normalized names. Does not change a column that is already mapped.
    fn map_known_names(&mut self, keys: &[String]) {
        let has_assigned_code = self.has_code_column();
        for (column, names) in self.product.get_column_names() {
            self.map_column(*column, keys, names);
        }
        for (column, names) in COLUMN_NAMES {
            self.map_column(column, keys, names);
        }
        for field in LINK_FIELDS {
            self.map_column(field.column, keys, &[&field.name.to_ascii_lowercase()]);
        }
        if !has_assigned_code {
            self.map_redirect_columns(keys);
            let code_key = self.get_index(Column::Code).map(|index| &*keys[index]);
            self.may_code_be_status = code_key == Some("code");
        }
        // Without a code, `name` is more likely a recipient's name.
        if self.has_code_column() {
            self.map_column(Column::Title, keys, &["name"]);
        }
    }

    fn map_redirect_columns(&mut self, keys: &[String]) {
        let find_index = |name: &str| keys.iter().position(|key| key == name);
        let is_distinct = |name: &&str| !AMBIGUOUS_NAMES.contains(name);
        let source_names = SOURCE_NAMES.iter().copied().filter(is_distinct);
        let mut source_index = source_names
            .filter(|name| !PAIRED_SOURCE_NAMES.contains(name) || *name == "oldurl")
            .find_map(find_index)
            .filter(|_| self.get_index(Column::ShortUrl).is_none());
        if source_index.is_some() {
            let target_names = Vec::from_iter(TARGET_NAMES.iter().copied().filter(is_distinct));
            self.map_column(Column::Url, keys, &target_names);
        }
        let url_key = self.get_index(Column::Url).map(|index| &*keys[index]);
        if url_key.is_some_and(|key| PAIRED_TARGET_NAMES.contains(&key)) {
            let paired_index = PAIRED_SOURCE_NAMES.into_iter().find_map(find_index);
            source_index = paired_index.or(source_index);
        }
        if source_index.is_some() {
            self.indexes[Column::ShortUrl as usize] = source_index;
            self.has_source_column = true;
        }
    }

    fn map_column(&mut self, column: Column, keys: &[String], names: &[&str]) {
        let find_index = |name: &&str| keys.iter().position(|key| key == name);
        let mut indexes = names.iter().filter_map(find_index);
        let index = indexes.find(|&index| !self.is_mapped(index));
        self.indexes[column as usize] = self.get_index(column).or(index);
    }

    pub fn get_index(&self, column: Column) -> Option<usize> {
        self.indexes[column as usize]
    }

    pub fn has_code_column(&self) -> bool {
        let columns = [Column::Code, Column::ShortUrl, Column::CustomUrls];
        (columns.into_iter()).any(|column| self.get_index(column).is_some())
    }

    /// Whether a table of a database dump that has these columns contains short links.
    pub fn is_link_table(&self) -> bool {
        self.get_index(Column::Url).is_some() && self.has_code_column()
    }

    pub fn count_mapped(&self) -> usize {
        self.mapped_indexes.len()
    }

    fn is_mapped(&self, index: usize) -> bool {
        self.indexes.contains(&Some(index))
    }

    pub fn list_unused_indexes(&self) -> impl Iterator<Item = usize> {
        let is_special = |index| self.special_columns.iter().any(|entry| entry.0 == index);
        (0..self.names.len()).filter(move |&index| !self.is_mapped(index) && !is_special(index))
    }

    /// `get_cell` returns the text at an index in the row.
    pub fn extract_cells<'a>(
        &self,
        get_cell: impl Fn(usize) -> Cow<'a, str>,
    ) -> Result<Cells<'a>, String> {
        let mut cells = Cells::default();
        for &(column_index, index) in &self.mapped_indexes {
            cells.texts[column_index] = Some(get_cell(index));
            cells.present_columns.insert(column_index);
        }
        self.product.apply_defaults(&mut cells)?;
        let is_code_status = self.may_code_be_status
            && (cells.get(Column::Code)).is_some_and(code_hints::is_http_status);
        if is_code_status && self.has_source_column {
            let status = cells.texts[Column::Code as usize].take();
            cells.set(Column::Status, status.unwrap_or_default());
        } else if is_code_status || !self.has_code_column() {
            let mut unknown_columns = self.unknown_columns.iter();
            let column = unknown_columns.find(|(index, hint)| hint.may_be_code(&get_cell(*index)));
            cells.possible_code_column = column.map(|&(index, _)| self.names[index].clone());
        }
        if !self.special_columns.is_empty() {
            let special_cells = (self.special_columns.iter())
                .map(|&(index, column)| (column, &*self.names[index], get_cell(index)));
            products::apply_special_cells(special_cells, &mut cells)?;
        }
        Ok(cells)
    }
}
