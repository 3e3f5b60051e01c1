use super::*;

#[test]
fn redirect_matches_whole_segments() {
    let file = "Redirect /help https://new.test/faq\nredirect 301 \"/my files/\" /files/\nRedirect gone /promo\n\
        RedirectMatch permanent ^/p/(\\d+)\\.htm$ \\\n  /page?n=$1\nRedirectTemp /t /u\n";
    parse_map(MapFormat::Apache, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/help?x=1", "302 https://new.test/faq?x=1"),
            ("/help/a", "302 https://new.test/faq/a"),
            ("/helpful", "none"),
            ("/my%20files/a", "301 /files/a"),
            ("/promo/x", "410"),
            ("/p/3.htm?x=1", "301 /page?n=3"),
            ("/t", "302 /u"),
        ]);
}

#[test]
fn rewrite_rules_precede_redirects_and_follow_their_flags() {
    let file = r"Redirect 301 /staff /alias
        <IfModule mod_rewrite.c>
        RewriteRule ^staff/?$ /people [R=301,NC,L]
        RewriteRule ^a/(.+)$ b/$1?k=v [R,QSA]
        RewriteRule ^/server$ /c? [R=permanent]
        RewriteRule ^d$|^e$ /f?g=1 [R=307]
        RewriteRule (.*)\.cgi$ https://new.test/$1
        RewriteRule ^x$ - [G]
        RewriteRule ^/?y https://new.test%{REQUEST_URI} [R=308,QSD]
        </IfModule>";
    parse_map(MapFormat::Apache, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/staff?x=1", "301 /people?x=1"),
            ("/STAFF/", "301 /people"),
            ("/a/z?x=1", "302 /b/z?k=v&x=1"),
            ("/server?x=1", "301 /c"),
            ("/e?x=1", "307 /f?g=1"),
            ("/bin/run.cgi", "302 https://new.test/bin/run"),
            ("/x", "410"),
            ("/yes?x=1", "308 https://new.test/yes"),
        ]);
    parse_map(
        MapFormat::Apache,
        "RewriteBase /blog\nRewriteRule ^a$ b [R]\n",
    )
    .assert_responses(&[("/blog/a", "302 /blog/b"), ("/a", "none")]);
}

#[test]
fn conditional_rules_are_reported_and_omitted() {
    let file = r#"RewriteCond %{HTTPS} off
        RewriteRule ^a$ /x [R]
        RewriteRule ^b$ /x [R]
        RewriteRule ^c - [S=1]
        RewriteRule ^c$ /x [R]
        RewriteRule ^d$ index.php [L]
        <If "%{TIME_HOUR} -gt 9">
        Redirect /e /x
        </If>
        RewriteRule ^f$ /%{ENV:LANG} [R]"#;
    parse_map(MapFormat::Apache, file)
        .assert_diagnostics(&[
            ("2: error", "line 1"),
            ("4: error", "S=1"),
            ("5: error", "line 4"),
            ("6: error", "internal"),
            ("8: error", "line 7"),
            ("10: error", "ENV:LANG"),
        ])
        .assert_responses(&[
            ("/a", "none"),
            ("/b", "302 /x"),
            ("/c", "none"),
            ("/e", "none"),
        ]);
    parse_map(
        MapFormat::Apache,
        "RewriteEngine off\nRewriteRule ^a$ /x [R]\n",
    )
    .assert_responses(&[("/a", "none")]);
}

#[test]
fn virtual_host_is_selected_by_name() {
    let file = "<VirtualHost *:80>\nServerName old.test\nRedirect / https://old.test/\n</VirtualHost>\n\
        <VirtualHost *:443>\nServerName other.test\nRedirect /a /other\n</VirtualHost>\n\
        <VirtualHost *:443>\nServerName old.test\nRewriteRule ^(.*)$ https://new.test$1 [R=301]\n</VirtualHost>\n";
    parse_map(MapFormat::Apache, file)
        .assert_diagnostics(&[("1: warning", "HTTPS"), ("7: error", "other.test")])
        .assert_responses(&[("/a", "301 https://new.test/a")]);
}
