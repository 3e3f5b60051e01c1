//! Cache throughput and memory usage.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use carom::cache::{Cache, CacheReader, EntryClass};

use crate::harness::{
    measure_once, print_result, read_resident_bytes, report_scaling, report_time,
};
use crate::workload::{Key, VALUE, generate_zipf_trace, make_key};

const MILLION: usize = 1_000_000;
const REQUEST_COUNT: usize = 4 * MILLION;
/// Approximately the default cache size divided by one million links.
const CAPACITY_BYTES_PER_LINK: usize = 256;

pub fn bench_single_thread() {
    for (link_count, label) in [(MILLION, "1M links"), (10 * MILLION, "10M links")] {
        let initial_bytes = read_resident_bytes();
        let cache = Arc::new(Cache::new(link_count * CAPACITY_BYTES_PER_LINK));
        let insert_ns = measure_once(link_count, |index| {
            cache.insert(&make_key(index), &VALUE, EntryClass::Link)
        });
        print_result(
            &format!("{label}: insert, with the page faults"),
            insert_ns,
            "ns",
        );
        if let Some((initial_bytes, final_bytes)) = initial_bytes.zip(read_resident_bytes()) {
            let bytes_per_link =
                final_bytes.saturating_sub(initial_bytes) as f64 / link_count as f64;
            print_result(
                &format!("{label}: resident memory"),
                bytes_per_link,
                "bytes per link",
            );
        }
        cache.clear();
        let insert_ns = measure_once(link_count, |index| {
            cache.insert(&make_key(index), &VALUE, EntryClass::Link)
        });
        print_result(
            &format!("{label}: insert, into memory used before"),
            insert_ns,
            "ns",
        );
        let mut reader = CacheReader::new(cache);
        for (exponent, distribution) in [(1.0, "Zipf 1.0"), (0.0, "uniform")] {
            let trace = generate_zipf_trace(link_count, exponent, REQUEST_COUNT);
            // Each lookup has a data dependency on the previous one, to model the serialization
            // that system calls cause.
            let mut dependency = 0;
            report_time(
                &format!("{label}: get, {distribution}"),
                REQUEST_COUNT,
                |request_index| {
                    dependency = lookup_key(&mut reader, &trace[request_index + dependency]);
                },
            );
        }
        report_time(&format!("{label}: get, one key"), REQUEST_COUNT, |_| {
            lookup_key(&mut reader, &make_key(0))
        });
        report_time(
            &format!("{label}: get, unknown keys"),
            REQUEST_COUNT,
            |index| reader.get(&make_key(link_count + index)).map(drop),
        );
    }
    bench_eviction();
}

pub fn bench_contention() {
    let cache = Arc::new(Cache::new(MILLION * CAPACITY_BYTES_PER_LINK));
    (0..MILLION).for_each(|index| cache.insert(&make_key(index), &VALUE, EntryClass::Link));
    let (zipf_trace, single_key_trace) = (
        generate_zipf_trace(MILLION, 1.0, 2 * REQUEST_COUNT),
        vec![make_key(0); 2 * REQUEST_COUNT],
    );
    for (name, trace, insert_interval) in [
        ("two threads: get, Zipf 1.0", &zipf_trace, usize::MAX),
        ("two threads: get, one key", &single_key_trace, usize::MAX),
        ("two threads: get, Zipf 1.0, 1% inserts", &zipf_trace, 100),
    ] {
        report_scaling(name, REQUEST_COUNT, |thread_index| {
            let (cache, trace) = (&cache, &trace[thread_index * REQUEST_COUNT..]);
            let mut reader = CacheReader::new(Arc::clone(cache));
            move |request_index| {
                if request_index % insert_interval == 0 {
                    cache.insert(&trace[request_index], &VALUE, EntryClass::Link);
                }
                lookup_key(&mut reader, &trace[request_index])
            }
        });
    }
}

/// Inserts into a cache of the default size until well past its capacity. Reports the slowest
/// insert, then the mean.
fn bench_eviction() {
    let cache = Cache::new(256 << 20);
    let mut keys = (0..).map(make_key);
    let mut insert_next = || cache.insert(&keys.next().unwrap(), &VALUE, EntryClass::Link);
    let time_insert = |_| {
        let start_time = Instant::now();
        insert_next();
        start_time.elapsed()
    };
    let max_latency = (0..REQUEST_COUNT)
        .map(time_insert)
        .fold(Duration::ZERO, Duration::max);
    print_result(
        "256 MiB: slowest insert, growing or evicting",
        max_latency.as_secs_f64() * 1e6,
        "µs",
    );
    report_time("256 MiB: insert, evicting", MILLION, |_| insert_next());
}

/// Looks up `key` and returns zero, computed from the value's first and last bytes so that the CPU
/// must load both.
fn lookup_key(reader: &mut CacheReader, key: &Key) -> usize {
    let checksum = reader
        .get(black_box(key))
        .map(|value| value[0] ^ value[value.len() - 1]);
    checksum.expect("every link is cached").into()
}
