//! Parses booleans and integers in the notations of other products and spreadsheets.

use super::quote_input;

/// Far above any real total, and low enough that sums cannot overflow.
const MAX_COUNT: f64 = 1e12;
const TRUE_VALUES: [&str; 11] = [
    "true", "yes", "y", "1", "x", "on", "t", "wahr", "ja", "vrai", "oui",
];
const FALSE_VALUES: [&str; 10] = [
    "false", "no", "n", "0", "off", "f", "falsch", "nein", "faux", "non",
];

/// Parses `text` with `parse`. An error includes the column `name` and the value.
pub fn parse_named_value<T>(
    name: &str,
    text: &str,
    parse: impl FnOnce(&str) -> Result<T, &'static str>,
) -> Result<T, String> {
    parse(text).map_err(|reason| format!("{name} {} {reason}", quote_input(text)))
}

pub fn parse_flag(text: &str) -> Result<bool, &'static str> {
    let matches_any = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match (matches_any(&TRUE_VALUES), matches_any(&FALSE_VALUES)) {
        (false, false) => Err("must be true or false"),
        (is_true, _) => Ok(is_true),
    }
}

/// Parses an integer, so any separator before three digits is a thousands separator.
pub fn parse_count(text: &str) -> Result<u64, &'static str> {
    let number = text.parse::<u64>().map_or_else(
        |_| parse_localized_number(&normalize_full_width(text)),
        |value| Some(value as f64),
    );
    let number = number.filter(|value| (0.0..=MAX_COUNT).contains(value) && value.fract() == 0.0);
    (number.map(|value| value as u64)).ok_or("must be a whole number from 0 to a trillion")
}

fn parse_localized_number(text: &str) -> Option<f64> {
    let is_separator = |c: char| c.is_whitespace() || matches!(c, ',' | '.' | '\'' | '’' | '_');
    let mut groups: Vec<_> = text.split(is_separator).collect();
    if groups.len() > 1 {
        groups.pop_if(|last| last.len() != 3 && last.bytes().all(|digit| digit == b'0'));
    }
    let is_grouped = groups[1..].iter().all(|group| matches!(group.len(), 2 | 3))
        && groups[1..].last().is_none_or(|group| group.len() == 3);
    match groups.concat().parse::<u64>() {
        Ok(number) if is_grouped => Some(number as f64),
        _ => text.replace(',', ".").parse().ok(),
    }
}

/// Replaces the full-width digits and signs of East Asian keyboards with ASCII.
pub fn normalize_full_width(text: &str) -> String {
    let to_ascii = |c| match c {
        '！'..='～' => char::from((c as u32 - 0xfee0) as u8),
        unchanged => unchanged,
    };
    text.chars().map(to_ascii).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_count_accepts_locale_formats() {
        for text in [
            "1234",
            "1,234",
            "1.234",
            "1\u{a0}234",
            "1'234",
            "1234.0",
            "１２３４",
            "1.234,00",
            "1,234E+03",
        ] {
            assert_eq!(parse_count(text), Ok(1234), "{text}");
        }
        assert_eq!(parse_count("12,34,567"), Ok(1_234_567));
        for text in ["12.5", "12,34", "-1", "many", "1e30", "NaN", "."] {
            assert!(parse_count(text).is_err(), "{text}");
        }
    }
}
