//! Identifies a visitor by a hash of the client's address and `User-Agent`, which is the same on
//! every node and is never stored.
//!
//! A forged address gains nothing here, so the first address in `X-Forwarded-For` is used even
//! from an untrusted peer. Otherwise a forgotten `--trusted-proxy` would skew every split.

use std::net::IpAddr;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::model::LinkId;
use crate::server::parse_forwarded_address;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VisitorHash(pub u32);

impl VisitorHash {
    /// `get_client_ip` is called only if the header `forwarded_for` starts with no address.
    #[inline]
    pub fn compute(
        agent_hash: u64,
        forwarded_for: Option<&[u8]>,
        get_client_ip: impl FnOnce() -> IpAddr,
    ) -> Self {
        let hash_bytes = |bytes: &[u8]| Self(xxh3_64_with_seed(bytes, agent_hash) as u32);
        let header = forwarded_for.unwrap_or_default();
        // An IPv4 address is hashed as text, so that the usual header is not parsed.
        let delimiter_index = memchr::memchr2(b',', b':', header).unwrap_or(header.len());
        let (text, suffix) = header.split_at(delimiter_index);
        if let ([b'0'..=b'9', ..], 7..) = (text, text.len()) {
            return hash_bytes(text.trim_ascii_end());
        }
        let hop_length = text.len() + suffix.iter().take_while(|&&byte| byte != b',').count();
        let hop = forwarded_for
            .and_then(|header| parse_forwarded_address(header[..hop_length].trim_ascii()));
        match hop.unwrap_or_else(get_client_ip).to_canonical() {
            IpAddr::V6(address) => hash_bytes(&address.octets()),
            IpAddr::V4(address) => {
                let (mut text, mut length) = ([b'.'; 16], 0);
                for octet in address.octets() {
                    for (divisor, min_octet) in [(100, 100), (10, 10), (1, 0)] {
                        text[length] = b'0' + octet / divisor % 10;
                        length += usize::from(octet >= min_octet);
                    }
                    length += 1;
                }
                hash_bytes(&text[..length - 1])
            }
        }
    }

    /// Returns the number that assigns this visitor to a target of `link`'s splits. Changing this
    /// function reassigns the visitors of running tests.
    pub fn compute_split_point(self, link: LinkId) -> u32 {
        xxh3_64_with_seed(&self.0.to_le_bytes(), link as u64) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_depends_on_address_and_not_on_its_notation() {
        let compute_hash = |header: Option<&str>, peer: &str| {
            VisitorHash::compute(7, header.map(str::as_bytes), || peer.parse().unwrap())
        };
        for (address, notations) in [
            (
                "192.0.20.107",
                [
                    "192.0.20.107:443",
                    "::ffff:192.0.20.107",
                    "192.0.20.107 , 10.0.0.1",
                ],
            ),
            (
                "2001:db8::1",
                [
                    "[2001:db8::1]:443",
                    "2001:DB8:0::1",
                    "2001:db8::1, 10.0.0.1",
                ],
            ),
        ] {
            let expected = compute_hash(None, address);
            for header in notations.into_iter().chain([address]) {
                assert_eq!(compute_hash(Some(header), "10.0.0.2"), expected, "{header}");
            }
            assert_eq!(compute_hash(Some("unknown"), address), expected);
            assert_ne!(compute_hash(None, "10.0.0.2"), expected);
        }
    }
}
