//! A request as the matcher sees it, and the conditions on its host and query.

use std::ops::Range;

use super::limits::MAX_REQUEST_PARAMETERS;
use super::normalize::{Component, Normalizer};
use super::record::{Condition, Record};

#[derive(Clone, Copy, Debug)]
pub struct MapRequest<'a> {
    /// The request's host, without a port.
    pub host: &'a [u8],
    /// Whether `host` is a subdomain of the map's domain.
    pub is_subdomain: bool,
    /// As sent, including the leading `/`.
    pub path: &'a [u8],
    /// As sent, without `?`.
    pub query: &'a [u8],
}

impl<'a> MapRequest<'a> {
    /// Returns a request to the map's own domain for `target`, which is `/path?query#fragment`.
    pub fn from_target(host: &'a [u8], target: &'a [u8]) -> Self {
        let (path, query) = split_at_byte(split_at_byte(target, b'#').0, b'?');
        let path = if path.is_empty() { b"/" } else { path };
        Self {
            host,
            is_subdomain: false,
            path,
            query,
        }
    }

    #[inline]
    pub(super) fn matches_host(&self, record: &Record) -> bool {
        if record.host.is_empty() {
            return !self.is_subdomain || record.includes_subdomains();
        }
        self.host == record.host
            || is_within_domain(self.host, record.host, record.includes_subdomains())
    }
}

/// Whether `host` is `domain`, or one of its subdomains if `includes_subdomains`.
pub fn is_within_domain(host: &[u8], domain: &[u8], includes_subdomains: bool) -> bool {
    let Some(prefix_length) = host.len().checked_sub(domain.len()) else {
        return false;
    };
    let (prefix, suffix) = host.split_at(prefix_length);
    (prefix.is_empty() || (includes_subdomains && prefix.ends_with(b".")))
        && suffix.eq_ignore_ascii_case(domain)
}

/// Splits around the first `delimiter`. Without one, the second part is empty.
pub fn split_at_byte(text: &[u8], delimiter: u8) -> (&[u8], &[u8]) {
    match memchr::memchr(delimiter, text) {
        Some(index) => (&text[..index], &text[index + 1..]),
        None => (text, &[]),
    }
}

/// Yields each non-empty `name=value` of `query`.
pub fn split_query(query: &[u8]) -> impl Iterator<Item = &[u8]> {
    query
        .split(|&byte| byte == b'&')
        .filter(|pair| !pair.is_empty())
}

/// The normalized parameters of one query, parsed only if a rule has a condition on them.
#[derive(Default)]
pub struct Parameters {
    is_parsed: bool,
    /// The ranges in `text` of each name and value.
    ranges: Vec<[Range<usize>; 2]>,
    text: Vec<u8>,
    normalizer: Normalizer,
}

impl Parameters {
    /// Must be called before another query is used.
    #[inline]
    pub fn reset(&mut self) {
        self.is_parsed = false;
    }

    pub fn parse_once(&mut self, query: &[u8]) {
        if std::mem::replace(&mut self.is_parsed, true) {
            return;
        }
        self.ranges.clear();
        self.text.clear();
        for pair in split_query(query).take(MAX_REQUEST_PARAMETERS) {
            self.ranges
                .push(<[_; 2]>::from(split_at_byte(pair, b'=')).map(|raw| {
                    let start = self.text.len();
                    self.text
                        .extend_from_slice(self.normalizer.normalize(raw, Component::Query));
                    start..self.text.len()
                }));
        }
    }

    /// Yields each parsed name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        (self.ranges.iter())
            .map(|[name, value]| (&self.text[name.clone()], &self.text[value.clone()]))
    }

    /// Returns the index of the first parsed parameter that satisfies `condition`. Only the case of
    /// ASCII letters can be ignored.
    pub fn find_parameter(&self, condition: Condition, ignores_case: bool) -> Option<usize> {
        let is_equal = |left: &[u8], right: &[u8]| {
            if ignores_case {
                left.eq_ignore_ascii_case(right)
            } else {
                left == right
            }
        };
        self.iter().position(|(name, value)| {
            is_equal(name, condition.name)
                && (condition.is_capture || is_equal(value, condition.text))
        })
    }

    /// Whether the parsed parameters satisfy every condition of `record`.
    pub fn satisfies_conditions(&self, record: &Record, ignores_case: bool) -> bool {
        (record.iter_conditions())
            .all(|condition| self.find_parameter(condition, ignores_case).is_some())
    }
}
