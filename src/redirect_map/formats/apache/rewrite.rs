//! mod_rewrite: a `RewriteRule` that redirects without a condition.

use regex_syntax::ast::{self, AssertionKind, Ast};

use super::super::collector::RuleCollector;
use super::super::regex_source::simplify_rule;
use super::super::target_template::{
    Variable, parse_group_reference, parse_template, strip_request_origin,
};
use super::alias::{parse_escape, parse_status_name};
use super::{Directive, Scope};
use crate::redirect_map::{QueryForwarding, Rule, SourcePath, TargetPart};
use crate::text_input::{has_scheme, quote_input};

const HOST_VARIABLES: [&str; 2] = ["%{HTTP_HOST}", "%{SERVER_NAME}"];

pub(super) struct RewriteState {
    is_enabled: bool,
    is_virtual_host: bool,
    /// `RewriteBase`, which is taken as the directory of the `.htaccess` file. Ends in `/`.
    base: String,
    host: Option<String>,
    /// The line of the directive that makes the next `conditional_rule_count` rules conditional.
    condition_line: u32,
    conditional_rule_count: usize,
}

#[derive(Default)]
struct Flags {
    status: Option<u16>,
    ignores_case: bool,
    appends_query: bool,
    discards_query: bool,
    /// The number of following rules that depend on whether this one matches.
    dependent_rule_count: usize,
    unsupported_flag: Option<String>,
}

impl RewriteState {
    pub fn new(scope: &Scope, host: Option<&str>) -> Self {
        let get_setting = |name| {
            let mut directives = scope
                .directives
                .iter()
                .filter(|directive| directive.condition_line.is_none());
            directives
                .rfind(|directive| directive.name == name)?
                .arguments
                .first()
        };
        Self {
            is_enabled: get_setting("rewriteengine")
                .is_none_or(|value| !value.eq_ignore_ascii_case("off")),
            is_virtual_host: scope.is_virtual_host,
            base: format!(
                "{}/",
                get_setting("rewritebase").map_or("", |base| base.trim_end_matches('/'))
            ),
            host: host.map(str::to_owned),
            condition_line: 0,
            conditional_rule_count: 0,
        }
    }

    pub fn convert_directive(
        &mut self,
        directive: &Directive,
        collector: &mut RuleCollector,
    ) -> Result<Vec<Rule<'static>>, String> {
        let line = directive.line;
        if directive.name == "rewritecond" {
            self.mark_conditional(line, 1);
            return Ok(Vec::new());
        } else if !self.is_enabled {
            collector.report_warning(line, "the rule is omitted, because RewriteEngine is off");
            return Ok(Vec::new());
        }
        let condition_line = (self.conditional_rule_count > 0).then_some(self.condition_line);
        self.conditional_rule_count = self.conditional_rule_count.saturating_sub(1);
        let default_status = collector.get_default_status(302);
        let (pattern, substitution, flags) = match &directive.arguments[..] {
            [pattern, substitution] => (pattern, substitution, Flags::default()),
            [pattern, substitution, flags] => {
                (pattern, substitution, Flags::parse(flags, default_status))
            }
            _ => return Err("expected a pattern, a substitution and optional flags".into()),
        };
        self.mark_conditional(line, flags.dependent_rule_count);
        if let Some(condition_line) = condition_line {
            return Err(format!(
                "the rule depends on the condition on line {condition_line}, which a map cannot test"
            ));
        } else if let Some(flag) = &flags.unsupported_flag {
            return Err(format!(
                "a map cannot express the flag {}",
                quote_input(flag)
            ));
        } else if pattern.starts_with('!') {
            return Err("a map cannot negate a pattern".into());
        }
        let status = flags
            .status
            .or(has_scheme(substitution).then_some(default_status));
        let status = status.filter(|&status| status >= 400 || substitution != "-");
        let status = status.ok_or("the rule is an internal rewrite, not a redirect")?;
        let path = SourcePath::Regex(self.convert_pattern(pattern).into());
        let mut rule = Rule {
            ignores_case: flags.ignores_case,
            ..Rule::new(line, path, status, Vec::new())
        };
        if status < 400 {
            let keeps_query =
                !flags.discards_query && (flags.appends_query || !substitution.contains('?'));
            if keeps_query {
                rule.query_forwarding = QueryForwarding::Append;
            }
            rule.target = self.parse_substitution(
                substitution.strip_suffix('?').unwrap_or(substitution),
                pattern,
            )?;
        }
        Ok(simplify_rule(rule))
    }

    fn mark_conditional(&mut self, line: u32, rule_count: usize) {
        if rule_count > self.conditional_rule_count {
            (self.condition_line, self.conditional_rule_count) = (line, rule_count);
        }
    }

    /// In `.htaccess`, a pattern matches the path without the directory and its final `/`, so one
    /// that requires a leading `/` belongs to a server configuration.
    fn matches_whole_path(&self, pattern: &str) -> bool {
        let remainder = ["^/", r"^\/", "^(/"]
            .iter()
            .find_map(|prefix| pattern.strip_prefix(prefix));
        self.is_virtual_host
            || remainder.is_some_and(|remainder| !remainder.starts_with(['?', '*', ')', '|']))
    }

    /// Returns the equivalent of `pattern` that matches the whole path.
    fn convert_pattern(&self, pattern: &str) -> String {
        if self.matches_whole_path(pattern) {
            return pattern.to_owned();
        }
        let base = regex_syntax::escape(&self.base);
        // An invalid pattern is reported when its rule is added.
        let Ok(ast) = ast::parse::Parser::new().parse(pattern) else {
            return pattern.to_owned();
        };
        let Ok(anchor_offsets) = ast::visit(&ast, StartAnchorFinder(Vec::new()));
        if anchor_offsets.is_empty() {
            return format!("^{base}.*?(?:{pattern})");
        }
        let mut converted = pattern.to_owned();
        for offset in anchor_offsets.into_iter().rev() {
            let suffix = &converted[offset + 1..];
            let optional_slash_length = if suffix.starts_with("/?") && !suffix.starts_with("/??") {
                2
            } else {
                0
            };
            converted.replace_range(offset + 1..offset + 1 + optional_slash_length, &base);
        }
        converted
    }

    fn parse_substitution(
        &self,
        substitution: &str,
        pattern: &str,
    ) -> Result<Vec<TargetPart<'static>>, String> {
        let target = strip_request_origin(
            substitution,
            &["https", "%{REQUEST_SCHEME}"],
            &HOST_VARIABLES,
        );
        let is_rooted = target.starts_with('/')
            || target.contains("://")
            || target.starts_with("%{REQUEST_URI}")
            || target.starts_with('$') && self.matches_whole_path(pattern);
        let target = if is_rooted {
            target.to_owned()
        } else {
            format!("{}{target}", self.base)
        };
        parse_template(&target, &['$', '%', '\\'], |text| match text {
            _ if text.starts_with("$0") && !self.matches_whole_path(pattern) => {
                Err("$0 is not supported in .htaccess: use a group and $1".into())
            }
            _ if text.starts_with("${") => Err("a map cannot evaluate a RewriteMap".into()),
            _ if text.starts_with('%') => self.parse_server_variable(text),
            _ => Ok(parse_escape(text).or_else(|| parse_group_reference(text))),
        })
    }

    fn parse_server_variable(&self, text: &str) -> Result<Option<Variable>, String> {
        let Some((name, _)) = text
            .strip_prefix("%{")
            .and_then(|suffix| suffix.split_once('}'))
        else {
            return match parse_group_reference(text) {
                Some(_) => Err(format!(
                    "the target has {}, which is a group of a RewriteCond: write \\% for a literal %",
                    &text[..2]
                )),
                None => Ok(None),
            };
        };
        let part = match (name, &self.host) {
            ("REQUEST_URI", _) => TargetPart::RequestPath,
            ("QUERY_STRING", _) => TargetPart::RequestQuery,
            ("REQUEST_SCHEME", _) => TargetPart::Literal("https".into()),
            ("HTTP_HOST" | "SERVER_NAME", Some(host)) => TargetPart::Literal(host.clone().into()),
            _ => {
                return Err(format!(
                    "the target has the variable {}, which a map cannot evaluate",
                    quote_input(name)
                ));
            }
        };
        Ok(Some((part, name.len() + 3)))
    }
}

impl Flags {
    fn parse(text: &str, default_status: u16) -> Self {
        let mut flags = Self::default();
        let Some(list) = text
            .strip_prefix('[')
            .and_then(|list| list.strip_suffix(']'))
        else {
            return Self {
                unsupported_flag: Some(text.to_owned()),
                ..flags
            };
        };
        for flag in list.split(',').map(str::trim) {
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            match (&*name.to_ascii_lowercase(), parse_status_name(value)) {
                ("r" | "redirect", Some(status)) => flags.status = Some(status),
                ("r" | "redirect", None) if value.is_empty() => flags.status = Some(default_status),
                ("g" | "gone", _) => flags.status = Some(410),
                ("nc" | "nocase", _) => flags.ignores_case = true,
                ("qsa" | "qsappend", _) => flags.appends_query = true,
                ("qsd" | "qsdiscard", _) => flags.discards_query = true,
                ("l" | "last" | "end" | "ne" | "noescape" | "ns" | "nosubreq" | "dpi", _) => {}
                (name, count) => {
                    flags.unsupported_flag = Some(flag.to_owned());
                    match name {
                        "c" | "chain" => flags.dependent_rule_count = 1,
                        "s" | "skip" => flags.dependent_rule_count = count.unwrap_or(0).into(),
                        _ => {}
                    }
                }
            }
        }
        flags
    }
}

/// Collects the offset of each `^` assertion, in ascending order.
struct StartAnchorFinder(Vec<usize>);

impl ast::Visitor for StartAnchorFinder {
    type Output = Vec<usize>;
    type Err = std::convert::Infallible;

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Self::Err> {
        if let Ast::Assertion(assertion) = ast
            && assertion.kind == AssertionKind::StartLine
        {
            self.0.push(assertion.span.start.offset);
        }
        Ok(())
    }

    fn finish(self) -> Result<Vec<usize>, Self::Err> {
        Ok(self.0)
    }
}
