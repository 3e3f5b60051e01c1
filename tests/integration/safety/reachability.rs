//! Reachability checks, which fetch targets. Every target and redirect hop is a loopback server
//! started by the test.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;
use serde_json::json;

use super::*;
use crate::support::Backend;
use crate::support::helpers::*;
use crate::support::webhook_receiver::{WebhookReceiver, get_event_types};

pub const CHECK_TARGETS_FLAGS: [&str; 3] = ["--check-targets", "--check-network", "127.0.0.1"];

on_both_backends!(persistently_failing_target_is_flagged_until_it_recovers);

/// Responds with 200 unless another response is set for the path. `/stall` gets no response until
/// its stream is dropped.
struct TargetServer {
    address: SocketAddr,
    state: Arc<Mutex<TargetServerState>>,
}

#[derive(Default)]
struct TargetServerState {
    responses: HashMap<String, String>,
    requested_paths: Vec<String>,
    stalled_streams: Vec<TcpStream>,
}

impl TargetServer {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state) = (
            listener.local_addr().unwrap(),
            Arc::<Mutex<TargetServerState>>::default(),
        );
        let shared_state = Arc::clone(&state);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: String = lines.take_while(|line| !line.is_empty()).collect();
                let (path, mut state) = (head.split(' ').nth(1).unwrap_or(""), shared_state.lock());
                state.requested_paths.push(path.into());
                let response = state
                    .responses
                    .get(path)
                    .map_or("200 OK", |response| response);
                match path {
                    "/stall" => state.stalled_streams.push(stream),
                    _ => drop(write!(
                        stream,
                        "HTTP/1.1 {response}\r\nContent-Length: 0\r\n\r\n"
                    )),
                }
            }
        });
        Self { address, state }
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    fn build_link(&self, path: &str) -> Value {
        json!({ "url": self.url(path) })
    }

    fn set_response(&self, path: &str, response: &str) {
        self.state
            .lock()
            .responses
            .insert(path.into(), response.into());
    }

    fn requested_paths(&self) -> Vec<String> {
        self.state.lock().requested_paths.clone()
    }
}

#[test]
fn missing_target_or_redirect_to_blocked_target_is_rejected() {
    let server = TargetServer::start();
    let list = ListFile::new(&server.url("/kit"));
    let node = Node::builder()
        .args(CHECK_TARGETS_FLAGS)
        .args(["--blocklist", &list.path()])
        .start();
    node.wait_for_log("Reachability");
    server.set_response("/gone", "404 Not Found");
    server.set_response("/hop", "302 Found\r\nLocation: /kit");
    server.set_response("/busy", "503 Busy");

    let reason = assert_create_rejected(&node, &server.build_link("/gone"), "url");
    assert_eq!(reason, "url does not exist: it responds with 404 Not Found");
    assert!(
        assert_create_rejected(&node, &server.build_link("/hop"), "url")
            .contains("is blocked: it redirects")
    );
    let rows = create_batch(
        &node,
        [server.build_link("/gone"), server.build_link("/busy")],
    );
    assert_eq!(rows[0]["status"], 400);
    let path = make_link_path(&get_code(&rows[1]));
    assert_problem(
        node.api_client().patch(&path, &server.build_link("/gone")),
        400,
        Some("url"),
    );
    let rules = json!({ "rules": [server.build_link("/hop")] });
    assert_problem(node.api_client().patch(&path, &rules), 400, Some("rules"));
    node.api_client()
        .create_link_with(&json!({ "url": server.url("/once"), "maxClicks": 1 }));
    assert!(
        !server
            .requested_paths()
            .iter()
            .any(|path| path == "/kit" || path == "/once")
    );
}

#[test]
fn private_address_is_not_fetched_without_check_network_flag() {
    let server = TargetServer::start();
    server.set_response("/gone", "404 Not Found");
    for flags in [&[][..], &["--check-targets"]] {
        let node = Node::builder().args(flags.iter().copied()).start();
        node.create_link(&server.url("/gone"));
        run_sweeps(&node);
    }
    assert_eq!(server.requested_paths(), [""; 0]);
}

#[test]
fn checks_are_rate_limited_per_host() {
    let (server, node) = (
        TargetServer::start(),
        Node::builder().args(CHECK_TARGETS_FLAGS).start(),
    );
    node.wait_for_log("Reachability");
    let rows = create_batch(
        &node,
        (0..200).map(|index| server.build_link(&format!("/{index}"))),
    );
    assert!(rows.iter().all(|row| row["code"].is_string()));
    assert!(
        (10..=20).contains(&server.requested_paths().len()),
        "{:?}",
        server.requested_paths()
    );
}

#[test]
fn slow_targets_do_not_block_other_requests() {
    let (server, node) = (
        TargetServer::start(),
        Node::builder().args(CHECK_TARGETS_FLAGS).start(),
    );
    node.wait_for_log("Reachability");
    thread::scope(|scope| {
        let (api, url) = (node.api_client(), server.url("/stall"));
        let slow_creates = [(); 6].map(|()| {
            let (api, link) = (api.clone(), json!({ "url": url, "dedupe": false }));
            scope.spawn(move || api.create_link_with(&link))
        });
        wait_until("all checks are stalled", || {
            server.requested_paths().len() == slow_creates.len()
        });
        let code = node.create_link(&server.url("/quick"));
        api.get(&make_link_path(&code)).expect_status(200);
        assert_redirects_to(&node, &code, &server.url("/quick"));
        assert!(slow_creates.iter().all(|handle| !handle.is_finished()));
        server.state.lock().stalled_streams.clear();
    });
}

#[test]
fn target_blocked_during_check_is_rejected() {
    let (server, node) = (
        TargetServer::start(),
        Node::builder().args(CHECK_TARGETS_FLAGS).start(),
    );
    thread::scope(|scope| {
        let (api, link) = (node.api_client(), server.build_link("/stall"));
        let create_thread = scope.spawn(move || api.post(URLS_PATH, &link));
        wait_until("the check is stalled", || {
            !server.requested_paths().is_empty()
        });
        send_put(
            &node.api_client(),
            "/api/v1/blocked-domains/127.0.0.1",
            &json!({}),
        )
        .expect_status(200);
        server.state.lock().stalled_streams.clear();
        assert!(
            assert_problem(create_thread.join().unwrap(), 400, Some("url")).contains("blocked")
        );
    });
}

fn persistently_failing_target_is_flagged_until_it_recovers(backend: &Backend) {
    let (server, flags) = (TargetServer::start(), ["--broken-after", "1s"]);
    let node = backend
        .node_builder()
        .args(CHECK_TARGETS_FLAGS)
        .args(flags)
        .start();
    node.wait_for_log("Reachability");
    let (api, code) = (node.api_client(), node.create_link(&server.url("/page")));
    server.set_response("/page", "500 Oops");
    run_sweeps(&node);
    run_sweeps(&node);
    assert_eq!(list_links_in_state(&api, "broken"), []);
    wait_until("the target has failed for --broken-after", || {
        run_sweeps(&node)[1]["flagged"] == 1
    });
    let reason = format!("{}: it responds with 500", server.url("/page"));
    assert_eq!(
        list_links_in_state(&api, "broken"),
        [(code.clone(), reason)]
    );
    assert_redirects_to(&node, &code, &server.url("/page"));

    server.set_response("/page", "200 OK");
    assert_eq!(run_sweeps(&node)[1]["cleared"], 1);
    assert_eq!(list_links_in_state(&api, "broken"), []);
}

#[test]
fn sweep_blocks_new_redirects_and_disables_broken_links_when_configured() {
    let server = TargetServer::start();
    let list = ListFile::new(&format!("{}\n", server.url("/kit")));
    let flags = [
        "--broken-after",
        "1s",
        "--disable-broken",
        "--blocklist",
        &list.path(),
    ];
    let node = Node::builder()
        .args(CHECK_TARGETS_FLAGS)
        .args(flags)
        .start();
    node.wait_for_log("Reachability");
    let [redirecting_code, broken_code] =
        ["/turned", "/dead"].map(|path| node.create_link(&server.url(path)));
    server.set_response("/turned", "301 Moved\r\nLocation: /kit");
    server.set_response("/dead", "410 Gone");
    wait_until("the broken link is disabled", || {
        run_sweeps(&node);
        node.get(&format!("/{broken_code}")).status == 410
    });
    assert!(
        node.get(&format!("/{redirecting_code}"))
            .expect_status(410)
            .text()
            .contains("Warning")
    );

    let fix_body = json!({ "url": server.url("/new"), "disabled": false });
    node.api_client()
        .patch(&make_link_path(&broken_code), &fix_body)
        .expect_status(200);
    assert_eq!(list_links_in_state(&node.api_client(), "broken"), []);
    list.write("# Nothing\n");
    wait_for_status(&node, &redirecting_code, 302);
}

#[test]
fn webhooks_fire_once_per_blocked_broken_and_reported_link() {
    let (server, flags) = (TargetServer::start(), ["--broken-after", "1s"]);
    let nodes = [Node::builder()
        .args(CHECK_TARGETS_FLAGS)
        .args(flags)
        .start()];
    let (node, code) = (&nodes[0], nodes[0].create_link(&server.url("/page")));
    let receiver = WebhookReceiver::register_endpoint(&nodes, json!({}));
    let owner_receiver = WebhookReceiver::register_endpoint(&nodes, json!({ "owner": "admin" }));

    let form = Some(&b"category=spam"[..]);
    node.public_client()
        .send_request("POST", &format!("/{code}+"), form)
        .unwrap();
    server.set_response("/page", "404 Not Found");
    wait_until("the link is flagged as broken", || {
        // The reachability sweep has no row until its first run.
        (run_sweeps(node).get(1)).is_some_and(|sweep| sweep["flagged"] == 1)
    });
    let domain_path = "/api/v1/blocked-domains/127.0.0.1";
    send_put(&node.api_client(), domain_path, &json!({})).expect_status(200);
    run_sweeps(node);
    node.api_client().delete(domain_path).expect_status(204);
    run_sweeps(node);

    let mut events = receiver.wait_for_all_events(node);
    events.sort_by_key(|event| event["type"].to_string());
    assert_eq!(
        get_event_types(&events),
        [
            "link.blocked",
            "link.broken",
            "link.changed",
            "link.reported"
        ]
    );
    assert!(events.iter().all(|event| event["data"]["code"] == code));
    assert_eq!(events[0]["data"]["reason"], "127.0.0.1 is a blocked domain");
    assert_eq!(events[3]["data"]["reason"], "spam");
    let owner_events = owner_receiver.wait_for_all_events(node);
    assert!(owner_events.len() == 3 && !get_event_types(&owner_events).contains(&"link.reported"));
}
