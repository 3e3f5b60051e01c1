//! Finds the rules of a Netlify file that also need a rule for their other trailing-slash form.
//!
//! Netlify ignores a trailing slash, so `/a/` and `/a/*` match `/a` even above a `/*`. A map does so
//! only if no rule matches. The alternate source is therefore needed only above a pattern.

use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::netlify::NetlifyLine;
use super::source::SourceUrl;

/// The sources of a whole file.
#[derive(Default)]
pub struct SourceIndex {
    source_hashes: HashSet<u64>,
    /// The last line of a pattern with each literal prefix.
    last_pattern_lines: HashMap<String, u32>,
    last_pattern_line: u32,
    /// The first line of an unconditional rule that matches every path with each prefix.
    first_prefix_lines: HashMap<String, u32>,
}

impl SourceIndex {
    /// Must be called in order of `line`.
    pub fn add_source(&mut self, line: u32, rule: &NetlifyLine) {
        let Ok(SourceUrl { path, .. }) = SourceUrl::parse(rule.source) else {
            return;
        };
        self.source_hashes
            .insert(hash_source(rule.source, &rule.query));
        let (prefix, pattern) = split_literal_prefix(&path);
        if !pattern.is_empty() {
            self.last_pattern_lines.insert(prefix.into(), line);
            self.last_pattern_line = line;
        }
        if pattern == "*" && rule.query.is_empty() {
            self.first_prefix_lines.entry(prefix.into()).or_insert(line);
        }
    }

    /// Returns the other source that `rule` matches on Netlify, if a later pattern may match it too
    /// and the file has no rule for it yet.
    pub fn reserve_alternate_source(&mut self, line: u32, rule: &NetlifyLine) -> Option<String> {
        if line >= self.last_pattern_line {
            return None;
        }
        let source = (rule
            .source
            .strip_suffix("/*")
            .or(rule.source.strip_suffix('/')))
        .map_or_else(|| format!("{}/", rule.source), String::from);
        let path = SourceUrl::parse(&source).ok()?.path;
        let (literal, pattern) = split_literal_prefix(&path);
        let has_later_pattern = !pattern.is_empty()
            || iter_prefixes(literal)
                .any(|prefix| self.last_pattern_lines.get(prefix) > Some(&line));
        let is_required = has_later_pattern
            && !self.is_shadowed(literal, line + 1)
            && path != "/"
            && !path.contains('*');
        (is_required && self.source_hashes.insert(hash_source(&source, &rule.query)))
            .then_some(source)
    }

    /// For a `rule` such as `/a* /b/:splat`, returns the source `/a/*`, which must precede it: on
    /// Netlify a splat does not start with a slash.
    pub fn get_directory_source(&self, line: u32, rule: &NetlifyLine) -> Option<String> {
        let source = format!("{}/*", rule.source.strip_suffix('*')?);
        let path = SourceUrl::parse(&source).ok()?.path;
        let (literal, pattern) = split_literal_prefix(&path);
        let is_required =
            pattern == "*" && !literal.ends_with("//") && rule.target.contains("/:splat");
        (is_required && !self.is_shadowed(literal, line)).then_some(source)
    }

    /// Whether a rule above `line` matches every path that starts with `literal`.
    fn is_shadowed(&self, literal: &str, line: u32) -> bool {
        iter_prefixes(literal).any(|prefix| {
            self.first_prefix_lines
                .get(prefix)
                .is_some_and(|&prefix_line| prefix_line < line)
        })
    }
}

fn iter_prefixes(text: &str) -> impl Iterator<Item = &str> {
    (1..=text.len()).filter_map(|length| text.get(..length))
}

fn hash_source(source: &str, query: &[&str]) -> u64 {
    (query.iter()).fold(xxh3_64(source.as_bytes()), |hash, parameter| {
        xxh3_64_with_seed(parameter.as_bytes(), hash)
    })
}

/// Splits `path` before its first placeholder or splat.
fn split_literal_prefix(path: &str) -> (&str, &str) {
    let pattern_starts = [path.find("/:").map(|index| index + 1), path.find('*')];
    path.split_at(
        pattern_starts
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(path.len()),
    )
}
