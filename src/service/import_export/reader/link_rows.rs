//! Converts a row of a redirect list, as `redirect_map::formats` parses it, to the cells of a link.
//! A rule that a short link cannot express is rejected with a reason, never approximated.

use super::cells::is_sql_null;
use super::{Cells, Column, ParsedLine, PrefixRules};
use crate::redirect_map::formats::netlify::NetlifyLine;
use crate::redirect_map::formats::nginx::syntax::{Token, tokenize_map_line};
use crate::redirect_map::formats::tables::cloudflare::CloudflareRow;
use crate::service::import_export::values;

pub const SUBDOMAIN_WARNING: &str = "the link does not match the subdomains of a registered domain";
const SUBPATH_WARNING: &str = "the link does not match the paths below it";

fn reject_line<'a>(reason: &str) -> ParsedLine<'a> {
    Some(Err(reason.to_owned()))
}

pub fn parse_url_line(line: &str) -> ParsedLine<'_> {
    let line = line.trim();
    let mut cells = Cells::default();
    // A spreadsheet quotes a URL that contains a comma.
    match line
        .strip_prefix('"')
        .and_then(|suffix| suffix.strip_suffix('"'))
    {
        Some(unquoted) => cells.set(Column::Url, unquoted.replace("\"\"", "\"")),
        None if line.contains('\t') => {
            return reject_line("the row has several columns, and no header");
        }
        None => cells.set(Column::Url, line),
    }
    Some(Ok(cells))
}

pub fn convert_cloudflare_row<'a>(texts: &[&'a str]) -> Result<Cells<'a>, String> {
    let mut texts = texts.to_vec();
    if let Some(preserve_query) = texts.get_mut(3).filter(|text| is_sql_null(text.trim())) {
        *preserve_query = "";
    }
    let row = CloudflareRow::parse(&texts)?;
    let mut cells = Cells::from_redirect(row.source, row.target);
    let status = row.status.unwrap_or("301");
    values::parse_named_value("status", status, values::parse_status)?;
    cells.set(Column::Status, status);
    cells.set(
        Column::ForwardQuery,
        row.preserves_query
            .map_or("", |flag| if flag { "true" } else { "false" }),
    );
    if row.includes_subdomains {
        cells.warnings.push(SUBDOMAIN_WARNING.into());
    }
    match (
        row.matches_subpaths,
        row.preserves_path_suffix.unwrap_or(true),
    ) {
        (true, true) => cells.set(Column::ForwardPath, "true"),
        (true, false) => cells.warnings.push(SUBPATH_WARNING.into()),
        (false, _) => {}
    }
    Ok(cells)
}

/// `is_outside_map` is set at the end of a `map` block, and cleared at the start of the next.
pub fn convert_nginx_line<'a>(line: &'a str, is_outside_map: &mut bool) -> ParsedLine<'a> {
    use Token::{BlockEnd, BlockStart, Semicolon, Word};
    match tokenize_map_line(line)[..] {
        [] | [BlockStart] => None,
        [ref token @ (BlockEnd | Word("map")), ..] => {
            *is_outside_map = *token == BlockEnd;
            None
        }
        _ if *is_outside_map => reject_line("the directive is not an entry of a map"),
        [Word("hostnames" | "volatile"), Semicolon] => None,
        [Word(key), Word(value), Semicolon] => convert_nginx_entry(key, value),
        _ => reject_line("expected one path, its target and a semicolon"),
    }
}

fn convert_nginx_entry<'a>(key: &'a str, value: &'a str) -> ParsedLine<'a> {
    match (key, value) {
        ("default", "" | "0") => None,
        ("default", _) => {
            reject_line("a default is no link: make it the domain's target for unknown codes")
        }
        ("include", _) => reject_line("an included file must be imported by itself"),
        _ if key.starts_with('~') => reject_line("a regular expression cannot be a code"),
        _ if value.contains('$') => reject_line("a target cannot contain a variable"),
        _ => {
            let mut cells = Cells::from_redirect(key, value);
            cells.set(Column::IgnoreCase, "true");
            Some(Ok(cells))
        }
    }
}

pub fn convert_netlify_line<'a>(line: &'a str, prefix_rules: &mut PrefixRules) -> ParsedLine<'a> {
    let rule = match NetlifyLine::parse(line)? {
        Ok(rule) if rule.query.is_empty() && rule.conditions.is_empty() => rule,
        Ok(_) => {
            return reject_line("a rule with conditions or query parameters cannot be imported");
        }
        Err(reason) => return Some(Err(reason)),
    };
    let (source, target, status) = (rule.source, rule.target, rule.status.unwrap_or("301"));
    if !status.starts_with('3') {
        return reject_line("the rule is a rewrite or an error page, not a redirect");
    }
    let (origin, path) = split_origin(source);
    if let Err(reason) = prefix_rules.check_reachability(origin, path.trim_end_matches('*')) {
        return Some(Err(reason));
    }
    if let Some(directory) = path.strip_suffix("/*") {
        prefix_rules.add_prefix(origin, directory);
    }
    let splat = source
        .strip_suffix("/*")
        .zip(target.strip_suffix("/:splat"));
    let (source, target) = splat.unwrap_or((source, target));
    if source.contains('*') || source.contains("/:") || target.contains(":splat") {
        return reject_line(
            "of placeholders, only /path/* with a target that ends in /:splat is possible",
        );
    }
    // `/*` leaves an empty source, which must not get a generated code.
    let source = if source.is_empty() { "/" } else { source };
    let mut cells = Cells::from_redirect(source, target);
    cells.set(Column::Status, status);
    // Netlify passes the query on, unless the target has its own.
    if !target.contains('?') {
        cells.set(Column::ForwardQuery, "true");
    }
    if splat.is_some() {
        cells.set(Column::ForwardPath, "true");
    }
    Some(Ok(cells))
}

/// Splits `source` into its scheme and host, which are empty for a path, and its path.
fn split_origin(source: &str) -> (&str, &str) {
    let path_index = match source.split_once("://") {
        Some((_, suffix)) if !source.starts_with('/') => {
            source.len() - suffix.len() + suffix.find('/').unwrap_or(suffix.len())
        }
        _ => 0,
    };
    source.split_at(path_index)
}
