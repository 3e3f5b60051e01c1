//! System calls that mio does not wrap, or that have a cheaper Linux-specific form.

use std::io;

use mio::net::{TcpListener, TcpStream};
use mio::{Registry, Token};
use rustix::net::RecvFlags;
use rustix::process::{Resource, getrlimit, setrlimit};

/// What macOS accepts as a soft limit when the hard one is "unlimited".
const OPEN_MAX: u64 = 10_240;

pub fn get_descriptor_limit() -> usize {
    let soft_limit = getrlimit(Resource::Nofile).current;
    soft_limit
        .and_then(|soft_limit| soft_limit.try_into().ok())
        .unwrap_or(usize::MAX)
}

pub fn raise_descriptor_limit() -> io::Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit
        .maximum
        .or(limit.current.map(|soft_limit| soft_limit.max(OPEN_MAX)));
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// Registers a listener that all loops share. With `EPOLLEXCLUSIVE`, a new connection wakes only
/// one of them.
#[cfg(target_os = "linux")]
pub fn watch_listener(registry: &Registry, listener: &TcpListener, token: Token) -> io::Result<()> {
    use rustix::event::epoll::{EventData, EventFlags, add};
    let flags = EventFlags::IN | EventFlags::ET | EventFlags::EXCLUSIVE;
    Ok(add(
        registry,
        listener,
        EventData::new_u64(token.0 as u64),
        flags,
    )?)
}

/// Registers a listener that all loops share.
#[cfg(not(target_os = "linux"))]
pub fn watch_listener(registry: &Registry, listener: &TcpListener, token: Token) -> io::Result<()> {
    use std::os::fd::AsRawFd;
    let mut source = mio::unix::SourceFd(&listener.as_raw_fd());
    registry.register(&mut source, token, mio::Interest::READABLE)
}

/// On Linux, rustix makes the system call directly. The libc wrappers are thread cancellation
/// points, which adds about 1% to a cache hit.
#[inline]
pub fn recv(stream: &TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    Ok(rustix::net::recv(stream, buffer, RecvFlags::empty())?.0)
}

/// With `close_follows`, `MSG_MORE` delays the bytes so that they share a packet with the FIN.
#[cfg(target_os = "linux")]
#[inline]
pub fn send(stream: &TcpStream, bytes: &[u8], close_follows: bool) -> io::Result<usize> {
    use rustix::net::SendFlags;
    let mut flags = SendFlags::NOSIGNAL;
    flags.set(SendFlags::MORE, close_follows);
    Ok(rustix::net::send(stream, bytes, flags)?)
}

#[cfg(not(target_os = "linux"))]
pub fn send(mut stream: &TcpStream, bytes: &[u8], _close_follows: bool) -> io::Result<usize> {
    io::Write::write(&mut stream, bytes)
}
