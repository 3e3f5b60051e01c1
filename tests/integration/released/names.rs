//! Every public name of 0.1.0 still exists. New names and changed descriptions are allowed.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

use super::{get_fixture_path, read_fixture};
use crate::support::{
    API_KEY, HttpClient, Node, Process, ReservedPort, build_carom_command, run_command,
};

type Names = BTreeSet<String>;

#[test]
fn keeps_openapi_names() {
    assert_snapshot_included("openapi", &list_openapi_names(&Node::start().api_client()));
}

#[test]
fn keeps_metric_names() {
    assert_snapshot_included("metrics", &list_metric_names(&Node::start().api_client()));
}

#[test]
fn keeps_command_names() {
    assert_snapshot_included("commands", &list_command_names(&build_carom_command, &[]));
    // The only flag alias, which `--help` does not list.
    run_command(build_carom_command().args(["delete", "--tagged", "spring", "--help"]));
}

#[test]
#[ignore = "run by tests/fixtures/0.1.0/generate"]
fn write_snapshots() {
    let binary = env::var_os("CAROM_TEST_RELEASED_BINARY");
    let binary = binary.expect("CAROM_TEST_RELEASED_BINARY must be the path of carom 0.1.0");
    let build_command = || Command::new(&binary);
    let (port, data_directory) = (ReservedPort::reserve(), TempDir::new().unwrap());
    let mut command = build_command();
    command.args(["serve", "--listen", &port.address().to_string()]);
    command.args(["--api-key", API_KEY, "--data-dir"]);
    let mut process = Process::spawn(command.arg(data_directory.path()).stdout(Stdio::null()));
    let client = HttpClient::new(port.address()).with_api_key(API_KEY);
    process.wait_until("the node is ready", || {
        let response = client.send_request("GET", "/readyz", None);
        response.is_ok_and(|response| response.status == 200)
    });
    fs::create_dir_all(get_fixture_path("names")).unwrap();
    for (snapshot_name, names) in [
        ("openapi", list_openapi_names(&client)),
        ("metrics", list_metric_names(&client)),
        ("commands", list_command_names(&build_command, &[])),
    ] {
        let text: String = names.into_iter().map(|name| name + "\n").collect();
        let path = get_fixture_path(&format!("names/{snapshot_name}.txt"));
        fs::write(path, text).unwrap();
    }
}

fn assert_snapshot_included(snapshot_name: &str, actual: &Names) {
    let snapshot = read_fixture(&format!("names/{snapshot_name}.txt"));
    assert!(!snapshot.is_empty(), "names/{snapshot_name}.txt is empty");
    let missing = Vec::from_iter(snapshot.lines().filter(|name| !actual.contains(*name)));
    assert!(missing.is_empty(), "names of 0.1.0 missing: {missing:#?}");
}

fn list_openapi_names(client: &HttpClient) -> Names {
    let document = client.get("/api/v1/openapi.json").expect_status(200).json();
    let mut names = Names::new();
    for (path, operations) in iterate_fields(&document["paths"]) {
        for (method, operation) in iterate_fields(operations) {
            collect_openapi_names(operation, &format!("path {path} {method}"), &mut names);
        }
    }
    for (section, components) in iterate_fields(&document["components"]) {
        for (name, component) in iterate_fields(components) {
            collect_openapi_names(component, &format!("{section} {name}"), &mut names);
        }
    }
    names
}

fn iterate_fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Inserts `prefix`, and each name below `value` with that prefix.
fn collect_openapi_names(value: &Value, prefix: &str, names: &mut Names) {
    names.insert(prefix.to_owned());
    for (keyword, child) in iterate_fields(value) {
        let elements = child.as_array().into_iter().flatten();
        match keyword.as_str() {
            "operationId" | "$ref" => _ = names.insert(format!("{prefix} {keyword} {child}")),
            "enum" => names.extend(elements.map(|element| format!("{prefix} enum {element}"))),
            "parameters" => {
                for parameter in elements {
                    let [location, name] = ["in", "name"].map(|key| parameter[key].as_str());
                    let prefix = format!("{prefix} {} {}", location.unwrap(), name.unwrap());
                    collect_openapi_names(parameter, &prefix, names);
                }
            }
            "properties" | "responses" | "content" | "headers" => {
                for (name, field) in iterate_fields(child) {
                    collect_openapi_names(field, &format!("{prefix} {keyword} {name}"), names);
                }
            }
            "allOf" | "anyOf" | "oneOf" => {
                elements.for_each(|schema| collect_openapi_names(schema, prefix, names));
            }
            "schema" | "items" | "requestBody" => collect_openapi_names(child, prefix, names),
            _ => {}
        }
    }
}

/// Lists each metric with its type, and each series with its labels and their values.
fn list_metric_names(client: &HttpClient) -> Names {
    let code = client.create_link("https://example.com/");
    client.get(&format!("/{code}")).expect_status(302);
    let mut names = Names::new();
    for line in client.get("/metrics").expect_status(200).text().lines() {
        if let Some(name_and_type) = line.strip_prefix("# TYPE ") {
            names.insert(name_and_type.replace(' ', " type "));
        } else if !line.starts_with('#') {
            let (series, _) = line.rsplit_once(' ').unwrap();
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            names.insert(name.to_owned());
            for label in labels.trim_end_matches('}').split_terminator(',') {
                // Bucket bounds are not names.
                let label = if label.starts_with("le=") {
                    "le"
                } else {
                    label
                };
                names.insert(format!("{name} label {label}"));
            }
        }
    }
    names
}

/// Lists the names in the help of the command at `path`, and of its subcommands.
fn list_command_names(build_command: &dyn Fn() -> Command, path: &[&str]) -> Names {
    // At this width, `-h` prints each argument on one line.
    let mut command = build_command();
    let help = run_command(
        command
            .env_clear()
            .env("COLUMNS", "9999")
            .args(path)
            .arg("-h"),
    );
    let prefix = [&["carom"], path].concat().join(" ");
    let mut names = Names::from([prefix.clone()]);
    let mut section = "";
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        let Some(entry) = line.strip_prefix("  ").map(str::trim) else {
            section = line;
            continue;
        };
        let (usage, description) = entry.split_once("  ").unwrap_or((entry, ""));
        if section == "Commands:" && usage != "help" {
            let subcommand_path = [path, &[usage]].concat();
            names.extend(list_command_names(build_command, &subcommand_path));
        } else if usage.starts_with(['-', '<', '[']) {
            let argument_names = parse_argument_names(usage, description).into_iter();
            names.extend(argument_names.map(|name| format!("{prefix} {name}")));
        }
    }
    names
}

/// Parses a help entry such as `-o, --output <FILE>` and `Text [env: CAROM_X=] [default: y]`.
fn parse_argument_names(usage: &str, description: &str) -> Vec<String> {
    let (short_flag, usage) = usage.split_once(", ").unwrap_or(("", usage));
    let mut words = usage.split([' ', '[', ']', '<', '>']);
    let name = words.find(|word| !word.is_empty()).unwrap();
    let mut names = vec![name.to_owned()];
    if !short_flag.is_empty() {
        names.push(format!("{name} short {short_flag}"));
    }
    for annotation in description.split('[').skip(1) {
        let annotation = annotation.split(']').next().unwrap();
        match annotation.split_once(": ") {
            Some(("env", variable)) => {
                names.push(format!("{name} env {}", variable.trim_end_matches('=')));
            }
            // A default of several words is a description.
            Some(("default", value)) if !value.contains(' ') => {
                names.push(format!("{name} default {value}"));
            }
            Some(("possible values", values)) => {
                let values = values.split(", ");
                names.extend(values.map(|value| format!("{name} value {value}")));
            }
            _ => {}
        }
    }
    names
}
