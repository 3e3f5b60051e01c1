//! `carom domains files`.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::CliRunner;
use crate::support::Backend;

#[test]
fn files_are_stored_listed_and_removed() {
    let directory = TempDir::new().unwrap();
    let cli = CliRunner::new(&Backend::Sqlite, directory.path());
    cli.run_text("domains add go.example.org");
    let input_path = directory.path().join("input");
    let build_put_command = |path| {
        format!(
            "domains files put go.example.org {path} {}",
            input_path.display()
        )
    };
    cli.assert_fails(&build_put_command("robots.txt"), 1, "cannot read");
    fs::write(&input_path, vec![0; 300 << 10]).unwrap();
    cli.assert_fails(
        &build_put_command("robots.txt"),
        2,
        "the file must be at most 256 KiB",
    );

    fs::write(&input_path, "{}").unwrap();
    cli.assert_fails(&build_put_command("index.html"), 2, "the path must be");
    let put_command = build_put_command("/.well-known/webfinger");
    cli.assert_fails(&put_command, 2, "--content-type is required");
    let file = cli.run_json(&format!(
        "{put_command} --content-type application/jrd+json"
    ));
    assert_eq!(file["path"], ".well-known/webfinger");
    assert_eq!(file["contentType"], "application/jrd+json");
    assert_eq!(
        cli.run_json("domains files list go.example.org"),
        json!({ "files": [file] })
    );

    let remove_command = "domains files remove go.example.org .well-known/webfinger";
    cli.run_text(remove_command);
    cli.assert_fails(remove_command, 3, "no such file");
}
