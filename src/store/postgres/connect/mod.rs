//! Opens Postgres connections whose calls have deadlines, from a `postgres://` URL.
//!
//! The blocking client of the `postgres` crate has no timeouts, so this module opens the socket
//! itself and runs the crate's asynchronous client on it.

mod address;
mod client;
mod error;
mod tls;

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Instant;

use postgres::SimpleQueryMessage;
use postgres::config::{SslMode, SslNegotiation};
use postgres::tls::MakeTlsConnect;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout_at;

use tokio_postgres_rustls::MakeRustlsConnect;

use crate::runtime::dns::resolve_host;
use address::Host;
pub use address::{AddressError, PostgresAddress};
use client::Session;
pub use client::{PostgresConnection, TimedClient};
use error::AttemptError;
pub use error::{CallError, ConnectError, format_error};
use tls::Mode;

/// The protocol's SSLRequest: its length, then its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

impl PostgresAddress {
    /// Connects to the first writable host, starting with the one that last succeeded.
    pub fn connect(&self) -> Result<PostgresConnection, ConnectError> {
        // Read for each connection, so that renewed certificates need no restart.
        let tls = self
            .tls
            .build_client_config()
            .map(MakeRustlsConnect::new)
            .map_err(ConnectError::from_invalid_settings)?;
        let first_index = self.last_connected_index.load(Ordering::Relaxed);
        let mut errors = Vec::new();
        for index in (first_index..self.hosts.len()).chain(0..first_index) {
            let host = &self.hosts[index];
            match self.connect_host(host, &tls) {
                Ok(connection) => {
                    self.last_connected_index.store(index, Ordering::Relaxed);
                    return Ok(connection);
                }
                Err(error) => errors.push((host, error)),
            }
        }
        Err(ConnectError::from_host_errors(&errors))
    }

    fn connect_host(
        &self,
        host: &Host,
        tls: &MakeRustlsConnect,
    ) -> Result<PostgresConnection, AttemptError> {
        if host.is_unix_socket() {
            return self.open_writable_connection(async {
                let path = Path::new(&host.name).join(format!(".s.PGSQL.{}", host.port));
                let socket = UnixStream::connect(path).await?;
                self.start_session(socket, host, tls, false).await
            });
        }
        let ips = match host.ip {
            Some(ip) => vec![ip],
            None => resolve_host(&host.name, self.timeout)?,
        };
        let mut last_error = AttemptError::from(io::Error::other("the name has no address"));
        for ip in ips {
            let address = SocketAddr::new(ip, host.port);
            match self.open_writable_connection(self.negotiate_encryption(address, host, tls)) {
                Err(error) if !error.is_permanent() => last_error = error,
                result => return result,
            }
        }
        Err(last_error)
    }

    /// Runs `session` and rejects a read-only server, both within one connect timeout.
    fn open_writable_connection(
        &self,
        session: impl Future<Output = Result<Session, AttemptError>>,
    ) -> Result<PostgresConnection, AttemptError> {
        let deadline = Instant::now() + self.timeout;
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_io().enable_time().build()?;
        let session = runtime
            .block_on(async { timeout_at(deadline.into(), session).await })
            .map_err(|_| CallError::Timeout)??;
        let mut connection = PostgresConnection::new(session, runtime);
        let messages = connection
            .client_with_timeout(deadline.saturating_duration_since(Instant::now()))
            .run_operation(async |client| {
                client.simple_query("SHOW transaction_read_only").await
            })?;
        let is_read_only = messages.iter().any(|message| {
            matches!(message, SimpleQueryMessage::Row(row) if matches!(row.try_get(0), Ok(Some("on"))))
        });
        if is_read_only {
            return Err(io::Error::other("database does not allow writes").into());
        }
        Ok(connection)
    }

    /// `allow` and `prefer` fall back to the other encryption setting if the server rejects the
    /// first.
    async fn negotiate_encryption(
        &self,
        address: SocketAddr,
        host: &Host,
        tls: &MakeRustlsConnect,
    ) -> Result<Session, AttemptError> {
        let mode = self.tls.mode();
        let try_connect = async |should_try_tls: bool| {
            let mut socket = self.connect_tcp(address).await?;
            let use_tls =
                should_try_tls && (self.tls.is_direct || request_tls(&mut socket).await?);
            if !use_tls && mode >= Mode::Require {
                return Err(AttemptError::tls_not_offered());
            }
            let local_address = Some(socket.local_addr()?);
            let session = self.start_session(socket, host, tls, use_tls).await?;
            Ok(Session {
                local_address,
                ..session
            })
        };
        let should_try_tls = mode >= Mode::Prefer;
        match try_connect(should_try_tls).await {
            Err(first_error)
                if first_error.is_encryption_error()
                    && matches!(mode, Mode::Allow | Mode::Prefer) =>
            {
                match try_connect(!should_try_tls).await {
                    Err(error) if error.is_encryption_error() => Err(first_error),
                    result => result,
                }
            }
            result => result,
        }
    }

    async fn connect_tcp(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        #[cfg(target_os = "linux")]
        SockRef::from(&socket).set_tcp_user_timeout(self.config.get_tcp_user_timeout().copied())?;
        if self.config.get_keepalives() {
            let mut keepalive = TcpKeepalive::new().with_time(self.config.get_keepalives_idle());
            if let Some(interval) = self.config.get_keepalives_interval() {
                keepalive = keepalive.with_interval(interval);
            }
            if let Some(retry_count) = self.config.get_keepalives_retries() {
                keepalive = keepalive.with_retries(retry_count);
            }
            SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        }
        Ok(socket)
    }

    /// Performs the TLS handshake if `use_tls` is set, then authenticates.
    async fn start_session<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
        &self,
        socket: S,
        host: &Host,
        tls: &MakeRustlsConnect,
        use_tls: bool,
    ) -> Result<Session, AttemptError> {
        let mut config = self.config.clone();
        config.ssl_negotiation(SslNegotiation::Direct);
        config.ssl_mode(if use_tls {
            SslMode::Require
        } else {
            SslMode::Disable
        });
        let Ok(connector) = MakeTlsConnect::<S>::make_tls_connect(&mut tls.clone(), &host.name);
        let session = config.connect_raw(socket, connector).await;
        let (client, socket_task) = session.map_err(CallError::Postgres)?;
        Ok(Session {
            client,
            socket_task: Box::pin(socket_task),
            local_address: None,
        })
    }
}

/// Returns whether the server supports TLS. Reads exactly one byte, so that plaintext injected
/// after it cannot be treated as encrypted.
///
/// `connect_raw` can send this request, but it treats any reply except `S` as "no TLS", including
/// the transient error of a server that cannot fork.
async fn request_tls(socket: &mut TcpStream) -> io::Result<bool> {
    socket.write_all(&SSL_REQUEST).await?;
    match socket.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(io::Error::other("the server does not respond as Postgres")),
    }
}
