//! The cache's memory: one array of atomic words per shard, interleaved in one anonymous mapping.
//!
//! The arrays alternate in fixed-size stripes. Shards fill at the same rate, so the used memory is
//! one dense range at the start of the mapping. That range can be backed by huge pages, which
//! avoids TLB misses, and only its last huge page is partly empty, instead of one per shard.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};

pub const WORD_BYTES: usize = size_of::<AtomicU64>();
const STRIPE_WORDS: usize = 512;

/// A zero-initialized array of words whose memory is committed only where it has been written.
pub struct WordArray {
    /// The mapping, starting at this array's first stripe. References into it never outlive `self`.
    interleaved: &'static [AtomicU64],
    /// Words from the start of one of this array's stripes to the start of the next.
    stride: usize,
    len: usize,
    _mapping: Arc<MmapRaw>,
}

impl WordArray {
    /// Allocates `array_count` arrays of at most `bytes` each.
    pub fn allocate_interleaved(array_count: usize, bytes: usize) -> impl Iterator<Item = Self> {
        let word_count = bytes / WORD_BYTES;
        let stripe_count = (word_count / STRIPE_WORDS).max(1);
        let stride = array_count * STRIPE_WORDS;
        let mapping = Arc::new(map_anonymous(stripe_count * stride * WORD_BYTES));
        #[allow(unsafe_code)]
        // SAFETY: the mapping is page-aligned, zeroed, writable, of this length and private to this
        // module, which accesses it only through atomics. Every owner of the slice also owns a
        // reference to the mapping, and returns references only for its own lifetime.
        let all_words: &[AtomicU64] = unsafe {
            std::slice::from_raw_parts(mapping.as_mut_ptr().cast(), stripe_count * stride)
        };
        (0..array_count).map(move |array_index| Self {
            interleaved: &all_words[array_index * STRIPE_WORDS..],
            stride,
            len: word_count.min(stripe_count * STRIPE_WORDS),
            _mapping: Arc::clone(&mapping),
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn get_word(&self, index: usize) -> &AtomicU64 {
        &self.interleaved[self.map_index(index)]
    }

    #[inline]
    pub fn prefetch_word(&self, index: usize) {
        let word = self.get_word(index);
        prefetch_address(word, |word| word.load(Ordering::Relaxed));
    }

    /// Returns the contiguous prefix of the `len` words at `start`: all of them, unless they cross
    /// a stripe boundary.
    #[inline]
    pub fn get_contiguous_words(&self, start: usize, len: usize) -> &[AtomicU64] {
        &self.interleaved[self.map_index(start)..][..len.min(STRIPE_WORDS - start % STRIPE_WORDS)]
    }

    #[inline]
    fn map_index(&self, index: usize) -> usize {
        index / STRIPE_WORDS * self.stride + index % STRIPE_WORDS
    }
}

/// Prefetches `value` into the CPU cache. A plain load would too, but later instructions could not
/// retire until it completed, so `load` is only used on a processor without a prefetch intrinsic.
#[inline]
pub fn prefetch_address<T, V>(value: &T, load: impl FnOnce(&T) -> V) {
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    // SAFETY: every x86-64 processor has this instruction, and it changes no memory.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
    if cfg!(not(target_arch = "x86_64")) {
        std::hint::black_box(load(value));
    }
}

fn map_anonymous(bytes: usize) -> MmapRaw {
    let mapping = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    let mapping = mapping.expect("the system has no address space for a cache of this size");
    #[cfg(target_os = "linux")]
    {
        /// The start of the mapping uses small pages, so that a nearly empty cache uses almost no
        /// memory.
        const SMALL_PAGES_BYTES: usize = 1 << 20;
        if let Some(huge_page_bytes @ 1..) = bytes.checked_sub(SMALL_PAGES_BYTES) {
            // A kernel without huge pages returns an error, and small pages still work.
            let _ = mapping.advise_range(
                memmap2::Advice::HugePage,
                SMALL_PAGES_BYTES,
                huge_page_bytes,
            );
        }
    }
    mapping.into()
}
