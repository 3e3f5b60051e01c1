//! A Postgres server with support for fault injection, standbys and backups.
//!
//! The superuser is `carom` and the database is `postgres`. `fsync` is off: tests kill only
//! processes, so their writes survive in the page cache.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use postgres::types::FromSqlOwned;
use postgres::{Client, Config, NoTls};
use tempfile::TempDir;

use super::{
    Certificates, FaultProxy, Node, Process, ReservedPort, Sandbox, find_program, run_command,
    wait_until,
};

const DEFAULT_SETTINGS: &[&str] = &[
    "listen_addresses=127.0.0.1",
    "fsync=off",
    "shared_buffers=16MB",
    "dynamic_shared_memory_type=mmap",
    "wal_retrieve_retry_interval=100ms",
    "wal_keep_size=64MB",
];

/// An initialized data directory to copy, cached between runs because `initdb` takes seconds.
static TEMPLATE_DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let cache_directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let version = run_command(Command::new(find_postgres_tool("initdb")).arg("--version"));
    let template = cache_directory.join(version.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
    if !template.exists() {
        let sandbox = Sandbox::default();
        let options = "-D data -U carom -A trust -E UTF8 --no-locale --no-sync --wal-segsize=1";
        run_command(
            sandbox
                .build_command(find_postgres_tool("initdb"))
                .args(options.split(' ')),
        );
        let staging = TempDir::new_in(cache_directory).unwrap();
        let mut copy_command = Command::new("cp");
        run_command(
            copy_command
                .arg("-R")
                .arg(sandbox.path("data"))
                .arg(staging.path()),
        );
        let rename_result = fs::rename(staging.path().join("data"), &template);
        // The rename fails if a concurrent run created the template first.
        assert!(template.exists(), "{rename_result:?}");
    }
    template
});

fn find_postgres_tool(name: &str) -> PathBuf {
    find_program(name, "postgresql")
}

#[derive(Default)]
pub struct PostgresBuilder {
    sandbox: Sandbox,
    password: Option<String>,
    hba_rule: Option<String>,
    settings: Vec<String>,
}

impl PostgresBuilder {
    /// Requires `password`, with SCRAM, on TCP connections.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.into());
        self
    }

    /// Enables TLS with the certificate `name`.
    pub fn tls(self, certificates: &Certificates, name: &str) -> Self {
        self.sandbox
            .copy_path(&certificates.certificate_path("ca"), "ca");
        self.sandbox
            .copy_path(&certificates.certificate_path(name), "crt");
        self.sandbox.copy_path(&certificates.key_path(name), "key");
        self.setting("ssl=on")
            .setting("ssl_ca_file=../ca")
            .setting("ssl_cert_file=../crt")
            .setting("ssl_key_file=../key")
    }

    /// The line of `pg_hba.conf` for TCP connections.
    pub fn hba_rule(mut self, line: &str) -> Self {
        self.hba_rule = Some(line.into());
        self
    }

    /// Adds a server setting in the form `name=value`.
    pub fn setting(mut self, setting: &str) -> Self {
        self.settings.push(setting.into());
        self
    }

    pub fn start(self) -> Postgres {
        let server = self.start_from(&TEMPLATE_DIRECTORY);
        if let Some(password) = &server.builder.password {
            server.execute(&format!("ALTER ROLE carom PASSWORD $p${password}$p$"));
        }
        server
    }

    fn start_from(self, data_directory: &Path) -> Postgres {
        let auth_method = self.password.as_ref().map_or("trust", |_| "scram-sha-256");
        let default_rule = format!("host all all all {auth_method}");
        let hba_rule = self.hba_rule.as_ref().unwrap_or(&default_rule);
        let harness_rules =
            "local all all trust\nlocal replication all trust\nhost replication all all trust";
        self.sandbox
            .write_file("hba", &format!("{harness_rules}\n{hba_rule}\n"));
        self.sandbox.copy_path(data_directory, "data");
        let port = ReservedPort::reserve();
        Postgres {
            process: self.spawn_server(&port),
            replication_proxy: None,
            builder: self,
            port,
        }
    }

    fn spawn_server(&self, port: &ReservedPort) -> Process {
        let mut command = self.sandbox.build_command(find_postgres_tool("postgres"));
        command.args(["-D", "data", "-p", &port.number().to_string()]);
        command.arg("-k").arg(self.sandbox.root());
        command.arg(format!("--hba_file={}", self.sandbox.path("hba").display()));
        let extra_settings = self.settings.iter().map(String::as_str);
        for setting in DEFAULT_SETTINGS.iter().copied().chain(extra_settings) {
            command.args(["-c", setting]);
        }
        let mut process = self.sandbox.spawn(&mut command);
        process.wait_until("Postgres accepts connections", || {
            self.connect(port).is_ok()
        });
        process
    }

    fn connect(&self, port: &ReservedPort) -> Result<Client, postgres::Error> {
        let mut config = Config::new();
        config.host_path(self.sandbox.root()).port(port.number());
        config.user("carom").dbname("postgres").connect(NoTls)
    }
}

pub struct Postgres {
    process: Process,
    /// On a standby, the proxy for its connection to the primary.
    replication_proxy: Option<FaultProxy>,
    builder: PostgresBuilder,
    port: ReservedPort,
}

/// A physical backup.
pub struct Backup(Sandbox);

impl Postgres {
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> PostgresBuilder {
        PostgresBuilder::default()
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    pub fn socket_directory(&self) -> &Path {
        self.builder.sandbox.root()
    }

    pub fn password(&self) -> Option<&str> {
        self.builder.password.as_deref()
    }

    /// Returns the connection URL, with the password and without parameters.
    pub fn url(&self) -> String {
        self.url_via(&[self.address()])
    }

    /// Returns a URL with the same credentials for `addresses`: a proxy, or a primary and its
    /// standby.
    pub fn url_via(&self, addresses: &[SocketAddr]) -> String {
        let hosts: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        let password = self.password().map_or_else(String::new, |password| {
            format!(":{}", utf8_percent_encode(password, NON_ALPHANUMERIC))
        });
        format!("postgres://carom{password}@{}/postgres", hosts.join(","))
    }

    /// Connects as the superuser over the Unix socket, regardless of the `pg_hba.conf` rule for
    /// TCP.
    pub fn connect_as_superuser(&self) -> Client {
        self.builder.connect(&self.port).unwrap()
    }

    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.connect_as_superuser().batch_execute(sql).unwrap();
    }

    /// Returns the single value that `sql` selects.
    #[track_caller]
    pub fn query_value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.connect_as_superuser()
            .query_one(sql, &[])
            .unwrap()
            .get(0)
    }

    /// Waits until `node` has applied the whole change log. A node evicts a link again when it
    /// reads its own change from the log.
    #[track_caller]
    pub fn wait_for_change_log_sync(&self, node: &Node) {
        let log_position: i64 = self.query_value("SELECT position FROM carom.history");
        wait_until("the node has read the change log", || {
            node.get_metric("carom_change_log_position") >= log_position as f64
        });
    }

    /// `kill -9` for all its processes.
    pub fn kill(&mut self) {
        self.process.kill();
        // SIGKILL leaks a System V shared memory segment, and their number is limited system-wide.
        let pid_file = self.builder.sandbox.path("data/postmaster.pid");
        if let Ok(text) = fs::read_to_string(&pid_file) {
            if let Some(segment_id) = text
                .lines()
                .nth(6)
                .and_then(|line| line.split(' ').next_back())
            {
                let _ = Command::new("ipcrm").args(["-m", segment_id]).output();
            }
            fs::remove_file(pid_file).unwrap();
        }
    }

    /// Kills the server if it is running, then starts it with the same port and data.
    pub fn restart(&mut self) {
        self.kill();
        self.process = self.builder.spawn_server(&self.port);
    }

    pub fn suspend(&mut self) {
        self.process.suspend();
    }

    pub fn resume(&mut self) {
        self.process.resume();
    }

    /// Returns a logical backup made by `pg_dump`.
    pub fn create_dump(&self) -> String {
        run_command(self.build_client_command("pg_dump").arg("postgres"))
    }

    /// Replaces the database's contents with the output of [`create_dump`](Self::create_dump),
    /// while the server runs.
    pub fn restore_dump(&self, dump: &str) {
        let reset_sql = "DROP SCHEMA IF EXISTS public, carom CASCADE; CREATE SCHEMA public;";
        let script = format!("{reset_sql}\n{dump}");
        self.builder.sandbox.write_file("dump", &script);
        let options = "-X -1 -v ON_ERROR_STOP=1 -f dump postgres";
        run_command(self.build_client_command("psql").args(options.split(' ')));
    }

    pub fn create_backup(&self) -> Backup {
        let backup = Backup(Sandbox::default());
        let mut command = self.build_client_command("pg_basebackup");
        command.args(["--checkpoint=fast", "--no-sync", "--no-manifest", "-D"]);
        run_command(command.arg(backup.0.path("data")));
        backup
    }

    /// Kills the server and starts it from `backup`, on the same port and the same timeline.
    pub fn restore_backup(&mut self, backup: &Backup) {
        self.kill();
        fs::remove_dir_all(self.builder.sandbox.path("data")).unwrap();
        self.builder
            .sandbox
            .copy_path(&backup.0.path("data"), "data");
        self.restart();
    }

    /// Starts a streaming standby of this server.
    pub fn start_standby(&self) -> Self {
        let proxy = FaultProxy::start(self.address());
        let backup = self.create_backup();
        backup.0.write_file("data/standby.signal", "");
        let port = proxy.address().port();
        let conninfo_setting = format!("primary_conninfo=host=127.0.0.1 port={port} user=carom");
        let mut builder = Self::builder().setting(&conninfo_setting);
        builder.password.clone_from(&self.builder.password);
        let mut standby = builder.start_from(&backup.0.path("data"));
        standby.replication_proxy = Some(proxy);
        standby
    }

    /// Waits until this standby has replayed all that `primary` has committed.
    pub fn wait_for_replay(&self, primary: &Self) {
        let position: String = primary.query_value("SELECT pg_current_wal_lsn()::text");
        let replay_query = format!("SELECT pg_last_wal_replay_lsn() >= '{position}'");
        wait_until("the standby catches up", || self.query_value(&replay_query));
    }

    /// Returns the proxy between this standby and its primary. Disconnecting it makes the standby
    /// lag.
    pub fn replication_proxy(&self) -> &FaultProxy {
        self.replication_proxy.as_ref().expect("not a standby")
    }

    pub fn promote(&self) {
        assert!(self.query_value::<bool>("SELECT pg_promote()"));
    }

    fn build_client_command(&self, name: &str) -> Command {
        let mut command = self.builder.sandbox.build_command(find_postgres_tool(name));
        command.args(["-U", "carom", "-p", &self.port.number().to_string()]);
        command.arg("-h").arg(self.socket_directory());
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.kill();
    }
}
