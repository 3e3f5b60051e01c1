//! Pebble, a test ACME server, and its DNS stub, which resolves every name to 127.0.0.1. Both listen
//! only on loopback.

use std::fs;
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use super::{Certificates, HttpClient, Process, ReservedPort, Sandbox, find_program, run_command};

pub struct Pebble {
    _processes: [Process; 2],
    /// For ACME, its management API, DNS, and the management API of the DNS stub.
    ports: [ReservedPort; 4],
    certificates: Certificates,
    sandbox: Sandbox,
}

impl Pebble {
    /// Pebble validates HTTP-01 on `http_port` and TLS-ALPN-01 on `tls_port`.
    pub fn start(http_port: u16, tls_port: u16, lifetime_seconds: u32) -> Self {
        let (sandbox, certificates) = (Sandbox::default(), Certificates::generate());
        let ports = std::array::from_fn(|_| ReservedPort::reserve());
        let [acme, management, dns, dns_management] =
            ports.each_ref().map(|port| port.address().to_string());

        let mut command = sandbox.build_command(find_program("pebble-challtestsrv", "pebble"));
        command.args(["-dns01", &dns, "-management", &dns_management]);
        command.args(["-defaultIPv6=", "-http01=", "-https01=", "-tlsalpn01="]);
        let mut dns_process = sandbox.spawn(&mut command);

        let config = json!({ "pebble": {
            "listenAddress": acme,
            "managementListenAddress": management,
            "certificate": sandbox.copy_path(&certificates.certificate_path("address"), "server.crt"),
            "privateKey": sandbox.copy_path(&certificates.key_path("address"), "server.key"),
            "httpPort": http_port,
            "tlsPort": tls_port,
            "certificateValidityPeriod": lifetime_seconds,
        } });
        let config_path = sandbox.write_file("config.json", &config.to_string());
        let mut command = sandbox.build_command(find_program("pebble", "pebble"));
        command.arg("-config").arg(config_path);
        command.args(["-dnsserver", &dns]).envs([
            ("PEBBLE_VA_NOSLEEP", "1"),
            ("PEBBLE_WFE_NONCEREJECT", "0"),
            ("PEBBLE_AUTHZREUSE", "0"),
        ]);
        let mut acme_process = sandbox.spawn(&mut command);

        let is_listening = |port: &ReservedPort| TcpStream::connect(port.address()).is_ok();
        acme_process.wait_until("Pebble listens", || ports[..2].iter().all(is_listening));
        dns_process.wait_until("the DNS stub listens", || {
            ports[2..].iter().all(is_listening)
        });
        let pebble = Self {
            _processes: [acme_process, dns_process],
            ports,
            certificates,
            sandbox,
        };
        fs::write(pebble.root_path(), pebble.fetch_certificate("roots")).unwrap();
        pebble
    }

    pub fn directory_url(&self) -> String {
        format!("https://{}/dir", self.ports[0].address())
    }

    /// The flags of `carom serve` that select this server.
    pub fn build_flags(&self) -> [String; 5] {
        let ca_path = self.certificates.certificate_path("ca");
        [
            "--acme".into(),
            "--acme-directory".into(),
            self.directory_url(),
            "--acme-ca-file".into(),
            ca_path.to_str().unwrap().into(),
        ]
    }

    /// The PEM file of the root that issued certificates chain to.
    pub fn root_path(&self) -> PathBuf {
        self.sandbox.path("root.crt")
    }

    /// Returns the first PEM certificate of `collection`, which is `roots` or `intermediates`.
    pub fn fetch_certificate(&self, collection: &str) -> String {
        let mut command = Command::new(find_program("curl", "curl"));
        command.args(["--silent", "--show-error", "--fail", "--noproxy", "*"]);
        command.arg(format!(
            "https://{}/{collection}/0",
            self.ports[1].address()
        ));
        run_command((command.arg("--cacert")).arg(self.certificates.certificate_path("ca")))
    }

    /// Selects whether DNS queries for `host` fail with SERVFAIL.
    pub fn set_dns_failure(&self, host: &str, should_fail: bool) {
        let path = if should_fail {
            "/set-servfail"
        } else {
            "/clear-servfail"
        };
        let client = HttpClient::new(self.ports[3].address());
        (client.post(path, &json!({ "host": host }))).expect_status(200);
    }

    pub fn count_orders(&self) -> usize {
        self.count_log_lines("Added order")
    }

    pub fn count_accounts(&self) -> usize {
        self.count_log_lines("accounts in memory")
    }

    fn count_log_lines(&self, text: &str) -> usize {
        let log = fs::read_to_string(self.sandbox.path("log")).unwrap();
        log.matches(text).count()
    }
}
