//! Extracts the host from a `Referer` header. The event loop only slices out the authority; the
//! writer thread validates and normalizes it.

/// A longer authority is not recorded.
pub const MAX_AUTHORITY_BYTES: usize = 100;

/// Returns the part between the scheme and the path, or an empty slice if `header` is not a URL.
#[inline]
pub fn extract_authority(header: &[u8]) -> &[u8] {
    let remaining = header.strip_prefix(b"https://").unwrap_or_else(|| {
        let colon = memchr::memchr(b':', header).unwrap_or(header.len());
        header[colon..].strip_prefix(b"://").unwrap_or_default()
    });
    &remaining[..memchr::memchr3(b'/', b'?', b'#', remaining).unwrap_or(remaining.len())]
}

/// Returns the lowercase host without user info, port or `www.`. Returns `None` for an IP
/// address, which is never stored.
pub fn normalize_host(authority: &[u8]) -> Option<String> {
    let host = str::from_utf8(authority).ok()?.rsplit('@').next()?;
    let host = host.split(':').next()?.trim_end_matches('.');
    let host = host.to_ascii_lowercase();
    let is_host_char = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
    let is_domain_name = host.rsplit('.').next()?.starts_with(char::is_alphabetic);
    (is_domain_name && host.chars().all(is_host_char))
        .then(|| host.strip_prefix("www.").unwrap_or(&host).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn referrer_is_reduced_to_domain_name() {
        for (header, expected) in [
            ("https://WWW.Example.org./a/b?c", Some("example.org")),
            ("http://me:secret@example.org:81?x", Some("example.org")),
            ("android-app://org.example.mail/", Some("org.example.mail")),
            ("https://192.0.2.7/", None),
            ("http://[2001:db8::a]:80/", None),
            ("https://<script>/", None),
            ("https://=cmd/", None),
            ("https://", None),
            ("about:blank", None),
            ("example.org", None),
        ] {
            assert_eq!(
                normalize_host(extract_authority(header.as_bytes())).as_deref(),
                expected,
                "{header}"
            );
        }
    }
}
