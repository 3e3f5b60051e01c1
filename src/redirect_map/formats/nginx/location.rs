//! `location` blocks: their precedence, and the intersection of one with a rule inside it.

use std::cmp::Reverse;

use percent_encoding::percent_decode_str;
use regex_automata::meta::Regex;

use super::super::regex_source::{simplify_rule, split_literal_prefix};
use super::super::source::{build_prefix_path, escape_decoded_path};
use super::syntax::Directive;
use crate::redirect_map::expression::parse_regex;
use crate::redirect_map::{Rule, SourcePart, SourcePath, TargetPart};

/// Regular expressions that match every path, and whose group, if any, is the whole path.
const MATCH_ALL_PATTERNS: [&str; 13] = [
    "^", "^/", "/", ".", ".*", "^.*", "^.*$", "(.*)", "(.*)$", "^(.*)", "^(.*)$", "^(/.*)",
    "^(/.*)$",
];
const INTERSECTION_ERROR: &str = "a map cannot test both the location and the regular expression: start the expression with ^ and the location's prefix";

pub enum Location<'d> {
    Exact(&'d str),
    Prefix {
        prefix: &'d str,
        skips_regexes: bool,
    },
    Regex {
        pattern: &'d str,
        ignores_case: bool,
        regex: Regex,
    },
}

impl<'d> Location<'d> {
    pub const ROOT: Self = Self::Prefix {
        prefix: "/",
        skips_regexes: false,
    };

    pub fn parse(directive: &'d Directive) -> Result<Self, String> {
        let (modifier, text) = match directive.list_arguments()[..] {
            [modifier, text] => (modifier, text),
            [text] => {
                let modifier = ["=", "~*", "~"]
                    .into_iter()
                    .find(|modifier| text.starts_with(modifier));
                text.split_at(modifier.map_or(0, str::len))
            }
            _ => return Err("its location has an invalid number of arguments".into()),
        };
        match modifier {
            "~" | "~*" => {
                let ignores_case = modifier == "~*";
                Ok(Self::Regex {
                    pattern: text,
                    ignores_case,
                    regex: compile_regex(text, ignores_case)?,
                })
            }
            "=" if text.starts_with('/') => Ok(Self::Exact(text)),
            "" | "^~" if text.starts_with('/') => Ok(Self::Prefix {
                prefix: text,
                skips_regexes: modifier == "^~",
            }),
            _ => Err("its location is not selected by the request's path".into()),
        }
    }

    /// Sorts exact locations first, then `^~` prefixes and the prefixes below them, then regular
    /// expressions in their order, then other prefixes. Longer prefixes precede shorter ones.
    pub fn sort_by_precedence<T>(locations: &mut [(Self, T)]) {
        let priority_prefixes: Vec<_> = (locations.iter())
            .filter_map(|(location, _)| match *location {
                Self::Prefix {
                    prefix,
                    skips_regexes: true,
                } => Some(prefix),
                _ => None,
            })
            .collect();
        locations.sort_by_cached_key(|(location, _)| match *location {
            Self::Exact(_) => (0, Reverse(0)),
            Self::Regex { .. } => (2, Reverse(0)),
            Self::Prefix { prefix, .. } => {
                let has_priority = priority_prefixes
                    .iter()
                    .any(|parent| prefix.starts_with(parent));
                (if has_priority { 1 } else { 3 }, Reverse(prefix.len()))
            }
        });
    }

    pub fn to_source_path(&self) -> SourcePath<'static> {
        match *self {
            Self::Exact(path) => SourcePath::Exact(escape_decoded_path(path).into()),
            Self::Prefix { prefix, .. } => build_prefix_path(escape_decoded_path(prefix)),
            Self::Regex { pattern, .. } => SourcePath::Regex(pattern.to_owned().into()),
        }
    }

    pub fn ignores_case(&self) -> bool {
        matches!(
            self,
            Self::Regex {
                ignores_case: true,
                ..
            }
        )
    }

    /// `path` is in the URL form.
    pub fn matches_path(&self, path: &str) -> bool {
        let path = percent_decode_str(path).decode_utf8_lossy();
        match self {
            Self::Exact(expected) => *expected == path,
            Self::Prefix { prefix, .. } => path.starts_with(prefix),
            Self::Regex { regex, .. } => regex.is_match(&*path),
        }
    }

    /// Returns false only if no path matches both this location and `rule`.
    pub fn may_overlap(&self, rule: &Rule) -> bool {
        let own_prefix = match self {
            _ if rule.ignores_case || self.ignores_case() => return true,
            Self::Exact(path) => {
                return get_literal_prefix(&rule.path)
                    .is_none_or(|prefix| path.starts_with(&prefix));
            }
            _ => get_literal_prefix(&self.to_source_path()),
        };
        own_prefix
            .zip(get_literal_prefix(&rule.path))
            .is_none_or(|(first, second)| first.starts_with(&second) || second.starts_with(&first))
    }

    /// Returns the rules that match the requests that match both this location and `rule`.
    pub fn restrict_rule<'a>(&self, mut rule: Rule<'a>) -> Result<Vec<Rule<'a>>, String> {
        if let SourcePath::Regex(pattern) = &rule.path {
            if matches_every_path(pattern) {
                if pattern.contains('(') {
                    replace_capture(&mut rule, 1, &[TargetPart::RequestPath]);
                }
                rule.path = build_prefix_path("/");
            } else if let Self::Exact(path) = self {
                let regex = compile_regex(pattern, rule.ignores_case)?;
                return Ok(Vec::from_iter(evaluate_regex_rule(rule, &regex, path)));
            } else if matches!(self, Self::Prefix { prefix, .. } if *prefix != "/" && pattern.starts_with(prefix))
            {
                rule.path = SourcePath::Regex(format!("^{pattern}").into());
            } else if matches!(self, Self::Regex { pattern: own_pattern, .. } if own_pattern == pattern)
            {
                return Ok(simplify_rule(rule));
            }
        }
        let mut rules = Vec::new();
        for mut rule in simplify_rule(rule) {
            let rule_prefix = get_literal_prefix(&rule.path).unwrap_or_default();
            let uses_capture = rule.target.contains(&TargetPart::Capture(1));
            match (self, &rule.path) {
                (Self::Prefix { prefix: "/", .. }, _) => {}
                (_, SourcePath::Exact(path)) if !self.matches_path(path) => continue,
                (_, SourcePath::Exact(_)) => {}
                (Self::Prefix { prefix, .. }, _) if rule_prefix.starts_with(prefix) => {}
                _ if !self.may_overlap(&rule) => continue,
                (Self::Prefix { prefix, .. }, SourcePath::Template(_))
                    if prefix.starts_with(&rule_prefix) =>
                {
                    let infix = TargetPart::Literal(
                        escape_decoded_path(&prefix[rule_prefix.len()..]).into(),
                    );
                    replace_capture(&mut rule, 1, &[infix, TargetPart::Capture(1)]);
                    rule.path = self.to_source_path();
                }
                (_, SourcePath::Template(_)) if rule_prefix == "/" && !uses_capture => {
                    (rule.path, rule.ignores_case) = (self.to_source_path(), self.ignores_case());
                }
                _ => return Err(INTERSECTION_ERROR.into()),
            }
            rules.push(rule);
        }
        Ok(rules)
    }
}

pub fn matches_every_path(pattern: &str) -> bool {
    MATCH_ALL_PATTERNS.contains(&pattern)
}

fn compile_regex(pattern: &str, ignores_case: bool) -> Result<Regex, String> {
    let hir = parse_regex(pattern, ignores_case).map_err(|error| error.to_string())?;
    Regex::builder()
        .build_from_hir(&hir)
        .map_err(|error| error.to_string())
}

/// Returns the decoded text that every path that matches `source` starts with.
fn get_literal_prefix(source: &SourcePath) -> Option<String> {
    let text = match source {
        SourcePath::Regex(pattern) => {
            return split_literal_prefix(pattern).map(|(prefix, _)| prefix);
        }
        SourcePath::Exact(path) => path,
        SourcePath::Template(parts) => match parts.first()? {
            SourcePart::Literal(prefix) => prefix,
            _ => return None,
        },
    };
    Some(percent_decode_str(text).decode_utf8_lossy().into_owned())
}

/// Turns `rule` into an exact rule for `path`, whose captures are then constant.
fn evaluate_regex_rule<'a>(mut rule: Rule<'a>, regex: &Regex, path: &str) -> Option<Rule<'a>> {
    let captures = regex.captures_iter(path).next()?;
    for (index, span) in (0..=u8::MAX).zip(captures.iter()) {
        let text = String::from_utf8_lossy(span.map_or(&[], |span| &path.as_bytes()[span]));
        replace_capture(
            &mut rule,
            index,
            &[TargetPart::Literal(escape_decoded_path(&text).into())],
        );
    }
    Some(Rule {
        path: SourcePath::Exact(escape_decoded_path(path).into()),
        ignores_case: false,
        ..rule
    })
}

fn replace_capture(rule: &mut Rule, index: u8, replacement: &[TargetPart<'static>]) {
    for part in std::mem::take(&mut rule.target) {
        match part == TargetPart::Capture(index) {
            true => rule.target.extend_from_slice(replacement),
            false => rule.target.push(part),
        }
    }
}
