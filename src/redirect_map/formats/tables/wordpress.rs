//! The CSV of WordPress's Redirection plugin: `source,target,regex,code,type,hits,title,status`.

use super::super::collector::RuleCollector;
use super::super::regex_source::simplify_rule;
use super::super::source::build_literal_rule;
use super::generic::build_regex_rule;
use super::{Column, Row};
use crate::text_input::quote_input;

/// Without a `regex` cell, the plugin reads a source that has one of these as a regular expression.
const REGEX_CHARACTERS: [char; 7] = ['(', ')', '[', ']', '$', '^', '*'];

pub(super) fn add_row(row: &Row, collector: &mut RuleCollector) -> Result<(), String> {
    if !row.is_enabled()? {
        return Ok(());
    }
    let (source, target) = (row.get_text(Column::Source), row.get_text(Column::Target));
    let action = row.get_text(Column::Action);
    if !matches!(action, "" | "url" | "error") {
        return Err(format!(
            "the action {} is not a redirect",
            quote_input(action)
        ));
    }
    let status = row
        .parse_status()?
        .unwrap_or(collector.get_default_status(301));
    // The export has no column for a condition, and writes these in place of its targets.
    if status < 400 && matches!(target, "*" | "/unknown") {
        return Err(
            "the rule has a condition, such as a login or a referrer, which the export omits"
                .into(),
        );
    }
    match row
        .parse_flag(Column::Regex)?
        .unwrap_or(source.contains(REGEX_CHARACTERS))
    {
        true => collector.add_rules(simplify_rule(build_regex_rule(
            row.line, source, status, target,
        )?)),
        false => collector.add_rule(build_literal_rule(row.line, source, status, target)?),
    }
}
