//! Which rule wins, and the `Location` that it yields.

use super::*;

#[test]
fn paths_are_compared_after_decoding_and_nfc() {
    let map = compile_map(&[
        ("/caf%C3%A9", "/1"),
        ("/a b+c", "/2"),
        ("/100%25", "/3"),
        ("/x/y", "/4"),
        ("/p%2fq", "/5"),
        ("/latin%e9", "/6"),
        ("/é/*", "/7/$1"),
        ("/s?q=a b", "/8"),
    ]);
    assert_locations(
        &map,
        &[
            ("/café", "/1"),
            ("/cafe%CC%81", "/1"),
            ("/CAF%C3%89", "/1"),
            ("/a%20b%2Bc", "/2"),
            ("/100%25", "/3"),
            ("/100%", "/3"),
            ("/x%2Fy", "none"),
            ("/p%2Fq", "/5"),
            ("/p/q", "none"),
            ("/p%252Fq", "none"),
            ("/latin%E9", "/6"),
            ("/e%cc%81/%41e%cc%81%2f", "/7/%41e%cc%81%2f"),
            ("/s?q=a+b", "/8"),
            ("/s?%71=a%20b", "/8"),
            ("/s?q=a%2Bb", "none"),
        ],
    );
}

#[test]
fn fallback_never_redirects_a_request_to_itself() {
    let map = compile_map(&[
        ("/About", "/about"),
        ("/docs", "https://old.example/docs/"),
        ("/Blog/*", "/blog/$1"),
        ("/Page?id=1", "/page"),
    ]);
    assert_locations(
        &map,
        &[
            ("/ABOUT", "/about"),
            ("/about", "none"),
            ("/docs/", "none"),
            ("/blog/x", "none"),
            ("/BLOG/x", "/blog/x"),
            ("/page?id=1", "/page"),
        ],
    );
}

#[test]
fn subdomain_rule_does_not_match_its_own_target() {
    let rule = Rule {
        includes_subdomains: true,
        ..parse_rule("/*", "https://www.old.example$p")
    };
    let map = RedirectMap::compile(build_list([rule])).unwrap();
    for (host, expected) in [("m.old.example", true), ("www.old.example", false)] {
        let request = MapRequest {
            host: host.as_bytes(),
            is_subdomain: true,
            ..build_request("/a")
        };
        assert_eq!(
            map.find(&mut MatchBuffers::default(), request).is_some(),
            expected
        );
    }
}

#[test]
fn captures_cannot_change_the_origin_or_add_parameters() {
    let map = compile_map(&[
        ("/r/*", "/$1"),
        ("/bare/*", "$1"),
        ("/abs/*", "https://new.example$1"),
        ("/suffix/*", "https://new.example$1.html"),
        ("/q/*", "/s?q=$1#$1"),
        ("/id?id=:id", "/item/$q"),
    ]);
    assert_locations(
        &map,
        &[
            ("/r//other.example", "/other.example"),
            ("/r/\\/other.example", "/other.example"),
            ("/r/%2Fother.example", "/%2Fother.example"),
            ("/r/\t/é\r\n", "/%09/%C3%A9%0D%0A"),
            ("/bare/https://other.example", "/https://other.example"),
            ("/bare/", "/"),
            ("/abs/.other.example", "https://new.example/.other.example"),
            ("/abs/@other.example", "https://new.example/@other.example"),
            ("/suffix/", "https://new.example/.html"),
            ("/q/a&b=1;c", "/s?q=a%26b%3D1%3Bc#a&b=1;c"),
            ("/id?x=1&id=4?admin=1", "/item/4%3Fadmin=1"),
        ],
    );
}

#[test]
fn long_request_or_location_matches_nothing() {
    let map = compile_map(&[("/*", "/$1$1$1$1$1")]);
    assert!(find_location(&map, &"/a".repeat(3000)).is_some());
    assert_eq!(find_location(&map, &"/a".repeat(4000)), None);
    let map = compile_map(&[("/*", "/x")]);
    assert_eq!(
        find_location(&map, &"/".repeat(limits::MAX_REQUEST_PATH_BYTES + 1)),
        None
    );
}

#[test]
fn query_is_forwarded_before_the_fragment() {
    use QueryForwarding::*;
    for (query_forwarding, target, expected) in [
        (Drop, "/t", "/t"),
        (Append, "/t#f", "/t?a=1&b=2#f"),
        (Append, "/t?a=0", "/t?a=0&a=1&b=2"),
        (Append, "/t?", "/t?a=1&b=2"),
        (IfTargetHasNoQuery, "/t#?", "/t?a=1&b=2#?"),
        (IfTargetHasNoQuery, "/t?c=3", "/t?c=3"),
        (Merge, "/t?a=0#f", "/t?a=0&b=2#f"),
    ] {
        let rules = build_list([Rule {
            query_forwarding,
            ..parse_rule("/s", target)
        }]);
        assert_locations(
            &RedirectMap::compile(rules).unwrap(),
            &[("/s?a=1&b=2", expected), ("/s", target)],
        );
    }
}

#[test]
fn regex_matches_a_path_beyond_the_backtracker_and_the_dfa() {
    let map = compile_map(&[
        (r"~\bé\b", "/word"),
        (r"~x$", "/x"),
        (r"~(.*)(?:ab|c){300}(.)$", "/end/$2"),
    ]);
    let long_path = format!("/{}{}z", "d".repeat(7000), "c".repeat(300));
    assert_locations(
        &map,
        &[
            ("/%C3%A9", "/word"),
            ("/é%C3%A9x", "/x"),
            (&long_path, "/end/z"),
        ],
    );
}

#[test]
fn matching_does_not_allocate_after_warm_up() {
    let map = compile_map(&[
        ("/exact", "/1"),
        ("/page?id=:id", "/2/$q"),
        ("/café/:name/*", "/3/$1?r=$2"),
        (r"~^/tag/(\d+)$", "/4/$1"),
        (r"~(.*)\.gif$", "/5$1"),
        (r"~\.png$", "/6"),
        (r"~\.jpg$", "/7"),
    ]);
    let mut buffers = MatchBuffers::default();
    let mut match_all = || {
        for target in [
            "/exact",
            "/EXACT/",
            "/page?id=%41",
            "/cafe%CC%81/a/b",
            "/tag/7",
            "/a.gif",
            "/unknown",
        ] {
            map.prefetch_paths([target.as_bytes()].into_iter());
            assert_eq!(
                map.find(&mut buffers, build_request(target)).is_some(),
                target != "/unknown"
            );
        }
    };
    match_all();
    match_all();
    assert_eq!(allocation_counter::measure(match_all).count_total, 0);
}

#[test]
fn map_reports_its_parameters_and_exact_paths() {
    let map = compile_map(&[("/a%20b", "/1"), ("/page?Id=1", "/2"), ("/c/*", "/3")]);
    assert_eq!(map.iter_exact_paths().collect::<Vec<_>>(), ["/a b"]);
    assert!(map.matches_query_parameter("%49d") && !map.matches_query_parameter("utm"));
}

#[test]
fn query_merging_compares_a_bounded_number_of_parameters() {
    let rule = Rule {
        query_forwarding: QueryForwarding::Merge,
        ..parse_rule("/a", "/b?id=1")
    };
    let map = RedirectMap::compile(build_list([rule])).unwrap();
    let padding = "x&".repeat(limits::MAX_REQUEST_PARAMETERS - 1);
    assert_locations(
        &map,
        &[(
            &format!("/a?{padding}id=2&id=3"),
            &format!("/b?id=1&{padding}id=3"),
        )],
    );
}
