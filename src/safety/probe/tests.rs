//! Tests of the SSRF guard. DNS is mocked, and every connection goes to one mock server on
//! loopback, regardless of its destination address. A documentation network represents the public
//! internet.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use parking_lot::Mutex;
use ureq::unversioned::transport::{ConnectionDetails, TcpConnector};

use super::*;
use crate::model::BlockSource;

const PUBLIC_ADDRESS: &str = "203.0.113.1";

#[derive(Debug, Default)]
struct MockDns {
    has_rebound: AtomicBool,
}

impl Resolver for MockDns {
    fn resolve(&self, uri: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        let addresses = match uri.host().unwrap() {
            "site.example" => vec![PUBLIC_ADDRESS],
            "intranet.example" => vec!["10.0.0.1"],
            "both.example" => vec![PUBLIC_ADDRESS, "::1"],
            "rebinds.example" if self.has_rebound.swap(true, Ordering::Relaxed) => vec!["10.0.0.1"],
            "rebinds.example" => vec![PUBLIC_ADDRESS],
            "gone.example" => return Err(io::Error::from(ErrorKind::NotFound).into()),
            "outage.example" => {
                return Err(io::Error::other("the DNS server is unavailable").into());
            }
            literal => vec![literal.trim_matches(['[', ']'])],
        };
        let mut resolved = self.empty();
        for address in addresses {
            resolved.push(SocketAddr::new(address.parse().unwrap(), 80));
        }
        Ok(resolved)
    }
}

/// Records the requested addresses, and connects to the mock server instead.
#[derive(Debug)]
struct RecordingConnector {
    server_address: SocketAddr,
    requested_addresses: Arc<Mutex<Vec<String>>>,
}

impl Connector for RecordingConnector {
    type Out = <TcpConnector as Connector>::Out;

    fn connect(
        &self,
        original_details: &ConnectionDetails,
        _: Option<()>,
    ) -> Result<Option<Self::Out>, Error> {
        let requested_addresses = original_details
            .addrs
            .iter()
            .map(|address| address.ip().to_string());
        self.requested_addresses.lock().extend(requested_addresses);
        let mut addrs = original_details.resolver.empty();
        addrs.push(self.server_address);
        let details = ConnectionDetails {
            addrs,
            current_time: original_details.current_time.clone(),
            run_connector: original_details.run_connector.clone(),
            register_shutdown: original_details.register_shutdown.clone(),
            ..*original_details
        };
        TcpConnector::default().connect(&details, None)
    }
}

/// Starts a server on which `/404` responds with that status, and `/302?URL` redirects to `URL`.
fn start_mock_server() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let target = &head[0].split(' ').nth(1).unwrap()[1..];
            let (status, location) = target.split_once('?').unwrap_or((target, ""));
            let response_head = match status {
                "long-head" => "HTTP/1.1 404 \r\nPadding: ".to_owned(),
                _ => format!("HTTP/1.1 {status} \r\nLocation: {location}\r\n\r\n"),
            };
            let mut write_result = stream.write_all(response_head.as_bytes());
            while write_result.is_ok() {
                write_result = stream.write_all(&[b'x'; 4096]);
            }
        }
    });
    address
}

/// Returns the outcome, and the addresses that the client attempted to connect to.
fn run_probe(url: &str) -> (ProbeOutcome, Vec<String>) {
    let requested_addresses = Arc::default();
    let connector = RecordingConnector {
        server_address: start_mock_server(),
        requested_addresses: Arc::clone(&requested_addresses),
    };
    let allowed_networks = vec!["203.0.113.0/24".parse().unwrap()];
    let prober = Prober::with_parts(allowed_networks, MockDns::default(), connector);
    let check_rate_limit = |host: &str| match host {
        "busy.example" => Err(Duration::from_secs(1)),
        _ => Ok(()),
    };
    let find_block = |hop: &str| hop.starts_with("http://bad.example").then(build_block);
    let outcome = prober.probe_target(url, check_rate_limit, find_block);
    (outcome, requested_addresses.lock().clone())
}

fn build_block() -> Block {
    Block {
        reason: "bad".into(),
        by: BlockSource::Domains,
        hop: None,
    }
}

fn repeat_public_address(request_count: usize) -> Vec<String> {
    vec![PUBLIC_ADDRESS.to_owned(); request_count]
}

#[test]
fn private_address_is_not_contacted_directly_or_via_redirect() {
    let hosts = "intranet.example both.example 127.0.0.1 0x7f.1 0 [::1] [::ffff:10.0.0.1]";
    for host in hosts.split(' ') {
        let url = format!("http://{host}/200");
        assert_eq!(
            run_probe(&url),
            (ProbeOutcome::Private, repeat_public_address(0)),
            "{host}"
        );
        let hop = format!("http://site.example/302?{url}");
        assert_eq!(
            run_probe(&hop),
            (ProbeOutcome::Private, repeat_public_address(1)),
            "{host}"
        );
    }
}

#[test]
fn dns_rebinding_connects_only_to_validated_address() {
    assert_eq!(
        run_probe("http://rebinds.example/200"),
        (ProbeOutcome::Reachable, repeat_public_address(1))
    );
    assert_eq!(
        run_probe("http://rebinds.example/302?/200"),
        (ProbeOutcome::Private, repeat_public_address(1))
    );
}

#[test]
fn blocked_or_rate_limited_hop_is_not_fetched() {
    let probe_via_redirect = |host| run_probe(&format!("http://site.example/301?//{host}/200"));
    assert_eq!(
        probe_via_redirect("bad.example"),
        (
            ProbeOutcome::Blocked(build_block()),
            repeat_public_address(1)
        )
    );
    assert_eq!(
        probe_via_redirect("busy.example"),
        (
            ProbeOutcome::RateLimited(Duration::from_secs(1)),
            repeat_public_address(1)
        )
    );
}

#[test]
fn redirect_count_and_header_size_are_limited() {
    let chain = format!("http://site.example{}/404", "/302?".repeat(MAX_HOPS + 1));
    assert_eq!(
        run_probe(&chain),
        (ProbeOutcome::Unknown, repeat_public_address(MAX_HOPS + 1))
    );
    assert_eq!(
        run_probe("http://site.example/long-head").0,
        ProbeOutcome::Unknown
    );
    assert_eq!(
        run_probe("http://site.example/302?file:///x"),
        (ProbeOutcome::Unknown, repeat_public_address(1))
    );
}

#[test]
fn only_definitive_errors_mark_target_missing() {
    let probe_outcome = |host_and_path| run_probe(&format!("http://{host_and_path}")).0;
    for host_and_path in ["site.example/404", "site.example/307?/410", "gone.example"] {
        assert!(
            matches!(probe_outcome(host_and_path), ProbeOutcome::Missing(_)),
            "{host_and_path}"
        );
    }
    assert!(matches!(
        probe_outcome("site.example/503"),
        ProbeOutcome::Failing(_)
    ));
    assert_eq!(probe_outcome("site.example/403"), ProbeOutcome::Reachable);
    assert_eq!(probe_outcome("outage.example"), ProbeOutcome::Unknown);
}
