//! Behaviour common to all commands: help, environment variables, terminals, pipes and
//! documentation.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;
use tempfile::TempDir;

use super::{CliRunner, assert_command_fails};
use crate::support::helpers::*;
use crate::support::{
    API_KEY, Backend, Node, Process, ReservedPort, build_carom_command, open_pty, run_command,
};

/// Returns every leaf subcommand with its full command path.
fn list_leaf_commands() -> Vec<(String, clap::Command)> {
    let mut pending_commands = vec![("carom".to_owned(), carom::cli::build_command())];
    let mut leaf_commands = Vec::new();
    while let Some((command_path, command)) = pending_commands.pop() {
        let subcommands = command.get_subcommands();
        pending_commands.extend(subcommands.map(|subcommand| {
            (
                format!("{command_path} {}", subcommand.get_name()),
                subcommand.clone(),
            )
        }));
        if !command.has_subcommands() {
            leaf_commands.push((command_path, command));
        }
    }
    leaf_commands
}

fn read_doc_page(name: &str) -> String {
    fs::read_to_string(format!("{}/docs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn docs_cover_every_command_and_serve_flag() {
    let (cli_doc, configuration_doc) = (read_doc_page("cli.md"), read_doc_page("configuration.md"));
    for (command_path, _) in list_leaf_commands() {
        assert!(
            cli_doc.contains(&format!("`{command_path}")),
            "docs/cli.md lacks {command_path}"
        );
    }
    let root_command = carom::cli::build_command();
    let flags = Vec::from_iter(
        root_command
            .find_subcommand("serve")
            .unwrap()
            .get_arguments(),
    );
    let rows = Vec::from_iter(
        configuration_doc
            .lines()
            .filter_map(|row| row.strip_prefix("| `--")?.split_once("` | ")),
    );
    for flag in &flags {
        let row = rows.iter().find(|(name, _)| flag.get_long() == Some(name));
        let (_, row) = row.unwrap_or_else(|| {
            panic!("docs/configuration.md lacks --{}", flag.get_long().unwrap())
        });
        for default in flag.get_default_values() {
            assert!(
                row.starts_with(&format!("`{}`", default.display())),
                "{row}"
            );
        }
    }
    for (name, _) in rows {
        assert!(
            flags.iter().any(|flag| flag.get_long() == Some(name)),
            "serve has no --{name}"
        );
    }
}

#[test]
fn every_command_has_examples_that_parse() {
    for (command_path, command) in list_leaf_commands() {
        let help = command.get_after_help().or(command.get_after_long_help());
        let help = help
            .unwrap_or_else(|| panic!("{command_path} has no examples"))
            .to_string();
        let examples = Vec::from_iter(
            help.lines()
                .filter_map(|line| Some(&line[line.find(&command_path)?..])),
        );
        assert!(!examples.is_empty(), "{command_path} has no examples");
        for example in examples {
            let arguments = example
                .split_whitespace()
                .take_while(|word| !["<", ">", "|", "#"].contains(word));
            let parse_result = carom::cli::build_command().try_get_matches_from(arguments);
            assert!(
                parse_result.is_ok(),
                "{example}: {}",
                parse_result.unwrap_err()
            );
        }
    }
}

#[test]
fn serve_env_vars_have_same_meaning_in_every_command() {
    let root_command = carom::cli::build_command();
    let serve_flags = Vec::from_iter(
        root_command
            .find_subcommand("serve")
            .unwrap()
            .get_arguments(),
    );
    for (command_path, command) in list_leaf_commands() {
        for flag in command
            .get_arguments()
            .filter(|flag| flag.get_long().is_some())
        {
            let env_var = flag
                .get_env()
                .unwrap_or_else(|| panic!("{command_path} {} has no variable", flag.get_id()));
            let serve_flag = serve_flags
                .iter()
                .find(|candidate| candidate.get_env() == Some(env_var));
            // The key that a node accepts is the key that `latency` sends.
            let is_same =
                serve_flag.is_none_or(|serve_flag| serve_flag.get_help() == flag.get_help());
            assert!(
                is_same || env_var == "CAROM_API_KEY",
                "{command_path}: {env_var:?}"
            );
        }
    }
}

#[test]
fn env_vars_apply_only_to_their_own_command() {
    let temp_dir = TempDir::new().unwrap();
    let cli = CliRunner::new(&Backend::Sqlite, temp_dir.path());
    let env_vars = [
        ("CAROM_TAG", "a,b"),
        ("CAROM_PASSWORD", "hush"),
        ("CAROM_JSON", "1"),
        ("CAROM_TTL", ""),
    ];
    let run_with_env_vars = |line| run_command(cli.build_command(line).envs(env_vars));
    let link: Value =
        serde_json::from_str(&run_with_env_vars("shorten https://example.com")).unwrap();
    assert!(
        link["tags"][1] == "b" && link["hasPassword"] == true,
        "{link}"
    );
    assert!(!run_with_env_vars("shorten --help").contains("hush"));
    let original_link = cli.run_json("shorten https://example.com --alias other");
    let edited_link: Value =
        serde_json::from_str(&run_with_env_vars("edit other --status 302")).unwrap();
    assert_eq!(edited_link, original_link);

    let file = temp_dir.path().join("links.csv");
    fs::write(
        &file,
        run_command(cli.build_command("export").env("CAROM_FORMAT", "csv")),
    )
    .unwrap();
    assert!(!fs::read_to_string(&file).unwrap().starts_with('{'));
    fs::write(&file, "code,url\nrehearsed,https://example.com/\n").unwrap();
    run_command(
        cli.build_command("import")
            .arg(file)
            .env("CAROM_DRY_RUN", "true"),
    );
    cli.assert_fails("show rehearsed", 3, "no such link");

    assert_command_fails(cli.build_command("delete").envs(env_vars), 2, "CODE");
    assert_eq!(
        run_command(cli.build_command("delete").env("CAROM_DELETE_TAG", "a")),
        "Deleted 1 link.\n"
    );
}

#[test]
fn missing_database_flag_creates_no_database() {
    let temp_dir = TempDir::new().unwrap();
    for line in ["shorten https://example.com", "stats", "restored"] {
        assert_command_fails(
            build_carom_command()
                .current_dir(&temp_dir)
                .args(line.split(' ')),
            1,
            "--data-dir",
        );
    }
    assert_eq!(fs::read_dir(&temp_dir).unwrap().count(), 0);

    let port = ReservedPort::reserve();
    let url = format!("postgres://carom:hush@{}/carom", port.address());
    assert_command_fails(
        build_carom_command()
            .arg("stats")
            .env("CAROM_DATABASE", url),
        5,
        "unavailable",
    );
}

#[test]
fn control_characters_in_user_input_are_escaped() {
    let temp_dir = TempDir::new().unwrap();
    let cli = CliRunner::new(&Backend::Sqlite, temp_dir.path());
    let title = "\x1b[2J\u{9b}2J\u{202e}gpj.exe\nsecond\x7f";
    run_command(
        cli.build_command("shorten https://example.com --alias a --title")
            .args([title, "--tag", title]),
    );
    let is_printable = |text: &str| {
        text.chars()
            .all(|character| character == '\n' || (' '..='~').contains(&character))
    };
    let output = cli.run_text("show a");
    assert!(
        is_printable(&output) && output.contains(r"\u{1b}[2J\u{9b}2J\u{202e}gpj.exe\nsecond"),
        "{output}"
    );
    assert!(is_printable(&cli.run_text("show a --json")));
    assert_eq!(cli.run_json("show a")["title"], title);
    let stderr = cli
        .build_command("show a")
        .arg(title)
        .output()
        .unwrap()
        .stderr;
    assert!(is_printable(&String::from_utf8(stderr).unwrap()));
}

#[test]
fn closed_pipe_exits_with_success() {
    let temp_dir = TempDir::new().unwrap();
    let cli = CliRunner::new(&Backend::Sqlite, temp_dir.path());
    for line in [
        "shorten https://example.com",
        "stats",
        "restored",
        "completions zsh",
        "--help",
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = cli.build_command(line);
        let status = command
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .status();
        assert_eq!(status.unwrap().code(), Some(0), "{line}");
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = run_command(build_carom_command().args(["completions", "bash"]))
        + "\nCOMP_WORDS=(carom shorten --max); COMP_CWORD=2; _carom carom --max shorten; echo $COMPREPLY";
    let temp_dir = TempDir::new().unwrap();
    let file = temp_dir.path().join("script");
    fs::write(&file, script).unwrap();
    assert_eq!(
        run_command(std::process::Command::new("bash").arg(file)),
        "--max-clicks\n"
    );
}

#[test]
fn latency_watch_redraws_and_survives_node_restart() {
    let port = ReservedPort::reserve();
    let mut node = Node::builder()
        .args(["--listen", &port.address().to_string()])
        .start();
    let (pty_slave, pty_master) = open_pty();
    let mut watch_command = build_carom_command();
    watch_command.args([
        "latency",
        "--watch",
        "--server",
        &format!("http://{}", node.address()),
    ]);
    watch_command
        .env("CAROM_API_KEY", API_KEY)
        .stdout(pty_slave)
        .stderr(Stdio::null());
    let _watch_process = Process::spawn(&mut watch_command);
    drop(watch_command);
    let mut lines = BufReader::new(pty_master).lines();
    let mut wait_for_line = |text| assert!(lines.any(|line| line.unwrap().contains(text)));

    wait_for_line("\x1b[H\x1b[JLast minute");
    node.stop();
    wait_for_line("\x1b[H\x1b[Jcannot get a response");
    node.restart();
    node.get(&format!("/{}", node.create_link(&make_target("a"))))
        .expect_status(302);
    wait_for_line("100.00%");
}
