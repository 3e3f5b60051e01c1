//! A full node on SQLite, without sockets.

use std::sync::{LazyLock, Mutex};
use std::time::{Instant, SystemTime};

use carom::cli::ServeArgs;
use carom::node::{NodeComponents, Router};
use carom::server::Engine;
use clap::{Args, Command, FromArgMatches};

use crate::run_connection;

pub const API_KEY: &str = "a-key-for-fuzzing-only";

static NODE: LazyLock<Mutex<(Engine<Router>, NodeComponents)>> = LazyLock::new(|| {
    let data_dir = std::env::temp_dir().join(format!("carom-fuzz-{}", std::process::id()));
    let flags = [
        "carom",
        "--api-key",
        API_KEY,
        "--cache-size=1MiB",
        "--data-dir",
        data_dir.to_str().unwrap(),
    ];
    let flags = ServeArgs::augment_args(Command::new("carom"))
        .mut_args(|flag| flag.env(None))
        .get_matches_from(flags);
    let config = ServeArgs::from_arg_matches(&flags)
        .unwrap()
        .into_config()
        .unwrap();
    let mut components = NodeComponents::build(config.clone()).unwrap();
    assert!(components.try_connect().unwrap());
    Mutex::new((
        Engine::new(components.create_router(), &config.server),
        components,
    ))
});

pub struct ParsedResponse {
    pub status: u16,
    head: String,
    pub body: String,
}

impl ParsedResponse {
    pub fn get_header(&self, name: &str) -> Option<&str> {
        (self.head.split("\r\n")).find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// Sends `request_line` (method and path) with the admin key and `headers`, each terminated by
/// CRLF. Asserts that the status is not a server error other than 503.
pub fn send_request(request_line: &str, headers: &str, body: &[u8]) -> ParsedResponse {
    let length = body.len();
    let head = format!(
        "{request_line} HTTP/1.0\r\nAuthorization: Bearer {API_KEY}\r\n{headers}Content-Length: {length}\r\n\r\n"
    );
    let engine = &mut NODE.lock().unwrap().0;
    engine.set_time(Instant::now(), SystemTime::now());
    let response = String::from_utf8(run_connection(
        engine,
        [&[head.as_bytes(), body].concat()[..]],
    ))
    .unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    let status = head[9..12].parse().unwrap();
    // A store timeout on a loaded machine returns 503.
    assert!(status < 500 || status == 503, "{response}");
    ParsedResponse {
        status,
        head: head.into(),
        body: body.into(),
    }
}

/// Creates a link for a fuzz target, retrying on 503.
pub fn create_link(link: &str) {
    while send_request("POST /api/v1/urls", "", link.as_bytes()).status == 503 {}
}
