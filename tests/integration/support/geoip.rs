//! Writes a MaxMind database of a few networks.

use std::net::IpAddr;

use ipnet::IpNet;

const STRING_TYPE: u8 = 2 << 5;
const MAP_TYPE: u8 = 7 << 5;

#[derive(Clone, Copy)]
enum Branch {
    Empty,
    Node(usize),
    Data(usize),
}

/// Builds a database whose records have MaxMind's `country.iso_code`.
pub fn build_database(countries: &[(&str, &str)]) -> Vec<u8> {
    build_database_with_field(&["country", "iso_code"], countries)
}

/// Builds an IPv6 search tree that maps IPv4 under `::/96`, as MaxMind's own files do. Each
/// record has one string, in nested maps with the keys of `field_path`.
pub fn build_database_with_field(field_path: &[&str], countries: &[(&str, &str)]) -> Vec<u8> {
    let (mut nodes, mut data) = (vec![[Branch::Empty; 2]], Vec::new());
    for (network, country) in countries {
        let network: IpNet = network.parse().unwrap();
        let (bits, depth) = match network.addr() {
            IpAddr::V4(address) => (address.to_bits().into(), 96 + network.prefix_len()),
            IpAddr::V6(address) => (address.to_bits(), network.prefix_len()),
        };
        let get_bit = |level: u8| (bits >> (127 - level)) as usize & 1;
        let mut node_index = 0;
        for level in 0..depth - 1 {
            if let Branch::Node(child_index) = nodes[node_index][get_bit(level)] {
                node_index = child_index;
            } else {
                nodes[node_index][get_bit(level)] = Branch::Node(nodes.len());
                node_index = nodes.len();
                nodes.push([Branch::Empty; 2]);
            }
        }
        nodes[node_index][get_bit(depth - 1)] = Branch::Data(data.len());
        let wrap_in_map = |value, key: &&str| encode_map(&[(key, value)]);
        data.extend(field_path.iter().rfold(encode_string(country), wrap_in_map));
    }

    let separator = [0; 16];
    let get_pointer = |branch: &Branch| match *branch {
        Branch::Node(node_index) => node_index,
        Branch::Empty => nodes.len(),
        Branch::Data(offset) => nodes.len() + separator.len() + offset,
    };
    let branches = nodes.iter().flatten();
    let tree =
        Vec::from_iter(branches.flat_map(|branch| (get_pointer(branch) as u32).to_be_bytes()));
    let encode_u16 = |value: u8| vec![5 << 5 | 1, value];
    let node_count = [&[6 << 5 | 4][..], &(nodes.len() as u32).to_be_bytes()].concat();
    let metadata = encode_map(&[
        ("binary_format_major_version", encode_u16(2)),
        ("binary_format_minor_version", encode_u16(0)),
        // Extended types (8 and above) are encoded as the length, then the type minus 7: here a u64
        // of 1 and an empty array.
        ("build_epoch", vec![1, 9 - 7, 1]),
        ("languages", vec![0, 11 - 7]),
        ("database_type", encode_string("Test-Country")),
        ("description", encode_map(&[])),
        ("ip_version", encode_u16(6)),
        ("node_count", node_count),
        ("record_size", encode_u16(32)),
    ]);
    [
        &tree,
        &separator[..],
        &data,
        b"\xab\xcd\xefMaxMind.com",
        &metadata,
    ]
    .concat()
}

fn encode_string(text: &str) -> Vec<u8> {
    [&[STRING_TYPE | text.len() as u8], text.as_bytes()].concat()
}

fn encode_map(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = vec![MAP_TYPE | entries.len() as u8];
    for (key, value) in entries {
        bytes.extend(encode_string(key).iter().chain(value));
    }
    bytes
}
