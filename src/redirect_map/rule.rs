//! One redirect rule, independent of the format that it was read from.
//!
//! Literal text is written as in a URL, with or without percent-escapes. A rule is validated and
//! normalized by [`RuleList::push`](super::RuleList::push).

use std::borrow::Cow;
use std::fmt::Write;

use xxhash_rust::xxh3::xxh3_64;

use super::limits::{
    MAX_LOCATION_BYTES, MAX_MAP_BYTES, MAX_PATTERNS, MAX_QUERY_CONDITIONS, MAX_REGEXES, MAX_RULES,
    MAX_SOURCE_BYTES, MAX_TOTAL_REGEX_BYTES,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule<'a> {
    /// The line in the applied file. Not part of the rule's identity.
    pub line: u32,
    /// The source's host, without a port. `None` means the map's domain.
    pub host: Option<Cow<'a, str>>,
    pub includes_subdomains: bool,
    pub path: SourcePath<'a>,
    /// Parameters that a request must have, in any order. It may have others.
    pub query: Vec<QueryCondition<'a>>,
    /// Whether a request in another letter case is a strict match rather than a fallback.
    pub ignores_case: bool,
    /// 301, 302, 303, 307, 308, 404 or 410.
    pub status: u16,
    /// An absolute URL or a path from the root. Empty for 404 and 410.
    pub target: Vec<TargetPart<'a>>,
    pub query_forwarding: QueryForwarding,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourcePath<'a> {
    /// Starts with `/`.
    Exact(Cow<'a, str>),
    /// Starts with a literal that starts with `/`.
    Template(Vec<SourcePart<'a>>),
    /// Searched for in the decoded path, including its leading `/`. Unanchored unless it has `^`.
    Regex(Cow<'a, str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourcePart<'a> {
    Literal(Cow<'a, str>),
    /// Captures the non-empty rest of a segment, so `/` or the end must follow. The name is only
    /// displayed.
    Placeholder(Cow<'a, str>),
    /// Captures the rest of the path, which may be empty. Must be the last part.
    Splat,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueryCondition<'a> {
    pub name: Cow<'a, str>,
    pub value: QueryValue<'a>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QueryValue<'a> {
    /// A parameter without `=` has the empty value.
    Literal(Cow<'a, str>),
    /// Matches any value. The name is only displayed.
    Capture(Cow<'a, str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TargetPart<'a> {
    Literal(Cow<'a, str>),
    /// A regular expression's group, or a template's placeholder or splat, counted from 1. Index 0
    /// is the whole match.
    Capture(u8),
    /// The value of the parameter that satisfies `Rule::query[index]`, counted from 0.
    QueryCapture(u8),
    /// The request's path, including its leading `/`.
    RequestPath,
    /// The request's query, without `?`.
    RequestQuery,
}

/// What happens to the request's query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueryForwarding {
    Drop,
    /// Follows the target's own parameters.
    Append,
    IfTargetHasNoQuery,
    /// Like `Append`, without the parameters whose names the target has.
    Merge,
}

/// Why a rule cannot be added to a map.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("status {0} is not one of 301, 302, 303, 307, 308, 404 and 410")]
    UnsupportedStatus(u16),
    #[error("the source's host is not a valid host name")]
    InvalidHost,
    #[error("the source {0}")]
    InvalidSource(&'static str),
    #[error("the source is longer than {MAX_SOURCE_BYTES} bytes")]
    SourceTooLong,
    #[error("the source has more than {MAX_QUERY_CONDITIONS} query parameters")]
    TooManyQueryConditions,
    #[error("the regular expression is not supported: {0}")]
    InvalidRegex(String),
    #[error("the target {0}")]
    InvalidTarget(&'static str),
    #[error("the target is longer than {MAX_LOCATION_BYTES} bytes")]
    TargetTooLong,
    #[error("the target uses capture {0}, which the source does not have")]
    UndefinedCapture(u8),
    #[error("the map has more than {MAX_RULES} rules")]
    TooManyRules,
    #[error("the map has more than {MAX_PATTERNS} patterns")]
    TooManyPatterns,
    #[error("the map has more than {MAX_REGEXES} regular expressions")]
    TooManyRegexes,
    #[error("the map's regular expressions compile to more than {} MiB", MAX_TOTAL_REGEX_BYTES >> 20)]
    RegexesTooLarge,
    #[error("the map is larger than {} MiB", MAX_MAP_BYTES >> 20)]
    MapTooLarge,
}

impl RuleError {
    /// Whether the whole map exceeds a limit, so that the caller must stop instead of skipping the
    /// rule.
    pub fn is_map_limit(&self) -> bool {
        matches!(
            self,
            Self::TooManyRules
                | Self::TooManyPatterns
                | Self::TooManyRegexes
                | Self::RegexesTooLarge
                | Self::MapTooLarge
        )
    }
}

impl<'a> Rule<'a> {
    /// Returns a case-sensitive rule without a host or query conditions, which drops the query.
    pub fn new(line: u32, path: SourcePath<'a>, status: u16, target: Vec<TargetPart<'a>>) -> Self {
        Self {
            line,
            host: None,
            includes_subdomains: false,
            path,
            query: Vec::new(),
            ignores_case: false,
            status,
            target,
            query_forwarding: QueryForwarding::Drop,
        }
    }

    /// Formats the source for display: `example.com/post/:year/*?id=:id`, or `~^/tag/(\d+)$`.
    pub fn format_source(&self) -> String {
        let mut text = String::new();
        if self.includes_subdomains {
            text.push_str("[*.]");
        }
        text.push_str(self.host.as_deref().unwrap_or_default());
        match &self.path {
            SourcePath::Exact(path) => push_escaped(&mut text, path, "?#"),
            SourcePath::Template(parts) => {
                for part in parts {
                    match part {
                        SourcePart::Literal(literal) => push_escaped(&mut text, literal, "?#*"),
                        SourcePart::Placeholder(name) => text.extend([":", name]),
                        SourcePart::Splat => text.push('*'),
                    }
                }
            }
            SourcePath::Regex(pattern) => {
                text.extend([if self.ignores_case { "~*" } else { "~" }, pattern]);
            }
        }
        for (index, condition) in self.query.iter().enumerate() {
            text.push(if index == 0 { '?' } else { '&' });
            push_escaped(&mut text, &condition.name, "&=#");
            text.push('=');
            match &condition.value {
                QueryValue::Literal(value) => push_escaped(&mut text, value, "&#"),
                QueryValue::Capture(name) => text.extend([":", name]),
            }
        }
        text
    }

    /// Formats the target for display, with captures as `:name`, `:splat` or `$1`.
    pub fn format_target(&self) -> String {
        let mut text = String::new();
        for part in &self.target {
            match *part {
                TargetPart::Literal(ref literal) => text.push_str(literal),
                TargetPart::Capture(index) => match self.get_capture_name(index) {
                    Some(name) => text.extend([":", name]),
                    None => text.extend(["$", itoa::Buffer::new().format(index)]),
                },
                TargetPart::QueryCapture(index) => {
                    if let Some(condition) = self.query.get(usize::from(index)) {
                        match &condition.value {
                            QueryValue::Capture(name) => text.extend([":", name]),
                            QueryValue::Literal(value) => text.push_str(value),
                        }
                    }
                }
                TargetPart::RequestPath => text.push_str("$uri"),
                TargetPart::RequestQuery => text.push_str("$args"),
            }
        }
        text
    }

    /// Returns the key of the rule's hit count. It is stored, so its definition must not change.
    /// For a rule read from a `RuleList`, it is independent of the source's escapes, the names of
    /// its captures and the order of its parameters.
    pub fn compute_source_id(&self) -> u64 {
        let host = self.host.as_deref().unwrap_or_default();
        let mut key = String::with_capacity(128);
        key.extend([
            host,
            if self.includes_subdomains {
                "\x01"
            } else {
                "\0"
            },
        ]);
        match &self.path {
            SourcePath::Exact(path) => key.push_str(path),
            SourcePath::Template(parts) => key.extend(parts.iter().map(|part| match part {
                SourcePart::Literal(literal) => &**literal,
                SourcePart::Placeholder(_) => "\x01",
                SourcePart::Splat => "\x02",
            })),
            SourcePath::Regex(pattern) => {
                key.extend([if self.ignores_case { "\x04" } else { "\x03" }, pattern]);
            }
        }
        let mut conditions: Vec<[&str; 4]> = (self.query.iter())
            .map(|condition| match &condition.value {
                QueryValue::Literal(value) => ["\0", &condition.name, "\x01", value],
                QueryValue::Capture(_) => ["\0", &condition.name, "\x02", ""],
            })
            .collect();
        conditions.sort_unstable();
        key.extend(conditions.into_iter().flatten());
        xxh3_64(key.as_bytes())
    }

    fn get_capture_name(&self, index: u8) -> Option<&str> {
        let SourcePath::Template(parts) = &self.path else {
            return None;
        };
        let mut names = parts.iter().filter_map(|part| match part {
            SourcePart::Literal(_) => None,
            SourcePart::Placeholder(name) => Some(&**name),
            SourcePart::Splat => Some("splat"),
        });
        names.nth(usize::from(index).checked_sub(1)?)
    }
}

/// Appends `text`, and percent-encodes the ASCII characters in `delimiters`.
fn push_escaped(out: &mut String, text: &str, delimiters: &str) {
    for character in text.chars() {
        if delimiters.contains(character) {
            write!(out, "%{:02X}", u32::from(character)).expect("a write to a String cannot fail");
        } else {
            out.push(character);
        }
    }
}
