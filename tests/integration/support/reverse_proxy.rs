//! HAProxy and nginx in front of two nodes, using the configurations in `deploy/`.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use super::{Certificates, Process, ReservedPort, Sandbox, find_program, run_command};

const HAPROXY_CONFIG: &str = include_str!("../../../deploy/haproxy.cfg");
const NGINX_CONFIG: &str = include_str!("../../../deploy/nginx.conf");
const NGINX_FLAT_CONFIG: &str = include_str!("../../../deploy/nginx-flat.conf");

pub struct ReverseProxy {
    _process: Process,
    _sandbox: Sandbox,
    port: ReservedPort,
    /// The public and the admin HTTPS port.
    tls_ports: Option<[ReservedPort; 2]>,
}

impl ReverseProxy {
    pub fn start_haproxy(nodes: [SocketAddr; 2]) -> Self {
        Self::start_haproxy_with(HAPROXY_CONFIG, nodes, &[])
    }

    /// For nodes of 0.1.0, which do not accept HTTP/2.
    pub fn start_haproxy_with_http1(nodes: [SocketAddr; 2]) -> Self {
        Self::start_haproxy_with(&HAPROXY_CONFIG.replace("proto h2 ", ""), nodes, &[])
    }

    /// Serves the certificate `address`. `admin_nodes` are the nodes' admin addresses.
    pub fn start_haproxy_with_tls(
        nodes: [SocketAddr; 2],
        admin_nodes: [SocketAddr; 2],
        certificates: &Certificates,
    ) -> Self {
        let tls_ports = [(); 2].map(|()| ReservedPort::reserve());
        let pem_file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&pem_file, read_key_pair(certificates)).unwrap();
        let variables = [
            ("PROXY_CERTIFICATE", pem_file.path().display().to_string()),
            ("PROXY_TLS_LISTEN", tls_ports[0].address().to_string()),
            ("PROXY_ADMIN_LISTEN", tls_ports[1].address().to_string()),
            ("PROXY_ADMIN_NODE_1", admin_nodes[0].to_string()),
            ("PROXY_ADMIN_NODE_2", admin_nodes[1].to_string()),
        ];
        Self {
            tls_ports: Some(tls_ports),
            ..Self::start_haproxy_with(HAPROXY_CONFIG, nodes, &variables)
        }
    }

    /// Starts HAProxy in TCP mode. `option` selects the PROXY protocol header that it sends.
    pub fn start_tcp_proxy(node: SocketAddr, option: &str) -> Self {
        let config = format!(
            "listen tunnel\n mode tcp\n maxconn 100\n timeout connect 1m\n timeout client 1m\n \
             timeout server 1m\n bind \"$PROXY_LISTEN\"\n server node {node} {option}\n"
        );
        Self::start_haproxy_with(&config, [node; 2], &[])
    }

    /// Starts HAProxy to forward requests unchanged over HTTP/2. If the node is unreachable, it closes
    /// the client's connection without a response.
    pub fn start_http2_gateway(node: SocketAddr) -> Self {
        let config = format!(
            "global\n tune.bufsize 262144\n nbthread 1\nlisten gateway\n mode http\n maxconn 1000\n timeout connect 1m\n \
             timeout client 2m\n timeout server 2m\n retries 0\n http-reuse always\n \
             errorfile 502 /dev/null\n errorfile 503 /dev/null\n \
             bind \"$PROXY_LISTEN\"\n server node {node} proto h2\n"
        );
        Self::start_haproxy_with(&config, [node; 2], &[])
    }

    pub fn start_nginx(nodes: [SocketAddr; 2]) -> Self {
        Self::start_nginx_with_tls(nodes, nodes, &Certificates::generate())
    }

    /// Like [`Self::start_haproxy_with_tls`].
    pub fn start_nginx_with_tls(
        nodes: [SocketAddr; 2],
        admin_nodes: [SocketAddr; 2],
        certificates: &Certificates,
    ) -> Self {
        let (tls_ports, key_sandbox) = (
            [(); 2].map(|()| ReservedPort::reserve()),
            Sandbox::default(),
        );
        for name in ["fullchain.pem", "privkey.pem"] {
            key_sandbox.write_file(name, &read_key_pair(certificates));
        }
        let site_config = NGINX_CONFIG
            .replace("8443 ", &format!("{} ", tls_ports[1].number()))
            .replace(
                "listen 443 ",
                &format!("listen {} ", tls_ports[0].address()),
            )
            .replace(
                "/etc/letsencrypt/live/s.example.com",
                key_sandbox.root().to_str().unwrap(),
            )
            .replace("127.0.0.1:8081 ", &format!("{} ", nodes[0]))
            .replace("127.0.0.1:8082 ", &format!("{} ", nodes[1]))
            .replace("127.0.0.1:9091 ", &format!("{} ", admin_nodes[0]))
            .replace("127.0.0.1:9092 ", &format!("{} ", admin_nodes[1]));
        Self {
            tls_ports: Some(tls_ports),
            ..Self::start_nginx_with(&site_config)
        }
    }

    /// The public and the admin HTTPS address.
    pub fn get_tls_addresses(&self) -> [SocketAddr; 2] {
        (self.tls_ports.as_ref().unwrap().each_ref()).map(ReservedPort::address)
    }

    /// nginx that shares one namespace between a node and an application.
    pub fn start_nginx_flat(node: SocketAddr, application: SocketAddr) -> Self {
        let site_config = NGINX_FLAT_CONFIG
            .replace("127.0.0.1:8080;", &format!("{node};"))
            .replace("127.0.0.1:3000;", &format!("{application};"));
        Self::start_nginx_with(&site_config)
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Starts nginx with `site_config` as its `http` block, replacing `listen 80;` with a free port.
    pub fn start_nginx_with(site_config: &str) -> Self {
        let (sandbox, port) = (Sandbox::default(), ReservedPort::reserve());
        let site_config = site_config.replace("listen 80;", &format!("listen {};", port.address()));
        let temp_path_directives = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let config = format!(
            "daemon off; pid pid; error_log stderr; events {{}} \
             http {{ access_log off; {temp_path_directives}\n{site_config} }}"
        );
        let mut command = sandbox.build_command(find_program("nginx", "nginx"));
        command.args(["-e", "stderr", "-p"]).arg(sandbox.root());
        command
            .arg("-c")
            .arg(sandbox.write_file("nginx.conf", &config));
        Self::start(command, sandbox, port)
    }

    fn start_haproxy_with(
        config: &str,
        nodes: [SocketAddr; 2],
        variables: &[(&str, String)],
    ) -> Self {
        let (sandbox, port) = (Sandbox::default(), ReservedPort::reserve());
        fs::write(sandbox.path("haproxy.cfg"), config).unwrap();
        let get_current_id = |flag| run_command(Command::new("id").arg(flag)).trim().to_owned();
        let mut command = Command::new(find_program("haproxy", "haproxy"));
        command.args(["-db", "-f"]).arg(sandbox.path("haproxy.cfg"));
        command.envs(variables.iter().cloned()).envs([
            ("PROXY_LISTEN", port.address().to_string()),
            ("PROXY_NODE_1", nodes[0].to_string()),
            ("PROXY_NODE_2", nodes[1].to_string()),
            ("PROXY_USER", get_current_id("-un")),
            ("PROXY_GROUP", get_current_id("-gn")),
        ]);
        Self::start(command, sandbox, port)
    }

    fn start(mut command: Command, sandbox: Sandbox, port: ReservedPort) -> Self {
        let mut process = sandbox.spawn(&mut command);
        process.wait_until("the proxy listens", || {
            TcpStream::connect(port.address()).is_ok()
        });
        Self {
            _process: process,
            _sandbox: sandbox,
            port,
            tls_ports: None,
        }
    }
}

/// Returns the certificate `address` followed by its key, in PEM.
fn read_key_pair(certificates: &Certificates) -> String {
    [
        certificates.certificate_path("address"),
        certificates.key_path("address"),
    ]
    .map(|path| fs::read_to_string(path).unwrap())
    .concat()
}
