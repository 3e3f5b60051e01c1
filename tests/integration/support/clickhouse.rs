//! A ClickHouse server with only its HTTP interface, on loopback.

use std::net::TcpStream;

use super::{HttpClient, Process, ReservedPort, Sandbox, find_program};

const USERS_CONFIG: &str = "<yandex><profiles><default/></profiles><quotas><default/></quotas>\
    <users><default><password>secret</password><networks><ip>127.0.0.1</ip></networks>\
    <profile>default</profile><quota>default</quota></default></users></yandex>";

/// Its one user is `default`, with the password `secret`.
pub struct ClickHouse {
    process: Option<Process>,
    sandbox: Sandbox,
    port: ReservedPort,
}

impl ClickHouse {
    pub fn start() -> Self {
        let (sandbox, port) = (Sandbox::default(), ReservedPort::reserve());
        let config = format!(
            "<yandex><listen_host>127.0.0.1</listen_host><http_port>{}</http_port>\
             <path>{root}/data/</path><tmp_path>{root}/tmp/</tmp_path>\
             <users_config>users.xml</users_config><mark_cache_size>1000000</mark_cache_size>\
             <logger><level>warning</level><console>1</console></logger></yandex>",
            port.number(),
            root = sandbox.root().display(),
        );
        sandbox.write_file("config.xml", &config);
        sandbox.write_file("users.xml", USERS_CONFIG);
        let mut server = Self {
            process: None,
            sandbox,
            port,
        };
        server.restart();
        server
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        let program = find_program("clickhouse-server", "clickhouse-server");
        let mut command = self.sandbox.build_command(program);
        command
            .arg("--config-file")
            .arg(self.sandbox.path("config.xml"));
        let (process, address) = (
            self.process.insert(self.sandbox.spawn(&mut command)),
            self.port.address(),
        );
        process.wait_until("ClickHouse listens", || TcpStream::connect(address).is_ok());
    }

    /// Returns the URL of the HTTP interface, with credentials and `query`.
    pub fn url(&self, query: &str) -> String {
        format!("http://default:secret@{}/?{query}", self.port.address())
    }

    #[track_caller]
    pub fn run_query(&self, sql: &str) -> String {
        let client = HttpClient::new(self.port.address());
        let response = client.send_request("POST", "/?password=secret", Some(sql.as_bytes()));
        response.unwrap().expect_status(200).text()
    }
}
