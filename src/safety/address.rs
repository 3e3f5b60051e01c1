//! Classifies IP addresses and host names as public or private.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

use super::CanonicalUrl;

const fn ipv4_network(first: u8, second: u8, third: u8, prefix_length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(first, second, third, 0), prefix_length)
}

const fn ipv6_network(first: u16, second: u16, prefix_length: u8) -> Ipv6Net {
    Ipv6Net::new_assert(
        Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0),
        prefix_length,
    )
}

const NON_PUBLIC_IPV4_NETWORKS: [Ipv4Net; 14] = [
    ipv4_network(0, 0, 0, 8),       // this host
    ipv4_network(10, 0, 0, 8),      // private
    ipv4_network(100, 64, 0, 10),   // carrier-grade NAT
    ipv4_network(127, 0, 0, 8),     // loopback
    ipv4_network(169, 254, 0, 16),  // link-local, where clouds serve credentials
    ipv4_network(172, 16, 0, 12),   // private
    ipv4_network(192, 0, 0, 24),    // protocol assignments
    ipv4_network(192, 0, 2, 24),    // documentation
    ipv4_network(192, 88, 99, 24),  // 6to4 relays
    ipv4_network(192, 168, 0, 16),  // private
    ipv4_network(198, 18, 0, 15),   // benchmarks
    ipv4_network(198, 51, 100, 24), // documentation
    ipv4_network(203, 0, 113, 24),  // documentation
    ipv4_network(224, 0, 0, 3),     // multicast, reserved and broadcast
];
const GLOBAL_UNICAST: Ipv6Net = ipv6_network(0x2000, 0, 3);
const NON_PUBLIC_IPV6_NETWORKS: [Ipv6Net; 4] = [
    ipv6_network(0x2001, 0, 23),     // protocol assignments, with Teredo
    ipv6_network(0x2001, 0xdb8, 32), // documentation
    ipv6_network(0x2002, 0, 16),     // 6to4, which can wrap any IPv4 address
    ipv6_network(0x3fff, 0, 20),     // documentation
];
const NAT64_PREFIX: Ipv6Net = ipv6_network(0x64, 0xff9b, 96);

const PRIVATE_SUFFIXES: [&str; 6] = [
    ".localhost",
    ".localdomain",
    ".local",
    ".internal",
    ".lan",
    ".home.arpa",
];

/// Returns the IPv4 address embedded in an IPv4-mapped or NAT64 `address`, or else `address`
/// itself.
pub(super) fn unmap_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if NAT64_PREFIX.contains(&v6) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        address => address.to_canonical(),
    }
}

pub(super) fn is_public(address: IpAddr) -> bool {
    match unmap_ipv4(address) {
        IpAddr::V4(v4) => !NON_PUBLIC_IPV4_NETWORKS
            .iter()
            .any(|network| network.contains(&v4)),
        IpAddr::V6(v6) => {
            GLOBAL_UNICAST.contains(&v6)
                && !NON_PUBLIC_IPV6_NETWORKS
                    .iter()
                    .any(|network| network.contains(&v6))
        }
    }
}

/// Whether an HTTP(S) `url` points to the client's own machine or network, judged without DNS
/// resolution.
pub fn is_private_target(url: &str) -> bool {
    let is_http = url.starts_with("http://") || url.starts_with("https://");
    let is_private = |host: &str| match host.trim_matches(['[', ']']).parse() {
        Ok(address) => !is_public(address),
        Err(_) => {
            !host.contains('.') || PRIVATE_SUFFIXES.iter().any(|suffix| host.ends_with(suffix))
        }
    };
    is_http && CanonicalUrl::parse(url).is_none_or(|url| is_private(url.host()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_hosts_are_detected_in_any_notation() {
        let hosts = "localhost LOCALHOST. app.localhost router nas.local db.internal 127.1 0 \
                     0x7f000001 2130706433 0300.0250.0.1 10.1.2.3:8080 172.31.0.1 100.64.0.1 \
                     169.254.0.1 255.255.255.255 [::] [::1] [::ffff:10.0.0.1] [::10.0.0.1] \
                     [64:ff9b::a00:1] [2002:a00:1::] [fd00::1] [fe80::1] [ff02::1]";
        for host in hosts.split(' ') {
            assert!(is_private_target(&format!("http://{host}/")), "{host}");
        }
    }

    #[test]
    fn hosts_adjacent_to_private_ranges_are_public() {
        let hosts = "example.com local.example.com 11.0.0.0 172.32.0.0 100.128.0.0 223.255.255.0 \
                     [2001:db9::] [::ffff:11.0.0.0] [64:ff9b::b00:0]";
        for host in hosts.split(' ') {
            assert!(!is_private_target(&format!("https://{host}/")), "{host}");
        }
        assert!(!is_private_target("myapp://open"));
    }
}
