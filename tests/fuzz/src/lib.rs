//! Shared code of the HTTP fuzz targets: a connection without a socket, and a handler that echoes
//! the parsed request.

pub mod node;

use std::net::IpAddr;
use std::time::{Duration, Instant, UNIX_EPOCH};

use carom::metrics::ResponseSource;
use carom::server::message::{Request, Response};
use carom::server::{
    Engine, Handled, Handler, ListenerKind, RequestContext, ServerConfig, WakeupBatch,
};

/// The only trusted proxy, and the peer of every connection.
pub const PROXY_ADDRESS: [u8; 4] = [10, 0, 0, 1];
pub const FINAL_REQUEST: &[u8] = b"GET /last HTTP/1.1\r\nHost: h\r\n\r\n";

const CONTINUE_RESPONSE: &str = "HTTP/1.1 100 Continue\r\n\r\n";
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(3600);

/// The observable result of one connection.
#[derive(Debug, Default, PartialEq)]
pub struct Transcript {
    /// Excludes `100 Continue`, which is sent only if the body arrives after the head.
    pub output: String,
    pub statuses: Vec<u16>,
    pub clients: Vec<IpAddr>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ResponseMode {
    /// Echoes the request immediately, after a suspension, or through a deferred responder, depending
    /// on the path length.
    Echo,
    /// Echoes the request immediately in a header, so that no window applies.
    Empty,
}

struct EchoHandler(Transcript, ResponseMode);

impl Handler for EchoHandler {
    type ResumeValue = ();

    fn handle_request(&mut self, request: &Request, mut context: RequestContext<()>) -> Handled {
        let Request { path, query, .. } = *request;
        assert!(path.starts_with('/') || path == "*");
        assert!(!path.contains(['?', '#']));
        let mut target = path.bytes().chain(query.unwrap_or_default().bytes());
        assert!(target.all(|byte| byte != b' ' && !byte.is_ascii_control()));
        assert!(request.header_values("content-length").count() <= 1);
        if let Some(length) = request.header("content-length") {
            assert_eq!(request.header("transfer-encoding"), None);
            assert_eq!(
                str::from_utf8(length).unwrap().parse(),
                Ok(request.body.len())
            );
        }

        let wakeups = &mut WakeupBatch::default();
        if self.1 == ResponseMode::Echo
            && path.len() % 3 == 1
            && context.take_resume_value().is_none()
        {
            let (resumer, handled) = context.suspend_request(COMPLETION_TIMEOUT);
            resumer.resume_request((), wakeups);
            return handled;
        }
        self.0.clients.push(context.client_ip(request));
        let parts = [
            request.host.unwrap_or(b"-"),
            request.user_agent,
            request.body,
        ];
        let echo_body = format!(
            "{:?} {path} {query:?} {:?}",
            request.method,
            parts.map(String::from_utf8_lossy)
        );
        if self.1 == ResponseMode::Empty {
            return context.write_response(
                ResponseSource::Other,
                &Response::new(200).header("Echo", echo_body),
            );
        }
        let response = Response::new(200).body("text/plain", echo_body.into_bytes());
        if path.len() % 3 == 0 {
            let (responder, handled) =
                context.defer_response(ResponseSource::Api, COMPLETION_TIMEOUT);
            responder.send_response(response, wakeups);
            return handled;
        }
        context.write_response(ResponseSource::Other, &response)
    }

    fn check_body_limit(&mut self, _: &Request, _: ListenerKind) -> Result<usize, Response> {
        Ok(carom::server::message::limits::MAX_BODY_BYTES)
    }

    fn record_response(&mut self, _: ResponseSource, status: u16, _: Duration) {
        self.0.statuses.push(status);
    }

    fn end_iteration(&mut self) {}

    fn handle_tick(&mut self) {}
}

/// Feeds `reads` to one connection, closes its input, and returns all output.
pub fn run_connection<'a, H: Handler>(
    engine: &mut Engine<H>,
    reads: impl IntoIterator<Item = &'a [u8]>,
) -> Vec<u8> {
    let mut connection = engine.open_connection(0, PROXY_ADDRESS.into(), ListenerKind::Public);
    let mut output = Vec::new();
    for read in reads.into_iter().map(Some).chain([None]) {
        match read {
            Some(bytes) => engine.handle_input(&mut connection, bytes),
            None => engine.handle_eof(&mut connection),
        }
        loop {
            output.extend_from_slice(engine.output());
            engine.mark_sent(Instant::now());
            engine.handler_mut().end_iteration();
            engine.collect_completions();
            if let Some(completion) = engine.pop_completion() {
                engine.apply_completion(&mut connection, completion);
            } else if connection.has_pending_request() {
                std::thread::sleep(Duration::from_micros(100));
            } else if connection.has_backlog() {
                engine.process_backlog(&mut connection);
            } else {
                break;
            }
        }
    }
    assert!(connection.is_finished());
    engine.close_connection(connection);
    output
}

/// Returns the transcript for `bytes`, and asserts that it is the same for a single read, one-byte
/// reads and random splits.
pub fn record_transcript(bytes: &[u8], proxy_protocol: bool) -> Transcript {
    record_transcript_in_mode(bytes, proxy_protocol, ResponseMode::Echo)
}

pub fn record_transcript_in_mode(
    bytes: &[u8],
    proxy_protocol: bool,
    mode: ResponseMode,
) -> Transcript {
    let run_reads = |reads| run_echo_connection(reads, proxy_protocol, mode).0;
    let expected = run_reads(vec![bytes]);
    assert_eq!(run_reads(bytes.chunks(1).collect()), expected);
    assert_eq!(run_reads(split_randomly(bytes)), expected);
    expected
}

/// Returns the transcript and the raw output of one connection.
pub fn run_echo_connection(
    reads: Vec<&[u8]>,
    proxy_protocol: bool,
    mode: ResponseMode,
) -> (Transcript, Vec<u8>) {
    let config = ServerConfig {
        trusted_proxies: vec![IpAddr::from(PROXY_ADDRESS).into()],
        proxy_protocol,
        ..ServerConfig::default()
    };
    let mut engine = Engine::new(EchoHandler(Transcript::default(), mode), &config);
    engine.set_time(Instant::now(), UNIX_EPOCH);
    let output = run_connection(&mut engine, reads);
    let transcript = Transcript {
        output: String::from_utf8_lossy(&output).replace(CONTINUE_RESPONSE, ""),
        ..std::mem::take(&mut engine.handler_mut().0)
    };
    (transcript, output)
}

/// The split depends only on `bytes`.
pub fn split_randomly(bytes: &[u8]) -> Vec<&[u8]> {
    let mut rng = fastrand::Rng::with_seed(bytes.iter().map(|&byte| u64::from(byte)).sum());
    bytes.split_inclusive(|_| rng.u8(..) < 12).collect()
}
