//! A request as the handler sees it, borrowed from the bytes that were read.

use httparse::Header;

use super::ResponseOptions;
use crate::server::http2::FieldList;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    Get,
    Head,
    Post,
    Put,
    Patch,
    Delete,
    Options,
    Other,
}

impl Method {
    pub(in crate::server) fn from_name(name: &str) -> Self {
        match name {
            "GET" => Self::Get,
            "HEAD" => Self::Head,
            "POST" => Self::Post,
            "PUT" => Self::Put,
            "PATCH" => Self::Patch,
            "DELETE" => Self::Delete,
            "OPTIONS" => Self::Options,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: Method,
    /// As sent, not decoded: it may contain `"`, `<`, `\` and raw UTF-8, but no space or ASCII
    /// control character. Starts with `/`, except that it is `*` for `OPTIONS *`.
    pub path: &'a str,
    /// As sent, without its `?`. A fragment, which a client should not send, is removed.
    pub query: Option<&'a str>,
    /// Includes the port, if one was sent. HTTP/1.1 requires it.
    pub host: Option<&'a [u8]>,
    /// Empty if there is none.
    pub user_agent: &'a [u8],
    /// Empty if there is none.
    pub referrer: &'a [u8],
    /// The first `X-Forwarded-For` header, which the client may have forged.
    pub forwarded_for: Option<&'a [u8]>,
    /// Whether a header declares the request speculative: a prefetch, a prerender or a preview.
    pub is_prefetch: bool,
    pub body: &'a [u8],
    pub(in crate::server) headers: Headers<'a>,
}

impl<'a> Request<'a> {
    /// The first value of the header `name`, matched case-insensitively.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.header_values(name).next()
    }

    /// Every value of a header, in the order sent. HTTP/2 may send `Cookie` as several values.
    pub fn header_values(&self, name: &str) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        (self.headers.iter_names_and_values())
            .filter(move |(actual_name, _)| actual_name.eq_ignore_ascii_case(name.as_bytes()))
            .map(|(_, value)| value)
    }
}

/// All headers of a request, as its protocol's parser left them.
#[derive(Clone, Copy)]
pub enum Headers<'a> {
    Http1(&'a [Header<'a>]),
    /// A head that has been validated, including its request line.
    Http1Head(&'a [u8]),
    Http2(FieldList<'a>),
}

impl<'a> Headers<'a> {
    fn iter_names_and_values(&self) -> impl DoubleEndedIterator<Item = (&'a [u8], &'a [u8])> {
        let (header_count, head): (_, &[u8]) = match *self {
            Self::Http1(headers) => (headers.len(), &[]),
            Self::Http1Head(head) => (0, head),
            Self::Http2(list) => (list.field_count(), &[]),
        };
        let parsed_headers = (0..header_count).filter_map(move |index| match self {
            Self::Http1(headers) => Some((headers[index].name.as_bytes(), headers[index].value)),
            Self::Http1Head(_) => None,
            Self::Http2(list) => Some(list.get_name_and_value(index)),
        });
        // The request line yields a name with a space, which no lookup matches.
        let header_lines = head.split(|&byte| byte == b'\n').filter_map(|line| {
            let colon_index = memchr::memchr(b':', line)?;
            Some((&line[..colon_index], line[colon_index + 1..].trim_ascii()))
        });
        parsed_headers.chain(header_lines)
    }
}

/// A request and its protocol-level metadata.
pub struct ParsedRequest<'a> {
    pub request: Request<'a>,
    /// The method as sent, for logs.
    pub method_name: &'a str,
    pub options: ResponseOptions,
    pub expects_continue: bool,
    /// The bytes of an HTTP/1 head.
    pub(in crate::server) head: &'a [u8],
    pub(in crate::server) framing: Framing,
}

#[derive(Clone, Copy)]
pub enum Framing {
    Length(usize),
    /// By chunked encoding, or by the end of an HTTP/2 stream.
    Delimited,
}

#[inline(always)]
pub fn split_query(target: &str) -> (&str, Option<&str>) {
    let end = target.bytes().position(|byte| matches!(byte, b'?' | b'#'));
    let (path, remainder) = target.split_at(end.unwrap_or(target.len()));
    let query = remainder
        .strip_prefix('?')
        .and_then(|remainder| remainder.split('#').next());
    (if path.is_empty() { "/" } else { path }, query)
}
