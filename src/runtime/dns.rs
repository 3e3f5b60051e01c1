//! Host name resolution through the system resolver, with a timeout.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::mpsc;
use std::time::Duration;

use dns_lookup::LookupErrorKind;

use super::{threads, try_spawn};

/// Fails with [`ErrorKind::NotFound`] only if DNS reports that `host` has no address.
///
/// The system resolver cannot be cancelled, so it runs on a thread that is abandoned after
/// `timeout`.
pub fn resolve_host(host: &str, timeout: Duration) -> io::Result<Vec<IpAddr>> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![ip]);
    }
    let (sender, receiver) = mpsc::channel();
    let host = host.to_owned();
    try_spawn(threads::DNS_LOOKUP, move || {
        _ = sender.send(dns_lookup::lookup_host(&host).map(Vec::from_iter))
    })?;
    receiver
        .recv_timeout(timeout)
        .map_err(|_| io::Error::new(ErrorKind::TimedOut, "the name lookup timed out"))?
        .map_err(|error| match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => {
                io::Error::new(ErrorKind::NotFound, error)
            }
            _ => io::Error::other(error),
        })
}
