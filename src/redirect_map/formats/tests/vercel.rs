use super::*;

#[test]
fn path_patterns_and_statuses_follow_vercel() {
    let file = r#"{"cleanUrls": true, "redirects": [
        {"source": "/a", "destination": "/b?x=1#top"},
        {"source": "/u/:id", "destination": "https://new.test:8443/user/:id", "permanent": false},
        {"source": "/docs/:path*", "destination": "/manual/:path*", "statusCode": 301},
        {"source": "/f/:id(\\d+).:type", "destination": "/file/:id?type=:type", "permanent": true},
        {"source": "/old/(.*)", "destination": "/new/$1"},
        {"source": "/list{-:page}?", "destination": "/page/:page?"},
        {"source": "/s", "destination": "/search/:q", "has": [{"type": "query", "key": "q"}]}
    ]}"#;
    parse_map(MapFormat::Vercel, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/a?x=2&y=3", "308 /b?x=1&y=3#top"),
            ("/u/7", "307 https://new.test:8443/user/7"),
            ("/u/7/8", "none"),
            ("/docs", "301 /manual/"),
            ("/docs/a/b", "301 /manual/a/b"),
            ("/docsx", "none"),
            ("/f/12.png", "308 /file/12?type=png"),
            ("/f/x.png", "none"),
            ("/old/a/b", "308 /new/a/b"),
            ("/list", "308 /page/"),
            ("/list-2", "308 /page/2"),
            ("/s?q=tea", "308 /search/tea?q=tea"),
            ("/s", "none"),
        ]);
}

#[test]
fn conditions_are_reported_with_their_lines() {
    let file = r#"{"redirects": [
        {"source": "/a", "destination": "/x", "has": [{"type": "cookie", "key": "beta"}]},
        {"source": "/b", "destination": "/x", "missing": [{"type": "header", "key": "x"}]},
        {"source": "/c", "destination": "/x", "has": [{"type": "host", "value": "other.test"}]},
        {"source": "/:path((?!uk/).*)", "destination": "/uk/:path"},
        {"source": "/d/*", "destination": "/x"},
        {"source": "/e"}],
        "rewrites": []}"#;
    let map = parse_map(MapFormat::Vercel, file);
    map.assert_diagnostics(&[
        ("2: error", "cookie"),
        ("3: error", "missing"),
        ("4: error", "other.test"),
        ("5: error", "look-around"),
        ("6: error", "/:path*"),
        ("7: error", "destination"),
        ("8: warning", "rewrites"),
    ]);
    assert_eq!(map.map.rule_count(), 0);
    assert_file_error("{\"rewrites\": []}", "no \"redirects\"");
}

#[test]
fn bulk_csv_has_its_own_defaults() {
    let file = "source,destination,permanent,caseSensitive,preserveQueryParams\n/a,/b,,,\n/C,/d,t,t,t\n/A,/later,,,\n/c,/lower,,,\n";
    parse_map(MapFormat::VercelCsv, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/A?x=1", "307 /b"),
            ("/C?x=1", "308 /d?x=1"),
            ("/c", "307 /lower"),
        ]);
}
