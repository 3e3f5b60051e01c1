//! The cost of compiling, linting and matching a redirect map.

use std::time::Instant;

use carom::redirect_map::{
    MapRequest, MatchBuffers, RedirectMap, Rule, RuleList, SourcePart, SourcePath, TargetPart,
    diff, lint,
};

use crate::harness::{measure_median, measure_once, print_result, report_time};

const HOST: &str = "old.example";
const EXACT_RULE_COUNT: usize = 1_000_000;
const REQUEST_COUNT: usize = 1 << 20;
const BATCH_SIZE: usize = 32;

pub fn bench_redirect_map() {
    bench_exact_rules();
    for pattern_count in [1_000, 10_000] {
        bench_patterns(pattern_count);
    }
}

fn bench_exact_rules() {
    let format_path = |index| format!("/articles/{index}/an-old-title.html");
    let rules = report_duration("1M exact rules: format and push", || {
        build_list(EXACT_RULE_COUNT, |index| {
            let target = format!("https://new.example/posts/{index}/a-new-title");
            (
                SourcePath::Exact(format_path(index).into()),
                vec![TargetPart::Literal(target.into())],
            )
        })
    });
    print_result(
        "stored size",
        rules.as_bytes().len() as f64 / EXACT_RULE_COUNT as f64,
        "bytes per rule",
    );
    let decoded = report_duration("decode", || RuleList::from_bytes(rules.as_bytes()).unwrap());
    let map = report_duration("compile", || RedirectMap::compile(decoded).unwrap());
    report_duration("lint", || lint::check_map(&map, HOST));
    report_duration("diff", || diff::diff_rules(&rules, map.rules()));

    let mut buffers = MatchBuffers::default();
    let hits = generate_paths(EXACT_RULE_COUNT, format_path);
    let misses = generate_paths(EXACT_RULE_COUNT, |index| format!("/{index:07}"));
    for (name, paths, is_hit) in [("hit", &hits, true), ("miss", &misses, false)] {
        let mut find_exact = |path| {
            assert_eq!(
                map.find_exact(&mut buffers, build_request(path)).is_some(),
                is_hit
            )
        };
        report_time(name, REQUEST_COUNT, |index| find_exact(&paths[index]));
        let batch_time = measure_median(|| {
            measure_once(REQUEST_COUNT / BATCH_SIZE, |index| {
                let batch = &paths[index * BATCH_SIZE..][..BATCH_SIZE];
                map.prefetch_paths(batch.iter().map(String::as_bytes));
                batch.iter().for_each(|path| find_exact(path));
            })
        });
        print_result(
            &format!("{name}, prefetched"),
            batch_time / BATCH_SIZE as f64,
            "ns",
        );
    }
}

/// One pattern in five is a regular expression, and half of those have no literal prefix.
fn bench_patterns(pattern_count: usize) {
    let rules = build_list(pattern_count, |index| {
        let prefix = SourcePart::Literal(format!("/section-{index}/").into());
        let path = match index % 10 {
            0 => SourcePath::Regex(format!(r"^/section-{index}/(.+)\.html$").into()),
            5 => SourcePath::Regex(format!(r"^/[a-z]+-{index}/([^/]+)$").into()),
            1..5 => SourcePath::Template(vec![prefix, SourcePart::Splat]),
            _ => SourcePath::Template(vec![prefix, SourcePart::Placeholder("slug".into())]),
        };
        (
            path,
            vec![
                TargetPart::Literal("https://new.example/posts/".into()),
                TargetPart::Capture(1),
            ],
        )
    });
    let map = report_duration(&format!("{pattern_count} patterns: compile"), || {
        RedirectMap::compile(rules).unwrap()
    });
    let mut buffers = MatchBuffers::default();
    for (name, directory, is_hit) in [("hit", "section", true), ("miss", "0", false)] {
        let paths = generate_paths(pattern_count, |index| {
            format!("/{directory}-{index}/an-old-title.html")
        });
        report_time(name, REQUEST_COUNT, |index| {
            assert_eq!(
                map.find(&mut buffers, build_request(&paths[index]))
                    .is_some(),
                is_hit
            );
        });
    }
}

fn build_list(
    rule_count: usize,
    build_rule: impl Fn(usize) -> (SourcePath<'static>, Vec<TargetPart<'static>>),
) -> RuleList {
    let mut list = RuleList::new();
    for (path, target) in (0..rule_count).map(build_rule) {
        list.push(&Rule::new(1, path, 301, target)).unwrap();
    }
    list
}

/// Returns the paths of uniformly random indexes below `rule_count`.
fn generate_paths(rule_count: usize, format_path: impl Fn(usize) -> String) -> Vec<String> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..REQUEST_COUNT)
        .map(|_| format_path(rng.usize(..rule_count)))
        .collect()
}

fn build_request(path: &str) -> MapRequest<'_> {
    MapRequest {
        host: HOST.as_bytes(),
        is_subdomain: false,
        path: path.as_bytes(),
        query: b"",
    }
}

fn report_duration<R>(name: &str, operation: impl FnOnce() -> R) -> R {
    let start_time = Instant::now();
    let result = operation();
    print_result(name, start_time.elapsed().as_secs_f64() * 1e3, "ms");
    result
}
