//! Column assignments, differences from stored links, reformatted dates, and the other options.

use std::fs;

use serde_json::json;

use super::api::post_import;
use super::samples::{LATIN1_CSV, UNKNOWN_HEADER_CSV};
use super::{Workspace, parse_json_lines};
use crate::support::helpers::assert_problem;
use crate::support::{API_KEY, MockServer, Node, build_carom_command, create_client};

#[test]
fn possible_code_column_stops_import_until_assigned() {
    let workspace = Workspace::new_sqlite();
    let path_csv = "url,Page\nhttps://example.org/a,\nhttps://example.org/b,/about\n";
    for (file, flags, expected_error) in [
        (
            UNKNOWN_HEADER_CSV,
            "",
            "none of the columns \"Page\", \"Handle\"",
        ),
        (path_csv, "", "line 3: the column \"Page\""),
        (
            path_csv,
            "--column page=code --column typo=title",
            "no column \"typo\"",
        ),
        (
            "url,Vanity name\nhttps://example.org/,a\n",
            "",
            "--column NAME=FIELD",
        ),
        (
            "{\"url\":\"https://example.org/\",\"shortId\":\"a\"}\n",
            "",
            "\"shortId\"",
        ),
        (
            "https://example.org/a,one\nhttps://example.org/b,two\n",
            "",
            "--format urls",
        ),
    ] {
        workspace
            .run_import(file, flags)
            .assert_aborted(expected_error);
    }
    workspace.assert_links(json!([]));
    (workspace.run_import(UNKNOWN_HEADER_CSV, "--column page=url --column Handle=code"))
        .assert_counts([1, 0, 0, 0]);
    let result = workspace
        .run_import(path_csv, "--column Page=ignore")
        .assert_counts([2, 0, 0, 0]);
    assert!(
        result.stderr.contains("not imported: \"Page\""),
        "{result:?}"
    );
    workspace
        .assert_links(json!([{ "code": "jobs", "url": "https://www.example.org/jobs" }, {}, {}]));

    let node = Node::start();
    let api = node.api_client();
    assert_problem(post_import(&api, "", UNKNOWN_HEADER_CSV), 400, None);
    assert_problem(
        post_import(&api, "columns=Page=link", UNKNOWN_HEADER_CSV),
        400,
        Some("columns"),
    );
    post_import(&api, "columns=Page=url,Handle=code", UNKNOWN_HEADER_CSV).expect_status(200);
    node.get("/jobs").expect_status(302);
}

#[test]
fn row_that_differs_in_any_field_is_not_existing() {
    let workspace = Workspace::new_sqlite();
    let run_import = |columns: &str, cells: &str, flags: &str| {
        workspace.run_import(
            format!("code,url,{columns}\na,https://example.org/,{cells}\n"),
            flags,
        )
    };
    run_import("tags,clicks,created", "x|y,5,2021-03-25T10:20:30.400Z", "")
        .assert_counts([1, 0, 0, 0]);
    run_import("tags,clicks,created", "y|x,4,3/25/2021 10:20", "").assert_counts([0, 1, 0, 0]);
    for (column, cell) in [
        ("title", "New"),
        ("tags", "x"),
        ("clicks", "6"),
        ("createdAt", "2021-03-26"),
        ("expiresAt", "2021-04-01"),
        ("forwardQuery", "true"),
        ("disabled", "true"),
        ("password", "hush"),
    ] {
        (run_import(column, cell, "").assert_counts([0, 0, 0, 1]))
            .assert_line_message(2, &format!("differs in {column}"));
    }
    run_import("title", "", "--tag z").assert_counts([0, 0, 0, 1]);
    run_import("clicks", "6", "--overwrite").assert_counts([0, 0, 1, 0]);
    run_import("title", "", "--tag z --overwrite").assert_counts([0, 0, 1, 0]);
    workspace.assert_links(json!([{ "tags": ["x", "y", "z"], "clicks": 6 }]));

    let codeless_file = "url\nhttps://example.org/b\n";
    workspace
        .run_import(codeless_file, "")
        .assert_counts([1, 0, 0, 0]);
    workspace
        .run_import(codeless_file, "--tag z")
        .assert_counts([0, 0, 0, 1]);
    workspace
        .run_import(codeless_file, "--tag z --overwrite")
        .assert_counts([0, 0, 1, 0]);
}

#[test]
fn reformatted_dates_do_not_duplicate_rows() {
    let workspace = Workspace::new_sqlite();
    let build_file = |created: &str, joined: &str| {
        format!("url,created,Joined\nhttps://example.org/,{created},{joined}\n")
    };
    (workspace.run_import(build_file("2021-03-04T10:20:30Z", "2020-01-02"), ""))
        .assert_counts([1, 0, 0, 0]);
    for (created, joined, flags) in [
        ("04.03.2021 10:20", "02.01.2020", ""),
        ("3/4/2021 10:20", "1/2/2020", "--dates mdy"),
        ("2021-03-04 10:20:30", "1/2/2020", ""),
        ("44259.4309028", "2-Jan-20", ""),
    ] {
        workspace
            .run_import(build_file(created, joined), flags)
            .assert_counts([0, 1, 0, 0]);
    }
    (workspace.run_import(build_file("2021-03-04T10:20:30Z", "2020-01-03"), ""))
        .assert_counts([1, 0, 0, 0]);
}

#[test]
fn rejects_keep_date_order_and_json_type() {
    let workspace = Workspace::new_sqlite();
    let csv = "code,url,created\na,https://example.org/,25/03/2021\nb,BAD,01/02/2021\n";
    let array = "[{\"code\":\"c\",\"url\":\"https://example.org/\",\"created\":\"03/25/2021\"},\n\
        {\"code\":\"d\",\n\"url\":\"BAD\",\"created\":\"01/02/2021\"}]";
    for file in [csv, array] {
        workspace
            .run_import(file, "--rejects rejects")
            .assert_counts([1, 0, 0, 1]);
        let rejects = fs::read_to_string(workspace.path("rejects")).unwrap();
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&rejects).is_ok(),
            file == array
        );
        (workspace.run_import(rejects.replace("BAD", "https://example.org/"), ""))
            .assert_counts([1, 0, 0, 0]);
    }
    workspace.assert_links(json!([{}, { "createdAt": "2021-02-01T00:00:00Z" }, {}, { "createdAt": "2021-01-02T00:00:00Z" }]));
}

#[test]
fn output_replaces_existing_short_url_column() {
    let workspace = Workspace::new_sqlite();
    let file =
        "title,Short URL,url\n\"a,\"\"b\",old.example.org/a,https://example.org/\nshort row\n";
    workspace
        .run_import(file, "--output out")
        .assert_counts([1, 0, 0, 1]);
    let expected = "title,Short URL,url\n\"a,\"\"b\",http://127.0.0.1:8080/a,https://example.org/\nshort row,,\n";
    assert_eq!(fs::read_to_string(workspace.path("out")).unwrap(), expected);
}

#[test]
fn import_through_server_keeps_files_on_failure_and_bytes_of_rejects() {
    let (node, workspace) = (Node::start(), Workspace::new_sqlite());
    let previous_content = "an earlier run's rows\n".repeat(9);
    fs::write(workspace.path("input"), LATIN1_CSV).unwrap();
    fs::write(workspace.path("rejects"), &previous_content).unwrap();
    for (key, exit_code, expected) in [
        ("wrong", 4, previous_content.as_bytes()),
        (API_KEY, 6, LATIN1_CSV),
    ] {
        let server = format!("http://{}", node.admin_address());
        let mut command = build_carom_command();
        command.args([
            "import",
            "input",
            "--rejects",
            "rejects",
            "--server",
            &server,
            "--api-key",
            key,
        ]);
        let output = command.current_dir(workspace.path("")).output().unwrap();
        assert_eq!(output.status.code(), Some(exit_code), "{output:?}");
        assert_eq!(fs::read(workspace.path("rejects")).unwrap(), expected);
    }
}

#[test]
fn check_targets_rejects_missing_target() {
    let (server, workspace) = (MockServer::start(), Workspace::new_sqlite());
    let file = format!(
        "code,url\na,{}\nb,{}\n",
        server.url("/page"),
        server.url("/missing")
    );
    let result = workspace.run_import(&file, "--check-targets --check-network 127.0.0.1");
    result
        .assert_counts([1, 0, 0, 1])
        .assert_line_message(3, "404");
    workspace.run_import(&file, "").assert_counts([1, 1, 0, 0]);
}

#[test]
fn export_is_filtered_by_domain() {
    let workspace = Workspace::new_sqlite();
    workspace.run_text("domains add go.example.org");
    let file = "code,url,domain\na,https://example.org/,\nb,https://example.org/,go.example.org\n";
    workspace.run_import(file, "").assert_counts([2, 0, 0, 0]);
    for (domain, code) in [("default", "a"), ("go.example.org", "b")] {
        let links = parse_json_lines(&workspace.run_text(&format!("export --domain {domain}")));
        assert_eq!(
            Vec::from_iter(links.iter().map(|link| &link["code"])),
            [code]
        );
    }
}

#[test]
fn code_that_would_hide_preview_needs_admin_key() {
    let node = Node::start();
    node.api_client()
        .create_link_with(&json!({ "url": "https://example.org/a", "alias": "a" }));
    let file = "code,url\na+,https://example.org/plus\nc++,https://example.org/cpp\n";
    let report = post_import(&create_client(&node, "eve", "write"), "", file).json();
    assert_eq!(
        json!([report["created"], report["remarks"][0]["line"]]),
        json!([1, 2])
    );
    node.get("/a+").expect_status(200);
    post_import(&node.api_client(), "", file).expect_status(200);
    assert_eq!(node.get("/a+").location(), Some("https://example.org/plus"));
}
