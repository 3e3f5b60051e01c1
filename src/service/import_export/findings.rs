//! What an import reports about a file as a whole, as opposed to a remark about one row.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Bounds each list, since a JSON file can have any number of distinct keys.
const MAX_ENTRIES: usize = 1_000;
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ImportFindings {
    /// The columns or JSON keys that are not imported: the first 1,000.
    pub unused_columns: Vec<String>,
    /// Statements about the whole file, such as the domain that its links are put on.
    pub notes: Vec<String>,
    /// The file is only a part of a paged list.
    pub partial: bool,
}

impl ImportFindings {
    pub(super) fn add_unused_column(&mut self, name: &str) {
        let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        push_distinct(&mut self.unused_columns, name);
    }

    pub(super) fn add_note(&mut self, note: &str) {
        push_distinct(&mut self.notes, note);
    }

    /// Records that the file has `row_count` links of a list of `total`, if that is known.
    pub fn add_partial_list(&mut self, row_count: u64, total: Option<u64>) {
        let count = format_thousands(row_count);
        self.partial = true;
        self.add_note(&match total.map(format_thousands) {
            Some(total) => format!(
                "the input has only {count} of {total} links: import the other pages of the list too"
            ),
            None => format!("the input has {count} links, and names a next page: import that too"),
        });
    }

    pub fn merge(&mut self, other: Self) {
        (other.unused_columns.iter()).for_each(|name| self.add_unused_column(name));
        other.notes.iter().for_each(|note| self.add_note(note));
        self.partial |= other.partial;
    }
}

fn push_distinct(entries: &mut Vec<String>, text: &str) {
    if entries.len() < MAX_ENTRIES && !entries.iter().any(|entry| entry == text) {
        entries.push(text.to_owned());
    }
}

fn format_thousands(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", format_thousands(number / 1000), number % 1000),
    }
}
