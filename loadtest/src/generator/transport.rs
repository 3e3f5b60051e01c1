//! A non-blocking client socket, with or without TLS. Bytes that the socket does not accept are
//! buffered until the next `flush`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mio::net::TcpStream;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::Protocol;

const HTTP2_ALPN_ID: &[u8] = b"h2";

/// The client's TLS settings. Resumption is off, so every connection has a full handshake.
#[derive(Clone)]
pub struct TlsClient {
    http1_config: Arc<ClientConfig>,
    http2_config: Arc<ClientConfig>,
    server_name: ServerName<'static>,
}

impl TlsClient {
    /// Verifies that the server's certificate is valid for `server_name` under `trusted_roots`.
    pub fn new(
        server_name: &str,
        trusted_roots: Vec<CertificateDer<'static>>,
        provider: CryptoProvider,
    ) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted_roots);
        let mut config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        let build_config = |alpn_id: &[u8]| {
            let mut config = config.clone();
            config.alpn_protocols = vec![alpn_id.into()];
            Arc::new(config)
        };
        Ok(Self {
            http1_config: build_config(b"http/1.1"),
            http2_config: build_config(HTTP2_ALPN_ID),
            server_name: ServerName::try_from(server_name.to_owned())?,
        })
    }

    fn start_handshake(&self, protocol: Protocol) -> io::Result<Box<ClientConnection>> {
        let config = match protocol {
            Protocol::Http1 => &self.http1_config,
            Protocol::Http2 => &self.http2_config,
        };
        let mut connection = ClientConnection::new(config.clone(), self.server_name.clone())
            .map_err(io::Error::other)?;
        // The number of requests in flight bounds the buffered bytes.
        connection.set_buffer_limit(None);
        Ok(Box::new(connection))
    }
}

/// Read buffers, shared by all connections so that they stay in the CPU cache.
pub struct ReadBuffers {
    socket_bytes: Vec<u8>,
    plaintext: Vec<u8>,
}

impl Default for ReadBuffers {
    fn default() -> Self {
        Self {
            socket_bytes: vec![0; 64 << 10],
            plaintext: Vec::new(),
        }
    }
}

pub struct Transport {
    pub socket: TcpStream,
    tls: Option<Box<ClientConnection>>,
    /// Unused with TLS, where rustls buffers the records.
    unsent_bytes: Vec<u8>,
}

impl Transport {
    /// Starts to connect, without blocking.
    pub fn start_connecting(
        address: SocketAddr,
        tls: Option<&TlsClient>,
        protocol: Protocol,
    ) -> io::Result<Self> {
        let socket = TcpStream::connect(address)?;
        if tls.is_some() || protocol == Protocol::Http2 {
            socket.set_nodelay(true)?;
        }
        Ok(Self {
            socket,
            tls: tls.map(|tls| tls.start_handshake(protocol)).transpose()?,
            unsent_bytes: Vec::new(),
        })
    }

    /// Blocks until the connection is established, including its TLS handshake.
    pub fn connect(
        address: SocketAddr,
        tls: Option<&TlsClient>,
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<Self> {
        let mut socket = std::net::TcpStream::connect_timeout(&address, timeout)?;
        socket.set_nodelay(true)?;
        let mut tls = tls.map(|tls| tls.start_handshake(protocol)).transpose()?;
        if let Some(tls) = &mut tls {
            socket.set_read_timeout(Some(timeout))?;
            while tls.is_handshaking() {
                tls.complete_io(&mut socket)
                    .context("the TLS handshake failed")?;
            }
            ensure!(
                protocol == Protocol::Http1 || tls.alpn_protocol() == Some(HTTP2_ALPN_ID),
                "the server did not negotiate HTTP/2"
            );
        }
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket: TcpStream::from_std(socket),
            tls,
            unsent_bytes: Vec::new(),
        })
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.writer().write_all(bytes)?;
        } else if self.unsent_bytes.is_empty() && !bytes.is_empty() {
            let bytes_written = map_blocked_to_zero(self.socket.write(bytes))?;
            self.unsent_bytes.extend_from_slice(&bytes[bytes_written..]);
            return Ok(());
        } else {
            self.unsent_bytes.extend_from_slice(bytes);
        }
        self.flush()
    }

    /// Writes as many buffered bytes as the socket accepts.
    pub fn flush(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            while tls.wants_write() && map_blocked_to_zero(tls.write_tls(&mut self.socket))? > 0 {}
        } else if !self.unsent_bytes.is_empty() {
            let bytes_written = map_blocked_to_zero(self.socket.write(&self.unsent_bytes))?;
            self.unsent_bytes.drain(..bytes_written);
        }
        Ok(())
    }

    /// Reads the socket once. Returns the plaintext, and whether the read was short. The end of
    /// the stream is an error.
    pub fn receive<'a>(&mut self, buffers: &'a mut ReadBuffers) -> io::Result<(&'a [u8], bool)> {
        let bytes_read = self.socket.read(&mut buffers.socket_bytes)?;
        if bytes_read == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let is_short_read = bytes_read < buffers.socket_bytes.len();
        let mut socket_bytes = &buffers.socket_bytes[..bytes_read];
        let Some(tls) = &mut self.tls else {
            return Ok((socket_bytes, is_short_read));
        };
        buffers.plaintext.clear();
        // `read_tls` returns 0 after `close_notify`.
        while !socket_bytes.is_empty() && tls.read_tls(&mut socket_bytes)? > 0 {
            let state = tls.process_new_packets().map_err(io::Error::other)?;
            let start = buffers.plaintext.len();
            buffers
                .plaintext
                .resize(start + state.plaintext_bytes_to_read(), 0);
            tls.reader().read_exact(&mut buffers.plaintext[start..])?;
        }
        Ok((&buffers.plaintext, is_short_read))
    }
}

fn map_blocked_to_zero(write_result: io::Result<usize>) -> io::Result<usize> {
    write_result.or_else(|error| match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::NotConnected => Ok(0),
        _ => Err(error),
    })
}
