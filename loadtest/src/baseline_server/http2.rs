//! The baseline server's HTTP/2 responder. It responds to each `HEADERS` frame without HPACK
//! decoding, and has no stream state. Its responses have no body, so flow control does not apply.

use std::io::{ErrorKind, Write};

use super::{Client, READ_BUFFER_BYTES, Responder};
use crate::http2_frame::{CLIENT_PREFACE, Frame, flag, frame_type, write_frame};
use crate::links;

pub struct Http2Responder {
    input: Vec<u8>,
    output: Vec<u8>,
    header_block: Vec<u8>,
}

impl Http2Responder {
    pub fn new() -> Self {
        // Literals without indexing, named by static table entries 8 (`:status`), 28
        // (`content-length`) and 46 (`location`).
        let url = links::build_url(0);
        Self {
            input: vec![0; READ_BUFFER_BYTES],
            output: Vec::new(),
            header_block: [
                b"\x08\x03302\x0f\x0d\x010\x0f\x1f",
                &[url.len() as u8][..],
                url.as_bytes(),
            ]
            .concat(),
        }
    }
}

impl Responder for Http2Responder {
    fn handle_requests(&mut self, client: &mut Client) -> bool {
        loop {
            let mut input = match client.read_after_carryover(&mut self.input) {
                Ok(input) => input,
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            };
            let is_drained = input.len() < READ_BUFFER_BYTES;
            self.output.clear();
            // As a frame header, the preface has an invalid length, so it cannot be a frame.
            if let Some(frames) = input.strip_prefix(CLIENT_PREFACE) {
                write_frame(&mut self.output, frame_type::SETTINGS, 0, 0, &[]);
                input = frames;
            }
            while let Some(frame) = Frame::split_from(&mut input) {
                if frame.frame_type == frame_type::HEADERS {
                    write_frame(
                        &mut self.output,
                        frame_type::HEADERS,
                        flag::END_HEADERS | flag::END_STREAM,
                        frame.stream_id,
                        &self.header_block,
                    );
                }
                frame.write_acknowledgement(&mut self.output);
            }
            input.clone_into(&mut client.carryover);
            if client.stream.write_all(&self.output).is_err() {
                return false;
            }
            if is_drained {
                return true;
            }
        }
    }
}
