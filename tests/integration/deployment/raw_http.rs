//! HTTP over raw sockets, for tests that control the source address or the exact bytes.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};

use crate::support::TEST_TIMEOUT;

/// Connects to `address` from 127.0.0.`last_octet`.
pub fn connect_from(last_octet: u8, address: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket
        .bind(&SocketAddr::from(([127, 0, 0, last_octet], 0)).into())
        .unwrap();
    socket.connect(&address.into()).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.into()
}

pub fn connect_and_send(address: SocketAddr, bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.write_all(bytes.as_bytes()).unwrap();
    stream
}

/// Returns a `GET` request for `code` with `Connection: close`.
pub fn build_redirect_request(code: &str) -> String {
    format!("GET /{code} HTTP/1.1\r\nHost: h\r\nConnection: close\r\n\r\n")
}

/// Reads until the peer closes the connection.
pub fn read_response(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[track_caller]
pub fn read_status(stream: TcpStream) -> u16 {
    read_response(stream)
        .split(' ')
        .nth(1)
        .expect("the response has no status line")
        .parse()
        .unwrap()
}
