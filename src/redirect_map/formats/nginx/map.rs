//! A `map` block, and an `if` on the request's URL, which is a map with one entry.

use super::super::check_encoding;
use super::super::collector::RuleCollector;
use super::super::regex_source::adapt_request_uri_regex;
use super::super::source::{SourceUrl, build_prefix_path, escape_decoded_path};
use super::redirect::{Redirect, find_variable};
use super::syntax::Directive;
use crate::redirect_map::{Rule, SourcePath};
use crate::text_input::{has_scheme, quote_input};

/// The parts of the request's URL that a map's key consists of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct MapKey {
    has_host: bool,
    path: KeyPath,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyPath {
    Absent,
    Decoded,
    RawWithQuery,
    /// The entries are in a file of their own.
    Unknown,
}

impl MapKey {
    pub const UNKNOWN: Self = Self {
        has_host: false,
        path: KeyPath::Unknown,
    };

    pub fn parse(text: &str) -> Option<Self> {
        let text = text.replace(['{', '}'], "");
        let path = ["$host", "$http_host"]
            .iter()
            .find_map(|host| text.strip_prefix(host));
        let has_host = path.is_some();
        let path = match path.unwrap_or(&text) {
            "" if has_host => KeyPath::Absent,
            "$uri" | "$document_uri" => KeyPath::Decoded,
            "$request_uri" | "$uri$is_args$args" => KeyPath::RawWithQuery,
            _ => return None,
        };
        Some(Self { has_host, path })
    }
}

/// In order of precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum EntryKind {
    Exact,
    WildcardHost,
    Regex,
    Default,
}

#[derive(Clone, Copy)]
pub struct Entry<'d> {
    pub line: u32,
    pub kind: EntryKind,
    pub key: &'d str,
    pub ignores_case: bool,
    pub value: &'d str,
}

impl<'d> Entry<'d> {
    pub fn new(line: u32, key: &'d str, value: &'d str) -> Self {
        let (kind, key, ignores_case) = match (key.strip_prefix("~*"), key.strip_prefix('~')) {
            (Some(pattern), _) => (EntryKind::Regex, pattern, true),
            (_, Some(pattern)) => (EntryKind::Regex, pattern, false),
            _ if key == "default" => (EntryKind::Default, key, false),
            _ if key.starts_with(['.', '*']) => (EntryKind::WildcardHost, key, true),
            _ => (
                EntryKind::Exact,
                key.strip_prefix('\\').unwrap_or(key),
                true,
            ),
        };
        Self {
            line,
            kind,
            key,
            ignores_case,
            value,
        }
    }

    /// Builds the entry that matches when the comparison of an `if` is true.
    pub fn from_comparison(line: u32, operator: &str, key: &'d str) -> Option<Self> {
        let kind = match operator {
            "=" => EntryKind::Exact,
            "~" | "~*" => EntryKind::Regex,
            _ => return None,
        };
        Some(Self {
            line,
            kind,
            key,
            ignores_case: operator == "~*",
            value: "1",
        })
    }

    /// Whether `if` treats the value as false.
    pub fn is_false(&self) -> bool {
        matches!(self.value, "" | "0")
    }
}

#[derive(Clone, Copy)]
pub struct Map<'d> {
    /// Without `$`.
    pub variable: &'d str,
    key: MapKey,
    directives: &'d [Directive<'d>],
}

impl<'d> Map<'d> {
    pub fn new(variable: &'d str, key: MapKey, directives: &'d [Directive<'d>]) -> Self {
        Self {
            variable,
            key,
            directives,
        }
    }

    pub fn has_targets(&self) -> bool {
        self.directives
            .iter()
            .any(|directive| has_target(directive) || directive.name == "include")
    }

    /// Returns the entries that redirect, in order of precedence, and reports the invalid ones.
    pub fn list_entries(&self, collector: &mut RuleCollector) -> Vec<Entry<'d>> {
        let mut entries = Vec::with_capacity(self.directives.len());
        for directive in self.directives {
            let line = directive.line;
            match (&*directive.name, &directive.arguments[..], &directive.block) {
                ("hostnames" | "volatile", [], None) => {}
                ("include", [_], None) => collector
                    .report_error(line, "an included file is not read: put its entries here"),
                (key, [value], None) => entries.push(Entry::new(line, key, value)),
                _ => collector.report_error(line, "expected a key, a value and \";\""),
            }
        }
        entries.sort_by_key(|entry| entry.kind);
        let last_pattern_index = entries
            .iter()
            .rposition(|entry| entry.kind != EntryKind::Exact && !entry.is_false());
        for entry in entries[..last_pattern_index.unwrap_or(0)]
            .iter()
            .filter(|entry| entry.is_false())
        {
            collector.report_error(
                entry.line,
                "the entry excludes requests from later patterns, which a map cannot express",
            );
        }
        entries.retain(|entry| !entry.is_false());
        entries
    }

    /// Builds the rule that performs `redirect` for the requests that `entry` matches.
    pub fn build_rule(
        &self,
        entry: &Entry<'d>,
        redirect: Redirect,
        host: Option<&str>,
    ) -> Result<Rule<'d>, String> {
        check_encoding(entry.key)?;
        let mut target = redirect.target.to_owned();
        if let Some(range) = find_variable(&target, self.variable) {
            target.replace_range(range, entry.value);
        }
        let redirect = Redirect {
            target: &target,
            ..redirect
        };
        let path = match entry.kind {
            EntryKind::Regex if self.key.has_host => {
                return Err("a map cannot match a regular expression against the host".into());
            }
            EntryKind::Regex => SourcePath::Regex(entry.key.to_owned().into()),
            _ => build_prefix_path("/"),
        };
        let mut rule = Rule {
            ignores_case: entry.ignores_case,
            ..redirect.build_rule(entry.line, path, host)?
        };
        match (entry.kind, self.key.path) {
            (EntryKind::Default, _) | (EntryKind::Regex, KeyPath::Decoded) => {}
            (EntryKind::Regex, key_path) => {
                let forwarding = rule.query_forwarding;
                adapt_request_uri_regex(&mut rule)?;
                if key_path == KeyPath::Unknown {
                    rule.query_forwarding = forwarding;
                }
            }
            _ => self.set_literal_source(entry.key, &mut rule)?,
        }
        Ok(rule)
    }

    fn set_literal_source(&self, key: &'d str, rule: &mut Rule<'d>) -> Result<(), String> {
        let (host, path) = key.split_at(key.find('/').unwrap_or(key.len()));
        let is_unknown = self.key.path == KeyPath::Unknown;
        let is_valid = match is_unknown {
            true => host.is_empty() || host.contains('.'),
            false => {
                host.is_empty() != self.key.has_host
                    && path.is_empty() == (self.key.path == KeyPath::Absent)
            }
        };
        if !is_valid || key.is_empty() {
            return Err(format!("the key {} matches no request", quote_input(key)));
        }
        if !host.is_empty() {
            let (name, includes_subdomains) = parse_host_name(host);
            (rule.host, rule.includes_subdomains) = (Some(name.into()), includes_subdomains);
        }
        if self.key.path == KeyPath::Decoded {
            if path.contains('?') {
                return Err("the key has a query, which $uri does not include".into());
            }
            rule.path = SourcePath::Exact(escape_decoded_path(path).into());
        } else if !path.is_empty() {
            let source = SourceUrl::parse(path)?.to_rule(rule.line, rule.status);
            (rule.path, rule.query) = (source.path, source.query);
        }
        Ok(())
    }
}

/// Splits `.example.com` or `*.example.com` into the domain and true.
pub fn parse_host_name(name: &str) -> (&str, bool) {
    let domain = name.strip_prefix("*.").or_else(|| name.strip_prefix('.'));
    (domain.unwrap_or(name), domain.is_some())
}

pub fn has_target(entry: &Directive) -> bool {
    entry
        .arguments
        .first()
        .is_some_and(|value| value.starts_with('/') || has_scheme(value.trim_start_matches('$')))
}
