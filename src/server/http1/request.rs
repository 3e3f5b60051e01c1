//! Parses a request head without copying. httparse tokenizes it, and one pass over the headers
//! validates what httparse does not (`Host`, framing, `Connection`, `Expect`).

use std::mem::MaybeUninit;

use httparse::{Header, Status};

use crate::server::message::limits::{MAX_HEAD_BYTES, MAX_HEADERS};
use crate::server::message::{
    Framing, Headers, KnownHeader, KnownHeaders, Method, ParsedRequest, ProtocolError,
    ResponseOptions, Version, eq_lowercase, is_valid_host, split_query,
};

/// Stack storage for the headers that a request borrows.
pub type HeaderSlots<'a> = [MaybeUninit<Header<'a>>; MAX_HEADERS];

#[inline]
pub fn new_header_slots<'a>() -> HeaderSlots<'a> {
    [const { MaybeUninit::uninit() }; MAX_HEADERS]
}

/// Consumes one request from the front of `input` if it is valid, complete and not chunked. Any
/// other input is left for a `RequestBuffer` to accumulate or reject.
#[inline]
pub fn parse_complete_request<'a, 'input: 'a>(
    input: &mut &'input [u8],
    slots: &'a mut HeaderSlots<'a>,
) -> Option<ParsedRequest<'a>> {
    let bytes = skip_line_ends(input);
    let mut parsed = parse_head(bytes, slots).ok()??;
    let Framing::Length(length) = parsed.framing else {
        return None;
    };
    (parsed.request.body, *input) = bytes[parsed.head.len()..].split_at_checked(length)?;
    Some(parsed)
}

/// Old clients follow a body with an empty line, which belongs to no request.
#[inline]
pub fn skip_line_ends(mut bytes: &[u8]) -> &[u8] {
    while let [b'\r' | b'\n', remainder @ ..] = bytes {
        bytes = remainder;
    }
    bytes
}

/// Parses the head at the front of `bytes`. Returns `None` if it is incomplete.
#[inline]
pub fn parse_head<'a>(
    bytes: &'a [u8],
    slots: &'a mut HeaderSlots<'a>,
) -> Result<Option<ParsedRequest<'a>>, ProtocolError> {
    let bytes = &bytes[..bytes.len().min(MAX_HEAD_BYTES)];
    let mut raw_request = httparse::Request::new(&mut []);
    let head = match raw_request.parse_with_uninit_headers(bytes, slots) {
        Ok(Status::Complete(length)) => &bytes[..length],
        Ok(Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
        Ok(Status::Partial) if !bytes.contains(&b'\n') => return Err(ProtocolError::TargetTooLong),
        Ok(Status::Partial) => return Err(ProtocolError::HeadTooLarge),
        Err(httparse::Error::TooManyHeaders) => return Err(ProtocolError::TooManyHeaders),
        Err(_) => return Err(ProtocolError::Malformed),
    };
    let (Some(method_name), Some(target)) = (raw_request.method, raw_request.path) else {
        return Err(ProtocolError::Malformed);
    };
    let method = Method::from_name(method_name);
    if method == Method::Other && method_name == "CONNECT" {
        return Err(ProtocolError::UnsupportedMethod);
    }
    let is_http_1_1 = raw_request.version == Some(1);
    let mut known_headers = KnownHeaders::default();
    for header in &*raw_request.headers {
        if let Some(known_header) = KnownHeader::from_name(header.name.as_bytes()) {
            known_headers.add_header(known_header, header.value)?;
        }
    }
    let (authority, target) = split_authority(method, target)?;
    let (path, query) = split_query(target);
    if !known_headers.host.map_or(!is_http_1_1, is_valid_host) {
        return Err(ProtocolError::InvalidHost);
    }
    let (host, headers) = (
        authority.or(known_headers.host),
        Headers::Http1(raw_request.headers),
    );
    Ok(Some(ParsedRequest {
        request: known_headers.build_request(method, path, query, host, headers),
        method_name,
        options: ResponseOptions {
            is_head_request: method == Method::Head,
            persistence: known_headers.get_persistence(is_http_1_1),
            version: if is_http_1_1 {
                Version::Http11
            } else {
                Version::Http10
            },
        },
        expects_continue: is_http_1_1 && known_headers.expects_continue()?,
        head,
        framing: known_headers.parse_framing(is_http_1_1)?,
    }))
}

/// Splits the host, which overrides the `Host` header, off a target in absolute form.
#[inline]
fn split_authority(method: Method, target: &str) -> Result<(Option<&[u8]>, &str), ProtocolError> {
    if target.starts_with('/') || (method == Method::Options && target == "*") {
        return Ok((None, target));
    }
    let (scheme, remainder) = target
        .split_once("://")
        .ok_or(ProtocolError::InvalidTarget)?;
    let (authority, remainder) =
        remainder.split_at(remainder.find(['/', '?', '#']).unwrap_or(remainder.len()));
    let (scheme, authority) = (scheme.as_bytes(), authority.as_bytes());
    if (eq_lowercase(scheme, b"http") || eq_lowercase(scheme, b"https"))
        && !authority.is_empty()
        && is_valid_host(authority)
    {
        Ok((Some(authority), remainder))
    } else {
        Err(ProtocolError::InvalidTarget)
    }
}
