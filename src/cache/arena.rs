//! An arena of contiguous records: a header word, the key, then the value, each padded to whole
//! words.
//!
//! A reader may be passed an offset that a writer is reusing, where any word may be misread as a
//! header. It then reads garbage, which the shard's sequence lock discards, but it never reads out
//! of bounds.

use std::sync::atomic::Ordering::Relaxed;

use super::mmap::{WORD_BYTES, WordArray};
use super::{HashedKey, MAX_KEY_BYTES, MAX_VALUE_BYTES};

/// The key's tag (32 bits), its length (9), the value's length (22), and whether it is dead (1).
#[derive(Clone, Copy)]
pub struct RecordHeader(u64);

impl RecordHeader {
    const DEAD_FLAG: u64 = 1;

    /// `None` if the key or the value is too long.
    pub fn new(key: HashedKey, value: &[u8]) -> Option<Self> {
        let (key_len, value_len) = (key.bytes.len(), value.len());
        let lengths = (key_len as u64) << 23 | (value_len as u64) << 1;
        (key_len <= MAX_KEY_BYTES && value_len <= MAX_VALUE_BYTES)
            .then_some(Self(u64::from(key.tag) << 32 | lengths))
    }

    pub fn tag(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn is_dead(self) -> bool {
        self.0 & Self::DEAD_FLAG != 0
    }

    /// The length of the whole record, in words.
    #[inline]
    pub fn word_count(self) -> usize {
        compute_value_offset(self.key_len()) + self.value_len().div_ceil(WORD_BYTES)
    }

    #[inline]
    fn key_len(self) -> usize {
        (self.0 as u32 >> 23) as usize
    }

    #[inline]
    fn value_len(self) -> usize {
        (self.0 >> 1 & 0x3f_ffff) as usize
    }
}

/// Offsets and lengths are in words.
pub struct Arena(pub WordArray);

impl Arena {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn read_header(&self, start: usize) -> RecordHeader {
        RecordHeader(self.0.get_word(start).load(Relaxed))
    }

    #[inline]
    pub fn has_key(&self, start: usize, key: &[u8]) -> bool {
        let header = self.read_header(start);
        header.key_len() == key.len()
            && start + header.word_count() <= self.len()
            && (key.chunks(WORD_BYTES).zip(start + 1..)).all(|(bytes, word_index)| {
                self.0.get_word(word_index).load(Relaxed) == pack_word(bytes)
            })
    }

    /// Copies a record's value to the front of `destination`, and returns its length in bytes.
    ///
    /// The value's offset is computed from `key`, not from the header, so that the CPU fetches all
    /// of the record's cache lines in parallel.
    #[inline]
    pub fn copy_value(&self, start: usize, key: &[u8], destination: &mut [u8]) -> Option<usize> {
        let len = self.read_header(start).value_len();
        let mut word_index = start + compute_value_offset(key.len());
        let end = word_index + len.div_ceil(WORD_BYTES);
        if end > self.len() {
            return None;
        }
        let mut destination = destination.as_chunks_mut().0.get_mut(..end - word_index)?;
        while word_index < end {
            let contiguous_words = self.0.get_contiguous_words(word_index, end - word_index);
            for (bytes, word) in destination.iter_mut().zip(contiguous_words) {
                *bytes = word.load(Relaxed).to_le_bytes();
            }
            destination = &mut destination[contiguous_words.len()..];
            word_index += contiguous_words.len();
        }
        Some(len)
    }

    /// Prefetches each cache line of a record of typical length.
    #[inline]
    pub fn prefetch_record(&self, start: usize) {
        for offset in [0, 7, 14] {
            self.0.prefetch_word((start + offset).min(self.len() - 1));
        }
    }

    pub fn write_record(&self, start: usize, header: RecordHeader, key: &[u8], value: &[u8]) {
        self.0.get_word(start).store(header.0, Relaxed);
        for (part, offset) in [(key, 1), (value, compute_value_offset(key.len()))] {
            for (bytes, word_index) in part.chunks(WORD_BYTES).zip(start + offset..) {
                self.0.get_word(word_index).store(pack_word(bytes), Relaxed);
            }
        }
    }

    /// Moves a record to a lower offset. The two ranges may overlap.
    pub fn move_record(&self, source: usize, destination: usize) {
        for offset in 0..self.read_header(source).word_count() {
            let word = self.0.get_word(source + offset).load(Relaxed);
            self.0.get_word(destination + offset).store(word, Relaxed);
        }
    }

    /// Marks a record as one that the index no longer points to.
    pub fn mark_dead(&self, start: usize) {
        let dead_header = self.read_header(start).0 | RecordHeader::DEAD_FLAG;
        self.0.get_word(start).store(dead_header, Relaxed);
    }
}

#[inline]
fn compute_value_offset(key_len: usize) -> usize {
    1 + key_len.div_ceil(WORD_BYTES)
}

/// Up to eight bytes, padded with zeros.
#[inline]
fn pack_word(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(&word_bytes) => u64::from_le_bytes(word_bytes),
        None => (bytes.iter().rev()).fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}
