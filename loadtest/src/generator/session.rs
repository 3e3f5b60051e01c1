//! The protocol state of one connection: its requests in flight. Performs no I/O.

use std::collections::VecDeque;

use super::Protocol;
use super::http2::Http2Session;
use super::requests::RequestWriter;
use super::response_checker::{ExpectedResponse, ResponseChecker, ResponseError};

pub enum Session {
    Http1 {
        expected_responses: VecDeque<ExpectedResponse>,
        /// Whether a response had `Connection: close`.
        is_closing: bool,
    },
    Http2(Box<Http2Session>),
}

impl Session {
    pub fn new(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Http1 => Self::Http1 {
                expected_responses: VecDeque::new(),
                is_closing: false,
            },
            Protocol::Http2 => Self::Http2(Box::default()),
        }
    }

    /// Returns the number of requests that await a response.
    pub fn pending_count(&self) -> usize {
        match self {
            Self::Http1 {
                expected_responses, ..
            } => expected_responses.len(),
            Self::Http2(session) => session.open_stream_count,
        }
    }

    /// Appends the next request to `output`. Returns `None` if the keys are exhausted.
    pub fn write_request(
        &mut self,
        requests: &mut RequestWriter,
        output: &mut Vec<u8>,
    ) -> Option<()> {
        match self {
            Self::Http1 {
                expected_responses, ..
            } => expected_responses.push_back(requests.write_http1_request(output)?),
            Self::Http2(session) => requests.write_http2_request(session, output)?,
        }
        Some(())
    }

    /// Removes the complete responses or frames from `input`, and calls `on_response` for each
    /// response. Appends any bytes to send in reply to `output`.
    pub fn process_input(
        &mut self,
        input: &mut &[u8],
        output: &mut Vec<u8>,
        checker: &mut ResponseChecker,
        mut on_response: impl FnMut(ExpectedResponse, Option<ResponseError>),
    ) -> Result<(), ResponseError> {
        let (expected_responses, is_closing) = match self {
            Self::Http2(session) => return session.process_input(input, output, on_response),
            Self::Http1 {
                expected_responses,
                is_closing,
            } => (expected_responses, is_closing),
        };
        while !input.is_empty() {
            let expected = *expected_responses.front().ok_or(ResponseError::Malformed)?;
            let Some(response) = checker.check_response(input, &expected)? else {
                break;
            };
            on_response(expected, response.error);
            *is_closing |= response.is_last;
            expected_responses.pop_front();
            *input = &input[response.byte_count..];
        }
        Ok(())
    }
}
