//! Frames HTTP/1.1 responses and validates each against its request. Performs no I/O.

use std::fmt;

use memchr::memmem;

use crate::links::{self, Digits};

/// A longer response is treated as malformed.
pub const MAX_RESPONSE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum ExpectedResponse {
    Redirect(Digits),
    NotFound,
    Created(Digits),
    Edited(Digits),
}

/// Why a request did not receive the expected response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ResponseError {
    Status(u16),
    WrongLocation,
    WrongLink,
    Malformed,
    /// `RST_STREAM` with this error code.
    StreamReset(u32),
    /// `GOAWAY` with this error code.
    GoAway(u32),
    Disconnected,
    TimedOut,
}

impl fmt::Display for ResponseError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Status(status) => write!(f, "unexpected status {status}"),
            Self::WrongLocation => f.write_str("wrong Location"),
            Self::WrongLink => f.write_str("link without the requested URL"),
            Self::Malformed => f.write_str("malformed response"),
            Self::StreamReset(code) => write!(f, "stream reset with error code {code}"),
            Self::GoAway(code) => write!(f, "GOAWAY with error code {code}"),
            Self::Disconnected => f.write_str("connection lost"),
            Self::TimedOut => f.write_str("response timed out"),
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct CheckedResponse {
    pub byte_count: usize,
    /// Whether the server closes the connection after this response.
    pub is_last: bool,
    pub error: Option<ResponseError>,
}

/// Caches the last correct redirect. The next one nearly always differs only in the link number, so
/// a single comparison validates it.
#[derive(Default)]
pub struct ResponseChecker {
    cached_response: Vec<u8>,
    digits_offset: usize,
}

impl ResponseChecker {
    /// Validates the response at the start of `input`. Returns `None` if it is incomplete.
    /// After an `Err`, no further response on that connection can be framed.
    pub fn check_response(
        &mut self,
        input: &[u8],
        expected: &ExpectedResponse,
    ) -> Result<Option<CheckedResponse>, ResponseError> {
        if let ExpectedResponse::Redirect(digits) = expected
            && !self.cached_response.is_empty()
        {
            self.cached_response[self.digits_offset..][..links::DIGIT_COUNT]
                .copy_from_slice(digits);
            if input.starts_with(&self.cached_response) {
                return Ok(Some(CheckedResponse {
                    byte_count: self.cached_response.len(),
                    is_last: false,
                    error: None,
                }));
            }
        }
        let Some(head) = ResponseHead::parse(input)? else {
            return if input.len() > MAX_RESPONSE_BYTES {
                Err(ResponseError::Malformed)
            } else {
                Ok(None)
            };
        };
        let body_bytes = match head.content_length {
            Some(content_length) => Some(content_length),
            None => measure_chunked_body(&input[head.byte_count..])?,
        };
        let Some(response_bytes) =
            body_bytes.and_then(|body_bytes| input.get(..head.byte_count + body_bytes))
        else {
            return Ok(None);
        };
        let error = match (expected, head.status) {
            (ExpectedResponse::Redirect(digits), 302) => {
                let is_correct =
                    response_bytes[head.location.clone()] == links::build_url_bytes(digits);
                if is_correct && !head.is_last {
                    response_bytes.clone_into(&mut self.cached_response);
                    self.digits_offset = head.location.start + links::DIGITS_OFFSET;
                }
                (!is_correct).then_some(ResponseError::WrongLocation)
            }
            (ExpectedResponse::NotFound, 404) => None,
            (ExpectedResponse::Created(_), 201) if head.location.is_empty() => {
                Some(ResponseError::WrongLocation)
            }
            (ExpectedResponse::Created(digits), 201) | (ExpectedResponse::Edited(digits), 200) => {
                let url_offset = memmem::find(
                    &response_bytes[head.byte_count..],
                    &links::build_url_bytes(digits),
                );
                url_offset.is_none().then_some(ResponseError::WrongLink)
            }
            (_, status) => Some(ResponseError::Status(status)),
        };
        Ok(Some(CheckedResponse {
            byte_count: response_bytes.len(),
            is_last: head.is_last,
            error,
        }))
    }
}

/// Returns the length of the chunked body at the start of `input`, or `None` if it is incomplete.
/// Trailers are malformed.
fn measure_chunked_body(input: &[u8]) -> Result<Option<usize>, ResponseError> {
    let mut offset = 0;
    while let httparse::Status::Complete((line_bytes, data_bytes)) =
        httparse::parse_chunk_size(&input[offset..]).or(Err(ResponseError::Malformed))?
    {
        if data_bytes.saturating_add(offset as u64) > MAX_RESPONSE_BYTES as u64 {
            return Err(ResponseError::Malformed);
        }
        offset += line_bytes + data_bytes as usize + 2;
        match input.get(offset - 2..offset) {
            None => break,
            Some(b"\r\n") if data_bytes == 0 => return Ok(Some(offset)),
            Some(b"\r\n") => {}
            Some(_) => return Err(ResponseError::Malformed),
        }
    }
    Ok(None)
}

struct ResponseHead {
    byte_count: usize,
    status: u16,
    location: std::ops::Range<usize>,
    /// `None` for a chunked body.
    content_length: Option<usize>,
    is_last: bool,
}

impl ResponseHead {
    fn parse(input: &[u8]) -> Result<Option<Self>, ResponseError> {
        let mut headers = [httparse::EMPTY_HEADER; 48];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(byte_count) =
            response.parse(input).or(Err(ResponseError::Malformed))?
        else {
            return Ok(None);
        };
        let find_header = |name: &str| {
            let mut headers = response.headers.iter();
            headers
                .find(|header| header.name.eq_ignore_ascii_case(name))
                .map(|header| header.value)
        };
        let content_length = find_header("content-length")
            .and_then(|value| str::from_utf8(value).ok()?.parse().ok())
            .filter(|bytes| *bytes <= MAX_RESPONSE_BYTES);
        if content_length.is_none() && find_header("transfer-encoding") != Some(b"chunked") {
            return Err(ResponseError::Malformed);
        }
        let location = find_header("location")
            .filter(|value| !value.is_empty())
            .map_or(0..0, |value| {
                let start = value.as_ptr().addr() - input.as_ptr().addr();
                start..start + value.len()
            });
        Ok(Some(Self {
            byte_count,
            status: response.code.ok_or(ResponseError::Malformed)?,
            location,
            content_length,
            is_last: find_header("connection")
                .is_some_and(|value| value.eq_ignore_ascii_case(b"close")),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_redirect(number: u64) -> String {
        let url = links::build_url(number);
        format!("HTTP/1.1 302 Found\r\nlocation: {url}\r\nContent-Length: 5\r\n\r\nmoved")
    }

    fn expect_redirect_to(number: u64) -> ExpectedResponse {
        ExpectedResponse::Redirect(links::encode_digits(number))
    }

    fn get_response_error(
        checker: &mut ResponseChecker,
        response: &str,
        expected: ExpectedResponse,
    ) -> Option<ResponseError> {
        checker
            .check_response(response.as_bytes(), &expected)
            .unwrap()
            .unwrap()
            .error
    }

    #[test]
    fn response_is_framed_only_when_body_is_complete() {
        let mut checker = ResponseChecker::default();
        for number in [7, 8] {
            let byte_count = build_redirect(number).len();
            let stream = build_redirect(number) + &build_redirect(9);
            for end in 0..=stream.len() {
                let expected = (end >= byte_count).then_some(CheckedResponse {
                    byte_count,
                    is_last: false,
                    error: None,
                });
                assert_eq!(
                    checker.check_response(&stream.as_bytes()[..end], &expect_redirect_to(number)),
                    Ok(expected)
                );
            }
        }
    }

    #[test]
    fn chunked_response_is_framed_at_its_last_chunk() {
        let response =
            b"HTTP/1.1 404 Not Found\r\ntransfer-encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n";
        for end in 0..=response.len() {
            let checked = ResponseChecker::default()
                .check_response(&response[..end], &ExpectedResponse::NotFound);
            let byte_count = checked.unwrap().map(|response| response.byte_count);
            assert_eq!(byte_count, (end == response.len()).then_some(end));
        }
    }

    #[test]
    fn incorrect_response_is_detected_after_correct_response() {
        let checker = &mut ResponseChecker::default();
        assert_eq!(
            get_response_error(checker, &build_redirect(7), expect_redirect_to(7)),
            None
        );
        assert_eq!(
            get_response_error(checker, &build_redirect(7), expect_redirect_to(8)),
            Some(ResponseError::WrongLocation)
        );
        let wrong_host = build_redirect(8).replace(".com", ".org");
        assert_eq!(
            get_response_error(checker, &wrong_host, expect_redirect_to(8)),
            Some(ResponseError::WrongLocation)
        );
        let permanent = build_redirect(8).replace("302", "301");
        assert_eq!(
            get_response_error(checker, &permanent, expect_redirect_to(8)),
            Some(ResponseError::Status(301))
        );
        assert_eq!(
            get_response_error(checker, &build_redirect(8), ExpectedResponse::NotFound),
            Some(ResponseError::Status(302))
        );
    }

    #[test]
    fn create_response_must_contain_requested_url() {
        let url = links::build_url(7);
        let response =
            format!("HTTP/1.1 201 Created\r\nLocation: /a\r\nContent-Length: 87\r\n\r\n{url}");
        let checker = &mut ResponseChecker::default();
        assert_eq!(
            get_response_error(
                checker,
                &response,
                ExpectedResponse::Created(links::encode_digits(7))
            ),
            None
        );
        assert_eq!(
            get_response_error(
                checker,
                &response,
                ExpectedResponse::Created(links::encode_digits(8))
            ),
            Some(ResponseError::WrongLink)
        );
    }

    #[test]
    fn response_without_valid_content_length_is_malformed() {
        for response in [
            "SSH-2.0\r\n\r\n",
            "HTTP/1.1 404 Not Found\r\n\r\n",
            "HTTP/1.1 404 Not Found\r\nContent-Length: 18446744073709551615\r\n\r\n",
        ] {
            let result = ResponseChecker::default()
                .check_response(response.as_bytes(), &ExpectedResponse::NotFound);
            assert_eq!(result, Err(ResponseError::Malformed));
        }
    }
}
