//! The user's choice of a field for a column: `NAME=FIELD`. It overrides the detected field.

use std::fmt;
use std::str::FromStr;

use crate::service::field_table::{Column, LINK_FIELDS};

const IGNORE_NAME: &str = "ignore";
/// The fields that are not in [`LINK_FIELDS`].
const OTHER_FIELDS: [(&str, Column); 10] = [
    ("url", Column::Url),
    ("code", Column::Code),
    ("shortUrl", Column::ShortUrl),
    ("domain", Column::Domain),
    ("owner", Column::Owner),
    ("createdAt", Column::CreatedAt),
    ("clicks", Column::Clicks),
    ("bots", Column::Bots),
    ("lastClickAt", Column::LastClickAt),
    ("password", Column::Password),
];

#[derive(Clone, Debug)]
pub struct ColumnAssignment {
    pub name: String,
    pub field_name: &'static str,
    /// `None` ignores the column.
    pub(super) column: Option<Column>,
}

impl ColumnAssignment {
    pub fn list_field_names() -> impl Iterator<Item = &'static str> {
        list_fields().map(|(name, _)| name)
    }

    /// Compares letters and digits only, in any letter case.
    pub fn matches_name(&self, name: &str) -> bool {
        normalize_characters(&self.name).eq(normalize_characters(name))
    }
}

fn list_fields() -> impl Iterator<Item = (&'static str, Option<Column>)> {
    let link_fields = LINK_FIELDS.iter().map(|field| (field.name, field.column));
    let fields = OTHER_FIELDS.into_iter().chain(link_fields);
    std::iter::once((IGNORE_NAME, None)).chain(fields.map(|(name, column)| (name, Some(column))))
}

fn normalize_characters(name: &str) -> impl Iterator<Item = char> {
    (name.chars().filter(|c| c.is_alphanumeric())).flat_map(char::to_lowercase)
}

impl FromStr for ColumnAssignment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let assignment = text.rsplit_once('=').and_then(|(name, requested_field)| {
            let (field_name, column) = list_fields()
                .find(|(field_name, _)| field_name.eq_ignore_ascii_case(requested_field.trim()))?;
            Some(Self {
                name: name.trim().to_owned(),
                field_name,
                column,
            })
        });
        assignment.ok_or_else(|| {
            let field_names = Vec::from_iter(Self::list_field_names()).join(", ");
            format!("must be NAME=FIELD, where FIELD is one of {field_names}")
        })
    }
}

/// Omits commas, which separate assignments in the API's `columns` parameter.
impl fmt::Display for ColumnAssignment {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.replace(',', "");
        write!(formatter, "{name}={}", self.field_name)
    }
}
