//! One owner's requests do not delay or fail another owner's.

use std::sync::mpsc;
use std::thread;

use serde_json::json;

use super::{TAGS_PATH, build_node, issue_key, lock_tags, wait_for_blocked_queries};
use crate::support::helpers::{URLS_PATH, make_target};
use crate::support::{HttpClient, Node, Postgres, TEST_TIMEOUT};

fn sign_in(node: &Node, key: &str) -> HttpClient {
    let (client, body) = (node.anonymous_client(), format!("key={key}"));
    let response = client.send_request("POST", "/admin/sign-in", Some(body.as_bytes()));
    let response = response.unwrap().expect_status(303);
    let cookie = response.header("set-cookie").unwrap().split(';').next();
    client.with_header("Cookie", cookie.unwrap())
}

#[test]
fn owner_with_300_searches_gets_429_and_others_are_served() {
    const RUNNING_SEARCHES: usize = 3;
    const QUEUED_SEARCHES: usize = 256;
    let postgres = Postgres::start();
    let node = build_node(&postgres.url()).start();
    let [(busy_api, busy_dashboard), (other_api, other_dashboard)] =
        ["busy", "other"].map(|owner| {
            let key = issue_key(&node, owner, "read");
            let api = node.anonymous_client().with_api_key(&key);
            (api, sign_in(&node, &key))
        });
    let (sender, responses) = mpsc::channel();
    thread::scope(|scope| {
        let _lock = lock_tags(&postgres);
        let search = || sender.send(busy_api.get(TAGS_PATH)).unwrap();
        (0..RUNNING_SEARCHES).for_each(|_| drop(scope.spawn(search)));
        wait_for_blocked_queries(&postgres, RUNNING_SEARCHES as i64);
        (RUNNING_SEARCHES..300).for_each(|_| drop(scope.spawn(search)));
        for _ in RUNNING_SEARCHES + QUEUED_SEARCHES..300 {
            let response = responses.recv_timeout(TEST_TIMEOUT).unwrap();
            assert_eq!(response.expect_status(429).header("retry-after"), Some("1"));
        }
        let response = busy_dashboard.get("/admin").expect_status(429);
        assert_eq!(response.header("retry-after"), Some("1"));
        other_api.get(URLS_PATH).expect_status(200);
        other_dashboard.get("/admin").expect_status(200);
    });
    for response in responses.try_iter() {
        assert!(matches!(response.status, 200 | 429), "{response:?}");
    }
}

#[test]
fn owner_with_running_imports_does_not_delay_other_owners() {
    let postgres = Postgres::start();
    let node = build_node(&postgres.url()).start();
    let [busy_api, other_api] = ["busy", "other"]
        .map(|owner| (node.anonymous_client()).with_api_key(&issue_key(&node, owner, "write")));
    thread::scope(|scope| {
        let _lock = lock_tags(&postgres);
        for index in 0..4 {
            let row = json!({ "url": make_target(index), "password": "secret", "tags": ["sale"] });
            let busy_api = &busy_api;
            scope.spawn(move || busy_api.post("/api/v1/import", &row).expect_status(200));
        }
        wait_for_blocked_queries(&postgres, 2);
        let batch = json!({ "urls": [{ "url": make_target("other") }] });
        (other_api.post("/api/v1/urls/batch", &batch)).expect_status(200);
    });
}

#[test]
fn sole_owner_may_fill_bulk_queue() {
    const RUNNING_IMPORTS: usize = 2;
    const ACCEPTED_IMPORTS: usize = RUNNING_IMPORTS + 256;
    const REJECTED_IMPORTS: usize = 5;
    let postgres = Postgres::start();
    let node = build_node(&postgres.url()).start();
    let (sender, statuses) = mpsc::channel();
    let import_link = |index: usize| {
        let row = json!({ "url": make_target(index), "tags": ["sale"] });
        let response = node.api_client().post("/api/v1/import", &row);
        sender.send(response.status).unwrap();
    };
    thread::scope(|scope| {
        let _lock = lock_tags(&postgres);
        let spawn_import = |index| drop(scope.spawn(move || import_link(index)));
        (0..RUNNING_IMPORTS).for_each(spawn_import);
        wait_for_blocked_queries(&postgres, RUNNING_IMPORTS as i64);
        (RUNNING_IMPORTS..ACCEPTED_IMPORTS + REJECTED_IMPORTS).for_each(spawn_import);
        for _ in 0..REJECTED_IMPORTS {
            assert_eq!(statuses.recv_timeout(TEST_TIMEOUT).unwrap(), 429);
        }
    });
    assert_eq!(Vec::from_iter(statuses.try_iter()), [200; ACCEPTED_IMPORTS]);
}
