//! HTTP/2 connections: reads frames, and handles those that concern the whole connection.
//!
//! A request that arrives complete and gets a redirect leaves no state (`header_blocks`). Any other
//! becomes a stream (`streams`), which has a [`ConnectionState`] of its own: the engine treats it
//! like a connection with one request, so limits, timeouts and completions are those of HTTP/1.

mod header_blocks;
mod session;
mod streams;

pub(super) use self::header_blocks::RequestBatch;
pub(in crate::server) use self::session::Http2Session;
use self::session::Shutdown;
use super::Engine;
use crate::server::connection_state::{ConnectionBuffers, ConnectionPhase};
use crate::server::http2::PREFACE;
use crate::server::http2::frame::{self, ErrorCode, Frame};
use crate::server::http2::limits::{
    CONNECTION_WINDOW_BYTES, DRAIN_ANNOUNCEMENT_DELAY, FRAME_TIMEOUT, MAX_CONCURRENT_STREAMS,
};
use crate::server::limits::OUTPUT_PAUSE_BYTES;
use crate::server::message::limits::{IDLE_TIMEOUT, MAX_HEAD_BYTES};
use crate::server::{ConnectionState, Handler};

/// The shortest prefix of the preface that cannot start an HTTP/1 request.
const DETECTION_BYTES: usize = "PRI * HTTP/2".len();

impl<H: Handler> Engine<H> {
    /// Selects the protocol from a connection's first bytes. Until they differ from HTTP/1, they
    /// are buffered as an HTTP/1 request.
    pub(super) fn detect_protocol(
        &mut self,
        state: &mut ConnectionState,
        buffers: &mut ConnectionBuffers,
        input: &mut &[u8],
    ) {
        let received_bytes = buffers.request.head_bytes().len();
        let expected = &PREFACE[received_bytes..DETECTION_BYTES];
        if input.starts_with(expected) {
            buffers.clear_request();
            state.http2 = Some(Box::new(Http2Session::new(
                received_bytes,
                self.context.now,
            )));
            state.phase = ConnectionPhase::Http2;
        } else if expected.starts_with(input) {
            self.buffer_partial_request(state, buffers, input);
        } else {
            state.phase = ConnectionPhase::Http1;
        }
    }

    /// Handles the frames in `input`, and leaves those that must wait for the output to be sent.
    #[inline(never)]
    pub(super) fn process_frames(&mut self, state: &mut ConnectionState, input: &mut &[u8]) {
        self.with_session(state, |engine, state, session| {
            if !std::mem::replace(&mut session.has_sent_settings, true) {
                engine.write_server_preface();
            }
            let mut batch = engine.request_batch.take().unwrap_or_default();
            let result = engine.read_frames(state, session, &mut batch, input);
            engine.request_batch = Some(batch);
            session.input_deadline = (session.has_partial_input())
                .then(|| (session.input_deadline).unwrap_or(engine.context.now + FRAME_TIMEOUT));
            result
        });
        if state.http2.is_none() {
            *input = &[];
        }
    }

    /// Tells an HTTP/2 client that the server is stopping. A connection without a request is left to
    /// its scheduled shutdown, since its first request may be waiting for the server's settings.
    pub fn announce_stop(&mut self, state: &mut ConnectionState) {
        self.with_session(state, |engine, _, session| {
            if session.last_stream_id > 0 {
                session.announce_shutdown(&mut engine.context.output.bytes, engine.context.now);
            }
            Ok(())
        });
    }

    pub(super) fn handle_session_timeout(&mut self, state: &mut ConnectionState) {
        self.with_session(state, |engine, state, session| {
            let (now, output) = (engine.context.now, &mut engine.context.output.bytes);
            if session
                .input_deadline
                .is_some_and(|deadline| deadline <= now)
            {
                return Err(ErrorCode::NoError);
            }
            match session.shutdown {
                Shutdown::Scheduled { deadline } if deadline <= now => {
                    session.announce_shutdown(output, now)
                }
                Shutdown::Announced { deadline } if deadline <= now => {
                    session.write_final_goaway(output, ErrorCode::NoError)
                }
                Shutdown::NotStarted
                    if session.streams.is_empty() && state.read_at + IDLE_TIMEOUT <= now =>
                {
                    session.announce_shutdown(output, now);
                }
                _ => {}
            }
            engine.handle_stream_timeouts(session);
            Ok(())
        });
    }

    /// Abandons all streams, and stops reading frames.
    pub(super) fn close_session(&mut self, state: &mut ConnectionState) {
        if let Some(mut session) = state.http2.take() {
            while let Some(stream) = session.take_next_stream(0) {
                self.abandon_stream(&mut session, stream);
            }
            state.phase = ConnectionPhase::ServerClosing;
        }
    }

    /// Runs `operation`, and then advances the connection's shutdown. An error closes the connection.
    fn with_session(
        &mut self,
        state: &mut ConnectionState,
        operation: impl FnOnce(&mut Self, &ConnectionState, &mut Http2Session) -> Result<(), ErrorCode>,
    ) {
        let Some(mut session) = state.http2.take() else {
            return;
        };
        let result = operation(self, state, &mut session);
        let output = &mut self.context.output.bytes;
        if let Err(code) = result {
            session.write_final_goaway(output, code);
        } else if self.is_draining && matches!(session.shutdown, Shutdown::NotStarted) {
            session.shutdown = Shutdown::Scheduled {
                deadline: self.context.now + DRAIN_ANNOUNCEMENT_DELAY,
            };
        }
        session.update_reservation(&self.context.stats);
        let is_finished = result.is_err() || session.is_drained();
        state.http2 = Some(session);
        if is_finished {
            self.close_session(state);
        }
    }

    fn write_server_preface(&mut self) {
        let output = &mut self.context.output.bytes;
        let settings = [
            (
                frame::MAX_CONCURRENT_STREAMS_SETTING,
                MAX_CONCURRENT_STREAMS,
            ),
            (frame::MAX_HEADER_LIST_SIZE_SETTING, MAX_HEAD_BYTES),
        ];
        frame::write_settings(output, &settings);
        frame::write_window_update(
            output,
            0,
            CONNECTION_WINDOW_BYTES - frame::DEFAULT_WINDOW_BYTES,
        );
    }

    fn read_frames(
        &mut self,
        state: &ConnectionState,
        session: &mut Http2Session,
        batch: &mut RequestBatch,
        input: &mut &[u8],
    ) -> Result<(), ErrorCode> {
        while !input.is_empty() && self.output().len() < OUTPUT_PAUSE_BYTES {
            if session.reader.is_empty() && frame::get_frame_size(input)? <= input.len() {
                self.handle_frames(state, session, batch, input)?;
            } else if let Some(frame) = session.reader.read_frame(input)? {
                self.handle_frames(state, session, batch, &mut &frame[..])?;
                session.reader.recycle_buffer(frame);
            }
        }
        Ok(())
    }

    /// Handles the complete frame at the front of `input`, or a batch of complete header blocks.
    fn handle_frames(
        &mut self,
        state: &ConnectionState,
        session: &mut Http2Session,
        batch: &mut RequestBatch,
        input: &mut &[u8],
    ) -> Result<(), ErrorCode> {
        let mut remaining = *input;
        let Some(frame) = frame::split_frame(&mut remaining)? else {
            return Ok(());
        };
        frame.validate()?;
        let is_in_sequence = match &session.header_block {
            Some(block) => frame.kind == frame::CONTINUATION && frame.stream_id == block.stream_id,
            None if !session.has_received_settings => frame.kind == frame::SETTINGS,
            None => frame.kind != frame::CONTINUATION,
        };
        if !is_in_sequence {
            return Err(ErrorCode::Protocol);
        }
        // The frames of one header block share a deadline.
        session
            .input_deadline
            .take_if(|_| frame.kind != frame::CONTINUATION);
        if frame.is_complete_header_block() {
            return self.handle_header_blocks(state, session, batch, input);
        }
        *input = remaining;
        if !frame.carries_request_data() {
            session.count_control_frame(self.context.now)?;
        }
        match frame.kind {
            frame::HEADERS | frame::CONTINUATION => {
                self.handle_header_fragment(state, session, batch, frame)
            }
            frame::DATA => self.handle_data(state, session, frame),
            frame::RST_STREAM => self.handle_reset(session, frame.stream_id),
            frame::WINDOW_UPDATE if frame.stream_id != 0 => {
                self.handle_stream_window_update(session, frame)
            }
            _ => handle_connection_frame(session, frame, &mut self.context.output.bytes),
        }
    }
}

fn handle_connection_frame(
    session: &mut Http2Session,
    frame: Frame,
    output: &mut Vec<u8>,
) -> Result<(), ErrorCode> {
    match frame.kind {
        frame::SETTINGS if !frame.has_flag(frame::ACK_FLAG) => {
            if let Some(initial_window) = frame.parse_initial_window()? {
                session.set_initial_send_window(initial_window)?;
            }
            session.has_received_settings = true;
            frame::write_frame(output, frame::SETTINGS, frame::ACK_FLAG, 0, &[]);
        }
        frame::PING if !frame.has_flag(frame::ACK_FLAG) => {
            frame::write_frame(output, frame::PING, frame::ACK_FLAG, 0, frame.payload);
        }
        frame::WINDOW_UPDATE => {
            frame.apply_window_update(&mut session.send_window)?;
            session.has_ready_streams |= session.has_stalled_streams();
        }
        // A client closes the connection itself after its `GOAWAY`.
        _ => {}
    }
    Ok(())
}
