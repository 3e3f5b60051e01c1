//! Reads a whole redirect list with the parser of redirect maps, and converts its rules to links.
//!
//! A rule that a link cannot express is rejected with a reason, never approximated. The rules keep
//! the status, letter case and query forwarding of their product.

use std::io::Read;
use std::sync::Arc;

use super::{Cells, Column, FileLayout, PrefixRules, Row, RowCallback};
use crate::redirect_map::formats::{self, MapFormat, ParseOptions};
use crate::redirect_map::limits::MAX_MAP_BYTES;
use crate::redirect_map::{Diagnostic, QueryForwarding, Rule, SourcePart, SourcePath, TargetPart};
use crate::service::import_export::{Error, ImportFindings, Result};
use crate::text_input::{LineReader, decode_input, decode_line};

/// A redirect that a link can express.
#[derive(PartialEq)]
struct PlainRedirect {
    /// The host, if any, and the path without a trailing slash.
    source: String,
    target: String,
    status: u16,
    ignores_case: bool,
    forwards_query: bool,
    forwards_path: bool,
    includes_subdomains: bool,
}

/// The outcome of a rule, and the text that identifies the rule in the output.
type Entry = (u32, Result<PlainRedirect, String>, String);

pub fn for_each_row(
    input: impl Read,
    layout: &FileLayout,
    format: MapFormat,
    findings: &mut ImportFindings,
    on_row: RowCallback,
) -> Result<()> {
    let mut bytes = Vec::new();
    (input.take(MAX_MAP_BYTES as u64 + 1).read_to_end(&mut bytes)).map_err(Error::Read)?;
    if bytes.len() > MAX_MAP_BYTES {
        let reason = format!("a redirect list can have {} MiB", MAX_MAP_BYTES >> 20);
        return Err(Error::File(reason));
    }
    let options = ParseOptions {
        format: Some(format),
        ..ParseOptions::default()
    };
    let map = formats::parse(&bytes, options).map_err(|error| Error::File(error.to_string()))?;
    let (errors, warnings): (Vec<_>, Vec<_>) =
        (map.diagnostics.into_iter()).partition(|diagnostic| diagnostic.is_error());
    let mut prefix_rules = PrefixRules::default();
    let rule_entries = (map.rules.iter()).map(|rule| {
        let text = format!("{} {}\n", rule.format_source(), rule.format_target());
        let result = check_precedence(&rule, &mut prefix_rules).and_then(|()| convert_rule(&rule));
        (rule.line, result, text)
    });
    let error_entries =
        (errors.into_iter()).map(|error| (error.line, Err(error.message), "\n".into()));
    let mut entries: Vec<Entry> = rule_entries.chain(error_entries).collect();
    entries.sort_by_key(|&(line, ..)| line);
    entries.dedup_by(merge_entries);
    report_omitted_lines(&bytes, layout, (&entries, &warnings), findings)?;

    // In these formats, a rule's meaning depends on other lines.
    let is_document = matches!(
        format,
        MapFormat::Nginx | MapFormat::Apache | MapFormat::Vercel
    );
    let bytes: Arc<[u8]> = bytes.into();
    let mut lines = LineReader::new(decode_input(&*bytes));
    for (line, result, rule_text) in entries {
        while lines.first_line < line.into() {
            lines.start_row();
            if !lines.append_line().map_err(Error::Read)? {
                break;
            }
        }
        let first_index = warnings.partition_point(|warning| warning.line < line);
        let line_warnings = (warnings[first_index..].iter())
            .take_while(|warning| warning.line == line)
            .map(|warning| warning.message.clone().into());
        let cells = result.map(|redirect| {
            let mut cells = redirect.into_cells();
            cells.warnings.extend(line_warnings);
            cells
        });
        let text = match format {
            MapFormat::Vercel => rule_text.as_bytes(),
            _ => &lines.text,
        };
        on_row(Row {
            document: is_document.then_some(&bytes),
            ..Row::new(line.into(), text, cells)
        })?;
    }
    Ok(())
}

/// Adds a note for each line that the parser omitted with a warning, and for each omitted table row.
fn report_omitted_lines(
    bytes: &[u8],
    layout: &FileLayout,
    (entries, warnings): (&[Entry], &[Diagnostic]),
    findings: &mut ImportFindings,
) -> Result<()> {
    let header_line = layout.header.as_ref().map_or(0, |header| header.line);
    let mut lines = LineReader::new(decode_input(bytes));
    while lines.append_line().map_err(Error::Read)? {
        let line = lines.first_line as u32;
        if lines.first_line > header_line
            && entries
                .binary_search_by_key(&line, |entry| entry.0)
                .is_err()
        {
            if let Ok(index) = warnings.binary_search_by_key(&line, |warning| warning.line) {
                findings.add_note(&format!("line {line}: {}", warnings[index].message));
            } else if layout.format.is_table() && decode_line(&lines.text).is_some() {
                findings.add_note(&format!(
                    "line {line} is not imported: it is disabled, or repeats another line"
                ));
            }
        }
        lines.start_row();
    }
    Ok(())
}

/// A parser emits a directory redirect as a rule for the directory and one for the paths below it.
/// Returns true if `entry` has been merged into `previous`.
fn merge_entries(entry: &mut Entry, previous: &mut Entry) -> bool {
    match (&mut entry.1, &mut previous.1) {
        _ if entry.0 != previous.0 => false,
        (Ok(redirect), Ok(previous)) => {
            let is_same = redirect.source == previous.source
                && redirect.target.trim_end_matches('/') == previous.target.trim_end_matches('/');
            previous.forwards_path |= is_same && redirect.forwards_path;
            is_same
        }
        (Err(reason), Err(previous_reason)) => reason == previous_reason,
        _ => false,
    }
}

/// Rejects `rule` if it is below one of `prefix_rules`, and else records its prefix, if it has one.
fn check_precedence(rule: &Rule, prefix_rules: &mut PrefixRules) -> Result<(), String> {
    let host = rule.host.as_deref().unwrap_or_default();
    match &rule.path {
        SourcePath::Exact(path) => prefix_rules.check_reachability(host, path),
        SourcePath::Template(parts)
            if let [SourcePart::Literal(path), SourcePart::Splat] = &parts[..]
                && let Some(directory) = path.strip_suffix('/') =>
        {
            prefix_rules.check_reachability(host, directory)?;
            if rule.query.is_empty() {
                prefix_rules.add_prefix(host, directory);
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

fn convert_rule(rule: &Rule) -> Result<PlainRedirect, String> {
    use {SourcePart::Splat, TargetPart::Capture};
    let (path, target, forwards_path) = match (&rule.path, &rule.target[..]) {
        _ if rule.status >= 400 => {
            return Err(format!("a link cannot respond with {}", rule.status));
        }
        _ if !rule.query.is_empty() => return Err("a link cannot match query parameters".into()),
        (SourcePath::Exact(path), [TargetPart::Literal(target)]) => (&**path, &**target, false),
        (SourcePath::Template(parts), [TargetPart::Literal(target), Capture(1)])
            if let [SourcePart::Literal(path), Splat] = &parts[..]
                && let Some(target) = target.strip_suffix('/')
                && path.ends_with('/')
                && !target.contains(['?', '#']) =>
        {
            (&**path, target, true)
        }
        (SourcePath::Exact(_), _) => return Err("a target cannot contain a variable".into()),
        _ => return Err("a pattern cannot be a code".into()),
    };
    if !target.contains(':') || target.starts_with('/') {
        return Err("a link cannot have a relative target".into());
    }
    let path = path.trim_end_matches('/');
    Ok(PlainRedirect {
        source: match &rule.host {
            Some(host) => format!("https://{host}{path}"),
            None => format!("/{}", path.trim_start_matches('/')),
        },
        target: target.to_owned(),
        status: rule.status,
        ignores_case: rule.ignores_case,
        forwards_query: rule.query_forwarding != QueryForwarding::Drop,
        forwards_path,
        includes_subdomains: rule.includes_subdomains,
    })
}

impl PlainRedirect {
    fn into_cells(self) -> Cells<'static> {
        let mut cells = Cells::from_redirect(self.source, self.target);
        cells.set(Column::Status, self.status.to_string());
        for (column, flag) in [
            (Column::IgnoreCase, self.ignores_case),
            (Column::ForwardQuery, self.forwards_query),
            (Column::ForwardPath, self.forwards_path),
        ] {
            cells.set(column, if flag { "true" } else { "false" });
        }
        if self.includes_subdomains {
            cells
                .warnings
                .push(super::link_rows::SUBDOMAIN_WARNING.into());
        }
        cells
    }
}
