//! A blocking HTTP client and a test server on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use carom::server::{Listeners, Server, ServerCapacity, ServerConfig, ServerStats};

use crate::mock_handler::{MockHandler, TEST_TIMEOUT};

pub fn format_get(target: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: h\r\n\r\n")
}

/// Formats the head of a `POST` with the additional header line `header`.
pub fn format_post(target: &str, header: &str) -> String {
    format!("POST {target} HTTP/1.1\r\nHost: h\r\n{header}\r\n\r\n")
}

pub fn format_post_with_body(target: &str, body: &str) -> String {
    format_post(target, &format!("Content-Length: {}", body.len())) + body
}

#[derive(Debug)]
pub struct ParsedResponse {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl ParsedResponse {
    /// Reads one response. Returns `None` at a clean end of stream.
    pub fn read_from(reader: &mut impl BufRead) -> Option<Self> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head).unwrap() == 0 {
                assert_eq!(head, "", "the stream ended inside a head");
                return None;
            }
        }
        let status = head.strip_prefix("HTTP/1.1 ").unwrap()[..3]
            .parse()
            .unwrap();
        let mut response = Self {
            status,
            head,
            body: String::new(),
        };
        let mut body = vec![
            0;
            response
                .get_header("Content-Length")
                .map_or(0, |length| length.parse().unwrap())
        ];
        reader.read_exact(&mut body).unwrap();
        response.body = String::from_utf8(body).unwrap();
        Some(response)
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.head
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn has_connection_close(&self) -> bool {
        self.get_header("Connection") == Some("close")
    }

    pub fn is_retryable_503(&self) -> bool {
        self.status == 503 && self.get_header("Retry-After").is_some()
    }
}

pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn stream(&self) -> &TcpStream {
        self.0.get_ref()
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.stream().write_all(bytes.as_ref()).unwrap();
        self
    }

    #[track_caller]
    pub fn read_response(&mut self) -> ParsedResponse {
        ParsedResponse::read_from(&mut self.0).expect("a response before the connection closes")
    }

    #[track_caller]
    pub fn get(&mut self, target: &str) -> ParsedResponse {
        self.send(format_get(target)).read_response()
    }

    /// Returns whether the server closes the connection cleanly without sending another response.
    pub fn is_closed(&mut self) -> bool {
        ParsedResponse::read_from(&mut self.0).is_none()
    }
}

pub struct TestServer {
    pub server: Server,
    pub handler: MockHandler,
    pub public_address: SocketAddr,
    pub admin_address: SocketAddr,
}

impl TestServer {
    pub fn start(workers: usize) -> Self {
        Self::with_config(
            ServerConfig {
                loop_count: workers,
                ..ServerConfig::default()
            },
            ServerCapacity::default(),
        )
    }

    pub fn with_config(config: ServerConfig, capacity: ServerCapacity) -> Self {
        let listeners =
            Listeners::open(make_ephemeral_address(), Some(make_ephemeral_address())).unwrap();
        let (public_address, admin_address) =
            (listeners.public_addr(), listeners.admin_addr().unwrap());
        let handler = MockHandler::new();
        let stats = ServerStats::new(config.loop_count, capacity);
        let server =
            Server::start_with_limit(capacity.max_connections, listeners, config, stats, || {
                handler.clone()
            })
            .unwrap();
        Self {
            server,
            handler,
            public_address,
            admin_address,
        }
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.public_address)
    }

    /// Opens a connection and completes one request on it.
    pub fn connect_established(&self) -> Client {
        let mut client = self.connect();
        assert_eq!(client.get("/hit").status, 302);
        client
    }

    /// Waits until the event loops sleep between ticks, which a busy-waiting loop never does.
    pub fn wait_until_idle(&self) {
        let stats = &self.handler.stats;
        wait_until("the event loops are idle", || {
            let (initial_iterations, initial_ticks) = (
                stats.iteration_count.load(SeqCst),
                stats.tick_count.load(SeqCst),
            );
            wait_until("the event loops tick", || {
                stats.tick_count.load(SeqCst) >= initial_ticks + 2
            });
            stats.iteration_count.load(SeqCst) - initial_iterations <= 4
        });
    }
}

pub fn make_ephemeral_address() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition() {
        assert!(
            Instant::now() < deadline,
            "timed out waiting until {description}"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}
