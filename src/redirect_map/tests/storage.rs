//! The validation, limits and stored format of a rule list.

use super::*;

#[test]
fn invalid_rule_is_refused_and_changes_nothing() {
    let mut list = parse_list(&[("/a", "https://new.example/")]);
    let original = list.clone();
    let long_source = "/".repeat(limits::MAX_SOURCE_BYTES + 1);
    for (source, target, expected) in [
        ("a", "/b", "must start with `/`"),
        (&long_source, "/b", "longer than 2048"),
        ("/a", "", "is missing"),
        ("/a", "b.html", "must be an absolute URL"),
        ("/a", "//other.example", "needs a scheme"),
        ("/a", "/b\r\nX: 1", "control character"),
        ("/a", "JavaScript:alert(1)", "forbidden scheme"),
        ("/*", "https://$1", "no valid host"),
        ("/*", "https://www.$1", "capture in its host"),
        ("/*", "https://new.example:$1", "capture in its host"),
        ("/*", "https:$1", "must have `://`"),
        ("/a", "https:new.example", "must have `://`"),
        ("/*", "/$2", "capture 2"),
        ("/a", "/$q", "capture 0"),
        ("~(?:a)", "/$1", "capture 1"),
        ("~a(?=b)", "/b", "look-around"),
        ("~(a{1000}){1000}", "/b", "limit"),
    ] {
        let error = list.push(&parse_rule(source, target)).unwrap_err();
        assert!(
            error.to_string().contains(expected) && !error.is_map_limit(),
            "{target}: {error}"
        );
    }
    assert_eq!(
        list.push(&Rule {
            status: 200,
            ..parse_rule("/a", "/b")
        }),
        Err(RuleError::UnsupportedStatus(200))
    );
    assert_eq!(list, original);
}

#[test]
fn patterns_and_regexes_are_limited() {
    for (source, expected_count, expected_error) in [
        ("/*", limits::MAX_PATTERNS, RuleError::TooManyPatterns),
        ("~a", limits::MAX_REGEXES, RuleError::TooManyRegexes),
    ] {
        let rule = parse_rule(source, "/b");
        let mut list = build_list(std::iter::repeat_n(rule.clone(), expected_count));
        assert_eq!(list.push(&rule), Err(expected_error));
        assert_eq!(list.push(&parse_rule("/a", "/b")), Ok(()));
    }
    let mut list = RuleList::new();
    let error =
        std::iter::repeat_with(|| list.push(&parse_rule("~a{5000}", "/b"))).find_map(Result::err);
    assert_eq!(error, Some(RuleError::RegexesTooLarge));
}

#[test]
fn stored_format_is_stable() {
    let stored = b"carommap\x01\x01\x00\x01\0\0\0\x04\0\x03\0\x04\0\0/\x01n\0/\x01\x01a\x01b\0";
    let list = parse_list(&[("/:n?a=b", "/$1")]);
    assert_eq!(list.as_bytes(), stored);
    assert_eq!(
        RuleList::from_bytes(&stored[..stored.len() - 1]),
        Err(DecodeError)
    );
    assert_eq!(RuleList::from_bytes(*b"carommap\x02"), Err(DecodeError));
    assert_eq!(
        list.get(0).unwrap().compute_source_id(),
        xxhash_rust::xxh3::xxh3_64(b"\0/\x01\0a\x01b")
    );
}

#[test]
fn rules_round_trip_in_normal_form() {
    let list = build_list([
        Rule {
            host: Some("BÜCHER.example.".into()),
            ..parse_rule("/%61/:year/*?id=:id", "https://bücher.example/é $1$2$q")
        },
        Rule {
            status: 410,
            ignores_case: true,
            ..parse_rule("~^/(a)", "/ignored")
        },
    ]);
    let texts: Vec<_> = list
        .iter()
        .map(|rule| [rule.format_source(), rule.format_target()])
        .collect();
    assert_eq!(
        texts,
        [
            [
                "xn--bcher-kva.example/a/:year/*?id=:id",
                "https://xn--bcher-kva.example/%C3%A9%20:year:splat:id"
            ],
            ["~*^/(a)", ""],
        ]
    );
    assert_eq!(build_list(list.iter()), list);
    assert_eq!(RuleList::from_bytes(list.as_bytes()), Ok(list));
}

#[test]
fn damaged_list_is_refused_or_matches_safely() {
    let list = parse_list(&[
        ("/a/:b/*?c=:d", "https://new.example$1?$q"),
        ("~^/(a)", "/$1"),
        ("/é", "/b"),
    ]);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut accepted_count = 0;
    for _ in 0..2000 {
        let mut bytes = list.as_bytes().to_vec();
        let index = rng.usize(..bytes.len());
        bytes[index] = if rng.bool() { rng.u8(..5) } else { rng.u8(..) };
        let Ok(damaged) = RuleList::from_bytes(bytes) else {
            continue;
        };
        accepted_count += 1;
        let map = RedirectMap::compile(damaged).unwrap();
        lint::check_map(&map, HOST);
        for target in ["/a/b/c?c=d", "/a", "/É/"] {
            let location = find_location(&map, target).unwrap_or_default();
            assert!(
                location.bytes().all(|byte| byte.is_ascii_graphic()) && !location.starts_with("//")
            );
        }
    }
    assert!((100..1900).contains(&accepted_count));
}
