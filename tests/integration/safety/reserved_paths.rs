//! Reserved paths such as `robots.txt` and `.well-known/*` are served only for the owner `admin`.

use serde_json::{Value, json};

use super::create_owner_client;
use crate::support::helpers::*;
use crate::support::{Backend, Node};

on_both_backends!(stored_link_of_other_owner_is_not_served);

const CHALLENGE_ALIAS: &str = ".well-known/acme-challenge";
const CHALLENGE_PATH: &str = "/.well-known/acme-challenge/token";

fn build_link_body(alias: &str) -> Value {
    json!({ "alias": alias, "url": make_target(alias), "forwardPath": true, "ignoreCase": true })
}

#[test]
fn write_key_cannot_take_reserved_path() {
    let node = Node::start();
    let ann = create_owner_client(&node);
    ann.create_link_with(&build_link_body("mine"));
    for alias in [
        CHALLENGE_ALIAS,
        ".Well-Known",
        "robots.txt.",
        "robotſ.txt",
        "favicon.ico",
    ] {
        let link = build_link_body(alias);
        ann.post(URLS_PATH, &link).expect_status(403);
        let batch = ann.post(&format!("{URLS_PATH}/batch"), &json!({ "urls": [link] }));
        assert_eq!(batch.json()["results"][0]["status"], 403, "{alias}");
        let edit = json!({ "alias": alias });
        ann.patch(&make_link_path("mine"), &edit).expect_status(403);
        // An admin cannot move or import another owner's link there either.
        let response = node.api_client().patch(&make_link_path("mine"), &edit);
        assert_problem(response, 400, Some("alias"));
        let file = format!("code,url,owner\n{alias},https://example.com/,ann\n");
        for client in [&ann, &node.api_client()] {
            let response = client.send_request("POST", "/api/v1/import", Some(file.as_bytes()));
            response.unwrap().expect_status(200);
        }
    }
    let page = node.api_client().get(URLS_PATH).json();
    let codes: Vec<_> = page["urls"]
        .as_array()
        .unwrap()
        .iter()
        .map(get_code)
        .collect();
    assert_eq!(codes, ["mine"]);

    let link = build_link_body(CHALLENGE_ALIAS);
    let key_request = json!({ "owner": "ops", "role": "admin" });
    let issued_key = node.api_client().post("/api/v1/keys", &key_request).json();
    let response = node
        .anonymous_client()
        .with_api_key(issued_key["key"].as_str().unwrap())
        .post(URLS_PATH, &link);
    assert_eq!(response.expect_status(201).json()["owner"], "admin");
    node.get(CHALLENGE_PATH).expect_status(302);
}

#[test]
fn not_found_url_does_not_apply_to_reserved_paths() {
    let node = Node::start();
    let domain = json!({ "host": "127.0.0.1", "notFoundUrl": make_target("search") });
    node.api_client()
        .post("/api/v1/domains", &domain)
        .expect_status(201);
    node.get("/unknown").expect_status(302);
    for path in [
        CHALLENGE_PATH,
        "/%2Ewell-known%2Fx",
        "/ROBOTS.TXT).",
        "/favicon.ico",
    ] {
        assert_eq!(node.get(path).status, 404, "{path}");
    }
}

fn stored_link_of_other_owner_is_not_served(backend: &Backend) {
    let mut node = backend.start_node();
    node.api_client()
        .create_link_with(&build_link_body(CHALLENGE_ALIAS));
    node.api_client()
        .create_link_with(&build_link_body("robots.txt"));
    let paths = [CHALLENGE_PATH, "/robots.txt", "/Robots%2Etxt."];
    // Also writes the records to Redis, where they outlive the restart.
    assert_eq!(paths.map(|path| node.get(path).status), [302; 3]);
    execute_sql(backend, &node, "UPDATE carom.links SET owner = 'ann'");
    node.stop();
    node.restart();
    assert_eq!(paths.map(|path| node.get(path).status), [404; 3]);

    // The other owner's links, deleted or not, do not prevent an admin from using these paths.
    node.api_client()
        .delete(&make_link_path("robots.txt"))
        .expect_status(204);
    for alias in ["robots.txt", &CHALLENGE_PATH[1..]] {
        create_alias(&node, alias);
        assert_redirects_to(&node, alias, &make_target(alias));
    }
}
