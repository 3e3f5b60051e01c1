//! Issuing and revoking API keys, and the permissions of each role.

use std::fs;

use serde_json::json;

use super::{KEYS_PATH, create_client};
use crate::support::helpers::*;
use crate::support::{Backend, HttpClient, wait_until};

on_both_backends!(
    key_grants_its_role_until_revoked,
    keys_are_paged_only_on_request,
    last_admin_key_requires_force_to_revoke_and_is_not_regenerated
);

fn key_grants_its_role_until_revoked(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (node, admin) = (&nodes[0], nodes[0].api_client());
    let key_request = json!({ "owner": "ann", "name": "<b>CI</b>" });
    let mut issued_key = admin
        .post(KEYS_PATH, &key_request)
        .expect_status(201)
        .json();
    let key = issued_key.as_object_mut().unwrap().remove("key").unwrap();
    assert_eq!(
        [&issued_key["role"], &issued_key["name"]],
        ["write", "<b>CI</b>"]
    );
    assert_eq!(admin.get(KEYS_PATH).json(), json!({ "keys": [issued_key] }));
    let [writer, other_node_client] = [node, nodes.last().unwrap()]
        .map(|node| node.anonymous_client().with_api_key(key.as_str().unwrap()));

    let path = make_link_path(&writer.create_link(&make_target("anns")));
    let (reader, second_admin) = (
        create_client(node, "ann", "read"),
        create_client(node, "bo", "admin"),
    );
    assert_eq!(reader.get(&path).expect_status(200).json()["owner"], "ann");
    assert_eq!(reader.get("/api/v1/me").json()["role"], "read");
    let patch = json!({ "url": make_target("other"), "tags": ["t"] });
    for response in [
        reader.post(URLS_PATH, &patch),
        reader.post(BATCH_PATH, &json!({ "urls": [patch] })),
        reader.patch(&path, &patch),
        reader.patch(&format!("{URLS_PATH}?tag=t"), &patch),
        reader.delete(&path),
        reader.delete(&format!("{URLS_PATH}?tag=t")),
        writer.post(KEYS_PATH, &json!({ "role": "admin" })),
        writer.get(KEYS_PATH),
    ] {
        assert_problem(response, 403, None);
    }
    assert_eq!(
        second_admin.patch(&path, &patch).expect_status(200).json()["owner"],
        "ann"
    );

    for (field, value) in [
        ("owner", "anonymous"),
        ("owner", " "),
        ("role", "root"),
        ("name", "\0"),
    ] {
        assert_problem(
            admin.post(KEYS_PATH, &json!({ field: value })),
            400,
            Some(field),
        );
    }

    wait_until("the other node accepts the key", || {
        other_node_client.get(&path).status == 200
    });
    let key_path = format!("{KEYS_PATH}/{}", issued_key["id"].as_str().unwrap());
    admin.delete(&key_path).expect_status(204);
    assert_problem(writer.get(&path), 401, None);
    wait_until("the other node rejects the key", || {
        other_node_client.get(&path).status == 401
    });
    assert_problem(admin.delete(&key_path), 404, None);
    reader.get(&path).expect_status(200);
}

fn last_admin_key_requires_force_to_revoke_and_is_not_regenerated(backend: &Backend) {
    let mut node = backend.node_builder().args(["--api-key", ""]).start();
    let key_file = node.data_dir().join("admin-key");
    let key = fs::read_to_string(&key_file).unwrap();
    let first_admin = node.anonymous_client().with_api_key(key.trim());
    let get_oldest_key_path = |api: &HttpClient| {
        format!(
            "{KEYS_PATH}/{}",
            api.get(KEYS_PATH).json()["keys"][0]["id"].as_str().unwrap()
        )
    };
    let reason = assert_problem(
        first_admin.delete(&get_oldest_key_path(&first_admin)),
        409,
        None,
    );
    assert!(reason.contains("last admin key"), "{reason}");

    let issued_key = first_admin
        .post(KEYS_PATH, &json!({ "role": "admin" }))
        .json();
    let second_admin = first_admin.with_api_key(issued_key["key"].as_str().unwrap());
    first_admin
        .delete(&get_oldest_key_path(&first_admin))
        .expect_status(204);
    let last_key_path = get_oldest_key_path(&second_admin);
    second_admin
        .delete(&format!("{last_key_path}?force=false"))
        .expect_status(409);
    second_admin
        .delete(&format!("{last_key_path}?force=true"))
        .expect_status(204);
    second_admin.get(KEYS_PATH).expect_status(401);

    node.restart();
    node.wait_for_log("carom keys create");
    assert_eq!(fs::read_to_string(&key_file).unwrap(), key);
    node.anonymous_client()
        .with_api_key(key.trim())
        .get(KEYS_PATH)
        .expect_status(401);
}

fn keys_are_paged_only_on_request(backend: &Backend) {
    let node = backend.start_node();
    let api = node.api_client();
    for _ in 0..60 {
        api.post(KEYS_PATH, &json!({})).expect_status(201);
    }
    // Ties span the page boundaries.
    execute_sql(
        backend,
        &node,
        "UPDATE carom.api_keys SET created_at = created_at % 2",
    );
    let list_keys = |query: &str| {
        api.get(&format!("{KEYS_PATH}{query}"))
            .expect_status(200)
            .json()
    };
    let revoked_id = list_keys("")["keys"][7]["id"].as_str().unwrap().to_owned();
    api.delete(&format!("{KEYS_PATH}/{revoked_id}"))
        .expect_status(204);

    let mut pages = vec![list_keys("?limit=25")];
    while let Some(cursor) = pages.last().unwrap()["nextCursor"].as_str() {
        pages.push(list_keys(&format!("?limit=25&cursor={cursor}")));
    }
    let key_pages = Vec::from_iter(
        pages
            .iter()
            .map(|page| page["keys"].as_array().unwrap().clone()),
    );
    assert_eq!(Vec::from_iter(key_pages.iter().map(Vec::len)), [25, 25, 9]);
    assert_eq!(list_keys(""), json!({ "keys": key_pages.concat() }));
    assert_problem(
        api.get(&format!("{KEYS_PATH}?cursor=AAAA")),
        400,
        Some("cursor"),
    );
}
