//! The system calls of a cache hit, traced with `strace`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;

use tempfile::TempDir;

use crate::support::helpers::*;
use crate::support::{
    API_KEY, HttpClient, Process, ReservedPort, build_carom_command, find_program, wait_for_value,
};

const HIT_COUNT: usize = 200;

#[test]
fn cache_hit_makes_one_recv_and_one_send() {
    let (working_directory, port) = (TempDir::new().unwrap(), ReservedPort::reserve());
    // `-D` keeps the node a direct child of this process, and `-ff` writes one file per thread.
    let mut command = Command::new(find_program("strace", "strace"));
    command.env_clear().current_dir(working_directory.path());
    command
        .args(["-D", "-ff", "-o", "trace"])
        .arg(build_carom_command().get_program());
    command.args(["serve", "--workers", "1", "--api-key", API_KEY, "--listen"]);
    let log_file = File::create(working_directory.path().join("log")).unwrap();
    command.arg(port.address().to_string());
    let mut node = Process::spawn(
        command
            .stdout(log_file.try_clone().unwrap())
            .stderr(log_file),
    );
    let client = HttpClient::new(port.address());
    let is_ready = || {
        (client.send_request("GET", "/readyz", None)).is_ok_and(|response| response.status == 200)
    };
    node.wait_until("the node is ready", is_ready);

    let path = format!(
        "/{}",
        client.with_api_key(API_KEY).create_link(&make_target("x"))
    );
    client.get(&path).expect_status(302);
    client.get(&format!("{path}?from")).expect_status(302);
    (1..HIT_COUNT).for_each(|_| drop(client.get(&path).expect_status(302)));
    client.get(&format!("{path}?until")).expect_status(302);

    let trace = wait_for_value("the loop's trace is written", || {
        let files = fs::read_dir(working_directory.path()).unwrap().flatten();
        let mut texts = files.filter_map(|file| fs::read_to_string(file.path()).ok());
        texts.find(|text| text.contains("?until"))
    });
    let lines = trace.lines().skip_while(|line| !line.contains("?from"));
    let mut call_counts = BTreeMap::new();
    for line in lines.take_while(|line| !line.contains("?until")) {
        *call_counts
            .entry(line.split('(').next().unwrap())
            .or_insert(0) += 1;
    }
    let socket_call_counts = ["recvfrom", "sendto"].map(|name| call_counts.remove(name));
    assert_eq!(socket_call_counts, [Some(HIT_COUNT); 2]);
    // The event loop polls between hits, and calls `clock_gettime` where there is no vDSO.
    call_counts.retain(|name, _| !name.contains("wait") && *name != "clock_gettime");
    // The remaining calls pass buffered clicks to the click writer, ten times per second.
    assert!(
        call_counts.values().sum::<usize>() < HIT_COUNT / 2,
        "{call_counts:?}"
    );
}
