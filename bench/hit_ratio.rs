//! The cache's hit ratio compared with exact LRU and quick_cache.
//!
//! All caches get the same entry count, so this compares eviction policies, not memory efficiency.
//! Only requests for existing links count, after a warmup of one third of the trace.

use std::num::NonZeroUsize;
use std::sync::Arc;

use carom::cache::{Cache, CacheReader, EntryClass};

use crate::workload::{Key, VALUE, generate_zipf_trace, make_key};

const LINK_COUNT: usize = 1_000_000;
const REQUEST_COUNT: usize = 6_000_000;

/// A scanner follows every request with one for a key that is never requested again.
const SCANNERS: [(&str, Option<EntryClass>); 3] = [
    ("none", None),
    ("unknown codes", Some(EntryClass::Negative)),
    ("real links", Some(EntryClass::Link)),
];

pub fn bench_hit_ratio() {
    println!("  Zipf   links held   scanner          carom   exact LRU   quick_cache");
    for exponent in [0.8, 1.0] {
        let trace = generate_zipf_trace(LINK_COUNT, exponent, REQUEST_COUNT);
        for capacity in [2 << 20, 16 << 20] {
            let entry_count = measure_link_capacity(capacity);
            for (name, scanner) in SCANNERS {
                let carom_ratio =
                    measure_hit_percentage(&trace, scanner, make_carom_cache(capacity));
                let lru_ratio =
                    measure_hit_percentage(&trace, scanner, make_exact_lru(entry_count));
                let quick_cache_ratio =
                    measure_hit_percentage(&trace, scanner, make_quick_cache(entry_count));
                println!(
                    "  {exponent:4.1}{entry_count:13}   {name:14}{carom_ratio:7.2}%{lru_ratio:11.2}%{quick_cache_ratio:13.2}%"
                );
            }
        }
    }
}

fn measure_link_capacity(capacity: usize) -> usize {
    let cache = Cache::new(capacity);
    (0..LINK_COUNT).for_each(|index| cache.insert(&make_key(index), &VALUE, EntryClass::Link));
    cache.get_usage().link_count
}

/// `access` looks up a key, inserts it on a miss, and returns whether it was a hit.
fn measure_hit_percentage(
    trace: &[Key],
    scanner: Option<EntryClass>,
    mut access: impl FnMut(Key, EntryClass) -> bool,
) -> f64 {
    let warmup_count = trace.len() / 3;
    let mut hit_count = 0;
    for (index, &link) in trace.iter().enumerate() {
        hit_count += usize::from(access(link, EntryClass::Link) && index >= warmup_count);
        if let Some(class) = scanner {
            access(make_key(LINK_COUNT + index), class);
        }
    }
    100.0 * hit_count as f64 / (trace.len() - warmup_count) as f64
}

fn make_carom_cache(capacity: usize) -> impl FnMut(Key, EntryClass) -> bool {
    let cache = Arc::new(Cache::new(capacity));
    let mut reader = CacheReader::new(Arc::clone(&cache));
    move |key, class| {
        let is_hit = reader.get(&key).is_some();
        if !is_hit {
            cache.insert(
                &key,
                if class == EntryClass::Link {
                    &VALUE
                } else {
                    &[]
                },
                class,
            );
        }
        is_hit
    }
}

fn make_exact_lru(entry_count: usize) -> impl FnMut(Key, EntryClass) -> bool {
    let mut cache = lru::LruCache::new(NonZeroUsize::new(entry_count).unwrap());
    move |key, _| cache.put(key, ()).is_some()
}

fn make_quick_cache(entry_count: usize) -> impl FnMut(Key, EntryClass) -> bool {
    let mut cache = quick_cache::unsync::Cache::new(entry_count);
    move |key, _| {
        let is_hit = cache.get(&key).is_some();
        if !is_hit {
            cache.insert(key, ());
        }
        is_hit
    }
}
