//! Automatic certificates. Each test has its own Pebble, and uses only hosts below `.test`.

mod clients;
mod failures;
mod issuance;

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use serde_json::{Value, json};

use crate::support::helpers::get_stores;
use crate::support::{
    Backend, Node, NodeBuilder, Pebble, ReservedPort, TEST_TIMEOUT, build_carom_command,
    run_command, wait_for_value,
};

const BASE_HOST: &str = "go.carom.test";
const DOMAIN: &str = "brand.carom.test";
const LONG_LIFETIME_SECONDS: u32 = 90 * 86_400;

/// The challenge that Pebble can validate. The port of the other one refuses connections.
#[derive(Clone, Copy, PartialEq)]
enum Challenge {
    Http,
    TlsAlpn,
}

/// A Pebble, and the ports of the one node that it can reach.
struct Testbed {
    pebble: Pebble,
    http_port: ReservedPort,
    tls_port: ReservedPort,
    _closed_port: ReservedPort,
}

impl Testbed {
    fn start(challenge: Challenge, lifetime_seconds: u32) -> Self {
        let [http_port, tls_port, closed_port] = std::array::from_fn(|_| ReservedPort::reserve());
        let [validated_http_port, validated_tls_port] = match challenge {
            Challenge::Http => [&http_port, &closed_port],
            Challenge::TlsAlpn => [&closed_port, &tls_port],
        }
        .map(ReservedPort::number);
        Self {
            pebble: Pebble::start(validated_http_port, validated_tls_port, lifetime_seconds),
            http_port,
            tls_port,
            _closed_port: closed_port,
        }
    }

    fn base_url(&self) -> String {
        format!("https://{BASE_HOST}:{}", self.tls_port.number())
    }

    /// Configures the node that Pebble reaches.
    fn configure_node(&self, builder: NodeBuilder) -> NodeBuilder {
        self.configure_other_node(builder, &self.tls_port)
            .args(["--listen", &self.http_port.address().to_string()])
    }

    fn configure_other_node(&self, builder: NodeBuilder, tls_port: &ReservedPort) -> NodeBuilder {
        (builder.args(self.pebble.build_flags()))
            .args(["--base-url", &self.base_url()])
            .args(["--tls-listen", &tls_port.address().to_string()])
    }

    /// Returns the leaf certificate that `address` serves, if it is valid for `host`.
    fn fetch_leaf(&self, address: SocketAddr, host: &str) -> Option<Vec<u8>> {
        let mut roots = RootCertStore::empty();
        let root = CertificateDer::from_pem_file(self.pebble.root_path()).unwrap();
        roots.add(root).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let config = ClientConfig::builder_with_provider(provider.into());
        let config =
            (config.with_safe_default_protocol_versions().unwrap()).with_root_certificates(roots);
        let server_name = host.to_owned().try_into().unwrap();
        let mut connection =
            ClientConnection::new(Arc::new(config.with_no_client_auth()), server_name).unwrap();
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        connection.complete_io(&mut stream).ok()?;
        Some(connection.peer_certificates()?[0].to_vec())
    }

    /// Waits until the reachable node serves a valid leaf for `host` other than `previous_leaf`.
    #[track_caller]
    fn wait_for_new_leaf(&self, host: &str, previous_leaf: &[u8]) -> Vec<u8> {
        wait_for_value(&format!("a new certificate for {host}"), || {
            (self.fetch_leaf(self.tls_port.address(), host)).filter(|leaf| leaf != previous_leaf)
        })
    }

    #[track_caller]
    fn wait_for_leaf(&self, host: &str) -> Vec<u8> {
        self.wait_for_new_leaf(host, &[])
    }
}

#[track_caller]
fn add_domain(node: &Node, host: &str) {
    let domain = json!({ "host": host });
    (node.api_client().post("/api/v1/domains", &domain)).expect_status(201);
}

/// Returns the entry of `host` in the API's list of certificates, or null.
#[track_caller]
fn get_status(node: &Node, host: &str) -> Value {
    let response = node.api_client().get("/api/v1/certificates");
    let list = response.expect_status(200).json();
    let mut statuses = list["certificates"].as_array().unwrap().iter();
    (statuses.find(|status| status["host"] == host).cloned()).unwrap_or_default()
}

#[track_caller]
fn request_renewal(node: &Node, host: &str) {
    let path = format!("/api/v1/certificates/{host}/renew");
    let response = node.api_client().send_request("POST", &path, None);
    response.unwrap().expect_status(202);
}

/// Runs a command on the database of `node`, and returns its stdout.
#[track_caller]
fn run_cli(backend: &Backend, node: &Node, arguments: &[&str]) -> String {
    let mut command = build_carom_command();
    match get_stores(backend) {
        Some((postgres, _)) => command.env("CAROM_DATABASE", postgres.url()),
        None => command.env("CAROM_DATA_DIR", node.data_dir()),
    };
    run_command(command.args(arguments))
}
