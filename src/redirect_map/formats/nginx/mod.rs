//! nginx's `map`, `rewrite` and `return`, in a whole configuration or in a file that one includes.
//!
//! The rules are emitted in nginx's order of evaluation: a server's own directives, then its
//! locations by precedence.

mod location;
mod map;
mod redirect;
mod server;
pub mod syntax;

use self::map::{Map, MapKey};
use self::redirect::Redirect;
use self::server::{Server, ServerConverter};
use self::syntax::{Directive, Token};
use super::collector::RuleCollector;
use super::regex_source::simplify_rule;
use super::{ParseError, decode_document};

const BLOCK_NAMES: [&str; 7] = [
    "http", "server", "location", "map", "if", "events", "upstream",
];

/// Whether `line` is a directive or a map entry.
pub(super) fn is_directive(line: &str) -> bool {
    match syntax::tokenize_map_line(line)[..] {
        [Token::Word(name), ..] if BLOCK_NAMES.contains(&name.trim_end_matches('{')) => true,
        [Token::Word(name), Token::Word(_), .., Token::Semicolon]
            if name
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte == b'_') =>
        {
            true
        }
        _ => syntax::is_map_entry(line) && !line.contains(",/") && !line.contains(",http"),
    }
}

/// Whether `line` opens a block other than a map, or is a redirect directive.
pub fn is_server_directive(line: &str) -> bool {
    let [Token::Word(name), ..] = syntax::tokenize_map_line(line)[..] else {
        return false;
    };
    let name = name.trim_end_matches('{');
    matches!(name, "return" | "rewrite") || name != "map" && BLOCK_NAMES.contains(&name)
}

pub(super) fn parse_file(input: &[u8], collector: &mut RuleCollector) -> Result<(), ParseError> {
    let text = decode_document(input)?;
    let directives = syntax::parse_directives(&text).map_err(ParseError::Syntax)?;
    let is_map_entry = |directive: &Directive| directive.block.is_none() && !is_redirect(directive);
    if directives.iter().all(is_map_entry) {
        add_standalone_map(&Map::new("", MapKey::UNKNOWN, &directives), collector);
        return Ok(());
    }
    let top_level: Vec<_> = (directives.iter())
        .flat_map(|directive| match &*directive.name {
            "http" => directive.get_children(),
            _ => std::slice::from_ref(directive),
        })
        .collect();
    let maps = read_maps(&top_level, collector);
    for map in maps
        .iter()
        .filter(|map| !is_variable_used(&top_level, map.variable))
    {
        add_standalone_map(map, collector);
    }
    for server in Server::select_servers(&top_level, collector) {
        ServerConverter::new(&server, &maps, collector).convert_server();
    }
    Ok(())
}

/// Returns the maps whose key is a part of the request's URL.
fn read_maps<'d>(top_level: &[&'d Directive], collector: &mut RuleCollector) -> Vec<Map<'d>> {
    let mut maps = Vec::new();
    for directive in top_level.iter().filter(|directive| directive.name == "map") {
        let [key, variable] = directive.list_arguments()[..] else {
            collector.report_error(directive.line, "expected \"map\", a key and a variable");
            continue;
        };
        let variable = variable.trim_start_matches('$');
        let entries = directive.get_children();
        match MapKey::parse(key) {
            Some(key) => maps.push(Map::new(variable, key, entries)),
            // A use of the variable in a redirect is reported there.
            None if is_variable_used(top_level, variable)
                || !entries.iter().any(map::has_target) => {}
            None => collector.report_error(
                directive.line,
                format!("the map's key {key:?} is not the request's host, path or URI"),
            ),
        }
    }
    maps
}

/// Adds a map whose `return` is in another file.
fn add_standalone_map(map: &Map, collector: &mut RuleCollector) {
    if !map.variable.is_empty() && !map.has_targets() {
        return;
    }
    let redirect = Redirect {
        status: collector.get_default_status(301),
        target: "",
        forwards_query: false,
    };
    for entry in map.list_entries(collector) {
        let result = map.build_rule(
            &entry,
            Redirect {
                target: entry.value,
                ..redirect
            },
            collector.get_host(),
        );
        let result = result.and_then(|rule| collector.add_rules(simplify_rule(rule)));
        collector.report_result(entry.line, result);
    }
}

fn is_variable_used(top_level: &[&Directive], variable: &str) -> bool {
    let mut is_used = false;
    for directive in top_level.iter().filter(|directive| directive.name != "map") {
        directive.visit_tree(&mut |directive| {
            is_used |= directive
                .arguments
                .iter()
                .any(|argument| redirect::find_variable(argument, variable).is_some());
        });
    }
    is_used
}

fn is_redirect(directive: &Directive) -> bool {
    matches!(&*directive.name, "return" | "rewrite")
}

/// Reports each `return` and `rewrite` in or below `directive`.
fn reject_redirects(directive: &Directive, reason: &str, collector: &mut RuleCollector) {
    directive.visit_tree(&mut |directive| {
        if is_redirect(directive) {
            collector.report_error(directive.line, reason);
        }
    });
}
