//! A real node without sockets, for the benchmarks and the allocation tests.

use std::net::Ipv4Addr;
use std::time::{Instant, SystemTime};

use carom::cache::EntryClass;
use carom::cli::ServeArgs;
use carom::model::CacheRecord;
use carom::node::{NodeComponents, Router};
use carom::server::{ConnectionState, Engine, Handler, ListenerKind, ServerConfig};
use clap::Parser;
use tempfile::TempDir;

/// Builds a typical browser request for `/code`: 550 bytes for a 7-character code.
pub fn build_browser_request(code: &str) -> Vec<u8> {
    let lines = [
        &format!("GET /{code} HTTP/1.1"),
        "Host: s.example.com",
        "Connection: keep-alive",
        "Upgrade-Insecure-Requests: 1",
        "User-Agent: Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 \
         (KHTML, like Gecko) Chrome/151.0.0.0 Safari/537.36",
        "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,\
         */*;q=0.8",
        "Sec-Fetch-Site: cross-site",
        "Sec-Fetch-Mode: navigate",
        "Sec-Fetch-User: ?1",
        "Sec-Fetch-Dest: document",
        "Referer: https://news.example.org/story/4711/comments",
        "Accept-Encoding: gzip, deflate, br, zstd",
        "Accept-Language: en-US,en;q=0.9",
        "\r\n",
    ];
    lines.join("\r\n").into_bytes()
}

#[derive(Parser)]
struct ServeCommand {
    #[command(flatten)]
    args: ServeArgs,
}

/// An in-process node on SQLite.
pub struct Node {
    components: NodeComponents,
    server_config: ServerConfig,
    _data_directory: TempDir,
}

impl Node {
    pub fn start(flags: &[&str]) -> Self {
        let data_directory = TempDir::with_prefix("carom-").unwrap();
        let data_flag = format!("--data-dir={}", data_directory.path().display());
        // The empty flags override any stores configured in the environment.
        let default_flags = ["serve", &data_flag, "--database=", "--redis="];
        let serve = ServeCommand::parse_from(default_flags.iter().chain(flags));
        let config = serve.args.into_config().unwrap();
        let server_config = config.server.clone();
        let mut components = NodeComponents::build(config).unwrap();
        assert!(components.try_connect().unwrap());
        Self {
            components,
            server_config,
            _data_directory: data_directory,
        }
    }

    /// Inserts a link directly into the LRU.
    pub fn cache_link(&self, code: &str, id: i64, expires_at: Option<i64>) {
        let url = format!("https://example.com/articles/{id:058}");
        let mut record = Vec::new();
        let link = CacheRecord::Link {
            id,
            expires_at,
            url: url.as_bytes(),
        };
        link.encode(&mut record);
        let cache = &self.components.resolver().tiers().cache;
        cache.insert(code.as_bytes(), &record, EntryClass::Link);
    }

    /// Creates a new engine with one connection.
    pub fn connect(&self) -> Connection {
        let engine = Engine::new(self.components.create_router(), &self.server_config);
        let state = engine.open_connection(0, Ipv4Addr::LOCALHOST.into(), ListenerKind::Public);
        Connection { engine, state }
    }

    /// Flushes pending clicks before the data directory is deleted.
    pub fn stop(self) {
        self.components.stop();
    }
}

pub struct Connection {
    pub engine: Engine<Router>,
    pub state: ConnectionState,
}

impl Connection {
    /// Runs one event loop iteration for a single cache hit, without the system calls.
    #[inline]
    pub fn serve_hit(&mut self, request: &[u8]) {
        self.engine.set_time(Instant::now(), SystemTime::now());
        self.engine.prefetch_paths(request);
        self.engine.handle_input(&mut self.state, request);
        assert!(self.engine.output().starts_with(b"HTTP/1.1 302"));
        self.engine.mark_sent(Instant::now());
        self.engine.handler_mut().end_iteration();
    }
}
