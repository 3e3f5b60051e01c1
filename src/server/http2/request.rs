//! Builds a request from decoded fields, and validates them (RFC 9113, section 8).

use super::field::{FieldKind, FieldList, ValueValidity, is_token_byte};
use crate::server::message::{
    Framing, Headers, KnownHeaders, Method, ParsedRequest, Persistence, ProtocolError,
    ResponseOptions, Version, is_valid_host, split_query,
};

pub enum HeadError {
    /// A violation of HTTP/2, which resets the stream.
    Malformed,
    /// An error that a load balancer may have passed on from its client, which gets a response.
    Rejected(ProtocolError),
}

impl From<ProtocolError> for HeadError {
    fn from(error: ProtocolError) -> Self {
        Self::Rejected(error)
    }
}

#[inline(always)]
pub fn parse_fields<'a>(
    list: &FieldList<'a>,
    stream_id: u32,
) -> Result<ParsedRequest<'a>, HeadError> {
    let [mut method, mut scheme, mut authority, mut target] = [None; 4];
    let mut known_headers = KnownHeaders::default();
    let (mut validity, mut pseudo_header_count) = (ValueValidity::Valid, 0);
    for (index, field) in list.fields.iter().enumerate() {
        validity = validity.max(field.validity);
        let pseudo_header = match field.kind {
            FieldKind::Other => continue,
            FieldKind::Method => &mut method,
            FieldKind::Scheme => &mut scheme,
            FieldKind::Authority => &mut authority,
            FieldKind::Path => &mut target,
            FieldKind::Known(header) => {
                known_headers.add_header(header, list.get_bytes(field.value))?;
                continue;
            }
            FieldKind::Te
                if list
                    .get_bytes(field.value)
                    .eq_ignore_ascii_case(b"trailers") =>
            {
                continue;
            }
            FieldKind::Te | FieldKind::Forbidden => return Err(HeadError::Malformed),
        };
        let previous_value = pseudo_header.replace(list.get_bytes(field.value));
        if previous_value.is_some() || index != pseudo_header_count {
            return Err(HeadError::Malformed);
        }
        pseudo_header_count += 1;
    }
    match validity {
        ValueValidity::Valid => {}
        ValueValidity::HasControlCharacter => return Err(ProtocolError::Malformed.into()),
        ValueValidity::Malformed => return Err(HeadError::Malformed),
    }
    let method_name = match method {
        Some(b"GET") => "GET",
        Some(b"CONNECT") => return Err(ProtocolError::UnsupportedMethod.into()),
        name => name.and_then(parse_token).ok_or(HeadError::Malformed)?,
    };
    let method = Method::from_name(method_name);
    let (Some([_, ..]), Some(target @ [_, ..])) = (scheme, target) else {
        return Err(HeadError::Malformed);
    };
    let (path, query) = split_query(parse_target(method, target)?);
    if let (Some(authority), Some(host)) = (authority, known_headers.host)
        && !authority.eq_ignore_ascii_case(host)
    {
        return Err(HeadError::Malformed);
    }
    let host = authority.or(known_headers.host);
    if !host.is_none_or(is_valid_host) {
        return Err(ProtocolError::InvalidHost.into());
    }
    let content_length = match known_headers.parse_content_length() {
        Err(ProtocolError::InvalidFraming) => return Err(HeadError::Malformed),
        result => result?,
    };
    Ok(ParsedRequest {
        request: known_headers.build_request(method, path, query, host, Headers::Http2(*list)),
        method_name,
        options: get_response_options(stream_id, method == Method::Head),
        expects_continue: known_headers.expects_continue()?,
        head: &[],
        framing: content_length.map_or(Framing::Delimited, Framing::Length),
    })
}

#[inline]
pub fn get_response_options(stream_id: u32, is_head_request: bool) -> ResponseOptions {
    ResponseOptions {
        is_head_request,
        persistence: Persistence::Implicit,
        version: Version::Http2 { stream_id },
    }
}

/// Whether `list` may end a request. Trailers are otherwise ignored.
pub fn is_valid_trailer(list: &FieldList) -> bool {
    list.fields.iter().all(|field| {
        matches!(field.kind, FieldKind::Known(_) | FieldKind::Other)
            && field.validity != ValueValidity::Malformed
    })
}

fn parse_token(bytes: &[u8]) -> Option<&str> {
    let is_token = !bytes.is_empty() && bytes.iter().copied().all(is_token_byte);
    str::from_utf8(bytes).ok().filter(|_| is_token)
}

#[inline]
fn parse_target(method: Method, target: &[u8]) -> Result<&str, HeadError> {
    if !target.starts_with(b"/") && (method != Method::Options || target != b"*") {
        return Err(HeadError::Malformed);
    }
    let has_whitespace = (target.iter()).fold(false, |is_found, &byte| is_found | (byte <= b' '));
    let target = str::from_utf8(target).ok().filter(|_| !has_whitespace);
    Ok(target.ok_or(ProtocolError::InvalidTarget)?)
}
