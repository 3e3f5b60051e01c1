//! Imports each third-party export format. Importing the same file again adds nothing.

use serde_json::{Value, json};

use super::{ImportResult, Workspace};

const TEA: &str = "https://shop.example.org/tea?kind=green&size=2";
const SAMPLE_CREATED_AT: &str = "2022-11-20T16:45:10Z";

/// Imports `file` twice and asserts the `expected` links. The placeholder `{TEA}` in `file` is
/// replaced with that constant's URL.
#[track_caller]
fn assert_imports(file: &str, rejected_count: u64, expected: Value) -> ImportResult {
    let (workspace, file) = (Workspace::new_sqlite(), file.replace("{TEA}", TEA));
    let link_count = expected.as_array().unwrap().len() as u64;
    let first_result =
        workspace
            .run_import(&file, "")
            .assert_counts([link_count, 0, 0, rejected_count]);
    workspace
        .run_import(&file, "")
        .assert_counts([0, link_count, 0, rejected_count]);
    workspace.assert_links(expected);
    first_result
}

#[test]
fn shlink_export_is_imported() {
    let file = "createdAt,domain,shortCode,shortUrl,longUrl,title,tags,visits\n\
        2022-11-20T11:45:10-05:00,go.example.org,tea,https://go.example.org/tea,{TEA},\"Tea, loose\",drinks|shop,907\n\
        2022-11-21T00:00:00+00:00,DEFAULT,%E8%8C%B6,https://go.example.org/%E8%8C%B6,{TEA},,,0\n";
    let expected_link = json!({ "code": "tea", "url": TEA, "domain": null, "createdAt": SAMPLE_CREATED_AT,
        "title": "Tea, loose", "tags": ["drinks", "shop"], "clicks": 907 });
    assert_imports(
        file,
        0,
        json!([expected_link, { "code": "茶", "tags": null }]),
    );
}

#[test]
fn yourls_export_is_imported() {
    let table_csv = "keyword,url,title,timestamp,ip,clicks\n\
        tea,{TEA},NULL,2022-11-20 16:45:10,198.51.100.4,12\n";
    let expected_link = json!({ "code": "tea", "url": TEA, "title": null, "createdAt": SAMPLE_CREATED_AT, "clicks": 12 });
    let result = assert_imports(table_csv, 0, json!([expected_link]));
    assert!(result.stderr.contains("not imported: \"ip\""), "{result:?}");
    let plugin_csv = "source,target,hits\r\n/tea/,{TEA},3\r\n";
    assert_imports(plugin_csv, 0, json!([{ "code": "tea", "clicks": 3 }]));
}

#[test]
fn bitly_import_creates_both_codes_and_counts_clicks_once() {
    let file = "Link,Custom Link,Date created,Title,Destination URL,Engagements,Status\n\
        bit.ly/4Qq9Zz1,go.example.org/tea,2022-11-20 16:45:10,Tea,{TEA},80,Active\n\
        bit.ly/2Mm7Kk0,,2022-11-20 16:45:10,,{TEA},5,Deleted\n";
    let expected = json!([
        { "code": "tea", "url": TEA, "clicks": 80, "createdAt": SAMPLE_CREATED_AT, "disabled": null },
        { "code": "4Qq9Zz1", "url": TEA, "clicks": 0, "title": "Tea" },
        { "code": "2Mm7Kk0", "clicks": 5, "disabled": true },
    ]);
    assert_imports(file, 0, expected);
}

#[test]
fn dub_links_are_case_insensitive() {
    let file = "Short link,Destination URL,Clicks,Created at,Tags\n\
        https://go.example.org/Tea,{TEA},6,2022-11-20T16:45:10.000Z,\"hot, cold\"\n";
    let expected_link =
        json!({ "code": "Tea", "ignoreCase": true, "tags": ["hot", "cold"], "clicks": 6 });
    assert_imports(file, 0, json!([expected_link]));
}

#[test]
fn cloudflare_redirects_are_imported() {
    let file = "go.example.org/tea,{TEA}\n\
        https://go.example.org/help,https://example.org/faq,307,true,false,true\n\
        go.example.org/any,https://example.org/,302,,,TRUE,FALSE\n";
    let expected = json!([
        { "code": "tea", "url": TEA, "status": 301, "forwardPath": null },
        { "code": "help", "status": 307, "forwardQuery": true, "forwardPath": true },
        { "code": "any", "status": null, "forwardPath": null },
    ]);
    assert_imports(file, 0, expected)
        .assert_line_message(3, "note: the link does not match the paths below it");
}

#[test]
fn kutt_protected_link_is_imported_disabled() {
    let file = r#"{"total": 4, "data": [
        {"address": "tea", "target": "{TEA}", "description": "a ] \" }", "password": false,
         "visit_count": 19, "created_at": "2022-11-20T16:45:10.000Z"},
        {"address": "vault", "target": "{TEA}", "password": true},
        {"address": "gone", "target": "{TEA}", "expire_in": "2023-02-01 00:00:00"},
        {"address": "no spaces", "target": "{TEA}"}], "skip": 0}"#;
    let expected = json!([
        { "code": "tea", "title": "a ] \" }", "clicks": 19, "createdAt": SAMPLE_CREATED_AT, "disabled": null },
        { "code": "vault", "disabled": true },
        { "code": "gone", "expiresAt": "2023-02-01T00:00:00Z" },
    ]);
    (assert_imports(file, 1, expected).assert_line_message(4, "password"))
        .assert_line_message(6, "the code \"no spaces\" cannot");
}

#[test]
fn nginx_map_is_imported() {
    let file = "map $uri $to {\n  default \"\";\n  /Tea {TEA}; # sells\n  \
        '/a/b' 'https://example.org/#x;y';\n  ~*\\.pdf$ https://example.org/pdf;\n  \
        /q https://example.org/$args;\n}\n";
    let expected = json!([
        { "code": "Tea", "url": TEA, "ignoreCase": true },
        { "code": "a/b", "url": "https://example.org/#x;y" },
    ]);
    (assert_imports(file, 2, expected).assert_line_message(5, "regular expression"))
        .assert_line_message(6, "variable");
}

#[test]
fn netlify_redirects_are_imported() {
    let file = "/tea {TEA}\n\n/help/*  https://example.org/faq/:splat  302!\n\
        /* /shell.html 200\n/de https://example.org/de 302 Country=de\n/p/:id https://example.org/:id\n\
        /* https://example.org/:splat\n";
    let expected = json!([
        { "code": "tea", "url": TEA, "status": 301, "forwardQuery": null },
        { "code": "help", "url": "https://example.org/faq", "forwardPath": true, "forwardQuery": true, "status": null },
    ]);
    let result = assert_imports(file, 4, expected).assert_line_message(4, "rewrite");
    result
        .assert_line_message(7, "rootUrl")
        .assert_line_message(5, "conditions")
        .assert_line_message(6, "placeholders");
}

#[test]
fn rule_below_earlier_prefix_rule_is_rejected() {
    let redirects_file = "/help/a https://example.org/1\n/help/* https://example.org/faq/:splat\n\
        /help/b https://example.org/2\n/helper https://example.org/3\n";
    let apache_file = "Redirect /help/a https://example.org/1\nRedirect /help https://example.org/faq\n\
        Redirect /help/b https://example.org/2\nRedirect /helper https://example.org/3\n";
    for (format, file) in [
        ("netlify", redirects_file),
        ("cloudflare-pages", redirects_file),
        ("apache", apache_file),
    ] {
        let workspace = Workspace::new_sqlite();
        (workspace.run_import(file, &format!("--format {format}")))
            .assert_counts([3, 0, 0, 1])
            .assert_line_message(3, "unreachable, because \"/help/*\"");
        workspace
            .assert_links(json!([{ "code": "help/a" }, { "code": "help" }, { "code": "helper" }]));
    }
    let https_upgrade_file = "http://go.example.org/* https://go.example.org/:splat 301!\n\
        https://go.example.org/tea {TEA} 301\n";
    assert_imports(https_upgrade_file, 1, json!([{ "code": "tea" }]));
}

#[test]
fn url_list_creates_one_link_per_row() {
    let file = "# ours\n{TEA}\nhttps://example.org/a,b;c\n\nexample.org/bare\n{TEA}";
    let expected = json!([{ "url": TEA }, { "url": "https://example.org/a,b;c" }, { "url": TEA }]);
    assert_imports(file, 1, expected).assert_line_message(5, "scheme");
}

#[test]
fn campaign_source_column_is_not_used_as_code() {
    let workspace = Workspace::new_sqlite();
    let file = format!("source\turl\nmail\t{TEA}\nmail\t{TEA}2\n");
    workspace.run_import(file, "").assert_counts([2, 0, 0, 0]);
    assert!(
        workspace
            .export_links()
            .iter()
            .all(|link| link["code"] != "mail")
    );
}
