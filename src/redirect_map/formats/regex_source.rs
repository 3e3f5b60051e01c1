//! Adapts other products' regular expressions to a map's, which match the decoded path only.

use percent_encoding::percent_decode_str;
use regex_syntax::hir::{Hir, HirKind};

use super::source::{build_prefix_path, escape_decoded_path};
use crate::redirect_map::expression::parse_regex;
use crate::redirect_map::{QueryForwarding, Rule, SourcePath, TargetPart};

/// Splits an anchored `pattern` into the literal text that every match starts with, and the rest.
pub fn split_literal_prefix(pattern: &str) -> Option<(String, &str)> {
    let mut remainder = pattern.strip_prefix('^')?;
    let ast = regex_syntax::ast::parse::Parser::new()
        .parse(pattern)
        .ok()?;
    if matches!(ast, regex_syntax::ast::Ast::Alternation(_)) {
        return None;
    }
    let mut prefix = String::new();
    loop {
        let mut characters = remainder.chars();
        let literal = match characters.next() {
            Some('\\') => characters
                .next()
                .filter(|&c| regex_syntax::is_escapeable_character(c)),
            c => c.filter(|&c| !r".+*?()|[]{}^$".contains(c)),
        };
        match literal {
            Some(c) if !characters.as_str().starts_with(['?', '*', '+', '{']) => prefix.push(c),
            _ => return Some((prefix, remainder)),
        }
        remainder = characters.as_str();
    }
}

/// Replaces a regular expression that is a literal path or a prefix with the equivalent exact or
/// template rules, which match faster and do not count against the limit on regular expressions.
pub fn simplify_rule(rule: Rule<'_>) -> Vec<Rule<'_>> {
    let SourcePath::Regex(pattern) = &rule.path else {
        return vec![rule];
    };
    let Some((prefix, suffix)) = split_literal_prefix(pattern) else {
        return vec![rule];
    };
    if !prefix.starts_with('/') || rule.target.contains(&TargetPart::Capture(0)) {
        return vec![rule];
    }
    let prefix = escape_decoded_path(&prefix);
    let build_exact = |suffix| SourcePath::Exact(format!("{prefix}{suffix}").into());
    let paths = match suffix {
        "$" => vec![build_exact("")],
        "/?$" | r"\/?$" => vec![build_exact(""), build_exact("/")],
        "(.*)" | "(.*)$" => vec![build_prefix_path(prefix)],
        "" | ".*" | ".*$" if !rule.target.contains(&TargetPart::Capture(1)) => {
            vec![build_prefix_path(prefix)]
        }
        _ => return vec![rule],
    };
    paths
        .into_iter()
        .map(|path| Rule {
            path,
            ..rule.clone()
        })
        .collect()
}

/// Returns the name, if any, of each group of `pattern`, starting with group 1.
pub fn list_group_names(pattern: &str) -> Result<Vec<Option<String>>, String> {
    fn collect_names(hir: &Hir, names: &mut Vec<Option<String>>) {
        if let HirKind::Capture(capture) = hir.kind() {
            let index = capture.index as usize;
            names.resize(names.len().max(index), None);
            names[index - 1] = capture.name.as_deref().map(str::to_owned);
        }
        hir.kind()
            .subs()
            .iter()
            .for_each(|hir| collect_names(hir, names));
    }
    let mut names = Vec::new();
    collect_names(
        &parse_regex(pattern, false).map_err(|error| error.to_string())?,
        &mut names,
    );
    Ok(names)
}

/// Decodes the percent-escapes of a `pattern` that its product matches against the raw path.
pub fn decode_escapes(pattern: &str) -> String {
    let is_escape = |bytes: &[u8]| {
        matches!(bytes, [b'%', high, low] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit())
            && !bytes.eq_ignore_ascii_case(b"%2F")
    };
    let (mut decoded, mut remainder) = (String::new(), pattern);
    while let Some(start) = remainder.find('%') {
        let escape_count = remainder.as_bytes()[start..]
            .chunks(3)
            .take_while(|bytes| is_escape(bytes))
            .count();
        let (text, suffix) = remainder.split_at(start + (escape_count * 3).max(1));
        match percent_decode_str(&text[start..]).decode_utf8() {
            Ok(literal) if escape_count > 0 => {
                decoded.push_str(text[..start].strip_suffix('\\').unwrap_or(&text[..start]));
                regex_syntax::escape_into(&literal, &mut decoded);
            }
            _ => decoded.push_str(text),
        }
        remainder = suffix;
    }
    decoded + remainder
}

/// Adapts a rule whose product matches the regular expression against the raw path and query. A
/// final `(.*)` captures the query there, so a target that ends in that group forwards the query.
pub fn adapt_request_uri_regex(rule: &mut Rule) -> Result<(), String> {
    let SourcePath::Regex(pattern) = &mut rule.path else {
        return Ok(());
    };
    if pattern.contains(r"\?") || pattern.contains("[?") {
        return Err(
            "the regular expression matches the query, and a map's matches only the path".into(),
        );
    }
    let ends_in_wildcard = [".*)", ".+)", ".*?)", ".+?)"]
        .iter()
        .any(|group| pattern.trim_end_matches('$').ends_with(group));
    let last_group = TargetPart::Capture(list_group_names(pattern)?.len() as u8);
    if ends_in_wildcard && rule.target.last() == Some(&last_group) {
        rule.query_forwarding = QueryForwarding::Append;
    }
    *pattern = decode_escapes(pattern).into();
    Ok(())
}
