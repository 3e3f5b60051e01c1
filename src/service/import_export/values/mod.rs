//! Parses and formats cell values in the notations of other products and spreadsheets.

mod passwords;
mod times;

use std::borrow::Cow;

use serde::Deserialize;

pub use self::passwords::is_plaintext_password;
pub use self::times::{DateOrder, ParsedTime};
use crate::model::Status;
use crate::text_input::normalize_full_width;
pub use crate::text_input::{parse_count, parse_flag, parse_named_value};

const TAG_SEPARATORS: [char; 3] = ['|', ',', ';'];

pub fn parse_status(text: &str) -> Result<Status, &'static str> {
    let number = parse_count(text)
        .ok()
        .and_then(|number| number.try_into().ok());
    Status::try_from(number.unwrap_or(0_u16))
}

/// Parses a JSON array, or names separated by one of [`TAG_SEPARATORS`].
pub fn parse_tags(text: &str) -> Vec<String> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Tag {
        Name(String),
        Number(i64),
        Object { name: String },
    }
    if text.starts_with('[')
        && let Ok(tags) = serde_json::from_str::<Vec<Tag>>(text)
    {
        let into_name = |tag| match tag {
            Tag::Name(name) | Tag::Object { name } => name,
            Tag::Number(number) => number.to_string(),
        };
        return tags.into_iter().map(into_name).collect();
    }
    let separator = TAG_SEPARATORS
        .into_iter()
        .find(|&separator| text.contains(separator));
    let names = text.split(separator.unwrap_or('|')).map(str::trim);
    names
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
        .collect()
}

/// Formats `tags` as a cell that [`parse_tags`] reads back unchanged.
pub fn format_tags(tags: &[String]) -> Cow<'_, str> {
    let is_plain = |tag: &String| !tag.contains(TAG_SEPARATORS) && !tag.starts_with('[');
    match tags {
        _ if !tags.iter().all(is_plain) => serde_json::json!(tags).to_string().into(),
        [tag] => tag.into(),
        _ => tags.join("|").into(),
    }
}

/// Prevents CSV injection: prefixes an apostrophe to text that a spreadsheet would run as a
/// formula.
#[inline]
pub fn escape_formula(text: &str) -> Cow<'_, str> {
    // Most cells are empty, or start with a letter or a digit.
    match text
        .bytes()
        .next()
        .is_some_and(|byte| !byte.is_ascii_alphanumeric())
        && is_formula(text)
    {
        true => format!("'{text}").into(),
        false => text.into(),
    }
}

pub fn unescape_formula(text: &str) -> &str {
    let unescaped = text
        .strip_prefix('\'')
        .filter(|unescaped| is_formula(unescaped));
    unescaped.unwrap_or(text)
}

/// Skips leading apostrophes, so that a literal one can be distinguished from an escape.
fn is_formula(text: &str) -> bool {
    let text = text.trim_start_matches(['\'', ' ']);
    text.starts_with(['=', '+', '-', '@', '\t', '\r', '\n', '＝', '＋', '－', '＠'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formula_escaping_round_trips() {
        for text in ["=1+1", "'=1+1", "'tis", " @x", "-", "''", "plain"] {
            assert_eq!(unescape_formula(&escape_formula(text)), text);
            assert!(!escape_formula(text).starts_with(['=', '-', ' ']));
        }
    }

    #[test]
    fn tag_formatting_round_trips() {
        for tags in [&["a", "b c"][..], &["a,b"], &["[1]"], &["a|b", "c"]] {
            let tags: Vec<_> = tags.iter().map(|&tag| tag.to_owned()).collect();
            assert_eq!(parse_tags(&format_tags(&tags)), tags);
        }
    }
}
