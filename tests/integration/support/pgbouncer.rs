//! PgBouncer in transaction mode, which may assign a different server connection to each
//! transaction.

use std::net::TcpStream;

use super::{Postgres, Process, ReservedPort, Sandbox, find_program};

pub struct PgBouncer {
    _process: Process,
    _sandbox: Sandbox,
    _port: ReservedPort,
    url: String,
}

impl PgBouncer {
    /// Starts PgBouncer in front of `server`, with the same credentials.
    pub fn start(server: &Postgres) -> Self {
        let (sandbox, port) = (Sandbox::default(), ReservedPort::reserve());
        let auth_method = server.password().map_or("trust", |_| "scram-sha-256");
        let password = server.password().unwrap_or_default();
        sandbox.write_file("users", &format!("\"carom\" \"{password}\"\n"));
        // Round robin makes a client that depends on session state fail immediately.
        let config = format!(
            "[databases]\n\
             postgres = host=127.0.0.1 port={}\n\
             [pgbouncer]\n\
             listen_addr = 127.0.0.1\n\
             listen_port = {}\n\
             unix_socket_dir =\n\
             auth_type = {auth_method}\n\
             auth_file = users\n\
             pool_mode = transaction\n\
             server_round_robin = 1\n\
             server_login_retry = 1\n",
            server.address().port(),
            port.number(),
        );
        let config = sandbox.write_file("pgbouncer.ini", &config);
        let mut command = sandbox.build_command(find_program("pgbouncer", "pgbouncer"));
        let mut process = sandbox.spawn(command.arg(config));
        let address = port.address();
        process.wait_until("PgBouncer listens", || TcpStream::connect(address).is_ok());
        Self {
            _process: process,
            _sandbox: sandbox,
            _port: port,
            url: server.url_via(&[address]),
        }
    }

    pub fn url(&self) -> String {
        self.url.clone()
    }
}
