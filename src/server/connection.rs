//! A [`ConnectionState`], its socket and any TLS session: the `recv` and `send` calls.
//!
//! Events are edge-triggered, so `is_readable` records that input remains in the kernel buffer. For
//! backpressure, nothing is read while a response is unsent, or while an HTTP/1 response is pending.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::time::Instant;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use super::connection_state::{ByteQueue, ConnectionPhase};
use super::limits::{HANDSHAKE_TIMEOUT, LINGER_TIMEOUT, MAX_READS_PER_TIME_SLICE, SEND_TIMEOUT};
use super::tls::{TlsAcceptor, TlsSession};
use super::{ConnectionState, Engine, Handler, ServerStats, sys};

pub struct Connection {
    stream: TcpStream,
    tls: Option<Box<TlsSession>>,
    pub state: ConnectionState,
    send_buffer: Option<Box<SendBuffer>>,
    /// The interest registered with the poller. `None` until the connection outlives its first
    /// time slice.
    interest: Option<Interest>,
    is_readable: bool,
    /// The peer's FIN has arrived and will not raise a second event.
    is_peer_closed: bool,
    is_lingering: bool,
    /// Whether load balancing has assigned the connection to an event loop.
    pub is_assigned_to_loop: bool,
    /// Whether it is also counted among that loop's HTTP/2 connections.
    pub is_assigned_as_http2: bool,
    /// Whether the connection is in its event loop's ready queue or handshake queue.
    pub is_queued: bool,
}

struct SendBuffer {
    queue: ByteQueue,
    deadline: Instant,
}

/// What the event loop must do with a connection after its time slice.
#[derive(PartialEq, Eq)]
pub enum NextAction {
    Wait,
    Reschedule,
    /// It has just switched to HTTP/2, and has not handled a request.
    AssignToLoop,
    Close,
}

impl Connection {
    pub fn new(stream: TcpStream, state: ConnectionState) -> Self {
        Self {
            stream,
            tls: None,
            state,
            send_buffer: None,
            interest: None,
            // The request has often arrived already, in which case the socket may never need to be
            // registered.
            is_readable: true,
            is_peer_closed: false,
            is_lingering: false,
            is_assigned_to_loop: false,
            is_assigned_as_http2: false,
            is_queued: false,
        }
    }

    /// Decrypts all input and encrypts all output from now on. A PROXY header precedes the
    /// handshake, so the session reads it instead of the engine.
    pub fn start_tls(&mut self, acceptor: &TlsAcceptor) -> io::Result<()> {
        let expects_proxy_header = self.state.phase == ConnectionPhase::ProxyHeader;
        if expects_proxy_header {
            self.state.phase = ConnectionPhase::Undetected;
        }
        self.tls = Some(Box::new(TlsSession::new(acceptor, expects_proxy_header)?));
        Ok(())
    }

    #[inline]
    pub fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.is_handshaking())
    }

    #[inline]
    pub fn update_readiness(&mut self, event: &Event) {
        self.is_peer_closed |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.is_peer_closed;
    }

    /// Reads into `buffer` if the connection is idle, and returns the byte count. The caller must
    /// pass those bytes to the engine before calling [`Self::process_io`].
    #[inline]
    pub fn read_for_batch(&mut self, buffer: &mut [u8], stats: &ServerStats) -> usize {
        // HTTP/2 forms batches of its own.
        if !self.is_idle() || !self.has_input() || self.state.http2.is_some() {
            return 0;
        }
        match self.read_plaintext(buffer, stats) {
            Ok(Some(0)) | Err(_) => {
                // `process_io` repeats the read and handles the EOF or error.
                self.is_readable = true;
                0
            }
            Ok(byte_count) => byte_count.unwrap_or(0),
        }
    }

    /// Reads, handles and sends until the connection would block or its time slice ends.
    #[inline]
    pub fn process_io<H: Handler>(
        &mut self,
        engine: &mut Engine<H>,
        buffer: &mut [u8],
    ) -> io::Result<NextAction> {
        for _ in 0..MAX_READS_PER_TIME_SLICE {
            if self.state.http2.is_some() && !self.is_assigned_as_http2 {
                return Ok(NextAction::AssignToLoop);
            }
            if self.send_buffer.is_none() && self.has_input() {
                self.receive_input(engine, buffer)?;
            }
            self.flush_output(engine)?;
            if self.send_buffer.is_some() {
                return Ok(NextAction::Wait);
            }
            if self.state.is_finished() {
                self.send_close_notify(engine)?;
                if self.send_buffer.is_some() {
                    return Ok(NextAction::Wait);
                }
                return self.close_with_linger(engine.now(), buffer);
            }
            if !self.has_input() {
                return Ok(NextAction::Wait);
            }
        }
        Ok(NextAction::Reschedule)
    }

    #[inline]
    fn has_input(&self) -> bool {
        let state = &self.state;
        (self.is_readable || state.has_backlog())
            && !state.has_pending_request()
            && !state.is_finished()
    }

    #[inline]
    fn receive_input<H: Handler>(
        &mut self,
        engine: &mut Engine<H>,
        buffer: &mut [u8],
    ) -> io::Result<()> {
        if self.state.has_backlog() {
            engine.process_backlog(&mut self.state);
            // A long HTTP/2 response must not keep other requests from being read.
            if !(self.is_readable && self.state.http2.is_some() && self.state.buffers.is_none()) {
                return Ok(());
            }
        }
        match self.read_plaintext(buffer, engine.stats())? {
            Some(0) => engine.handle_eof(&mut self.state),
            Some(byte_count) => engine.handle_input(&mut self.state, &buffer[..byte_count]),
            None => {}
        }
        Ok(())
    }

    /// Returns `None` if no plaintext is available yet, and 0 at the end of the input.
    #[inline]
    fn read_plaintext(
        &mut self,
        buffer: &mut [u8],
        stats: &ServerStats,
    ) -> io::Result<Option<usize>> {
        match self.tls.take() {
            None => self.read_socket(buffer),
            Some(mut tls) => {
                let result = self.read_tls(&mut tls, buffer, stats);
                self.tls = Some(tls);
                result
            }
        }
    }

    #[inline(never)]
    fn read_tls(
        &mut self,
        tls: &mut TlsSession,
        buffer: &mut [u8],
        stats: &ServerStats,
    ) -> io::Result<Option<usize>> {
        if tls.is_input_closed() {
            self.is_readable = false;
            return Ok(Some(0));
        }
        let byte_count =
            tls.decrypt_input(buffer, stats, |ciphertext| self.read_socket(ciphertext))?;
        if let Some(source) = tls.take_proxy_source() {
            self.state.peer = source.to_canonical();
        }
        // The next read reports the end of the input, for which there may be no other event.
        self.is_readable |= tls.is_input_closed();
        Ok(byte_count.filter(|&byte_count| byte_count > 0))
    }

    #[inline]
    fn read_socket(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let byte_count = ignore_would_block(sys::recv(&self.stream, buffer))?;
        // A short read means that the socket is drained, which saves a `recv` that would return
        // `EAGAIN`.
        self.is_readable = byte_count.is_some_and(|byte_count| {
            byte_count == buffer.len() || (self.is_peer_closed && byte_count > 0)
        });
        Ok(byte_count)
    }

    #[inline]
    fn flush_output<H: Handler>(&mut self, engine: &mut Engine<H>) -> io::Result<()> {
        self.flush_send_buffer(engine.now())?;
        if !engine.output().is_empty() {
            self.send_or_buffer(engine.output(), engine)?;
            engine.mark_sent(Instant::now());
        } else if self
            .tls
            .as_ref()
            .is_some_and(|tls| tls.has_pending_output())
        {
            self.send_or_buffer(&[], engine)?;
        }
        Ok(())
    }

    /// Sends `output`, and buffers the bytes that the socket does not accept.
    #[inline]
    pub fn send_or_buffer<H: Handler>(
        &mut self,
        output: &[u8],
        engine: &Engine<H>,
    ) -> io::Result<()> {
        match self.tls.take() {
            None => self.write_socket(output, engine),
            Some(mut tls) => {
                let result =
                    tls.encrypt_output(output, |records| self.write_socket(records, engine));
                self.tls = Some(tls);
                result
            }
        }
    }

    fn send_close_notify<H: Handler>(&mut self, engine: &Engine<H>) -> io::Result<()> {
        let Some(mut tls) = self.tls.take() else {
            return Ok(());
        };
        let result = tls.write_close_notify(|alert| self.write_socket(alert, engine));
        self.tls = Some(tls);
        result
    }

    #[inline]
    fn write_socket<H: Handler>(
        &mut self,
        mut output: &[u8],
        engine: &Engine<H>,
    ) -> io::Result<()> {
        if self.send_buffer.is_none() {
            let result = sys::send(&self.stream, output, self.state.is_finished());
            output = &output[ignore_would_block(result)?.unwrap_or(0)..];
        }
        if !output.is_empty() {
            let send_buffer = self.send_buffer.get_or_insert_with(|| {
                let deadline = engine.now() + SEND_TIMEOUT;
                Box::new(SendBuffer {
                    queue: ByteQueue::default(),
                    deadline,
                })
            });
            // This may exceed the output memory limit; the event loop then closes stalled
            // connections.
            send_buffer.queue.push(output, engine.stats());
        }
        Ok(())
    }

    #[inline]
    fn flush_send_buffer(&mut self, now: Instant) -> io::Result<()> {
        if let Some(send_buffer) = &mut self.send_buffer
            && let Some(byte_count) = ignore_would_block(sys::send(
                &self.stream,
                send_buffer.queue.remaining(),
                false,
            ))?
        {
            send_buffer.queue.advance(byte_count);
            send_buffer.deadline = now + SEND_TIMEOUT;
            self.send_buffer
                .take_if(|send_buffer| send_buffer.queue.is_empty());
        }
        Ok(())
    }

    /// Lingering close. Closing with unread input sends a TCP reset, which can discard the last
    /// response. So unless the client has finished sending, send a FIN and discard input until the
    /// client closes too.
    fn close_with_linger(&mut self, now: Instant, buffer: &mut [u8]) -> io::Result<NextAction> {
        if !self.is_lingering {
            if self.state.phase == ConnectionPhase::CloseRequested && !self.is_readable {
                return Ok(NextAction::Close);
            }
            self.stream.shutdown(Shutdown::Write)?;
            self.is_lingering = true;
            self.state.read_at = now;
        }
        Ok(
            if self.is_readable && self.read_socket(buffer)? == Some(0) {
                NextAction::Close
            } else if self.is_readable {
                NextAction::Reschedule
            } else {
                NextAction::Wait
            },
        )
    }

    /// Registers for readability, and also for writability while output is buffered.
    #[inline]
    pub fn register_interest(&mut self, registry: &Registry) -> io::Result<()> {
        let required_interest = match self.send_buffer {
            Some(_) => Interest::READABLE | Interest::WRITABLE,
            None => Interest::READABLE,
        };
        let token = Token(self.state.slot);
        match self.interest.replace(required_interest) {
            Some(interest) if interest == required_interest => Ok(()),
            Some(_) => registry.reregister(&mut self.stream, token, required_interest),
            None => registry.register(&mut self.stream, token, required_interest),
        }
    }

    pub fn deregister_interest(&mut self, registry: &Registry) -> io::Result<()> {
        match self.interest.take() {
            Some(_) => registry.deregister(&mut self.stream),
            None => Ok(()),
        }
    }

    /// Whether the connection is between requests, with no buffered input or output.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.state.is_idle()
            && self.send_buffer.is_none()
            && !self.is_lingering
            && !self.is_handshaking()
    }

    /// The send timeout's deadline, if output is buffered. The longest-stalled connection has the
    /// earliest.
    pub fn send_deadline(&self) -> Option<Instant> {
        self.send_buffer
            .as_ref()
            .map(|send_buffer| send_buffer.deadline)
            .or_else(|| self.state.http2.as_ref()?.find_send_deadline())
    }

    /// Frees the response that HTTP/2 flow control has stalled for longest. Returns false if the
    /// socket itself is stalled or has failed, so that the connection must be closed instead.
    pub fn reset_longest_stalled_stream<H: Handler>(&mut self, engine: &mut Engine<H>) -> bool {
        if self.send_buffer.is_some() {
            return false;
        }
        engine.reset_longest_stalled_stream(&mut self.state);
        self.flush_output(engine).is_ok() && self.send_buffer.is_none() && !self.state.is_finished()
    }

    pub fn next_deadline(&self) -> Instant {
        self.socket_deadline()
            .unwrap_or_else(|| self.state.next_deadline())
    }

    /// When to close the connection if the peer does not finish its handshake, read, or close.
    pub fn socket_deadline(&self) -> Option<Instant> {
        match &self.send_buffer {
            _ if self.is_handshaking() => Some(self.state.read_at + HANDSHAKE_TIMEOUT),
            Some(send_buffer) if !self.state.has_pending_request() => Some(send_buffer.deadline),
            _ => self
                .is_lingering
                .then(|| self.state.read_at + LINGER_TIMEOUT),
        }
    }
}

#[inline]
fn ignore_would_block(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
