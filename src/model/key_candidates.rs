//! The candidate keys for a request path, in priority order.
//!
//! 1. The path itself, then the path without trailing punctuation from the surrounding text.
//! 2. The same, case-folded.
//! 3. Its prefixes, longest first, for links that forward the remaining path.

use std::iter::successors;
use std::ops::ControlFlow;

use memchr::{memchr, memchr_iter};
use percent_encoding::percent_decode_str;

use super::Domain;
use super::code::{MAX_CODE_BYTES, NFC, validate_code};
use super::key::{is_nested, push_case_folded, write_key};

/// A code that forwards paths has at most this many segments, which bounds the lookups per request.
pub const MAX_FORWARDING_SEGMENTS: usize = 4;
/// The maximum number of trailing punctuation characters to trim, as in `(see /a).`
const MAX_TRAILING_PUNCTUATION: usize = 4;
const TRAILING_PUNCTUATION: [char; 12] =
    ['/', '.', ',', ')', ']', '>', '!', ';', ':', '\'', '"', ' '];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate<'k, 'p> {
    pub key: &'k str,
    /// Increases with each candidate of a path, and does not depend on which are skipped. 0 is the
    /// exact key of the whole path.
    pub rank: usize,
    /// The raw path after the code and its slash. Only a link that forwards paths matches a
    /// candidate that has one.
    pub path_suffix: Option<&'p str>,
}

/// Reuses its buffers, so that generating candidates does not allocate.
#[derive(Default)]
pub struct KeyCandidates {
    decoder: PathDecoder,
    key: String,
    folded_code: String,
}

impl KeyCandidates {
    /// Splits `path` into its first segment and the suffix, if that segment is the only candidate
    /// without a slash. Returns `None` if full candidate generation is needed, as for `a/` or
    /// `ä/b`.
    #[inline]
    pub fn split_first_segment(path: &str) -> Option<(&str, &str)> {
        let slash_index = path
            .bytes()
            .position(|byte| byte == b'/' || !byte.is_ascii())?;
        let is_plain = matches!(path.as_bytes()[slash_index..], [b'/', next, ..] if next.is_ascii_alphanumeric());
        is_plain.then(|| (&path[..slash_index], &path[slash_index + 1..]))
    }

    /// Calls `on_candidate` for each candidate of `path`, the raw request path without its leading
    /// slash.
    pub fn for_each_candidate<'p, T>(
        &mut self,
        domain: &Domain,
        path: &'p str,
        on_candidate: impl FnMut(Candidate<'_, 'p>) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        self.for_each_candidate_filtered(domain, path, |_| true, on_candidate)
    }

    /// Skips codes with a slash for which `may_exist` is false. `may_exist` receives an ASCII code
    /// unchanged, and any other code case-folded.
    pub fn for_each_candidate_filtered<'p, T>(
        &mut self,
        domain: &Domain,
        path: &'p str,
        may_exist: impl Fn(&str) -> bool,
        mut on_candidate: impl FnMut(Candidate<'_, 'p>) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        let mut emit_candidate = |code: &str, is_case_folded, path_suffix, rank| {
            write_key(&mut self.key, domain, code, is_case_folded);
            on_candidate(Candidate {
                key: &self.key,
                rank,
                path_suffix,
            })
        };
        let mut is_code = |text: &&str| {
            let mut is_possible = || {
                if text.is_ascii() {
                    return may_exist(text);
                }
                self.folded_code.clear();
                push_case_folded(&mut self.folded_code, text);
                may_exist(&self.folded_code)
            };
            (!is_nested(text) || is_possible()) && validate_code(text).is_ok()
        };
        let decoded_path = self.decoder.decode(path);
        let mut trimmed = successors(decoded_path, |code| code.strip_suffix(TRAILING_PUNCTUATION));
        let codes =
            [(); 1 + MAX_TRAILING_PUNCTUATION].map(|()| trimmed.next().filter(&mut is_code));
        let mut rank = 0;
        for is_case_folded in [false, true] {
            for code in codes {
                if let Some(code) = code {
                    emit_candidate(code, is_case_folded, None, rank)?;
                }
                rank += 1;
            }
        }
        let mut slashes = memchr_iter(b'/', path.as_bytes());
        let slashes = [(); MAX_FORWARDING_SEGMENTS].map(|()| slashes.next());
        for slash_index in slashes.into_iter().rev().flatten() {
            let (prefix, path_suffix) = (&path[..slash_index], Some(&path[slash_index + 1..]));
            if let Some(code) = self.decoder.decode(prefix).filter(&mut is_code) {
                emit_candidate(code, false, path_suffix, rank)?;
                emit_candidate(code, true, path_suffix, rank + 1)?;
            }
            rank += 2;
        }
        ControlFlow::Continue(())
    }
}

#[derive(Default)]
struct PathDecoder {
    unescaped: Vec<u8>,
    normalized: String,
}

impl PathDecoder {
    /// Percent-decodes `path` and normalizes it to NFC. Returns `None` for invalid UTF-8 or a
    /// path too long for a code.
    fn decode<'a>(&'a mut self, path: &'a str) -> Option<&'a str> {
        if path.len() > 9 * (MAX_CODE_BYTES + MAX_TRAILING_PUNCTUATION) {
            return None;
        }
        if path.is_ascii() && memchr(b'%', path.as_bytes()).is_none() {
            return Some(path);
        }
        self.unescaped.clear();
        self.unescaped.extend(percent_decode_str(path));
        self.normalized.clear();
        NFC.normalize_to(str::from_utf8(&self.unescaped).ok()?, &mut self.normalized)
            .ok()?;
        Some(&self.normalized)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collect_candidates(host: &str, path: &str) -> Vec<String> {
        let mut keys = Vec::new();
        let _ = KeyCandidates::default().for_each_candidate::<()>(
            &Domain::new_unchecked(host),
            path,
            |Candidate {
                 key, path_suffix, ..
             }| {
                keys.push(path_suffix.map_or(key.to_owned(), |path_suffix| {
                    format!("{key} + {path_suffix}")
                }));
                ControlFlow::Continue(())
            },
        );
        keys
    }

    #[test]
    fn all_encodings_yield_nfc_code() {
        for path in [
            "한",
            "%ED%95%9C",
            "%ed%95%9c",
            "%E1%84%92%E1%85%A1%E1%86%AB",
        ] {
            assert_eq!(collect_candidates("", path), ["한", "@한"]);
        }
    }

    #[test]
    fn invalid_path_yields_no_candidates() {
        for path in [
            "%ff",
            "%00",
            "%zz",
            "a@example.com",
            "a%40example.com",
            "@a",
        ] {
            assert_eq!(collect_candidates("", path), [""; 0], "{path}");
        }
    }

    #[test]
    fn candidates_are_ordered_exact_trimmed_folded_prefix() {
        assert_eq!(collect_candidates("", "A.),"), ["A.", "A", "@a.", "@a"]);
        assert_eq!(
            collect_candidates("h", "A/b/%ff"),
            ["A/b@h + %ff", "@a/b@h + %ff", "A@h + b/%ff", "@a@h + b/%ff"]
        );
    }

    #[test]
    fn first_segment_is_only_candidate_without_slash() {
        let fragments = [
            "a", "B", "a/", "B/", "/", ".", ")", "ä", "%2F", "%29", "%41", "+",
        ];
        let (mut rng, mut split_count) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let length = rng.usize(..7);
            let path: String = (0..length)
                .map(|_| rng.choice(fragments).unwrap())
                .collect();
            // Only a segment that is a valid code without decoding can be in a cache.
            let split = KeyCandidates::split_first_segment(&path)
                .filter(|(code, _)| validate_code(code).is_ok());
            let Some((code, path_suffix)) = split else {
                continue;
            };
            let mut keys = collect_candidates("", &path);
            keys.retain(|key| !is_nested(key.split(" + ").next().unwrap()));
            let folded_key = format!("@{}", code.to_lowercase());
            assert_eq!(
                keys,
                [code, &folded_key].map(|key| format!("{key} + {path_suffix}"))
            );
            split_count += 1;
        }
        assert!(split_count > 100, "{split_count}");
    }

    #[test]
    fn deep_path_yields_bounded_candidate_count() {
        assert_eq!(
            collect_candidates("", &"a/".repeat(1000)).len(),
            2 * MAX_FORWARDING_SEGMENTS
        );
    }
}
