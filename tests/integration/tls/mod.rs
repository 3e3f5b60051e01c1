//! The TLS listener, with rustls, OpenSSL, curl and Chromium as clients.

mod certificates;
mod connections;
mod plain_port;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

use crate::support::{Node, NodeBuilder, TEST_TIMEOUT, find_program};

const TARGET_URL: &str = "https://example.com/";

type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A certificate authority that issues certificates for any names, as files.
struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

impl Authority {
    fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (params.distinguished_name).push(DnType::CommonName, "authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self {
            issuer,
            directory: TempDir::new().unwrap(),
        };
        fs::write(authority.get_path("ca.crt"), authority.issuer.pem()).unwrap();
        authority
    }

    fn get_path(&self, file_name: &str) -> PathBuf {
        self.directory.path().join(file_name)
    }

    /// Writes `STEM.crt` and `STEM.key`, and returns the certificate.
    fn issue_certificate(&self, stem: &str, names: &[&str]) -> CertificateDer<'static> {
        let key = KeyPair::generate().unwrap();
        let params =
            CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string())));
        let certificate = params.unwrap().signed_by(&key, &self.issuer).unwrap();
        fs::write(self.get_path(&format!("{stem}.key")), key.serialize_pem()).unwrap();
        fs::write(self.get_path(&format!("{stem}.crt")), certificate.pem()).unwrap();
        certificate.der().clone()
    }

    fn configure_node(&self, stems: &[&str]) -> NodeBuilder {
        let files = stems.iter().flat_map(|stem| {
            [("cert", "crt"), ("key", "key")].map(|(flag, extension)| {
                format!(
                    "--tls-{flag}={}",
                    self.get_path(&format!("{stem}.{extension}")).display()
                )
            })
        });
        Node::builder()
            .args(["--tls-listen", "127.0.0.1:0"])
            .args(files)
    }

    /// A node with one certificate, for `localhost` and `127.0.0.1`.
    fn start_node(&self, flags: &[&str]) -> Node {
        self.issue_certificate("server", &["localhost", "127.0.0.1"]);
        self.configure_node(&["server"])
            .args(flags.to_vec())
            .start()
    }

    fn build_client_config(&self) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth()
    }

    fn connect(&self, node: &Node, host: &str) -> TlsStream {
        open_tls_stream(
            self.build_client_config().into(),
            get_tls_address(node),
            host,
        )
    }

    fn build_curl_command(&self) -> Command {
        let mut command = Command::new(find_program("curl", "curl"));
        command.args(["--silent", "--show-error", "--noproxy", "*", "--cacert"]);
        command.arg(self.get_path("ca.crt"));
        command
    }
}

fn get_tls_address(node: &Node) -> SocketAddr {
    let fields = node.wait_for_log("tlsAddress").fields;
    fields["tlsAddress"].as_str().unwrap().parse().unwrap()
}

/// The handshake starts with the first read or write.
fn open_tls_stream(config: Arc<ClientConfig>, address: SocketAddr, host: &str) -> TlsStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    socket.set_nodelay(true).unwrap();
    let connection = ClientConnection::new(config, host.to_owned().try_into().unwrap());
    StreamOwned::new(connection.unwrap(), socket)
}

fn build_request(path: &str) -> String {
    format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n")
}

/// Sends `request`, and returns the response's head. Its body, if any, is discarded.
fn exchange_request(stream: &mut (impl Read + Write), request: &str) -> String {
    stream.write_all(request.as_bytes()).unwrap();
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert!(reader.read_line(&mut head).unwrap() > 0, "{head}");
    }
    head
}

#[track_caller]
fn assert_redirects(stream: &mut TlsStream, code: &str) {
    let head = exchange_request(stream, &build_request(code));
    assert!(
        head.starts_with("HTTP/1.1 302") && head.contains(TARGET_URL),
        "{head}"
    );
}
