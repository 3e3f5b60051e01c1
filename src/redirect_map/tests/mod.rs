//! Tests of the rule list, the matcher, the linter and the diff.

mod analysis;
mod matching;
mod reference;
mod storage;

use super::*;

const HOST: &str = "old.example";

/// Parses `~regex`, `/exact` or `/:placeholder/*`, with `?name=value&name=:capture` after a path.
/// In `target`, `$1` is a capture, `$q` the first query capture and `$p` the request's path.
fn parse_rule<'a>(source: &'a str, target: &'a str) -> Rule<'a> {
    let mut rule = Rule::new(1, SourcePath::Regex(source[1..].into()), 301, Vec::new());
    if !source.starts_with('~') {
        let (path, query) = source.split_once('?').unwrap_or((source, ""));
        let mut parts = Vec::new();
        for segment in path.trim_end_matches('*').split_inclusive('/') {
            let (literal, rest) = segment.split_once(':').unwrap_or((segment, ""));
            parts.push(SourcePart::Literal(literal.into()));
            if !rest.is_empty() {
                let name = rest.trim_end_matches('/');
                parts.push(SourcePart::Placeholder(name.into()));
                parts.push(SourcePart::Literal(rest[name.len()..].into()));
            }
        }
        parts.extend(path.ends_with('*').then_some(SourcePart::Splat));
        rule.path = SourcePath::Template(parts);
        for (name, value) in query.split('&').filter_map(|pair| pair.split_once('=')) {
            let value = match value.strip_prefix(':') {
                Some(capture_name) => QueryValue::Capture(capture_name.into()),
                None => QueryValue::Literal(value.into()),
            };
            rule.query.push(QueryCondition {
                name: name.into(),
                value,
            });
        }
    }
    let mut pieces = target.split('$');
    rule.target.extend(
        pieces
            .next()
            .map(|literal| TargetPart::Literal(literal.into())),
    );
    for piece in pieces {
        rule.target.push(match piece.as_bytes()[0] {
            b'q' => TargetPart::QueryCapture(0),
            b'p' => TargetPart::RequestPath,
            digit => TargetPart::Capture(digit - b'0'),
        });
        rule.target.push(TargetPart::Literal(piece[1..].into()));
    }
    rule
}

/// Numbers the lines from 1.
fn build_list<'a>(rules: impl IntoIterator<Item = Rule<'a>>) -> RuleList {
    let mut list = RuleList::new();
    for (rule, line) in rules.into_iter().zip(1..) {
        list.push(&Rule { line, ..rule }).unwrap();
    }
    list
}

fn parse_list(rules: &[(&str, &str)]) -> RuleList {
    build_list(
        rules
            .iter()
            .map(|(source, target)| parse_rule(source, target)),
    )
}

fn compile_map(rules: &[(&str, &str)]) -> RedirectMap {
    RedirectMap::compile(parse_list(rules)).unwrap()
}

fn build_request(target: &str) -> MapRequest<'_> {
    MapRequest::from_target(HOST.as_bytes(), target.as_bytes())
}

fn find_location(map: &RedirectMap, target: &str) -> Option<String> {
    (map.find(&mut MatchBuffers::default(), build_request(target)))
        .map(|found| String::from_utf8(found.location.to_vec()).unwrap())
}

#[track_caller]
fn assert_locations(map: &RedirectMap, cases: &[(&str, &str)]) {
    for (target, expected) in cases {
        assert_eq!(
            find_location(map, target).as_deref().unwrap_or("none"),
            *expected,
            "{target}"
        );
    }
}
