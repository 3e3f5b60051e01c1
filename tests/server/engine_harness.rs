//! Drives one connection through the engine without a socket, on a simulated clock.

use std::time::{Duration, Instant, UNIX_EPOCH};

use carom::server::{ConnectionState, Engine, ListenerKind, ServerConfig};

use crate::loopback::ParsedResponse;
use crate::mock_handler::MockHandler;

pub struct EngineHarness {
    pub handler: MockHandler,
    pub engine: Engine<MockHandler>,
    pub connection: ConnectionState,
    start_time: Instant,
    elapsed: Duration,
    output: Vec<u8>,
}

impl EngineHarness {
    pub fn new() -> Self {
        Self::with_config(&ServerConfig::default(), "192.0.2.1", ListenerKind::Public)
    }

    pub fn with_config(config: &ServerConfig, peer: &str, port: ListenerKind) -> Self {
        let handler = MockHandler::new();
        let mut engine = Engine::new(handler.clone(), config);
        let start_time = Instant::now();
        engine.set_time(start_time, UNIX_EPOCH);
        let connection = engine.open_connection(0, peer.parse().unwrap(), port);
        Self {
            handler,
            engine,
            connection,
            start_time,
            elapsed: Duration::ZERO,
            output: Vec::new(),
        }
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.engine
            .handle_input(&mut self.connection, bytes.as_ref());
        self.run_until_idle()
    }

    pub fn close_input(&mut self) -> &mut Self {
        self.engine.handle_eof(&mut self.connection);
        self.run_until_idle()
    }

    pub fn advance_ms(&mut self, duration_ms: u64) -> &mut Self {
        self.elapsed += Duration::from_millis(duration_ms);
        self.engine
            .set_time(self.start_time + self.elapsed, UNIX_EPOCH + self.elapsed);
        self.engine.handle_timeout(&mut self.connection);
        self.run_until_idle()
    }

    /// Emulates the event loop until it is idle: delivers completions, processes the backlog and
    /// flushes output.
    pub fn run_until_idle(&mut self) -> &mut Self {
        loop {
            self.output.extend_from_slice(self.engine.output());
            self.engine.mark_sent(self.start_time + self.elapsed);
            self.engine.collect_completions();
            if let Some(completion) = self.engine.pop_completion() {
                self.engine
                    .apply_completion(&mut self.connection, completion);
            } else if self.connection.has_backlog() && !self.connection.has_pending_request() {
                self.engine.process_backlog(&mut self.connection);
            } else {
                return self;
            }
        }
    }

    /// Returns the output written since the previous call.
    pub fn take_output(&mut self) -> String {
        String::from_utf8(self.take_bytes()).unwrap()
    }

    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    pub fn take_responses(&mut self) -> Vec<ParsedResponse> {
        let output = self.take_output();
        let mut bytes = output.as_bytes();
        std::iter::from_fn(|| ParsedResponse::read_from(&mut bytes)).collect()
    }

    pub fn take_statuses(&mut self) -> Vec<u16> {
        self.take_responses()
            .iter()
            .map(|response| response.status)
            .collect()
    }

    #[track_caller]
    pub fn take_response(&mut self) -> ParsedResponse {
        let [response] = self
            .take_responses()
            .try_into()
            .expect("exactly one response");
        response
    }
}
