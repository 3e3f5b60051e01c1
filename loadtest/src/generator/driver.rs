//! The load generator's event loop. Each connection is either in `idle_slots` or waiting for
//! responses.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mio::event::Event;
use mio::{Events, Interest, Poll, Token};

use super::requests::RequestWriter;
use super::response_checker::{ExpectedResponse, ResponseChecker, ResponseError};
use super::session::Session;
use super::transport::{ReadBuffers, Transport};
use super::{LoadConfig, LoadResult, Protocol};
use crate::interrupt;
use crate::links::LinkSet;

/// Timeout for the initial connections and for the final responses.
const IO_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_POLL_TIMEOUT: Duration = Duration::from_millis(1);

struct Connection {
    transport: Option<Transport>,
    session: Session,
    /// The received prefix of an incomplete response or frame.
    partial_input: Vec<u8>,
    /// The scheduled send time of the in-flight requests, relative to the start of the run.
    scheduled_at: Duration,
    /// Whether the connection is in `idle_slots`.
    is_idle: bool,
}

impl Connection {
    fn new(protocol: Protocol) -> Self {
        Self {
            transport: None,
            session: Session::new(protocol),
            partial_input: Vec::new(),
            scheduled_at: Duration::ZERO,
            is_idle: true,
        }
    }
}

/// Its connections stay open until it is dropped.
pub struct Driver<'a> {
    load: &'a LoadConfig,
    address: SocketAddr,
    poll: Poll,
    requests: RequestWriter<'a>,
    checker: ResponseChecker,
    connections: Vec<Connection>,
    idle_slots: VecDeque<usize>,
    read_buffers: ReadBuffers,
    output: Vec<u8>,
    started_at: Instant,
    sent_count: u64,
    is_sending: bool,
    load_result: LoadResult,
}

impl<'a> Driver<'a> {
    /// Opens the keep-alive connections before the measurement starts.
    pub fn connect(
        address: SocketAddr,
        host: &str,
        links: &'a LinkSet,
        load: &'a LoadConfig,
    ) -> Result<Self> {
        let mut driver = Self {
            load,
            address,
            poll: Poll::new()?,
            requests: RequestWriter::new(host, links, load),
            checker: ResponseChecker::default(),
            connections: (0..load.connection_count)
                .map(|_| Connection::new(load.protocol))
                .collect(),
            idle_slots: (0..load.connection_count).collect(),
            read_buffers: ReadBuffers::default(),
            output: Vec::new(),
            started_at: Instant::now(),
            sent_count: 0,
            is_sending: true,
            load_result: LoadResult::new(),
        };
        for slot in (0..load.connection_count).filter(|_| !load.should_reconnect) {
            interrupt::ensure_not_interrupted()?;
            let transport =
                Transport::connect(address, load.tls.as_ref(), load.protocol, IO_TIMEOUT)
                    .with_context(|| format!("cannot connect to {address}"))?;
            driver.register_transport(slot, transport)?;
        }
        Ok(driver)
    }

    pub fn run(&mut self) -> Result<LoadResult> {
        let mut events = Events::with_capacity(1024);
        let poll_timeout = if self.load.should_busy_poll {
            Duration::ZERO
        } else {
            MAX_POLL_TIMEOUT
        };
        let mut idle_time = Duration::ZERO;
        self.started_at = Instant::now();
        loop {
            // After an interrupt, still wait for pending responses, or a create could complete
            // after the cleanup.
            self.is_sending &= interrupt::ensure_not_interrupted().is_ok();
            let iteration_start = self.started_at.elapsed();
            let previous_sent_count = self.sent_count;
            self.send_scheduled_requests(iteration_start);
            let is_all_idle = self.idle_slots.len() == self.connections.len();
            if !self.is_sending && is_all_idle || iteration_start > self.load.duration + IO_TIMEOUT
            {
                break;
            }
            match self.poll.poll(&mut events, Some(poll_timeout)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            }
            if !self.load.should_busy_poll
                || events.is_empty() && previous_sent_count == self.sent_count
            {
                idle_time += self.started_at.elapsed() - iteration_start;
            }
            for event in &events {
                let now = self.handle_event(event);
                // A closed loop sends only after all reads, because bursts keep a fast server
                // busier.
                if self.load.rate.is_some() {
                    self.send_scheduled_requests(now);
                }
            }
        }
        interrupt::ensure_not_interrupted()?;
        self.load_result.elapsed = self.started_at.elapsed();
        self.load_result.client_utilization =
            1.0 - idle_time.div_duration_f64(self.load_result.elapsed);
        for slot in 0..self.connections.len() {
            if !self.connections[slot].is_idle {
                self.close_connection(slot, ResponseError::TimedOut);
            }
        }
        Ok(std::mem::replace(&mut self.load_result, LoadResult::new()))
    }

    /// Returns the number of redirects received by a `run` that failed.
    pub fn get_partial_redirect_count(&self) -> u64 {
        self.load_result.redirect_count
    }

    /// Returns the scheduled send time of the next request.
    fn next_scheduled_time(&self, now: Duration) -> Duration {
        self.load.rate.map_or(now, |rate| {
            Duration::from_secs_f64(self.sent_count as f64 / rate)
        })
    }

    fn send_scheduled_requests(&mut self, now: Duration) {
        // Bounded, because a connection that fails immediately returns to `idle_slots` immediately.
        for _ in 0..self.idle_slots.len() {
            let scheduled_at = self.next_scheduled_time(now);
            if !self.is_sending || scheduled_at > now {
                break;
            }
            if let Some(slot) = self.idle_slots.pop_front() {
                self.send_requests(slot, scheduled_at);
            }
        }
        if self.is_sending && now >= self.load.duration {
            self.is_sending = false;
            self.record_unsent(now);
        }
    }

    fn record_unsent(&mut self, now: Duration) {
        while self.load.rate.is_some() && self.next_scheduled_time(now) < self.load.duration {
            let queue_delay = now - self.next_scheduled_time(now);
            self.load_result
                .latencies
                .saturating_record(queue_delay.as_nanos() as u64);
            self.load_result.unsent_count += 1;
            self.sent_count += 1;
        }
    }

    fn send_requests(&mut self, slot: usize, scheduled_at: Duration) {
        let connection = &mut self.connections[slot];
        connection.scheduled_at = scheduled_at;
        self.output.clear();
        for _ in 0..self.load.requests_per_connection {
            let is_below_limit = self.sent_count < self.load.max_requests;
            let session = &mut connection.session;
            if !is_below_limit
                || session
                    .write_request(&mut self.requests, &mut self.output)
                    .is_none()
            {
                self.is_sending = false;
                break;
            }
            self.sent_count += 1;
        }
        connection.is_idle = connection.session.pending_count() == 0;
        if connection.is_idle {
            self.idle_slots.push_back(slot);
        } else if self.write_output(slot).is_err() {
            self.close_connection(slot, ResponseError::Disconnected);
        }
    }

    /// Sends `output`, connecting first if necessary.
    fn write_output(&mut self, slot: usize) -> io::Result<()> {
        if self.connections[slot].transport.is_none() {
            let (tls, protocol) = (self.load.tls.as_ref(), self.load.protocol);
            self.register_transport(
                slot,
                Transport::start_connecting(self.address, tls, protocol)?,
            )?;
        }
        let transport = self.connections[slot].transport.as_mut();
        transport.ok_or(ErrorKind::NotConnected)?.send(&self.output)
    }

    fn register_transport(&mut self, slot: usize, mut transport: Transport) -> io::Result<()> {
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.poll
            .registry()
            .register(&mut transport.socket, Token(slot), interest)?;
        self.connections[slot].transport = Some(transport);
        Ok(())
    }

    /// Handles a readiness event for one connection. Returns the timestamp of the read.
    fn handle_event(&mut self, event: &Event) -> Duration {
        let Token(slot) = event.token();
        let now = self.started_at.elapsed();
        self.output.clear();
        let mut result = Ok(());
        if event.is_readable() || event.is_error() {
            result = self.read_responses(slot, now, event.is_read_closed());
        }
        if let (Ok(()), Some(transport)) = (result, &mut self.connections[slot].transport) {
            result = transport
                .send(&self.output)
                .or(Err(ResponseError::Disconnected));
        }
        match result {
            Ok(()) => self.release_if_complete(slot),
            Err(error) => self.close_connection(slot, error),
        }
        now
    }

    /// A short read means that the socket is drained, unless EOF arrived with the data
    /// (`is_read_closed`).
    fn read_responses(
        &mut self,
        slot: usize,
        now: Duration,
        is_read_closed: bool,
    ) -> Result<(), ResponseError> {
        let (connection, load_result) = (&mut self.connections[slot], &mut self.load_result);
        let latency = (connection.scheduled_at >= self.load.warm_up)
            .then(|| now.saturating_sub(connection.scheduled_at).as_nanos() as u64);
        let mut record_response = |expected, error| {
            *match (error, expected) {
                (Some(error), _) => load_result.errors.entry(error).or_default(),
                (None, ExpectedResponse::Redirect(_)) => &mut load_result.redirect_count,
                (None, ExpectedResponse::NotFound) => &mut load_result.not_found_count,
                (None, ExpectedResponse::Created(_) | ExpectedResponse::Edited(_)) => {
                    &mut load_result.write_count
                }
            } += 1;
            if let Some(latency) = latency {
                load_result.latencies.saturating_record(latency);
            }
        };
        while let Some(transport) = &mut connection.transport {
            let (mut input, is_short_read) = match transport.receive(&mut self.read_buffers) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                result => result.or(Err(ResponseError::Disconnected))?,
            };
            let mut combined_input = std::mem::take(&mut connection.partial_input);
            if !combined_input.is_empty() {
                combined_input.extend_from_slice(input);
                input = &combined_input;
            }
            connection.session.process_input(
                &mut input,
                &mut self.output,
                &mut self.checker,
                &mut record_response,
            )?;
            connection.partial_input = input.to_vec();
            if is_short_read && !is_read_closed {
                break;
            }
        }
        Ok(())
    }

    /// Makes a connection available again once it has received all its responses.
    fn release_if_complete(&mut self, slot: usize) {
        let connection = &mut self.connections[slot];
        match &connection.session {
            session if session.pending_count() > 0 => {}
            Session::Http2(session) if session.is_closing => {
                self.close_connection(slot, ResponseError::Disconnected);
            }
            // Letting the server close first keeps the client's ports out of TIME_WAIT.
            Session::Http1 { is_closing, .. } if *is_closing || self.load.should_reconnect => {}
            _ if connection.is_idle => {}
            _ => {
                connection.is_idle = true;
                self.idle_slots.push_back(slot);
            }
        }
    }

    /// Closes a connection, and counts `error` once for each request that has no response.
    fn close_connection(&mut self, slot: usize, error: ResponseError) {
        let new_connection = Connection::new(self.load.protocol);
        let connection = std::mem::replace(&mut self.connections[slot], new_connection);
        // Bytes that respond to no request also count as an error.
        let error_count = (connection.session.pending_count() as u64)
            .max((error == ResponseError::Malformed).into());
        if error_count > 0 {
            *self.load_result.errors.entry(error).or_default() += error_count;
        }
        if let Session::Http2(session) = connection.session {
            self.load_result.unsent_count += session.unprocessed_count;
        }
        if !connection.is_idle {
            self.idle_slots.push_back(slot);
        }
    }
}
