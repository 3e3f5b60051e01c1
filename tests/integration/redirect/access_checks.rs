//! Links that disclose their target only after a check: click limit, confirmation or password.

use super::*;
use crate::support::{Backend, HttpResponse, Postgres, wait_until};

on_both_backends!(click_limit_is_exact, password_protects_target_url);

const PREVIEW_BOT_USER_AGENT: &str = "Slackbot-LinkExpanding 1.0";
const PASSWORD: &str = "open sesame";

fn submit_form(client: &HttpClient, path: &str, form: &str) -> HttpResponse {
    client
        .send_request("POST", path, Some(form.as_bytes()))
        .unwrap()
}

#[track_caller]
fn assert_target_hidden(response: HttpResponse, status: u16) {
    let response = response.expect_status(status);
    assert_eq!(response.header("cache-control"), Some("no-store"));
    let response_text = format!("{:?} {}", response.headers, response.text());
    assert!(!response_text.contains("example.com"), "{response_text}");
}

/// Sends 50 requests round-robin to the suspended nodes, resumes them, and returns the number of
/// redirects.
fn count_concurrent_redirects(nodes: &mut [Node], code: &str) -> usize {
    let request = format!("GET /{code} HTTP/1.0\r\nUser-Agent: {DESKTOP_USER_AGENT}\r\n\r\n");
    nodes.iter_mut().for_each(|node| node.process().suspend());
    let round_robin = nodes.iter().cycle().take(50);
    let streams = Vec::from_iter(round_robin.map(|node| send_raw_request(node, &request)));
    nodes.iter_mut().for_each(|node| node.process().resume());
    let mut responses = Vec::from_iter(streams.into_iter().map(read_until_closed));
    responses.retain(|response| !response.starts_with("HTTP/1.1 410"));
    for response in &responses {
        assert!(response.contains(&make_target(code)), "{response}");
    }
    responses.len()
}

fn click_limit_is_exact(backend: &Backend) {
    let mut nodes = start_nodes(backend);
    for (code, limit) in [("one", 1), ("seven", 7)] {
        create_link(&nodes[0], code, json!({ "maxClicks": limit }));
        assert_eq!(count_concurrent_redirects(&mut nodes, code), limit);
    }
    wait_for_clicks(&nodes[0], "seven", 7);
    update_link(&nodes[0], "one", json!({ "maxClicks": 3 }));
    assert_eq!(count_concurrent_redirects(&mut nodes[..1], "one"), 2);

    assert_previews_do_not_consume_click_limit(&nodes[0]);
    assert_only_confirmation_counts_as_click(&nodes[0]);
    assert_added_limit_includes_earlier_clicks(&nodes[0]);

    create_link(&nodes[0], "two", json!({ "maxClicks": 2 }));
    make_browser_client(&nodes[0])
        .get("/two")
        .expect_status(302);
    nodes[0].kill();
    nodes[0].restart();
    assert_eq!(count_concurrent_redirects(&mut nodes, "two"), 1);
}

fn assert_previews_do_not_consume_click_limit(node: &Node) {
    create_link(node, "ticket", json!({ "maxClicks": 1, "status": 301 }));
    let preview_client = node
        .public_client()
        .with_header("User-Agent", PREVIEW_BOT_USER_AGENT);
    let prefetch_client = make_browser_client(node).with_header("Sec-Purpose", "prefetch");
    assert_target_hidden(preview_client.get("/ticket"), 200);
    assert_target_hidden(prefetch_client.get("/ticket"), 200);
    assert_target_hidden(
        make_browser_client(node)
            .send_request("HEAD", "/ticket", None)
            .unwrap(),
        200,
    );
    assert_target_hidden(make_browser_client(node).delete("/ticket"), 405);

    let response = make_browser_client(node).get("/ticket").expect_status(301);
    assert_eq!(response.location(), Some(&*make_target("ticket")));
    assert_eq!(response.header("cache-control"), Some("no-store"));
    assert_target_hidden(make_browser_client(node).get("/ticket"), 410);
    assert_target_hidden(submit_form(&preview_client, "/ticket", ""), 410);
}

fn assert_only_confirmation_counts_as_click(node: &Node) {
    let fields = json!({ "confirm": true, "forwardPath": true, "status": 307 });
    create_link(node, "ask", fields);
    for _ in 0..3 {
        assert_target_hidden(make_browser_client(node).get("/ask/more"), 200);
    }
    let confirm_response =
        submit_form(&make_browser_client(node), "/ask/more", "").expect_status(303);
    assert_eq!(confirm_response.location(), Some(&*make_target("ask/more")));
    wait_for_clicks(node, "ask", 1);
}

fn assert_added_limit_includes_earlier_clicks(node: &Node) {
    update_link(node, "ask", json!({ "confirm": false, "maxClicks": 2 }));
    let get_status = || make_browser_client(node).get("/ask").status;
    assert_eq!([get_status(), get_status()], [307, 410]);
    update_link(node, "ask", json!({ "maxClicks": null }));
    assert_eq!([get_status(), get_status()], [307, 307]);
}

fn password_protects_target_url(backend: &Backend) {
    let flags = "--trusted-proxy 127.0.0.1 --rate-capacity 2 --rate-refill 0.001";
    let node = backend.node_builder().args(flags.split(' ')).start();
    let make_client = |address| make_browser_client(&node).with_header("X-Forwarded-For", address);
    let (authorized_client, failing_client) = (make_client("192.0.2.1"), make_client("192.0.2.2"));
    let (correct_form, incorrect_form) = ("password=open+sesame", "password=Open+sesame");

    // A 307 would make the browser resend the password to the target.
    let fields = json!({ "password": PASSWORD, "maxClicks": 4, "status": 307 });
    let link = create_link(&node, "safe", fields);
    assert_eq!(link["hasPassword"], true);
    assert!(!link.to_string().contains("sesame") && !link.to_string().contains("argon2"));
    assert_target_hidden(authorized_client.get("/safe?password=open+sesame"), 200);

    assert_target_hidden(submit_form(&failing_client, "/safe", incorrect_form), 403);
    assert_target_hidden(submit_form(&failing_client, "/safe", ""), 403);
    let rate_limited_response = submit_form(&failing_client, "/safe", correct_form);
    assert!(
        rate_limited_response
            .header("retry-after")
            .unwrap()
            .parse::<u32>()
            .unwrap()
            > 900
    );
    assert_target_hidden(rate_limited_response, 429);
    // A correct password consumes no rate-limit token, and the wrong ones consumed no click.
    for _ in 0..3 {
        let response = submit_form(&authorized_client, "/safe", correct_form).expect_status(303);
        assert_eq!(response.location(), Some(&*make_target("safe")));
    }

    update_link(&node, "safe", json!({ "title": "Kept" }));
    assert_target_hidden(authorized_client.get("/safe"), 200);
    update_link(&node, "safe", json!({ "password": "Open sesame" }));
    assert_target_hidden(submit_form(&authorized_client, "/safe", correct_form), 403);
    submit_form(&authorized_client, "/safe", incorrect_form).expect_status(303);
    assert_target_hidden(authorized_client.get("/safe"), 410);
    wait_for_clicks(&node, "safe", 4);

    let unprotect_patch = json!({ "password": null, "maxClicks": null });
    assert_eq!(
        update_link(&node, "safe", unprotect_patch)["hasPassword"],
        false
    );
    failing_client.get("/safe").expect_status(307);
}

#[test]
fn click_limited_link_returns_503_during_database_outage() {
    let mut postgres = Postgres::start();
    let node = Node::builder().args(["--database", &postgres.url()]);
    let node = node.expect_error("database").start();
    create_link(&node, "one", json!({ "maxClicks": 1 }));
    postgres.wait_for_change_log_sync(&node);
    assert_target_hidden(node.get("/one"), 200);
    postgres.kill();
    let unavailable_response = make_browser_client(&node).get("/one");
    assert!(
        unavailable_response.text().contains("<h1>"),
        "{}",
        unavailable_response.text()
    );
    assert_target_hidden(unavailable_response, 503);
    postgres.restart();
    wait_until("the click is granted", || {
        let status = make_browser_client(&node).get("/one").status;
        assert!(matches!(status, 302 | 503), "{status}");
        status == 302
    });
    make_browser_client(&node).get("/one").expect_status(410);
}
