//! The baseline server (`loadtest floor`): one `recv` and one `send` of a fixed redirect per
//! request. It is a lower bound on the cost of any server that uses the same system calls, so it
//! shows the kernel's share of that cost.
//!
//! A client is disconnected if it leaves so many responses unread that a `send` is partial.

mod http1;
mod http2;

use std::io::{self, ErrorKind, Read};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use socket2::SockRef;

use self::http1::Http1Responder;
use self::http2::Http2Responder;
use crate::generator::Protocol;

const LISTENER_TOKEN: Token = Token(usize::MAX);
const LISTEN_BACKLOG: i32 = 4096;
const READ_BUFFER_BYTES: usize = 64 << 10;

/// Serves until the process exits.
pub fn serve(listener: std::net::TcpListener, protocol: Protocol) -> io::Result<()> {
    match protocol {
        Protocol::Http1 => run_event_loop(listener, Http1Responder::new()),
        Protocol::Http2 => run_event_loop(listener, Http2Responder::new()),
    }
}

fn run_event_loop(
    listener: std::net::TcpListener,
    mut responder: impl Responder,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    SockRef::from(&listener).listen(LISTEN_BACKLOG)?;
    // Accepted sockets inherit `TCP_NODELAY`.
    SockRef::from(&listener).set_tcp_nodelay(true)?;
    let mut listener = TcpListener::from_std(listener);
    let mut poll = Poll::new()?;
    poll.registry()
        .register(&mut listener, LISTENER_TOKEN, Interest::READABLE)?;

    let mut events = Events::with_capacity(1024);
    let mut clients: Vec<Option<Client>> = Vec::new();
    let mut free_slots = Vec::new();
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            result => result?,
        }
        for event in &events {
            let Token(slot) = event.token();
            if event.token() == LISTENER_TOKEN {
                while let Ok((mut stream, _)) = listener.accept() {
                    let slot = free_slots.pop().unwrap_or_else(|| {
                        clients.push(None);
                        clients.len() - 1
                    });
                    poll.registry()
                        .register(&mut stream, Token(slot), Interest::READABLE)?;
                    clients[slot] = Some(Client {
                        stream,
                        carryover: Vec::new(),
                    });
                }
            } else if let Some(client) = &mut clients[slot]
                && (!responder.handle_requests(client) || event.is_read_closed())
            {
                clients[slot] = None;
                free_slots.push(slot);
            }
        }
    }
}

struct Client {
    stream: TcpStream,
    /// Received bytes that the responder needs again with the next read.
    carryover: Vec<u8>,
}

impl Client {
    /// Reads the socket once, and returns `carryover` followed by the new bytes. The end of the
    /// stream is an error.
    fn read_after_carryover<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let carryover_bytes = self.carryover.len();
        buffer[..carryover_bytes].copy_from_slice(&self.carryover);
        match self.stream.read(&mut buffer[carryover_bytes..])? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            bytes_read => Ok(&buffer[..carryover_bytes + bytes_read]),
        }
    }
}

trait Responder {
    /// Responds to all received requests. Returns whether the connection stays open.
    fn handle_requests(&mut self, client: &mut Client) -> bool;
}
