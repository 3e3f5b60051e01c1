//! The arguments of `return` and `rewrite`, and the variables of their targets.

use std::ops::Range;

use super::super::check_encoding;
use super::super::regex_source::list_group_names;
use super::super::source::{parse_status, strip_http_scheme};
use super::super::target_template::{parse_group_reference, parse_template, strip_request_origin};
use super::syntax::Directive;
use crate::redirect_map::{QueryForwarding, Rule, SourcePath, TargetPart};
use crate::text_input::quote_input;

const HOST_VARIABLES: [&str; 4] = ["$host", "${host}", "$http_host", "${http_host}"];
/// Variables that end a target in the request's query, and what remains of each without the query.
const QUERY_SUFFIXES: [(&str, &str); 5] = [
    ("$request_uri", "$uri"),
    ("${request_uri}", "$uri"),
    ("$is_args$args", ""),
    ("${is_args}${args}", ""),
    ("$is_args$query_string", ""),
];

#[derive(Clone, Copy)]
pub struct Redirect<'a> {
    pub status: u16,
    pub target: &'a str,
    pub forwards_query: bool,
}

impl<'a> Redirect<'a> {
    /// Parses a `return` or a `rewrite`. Also returns the regular expression of a `rewrite`.
    pub fn parse(directive: &'a Directive) -> Result<(Option<&'a str>, Self), String> {
        let is_absolute =
            |target: &str| strip_http_scheme(target).is_some() || target.starts_with("$scheme");
        let build_return = |status, target| {
            Ok((
                None,
                Self {
                    status,
                    target,
                    forwards_query: false,
                },
            ))
        };
        match (&*directive.name, &directive.list_arguments()[..]) {
            ("return", &[target]) if is_absolute(target) => build_return(302, target),
            ("return", &[status]) => build_return(parse_status(status)?, ""),
            ("return", &[status, target]) => build_return(parse_status(status)?, target),
            ("rewrite", &[pattern, target, ref flags @ ..]) => {
                let status = match flags {
                    ["permanent"] => 301,
                    ["redirect"] => 302,
                    [] | ["last" | "break"] if is_absolute(target) => 302,
                    [] | ["last" | "break"] => {
                        return Err("the rule is an internal rewrite, not a redirect".into());
                    }
                    _ => return Err("expected one flag: permanent, redirect, last or break".into()),
                };
                let forwards_query = !target.ends_with('?');
                let target = target.strip_suffix('?').unwrap_or(target);
                Ok((
                    Some(pattern),
                    Self {
                        status,
                        target,
                        forwards_query,
                    },
                ))
            }
            (name, _) => Err(format!("{name} has an invalid number of arguments")),
        }
    }

    /// Whether the target is the request's own URL with `https://`.
    pub fn is_https_upgrade(&self) -> bool {
        let path = strip_request_origin(
            self.target,
            &["https"],
            &[&HOST_VARIABLES[..], &["$server_name"]].concat(),
        );
        path != self.target && matches!(path, "$request_uri" | "$uri$is_args$args")
    }

    /// `host` is the value of `$host`, if it is known.
    pub fn build_rule(
        &self,
        line: u32,
        path: SourcePath<'static>,
        host: Option<&str>,
    ) -> Result<Rule<'static>, String> {
        let mut rule = Rule::new(line, path, self.status, Vec::new());
        if self.status >= 400 || self.status < 300 {
            return Ok(rule);
        }
        check_encoding(self.target)?;
        let mut target =
            strip_request_origin(self.target, &["$scheme", "https"], &HOST_VARIABLES).to_owned();
        let query_suffix = QUERY_SUFFIXES
            .iter()
            .find(|(suffix, _)| target.ends_with(suffix));
        if let Some((suffix, replacement)) = query_suffix {
            target.replace_range(target.len() - suffix.len().., replacement);
        }
        if self.forwards_query || query_suffix.is_some() {
            rule.query_forwarding = QueryForwarding::Append;
        }
        rule.target = parse_template(&target, &['$'], |text| {
            if let Some(group) = parse_group_reference(text) {
                return Ok(Some(group));
            }
            let (name, length) = parse_variable_name(text);
            Ok(Some((resolve_variable(name, &rule.path, host)?, length)))
        })?;
        Ok(rule)
    }
}

fn resolve_variable(
    name: &str,
    path: &SourcePath,
    host: Option<&str>,
) -> Result<TargetPart<'static>, String> {
    let group_names = match path {
        SourcePath::Regex(pattern) => list_group_names(pattern)?,
        _ => Vec::new(),
    };
    let group = (1..=u8::MAX)
        .zip(group_names)
        .find(|(_, group_name)| group_name.as_deref() == Some(name));
    Ok(match (name, host, group) {
        (_, _, Some((index, _))) => TargetPart::Capture(index),
        ("uri" | "document_uri", ..) => TargetPart::RequestPath,
        ("args" | "query_string", ..) => TargetPart::RequestQuery,
        ("scheme", ..) => TargetPart::Literal("https".into()),
        ("host" | "http_host", Some(host), _) => TargetPart::Literal(host.to_owned().into()),
        _ => {
            return Err(format!(
                "the target has the variable {}, which a map cannot evaluate there",
                quote_input(&format!("${name}"))
            ));
        }
    })
}

/// Returns the name of the `$name` or `${name}` that starts `text`, and the reference's length.
fn parse_variable_name(text: &str) -> (&str, usize) {
    if let Some((name, _)) = text
        .strip_prefix("${")
        .and_then(|suffix| suffix.split_once('}'))
    {
        return (name, name.len() + 3);
    }
    let name = text[1..]
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .next()
        .unwrap_or_default();
    (name, name.len() + 1)
}

/// Returns the range of the first reference to the variable `name` in `text`.
pub fn find_variable(text: &str, name: &str) -> Option<Range<usize>> {
    text.match_indices('$').find_map(|(start, _)| {
        let (found_name, length) = parse_variable_name(&text[start..]);
        (found_name == name).then_some(start..start + length)
    })
}
