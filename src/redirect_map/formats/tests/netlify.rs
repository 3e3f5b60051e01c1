use super::*;

#[test]
fn rules_match_in_order_with_captures() {
    let file = "# Moved pages\n/tea /drinks/tea  # comment\n/shop/ https://new.test/store 302!\n\
        /shop/* https://new.test/items/:splat\n/news/:id/:id2 /n/:id2?from=:id\n/man/op_* /ops#:splat\n\
        /find q=:term kind=book /books/:term 307\n/x/*/edit /edit/:splat\n/closed /closed.html 410\n";
    parse_map(MapFormat::Netlify, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/tea?cup=1", "301 /drinks/tea?cup=1"),
            ("/shop/", "302 https://new.test/store"),
            ("/shop/a/b%20c", "301 https://new.test/items/a/b%20c"),
            ("/news/1/2?x=1", "301 /n/2?from=1"),
            ("/man/op_add", "301 /ops#add"),
            ("/find?kind=book&q=rust", "307 /books/rust"),
            ("/find?q=rust", "none"),
            ("/x/a/b/edit", "301 /edit/a/b"),
            ("/closed", "410"),
        ]);
}

#[test]
fn inexpressible_rules_are_reported_and_omitted() {
    let file = "/app/* /shell.html 200\n/de /deutsch 302 Language=de\nhttps://other.test/a /b 301\n\
        /alone\n/p?id=1 /q\nhttp://old.test/plain /b 301\n\
        http://old.test/both /b 301\nhttps://old.test/both /b 301\n/fr /francais Country=fr\n";
    parse_map(MapFormat::Netlify, file)
        .assert_diagnostics(&[
            ("1: error", "rewrite"),
            ("2: error", "Language=de"),
            ("3: error", "other.test"),
            ("4: error", "missing"),
            ("5: warning", "matches no request"),
            ("6: error", "http:// only"),
            ("9: error", "Country=fr"),
        ])
        .assert_responses(&[
            ("/app/x", "none"),
            ("/de", "none"),
            ("/a", "none"),
            ("/p?id=1", "none"),
            ("/plain", "none"),
            ("/both", "301 /b"),
            ("/fr", "none"),
        ]);
}

#[test]
fn final_not_found_page_does_not_hide_trailing_slash_fallback() {
    parse_map(MapFormat::Netlify, "/a /b\n/* /404.html 404\n")
        .assert_diagnostics(&[("2: warning", "omitted")])
        .assert_responses(&[("/a/", "301 /b"), ("/c", "none")]);
    parse_map(MapFormat::Netlify, "/* /404.html 404\n/a /b\n").assert_responses(&[("/a", "404")]);
}

#[test]
fn trailing_slash_is_ignored_above_pattern() {
    let file = "/a/ https://new.test/1\n/b https://new.test/2\n/c/* https://new.test/3/:splat\n\
        /d /d/\n/e https://new.test/4\n/e/ https://new.test/5\n/* https://new.test/other\n";
    parse_map(MapFormat::Netlify, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/a", "301 https://new.test/1"),
            ("/b/", "301 https://new.test/2"),
            ("/c", "301 https://new.test/3/"),
            ("/d/", "301 https://new.test/other"),
            ("/e/", "301 https://new.test/5"),
        ]);
}

#[test]
fn default_status_depends_on_product_and_option() {
    let format = MapFormat::CloudflarePages;
    let options = ParseOptions {
        format: Some(format),
        ..OPTIONS
    };
    let file = "/a /b\n/c /d 301\n";
    parse_map_with(options, format, file).assert_responses(&[("/a", "302 /b")]);
    parse_map_with(
        ParseOptions {
            default_status: Some(308),
            ..options
        },
        format,
        file,
    )
    .assert_responses(&[("/a", "308 /b"), ("/c", "301 /d")]);
}

#[test]
fn tabs_and_commas_do_not_make_a_table() {
    for file in [
        "/a\t\t/b\n",
        "/a\t/b\t301!\n",
        "/a\t/b\n/c/*\t/d\n",
        "/a /b\n/c /d,/e\n",
        "# from to\n/a /b\n",
        "# from\tto\n/a\t\t/b\n",
    ] {
        parse_map(MapFormat::Netlify, file).assert_responses(&[("/a?x=1", "301 /b?x=1")]);
    }
}

#[test]
fn loop_that_a_file_can_shadow_is_omitted() {
    let file = "/a/ /a/b/ 301\n/self/ /self/ 301\n/entry /a/b/\n/a/b/ /a/ 301\n\
                /c /d 301!\n/d /c\n/e /e/\n/f /f 301!\n/g/* /g/h/:splat\n";
    let test_map = parse_map(MapFormat::Netlify, file);
    test_map
        .assert_diagnostics(
            &["1: warning", "2: warning", "4: warning", "6: warning"]
                .map(|prefix| (prefix, "loop")),
        )
        .assert_responses(&[
            ("/a/", "none"),
            ("/a/b", "none"),
            ("/self/", "none"),
            ("/entry", "301 /a/b/"),
            ("/c", "301 /d"),
            ("/d", "none"),
            ("/e", "301 /e/"),
        ]);
    let findings = crate::redirect_map::lint::check_map(&test_map.map, super::DOMAIN);
    let errors = findings.iter().filter(|finding| finding.is_error());
    assert_eq!(Vec::from_iter(errors.map(|error| error.line)), [8, 9]);
}
