//! Started without flags, a node creates its first API key and prints a working `curl` command.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::helpers::*;
use crate::support::{Backend, Node, Process, Signal, build_carom_command, open_pty, run_command};

/// Starts a node in `working_directory`, runs the `curl` command that it prints, and stops it.
/// Returns the node's stdout and the output of that command.
fn run_first_start(
    working_directory: &Path,
    stdout: impl Into<Stdio>,
    stdout_reader: impl Read,
) -> (String, String) {
    let mut command = build_carom_command();
    command.args(["serve", "--listen", "127.0.0.1:0"]);
    command.current_dir(working_directory).stdout(stdout);
    let mut node =
        Process::spawn(command.stderr(File::create(working_directory.join("log")).unwrap()));
    drop(command);
    let (mut stdout_reader, mut text) = (BufReader::new(stdout_reader), String::new());
    while !text.contains("curl ") {
        assert_ne!(stdout_reader.read_line(&mut text).unwrap(), 0, "{text}");
    }
    let mut shell = Command::new("sh");
    shell.current_dir(working_directory).env("no_proxy", "*");
    let response = run_command(shell.args(["-c", text.lines().last().unwrap().trim()]));
    node.send_signal(Signal::TERM);
    assert!(node.wait_for_exit().success());
    (text, response)
}

fn run_first_start_on_terminal(working_directory: &Path) -> (String, String) {
    let (terminal, terminal_reader) = open_pty();
    run_first_start(working_directory, terminal, terminal_reader)
}

#[track_caller]
fn assert_key_not_stored(key: &str, working_directory: &Path) {
    for file in ["log", "carom-data/carom.db"] {
        let bytes = fs::read(working_directory.join(file)).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(key), "in {file}");
    }
}

#[test]
fn first_key_is_printed_once_on_terminal() {
    let working_directory = TempDir::new().unwrap();
    let (text, response) = run_first_start_on_terminal(working_directory.path());
    assert!(response.contains("shortUrl"), "{response}");
    let key = text
        .split_whitespace()
        .find(|word| word.starts_with("carom_"));
    assert_key_not_stored(key.unwrap(), working_directory.path());
    assert!(
        !working_directory
            .path()
            .join("carom-data/admin-key")
            .exists()
    );

    let (text, _) = run_first_start_on_terminal(working_directory.path());
    assert!(!text.contains("carom_"), "{text}");
}

#[test]
fn first_key_is_written_to_private_file_without_terminal() {
    let working_directory = TempDir::new().unwrap();
    let key_path = working_directory.path().join("carom-data/admin-key");
    let [first_key, second_key] = [(); 2].map(|()| {
        let (reader, writer) = std::io::pipe().unwrap();
        let (text, response) = run_first_start(working_directory.path(), writer, reader);
        assert!(response.contains("shortUrl"), "{response}");
        let key = fs::read_to_string(&key_path).unwrap();
        assert!(!text.contains(key.trim()), "{text}");
        assert_key_not_stored(key.trim(), working_directory.path());
        key
    });
    assert_eq!(first_key, second_key);
    assert_eq!(
        key_path.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[test]
fn first_key_is_valid_on_every_node() {
    let backend = Backend::start_fleet();
    let [first_node, second_node] =
        [(); 2].map(|()| backend.node_builder().args(["--api-key", ""]).start());
    let get_key_path = |node: &Node| node.data_dir().join("admin-key");
    first_node.wait_for_log(get_key_path(&first_node).to_str().unwrap());
    assert!(!get_key_path(&second_node).exists());
    let key = fs::read_to_string(get_key_path(&first_node)).unwrap();
    second_node
        .anonymous_client()
        .with_api_key(key.trim())
        .create_link(&make_target("x"));
    let dump = get_stores(&backend).unwrap().0.create_dump();
    assert!(!dump.contains(key.trim()) && !dump.contains(&hex::encode(key.trim())));
}
