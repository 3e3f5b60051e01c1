//! The `_redirects` file of Netlify and Cloudflare Pages.
//!
//! A line is `source [name=value...] target [status[!]] [condition...]`. The first match wins.

use super::collector::RuleCollector;
use super::source::{
    SourceUrl, build_prefix_path, parse_path_pattern, parse_placeholder_target, parse_status,
};
use super::trailing_slash::SourceIndex;
use super::{MapFormat, ParseError, for_each_line};
use crate::redirect_map::{QueryCondition, QueryForwarding, QueryValue, Rule};
use crate::text_input::{has_scheme, quote_input};

#[derive(Clone)]
pub struct NetlifyLine<'a> {
    pub source: &'a str,
    pub query: Vec<&'a str>,
    pub target: &'a str,
    /// Without its `!`.
    pub status: Option<&'a str>,
    /// Whether the status has a `!`, with which Netlify applies the rule even if a file has its path.
    pub is_forced: bool,
    pub conditions: Vec<&'a str>,
}

impl<'a> NetlifyLine<'a> {
    /// Returns `None` for a comment.
    pub fn parse(line: &'a str) -> Option<Result<Self, String>> {
        let mut tokens = tokenize_line(line).peekable();
        let source = tokens.next()?;
        let is_parameter = |token: &&str| {
            token
                .split_once('=')
                .is_some_and(|(name, _)| !name.contains(['/', ':', '?']))
        };
        let query = std::iter::from_fn(|| tokens.next_if(is_parameter)).collect();
        let Some(target) = tokens.next() else {
            return Some(Err("the target is missing".into()));
        };
        let status = tokens.next_if(|token| is_status(token));
        Some(Ok(Self {
            source,
            query,
            target,
            status: status.map(|status| status.trim_end_matches('!')),
            is_forced: status.is_some_and(|status| status.ends_with('!')),
            conditions: tokens.collect(),
        }))
    }

    fn is_not_found_page(&self) -> bool {
        (self.source, self.status) == ("/*", Some("404"))
            && self.query.is_empty()
            && self.conditions.is_empty()
    }
}

fn tokenize_line(line: &str) -> impl Iterator<Item = &str> {
    line.split_whitespace()
        .take_while(|token| !token.starts_with('#'))
}

fn is_status(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_digit())
}

/// Whether `line` has the form of a rule.
pub fn is_rule(line: &str) -> bool {
    let is_path_or_url = |token: &str| token.starts_with('/') || has_scheme(token);
    match tokenize_line(line).collect::<Vec<_>>()[..] {
        [source, _, ..] if source.starts_with('/') => true,
        [source, target, status, ..] => {
            is_path_or_url(source) && is_path_or_url(target) && is_status(status)
        }
        _ => false,
    }
}

pub(super) fn parse_file(
    input: &[u8],
    format: MapFormat,
    collector: &mut RuleCollector,
) -> Result<(), ParseError> {
    let mut sources = SourceIndex::default();
    if format == MapFormat::Netlify {
        for_each_line(input, collector, |line, text, _| {
            if let Some(Ok(rule)) = NetlifyLine::parse(text)
                && rule.conditions.is_empty()
                && rule.status != Some("200")
                && !rule.is_not_found_page()
            {
                sources.add_source(line, &rule);
            }
            Ok(())
        })?;
    }
    let (mut not_found_line, mut shadowable_lines) = (None, Vec::new());
    for_each_line(input, collector, |line, text, collector| {
        let Some(parsed_line) = NetlifyLine::parse(text).transpose()? else {
            return Ok(());
        };
        if let Some(line) = not_found_line.take() {
            collector.add_rule(Rule::new(line, build_prefix_path("/"), 404, Vec::new()))?;
        }
        if parsed_line.is_not_found_page() {
            not_found_line = Some(line);
            return Ok(());
        }
        if format == MapFormat::Netlify
            && let Some(source) = &sources.get_directory_source(line, &parsed_line)
        {
            add_line(
                line,
                &NetlifyLine {
                    source,
                    ..parsed_line.clone()
                },
                format,
                collector,
            )?;
        }
        add_line(line, &parsed_line, format, collector)?;
        if format == MapFormat::Netlify
            && !parsed_line.is_forced
            && !parsed_line.source.contains('*')
        {
            shadowable_lines.push(line);
        }
        match sources.reserve_alternate_source(line, &parsed_line) {
            Some(source) => add_alternate_source(line, &parsed_line, &source, collector),
            None => Ok(()),
        }
    })?;
    // As the last rule, it would only hide the trailing slash fallback and the misses.
    if let Some(line) = not_found_line {
        collector.report_warning(
            line,
            "the rule is omitted: an unknown path gets 404 without it",
        );
    }
    // The list does not say which path has the file, so no rule of such a loop is known to apply.
    if !shadowable_lines.is_empty() {
        collector.omit_looping_rules(
            &shadowable_lines,
            "the rule is omitted: it is in a redirect loop, which works on Netlify only while a file shadows one of its rules",
        )?;
    }
    Ok(())
}

/// Adds `parsed_line` again with `source`, which has no splat, unless it would redirect to itself.
fn add_alternate_source(
    line: u32,
    parsed_line: &NetlifyLine,
    source: &str,
    collector: &mut RuleCollector,
) -> Result<(), String> {
    let target = &parsed_line.target.replace(":splat", "");
    let source_url = SourceUrl::parse(source)?;
    let own_hosts = [None, source_url.host, collector.get_host()];
    let target_url = SourceUrl::parse(target.split('#').next().unwrap_or(target));
    if target_url.is_ok_and(|url| url.path == source_url.path && own_hosts.contains(&url.host)) {
        return Ok(());
    }
    let alternate_line = NetlifyLine {
        source,
        target,
        ..parsed_line.clone()
    };
    add_line(line, &alternate_line, MapFormat::Netlify, collector)
}

fn add_line(
    line: u32,
    parsed_line: &NetlifyLine,
    format: MapFormat,
    collector: &mut RuleCollector,
) -> Result<(), String> {
    let &NetlifyLine { source, target, .. } = parsed_line;
    let is_netlify = format == MapFormat::Netlify;
    if let Some(condition) = parsed_line.conditions.first() {
        return Err(format!(
            "the rule has the condition {}, which a map cannot test",
            quote_input(condition)
        ));
    }
    let status = match parsed_line.status {
        Some(status) => parse_status(status)?,
        None => collector.get_default_status(if is_netlify { 301 } else { 302 }),
    };
    if status == 200 {
        return Err("the rule is a rewrite (status 200), not a redirect".into());
    } else if !source.starts_with('/') && !has_scheme(source) {
        return Err(format!(
            "the source {} must be a URL or start with /",
            quote_input(source)
        ));
    }
    // Cloudflare Pages discards a source's fragment.
    let source = if is_netlify {
        source
    } else {
        source.split('#').next().unwrap_or(source)
    };
    if source.contains(['?', '#']) {
        collector.report_warning(
            line,
            "the rule is omitted: a source with ? or # matches no request in _redirects",
        );
        return Ok(());
    }
    if collector.omit_http_rule(line, source, target) {
        return Ok(());
    }
    let url = SourceUrl::parse(source)?;
    let (path, names) = parse_path_pattern(&url.path);
    let query: Vec<_> = parsed_line
        .query
        .iter()
        .copied()
        .map(parse_query_condition)
        .collect();
    collector.add_rule(Rule {
        path,
        target: parse_placeholder_target(target, &names, &query)?,
        query_forwarding: match query.is_empty() {
            true => QueryForwarding::IfTargetHasNoQuery,
            false => QueryForwarding::Drop,
        },
        query,
        ..url.to_rule(line, status)
    })
}

fn parse_query_condition(parameter: &str) -> QueryCondition<'_> {
    let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
    let value = match value.strip_prefix(':').filter(|name| !name.is_empty()) {
        Some(capture_name) => QueryValue::Capture(capture_name.into()),
        None => QueryValue::Literal(value.into()),
    };
    QueryCondition {
        name: name.into(),
        value,
    }
}
