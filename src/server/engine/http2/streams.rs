//! Streams with state: receives their bodies, and sends their responses under flow control.
//!
//! A stream is taken out of its session to be changed, and then passed to `advance_stream`, which
//! puts it back unless it is finished, or to `reset_stream` or `abandon_stream`.

use super::session::{Http2Session, Stream};
use crate::server::http2::frame::{self, DEFAULT_WINDOW_BYTES, ErrorCode, Frame};
use crate::server::http2::limits::{
    BODY_BYTES_PER_CONTROL_FRAME, CONNECTION_WINDOW_BYTES, MAX_FRAME_BYTES, STREAM_WINDOW_BYTES,
};
use crate::server::limits::{LINGER_TIMEOUT, OUTPUT_PAUSE_BYTES, SEND_TIMEOUT};
use crate::server::response_writer::ResponseEnd;
use crate::server::{Completion, ConnectionState, Engine, Handler};

impl<H: Handler> Engine<H> {
    pub(in crate::server::engine) fn apply_stream_completion(
        &mut self,
        state: &mut ConnectionState,
        completion: Completion<H::ResumeValue>,
    ) {
        self.with_session(state, |engine, _, session| {
            let request_id = completion.request_id;
            if !session.cancelled_requests.remove(&request_id.sequence)
                && let Some(mut stream) =
                    request_id.stream_id.and_then(|id| session.take_stream(id))
            {
                engine.apply_completion(&mut stream.exchange, completion);
                engine.advance_stream(session, stream);
            }
            Ok(())
        });
    }

    /// Sends more of each body whose window has opened, and requests the next chunk of each streamed
    /// response whose previous one has been sent. Streams share the connection's window and
    /// [`OUTPUT_PAUSE_BYTES`] of output in round-robin order.
    pub(in crate::server::engine) fn advance_ready_streams(&mut self, state: &mut ConnectionState) {
        self.with_session(state, |engine, _, session| {
            if !std::mem::take(&mut session.has_ready_streams) {
                return Ok(());
            }
            let output_limit = engine.output().len() + OUTPUT_PAUSE_BYTES;
            let cursor = session.round_robin_cursor;
            for (mut previous_id, last_id) in [(cursor, frame::MAX_STREAM_ID), (0, cursor)] {
                let is_ready = |stream: &Stream| {
                    stream.id <= last_id && (stream.is_stalled() || stream.exchange.has_backlog())
                };
                while let Some(mut stream) =
                    session.take_next_matching_stream(previous_id, is_ready)
                {
                    previous_id = stream.id;
                    if !stream.is_stalled() {
                        engine.process_backlog(&mut stream.exchange);
                    }
                    let max_bytes = output_limit.saturating_sub(engine.output().len());
                    engine.advance_stream_by(session, stream, max_bytes);
                }
            }
            Ok(())
        });
    }

    /// Resets the stream that flow control has stalled for longest, which frees its response.
    pub fn reset_longest_stalled_stream(&mut self, state: &mut ConnectionState) {
        self.with_session(state, |engine, _, session| {
            let stream_id = session
                .find_longest_stalled_stream()
                .map(|stream| stream.id);
            if let Some(stream) = stream_id.and_then(|id| session.take_stream(id)) {
                engine.reset_stream(session, stream, ErrorCode::EnhanceYourCalm);
            }
            Ok(())
        });
    }

    pub(super) fn handle_stream_timeouts(&mut self, session: &mut Http2Session) {
        let (now, mut previous_id) = (self.context.now, 0);
        let is_expired = |stream: &Stream| stream.next_deadline() <= now;
        while let Some(mut stream) = session.take_next_matching_stream(previous_id, is_expired) {
            previous_id = stream.id;
            if stream.is_stalled() {
                self.reset_stream(session, stream, ErrorCode::Cancel);
            } else if stream.is_lingering() {
                self.reset_stream(session, stream, ErrorCode::NoError);
            } else {
                self.handle_timeout(&mut stream.exchange);
                self.advance_stream(session, stream);
            }
        }
        session.stream_deadline = session.streams.values().map(Stream::next_deadline).min();
    }

    pub(super) fn handle_data(
        &mut self,
        state: &ConnectionState,
        session: &mut Http2Session,
        frame: Frame,
    ) -> Result<(), ErrorCode> {
        let data = frame.get_content()?;
        // Each stream's own window and body limit bound memory, so this window is always reopened.
        session.unacknowledged_bytes += frame.payload.len();
        if session.unacknowledged_bytes >= CONNECTION_WINDOW_BYTES / 2 {
            let increment = std::mem::take(&mut session.unacknowledged_bytes);
            frame::write_window_update(&mut self.context.output.bytes, 0, increment);
        }
        self.update_stream(session, frame.stream_id, |engine, stream| {
            let body = stream
                .request_body
                .as_mut()
                .ok_or(ErrorCode::StreamClosed)?;
            body.receive_window = (body.receive_window.checked_sub(frame.payload.len()))
                .ok_or(ErrorCode::FlowControl)?;
            if let Some(remaining_bytes) = &mut body.remaining_bytes {
                *remaining_bytes = remaining_bytes
                    .checked_sub(data.len())
                    .ok_or(ErrorCode::Protocol)?;
            }
            stream.exchange.read_at = state.read_at;
            engine.append_request_body(&mut stream.exchange, data);
            match frame.has_flag(frame::END_STREAM_FLAG) {
                true => end_request_body(stream),
                false => Ok(()),
            }
        })
    }

    /// Handles a header block on a stream that the client opened earlier.
    #[cold]
    pub(super) fn handle_trailer(
        &mut self,
        session: &mut Http2Session,
        stream_id: u32,
        is_valid: bool,
    ) -> Result<(), ErrorCode> {
        if !session.streams.contains_key(&stream_id) {
            // A trailer may have been in transit when the stream was reset.
            return match is_valid {
                true => session.count_control_frame(self.context.now),
                false => Err(ErrorCode::Protocol),
            };
        }
        self.update_stream(session, stream_id, |_, stream| {
            end_request_body(stream)?;
            is_valid.then_some(()).ok_or(ErrorCode::Protocol)
        })
    }

    pub(super) fn handle_stream_window_update(
        &mut self,
        session: &mut Http2Session,
        frame: Frame,
    ) -> Result<(), ErrorCode> {
        self.update_stream(session, frame.stream_id, |_, stream| {
            frame.apply_window_update(&mut stream.send_window)
        })
    }

    pub(super) fn handle_reset(
        &mut self,
        session: &mut Http2Session,
        stream_id: u32,
    ) -> Result<(), ErrorCode> {
        match session.take_stream(stream_id) {
            Some(stream) => self.abandon_stream(session, stream),
            None if session.is_unopened(stream_id) => return Err(ErrorCode::Protocol),
            None => {}
        }
        Ok(())
    }

    /// Applies a frame to its stream. An error of `operation` resets only the stream. A frame for a
    /// closed stream is ignored, since it may have been in transit.
    fn update_stream(
        &mut self,
        session: &mut Http2Session,
        stream_id: u32,
        operation: impl FnOnce(&mut Self, &mut Stream) -> Result<(), ErrorCode>,
    ) -> Result<(), ErrorCode> {
        match session.take_stream(stream_id) {
            Some(mut stream) => match operation(self, &mut stream) {
                Ok(()) => self.advance_stream(session, stream),
                Err(code) => self.reset_stream(session, stream, code),
            },
            None if session.is_unopened(stream_id) => return Err(ErrorCode::Protocol),
            None => {}
        }
        Ok(())
    }

    fn append_request_body(&mut self, exchange: &mut ConnectionState, data: &[u8]) {
        self.with_buffers(exchange, |engine, exchange, buffers| {
            match buffers.request.append_body(data) {
                Ok(()) => engine.reserve_request_memory(exchange, buffers),
                Err(error) => {
                    buffers.pending = None;
                    engine.reject_request(exchange, buffers, &error.into());
                }
            }
        });
    }

    /// Dispatches the request if its body is now complete, and sends what the response has added.
    /// A stalled body is left to [`Self::advance_ready_streams`].
    pub(super) fn advance_stream(&mut self, session: &mut Http2Session, stream: Stream) {
        let max_bytes = if stream.is_stalled() {
            0
        } else {
            OUTPUT_PAUSE_BYTES
        };
        self.advance_stream_by(session, stream, max_bytes);
    }

    fn advance_stream_by(
        &mut self,
        session: &mut Http2Session,
        mut stream: Stream,
        max_bytes: usize,
    ) {
        if stream.is_lingering() {
            if stream.request_body.is_some() {
                session.insert_stream(stream);
            }
            return;
        }
        if stream.exchange.is_receiving_body() {
            self.continue_request_body(&mut stream);
        }
        self.send_body(session, &mut stream, max_bytes);
        if stream.response_end.is_some() && !stream.is_stalled() {
            if let Some(body) = &mut stream.request_body {
                body.remaining_bytes = None;
                stream.response_end = Some(ResponseEnd::Written);
                stream.send_deadline = self.context.now + LINGER_TIMEOUT;
                session.insert_stream(stream);
            }
        } else if stream.response_end.is_none() && stream.exchange.buffers.is_none() {
            // A streamed response was cut short.
            self.reset_stream(session, stream, ErrorCode::Internal);
        } else {
            session.has_ready_streams |= match stream.is_stalled() {
                true => stream.send_window.min(session.send_window) > 0,
                false => stream.exchange.has_backlog(),
            };
            session.insert_stream(stream);
        }
    }

    /// Dispatches an accepted request whose body is complete, or else keeps its window open.
    fn continue_request_body(&mut self, stream: &mut Stream) {
        let Some(body) = &mut stream.request_body else {
            return self.with_buffers(&mut stream.exchange, |engine, exchange, buffers| {
                buffers.request.finish_body();
                engine.dispatch_buffered_request(exchange, buffers, None);
            });
        };
        // Padding takes window too, so a body of known length keeps a margin.
        let required_window =
            (body.remaining_bytes).map_or(usize::MAX, |bytes| bytes + DEFAULT_WINDOW_BYTES / 2);
        if body.receive_window < required_window.min(STREAM_WINDOW_BYTES / 2) {
            let increment = STREAM_WINDOW_BYTES - body.receive_window;
            frame::write_window_update(&mut self.context.output.bytes, stream.id, increment);
            body.receive_window = STREAM_WINDOW_BYTES;
        }
    }

    /// Takes the staged body, and writes as much of the stream's body as the windows allow, up to
    /// `max_bytes`.
    fn send_body(&mut self, session: &mut Http2Session, stream: &mut Stream, max_bytes: usize) {
        let writer = &mut self.context.output;
        let staged = &mut writer.staged_body;
        let was_stalled = stream.is_stalled();
        stream.response_end = stream.response_end.or(staged.end.take());
        if was_stalled {
            stream.unsent_body.push(&staged.bytes, &self.context.stats);
            staged.bytes.clear();
        }
        let body = if was_stalled {
            stream.unsent_body.remaining()
        } else {
            &staged.bytes
        };
        let window = stream.send_window.min(session.send_window);
        let byte_count = body.len().min(window.clamp(0, max_bytes as i64) as usize);
        let ends_stream =
            stream.response_end == Some(ResponseEnd::AfterBody) && byte_count == body.len();
        write_data_frames(
            &mut writer.bytes,
            stream.id,
            &body[..byte_count],
            ends_stream,
        );
        stream.send_window -= byte_count as i64;
        session.send_window -= byte_count as i64;
        session.control_frame_allowance += byte_count / BODY_BYTES_PER_CONTROL_FRAME;
        if was_stalled {
            stream.unsent_body.advance(byte_count);
            if byte_count > 0 {
                session.round_robin_cursor = stream.id;
            }
        } else {
            // This may exceed the output memory limit; the event loop then resets stalled streams.
            stream
                .unsent_body
                .push(&staged.bytes[byte_count..], &self.context.stats);
            staged.bytes.clear();
        }
        if byte_count > 0 || !was_stalled {
            stream.send_deadline = self.context.now + SEND_TIMEOUT;
        }
    }

    fn reset_stream(&mut self, session: &mut Http2Session, stream: Stream, code: ErrorCode) {
        // A response may have been written before the error was found.
        self.context.output.staged_body = Default::default();
        frame::write_reset(&mut self.context.output.bytes, stream.id, code);
        self.abandon_stream(session, stream);
    }

    /// Drops a stream. Work that it started on another thread counts against the connection until
    /// it completes, which bounds the cost of rapid resets.
    pub(super) fn abandon_stream(&mut self, session: &mut Http2Session, mut stream: Stream) {
        let is_running = stream.exchange.has_pending_request();
        if let Some(request_id) = self.abandon_pending_request(&mut stream.exchange)
            && is_running
        {
            session.cancelled_requests.insert(request_id.sequence);
        }
    }
}

fn end_request_body(stream: &mut Stream) -> Result<(), ErrorCode> {
    let body = stream.request_body.take().ok_or(ErrorCode::StreamClosed)?;
    match body.remaining_bytes {
        Some(1..) => Err(ErrorCode::Protocol),
        Some(0) | None => Ok(()),
    }
}

fn write_data_frames(output: &mut Vec<u8>, stream_id: u32, mut data: &[u8], ends_stream: bool) {
    while data.len() > MAX_FRAME_BYTES
        && let Some(payload) = data.split_off(..MAX_FRAME_BYTES)
    {
        frame::write_frame(output, frame::DATA, 0, stream_id, payload);
    }
    if ends_stream {
        frame::write_frame(output, frame::DATA, frame::END_STREAM_FLAG, stream_id, data);
    } else if !data.is_empty() {
        frame::write_frame(output, frame::DATA, 0, stream_id, data);
    }
}
