//! Commands that create, edit, show and delete links.

use std::fs::{self, File};
use std::io::Write;

use serde_json::json;
use tempfile::TempDir;

use super::{CliRunner, assert_command_fails};
use crate::support::helpers::*;
use crate::support::{Backend, Node, open_pty, run_command, wait_until};

on_both_backends!(
    commands_work_without_running_node,
    running_node_applies_cli_changes
);

fn commands_work_without_running_node(backend: &Backend) {
    let temp_dir = TempDir::new().unwrap();
    let cli = CliRunner::new(backend, &temp_dir.path().join("new"));
    cli.assert_fails("show sale", 1, "no ");
    assert_plain_links_are_deduplicated(&cli);
    assert_options_can_be_set_and_cleared(&cli, &temp_dir);
    assert_error_exit_codes(&cli);
    assert_bulk_operations_by_tag(&cli);
    assert_clicks_move_to_new_tag(&cli, &temp_dir);
}

fn assert_clicks_move_to_new_tag(cli: &CliRunner, temp_dir: &TempDir) {
    let file = temp_dir.path().join("clicked.csv");
    fs::write(&file, "code,url,clicks\nclicked,https://example.com/c,7\n").unwrap();
    run_command(cli.build_command("import").arg(file));
    cli.run_text("edit clicked --tag autumn");
    let stats = cli.run_json("stats --tag autumn");
    assert_eq!([&stats["clicks"], &stats["analytics"]["clicks"]], [7, 7]);
}

fn assert_plain_links_are_deduplicated(cli: &CliRunner) {
    let output = cli.run_text("shorten https://example.com/a");
    let code = output.strip_prefix("http://127.0.0.1:8080/").unwrap();
    assert_eq!(code.len(), "1234567\n".len());
    assert_eq!(cli.run_text("shorten https://example.com/a"), output);
    assert_ne!(
        cli.run_text("shorten https://example.com/a --no-dedupe"),
        output
    );
    assert_eq!(
        get_code(&cli.run_json("shorten https://example.com/a --code-length 20")).len(),
        20
    );
    assert_eq!(
        cli.run_json(&format!("show {}", output.trim()))["url"],
        make_target("a")
    );
}

#[test]
fn password_stdin_accepts_bom_crlf_and_utf16() {
    let node = Backend::Sqlite.start_node();
    let (cli, text) = (
        CliRunner::new(&Backend::Sqlite, node.data_dir()),
        "\u{feff}süß\r\n",
    );
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [Vec::from(text), utf16] {
        let file = node.data_dir().join("password");
        fs::write(&file, bytes).unwrap();
        let mut shorten_command = cli.build_command("shorten https://example.com --password-stdin");
        let short_url = run_command(shorten_command.stdin(File::open(file).unwrap()));
        let path = &short_url.trim()[short_url.rfind('/').unwrap()..];
        let form = Some("password=s%C3%BC%C3%9F".as_bytes());
        node.public_client()
            .send_request("POST", path, form)
            .unwrap()
            .expect_status(303);
    }
}

fn assert_options_can_be_set_and_cleared(cli: &CliRunner, temp_dir: &TempDir) {
    let rules = json!([{ "systems": ["ios"], "url": make_target("ios") }]);
    let (rules_file, password_file) = (
        temp_dir.path().join("rules"),
        temp_dir.path().join("password"),
    );
    fs::write(&rules_file, format!("\u{feff}{rules}")).unwrap();
    fs::write(&password_file, "open sesame\n").unwrap();
    let mut shorten_command = cli.build_command(
        "shorten https://example.com/all --alias 한글 --owner ada --title All --tag a,b --tag c \
         --starts-at 2090-01-01T00:00:00Z --expires-at 2091-01-01T03:00:00+03:00 --status 307 \
         --forward-query --forward-path --ignore-case --confirm --max-clicks 5 --password-stdin",
    );
    shorten_command.arg(format!("--rules=@{}", rules_file.display()));
    let short_url = run_command(shorten_command.stdin(File::open(password_file).unwrap()));
    let link = cli.run_json(&format!("show {}", short_url.trim()));
    let edited_link = cli.run_json(
        "edit 한글 --clear expiry,starts-at,title,tags,max-clicks --clear password,rules \
         --status 302 --forward-query=false --forward-path=no --confirm=0",
    );
    for (field, set_value, cleared_value) in [
        ("owner", json!("ada"), json!("ada")),
        ("ignoreCase", json!(true), json!(true)),
        ("title", json!("All"), json!(null)),
        ("tags", json!(["a", "b", "c"]), json!([])),
        ("startsAt", json!("2090-01-01T00:00:00Z"), json!(null)),
        ("expiresAt", json!("2091-01-01T00:00:00Z"), json!(null)),
        ("status", json!(307), json!(302)),
        ("forwardQuery", json!(true), json!(false)),
        ("forwardPath", json!(true), json!(false)),
        ("confirm", json!(true), json!(false)),
        ("maxClicks", json!(5), json!(null)),
        ("hasPassword", json!(true), json!(false)),
        ("rules", rules, json!([])),
    ] {
        assert_eq!(
            (&link[field], &edited_link[field]),
            (&set_value, &cleared_value),
            "{field}"
        );
    }
    let expiring_link = cli.run_json("shorten https://example.com/week --ttl 7d");
    let parse_timestamp = |field: &str| {
        expiring_link[field]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
    };
    assert_eq!(
        parse_timestamp("expiresAt")
            .duration_since(parse_timestamp("createdAt"))
            .as_hours(),
        7 * 24
    );
    assert_eq!(
        cli.run_json("shorten /users/ada --alias ada --kind route")["kind"],
        "route"
    );
}

fn assert_error_exit_codes(cli: &CliRunner) {
    for (line, exit_code, expected_error) in [
        ("shorten example.com", 2, "scheme"),
        ("shorten mailto:a@example.com", 2, "mailto"),
        ("shorten https://example.com --ttl 0s", 2, "--ttl"),
        (
            "shorten https://example.com --max-clicks 0",
            2,
            "--max-clicks",
        ),
        ("shorten https://example.com --status 200", 2, "301"),
        ("shorten https://example.com --rules [{}]", 2, "--rules[0]"),
        (
            "shorten https://example.com --domain example.org",
            2,
            "not registered",
        ),
        (
            "shorten https://example.com --password-stdin",
            2,
            "standard input",
        ),
        ("shorten https://example.com --alias ada", 4, "taken"),
        ("stats --domain example.org", 2, "CODE"),
        ("edit ada", 2, "what to change"),
        ("edit ada --title x --clear title", 2, "--clear"),
        ("delete", 2, "CODE"),
        ("delete ada --tag a", 2, "--tag"),
        ("delete https://example.org/ada", 3, "no such link"),
        ("show nothing", 3, "no such link"),
        ("stats nothing", 3, "no such link"),
    ] {
        cli.assert_fails(line, exit_code, expected_error);
    }
    cli.run_text("shorten mailto:a@example.com --allow-scheme mailto");
}

fn assert_bulk_operations_by_tag(cli: &CliRunner) {
    for (alias, tag) in [("one", "spring"), ("two", "spring"), ("kept", "summer")] {
        cli.run_text(&format!(
            "shorten https://example.com --alias {alias} --tag {tag}"
        ));
    }
    assert_eq!(
        cli.run_text("edit --tagged spring --disabled"),
        "Changed 2 links.\n"
    );
    assert!(cli.run_text("show one").contains("disabled"));
    assert_eq!(cli.run_json("show kept")["disabled"], false);

    let delete_interactively = |prompt_input: &str| {
        let (pty_slave, mut pty_master) = open_pty();
        writeln!(pty_master, "{prompt_input}").unwrap();
        let output = cli
            .build_command("delete --tag spring")
            .stdin(pty_slave)
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("Delete 2 links"));
        output.status.success()
    };
    assert!(!delete_interactively(""));
    assert!(delete_interactively("y"));
    assert_eq!(cli.run_json("stats --tag spring")["links"], 0);
    assert_eq!(cli.run_json("delete --tag summer"), json!({ "count": 1 }));
    assert_command_fails(&mut cli.build_command("show kept"), 3, "no such link");
}

fn running_node_applies_cli_changes(backend: &Backend) {
    let node = backend
        .node_builder()
        .args(["--base-url", "https://s.example.com/go"])
        .start();
    let cli = CliRunner::new(backend, node.data_dir());
    node.get("/sale").expect_status(404);
    let short_url = cli.run_text("shorten https://example.com/old --alias sale --tag spring");
    assert_eq!(short_url, "https://s.example.com/go/sale\n");
    wait_for_response(&node, 302, Some("https://example.com/old"));
    assert_eq!(
        cli.run_json("show sale"),
        node.api_client().get(&make_link_path("sale")).json()
    );

    let mut stats = wait_for_clicks(&node, "sale", 1);
    let path = format!("{}/analytics?to=2000-01-01", make_link_path("sale"));
    stats["analytics"] = node.api_client().get(&path).json();
    assert_eq!(stats, cli.run_json("stats sale --to 2000-01-01"));
    let text = cli.run_text("stats --tag spring --step hour --tz Asia/Kolkata");
    for expected_text in [
        ":00:00+05:30  1",
        "\nREFERRER  CLICKS",
        "100.0%",
        "/go/sale  1",
    ] {
        assert!(text.contains(expected_text), "{expected_text} in {text}");
    }
    assert!(cli.run_text("stats sale").contains("Clicks      1\n"));
    for line in ["stats", "stats --tag spring"] {
        let totals = cli.run_json(line);
        assert_eq!(
            (&totals["links"], &totals["clicks"]),
            (&json!(1), &json!(1))
        );
    }

    cli.run_text("edit https://s.example.com/go/sale --url https://example.com/new");
    wait_for_response(&node, 302, Some("https://example.com/new"));
    assert_eq!(cli.run_text("delete sale"), "Deleted 1 link.\n");
    wait_for_response(&node, 410, None);
}

fn wait_for_response(node: &Node, status: u16, location: Option<&str>) {
    wait_until("the node applies the change", || {
        let response = node.get("/sale");
        (response.status, response.location()) == (status, location)
    });
}

#[test]
fn expired_url_is_set_shown_and_cleared() {
    let data_dir = TempDir::new().unwrap();
    let cli = CliRunner {
        data_dir: data_dir.path().into(),
        database_url: None,
    };
    let (url, expired_url) = (make_target("offer"), make_target("ended"));
    cli.run_text(&format!(
        "shorten {url} --alias a --expired-url {expired_url}"
    ));
    assert!(cli.run_text("show a").contains(&expired_url));
    assert!(cli.run_json("edit a --clear expired-url")["expiredUrl"].is_null());
}
