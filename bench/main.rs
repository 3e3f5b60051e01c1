//! Microbenchmarks. `cargo bench --bench micro` runs all groups; names after `--` select groups.

mod analytics;
mod cache;
mod codes;
mod harness;
mod hit_path;
mod hit_ratio;
mod node;
mod redirect_map;
mod request_recording;
mod workload;

use std::process::ExitCode;

const GROUPS: &[(&str, fn())] = &[
    ("cache", cache::bench_single_thread),
    ("contended", cache::bench_contention),
    ("hit-ratio", hit_ratio::bench_hit_ratio),
    ("codes", codes::bench_code_generation),
    ("counting", request_recording::bench_recording),
    ("parsing", hit_path::bench_parsing),
    ("hit-path", hit_path::bench_hit_path),
    ("redirect-map", redirect_map::bench_redirect_map),
    ("folding", analytics::bench_aggregation),
    ("analytics", analytics::bench_queries),
];

fn main() -> ExitCode {
    let arguments = std::env::args().skip(1);
    let (flags, selected_groups): (Vec<_>, Vec<_>) =
        arguments.partition(|argument| argument.starts_with('-'));
    // `cargo test --all-targets` also runs this binary, unoptimized and without `--bench`.
    if !flags.iter().any(|flag| flag == "--bench") {
        return ExitCode::SUCCESS;
    }
    let names: Vec<_> = GROUPS.iter().map(|&(name, _)| name).collect();
    if let Some(unknown_group) = selected_groups
        .iter()
        .find(|argument| !names.contains(&argument.as_str()))
    {
        eprintln!(
            "there is no group {unknown_group:?}; there are {}",
            names.join(", ")
        );
        return ExitCode::FAILURE;
    }
    for (name, run_group) in GROUPS {
        if selected_groups.is_empty() || selected_groups.iter().any(|argument| argument == name) {
            println!("{name}");
            run_group();
        }
    }
    ExitCode::SUCCESS
}
