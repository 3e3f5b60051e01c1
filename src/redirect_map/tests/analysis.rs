//! The linter and the diff.

use super::*;

/// `expected` has the start of each diagnostic.
#[track_caller]
fn assert_diagnostics(rules: &[(&str, &str)], expected: &[&str]) {
    let diagnostics = lint::check_map(&compile_map(rules), HOST);
    assert_eq!(diagnostics.len(), expected.len(), "{diagnostics:#?}");
    for (diagnostic, start) in diagnostics.iter().zip(expected) {
        assert!(diagnostic.to_string().starts_with(start), "{diagnostic}");
    }
}

#[test]
fn loops_are_errors() {
    assert_diagnostics(
        &[
            ("/a", "/b?x=1"),
            ("/b", "https://old.example/a#f"),
            ("/c", "/a"),
            ("/d/*", "/d/e/$1"),
            (r"~^/f/(\d+)$", "/f/$10"),
        ],
        &[
            "line 1: error: /a is in a redirect loop with line 2",
            "line 2: error: /b is in a redirect loop with line 1",
            "line 3: warning: /c leads to the redirect loop",
            "line 4: error: /d/* is a redirect loop",
            "line 5: error",
        ],
    );
}

#[test]
fn chains_are_warnings() {
    assert_diagnostics(
        &[
            ("/a", "/b"),
            ("/b", "/c"),
            ("/c", "https://new.example/a"),
            ("/Up", "/up"),
            ("/d/*", "/d"),
            ("/e?id=1", "/e"),
        ],
        &[
            "line 1: warning: /a starts a chain of 3",
            "line 2: warning: /b starts a chain of 2",
        ],
    );
}

#[test]
fn only_unreachable_rules_are_reported() {
    let sources = [
        "/g/*",
        "/g/x",
        "/g/:a/b",
        "~^/g/[0-9]+",
        "/p",
        "/p?id=1",
        "/p",
        "/P",
        "/h/:a",
        "/h/",
        "/h/*",
        "~/g/",
        "~^/(g|i)/",
    ];
    assert_diagnostics(
        &sources.map(|source| (source, "https://new.example/")),
        &[
            "line 2: warning: /g/x is unreachable, because /g/* on line 1",
            "line 3: warning",
            "line 4: warning",
            "line 7: warning",
        ],
    );
}

#[test]
fn diff_pairs_rules_by_source() {
    let old = parse_list(&[
        ("/a", "/1"),
        ("/b", "/2"),
        ("/c", "/3"),
        ("/d", "/4"),
        ("/d", "/5"),
    ]);
    let new = parse_list(&[
        ("/a", "/0"),
        ("/e", "/6"),
        ("/%63", "/3"),
        ("/d", "/4"),
        ("/d", "/7"),
    ]);
    let expected = diff::RuleDiff {
        added: vec![1],
        changed: vec![(0, 0), (4, 4)],
        removed: vec![1],
        is_reordered: false,
    };
    assert_eq!(diff::diff_rules(&old, &new), expected);
}

#[test]
fn diff_detects_reordering_and_ignores_lines() {
    let old = parse_list(&[("/a", "/1"), ("/*", "/2")]);
    let reordered = diff::diff_rules(&old, &build_list(old.iter().rev()));
    assert_eq!(
        reordered,
        diff::RuleDiff {
            is_reordered: true,
            ..Default::default()
        }
    );
    let mut moved = RuleList::new();
    old.iter()
        .for_each(|rule| moved.push(&Rule { line: 9, ..rule }).unwrap());
    assert!(diff::diff_rules(&old, &moved).is_empty() && !reordered.is_empty());
}

#[test]
fn external_targets_do_not_hide_findings_of_later_rules() {
    assert_diagnostics(
        &[
            ("/a", "https://old.example.net/a"),
            ("/b", "https://old.example/b"),
            ("/a", "https://old.example.net/c"),
        ],
        &["line 2: error", "line 3: warning: /a is unreachable"],
    );
}

#[test]
fn absolute_targets_have_origins_and_samples() {
    let list = parse_list(&[
        ("/a", "https://new.example/a"),
        ("/b", "/relative"),
        ("/c", "https://new.example.net/c"),
        ("/d/*", "https://new.example.net$1"),
        ("/e/*", "$1"),
        ("/f", "mailto:f@example.com"),
    ]);
    let targets = (list.iter_absolute_targets())
        .map(|target| format!("{} {} {}", target.line, target.origin, target.url));
    assert_eq!(
        Vec::from_iter(targets),
        [
            "1 https://new.example https://new.example/a",
            "3 https://new.example.net https://new.example.net/c",
            "4 https://new.example.net https://new.example.net/x",
            "6 mailto:f@example.com mailto:f@example.com",
        ]
    );
}
