//! Builds a `Location` from a rule's target and the text that a request supplies.
//!
//! The result is visible ASCII of bounded length. Request text is copied as it was sent, except for
//! bytes that would be delimiters where it is inserted. It cannot change an absolute target's
//! scheme or authority, make a relative target start with `//` or `/\`, leave the target's directory, or
//! add a parameter through a capture.

use percent_encoding::{AsciiSet, percent_encode};

use super::limits::{MAX_LOCATION_BYTES, MAX_REQUEST_PARAMETERS};
use super::record::Record;
use super::request::{split_at_byte, split_query};
use super::target::{LOCATION_ESCAPE_SET, StoredPart, get_origin, iter_parts};
use super::{QueryForwarding, TargetPart};
use crate::model::TraversalDetector;

/// For a whole query, and for any text in a fragment.
const QUERY_ESCAPE_SET: &AsciiSet = &LOCATION_ESCAPE_SET.add(b'#');
const PATH_ESCAPE_SET: &AsciiSet = &QUERY_ESCAPE_SET.add(b'?');
const PARAMETER_ESCAPE_SET: &AsciiSet = &QUERY_ESCAPE_SET.add(b'&').add(b';').add(b'=');

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    Path,
    Query,
    Fragment,
}

/// Whether the `Location` for a request with `query` is the stored target itself.
#[inline]
pub fn is_target_final(record: &Record, query: &[u8]) -> bool {
    record.has_literal_target()
        && (query.is_empty()
            || record.target.is_empty()
            || record.query_forwarding() == QueryForwarding::Drop)
}

/// Replaces the contents of `out` with the `Location`. `get_text` returns the request's text for
/// each part that is not literal. Returns `None` if the result is too long, or text for
/// its path has a `..` segment.
pub fn write_location<'a>(
    record: &Record,
    query: &[u8],
    get_text: impl Fn(&TargetPart) -> &'a [u8],
    traversal_detector: &mut TraversalDetector,
    out: &mut Vec<u8>,
) -> Option<()> {
    out.clear();
    if record.has_literal_target() {
        out.extend_from_slice(record.target);
    } else {
        write_parts(record.target, get_text, traversal_detector, out)?;
        protect_origin(get_origin(record.target).len(), out);
    }
    if !query.is_empty() {
        forward_query(record.query_forwarding(), query, out);
    }
    (out.len() <= MAX_LOCATION_BYTES).then_some(())
}

fn write_parts<'a>(
    target: &[u8],
    get_text: impl Fn(&TargetPart) -> &'a [u8],
    traversal_detector: &mut TraversalDetector,
    out: &mut Vec<u8>,
) -> Option<()> {
    let mut section = Section::Path;
    for part in iter_parts(target) {
        match part {
            StoredPart::Literal(literal) => {
                if literal.contains(&b'#') {
                    section = Section::Fragment;
                } else if section == Section::Path && literal.contains(&b'?') {
                    section = Section::Query;
                }
                out.extend_from_slice(literal);
            }
            StoredPart::Variable(part) => {
                let escape_set = match (section, &part) {
                    (Section::Path, _) => PATH_ESCAPE_SET,
                    (Section::Fragment, _) | (_, TargetPart::RequestQuery) => QUERY_ESCAPE_SET,
                    (Section::Query, _) => PARAMETER_ESCAPE_SET,
                };
                let text = get_text(&part);
                if section == Section::Path && traversal_detector.has_path_traversal(text) {
                    return None;
                }
                append_escaped(text, escape_set, out);
            }
        }
        if out.len() > MAX_LOCATION_BYTES {
            return None;
        }
    }
    Some(())
}

/// Makes the path start at `origin_length`, which is 0 for a relative target.
fn protect_origin(origin_length: usize, out: &mut Vec<u8>) {
    if origin_length > 0 {
        if !matches!(out.get(origin_length), None | Some(b'/' | b'?' | b'#')) {
            out.insert(origin_length, b'/');
        }
        return;
    }
    match out
        .iter()
        .take_while(|byte| matches!(byte, b'/' | b'\\'))
        .count()
    {
        0 => out.insert(0, b'/'),
        slash_count => {
            out.drain(1..slash_count);
            out[0] = b'/';
        }
    }
}

fn forward_query(forwarding: QueryForwarding, query: &[u8], out: &mut Vec<u8>) {
    let target_length = out.len();
    let fragment_start = memchr::memchr(b'#', out).unwrap_or(target_length);
    let query_start = memchr::memchr(b'?', &out[..fragment_start]).map(|index| index + 1);
    let mut separator: &[u8] = match query_start {
        None => b"?",
        Some(start) if start == fragment_start => b"",
        Some(_) => b"&",
    };
    match (forwarding, query_start) {
        (QueryForwarding::Drop, _) | (QueryForwarding::IfTargetHasNoQuery, Some(_)) => return,
        (QueryForwarding::Merge, Some(query_start)) => {
            for (index, pair) in split_query(query).enumerate() {
                let name = split_at_byte(pair, b'=').0;
                let has_name = |target_pair| split_at_byte(target_pair, b'=').0 == name;
                // Each comparison scans the target's query, so their number is bounded.
                if index >= MAX_REQUEST_PARAMETERS
                    || !split_query(&out[query_start..fragment_start]).any(has_name)
                {
                    out.extend_from_slice(std::mem::replace(&mut separator, b"&"));
                    append_escaped(pair, QUERY_ESCAPE_SET, out);
                }
            }
        }
        _ => {
            out.extend_from_slice(separator);
            append_escaped(query, QUERY_ESCAPE_SET, out);
        }
    }
    out[fragment_start..].rotate_left(target_length - fragment_start);
}

pub fn append_escaped(text: &[u8], escape_set: &'static AsciiSet, out: &mut Vec<u8>) {
    for chunk in percent_encode(text, escape_set) {
        out.extend_from_slice(chunk.as_bytes());
    }
}

/// Splits a `Location` into its host, which is empty if it is relative, and the rest. Returns `None`
/// if a browser would not request it from the default HTTP or HTTPS port.
pub fn split_location(location: &[u8]) -> Option<(&[u8], &[u8])> {
    if location.starts_with(b"/") {
        return Some((&[], location));
    }
    let (origin, rest) = location.split_at(get_origin(location).len());
    let (scheme, authority) = split_at_byte(origin, b':');
    let default_port: &[u8] = match scheme {
        _ if scheme.eq_ignore_ascii_case(b"https") => b":443",
        _ if scheme.eq_ignore_ascii_case(b"http") => b":80",
        _ => return None,
    };
    let host = authority.strip_prefix(b"//")?;
    let host = host.strip_suffix(default_port).unwrap_or(host);
    (!host.contains(&b':')).then_some((host, rest))
}
