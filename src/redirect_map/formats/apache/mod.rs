//! Apache's `Redirect*` directives and `RewriteRule`, in `.htaccess` or a server configuration.
//!
//! mod_rewrite runs before mod_alias, so each scope's rewrite rules precede its other redirects.

mod alias;
mod rewrite;

use self::rewrite::RewriteState;
use super::collector::{RuleCollector, matches_host};
use super::source::{strip_http_scheme, strip_port};
use super::{ParseError, check_encoding, decode_document};
use crate::redirect_map::Rule;
use crate::text_input::quote_input;

const DIRECTIVE_NAMES: [&str; 12] = [
    "redirect",
    "redirectmatch",
    "redirectpermanent",
    "redirecttemp",
    "rewriterule",
    "rewritecond",
    "rewriteengine",
    "rewritebase",
    "errordocument",
    "addtype",
    "directoryindex",
    "servername",
];

/// Whether `line` is a directive or a section tag.
pub fn is_directive(line: &str) -> bool {
    let (name, arguments) = line.split_once([' ', '\t']).unwrap_or((line, ""));
    let name = name.to_ascii_lowercase();
    matches!(
        &*name,
        "<ifmodule" | "<virtualhost" | "<directory" | "<files" | "<filesmatch"
    ) || DIRECTIVE_NAMES.contains(&&*name) && (name != "redirect" || arguments.contains('/'))
}

struct Directive {
    line: u32,
    /// In lower case. A section's starts with `<` or `</`.
    name: String,
    arguments: Vec<String>,
    /// The line of the innermost enclosing section that is a condition.
    condition_line: Option<u32>,
}

/// The directives of one `<VirtualHost>`, or those outside of any.
#[derive(Default)]
struct Scope {
    is_virtual_host: bool,
    directives: Vec<Directive>,
}

pub fn parse_file(input: &[u8], collector: &mut RuleCollector) -> Result<(), ParseError> {
    let scopes = split_scopes(parse_directives(&decode_document(input)?))?;
    let tls_scopes = scopes.iter().filter(|scope| scope.has_tls());
    let tls_names: Vec<_> = tls_scopes.flat_map(Scope::list_names).collect();
    for scope in &scopes {
        let mut names = scope.list_names();
        if !scope.has_tls() && !names.is_empty() {
            names.retain(|name| !tls_names.contains(name));
            if names.is_empty() {
                let message = "the virtual host is omitted: a map cannot test the scheme, so the HTTPS one for the same hosts is used";
                collector.report_warning(scope.directives[0].line, message);
                continue;
            }
        }
        scope.add_rules(&names, collector);
    }
    Ok(())
}

impl Scope {
    fn list_names(&self) -> Vec<&str> {
        let directives = self.directives.iter().filter(|directive| {
            self.is_virtual_host && matches!(&*directive.name, "servername" | "serveralias")
        });
        let names = directives.flat_map(|directive| &directive.arguments);
        names
            .map(|name| strip_port(strip_http_scheme(name).unwrap_or(name)))
            .collect()
    }

    fn has_tls(&self) -> bool {
        self.is_virtual_host
            && self.directives[0]
                .arguments
                .iter()
                .any(|address| address.ends_with(":443"))
    }

    fn add_rules(&self, names: &[&str], collector: &mut RuleCollector) {
        let mut rewrite_state = RewriteState::new(self, collector.get_host());
        let (rewrites, others): (Vec<_>, Vec<_>) = self
            .directives
            .iter()
            .partition(|directive| directive.name.starts_with("rewrite"));
        for directive in rewrites.into_iter().chain(others) {
            let rules = match &*directive.name {
                "rewritecond" | "rewriterule" => {
                    rewrite_state.convert_directive(directive, collector)
                }
                "redirect" | "redirectmatch" | "redirectpermanent" | "redirecttemp" => {
                    alias::convert_directive(directive, collector)
                }
                "include" | "includeoptional" => {
                    collector.report_warning(directive.line, "an included file is not read");
                    continue;
                }
                _ => continue,
            };
            let result = match directive.condition_line {
                Some(line) if directive.name != "rewritecond" => Err(format!(
                    "the rule depends on the section on line {line}, which a map cannot test"
                )),
                _ => directive
                    .arguments
                    .iter()
                    .try_for_each(|argument| check_encoding(argument))
                    .and(rules),
            };
            let result = result.and_then(|rules| {
                rules
                    .into_iter()
                    .try_for_each(|rule| add_for_each_host(rule, names, collector))
            });
            collector.report_result(directive.line, result);
        }
    }
}

fn add_for_each_host(
    rule: Rule,
    names: &[&str],
    collector: &mut RuleCollector,
) -> Result<(), String> {
    let hosts = names.iter().map(|name| {
        name.strip_prefix("*.")
            .map_or((*name, false), |host| (host, true))
    });
    let mut hosts: Vec<_> = hosts.collect();
    if hosts.is_empty() {
        return collector.add_rule(rule);
    } else if let Some(domain) = collector.get_host() {
        hosts
            .retain(|&(host, includes_subdomains)| matches_host(host, includes_subdomains, domain));
        let host = hosts
            .iter()
            .max_by_key(|(_, includes_subdomains)| *includes_subdomains);
        hosts = vec![*host.ok_or_else(|| {
            format!(
                "the rule is for the host {}, not {domain}",
                quote_input(names[0])
            )
        })?];
    }
    collector.add_rules(hosts.into_iter().map(|(host, includes_subdomains)| Rule {
        host: Some(host.into()),
        includes_subdomains,
        ..rule.clone()
    }))
}

/// Returns the virtual hosts, and then the directives outside of them.
fn split_scopes(directives: Vec<Directive>) -> Result<Vec<Scope>, ParseError> {
    let (mut scopes, mut main_scope) = (Vec::<Scope>::new(), Scope::default());
    // The name and line of each open section, and the `condition_line` inside it.
    let mut sections: Vec<(String, u32, Option<u32>)> = Vec::new();
    let mut is_in_virtual_host = false;
    for mut directive in directives {
        let line = directive.line;
        directive.condition_line = sections
            .last()
            .and_then(|(_, _, condition_line)| *condition_line);
        if let Some(name) = directive.name.strip_prefix("</") {
            if sections
                .pop()
                .is_none_or(|(open_name, ..)| open_name != name)
            {
                return Err(ParseError::Syntax(format!(
                    "line {line}: the tag closes no open section"
                )));
            }
            is_in_virtual_host &= name != "virtualhost";
        } else if let Some(name) = directive.name.strip_prefix('<') {
            let is_negated = directive
                .arguments
                .iter()
                .any(|argument| argument.starts_with('!'));
            let is_unconditional = name == "virtualhost" || name == "ifmodule" && !is_negated;
            sections.push((
                name.to_owned(),
                line,
                if is_unconditional {
                    directive.condition_line
                } else {
                    Some(line)
                },
            ));
            if name == "virtualhost" {
                is_in_virtual_host = true;
                scopes.push(Scope {
                    is_virtual_host: true,
                    directives: Vec::new(),
                });
            }
        }
        scopes
            .last_mut()
            .filter(|_| is_in_virtual_host)
            .unwrap_or(&mut main_scope)
            .directives
            .push(directive);
    }
    if let Some((_, line, _)) = sections.pop() {
        return Err(ParseError::Syntax(format!(
            "line {line}: the section is never closed"
        )));
    }
    scopes.push(main_scope);
    Ok(scopes)
}

fn parse_directives(text: &str) -> Vec<Directive> {
    let (mut directives, mut lines) = (Vec::new(), (1..).zip(text.lines()));
    while let Some((line, first_text)) = lines.next() {
        let mut text = first_text.trim_start().to_owned();
        while text.ends_with('\\')
            && let Some((_, continuation)) = lines.next()
        {
            text.pop();
            text.push_str(continuation);
        }
        let text = text.trim_end();
        let text = text
            .strip_suffix('>')
            .filter(|_| text.starts_with('<'))
            .unwrap_or(text);
        let mut words = split_words(text).into_iter();
        if let Some(name) = words.next() {
            directives.push(Directive {
                line,
                name: name.to_ascii_lowercase(),
                arguments: words.collect(),
                condition_line: None,
            });
        }
    }
    directives
}

/// Splits `text` at unquoted and unescaped whitespace, up to a word that starts with `#`.
fn split_words(text: &str) -> Vec<String> {
    let (mut words, mut characters) = (Vec::new(), text.chars().peekable());
    loop {
        while characters.next_if(char::is_ascii_whitespace).is_some() {}
        if characters.peek().is_none_or(|&c| c == '#') {
            return words;
        }
        let quote = characters.next_if(|c| matches!(c, '"' | '\''));
        let is_end = |c: &char| quote.map_or(c.is_ascii_whitespace(), |quote| *c == quote);
        let mut word = String::new();
        while let Some(c) = characters.next().filter(|c| !is_end(c)) {
            let escaped = (c == '\\').then(|| characters.next_if(is_end)).flatten();
            word.push(escaped.unwrap_or(c));
        }
        words.push(word);
    }
}
