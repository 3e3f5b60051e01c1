use super::*;

#[test]
fn most_specific_rule_wins() {
    let file = "old.test/,https://new.test/,301,TRUE,TRUE,TRUE,TRUE\n\
        old.test/help,https://new.test/faq?from=old#top,302,false,false,true,true\n\
        old.test/help/legacy/,https://new.test/legacy,307,,,true,\n\
        old.test/help/legacy/kept,https://new.test/kept?a=1,,true\nother.test/,https://new.test/\n\
        old.test/bad,https://new.test/,301,maybe\n";
    parse_map(MapFormat::Cloudflare, file)
        .assert_diagnostics(&[("5: error", "other.test"), ("6: error", "maybe")])
        .assert_responses(&[
            ("/helpful?x=1", "301 https://new.test/helpful?x=1"),
            ("www.old.test/help", "301 https://new.test/help"),
            ("/help?x=1", "302 https://new.test/faq?from=old#top"),
            ("/help/a/b", "302 https://new.test/faq/a/b?from=old#top"),
            ("/help/legacy/a", "307 https://new.test/legacy"),
            ("/help/legacy/kept?b=2", "301 https://new.test/kept?b=2"),
        ]);
}

#[test]
fn parent_domain_applies_only_with_subdomains() {
    let file = "source_url,target_url,include_subdomains\nhttps://test/b,/y,true\nhttps://test/c,/z,false\n";
    parse_map(MapFormat::Cloudflare, file)
        .assert_diagnostics(&[("3: error", "host")])
        .assert_responses(&[("/b", "301 /y"), ("/c", "none")]);
}
