//! The management API: lists, batches, QR codes, keys, plans and domains.

mod access_control;
mod api_keys;
mod audit;
pub mod code_generation;
mod domain_management;
mod group_commit;
mod idempotency;
mod link_creation;
mod link_updates;
mod listing;
mod observability;
mod owner_isolation;
#[cfg(target_os = "linux")]
mod password_hashing;
mod plans;
mod qr_codes;
mod routing;
mod target_urls;

use serde_json::{Value, json};

use super::support::helpers::{URLS_PATH, get_code};
use crate::support::{HttpClient, HttpResponse, Node, create_client};

const KEYS_PATH: &str = "/api/v1/keys";

#[track_caller]
fn put_json(api: &HttpClient, path: &str, body: &Value) -> HttpResponse {
    api.send_json("PUT", path, body).unwrap()
}

fn url_encode(text: &str) -> String {
    url::form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

/// Returns the items of the array `name` from all pages of a list. `path` must include a query
/// string.
#[track_caller]
fn fetch_all_pages(api: &HttpClient, path: &str, name: &str) -> Vec<Value> {
    let (mut items, mut cursor) = (Vec::new(), String::new());
    loop {
        let mut page = api
            .get(&format!("{path}&cursor={cursor}"))
            .expect_status(200)
            .json();
        let page_items = page[name].as_array_mut().unwrap();
        assert!(
            cursor.is_empty() || !page_items.is_empty(),
            "an empty last page"
        );
        items.append(page_items);
        match page["nextCursor"].as_str() {
            Some(next_cursor) => cursor = next_cursor.into(),
            None => return items,
        }
    }
}

#[track_caller]
fn list_codes(api: &HttpClient, query: &str) -> Vec<String> {
    let links = fetch_all_pages(api, &format!("{URLS_PATH}?{query}"), "urls");
    links.iter().map(get_code).collect()
}
