//! `/yourls-api.php`. `tests/clients/run` also calls it with third-party libraries.

use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::{API_KEY, Backend, HttpResponse, Node, Sandbox};

on_both_backends!(stats_rank_only_links_of_the_keys_owner);

const YOURLS_PATH: &str = "/yourls-api.php";

fn call_api(node: &Node, key: &str, query: &str) -> HttpResponse {
    node.get(&format!("{YOURLS_PATH}?signature={key}&{query}"))
}

fn post_body(node: &Node, query: &str, content_type: &str, body: &str) -> HttpResponse {
    let client = node
        .anonymous_client()
        .with_header("Content-Type", content_type);
    (client.send_request(
        "POST",
        &format!("{YOURLS_PATH}?{query}"),
        Some(body.as_bytes()),
    ))
    .unwrap()
}

fn create_key(node: &Node, owner: &str, role: &str) -> String {
    let key = (node.api_client()).post("/api/v1/keys", &json!({ "owner": owner, "role": role }));
    key.json()["key"].as_str().unwrap().into()
}

#[test]
fn every_encoding_and_format_works_and_key_is_not_logged() {
    let sandbox = Sandbox::default();
    let log_path = sandbox.path("access.log");
    let mut node = Node::builder()
        .args(["--access-log", log_path.to_str().unwrap()])
        .start();
    let (url, base_url) = (make_target("a"), format!("http://{}", node.address()));
    let format_part = |(name, value): (&str, &str)| {
        format!("--x\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let parts = [
        ("signature", API_KEY),
        ("action", "shorturl"),
        ("url", &url),
        ("keyword", "ä/b"),
        ("title", "<b>&"),
    ];
    let body = parts.map(format_part).concat() + "--x--\r\n";
    let created = post_body(
        &node,
        "format=json&keyword=other",
        "multipart/form-data; boundary=x",
        &body,
    )
    .json();
    assert_eq!(created["status"], "success");
    assert_eq!(created["shorturl"], format!("{base_url}/%C3%A4/b"));
    assert_redirects_to(&node, "%C3%A4/b", &url);

    let body =
        format!("username=u&password={API_KEY}&action=expand&shorturl={base_url}/%25C3%25A4/b");
    let xml = post_body(&node, "", "application/x-www-form-urlencoded", &body)
        .expect_status(200)
        .text();
    assert!(
        xml.starts_with("<?xml") && xml.contains(&format!("<longurl>{url}</longurl>")),
        "{xml}"
    );
    assert!(xml.contains("<title>&lt;b&gt;&amp;</title>"), "{xml}");

    let query = format!("action=shorturl&format=simple&url={url}");
    let short_url = call_api(&node, API_KEY, &query).expect_status(200).text();
    assert!(short_url.starts_with(&base_url));
    assert_eq!(
        call_api(&node, API_KEY, &query).expect_status(200).text(),
        short_url
    );
    call_api(&node, API_KEY, &format!("{query}&keyword=%C3%A4/b")).expect_status(400);
    call_api(&node, API_KEY, &format!("{query}&keyword=yourls-api.php")).expect_status(400);
    assert_eq!(
        call_api(&node, API_KEY, "action=version&format=simple").text(),
        "1.10.0"
    );

    let read_key = create_key(&node, "ann", "read");
    for (key, query, expected_status, expected_code) in [
        (API_KEY, "action=delete", 400, "error:action"),
        (
            API_KEY,
            "action=shorturl&url=javascript:1",
            400,
            "error:nourl",
        ),
        (
            API_KEY,
            &format!("action=shorturl&url={short_url}"),
            400,
            "error:noloop",
        ),
        (
            API_KEY,
            "action=expand&shorturl=https://other.example/%C3%A4/b",
            404,
            "error:notfound",
        ),
        (API_KEY, "action=stats&limit=1001", 400, "error:parameter"),
        (
            &read_key,
            "action=expand&shorturl=%C3%A4/b",
            404,
            "error:notfound",
        ),
        (
            &read_key,
            &format!("action=shorturl&url={url}"),
            403,
            "error:auth",
        ),
        ("wrong", "action=version", 403, "error:auth"),
        ("", "action=version", 403, "error:auth"),
    ] {
        let response = call_api(&node, key, &format!("format=json&{query}"));
        assert_eq!(
            response.expect_status(expected_status).json()["code"],
            expected_code,
            "{query}"
        );
    }
    post_body(&node, "", "multipart/form-data; boundary=x", "--x\r\n").expect_status(400);

    node.stop();
    let access_log = std::fs::read_to_string(log_path).unwrap();
    assert!(access_log.contains(YOURLS_PATH) && !access_log.contains(API_KEY));
    assert!(
        node.log_lines()
            .iter()
            .all(|line| !line.raw.contains(API_KEY))
    );
}

#[test]
fn public_node_lets_anonymous_client_shorten_but_not_list() {
    let node = Node::builder().args(["--public"]).start();
    let query = format!("action=shorturl&format=simple&url={}", make_target("a"));
    let short_url = call_api(&node, "", &query).expect_status(200).text();
    let response = call_api(
        &node,
        "",
        &format!("action=expand&format=simple&shorturl={short_url}"),
    );
    assert_eq!(response.text(), make_target("a"));
    call_api(&node, "", "action=stats&limit=5").expect_status(403);
    call_api(&node, "wrong", &query).expect_status(403);
}

fn stats_rank_only_links_of_the_keys_owner(backend: &Backend) {
    let node = backend.start_node();
    create_alias(&node, "foreign");
    let key = create_key(&node, "ann", "write");
    for (code, click_count) in [("a", 2), ("b", 3), ("c", 1)] {
        let query = format!(
            "action=shorturl&keyword={code}&title={code}&url={}",
            make_target(code)
        );
        call_api(&node, &key, &query).expect_status(200);
        (0..click_count).for_each(|_| drop(node.get(&format!("/{code}"))));
    }
    wait_for_clicks(&node, "c", 1);
    for (query, expected_titles) in [
        ("limit=9", "bac"),
        ("filter=top&limit=1&start=1", "a"),
        ("filter=bottom&limit=2", "ca"),
        ("filter=last&limit=2", "cb"),
        ("filter=last", ""),
    ] {
        let reply = call_api(&node, &key, &format!("action=stats&format=json&{query}")).json();
        assert_eq!(
            reply["stats"],
            json!({ "total_links": 3, "total_clicks": 6 })
        );
        let titles =
            (1..).map_while(|rank| reply["links"][format!("link_{rank}")]["title"].as_str());
        assert_eq!(String::from_iter(titles), expected_titles, "{query}");
    }
    let reply = call_api(&node, &key, "action=stats&format=json&filter=rand&limit=2").json();
    assert_eq!(reply["links"].as_object().map(|links| links.len()), Some(2));
    let reply = call_api(&node, &key, "action=url-stats&format=json&shorturl=b").json();
    assert_eq!(reply["link"]["clicks"], Value::from(3));
}
