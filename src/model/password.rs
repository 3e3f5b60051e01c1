//! Password hashing with Argon2id.
//!
//! Every hash in the process, for a write or for a request, borrows one of a fixed number of 19 MiB
//! buffers. That bounds both the concurrency and the memory of hashing. The buffers are never
//! freed: allocating one per hash fragments the heap without bound.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};

use argon2::password_hash::phc::{self, Output, ParamsString, Salt};
use argon2::password_hash::{self, generate_salt};
use argon2::{Algorithm, Argon2, Block, Params, Version};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

const MAX_CONCURRENT_HASHES: usize = 4;
const VALID_DEFAULTS_MESSAGE: &str = "the default Argon2 parameters accept any password";

/// Each is allocated on first use, and a later one is used only while all earlier ones are locked.
static HASH_BUFFERS: [Mutex<Vec<Block>>; MAX_CONCURRENT_HASHES] =
    [const { Mutex::new(Vec::new()) }; MAX_CONCURRENT_HASHES];
/// Distributes waiting threads over `HASH_BUFFERS`.
static NEXT_BUFFER_INDEX: AtomicUsize = AtomicUsize::new(0);

/// Blocks while all buffers are in use. Fails if `hasher` needs more than the default memory cost.
fn compute_hash(
    hasher: &Argon2,
    password: &[u8],
    salt: &[u8],
    output: &mut [u8],
) -> argon2::Result<()> {
    let free_buffer = HASH_BUFFERS.iter().find_map(Mutex::try_lock);
    let mut buffer = free_buffer.unwrap_or_else(|| {
        let index = NEXT_BUFFER_INDEX.fetch_add(1, Ordering::Relaxed);
        HASH_BUFFERS[index % MAX_CONCURRENT_HASHES].lock()
    });
    buffer.resize(Params::DEFAULT.block_count(), Block::new());
    let result = hasher.hash_password_into_with_memory(password, salt, output, &mut buffer[..]);
    // A thread that hashes in a loop, as an import does, must not starve a waiting request.
    MutexGuard::unlock_fair(buffer);
    result
}

fn build_phc_hash(password: &str) -> password_hash::Result<phc::PasswordHash> {
    let (hasher, salt) = (Argon2::default(), generate_salt());
    let mut output = [0; Params::DEFAULT_OUTPUT_LEN];
    compute_hash(&hasher, password.as_bytes(), &salt, &mut output)?;
    Ok(phc::PasswordHash {
        algorithm: Algorithm::default().ident(),
        version: Some(Version::default().into()),
        params: ParamsString::try_from(hasher.params())?,
        salt: Some(Salt::new(&salt)?),
        hash: Some(Output::new(&output)?),
    })
}

/// Returns `None` if `phc_text` is not a complete Argon2 hash.
fn matches_phc_hash(phc_text: &str, password: &str) -> Option<bool> {
    let hash = phc::PasswordHash::new(phc_text).ok()?;
    let version = hash.version.map(Version::try_from).transpose().ok()?;
    let hasher = Argon2::new(
        Algorithm::try_from(hash.algorithm.as_str()).ok()?,
        version.unwrap_or_default(),
        Params::try_from(&hash).ok()?,
    );
    let (salt, expected_output) = (hash.salt?, hash.hash?);
    let mut output = vec![0; expected_output.len()];
    compute_hash(&hasher, password.as_bytes(), &salt, &mut output).ok()?;
    // `Output` compares in constant time.
    Some(Output::new(&output).ok()? == expected_output)
}

/// An Argon2id hash in the PHC format. Hashing or verifying takes tens of milliseconds.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PasswordHash(String);

impl PasswordHash {
    pub fn from_password(password: &str) -> Self {
        Self(
            build_phc_hash(password)
                .expect(VALID_DEFAULTS_MESSAGE)
                .to_string(),
        )
    }

    /// Key-stretches `secret`, which is derived from a password, so that it is as slow to
    /// brute-force as a hash.
    pub fn stretch_secret(secret: u128) -> u128 {
        let mut output = [0; 16];
        compute_hash(
            &Argon2::default(),
            &secret.to_le_bytes(),
            b"carom row",
            &mut output,
        )
        .expect(VALID_DEFAULTS_MESSAGE);
        u128::from_le_bytes(output)
    }

    /// Parses a hash from an export. Rejects costs above the defaults, which would make
    /// verification time unbounded.
    pub fn parse(text: &str) -> Option<Self> {
        let hash = phc::PasswordHash::new(text).ok()?;
        let (params, default_params) = (Params::try_from(&hash).ok()?, Params::DEFAULT);
        let is_bounded = params.m_cost() <= default_params.m_cost()
            && params.t_cost() <= default_params.t_cost();
        is_bounded.then(|| Self(text.to_owned()))
    }

    /// Skips validation, for the hash in an [`ExtendedLink`](super::ExtendedLink).
    pub(crate) fn new_unchecked(text: &str) -> Self {
        Self(text.to_owned())
    }

    pub fn verify_password(&self, password: &str) -> bool {
        matches_phc_hash(&self.0, password).unwrap_or(false)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for PasswordHash {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("PasswordHash")
    }
}

#[cfg(test)]
mod tests {
    use argon2::{PasswordHasher, PasswordVerifier};

    use super::*;

    #[test]
    fn hashes_from_reused_buffers_match_the_argon2_crate() {
        for password in ["first", "second"] {
            let hash = PasswordHash::from_password(password);
            let result = Argon2::default().verify_password(password.as_bytes(), hash.as_str());
            assert_eq!(result, Ok(()));
        }
        let low_cost_params = Params::new(64, 1, 2, Some(16)).unwrap();
        for hasher in [
            Argon2::default(),
            Argon2::new(Algorithm::Argon2i, Version::V0x10, low_cost_params),
        ] {
            let phc_text = hasher.hash_password(b"correct").unwrap().to_string();
            let hash = PasswordHash::parse(&phc_text).unwrap();
            assert!(hash.verify_password("correct"), "{phc_text}");
            assert!(!hash.verify_password("incorrect"), "{phc_text}");
        }
    }
}
