//! An owner can neither read nor modify another owner's link. The routes come from the node's
//! OpenAPI document, so new routes are covered automatically.

use serde_json::{Value, json};

use super::{create_client, fetch_all_pages};
use crate::support::helpers::*;
use crate::support::{Backend, HttpClient};

on_both_backends!(no_route_exposes_or_modifies_link_of_another_owner);

/// A marker in every field of the link except its code.
const SECRET: &str = "s3cret";

/// For each filter parameter, a value that matches the link.
const MATCHING_FILTERS: [(&str, &str); 8] = [
    ("tag", "shared"),
    ("q", "hers"),
    ("prefix", "her"),
    ("host", "s3cret.example.com"),
    ("owner", "ann"),
    ("state", "active"),
    ("domain", "127.0.0.1"),
    ("code", "hers"),
];

fn no_route_exposes_or_modifies_link_of_another_owner(backend: &Backend) {
    let node = backend.start_node();
    let ann_client = create_client(&node, "ann", "write");
    let (url, tags) = (format!("https://{SECRET}.example.com/"), ["shared", SECRET]);
    ann_client
        .create_link_with(&json!({ "alias": "hers", "url": url, "title": SECRET, "tags": tags }));
    let referrer_client = node.public_client().with_header("Referer", &url);
    referrer_client.get("/hers").expect_status(302);
    wait_for_clicks(&node, "hers", 1);
    let list_owner_links = || fetch_all_pages(&ann_client, &format!("{URLS_PATH}?"), "urls");
    let initial_links = list_owner_links();

    let other_clients = ["write", "read"].map(|role| create_client(&node, "bo", role));
    let openapi_document = node.anonymous_client().get("/api/v1/openapi.json").json();
    let mut owner_match_count = 0;
    for (template, operations) in openapi_document["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let method = method.to_uppercase();
            let requires_key = operation["security"] != json!([]);
            for path in build_paths(template, operation) {
                for other_client in other_clients.iter().chain([&node.anonymous_client()]) {
                    for (status, text) in send_requests(other_client, &method, &path) {
                        assert!(!text.contains(SECRET), "{method} {path}: {text}");
                        let is_owner_only = requires_key && template.contains("{code}");
                        assert!(!is_owner_only || status >= 400, "{method} {path}: {text}");
                    }
                }
                if method == "GET" {
                    owner_match_count += usize::from(ann_client.get(&path).text().contains(SECRET));
                }
            }
        }
    }
    assert!(
        owner_match_count > MATCHING_FILTERS.len(),
        "too few requests return the link to its owner"
    );
    assert_eq!(list_owner_links(), initial_links);

    for path in ["/api/v1/stats", "/api/v1/stats?tag=shared"] {
        assert_eq!(other_clients[1].get(path).json()["clicks"], 0);
        assert_eq!(ann_client.get(path).json()["clicks"], 1);
    }
    let plain_code = ann_client.create_link(&make_target("plain"));
    assert_ne!(
        other_clients[0].create_link(&make_target("plain")),
        plain_code
    );
    let not_found_body = other_clients[0].get(&make_link_path("nobodys")).text();
    assert_eq!(
        other_clients[0].get(&make_link_path("hers")).text(),
        not_found_body
    );
}

/// Returns paths of the route that address the link: one with only the required parameters, and one
/// for each optional filter added.
fn build_paths(template: &str, operation: &Value) -> Vec<String> {
    let name = template.split(['{', '}']).nth(1).unwrap_or_default();
    let path = template.replace(
        &format!("{{{name}}}"),
        if name == "code" { "hers" } else { "ann" },
    );
    let build_filters = |is_required: bool| {
        let parameters = operation["parameters"].as_array().unwrap().iter();
        parameters
            .filter(move |parameter| {
                parameter["in"] == "query" && parameter["required"] == is_required
            })
            .filter_map(|parameter| {
                MATCHING_FILTERS
                    .iter()
                    .find(|(name, _)| parameter["name"] == *name)
            })
            .map(|(name, value)| format!("{name}={value}&"))
    };
    let base_path = format!("{path}?{}", build_filters(true).collect::<String>());
    let filtered_paths = build_filters(false).map(|filter| format!("{base_path}{filter}"));
    filtered_paths.chain([base_path.clone()]).collect()
}

fn send_requests(api: &HttpClient, method: &str, path: &str) -> Vec<(u16, String)> {
    let takeover_body = json!({ "alias": "hers", "url": make_target("his") });
    let responses = match method {
        "GET" | "DELETE" => vec![api.send_request(method, path, None)],
        _ => [
            json!({}),
            json!({ "disabled": true }),
            json!({ "urls": [takeover_body] }),
            takeover_body,
        ]
        .iter()
        .map(|body| api.send_json(method, path, body))
        .collect(),
    };
    let responses = responses.into_iter().map(Result::unwrap);
    responses
        .map(|response| (response.status, response.text()))
        .collect()
}
