//! Which routes each listener serves: roles, the admin port, and socket activation.

use std::net::TcpListener;
use std::os::fd::OwnedFd;

use serde_json::json;
use tempfile::TempDir;

use super::{TARGET_URL, build_serve_command, raw_http};
use crate::support::{API_KEY, Backend, HttpClient, Node, Process, Signal, wait_until};

#[test]
fn redirect_node_serves_and_counts_clicks_without_management_api() {
    let backend = Backend::start_fleet();
    let (management_node, redirect_node) = (
        backend.start_node(),
        backend.node_builder().args(["--role", "redirect"]).start(),
    );
    let code = management_node.create_link(TARGET_URL);
    let link_path = format!("/api/v1/urls/{code}");

    assert_eq!(
        redirect_node.get(&format!("/{code}")).location(),
        Some(TARGET_URL)
    );
    redirect_node
        .api_client()
        .post("/api/v1/urls", &json!({ "url": TARGET_URL }))
        .expect_status(404);
    redirect_node
        .api_client()
        .delete(&link_path)
        .expect_status(404);
    redirect_node
        .api_client()
        .get("/metrics")
        .expect_status(200);
    wait_until("the click is counted", || {
        management_node
            .api_client()
            .get(&format!("{link_path}/stats"))
            .json()["clicks"]
            == 1
    });
}

#[test]
fn redirect_node_applies_edits_enforces_click_limits_and_accepts_reports() {
    let backend = Backend::start_fleet();
    // Start the redirect node first, so that it finds an empty database.
    let redirect_node = backend.node_builder().args(["--role", "redirect"]).start();
    let management_node = backend.start_node();
    let limited_link = json!({ "url": TARGET_URL, "maxClicks": 1 });
    let limited_path = format!(
        "/{}",
        management_node.api_client().create_link_with(&limited_link)
    );
    let client = redirect_node
        .public_client()
        .with_header("User-Agent", "Mozilla/5.0 (X11; Linux) Firefox/140");
    assert_eq!(
        [(); 2].map(|()| client.get(&limited_path).status),
        [302, 410]
    );

    let code = management_node.create_link(TARGET_URL);
    let (path, link_path) = (format!("/{code}"), format!("/api/v1/urls/{code}"));
    redirect_node.get(&path).expect_status(302);
    let report = client.send_request("POST", &format!("{path}+"), Some(b"category=spam"));
    report.unwrap().expect_status(200);
    management_node
        .api_client()
        .delete(&link_path)
        .expect_status(204);
    wait_until("the deletion propagates", || {
        redirect_node.get(&path).status == 410
    });
    for endpoint in ["urls", "stats", "keys", "webhooks", "openapi.json"] {
        redirect_node
            .api_client()
            .get(&format!("/api/v1/{endpoint}"))
            .expect_status(404);
    }
}

#[test]
fn admin_port_removes_api_and_metrics_from_public_port() {
    let node = Node::builder()
        .args(["--admin-listen", "127.0.0.1:0"])
        .start();
    let code = node.create_link(TARGET_URL);
    let (public_client, admin_client) = (
        node.public_client().with_api_key(API_KEY),
        node.anonymous_client(),
    );
    for (path, public_status, admin_status) in [
        (&*format!("/{code}"), 302, 404),
        (&format!("/api/v1/urls/{code}"), 404, 401),
        ("/metrics", 404, 200),
        ("/healthz", 200, 200),
        ("/readyz", 200, 200),
    ] {
        let statuses = (
            public_client.get(path).status,
            admin_client.get(path).status,
        );
        assert_eq!(statuses, (public_status, admin_status), "{path}");
    }
}

#[test]
fn inherited_socket_queues_connections_during_restart() {
    let (listener, data_dir) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        TempDir::new().unwrap(),
    );
    let address = listener.local_addr().unwrap();
    let start_node = || {
        // systemd socket activation: descriptor 3, `LISTEN_FDS` and `LISTEN_PID`.
        let script = r#"LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3>&1 >/dev/null"#;
        let socket = OwnedFd::from(listener.try_clone().unwrap());
        Process::spawn(
            build_serve_command(script, data_dir.path())
                .args(["--log-level=warn"])
                .stdout(socket),
        )
    };

    let mut first_node = start_node();
    let request = raw_http::build_redirect_request(
        &HttpClient::new(address)
            .with_api_key(API_KEY)
            .create_link(TARGET_URL),
    );
    first_node.send_signal(Signal::TERM);
    assert!(first_node.wait_for_exit().success());

    let queued_streams = [(); 50].map(|()| raw_http::connect_and_send(address, &request));
    let _second_node = start_node();
    assert_eq!(queued_streams.map(raw_http::read_status), [302; 50]);
}
