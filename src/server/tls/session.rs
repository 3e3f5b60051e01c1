//! One connection's TLS state: an optional PROXY header, the handshake, then records. It does no
//! I/O of its own.
//!
//! Ciphertext passes through a buffer that belongs to the thread, so a session owns a buffer only
//! while a record is incomplete or unsent. Every complete record is decrypted by the read that
//! completes it, so no plaintext remains buffered and a short read still means that the socket is
//! drained.

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;

use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, EncryptError, UnbufferedStatus, WriteTraffic,
};

use super::TlsAcceptor;
use super::certificates::ACME_ALPN_PROTOCOL;
use crate::server::ServerStats;
use crate::server::client_address::{ProxyHeader, parse_proxy_header};
use crate::server::limits::{MAX_PARTIAL_TLS_BYTES, READ_BUFFER_BYTES};
use crate::server::memory_budget::Reservation;

const PLAIN_HTTP_RESPONSE: &[u8] = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\
    Content-Type: text/plain\r\nContent-Length: 39\r\n\r\nThis port serves HTTPS: use https://.\r\n";

thread_local! {
    static CIPHERTEXT: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BUFFER_BYTES]);
}

pub struct TlsSession {
    connection: UnbufferedServerConnection,
    phase: SessionPhase,
    /// The source address from the PROXY header, until it is taken.
    proxy_source: Option<IpAddr>,
    /// An incomplete PROXY header, record or handshake message.
    partial_input: Vec<u8>,
    partial_input_reservation: Reservation,
    /// Handshake messages and alerts, which precede the next application data.
    pending_output: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SessionPhase {
    ProxyHeader,
    FirstRecord,
    Handshake,
    Established,
    /// The client sent `close_notify`, or only validated an ACME challenge.
    InputClosed,
    /// After an error or the server's `close_notify`. Only `pending_output` may still be sent.
    Closed,
}

#[derive(Debug, thiserror::Error)]
enum SessionError {
    #[error(transparent)]
    Protocol(#[from] rustls::Error),
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error("invalid PROXY header")]
    ProxyHeader,
    #[error("plain HTTP on the TLS port")]
    PlainHttp,
    #[error("an incomplete message exceeds the memory limit")]
    MemoryLimit,
}

impl TlsSession {
    pub fn new(acceptor: &TlsAcceptor, expects_proxy_header: bool) -> io::Result<Self> {
        let connection = UnbufferedServerConnection::new(acceptor.0.clone());
        Ok(Self {
            connection: connection.map_err(io::Error::other)?,
            phase: match expects_proxy_header {
                true => SessionPhase::ProxyHeader,
                false => SessionPhase::FirstRecord,
            },
            proxy_source: None,
            partial_input: Vec::new(),
            partial_input_reservation: Reservation::default(),
            pending_output: Vec::new(),
        })
    }

    pub fn is_handshaking(&self) -> bool {
        matches!(
            self.phase,
            SessionPhase::ProxyHeader | SessionPhase::FirstRecord | SessionPhase::Handshake
        )
    }

    /// Whether no more plaintext will arrive, which the caller handles like an EOF.
    pub fn is_input_closed(&self) -> bool {
        matches!(self.phase, SessionPhase::InputClosed | SessionPhase::Closed)
    }

    /// Whether [`Self::encrypt_output`] has bytes to send even without plaintext.
    pub fn has_pending_output(&self) -> bool {
        !self.pending_output.is_empty()
    }

    pub fn take_proxy_source(&mut self) -> Option<IpAddr> {
        self.proxy_source.take()
    }

    /// Calls `read_ciphertext` once, and decrypts into `plaintext`, which must have
    /// `READ_BUFFER_BYTES`. Returns the plaintext's length, or `None` if nothing was read.
    pub fn decrypt_input(
        &mut self,
        plaintext: &mut [u8],
        stats: &ServerStats,
        read_ciphertext: impl FnOnce(&mut [u8]) -> io::Result<Option<usize>>,
    ) -> io::Result<Option<usize>> {
        CIPHERTEXT.with_borrow_mut(|ciphertext| {
            // Plaintext is shorter than its ciphertext, so it fits.
            let ciphertext = &mut ciphertext[..READ_BUFFER_BYTES];
            let partial_len = self.partial_input.len();
            let byte_count = match read_ciphertext(&mut ciphertext[partial_len..])? {
                None => return Ok(None),
                Some(0) => {
                    self.phase = SessionPhase::InputClosed;
                    return Ok(None);
                }
                Some(byte_count) => byte_count,
            };
            ciphertext[..partial_len].copy_from_slice(&self.partial_input);
            let input = &mut ciphertext[..partial_len + byte_count];
            let result = self.process_input(input, plaintext, stats);
            Ok(result.map_err(|error| self.fail_session(&error)).ok())
        })
    }

    /// Passes the pending output and the encrypted `plaintext` to `send_ciphertext`, in one call.
    pub fn encrypt_output(
        &mut self,
        plaintext: &[u8],
        send_ciphertext: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.write_records(
            |traffic, buffer| traffic.encrypt(plaintext, buffer),
            send_ciphertext,
        )
    }

    /// Like [`Self::encrypt_output`], for the `close_notify` alert.
    pub fn write_close_notify(
        &mut self,
        send_ciphertext: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let result = self.write_records(
            |traffic, buffer| traffic.queue_close_notify(buffer),
            send_ciphertext,
        );
        self.phase = SessionPhase::Closed;
        result
    }

    fn process_input(
        &mut self,
        mut input: &mut [u8],
        plaintext: &mut [u8],
        stats: &ServerStats,
    ) -> Result<usize, SessionError> {
        if self.phase == SessionPhase::ProxyHeader {
            match parse_proxy_header(input) {
                ProxyHeader::Partial => {}
                ProxyHeader::Invalid => return Err(SessionError::ProxyHeader),
                ProxyHeader::Complete { length, source } => {
                    input = &mut input[length..];
                    self.proxy_source = source;
                    self.phase = SessionPhase::FirstRecord;
                }
            }
        }
        if self.phase == SessionPhase::FirstRecord && !input.is_empty() {
            // No record type is a letter, and every HTTP method starts with one.
            if input[0].is_ascii_uppercase() {
                self.pending_output = PLAIN_HTTP_RESPONSE.to_vec();
                return Err(SessionError::PlainHttp);
            }
            self.phase = SessionPhase::Handshake;
        }
        let (consumed_len, mut plaintext_len) = match self.phase {
            SessionPhase::ProxyHeader => (0, 0),
            _ => self.process_records(input, plaintext)?,
        };
        if self.phase != SessionPhase::Established && !self.connection.is_handshaking() {
            if self.connection.alpn_protocol() == Some(ACME_ALPN_PROTOCOL) {
                (self.phase, plaintext_len) = (SessionPhase::InputClosed, 0);
            } else if self.phase == SessionPhase::Handshake {
                self.phase = SessionPhase::Established;
            }
        }
        self.partial_input = input[consumed_len..].to_vec();
        let partial_len = self.partial_input.len();
        let reservation = &mut self.partial_input_reservation;
        if partial_len > MAX_PARTIAL_TLS_BYTES
            || !reservation.resize(&stats.request_budget, partial_len)
        {
            return Err(SessionError::MemoryLimit);
        }
        Ok(plaintext_len)
    }

    /// Returns the bytes consumed from `input`, and the bytes written to `plaintext`.
    fn process_records(
        &mut self,
        input: &mut [u8],
        plaintext: &mut [u8],
    ) -> Result<(usize, usize), SessionError> {
        let (mut consumed_len, mut plaintext_len) = (0, 0);
        loop {
            let UnbufferedStatus { discard, state } =
                (self.connection).process_tls_records(&mut input[consumed_len..]);
            consumed_len += discard;
            match state? {
                ConnectionState::ReadTraffic(mut traffic) => {
                    while let Some(record) = traffic.next_record().transpose()? {
                        plaintext[plaintext_len..][..record.payload.len()]
                            .copy_from_slice(record.payload);
                        plaintext_len += record.payload.len();
                        consumed_len += record.discard;
                    }
                }
                ConnectionState::EncodeTlsData(message) => {
                    append_message(message, &mut self.pending_output)?
                }
                ConnectionState::TransmitTlsData(transmission) => transmission.done(),
                ConnectionState::PeerClosed => self.phase = SessionPhase::InputClosed,
                _ => return Ok((consumed_len, plaintext_len)),
            }
        }
    }

    /// Queues the alert that describes `error`, if there is one.
    #[cold]
    fn fail_session(&mut self, error: &SessionError) {
        tracing::debug!(%error, "closing a TLS connection");
        self.phase = SessionPhase::Closed;
        self.partial_input = Vec::new();
        // While rustls has output, it returns that without reading any input.
        while self.connection.wants_write()
            && let Ok(ConnectionState::EncodeTlsData(message)) =
                self.connection.process_tls_records(&mut []).state
            && append_message(message, &mut self.pending_output).is_ok()
        {}
    }

    fn write_records(
        &mut self,
        mut encrypt_records: impl FnMut(
            &mut WriteTraffic<ServerConnectionData>,
            &mut [u8],
        ) -> Result<usize, EncryptError>,
        send_ciphertext: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let pending_output = std::mem::take(&mut self.pending_output);
        if self.phase == SessionPhase::Closed || self.connection.is_handshaking() {
            return match pending_output.is_empty() {
                true => Ok(()),
                false => send_ciphertext(&pending_output),
            };
        }
        // rustls refers to fragments of a handshake message by their offsets in `partial_input`.
        let status = (self.connection).process_tls_records(&mut self.partial_input);
        let Ok(ConnectionState::WriteTraffic(mut traffic)) = status.state else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        CIPHERTEXT.with_borrow_mut(|ciphertext| {
            let (start, mut required_len) = (pending_output.len(), pending_output.len());
            let end = loop {
                if ciphertext.len() < required_len {
                    ciphertext.resize(required_len, 0);
                }
                match encrypt_records(&mut traffic, &mut ciphertext[start..]) {
                    Ok(byte_count) => break start + byte_count,
                    Err(EncryptError::InsufficientSize(error)) => {
                        required_len = start + error.required_size
                    }
                    Err(error) => return Err(io::Error::other(error)),
                }
            };
            ciphertext[..start].copy_from_slice(&pending_output);
            let result = send_ciphertext(&ciphertext[..end]);
            // One large response must not pin its size in memory.
            if ciphertext.len() > 4 * READ_BUFFER_BYTES {
                *ciphertext = vec![0; READ_BUFFER_BYTES];
            }
            result
        })
    }
}

fn append_message(
    mut message: EncodeTlsData<ServerConnectionData>,
    output: &mut Vec<u8>,
) -> Result<(), EncodeError> {
    let start = output.len();
    if let Err(EncodeError::InsufficientSize(error)) = message.encode(&mut []) {
        output.resize(start + error.required_size, 0);
        message.encode(&mut output[start..])?;
    }
    Ok(())
}
