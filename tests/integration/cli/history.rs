//! `history`, `audit`, `revert`, `undelete`, `delete --purge` and `edit --owner`.

use serde_json::Value;

use super::{CliRunner, assert_command_fails};
use crate::support::{API_KEY, Backend, build_carom_command, run_command};

crate::on_both_backends!(changes_are_listed_and_undone_on_database_and_through_server);

fn changes_are_listed_and_undone_on_database_and_through_server(backend: &Backend) {
    let node = backend
        .node_builder()
        .args(["--base-url", "https://s.example.com/go"])
        .start();
    let runner = CliRunner::new(backend, node.data_dir());
    for (code, actor) in [("direct", "command line"), ("remote", "--api-key")] {
        let build_command = |command_line: &str| {
            let command_line =
                command_line.replace("LINK", &format!("https://s.example.com/go/{code}"));
            if code == "direct" {
                return runner.build_command(&command_line);
            }
            let (mut command, server) = (
                build_carom_command(),
                format!("http://{}", node.admin_address()),
            );
            command
                .args(command_line.split(' '))
                .args(["--server", &server, "--api-key", API_KEY]);
            command
        };
        let run_text = |command_line: &str| run_command(&mut build_command(command_line));
        let run_json = |command_line: &str| -> Value {
            serde_json::from_str(&run_text(&format!("{command_line} --json"))).unwrap()
        };
        run_text(&format!("shorten https://example.com/old --alias {code}"));
        run_text("edit LINK --url https://example.com/new");
        let history = run_text("history LINK");
        assert!(
            history.contains("url: https://example.com/old -> https://example.com/new"),
            "{history}"
        );
        assert_eq!(run_json("revert LINK 1")["url"], "https://example.com/old");
        assert_eq!(run_json("edit LINK --owner bob")["owner"], "bob");

        run_text("delete LINK");
        assert!(run_text("list --state deleted").contains("deleted"));
        assert_eq!(
            run_json("history LINK --limit 1")["entries"][0]["actor"],
            actor
        );
        assert_eq!(run_json("undelete LINK")["code"], code);
        run_text("delete LINK --purge");
        assert_command_fails(
            &mut build_command(&format!("undelete {code}")),
            3,
            "no such deleted link",
        );
        let entries = run_text(&format!("audit --subject {code} --action link.purge"));
        assert_eq!(entries.lines().count(), 2, "{entries}");
    }
}
