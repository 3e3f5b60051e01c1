//! Registering, changing and removing domains.

use serde_json::json;

use super::create_client;
use crate::support::helpers::*;
use crate::support::{Backend, wait_until};

on_both_backends!(
    domain_is_added_updated_and_removed,
    stale_node_rejects_link_on_removed_domain
);

const DOMAINS_PATH: &str = "/api/v1/domains";
const HOST: &str = "xn--bcher-kva.example.org";

fn domain_is_added_updated_and_removed(backend: &Backend) {
    let nodes = start_nodes(backend);
    let (node, admin) = (&nodes[0], nodes[0].api_client());
    let domain_client = nodes
        .last()
        .unwrap()
        .public_client()
        .with_header("Host", HOST);
    let wait_for_location =
        |path, url: Option<&str>| wait_until(path, || domain_client.get(path).location() == url);
    let (path, root_url, not_found_url) = (
        format!("{DOMAINS_PATH}/{HOST}"),
        make_target("home"),
        make_target("lost"),
    );

    for (field, value) in [
        ("host", "https://example.org"),
        ("rootUrl", "javascript:alert(1)"),
        (
            "notFoundUrl",
            &format!("http://{HOST}:{}/x", node.address().port()),
        ),
    ] {
        let response = admin.post(DOMAINS_PATH, &json!({ "host": HOST, field: value }));
        assert_problem(response, 400, Some(field));
    }
    let new_domain = json!({ "host": "Bücher.example.org.", "rootUrl": root_url });
    let added_domain = admin
        .post(DOMAINS_PATH, &new_domain)
        .expect_status(201)
        .json();
    assert_eq!(added_domain["host"], HOST);
    assert_problem(
        admin.post(DOMAINS_PATH, &json!({ "host": HOST })),
        409,
        None,
    );
    wait_for_location("/", Some(&root_url));

    let ann_client = create_client(node, "ann", "write");
    assert_eq!(
        ann_client.get(DOMAINS_PATH).json(),
        json!({ "domains": [added_domain] })
    );
    ann_client.create_link_with(&json!({ "url": make_target("a"), "alias": "a", "domain": HOST }));
    wait_for_location("/a", Some(&make_target("a")));

    let update_response = admin.patch(&path, &json!({ "notFoundUrl": not_found_url }));
    assert_eq!(
        update_response.expect_status(200).json()["rootUrl"],
        root_url
    );
    wait_for_location("/unknown", Some(&not_found_url));
    admin
        .patch(&path, &json!({ "rootUrl": null }))
        .expect_status(200);
    wait_for_location("/", None);

    assert!(assert_problem(admin.delete(&path), 409, None).contains("/a"));
    ann_client
        .delete(&format!("{URLS_PATH}/a?domain={HOST}"))
        .expect_status(204);
    admin.delete(&path).expect_status(204);
    wait_for_location("/unknown", None);
    assert_problem(admin.delete(&path), 404, None);
    assert_create_rejected(node, &json!({ "url": root_url, "domain": HOST }), "domain");

    // The base URL's host serves the default domain's links, which remain after it is unregistered.
    create_alias(node, "b");
    let default_domain_response = admin.post(
        DOMAINS_PATH,
        &json!({ "host": "127.0.0.1", "rootUrl": root_url }),
    );
    assert_eq!(
        default_domain_response.expect_status(201).json()["isDefault"],
        true
    );
    wait_for_location("/", Some(&root_url));
    admin
        .delete(&format!("{DOMAINS_PATH}/127.0.0.1"))
        .expect_status(204);
    assert_redirects_to(node, "b", &make_target("b"));
}

fn stale_node_rejects_link_on_removed_domain(backend: &Backend) {
    let node = backend.start_node();
    let admin = node.api_client();
    admin
        .post(DOMAINS_PATH, &json!({ "host": HOST }))
        .expect_status(201);
    create_alias(&node, "a");
    // The state of a node that has not yet read the removal from the change log.
    execute_sql(backend, &node, "DELETE FROM carom.domains");
    let link = json!({ "url": make_target("b"), "domain": HOST });
    assert_create_rejected(&node, &link, "domain");
    assert_problem(
        admin.patch(&make_link_path("a"), &link),
        400,
        Some("domain"),
    );
}

#[test]
fn domain_removal_waits_for_concurrent_create() {
    let backend = Backend::start_fleet();
    let (postgres, _) = get_stores(&backend).unwrap();
    let node = backend.start_node();
    let api = node.api_client();
    api.post(DOMAINS_PATH, &json!({ "host": HOST }))
        .expect_status(201);
    // Blocks the create at its change log entry, after it has inserted its row.
    let mut connection = postgres.connect_as_superuser();
    connection
        .batch_execute("BEGIN; SELECT 1 FROM carom.history FOR UPDATE")
        .unwrap();
    let wait_for_blocked_transactions = |expected_count: i64| {
        let sql = "SELECT count(DISTINCT pid) FROM pg_locks WHERE NOT granted";
        wait_until("the request blocks", || {
            postgres.query_value::<i64>(sql) >= expected_count
        });
    };
    let link = json!({ "url": make_target("a"), "alias": "a", "domain": HOST });
    std::thread::scope(|scope| {
        let create = scope.spawn(|| api.post(URLS_PATH, &link).status);
        wait_for_blocked_transactions(1);
        let removal = scope.spawn(|| api.delete(&format!("{DOMAINS_PATH}/{HOST}")).status);
        wait_for_blocked_transactions(2);
        connection.batch_execute("COMMIT").unwrap();
        assert_eq!(
            [create, removal].map(|thread| thread.join().unwrap()),
            [201, 409]
        );
    });
}
