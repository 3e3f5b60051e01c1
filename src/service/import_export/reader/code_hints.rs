//! Decides whether an unknown column may contain the code, so that the import must ask instead of
//! generating one. The names and addresses of a mailing list must not match.

use super::cells::is_sql_null;
use crate::redirect_map::formats::tables::{SOURCE_NAMES, TARGET_NAMES};
use crate::text_input::has_scheme;

/// A name that has a word with one of these prefixes may denote a code.
#[rustfmt::skip]
const CODE_PREFIXES: [&str; 13] = [
    "short", "alias", "slug", "code", "keyword", "path", "vanity", "backhalf", "half", "permalink",
    "slashtag", "kurz", "kürzel",
];
const CODE_WORDS: [&str; 4] = ["key", "hash", "custom", "old"];
/// A name that has one of these words denotes something else, as in `postal code`.
#[rustfmt::skip]
const UNRELATED_WORDS: [&str; 24] = [
    "post", "postal", "zip", "country", "area", "state", "region", "language", "currency", "phone",
    "dial", "dialing", "description", "title", "text", "message", "note", "field", "price", "email",
    "customer", "product", "coupon", "discount",
];

/// What the name of an unknown column indicates.
#[derive(Clone, Copy)]
pub enum CodeHint {
    Code,
    /// One side of a redirect, if it contains URLs.
    Redirect,
    None,
}

impl CodeHint {
    /// `key` is `name` after normalization.
    pub fn from_name(name: &str, key: &str) -> Self {
        let words = split_words(name);
        let has_word = |expected: &[&str]| words.iter().any(|word| expected.contains(&&**word));
        let has_code_prefix = |word: &String| {
            let mut prefixes = CODE_PREFIXES.iter();
            prefixes.any(|prefix| word.starts_with(prefix))
        };
        if (has_word(&CODE_WORDS) || words.iter().any(has_code_prefix))
            && !has_word(&UNRELATED_WORDS)
        {
            Self::Code
        } else if SOURCE_NAMES.contains(&key) || TARGET_NAMES.contains(&key) {
            Self::Redirect
        } else {
            Self::None
        }
    }

    pub fn may_be_code(self, cell: &str) -> bool {
        match self {
            Self::Code => !matches!(cell.trim(), "" | "[]") && !is_sql_null(cell),
            Self::Redirect => is_path(cell) || has_scheme(cell.trim()),
            Self::None => is_path(cell),
        }
    }
}

/// Splits at punctuation and at the humps of camelCase, and converts to lower case.
fn split_words(name: &str) -> Vec<String> {
    let (mut text, mut previous) = (String::new(), ' ');
    for c in name.chars() {
        text.extend((previous.is_lowercase() && c.is_uppercase()).then_some(' '));
        text.extend(c.to_lowercase());
        previous = c;
    }
    let words = text.split(|c: char| !c.is_alphabetic());
    words.map(str::to_owned).collect()
}

/// Whether `cell` is `/path`, or `host.name/path` without a scheme.
pub fn is_path(cell: &str) -> bool {
    let Some((host, path)) = cell.trim().split_once('/') else {
        return false;
    };
    let is_host = host.rsplit_once('.').is_some_and(|(name, suffix)| {
        !name.contains([' ', '@', ':', '"'])
            && suffix.len() > 1
            && suffix.bytes().all(|byte| byte.is_ascii_lowercase())
    });
    (host.is_empty() || is_host) && path.starts_with(|c: char| c != '/' && !c.is_whitespace())
}

pub fn is_http_status(cell: &str) -> bool {
    matches!(cell, "301" | "302" | "303" | "307" | "308" | "404" | "410")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text_input::normalize_name;

    #[test]
    fn only_code_names_and_paths_are_possible_codes() {
        for (name, cell, expected) in [
            ("Short", "a", true),
            ("vanityName", "a", true),
            ("Link code", "a", true),
            ("Link code", "", false),
            ("Page", "/about", true),
            ("id", "s.example.org/a", true),
            ("New URL", "https://example.org/", true),
            ("Postal code", "1010", false),
            ("Postcode", "1010", false),
            ("Customer", "Ada", false),
            ("Address", "12/3 High St.", false),
            ("Address", "c/o Ada", false),
            ("Photo", "https://example.org/a.png", false),
            ("source", "mail", false),
        ] {
            let hint = CodeHint::from_name(name, &normalize_name(name));
            assert_eq!(hint.may_be_code(cell), expected, "{name}: {cell}");
        }
    }
}
