//! The headers that every request is checked for, found in one pass over its headers.

use super::limits::MAX_UPLOAD_BYTES;
use super::{Framing, Headers, Method, Persistence, ProtocolError, Request};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KnownHeader {
    Host,
    Expect,
    Referrer,
    UserAgent,
    Connection,
    ContentLength,
    TransferEncoding,
    Purpose,
    SecPurpose,
    ForwardedFor,
}

impl KnownHeader {
    #[inline(always)]
    pub fn from_name(name: &[u8]) -> Option<Self> {
        Some(match name.len() {
            4 if eq_lowercase(name, b"host") => Self::Host,
            6 if eq_lowercase(name, b"expect") => Self::Expect,
            7 if eq_lowercase(name, b"referer") => Self::Referrer,
            10 if eq_lowercase(name, b"user-agent") => Self::UserAgent,
            10 if eq_lowercase(name, b"connection") => Self::Connection,
            14 if eq_lowercase(name, b"content-length") => Self::ContentLength,
            17 if eq_lowercase(name, b"transfer-encoding") => Self::TransferEncoding,
            5 if eq_lowercase(name, b"x-moz") => Self::Purpose,
            7 if eq_lowercase(name, b"purpose") => Self::Purpose,
            9 if eq_lowercase(name, b"x-purpose") => Self::Purpose,
            11 if eq_lowercase(name, b"sec-purpose") => Self::SecPurpose,
            15 if eq_lowercase(name, b"x-forwarded-for") => Self::ForwardedFor,
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct KnownHeaders<'a> {
    pub host: Option<&'a [u8]>,
    user_agent: &'a [u8],
    referrer: &'a [u8],
    forwarded_for: Option<&'a [u8]>,
    content_length: Option<&'a [u8]>,
    transfer_encoding: Option<&'a [u8]>,
    expect: Option<&'a [u8]>,
    is_prefetch: bool,
    has_close: bool,
    has_keep_alive: bool,
}

impl<'a> KnownHeaders<'a> {
    #[inline(always)]
    pub fn add_header(
        &mut self,
        header: KnownHeader,
        value: &'a [u8],
    ) -> Result<(), ProtocolError> {
        let set_once = |slot: &mut Option<&'a [u8]>, error| match slot.replace(value) {
            None => Ok(()),
            Some(_) => Err(error),
        };
        match header {
            KnownHeader::Host => set_once(&mut self.host, ProtocolError::InvalidHost)?,
            KnownHeader::Expect => {
                set_once(&mut self.expect, ProtocolError::UnsupportedExpectation)?
            }
            KnownHeader::Referrer => self.referrer = value,
            KnownHeader::ForwardedFor => self.forwarded_for = self.forwarded_for.or(Some(value)),
            KnownHeader::UserAgent => self.user_agent = value,
            KnownHeader::Connection => self.parse_connection_header(value),
            KnownHeader::ContentLength => {
                set_once(&mut self.content_length, ProtocolError::InvalidFraming)?
            }
            KnownHeader::TransferEncoding => {
                set_once(&mut self.transfer_encoding, ProtocolError::InvalidFraming)?
            }
            KnownHeader::Purpose => self.parse_purpose_header(value),
            // Defined only for requests that no user initiated, whatever its value.
            KnownHeader::SecPurpose => self.is_prefetch = true,
        }
        Ok(())
    }

    /// The request, without its body.
    #[inline]
    pub fn build_request(
        &self,
        method: Method,
        path: &'a str,
        query: Option<&'a str>,
        host: Option<&'a [u8]>,
        headers: Headers<'a>,
    ) -> Request<'a> {
        Request {
            method,
            path,
            query,
            host,
            user_agent: self.user_agent,
            referrer: self.referrer,
            forwarded_for: self.forwarded_for,
            is_prefetch: self.is_prefetch,
            body: &[],
            headers,
        }
    }

    #[cold]
    fn parse_purpose_header(&mut self, value: &[u8]) {
        let tokens = value.split(|byte| matches!(byte, b',' | b';'));
        self.is_prefetch |= tokens.map(<[u8]>::trim_ascii).any(|token| {
            eq_lowercase(token, b"prefetch")
                || eq_lowercase(token, b"prerender")
                || eq_lowercase(token, b"preview")
        });
    }

    #[inline]
    fn parse_connection_header(&mut self, value: &[u8]) {
        if eq_lowercase(value, b"keep-alive") {
            self.has_keep_alive = true;
            return;
        }
        for option in split_list(value) {
            self.has_close |= eq_lowercase(option, b"close");
            self.has_keep_alive |= eq_lowercase(option, b"keep-alive");
        }
    }

    #[inline]
    pub fn get_persistence(&self, is_http_1_1: bool) -> Persistence {
        match (self.has_close, is_http_1_1, self.has_keep_alive) {
            (false, true, _) => Persistence::Implicit,
            (false, false, true) => Persistence::KeepAlive,
            _ => Persistence::Close,
        }
    }

    #[inline]
    pub fn expects_continue(&self) -> Result<bool, ProtocolError> {
        match self.expect {
            Some(value) if !eq_lowercase(value, b"100-continue") => {
                Err(ProtocolError::UnsupportedExpectation)
            }
            expect => Ok(expect.is_some()),
        }
    }

    #[inline]
    pub fn parse_content_length(&self) -> Result<Option<usize>, ProtocolError> {
        self.content_length.map(parse_content_length).transpose()
    }

    #[inline]
    pub fn parse_framing(&self, is_http_1_1: bool) -> Result<Framing, ProtocolError> {
        match (self.content_length, self.transfer_encoding) {
            (None, None) => Ok(Framing::Length(0)),
            (Some(length), None) => parse_content_length(length).map(Framing::Length),
            (None, Some(codings)) if is_http_1_1 => match split_list(codings).next_back() {
                _ if eq_lowercase(codings, b"chunked") => Ok(Framing::Delimited),
                Some(last_coding) if eq_lowercase(last_coding, b"chunked") => {
                    Err(ProtocolError::UnsupportedCoding)
                }
                _ => Err(ProtocolError::InvalidFraming),
            },
            _ => Err(ProtocolError::InvalidFraming),
        }
    }
}

/// Compares `text` with `lowercase`, ignoring ASCII case. With a fixed length and no early exit,
/// this compiles to a few vector instructions.
#[inline]
pub fn eq_lowercase<const N: usize>(text: &[u8], lowercase: &[u8; N]) -> bool {
    let is_same_byte = |(actual, expected): (&u8, &u8)| {
        actual | (u8::from(expected.is_ascii_lowercase()) << 5) == *expected
    };
    text.len() == N
        && text
            .iter()
            .zip(lowercase)
            .fold(true, |is_equal, pair| is_equal & is_same_byte(pair))
}

fn split_list(value: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii)
}

/// Accepts digits only: `str::parse` would accept `+5`.
fn parse_content_length(digits: &[u8]) -> Result<usize, ProtocolError> {
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return Err(ProtocolError::InvalidFraming);
    }
    let length = digits.iter().try_fold(0, |length, digit| {
        Some(length * 10 + usize::from(digit - b'0')).filter(|&length| length <= MAX_UPLOAD_BYTES)
    });
    length.ok_or(ProtocolError::BodyTooLarge {
        limit_bytes: MAX_UPLOAD_BYTES,
    })
}

/// Whether every byte is one that RFC 3986 allows in a host and port.
#[inline]
pub fn is_valid_host(host: &[u8]) -> bool {
    const ALLOWED_HOST_BYTES: [bool; 256] = {
        let mut allowed = [false; 256];
        let mut byte = 0u8;
        while byte < 128 {
            allowed[byte as usize] = byte.is_ascii_alphanumeric()
                || matches!(
                    byte,
                    b'!' | b'$'..=b'.' | b':' | b';' | b'=' | b'[' | b']' | b'_' | b'~'
                );
            byte += 1;
        }
        allowed
    };
    host.iter()
        .all(|&byte| ALLOWED_HOST_BYTES[usize::from(byte)])
}
