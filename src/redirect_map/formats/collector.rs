//! Accumulates the rules and diagnostics of one file, and rejects rules for other hosts.

use std::fmt::Display;

use foldhash::HashSet;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::source::strip_prefix_ignore_case;
use super::{MapFormat, ParseError, ParseOptions, ParsedMap};
use crate::redirect_map::limits::MAX_RULES;
use crate::redirect_map::record::normalize_host;
use crate::redirect_map::request::is_within_domain;
use crate::redirect_map::{Diagnostic, RedirectMap, Rule, RuleError, RuleList, lint};
use crate::text_input::quote_input;

pub struct RuleCollector {
    /// The map's domain, in lower case and Punycode.
    host: Option<String>,
    default_status: Option<u16>,
    rules: RuleList,
    diagnostics: Vec<Diagnostic>,
    limit_error: Option<ParseError>,
    /// The line and hash of each rule that applies to `http://` only.
    http_rules: Vec<(u32, u64)>,
    https_rule_hashes: HashSet<u64>,
}

impl RuleCollector {
    pub fn new(options: ParseOptions) -> Self {
        Self {
            host: (options.host)
                .map(|host| normalize_host(host).unwrap_or(host.into()).into_owned()),
            default_status: options.default_status,
            rules: RuleList::new(),
            diagnostics: Vec::new(),
            limit_error: None,
            http_rules: Vec::new(),
            https_rule_hashes: HashSet::default(),
        }
    }

    pub fn get_host(&self) -> Option<&str> {
        self.host.as_deref()
    }

    pub fn get_default_status(&self, product_default: u16) -> u16 {
        self.default_status.unwrap_or(product_default)
    }

    /// Appends `rule`, or returns why it is invalid.
    pub fn add_rule(&mut self, mut rule: Rule) -> Result<(), String> {
        if let (Some(host), Some(domain)) = (&rule.host, &self.host) {
            if !matches_host(host, rule.includes_subdomains, domain) {
                return Err(format!(
                    "the rule is for the host {}, not {domain}",
                    quote_input(host)
                ));
            }
            rule.host = None;
        }
        if self.limit_error.is_some() {
            return Ok(());
        }
        match self.rules.push(&rule) {
            Err(error) if error.is_map_limit() => {
                self.limit_error = Some(ParseError::LimitExceeded {
                    line: rule.line,
                    error,
                });
                Ok(())
            }
            result => result.map_err(|error| error.to_string()),
        }
    }

    pub fn add_rules<'a>(
        &mut self,
        rules: impl IntoIterator<Item = Rule<'a>>,
    ) -> Result<(), String> {
        rules.into_iter().try_for_each(|rule| self.add_rule(rule))
    }

    /// For products in which a source's scheme is a condition, which a map cannot test. Returns true
    /// for an `http://` rule, which must be omitted. It is reported unless the file has the same
    /// rule for `https://`.
    pub fn omit_http_rule(&mut self, line: u32, source: &str, target: &str) -> bool {
        let hash_rule =
            |source: &str| xxh3_64_with_seed(source.as_bytes(), xxh3_64(target.as_bytes()));
        if let Some(source) = strip_prefix_ignore_case(source, "http://") {
            self.http_rules.push((line, hash_rule(source)));
            return true;
        }
        if let Some(source) = strip_prefix_ignore_case(source, "https://") {
            self.https_rule_hashes.insert(hash_rule(source));
        }
        false
    }

    /// Omits each exact rule that is in a redirect loop and on one of the sorted `candidate_lines`,
    /// and reports it with `warning`.
    pub fn omit_looping_rules(
        &mut self,
        candidate_lines: &[u32],
        warning: &str,
    ) -> Result<(), ParseError> {
        let map = RedirectMap::compile(std::mem::take(&mut self.rules))
            .map_err(|error| ParseError::Syntax(error.to_string()))?;
        let mut lines = HashSet::from_iter(lint::find_exact_loop_lines(&map, self.get_host()));
        lines.retain(|line| candidate_lines.binary_search(line).is_ok());
        self.rules = match lines.is_empty() {
            true => map.into_rules(),
            false => map.rules().omit_lines(&lines),
        };
        for line in lines {
            self.report_warning(line, warning);
        }
        Ok(())
    }

    pub fn report_result(&mut self, line: u32, result: Result<(), String>) {
        if let Err(reason) = result {
            self.report_error(line, reason);
        }
    }

    pub fn report_error(&mut self, line: u32, message: impl Display) {
        self.add_diagnostic(line, Diagnostic::error(line, message));
    }

    pub fn report_warning(&mut self, line: u32, message: impl Display) {
        self.add_diagnostic(line, Diagnostic::warning(line, message));
    }

    /// Rules that are only reported count toward the limit too, which bounds memory.
    fn add_diagnostic(&mut self, line: u32, diagnostic: Diagnostic) {
        if self.diagnostics.len() < MAX_RULES {
            self.diagnostics.push(diagnostic);
        } else {
            let error = RuleError::TooManyRules;
            self.limit_error
                .get_or_insert(ParseError::LimitExceeded { line, error });
        }
    }

    pub fn finish(mut self, format: MapFormat) -> Result<ParsedMap, ParseError> {
        if let Some(error) = self.limit_error {
            return Err(error);
        }
        for (line, hash) in self.http_rules {
            if !self.https_rule_hashes.contains(&hash) {
                let message = "the rule applies to http:// only, and a map cannot test the scheme: write https:// to apply it to both";
                self.diagnostics.push(Diagnostic::error(line, message));
            }
        }
        self.diagnostics.sort_unstable();
        self.diagnostics.dedup();
        Ok(ParsedMap {
            format,
            rules: self.rules,
            diagnostics: self.diagnostics,
        })
    }
}

/// Whether a rule for `host` applies to `domain`, which is normalized.
pub fn matches_host(host: &str, includes_subdomains: bool, domain: &str) -> bool {
    host == domain
        || normalize_host(host).is_ok_and(|host| {
            is_within_domain(domain.as_bytes(), host.as_bytes(), includes_subdomains)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn diagnostics_count_toward_rule_limit() {
        let mut collector = RuleCollector::new(ParseOptions::default());
        for line in 1..=MAX_RULES as u32 + 2 {
            collector.report_warning(line, "");
        }
        assert_eq!(collector.diagnostics.len(), MAX_RULES);
        let message = collector.finish(MapFormat::Csv).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("line {}:", MAX_RULES + 1)),
            "{message}"
        );
    }
}
