//! Node termination: on a signal, with a blocked access log, and on a panic.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::{env, thread};

use carom::cli::ServeArgs;
use clap::{Args, FromArgMatches};
use serde_json::Value;
use tempfile::TempDir;

use super::{TARGET_URL, build_serve_command, raw_http};
use crate::support::{
    API_KEY, HttpClient, Node, Process, ReservedPort, Signal, run_command, wait_until,
};

#[test]
fn draining_node_is_not_ready_but_serves_and_completes_in_flight_requests() {
    let mut node = Node::builder().args(["--drain", "1h"]).start();
    let code = node.create_link(TARGET_URL);
    node.process().send_signal(Signal::TERM);
    wait_until("the node is draining", || {
        let response = node.get("/readyz");
        response.status == 503 && response.header("connection") == Some("close")
    });
    node.get("/healthz").expect_status(200);
    let response = node.get(&format!("/{code}")).expect_status(302);
    assert_eq!(response.header("connection"), Some("close"));

    // A second signal ends the drain period while this create request is partially sent.
    let body = r#"{"url": "https://example.com/late", "alias": "late"}"#;
    let head = format!(
        "POST /api/v1/urls HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {API_KEY}\r\n\
         Content-Length: {}\r\n\r\n",
        body.len()
    );
    let mut create_stream = raw_http::connect_and_send(node.address(), &head);
    node.process().send_signal(Signal::TERM);
    wait_until("the port closes", || {
        TcpStream::connect(node.address()).is_err()
    });
    create_stream.write_all(body.as_bytes()).unwrap();
    assert_eq!(raw_http::read_status(create_stream), 201);
    assert!(node.wait_for_exit().success());

    node.restart();
    node.get("/late").expect_status(302);
    let stats = node.api_client().get(&format!("/api/v1/urls/{code}/stats"));
    assert_eq!(stats.json()["clicks"], 1);
}

#[test]
fn blocked_access_log_delays_neither_requests_nor_shutdown() {
    let directory = TempDir::new().unwrap();
    let pipe = directory.path().join("log");
    run_command(Command::new("mkfifo").arg(&pipe));
    let _reader = File::options().read(true).write(true).open(&pipe).unwrap();
    let mut node = Node::builder()
        .args(["--access-log", pipe.to_str().unwrap()])
        .start();
    let code = node.create_link(TARGET_URL);

    let requests = format!("GET /{code} HTTP/1.1\r\nHost: h\r\n\r\n").repeat(999)
        + &raw_http::build_redirect_request(&code);
    wait_until("lines are dropped", || {
        let responses =
            raw_http::read_response(raw_http::connect_and_send(node.address(), &requests));
        assert_eq!(responses.matches("HTTP/1.1 302").count(), 1000);
        node.get_metric("carom_access_log_dropped_total") > 0.0
    });
    node.stop();
    node.wait_for_log("the access log is blocked");
}

#[test]
fn access_log_on_stdout_contains_only_json() {
    let (port, data_dir) = (ReservedPort::reserve(), TempDir::new().unwrap());
    let mut command = build_serve_command(r#"exec "$@" >output"#, data_dir.path());
    command.args([
        "--access-log=-",
        "--log-level=warn",
        "--listen",
        &port.address().to_string(),
    ]);
    let mut node = Process::spawn(command.current_dir(&data_dir));
    wait_until_serving(&mut node, &port);
    node.send_signal(Signal::TERM);
    assert!(node.wait_for_exit().success());
    let output = fs::read(data_dir.path().join("output")).unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(&output).unwrap()["path"],
        "/healthz"
    );
}

fn wait_until_serving(node: &mut Process, port: &ReservedPort) {
    let is_responding = || {
        HttpClient::new(port.address())
            .send_request("GET", "/healthz", None)
            .is_ok()
    };
    node.wait_until("the node serves", is_responding);
}

/// Re-executes the test binary as a node with an additional thread that panics.
#[test]
fn panic_on_any_thread_aborts_process_even_if_stderr_is_blocked() {
    const FLAGS_ENV_VAR: &str = "FLAGS_OF_PANICKING_NODE";
    if let Ok(flags) = env::var(FLAGS_ENV_VAR) {
        return serve_with_panicking_thread(&flags);
    }
    let (_pipe_reader, pipe_writer) = io::pipe().unwrap();
    for stderr in [Stdio::null(), pipe_writer.into()] {
        let (port, data_dir) = (ReservedPort::reserve(), TempDir::new().unwrap());
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
        command.env_clear().env(
            FLAGS_ENV_VAR,
            format!("serve --listen {} --data-dir .", port.address()),
        );
        let mut node = Process::spawn(
            command
                .current_dir(&data_dir)
                .stdout(Stdio::null())
                .stderr(stderr),
        );
        wait_until_serving(&mut node, &port);
        File::create(data_dir.path().join("panic")).unwrap();
        assert_eq!(node.wait_for_exit().signal(), Some(Signal::ABORT.as_raw()));
    }
}

fn serve_with_panicking_thread(flags: &str) {
    let flags =
        ServeArgs::augment_args(clap::Command::new("serve")).get_matches_from(flags.split(' '));
    let config = ServeArgs::from_arg_matches(&flags)
        .unwrap()
        .into_config()
        .unwrap();
    thread::spawn(|| {
        wait_until("the panic trigger file exists", || {
            File::open("panic").is_ok()
        });
        panic!("{}", "more than a pipe holds ".repeat(100_000));
    });
    carom::node::run(config).unwrap();
}
