//! Link quotas and creation rate limits of plans.

use std::thread;

use serde_json::{Value, json};

use super::{create_client, fetch_all_pages, put_json};
use crate::support::helpers::*;
use crate::support::{Backend, HttpClient, Node};

on_both_backends!(plan_limits_are_enforced);

const OWNER_PATH: &str = "/api/v1/owners/ann";

fn plan_limits_are_enforced(backend: &Backend) {
    let node = backend.start_node();
    assert_quota_is_exact(&node);
    assert_default_plan_rate_limits_owners_without_plan(&node);
    assert_assigned_plan_cannot_be_deleted(&node);
}

fn put_plan(node: &Node, name: &str, limits: Value) {
    put_json(
        &node.api_client(),
        &format!("/api/v1/plans/{name}"),
        &limits,
    )
    .expect_status(200);
}

fn try_create_link(api: &HttpClient, name: impl std::fmt::Display) -> u16 {
    api.post(URLS_PATH, &json!({ "url": make_target(name) }))
        .status
}

fn assert_quota_is_exact(node: &Node) {
    put_plan(node, "small", json!({ "maxLinks": 5 }));
    node.api_client()
        .patch(OWNER_PATH, &json!({ "plan": "small" }))
        .expect_status(200);
    let ann_client = &create_client(node, "ann", "write");
    let existing_code = ann_client.create_link(&make_target("kept"));
    let mut statuses = thread::scope(|scope| {
        let threads =
            [0, 1, 2, 3, 4, 5].map(|index| scope.spawn(move || try_create_link(ann_client, index)));
        threads.map(|handle| handle.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 201, 201, 201, 403, 403]);
    assert_eq!(try_create_link(ann_client, "kept"), 200);

    ann_client
        .delete(&make_link_path(&existing_code))
        .expect_status(204);
    let rows = json!({ "urls": [{ "url": make_target("a") }, { "url": make_target("b") }] });
    let results = &ann_client.post(BATCH_PATH, &rows).expect_status(200).json()["results"];
    assert_eq!(results[0]["url"], make_target("a"));
    assert_eq!(results[1]["status"], 403);

    put_plan(node, "small", json!({ "maxLinks": 6.0 }));
    assert_eq!(
        [
            try_create_link(ann_client, "c"),
            try_create_link(ann_client, "d")
        ],
        [201, 403]
    );
    let owner = json!({ "name": "ann", "plan": "small", "links": 6, "maxLinks": 6, "createsPerMinute": null, "suspended": false });
    assert_eq!(node.api_client().get(OWNER_PATH).json(), owner);
    assert_eq!(ann_client.get("/api/v1/me").json()["owner"], owner);
}

fn assert_default_plan_rate_limits_owners_without_plan(node: &Node) {
    put_plan(node, "default", json!({ "createsPerMinute": 2 }));
    let bo_client = create_client(node, "bo", "write");
    let rows = vec![json!({ "url": make_target("x") }); 3];
    assert_problem(
        bo_client.post(BATCH_PATH, &json!({ "urls": rows })),
        413,
        Some("urls"),
    );
    assert_eq!(
        [
            try_create_link(&bo_client, 1),
            try_create_link(&bo_client, 2)
        ],
        [201, 201]
    );
    let response = bo_client.post(URLS_PATH, &rows[0]).expect_status(429);
    let retry_after_seconds: u32 = response.header("retry-after").unwrap().parse().unwrap();
    assert!(
        (1..=30).contains(&retry_after_seconds),
        "{retry_after_seconds}"
    );
    assert_eq!(
        [1, 2, 3].map(|index| try_create_link(&node.api_client(), index)),
        [201; 3]
    );
    node.api_client()
        .delete("/api/v1/plans/default")
        .expect_status(204);
    assert_eq!(try_create_link(&bo_client, 3), 201);

    let owners = fetch_all_pages(&node.api_client(), "/api/v1/owners?limit=1", "owners");
    let names: Vec<_> = owners.iter().map(|owner| &owner["name"]).collect();
    assert_eq!(names, ["ann", "bo"]);
}

fn assert_assigned_plan_cannot_be_deleted(node: &Node) {
    let (admin, plan_path) = (node.api_client(), "/api/v1/plans/small");
    for (field, value) in [("maxLinks", -1), ("createsPerMinute", 0)] {
        assert_problem(
            put_json(&admin, plan_path, &json!({ field: value })),
            400,
            Some(field),
        );
    }
    assert_problem(
        admin.patch(OWNER_PATH, &json!({ "plan": "typo" })),
        400,
        Some("plan"),
    );
    let response = admin.patch("/api/v1/owners/admin", &json!({ "plan": "small" }));
    assert_problem(response, 400, Some("owner"));
    assert_problem(admin.get("/api/v1/owners/nobody"), 404, None);
    assert!(assert_problem(admin.delete(plan_path), 409, None).contains("ann"));
    assert_eq!(admin.get("/api/v1/plans").json()["plans"][0]["maxLinks"], 6);

    admin
        .patch(OWNER_PATH, &json!({ "plan": null }))
        .expect_status(200);
    admin.delete(plan_path).expect_status(204);
    assert_problem(admin.delete(plan_path), 404, None);
}
