//! Parses, analyzes and compiles a rule's regular expression, within a size limit.

use regex_automata::nfa::thompson::{self, NFA};
use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::RuleError;
use super::case_fold::fold_character;
use super::limits::{MAX_REGEX_BYTES, MAX_REGEX_GROUPS};
use super::record::Record;

pub fn parse_source(record: &Record) -> Result<Hir, RuleError> {
    parse_regex(&String::from_utf8_lossy(record.path), record.ignores_case())
}

/// Parses `pattern`. As in nginx and Apache, `.` is one byte and `\w` is ASCII, unless the pattern
/// has a non-ASCII character or a Unicode class.
pub fn parse_regex(pattern: &str, ignores_case: bool) -> Result<Hir, RuleError> {
    let is_unicode = !pattern.is_ascii() || pattern.contains(r"\p") || pattern.contains(r"\P");
    let mut builder = regex_syntax::ParserBuilder::new();
    builder
        .unicode(is_unicode)
        .utf8(false)
        .case_insensitive(ignores_case)
        .nest_limit(50);
    builder.build().parse(pattern).map_err(|error| {
        RuleError::InvalidRegex(match error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            error => error.to_string(),
        })
    })
}

pub fn compile_nfa(hir: &Hir) -> Result<NFA, RuleError> {
    if hir.properties().explicit_captures_len() > MAX_REGEX_GROUPS {
        return Err(to_rule_error(format!(
            "it has more than {MAX_REGEX_GROUPS} groups"
        )));
    }
    let config = thompson::Config::new()
        .utf8(false)
        .nfa_size_limit(Some(MAX_REGEX_BYTES));
    (thompson::Compiler::new()
        .configure(config)
        .build_from_hir(hir))
    .map_err(to_rule_error)
}

pub fn to_rule_error(error: impl ToString) -> RuleError {
    RuleError::InvalidRegex(error.to_string())
}

/// Returns case-folded text that every matching path starts with, after it is case-folded.
pub fn get_literal_prefix(hir: &Hir) -> String {
    let mut prefix = String::new();
    if hir.properties().look_set_prefix().contains(Look::Start) {
        append_literal_prefix(hir, &mut prefix);
    }
    prefix
}

/// Returns whether all of `hir` is literal, so that the prefix continues after it.
fn append_literal_prefix(hir: &Hir, prefix: &mut String) -> bool {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => true,
        HirKind::Literal(literal) => (str::from_utf8(&literal.0))
            .map(|text| prefix.extend(text.chars().map(fold_character)))
            .is_ok(),
        // Case-insensitive matching turns each letter into a class.
        HirKind::Class(class) => {
            let class = match class {
                Class::Unicode(class) => Some(class.clone()),
                Class::Bytes(class) => class.to_unicode_class(),
            };
            let ranges = class.iter().flat_map(|class| class.iter());
            let mut folded = ranges
                .flat_map(|range| range.start()..=range.end())
                .map(fold_character);
            let character = folded
                .next()
                .filter(|&first| folded.all(|other| other == first));
            prefix.extend(character);
            character.is_some()
        }
        HirKind::Capture(capture) => append_literal_prefix(&capture.sub, prefix),
        HirKind::Concat(parts) => parts.iter().all(|part| append_literal_prefix(part, prefix)),
        HirKind::Repetition(_) | HirKind::Alternation(_) => false,
    }
}
