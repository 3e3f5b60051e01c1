//! The stored form of a rule's target, and its validation.
//!
//! Literal text is visible ASCII. Any other part is two bytes: a control character for its kind,
//! and an index. An absolute target's scheme and authority are literal.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use url::{Position, Url};

use super::limits::MAX_LOCATION_BYTES;
use super::{RuleError, TargetPart};

const CAPTURE: u8 = 1;
const QUERY_CAPTURE: u8 = 2;
const REQUEST_PATH: u8 = 3;
const REQUEST_QUERY: u8 = 4;

/// The bytes that are not visible ASCII.
pub const LOCATION_ESCAPE_SET: &AsciiSet = &CONTROLS.add(b' ');

/// A borrowed [`TargetPart`] whose literal is not checked for UTF-8.
pub enum StoredPart<'a> {
    Literal(&'a [u8]),
    Variable(TargetPart<'static>),
}

/// Yields the parts of a stored target, up to the first malformed one.
pub fn iter_parts(mut target: &[u8]) -> impl Iterator<Item = StoredPart<'_>> {
    std::iter::from_fn(move || {
        let literal_length = target
            .iter()
            .take_while(|byte| byte.is_ascii_graphic())
            .count();
        if literal_length > 0 {
            return target.split_off(..literal_length).map(StoredPart::Literal);
        }
        Some(StoredPart::Variable(match *target.split_off(..2)? {
            [CAPTURE, index] => TargetPart::Capture(index),
            [QUERY_CAPTURE, index] => TargetPart::QueryCapture(index),
            [REQUEST_PATH, 0] => TargetPart::RequestPath,
            [REQUEST_QUERY, 0] => TargetPart::RequestQuery,
            _ => return None,
        }))
    })
}

pub fn decode_target(target: &[u8]) -> Vec<TargetPart<'_>> {
    let decode_part = |part| match part {
        StoredPart::Literal(literal) => TargetPart::Literal(String::from_utf8_lossy(literal)),
        StoredPart::Variable(part) => part,
    };
    iter_parts(target).map(decode_part).collect()
}

/// Appends the stored form of `parts` to `out`.
pub fn encode_target(parts: &[TargetPart], out: &mut Vec<u8>) -> Result<(), RuleError> {
    let start = out.len();
    for part in parts {
        match *part {
            TargetPart::Literal(ref literal) if is_literal(literal.as_bytes()) => {
                out.extend_from_slice(literal.as_bytes());
            }
            TargetPart::Literal(ref literal) => {
                if literal.contains(|character: char| character.is_ascii_control()) {
                    return Err(RuleError::InvalidTarget("has a control character"));
                }
                let escaped = percent_encode(literal.as_bytes(), LOCATION_ESCAPE_SET);
                out.extend(escaped.flat_map(str::bytes));
            }
            TargetPart::Capture(index) => out.extend([CAPTURE, index]),
            TargetPart::QueryCapture(index) => out.extend([QUERY_CAPTURE, index]),
            TargetPart::RequestPath => out.extend([REQUEST_PATH, 0]),
            TargetPart::RequestQuery => out.extend([REQUEST_QUERY, 0]),
        }
    }
    // An internationalized host needs Punycode instead of escapes.
    if memchr::memchr(b'%', &out[start..]).is_some()
        && let origin = get_origin(&out[start..])
        && origin.contains(&b'%')
    {
        let origin_range = start..start + origin.len();
        out.splice(
            origin_range,
            parse_origin(origin)?[..Position::BeforePath].bytes(),
        );
    }
    Ok(())
}

/// Whether the stored `target` has only literal text.
pub fn is_literal(target: &[u8]) -> bool {
    target
        .iter()
        .fold(true, |all, byte| all & byte.is_ascii_graphic())
}

/// Returns the `scheme://authority` that the stored `target` starts with, or an empty slice.
pub fn get_origin(target: &[u8]) -> &[u8] {
    let scheme_length = get_scheme(target).len();
    let Some(rest) = target[scheme_length..].strip_prefix(b"://") else {
        return &[];
    };
    let is_authority = |byte: &&u8| byte.is_ascii_graphic() && !matches!(byte, b'/' | b'?' | b'#');
    &target[..scheme_length + 3 + rest.iter().take_while(is_authority).count()]
}

/// Whether `origin`, a result of [`get_origin`], is followed by a path in `target`. Faster than
/// parsing `target`.
pub fn has_origin(target: &[u8], origin: &[u8]) -> bool {
    !origin.is_empty() && target.get(origin.len()) == Some(&b'/') && target.starts_with(origin)
}

fn get_scheme(target: &[u8]) -> &[u8] {
    let is_scheme = |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
    let length = target.iter().take_while(is_scheme).count();
    if target.get(length) == Some(&b':') {
        &target[..length]
    } else {
        &[]
    }
}

fn parse_origin(origin: &[u8]) -> Result<Url, RuleError> {
    let origin: Cow<str> = String::from_utf8_lossy(origin);
    (Url::parse(&origin).ok())
        .filter(|url| url.has_host() && !origin.contains('\\'))
        .ok_or(RuleError::InvalidTarget(
            "has no valid host, which must not be a capture",
        ))
}

/// Validates stored targets.
#[derive(Clone, Default)]
pub struct TargetValidator {
    /// Most rules of a list have the same origin, which is then parsed once.
    last_valid_origin: Vec<u8>,
}

impl TargetValidator {
    /// Validates the target of a redirect whose source has `capture_count` path captures and
    /// `condition_count` query conditions.
    pub fn validate_target(
        &mut self,
        target: &[u8],
        capture_count: usize,
        condition_count: usize,
    ) -> Result<(), RuleError> {
        if target.len() > MAX_LOCATION_BYTES {
            return Err(RuleError::TargetTooLong);
        }
        if !is_literal(target) {
            validate_parts(target, capture_count, condition_count)?;
        }
        let problem = match target {
            [] => "is missing",
            [b'/', b'/' | b'\\', ..] => "starts with `//` or `/\\`, so it needs a scheme",
            [b'/' | CAPTURE | QUERY_CAPTURE | REQUEST_PATH, ..] => return Ok(()),
            _ if has_origin(target, &self.last_valid_origin) => return Ok(()),
            _ if get_scheme(target).is_empty() => "must be an absolute URL or start with `/`",
            _ => return self.validate_absolute_target(target),
        };
        Err(RuleError::InvalidTarget(problem))
    }

    fn validate_absolute_target(&mut self, target: &[u8]) -> Result<(), RuleError> {
        let origin = get_origin(target);
        let precedes_variable = target.get(origin.len()).is_some_and(u8::is_ascii_control);
        if precedes_variable && matches!(origin.last(), Some(b'.' | b'-' | b':' | b'@')) {
            return Err(RuleError::InvalidTarget("has a capture in its host"));
        }
        if !origin.is_empty() && origin == self.last_valid_origin {
            return Ok(());
        }
        let scheme = String::from_utf8_lossy(get_scheme(target)).to_ascii_lowercase();
        if crate::model::Schemes::is_forbidden(&scheme) {
            return Err(RuleError::InvalidTarget("has a forbidden scheme"));
        }
        if origin.is_empty() {
            // A URL without an authority, such as `mailto:`.
            let url = Url::parse(&String::from_utf8_lossy(target));
            if !is_literal(target) || !url.is_ok_and(|url| !url.has_host()) {
                return Err(RuleError::InvalidTarget(
                    "must have `://` and a host after its scheme",
                ));
            }
        } else {
            parse_origin(origin)?;
            origin.clone_into(&mut self.last_valid_origin);
        }
        Ok(())
    }
}

fn validate_parts(
    target: &[u8],
    capture_count: usize,
    condition_count: usize,
) -> Result<(), RuleError> {
    let mut parsed_length = 0;
    for part in iter_parts(target) {
        parsed_length += match part {
            StoredPart::Literal(literal) => literal.len(),
            StoredPart::Variable(TargetPart::Capture(index))
                if usize::from(index) > capture_count =>
            {
                return Err(RuleError::UndefinedCapture(index));
            }
            StoredPart::Variable(TargetPart::QueryCapture(index))
                if usize::from(index) >= condition_count =>
            {
                return Err(RuleError::UndefinedCapture(index));
            }
            StoredPart::Variable(_) => 2,
        };
    }
    if parsed_length == target.len() {
        Ok(())
    } else {
        Err(RuleError::InvalidTarget("is malformed"))
    }
}
