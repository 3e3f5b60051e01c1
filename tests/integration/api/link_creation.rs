//! Link creation: single, batched and concurrent.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::helpers::*;
use crate::support::{Backend, Node};

on_both_backends!(
    every_create_endpoint_returns_working_link,
    concurrent_creates_share_commits_and_resolve_conflicts,
    row_rejected_by_database_does_not_fail_other_rows,
);

fn every_create_endpoint_returns_working_link(backend: &Backend) {
    let mut node = backend.start_node();
    assert_response_describes_link(&node);
    assert_only_plain_unedited_link_is_deduplicated(&node);
    assert_batch_returns_result_per_row(&node);

    let code = node.create_link(&make_target("durable"));
    node.kill();
    node.restart();
    assert_redirects_to(&node, &code, &make_target("durable"));
}

fn assert_response_describes_link(node: &Node) {
    let (api, url) = (node.api_client(), make_target("first"));
    let response = api
        .post(URLS_PATH, &json!({ "url": url }))
        .expect_status(201);
    let (link, code) = (response.json(), get_code(&response.json()));
    let short_url = format!("http://{}/{code}", node.address());
    assert!(code.len() == 7 && code.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    assert_eq!(response.location(), Some(&*short_url));
    assert_eq!([&link["shortUrl"], &link["url"]], [&short_url, &url]);
    assert_eq!(
        api.get(&make_link_path(&code)).expect_status(200).json(),
        link
    );
    assert_redirects_to(node, &code, &url);

    let shorten = |url: &str| api.post("/api/v1/shorten", &json!({ "url": url }));
    let expected_body = json!({ "key": code, "long_url": url, "short_url": short_url });
    assert_eq!(shorten(&url).expect_status(200).json(), expected_body);
    let second_link = shorten(&make_target("second")).expect_status(201).json();
    assert_redirects_to(
        node,
        second_link["key"].as_str().unwrap(),
        &make_target("second"),
    );
}

fn assert_only_plain_unedited_link_is_deduplicated(node: &Node) {
    let (api, url) = (node.api_client(), make_target("reused"));
    let create_with_options = || {
        api.create_link_with(&json!({ "url": url, "dedupe": false }));
        api.create_link_with(&json!({ "url": url, "ttlSeconds": 600 }));
        api.create_link_with(&json!({ "url": url, "title": "A title" }));
        api.create_link_with(&json!({ "url": url, "tags": ["a"] }));
    };
    create_with_options();
    let plain_code = api.create_link(&url);
    create_with_options();
    let duplicate_response = api
        .post(URLS_PATH, &json!({ "url": url }))
        .expect_status(200);
    assert_eq!(get_code(&duplicate_response.json()), plain_code);

    let patch = json!({ "url": make_target("moved") });
    api.patch(&make_link_path(&plain_code), &patch)
        .expect_status(200);
    assert_ne!(api.create_link(&make_target("moved")), plain_code);
    let next_code = api.create_link(&url);
    api.delete(&make_link_path(&next_code)).expect_status(204);
    assert_ne!(api.create_link(&url), next_code);
}

fn assert_batch_returns_result_per_row(node: &Node) {
    let url = make_target("row");
    let (plain_row, dedupe_row) = (json!({ "url": url }), json!({ "url": url, "dedupe": true }));
    let alias_row = json!({ "url": url, "alias": "row" });
    let invalid_rows = [json!({ "url": "row" }), json!(7)];
    let rows = [
        &plain_row,
        &plain_row,
        &dedupe_row,
        &dedupe_row,
        &alias_row,
        &alias_row,
    ];
    let results = create_batch(node, rows.into_iter().cloned().chain(invalid_rows));

    let codes = Vec::from_iter(results[..5].iter().map(get_code));
    codes
        .iter()
        .for_each(|code| assert_redirects_to(node, code, &url));
    assert_eq!(HashSet::<&String>::from_iter(&codes).len(), 4);
    assert_eq!((&codes[2], &*codes[4]), (&codes[3], "row"));
    let problems = results[5..]
        .iter()
        .map(|result| [&result["status"], &result["field"]]);
    let expected = json!([[409, "alias"], [400, "url"], [400, null]]);
    assert_eq!(json!(Vec::from_iter(problems)), expected);
    assert!(create_batch(node, []).is_empty());
}

fn concurrent_creates_share_commits_and_resolve_conflicts(backend: &Backend) {
    let mut nodes = start_nodes(backend);
    let mut create_hundred = |make_link: fn(usize) -> Value| {
        let responses = create_concurrently(&mut nodes, &Vec::from_iter((0..100).map(make_link)));
        let commits = nodes
            .iter()
            .map(|node| node.get_metric("carom_create_commits_total"));
        (responses, commits.sum::<f64>())
    };
    let count_status = |responses: &[(u16, Value)], status| {
        responses
            .iter()
            .filter(|response| response.0 == status)
            .count()
    };

    let (distinct_responses, commit_count) =
        create_hundred(|index| json!({ "url": make_target(index) }));
    assert_eq!(count_status(&distinct_responses, 201), 100);
    assert!(commit_count <= 50.0, "{commit_count} commits");

    let (duplicate_responses, _) = create_hundred(|_| json!({ "url": make_target("one") }));
    assert_eq!(
        [201, 200].map(|status| count_status(&duplicate_responses, status)),
        [1, 99]
    );
    assert!(
        duplicate_responses
            .iter()
            .all(|(_, link)| link["code"] == duplicate_responses[0].1["code"])
    );

    let (conflicting_responses, _) =
        create_hundred(|index| json!({ "url": make_target(index), "alias": "prize" }));
    assert_eq!(
        [201, 409].map(|status| count_status(&conflicting_responses, status)),
        [1, 99]
    );
    let created_index = conflicting_responses
        .iter()
        .position(|(status, _)| *status == 201);
    assert_redirects_to(&nodes[0], "prize", &make_target(created_index.unwrap()));
    for (index, (_, link)) in distinct_responses.iter().enumerate() {
        assert_redirects_to(&nodes[0], &get_code(link), &make_target(index));
    }
}

fn row_rejected_by_database_does_not_fail_other_rows(backend: &Backend) {
    let mut nodes = [backend.node_builder().expect_error("unlucky").start()];
    let trigger_condition = format!("FOR EACH ROW WHEN (NEW.url = '{}')", make_target(13));
    match get_stores(backend) {
        Some((postgres, _)) => postgres.execute(&format!(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
             AS $$ BEGIN RAISE 'unlucky'; END $$;
             CREATE TRIGGER refuse BEFORE INSERT ON carom.links {trigger_condition} EXECUTE FUNCTION refuse()"
        )),
        None => (open_sqlite(&nodes[0]).execute_batch(&format!(
            "CREATE TRIGGER carom.refuse BEFORE INSERT ON links {trigger_condition}
             BEGIN SELECT RAISE(ABORT, 'unlucky'); END"
        )))
        .unwrap(),
    }
    let links = Vec::from_iter((0..20).map(|index| json!({ "url": make_target(index) })));
    let single_results = create_concurrently(&mut nodes, &links)
        .into_iter()
        .map(|response| response.1);
    for mut results in [single_results.collect(), create_batch(&nodes[0], links)] {
        let error_response = results.remove(13);
        assert_eq!(error_response["status"], 500);
        assert!(
            !error_response.to_string().contains("unlucky"),
            "{error_response}"
        );
        for (link, index) in results.iter().zip((0..13).chain(14..)) {
            assert_redirects_to(&nodes[0], &get_code(link), &make_target(index));
        }
    }
}

#[test]
fn validation_error_names_invalid_field() {
    let node = Node::start();
    let (alias, too_many_tags) = ("a".repeat(256), Vec::from_iter((0..33).map(make_target)));
    let aliases = json!([
        "a?b=1", "a#b", "..", "api", "API/x", "healthz", "", alias, 7
    ]);
    let timestamps = json!(["2001-01-01T00:00:00Z", "2999-01-01T00:00:00", "soon", 7]);
    for (field, values) in [
        ("url", json!([null, "", 7])),
        ("alias", aliases),
        ("ttlSeconds", json!([0, -1, 10_i64.pow(18), 1e30, 1.5, "1"])),
        ("expiresAt", timestamps),
        ("title", json!(["a\0", "a".repeat(1025)])),
        ("tags", json!([[""], ["a".repeat(256)], too_many_tags, "a"])),
        ("dedupe", json!(["yes"])),
        ("ttl_seconds", json!([60])),
    ] {
        for value in values.as_array().unwrap() {
            let mut link = json!({ "url": make_target("x") });
            link[field] = value.clone();
            assert_create_rejected(&node, &link, field);
        }
    }
    assert_create_rejected(&node, &json!({}), "url");
    let conflicting_expiry =
        json!({ "url": make_target("x"), "ttlSeconds": 9, "expiresAt": "2999-01-01T00:00:00Z" });
    assert_create_rejected(&node, &conflicting_expiry, "expiresAt");
    assert_eq!(node.get_metric("carom_links_created_total"), 0.0);
}

#[test]
fn json_body_is_parsed_regardless_of_content_type() {
    let node = Node::start();
    let form_content_type = "application/x-www-form-urlencoded";
    let api = node
        .api_client()
        .with_header("Content-Type", form_content_type);
    let post_body = |body: &[u8]| api.send_request("POST", URLS_PATH, Some(body)).unwrap();
    post_body("\u{feff}{\"url\": \"https://example.com\"}\r\n".as_bytes()).expect_status(201);
    let non_object_bodies: [&[u8]; 4] =
        [b"", b"url=a", b"[\"https://example.com\"]", b"{\"url\": "];
    for body in non_object_bodies {
        assert_problem(post_body(body), 400, None);
    }
}

#[test]
fn size_limits_are_inclusive_and_enforced() {
    let node = Node::start();
    let longest_url = make_target("a".repeat((32 << 10) - make_target("").len()));
    let link = json!({ "url": longest_url, "alias": "a".repeat(255) });
    assert_redirects_to(
        &node,
        &node.api_client().create_link_with(&link),
        &longest_url,
    );

    let make_rows = |row_count| (0..row_count).map(|index| json!({ "url": make_target(index) }));
    let last_link = create_batch(&node, make_rows(10_000)).remove(9_999);
    assert_redirects_to(&node, &get_code(&last_link), &make_target(9_999));
    let oversized_batch = json!({ "urls": Vec::from_iter(make_rows(10_001)) });
    let detail = assert_problem(
        node.api_client().post(BATCH_PATH, &oversized_batch),
        413,
        Some("urls"),
    );
    assert!(detail.contains("10000"), "{detail}");

    let authorization_header = format!("Authorization: Bearer {}", crate::support::API_KEY);
    let length_header = format!("Content-Length: {}", (8 << 20) + 1);
    let head = format!(
        "POST {BATCH_PATH} HTTP/1.1\r\nHost: h\r\n{authorization_header}\r\n{length_header}\r\n\r\n"
    );
    let response = read_until_closed(send_raw_request(&node, &head));
    assert!(response.starts_with("HTTP/1.1 413"), "{response}");
}
