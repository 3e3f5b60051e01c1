//! An HAProxy map: a key and a target on each line.
//!
//! The match method is in `haproxy.cfg`, not in the map, so it is inferred from the key: a regular
//! expression if it starts with `^` (`map_regm`), a whole domain if it is a host, and otherwise an
//! exact path with an optional host (`path` or `base` with `map_str`).

use super::collector::RuleCollector;
use super::regex_source::{decode_escapes, simplify_rule};
use super::source::{build_literal_rule, build_prefix_path, is_host_name};
use super::target_template::parse_group_target;
use super::{ParseError, for_each_line};
use crate::redirect_map::{Rule, SourcePath};

/// Whether `line` is an entry whose key no `_redirects` file can have.
pub fn is_distinctive_entry(line: &str) -> bool {
    matches!(line.split_whitespace().collect::<Vec<_>>()[..], [key, _]
        if key.starts_with('^') || key.split('/').next().is_some_and(is_host_name))
}

pub fn parse_file(input: &[u8], collector: &mut RuleCollector) -> Result<(), ParseError> {
    let status = collector.get_default_status(302);
    for_each_line(input, collector, |line, text, collector| {
        let [key, target] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("expected a key and a target, separated by whitespace".into());
        };
        if key.starts_with('^') {
            let path = SourcePath::Regex(decode_escapes(key).into());
            let rule = Rule::new(line, path, status, parse_group_target(target, '\\')?);
            return collector.add_rules(simplify_rule(rule));
        }
        let mut rule = build_literal_rule(line, key, status, target)?;
        if !key.contains('/') && rule.host.is_some() {
            rule.path = build_prefix_path("/");
        }
        collector.add_rule(rule)
    })
}
