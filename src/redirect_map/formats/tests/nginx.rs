use super::*;

#[test]
fn map_prefers_exact_keys_and_takes_status_from_return() {
    let file = r#"map $request_uri $moved { ~^/k/(?<rest>.*)$ /kb/$rest; default "";
            /K/One /first; "/p?id=1" '/a;b'; }
        map $uri $backend { /api http://127.0.0.1:9000; }
        server { if ($moved != "") { return 308 https://new.test$moved; }
            location / { proxy_pass $backend; } }"#;
    parse_map(MapFormat::Nginx, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/k/one", "308 https://new.test/first"),
            ("/k/two?x=1", "308 https://new.test/kb/two?x=1"),
            ("/p?id=1", "308 https://new.test/a;b"),
            ("/p", "none"),
            ("/api", "none"),
        ]);
}

#[test]
fn included_file_of_entries_is_a_map() {
    parse_map(
        MapFormat::Nginx,
        "/a /b;\n~*\\.bak$ /c; # comment\n/d /$cookie_x;\ninclude more.map;\n",
    )
    .assert_diagnostics(&[("3: error", "$cookie_x"), ("4: error", "included")])
    .assert_responses(&[("/A?x=1", "301 /b"), ("/x.BAK", "301 /c"), ("/d", "none")]);
}

#[test]
fn rewrite_forwards_query_and_return_does_not() {
    let file = r#"rewrite ^/a$ /b?k=v permanent;
        rewrite "^/y/(\d{4})$" /year/$1? redirect;
        rewrite ^/c https://new.test/c;
        location = /d { return 307 /e; }
        location /f { return 301 $scheme://new.test$request_uri; }
        location /g/ { rewrite ^/(.*)$ /h/$1 permanent; }
        location = /i.htm { rewrite ^/(.*)\.htm$ /$1 permanent; }
        location /j { return 410; }"#;
    parse_map(MapFormat::Nginx, file)
        .assert_diagnostics(&[])
        .assert_responses(&[
            ("/a?x=1", "301 /b?k=v&x=1"),
            ("/y/2020?x=1", "302 /year/2020"),
            ("/cat", "302 https://new.test/c"),
            ("/d?x=1", "307 /e"),
            ("/fig?x=1", "301 https://new.test/fig?x=1"),
            ("/g/x", "301 /h/g/x"),
            ("/i.htm", "301 /i"),
            ("/k.htm", "none"),
            ("/jam", "410"),
        ]);
}

#[test]
fn locations_follow_nginx_precedence() {
    let file = r"server {
        location / { return 301 /root; }
        location /a { return 301 /short; }
        location /a/b { return 301 /long; }
        location ~* \.(gif)$ { return 301 /regex/$1; }
        location ^~ /s/ { return 301 /priority; }
        location = /a/b.gif { return 301 /exact; }
        location /app/ { proxy_pass http://127.0.0.1:9000; }
        rewrite ^/a/first$ /server permanent;
    }";
    parse_map(MapFormat::Nginx, file)
        .assert_diagnostics(&[("8: warning", "404")])
        .assert_responses(&[
            ("/x", "301 /root"),
            ("/ax", "301 /short"),
            ("/a/bx", "301 /long"),
            ("/a/x.GIF", "301 /regex/GIF"),
            ("/s/x.gif", "301 /priority"),
            ("/a/b.gif", "301 /exact"),
            ("/app/x", "404"),
            ("/a/first", "301 /server"),
        ]);
}

#[test]
fn inexpressible_rules_are_reported_and_omitted() {
    let file = r"server {
        if ($http_cookie ~ beta) { rewrite ^/a$ /x permanent; }
        rewrite ^/b$ /index.php last;
        rewrite ^/(?!c) /x permanent;
        if ($request_uri = /d) { return 302 /x; }
        location /e { location /e/f { return 301 /x; } }
        location ~ \.php$ { rewrite ^/g/(\d+) /x/$1 permanent; }
        location @fallback { return 301 /x; }
    }";
    parse_map(MapFormat::Nginx, file)
        .assert_diagnostics(&[
            ("2: error", "condition"),
            ("3: error", "internal"),
            ("4: error", "look-around"),
            ("6: error", "enclosing"),
            ("7: error", "both"),
            ("8: error", "location"),
        ])
        .assert_responses(&[
            ("/a", "none"),
            ("/d", "302 /x"),
            ("/e/f", "none"),
            ("/g/1", "none"),
        ]);
    assert_file_error("server {\n return 301 /a\n}\n", "line 2");
}

#[test]
fn server_is_selected_by_name() {
    let file = r"http {
        server { listen 80; server_name .old.test; return 301 https://$host$request_uri; }
        server { listen 443 ssl; server_name other.test; return 301 /other; }
        server { listen 443 ssl; server_name .old.test; rewrite ^(.*)$ https://new.test$1 permanent; }
    }";
    parse_map(MapFormat::Nginx, file)
        .assert_diagnostics(&[("2: warning", "HTTPS"), ("3: error", "other.test")])
        .assert_responses(&[
            ("/a?x=1", "301 https://new.test/a?x=1"),
            ("www.old.test/a", "301 https://new.test/a"),
        ]);
}
