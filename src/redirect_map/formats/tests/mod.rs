//! Each test parses a file, compiles its rules and sends requests to the map.

mod apache;
mod cloudflare;
mod haproxy;
mod netlify;
mod nginx;
mod tables;
mod vercel;

use super::{MapFormat, ParseOptions, parse};
use crate::redirect_map::{Diagnostic, MapRequest, MatchBuffers, RedirectMap};

const DOMAIN: &str = "old.test";
const OPTIONS: ParseOptions = ParseOptions {
    format: None,
    default_status: None,
    host: Some(DOMAIN),
};

struct TestMap {
    map: RedirectMap,
    diagnostics: Vec<Diagnostic>,
}

/// Parses `file` for [`DOMAIN`], and asserts that it is detected as `expected_format`.
#[track_caller]
fn parse_map(expected_format: MapFormat, file: impl AsRef<[u8]>) -> TestMap {
    parse_map_with(OPTIONS, expected_format, file)
}

#[track_caller]
fn parse_map_with(
    options: ParseOptions,
    expected_format: MapFormat,
    file: impl AsRef<[u8]>,
) -> TestMap {
    let parsed = parse(file.as_ref(), options).unwrap();
    assert_eq!(
        parsed.format,
        expected_format,
        "{}",
        String::from_utf8_lossy(file.as_ref())
    );
    TestMap {
        map: RedirectMap::compile(parsed.rules).unwrap(),
        diagnostics: parsed.diagnostics,
    }
}

#[track_caller]
fn assert_file_error(file: impl AsRef<[u8]>, expected: &str) {
    let message = parse(file.as_ref(), OPTIONS).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

impl TestMap {
    /// A request is a path with an optional host. A response is a status and a location, or `none`.
    #[track_caller]
    fn assert_responses(&self, cases: &[(&str, &str)]) -> &Self {
        let mut buffers = MatchBuffers::default();
        for &(url, expected) in cases {
            let (host, target) = url.split_at(url.find('/').unwrap());
            let host = if host.is_empty() { DOMAIN } else { host };
            let request = MapRequest {
                is_subdomain: host != DOMAIN,
                ..MapRequest::from_target(host.as_bytes(), target.as_bytes())
            };
            let response = self
                .map
                .find(&mut buffers, request)
                .map_or("none".into(), |found| {
                    format!(
                        "{} {}",
                        found.status,
                        String::from_utf8_lossy(found.location)
                    )
                });
            assert_eq!(
                response.trim_end(),
                expected,
                "{url}: {:#?}",
                self.diagnostics
            );
        }
        self
    }

    /// Each of `expected` is the start of a diagnostic, such as `3: error`, and a part of its message.
    #[track_caller]
    fn assert_diagnostics(&self, expected: &[(&str, &str)]) -> &Self {
        let messages: Vec<_> = self.diagnostics.iter().map(Diagnostic::to_string).collect();
        assert_eq!(messages.len(), expected.len(), "{messages:#?}");
        for (message, (prefix, part)) in messages.iter().zip(expected) {
            assert!(
                message.starts_with(&format!("line {prefix}")) && message.contains(part),
                "{messages:#?}"
            );
        }
        self
    }
}

#[test]
fn unreadable_file_is_rejected() {
    assert_file_error(b"PK\x03\x04", "workbook");
    assert_file_error("some notes\nand no rule\n", "cannot detect the format");
    assert_file_error("old,new\n/a,\"/b\n/c,/d\n", "line 2: a quote opens");
}

#[test]
fn map_limit_rejects_whole_file() {
    let rule_count = crate::redirect_map::limits::MAX_REGEXES + 1;
    let file: String = (0..rule_count)
        .map(|index| format!("^/{index}/\\d /a\n"))
        .collect();
    assert_file_error(file, &format!("line {rule_count}: the map has more than"));
}
