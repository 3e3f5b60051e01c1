//! A Bloom filter of link keys, sized from their number.
//!
//! Each key has two entries: itself, and a case-insensitive one. For a *nested* key, whose code
//! contains a slash, the second entry is the code alone, so a raw request path can be tested without
//! building a key. A nested key also adds its first segment and slash, which lets a link that
//! forwards paths rule out all aliases below it with one test.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::cache::BloomFilter;
use crate::model::{LinkKey, is_nested};

/// At this size, about 2 in 10,000 absent keys are false positives.
const INITIAL_BITS_PER_KEY: usize = 23;
/// At this size, about 1 in 1,000 is.
const MIN_BITS_PER_KEY: usize = 17;
const MIN_SIZE_BYTES: usize = 256 << 10;

pub(super) struct KeySet {
    filter: BloomFilter,
    key_count: AtomicUsize,
}

impl KeySet {
    pub fn with_capacity(key_count: usize) -> Self {
        Self {
            filter: BloomFilter::new(MIN_SIZE_BYTES.max(key_count * INITIAL_BITS_PER_KEY / 8)),
            key_count: AtomicUsize::new(0),
        }
    }

    pub fn key_count(&self) -> usize {
        self.key_count.load(Relaxed)
    }

    pub fn size_bytes(&self) -> usize {
        self.filter.size_bytes()
    }

    /// A full set is still correct, but has more false positives.
    pub fn is_full(&self) -> bool {
        self.key_count() * MIN_BITS_PER_KEY / 8 > self.size_bytes()
    }

    /// Inserts and counts a key that the caller has not inserted before.
    pub fn insert_new(&self, key: &str) {
        self.key_count.fetch_add(1, Relaxed);
        self.filter.insert(self.filter.hash_exact(key.as_bytes()));
        let insert_ignoring_case = |text: &str| {
            self.filter
                .insert(self.filter.hash_ignoring_case(text.as_bytes()))
        };
        if is_nested(key) {
            let code = LinkKey::new_unchecked(key).to_case_folded_code();
            (code.split_inclusive('/').take(1).chain([&*code])).for_each(insert_ignoring_case);
        } else {
            insert_ignoring_case(key);
        }
    }

    /// Inserts a key that may be present already, such as that of an edited link.
    pub fn insert_change(&self, key: &str) {
        let was_present = self.may_contain_key(key);
        self.insert_new(key);
        // In a full set, most new keys appear to be present.
        if was_present && !self.is_full() {
            self.key_count.fetch_sub(1, Relaxed);
        }
    }

    pub fn may_contain_key(&self, key: &str) -> bool {
        let (filter, bytes) = (&self.filter, key.as_bytes());
        filter.may_contain(filter.hash_exact(bytes))
            && (is_nested(key) || filter.may_contain(filter.hash_ignoring_case(bytes)))
    }

    #[inline]
    pub fn may_contain_nested(&self, text: &str) -> bool {
        (self.filter).may_contain(self.filter.hash_ignoring_case(text.as_bytes()))
    }

    #[inline]
    pub fn prefetch_nested(&self, text: &[u8]) {
        self.filter.prefetch(self.filter.hash_ignoring_case(text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_case_sensitive_and_nested_codes_are_not() {
        let keys = KeySet::with_capacity(0);
        for key in ["promo", "@sale@host", "a/Intro", "ſ/Écrit@host"] {
            keys.insert_change(key);
            keys.insert_change(key);
            assert!(keys.may_contain_key(key), "{key}");
        }
        assert_eq!(keys.key_count(), 4);
        for key in ["PROMO", "@promo", "promo@host", "a/intro", "a"] {
            assert!(!keys.may_contain_key(key), "{key}");
        }
        for text in ["A/intro", "a/", "S/", "s/écrit"] {
            assert!(keys.may_contain_nested(text), "{text}");
        }
        for text in ["a/other", "promo/", "Intro/"] {
            assert!(!keys.may_contain_nested(text), "{text}");
        }
    }

    #[test]
    fn sized_set_takes_under_three_bytes_per_key_and_has_few_false_positives() {
        const KEY_COUNT: usize = 200_000;
        let (keys, make_key) = (KeySet::with_capacity(KEY_COUNT), |index| {
            format!("k{index}")
        });
        let count_matches = |start| {
            (start..start + KEY_COUNT)
                .filter(|&index| keys.may_contain_key(&make_key(index)))
                .count()
        };
        (0..KEY_COUNT).for_each(|index| keys.insert_new(&make_key(index)));
        assert!(keys.size_bytes() < 3 * KEY_COUNT && !keys.is_full());
        assert_eq!(count_matches(0), KEY_COUNT);
        let false_positive_count = count_matches(KEY_COUNT);
        assert!(
            false_positive_count < KEY_COUNT / 2_000,
            "{false_positive_count}"
        );

        (KEY_COUNT..2 * KEY_COUNT).for_each(|index| keys.insert_change(&make_key(index)));
        assert!(keys.is_full());
        assert_eq!(count_matches(KEY_COUNT), KEY_COUNT);
    }
}
