//! The audit log, the history of links, undo and transfers.

mod entries;
mod transfers;
mod undo;

use serde_json::{Value, json};

use crate::support::helpers::{make_link_path, make_target};
use crate::support::{HttpClient, HttpResponse, Node};

const AUDIT_PATH: &str = "/api/v1/audit";

/// Returns a client with a write key of `owner`, which is named `OWNER-key`.
fn create_named_client(node: &Node, owner: &str) -> HttpClient {
    let request = json!({ "owner": owner, "name": format!("{owner}-key") });
    let key = node.api_client().post("/api/v1/keys", &request).json();
    node.api_client().with_api_key(key["key"].as_str().unwrap())
}

#[track_caller]
fn create_aliased_link(client: &HttpClient, alias: &str) {
    client.create_link_with(
        &json!({ "url": make_target(alias), "alias": alias, "tags": ["spring"] }),
    );
}

#[track_caller]
fn edit_link(client: &HttpClient, code: &str, fields: Value) -> Value {
    client
        .patch(&make_link_path(code), &fields)
        .expect_status(200)
        .json()
}

#[track_caller]
fn delete_link(client: &HttpClient, code: &str) {
    client.delete(&make_link_path(code)).expect_status(204);
}

fn restore_link(client: &HttpClient, code: &str) -> HttpResponse {
    client.post(&make_link_path(&format!("{code}/restore")), &json!({}))
}

fn revert_edit(client: &HttpClient, code: &str, revision: i64) -> HttpResponse {
    client.post(
        &make_link_path(&format!("{code}/revert")),
        &json!({ "revision": revision }),
    )
}

/// Returns the entries of all pages, which have two entries each. `path` must end with `?` or `&`.
#[track_caller]
fn list_entries(client: &HttpClient, path: &str) -> Vec<Value> {
    crate::api::fetch_all_pages(client, &format!("{path}limit=2"), "entries")
}

#[track_caller]
fn get_history(client: &HttpClient, code: &str) -> Vec<Value> {
    list_entries(client, &make_link_path(&format!("{code}/history?")))
}

#[track_caller]
fn get_audit_log(client: &HttpClient, filter: &str) -> Vec<Value> {
    list_entries(client, &format!("{AUDIT_PATH}?{filter}&"))
}

/// Returns the field `name` of each of `items`, separated by spaces.
fn join_field(items: &[Value], name: &str) -> String {
    Vec::from_iter(items.iter().map(|item| item[name].as_str().unwrap())).join(" ")
}
