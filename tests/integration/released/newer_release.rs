//! Rows and Redis records that a newer release writes during a rolling upgrade.

use serde_json::json;

use crate::support::helpers::*;
use crate::support::{Backend, wait_for_value};

on_both_backends!(link_with_unknown_option_is_isolated_and_preserved);

fn link_with_unknown_option_is_isolated_and_preserved(backend: &Backend) {
    let mut node = backend.start_node();
    create_alias(&node, "plain");
    let unknown_options = [
        ("field", r#"{"allowedNetworks":["192.0.2.0/24"]}"#),
        (
            "rule",
            r#"{"rules":[{"cities":["Oslo"],"url":"https://example.com/"}]}"#,
        ),
        ("kind", r#"{"forwardPath":true,"kind":"proxy"}"#),
    ];
    for (index, (code, options)) in unknown_options.iter().enumerate() {
        let sql = format!(
            "INSERT INTO carom.links (id, created_at, key, owner, url, options) \
             VALUES (900000000 + {index}, 0, '{code}', 'admin', 'https://example.com/', '{options}')"
        );
        execute_sql(backend, &node, &sql);
    }
    node.stop();
    node.restart();

    let api = node.api_client();
    let page = api.get(URLS_PATH).expect_status(200).json();
    assert_eq!(page["urls"].as_array().unwrap().len(), 4);
    assert_redirects_to(&node, "plain", &make_target("plain"));
    for (code, _) in unknown_options {
        let path = make_link_path(code);
        node.get(&format!("/{code}+")).expect_status(503);
        api.get(&format!("/api/v1/resolve/{code}"))
            .expect_status(503);
        api.patch(&path, &json!({ "title": "t" }))
            .expect_status(409);
        // Blocking rewrites the row, and must keep the unknown option.
        let block_path = format!("{path}/block");
        let response = api.send_json("PUT", &block_path, &json!({ "reason": "spam" }));
        response.unwrap().expect_status(200);
        node.get(&format!("/{code}")).expect_status(410);
        api.delete(&block_path).expect_status(200);
        node.get(&format!("/{code}")).expect_status(503);
    }
    node.get("/kind/below").expect_status(503);
    let export = api
        .get("/api/v1/export?format=jsonl")
        .expect_status(200)
        .text();
    assert_eq!(export.matches(r#""disabled":true"#).count(), 3, "{export}");
}

#[test]
fn redis_record_in_unknown_format_is_cache_miss() {
    let backend = Backend::start_fleet();
    let (postgres, redis) = get_stores(&backend).unwrap();
    let node = backend.start_node();
    let epoch: i64 = postgres.query_value("SELECT epoch FROM carom.history");
    let mut connection = redis.open_connection();
    type ModifyValue = fn(&mut Vec<u8>);
    let modifications: [(&str, ModifyValue); 2] = [
        ("tag", |value| value[size_of::<i64>()] = 200),
        ("field", |value| value.push(1)),
    ];
    for (alias, modify_value) in modifications {
        let link = json!({ "url": make_target(alias), "alias": alias, "status": 307 });
        node.api_client().create_link_with(&link);
        let key = format!("carom:{epoch:x}:link:{alias}");
        let mut value: Vec<u8> = wait_for_value("Redis contains the record", || {
            redis::Cmd::get(&key).query(&mut connection).unwrap()
        });
        modify_value(&mut value);
        redis::Cmd::set(&key, value).exec(&mut connection).unwrap();
        assert_eq!(trace_request(&node, alias), (307, "database"), "{alias}");
    }
}

on_both_backends!(link_with_unknown_state_does_not_fail_list);

fn link_with_unknown_state_does_not_fail_list(backend: &Backend) {
    let node = backend.start_node();
    create_alias(&node, "plain");
    create_alias(&node, "newer");
    execute_sql(
        backend,
        &node,
        "UPDATE carom.links SET state = 9 WHERE key = 'newer'",
    );
    let api = node.api_client();
    let page = api.get(URLS_PATH).expect_status(200).json();
    assert_eq!(page["urls"].as_array().unwrap().len(), 2);
    api.patch(&make_link_path("newer"), &json!({ "title": "t" }))
        .expect_status(409);
}
