//! Reads text files that users supply: encodings, line endings, comments, CSV and cell values.
//!
//! Link imports and redirect maps share these readers, so both accept the same files. Every reader
//! streams, and bounds the length of a row.

mod comments;
mod delimited;
mod head;
mod lines;
mod values;

use std::io;

pub use self::comments::{decode_line, is_comment, is_comment_row};
pub use self::delimited::{
    DELIMITERS, RecordReader, check_cell_count, normalize_name, split_cells,
};
pub use self::head::read_first_lines;
pub use self::lines::{LineReader, check_row_length, decode_input};
pub use self::values::{normalize_full_width, parse_count, parse_flag, parse_named_value};

/// An error that makes the whole input unreadable.
#[derive(Debug, thiserror::Error)]
pub enum InputError {
    #[error("{0}")]
    Malformed(String),
    #[error("cannot read the input: {0}")]
    Read(#[from] io::Error),
}

pub fn has_scheme(text: &str) -> bool {
    let is_scheme = |scheme: &str| {
        scheme
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    text.split_once("://")
        .is_some_and(|(scheme, _)| is_scheme(scheme))
}

/// Formats user input for an error message: quoted, escaped and truncated.
pub fn quote_input(text: &str) -> String {
    const MAX_QUOTED_CHARS: usize = 80;
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
