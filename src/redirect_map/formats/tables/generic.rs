//! Any table of old and new URLs, and Vercel's bulk redirects, which differ only in their defaults.

use super::super::MapFormat;
use super::super::collector::RuleCollector;
use super::super::regex_source::{adapt_request_uri_regex, simplify_rule};
use super::super::source::{build_literal_rule, parse_path_pattern, parse_placeholder_target};
use super::super::target_template::parse_group_target;
use super::{Column, Row};
use crate::redirect_map::{QueryForwarding, Rule, SourcePath};

pub(super) fn add_row(row: &Row, collector: &mut RuleCollector) -> Result<(), String> {
    if !row.is_enabled()? {
        return Ok(());
    }
    let is_vercel = row.layout.format == MapFormat::VercelCsv;
    let (source, target) = (row.get_text(Column::Source), row.get_text(Column::Target));
    let (permanent_status, temporary_status) = if is_vercel { (308, 307) } else { (301, 302) };
    let status = match (row.parse_status()?, row.parse_flag(Column::Permanent)?) {
        (Some(status), _) => status,
        (None, Some(true)) => permanent_status,
        (None, Some(false)) => temporary_status,
        (None, None) => collector.get_default_status(if is_vercel { 307 } else { 301 }),
    };
    let is_regex = row
        .parse_flag(Column::Regex)?
        .unwrap_or(source.starts_with('^'));
    let mut rule = match is_regex {
        true => build_regex_rule(row.line, source, status, target)?,
        false => build_literal_rule(row.line, source, status, target)?,
    };
    rule.ignores_case = !row.parse_flag(Column::CaseSensitive)?.unwrap_or(!is_vercel);
    if row.parse_flag(Column::PreserveQuery)? == Some(true) {
        rule.query_forwarding = QueryForwarding::Merge;
    }
    if let host = row.get_text(Column::Host)
        && !host.is_empty()
    {
        rule.host.get_or_insert(host.into());
    }
    match &rule.path {
        SourcePath::Exact(path) if !is_vercel && (path.contains('*') || path.contains("/:")) => {
            let path = path.clone();
            add_pattern_rule(rule, &path, target, collector)
        }
        SourcePath::Exact(_) => collector.add_rule(rule),
        _ => collector.add_rules(simplify_rule(rule)),
    }
}

/// Builds a rule whose regular expression matches the raw path, with `$1` in the target.
pub(super) fn build_regex_rule<'a>(
    line: u32,
    pattern: &'a str,
    status: u16,
    target: &str,
) -> Result<Rule<'a>, String> {
    if pattern.is_empty() {
        return Err("the source is missing".into());
    }
    let mut rule = Rule::new(
        line,
        SourcePath::Regex(pattern.into()),
        status,
        parse_group_target(target, '$')?,
    );
    adapt_request_uri_regex(&mut rule)?;
    Ok(rule)
}

/// A table has no standard pattern syntax, so `*` is a wildcard only if it is a whole segment or
/// the target refers to it.
fn add_pattern_rule<'a>(
    mut rule: Rule<'a>,
    path: &'a str,
    target: &str,
    collector: &mut RuleCollector,
) -> Result<(), String> {
    let (pattern, names) = parse_path_pattern(path);
    let target = match names[..] {
        ["splat"] => target.replace("$1", ":splat").replace('*', ":splat"),
        _ => target.to_owned(),
    };
    let has_wildcard_segment = path.split('/').any(|segment| segment == "*");
    if path.contains("(.*)") {
        return Err("the source looks like a regular expression, which must start with ^".into());
    } else if path.contains('*') && !has_wildcard_segment && !target.contains(":splat") {
        collector.report_warning(
            rule.line,
            "the * in the source is matched literally: write /* for a prefix, or %2A",
        );
    } else {
        rule.target = parse_placeholder_target(&target, &names, &[])?;
        rule.path = pattern;
    }
    collector.add_rule(rule)
}
