use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;

use super::*;

const MIB: usize = 1 << 20;
const URL: [u8; 95] = [b'u'; 95];

fn create_cache(capacity: usize) -> (Arc<Cache>, CacheReader) {
    let cache = Arc::new(Cache::new(capacity));
    (Arc::clone(&cache), CacheReader::new(cache))
}

fn get_value(reader: &mut CacheReader, key: &[u8]) -> Option<Vec<u8>> {
    reader.get(key).map(<[u8]>::to_vec)
}

fn make_key(key_number: usize) -> [u8; 8] {
    (key_number as u64).to_le_bytes()
}

/// Inserts consecutive keys from zero until the cache is full, and returns the number inserted.
fn fill_cache(cache: &Cache) -> usize {
    let try_insert =
        |&key_number: &usize| cache.insert_without_eviction(&make_key(key_number), &URL);
    (0..).take_while(try_insert).count()
}

fn count_cached(reader: &mut CacheReader, key_numbers: std::ops::Range<usize>) -> usize {
    let find_cached = |key_number| reader.get(&make_key(key_number)).map(drop);
    key_numbers.filter_map(find_cached).count()
}

fn generate_bytes(rng: &mut Rng, max_len: usize) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(..=max_len)];
    rng.fill(&mut bytes);
    bytes
}

/// Runs random operations against an unbounded map as the model. The cache may lack only negative
/// entries, oversized values, and as many links as its eviction count reports.
fn check_against_model(seed: u64, capacity: usize, max_value_len: usize) {
    let mut rng = Rng::with_seed(seed);
    let (cache, mut reader) = create_cache(capacity);
    let keys: Vec<_> = (0..400)
        .map(|key_number| generate_bytes(&mut rng, if key_number % 20 == 0 { 300 } else { 9 }))
        .collect();
    let mut model = HashMap::new();
    for _ in 0..4000 {
        let key = &keys[rng.usize(..keys.len())][..];
        match rng.u32(..1000) {
            0 => {
                cache.clear();
                model.clear();
            }
            1..100 => {
                cache.remove(key);
                model.remove(key);
            }
            operation @ 100..600 => {
                let value = generate_bytes(
                    &mut rng,
                    if operation % 8 == 0 {
                        max_value_len
                    } else {
                        40
                    },
                );
                let class = [EntryClass::Link, EntryClass::Negative][usize::from(operation < 200)];
                let eviction_count = cache.get_usage().eviction_count;
                let is_warmup = operation >= 500;
                if !is_warmup {
                    cache.insert(key, &value, class);
                } else if !cache.insert_without_eviction(key, &value) {
                    continue;
                }
                if is_warmup || class == EntryClass::Negative {
                    assert_eq!(
                        cache.get_usage().eviction_count,
                        eviction_count,
                        "seed {seed}"
                    );
                }
                let is_cached = get_value(&mut reader, key).is_some();
                let is_small = 32 + key.len() + value.len() < capacity / 4;
                assert!(
                    is_cached || class == EntryClass::Negative || !is_small,
                    "seed {seed}"
                );
                model.remove(key);
                model.extend(is_cached.then_some((key, (value, class))));
            }
            _ => {}
        }
        if let Some(value) = get_value(&mut reader, key) {
            assert_eq!(
                Some(&value),
                model.get(key).map(|entry| &entry.0),
                "seed {seed}"
            );
        }
        assert!(cache.get_usage().used_bytes <= capacity, "seed {seed}");
    }
    let (mut cached_counts, mut missing_counts, mut payload_bytes) = ([0, 0], [0, 0], 0);
    for (key, (value, class)) in &model {
        if let Some(cached_value) = get_value(&mut reader, key) {
            assert_eq!(&cached_value, value, "seed {seed}");
            cached_counts[*class as usize] += 1;
            payload_bytes += key.len() + value.len();
        } else {
            missing_counts[*class as usize] += 1;
        }
    }
    let usage = cache.get_usage();
    assert_eq!(
        [usage.link_count, usage.negative_count],
        cached_counts,
        "seed {seed}"
    );
    assert!(missing_counts[0] <= usage.eviction_count, "seed {seed}");
    assert!(payload_bytes <= usage.used_bytes, "seed {seed}");
}

#[test]
fn cache_matches_model_and_stays_within_capacity() {
    for seed in 0..4 {
        for capacity in [0, 100, 1000, 10_000, 60_000, 3 * MIB] {
            check_against_model(seed, capacity, 100);
            check_against_model(seed, capacity, 9000);
        }
    }
}

#[test]
fn concurrent_reads_return_no_stale_or_torn_value() {
    const WRITE_COUNT: u64 = 30_000;
    // A small capacity, so that inserting other keys keeps relocating the record.
    let (cache, _) = create_cache(16 << 10);
    let make_value = |version: u64| version.to_le_bytes().repeat(1 + version as usize % 23);
    let min_allowed_version = AtomicU64::new(0);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let mut reader = CacheReader::new(Arc::clone(&cache));
                while let min_version @ ..=WRITE_COUNT = min_allowed_version.load(SeqCst) {
                    if let Some(value) = get_value(&mut reader, b"hot") {
                        let version = u64::from_le_bytes(*value.first_chunk().unwrap());
                        assert!(version >= min_version, "got {version} after {min_version}");
                        assert_eq!(value, make_value(version));
                    }
                }
            });
        }
        for version in 1..=WRITE_COUNT {
            match version % 1000 {
                0 => cache.clear(),
                step if step % 7 == 0 => cache.remove(b"hot"),
                step if step % 5 == 0 => {
                    cache.insert(b"hot", &make_value(version), EntryClass::Negative)
                }
                _ => cache.insert(b"hot", &make_value(version), EntryClass::Link),
            }
            min_allowed_version.store(version, SeqCst);
            cache.insert(&make_key(version as usize), &URL, EntryClass::Link);
        }
        min_allowed_version.store(WRITE_COUNT + 1, SeqCst);
    });
}

#[test]
fn negative_entries_never_evict_links() {
    let (cache, mut reader) = create_cache(MIB);
    let link_count = fill_cache(&cache);
    (link_count..10 * link_count)
        .for_each(|key_number| cache.insert(&make_key(key_number), b"", EntryClass::Negative));
    assert_eq!(count_cached(&mut reader, 0..link_count), link_count);
    assert_eq!(
        count_cached(&mut reader, 10 * link_count - 500..10 * link_count),
        500
    );
}

#[test]
fn warmup_fills_capacity_without_eviction() {
    let (cache, mut reader) = create_cache(4 * MIB);
    let link_count = fill_cache(&cache);
    assert!(link_count > 4 * MIB / 150, "{link_count} links");
    assert_eq!(count_cached(&mut reader, 0..link_count + 1), link_count);
}

#[test]
fn frequently_read_links_survive_eviction() {
    let (cache, mut reader) = create_cache(MIB / 4);
    let link_count = fill_cache(&cache);
    for key_number in link_count..5 * link_count {
        if key_number % 500 == 0 || key_number == link_count {
            assert_eq!(count_cached(&mut reader, 0..100), 100);
        }
        cache.insert(&make_key(key_number), &URL, EntryClass::Link);
    }
    assert_eq!(count_cached(&mut reader, 100..link_count), 0);
}

#[test]
fn insert_into_full_cache_of_used_links_evicts_one_link() {
    let (cache, mut reader) = create_cache(MIB);
    let link_count = fill_cache(&cache);
    assert_eq!(count_cached(&mut reader, 0..link_count), link_count);
    cache.insert(&make_key(link_count), &URL, EntryClass::Link);
    assert_eq!(count_cached(&mut reader, 0..link_count + 1), link_count);
}

#[test]
fn updates_below_capacity_cause_no_eviction() {
    let (cache, mut reader) = create_cache(MIB / 4);
    let mut rng = Rng::with_seed(1);
    let edits = (0..20_000).map(|step| rng.usize(..if step < 10_000 { 3 } else { 1400 }));
    for key_number in (0..1400).chain(edits) {
        cache.insert(&make_key(key_number), &URL, EntryClass::Link);
    }
    assert_eq!(count_cached(&mut reader, 0..1400), 1400);
}

#[test]
fn full_2_mib_cache_accepts_maximum_size_value() {
    let (cache, mut reader) = create_cache(2 * MIB);
    fill_cache(&cache);
    let (key, value) = ([b'k'; MAX_KEY_BYTES], vec![7; MAX_VALUE_BYTES]);
    cache.insert(&key, &value, EntryClass::Link);
    assert_eq!(get_value(&mut reader, &key), Some(value));
}

#[test]
fn oversized_insert_removes_previous_value() {
    let (cache, mut reader) = create_cache(2 * MIB);
    cache.insert(b"code", b"old", EntryClass::Link);
    cache.insert(b"code", &vec![7; MAX_VALUE_BYTES + 1], EntryClass::Link);
    assert_eq!(get_value(&mut reader, b"code"), None);
}

#[test]
fn keys_with_colliding_tags_are_distinguished() {
    let (cache, _) = create_cache(MIB);
    let keys =
        [&b"a"[..], b"a\0", b"12345678a", b"12345678b"].map(|bytes| HashedKey { bytes, tag: 1 });
    let shard = &cache.shards[0];
    for (key, value) in keys.into_iter().zip(0..) {
        shard
            .lock_for_write()
            .insert(key, &[value], EntryClass::Link);
    }
    for (key, value) in keys.into_iter().zip(0..) {
        let mut value_buffer = [0xff; 8];
        assert_eq!(
            (
                shard.read_value(key, &[EntryClass::Link], &mut value_buffer),
                value_buffer[0]
            ),
            (Some(1), value)
        );
    }
}
