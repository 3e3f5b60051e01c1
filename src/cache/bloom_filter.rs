//! A Bloom filter that any thread reads and writes without a lock.
//!
//! All bits of an entry are in one word, so a membership test is one load, which can be prefetched.

use std::hash::{BuildHasher, Hasher};
use std::sync::atomic::Ordering::Relaxed;

use foldhash::quality::RandomState;

use super::mmap::{WORD_BYTES, WordArray};
use super::reduce_hash;

/// The optimal number at about one byte of filter per entry.
const BITS_PER_ENTRY: u32 = 4;
/// The bit in which an ASCII letter's two cases differ, in each byte of a word.
const ASCII_CASE_MASK: u64 = u64::from_ne_bytes([b'a' ^ b'A'; 8]);

/// An insert-only set of hashes, with false positives.
pub struct BloomFilter {
    words: WordArray,
    hasher: RandomState,
}

impl BloomFilter {
    /// Memory is committed lazily, as keys are inserted.
    pub fn new(size_bytes: usize) -> Self {
        Self {
            words: WordArray::allocate_interleaved(1, size_bytes)
                .next()
                .expect("`count` is 1"),
            hasher: RandomState::default(),
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.words.len() * WORD_BYTES
    }

    pub fn hash_exact(&self, key: &[u8]) -> u64 {
        self.hasher.hash_one(key)
    }

    /// Ignores ASCII case. Independent of [`Self::hash_exact`].
    #[inline]
    pub fn hash_ignoring_case(&self, key: &[u8]) -> u64 {
        let (mut hasher, (words, tail)) = (self.hasher.build_hasher(), key.as_chunks());
        for &word in words {
            hasher.write_u64(u64::from_le_bytes(word) | ASCII_CASE_MASK);
        }
        let tail = (tail.iter()).fold(0, |word, &byte| word << 8 | u64::from(byte));
        hasher.write_u64(tail | ASCII_CASE_MASK);
        hasher.finish()
    }

    pub fn insert(&self, hash: u64) {
        let (word_index, mask) = self.locate_bits(hash);
        self.words.get_word(word_index).fetch_or(mask, Relaxed);
    }

    #[inline]
    pub fn may_contain(&self, hash: u64) -> bool {
        let (word_index, mask) = self.locate_bits(hash);
        self.words.get_word(word_index).load(Relaxed) & mask == mask
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        self.words.prefetch_word(self.locate_bits(hash).0);
    }

    #[inline]
    fn locate_bits(&self, hash: u64) -> (usize, u64) {
        let mask = (0..BITS_PER_ENTRY).fold(0, |mask, bit_index| {
            mask | 1 << (hash >> (6 * bit_index) & 63)
        });
        (reduce_hash((hash >> 32) as u32, self.words.len()), mask)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filter_ignores_case_and_has_few_false_positives_at_one_byte_per_key() {
        const KEY_COUNT: usize = 1 << 16;
        let (filter, make_key) = (BloomFilter::new(KEY_COUNT), |key_index| {
            format!("docs/{key_index}").into_bytes()
        });
        (0..KEY_COUNT).for_each(|key_index| {
            filter.insert(filter.hash_ignoring_case(&make_key(key_index).to_ascii_uppercase()))
        });
        let find_matches = |start| {
            (start..start + KEY_COUNT).filter(|&key_index| {
                filter.may_contain(filter.hash_ignoring_case(&make_key(key_index)))
            })
        };
        assert_eq!(find_matches(0).count(), KEY_COUNT);
        let false_positive_count = find_matches(KEY_COUNT).count();
        assert!(
            false_positive_count < KEY_COUNT / 25,
            "{false_positive_count}"
        );
    }
}
