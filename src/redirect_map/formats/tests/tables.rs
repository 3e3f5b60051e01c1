use super::*;

#[test]
fn sources_may_have_any_path_and_query() {
    let file = "Status,Old URL,New URL,Owner\n,https://OLD.test/view.asp,/list,\n302,http://old.test:8080/view.asp?n=1,/one,\n\
        410,old.test/removed,,\n,/Menu (2024).pdf,/menu card,\n,\"/a,b+c\",/abc,\n,about.html,/about,\n\
        ,https://other.test/x,/y,\n,/no-target,,\nsoon,/s,/t,\n,/anchor#part,/t,\n";
    parse_map(MapFormat::Csv, file)
        .assert_diagnostics(&[
            ("1: warning", "Owner"),
            ("8: error", "other.test"),
            ("9: error", "target is missing"),
            ("10: error", "soon"),
            ("11: error", "fragment"),
        ])
        .assert_responses(&[
            ("/view.asp?n=2", "301 /list"),
            ("/view.asp?x=y&n=1", "302 /one"),
            ("/removed", "410"),
            ("/Menu%20(2024).pdf", "301 /menu%20card"),
            ("/a,b+c", "301 /abc"),
            ("/about.html", "301 /about"),
            ("/x", "none"),
        ]);
}

#[test]
fn header_delimiter_and_encoding_are_detected() {
    let utf16: Vec<u8> = "\u{feff}from\tto\r\n/a\t/b\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for file in [
        &b"/a,/b"[..],
        b"/a\t/b\t301\n",
        b"/a;/b\r",
        b"\xef\xbb\xbf\"/a\" | /b\n",
        b"# list\n\n/a,/b\n#/c,/d\n",
        b"Relaunch\nsep=;\nNew;Old\n/b;/a\nNew;Old\n",
        b"# target,source\n/b,/a\n",
        b"https://old.test/a,/b\n",
        &utf16,
    ] {
        let map = parse_map(MapFormat::Csv, file);
        map.assert_responses(&[("/a?x=1", "301 /b"), ("/c", "none")]);
        assert_eq!(map.map.rule_count(), 1);
        assert!(
            !map.diagnostics.iter().any(Diagnostic::is_error),
            "{:?}",
            map.diagnostics
        );
    }
}

#[test]
fn ambiguous_rows_are_reported() {
    parse_map(
        MapFormat::Csv,
        b"Alt,Neu\n/a,/b\n/c,/d,301,de\n/caf\xe9,/e\n#N/A,/f\n/g,/h\n/i,/j\n",
    )
    .assert_diagnostics(&[
        ("1: warning", "header"),
        ("3: error", "4 cells"),
        ("4: error", "UTF-8"),
        ("5: error", "#N/A"),
    ])
    .assert_responses(&[("/a", "301 /b"), ("/c", "none")]);
}

#[test]
fn wildcards_and_regular_expressions_are_patterns() {
    let file = "old,new\n/blog/*,/news/*\n/wiki/A*,/search\n^/id/(\\d+)$,/n/$1\n/u/:name,/users/:name\n/x/(.*),/y/$1\n";
    parse_map(MapFormat::Csv, file)
        .assert_diagnostics(&[
            ("3: warning", "literally"),
            ("6: error", "regular expression"),
        ])
        .assert_responses(&[
            ("/blog/a/b", "301 /news/a/b"),
            ("/wiki/A*", "301 /search"),
            ("/wiki/Ant", "none"),
            ("/id/7", "301 /n/7"),
            ("/u/kim", "301 /users/kim"),
        ]);
}

#[test]
fn rules_keep_their_hosts_without_a_domain() {
    parse_map_with(
        ParseOptions::default(),
        MapFormat::Csv,
        "a.test/x,/1\nb.test/x,/2\n",
    )
    .assert_responses(&[
        ("a.test/x", "301 /1"),
        ("b.test/x", "301 /2"),
        ("/x", "none"),
    ]);
}

#[test]
fn wordpress_code_is_the_status() {
    let file = "source,target,regex,code,type,hits,title,status\n/a,/b,0,307,url,3,,active\n\
        ^/y/(\\d+)/(.*),/year/$1/$2,1,301,url,0,,active\n/paused,/b,0,301,url,0,,disabled\n/dead,,0,410,error,0,,active\n\
        /member,/unknown,0,301,url,0,,active\n/proxy,/b,0,200,pass,0,,active\n^/p\\?id=(\\d+),/p/$1,1,301,url,0,,active\n\
        ^/caf%C3%A9/\\d$,/cafe,1,301,url,0,,active\n";
    parse_map(MapFormat::Wordpress, file)
        .assert_diagnostics(&[
            ("6: error", "condition"),
            ("7: error", "pass"),
            ("8: error", "query"),
        ])
        .assert_responses(&[
            ("/a", "307 /b"),
            ("/y/2020/x?p=2", "301 /year/2020/x?p=2"),
            ("/paused", "none"),
            ("/dead", "410"),
            ("/member", "none"),
            ("/caf%C3%A9/1", "301 /cafe"),
        ]);
    parse_map(MapFormat::Wordpress, "/a,/b,0,302\n/c/(.*),/d/$1,1,301\n")
        .assert_responses(&[("/a", "302 /b"), ("/c/e", "301 /d/e")]);
}
