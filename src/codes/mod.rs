//! Allocates ids for new links, and generates codes for links without an alias.
//!
//! Ids come from one counter under every strategy. A generated code is only a candidate: the unique
//! index enforces uniqueness, and deleted links remain in it, so no code is issued twice.

mod hash;
mod id_allocator;
mod id_block;
mod node_id_lease;
mod snowflake;

use std::ops::RangeInclusive;
use std::sync::Arc;

pub use self::id_allocator::{IdAllocator, IdPool};
pub use self::id_block::ReservedId;
pub use self::node_id_lease::acquire_node_id;
pub use self::snowflake::MAX_NODE_ID;
use self::snowflake::SnowflakeGenerator;
use super::model::permutation::BASE62_ALPHABET;
use crate::model::{Code, Link};
use crate::store::{self, Store};

/// The lengths of a random code: from 47 to 131 bits.
pub const RANDOM_CODE_LENGTHS: RangeInclusive<usize> = 8..=22;

/// The code generation strategy. The discriminants are stored in the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// 7 characters that cannot be guessed
    Block = 0,
    /// 11 characters of time, node id and sequence
    Snowflake = 1,
    /// 7 characters that follow from the owner and the URL
    Hash = 2,
}

impl Strategy {
    pub fn from_number(number: i64) -> Self {
        let mut candidates = [Self::Snowflake, Self::Hash].into_iter();
        candidates
            .find(|&strategy| strategy as i64 == number)
            .unwrap_or(Self::Block)
    }
}

pub struct CodeAllocator {
    allocator: IdAllocator,
    generator: CodeGenerator,
}

pub enum CodeGenerator {
    Block,
    Snowflake(SnowflakeGenerator),
    Hash,
}

impl CodeGenerator {
    /// A CLI command has no `node_id`, and uses `MAX_NODE_ID`.
    pub fn new(strategy: Strategy, node_id: Option<u16>, store: Arc<Store>) -> Self {
        match strategy {
            Strategy::Block => Self::Block,
            Strategy::Snowflake => Self::Snowflake(SnowflakeGenerator::new(
                store,
                node_id.unwrap_or(MAX_NODE_ID),
            )),
            Strategy::Hash => Self::Hash,
        }
    }
}

impl CodeAllocator {
    pub fn new(allocator: IdAllocator, generator: CodeGenerator) -> Self {
        Self {
            allocator,
            generator,
        }
    }

    /// Returns `count` ids that were never allocated before. Blocks only if the id pool is
    /// exhausted.
    pub fn allocate_ids(&self, count: usize) -> store::Result<Vec<ReservedId>> {
        self.allocator.allocate_ids(count)
    }

    /// Generates a code for `link`, whose owner and target must be set, after `collision_count`
    /// earlier candidates collided. It may commit, so call it outside any transaction.
    pub fn generate_code(
        &self,
        link: &Link,
        id: &ReservedId,
        collision_count: usize,
    ) -> store::Result<Code> {
        match &self.generator {
            // One code in 14 billion spells a reserved route. The client retries with another id.
            CodeGenerator::Block => Code::parse(&id.encode_code())
                .map_err(|error| store::Error::Unavailable(format!("the generated code {error}"))),
            CodeGenerator::Snowflake(generator) => generator.next_code(),
            CodeGenerator::Hash => Ok(hash::generate_code(link, collision_count)),
        }
    }

    /// Whether a collision after `collision_count` earlier ones indicates a problem. Two links to
    /// one URL are expected to have the same hash.
    pub fn is_collision_unexpected(&self, collision_count: usize) -> bool {
        collision_count > 0 || !self.can_repeat()
    }

    /// Whether the generator can return the same code more than once.
    pub fn can_repeat(&self) -> bool {
        matches!(self.generator, CodeGenerator::Hash)
    }

    /// Whether a generated code must be written to the change log. The key filter recognizes a
    /// block-generated code without that, and nobody can have requested it before it was created.
    pub fn must_log_codes(&self) -> bool {
        !matches!(self.generator, CodeGenerator::Block)
    }
}

/// Returns the lowest `digit_count` base62 digits of `number`, most significant first.
fn encode_base62(mut number: u64, digit_count: usize) -> String {
    let mut text = vec![0; digit_count];
    for digit in text.iter_mut().rev() {
        *digit = BASE62_ALPHABET[(number % 62) as usize];
        number /= 62;
    }
    text.into_iter().map(char::from).collect()
}

/// Generates an unguessable code of `length` characters from the system's CSPRNG.
pub fn generate_random_code(length: usize) -> Code {
    let mut code = String::with_capacity(length);
    while code.len() < length {
        let mut bytes = [0_u8; 32];
        getrandom::fill(&mut bytes).expect("the system has no source of randomness");
        // Rejection sampling: six-bit values above 61 are discarded, so that all characters are
        // equally likely.
        let digits = bytes
            .into_iter()
            .filter_map(|byte| BASE62_ALPHABET.get(usize::from(byte >> 2)));
        code.extend(
            digits
                .take(length - code.len())
                .map(|&digit| char::from(digit)),
        );
    }
    Code::new_unchecked(&code)
}
