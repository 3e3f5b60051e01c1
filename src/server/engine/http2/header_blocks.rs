//! Decodes header blocks in batches, and dispatches their requests.
//!
//! Every block is decoded, even that of a refused stream, since it may change the HPACK table.

use super::session::{Http2Session, PartialHeaderBlock, RequestBody};
use crate::metrics::ResponseSource;
use crate::server::http2::frame::{self, DEFAULT_WINDOW_BYTES, ErrorCode, Frame};
use crate::server::http2::limits::{
    CONTROL_FRAMES_PER_REQUEST, MAX_BATCH_REQUESTS, MAX_FRAME_BYTES, MAX_HEADER_BLOCK_BYTES,
};
use crate::server::http2::{self, DecodedBlock, DecodedFields, FieldList, HeadError, HpackDecoder};
use crate::server::memory_budget::Reservation;
use crate::server::message::limits::MAX_HEAD_BYTES;
use crate::server::message::{Framing, ParsedRequest, ProtocolError, Response};
use crate::server::response_writer::ResponseEnd;
use crate::server::{ConnectionState, Engine, Handler};

/// Header blocks that are decoded and not yet dispatched. One batch serves a whole engine.
#[derive(Default)]
pub struct RequestBatch {
    fields: DecodedFields,
    blocks: Vec<HeaderBlock>,
}

struct HeaderBlock {
    stream_id: u32,
    ends_stream: bool,
    decoded: DecodedBlock,
}

impl RequestBatch {
    /// Decodes the run of complete header blocks at the front of `input`, up to the batch's limits.
    #[inline]
    fn decode_blocks(
        &mut self,
        decoder: &mut HpackDecoder,
        input: &mut &[u8],
    ) -> Result<(), ErrorCode> {
        let (whole_input, mut remaining, mut decoded_bytes) = (*input, *input, 0);
        while self.blocks.len() < MAX_BATCH_REQUESTS
            && decoded_bytes < MAX_HEAD_BYTES
            && let Some(frame) = frame::split_frame(&mut remaining)?
            && frame.is_complete_header_block()
        {
            let decoded =
                decoder.decode_block(whole_input, frame.get_content()?, &mut self.fields)?;
            decoded_bytes += decoded.list_size;
            self.blocks.push(HeaderBlock {
                stream_id: frame.stream_id,
                ends_stream: frame.has_flag(frame::END_STREAM_FLAG),
                decoded,
            });
            *input = remaining;
        }
        Ok(())
    }
}

impl<H: Handler> Engine<H> {
    /// Handles a batch of the complete header blocks at the front of `input`.
    pub(super) fn handle_header_blocks(
        &mut self,
        state: &ConnectionState,
        session: &mut Http2Session,
        batch: &mut RequestBatch,
        input: &mut &[u8],
    ) -> Result<(), ErrorCode> {
        let whole_input = *input;
        let decode_result = batch.decode_blocks(&mut session.decoder, input);
        self.dispatch_batch(state, session, batch, whole_input)
            .and(decode_result)
    }

    /// Handles a `HEADERS` or `CONTINUATION` frame of a header block that spans several.
    pub(super) fn handle_header_fragment(
        &mut self,
        state: &ConnectionState,
        session: &mut Http2Session,
        batch: &mut RequestBatch,
        frame: Frame,
    ) -> Result<(), ErrorCode> {
        let mut block = (session.header_block.take()).unwrap_or_else(|| PartialHeaderBlock {
            stream_id: frame.stream_id,
            ends_stream: frame.has_flag(frame::END_STREAM_FLAG),
            bytes: Vec::new(),
            reservation: Reservation::default(),
        });
        block.bytes.extend_from_slice(frame.get_content()?);
        let excess_bytes = block.bytes.len().saturating_sub(MAX_FRAME_BYTES);
        if block.bytes.len() > MAX_HEADER_BLOCK_BYTES
            || !(block.reservation).resize(&self.context.stats.stream_budget, excess_bytes)
        {
            return Err(ErrorCode::EnhanceYourCalm);
        }
        if !frame.has_flag(frame::END_HEADERS_FLAG) {
            session.header_block = Some(block);
            return Ok(());
        }
        session.input_deadline = None;
        let decoded = session
            .decoder
            .decode_block(&block.bytes, &block.bytes, &mut batch.fields);
        let decode_result = decoded.map(|decoded| {
            batch.blocks.push(HeaderBlock {
                stream_id: block.stream_id,
                ends_stream: block.ends_stream,
                decoded,
            });
        });
        self.dispatch_batch(state, session, batch, &block.bytes)
            .and(decode_result)
    }

    /// Dispatches the blocks that were decoded from `input`, and empties the batch.
    fn dispatch_batch(
        &mut self,
        state: &ConnectionState,
        session: &mut Http2Session,
        batch: &mut RequestBatch,
        input: &[u8],
    ) -> Result<(), ErrorCode> {
        let mut decoder = std::mem::take(&mut session.decoder);
        let get_fields =
            |block: &HeaderBlock| decoder.get_fields(&block.decoded, input, &batch.fields);
        let mut path_hints: [&[u8]; MAX_BATCH_REQUESTS] = [&[]; _];
        for (hint, block) in path_hints.iter_mut().zip(&batch.blocks) {
            *hint = get_fields(block).find_path_hint().unwrap_or_default();
        }
        (self.handler).prefetch_paths(path_hints[..batch.blocks.len()].iter().copied());
        let result = (batch.blocks.iter()).try_for_each(|block| {
            self.handle_header_block(state, session, block, &get_fields(block))
        });
        batch.blocks.clear();
        decoder.finish_batch(input, &mut batch.fields);
        session.decoder = decoder;
        result
    }

    #[inline]
    fn handle_header_block(
        &mut self,
        state: &ConnectionState,
        session: &mut Http2Session,
        block: &HeaderBlock,
        fields: &FieldList,
    ) -> Result<(), ErrorCode> {
        let stream_id = block.stream_id;
        if stream_id.is_multiple_of(2) {
            return Err(ErrorCode::Protocol);
        }
        if stream_id <= session.last_stream_id {
            let is_trailer = block.ends_stream && http2::is_valid_trailer(fields);
            return self.handle_trailer(session, stream_id, is_trailer);
        }
        session.last_stream_id = stream_id;
        session.control_frame_allowance += CONTROL_FRAMES_PER_REQUEST;
        let parse_result = if !session.accepts_new_stream(&self.context.stats) {
            frame::write_reset(
                &mut self.context.output.bytes,
                stream_id,
                ErrorCode::RefusedStream,
            );
            return Ok(());
        } else if block.decoded.list_size > MAX_HEAD_BYTES {
            Err(ProtocolError::HeadTooLarge.into())
        } else {
            http2::parse_fields(fields, stream_id)
        };

        let mut exchange = state.create_exchange();
        let mut content_length = None;
        match &parse_result {
            Ok(parsed) if !block.ends_stream => {
                if let Framing::Length(length) = parsed.framing {
                    content_length = Some(length);
                }
                self.start_request_body(&mut exchange, parsed);
            }
            Ok(ParsedRequest {
                framing: Framing::Length(1..),
                ..
            })
            | Err(HeadError::Malformed) => {
                frame::write_reset(
                    &mut self.context.output.bytes,
                    stream_id,
                    ErrorCode::Protocol,
                );
                return Ok(());
            }
            Ok(parsed) => {
                self.dispatch_complete_request(&mut exchange, parsed);
                let response_end = &mut self.context.output.staged_body.end;
                if response_end
                    .take_if(|end| *end == ResponseEnd::Written)
                    .is_some()
                {
                    return Ok(());
                }
            }
            Err(HeadError::Rejected(error)) => {
                let options = http2::get_response_options(stream_id, fields.is_head_request());
                let (response, log_entry) =
                    (Response::from(*error), self.create_log_entry(state, None));
                self.context.output.write_response(options, &response);
                self.finish_response(
                    &mut exchange,
                    options,
                    ResponseSource::Other,
                    response.status(),
                    log_entry,
                );
            }
        }
        let request_body = (!block.ends_stream).then_some(RequestBody {
            remaining_bytes: content_length,
            receive_window: DEFAULT_WINDOW_BYTES,
        });
        self.advance_stream(
            session,
            session.create_stream(stream_id, exchange, request_body),
        );
        Ok(())
    }

    /// Touches the exchange's buffers only if the response is not immediate.
    #[inline]
    fn dispatch_complete_request(
        &mut self,
        exchange: &mut ConnectionState,
        parsed: &ParsedRequest,
    ) {
        let mut pending = None;
        let is_suspended = self.dispatch_request(exchange, &mut pending, parsed, None);
        if pending.is_some() {
            self.with_buffers(exchange, |engine, exchange, buffers| {
                buffers.pending = pending;
                if is_suspended {
                    buffers.request.store_request(parsed);
                    engine.reserve_request_memory(exchange, buffers);
                }
            });
        }
    }

    fn start_request_body(&mut self, exchange: &mut ConnectionState, parsed: &ParsedRequest) {
        self.with_buffers(exchange, |engine, exchange, buffers| {
            buffers.request.store_head(parsed, engine.context.now);
            engine.accept_request_head(exchange, buffers);
        });
    }
}
