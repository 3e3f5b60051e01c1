//! The plain exports of 0.1.0 can be imported, and current exports contain all their fields.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{assert_json_includes, configure_node, read_fixture};
use crate::support::Node;

const FORMATS: [&str; 2] = ["jsonl", "csv"];

#[test]
fn imports_plain_exports() {
    for format in FORMATS {
        let base_url_flags = ["--base-url", "https://s.example.net"];
        let node = configure_node().args(base_url_flags).start();
        let export = read_fixture(&format!("export.{format}"));
        let response =
            (node.api_client()).send_request("POST", "/api/v1/import", Some(export.as_bytes()));
        assert_eq!(response.unwrap().expect_status(200).json()["rejected"], 0);
        assert_exports_match(&node);
    }
}

/// Asserts that `node` exports the same links as 0.1.0, in each format and in any order.
pub fn assert_exports_match(node: &Node) {
    for format in FORMATS {
        let fixture_name = format!("export.{format}");
        let response = node
            .api_client()
            .get(&format!("/api/v1/export?format={format}"));
        let actual = parse_export(&response.expect_status(200).text(), format);
        let expected = parse_export(&read_fixture(&fixture_name), format);
        assert_json_includes(&actual, &expected, &fixture_name);
    }
}

/// Returns an array with an object for each link, sorted by code and domain.
fn parse_export(text: &str, format: &str) -> Value {
    let mut rows: Vec<Value> = if format == "csv" {
        csv::Reader::from_reader(text.as_bytes())
            .deserialize::<BTreeMap<String, String>>()
            .map(|row| json!(row.unwrap()))
            .collect()
    } else {
        let parse_line = |line| serde_json::from_str(line).unwrap();
        text.lines().map(parse_line).collect()
    };
    rows.sort_by_key(|row| (row["code"].to_string(), row["domain"].to_string()));
    rows.into()
}
