//! mod_alias: `Redirect`, `RedirectMatch`, `RedirectPermanent` and `RedirectTemp`.

use super::super::collector::RuleCollector;
use super::super::regex_source::simplify_rule;
use super::super::source::{build_prefix_path, escape_decoded_path, strip_http_scheme};
use super::super::target_template::{parse_group_reference, parse_template};
use super::Directive;
use crate::redirect_map::{QueryForwarding, Rule, SourcePath, TargetPart};

/// Parses a status code, or one of the names that Apache accepts for one.
pub fn parse_status_name(text: &str) -> Option<u16> {
    match &*text.to_ascii_lowercase() {
        "permanent" => Some(301),
        "temp" => Some(302),
        "seeother" => Some(303),
        "gone" => Some(410),
        number => number.parse().ok(),
    }
}

/// Parses the backslash escape that starts `text`, which makes the next character literal.
pub fn parse_escape(text: &str) -> Option<(TargetPart<'static>, usize)> {
    let c = text.strip_prefix('\\')?.chars().next()?;
    Some((TargetPart::Literal(c.to_string().into()), 1 + c.len_utf8()))
}

pub(super) fn convert_directive<'d>(
    directive: &'d Directive,
    collector: &RuleCollector,
) -> Result<Vec<Rule<'d>>, String> {
    let arguments = &directive.arguments[..];
    let (status, arguments) = match (
        &*directive.name,
        arguments.first().and_then(|text| parse_status_name(text)),
    ) {
        ("redirectpermanent", _) => (301, arguments),
        ("redirecttemp", _) => (302, arguments),
        (_, Some(status)) => (status, &arguments[1..]),
        (_, None) => (collector.get_default_status(302), arguments),
    };
    let (source, target) = match arguments {
        [source] if !(300..400).contains(&status) => (source, ""),
        [source, target] => (source, &**target),
        _ => return Err("expected an optional status, a source and a target".into()),
    };
    let build_rule = |path, target| Rule {
        query_forwarding: QueryForwarding::IfTargetHasNoQuery,
        ..Rule::new(directive.line, path, status, target)
    };
    if directive.name == "redirectmatch" {
        let target = parse_template(target, &['$', '\\'], |text| {
            Ok(parse_escape(text).or_else(|| parse_group_reference(text)))
        })?;
        return Ok(simplify_rule(build_rule(
            SourcePath::Regex(source.into()),
            target,
        )));
    } else if source.contains('?') {
        return Err("the source has a query, which Redirect does not match".into());
    }
    // The source is a prefix of whole segments, and the rest of the path is appended to the target.
    let (path, literal) = (
        escape_decoded_path(source),
        TargetPart::Literal(target.into()),
    );
    let is_origin = strip_http_scheme(target).is_some_and(|address| !address.contains('/'));
    let separator = TargetPart::Literal(
        if is_origin || !path.ends_with('/') {
            "/"
        } else {
            ""
        }
        .into(),
    );
    let prefix = build_prefix_path(format!("{}/", path.strip_suffix('/').unwrap_or(&path)));
    let prefix_rule = build_rule(
        prefix,
        vec![literal.clone(), separator, TargetPart::Capture(1)],
    );
    Ok(match path.ends_with('/') {
        true => vec![prefix_rule],
        false => vec![
            build_rule(SourcePath::Exact(path.into()), vec![literal]),
            prefix_rule,
        ],
    })
}
