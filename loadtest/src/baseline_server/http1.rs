//! The baseline server's HTTP/1.1 responder. It finds request boundaries without parsing requests.

use std::io::{ErrorKind, Write};

use memchr::memmem::Finder;

use super::{Client, READ_BUFFER_BYTES, Responder};
use crate::links;

const HEAD_TERMINATOR: &[u8] = b"\r\n\r\n";
const CLOSE_REQUEST_SUFFIX: &[u8] = b"close\r\n\r\n";

pub struct Http1Responder {
    terminator_finder: Finder<'static>,
    input: Vec<u8>,
    /// The response, repeated once for each request that can fit in `input`.
    responses: Vec<u8>,
    response_bytes: usize,
}

impl Http1Responder {
    pub fn new() -> Self {
        let response = format!(
            "HTTP/1.1 302 Found\r\nLocation: {}\r\nContent-Length: 0\r\n\r\n",
            links::build_url(0)
        );
        Self {
            terminator_finder: Finder::new(HEAD_TERMINATOR),
            input: vec![0; READ_BUFFER_BYTES],
            responses: response
                .repeat(READ_BUFFER_BYTES / HEAD_TERMINATOR.len())
                .into_bytes(),
            response_bytes: response.len(),
        }
    }
}

impl Responder for Http1Responder {
    fn handle_requests(&mut self, client: &mut Client) -> bool {
        loop {
            let input = match client.read_after_carryover(&mut self.input) {
                Ok(input) => input,
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            };
            let (request_count, consumed_bytes) = (self.terminator_finder.find_iter(input))
                .fold((0, 0), |(count, _), offset| {
                    (count + 1, offset + HEAD_TERMINATOR.len())
                });
            let carryover_start =
                consumed_bytes.max(input.len().saturating_sub(HEAD_TERMINATOR.len() - 1));
            client.carryover.clear();
            client
                .carryover
                .extend_from_slice(&input[carryover_start..]);

            let responses = &self.responses[..request_count * self.response_bytes];
            if client.stream.write_all(responses).is_err() || input.ends_with(CLOSE_REQUEST_SUFFIX)
            {
                return false;
            }
            if input.len() < READ_BUFFER_BYTES {
                return true;
            }
        }
    }
}
