//! `carom redirects`, on the database and through `--server`.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::*;
use crate::support::helpers::get_stores;
use crate::support::{API_KEY, Backend, build_carom_command, run_command};

on_both_backends!(
    commands_work_on_the_database_and_through_a_server,
    maps_survive_a_full_export
);

/// Runs `command_line`, split at spaces, in `directory`. Asserts its exit code, and that its output
/// contains `expected_text`.
#[track_caller]
fn assert_output(directory: &Path, command_line: &str, exit_code: i32, expected_text: &str) {
    let output = build_carom_command()
        .current_dir(directory)
        .args(command_line.split(' '))
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(text.contains(expected_text), "{text}");
    assert_eq!(output.status.code(), Some(exit_code), "{text}");
}

fn format_database_flag(backend: &Backend, node: &Node) -> String {
    match get_stores(backend) {
        Some((postgres, _)) => format!("--database {}", postgres.url()),
        None => format!("--data-dir {}", node.data_dir().display()),
    }
}

fn create_files() -> TempDir {
    let directory = TempDir::new().unwrap();
    for (name, contents) in [
        ("first.csv", "old,new\n/a,/one\n/b,/two\n"),
        ("second.csv", "old,new\n/a,/changed\n/c,/three\n"),
        ("loop.csv", "old,new\n/a,/one\n/x,/x\n"),
        (
            "expected.csv",
            "url,status,location\n/a,301,/one\nhttps://old.example.org/b,301,https://old.example.org/two\n/c,404,\n",
        ),
    ] {
        fs::write(directory.path().join(name), contents).unwrap();
    }
    directory
}

fn commands_work_on_the_database_and_through_a_server(backend: &Backend) {
    let (node, directory) = (backend.start_node(), create_files());
    let server_flag = format!("--server http://{}", node.address());
    for (host, flags) in [
        (HOST, format_database_flag(backend, &node)),
        (
            "remote.example.org",
            format!("{server_flag} --api-key {API_KEY}"),
        ),
    ] {
        let explain = format!("explain https://{host}/a?x=1");
        for (arguments, exit_code, expected_text) in [
            ("show", 3, "there is no such domain"),
            (
                "apply first.csv --status 302",
                0,
                "is at version 1, with 2 rules (csv): 2 added",
            ),
            ("apply first.csv --status 302", 0, "Nothing changed"),
            ("apply first.csv --status 200", 2, "carom: --status must be"),
            ("apply loop.csv", 2, "line 3: error: "),
            (
                "apply loop.csv --skip-invalid --dry-run",
                0,
                "1 invalid skipped",
            ),
            (
                "apply second.csv --if-version 7",
                4,
                "active version of the redirect map is 1",
            ),
            (
                "apply second.csv",
                0,
                "- /b -> 302 /two\n~ /a -> 301 /changed (was 302 /one)\n+ /c -> 301 /three\n",
            ),
            (
                "show --search three --json",
                0,
                r#""rules":[{"line":3,"source":"/c""#,
            ),
            ("show --limit 1", 0, "add --cursor"),
            ("remove", 0, "Removed"),
            ("rollback --to 1", 0, "is at version 1"),
            ("versions", 0, "\n1        yes"),
            (&explain, 0, "/a -> 302 /one\n  302 /one\n"),
        ] {
            let domain_flag = if arguments == explain {
                String::new()
            } else {
                format!(" --domain {host}")
            };
            assert_output(
                directory.path(),
                &format!("redirects {arguments}{domain_flag} {flags}"),
                exit_code,
                expected_text,
            );
        }
    }
    wait_for_location(&node, "/a", Some("/one"));
    let command_line = format!("redirects versions --domain {HOST} {server_flag}");
    assert_output(
        directory.path(),
        &command_line,
        2,
        "--server needs --api-key",
    );
    assert_output(
        directory.path(),
        &format!("{command_line} --api-key unknown"),
        4,
        "key",
    );
}

fn maps_survive_a_full_export(backend: &Backend) {
    let (source, directory) = (Node::start(), create_files());
    apply_map(&source, HOST, "/a /one\n");
    apply_map(&source, HOST, "/a /two\n");
    let source_flag = format_database_flag(&Backend::Sqlite, &source);
    let dump = run_command(
        build_carom_command()
            .args(["export", "--all"])
            .args(source_flag.split(' ')),
    );
    fs::write(directory.path().join("dump"), dump).unwrap();

    let node = backend.start_node();
    let flag = format_database_flag(backend, &node);
    assert_output(directory.path(), &format!("import dump {flag}"), 0, "");
    wait_for_location(&node, "/a", Some("/two"));
    assert_output(
        directory.path(),
        &format!("redirects rollback --domain {HOST} {flag}"),
        0,
        "version 1",
    );
    wait_for_location(&node, "/a", Some("/one"));
}

#[test]
fn check_needs_no_database() {
    let directory = create_files();
    for (arguments, exit_code, expected_text) in [
        ("first.csv --expect expected.csv", 0, "3 of 3 responses"),
        (
            "second.csv --expect expected.csv",
            2,
            "/c: expected 404, got 301 /three",
        ),
        (
            "first.csv --expect expected.csv --domain other.example.org",
            2,
            "2 of 3 responses",
        ),
        ("first.csv --expect second.csv", 2, "line 1 must be"),
        ("loop.csv", 2, "line 3: error: "),
        ("missing.csv", 2, "cannot read missing.csv"),
    ] {
        assert_output(
            directory.path(),
            &format!("redirects check {arguments}"),
            exit_code,
            expected_text,
        );
    }
}
