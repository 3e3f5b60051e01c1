//! A Redis or Valkey server. Persistence is disabled, except for snapshots that a test requests.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use redis::{Client, Connection, FromRedisValue, RedisResult};

use super::{Certificates, Process, ReservedPort, Sandbox, find_program};

#[derive(Default)]
pub struct RedisBuilder {
    sandbox: Sandbox,
    is_valkey: bool,
    uses_tls: bool,
    password: Option<String>,
    arguments: Vec<String>,
}

impl RedisBuilder {
    pub fn valkey(mut self) -> Self {
        self.is_valkey = true;
        self
    }

    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.into());
        self.setting("requirepass", password)
    }

    /// Accepts only TLS on the TCP port, with the certificate `server`.
    pub fn tls(mut self, certificates: &Certificates) -> Self {
        self.uses_tls = true;
        self.sandbox
            .copy_path(&certificates.certificate_path("ca"), "ca");
        self.sandbox
            .copy_path(&certificates.certificate_path("server"), "crt");
        self.sandbox
            .copy_path(&certificates.key_path("server"), "key");
        self.setting("tls-ca-cert-file", "ca")
            .setting("tls-cert-file", "crt")
            .setting("tls-key-file", "key")
            .setting("tls-auth-clients", "no")
    }

    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.arguments.extend([format!("--{name}"), value.into()]);
        self
    }

    pub fn start(self) -> Redis {
        let port = ReservedPort::reserve();
        Redis {
            process: self.spawn_server(&port),
            builder: self,
            port,
        }
    }

    fn spawn_server(&self, port: &ReservedPort) -> Process {
        let name = ["redis-server", "valkey-server"][usize::from(self.is_valkey)];
        // Run as the current user: Valkey may be installed under a home directory that other users
        // cannot access.
        let mut command = Command::new(find_program(name, name));
        command.current_dir(self.sandbox.root());
        command.args(["--bind", "127.0.0.1", "--save", ""]);
        command.args(["--unixsocket", "socket", "--port", "0"]);
        command.arg(if self.uses_tls {
            "--tls-port"
        } else {
            "--port"
        });
        command.arg(port.number().to_string()).args(&self.arguments);
        let mut process = self.sandbox.spawn(&mut command);
        process.wait_until("Redis accepts commands", || {
            let connection = self.connect();
            connection
                .is_ok_and(|mut connection| redis::cmd("DBSIZE").exec(&mut connection).is_ok())
        });
        process
    }

    fn connect(&self) -> RedisResult<Connection> {
        let url = format!("redis+unix://{}", self.sandbox.path("socket").display());
        let mut connection = Client::open(url)?.get_connection()?;
        if let Some(password) = &self.password {
            redis::cmd("AUTH").arg(password).exec(&mut connection)?;
        }
        Ok(connection)
    }
}

pub struct Redis {
    process: Process,
    builder: RedisBuilder,
    port: ReservedPort,
}

impl Redis {
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> RedisBuilder {
        RedisBuilder::default()
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Returns the URL, with the password. For TLS the host is `localhost`, the name in the
    /// certificate.
    pub fn url(&self) -> String {
        let credentials = self
            .builder
            .password
            .as_ref()
            .map_or_else(String::new, |password| {
                format!(":{}@", utf8_percent_encode(password, NON_ALPHANUMERIC))
            });
        if self.builder.uses_tls {
            format!("rediss://{credentials}localhost:{}", self.port.number())
        } else {
            format!("redis://{credentials}{}", self.address())
        }
    }

    pub fn open_connection(&self) -> Connection {
        self.builder.connect().unwrap()
    }

    /// Runs `command`, whose arguments are separated by spaces.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &str) -> T {
        let arguments: Vec<_> = command.split(' ').collect();
        let response = redis::Cmd::new()
            .arg(arguments)
            .query(&mut self.open_connection());
        response.unwrap()
    }

    #[track_caller]
    pub fn execute(&self, command: &str) {
        self.query(command)
    }

    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills the server if it is running, then starts it empty on the same port.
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

    /// Returns the number of cache records, which excludes heartbeat and rate limit keys.
    pub fn count_records(&self) -> usize {
        self.query::<Vec<String>>("KEYS *:link:*").len()
    }

    pub fn flush_all(&self) {
        self.execute("FLUSHALL");
    }

    /// Sets `maxmemory` to `bytes`, above which Redis rejects writes. Zero removes the limit.
    pub fn set_maxmemory(&self, bytes: u64) {
        self.execute(&format!("CONFIG SET maxmemory {bytes}"));
    }

    pub fn create_snapshot(&self) -> Vec<u8> {
        self.execute("SAVE");
        let file = self.builder.sandbox.path("dump.rdb");
        let snapshot = fs::read(&file).unwrap();
        fs::remove_file(file).unwrap();
        snapshot
    }

    /// Restarts the server with the output of [`create_snapshot`](Self::create_snapshot).
    pub fn restore_snapshot(&mut self, snapshot: &[u8]) {
        let file = self.builder.sandbox.path("dump.rdb");
        fs::write(&file, snapshot).unwrap();
        self.restart();
        fs::remove_file(file).unwrap();
    }
}
