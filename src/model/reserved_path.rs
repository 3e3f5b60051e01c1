//! Reserved paths: those whose content third parties attribute to the domain's operator, such as
//! ACME challenges, `robots.txt` and site verification files.
//!
//! Only links of the owner `admin` are served at them. A path is classified by its first segment,
//! after every normalization that key lookup applies, so an unreserved code cannot match a reserved
//! path.

use percent_encoding::percent_decode_str;

use super::key::fold_case;
use super::{Link, Owner};

/// A route of the server. A link that already has this code can still be renamed or deleted.
pub const YOURLS_PATH: &str = "/yourls-api.php";

/// First path segments, in lower case. `*` matches any text.
const RESERVED_PATTERNS: [&str; 22] = [
    ".well-known",
    "robots.txt",
    "favicon.*",
    "apple-touch-icon*.png",
    "sitemap*.xml",
    "sitemap*.xml.gz",
    "sitemap.txt",
    "security.txt",
    "humans.txt",
    "llms*.txt",
    "ads.txt",
    "app-ads.txt",
    "sellers.json",
    "crossdomain.xml",
    "clientaccesspolicy.xml",
    "browserconfig.xml",
    "apple-app-site-association",
    "autodiscover",
    "bingsiteauth.xml",
    "google*.html",
    "yandex_*.html",
    "baidu_verify_*.html",
];
/// A longer segment is truncated. No code, even with trailing punctuation, is that long.
const MAX_SEGMENT_BYTES: usize = 320;

/// Whether `path` is reserved. It may be a code or a raw request path. Does not allocate.
pub fn is_reserved_path(path: &str) -> bool {
    let segment_bytes = percent_decode_str(path)
        .skip_while(|&byte| byte == b'/')
        .take_while(|&byte| byte != b'/');
    let mut decoded_buffer = [0; MAX_SEGMENT_BYTES];
    let decoded = fill_buffer(&mut decoded_buffer, segment_bytes);
    let characters = decoded
        .utf8_chunks()
        .flat_map(|chunk| fold_case(chunk.valid()));
    let mut folded_buffer = [0; MAX_SEGMENT_BYTES];
    let to_byte = |character| u8::try_from(character).unwrap_or(u8::MAX);
    let mut name = fill_buffer(&mut folded_buffer, characters.map(to_byte));
    while let [remainder @ .., b' '..=b'/' | b':'..=b'@' | b']'] = name {
        name = remainder;
    }
    RESERVED_PATTERNS
        .iter()
        .any(|pattern| match pattern.split_once('*') {
            Some((prefix, suffix)) => (name.strip_prefix(prefix.as_bytes()))
                .is_some_and(|remainder| remainder.ends_with(suffix.as_bytes())),
            None => name == pattern.as_bytes(),
        })
}

/// Whether a link of `owner` may be served at `code`.
pub fn may_serve_code(owner: &str, code: &str) -> bool {
    owner == Owner::ADMIN.as_str() || !is_reserved_path(code)
}

impl Link {
    /// Whether this link is at a reserved path and has another owner than `admin`. Such a link is
    /// not served and reserves no code.
    pub fn violates_reservation(&self) -> bool {
        !may_serve_code(self.owner.as_str(), self.code.as_str())
    }
}

fn fill_buffer(buffer: &mut [u8], bytes: impl Iterator<Item = u8>) -> &[u8] {
    let length = (buffer.iter_mut().zip(bytes))
        .map(|(slot, byte)| *slot = byte)
        .count();
    &buffer[..length]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_reserved_path_is_detected() {
        for path in [
            ".well-known",
            "//%2Ewell-known%2Facme-challenge/token",
            ".well-\u{212a}nown/x",
            "ROBOTS.TXT).",
            "robot\u{17f}.txt",
            "fav\u{131}con.ico",
            "apple-touch-icon-120x120.png",
            "google0123456789abcdef.html",
        ] {
            assert!(is_reserved_path(path), "{path}");
        }
        for path in [
            "",
            "robots",
            "well-known",
            "docs/robots.txt",
            "google",
            "ads.txt한",
        ] {
            assert!(!is_reserved_path(path), "{path}");
        }
    }
}
