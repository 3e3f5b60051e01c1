//! Sweeps block links whose targets are blocklisted after creation.

use serde_json::json;

use super::*;
use crate::support::helpers::*;

const BLOCKED_URL: &str = "https://login.bad.example/";
const BLOCKED_DOMAIN_PATH: &str = "/api/v1/blocked-domains/bad.example";

on_both_backends!(
    link_is_blocked_while_target_is_listed,
    blocked_domain_applies_on_every_node,
    owner_cannot_bypass_block,
);

fn link_is_blocked_while_target_is_listed(backend: &Backend) {
    let list = ListFile::new("other.example\n");
    let node = backend
        .node_builder()
        .args(["--blocklist", &list.path()])
        .start();
    let (api, rules) = (
        node.api_client(),
        json!([{ "devices": ["mobile"], "url": BLOCKED_URL }]),
    );
    let (allowed_code, blocked_code) = (
        node.create_link(&make_target("good")),
        node.create_link(BLOCKED_URL),
    );
    let code_with_rule = api.create_link_with(&json!({ "url": make_target("a"), "rules": rules }));
    let disabled_code = api.create_link_with(&json!({ "url": BLOCKED_URL, "disabled": true }));
    assert_redirects_to(&node, &blocked_code, BLOCKED_URL);

    list.write("other.example\nbad.example\n");
    wait_for_status(&node, &blocked_code, 410);
    for path in [
        format!("/{blocked_code}"),
        format!("/{blocked_code}+"),
        format!("/{code_with_rule}"),
    ] {
        let page = node.get(&path).expect_status(410).text();
        assert!(
            page.contains("Warning") && !page.contains("bad.example"),
            "{page}"
        );
    }
    let reason = "this address on login.bad.example is listed in feed.txt";
    assert_eq!(
        api.get(&make_link_path(&blocked_code)).json()["blocked"],
        reason
    );
    let expected_blocked = [&disabled_code, &code_with_rule, &blocked_code]
        .map(|code| (code.clone(), reason.to_owned()));
    assert_eq!(list_links_in_state(&api, "blocked"), expected_blocked);
    assert_eq!(
        list_links_in_state(&api, "active"),
        [(allowed_code, String::new())]
    );
    let output = run_cli_command(backend, &node, &["list", "--state", "blocked"]);
    assert_eq!(output.matches(reason).count(), 3);

    list.write("other.example\n");
    wait_for_status(&node, &blocked_code, 302);
    assert_eq!(list_links_in_state(&api, "blocked"), []);
    assert!(
        !node
            .get(&format!("/{disabled_code}"))
            .expect_status(410)
            .text()
            .contains("Warning")
    );
    let sweep = &wait_for_sweeps(&node)[0];
    assert_eq!(
        (&sweep["checked"], &sweep["cleared"]),
        (&json!(4), &json!(3))
    );
}

fn blocked_domain_applies_on_every_node(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (api, code) = (nodes[0].api_client(), nodes[0].create_link(BLOCKED_URL));
    nodes
        .iter()
        .for_each(|node| assert_redirects_to(node, &code, BLOCKED_URL));

    send_put(
        &create_owner_client(&nodes[0]),
        BLOCKED_DOMAIN_PATH,
        &json!({}),
    )
    .expect_status(403);
    assert_problem(
        send_put(&api, "/api/v1/blocked-domains/com", &json!({})),
        400,
        Some("host"),
    );
    send_put(
        &api,
        "/api/v1/blocked-domains/BAD.example.",
        &json!({ "note": "case 12" }),
    )
    .expect_status(200);
    let reason = assert_create_rejected(&nodes[0], &json!({ "url": BLOCKED_URL }), "url");
    assert_eq!(reason, "url is blocked: bad.example is a blocked domain");
    for node in &nodes {
        wait_for_status(node, &code, 410);
        wait_until("the node rejects the domain", || {
            node.api_client()
                .post(URLS_PATH, &json!({ "url": BLOCKED_URL }))
                .status
                == 400
        });
        assert_create_rejected(node, &json!({ "url": BLOCKED_URL }), "url");
    }
    let domain = &api.get("/api/v1/blocked-domains").json()["domains"][0];
    assert_eq!(
        (&domain["host"], &domain["note"]),
        (&json!("bad.example"), &json!("case 12"))
    );
    api.delete(&format!("{URLS_PATH}/{code}/block"))
        .expect_status(409);

    api.delete(BLOCKED_DOMAIN_PATH).expect_status(204);
    nodes
        .iter()
        .for_each(|node| wait_for_status(node, &code, 302));
    api.delete(BLOCKED_DOMAIN_PATH).expect_status(404);
}

fn owner_cannot_bypass_block(backend: &Backend) {
    let node = backend.start_node();
    let (api, owner_client, path) = (
        node.api_client(),
        create_owner_client(&node),
        make_link_path("prize"),
    );
    owner_client.create_link_with(&json!({ "url": BLOCKED_URL, "alias": "prize", "tags": ["t"] }));
    send_put(&api, BLOCKED_DOMAIN_PATH, &json!({})).expect_status(200);
    wait_for_status(&node, "prize", 410);

    owner_client
        .patch(&path, &json!({ "disabled": true, "title": "Prize" }))
        .expect_status(200);
    for change in [
        json!({ "disabled": false }),
        json!({ "disabled": null }),
        json!({ "url": make_target("next") }),
        json!({ "rules": [{ "url": make_target("next") }] }),
    ] {
        for path in [&path, &format!("{URLS_PATH}?tag=t")] {
            assert!(
                assert_problem(owner_client.patch(path, &change), 409, None)
                    .contains("prize is blocked")
            );
        }
    }
    owner_client
        .delete(&format!("{path}/block"))
        .expect_status(403);
    // A link followed by a period in an email would resolve to this alias first.
    let punctuated_link = json!({ "url": make_target("next"), "alias": "prize." });
    owner_client
        .post(URLS_PATH, &punctuated_link)
        .expect_status(409);
    owner_client
        .patch(&path, &json!({ "alias": "gift" }))
        .expect_status(200);
    assert!(
        node.get("/gift")
            .expect_status(410)
            .text()
            .contains("Warning")
    );
    api.post(
        URLS_PATH,
        &json!({ "url": make_target("x"), "alias": "gift" }),
    )
    .expect_status(409);

    let fix_body = json!({ "url": make_target("mended"), "disabled": false });
    api.patch(&make_link_path("gift"), &fix_body)
        .expect_status(200);
    assert_redirects_to(&node, "gift", &make_target("mended"));

    // A sweep does not remove a block that an administrator set manually.
    let block_path = format!("{URLS_PATH}/gift/block");
    send_put(&api, &block_path, &json!({ "reason": "spam" })).expect_status(200);
    run_sweeps(&node);
    assert_eq!(
        list_links_in_state(&owner_client, "blocked"),
        [("gift".into(), "spam".into())]
    );
    api.delete(&block_path).expect_status(200);
    assert_redirects_to(&node, "gift", &make_target("mended"));

    // Deleting the link does not release its code for a target that is not yet blocklisted.
    send_put(&api, &block_path, &json!({ "reason": "spam" })).expect_status(200);
    owner_client
        .delete(&make_link_path("gift"))
        .expect_status(204);
    assert_eq!(list_links_in_state(&api, "blocked"), []);
    let recreate_body = json!({ "url": make_target("next"), "alias": "gift" });
    owner_client
        .post(URLS_PATH, &recreate_body)
        .expect_status(409);
}

#[test]
fn node_with_different_or_empty_list_removes_no_blocks() {
    let (backend, list) = (Backend::start_fleet(), ListFile::new("bad.example\n"));
    let same_name_list = ListFile::new("other.example\n");
    let other_node = backend
        .node_builder()
        .args(["--blocklist", &same_name_list.path()])
        .start();
    let blocking_node =
        backend
            .node_builder()
            .args(["--blocklist", &list.path(), "--sweep-every", "1s"]);
    let mut blocking_node = blocking_node.start();
    blocking_node.wait_for_log("finished a sweep");

    let code = other_node.create_link(BLOCKED_URL);
    wait_for_status(&other_node, &code, 410);
    blocking_node.stop();
    let count_sweeps = || {
        other_node
            .log_lines()
            .iter()
            .filter(|line| line.message == "finished a sweep")
            .count()
    };
    let initial_count = count_sweeps();
    other_node
        .api_client()
        .post(SWEEPS_PATH, &json!({}))
        .expect_status(202);
    wait_until("the other node has swept", || {
        count_sweeps() > initial_count
    });
    other_node.get(&format!("/{code}")).expect_status(410);

    list.write("");
    // Without its saved state, the node has no previous list to keep.
    std::fs::remove_dir_all(blocking_node.data_dir().join("lists")).unwrap();
    blocking_node.restart();
    blocking_node.wait_for_log("finished a sweep");
    blocking_node.get(&format!("/{code}")).expect_status(410);
}

#[test]
fn link_committed_after_sweep_of_its_target_is_blocked() {
    let backend = Backend::start_fleet();
    let (postgres, _) = get_stores(&backend).unwrap();
    let node = backend.start_node();
    // This lock blocks the import's insert, but not the sweep's reads.
    let mut connection = postgres.connect_as_superuser();
    (connection.batch_execute("BEGIN; LOCK carom.links IN SHARE MODE")).unwrap();
    std::thread::scope(|scope| {
        let api = node.api_client();
        scope.spawn(move || {
            let csv = format!("code,url\nlate,{BLOCKED_URL}\n");
            let response = api.send_request("POST", "/api/v1/import", Some(csv.as_bytes()));
            response.unwrap().expect_status(200);
        });
        wait_until("the insert waits for the lock", || {
            postgres.query_value::<bool>("SELECT count(*) > 0 FROM pg_locks WHERE NOT granted")
        });
        send_put(&node.api_client(), BLOCKED_DOMAIN_PATH, &json!({})).expect_status(200);
        wait_for_sweeps(&node);
        connection.batch_execute("COMMIT").unwrap();
    });
    wait_for_status(&node, "late", 410);
}

#[test]
fn sweep_of_killed_node_is_resumed_by_another_node() {
    let backend = Backend::start_fleet();
    let (postgres, _) = get_stores(&backend).unwrap();
    let mut first_node = backend.node_builder().args(["--no-warm-up"]).start();
    wait_for_sweeps(&first_node);
    postgres.execute(
        "INSERT INTO carom.links (id, created_at, key, owner, url) \
         SELECT 1000000 + n, 0, 'c' || n, 'admin', \
         'https://' || CASE WHEN n IN (1, 21000) THEN 'bad' ELSE 'good' END || '.example/' \
         FROM generate_series(1, 21000) AS n",
    );
    // The first node blocks on this row lock, in its second chunk.
    let mut client = postgres.connect_as_superuser();
    let mut blocking_transaction = client.transaction().unwrap();
    let lock_sql = "SELECT 1 FROM carom.links WHERE key = 'c21000' FOR UPDATE";
    blocking_transaction.batch_execute(lock_sql).unwrap();
    send_put(&first_node.api_client(), BLOCKED_DOMAIN_PATH, &json!({})).expect_status(200);
    wait_until("the first chunk is done", || {
        first_node.api_client().get(SWEEPS_PATH).json()["sweeps"][0]["checked"] == 20_000
    });
    first_node.kill();
    drop(blocking_transaction);

    let second_node = backend.node_builder().args(["--no-warm-up"]).start();
    assert_eq!(
        second_node.wait_for_log("resuming a sweep").fields["after"],
        1_020_000
    );
    let fields = second_node.wait_for_log("finished a sweep").fields;
    assert_eq!(
        (&fields["checked"], &fields["flagged"]),
        (&json!(21_000), &json!(2))
    );
    second_node.get("/c21000").expect_status(410);
}
