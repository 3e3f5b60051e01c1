//! Lists the absolute targets of a map directly from its records, for the checks that need only
//! those. A literal target is borrowed, so a pass over a list of them does not allocate.

use std::borrow::Cow;

use super::target::{StoredPart, get_origin, has_origin, iter_parts};
use super::{RuleList, TargetPart};

/// Substituted for each capture, to get a URL that a rule can redirect to.
const SAMPLE_CAPTURE: &str = "x";

pub struct AbsoluteTarget<'a> {
    pub line: u32,
    /// Has a sample for each capture.
    pub url: Cow<'a, str>,
    /// `scheme://authority`, or all of a `url` that has no authority.
    pub origin: &'a str,
}

impl RuleList {
    pub fn iter_absolute_targets(&self) -> impl Iterator<Item = AbsoluteTarget<'_>> {
        let mut origin = "";
        self.iter_records().filter_map(move |(_, record)| {
            if !record.target.first()?.is_ascii_alphanumeric() {
                return None;
            }
            if !has_origin(record.target, origin.as_bytes()) {
                origin = to_text(get_origin(record.target));
            }
            let url = match record.has_literal_target() {
                true => Cow::Borrowed(to_text(record.target)),
                false => Cow::Owned(build_sample_url(record.target, origin)),
            };
            Some(AbsoluteTarget {
                line: record.line(),
                url,
                origin: if origin.is_empty() {
                    to_text(record.target)
                } else {
                    origin
                },
            })
        })
    }
}

fn build_sample_url(target: &[u8], origin: &str) -> String {
    let (mut url, rest) = (origin.to_owned(), &target[origin.len()..]);
    // The matcher keeps a capture out of the host in the same way.
    if rest.first().is_some_and(u8::is_ascii_control) {
        url.push('/');
    }
    url.extend(iter_parts(rest).map(|part| match part {
        StoredPart::Literal(literal) => to_text(literal),
        StoredPart::Variable(TargetPart::RequestQuery) => "",
        StoredPart::Variable(_) => SAMPLE_CAPTURE,
    }));
    url
}

fn to_text(literal: &[u8]) -> &str {
    str::from_utf8(literal).expect("a target's literal text is ASCII")
}
