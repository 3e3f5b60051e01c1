//! Appends a request's path suffix and query string to the target URL.
//!
//! For any request, the result keeps the target's host, stays below its path, keeps its query
//! parameters, and is visible ASCII.

use std::hash::{BuildHasher, Hasher};

use foldhash::quality::RandomState;
use memchr::memchr;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use super::liveness::LinkError;
use crate::model::{MAX_TARGET_BYTES, TraversalDetector};
use crate::safety::UrlFilter;

const PERCENT_ENCODE_SET: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'<')
    .add(b'>')
    .add(b'\\');

/// Reuses its buffers, so that forwarding does not allocate.
#[derive(Default)]
pub(super) struct Forwarder {
    location: Vec<u8>,
    hasher: RandomState,
    /// The sorted hashes of the target's query parameter names.
    target_name_hashes: Vec<u64>,
    traversal_detector: TraversalDetector,
}

impl Forwarder {
    /// Returns `target` with `path` and `query` appended, unless `url_filter` blocks the result.
    #[inline]
    pub fn build_allowed_location<'a>(
        &'a mut self,
        target: &'a [u8],
        path: Option<&str>,
        query: Option<&str>,
        url_filter: &UrlFilter,
    ) -> Result<&'a [u8], LinkError> {
        let location = self.build_location(target, path, query)?;
        if (path.is_some() || query.is_some()) && url_filter.is_blocklisted(location) {
            return Err(LinkError::Blocked);
        }
        Ok(location)
    }

    #[inline]
    fn build_location<'a>(
        &'a mut self,
        target: &'a [u8],
        path: Option<&str>,
        query: Option<&str>,
    ) -> Result<&'a [u8], LinkError> {
        if path.is_none() && query.is_none() {
            return Ok(target);
        }
        let (without_fragment, fragment) =
            target.split_at(memchr(b'#', target).unwrap_or(target.len()));
        let (base, target_query) = without_fragment
            .split_at(memchr(b'?', without_fragment).unwrap_or(without_fragment.len()));
        self.location.clear();
        self.location.extend_from_slice(base);
        if let Some(path) = path {
            self.append_path(path)?;
        }
        self.location.extend_from_slice(target_query);
        if let Some(query) = query {
            self.append_query(target_query, query.as_bytes());
        }
        self.location.extend_from_slice(fragment);
        if self.location.len() > MAX_TARGET_BYTES {
            Err(LinkError::TooLong)
        } else {
            Ok(&self.location)
        }
    }

    fn append_path(&mut self, path: &str) -> Result<(), LinkError> {
        if self.traversal_detector.has_path_traversal(path.as_bytes()) {
            return Err(LinkError::PathTraversal);
        }
        if !self.location.ends_with(b"/") {
            self.location.push(b'/');
        }
        // If the target is `/`, a second slash would form a protocol-relative URL.
        self.append_encoded(path.trim_start_matches('/').as_bytes());
        Ok(())
    }

    fn append_query(&mut self, target_query: &[u8], query: &[u8]) {
        let target_parameters = target_query.strip_prefix(b"?").unwrap_or_default();
        self.target_name_hashes.clear();
        let pairs = target_parameters
            .split(|&byte| byte == b'&')
            .filter(|pair| !pair.is_empty());
        (self.target_name_hashes).extend(pairs.map(|pair| hash_parameter_name(&self.hasher, pair)));
        self.target_name_hashes.sort_unstable();
        let mut separator = match target_query {
            [] => &b"?"[..],
            [b'?'] | [.., b'&'] => b"",
            _ => b"&",
        };
        for pair in query
            .split(|&byte| byte == b'&')
            .filter(|pair| !pair.is_empty())
        {
            let hash_name = || hash_parameter_name(&self.hasher, pair);
            if self.target_name_hashes.is_empty()
                || self.target_name_hashes.binary_search(&hash_name()).is_err()
            {
                self.location
                    .extend_from_slice(std::mem::replace(&mut separator, b"&"));
                self.append_encoded(pair);
            }
        }
    }

    fn append_encoded(&mut self, text: &[u8]) {
        for encoded in percent_encode(text, PERCENT_ENCODE_SET) {
            self.location.extend_from_slice(encoded.as_bytes());
        }
    }
}

/// Returns the same hash for every encoding of the parameter name in `pair`.
fn hash_parameter_name(hasher: &RandomState, pair: &[u8]) -> u64 {
    let name = &pair[..pair
        .iter()
        .position(|&byte| byte == b'=')
        .unwrap_or(pair.len())];
    let mut hasher = hasher.build_hasher();
    percent_decode(name).for_each(|byte| hasher.write_u8(if byte == b'+' { b' ' } else { byte }));
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_location(
        target: &str,
        path: Option<&str>,
        query: Option<&str>,
    ) -> Result<String, LinkError> {
        let mut forwarder = Forwarder::default();
        forwarder
            .build_location(target.as_bytes(), path, query)
            .map(|bytes| String::from_utf8_lossy(bytes).into())
    }

    #[test]
    fn query_is_appended_without_overriding_target_parameters() {
        for (target, query, location) in [
            (
                "h://e/p?x=1#f",
                "my%20k=1&t=1&t=2&flag",
                "h://e/p?x=1&my%20k=1&t=1&t=2&flag#f",
            ),
            (
                "h://e/p?x=1&a+b",
                "%78=2&a%20b=3&x&y=ä\"",
                "h://e/p?x=1&a+b&y=%C3%A4%22",
            ),
            ("h://e/p#f?g", "g", "h://e/p?g#f?g"),
            ("h://e/p?", "&a", "h://e/p?a"),
            ("h://e/p", "", "h://e/p"),
        ] {
            assert_eq!(
                build_location(target, None, Some(query)).as_deref(),
                Ok(location)
            );
        }
    }

    #[test]
    fn path_is_appended_below_target_path() {
        for (target, path, location) in [
            ("h://e/docs?v=1", "x/y", "h://e/docs/x/y?v=1"),
            ("h://e/", "/evil.example/a..b", "h://e/evil.example/a..b"),
            ("/", "\\evil.example", "/%5Cevil.example"),
        ] {
            assert_eq!(
                build_location(target, Some(path), None).as_deref(),
                Ok(location)
            );
        }
    }

    #[test]
    fn path_traversal_is_rejected_in_every_encoding() {
        for path in [
            "..",
            "x/../..",
            "%2e%2E/a",
            ".%2e",
            "..%2fa",
            "..\\a",
            "..;/a",
            "%252e%252e/a",
            "..%20/",
        ] {
            assert_eq!(
                build_location("h://e/docs", Some(path), None),
                Err(LinkError::PathTraversal),
                "{path}"
            );
        }
    }
}
