//! The `redirects` of `vercel.json`. The first match wins, and the query is forwarded.

mod path_pattern;

use serde::Deserialize;
use serde_json::value::RawValue;

use self::path_pattern::parse_source;
use super::collector::RuleCollector;
use super::regex_source::simplify_rule;
use super::target_template::{parse_group_reference, parse_template};
use super::{ParseError, check_encoding, decode_document};
use crate::redirect_map::{QueryCondition, QueryForwarding, QueryValue, Rule, TargetPart};
use crate::text_input::quote_input;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with \"redirects\"")]
struct Configuration<'a> {
    #[serde(borrow)]
    redirects: Option<Vec<&'a RawValue>>,
    rewrites: Option<&'a RawValue>,
    routes: Option<&'a RawValue>,
    bulk_redirects_path: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Redirect {
    source: String,
    destination: String,
    permanent: Option<bool>,
    status_code: Option<u16>,
    #[serde(default)]
    has: Vec<Condition>,
    #[serde(default)]
    missing: Vec<Condition>,
}

#[derive(Deserialize)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    key: Option<String>,
    value: Option<String>,
}

pub fn parse_file(input: &[u8], collector: &mut RuleCollector) -> Result<(), ParseError> {
    let text = decode_document(input)?;
    let configuration: Configuration = serde_json::from_str(&text)
        .map_err(|error| ParseError::Syntax(format!("invalid vercel.json: {error}")))?;
    let line_ends: Vec<_> = memchr::memchr_iter(b'\n', text.as_bytes()).collect();
    let get_line = |value: &RawValue| {
        let offset = value.get().as_ptr().addr() - text.as_ptr().addr();
        line_ends.partition_point(|&line_end| line_end < offset) as u32 + 1
    };
    let Configuration {
        redirects,
        rewrites,
        routes,
        bulk_redirects_path,
    } = configuration;
    let redirects = redirects
        .ok_or_else(|| ParseError::Syntax("the JSON file has no \"redirects\" array".into()))?;
    for (name, value) in [
        ("rewrites", rewrites),
        ("routes", routes),
        ("bulkRedirectsPath", bulk_redirects_path),
    ] {
        if let Some(value) = value {
            collector.report_warning(get_line(value), format!("{name:?} is ignored"));
        }
    }
    for value in redirects {
        let line = get_line(value);
        let result = add_redirect(line, value.get(), collector);
        collector.report_result(line, result);
    }
    Ok(())
}

fn add_redirect(line: u32, json: &str, collector: &mut RuleCollector) -> Result<(), String> {
    check_encoding(json)?;
    let redirect: Redirect = serde_json::from_str(json).map_err(|error| {
        let reason = error.to_string();
        format!(
            "invalid redirect: {}",
            reason
                .split(" at line ")
                .next()
                .unwrap_or_default()
                .escape_debug()
        )
    })?;
    let status = match (redirect.status_code, redirect.permanent) {
        (Some(status), _) => status,
        (None, Some(true)) => 308,
        (None, Some(false)) => 307,
        (None, None) => collector.get_default_status(308),
    };
    if !redirect.missing.is_empty() {
        return Err("the rule has a \"missing\" condition, which a map cannot test".into());
    }
    let (path, names) = parse_source(&redirect.source)?;
    let mut rule = Rule {
        query_forwarding: QueryForwarding::Merge,
        ..Rule::new(line, path, status, Vec::new())
    };
    for condition in &redirect.has {
        add_condition(condition, &mut rule)?;
    }
    rule.target = parse_destination(&redirect.destination, &names, &rule.query)?;
    collector.add_rules(simplify_rule(rule))
}

fn add_condition<'a>(condition: &'a Condition, rule: &mut Rule<'a>) -> Result<(), String> {
    // A value is a regular expression, which a map can test only if it is plain text.
    let is_literal = |value: &str| !value.contains(|c| r"\+*?()|[]{}^$".contains(c));
    let (name, value) = match (
        &*condition.kind,
        condition.key.as_deref(),
        condition.value.as_deref(),
    ) {
        ("host", _, Some(host)) if is_literal(host) && rule.host.is_none() => {
            rule.host = Some(host.into());
            return Ok(());
        }
        ("query", Some(key), None) => (key, QueryValue::Capture(key.into())),
        ("query", Some(key), Some(value)) if is_literal(value) => {
            (key, QueryValue::Literal(value.into()))
        }
        (kind, ..) => {
            return Err(format!(
                "the rule has a {} condition, which a map cannot test",
                quote_input(kind)
            ));
        }
    };
    rule.query.push(QueryCondition {
        name: name.into(),
        value,
    });
    Ok(())
}

fn parse_destination(
    destination: &str,
    path_names: &[&str],
    query: &[QueryCondition],
) -> Result<Vec<TargetPart<'static>>, String> {
    parse_template(destination, &[':', '$'], |text| {
        if text.starts_with('$') {
            return Ok(parse_group_reference(text));
        }
        let (name, suffix) = path_pattern::split_name(&text[1..]);
        let path_capture = (1..=u8::MAX)
            .zip(path_names)
            .find(|(_, path_name)| **path_name == name);
        let query_capture = (0..=u8::MAX)
            .zip(query)
            .find(|(_, condition)| condition.value == QueryValue::Capture(name.into()));
        let part = (path_capture.map(|(index, _)| TargetPart::Capture(index)))
            .or(query_capture.map(|(index, _)| TargetPart::QueryCapture(index)));
        // A `?` is a modifier only if no query follows it.
        let has_modifier =
            suffix.starts_with(['*', '+']) || suffix == "?" || suffix.starts_with("?/");
        Ok(part
            .filter(|_| !name.is_empty())
            .map(|part| (part, 1 + name.len() + usize::from(has_modifier))))
    })
}
