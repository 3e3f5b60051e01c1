//! Detects the format of a redirect list from its first lines.

use super::tables::TableLayout;
use super::{MapFormat, ParseError, apache, haproxy, netlify, nginx};
use crate::text_input::{is_comment, quote_input};

pub fn detect_format(first_lines: &[(u64, String)]) -> Result<MapFormat, ParseError> {
    let lines = first_lines.iter().map(|(_, text)| text.trim());
    let lines: Vec<_> = lines.filter(|text| !is_comment(text)).collect();
    let matches_any = |is_match: fn(&str) -> bool| lines.iter().copied().any(is_match);
    let Some(first_line) = lines.first() else {
        return Ok(MapFormat::Csv);
    };
    let layout = TableLayout::detect(first_lines);
    Ok(match layout {
        _ if first_line.starts_with('{') => MapFormat::Vercel,
        Some(layout) if layout.has_header() => layout.format,
        _ if matches_any(apache::is_directive) => MapFormat::Apache,
        _ if matches_any(nginx::is_directive) => MapFormat::Nginx,
        // Tabs also separate the fields of `_redirects`.
        Some(layout) if layout.delimiter == b'\t' && matches_any(has_netlify_syntax) => {
            MapFormat::Netlify
        }
        Some(layout) => layout.format,
        None if matches_any(haproxy::is_distinctive_entry) => MapFormat::Haproxy,
        None if matches_any(netlify::is_rule) => MapFormat::Netlify,
        None if matches_any(|line| {
            line.split_whitespace()
                .filter(|word| word.contains('/'))
                .count()
                == 2
        }) =>
        {
            MapFormat::Netlify
        }
        None => {
            return Err(ParseError::Syntax(format!(
                "cannot detect the format of a file that starts with {}: specify the format",
                quote_input(first_line)
            )));
        }
    })
}

/// Whether `line` is a `_redirects` rule that a TSV parser would read differently.
fn has_netlify_syntax(line: &str) -> bool {
    let Some(Ok(rule)) = netlify::NetlifyLine::parse(line) else {
        return false;
    };
    let has_target = rule.target.contains('/');
    let is_aligned = line.contains("\t\t") || !line.contains('\t');
    let has_placeholder = rule.source.contains('*') || rule.source.contains("/:");
    netlify::is_rule(line)
        && has_target
        && (is_aligned || has_placeholder || line.ends_with('!') || !rule.query.is_empty())
}
