//! Differential tests: generated lists must get the same responses from a node as from nginx and
//! from Netlify's matcher, except for the differences that `docs/redirect-maps.md` lists.
//!
//! Paths have few distinct segments, so that rules overlap. `CAROM_TEST_SEED` selects the lists.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::process::Command;

use fastrand::Rng;
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::requests::{Redirect, put_map, send_get};
use crate::support::helpers::read_env_setting;
use crate::support::{Node, ReverseProxy, find_program, run_command};

const HOST: &str = "www.example.org";
const LIST_COUNT: usize = 12;
const RULES_PER_LIST: usize = 12;
const REQUESTS_PER_LIST: usize = 60;
const SEGMENTS: [&str; 4] = ["docs", "doc", "42", "a.html"];
/// Requests also have segments that only a pattern or a fallback matches.
const REQUEST_ONLY_SEGMENTS: [&str; 2] = ["Docs", "caf%C3%A9"];
const QUERIES: [&str; 6] = ["", "", "", "?id=7", "?id=8&page=2", "?page=2"];

fn choose_text<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn generate_path(rng: &mut Rng, segments: &[&str], max_segment_count: usize) -> String {
    (0..rng.usize(1..=max_segment_count))
        .map(|_| format!("/{}", choose_text(rng, segments)))
        .collect()
}

fn generate_request(rng: &mut Rng) -> String {
    let segments = [&SEGMENTS[..], &SEGMENTS, &REQUEST_ONLY_SEGMENTS].concat();
    generate_path(rng, &segments, 3) + choose_text(rng, &["", "", "/"]) + choose_text(rng, &QUERIES)
}

/// Returns `request_target` with each combination of lower case and a toggled trailing slash.
fn list_fallback_requests(request_target: &str) -> [String; 3] {
    let (path, query) =
        request_target.split_at(request_target.find('?').unwrap_or(request_target.len()));
    let toggled_path = path
        .strip_suffix('/')
        .map_or(format!("{path}/"), String::from);
    [
        &path.to_lowercase(),
        &toggled_path,
        &toggled_path.to_lowercase(),
    ]
    .map(|path| format!("{path}{query}"))
}

/// Applies generated lists in `format`, and compares a node's responses with those that
/// `query_reference` returns for a list and its requests.
fn compare_with_reference(
    format: &str,
    generate_list: fn(&mut Rng) -> String,
    query_reference: fn(&str, &[String]) -> Vec<Redirect>,
) {
    let seed = read_env_setting("CAROM_TEST_SEED", 1);
    let (node, mut rng, mut redirect_count) = (Node::start(), Rng::with_seed(seed), 0);
    let mut failures = String::new();
    for _ in 0..LIST_COUNT {
        let list = generate_list(&mut rng);
        put_map(&node, HOST, &format!("format={format}"), &list);
        let requests = Vec::from_iter((0..REQUESTS_PER_LIST).map(|_| generate_request(&mut rng)));
        let mut reference_requests = requests.clone();
        reference_requests.extend(
            requests
                .iter()
                .flat_map(|request| list_fallback_requests(request)),
        );
        let responses = query_reference(&list, &reference_requests);
        let reference = BTreeMap::from_iter(reference_requests.into_iter().zip(responses));

        let mut mismatches = String::new();
        for request in &requests {
            let (actual, expected) = (send_get(node.address(), HOST, request), &reference[request]);
            // nginx's `return` decodes a capture, and carom passes it on as it was sent.
            let is_equal = actual.0 == expected.0
                && percent_decode_str(&actual.1).eq(percent_decode_str(&expected.1));
            let is_fallback = expected.0 == 404
                && matches!(actual.0, 301..=308)
                && list_fallback_requests(request)
                    .iter()
                    .any(|request| reference[request].0 != 404);
            redirect_count += usize::from(!expected.1.is_empty());
            if !is_equal && !is_fallback {
                mismatches += &format!("{request}: expected {expected:?}, got {actual:?}\n");
            }
        }
        if !mismatches.is_empty() {
            failures += &format!("\n{list}\n{mismatches}");
        }
    }
    assert!(failures.is_empty(), "CAROM_TEST_SEED={seed}\n{failures}");
    assert!(
        redirect_count > LIST_COUNT * REQUESTS_PER_LIST / 5,
        "only {redirect_count} requests matched"
    );
}

/// Returns a regular expression that starts with `path` and has one group.
fn generate_regex(rng: &mut Rng, path: &str) -> String {
    let anchor = choose_text(rng, &["^", "^", "^", ""]);
    let suffix = choose_text(
        rng,
        &[
            "/(.*)$",
            "(.*)",
            r"/(\d+)$",
            "/([^/]+)/?$",
            "(/?)$",
            r"/(.+)\.html$",
        ],
    );
    format!("{anchor}{}{suffix}", path.replace('.', r"\."))
}

fn generate_nginx_config(rng: &mut Rng) -> String {
    let (mut map_entries, mut rewrites, mut locations) =
        (String::new(), String::new(), String::new());
    // nginx rejects a duplicate map key or location.
    let mut used_paths = HashSet::new();
    for index in 0..RULES_PER_LIST {
        let path = generate_path(rng, &SEGMENTS, 2);
        let regex = generate_regex(rng, &path);
        let path = path + choose_text(rng, &["", "", "/"]);
        let target = format!("https://rule{index}.example.net/to");
        let status = choose_text(rng, &["301", "302", "307", "308"]);
        let regex_operator = choose_text(rng, &["~", "~*"]);
        match rng.u8(..7) {
            0 if used_paths.insert(("map", path.clone())) => {
                map_entries += &format!("{path} {target};\n")
            }
            1 => map_entries += &format!("{regex_operator}{regex} {target}/$1;\n"),
            2 | 3 => {
                let query = choose_text(rng, &["", "?", "?from=old"]);
                let flag = choose_text(rng, &["permanent", "redirect"]);
                rewrites += &format!("rewrite {regex} {target}/$1{query} {flag};\n");
            }
            4 | 5 if used_paths.insert(("location", path.clone())) => {
                let modifier = choose_text(rng, &["=", "", "^~"]);
                let suffix = choose_text(rng, &["", "$request_uri", "$is_args$args"]);
                locations += &format!(
                    "location {modifier} {path} {{ return {status} {target}{suffix}; }}\n"
                );
            }
            _ => {
                locations += &format!(
                    "location {regex_operator} {regex} {{ return {status} {target}/$1; }}\n"
                )
            }
        }
    }
    let mut server_directives = [
        rewrites,
        "if ($new_url) { return 301 $new_url; }\n".into(),
        locations,
    ];
    rng.shuffle(&mut server_directives);
    format!(
        "map $uri $new_url {{\n{map_entries}}}\nserver {{\nlisten 80;\nlog_not_found off;\nroot empty;\n{}}}\n",
        server_directives.concat()
    )
}

fn query_nginx(config: &str, requests: &[String]) -> Vec<Redirect> {
    let nginx = ReverseProxy::start_nginx_with(config);
    Vec::from_iter(
        requests
            .iter()
            .map(|request| send_get(nginx.address(), HOST, request)),
    )
}

#[test]
fn generated_configurations_match_nginx() {
    compare_with_reference("nginx", generate_nginx_config, query_nginx);
}

fn generate_netlify_list(rng: &mut Rng) -> String {
    // If a list has `/a` and also `/a/` or `/a/*`, carom does not ignore the trailing slash.
    let mut has_slash_by_path = HashMap::new();
    let mut rules = Vec::from_iter((0..RULES_PER_LIST).map(|index| {
        let path = generate_path(rng, &SEGMENTS, 2);
        let has_slash = *has_slash_by_path.entry(path.clone()).or_insert(rng.bool());
        let (source, target_path) = match (rng.u8(..7), has_slash) {
            (0, _) => (path + "*", "/:splat"),
            (1, _) => (path + "/:name", "?name=:name"),
            (2, _) => (format!("/:first{path}/*"), "/:first/:splat"),
            (3 | 4, true) => (path + "/*", "/:splat"),
            (_, true) => (path + "/", "?from=old"),
            (3, false) => (path + " id=:id", "/:id"),
            (4, false) => (path + " id=7", ""),
            (_, false) => (path, ""),
        };
        let status = choose_text(rng, &["", "301", "302", "307!", "308"]);
        format!("{source} https://rule{index}.example.net/to{target_path} {status}\n")
    }));
    // carom prefers a rule with a query condition to an earlier rule with the same path.
    rules.sort_by_key(|rule| !rule.contains(" id="));
    rules.concat()
}

fn query_netlify(list: &str, requests: &[String]) -> Vec<Redirect> {
    let root = env!("CARGO_MANIFEST_DIR");
    let package_directory = format!("{root}/target/netlify-redirector");
    assert!(
        fs::exists(&package_directory).unwrap(),
        "netlify-redirector is missing: use tests/run"
    );
    let input_file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &input_file,
        json!({ "list": list, "requests": requests }).to_string(),
    )
    .unwrap();
    let mut command = Command::new(find_program("node", "Node.js 26"));
    command.arg(format!(
        "{root}/tests/integration/redirect_maps/match_netlify.mjs"
    ));
    command
        .current_dir(package_directory)
        .stdin(File::open(&input_file).unwrap());
    let mut responses: Vec<Redirect> = serde_json::from_str(&run_command(&mut command)).unwrap();
    // Netlify's proxy forwards the query, which its matcher does not.
    for ((_, location), request) in responses.iter_mut().zip(requests) {
        if let (Some(rule_host), Some((_, query))) =
            (location.split('/').nth(2), request.split_once('?'))
            && !location.contains('?')
            && !list
                .lines()
                .any(|rule| rule.contains(rule_host) && rule.contains(" id="))
        {
            *location += &format!("?{query}");
        }
    }
    responses
}

#[test]
fn generated_lists_match_netlify() {
    compare_with_reference("netlify", generate_netlify_list, query_netlify);
}
