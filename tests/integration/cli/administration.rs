//! Commands for keys, plans, owners and domains, and for listing links and rendering QR codes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use super::CliRunner;
use crate::support::helpers::*;
use crate::support::{Backend, Node, open_pty, run_command, wait_until};

on_both_backends!(commands_administer_running_node);

fn commands_administer_running_node(backend: &Backend) {
    let node = backend.start_node();
    let cli = CliRunner::new(backend, node.data_dir());
    assert_list_filtering_and_pagination(&cli, &node);
    assert_key_creation_and_revocation(&cli, &node);
    assert_plans_limit_owners(&cli);
    assert_codes_are_scoped_to_domain(&cli, &node);
    assert_qr_code_output(&cli, &node);
    for resource in ["keys", "plans", "owners", "domains"] {
        let api_response = node.api_client().get(&format!("/api/v1/{resource}")).json();
        assert_eq!(cli.run_json(&format!("{resource} list")), api_response);
    }
}

fn assert_list_filtering_and_pagination(cli: &CliRunner, node: &Node) {
    let build_link = |index| json!({ "url": make_target(index), "alias": format!("n{index}"), "tags": [format!("t{}", index % 2)] });
    create_batch(node, (0..5).map(build_link));
    assert_eq!(
        cli.run_json("list"),
        node.api_client().get(URLS_PATH).json()
    );
    let get_codes =
        |page: &Value| Vec::from_iter(page["urls"].as_array().unwrap().iter().map(get_code));
    let first_page = cli.run_json("list --tag t0 --limit 2");
    assert_eq!(get_codes(&first_page), ["n4", "n2"]);
    let cursor = first_page["nextCursor"].as_str().unwrap();
    assert_eq!(
        get_codes(&cli.run_json(&format!("list --tag t0 --cursor {cursor}"))),
        ["n0"]
    );
    assert_eq!(
        cli.run_text("list --all --limit 2 --json").lines().count(),
        3
    );
    assert_eq!(
        get_codes(&cli.run_json("list COM/3 --prefix n --host example.com --state active")),
        ["n3"]
    );
    for filter in [
        "--prefix m",
        "--host example.org",
        "--state disabled",
        "--owner ada",
    ] {
        assert!(
            get_codes(&cli.run_json(&format!("list {filter}"))).is_empty(),
            "{filter}"
        );
    }
    cli.assert_fails("list --limit 0", 2, "--limit");

    // Each of these characters is two columns wide.
    cli.run_text("shorten https://example.com/wide --alias 한글한글 --title \x1b[2J");
    let table = cli.run_text("list --limit 2");
    let lines = Vec::from_iter(table.lines());
    for (line, expected_prefix) in
        lines
            .iter()
            .zip(["CODE      CLICKS", "한글한글  0 ", "n4        0 "])
    {
        assert!(line.starts_with(expected_prefix), "{table}");
    }
    assert!(lines[1].ends_with(r"\u{1b}[2J"), "{table}");
}

fn assert_key_creation_and_revocation(cli: &CliRunner, node: &Node) {
    // `CAROM_ROLE` is the variable for `serve --role` and must not affect this command.
    let key = run_command(
        cli.build_command("keys create --owner ada --name laptop")
            .env("CAROM_ROLE", "all"),
    );
    let client = node.anonymous_client().with_api_key(key.trim());
    wait_until("the key works", || client.get(URLS_PATH).status == 200);
    assert_eq!(
        cli.run_json(&format!("show {}", client.create_link(&make_target("ada"))))["owner"],
        "ada"
    );
    let table = cli.run_text("keys list");
    let row = Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace());
    assert!(
        matches!(row[..], [_, "ada", "write", _, "laptop"]) && !table.contains(key.trim()),
        "{table}"
    );
    cli.run_text(&format!("keys revoke {}", row[0]));
    wait_until("the key is rejected", || {
        client.get(URLS_PATH).status == 401
    });
    cli.assert_fails(&format!("keys revoke {}", row[0]), 3, "no such key");

    let last_admin_key = cli.run_json("keys create --role admin");
    cli.assert_fails(
        &format!("keys revoke {}", last_admin_key["id"].as_str().unwrap()),
        4,
        "last admin key",
    );
    cli.run_text(&format!(
        "keys revoke {} --force",
        last_admin_key["id"].as_str().unwrap()
    ));
}

fn assert_plans_limit_owners(cli: &CliRunner) {
    cli.assert_fails("owners set ada --plan free", 2, "--plan");
    cli.run_text("plans set free --max-links 1 --creates-per-minute 60");
    cli.run_text("owners set ada --plan free");
    let table = cli.run_text("owners show ada");
    assert!(
        table
            .lines()
            .nth(1)
            .unwrap()
            .split_whitespace()
            .eq(["ada", "free", "1", "1", "60", "active"]),
        "{table}"
    );
    cli.assert_fails(
        "shorten https://example.com/more --owner ada",
        4,
        "plan allows",
    );
    cli.assert_fails("plans remove free", 4, "ada");
    cli.run_text("owners set ada --plan=");
    cli.run_text("plans remove free");
    cli.run_text("shorten https://example.com/more --owner ada");
}

fn assert_codes_are_scoped_to_domain(cli: &CliRunner, node: &Node) {
    cli.run_text("domains add go.example.org --root-url https://example.com/home");
    cli.assert_fails("domains add go.example.org", 4, "already");
    let short_url =
        cli.run_text("shorten https://example.com/go --alias n0 --domain go.example.org");
    let client = node.public_client().with_header("Host", "go.example.org");
    wait_until("the domain is served", || {
        client.get("/n0").location() == Some(&make_target("go"))
    });
    assert_eq!(client.get("/").location(), Some(&*make_target("home")));
    assert_eq!(cli.run_json("show n0")["url"], make_target(0));
    assert_eq!(
        cli.run_json(&format!("show {}", short_url.trim()))["url"],
        make_target("go")
    );
    assert!(
        cli.run_text("list --domain go.example.org")
            .contains(short_url.trim())
    );

    let edited_domain = cli.run_json(
        "domains edit go.example.org --root-url= --not-found-url https://example.com/404",
    );
    assert_eq!(
        (&edited_domain["rootUrl"], &edited_domain["notFoundUrl"]),
        (&json!(null), &json!(make_target(404)))
    );
    cli.assert_fails("domains remove go.example.org", 4, "has links");
    cli.run_text("edit n0 --domain go.example.org --move-to= --alias moved");
    cli.run_text("domains remove go.example.org");
    assert_eq!(cli.run_json("show moved")["url"], make_target("go"));
}

fn assert_qr_code_output(cli: &CliRunner, node: &Node) {
    let fetch_image = |query| {
        node.api_client()
            .get(&format!("{URLS_PATH}/n0/qr?{query}"))
            .expect_status(200)
            .body
    };
    assert_eq!(cli.run_text("qr n0").as_bytes(), fetch_image("format=svg"));
    let file = node.data_dir().join("n0.PNG");
    run_command(cli.build_command("qr n0 --size 100 --output").arg(&file));
    assert_eq!(fs::read(file).unwrap(), fetch_image("format=png&size=100"));
    cli.assert_fails("qr n0 --output n0.gif", 2, "--format");

    let text = cli.run_text("qr n0 --format text");
    let cells = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.chars())));
    let side_pixels = 4 * cells[0].len();
    let is_dark = |x: usize, y: usize| ['█', ['▀', '▄'][y / 4 % 2]].contains(&cells[y / 8][x / 4]);
    let mut prepared_image =
        rqrr::PreparedImage::prepare_from_bitmap(side_pixels, side_pixels, is_dark);
    let (_, decoded) = prepared_image.detect_grids()[0].decode().unwrap();
    assert_eq!(cli.run_json("show n0")["shortUrl"], decoded);

    let (pty_slave, pty_master): (_, File) = open_pty();
    let mut child = cli
        .build_command("qr n0")
        .stdout(pty_slave)
        .spawn()
        .unwrap();
    let terminal_lines = BufReader::new(pty_master).lines().take(cells.len());
    assert!(
        terminal_lines
            .zip(text.lines())
            .all(|(terminal_line, line)| terminal_line.unwrap().contains(line))
    );
    assert!(child.wait().unwrap().success());
}
