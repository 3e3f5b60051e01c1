//! The connection pool for one Redis server, and a pipeline's round trip under a deadline.
//!
//! A connection returns to the pool only after all its replies have been read.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, fs};

use parking_lot::Mutex;
use redis::io::tcp::TcpSettings;
use redis::{
    Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, ProtocolVersion, ServerErrorKind,
    TlsCertificates, Value,
};

use super::circuit_breaker::CircuitBreaker;
use super::{Error, RedisConfig};
use crate::runtime::{self, threads};

const MAX_IDLE_CONNECTIONS: usize = 16;

/// Firewalls silently drop idle connections, and using one would look like an outage.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);

/// The timeout for each step of connecting, which may outlast the call that started it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// After a failover the host name may resolve to the new primary, so a read-only connection is
/// replaced once it reaches this age.
const MAX_READ_ONLY_AGE: Duration = Duration::from_secs(5);

/// How far a socket's timeout may deviate from the deadline. Saves two system calls on most calls.
const TIMEOUT_SLACK: Duration = Duration::from_millis(25);

/// The deadline is checked between chunks of this size.
const WRITE_CHUNK_BYTES: usize = 64 * 1024;

pub(super) struct ConnectionPool {
    info: ConnectionInfo,
    ca_file: Option<PathBuf>,
    pub(super) breaker: CircuitBreaker,
    /// Most recently used last.
    idle_connections: Mutex<Vec<Connection>>,
}

impl ConnectionPool {
    pub(super) fn from_config(config: &RedisConfig) -> Result<Self, Error> {
        // The crate uses the process-wide crypto provider. An error means that one is already
        // installed.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let info = config.url.trim().into_connection_info().map_err(|_| {
            Error::invalid_settings(
                "a Redis URL reads redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], or rediss:// for \
                 TLS (in a password, write / as %2F, ? as %3F and # as %23)",
            )
        })?;
        let redis_settings = info.redis_settings().clone();
        let redis_settings = redis_settings.set_protocol(ProtocolVersion::RESP2);
        let info = info
            .set_redis_settings(redis_settings.set_skip_set_lib_name())
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        build_client(info.clone(), config.ca_file.as_deref())?;
        Ok(Self::new(info, config.ca_file.clone()))
    }

    fn new(info: ConnectionInfo, ca_file: Option<PathBuf>) -> Self {
        Self {
            info,
            ca_file,
            breaker: CircuitBreaker::default(),
            idle_connections: Mutex::default(),
        }
    }

    /// Creates a pool for another node of the same cluster. An empty `host` means this node's host.
    pub(super) fn for_cluster_node(&self, host: &str, port: u16) -> Result<Self, Error> {
        let mut address = self.info.addr().clone();
        let (ConnectionAddr::Tcp(address_host, address_port)
        | ConnectionAddr::TcpTls {
            host: address_host,
            port: address_port,
            ..
        }) = &mut address
        else {
            return Err(Error::invalid_settings("a cluster needs a TCP address"));
        };
        if !host.is_empty() {
            host.clone_into(address_host);
        }
        *address_port = port;
        Ok(Self::new(
            self.info.clone().set_addr(address),
            self.ca_file.clone(),
        ))
    }

    pub(super) fn address(&self) -> &ConnectionAddr {
        self.info.addr()
    }

    /// Sends `command_count` encoded commands without reading their replies, so that several
    /// servers can process commands concurrently.
    pub(super) fn send_commands<'a>(
        self: &'a Arc<Self>,
        bytes: &'a [u8],
        command_count: usize,
        deadline: Instant,
    ) -> Result<PendingReplies<'a>, Error> {
        let request = PipelineRequest {
            server: self,
            bytes,
            command_count,
            deadline,
        };
        match self.take_idle() {
            Some(connection) => request
                .send_commands(connection, true)
                .or_else(|error| request.retry_on_new_connection(error)),
            None => request.send_commands(self.open_connection(deadline)?, false),
        }
    }

    /// Runs one command and returns its reply. An error reply becomes `Err`.
    pub(super) fn execute_command(
        self: &Arc<Self>,
        args: &[&str],
        deadline: Instant,
    ) -> Result<Value, Error> {
        let bytes = redis::Cmd::new().arg(args).get_packed_command();
        let reply = self
            .send_commands(&bytes, 1, deadline)?
            .read_replies()?
            .swap_remove(0);
        Error::check_reply(&reply).map(|()| reply)
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle_connections = self.idle_connections.lock();
        idle_connections.retain(|connection| connection.used_at.elapsed() < MAX_IDLE_TIME);
        idle_connections.pop()
    }

    fn put_idle(&self, mut connection: Connection) {
        connection.used_at = Instant::now();
        let mut idle_connections = self.idle_connections.lock();
        if idle_connections.len() < MAX_IDLE_CONNECTIONS {
            idle_connections.push(connection);
        }
    }

    /// Connects on another thread, since DNS resolution has no timeout. A connection that completes
    /// after `deadline` joins the pool, so a high-latency server with a slow handshake is still
    /// usable.
    fn open_connection(self: &Arc<Self>, deadline: Instant) -> Result<Connection, Error> {
        let (sender, receiver) = mpsc::sync_channel(0);
        let server = Arc::clone(self);
        let connect = move || {
            if let Err(mpsc::SendError(Ok(connection))) = sender.send(Connection::open(&server)) {
                server.put_idle(connection);
            }
        };
        runtime::try_spawn(threads::REDIS_CONNECTOR, connect)?;
        let result = receiver.recv_timeout(time_until(deadline)?);
        match result.map_err(|_| Error::timeout())? {
            Err(error) if error.is_interrupted() => self.open_connection(deadline),
            result => result,
        }
    }
}

/// Called for each connection, so that a renewed `ca_file` needs no restart.
fn build_client(info: ConnectionInfo, ca_file: Option<&Path>) -> Result<Client, Error> {
    let client = match ca_file {
        None => Client::open(info),
        Some(file) => {
            let roots = fs::read(file).map_err(|error| {
                Error::invalid_settings(format!("cannot read the Redis CA file {file:?}: {error}"))
            })?;
            let certificates = TlsCertificates {
                client_tls: None,
                root_cert: Some(roots),
            };
            Client::build_with_tls(info, certificates)
        }
    };
    client.map_err(|error| Error::invalid_settings(format!("invalid Redis settings: {error}")))
}

impl fmt::Display for ConnectionPool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = match self.address() {
            ConnectionAddr::TcpTls { .. } => "rediss",
            ConnectionAddr::Unix(_) => "redis+unix",
            _ => "redis",
        };
        write!(f, "{scheme}://{}", self.address())
    }
}

#[derive(Clone, Copy)]
struct PipelineRequest<'a> {
    server: &'a Arc<ConnectionPool>,
    bytes: &'a [u8],
    command_count: usize,
    deadline: Instant,
}

impl<'a> PipelineRequest<'a> {
    fn send_commands(
        self,
        mut connection: Connection,
        is_pooled: bool,
    ) -> Result<PendingReplies<'a>, Error> {
        for chunk in self.bytes.chunks(WRITE_CHUNK_BYTES) {
            connection
                .with_deadline(self.deadline)?
                .send_packed_command(chunk)?;
        }
        Ok(PendingReplies {
            request: self,
            connection,
            is_pooled,
        })
    }

    /// Called when a pooled connection fails. Discards the other idle connections, since the server
    /// may have restarted or closed them, and retries once on a new connection unless `error` is a
    /// timeout.
    fn retry_on_new_connection(self, error: Error) -> Result<PendingReplies<'a>, Error> {
        self.server.idle_connections.lock().clear();
        if error.is_timeout() {
            return Err(error);
        }
        self.send_commands(self.server.open_connection(self.deadline)?, false)
    }
}

/// Commands that were sent and whose replies are unread.
pub(super) struct PendingReplies<'a> {
    request: PipelineRequest<'a>,
    connection: Connection,
    is_pooled: bool,
}

impl PendingReplies<'_> {
    pub(super) fn with_deadline(mut self, deadline: Instant) -> Self {
        self.request.deadline = deadline;
        self
    }

    /// Returns one reply per command. Server errors are included as values.
    pub(super) fn read_replies(mut self) -> Result<Vec<Value>, Error> {
        let request = self.request;
        match self
            .connection
            .receive_replies(request.command_count, request.deadline)
        {
            Ok(replies) => {
                let is_recent = self.connection.opened_at.elapsed() < MAX_READ_ONLY_AGE;
                if is_recent || !replies.first().is_some_and(is_read_only_error) {
                    request.server.put_idle(self.connection);
                }
                Ok(replies)
            }
            Err(error) if self.is_pooled || error.is_interrupted() => {
                request.retry_on_new_connection(error)?.read_replies()
            }
            Err(error) => Err(error),
        }
    }
}

fn is_read_only_error(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.kind() == Some(ServerErrorKind::ReadOnly))
}

struct Connection {
    inner: redis::Connection,
    /// The socket's current read and write timeout.
    timeout: Duration,
    opened_at: Instant,
    used_at: Instant,
}

impl Connection {
    fn open(server: &ConnectionPool) -> Result<Self, Error> {
        let client = build_client(server.info.clone(), server.ca_file.as_deref())?;
        let mut connection = Self {
            inner: client.get_connection_with_timeout(CONNECT_TIMEOUT)?,
            timeout: Duration::MAX,
            opened_at: Instant::now(),
            used_at: Instant::now(),
        };
        // Without a password nothing has been sent yet, so PING forces the TLS handshake.
        let inner = connection.with_deadline(Instant::now() + CONNECT_TIMEOUT)?;
        match redis::cmd("PING").exec(inner).map_err(Error::from) {
            Err(error) if !error.is_rejection() => Err(error),
            _ => Ok(connection),
        }
    }

    fn receive_replies(
        &mut self,
        command_count: usize,
        deadline: Instant,
    ) -> Result<Vec<Value>, Error> {
        let mut replies = Vec::with_capacity(command_count);
        for _ in 0..command_count {
            replies.push(self.with_deadline(deadline)?.recv_response()?);
        }
        Ok(replies)
    }

    /// Returns the connection, with its socket timeouts set to expire at about `deadline`.
    fn with_deadline(&mut self, deadline: Instant) -> Result<&mut redis::Connection, Error> {
        let remaining = time_until(deadline)?;
        if remaining.abs_diff(self.timeout) > TIMEOUT_SLACK {
            self.inner.set_read_timeout(Some(remaining))?;
            self.inner.set_write_timeout(Some(remaining))?;
            self.timeout = remaining;
        }
        Ok(&mut self.inner)
    }
}

fn time_until(deadline: Instant) -> Result<Duration, Error> {
    let remaining = deadline.saturating_duration_since(Instant::now());
    if remaining.is_zero() {
        return Err(Error::timeout());
    }
    Ok(remaining)
}
