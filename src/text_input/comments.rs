//! Distinguishes comments and blank lines from data.

/// Whether `line` is empty, a comment, a Markdown fence or a spreadsheet's `sep=` delimiter hint.
pub fn is_comment(line: &str) -> bool {
    let line = line.trim_start();
    let has_comment_prefix = ["#", "// ", "```", "sep="]
        .iter()
        .any(|prefix| line.starts_with(prefix));
    has_comment_prefix && !is_formula_error(line)
        || line
            .chars()
            .all(|c| c.is_whitespace() || matches!(c, ',' | ';' | '"'))
}

/// Whether `line` starts with a spreadsheet error such as `#N/A` or `#REF!` instead of a link.
fn is_formula_error(line: &str) -> bool {
    let cell = line
        .split([',', ';', '\t', '|'])
        .next()
        .unwrap_or_default()
        .trim_end();
    let is_uppercase_word = !cell.contains(|c: char| c.is_lowercase() || c == ' ');
    matches!(cell, "#N/A" | "#NV") || is_uppercase_word && cell.ends_with(['!', '?'])
}

/// A row that contains a URL, or starts with a cell such as `#12`, is never treated as a comment.
pub fn is_comment_row(texts: &[&str]) -> bool {
    let (first_cell, other_cells) = (texts[0].trim(), &texts[1..]);
    is_comment(first_cell)
        && (other_cells.iter().all(|text| text.trim().is_empty())
            || first_cell.contains(' ') && !other_cells.iter().any(|text| text.contains("://")))
}

/// Decodes one line as UTF-8. Returns `None` for a comment, whatever its encoding.
pub fn decode_line(text: &[u8]) -> Option<Result<&str, String>> {
    match str::from_utf8(text) {
        Ok(text) => (!is_comment(text)).then_some(Ok(text)),
        Err(_) if text.starts_with(b"#") => None,
        Err(_) => Some(Err(
            "the row is not UTF-8: save the file in that encoding".into()
        )),
    }
}
