//! Redirect behavior of links with options.

mod access_checks;
mod base_path;
mod cache_tiers;
mod custom_domains;
mod deleted_aliases;
mod domain_files;
mod expired_url;
mod form_submissions;
mod forwarding;
mod internal_routes;
mod link_options;
mod pages;
mod path_lookup;
mod rules;
#[cfg(target_os = "linux")]
mod system_calls;

use serde_json::{Value, json};

use super::support::helpers::*;
use crate::support::{HttpClient, Node, create_client};

const DESKTOP_USER_AGENT: &str =
    "Mozilla/5.0 (X11; Linux x86_64; rv:153.0) Gecko/20100101 Firefox/153.0";

/// Creates the link `name` with `fields`. `url` defaults to [`make_target`]`(name)`.
#[track_caller]
fn create_link(node: &Node, name: &str, fields: Value) -> Value {
    let response = node
        .api_client()
        .post(URLS_PATH, &build_link_body(name, fields));
    response.expect_status(201).json()
}

fn build_link_body(name: &str, mut fields: Value) -> Value {
    fields["alias"] = name.into();
    if fields["url"].is_null() {
        fields["url"] = make_target(name).into();
    }
    fields
}

#[track_caller]
fn update_link(node: &Node, code: &str, fields: Value) -> Value {
    let response = node.api_client().patch(&make_link_path(code), &fields);
    response.expect_status(200).json()
}

/// Returns a client with a desktop browser's `User-Agent`, so it is not classified as a bot.
fn make_browser_client(node: &Node) -> HttpClient {
    node.public_client()
        .with_header("User-Agent", DESKTOP_USER_AGENT)
}

/// Asserts that `path` returns a 302, and returns its `Location`.
#[track_caller]
fn get_location(client: &HttpClient, path: &str) -> String {
    client
        .get(path)
        .expect_status(302)
        .location()
        .unwrap()
        .into()
}
