//! `carom backup` and `carom restore`.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

use super::CliRunner;
use crate::support::helpers::*;
use crate::support::{Backend, Node, wait_until};

on_both_backends!(restore_replaces_database_under_running_node);

fn get_file_mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn restore_replaces_database_under_running_node(backend: &Backend) {
    let (mut node, directory) = (backend.start_node(), TempDir::new().unwrap());
    let cli = CliRunner::new(backend, node.data_dir());
    let backup_path = directory.path().join("carom.backup");
    let backup_file = backup_path.display();
    let kept_code = node.create_link(&make_target("kept"));
    node.get(&format!("/{kept_code}")).expect_status(302);
    wait_for_clicks(&node, &kept_code, 1);
    assert!(
        cli.run_text(&format!("backup {backup_file}"))
            .contains("private keys")
    );
    assert_eq!(get_file_mode(&backup_path), 0o600);

    let lost_code = node.create_link(&make_target("lost"));
    assert_redirects_to(&node, &lost_code, &make_target("lost"));
    (node.api_client().delete(&make_link_path(&kept_code))).expect_status(204);
    cli.assert_fails(&format!("restore {backup_file}"), 2, "--replace");

    // A rejected file changes nothing.
    let (backup, damaged_path) = (
        fs::read(&backup_path).unwrap(),
        directory.path().join("damaged"),
    );
    for (content, expected_error) in [
        (&backup[..backup.len() / 2], "nothing was imported"),
        (&backup.repeat(2), "more data follows"),
        (b"", "nothing was imported"),
        (b"code,url\n", "not from `carom backup`"),
    ] {
        fs::write(&damaged_path, content).unwrap();
        cli.assert_fails(
            &format!("restore {} --replace", damaged_path.display()),
            2,
            expected_error,
        );
    }
    cli.run_text(&format!("show {lost_code}"));

    cli.run_text(&format!("restore {backup_file} --replace"));
    wait_until("the running node serves the restored links", || {
        [&kept_code, &lost_code].map(|code| node.get(&format!("/{code}")).status) == [302, 404]
    });
    node.restart();
    let new_code = node.create_link(&make_target("new"));
    assert_ne!(new_code, lost_code);
    assert_redirects_to(&node, &new_code, &make_target("new"));

    // The backup also loads into a new SQLite database.
    let data_dir = directory.path().join("data");
    let new_cli = CliRunner::new(&Backend::Sqlite, &data_dir);
    new_cli.run_text(&format!("restore {backup_file}"));
    assert_eq!(new_cli.run_json(&format!("stats {kept_code}"))["clicks"], 1);
}

#[test]
fn backup_replaces_only_backups_and_output_files_are_private() {
    let (node, directory) = (Node::start(), TempDir::new().unwrap());
    let cli = CliRunner::new(&Backend::Sqlite, node.data_dir());
    let database_path = node.data_dir().join("carom.db");
    for path in [&*database_path, directory.path()] {
        cli.assert_fails(&format!("backup {}", path.display()), 2, "is not a backup");
    }
    let path = directory.path().join("output");
    cli.assert_fails(
        &format!("backup {}/file", path.display()),
        1,
        "cannot write",
    );
    for command_line in ["export --all", "backup -"] {
        let file = File::create(&path).unwrap();
        file.set_permissions(PermissionsExt::from_mode(0o644))
            .unwrap();
        let output = cli
            .build_command(command_line)
            .stdout(file)
            .output()
            .unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stderr).contains("0600")
        );
        assert_eq!(get_file_mode(&path), 0o600);
    }
    let code = node.create_link(&make_target("new"));
    cli.run_text(&format!("backup {}", path.display()));
    assert!(fs::read_to_string(&path).unwrap().contains(&code));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
}

#[test]
fn database_files_are_not_readable_by_other_users() {
    let mut node = Node::builder().start();
    let paths = ["carom.db", "carom.db-wal", "carom.db-shm"].map(|name| node.data_dir().join(name));
    assert_eq!(
        paths.each_ref().map(|path| get_file_mode(path) & 0o007),
        [0; 3]
    );
    node.kill();
    for path in &paths {
        fs::set_permissions(path, fs::Permissions::from_mode(0o664)).unwrap();
    }
    node.restart();
    assert_eq!(paths.each_ref().map(|path| get_file_mode(path)), [0o660; 3]);
}
