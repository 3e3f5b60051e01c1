//! Detects the rules of a redirect list that an earlier `/prefix/*` rule makes unreachable.
//!
//! In a list the first matching rule wins, but among links the longest code does, so importing such
//! a rule would change the target of its path.

use foldhash::HashSet;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::text_input::quote_input;

/// The hashes of the prefixes seen so far. An empty `origin` stands for any host.
#[derive(Default)]
pub struct PrefixRules(HashSet<u64>);

impl PrefixRules {
    /// Records a rule that matches every path below `directory`, which has no trailing slash.
    pub fn add_prefix(&mut self, origin: &str, directory: &str) {
        self.0.insert(hash_prefix(origin, directory));
    }

    /// Returns the reason for rejecting a rule whose source `path` is below a recorded prefix.
    pub fn check_reachability(&self, origin: &str, path: &str) -> Result<(), String> {
        if self.0.is_empty() {
            return Ok(());
        }
        let is_recorded = |directory: &&str| {
            [origin, ""]
                .iter()
                .any(|origin| self.0.contains(&hash_prefix(origin, directory)))
        };
        let slashes = path.trim_end_matches('/').match_indices('/');
        match slashes.map(|(index, _)| &path[..index]).find(is_recorded) {
            Some(directory) => Err(format!(
                "the rule is unreachable, because {} matches first",
                quote_input(&format!("{directory}/*"))
            )),
            None => Ok(()),
        }
    }
}

fn hash_prefix(origin: &str, directory: &str) -> u64 {
    xxh3_64_with_seed(directory.as_bytes(), xxh3_64(origin.as_bytes()))
}
