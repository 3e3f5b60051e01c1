//! Runs `carom serve` as a child process. The test fails if the node logs an unexpected error.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{env, mem};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{HttpClient, HttpResponse, Process, Signal, wait_for_value};

/// The admin key of every node.
pub const API_KEY: &str = "carom-test-admin-key-0123456789abcdef";

const CURRENT_PROGRAM: &str = env!("CARGO_BIN_EXE_carom");

/// Returns a command for the binary, with all `CAROM_*` environment variables removed.
pub fn build_carom_command() -> Command {
    build_command_for(CURRENT_PROGRAM.as_ref())
}

fn build_command_for(program: &OsStr) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.to_string_lossy().starts_with("CAROM_") {
            command.env_remove(name);
        }
    }
    command
}

#[derive(Debug, Clone)]
pub struct LogLine {
    /// `ERROR` also for a non-JSON line, such as a panic message.
    pub level: String,
    pub message: String,
    pub fields: Value,
    pub raw: String,
}

impl LogLine {
    fn parse(raw: String) -> Self {
        let fields: Value = serde_json::from_str(&raw).unwrap_or_default();
        Self {
            level: fields["level"].as_str().unwrap_or("ERROR").into(),
            message: fields["message"].as_str().unwrap_or(&raw).into(),
            fields,
            raw,
        }
    }
}

pub struct NodeBuilder {
    program: OsString,
    data_dir: TempDir,
    arguments: Vec<String>,
    env_vars: Vec<(String, OsString)>,
    expected_errors: Vec<String>,
    should_wait_until_ready: bool,
}

impl NodeBuilder {
    /// Adds flags for `serve`. `--listen`, `--data-dir` and `--api-key` override the defaults.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Runs another build of carom, until [`Node::upgrade`].
    pub fn program(mut self, path: &OsStr) -> Self {
        self.program = path.into();
        self
    }

    pub fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env_vars.push((name.into(), value.into()));
        self
    }

    /// Allows logged errors that contain `text`.
    pub fn expect_error(mut self, text: &str) -> Self {
        self.expected_errors.push(text.into());
        self
    }

    /// Makes `start` and `restart` return once the node listens, without waiting for `/readyz`.
    pub fn skip_ready_wait(mut self) -> Self {
        self.should_wait_until_ready = false;
        self
    }

    pub fn start(self) -> Node {
        Node {
            instance: NodeInstance::start(&self),
            previous_log: Vec::new(),
            builder: self,
        }
    }

    /// Spawns a node that must fail to start, waits for it to exit and returns its log.
    pub fn expect_start_failure(self) -> Vec<LogLine> {
        let mut node_process = NodeProcess::spawn(&self);
        assert!(
            !node_process.wait_for_exit().success(),
            "the node exited with 0"
        );
        node_process.log_lines()
    }

    fn build_command(&self) -> Command {
        let mut command = build_command_for(&self.program);
        command.args(["serve", "--log-format", "json"]);
        let default_flags = [
            ("--listen", "127.0.0.1:0"),
            ("--data-dir", self.data_dir.path().to_str().unwrap()),
            ("--api-key", API_KEY),
        ];
        for (flag, value) in default_flags {
            if !self.arguments.iter().any(|argument| argument == flag) {
                command.args([flag, value]);
            }
        }
        command.args(&self.arguments).envs(self.env_vars.clone());
        command
    }
}

/// One process, and the thread that collects its log.
struct NodeProcess {
    process: Process,
    log: Arc<Mutex<Vec<LogLine>>>,
    log_reader: Option<JoinHandle<()>>,
}

impl NodeProcess {
    fn spawn(builder: &NodeBuilder) -> Self {
        let mut command = builder.build_command();
        let mut process = Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::piped()));
        let stderr = BufReader::new(process.child.stderr.take().unwrap());
        let log = Arc::new(Mutex::new(Vec::new()));
        let lines = Arc::clone(&log);
        let log_reader = Some(thread::spawn(move || {
            for line in stderr.lines().map_while(Result::ok) {
                lines.lock().push(LogLine::parse(line));
            }
        }));
        Self {
            process,
            log,
            log_reader,
        }
    }

    fn log_lines(&self) -> Vec<LogLine> {
        self.log.lock().clone()
    }

    /// Waits for the process to exit and the log reader to finish.
    fn wait_for_exit(&mut self) -> ExitStatus {
        let status = self.process.wait_for_exit();
        if let Some(log_reader) = self.log_reader.take() {
            log_reader.join().unwrap();
        }
        status
    }

    fn kill(&mut self) {
        self.process.kill();
        self.wait_for_exit();
    }
}

impl Drop for NodeProcess {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- log of node {}", self.process.id());
            self.log_lines()
                .iter()
                .for_each(|line| eprintln!("{}", line.raw));
        }
    }
}

/// A node process that is listening, with its addresses and clients.
struct NodeInstance {
    node_process: NodeProcess,
    address: SocketAddr,
    admin_address: SocketAddr,
    public_client: HttpClient,
    anonymous_client: HttpClient,
}

impl NodeInstance {
    fn start(builder: &NodeBuilder) -> Self {
        let mut node_process = NodeProcess::spawn(builder);
        let log = Arc::clone(&node_process.log);
        let find_listening_line = || {
            log.lock()
                .iter()
                .find(|line| line.message == "listening")
                .cloned()
        };
        node_process
            .process
            .wait_until("the node listens", || find_listening_line().is_some());
        let fields = find_listening_line().unwrap().fields;
        let parse_address_field =
            |name: &str| fields[name].as_str().map(|text| text.parse().unwrap());
        let address = parse_address_field("address").unwrap();
        let admin_address = parse_address_field("adminAddress").unwrap_or(address);
        let mut instance = Self {
            node_process,
            address,
            admin_address,
            public_client: HttpClient::for_node(address),
            anonymous_client: HttpClient::for_node(admin_address),
        };
        if builder.should_wait_until_ready {
            instance.wait_until_ready();
        }
        instance
    }

    fn wait_until_ready(&mut self) {
        let is_ready = || self.anonymous_client.get("/readyz").status == 200;
        self.node_process
            .process
            .wait_until("the node is ready", is_ready);
    }
}

pub struct Node {
    instance: NodeInstance,
    previous_log: Vec<LogLine>,
    builder: NodeBuilder,
}

impl Node {
    /// Starts a node on SQLite and waits until it is ready.
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> NodeBuilder {
        NodeBuilder {
            program: CURRENT_PROGRAM.into(),
            data_dir: TempDir::with_prefix("carom-").unwrap(),
            arguments: Vec::new(),
            env_vars: Vec::new(),
            expected_errors: Vec::new(),
            should_wait_until_ready: true,
        }
    }

    /// Restarts the node with the current build.
    pub fn upgrade(&mut self) {
        self.builder.program = CURRENT_PROGRAM.into();
        self.restart();
    }

    pub fn address(&self) -> SocketAddr {
        self.instance.address
    }

    /// The API address: `--admin-listen` if set, otherwise the public address.
    pub fn admin_address(&self) -> SocketAddr {
        self.instance.admin_address
    }

    pub fn data_dir(&self) -> &Path {
        self.builder.data_dir.path()
    }

    /// Returns the process, for its id and for sending signals.
    pub fn process(&mut self) -> &mut Process {
        &mut self.instance.node_process.process
    }

    /// Returns an unauthenticated client for the public address.
    pub fn public_client(&self) -> HttpClient {
        self.instance.public_client.clone()
    }

    /// Returns an unauthenticated client for the API address.
    pub fn anonymous_client(&self) -> HttpClient {
        self.instance.anonymous_client.clone()
    }

    /// Returns a client for the API address, authenticated with the admin key.
    pub fn api_client(&self) -> HttpClient {
        self.instance.anonymous_client.with_api_key(API_KEY)
    }

    /// Sends an unauthenticated `GET` to the public address.
    #[track_caller]
    pub fn get(&self, path: &str) -> HttpResponse {
        self.instance.public_client.get(path)
    }

    /// Creates a plain link to `url` and returns its code.
    #[track_caller]
    pub fn create_link(&self, url: &str) -> String {
        self.api_client().create_link(url)
    }

    /// The sum of the series called `name`, or the one series if `name` includes its labels.
    #[track_caller]
    pub fn get_metric(&self, name: &str) -> f64 {
        let metrics_text = self.api_client().get("/metrics").expect_status(200).text();
        let values = metrics_text.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let labels = series.strip_prefix(name)?;
            (labels.is_empty() || labels.starts_with('{')).then(|| value.parse::<f64>().unwrap())
        });
        let sum = values.reduce(|total, value| total + value);
        sum.unwrap_or_else(|| panic!("no metric {name} in:\n{metrics_text}"))
    }

    /// Returns all log lines, across restarts.
    pub fn log_lines(&self) -> Vec<LogLine> {
        [
            self.previous_log.clone(),
            self.instance.node_process.log_lines(),
        ]
        .concat()
    }

    /// Waits for a line that contains `text`, logged since the last start.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> LogLine {
        wait_for_value(&format!("the node logs {text:?}"), || {
            let mut lines = self.instance.node_process.log_lines().into_iter();
            lines.find(|line| line.raw.contains(text))
        })
    }

    pub fn wait_until_ready(&mut self) {
        self.instance.wait_until_ready();
    }

    /// Waits for the process to exit.
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        self.instance.node_process.wait_for_exit()
    }

    /// Sends SIGTERM and asserts that the exit status is 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.process().send_signal(Signal::TERM);
        let status = self.wait_for_exit();
        assert!(status.success(), "the node exited with {status}");
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.instance.node_process.kill();
    }

    /// Stops the node if it is running, then starts it with the same flags and data. The port
    /// changes unless `--listen` names a [`ReservedPort`](super::ReservedPort).
    pub fn restart(&mut self) {
        if self.process().is_running() {
            self.stop();
        }
        self.wait_for_exit();
        let previous_instance =
            mem::replace(&mut self.instance, NodeInstance::start(&self.builder));
        self.previous_log
            .extend(previous_instance.node_process.log_lines());
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        let expected_errors = &self.builder.expected_errors;
        let errors: Vec<_> = (self.log_lines().into_iter())
            .filter(|line| {
                line.level == "ERROR"
                    && !expected_errors
                        .iter()
                        .any(|pattern| line.raw.contains(pattern))
            })
            .map(|line| line.raw)
            .collect();
        assert!(
            errors.is_empty() || thread::panicking(),
            "the node logged unexpected errors:\n{}",
            errors.join("\n")
        );
    }
}

/// Creates an API key for `owner` with `role`, and returns a client that sends it.
#[track_caller]
pub fn create_client(node: &Node, owner: &str, role: &str) -> HttpClient {
    let key_request = json!({ "owner": owner, "role": role });
    let response = node.api_client().post("/api/v1/keys", &key_request);
    let issued_key = response.expect_status(201).json();
    node.anonymous_client()
        .with_api_key(issued_key["key"].as_str().unwrap())
}
