//! Flags and environment variables of `serve`, and its one-line startup errors.

use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::support::helpers::*;
use crate::support::{
    API_KEY, HttpClient, Node, Postgres, Process, Redis, ReservedPort, build_carom_command,
    run_command,
};

/// Asserts that `serve` fails with a one-line error message, and returns that line.
#[track_caller]
fn get_startup_error(configure: impl FnOnce(&mut Command) -> &mut Command) -> String {
    let (working_directory, mut command) = (TempDir::new().unwrap(), build_carom_command());
    command.arg("serve").current_dir(working_directory.path());
    command.env("CAROM_LISTEN", "127.0.0.1:0");
    command.env("CAROM_API_KEY", API_KEY);
    let log_path = working_directory.path().join("log");
    command.stderr(std::fs::File::create(&log_path).unwrap());
    assert!(
        !Process::spawn(configure(&mut command))
            .wait_for_exit()
            .success()
    );
    let text = std::fs::read_to_string(log_path).unwrap();
    let is_one_line = text.starts_with("carom: ") && text.lines().count() == 1;
    assert!(is_one_line, "{text}");
    text
}

#[test]
fn invalid_setting_is_named_in_one_line_error() {
    for flags in [
        "--listen nowhere",
        "--workers 0",
        "--cache-size lots",
        "--cache-ttl 0s",
        "--rate-refill NaN",
        "--base-url example.com",
        "--trusted-proxy 10.0.0.0/99",
        "--allow-scheme JavaScript",
        "--api-key short",
        "--database mysql://127.0.0.1/carom",
        "--redis redis://127.0.0.1",
        "--proxy-protocol",
        "--no-such-flag",
    ] {
        let line = get_startup_error(|serve| serve.args(flags.split(' ')));
        assert!(line.contains(flags.split(' ').next().unwrap()), "{line}");
    }
    let line = get_startup_error(|serve| serve.env("CAROM_CACHE_SIZE", "lots"));
    assert!(line.contains("--cache-size"), "{line}");
}

#[test]
fn every_flag_has_environment_variable() {
    let help = run_command(build_carom_command().args(["serve", "--help"]));
    let flags = help
        .lines()
        .filter_map(|line| line.trim().strip_prefix("--"));
    let names = Vec::from_iter(flags.map(|flag| flag.split([' ', '[']).next().unwrap()));
    assert!(names.contains(&"data-dir"), "{help}");
    for name in names {
        let variable = format!("CAROM_{}", name.to_uppercase().replace('-', "_"));
        assert!(help.contains(&variable), "--{name} has no {variable}");
    }
}

#[test]
fn flags_override_environment_variables() {
    let (data_directory, port) = (TempDir::new().unwrap(), ReservedPort::reserve());
    let mut command = build_carom_command();
    command.args(["serve", "--base-url", "https://flag.example.com/s"]);
    command.env("CAROM_BASE_URL", "https://variable.example.com");
    command.env("CAROM_LISTEN", port.address().to_string());
    command.env("CAROM_DATA_DIR", data_directory.path());
    command.envs([("CAROM_PUBLIC", "1"), ("CAROM_LOG_LEVEL", "error")]);
    command.envs(
        ["CAROM_REDIS", "CAROM_WORKERS", "CAROM_TRUSTED_PROXY"].map(|variable| (variable, "")),
    );
    let mut node = Process::spawn(command.stdout(std::process::Stdio::null()));
    let client = HttpClient::new(port.address());
    node.wait_until("the node responds", || {
        client.send_request("GET", "/", None).is_ok()
    });
    assert!(create_short_url(&client).starts_with("https://flag.example.com/s/"));
    assert!(data_directory.path().join("carom.db").exists());
}

fn create_short_url(client: &HttpClient) -> String {
    let link = client
        .post(URLS_PATH, &json!({ "url": make_target("x") }))
        .json();
    link["shortUrl"].as_str().unwrap().into()
}

#[test]
fn second_instance_on_same_port_fails_to_start() {
    let node = Node::start();
    let address = node.address().to_string();
    let line = get_startup_error(|serve| serve.args(["--listen", &address]));
    assert!(line.contains(&address) && line.contains("in use"), "{line}");
    node.get("/healthz").expect_status(200);
}

#[test]
fn wildcard_listener_requires_base_url_on_first_start() {
    let wildcard_flags = ["--listen", "0.0.0.0:0"];
    assert!(get_startup_error(|serve| serve.args(wildcard_flags)).contains("--base-url"));

    let flags = ["--base-url", "https://s.example.com"];
    let mut first_node = Node::builder().args(flags).start();
    first_node.stop();
    let data_flags = ["--data-dir", first_node.data_dir().to_str().unwrap()];
    let node = Node::builder()
        .args(wildcard_flags)
        .args(data_flags)
        .start();
    let client = HttpClient::new(([127, 0, 0, 1], node.address().port()).into());
    let client = client
        .with_api_key(API_KEY)
        .with_header("Host", "example.org");
    assert!(create_short_url(&client).starts_with("https://s.example.com/"));
}

#[test]
fn valid_and_invalid_passwords_are_never_logged() {
    // Unoptimized SCRAM on a loaded machine can exceed the connect timeout.
    let cleartext_builder = Postgres::builder().hba_rule("host all all all password");
    let postgres = cleartext_builder.password("hushRight").start();
    let redis = Redis::builder().password("hushRight").start();
    let (database_url, redis_url) = (postgres.url(), redis.url());
    let corrupt_password = |url: &str| url.replace("Right", "Wrong");
    let corrupt_port = |url: &str| url.replace("127.0.0.1:", "127.0.0.1:x");
    for (database_url, redis_url) in [
        (&corrupt_password(&database_url), &redis_url),
        (&database_url, &corrupt_password(&redis_url)),
        (&corrupt_port(&database_url), &redis_url),
        (&database_url, &corrupt_port(&redis_url)),
    ] {
        let line = get_startup_error(|serve| {
            serve.args(["--database", database_url, "--redis", redis_url])
        });
        assert!(!line.contains("hush"), "{line}");
    }
    let line = get_startup_error(|serve| serve.arg(&database_url));
    assert!(
        line.contains("postgres://") && !line.contains("hush"),
        "{line}"
    );
    let mut help = build_carom_command();
    help.envs(["CAROM_DATABASE", "CAROM_REDIS", "CAROM_API_KEY"].map(|name| (name, "hush")));
    assert!(!run_command(help.args(["serve", "--help"])).contains("hush"));

    let flags = ["--database", &database_url, "--redis", &redis_url];
    let builder = Node::builder().args(flags).args(["--log-level", "debug"]);
    let mut node = builder.start();
    assert_redirects_to(
        &node,
        &node.create_link(&make_target("x")),
        &make_target("x"),
    );
    node.stop();
    for line in node.log_lines() {
        let is_clean = !line.raw.contains("hush") && !line.raw.contains(API_KEY);
        assert!(is_clean, "{}", line.raw);
    }
}
