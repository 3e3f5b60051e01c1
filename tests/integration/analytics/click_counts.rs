//! Every redirect in response to a `GET` is counted exactly once.

use std::{fs, thread};

use jiff::Timestamp;
use serde_json::json;
use tempfile::TempDir;

use crate::support::helpers::*;
use crate::support::{Backend, HttpClient, Node};

on_both_backends!(click_counts_are_exact_before_and_after_shutdown);

const BROWSER_USER_AGENT: &str =
    "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";
const BOT_USER_AGENT: &str = "Slackbot-LinkExpanding 1.0";

fn send_requests(node: &Node, user_agent: &str, method: &str, request_count: usize) {
    let client = HttpClient::new(node.address()).with_header("User-Agent", user_agent);
    for _ in 0..request_count {
        client
            .send_request(method, "/a", None)
            .unwrap()
            .expect_status(302);
    }
}

fn click_counts_are_exact_before_and_after_shutdown(backend: &Backend) {
    let mut nodes = start_nodes(backend);
    create_alias(&nodes[0], "a");
    create_alias(&nodes[0], "off");
    let disable_patch = json!({ "disabled": true });
    nodes[0]
        .api_client()
        .patch(&make_link_path("off"), &disable_patch)
        .expect_status(200);
    nodes[0].get("/off").expect_status(410);

    let start_time = Timestamp::now().as_second();
    thread::scope(|scope| {
        for node in nodes.iter().cycle().take(4) {
            scope.spawn(move || {
                send_requests(node, BROWSER_USER_AGENT, "HEAD", 5);
                send_requests(node, BOT_USER_AGENT, "GET", 10);
                send_requests(node, BROWSER_USER_AGENT, "GET", 100);
            });
        }
    });
    let live_stats = wait_for_clicks(&nodes[0], "a", 440);
    assert_eq!(live_stats["bots"], 40);
    assert_eq!(live_stats["url"], make_target("a"));
    let last_click_time: Timestamp = live_stats["lastClickAt"].as_str().unwrap().parse().unwrap();
    assert!(start_time <= last_click_time.as_second() && last_click_time <= Timestamp::now());

    send_requests(&nodes[0], BROWSER_USER_AGENT, "GET", 7);
    nodes.iter_mut().for_each(Node::stop);
    nodes[0].restart();
    assert_eq!(get_stats(&nodes[0], "a")["clicks"], 447);
    let disabled_stats = get_stats(&nodes[0], "off");
    assert!(
        disabled_stats["clicks"] == 0 && disabled_stats["lastClickAt"].is_null(),
        "{disabled_stats}"
    );
}

#[test]
fn database_file_is_complete_backup_after_shutdown() {
    let mut node = Node::start();
    create_alias(&node, "a");
    send_requests(&node, BROWSER_USER_AGENT, "GET", 25);
    node.stop();

    let backup_directory = TempDir::new().unwrap();
    let [source_path, backup_path] =
        [node.data_dir(), backup_directory.path()].map(|dir| dir.join("carom.db"));
    fs::copy(source_path, backup_path).unwrap();
    let flags = ["--data-dir", backup_directory.path().to_str().unwrap()];
    let restored_node = Node::builder().args(flags).start();
    assert_eq!(get_stats(&restored_node, "a")["clicks"], 25);
    assert_redirects_to(&restored_node, "a", &make_target("a"));
}
