//! Finds redirect loops, chains and unreachable rules, by following sample requests through a map.
//!
//! Every reported loop or chain is real, unless a link answers one of its paths. A loop that only
//! particular captures enter, and that contains no exact rule, is not found. Only redirects within
//! one host are followed.

use super::expression::{get_literal_prefix, parse_source};
use super::location::split_location;
use super::record::{Record, SourceKind, TemplatePart};
use super::sample::{SAMPLE_TEXT, get_sample_count, write_sample};
use super::target::{get_origin, has_origin};
use super::{Diagnostic, MapRequest, MatchBuffers, RedirectMap};

/// Browsers fail after this many redirects.
const MAX_REDIRECTS: usize = 20;
/// A message lists at most this many rules of a loop.
const MAX_LISTED_RULES: usize = 5;

/// Returns at most one diagnostic per rule, in the order of the rules. `host` is the map's domain.
/// Without it, an absolute target is followed only if its rule's source names the same host.
pub fn check_map<'a>(map: &RedirectMap, host: impl Into<Option<&'a str>>) -> Vec<Diagnostic> {
    let mut linter = Linter::new(map, host.into());
    (map.rules().iter_records())
        .filter_map(|(index, record)| linter.check_rule(index as usize, &record))
        .collect()
}

/// Returns the line of each exact rule whose redirect leads back to the rule without end.
pub(super) fn find_exact_loop_lines(map: &RedirectMap, host: Option<&str>) -> Vec<u32> {
    let mut linter = Linter::new(map, host);
    (map.rules().iter_records())
        .filter(|(index, record)| {
            record.kind() == SourceKind::Exact
                && (linter.check_rule(*index as usize, record))
                    .is_some_and(|finding| finding.is_error())
                && linter.visited_rules.contains(&(*index as usize))
        })
        .map(|(_, record)| record.line())
        .collect()
}

struct Linter<'a> {
    map: &'a RedirectMap,
    domain: &'a [u8],
    buffers: MatchBuffers,
    /// The `/path?query` to request next.
    target: Vec<u8>,
    /// The `Location` of the last response.
    location: Vec<u8>,
    visited_rules: Vec<usize>,
    /// The last origin that is not on `domain`. Most rules of a list have the same origin.
    external_origin: &'a [u8],
}

impl<'a> Linter<'a> {
    fn new(map: &'a RedirectMap, host: Option<&'a str>) -> Self {
        Self {
            map,
            domain: host.unwrap_or_default().as_bytes(),
            buffers: MatchBuffers::default(),
            target: Vec::new(),
            location: Vec::new(),
            visited_rules: Vec::new(),
            external_origin: &[],
        }
    }

    /// Whether the literal `target` is an absolute URL on another host than `self.domain`.
    fn is_external_target(&mut self, target: &'a [u8]) -> bool {
        if has_origin(target, self.external_origin) {
            return true;
        }
        let is_external = split_location(target)
            .is_none_or(|(host, _)| !host.is_empty() && !host.eq_ignore_ascii_case(self.domain));
        if is_external {
            self.external_origin = get_origin(target);
        }
        is_external
    }

    fn check_rule(&mut self, rule_index: usize, record: &Record<'a>) -> Option<Diagnostic> {
        self.visited_rules.clear();
        if self.map.is_unconditional_rule(rule_index, record)
            && record.host.is_empty()
            && self.is_external_target(record.target)
        {
            return None;
        }
        let host = if record.host.is_empty() {
            self.domain
        } else {
            record.host
        };
        let mut shadowing_rule = None;
        for sample_index in 0..get_sample_count(record) {
            write_sample(record, sample_index, &mut self.target);
            match self.send_request(host, false) {
                Some(winner) if winner == rule_index => {
                    return self.follow_redirects(rule_index, host);
                }
                winner => shadowing_rule = shadowing_rule.or(winner),
            }
        }
        let shadowing_record = self.map.rules().get_record(shadowing_rule? as u32);
        if self.is_reachable_otherwise(rule_index, record, host)
            || (record.kind() == SourceKind::Regex && !covers_regex(&shadowing_record, record))
        {
            return None;
        }
        let message = format!(
            "{} is unreachable, because {} on line {} matches first",
            record.to_rule().format_source(),
            shadowing_record.to_rule().format_source(),
            shadowing_record.line(),
        );
        Some(Diagnostic::warning(record.line(), message))
    }

    /// Whether the rule wins on a subdomain, or in another letter case.
    fn is_reachable_otherwise(&mut self, rule_index: usize, record: &Record, host: &[u8]) -> bool {
        write_sample(record, 0, &mut self.target);
        if record.includes_subdomains() {
            let subdomain = [SAMPLE_TEXT.as_bytes(), host].join(&b'.');
            if self.send_request(&subdomain, true) == Some(rule_index) {
                return true;
            }
        }
        for letter in self
            .target
            .iter_mut()
            .filter(|byte| byte.is_ascii_alphabetic())
        {
            *letter ^= b'a' ^ b'A';
        }
        record.ignores_case() && self.send_request(host, false) == Some(rule_index)
    }

    /// Requests `self.target`, sets `self.location`, and returns the index of the winning rule.
    fn send_request(&mut self, host: &[u8], is_subdomain: bool) -> Option<usize> {
        let request = MapRequest {
            is_subdomain,
            ..MapRequest::from_target(host, &self.target)
        };
        let found = self.map.find_pattern(&mut self.buffers, request)?;
        found.location.clone_into(&mut self.location);
        Some(found.rule_index)
    }

    /// Follows `self.location`, which the rule `rule_index` returned.
    fn follow_redirects(&mut self, rule_index: usize, host: &[u8]) -> Option<Diagnostic> {
        while self.visited_rules.len() < MAX_REDIRECTS
            && let Some((next_host, target)) = split_location(&self.location)
            && (next_host.is_empty() || next_host.eq_ignore_ascii_case(host))
        {
            target.clone_into(&mut self.target);
            let Some(next_rule) = self.send_request(host, false) else {
                break;
            };
            self.visited_rules.push(next_rule);
        }
        (!self.visited_rules.is_empty()).then(|| self.describe_redirects(rule_index))
    }

    fn describe_redirects(&self, rule_index: usize) -> Diagnostic {
        let get_record = |index: usize| self.map.rules().get_record(index as u32);
        let (line, source) = (
            get_record(rule_index).line(),
            get_record(rule_index).to_rule().format_source(),
        );
        let visited = &self.visited_rules[..];
        let next_line = get_record(visited[0]).line();
        let (&last_rule, earlier_rules) = visited.split_last().expect("a rule was visited");
        if visited.len() < MAX_REDIRECTS {
            let message = match get_record(last_rule).status() {
                status @ 400.. => format!(
                    "{source} redirects to a path that line {} answers with {status}",
                    get_record(last_rule).line()
                ),
                _ => format!(
                    "{source} starts a chain of {} redirects: line {next_line} redirects its target",
                    visited.len() + 1
                ),
            };
            return Diagnostic::warning(line, message);
        }
        match visited.iter().position(|&index| index == rule_index) {
            Some(0) => Diagnostic::error(
                line,
                format!("{source} is a redirect loop: it matches its own target"),
            ),
            Some(length) => {
                let lines: Vec<_> = (visited[..length].iter().take(MAX_LISTED_RULES))
                    .map(|&index| format!("line {}", get_record(index).line()))
                    .collect();
                Diagnostic::error(
                    line,
                    format!("{source} is in a redirect loop with {}", lines.join(", ")),
                )
            }
            None if earlier_rules.contains(&last_rule) => {
                let loop_line = get_record(last_rule).line();
                Diagnostic::warning(
                    line,
                    format!("{source} leads to the redirect loop on line {loop_line}"),
                )
            }
            None => Diagnostic::error(
                line,
                format!("{source} starts a loop or a chain of more than {MAX_REDIRECTS} redirects"),
            ),
        }
    }
}

/// Whether `other`, which matched one sample of `regex`, matches every path that `regex` does.
fn covers_regex(other: &Record, regex: &Record) -> bool {
    if regex.ignores_case() && !other.ignores_case() && other.iter_template_parts().any(has_letter)
    {
        return false;
    }
    match other.kind() {
        SourceKind::Exact => false,
        SourceKind::Regex => other.path == regex.path,
        SourceKind::Template => {
            let parts: Vec<_> = other.iter_template_parts().collect();
            let [TemplatePart::Literal(literal), TemplatePart::Splat] = parts[..] else {
                return false;
            };
            literal == b"/"
                || parse_source(regex)
                    .is_ok_and(|hir| get_literal_prefix(&hir).len() >= literal.len())
        }
    }
}

fn has_letter(part: TemplatePart) -> bool {
    matches!(part, TemplatePart::Literal(literal) if literal.iter().any(u8::is_ascii_alphabetic))
}
