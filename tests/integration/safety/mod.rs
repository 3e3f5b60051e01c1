//! Blocklists, sweeps, reachability checks, previews and reports, through the real binary.

mod https;
mod lists;
pub mod previews;
mod reachability;
mod request_filtering;
mod reserved_paths;
mod sweeps;

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::helpers::{URLS_PATH, get_code, get_stores};
use crate::support::{
    Backend, HttpClient, HttpResponse, Node, build_carom_command, wait_for_value, wait_until,
};

const SWEEPS_PATH: &str = "/api/v1/sweeps";

struct ListFile(TempDir);

impl ListFile {
    fn new(text: &str) -> Self {
        let file = Self(TempDir::with_prefix("carom-").unwrap());
        file.write(text);
        file
    }

    fn path(&self) -> String {
        self.0.path().join("feed.txt").to_str().unwrap().into()
    }

    fn write(&self, text: &str) {
        fs::write(self.path(), text).unwrap();
    }
}

#[track_caller]
fn send_put(client: &HttpClient, path: &str, body: &Value) -> HttpResponse {
    client.send_json("PUT", path, body).unwrap()
}

/// A client with a write key of the owner `ann`.
fn create_owner_client(node: &Node) -> HttpClient {
    let key_request = json!({ "owner": "ann", "role": "write" });
    let key_response = node
        .api_client()
        .post("/api/v1/keys", &key_request)
        .expect_status(201)
        .json();
    node.anonymous_client()
        .with_api_key(key_response["key"].as_str().unwrap())
}

/// Runs a CLI command on the node's database and returns its stdout followed by its stderr.
fn run_cli_command(backend: &Backend, node: &Node, arguments: &[&str]) -> String {
    let mut command = build_carom_command();
    command
        .args(arguments)
        .arg("--data-dir")
        .arg(node.data_dir());
    command.envs(get_stores(backend).map(|(postgres, _)| ("CAROM_DATABASE", postgres.url())));
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// Returns the code and the first flag reason of each link in `state`.
#[track_caller]
fn list_links_in_state(client: &HttpClient, state: &str) -> Vec<(String, String)> {
    let page = client
        .get(&format!("{URLS_PATH}?state={state}"))
        .expect_status(200)
        .json();
    let get_first_reason =
        |link: &Value| link["flags"][0]["reason"].as_str().unwrap_or("").to_owned();
    let links = page["urls"].as_array().unwrap().iter();
    links
        .map(|link| (get_code(link), get_first_reason(link)))
        .collect()
}

#[track_caller]
fn wait_for_status(node: &Node, code: &str, expected_status: u16) {
    wait_until(&format!("/{code} responds with {expected_status}"), || {
        node.get(&format!("/{code}")).status == expected_status
    });
}

/// Triggers all sweeps and returns their results.
#[track_caller]
fn run_sweeps(node: &Node) -> Vec<Value> {
    node.api_client()
        .post(SWEEPS_PATH, &json!({}))
        .expect_status(202);
    wait_for_sweeps(node)
}

#[track_caller]
fn wait_for_sweeps(node: &Node) -> Vec<Value> {
    let is_done = |sweep: &Value| sweep["pending"] == false && sweep["finishedAt"].is_string();
    wait_for_value("the sweeps finish", || {
        let sweeps = node.api_client().get(SWEEPS_PATH).json()["sweeps"]
            .as_array()?
            .clone();
        (!sweeps.is_empty() && sweeps.iter().all(is_done)).then_some(sweeps)
    })
}
