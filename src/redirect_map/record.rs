//! The stored form of one rule, which the matcher reads without decoding it.
//!
//! ```text
//!  flags: u8, status index: u8, line: u32, lengths of path, target, query: u16, and of host: u8
//!  path, target, query, host
//! ```
//!
//! Integers are little-endian. Source text is in normal form, so control characters can delimit
//! it. A template has `PLACEHOLDER name TERMINATOR` for a placeholder and `SPLAT` for a splat. A
//! query condition is `name`, `LITERAL_VALUE value` or `CAPTURED_VALUE name`, and `TERMINATOR`.

use std::borrow::Cow;

use super::limits::{MAX_LOCATION_BYTES, MAX_QUERY_CONDITIONS, MAX_SOURCE_BYTES};
use super::normalize::{Component, Normalizer};
use super::target::{decode_target, encode_target, is_literal};
use super::{QueryCondition, QueryForwarding, QueryValue, Rule, RuleError, SourcePart, SourcePath};

const HEADER_BYTES: usize = 13;
const LINE_RANGE: std::ops::Range<usize> = 2..6;
const STATUSES: [u16; 7] = [301, 302, 303, 307, 308, 404, 410];

const KIND_MASK: u8 = 0b11;
const FORWARDING_SHIFT: u8 = 2;
const IGNORES_CASE: u8 = 1 << 4;
const INCLUDES_SUBDOMAINS: u8 = 1 << 5;
const HAS_LITERAL_TARGET: u8 = 1 << 6;

const TERMINATOR: u8 = 0;
const PLACEHOLDER: u8 = 1;
const SPLAT: u8 = 2;
const LITERAL_VALUE: u8 = 1;
const CAPTURED_VALUE: u8 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Exact = 0,
    Template = 1,
    Regex = 2,
}

/// A source's path, query, host and flags.
pub type SourceKey<'a> = (&'a [u8], &'a [u8], &'a [u8], u8);

/// A borrowed [`SourcePart`].
#[derive(Clone, Copy)]
pub enum TemplatePart<'a> {
    Literal(&'a [u8]),
    Placeholder(&'a [u8]),
    Splat,
}

/// A borrowed [`QueryCondition`].
#[derive(Clone, Copy)]
pub struct Condition<'a> {
    pub name: &'a [u8],
    /// The required value, or the capture's name.
    pub text: &'a [u8],
    pub is_capture: bool,
}

#[derive(Clone, Copy)]
pub struct Record<'a> {
    header: &'a [u8; HEADER_BYTES],
    pub path: &'a [u8],
    pub target: &'a [u8],
    pub query: &'a [u8],
    pub host: &'a [u8],
}

impl<'a> Record<'a> {
    /// Reads the record at the start of `input`, and advances `input`. `None` if it is truncated.
    #[inline]
    pub fn read(input: &mut &'a [u8]) -> Option<Self> {
        let header: &[u8; HEADER_BYTES];
        (header, *input) = input.split_first_chunk()?;
        let get_length = |index: usize| u16::from_le_bytes([header[index], header[index + 1]]);
        Some(Self {
            header,
            path: input.split_off(..usize::from(get_length(6)))?,
            target: input.split_off(..usize::from(get_length(8)))?,
            query: input.split_off(..usize::from(get_length(10)))?,
            host: input.split_off(..usize::from(header[12]))?,
        })
    }

    #[inline]
    pub fn kind(&self) -> SourceKind {
        match self.header[0] & KIND_MASK {
            0 => SourceKind::Exact,
            1 => SourceKind::Template,
            _ => SourceKind::Regex,
        }
    }

    #[inline]
    pub fn query_forwarding(&self) -> QueryForwarding {
        match self.header[0] >> FORWARDING_SHIFT & 0b11 {
            0 => QueryForwarding::Drop,
            1 => QueryForwarding::Append,
            2 => QueryForwarding::IfTargetHasNoQuery,
            _ => QueryForwarding::Merge,
        }
    }

    #[inline]
    pub fn ignores_case(&self) -> bool {
        self.header[0] & IGNORES_CASE != 0
    }

    #[inline]
    pub fn includes_subdomains(&self) -> bool {
        self.header[0] & INCLUDES_SUBDOMAINS != 0
    }

    #[inline]
    pub fn has_literal_target(&self) -> bool {
        self.header[0] & HAS_LITERAL_TARGET != 0
    }

    /// Returns 0 if the record is malformed.
    #[inline]
    pub fn status(&self) -> u16 {
        STATUSES
            .get(usize::from(self.header[1]))
            .copied()
            .unwrap_or(0)
    }

    pub fn line(&self) -> u32 {
        u32::from_le_bytes(
            self.header[LINE_RANGE]
                .try_into()
                .expect("the range has four bytes"),
        )
    }

    /// Records with equal keys match the same requests.
    pub fn get_source_key(&self) -> SourceKey<'a> {
        let flags = self.header[0] & (KIND_MASK | IGNORES_CASE | INCLUDES_SUBDOMAINS);
        (self.path, self.query, self.host, flags)
    }

    pub fn iter_template_parts(&self) -> impl Iterator<Item = TemplatePart<'a>> + use<'a> {
        let mut rest = self.path;
        std::iter::from_fn(move || {
            let literal = take_text(&mut rest);
            if !literal.is_empty() {
                return Some(TemplatePart::Literal(literal));
            }
            if *rest.split_off_first()? == SPLAT {
                return Some(TemplatePart::Splat);
            }
            let name = take_text(&mut rest);
            rest.split_off_first();
            Some(TemplatePart::Placeholder(name))
        })
    }

    pub fn iter_conditions(&self) -> impl Iterator<Item = Condition<'a>> + use<'a> {
        let mut rest = self.query;
        std::iter::from_fn(move || {
            let name = take_text(&mut rest);
            let is_capture = *rest.split_off_first()? == CAPTURED_VALUE;
            let text = take_text(&mut rest);
            rest.split_off_first();
            Some(Condition {
                name,
                text,
                is_capture,
            })
        })
    }

    /// Validates everything but the target and the syntax of a regular expression.
    pub fn validate_source(&self) -> Result<(), RuleError> {
        if self.status() == 0 || self.has_literal_target() != is_literal(self.target) {
            return Err(RuleError::InvalidSource("has a malformed header"));
        }
        if !self.query.is_empty() && self.iter_conditions().count() > MAX_QUERY_CONDITIONS {
            return Err(RuleError::TooManyQueryConditions);
        }
        if self
            .iter_conditions()
            .any(|condition| condition.name.is_empty())
        {
            return Err(RuleError::InvalidSource(
                "has a query parameter without a name",
            ));
        }
        if self.path.len() + self.query.len() > MAX_SOURCE_BYTES {
            return Err(RuleError::SourceTooLong);
        }
        if self.kind() != SourceKind::Regex && !self.path.starts_with(b"/") {
            return Err(RuleError::InvalidSource("must start with `/`"));
        }
        if self.kind() == SourceKind::Template {
            for pair in self
                .iter_template_parts()
                .zip(self.iter_template_parts().skip(1))
            {
                let problem = match pair {
                    (TemplatePart::Literal(_), _)
                    | (TemplatePart::Placeholder(_), TemplatePart::Literal([b'/', ..])) => continue,
                    (TemplatePart::Placeholder(_), _) => {
                        "has a placeholder that does not end its segment"
                    }
                    (TemplatePart::Splat, _) => "has a `*` that is not at its end",
                };
                return Err(RuleError::InvalidSource(problem));
            }
        }
        Ok(())
    }

    pub fn to_rule(self) -> Rule<'a> {
        let to_text = String::from_utf8_lossy;
        let to_source_part = |part| match part {
            TemplatePart::Literal(literal) => SourcePart::Literal(to_text(literal)),
            TemplatePart::Placeholder(name) => SourcePart::Placeholder(to_text(name)),
            TemplatePart::Splat => SourcePart::Splat,
        };
        let to_query_condition = |condition: Condition<'a>| QueryCondition {
            name: to_text(condition.name),
            value: if condition.is_capture {
                QueryValue::Capture(to_text(condition.text))
            } else {
                QueryValue::Literal(to_text(condition.text))
            },
        };
        Rule {
            line: self.line(),
            host: (!self.host.is_empty()).then(|| to_text(self.host)),
            includes_subdomains: self.includes_subdomains(),
            path: match self.kind() {
                SourceKind::Exact => SourcePath::Exact(to_text(self.path)),
                SourceKind::Template => {
                    SourcePath::Template(self.iter_template_parts().map(to_source_part).collect())
                }
                SourceKind::Regex => SourcePath::Regex(to_text(self.path)),
            },
            query: self.iter_conditions().map(to_query_condition).collect(),
            ignores_case: self.ignores_case(),
            status: self.status(),
            target: decode_target(self.target),
            query_forwarding: self.query_forwarding(),
        }
    }
}

/// Removes and returns the bytes before the first delimiter of `input`.
fn take_text<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let length = input.iter().take_while(|&&byte| byte >= b' ').count();
    let text;
    (text, *input) = input.split_at(length);
    text
}

/// Normalizes `rule`, and appends its record to `out`. After an error, `out` has a partial record.
pub fn write_record(rule: &Rule, out: &mut Vec<u8>) -> Result<(), RuleError> {
    let status_index = (STATUSES.iter().position(|&status| status == rule.status))
        .ok_or(RuleError::UnsupportedStatus(rule.status))?;
    let header_start = out.len();
    out.extend([0; HEADER_BYTES]);
    let mut normalizer = Normalizer::default();

    let path_start = out.len();
    let kind = write_path(&rule.path, &mut normalizer, out);
    let target_start = out.len();
    if rule.status < 400 {
        encode_target(&rule.target, out)?;
    }
    let query_start = out.len();
    for condition in &rule.query {
        let (marker, text) = match &condition.value {
            QueryValue::Literal(value) => (LITERAL_VALUE, value),
            QueryValue::Capture(name) => (CAPTURED_VALUE, name),
        };
        for (text, delimiter) in [(&condition.name, marker), (text, TERMINATOR)] {
            out.extend_from_slice(normalizer.normalize(text.as_bytes(), Component::Query));
            out.push(delimiter);
        }
    }
    let host_start = out.len();
    if let Some(host) = &rule.host {
        out.extend_from_slice(normalize_host(host)?.as_bytes());
    }

    let path_length = target_start - path_start;
    let target_length = query_start - target_start;
    let query_length = host_start - query_start;
    if path_length + query_length > MAX_SOURCE_BYTES {
        return Err(RuleError::SourceTooLong);
    }
    if target_length > MAX_LOCATION_BYTES {
        return Err(RuleError::TargetTooLong);
    }
    let host_length = u8::try_from(out.len() - host_start).map_err(|_| RuleError::InvalidHost)?;
    let forwarding = match rule.query_forwarding {
        QueryForwarding::Drop => 0,
        QueryForwarding::Append => 1,
        QueryForwarding::IfTargetHasNoQuery => 2,
        QueryForwarding::Merge => 3,
    };
    let flags = kind as u8
        | (forwarding << FORWARDING_SHIFT)
        | (u8::from(rule.ignores_case) * IGNORES_CASE)
        | (u8::from(rule.includes_subdomains) * INCLUDES_SUBDOMAINS)
        | (u8::from(is_literal(&out[target_start..query_start])) * HAS_LITERAL_TARGET);
    let header = &mut out[header_start..path_start];
    header[..2].copy_from_slice(&[flags, status_index as u8]);
    header[LINE_RANGE].copy_from_slice(&rule.line.to_le_bytes());
    let lengths =
        [path_length, target_length, query_length].map(|length| (length as u16).to_le_bytes());
    header[6..12].copy_from_slice(lengths.as_flattened());
    header[12] = host_length;
    Ok(())
}

/// A template that has only literals is written as an exact path.
fn write_path(path: &SourcePath, normalizer: &mut Normalizer, out: &mut Vec<u8>) -> SourceKind {
    let mut write_text = |text: &str, out: &mut Vec<u8>| {
        out.extend_from_slice(normalizer.normalize(text.as_bytes(), Component::Path));
    };
    let mut kind = SourceKind::Exact;
    match path {
        SourcePath::Exact(path) => write_text(path, out),
        SourcePath::Template(parts) => {
            for part in parts {
                match part {
                    SourcePart::Literal(literal) => write_text(literal, out),
                    SourcePart::Placeholder(name) => {
                        kind = SourceKind::Template;
                        out.push(PLACEHOLDER);
                        write_text(name, out);
                        out.push(TERMINATOR);
                    }
                    SourcePart::Splat => {
                        kind = SourceKind::Template;
                        out.push(SPLAT);
                    }
                }
            }
        }
        SourcePath::Regex(pattern) => {
            kind = SourceKind::Regex;
            out.extend_from_slice(pattern.as_bytes());
        }
    }
    kind
}

/// Returns `host` in lower case and Punycode, without a trailing dot.
pub fn normalize_host(host: &str) -> Result<Cow<'_, str>, RuleError> {
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_normal = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-');
    if !host.is_empty() && host.bytes().all(is_normal) {
        return Ok(host.into());
    }
    let host = url::Host::parse(host).map_err(|_| RuleError::InvalidHost)?;
    Ok(host.to_string().into())
}
