//! Splits a source URL into host, path and query conditions, and parses `*` and `:name` in a path.

use std::borrow::Cow;

use super::target_template::parse_template;
use crate::redirect_map::{QueryCondition, QueryValue, Rule, SourcePart, SourcePath, TargetPart};
use crate::text_input::{has_scheme, parse_count, parse_named_value, quote_input};

/// A name with one of these suffixes is a file, not a host.
const FILE_EXTENSIONS: [&str; 12] = [
    "html", "htm", "shtml", "php", "asp", "aspx", "jsp", "cfm", "cgi", "pdf", "xml", "txt",
];

pub struct SourceUrl<'a> {
    pub host: Option<&'a str>,
    /// Whether the host starts with `*.`, which `host` omits.
    pub has_wildcard_host: bool,
    /// Starts with `/`.
    pub path: Cow<'a, str>,
    pub query: &'a str,
}

impl<'a> SourceUrl<'a> {
    /// The scheme, the host and the leading `/` are optional.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("the source is missing".into());
        } else if text.contains('#') {
            return Err(
                "the source has a fragment, which no browser sends: write %23 for a literal #"
                    .into(),
            );
        }
        let (address, query) = text.split_once('?').unwrap_or((text, ""));
        let (host, path) = if address.starts_with('/') {
            (None, address)
        } else {
            let (is_url, address) = match strip_http_scheme(address) {
                Some(address) => (true, address),
                None if has_scheme(address) => {
                    return Err(format!(
                        "the source {} is not an HTTP URL",
                        quote_input(text)
                    ));
                }
                None => (false, address),
            };
            let (authority, path) = address.split_at(address.find('/').unwrap_or(address.len()));
            match is_url || is_host_name(authority) {
                true => (Some(strip_port(authority)), path),
                false => (None, address),
            }
        };
        let parent_host = host.and_then(|host| host.strip_prefix("*."));
        Ok(Self {
            host: parent_host.or(host),
            has_wildcard_host: parent_host.is_some(),
            path: if path.starts_with('/') {
                path.into()
            } else {
                format!("/{path}").into()
            },
            query,
        })
    }

    /// Builds a rule that matches this URL literally, and has no target yet.
    pub fn to_rule(&self, line: u32, status: u16) -> Rule<'a> {
        Rule {
            host: self.host.map(Cow::Borrowed),
            includes_subdomains: self.has_wildcard_host,
            query: parse_query(self.query),
            ..Rule::new(
                line,
                SourcePath::Exact(self.path.clone()),
                status,
                Vec::new(),
            )
        }
    }
}

/// Builds a rule whose source and target are both literal.
pub fn build_literal_rule<'a>(
    line: u32,
    source: &'a str,
    status: u16,
    target: &'a str,
) -> Result<Rule<'a>, String> {
    let mut rule = SourceUrl::parse(source)?.to_rule(line, status);
    rule.target = vec![TargetPart::Literal(target.into())];
    Ok(rule)
}

pub fn parse_status(text: &str) -> Result<u16, String> {
    parse_named_value("status", text, |text| {
        let status = parse_count(text)
            .ok()
            .and_then(|number| number.try_into().ok());
        status.ok_or("is not an HTTP status code")
    })
}

pub fn strip_prefix_ignore_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, remainder) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(remainder)
}

pub fn strip_http_scheme(text: &str) -> Option<&str> {
    strip_prefix_ignore_case(text, "https://").or_else(|| strip_prefix_ignore_case(text, "http://"))
}

pub fn strip_port(authority: &str) -> &str {
    match authority.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => authority,
    }
}

pub fn is_host_name(text: &str) -> bool {
    strip_port(text)
        .rsplit_once('.')
        .is_some_and(|(name, suffix)| {
            !name.is_empty()
                && !text.contains([' ', ','])
                && suffix.starts_with(char::is_alphabetic)
                && !FILE_EXTENSIONS
                    .iter()
                    .any(|extension| extension.eq_ignore_ascii_case(suffix))
        })
}

/// Converts a path that its product compares after percent-decoding to the URL form.
pub fn escape_decoded_path(path: &str) -> String {
    path.replace('%', "%25")
}

fn parse_query(query: &str) -> Vec<QueryCondition<'_>> {
    let parameters = query.split('&').filter(|parameter| !parameter.is_empty());
    parameters
        .map(|parameter| {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            QueryCondition {
                name: name.into(),
                value: QueryValue::Literal(value.into()),
            }
        })
        .collect()
}

/// Builds the source that matches every path that starts with `prefix`, and captures the rest.
pub fn build_prefix_path(prefix: impl Into<String>) -> SourcePath<'static> {
    SourcePath::Template(vec![
        SourcePart::Literal(prefix.into().into()),
        SourcePart::Splat,
    ])
}

/// Parses the `*` and the `:name` segments of `path`. Returns the names of its captures in order.
pub fn parse_path_pattern(path: &str) -> (SourcePath<'_>, Vec<&str>) {
    let (mut parts, mut names) = (Vec::new(), Vec::new());
    let mut remainder = path;
    loop {
        let placeholder_start = remainder
            .match_indices("/:")
            .map(|(index, _)| index + 1)
            .find(|&index| {
                remainder[index + 1..].starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            });
        let start = [placeholder_start, remainder.find('*')]
            .into_iter()
            .flatten()
            .min();
        let (literal, suffix) = remainder.split_at(start.unwrap_or(remainder.len()));
        if !literal.is_empty() {
            parts.push(SourcePart::Literal(literal.into()));
        }
        if let Some(suffix) = suffix.strip_prefix('*') {
            parts.push(SourcePart::Splat);
            names.push("splat");
            remainder = suffix;
        } else if let Some(suffix) = suffix.strip_prefix(':') {
            let name;
            (name, remainder) = suffix.split_at(suffix.find('/').unwrap_or(suffix.len()));
            parts.push(SourcePart::Placeholder(name.into()));
            names.push(name);
        } else {
            break;
        }
    }
    let path = match &parts[..] {
        _ if names.is_empty() => SourcePath::Exact(path.into()),
        [others @ .., _] if others.contains(&SourcePart::Splat) => {
            SourcePath::Regex(convert_to_regex(&parts).into())
        }
        _ => SourcePath::Template(parts),
    };
    (path, names)
}

/// A template cannot have text after a splat.
fn convert_to_regex(parts: &[SourcePart]) -> String {
    let pattern: String = (parts.iter())
        .map(|part| match part {
            SourcePart::Literal(text) => regex_syntax::escape(text),
            SourcePart::Placeholder(_) => "([^/]+)".into(),
            SourcePart::Splat => "(.*)".into(),
        })
        .collect();
    super::regex_source::decode_escapes(&format!("^{pattern}$"))
}

/// Replaces each `:name` in `target` that is one of `path_names` or a capture of `query`. The
/// longest name wins, and any other `:` is literal.
pub fn parse_placeholder_target(
    target: &str,
    path_names: &[&str],
    query: &[QueryCondition],
) -> Result<Vec<TargetPart<'static>>, String> {
    let path_captures = (1..=u8::MAX)
        .zip(path_names)
        .map(|(index, &name)| (name, TargetPart::Capture(index)));
    let query_captures = (0..=u8::MAX)
        .zip(query)
        .filter_map(|(index, condition)| match &condition.value {
            QueryValue::Capture(name) => Some((&**name, TargetPart::QueryCapture(index))),
            QueryValue::Literal(_) => None,
        });
    let captures: Vec<_> = path_captures.chain(query_captures).collect();
    parse_template(target, &[':'], |text| {
        let candidates = captures
            .iter()
            .rev()
            .filter(|(name, _)| text[1..].starts_with(name));
        let capture = candidates.max_by_key(|(name, _)| name.len());
        Ok(capture.map(|(name, part)| (part.clone(), 1 + name.len())))
    })
}
