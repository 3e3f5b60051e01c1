//! Codes derived from a hash of a link's owner and URL, identical in every installation.

use xxhash_rust::xxh3::Xxh3Default;

use super::{encode_base62, generate_random_code};
use crate::model::{Code, Link};

const CODE_LENGTH: usize = 7;
const INITIAL_SUFFIX_LENGTH: usize = 4;

/// If `collision_count` is positive, appends a random suffix that grows with each collision,
/// because any number of links can share an owner and a URL.
pub fn generate_code(link: &Link, collision_count: usize) -> Code {
    let mut code = compute_base_code(link.owner.as_str(), link.target.as_str());
    if collision_count > 0 {
        code += generate_random_code(INITIAL_SUFFIX_LENGTH + collision_count - 1).as_str();
    }
    // Once in 14 billion URLs, the hash spells a reserved route.
    Code::parse(&code).unwrap_or_else(|_| generate_random_code(CODE_LENGTH + 1))
}

fn compute_base_code(owner: &str, url: &str) -> String {
    let mut hasher = Xxh3Default::new();
    // Neither `owner` nor `url` can contain a newline.
    for part in [owner, "\n", url] {
        hasher.update(part.as_bytes());
    }
    encode_base62(hasher.digest(), CODE_LENGTH)
}
