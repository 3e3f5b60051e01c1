use super::*;

#[test]
fn key_determines_match_method() {
    let file = "# base\nold.test/a   /b\n^/n/([0-9]+)$ /news/\\1\nother.test/a /c\n/d /e extra\nold.test https://new.test/\n";
    parse_map(MapFormat::Haproxy, file)
        .assert_diagnostics(&[
            ("4: error", "other.test"),
            ("5: error", "a key and a target"),
        ])
        .assert_responses(&[
            ("/a?x=1", "302 /b"),
            ("/n/12", "302 /news/12"),
            ("/d", "302 https://new.test/"),
        ]);
}
