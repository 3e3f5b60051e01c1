//! Code generation throughput.

use carom::model::permutation::Permutation;

use crate::harness::report_time;

pub fn bench_code_generation() {
    let permutation = Permutation::new([7; 16]);
    report_time("an id to its code", 1_000_000, |id| {
        permutation.encode(id as u64)
    });
}
