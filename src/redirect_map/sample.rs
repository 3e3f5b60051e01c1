//! Builds requests that a rule matches, with which the linter probes a map.

use percent_encoding::{AsciiSet, CONTROLS};
use regex_syntax::hir::{Class, Hir, HirKind};

use super::expression::parse_source;
use super::limits::MAX_REQUEST_PATH_BYTES;
use super::location::append_escaped;
use super::record::{Record, SourceKind, TemplatePart};

/// Text that no list is expected to have, as a path segment, a value or a host label.
pub const SAMPLE_TEXT: &str = "sample-0q7z";
/// Values of a splat. The last has more segments than a template is expected to have.
const SPLAT_SAMPLES: [&str; 3] = [SAMPLE_TEXT, "", "sample-0q7z/0/q/7/z/0/q/7/z/0/q/7/z"];

const PATH_ESCAPE_SET: &AsciiSet = &CONTROLS.add(b'?').add(b'#');
const QUERY_ESCAPE_SET: &AsciiSet = &CONTROLS.add(b'&').add(b'=').add(b'#');

/// Returns the number of samples that [`write_sample`] has for `record`.
pub fn get_sample_count(record: &Record) -> usize {
    let has_splat = record.kind() == SourceKind::Template
        && matches!(
            record.iter_template_parts().last(),
            Some(TemplatePart::Splat)
        );
    if has_splat { SPLAT_SAMPLES.len() } else { 1 }
}

/// Replaces the contents of `out` with a `/path?query` for `record`. For a regular expression,
/// assertions are ignored, so the sample may fail to match.
pub fn write_sample(record: &Record, sample_index: usize, out: &mut Vec<u8>) {
    out.clear();
    match record.kind() {
        SourceKind::Exact => append_escaped(record.path, PATH_ESCAPE_SET, out),
        SourceKind::Template => {
            for part in record.iter_template_parts() {
                match part {
                    TemplatePart::Literal(literal) => append_escaped(literal, PATH_ESCAPE_SET, out),
                    TemplatePart::Placeholder(_) => out.extend(SAMPLE_TEXT.bytes()),
                    TemplatePart::Splat => out.extend(SPLAT_SAMPLES[sample_index].bytes()),
                }
            }
        }
        SourceKind::Regex => {
            append_regex_sample(
                &parse_source(record).expect("a rule list has valid expressions"),
                out,
            );
            if !out.starts_with(b"/") {
                out.insert(0, b'/');
            }
        }
    }
    for (index, condition) in record.iter_conditions().enumerate() {
        out.push(if index == 0 { b'?' } else { b'&' });
        append_escaped(condition.name, QUERY_ESCAPE_SET, out);
        out.push(b'=');
        let value = if condition.is_capture {
            SAMPLE_TEXT.as_bytes()
        } else {
            condition.text
        };
        append_escaped(value, QUERY_ESCAPE_SET, out);
    }
}

fn append_regex_sample(hir: &Hir, out: &mut Vec<u8>) {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => {}
        HirKind::Literal(literal) => append_escaped(&literal.0, PATH_ESCAPE_SET, out),
        HirKind::Class(class) => {
            let contains = |&byte: &u8| match class {
                Class::Bytes(class) => class
                    .iter()
                    .any(|range| (range.start()..=range.end()).contains(&byte)),
                Class::Unicode(class) => class
                    .iter()
                    .any(|range| (range.start()..=range.end()).contains(&char::from(byte))),
            };
            // A slash first, so that `^(.*)$` yields a path.
            let preferred = if out.is_empty() { b'/' } else { b'q' };
            let mut candidates = [preferred].into_iter().chain((b'!'..=b'~').rev());
            append_escaped(candidates.find(contains).as_slice(), PATH_ESCAPE_SET, out);
        }
        HirKind::Repetition(repetition) => {
            let count = repetition
                .min
                .max(if repetition.max.is_none() { 3 } else { 1 });
            for _ in 0..count {
                let length = out.len();
                append_regex_sample(&repetition.sub, out);
                if out.len() == length || out.len() > MAX_REQUEST_PATH_BYTES {
                    break;
                }
            }
        }
        HirKind::Capture(capture) => append_regex_sample(&capture.sub, out),
        HirKind::Concat(parts) => parts.iter().for_each(|part| append_regex_sample(part, out)),
        HirKind::Alternation(branches) => append_regex_sample(&branches[0], out),
    }
}
