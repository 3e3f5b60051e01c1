//! A node starts on a database and a spool of 0.1.0, and responds as 0.1.0 did.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    assert_recorded_responses, configure_node, get_fixture_path, read_fixture, restore_postgres,
};
use crate::support::{
    MockServer, Node, Postgres, TEST_TIMEOUT, build_carom_command, run_command, wait_until,
};

/// Clicks on `/plain`: two aggregated, two in unaggregated batches and two in the spool.
const PLAIN_CLICK_COUNT: u64 = 6;

#[test]
fn opens_sqlite_database() {
    let data_directory = TempDir::new().unwrap();
    let database_path = data_directory.path().join("carom.db");
    fs::copy(get_fixture_path("carom.db"), database_path).unwrap();
    assert_installation_intact(data_directory.path(), None);
}

#[test]
fn opens_postgres_dump() {
    assert_installation_intact(TempDir::new().unwrap().path(), Some(&restore_postgres()));
}

#[test]
fn imports_full_export_into_sqlite() {
    assert_full_export_imports(None);
}

#[test]
fn imports_full_export_into_postgres() {
    assert_full_export_imports(Some(&Postgres::start()));
}

fn assert_full_export_imports(postgres: Option<&Postgres>) {
    let data_directory = TempDir::new().unwrap();
    let build_command = |subcommand: &str| {
        let mut command = build_carom_command();
        command.args([subcommand, "--data-dir"]);
        command.arg(data_directory.path());
        command.envs(postgres.map(|server| ("CAROM_DATABASE", server.url())));
        command
    };
    let export_path = get_fixture_path("export-all.jsonl");
    run_command(build_command("import").arg(export_path));
    assert_installation_intact(data_directory.path(), postgres);
}

fn assert_installation_intact(data_directory: &Path, postgres: Option<&Postgres>) {
    let spool_path = get_fixture_path("spool");
    run_command(
        Command::new("cp")
            .arg("-R")
            .arg(spool_path)
            .arg(data_directory),
    );
    let mut builder = configure_node().args(["--data-dir", data_directory.to_str().unwrap()]);
    if let Some(server) = postgres {
        builder = builder.args(["--database", &server.url()]);
    }
    let node = builder.start();
    wait_until("the batches and the spool are aggregated", || {
        let stats = node
            .api_client()
            .get("/api/v1/urls/plain/stats")
            .expect_status(200);
        stats.json()["clicks"].as_u64() >= Some(PLAIN_CLICK_COUNT)
    });

    assert_recorded_responses(&node, "api.jsonl");
    super::exports::assert_exports_match(&node);
    assert_recorded_responses(&node, "redirects.jsonl");

    assert_outbox_delivered(&node, |sql| match postgres {
        Some(server) => server.execute(sql),
        None => {
            let connection = rusqlite::Connection::open_in_memory().unwrap();
            let path = data_directory.join("carom.db");
            let attach_sql = "ATTACH ?1 AS carom";
            connection.execute(attach_sql, [path.to_str()]).unwrap();
            connection.execute_batch(sql).unwrap();
        }
    });

    let code = node.create_link("https://example.com/after-upgrade");
    let response = node.get(&format!("/{code}")).expect_status(302);
    let expected_location = Some("https://example.com/after-upgrade");
    assert_eq!(response.location(), expected_location);
}

/// Points the disabled webhook at a mock server, resumes it, and verifies the stored message.
fn assert_outbox_delivered(node: &Node, execute_sql: impl Fn(&str)) {
    let (sender, receiver) = mpsc::channel();
    let endpoint = MockServer::with_handler(move |request| {
        _ = sender.send(request);
        ("200 OK".into(), String::new())
    });
    let url = endpoint.url("/");
    execute_sql(&format!("UPDATE carom.webhooks SET url = '{url}'"));
    let webhook: Value = serde_json::from_str(&read_fixture("webhook.json")).unwrap();
    let get_text = |value: &Value| value.as_str().unwrap().to_owned();
    let resume_path = format!("/api/v1/webhooks/{}/resume", get_text(&webhook["id"]));
    node.api_client()
        .post(&resume_path, &json!({}))
        .expect_status(204);

    let request = receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    let body = get_text(&request["body"]);
    let event: Value = serde_json::from_str(&body).unwrap();
    assert_eq!(event["type"], "link.created");
    assert_eq!(event["data"]["code"], "announced");

    let [id, timestamp, signature] = ["id", "timestamp", "signature"]
        .map(|name| get_text(&request["headers"][format!("webhook-{name}")]));
    let secret = BASE64_STANDARD.decode(&get_text(&webhook["secret"])["whsec_".len()..]);
    let key = hmac::Key::new(hmac::HMAC_SHA256, &secret.unwrap());
    let tag = hmac::sign(&key, format!("{id}.{timestamp}.{body}").as_bytes());
    assert_eq!(signature, format!("v1,{}", BASE64_STANDARD.encode(tag)));
    // Removes the webhook before its mock server stops.
    let webhook_path = resume_path.strip_suffix("/resume").unwrap();
    node.api_client().delete(webhook_path).expect_status(204);
}
