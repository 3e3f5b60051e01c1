//! Concurrent and repeated submissions of the confirmation and password forms.

use super::*;
use crate::support::{Backend, HttpResponse, Postgres, Redis, wait_until};

on_both_backends!(
    only_wrong_passwords_consume_rate_limit,
    form_submitted_twice_is_one_visit
);

fn start_proxied_nodes(backend: &Backend) -> Vec<Node> {
    let flags = "--trusted-proxy 127.0.0.1 --rate-capacity 2 --rate-refill 0.001";
    let node_count = get_stores(backend).map_or(1, |_| 2);
    let start_node = |_| backend.node_builder().args(flags.split(' ')).start();
    (0..node_count).map(start_node).collect()
}

/// Sends `forms` round-robin to the suspended nodes, resumes them, and returns the sorted statuses.
fn submit_concurrently(nodes: &mut [Node], path: &str, forms: &[String]) -> Vec<u16> {
    nodes.iter_mut().for_each(|node| node.process().suspend());
    let send_form = |(form, node): (&String, &Node)| {
        let length = form.len();
        let headers = format!("User-Agent: {DESKTOP_USER_AGENT}\r\nContent-Length: {length}");
        send_raw_request(
            node,
            &format!("POST {path} HTTP/1.0\r\n{headers}\r\n\r\n{form}"),
        )
    };
    let streams = Vec::from_iter(forms.iter().zip(nodes.iter().cycle()).map(send_form));
    nodes.iter_mut().for_each(|node| node.process().resume());
    let read_status = |stream| read_until_closed(stream)[9..12].parse().unwrap();
    let mut statuses: Vec<u16> = streams.into_iter().map(read_status).collect();
    statuses.sort_unstable();
    statuses
}

fn submit_form(client: &HttpClient, path: &str, form: &str) -> HttpResponse {
    client
        .send_request("POST", path, Some(form.as_bytes()))
        .unwrap()
}

/// Returns the body that a browser would submit for the hidden fields of `page`.
fn encode_hidden_fields(page: &HttpResponse) -> String {
    let encode_field = |input: &str| {
        let attributes: Vec<_> = input.split('"').collect();
        format!("{}={}", attributes[1], attributes[3])
    };
    let html = page.text();
    Vec::from_iter(html.split(r#"type="hidden""#).skip(1).map(encode_field)).join("&")
}

fn only_wrong_passwords_consume_rate_limit(backend: &Backend) {
    let mut nodes = start_proxied_nodes(backend);
    create_link(&nodes[0], "safe", json!({ "password": "secret" }));
    let correct_forms = vec!["password=secret".to_owned(); 30];
    assert_eq!(
        submit_concurrently(&mut nodes, "/safe", &correct_forms),
        [303; 30]
    );

    let guesses = Vec::from_iter((0..30).map(|index| format!("password=guess{index}")));
    assert_eq!(
        submit_concurrently(&mut nodes, "/safe", &guesses),
        [&[403; 2][..], &[429; 28]].concat()
    );
    assert_eq!(
        submit_concurrently(&mut nodes, "/safe", &correct_forms),
        [429; 30]
    );
}

fn form_submitted_twice_is_one_visit(backend: &Backend) {
    let mut nodes = start_proxied_nodes(backend);
    let clients = [&nodes[0], nodes.last().unwrap()].map(make_browser_client);
    for (code, password) in [("confirm", None), ("locked", Some("secret"))] {
        let fields = json!({
            "maxClicks": 1, "confirm": true, "password": password,
            "forwardPath": true, "forwardQuery": true,
            "rules": [{ "devices": ["desktop"], "url": make_target("desktop") }],
        });
        create_link(&nodes[0], code, fields);
        let path = format!("/{code}/page?id=1");
        let [form, other_form] = clients.each_ref().map(|client| {
            let hidden_fields = encode_hidden_fields(&client.get(&path).expect_status(200));
            format!("password={}&{hidden_fields}", password.unwrap_or_default())
        });
        let double_click = [form.clone(), form.clone()];
        assert_eq!(
            submit_concurrently(&mut nodes, &path, &double_click),
            [303; 2]
        );

        for client in &clients {
            wait_until("the link is exhausted", || client.get(&path).status == 410);
            let response = submit_form(client, &path, &form).expect_status(303);
            assert_eq!(
                response.location(),
                Some(&*make_target("desktop/page?id=1"))
            );

            submit_form(client, &path, &other_form).expect_status(410);
            submit_form(client, &path, &form.replace("password=", "password=x")).expect_status(410);
            submit_form(client, &format!("/{code}/other"), &form).expect_status(410);
            for (name, value) in [("X-Forwarded-For", "192.0.2.1"), ("User-Agent", "Other")] {
                submit_form(&client.with_header(name, value), &path, &form).expect_status(410);
            }
        }
        wait_for_clicks(&nodes[0], code, 1);
        update_link(&nodes[0], code, json!({ "disabled": true }));
        submit_form(&clients[0], &path, &form).expect_status(410);
        update_link(
            &nodes[0],
            code,
            json!({ "disabled": false, "url": make_target("new") }),
        );
        submit_form(&clients[0], &path, &form).expect_status(410);
    }
}

#[test]
fn repeated_form_consumes_one_click_until_its_receipt_expires() {
    let node = Node::start();
    create_link(&node, "two", json!({ "maxClicks": 2, "confirm": true }));
    let client = make_browser_client(&node);
    let form = encode_hidden_fields(&client.get("/two"));
    let expire_receipts = || {
        let sql = "UPDATE carom.idempotency_keys SET at = at - 61000";
        open_sqlite(&node).execute(sql, []).unwrap();
    };
    for _ in 0..2 {
        for _ in 0..3 {
            submit_form(&client, "/two", &form).expect_status(303);
        }
        expire_receipts();
    }
    submit_form(&client, "/two", &form).expect_status(410);
    wait_for_clicks(&node, "two", 2);
}

#[test]
fn prefetch_consumes_no_click_and_counts_as_bot() {
    let node = Node::start();
    create_link(&node, "once", json!({ "maxClicks": 1 }));
    create_link(&node, "plain", json!({}));
    create_link(&node, "extended", json!({ "forwardQuery": true }));
    let client = make_browser_client(&node);
    for (name, value) in [
        ("Purpose", "prefetch"),
        ("X-Purpose", "preview"),
        ("X-Moz", "prefetch"),
        ("Purpose", "Prefetch; prerender"),
        ("Sec-Purpose", "prefetch;anonymous-client-ip"),
    ] {
        let prefetch_client = client.with_header(name, value);
        prefetch_client.get("/once").expect_status(200);
        submit_form(&prefetch_client, "/once", "").expect_status(200);
        prefetch_client.get("/plain").expect_status(302);
        prefetch_client.get("/extended").expect_status(302);
    }
    let client = client.with_header("Purpose", "billing");
    client.get("/once").expect_status(302);
    for code in ["plain", "extended"] {
        client.get(&format!("/{code}")).expect_status(302);
        assert_eq!(wait_for_clicks(&node, code, 6)["bots"], 5);
    }
}

#[test]
fn allow_header_lists_post_for_pages_with_form() {
    let node = Node::start();
    create_link(&node, "confirm", json!({ "confirm": true }));
    create_link(&node, "plain", json!({}));
    for (path, expected_methods) in [
        ("/confirm", "GET, HEAD, POST, OPTIONS"),
        ("/plain+", "GET, HEAD, POST, OPTIONS"),
        ("/plain", "GET, HEAD, OPTIONS"),
    ] {
        for (method, status) in [("OPTIONS", 200), ("DELETE", 405)] {
            let response = node
                .public_client()
                .send_request(method, path, None)
                .unwrap();
            let response = response.expect_status(status);
            assert_eq!(response.header("allow"), Some(expected_methods), "{path}");
        }
    }
}

#[test]
fn guess_limit_is_enforced_while_redis_rejects_writes() {
    let redis = Redis::start();
    let flags = format!(
        "--redis {} --rate-capacity 1 --rate-refill 0.001",
        redis.url()
    );
    let postgres = Postgres::start();
    let node = Node::builder()
        .args(["--database", &postgres.url()])
        .args(flags.split(' '));
    let node = node.expect_error("OOM").start();
    create_link(&node, "safe", json!({ "password": "secret" }));
    redis.set_maxmemory(1);
    let statuses = ["password=wrong", "password=secret"]
        .map(|form| submit_form(&node.public_client(), "/safe", form).status);
    assert_eq!(statuses, [403, 429]);
}
