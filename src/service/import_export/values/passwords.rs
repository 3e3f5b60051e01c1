//! Distinguishes a password in plain text from what other products export in its place.

use crate::text_input::parse_flag;

const HASH_PREFIXES: [&str; 9] = [
    "sink-pwd:",
    "__sink",
    "pbkdf2",
    "scrypt:",
    "scrypt$",
    "argon2",
    "bcrypt$",
    "{sha",
    "{ssha",
];
/// The lengths of MD5, SHA-1 and SHA-2 digests in hexadecimal.
const HEX_DIGEST_LENGTHS: [usize; 5] = [32, 40, 64, 96, 128];

/// Returns false for a boolean, a hash or a mask. None of these may become the link's password.
pub fn is_plaintext_password(text: &str) -> bool {
    let lowercase = text.to_ascii_lowercase();
    let is_hex_digest = |part: &str| {
        HEX_DIGEST_LENGTHS.contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    let is_hash = text.starts_with('$')
        && (text.matches('$').count() >= 3 || text.starts_with("$P$"))
        || HASH_PREFIXES
            .iter()
            .any(|prefix| lowercase.starts_with(prefix))
        || text.split([':', '$']).any(is_hex_digest);
    let is_mask = text.chars().all(|c| matches!(c, '*' | '•'));
    parse_flag(text).is_err() && !is_hash && !is_mask
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_flags_and_masks_are_not_passwords() {
        let salted_digest = format!("sha256$salt${}", "0f".repeat(32));
        for text in [
            "true",
            "$2b$12$abc",
            "sink-pwd:v1:1:a:b",
            "••••",
            &salted_digest,
        ] {
            assert!(!is_plaintext_password(text), "{text}");
        }
        for text in ["open sesame", "$5 only", "c0ffee"] {
            assert!(is_plaintext_password(text), "{text}");
        }
    }
}
