//! The links under test. A link's URL is derived from its number, so a response is validated
//! without a lookup.

use std::fmt;

use anyhow::{Result, ensure};

const URL_PREFIX: &[u8] = b"https://www.example.com/articles/";
const URL_SUFFIX: &[u8] = b"/how-links-get-short?utm_source=newsletter";
pub const DIGIT_COUNT: usize = 12;
/// The byte offset of the link number in a URL.
pub const DIGITS_OFFSET: usize = URL_PREFIX.len();
const URL_BYTES: usize = DIGITS_OFFSET + DIGIT_COUNT + URL_SUFFIX.len();
const MAX_CODE_BYTES: usize = 15;

/// A link number as zero-padded ASCII digits, as it appears in the URL.
pub type Digits = [u8; DIGIT_COUNT];

pub fn encode_digits(mut number: u64) -> Digits {
    let mut digits = [b'0'; DIGIT_COUNT];
    for digit in digits.iter_mut().rev() {
        *digit += (number % 10) as u8;
        number /= 10;
    }
    digits
}

pub fn build_url_bytes(digits: &Digits) -> [u8; URL_BYTES] {
    let mut url = [0; URL_BYTES];
    url[..DIGITS_OFFSET].copy_from_slice(URL_PREFIX);
    url[DIGITS_OFFSET..][..DIGIT_COUNT].copy_from_slice(digits);
    url[DIGITS_OFFSET + DIGIT_COUNT..].copy_from_slice(URL_SUFFIX);
    url
}

pub fn build_url(number: u64) -> String {
    String::from_utf8_lossy(&build_url_bytes(&encode_digits(number))).into_owned()
}

/// A short code, stored inline so that reading it costs a single CPU cache miss.
#[derive(Clone, Copy)]
pub struct Code {
    bytes: [u8; MAX_CODE_BYTES],
    len: u8,
}

impl Code {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(
            (1..=MAX_CODE_BYTES).contains(&text.len())
                && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "{text:?} is not a code of 1 to {MAX_CODE_BYTES} ASCII characters"
        );
        let mut bytes = [0; MAX_CODE_BYTES];
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Ok(Self {
            bytes,
            len: text.len() as u8,
        })
    }

    /// The last `len` digits of `number` in base 36.
    pub fn from_base36(mut number: u64, len: u8) -> Self {
        let mut bytes = [0; MAX_CODE_BYTES];
        for byte in &mut bytes[..usize::from(len)] {
            *byte = b"0123456789abcdefghijklmnopqrstuvwxyz"[(number % 36) as usize];
            number /= 36;
        }
        Self { bytes, len }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(self.as_bytes()))
    }
}

/// The codes of links 0, 1, 2 and so on.
pub struct LinkSet {
    pub codes: Vec<Code>,
    /// Whether every code redirects to the URL of link 0, as on the baseline server.
    pub has_single_target: bool,
    /// The URL suffix that the stored target omits and that each request appends to the code.
    pub request_suffix: &'static str,
    /// The `Host` header, if it is not the server's address.
    pub host: Option<&'static str>,
    /// Whether a node records a click for each redirect.
    pub has_clicks: bool,
}

impl LinkSet {
    pub fn new(codes: Vec<Code>) -> Self {
        Self {
            codes,
            has_single_target: false,
            request_suffix: "",
            host: None,
            has_clicks: true,
        }
    }

    /// Returns the same paths as the sources of a redirect map on `host`.
    pub fn into_map_rules(self, host: &'static str) -> Self {
        Self {
            host: Some(host),
            has_clicks: false,
            ..self
        }
    }

    /// Links for a peer server. The codes are as long as carom's but lowercase: nginx's `map` is
    /// case-insensitive, and rejects a million carom codes because a few differ only in case.
    pub fn for_peer(count: usize) -> Self {
        // Coprime with 36, so the codes are unique.
        const STRIDE: u64 = 48_431_716_939;
        Self::new(
            (1..=count as u64)
                .map(|number| Code::from_base36(number * STRIDE, 7))
                .collect(),
        )
    }

    pub fn for_baseline(count: usize) -> Self {
        Self {
            has_single_target: true,
            ..Self::for_peer(count)
        }
    }

    /// Each link's code and URL.
    pub fn iter_code_urls(&self) -> impl Iterator<Item = (Code, String)> {
        self.codes
            .iter()
            .zip(0..)
            .map(|(code, number)| (*code, build_url(number)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn url_has_87_bytes_and_contains_link_number() {
        let url = build_url(1_234_567);
        assert_eq!(url.len(), 87);
        assert_eq!(&url[DIGITS_OFFSET..][..DIGIT_COUNT], "000001234567");
    }

    #[test]
    fn peer_codes_are_unique_ignoring_case() {
        let links = LinkSet::for_peer(50_000);
        let codes = links
            .codes
            .iter()
            .map(|code| code.as_bytes().to_ascii_lowercase());
        assert_eq!(codes.collect::<HashSet<_>>().len(), 50_000);
    }
}
