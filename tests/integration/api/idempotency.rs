//! A request that is retried with the same `Idempotency-Key` creates no duplicates.

use std::thread;

use serde_json::json;

use super::{create_client, list_codes};
use crate::support::helpers::*;
use crate::support::{Backend, HttpClient};

on_both_backends!(retried_request_creates_no_duplicates);

fn retried_request_creates_no_duplicates(backend: &Backend) {
    let nodes = start_nodes(backend);
    let with_idempotency_key =
        |api: &HttpClient, key: &str| api.with_header("Idempotency-Key", key);
    let (api, other_api) = (nodes[0].api_client(), nodes.last().unwrap().api_client());

    let link = json!({ "url": make_target("one"), "title": "not plain" });
    let code = with_idempotency_key(&api, "one").create_link_with(&link);
    let retry_response = with_idempotency_key(&other_api, "one")
        .post(URLS_PATH, &link)
        .expect_status(200);
    assert_eq!(get_code(&retry_response.json()), code);
    let response =
        with_idempotency_key(&api, "one").post(URLS_PATH, &json!({ "url": make_target("two") }));
    assert_problem(response, 422, Some("Idempotency-Key"));
    let response = with_idempotency_key(&api, &"k".repeat(256)).post(URLS_PATH, &link);
    assert_problem(response, 400, Some("Idempotency-Key"));

    let ann_client = create_client(nodes.last().unwrap(), "ann", "write");
    assert_ne!(
        with_idempotency_key(&ann_client, "one").create_link_with(&link),
        code
    );

    let rows = json!({ "urls": [
        { "url": make_target("same") },
        { "url": make_target("same") },
        { "url": "no scheme" },
        { "url": make_target("named"), "alias": "named" },
        { "url": make_target("secret"), "codeLength": 22 },
    ] });
    let send_batch = |api| {
        with_idempotency_key(api, "many")
            .post(BATCH_PATH, &rows)
            .expect_status(200)
            .json()
    };
    let responses = thread::scope(|scope| {
        let threads =
            [&api, &other_api, &api, &other_api].map(|api| scope.spawn(move || send_batch(api)));
        threads.map(|handle| handle.join().unwrap()["results"].take())
    });
    for results in &responses {
        assert_eq!(results[2]["field"], "url");
        for row in [0, 1, 3, 4] {
            assert_eq!(get_code(&results[row]), get_code(&responses[0][row]));
        }
    }
    assert_eq!(list_codes(&api, "owner=admin").len(), 5);
    let response = with_idempotency_key(&api, "many").post(BATCH_PATH, &json!({ "urls": [link] }));
    assert_problem(response, 422, Some("Idempotency-Key"));

    // A retry still returns the same link after that link is edited.
    let patch = json!({ "title": "edited" });
    api.patch(&make_link_path(&code), &patch).expect_status(200);
    let retry_response = with_idempotency_key(&api, "one")
        .post(URLS_PATH, &link)
        .expect_status(200)
        .json();
    assert_eq!(
        (get_code(&retry_response), &retry_response["title"]),
        (code, &patch["title"])
    );
}
