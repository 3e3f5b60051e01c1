//! The canonical URL form in which list entries and targets are compared.
//!
//! Canonicalization removes everything that can vary without changing the destination, and slightly
//! more: the scheme, the port, letter case, percent-encoding, repeated and trailing slashes, and
//! the fragment.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr};

use percent_encoding::percent_decode;
use url::Host;

use super::address::unmap_ipv4;

/// Bounds the lookup cost of a URL that consists of separators.
const MAX_PREFIXES: usize = 24;
const MAX_DECODE_PASSES: usize = 8;

/// `host/path?query`, where the path may be empty. The slash is always present, which distinguishes
/// a host's root URL from a domain entry.
pub struct CanonicalUrl<'a> {
    host: Cow<'a, str>,
    text: Vec<u8>,
    path_end: usize,
    /// Whether its path had a `..`.
    has_path_traversal: bool,
}

impl<'a> CanonicalUrl<'a> {
    /// Parses `url` with or without a scheme. Returns `None` if it has no host.
    pub fn parse(url: &'a str) -> Option<Self> {
        Self::parse_with_options(url, true)
    }

    /// Returns every interpretation of `url`. Any `..` that remains in a target is percent-encoded,
    /// and servers differ in whether they treat that as the parent directory or as a literal
    /// segment.
    pub(super) fn parse_variants(url: &'a str) -> impl Iterator<Item = Self> {
        let resolved = Self::parse(url);
        let has_path_traversal = resolved
            .as_ref()
            .is_some_and(|canonical| canonical.has_path_traversal);
        let unresolved = has_path_traversal
            .then(|| Self::parse_with_options(url, false))
            .flatten();
        resolved.into_iter().chain(unresolved)
    }

    fn parse_with_options(url: &'a str, resolve_parent_segments: bool) -> Option<Self> {
        let is_scheme = |text: &str| {
            text.bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte))
        };
        let remainder = match url.split_once(':') {
            Some((scheme, remainder)) if remainder.starts_with("//") && is_scheme(scheme) => {
                &remainder[2..]
            }
            _ => url,
        };
        let is_authority_end = |byte| matches!(byte, b'/' | b'\\' | b'?' | b'#');
        let (authority, remainder) = remainder.split_at(
            remainder
                .bytes()
                .position(is_authority_end)
                .unwrap_or(remainder.len()),
        );
        let (remainder, fragment) = remainder.split_once('#').unwrap_or((remainder, ""));
        let (path, query) = remainder.split_once('?').unwrap_or((remainder, ""));
        let host = authority.rsplit('@').next()?;
        let host = match host.rsplit_once(':') {
            Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => host,
            _ => host,
        };
        let host = canonicalize_host(host)?;

        let mut text = Vec::with_capacity(url.len() + 1);
        text.extend_from_slice(host.as_bytes());
        let mut has_path_traversal = false;
        for segment in decode_repeatedly(path).split(|byte| matches!(byte, b'/' | b'\\')) {
            match segment {
                b"" | b"." => {}
                b".." if resolve_parent_segments => {
                    text.truncate(memchr::memrchr(b'/', &text).unwrap_or(text.len()));
                    has_path_traversal = true;
                }
                _ => {
                    text.push(b'/');
                    text.extend_from_slice(segment);
                }
            }
        }
        let is_root = text.len() == host.len();
        if is_root {
            text.push(b'/');
        }
        let path_end = text.len();
        // The root's fragment is kept: otherwise one page of a single-page application would match
        // the whole host.
        let (separator, suffix) = match query {
            "" if is_root => (b'#', fragment),
            _ => (b'?', query),
        };
        if !suffix.is_empty() {
            text.push(separator);
            text.extend_from_slice(&decode_repeatedly(suffix));
        }
        text.make_ascii_lowercase();
        Some(Self {
            host,
            text,
            path_end,
            has_path_traversal,
        })
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.text
    }

    /// Returns the host and all its parent domains, shortest first.
    pub(super) fn domain_suffixes(&self) -> impl Iterator<Item = &str> {
        let host = self.host();
        let dots = memchr::memrchr_iter(b'.', host.as_bytes()).take(MAX_PREFIXES);
        dots.map(|index| &host[index + 1..]).chain([host])
    }

    /// Returns the prefixes that match this URL: the host's root, each parent directory, the path,
    /// the path with each leading run of query parameters, and the whole URL.
    pub(super) fn url_prefixes(&self) -> impl Iterator<Item = &[u8]> {
        let find_separators = |byte, start, end| {
            memchr::memchr_iter(byte, &self.text[start..end])
                .take(MAX_PREFIXES)
                .map(move |index| start + index)
        };
        let (root_end, text_end) = (self.host.len() + 1, self.text.len());
        (std::iter::once(root_end).chain(find_separators(b'/', root_end, self.path_end)))
            .chain((root_end < self.path_end).then_some(self.path_end))
            .chain(find_separators(b'&', self.path_end, text_end))
            .chain((self.path_end < text_end).then_some(text_end))
            .map(|end| &self.text[..end])
    }
}

/// Converts `text` to lowercase punycode without leading or trailing dots. An IP address is
/// converted to its standard notation.
pub fn canonicalize_host(text: &str) -> Option<Cow<'_, str>> {
    let text = text.trim_matches('.');
    // Fast path: nearly every host is already canonical, and the URL parser is several times
    // slower.
    let is_canonical_byte = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
    let last_label = text.rsplit('.').next()?;
    let is_domain_name = last_label.starts_with(|character: char| character.is_ascii_lowercase());
    if text.bytes().all(is_canonical_byte) && (is_domain_name || text.parse::<Ipv4Addr>().is_ok()) {
        return Some(text.into());
    }
    let host = match Host::parse(text).ok()? {
        Host::Domain(name) => name.trim_matches('.').to_owned(),
        Host::Ipv4(v4) => v4.to_string(),
        Host::Ipv6(v6) => match unmap_ipv4(v6.into()) {
            IpAddr::V4(v4) => v4.to_string(),
            IpAddr::V6(v6) => format!("[{v6}]"),
        },
    };
    (!host.is_empty()).then_some(host.into())
}

/// Percent-decodes `text` up to `MAX_DECODE_PASSES` times, to remove nested encoding.
fn decode_repeatedly(text: &str) -> Cow<'_, [u8]> {
    let mut bytes = Cow::Borrowed(text.as_bytes());
    for _ in 0..MAX_DECODE_PASSES {
        match memchr::memchr(b'%', &bytes).map(|_| percent_decode(&bytes).into()) {
            Some(Cow::Owned(decoded)) => bytes = Cow::Owned(decoded),
            _ => break,
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn canonicalize(url: &str) -> Option<String> {
        CanonicalUrl::parse(url).map(|url| String::from_utf8_lossy(url.as_bytes()).into_owned())
    }

    #[test]
    fn equivalent_urls_have_same_canonical_form() {
        for (url, expected) in [
            ("HTTPS://u:p@Bad.Example.:8443/A/", "bad.example/a"),
            ("bad.example\\x//./y/../%2561#top", "bad.example/x/a"),
            ("http://bücher.example/ä", "xn--bcher-kva.example/ä"),
            ("http://b%61d。example。?Q=%41", "bad.example/?q=a"),
            ("http://0xC0.0.513/../..", "192.0.2.1/"),
            ("http://[::ffff:c000:201]:80", "192.0.2.1/"),
            ("http://[2001:DB8:0::1]/", "[2001:db8::1]/"),
            (
                "bad.example/?to=https://a.example",
                "bad.example/?to=https://a.example",
            ),
            ("https://app.example/#/page", "app.example/#/page"),
        ] {
            assert_eq!(canonicalize(url).as_deref(), Some(expected), "{url}");
        }
    }

    #[test]
    fn url_yields_parent_domains_and_path_prefixes() {
        let url = CanonicalUrl::parse("https://a.b.example/x/y?p=1&q=2").unwrap();
        assert!(
            url.domain_suffixes()
                .eq(["example", "b.example", "a.b.example"])
        );
        let paths = url.url_prefixes().map(|prefix| &prefix[url.host().len()..]);
        assert!(paths.eq(["/", "/x", "/x/y", "/x/y?p=1", "/x/y?p=1&q=2"].map(str::as_bytes)));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..ProptestConfig::with_cases(2000)
        })]

        /// A list contains raw URLs, whereas a link contains the normalized URL that a browser
        /// would send.
        #[test]
        fn raw_and_normalized_urls_have_same_canonical_form(
            url in "https?://[a-bA-Bü0-1x.]{1,6}(:8[01])?(/[aB%25é\"{'. ]{0,4}[aB]|/\\.\\.?){0,3}([?#][aB&=%25é'\"]{0,5})?"
        ) {
            if let Ok(normalized) = url::Url::parse(&url) {
                prop_assert_eq!(canonicalize(&url), canonicalize(normalized.as_str()));
            }
        }
    }
}
