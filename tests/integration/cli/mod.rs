//! The commands and the code strategies, through the real binary.

mod administration;
mod backups;
mod code_strategies;
mod conventions;
mod domain_files;
mod first_start;
mod history;
mod links;
mod remote_commands;
mod serve_flags;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::helpers::get_stores;
use crate::support::{Backend, build_carom_command, run_command};

/// Runs CLI commands on one database. Each method splits its `command_line` at spaces.
struct CliRunner {
    data_dir: PathBuf,
    database_url: Option<String>,
}

impl CliRunner {
    fn new(backend: &Backend, data_dir: &Path) -> Self {
        Self {
            data_dir: data_dir.into(),
            database_url: get_stores(backend).map(|(postgres, _)| postgres.url()),
        }
    }

    fn build_command(&self, command_line: &str) -> Command {
        let mut command = build_carom_command();
        command.args(command_line.split(' '));
        match &self.database_url {
            Some(url) => command.env("CAROM_DATABASE", url),
            None => command.env("CAROM_DATA_DIR", &self.data_dir),
        };
        command
    }

    #[track_caller]
    fn run_text(&self, command_line: &str) -> String {
        run_command(&mut self.build_command(command_line))
    }

    #[track_caller]
    fn run_json(&self, command_line: &str) -> Value {
        serde_json::from_str(&run_command(self.build_command(command_line).arg("--json"))).unwrap()
    }

    /// Asserts that the command exits with `exit_code`, prints nothing to stdout, and ends stderr
    /// with a line that contains `expected_error`.
    #[track_caller]
    fn assert_fails(&self, command_line: &str, exit_code: i32, expected_error: &str) {
        assert_command_fails(
            &mut self.build_command(command_line),
            exit_code,
            expected_error,
        );
    }
}

#[track_caller]
fn assert_command_fails(command: &mut Command, exit_code: i32, expected_error: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let lines = Vec::from_iter(
        stderr
            .lines()
            .skip_while(|line| line.starts_with("database: ") || line.starts_with("server: ")),
    );
    let has_expected_error =
        matches!(lines[..], [line] if line.starts_with("carom: ") && line.contains(expected_error));
    assert!(has_expected_error && output.stdout.is_empty(), "{stderr}");
    assert_eq!(output.status.code(), Some(exit_code), "{stderr}");
}
