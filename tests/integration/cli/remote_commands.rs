//! The link commands, `import` and `export` through a node's API, compared with the database.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::assert_command_fails;
use crate::support::{API_KEY, Node, ReservedPort, build_carom_command, run_command, wait_until};

/// The path makes a short URL's path differ from its code.
const BASE_URL: &str = "https://s.example.com/go";
const LINKS_CSV: &str = "code,url,createdAt,clicks,tags,maxClicks,spentClicks,color
sale,https://example.com/sale,2020-01-02T00:00:00Z,7,spring,5,2,red
a/b,https://example.com/nested,2020-01-03T00:00:00Z,3,spring,,,
other,https://example.com/other,2020-01-04T00:00:00Z,0,,,,
invalid,ftp://example.com/,2020-01-05T00:00:00Z,0,,,,
";

/// A node, and a working directory for commands.
struct Installation {
    node: Node,
    working_directory: TempDir,
}

impl Installation {
    fn start() -> Self {
        let working_directory = TempDir::new().unwrap();
        fs::write(working_directory.path().join("links.csv"), LINKS_CSV).unwrap();
        let node = Node::builder().args(["--base-url", BASE_URL]).start();
        Self {
            node,
            working_directory,
        }
    }

    fn format_server_url(&self) -> String {
        format!("http://{}", self.node.address())
    }

    fn build_command(&self, command_line: &str) -> Command {
        let mut command = build_carom_command();
        command
            .current_dir(&self.working_directory)
            .args(command_line.split(' '));
        command
    }

    fn build_database_command(&self, command_line: &str) -> Command {
        let mut command = self.build_command(command_line);
        command.arg("--data-dir").arg(self.node.data_dir());
        command
    }

    fn build_server_command(&self, command_line: &str) -> Command {
        let mut command = self.build_command(command_line);
        command.args(["--server", &self.format_server_url(), "--api-key", API_KEY]);
        command
    }
}

/// Replaces each timestamp of the last minute, such as a link's `updatedAt`.
fn mask_current_times(text: &str) -> String {
    let pattern = regex_automata::meta::Regex::new("[0-9-]{10}T[0-9:.]+Z").unwrap();
    let recent_times = (pattern.find_iter(text).map(|found| &text[found.range()])).filter(|time| {
        let age = jiff::Timestamp::now().duration_since(time.parse().unwrap());
        (0..60).contains(&age.as_secs())
    });
    recent_times.fold(text.into(), |text: String, time| text.replace(time, "NOW"))
}

/// Returns the exit code, stdout, and stderr without the line that starts with `backend_label`.
fn capture_output(mut command: Command, backend_label: &str) -> (i32, String, String) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let (backend_line, stderr) = stderr.split_once('\n').unwrap();
    assert!(backend_line.starts_with(backend_label), "{backend_line}");
    let stdout = mask_current_times(&output.stdout.escape_ascii().to_string());
    (output.status.code().unwrap(), stdout, stderr.to_owned())
}

/// Runs `command_line` on the database of `local` and through the API of `remote`.
#[track_caller]
fn assert_same_output(
    local: &Installation,
    remote: &Installation,
    command_line: &str,
    exit_code: i32,
) {
    let expected = capture_output(local.build_database_command(command_line), "database: ");
    let actual = capture_output(remote.build_server_command(command_line), "server: ");
    assert_eq!(actual, expected, "{command_line}");
    assert_eq!(actual.0, exit_code, "{command_line}: {}", actual.2);
}

#[test]
fn reads_have_same_output_on_database_and_server() {
    let installation = Installation::start();
    installation
        .build_database_command("import links.csv")
        .output()
        .unwrap();
    let api = installation.node.api_client();
    api.post("/api/v1/domains", &json!({ "host": "b.example.org" }))
        .expect_status(201);
    api.create_link_with(
        &json!({ "url": "https://example.com/b", "alias": "sale", "domain": "b.example.org" }),
    );
    wait_until("the imported clicks are in the tag's analytics", || {
        api.get("/api/v1/analytics?tag=spring").json()["clicks"] == 10
    });
    for (command_line, exit_code) in [
        ("show sale", 0),
        ("show a/b --json", 0),
        ("show sale --domain b.example.org", 0),
        ("show https://b.example.org/sale", 0),
        ("show https://s.example.com/go/a/b", 0),
        ("show https://s.example.com/sale", 3),
        ("show https://s.example.com:8/go/sale", 3),
        ("show https://unknown.example.com/go/sale", 3),
        ("show sale --domain unknown.example.com", 3),
        ("show missing", 3),
        ("show ..", 3),
        ("list", 0),
        ("list --limit 1", 0),
        ("list --limit 2 --all --json", 0),
        (
            "list nested --tag spring --prefix a --host example.com --owner admin --state active",
            0,
        ),
        ("list --state disabled", 0),
        ("list --domain b.example.org", 0),
        ("list --limit 1001", 2),
        ("stats", 0),
        ("stats --tag spring --json", 0),
        ("stats sale --json", 0),
        (
            "stats sale --from 2020-01-01 --to 2020-01-01 --step hour --tz Europe/Paris",
            0,
        ),
        ("stats sale --tz Nowhere", 2),
        ("qr sale", 0),
        ("qr sale --format png --size 64", 0),
        ("qr sale --format text", 0),
        ("qr sale --size 1", 2),
        ("export", 0),
        ("export --format csv --tag spring", 0),
        ("export --owner nobody", 0),
    ] {
        assert_same_output(&installation, &installation, command_line, exit_code);
    }
    let details = run_command(&mut installation.build_server_command("show sale"));
    assert!(details.contains("5 (2 spent)"), "{details}");
}

#[test]
fn writes_have_same_effect_on_database_and_server() {
    let (local, remote) = (Installation::start(), Installation::start());
    for (command_line, exit_code) in [
        ("import links.csv --dry-run", 6),
        (
            "import links.csv --output output.csv --rejects rejects.csv",
            6,
        ),
        ("import links.csv --format csv --json", 6),
        ("import links.csv --overwrite --output -", 6),
        ("import links.csv --domain unknown.example.com", 2),
        (
            "edit sale --title Sale --forward-query --status 301 --expires-at 2090-01-01T00:00:00Z",
            0,
        ),
        (
            r#"edit sale --password secret --rules [{"languages":["de"],"url":"https://example.com/de"}]"#,
            0,
        ),
        (
            "edit https://s.example.com/go/sale --clear expiry,password,title --json",
            0,
        ),
        ("edit sale --alias other", 4),
        ("edit sale --max-clicks 0", 2),
        ("edit --tagged spring --disabled", 0),
        ("delete other", 0),
        ("delete other", 3),
        ("export", 0),
        ("delete --tag spring --json", 0),
        ("list", 0),
        ("shorten https://example.com/new --alias new --ttl 7d", 0),
        ("shorten https://example.com/second --alias new", 4),
        ("shorten ftp://example.com/", 2),
    ] {
        assert_same_output(&local, &remote, command_line, exit_code);
    }
    for name in ["output.csv", "rejects.csv"] {
        let [expected, actual] = [&local, &remote].map(|installation| {
            fs::read_to_string(installation.working_directory.path().join(name)).unwrap()
        });
        assert!(actual.contains("ftp://"), "{actual}");
        assert_eq!(actual, expected);
    }
    let shorten_url = |flags| {
        run_command(
            &mut remote.build_server_command(&format!("shorten https://example.com/plain{flags}")),
        )
    };
    let short_url = shorten_url("");
    assert_eq!(shorten_url(""), short_url);
    assert_ne!(shorten_url(" --no-dedupe"), short_url);
}

#[test]
fn server_rejects_input_that_needs_database() {
    let installation = Installation::start();
    let directory = installation.working_directory.path();
    let dump = run_command(&mut installation.build_database_command("export --all"));
    fs::write(directory.join("dump.jsonl"), dump).unwrap();
    fs::write(
        directory.join("large.txt"),
        "https://example.com/\n".repeat(400_000),
    )
    .unwrap();
    for (command_line, expected_error) in [
        ("export --all", "--all needs direct access"),
        ("import dump.jsonl", "export --all needs direct access"),
        ("import large.txt", "8 MiB: split it"),
        (
            "shorten https://example.com --owner ann",
            "--owner needs direct access",
        ),
        (
            "shorten https://example.com --blocklist links.csv",
            "--blocklist needs direct access",
        ),
        ("list --data-dir data", "--data-dir needs direct access"),
    ] {
        assert_command_fails(
            &mut installation.build_server_command(command_line),
            2,
            expected_error,
        );
    }
    let mut without_server = installation.build_database_command("list --api-key key");
    assert_command_fails(&mut without_server, 2, "--api-key needs --server");
    let page = installation.node.api_client().get("/api/v1/urls").json();
    assert_eq!(page["urls"], json!([]));
}

#[test]
fn server_variable_never_overrides_database() {
    let installation = Installation::start();
    installation.node.create_link("https://example.com/server");
    let server_url = installation.format_server_url();
    let run_with_variables = |command_line: &str, data_dir: &str| {
        let variables = [
            ("CAROM_SERVER", &*server_url),
            ("CAROM_API_KEY", API_KEY),
            ("CAROM_DATA_DIR", data_dir),
        ];
        run_command(installation.build_command(command_line).envs(variables))
    };
    let list_target = |flags: &str, data_dir| {
        let page = run_with_variables(&format!("list --json{flags}"), data_dir);
        serde_json::from_str::<Value>(&page).unwrap()["urls"][0]["url"].clone()
    };
    run_with_variables("shorten https://example.com/local --data-dir data", "");
    assert_eq!(list_target("", ""), "https://example.com/server");
    assert_eq!(
        list_target(" --data-dir data", ""),
        "https://example.com/local"
    );
    assert_eq!(list_target("", "data"), "https://example.com/local");
    let server_flag = format!(" --server {server_url}");
    assert_eq!(
        list_target(&server_flag, "data"),
        "https://example.com/server"
    );

    let directory = installation.working_directory.path();
    fs::rename(directory.join("data"), directory.join("carom-data")).unwrap();
    assert_eq!(list_target("", ""), "https://example.com/local");
}

#[test]
fn unreachable_server_exits_with_5() {
    let port = ReservedPort::reserve();
    let mut command = build_carom_command();
    command.args([
        "export",
        "--api-key",
        API_KEY,
        "--server",
        &format!("http://{}", port.address()),
    ]);
    assert_command_fails(&mut command, 5, "cannot get a response");
}

#[test]
fn domain_files_are_managed_through_server() {
    let installation = Installation::start();
    run_command(&mut installation.build_database_command("domains add go.example.org"));
    let path = "go.example.org /.well-known/a/links.json";
    run_command(
        &mut installation.build_server_command(&format!("domains files put {path} links.csv")),
    );
    let client = installation
        .node
        .public_client()
        .with_header("Host", "go.example.org");
    let response = client.get("/.well-known/a/links.json").expect_status(200);
    assert_eq!(response.header("content-type"), Some("application/json"));
    assert_eq!(response.text(), LINKS_CSV);
    assert_same_output(
        &installation,
        &installation,
        "domains files list go.example.org",
        0,
    );
    let remove_command = format!("domains files remove {path}");
    run_command(&mut installation.build_server_command(&remove_command));
    assert_same_output(&installation, &installation, &remove_command, 3);
}
