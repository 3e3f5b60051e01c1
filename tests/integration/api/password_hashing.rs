//! The memory and the threads that password hashing uses. Linux only.

use std::fs;
use std::thread;

use super::*;
use crate::support::helpers::make_target;

fn read_peak_resident_mib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mut tokens = status
        .split_whitespace()
        .skip_while(|token| *token != "VmHWM:");
    tokens.nth(1).unwrap().parse::<u64>().unwrap() >> 10
}

/// Returns the user-mode CPU time of the threads named `thread_name`, in clock ticks.
fn read_thread_ticks(pid: u32, thread_name: &str) -> u64 {
    let read_ticks = |task: std::io::Result<fs::DirEntry>| {
        let stat = fs::read_to_string(task.ok()?.path().join("stat")).ok()?;
        let (_, fields) = stat.split_once(&format!("({thread_name}) "))?;
        fields.split(' ').nth(11)?.parse::<u64>().ok()
    };
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    tasks.filter_map(read_ticks).sum()
}

#[test]
fn concurrent_imports_creates_and_visits_use_bounded_memory() {
    const ROW_COUNT: usize = 40;
    let mut node = Node::start();
    let link = json!({ "url": make_target("locked"), "password": "secret" });
    let path = format!("/{}", node.api_client().create_link_with(&link));
    let rows = (0..ROW_COUNT).map(|index| format!("{},secret{index}\n", make_target(index)));
    let file = format!("url,password\n{}", String::from_iter(rows));
    let importers = ["ann", "bob"].map(|owner| create_client(&node, owner, "write"));
    thread::scope(|scope| {
        for (api, query) in importers.iter().zip(["", "?dryRun=true"]) {
            let (path, file) = (format!("/api/v1/import{query}"), file.as_bytes());
            scope.spawn(move || {
                let response = api.send_request("POST", &path, Some(file)).unwrap();
                assert_eq!(response.expect_status(200).json()["created"], ROW_COUNT);
            });
        }
        // These only add load, so a timeout is acceptable.
        for _ in 0..4 {
            let (api, visitor) = (node.api_client(), node.public_client());
            let (link, path) = (&link, &path);
            scope.spawn(move || {
                for _ in 0..4 {
                    assert!(matches!(api.post(URLS_PATH, link).status, 201 | 503));
                    let response = visitor.send_request("POST", path, Some(b"password=secret"));
                    assert!(matches!(response.unwrap().status, 303 | 503));
                }
            });
        }
    });
    let peak_mib = read_peak_resident_mib(node.process().id());
    assert!(peak_mib < 150, "peak resident memory: {peak_mib} MiB");
}

#[test]
fn escaped_password_field_is_not_hashed_on_group_commit_threads() {
    let mut node = Node::start();
    let body = br#"{"url": "https://example.com/", "p\u0061ssword": "secret"}"#;
    let api = node
        .api_client()
        .with_header("Content-Type", "application/json");
    for _ in 0..10 {
        let response = api.send_request("POST", URLS_PATH, Some(body)).unwrap();
        assert_eq!(response.expect_status(201).json()["hasPassword"], true);
    }
    let pid = node.process().id();
    let [group_commit_ticks, general_ticks] =
        ["api-create", "api"].map(|thread_name| read_thread_ticks(pid, thread_name));
    assert!(
        group_commit_ticks < general_ticks,
        "group commit: {group_commit_ticks} ticks, general pool: {general_ticks} ticks"
    );
}
