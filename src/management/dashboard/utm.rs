//! The editor's UTM fields, which read and write query parameters of the target URL. The rest of
//! the URL keeps its exact text.

use url::form_urlencoded;

use crate::management::form::Form;

/// Each parameter's name, label and placeholder.
pub(super) const UTM_FIELDS: [(&str, &str, &str); 5] = [
    ("utm_source", "Source", "newsletter"),
    ("utm_medium", "Medium", "email"),
    ("utm_campaign", "Campaign", "spring-sale"),
    ("utm_term", "Term", "running shoes"),
    ("utm_content", "Content", "header-button"),
];

/// Adds the UTM parameters of `url` to `form`.
pub(super) fn add_utm_fields(form: &mut Form, url: &str) {
    let params = Form::parse(split_url(url).1.as_bytes());
    for (name, ..) in UTM_FIELDS {
        // A text input strips line breaks, which would be detected as an edit.
        form.add_field(name, params.get(name).replace(['\r', '\n'], ""));
    }
}

/// Returns the URL of `form`, with the UTM fields applied that differ from `original_form`. A
/// cleared field removes its parameter.
pub(super) fn build_target_url(form: &Form, original_form: &Form) -> Option<String> {
    let mut url = form.get_trimmed("url")?;
    for (name, ..) in UTM_FIELDS {
        if form.get(name) != original_form.get(name) {
            url = set_query_param(&url, name, form.get(name).trim());
        }
    }
    Some(url)
}

fn set_query_param(url: &str, name: &str, value: &str) -> String {
    let (base, query, fragment) = split_url(url);
    if Form::parse(query.as_bytes()).get(name) == value {
        return url.to_owned();
    }
    let new_pair = Form::from_pairs(&[(name, value)]).to_query_string();
    let (mut new_pair, mut pairs) = (Some(&*new_pair), Vec::new());
    for pair in query.split('&') {
        let has_name = form_urlencoded::parse(pair.as_bytes()).any(|(key, _)| key == name);
        pairs.extend(if has_name {
            new_pair.take()
        } else {
            Some(pair)
        });
    }
    pairs.extend(new_pair);
    pairs.retain(|pair| !pair.is_empty());
    let separator = if pairs.is_empty() { "" } else { "?" };
    format!("{base}{separator}{}{fragment}", pairs.join("&"))
}

/// Returns the part before the query, the query without its `?`, and the fragment with its `#`.
fn split_url(url: &str) -> (&str, &str, &str) {
    let (url, fragment) = url.split_at(url.find('#').unwrap_or(url.len()));
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    (base, query, fragment)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_edited_parameter_changes() {
        for (url, value, expected) in [
            ("/a#b?c", "x&y #ä", "/a?utm_term=x%26y+%23%C3%A4#b?c"),
            (
                "/a?q={%7e}&utm_term=1&flag&utm%5Fterm=2",
                "3",
                "/a?q={%7e}&utm_term=3&flag",
            ),
            ("/a?utm_term=a%20b", "a b", "/a?utm_term=a%20b"),
            ("/a?utm_term=1#b", "", "/a#b"),
        ] {
            assert_eq!(set_query_param(url, "utm_term", value), expected);
        }
    }
}
