//! Blocklist and allowlist enforcement at link creation, and list reloading.

use std::fs;
use std::ops::Range;

use serde_json::json;

use super::{ListFile, list_links_in_state, run_cli_command};
use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

const SAMPLE_BLOCKLIST: &str = "# A little of every form\n\
                    bad.example\n\
                    0.0.0.0 bücher.example\n\
                    192.0.2.1\n\
                    http://shared.example/Kit/\n\
                    https://forms.example/view?id=7\n";

on_both_backends!(blocked_target_is_rejected_on_every_route);

fn is_rejected(node: &Node, url: &str) -> bool {
    node.api_client()
        .post(URLS_PATH, &json!({ "url": url }))
        .status
        == 400
}

#[test]
fn adblock_rules_with_options_are_enforced() {
    let list = ListFile::new(
        "! Title: Malware\n||bad.example^$all\n||shared.example/kit/a.exe^$all\n\
         ||cdn.example^$script\nnews.example##.banner\n",
    );
    let node = Node::builder().args(["--blocklist", &list.path()]).start();
    for (url, expected) in [
        ("https://www.bad.example/x", true),
        ("https://shared.example/kit/a.exe", true),
        ("https://shared.example/", false),
        ("https://cdn.example/", false),
        ("https://news.example/", false),
    ] {
        assert_eq!(is_rejected(&node, url), expected, "{url}");
    }
}

#[test]
fn entry_blocks_all_equivalent_urls_and_no_others() {
    let list = ListFile::new(SAMPLE_BLOCKLIST);
    let node = Node::builder().args(["--blocklist", &list.path()]).start();
    for url in [
        "https://bad.example",
        "http://WWW.Bad.Example.:8080/x",
        "https://b%61d.example/",
        "https://xn--bcher-kva.example/",
        "https://a.BÜCHER.example/",
        "http://3221225985/",
        "http://0xc0.0.2.1/",
        "http://[::ffff:192.0.2.1]/",
        "https://shared.example/kit",
        "https://shared.example//x/../%4Bit/login.php?a=1#b",
        "https://shared.example/x/..%2Fkit",
        "https://shared.example/kit/login.php/%252e%252e/%252e%252e/harmless",
        "https://forms.example/view?id=7&utm_source=m",
    ] {
        let reason = assert_create_rejected(&node, &json!({ "url": url }), "url");
        assert!(reason.ends_with("is listed in feed.txt"), "{url}: {reason}");
    }
    for url in [
        "https://notbad.example/",
        "https://bad.example.com/?from=bad.example",
        "http://192.0.2.10/",
        "https://shared.example/",
        "https://shared.example/kitchen",
        "https://forms.example/view?id=70",
    ] {
        node.create_link(url);
    }
}

fn blocked_target_is_rejected_on_every_route(backend: &Backend) {
    let (list, blocked_url) = (ListFile::new(SAMPLE_BLOCKLIST), "https://bad.example/");
    let node = backend
        .node_builder()
        .args(["--blocklist", &list.path()])
        .start();
    let rows = create_batch(
        &node,
        [
            json!({ "url": blocked_url }),
            json!({ "url": make_target("a"), "tags": ["t"] }),
        ],
    );
    assert_eq!(rows[0]["status"], 400);
    let (api, code) = (node.api_client(), get_code(&rows[1]));
    for path in [make_link_path(&code), format!("{URLS_PATH}?tag=t")] {
        assert_problem(
            api.patch(&path, &json!({ "url": blocked_url })),
            400,
            Some("url"),
        );
    }
    let rules = json!({ "rules": [{ "split": [{ "url": blocked_url, "weight": 1 }] }] });
    assert_problem(
        api.patch(&make_link_path(&code), &rules),
        400,
        Some("rules[0].split[0].url"),
    );
    let domain = json!({ "host": "go.example.com", "rootUrl": blocked_url });
    assert_problem(api.post("/api/v1/domains", &domain), 400, Some("rootUrl"));
    assert_redirects_to(&node, &code, &make_target("a"));

    let file = ListFile::new(&format!("url\n{blocked_url}\n"));
    for [subcommand, argument] in [["shorten", blocked_url], ["import", &file.path()]] {
        let output = run_cli_command(
            backend,
            &node,
            &[subcommand, argument, "--blocklist", &list.path()],
        );
        assert!(output.contains(" is blocked: "), "{output}");
    }
    assert_eq!(list_links_in_state(&api, "active").len(), 1);

    file.write("");
    let output = run_cli_command(
        backend,
        &node,
        &["shorten", blocked_url, "--blocklist", &file.path()],
    );
    assert!(output.contains("has no entries"), "{output}");
}

#[test]
fn allowlist_permits_only_listed_domains_and_blocklist_takes_precedence() {
    let (allowlist, blocklist) = (
        ListFile::new("example.com\nhttps://example.org/ours"),
        ListFile::new("old.example.com"),
    );
    let flags = [
        "--allowlist",
        &allowlist.path(),
        "--blocklist",
        &blocklist.path(),
    ];
    let node = Node::builder()
        .args(flags)
        .args(["--allow-scheme", "mailto"])
        .start();
    node.create_link("https://wiki.example.com/");
    node.create_link("mailto:help@example.org");
    node.create_link("https://example.org/ours/page");
    for url in [
        "https://example.org/",
        "https://example.com.example.org/",
        "https://example.org/theirs/%252e%252e/ours",
        "https://example.org/ours/..%2Ftheirs",
    ] {
        assert!(assert_create_rejected(&node, &json!({ "url": url }), "url").contains("allowlist"));
    }
    assert!(is_rejected(&node, "https://old.example.com/"));
}

#[test]
fn shortening_private_address_requires_api_key() {
    let node = Node::builder().args(["--public"]).start();
    for url in [
        "http://localhost:3000/",
        "http://0x7f.1/",
        "http://[fd00::1]/",
        "http://wiki/",
    ] {
        let response = node
            .anonymous_client()
            .post(URLS_PATH, &json!({ "url": url }));
        assert!(
            assert_problem(response, 400, Some("url")).contains("private"),
            "{url}"
        );
        node.create_link(url);
    }
}

#[test]
fn invalid_or_truncated_list_keeps_previous_list_active() {
    let full_list = String::from_iter((0..300).map(|index| format!("host{index:03}.example\n")));
    let list = ListFile::new(&full_list);
    let node = Node::builder().args(["--blocklist", &list.path()]);
    let node = node.expect_error("the old list stays in force").start();
    let last_url = "https://host299.example/";
    let (first_third, line_length) = (&full_list[..full_list.len() / 3], full_list.len() / 300);

    fs::remove_file(list.path()).unwrap();
    node.wait_for_log("No such file");
    for (text, expected_error) in [
        ("<html>\n<h1>Bad gateway</h1>\n", "line 1 is not a domain"),
        ("", "is empty"),
        (
            &full_list[..full_list.len() - line_length - 3],
            "ends in the middle of a line",
        ),
        (first_third, "has lost over a third"),
    ] {
        list.write(text);
        assert_eq!(
            node.wait_for_log(expected_error).fields["list"],
            list.path()
        );
        assert!(is_rejected(&node, last_url), "{expected_error}");
    }
    assert_eq!(node.get_metric("carom_lists_stale"), 1.0);

    list.write(first_third);
    wait_until("the list is accepted when written twice", || {
        node.get_metric("carom_blocklist_entries") == 100.0
    });
    assert!(!is_rejected(&node, last_url));
    assert_eq!(node.get_metric("carom_lists_stale"), 0.0);
}

#[test]
fn slightly_truncated_list_adds_entries_and_removes_no_blocks() {
    let build_list =
        |numbers: Range<u32>| String::from_iter(numbers.map(|index| format!("h{index}.example\n")));
    let list = ListFile::new(&build_list(100..400));
    let node = Node::builder().args(["--blocklist", &list.path()]).start();
    let write_and_wait_for_reload = |numbers: Range<u32>| {
        let entry_count = numbers.len();
        list.write(&build_list(numbers));
        node.wait_for_log(&format!("\"entries\":{entry_count}}}"))
            .message
    };
    let is_blocked = |index: u32| is_rejected(&node, &format!("https://h{index}.example/"));

    assert!(
        write_and_wait_for_reload(90..350).contains("the 50 entries that it lost stay in force")
    );
    assert!(is_blocked(90) && is_blocked(399));
    // The download progresses, then a retry is truncated earlier.
    assert!(write_and_wait_for_reload(90..380).contains("the 20 entries"));
    assert!(write_and_wait_for_reload(90..370).contains("the 30 entries"));
    assert!(is_blocked(375) && is_blocked(399));
    // If a list drops its trailing entries in each version, their removal takes effect one version
    // later.
    assert!(write_and_wait_for_reload(85..360).contains("the 10 entries"));
    assert!(is_blocked(365) && !is_blocked(399));
    list.write(&build_list(85..360));
    wait_until("the list is accepted when written twice", || {
        !is_blocked(365)
    });
    // An entry removed from the middle is unblocked immediately.
    list.write(&(build_list(85..200) + &build_list(201..360)));
    wait_until("the entry is unblocked", || !is_blocked(200));
}

#[test]
fn list_truncated_while_node_is_stopped_removes_no_blocks() {
    let build_list =
        |count: u32| String::from_iter((0..count).map(|index| format!("h{index}.example\n")));
    let list = ListFile::new(&build_list(300));
    let node = Node::builder().args(["--blocklist", &list.path()]);
    let mut node = node.expect_error("the old list stays in force").start();
    let last_url = "https://h299.example/";
    // The first file is rejected, and the second is accepted with its missing entries retained.
    for entry_count in [100, 290] {
        node.stop();
        list.write(&build_list(entry_count));
        node.restart();
        assert!(is_rejected(&node, last_url), "{entry_count} entries");
    }
    node.restart();
    assert!(is_rejected(&node, last_url));

    list.write(&build_list(290));
    wait_until("the list is accepted when written twice", || {
        !is_rejected(&node, last_url)
    });
}

#[test]
fn startup_fails_on_missing_or_invalid_list() {
    let list = ListFile::new("bad.example\n192.0.2.0/24\n");
    for (path, expected_error) in [(list.path(), "line 2"), (list.path() + "x", "No such file")] {
        let log = Node::builder()
            .args(["--blocklist", &path])
            .expect_start_failure();
        assert!(
            matches!(&log[..], [line] if line.raw.contains(expected_error) && line.raw.contains(&path))
        );
    }
}
