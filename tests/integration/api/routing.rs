//! Route matching and query parameter validation.

use crate::support::Node;
use crate::support::helpers::{BATCH_PATH, URLS_PATH, assert_problem, create_alias};

#[test]
fn method_selects_between_static_and_templated_paths() {
    let node = Node::start();
    let client = node.api_client();
    create_alias(&node, "batch");
    let link = client.get(&format!("{BATCH_PATH}/")).expect_status(200);
    assert_eq!(link.json()["code"], "batch");
    for (path, expected_methods) in [
        (BATCH_PATH, "POST"),
        ("/api/v1/urls/a", "GET, PATCH, DELETE, HEAD"),
    ] {
        let response = client.send_request("PUT", path, Some(b"{}")).unwrap();
        assert_eq!(response.header("allow"), Some(expected_methods));
        assert_problem(response, 405, None);
    }
    let detail = assert_problem(client.get("/api/v1/urls//stats"), 404, None);
    assert!(detail.contains("no such route"), "{detail}");
}

#[test]
fn invalid_query_parameters_are_rejected_by_name() {
    let node = Node::start();
    let client = node.api_client();
    let list_links = |query| client.get(&format!("{URLS_PATH}?{query}"));
    list_links("limit=&tag=&tag=a").expect_status(200);
    for (query, field, expected_detail) in [
        ("tags=", "tags", "no such query parameter"),
        ("tag=a&tag=", "tag", "given twice"),
        ("limit=x", "limit", "invalid digit"),
    ] {
        let detail = assert_problem(list_links(query), 400, Some(field));
        assert!(detail.contains(expected_detail), "{query}: {detail}");
    }
    let detail = assert_problem(client.delete(URLS_PATH), 400, Some("tag"));
    assert_eq!(detail, "tag is missing");
}
