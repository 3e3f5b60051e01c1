//! Each file of `tests/fixtures/redirect_lists`, applied unchanged and requested through a node.

use std::fs;
use std::path::Path;

use url::Url;

use super::requests::{put_map, send_get};
use crate::support::helpers::{read_until_closed, send_raw_request};
use crate::support::{Node, build_carom_command};

const HOST: &str = "www.example.org";
const FIXTURE_DIRECTORY: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/redirect_lists");

/// Applies the fixture `file_name`, and asserts its diagnostics, given as severity and line. Asserts
/// that a node and `carom redirects check` both agree with `{file_name}.expected.csv`.
#[track_caller]
fn assert_fixture_is_served(file_name: &str, expected_diagnostics: &[(&str, u64)]) -> Node {
    let list_path = Path::new(FIXTURE_DIRECTORY).join(file_name);
    let expected_path = list_path.with_added_extension("expected.csv");
    let node = Node::start();
    let list = fs::read_to_string(&list_path).unwrap();
    let report = put_map(&node, HOST, "skipInvalid=true", &list);
    let mut diagnostics = Vec::from_iter(report["diagnostics"].as_array().unwrap().iter().map(
        |item| {
            (
                item["severity"].as_str().unwrap(),
                item["line"].as_u64().unwrap(),
            )
        },
    ));
    diagnostics.dedup();
    assert_eq!(
        diagnostics, expected_diagnostics,
        "{}",
        report["diagnostics"]
    );

    let base_url = Url::parse(&format!("https://{HOST}")).unwrap();
    let mut row_count = 0;
    for row in csv::Reader::from_path(&expected_path).unwrap().records() {
        let row = row.unwrap();
        let url = base_url.join(&row[0]).unwrap();
        let request_target = &url[url::Position::BeforePath..];
        assert_eq!(
            send_get(node.address(), url.host_str().unwrap(), request_target),
            (row[1].parse().unwrap(), row[2].to_owned()),
            "{url}"
        );
        row_count += 1;
    }

    let mut command = build_carom_command();
    command
        .args(["redirects", "check", "--domain", HOST])
        .arg(list_path);
    let output = command.arg("--expect").arg(expected_path).output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(
        stdout.contains(&format!("{row_count} of {row_count} responses")),
        "{stdout}"
    );
    let has_errors = diagnostics.iter().any(|(severity, _)| *severity == "error");
    assert_eq!(output.status.success(), !has_errors, "{stdout}");
    node
}

#[test]
fn netlify_list_is_served_and_capture_cannot_change_host() {
    // Line 4 is unreachable, and the final rule redirects the targets of lines 1 and 9 again.
    let diagnostics = [
        ("error", 11),
        ("warning", 1),
        ("warning", 4),
        ("warning", 9),
    ];
    let node = assert_fixture_is_served("netlify.txt", &diagnostics);
    let base_url = Url::parse(&format!("https://{HOST}")).unwrap();
    for separator in [
        "/", "//", "%2F", "%2f%2f", "\\", "\\\\", "/\\", "%5C", "%09/",
    ] {
        let request = format!(
            "GET /v1/archive/{separator}other.example.com HTTP/1.1\r\nHost: {HOST}\r\n\
             Connection: close\r\n\r\n"
        );
        let response = read_until_closed(send_raw_request(&node, &request));
        let location = response
            .lines()
            .find_map(|line| line.strip_prefix("Location: "));
        let resolved_url = base_url.join(location.expect(&response)).unwrap();
        assert_eq!(resolved_url.host_str(), Some(HOST), "{response}");
    }
}

#[test]
fn spreadsheet_with_queries_and_special_characters_is_served() {
    assert_fixture_is_served("spreadsheet.csv", &[]);
}

#[test]
fn wordpress_export_is_served_without_disabled_rows() {
    assert_fixture_is_served("wordpress.csv", &[]);
}

#[test]
fn cloudflare_list_is_served_by_specificity_and_on_subdomains() {
    assert_fixture_is_served("cloudflare.csv", &[]);
}

#[test]
fn nginx_configuration_is_served_without_other_directives() {
    assert_fixture_is_served("nginx.conf", &[]);
}

#[test]
fn apache_configuration_is_served_without_conditional_rule() {
    assert_fixture_is_served("apache.conf", &[("error", 8)]);
}

#[test]
fn vercel_configuration_is_served() {
    assert_fixture_is_served("vercel.json", &[]);
}
