//! The state of an HTTP/2 connection and of its streams.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::server::connection_state::ByteQueue;
use crate::server::http2::frame::{self, DEFAULT_WINDOW_BYTES, ErrorCode, MAX_WINDOW_BYTES};
use crate::server::http2::limits::{
    GOAWAY_DELAY, MAX_CANCELLED_STREAMS, MAX_CONCURRENT_STREAMS, MAX_CONTROL_FRAMES_PER_SECOND,
    MAX_UNRESERVED_STREAMS, STREAM_STATE_BYTES,
};
use crate::server::http2::{FrameReader, HpackDecoder};
use crate::server::memory_budget::Reservation;
use crate::server::message::limits::IDLE_TIMEOUT;
use crate::server::response_writer::ResponseEnd;
use crate::server::{ConnectionState, ServerStats};

pub struct Http2Session {
    pub(super) reader: FrameReader,
    pub(super) decoder: HpackDecoder,
    pub(super) header_block: Option<PartialHeaderBlock>,
    /// When the incomplete frame or header block times out.
    pub(super) input_deadline: Option<Instant>,
    pub(super) has_sent_settings: bool,
    pub(super) has_received_settings: bool,
    pub(super) shutdown: Shutdown,

    /// The highest id that the client has used.
    pub(super) last_stream_id: u32,
    /// Use [`Self::take_stream`] and [`Self::insert_stream`] to change a stream.
    pub(super) streams: BTreeMap<u32, Stream>,
    stalled_stream_count: usize,
    /// A lower bound on the deadlines of `streams`.
    pub(super) stream_deadline: Option<Instant>,
    stream_reservation: Reservation,
    /// Whether a stream may be able to send more of its body, or to request its next chunk.
    pub has_ready_streams: bool,
    /// The id of the stalled stream that last sent data.
    pub(super) round_robin_cursor: u32,
    /// The sequence numbers of abandoned requests whose completion has yet to arrive.
    pub(super) cancelled_requests: BTreeSet<u64>,

    pub(super) send_window: i64,
    initial_send_window: i64,
    /// `DATA` bytes received since the connection's last `WINDOW_UPDATE`.
    pub(super) unacknowledged_bytes: usize,

    /// How many more control frames the client may send before `control_period_end`.
    pub(super) control_frame_allowance: usize,
    control_period_end: Instant,
}

/// A header block whose last `CONTINUATION` has not arrived.
pub(super) struct PartialHeaderBlock {
    pub stream_id: u32,
    pub ends_stream: bool,
    pub bytes: Vec<u8>,
    pub reservation: Reservation,
}

#[derive(Clone, Copy)]
pub(super) enum Shutdown {
    NotStarted,
    /// The server is draining, and has not told the client yet.
    Scheduled {
        deadline: Instant,
    },
    /// The client was told to open no more streams, but those in transit are accepted.
    Announced {
        deadline: Instant,
    },
    /// Streams with a higher id are refused.
    Final {
        last_stream_id: u32,
    },
}

/// A request whose body, response or response body is incomplete.
pub(super) struct Stream {
    pub id: u32,
    pub exchange: ConnectionState,
    /// `None` once the client has ended the stream.
    pub request_body: Option<RequestBody>,
    pub send_window: i64,
    /// Response bytes that flow control has held back.
    pub unsent_body: ByteQueue,
    /// When a stalled or lingering stream is reset.
    pub send_deadline: Instant,
    /// Set once the handler's side has written the whole response.
    pub response_end: Option<ResponseEnd>,
}

pub(super) struct RequestBody {
    /// The part of the `content-length` that has not arrived.
    pub remaining_bytes: Option<usize>,
    pub receive_window: usize,
}

impl Stream {
    pub fn is_stalled(&self) -> bool {
        !self.unsent_body.is_empty()
    }

    /// Whether the response is complete, and the rest of the request body is being discarded. curl
    /// reports an error instead of the response if the stream is reset at once.
    pub fn is_lingering(&self) -> bool {
        self.response_end == Some(ResponseEnd::Written)
    }

    pub fn next_deadline(&self) -> Instant {
        // The timeout of a chunk starts only when the chunk is requested.
        match self.is_stalled() || self.is_lingering() || self.exchange.has_backlog() {
            true => self.send_deadline,
            false => self.exchange.next_deadline(),
        }
    }
}

impl Http2Session {
    /// `received_bytes` of the preface have already been checked.
    pub(super) fn new(received_bytes: usize, now: Instant) -> Self {
        Self {
            reader: FrameReader::new(received_bytes),
            decoder: HpackDecoder::default(),
            header_block: None,
            input_deadline: None,
            has_sent_settings: false,
            has_received_settings: false,
            shutdown: Shutdown::NotStarted,
            last_stream_id: 0,
            streams: BTreeMap::new(),
            stalled_stream_count: 0,
            stream_deadline: None,
            stream_reservation: Reservation::default(),
            has_ready_streams: false,
            round_robin_cursor: 0,
            cancelled_requests: BTreeSet::new(),
            send_window: DEFAULT_WINDOW_BYTES as i64,
            initial_send_window: DEFAULT_WINDOW_BYTES as i64,
            unacknowledged_bytes: 0,
            control_frame_allowance: 0,
            control_period_end: now,
        }
    }

    /// Whether only the idle timeout applies.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.streams.is_empty()
            && self.input_deadline.is_none()
            && matches!(self.shutdown, Shutdown::NotStarted)
    }

    pub fn has_pending_request(&self) -> bool {
        (self.streams.values()).any(|stream| stream.exchange.has_pending_request())
    }

    pub fn next_deadline(&self, read_at: Instant) -> Instant {
        let shutdown_deadline = match self.shutdown {
            Shutdown::Scheduled { deadline } | Shutdown::Announced { deadline } => Some(deadline),
            Shutdown::NotStarted | Shutdown::Final { .. } => None,
        };
        let stream_deadline = self.stream_deadline.filter(|_| !self.streams.is_empty());
        let deadlines = [self.input_deadline, shutdown_deadline, stream_deadline];
        (deadlines.into_iter().flatten().min()).unwrap_or(read_at + IDLE_TIMEOUT)
    }

    /// The earliest send deadline of the streams that flow control has stalled.
    #[inline]
    pub fn find_send_deadline(&self) -> Option<Instant> {
        Some(self.find_longest_stalled_stream()?.send_deadline)
    }

    #[inline]
    pub(super) fn find_longest_stalled_stream(&self) -> Option<&Stream> {
        (self.streams.values().filter(|stream| stream.is_stalled()))
            .take(self.stalled_stream_count)
            .min_by_key(|stream| stream.send_deadline)
    }

    pub(super) fn has_stalled_streams(&self) -> bool {
        self.stalled_stream_count > 0
    }

    pub(super) fn has_partial_input(&self) -> bool {
        !self.reader.is_empty() || self.header_block.is_some()
    }

    /// Whether the client has not opened `stream_id`, so that only `HEADERS` and `PRIORITY` are valid.
    pub(super) fn is_unopened(&self, stream_id: u32) -> bool {
        stream_id > self.last_stream_id || stream_id.is_multiple_of(2)
    }

    #[inline]
    pub(super) fn accepts_new_stream(&self, stats: &ServerStats) -> bool {
        let has_capacity = || {
            self.streams.len() < MAX_CONCURRENT_STREAMS
                && !stats.stream_budget.would_exceed(STREAM_STATE_BYTES)
        };
        (self.streams.len() < MAX_UNRESERVED_STREAMS || has_capacity())
            && self.cancelled_requests.len() < MAX_CANCELLED_STREAMS
            && !matches!(self.shutdown, Shutdown::Final { .. })
    }

    /// Creates a stream, which is not yet in `streams`.
    pub(super) fn create_stream(
        &self,
        id: u32,
        exchange: ConnectionState,
        request_body: Option<RequestBody>,
    ) -> Stream {
        Stream {
            id,
            send_deadline: exchange.read_at,
            exchange,
            request_body,
            send_window: self.initial_send_window,
            unsent_body: ByteQueue::default(),
            response_end: None,
        }
    }

    pub(super) fn take_stream(&mut self, stream_id: u32) -> Option<Stream> {
        let stream = self.streams.remove(&stream_id)?;
        self.stalled_stream_count -= usize::from(stream.is_stalled());
        Some(stream)
    }

    /// Takes the first stream after `previous_id`.
    pub(super) fn take_next_stream(&mut self, previous_id: u32) -> Option<Stream> {
        self.take_next_matching_stream(previous_id, |_| true)
    }

    pub(super) fn take_next_matching_stream(
        &mut self,
        previous_id: u32,
        predicate: impl Fn(&Stream) -> bool,
    ) -> Option<Stream> {
        let mut later_streams = self.streams.range(previous_id + 1..);
        let (&stream_id, _) = later_streams.find(|(_, stream)| predicate(stream))?;
        self.take_stream(stream_id)
    }

    pub(super) fn insert_stream(&mut self, stream: Stream) {
        let deadline = stream.next_deadline();
        self.stream_deadline = Some(
            self.stream_deadline
                .map_or(deadline, |bound| bound.min(deadline)),
        );
        self.stalled_stream_count += usize::from(stream.is_stalled());
        self.streams.insert(stream.id, stream);
    }

    pub(super) fn update_reservation(&mut self, stats: &ServerStats) {
        let stream_count = self.streams.len().saturating_sub(MAX_UNRESERVED_STREAMS);
        (self.stream_reservation).resize(&stats.stream_budget, stream_count * STREAM_STATE_BYTES);
    }

    pub(super) fn set_initial_send_window(&mut self, window: i64) -> Result<(), ErrorCode> {
        let increment = window - std::mem::replace(&mut self.initial_send_window, window);
        self.has_ready_streams |= self.has_stalled_streams();
        for stream in self.streams.values_mut() {
            stream.send_window += increment;
            if stream.send_window > MAX_WINDOW_BYTES {
                return Err(ErrorCode::FlowControl);
            }
        }
        Ok(())
    }

    pub(super) fn count_control_frame(&mut self, now: Instant) -> Result<(), ErrorCode> {
        if self.control_frame_allowance == 0 {
            if now < self.control_period_end {
                return Err(ErrorCode::EnhanceYourCalm);
            }
            self.control_frame_allowance = MAX_CONTROL_FRAMES_PER_SECOND;
            self.control_period_end = now + Duration::from_secs(1);
        }
        self.control_frame_allowance -= 1;
        Ok(())
    }

    /// Sends the first `GOAWAY` of a graceful shutdown (RFC 9113, section 6.8), unless one was sent.
    pub(super) fn announce_shutdown(&mut self, output: &mut Vec<u8>, now: Instant) {
        if matches!(
            self.shutdown,
            Shutdown::NotStarted | Shutdown::Scheduled { .. }
        ) {
            frame::write_goaway(output, frame::MAX_STREAM_ID, ErrorCode::NoError);
            self.shutdown = Shutdown::Announced {
                deadline: now + GOAWAY_DELAY,
            };
        }
    }

    pub(super) fn write_final_goaway(&mut self, output: &mut Vec<u8>, code: ErrorCode) {
        let last_stream_id = match self.shutdown {
            Shutdown::Final { last_stream_id } => last_stream_id,
            _ => self.last_stream_id,
        };
        frame::write_goaway(output, last_stream_id, code);
        self.shutdown = Shutdown::Final { last_stream_id };
    }

    pub(super) fn is_drained(&self) -> bool {
        matches!(self.shutdown, Shutdown::Final { .. }) && self.streams.is_empty()
    }
}
