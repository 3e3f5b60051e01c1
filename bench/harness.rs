//! Timing and result output for the benchmarks.

use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

const SAMPLE_COUNT: usize = 5;

pub fn print_result(name: &str, value: f64, unit: &str) {
    println!("  {name:<60}{value:>9.2} {unit}");
}

/// Calls `step` with each index below `step_count`, and returns the mean nanoseconds per call.
pub fn measure_once<R>(step_count: usize, mut step: impl FnMut(usize) -> R) -> f64 {
    let start_time = Instant::now();
    for index in 0..step_count {
        black_box(step(black_box(index)));
    }
    start_time.elapsed().as_nanos() as f64 / step_count as f64
}

/// Prints the median of `SAMPLE_COUNT` runs of [`measure_once`].
pub fn report_time<R>(name: &str, step_count: usize, mut step: impl FnMut(usize) -> R) {
    print_result(
        name,
        measure_median(|| measure_once(step_count, &mut step)),
        "ns",
    );
}

/// Prints the throughput of two threads relative to one. Each thread builds its step by calling
/// `make_step` with its index.
pub fn report_scaling<R, S>(name: &str, step_count: usize, make_step: impl Fn(usize) -> S + Sync)
where
    S: FnMut(usize) -> R,
{
    let measure_slowest = |thread_count| {
        let barrier = Barrier::new(thread_count);
        let run_thread = |thread_index| {
            let step = make_step(thread_index);
            barrier.wait();
            measure_once(step_count, step)
        };
        std::thread::scope(|scope| {
            let handles: Vec<_> = (0..thread_count)
                .map(|thread_index| scope.spawn(move || run_thread(thread_index)))
                .collect();
            handles
                .into_iter()
                .map(|handle| handle.join().unwrap())
                .fold(0.0, f64::max)
        })
    };
    print_result(
        name,
        measure_median(|| 2.0 * measure_slowest(1) / measure_slowest(2)),
        "x one thread",
    );
}

/// Returns this process's resident memory, or `None` without `/proc`.
pub fn read_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

pub fn measure_median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut results = [(); SAMPLE_COUNT].map(|()| measure());
    results.sort_by(f64::total_cmp);
    results[SAMPLE_COUNT / 2]
}
