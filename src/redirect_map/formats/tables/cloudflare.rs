//! Cloudflare's bulk redirects. The most specific rule wins there, so the rules are sorted.

use std::cmp::Reverse;

use super::super::collector::RuleCollector;
use super::super::source::{SourceUrl, build_prefix_path, parse_status};
use super::{Column, Row, parse_optional_flag};
use crate::redirect_map::{QueryForwarding, Rule, TargetPart};

pub const COLUMN_COUNT: usize = 7;
pub(super) const COLUMNS: [Column; COLUMN_COUNT] = {
    use Column::*;
    [
        Source,
        Target,
        Status,
        PreserveQuery,
        IncludeSubdomains,
        SubpathMatching,
        PreservePathSuffix,
    ]
};

pub struct CloudflareRow<'a> {
    pub source: &'a str,
    pub target: &'a str,
    pub status: Option<&'a str>,
    pub preserves_query: Option<bool>,
    pub includes_subdomains: bool,
    pub matches_subpaths: bool,
    pub preserves_path_suffix: Option<bool>,
}

impl<'a> CloudflareRow<'a> {
    /// `cells` are in the order of the fields. Only the first is required.
    pub fn parse(cells: &[&'a str]) -> Result<Self, String> {
        let get_text = |index| cells.get(index).map_or("", |cell: &&str| cell.trim());
        let parse_flag = |index, name| parse_optional_flag(name, get_text(index));
        if get_text(0).is_empty() {
            return Err("the source URL is missing".into());
        }
        Ok(Self {
            source: get_text(0),
            target: get_text(1),
            status: Some(get_text(2)).filter(|status| !status.is_empty()),
            preserves_query: parse_flag(3, "preserve query string")?,
            includes_subdomains: parse_flag(4, "include subdomains")? == Some(true),
            matches_subpaths: parse_flag(5, "subpath matching")? == Some(true),
            preserves_path_suffix: parse_flag(6, "preserve path suffix")?,
        })
    }
}

/// A valid row, held until the rows are sorted.
pub(super) struct PendingRule {
    precedence: Precedence,
    line: u32,
    source: Box<str>,
    target: Box<str>,
    status: u16,
    preserves_query: bool,
    preserves_path_suffix: bool,
}

/// The lowest value wins. An exact path is the most specific one that a request can match, so exact
/// rows come first, and keep their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Precedence {
    matches_subpaths: bool,
    prefix_length: Reverse<usize>,
    includes_subdomains: bool,
    parent_host_length: Reverse<usize>,
}

pub(super) fn convert_row(
    row: &Row,
    collector: &mut RuleCollector,
    pending_rules: &mut Vec<PendingRule>,
) -> Result<(), String> {
    let cells = CloudflareRow::parse(&COLUMNS.map(|column| row.get_text(column)))?;
    let url = SourceUrl::parse(cells.source)?;
    let status = cells
        .status
        .map_or(Ok(collector.get_default_status(301)), parse_status)?;
    if collector.omit_http_rule(row.line, cells.source, cells.target) {
        return Ok(());
    }
    pending_rules.push(PendingRule {
        precedence: Precedence {
            matches_subpaths: cells.matches_subpaths,
            prefix_length: Reverse(if cells.matches_subpaths {
                url.path.len()
            } else {
                0
            }),
            includes_subdomains: cells.includes_subdomains,
            parent_host_length: Reverse(
                url.host
                    .filter(|_| cells.includes_subdomains)
                    .map_or(0, str::len),
            ),
        },
        line: row.line,
        source: cells.source.into(),
        target: cells.target.into(),
        status,
        preserves_query: cells.preserves_query == Some(true),
        preserves_path_suffix: cells.preserves_path_suffix == Some(true),
    });
    Ok(())
}

pub(super) fn add_by_specificity(
    mut pending_rules: Vec<PendingRule>,
    collector: &mut RuleCollector,
) {
    pending_rules.sort_by_key(|rule| rule.precedence);
    for rule in pending_rules {
        let result = add_pending_rule(&rule, collector);
        collector.report_result(rule.line, result);
    }
}

fn add_pending_rule(pending: &PendingRule, collector: &mut RuleCollector) -> Result<(), String> {
    let url = SourceUrl::parse(&pending.source)?;
    let mut rule = url.to_rule(pending.line, pending.status);
    rule.includes_subdomains |= pending.precedence.includes_subdomains;
    let target = &*pending.target;
    let (base, mut tail) = target.split_at(target.find(['?', '#']).unwrap_or(target.len()));
    if pending.preserves_query {
        // The request's query replaces the target's.
        tail = &tail[tail.find('#').unwrap_or(tail.len())..];
        rule.query_forwarding = QueryForwarding::Append;
    }
    let literal = |text: &str| TargetPart::Literal(text.to_owned().into());
    rule.target = vec![
        TargetPart::Literal(base.into()),
        TargetPart::Literal(tail.into()),
    ];
    if !pending.precedence.matches_subpaths {
        return collector.add_rule(rule);
    }
    let prefix = format!("{}/", url.path.strip_suffix('/').unwrap_or(&url.path));
    let mut subpath_rule = Rule {
        path: build_prefix_path(prefix),
        ..rule.clone()
    };
    let needs_separator = pending.preserves_path_suffix && !base.ends_with('/');
    if pending.preserves_path_suffix && !base.is_empty() {
        let separator = if needs_separator { "/" } else { "" };
        subpath_rule.target = vec![
            literal(base),
            literal(separator),
            TargetPart::Capture(1),
            literal(tail),
        ];
    }
    if !url.path.ends_with('/') || needs_separator {
        collector.add_rule(rule)?;
    }
    collector.add_rule(subpath_rule)
}
