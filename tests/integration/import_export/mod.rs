//! Import and export, through the commands and the API.

mod api;
mod files;
mod formats;
mod importing;
mod options;
mod product_apis;
mod round_trip;
pub mod samples;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::helpers::get_stores;
use crate::support::{Backend, Node, build_carom_command, run_command};

/// One database, and a directory in which commands run.
struct Workspace {
    temp_dir: TempDir,
    database_flags: [String; 2],
}

/// The exit code, row counts and stderr of an import.
#[derive(Debug)]
struct ImportResult {
    exit_code: i32,
    /// Created, existing, overwritten and rejected rows.
    counts: [u64; 4],
    stderr: String,
}

impl Workspace {
    /// A SQLite database that does not exist yet.
    fn new_sqlite() -> Self {
        Self::new(&Backend::Sqlite, "data".as_ref())
    }

    fn for_node(backend: &Backend, node: &Node) -> Self {
        Self::new(backend, node.data_dir())
    }

    fn new(backend: &Backend, data_dir: &Path) -> Self {
        Self {
            temp_dir: TempDir::new().unwrap(),
            database_flags: match get_stores(backend) {
                Some((postgres, _)) => ["--database".into(), postgres.url()],
                None => ["--data-dir".into(), data_dir.to_str().unwrap().into()],
            },
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.temp_dir.path().join(name)
    }

    /// Splits `command_line` at whitespace.
    fn build_command(&self, command_line: &str) -> Command {
        let mut command = build_carom_command();
        command
            .args(command_line.split_whitespace())
            .args(&self.database_flags);
        command.current_dir(self.temp_dir.path());
        command
    }

    #[track_caller]
    fn run_text(&self, command_line: &str) -> String {
        run_command(&mut self.build_command(command_line))
    }

    fn run_import(&self, file: impl AsRef<[u8]>, flags: &str) -> ImportResult {
        fs::write(self.path("input"), file).unwrap();
        let command_line = format!("import input --json {flags}");
        let output = self.build_command(&command_line).output().unwrap();
        let summary: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        let get_count = |name| summary[name].as_u64().unwrap_or(0);
        ImportResult {
            exit_code: output.status.code().unwrap(),
            counts: ["created", "existing", "overwritten", "rejected"].map(get_count),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    fn export_links(&self) -> Vec<Value> {
        parse_json_lines(&self.run_text("export"))
    }

    /// Asserts that the exported links match `expected` in order, comparing only the fields present
    /// in `expected`.
    #[track_caller]
    fn assert_links(&self, expected: Value) {
        let (links, expected) = (self.export_links(), expected.as_array().unwrap());
        assert_eq!(links.len(), expected.len(), "{}", json!(links));
        for (link, expected) in links.iter().zip(expected) {
            for (name, value) in expected.as_object().unwrap() {
                assert_eq!(&link[name], value, "{name} of {link}");
            }
        }
    }
}

impl ImportResult {
    /// Asserts `counts` and the corresponding exit code: 6 if any row was rejected, otherwise 0.
    #[track_caller]
    fn assert_counts(self, counts: [u64; 4]) -> Self {
        let exit_code = if counts[3] > 0 { 6 } else { 0 };
        assert_eq!(
            (self.counts, self.exit_code),
            (counts, exit_code),
            "{}",
            self.stderr
        );
        self
    }

    #[track_caller]
    fn assert_line_message(self, line_number: u64, reason: &str) -> Self {
        let prefix = format!("line {line_number}: ");
        let is_match = |message: &str| message.starts_with(&prefix) && message.contains(reason);
        assert!(self.stderr.lines().any(is_match), "{}", self.stderr);
        self
    }

    #[track_caller]
    fn assert_aborted(self, expected_error: &str) {
        let last_line = self.stderr.lines().last().unwrap();
        assert!(
            self.exit_code == 2 && last_line.contains(expected_error),
            "{self:?}"
        );
    }
}

fn parse_json_lines(lines: &str) -> Vec<Value> {
    let parse_line = |line| serde_json::from_str(line).unwrap();
    lines.lines().map(parse_line).collect()
}
