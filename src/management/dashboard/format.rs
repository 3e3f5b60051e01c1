//! Human-readable formatting of numbers, names and errors.

use serde::Serialize;

use crate::server::message::Problem;

/// The form label for each field name that an error can contain.
const FIELD_LABELS: [(&str, &str); 21] = [
    ("url", "The URL"),
    ("alias", "That alias"),
    ("key", "That key"),
    ("host", "The host"),
    ("q", "The search"),
    ("from", "The start"),
    ("to", "The end"),
    ("step", "That step"),
    ("tags", "The list of tags"),
    ("startsAt", "The start"),
    ("expiresAt", "The expiry"),
    ("expiredUrl", "The URL after expiry"),
    ("ttlSeconds", "The lifetime"),
    ("maxClicks", "The click limit"),
    ("codeLength", "A random code's length"),
    ("forwardPath", "Forwarding the path"),
    ("rootUrl", "The root's URL"),
    ("notFoundUrl", "The URL for unknown codes"),
    ("file", "The file"),
    ("path", "The path"),
    ("contentType", "The content type"),
];

pub(super) fn format_problem(Problem { field, detail, .. }: &Problem) -> String {
    let find_label = |field: &str| match field.strip_prefix("rules[") {
        Some(suffix) => {
            let (index, rule_field) = suffix.split_once("].")?;
            let rule_field = if rule_field.ends_with("url") {
                "the URL"
            } else {
                rule_field
            };
            Some(format!(
                "Rule {}: {rule_field}",
                index.parse::<usize>().ok()? + 1
            ))
        }
        None => FIELD_LABELS
            .iter()
            .find(|entry| entry.0 == field)
            .map(|entry| entry.1.into()),
    };
    let labeled_detail =
        (field.as_deref()).and_then(|field| Some(find_label(field)? + detail.strip_prefix(field)?));
    capitalize(labeled_detail.as_deref().unwrap_or(detail)) + "."
}

pub(super) fn capitalize(text: &str) -> String {
    let (first_char, suffix) = text.split_at(text.ceil_char_boundary(1));
    first_char.to_uppercase() + suffix
}

/// Returns the serialized name of an enum `variant`, as used by the API.
pub(super) fn get_variant_name(variant: &impl Serialize) -> String {
    let name = serde_json::to_value(variant).unwrap_or_default();
    name.as_str().unwrap_or_default().to_owned()
}

/// Such as 12,345.
pub(super) fn format_count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", format_count(number / 1000), number % 1000),
    }
}

/// Such as "1 click" or "1,200 clicks".
pub(super) fn format_count_with_noun(number: u64, noun: &str) -> String {
    let plural_suffix = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural_suffix}", format_count(number))
}

/// Such as 0.4, 250 or 12.5k.
pub(super) fn format_compact(number: f64) -> String {
    let (scaled, unit) = match number {
        1e9.. => (number / 1e9, "B"),
        1e6.. => (number / 1e6, "M"),
        1e3.. => (number / 1e3, "k"),
        _ => (number, ""),
    };
    format!("{}{unit}", (scaled * 10.0).round() / 10.0)
}

/// Such as 2.4 µs or 13 ms.
pub(super) fn format_duration(micros: f64) -> String {
    match micros {
        1e6.. => format_compact(micros / 1e6) + " s",
        999.95.. => format_compact(micros / 1e3) + " ms",
        _ => format_compact(micros) + " µs",
    }
}

pub(super) fn format_percent(ratio: f64) -> String {
    format_compact(100.0 * ratio) + "%"
}

pub(super) fn strip_scheme(url: &str) -> &str {
    (url.strip_prefix("https://"))
        .or_else(|| url.strip_prefix("http://"))
        .unwrap_or(url)
}

/// Truncates `text` to `MAX_BYTES`, which is more than a list row can display.
pub(super) fn truncate_text(text: &str) -> String {
    const MAX_BYTES: usize = 300;
    match text.len() {
        ..=MAX_BYTES => text.to_owned(),
        _ => format!("{}…", &text[..text.floor_char_boundary(MAX_BYTES)]),
    }
}
