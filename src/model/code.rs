//! A link's short code and its validation.

use std::borrow::Cow;
use std::fmt;

use icu_normalizer::ComposingNormalizerBorrowed;
use icu_properties::props::{
    EmojiComponent, ExtendedPictographic, GeneralCategory, GeneralCategoryGroup,
};
use icu_properties::{CodePointMapData, CodePointSetData};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub(super) const MAX_CODE_BYTES: usize = 255;
/// The first segments of the server's own routes.
const RESERVED_SEGMENTS: [&str; 5] = ["api", "admin", "healthz", "readyz", "metrics"];

pub(super) const NFC: ComposingNormalizerBorrowed = ComposingNormalizerBorrowed::new_nfc();
const PATH_ESCAPE_SET: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b'/');

/// A generated code or an alias, in Unicode normalization form C (NFC).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Code(String);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CodeError {
    #[error("is empty")]
    Empty,
    #[error("is longer than {MAX_CODE_BYTES} bytes")]
    TooLong,
    #[error(
        "cannot contain {0:?}: use letters, digits, emoji, '-', '_', '.', '~', '&', '+' and inner '/'"
    )]
    Character(char),
    #[error("cannot start or end with '/', or have a part that is empty, '.' or '..'")]
    Segment,
    #[error("cannot start with {0:?}, which is one of the server's own routes")]
    Reserved(&'static str),
}

impl Code {
    pub fn parse(text: &str) -> Result<Self, CodeError> {
        // NFC normalization shrinks text to no less than a third of its length.
        if text.len() > 3 * MAX_CODE_BYTES {
            return Err(CodeError::TooLong);
        }
        let normalized = Self::normalize_nfc(text);
        validate_code(&normalized)?;
        Ok(Self(normalized.into_owned()))
    }

    /// Normalizes `text` to NFC, the form of all codes.
    pub fn normalize_nfc(text: &str) -> Cow<'_, str> {
        NFC.normalize(text)
    }

    /// Skips validation. For a stored code, which was validated before.
    pub(crate) fn new_unchecked(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// Whether the code's path would otherwise be the preview of a code that any owner can have.
    /// That of `c++` would not, since this is true for `c+`.
    pub fn shadows_preview(&self) -> bool {
        !matches!(self.0.len() - self.0.trim_end_matches('+').len(), 0 | 2)
    }

    /// Percent-encodes the code as the path of its short URL.
    pub fn encode_path(&self) -> impl fmt::Display {
        utf8_percent_encode(&self.0, PATH_ESCAPE_SET)
    }
}

pub(super) fn validate_code(text: &str) -> Result<(), CodeError> {
    if text.is_empty() {
        return Err(CodeError::Empty);
    }
    if text.len() > MAX_CODE_BYTES {
        return Err(CodeError::TooLong);
    }
    // Most codes are alphanumeric, and then only a reserved name is invalid.
    if text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return check_reserved(text.as_bytes());
    }
    if let Some((_, invalid_char)) = text
        .char_indices()
        .find(|&(index, c)| !is_allowed(c, index == 0))
    {
        return Err(CodeError::Character(invalid_char));
    }
    let segments = || text.as_bytes().split(|&byte| byte == b'/');
    if segments().any(|segment| matches!(segment, b"" | b"." | b"..")) {
        return Err(CodeError::Segment);
    }
    check_reserved(segments().next().unwrap_or_default())
}

fn check_reserved(first_segment: &[u8]) -> Result<(), CodeError> {
    match RESERVED_SEGMENTS
        .into_iter()
        .find(|route| route.as_bytes().eq_ignore_ascii_case(first_segment))
    {
        Some(route) => Err(CodeError::Reserved(route)),
        None => Ok(()),
    }
}

#[inline]
fn is_allowed(c: char, is_first: bool) -> bool {
    if c.is_ascii() {
        return c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '~' | '/' | '&' | '+');
    }
    is_allowed_non_ascii(c, is_first)
}

#[inline(never)]
fn is_allowed_non_ascii(c: char, is_first: bool) -> bool {
    let category = CodePointMapData::<GeneralCategory>::new().get(c);
    let is_emoji_part = CodePointSetData::new::<EmojiComponent>().contains(c);
    // Combining marks and joiners attach to the previous character; at the start they would be
    // invisible.
    if GeneralCategoryGroup::Mark.contains(category) {
        !is_first
    } else if category == GeneralCategory::Format {
        !is_first && (is_emoji_part || c == '\u{200c}')
    } else {
        c.is_alphanumeric()
            || is_emoji_part
            || CodePointSetData::new::<ExtendedPictographic>().contains(c)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_accepts_any_script_and_emoji() {
        for text in [
            "Sale-2030_a.b~c",
            "docs/intro",
            "한글",
            "हिन्दी",
            "🍊",
            "👩‍👩‍👧",
            "🇳🇴",
            "❤️",
            "apis",
            "q&a",
            "c++",
        ] {
            assert_eq!(Code::parse(text).unwrap().as_str(), text);
        }
    }

    #[test]
    fn parse_rejects_unroutable_aliases() {
        for (text, error) in [
            ("", CodeError::Empty),
            ("a?b=1", CodeError::Character('?')),
            ("a#b", CodeError::Character('#')),
            ("a b", CodeError::Character(' ')),
            ("a\u{202e}b", CodeError::Character('\u{202e}')),
            ("\u{200d}", CodeError::Character('\u{200d}')),
            ("..", CodeError::Segment),
            ("a/../b", CodeError::Segment),
            ("/a", CodeError::Segment),
            ("a/", CodeError::Segment),
            ("API/x", CodeError::Reserved("api")),
            ("healthz", CodeError::Reserved("healthz")),
            (&"a".repeat(256), CodeError::TooLong),
        ] {
            assert_eq!(Code::parse(text), Err(error), "{text:?}");
        }
    }
}
