//! Determines the client IP address. A PROXY protocol header or `X-Forwarded-For` is honored only
//! from a trusted proxy.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use ppp::{PartialResult, v1, v2};

use super::limits::MAX_PROXY_HEADER_BYTES;
use crate::server::message::Request;

const MAX_V1_HEADER_BYTES: usize = 107;

pub fn is_trusted_proxy(trusted_proxies: &[IpNet], address: IpAddr) -> bool {
    trusted_proxies
        .iter()
        .any(|network| network.contains(&address))
}

/// Reads `X-Forwarded-For` from right to left while the hop that appended the entry is in
/// `trusted_proxies`. Entries further left are client-controlled.
pub fn resolve_client_ip(trusted_proxies: &[IpNet], peer: IpAddr, request: &Request) -> IpAddr {
    let mut hops = (request.header_values("x-forwarded-for").rev())
        .flat_map(|value| value.rsplit(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|hop| !hop.is_empty());
    let mut client = peer;
    while is_trusted_proxy(trusted_proxies, client)
        && let Some(address) = hops.next().and_then(parse_forwarded_address)
    {
        client = address.to_canonical();
    }
    client
}

/// Parses one entry of `X-Forwarded-For`, which may have a port.
pub fn parse_forwarded_address(hop: &[u8]) -> Option<IpAddr> {
    let hop = str::from_utf8(hop).ok()?;
    let unbracketed = hop.strip_prefix('[').and_then(|hop| hop.strip_suffix(']'));
    let parse_with_port = || hop.parse().ok().as_ref().map(SocketAddr::ip);
    unbracketed
        .unwrap_or(hop)
        .parse()
        .ok()
        .or_else(parse_with_port)
}

/// The result of parsing the first bytes of a connection as a PROXY protocol v1 or v2 header.
pub enum ProxyHeader {
    Partial,
    Invalid,
    /// `source` is `None` for a proxy's own health check.
    Complete {
        length: usize,
        source: Option<IpAddr>,
    },
}

pub fn parse_proxy_header(bytes: &[u8]) -> ProxyHeader {
    match v2::Header::try_from(bytes) {
        Ok(header) => ProxyHeader::Complete {
            length: header.len(),
            source: match (header.command, header.addresses) {
                (v2::Command::Proxy, v2::Addresses::IPv4(addresses)) => {
                    Some(addresses.source_address.into())
                }
                (v2::Command::Proxy, v2::Addresses::IPv6(addresses)) => {
                    Some(addresses.source_address.into())
                }
                _ => None,
            },
        },
        Err(v2::ParseError::Prefix) => {
            parse_v1_header(&bytes[..bytes.len().min(MAX_V1_HEADER_BYTES)])
        }
        Err(error) if error.is_incomplete() && bytes.len() < MAX_PROXY_HEADER_BYTES => {
            ProxyHeader::Partial
        }
        Err(_) => ProxyHeader::Invalid,
    }
}

/// The `ppp` crate reports some incomplete lines as invalid, so it is only passed a complete line.
fn parse_v1_header(bytes: &[u8]) -> ProxyHeader {
    let Some(line_end) = memchr::memchr(b'\n', bytes) else {
        let is_below_limit = bytes.len() < MAX_V1_HEADER_BYTES;
        return if is_below_limit {
            ProxyHeader::Partial
        } else {
            ProxyHeader::Invalid
        };
    };
    let Ok(header) = v1::Header::try_from(&bytes[..=line_end]) else {
        return ProxyHeader::Invalid;
    };
    ProxyHeader::Complete {
        length: line_end + 1,
        source: match header.addresses {
            v1::Addresses::Tcp4(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Tcp6(addresses) => Some(addresses.source_address.into()),
            v1::Addresses::Unknown => None,
        },
    }
}
