//! Finds the header of a table among a file's first lines.

use std::cmp::Reverse;

use super::code_hints::is_path;
use super::columns::ColumnMap;
use super::{Column, ColumnAssignment};
use crate::text_input::{DELIMITERS, has_scheme, is_comment, split_cells};

#[derive(Clone)]
pub(in crate::service::import_export) struct Header {
    pub line: u64,
    pub delimiter: u8,
    /// The line's bytes, without its terminator.
    pub text: Vec<u8>,
    pub names: Vec<String>,
    pub columns: ColumnMap,
}

impl Header {
    pub(super) fn new(
        line: u64,
        text: &str,
        delimiter: u8,
        assignments: &[ColumnAssignment],
    ) -> Self {
        let names = split_cells(text, delimiter);
        Self {
            line,
            delimiter,
            text: text.into(),
            columns: ColumnMap::from_names(&names, assignments),
            names,
        }
    }

    /// A title such as "URLs" also parses as a header, so this picks the candidate with the most
    /// columns above the first link.
    pub(super) fn find_known(
        lines: &[(u64, String)],
        assignments: &[ColumnAssignment],
    ) -> Option<Self> {
        let parse_header = |(line, text): &(u64, String)| {
            let headers =
                DELIMITERS.map(|delimiter| Self::new(*line, text, delimiter, assignments));
            // A line that contains a URL is a data row, never a header.
            let is_header = |header: &Self| {
                header.columns.get_index(Column::Url).is_some() && !text.contains("://")
            };
            (headers.into_iter().filter(is_header)).max_by_key(|header| header.names.len())
        };
        let first_index = lines.iter().position(|line| parse_header(line).is_some())?;
        let candidate_lines = lines[first_index..]
            .iter()
            .take_while(|(_, text)| !text.contains("://"));
        candidate_lines
            .filter_map(parse_header)
            .min_by_key(|header| Reverse((header.columns.count_mapped(), header.count_names())))
    }

    /// Returns the line above the first URL, if it has a name for each cell of that row.
    pub(super) fn find_unknown(
        lines: &[(u64, String)],
        assignments: &[ColumnAssignment],
    ) -> Option<Self> {
        let lines = Vec::from_iter(lines.iter().filter(|(_, text)| !is_comment(text)));
        let row_index = lines.iter().position(|(_, text)| text.contains("://"))?;
        let (line, text) = lines[row_index.checked_sub(1)?];
        DELIMITERS.into_iter().find_map(|delimiter| {
            let header = Self::new(*line, text, delimiter, assignments);
            let cells = split_cells(&lines[row_index].1, delimiter);
            let is_header = header.count_names() > 1
                && !header.names.iter().any(|name| is_path(name))
                && (2..=header.names.len()).contains(&cells.len())
                && cells.iter().any(|cell| has_scheme(cell));
            is_header.then_some(header)
        })
    }

    fn count_names(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }
}
