//! Serializes a load's requests. Headers are built once, and keys are sampled in batches so that
//! the CPU cache misses on their codes overlap. A redirect request then costs three copies.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::LoadConfig;
use super::http2::Http2Session;
use super::key_distribution::KeyDistribution;
use super::response_checker::ExpectedResponse;
use super::write_requests::{WriteKind, WriteTemplate};
use crate::links::{self, Code, LinkSet};

/// Small enough that sampling a batch does not affect the measured latency.
const PREFETCH_BATCH_SIZE: usize = 32;
/// An unknown path has random alphanumeric segments, long enough to match no link.
const UNKNOWN_SEGMENT_COUNTS: RangeInclusive<usize> = 1..=6;
const UNKNOWN_SEGMENT_BYTES: RangeInclusive<usize> = 7..=10;

const USER_AGENTS: [&str; 6] = [
    "(Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/141.0.0.0 Safari/537.36",
    "(iPhone; CPU iPhone OS 18_6 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Version/18.6 Mobile/15E148 Safari/604.1",
    "(Linux; Android 10; K) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Mobile Safari/537.36",
    "(Macintosh; Intel Mac OS X 10_15_7) AppleWebKit/605.1.15 (KHTML, like Gecko) Version/18.5 Safari/605.1.15",
    "(X11; Linux x86_64; rv:143.0) Gecko/20100101 Firefox/143.0",
    "(Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/141.0.0.0 Safari/537.36 Edg/141.0.0.0",
];
const ACCEPT: &str = "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,image/apng,*/*;q=0.8";
const REFERRERS: [&str; 5] = [
    "",
    "https://www.google.com/",
    "https://t.co/",
    "https://www.reddit.com/r/rust/",
    "https://news.ycombinator.com/",
];

/// The headers of one browser with one referrer, for both protocols.
pub struct HeaderList {
    /// The index in the result of `build_header_lists`.
    pub index: usize,
    /// The HTTP/1.1 request from the end of its path.
    http1_suffix: String,
    /// Every field except `:method` and `:path`.
    pub http2_fields: Vec<(String, String)>,
}

/// Returns a list for each pair of user agent and referrer.
pub fn build_header_lists(host: &str, should_reconnect: bool, has_tls: bool) -> Vec<HeaderList> {
    let connection = if should_reconnect {
        "close"
    } else {
        "keep-alive"
    };
    let scheme = if has_tls { "https" } else { "http" };
    let build_list = |(index, (user_agent, referrer))| {
        let user_agent = format!("Mozilla/5.0 {user_agent}");
        let mut headers = vec![
            ("Upgrade-Insecure-Requests", "1"),
            ("User-Agent", &user_agent),
            ("Accept", ACCEPT),
            ("Sec-Fetch-Site", "cross-site"),
            ("Sec-Fetch-Mode", "navigate"),
            ("Sec-Fetch-User", "?1"),
            ("Sec-Fetch-Dest", "document"),
            ("Referer", referrer),
            ("Accept-Encoding", "gzip, deflate, br, zstd"),
            ("Accept-Language", "en-US,en;q=0.9"),
            ("Priority", "u=0, i"),
        ];
        headers.retain(|(_, value)| !value.is_empty());
        let lines = String::from_iter(
            headers
                .iter()
                .map(|(name, value)| format!("{name}: {value}\r\n")),
        );
        let fields = [(":scheme", scheme), (":authority", host)]
            .into_iter()
            .chain(headers);
        HeaderList {
            index,
            http1_suffix: format!(
                " HTTP/1.1\r\nHost: {host}\r\n{lines}Connection: {connection}\r\n\r\n"
            ),
            http2_fields: fields
                .map(|(name, value)| (name.to_ascii_lowercase(), value.into()))
                .collect(),
        }
    };
    USER_AGENTS
        .iter()
        .flat_map(|user_agent| REFERRERS.map(|referrer| (user_agent, referrer)))
        .enumerate()
        .map(build_list)
        .collect()
}

/// Returns the part of an HTTP/1.1 request after its path, for each `HeaderList`.
pub fn build_request_suffixes(host: &str, should_reconnect: bool) -> Vec<String> {
    let header_lists = build_header_lists(host, should_reconnect, false).into_iter();
    header_lists.map(|headers| headers.http1_suffix).collect()
}

pub struct RequestWriter<'a> {
    load: &'a LoadConfig,
    links: &'a LinkSet,
    key_distribution: KeyDistribution,
    rng: Rng,
    header_lists: Vec<HeaderList>,
    /// Links sampled in advance, as (number, code).
    prefetched_links: Vec<(usize, Code)>,
    write_template: WriteTemplate,
    path_buffer: Vec<u8>,
}

impl<'a> RequestWriter<'a> {
    pub fn new(host: &str, links: &'a LinkSet, load: &'a LoadConfig) -> Self {
        Self {
            load,
            links,
            key_distribution: load.key_distribution.clone(),
            rng: Rng::new(),
            header_lists: build_header_lists(host, load.should_reconnect, load.tls.is_some()),
            prefetched_links: Vec::with_capacity(PREFETCH_BATCH_SIZE),
            write_template: WriteTemplate::new(host, load),
            path_buffer: Vec::new(),
        }
    }

    /// Appends the next request to `output`. Returns `None` if the keys are exhausted.
    pub fn write_http1_request(&mut self, output: &mut Vec<u8>) -> Option<ExpectedResponse> {
        let random_value = self.rng.f64();
        if random_value < self.load.write_ratio {
            if self.load.write_kind != WriteKind::Edit {
                return Some(self.write_template.write_create(output));
            }
            let (_, code) = self.next_link()?;
            return Some(self.write_template.write_edit(code, output));
        }
        let is_unknown = random_value < self.load.write_ratio + self.load.unknown_ratio;
        let expected = self.write_path(is_unknown, b"GET ", output)?;
        let headers = &self.header_lists[self.rng.usize(..self.header_lists.len())];
        output.extend_from_slice(headers.http1_suffix.as_bytes());
        if let Some(address) = self.next_address() {
            output.truncate(output.len() - "\r\n".len());
            for part in [b"X-Forwarded-For: ", &address[..], b"\r\n\r\n"] {
                output.extend_from_slice(part);
            }
        }
        Some(expected)
    }

    /// Like `write_http1_request`, on a new stream of `session`.
    pub fn write_http2_request(
        &mut self,
        session: &mut Http2Session,
        output: &mut Vec<u8>,
    ) -> Option<()> {
        let mut path = std::mem::take(&mut self.path_buffer);
        path.clear();
        let is_unknown = self.rng.f64() < self.load.unknown_ratio;
        let expected = self.write_path(is_unknown, b"", &mut path)?;
        let address = self.next_address();
        let headers = &self.header_lists[self.rng.usize(..self.header_lists.len())];
        session.write_request(
            &path,
            headers,
            address.as_ref().map(|address| &address[..]),
            expected,
            output,
        );
        self.path_buffer = path;
        Some(())
    }

    /// Appends `prefix` and a path to `output`, or nothing if the keys are exhausted.
    fn write_path(
        &mut self,
        is_unknown: bool,
        prefix: &[u8],
        output: &mut Vec<u8>,
    ) -> Option<ExpectedResponse> {
        let expected = if is_unknown {
            output.extend_from_slice(prefix);
            self.write_unknown_path(output);
            ExpectedResponse::NotFound
        } else {
            let (number, code) = self.next_link()?;
            let number = if self.links.has_single_target {
                0
            } else {
                number as u64
            };
            output.extend_from_slice(prefix);
            output.push(b'/');
            output.extend_from_slice(code.as_bytes());
            ExpectedResponse::Redirect(links::encode_digits(number))
        };
        output.extend_from_slice(self.links.request_suffix.as_bytes());
        Some(expected)
    }

    /// Returns a random visitor's address. All have the same length.
    fn next_address(&mut self) -> Option<[u8; 14]> {
        let (mut address, visitor_count) = (*b"10.100.100.100", self.load.visitor_count);
        let mut visitor = (visitor_count > 0).then(|| self.rng.u32(..visitor_count))?;
        for digit_index in [13, 12, 9, 8, 5, 4] {
            address[digit_index] += (visitor % 10) as u8;
            visitor /= 10;
        }
        Some(address)
    }

    fn write_unknown_path(&mut self, output: &mut Vec<u8>) {
        for _ in 0..self.rng.usize(UNKNOWN_SEGMENT_COUNTS) {
            let length = self.rng.usize(UNKNOWN_SEGMENT_BYTES);
            output.push(b'/');
            output.extend((0..length).map(|_| self.rng.alphanumeric() as u8));
        }
    }

    fn next_link(&mut self) -> Option<(usize, Code)> {
        if self.prefetched_links.is_empty() {
            let codes = &self.links.codes;
            let mut numbers = [None; PREFETCH_BATCH_SIZE];
            numbers.fill_with(|| {
                self.key_distribution
                    .next_link_number(codes.len(), &mut self.rng)
            });
            self.prefetched_links.extend(
                numbers
                    .into_iter()
                    .flatten()
                    .map(|number| (number, codes[number])),
            );
        }
        self.prefetched_links.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn request_size_matches_typical_browser_request() {
        let request_suffixes = build_request_suffixes("127.0.0.1:40000", false);
        let mean_bytes =
            "GET /abcdefg".len() + request_suffixes.concat().len() / request_suffixes.len();
        assert!((520..=580).contains(&mean_bytes), "{mean_bytes} bytes");
    }
}
