//! The key that identifies a link in the database, the change log and both caches.
//!
//! A key is `code`, or `code@host` on a registered domain. A case-insensitive link also has a
//! case-folded key: the same in lower case, prefixed with `@`. No code contains `@`.

use std::fmt;
use std::str::FromStr;

use super::{Code, is_reserved_path};

const KEY_SEPARATOR: char = '@';
pub(super) const MAX_HOST_BYTES: usize = 253;

/// A registered host name, or the default domain.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Domain(String);

impl Domain {
    /// Skips validation, for a stored host. An empty `host` is the default domain.
    pub(crate) fn new_unchecked(host: &str) -> Self {
        Self(host.to_owned())
    }

    /// `None` for the default domain.
    pub fn host(&self) -> Option<&str> {
        (!self.0.is_empty()).then_some(&self.0)
    }
}

/// Normalizes the host to lower case and punycode, without a trailing dot.
impl FromStr for Domain {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_host_char = |c: char| c.is_ascii_alphanumeric() || "-._[]:".contains(c);
        (url::Host::parse(text.trim().trim_end_matches('.'))
            .ok()
            .map(|host| host.to_string()))
        .filter(|host| host.len() <= MAX_HOST_BYTES && host.chars().all(is_host_char))
        .map(Self)
        .ok_or("must be a host name without a scheme or port, such as go.example.com")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkKey(String);

impl LinkKey {
    pub fn new_exact(domain: &Domain, code: &Code) -> Self {
        let mut key = String::new();
        write_key(&mut key, domain, code.as_str(), false);
        Self(key)
    }

    pub fn new_case_folded(domain: &Domain, code: &Code) -> Self {
        let mut key = String::new();
        write_key(&mut key, domain, code.as_str(), true);
        Self(key)
    }

    /// Skips validation, for a stored key or the key of a [`Candidate`](super::Candidate).
    pub(crate) fn new_unchecked(text: &str) -> Self {
        Self(text.to_owned())
    }

    /// The domain and the code of a stored exact key.
    pub(crate) fn split_domain_and_code(text: &str) -> (Domain, Code) {
        let (code, host) = text.split_once(KEY_SEPARATOR).unwrap_or((text, ""));
        (Domain::new_unchecked(host), Code::new_unchecked(code))
    }

    /// The code and the registered host of an exact or case-folded key.
    pub fn split_code_and_host(key: &str) -> (&str, Option<&str>) {
        let key = key.trim_start_matches(KEY_SEPARATOR);
        key.split_once(KEY_SEPARATOR)
            .map_or((key, None), |(code, host)| (code, Some(host)))
    }

    /// Returns the code of an exact key, and an empty string for a case-folded one.
    pub fn strip_host(key: &str) -> &str {
        key.split_once(KEY_SEPARATOR).map_or(key, |(code, _)| code)
    }

    /// Whether a request path contains `@`, and so could be mistaken for the key of another
    /// domain's link.
    #[inline]
    pub fn contains_separator(path: &str) -> bool {
        path.bytes().any(|byte| byte == KEY_SEPARATOR as u8)
    }

    /// Returns the key's code, case-folded.
    pub fn to_case_folded_code(&self) -> String {
        let mut folded_code = String::new();
        match self.0.strip_prefix(KEY_SEPARATOR) {
            Some(key) => folded_code.push_str(Self::split_domain_and_code(key).1.as_str()),
            None => push_case_folded(
                &mut folded_code,
                Self::split_domain_and_code(&self.0).1.as_str(),
            ),
        }
        folded_code
    }

    /// Whether the key's code is a reserved path.
    pub fn is_reserved(&self) -> bool {
        is_reserved_path(Self::strip_host(self.0.trim_start_matches(KEY_SEPARATOR)))
    }

    pub fn is_case_folded(&self) -> bool {
        Self::is_case_folded_text(&self.0)
    }

    pub fn is_case_folded_text(key: &str) -> bool {
        key.starts_with(KEY_SEPARATOR)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Display for LinkKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Whether a path, a code or a key has more than one segment.
#[inline]
pub fn is_nested(text: &str) -> bool {
    text.bytes().any(|byte| byte == b'/')
}

pub(super) fn write_key(buffer: &mut String, domain: &Domain, code: &str, is_case_folded: bool) {
    buffer.clear();
    if is_case_folded {
        buffer.push(KEY_SEPARATOR);
        push_case_folded(buffer, code);
    } else {
        buffer.push_str(code);
    }
    if let Some(host) = domain.host() {
        buffer.push(KEY_SEPARATOR);
        buffer.push_str(host);
    }
}

pub(super) fn push_case_folded(buffer: &mut String, code: &str) {
    if code.is_ascii() {
        let start = buffer.len();
        buffer.push_str(code);
        buffer[start..].make_ascii_lowercase();
    } else {
        buffer.extend(fold_case(code));
    }
}

pub(super) fn fold_case(text: &str) -> impl Iterator<Item = char> {
    // Convert to upper case first, so that both Greek lower-case sigmas fold to the same character.
    text.chars()
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
}
