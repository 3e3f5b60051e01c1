//! Selects the `server` blocks of a map's domain, and converts their directives to rules.

use super::super::check_encoding;
use super::super::collector::{RuleCollector, matches_host};
use super::super::regex_source::simplify_rule;
use super::location::{Location, matches_every_path};
use super::map::{Entry, Map, MapKey, parse_host_name};
use super::redirect::{Redirect, find_variable};
use super::syntax::Directive;
use super::{is_redirect, reject_redirects};
use crate::redirect_map::{Rule, SourcePath, TargetPart};
use crate::text_input::quote_input;

pub struct Server<'d> {
    line: u32,
    /// Empty for a server that matches any host.
    names: Vec<&'d str>,
    has_tls: bool,
    directives: Vec<&'d Directive<'d>>,
}

impl<'d> Server<'d> {
    fn new(line: u32, directives: Vec<&'d Directive<'d>>) -> Self {
        let list_arguments = |name| {
            let directives = directives
                .iter()
                .filter(move |directive| directive.name == name);
            directives.flat_map(|directive| directive.list_arguments())
        };
        Self {
            line,
            names: list_arguments("server_name")
                .filter(|name| !matches!(*name, "" | "_" | "localhost"))
                .collect(),
            has_tls: list_arguments("listen").any(|argument| matches!(argument, "ssl" | "quic")),
            directives,
        }
    }

    /// Returns the servers whose redirects apply or must be reported, with the named ones first.
    /// Directives outside a `server` block form a server without a name.
    pub fn select_servers(
        top_level: &[&'d Directive<'d>],
        collector: &mut RuleCollector,
    ) -> Vec<Self> {
        let (blocks, others): (Vec<&Directive>, _) = top_level
            .iter()
            .partition(|directive| directive.name == "server");
        let mut servers: Vec<_> = (blocks.iter())
            .map(|block| Self::new(block.line, block.get_children().iter().collect()))
            .collect();
        let tls_servers = servers.iter().filter(|server| server.has_tls);
        let tls_names: Vec<_> = tls_servers.map(|server| server.names.clone()).collect();
        let has_named_server = collector.get_host().is_some_and(|host| {
            servers
                .iter()
                .any(|server| server.find_name(host).is_some())
        });
        servers.retain_mut(|server| {
            let is_named = !server.names.is_empty();
            if !server.has_tls {
                server
                    .names
                    .retain(|name| !tls_names.iter().flatten().any(|tls_name| tls_name == name));
            }
            let reason = match server.names.is_empty() {
                true if is_named || !server.has_tls && tls_names.iter().any(Vec::is_empty) => {
                    "a map cannot test the scheme, so the HTTPS server for the same hosts is used"
                }
                true if has_named_server => "another server has the domain's name",
                _ => return true,
            };
            collector.report_warning(server.line, format!("the server is omitted: {reason}"));
            false
        });
        servers.sort_by_key(|server| {
            (
                server.names.is_empty(),
                server.names.iter().all(|name| parse_host_name(name).1),
            )
        });
        servers.insert(0, Self::new(1, others));
        servers
    }

    /// Returns the name that matches `domain`.
    fn find_name(&self, domain: &str) -> Option<&'d str> {
        self.names.iter().copied().find(|name| {
            let (host, includes_subdomains) = parse_host_name(name);
            // Unlike `.example.com`, `*.example.com` does not match `example.com`.
            matches_host(host, includes_subdomains, domain)
                && !(name.starts_with('*') && matches_host(host, false, domain))
        })
    }
}

/// A location that leaves some of its requests to other handlers, which no location of lower
/// precedence may then redirect.
struct ServingLocation<'d> {
    line: u32,
    location: Location<'d>,
}

pub struct ServerConverter<'c, 'd> {
    server: &'c Server<'d>,
    maps: &'c [Map<'d>],
    collector: &'c mut RuleCollector,
    serving_locations: Vec<ServingLocation<'d>>,
}

impl<'c, 'd> ServerConverter<'c, 'd> {
    pub fn new(
        server: &'c Server<'d>,
        maps: &'c [Map<'d>],
        collector: &'c mut RuleCollector,
    ) -> Self {
        Self {
            server,
            maps,
            collector,
            serving_locations: Vec::new(),
        }
    }

    pub fn convert_server(mut self) {
        let mut locations = Vec::new();
        for &directive in &self.server.directives {
            if directive.name != "location" {
                self.convert_directive(directive, &Location::ROOT);
                continue;
            }
            let is_internal = directive
                .get_children()
                .iter()
                .any(|child| child.name == "internal");
            match Location::parse(directive) {
                Ok(_) if is_internal => {
                    reject_redirects(directive, "its location is internal", self.collector)
                }
                Ok(location) => locations.push((location, directive)),
                Err(reason) => {
                    reject_redirects(directive, &reason, self.collector);
                    if !directive
                        .arguments
                        .iter()
                        .any(|argument| argument.starts_with('@'))
                    {
                        let message = format!(
                            "the location is omitted, so other locations' rules match its paths: {reason}"
                        );
                        self.collector.report_warning(directive.line, message);
                    }
                }
            }
        }
        Location::sort_by_precedence(&mut locations);
        for (location, directive) in locations {
            let children = directive.get_children();
            for child in children {
                self.convert_directive(child, &location);
            }
            let redirects_all = |child: &Directive| matches!(Redirect::parse(child), Ok((None, redirect)) if matches!(redirect.status, 301..=308 | 404 | 410) && !redirect.is_https_upgrade());
            if !children.iter().any(redirects_all) {
                self.serving_locations.push(ServingLocation {
                    line: directive.line,
                    location,
                });
            }
        }
    }

    fn convert_directive(&mut self, directive: &'d Directive<'d>, location: &Location) {
        match &*directive.name {
            "return" | "rewrite" => {
                let result = self.convert_redirect(directive, location);
                self.collector.report_result(directive.line, result);
            }
            "if" => self.convert_conditional(directive, location),
            "include"
                if !directive
                    .arguments
                    .iter()
                    .any(|path| path.ends_with("mime.types") || path.ends_with("_params")) =>
            {
                self.collector
                    .report_warning(directive.line, "an included file is not read");
            }
            "break" => self.collector.report_error(
                directive.line,
                "a map cannot skip later rules, as break does",
            ),
            "map" => {}
            name => reject_redirects(
                directive,
                &format!(
                    "a map cannot test the enclosing {} block",
                    quote_input(name)
                ),
                self.collector,
            ),
        }
    }

    fn convert_redirect(
        &mut self,
        directive: &Directive,
        location: &Location,
    ) -> Result<(), String> {
        let (pattern, redirect) = Redirect::parse(directive)?;
        if redirect.is_https_upgrade() {
            self.collector.report_warning(
                directive.line,
                "the redirect to HTTPS is omitted, because a map cannot test the scheme",
            );
            return Ok(());
        }
        let map = self
            .maps
            .iter()
            .find(|map| find_variable(redirect.target, map.variable).is_some());
        if let Some(map) = map {
            let entries = map.list_entries(self.collector);
            return self.convert_entries(map, &entries, directive, location);
        }
        let host = self.collector.get_host();
        match pattern {
            Some(pattern) => {
                check_encoding(pattern)?;
                let rule = redirect.build_rule(
                    directive.line,
                    SourcePath::Regex(pattern.to_owned().into()),
                    host,
                )?;
                self.add_restricted_rule(rule, location)
            }
            None => {
                let rule = redirect.build_rule(directive.line, location.to_source_path(), host)?;
                if !matches!(location, Location::Regex { .. })
                    && rule.target.contains(&TargetPart::Capture(1))
                {
                    return Err(
                        "the target uses $1, and its location has no regular expression".into(),
                    );
                }
                self.add_rules(simplify_rule(Rule {
                    ignores_case: location.ignores_case(),
                    ..rule
                }))
            }
        }
    }

    fn convert_conditional(&mut self, directive: &'d Directive<'d>, location: &Location) {
        let Some((map, entries)) = self.parse_condition(directive) else {
            let reason = format!(
                "the rule depends on the condition on line {}, which a map cannot test",
                directive.line
            );
            if let Some(child) = directive
                .get_children()
                .iter()
                .find(|child| child.name == "break")
            {
                self.collector.report_error(child.line, &reason);
            }
            return reject_redirects(directive, &reason, self.collector);
        };
        for child in directive.get_children() {
            if is_redirect(child) {
                let result = self.convert_entries(&map, &entries, child, location);
                self.collector.report_result(child.line, result);
            } else if child.name == "break" {
                self.convert_directive(child, location);
            }
        }
    }

    /// Returns the entries for which the condition of an `if` is true.
    fn parse_condition(
        &mut self,
        directive: &'d Directive<'d>,
    ) -> Option<(Map<'d>, Vec<Entry<'d>>)> {
        let mut words = directive.list_arguments();
        let first_word = words.first_mut()?;
        *first_word = first_word.strip_prefix('(')?;
        let last_word = words.last_mut()?;
        *last_word = last_word.strip_suffix(')')?;
        words.pop_if(|word| word.is_empty());
        match words.strip_prefix(&[""]).unwrap_or(&words) {
            [variable] | [variable, "!=", ""] => {
                let map = self
                    .maps
                    .iter()
                    .find(|map| variable.strip_prefix('$') == Some(map.variable))?;
                Some((*map, map.list_entries(self.collector)))
            }
            &[key, operator, operand] => {
                let entry = Entry::from_comparison(directive.line, operator, operand)?;
                Some((Map::new("", MapKey::parse(key)?, &[]), vec![entry]))
            }
            _ => None,
        }
    }

    /// Adds the redirect of `directive` for each of `entries`.
    fn convert_entries(
        &mut self,
        map: &Map<'d>,
        entries: &[Entry<'d>],
        directive: &Directive,
        location: &Location,
    ) -> Result<(), String> {
        let (pattern, redirect) = Redirect::parse(directive)?;
        if redirect.is_https_upgrade() {
            return self.convert_redirect(directive, location);
        }
        let uses_group = redirect.target.contains("$1");
        if pattern.is_some_and(|pattern| uses_group || !matches_every_path(pattern)) {
            return Err("a map cannot test both the condition and the regular expression".into());
        }
        for entry in entries {
            let rule = map.build_rule(entry, redirect, self.collector.get_host());
            let result = rule.and_then(|rule| self.add_restricted_rule(rule, location));
            self.collector.report_result(entry.line, result);
        }
        Ok(())
    }

    fn add_restricted_rule(&mut self, rule: Rule, location: &Location) -> Result<(), String> {
        let line = rule.line;
        let rules = location.restrict_rule(rule)?;
        if rules.is_empty() {
            self.collector.report_warning(
                line,
                "the rule is omitted: it matches no request of its location",
            );
        }
        self.add_rules(rules)
    }

    fn add_rules(&mut self, rules: Vec<Rule>) -> Result<(), String> {
        for rule in rules {
            if let SourcePath::Exact(path) = &rule.path {
                if let Some(serving) = self
                    .serving_locations
                    .iter()
                    .find(|serving| serving.location.matches_path(path))
                {
                    let message = format!(
                        "the rule is omitted: the location on line {} serves its path",
                        serving.line
                    );
                    self.collector.report_warning(rule.line, message);
                    continue;
                }
            } else {
                let overlapping: Vec<_> = self
                    .serving_locations
                    .extract_if(.., |serving| serving.location.may_overlap(&rule))
                    .collect();
                for ServingLocation { line, location } in overlapping {
                    let exclusion = Rule::new(line, location.to_source_path(), 404, Vec::new());
                    self.add_for_each_host(Rule {
                        ignores_case: location.ignores_case(),
                        ..exclusion
                    })?;
                    let message = format!(
                        "the location becomes a 404 rule, so that the rule on line {} does not redirect its paths",
                        rule.line
                    );
                    self.collector.report_warning(line, message);
                }
            }
            self.add_for_each_host(rule)?;
        }
        Ok(())
    }

    fn add_for_each_host(&mut self, rule: Rule) -> Result<(), String> {
        let names = &self.server.names[..];
        let matching_name = match self.collector.get_host() {
            _ if names.is_empty() => return self.collector.add_rule(rule),
            Some(domain) => Some(self.server.find_name(domain).ok_or_else(|| {
                format!(
                    "the rule is for the host {}, not {domain}",
                    quote_input(names[0])
                )
            })?),
            None => None,
        };
        if rule.host.is_some() {
            return self.collector.add_rule(rule);
        }
        let names = matching_name.as_ref().map_or(names, std::slice::from_ref);
        self.collector.add_rules(names.iter().map(|name| {
            let (host, includes_subdomains) = parse_host_name(name);
            Rule {
                host: Some(host.into()),
                includes_subdomains,
                ..rule.clone()
            }
        }))
    }
}
