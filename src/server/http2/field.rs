//! Decoded header fields. A field refers to its bytes by position, so a literal is never copied out
//! of the input, and is classified once, however often it is indexed.

use super::static_table::STATIC_TABLE;
use crate::server::message::KnownHeader;

/// The buffer that contains a name or a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    StaticTable,
    DynamicTable,
    Input,
    HuffmanOutput,
}

/// A range of one buffer, packed into one word so that it is copied by one instruction: from the
/// lowest bit, the length (32 bits), the start (30 bits) and the [`Source`].
#[derive(Clone, Copy)]
pub(super) struct Span(u64);

impl Span {
    #[inline]
    pub fn new(source: Source, start: usize, length: usize) -> Self {
        Self((source as u64) << 62 | (start as u64) << 32 | length as u64)
    }

    /// Appends `bytes` to `buffer`, which is that of `source`, and returns their position.
    #[inline]
    pub fn append(source: Source, buffer: &mut Vec<u8>, bytes: &[u8]) -> Self {
        let start = buffer.len();
        buffer.extend_from_slice(bytes);
        Self::new(source, start, bytes.len())
    }

    #[inline]
    pub fn source(self) -> Source {
        match self.0 >> 62 {
            0 => Source::StaticTable,
            1 => Source::DynamicTable,
            2 => Source::Input,
            _ => Source::HuffmanOutput,
        }
    }

    #[inline]
    pub fn start(self) -> usize {
        (self.0 << 2 >> 34) as usize
    }

    #[inline]
    pub fn length(self) -> usize {
        self.0 as u32 as usize
    }

    #[inline]
    pub fn to_range(self) -> std::ops::Range<usize> {
        self.start()..self.start() + self.length()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FieldKind {
    Method,
    Scheme,
    Authority,
    Path,
    Known(KnownHeader),
    Te,
    Other,
    /// An invalid name, an unknown pseudo-header or a connection-specific field.
    Forbidden,
}

impl FieldKind {
    #[inline]
    pub fn from_name(name: &[u8]) -> Self {
        match name {
            b":method" => Self::Method,
            b":scheme" => Self::Scheme,
            b":authority" => Self::Authority,
            b":path" => Self::Path,
            b"te" => Self::Te,
            b"keep-alive" | b"proxy-connection" | b"upgrade" => Self::Forbidden,
            _ if !is_lowercase_token(name) => Self::Forbidden,
            _ => match KnownHeader::from_name(name) {
                Some(KnownHeader::Connection | KnownHeader::TransferEncoding) => Self::Forbidden,
                known_header => known_header.map_or(Self::Other, Self::Known),
            },
        }
    }
}

#[inline]
fn is_lowercase_token(name: &[u8]) -> bool {
    let is_unusual = |byte: u8| !(byte.is_ascii_lowercase() | (byte == b'-'));
    let is_valid = |&byte| is_token_byte(byte) && !byte.is_ascii_uppercase();
    !name.is_empty() && (!contains_byte(name, is_unusual) || name.iter().all(is_valid))
}

pub(super) fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)
}

/// Tests 16 or 8 bytes at a time, with a last chunk that overlaps the previous one, so that short
/// strings are vectorized too.
#[inline]
fn contains_byte(bytes: &[u8], predicate: impl Fn(u8) -> bool + Copy) -> bool {
    #[inline]
    fn test_chunk<const N: usize>(chunk: &[u8; N], predicate: impl Fn(u8) -> bool) -> bool {
        (chunk.iter()).fold(false, |is_found, &byte| is_found | predicate(byte))
    }
    if let Some(last) = bytes.last_chunk::<16>() {
        let mut chunks = bytes.as_chunks::<16>().0.iter();
        test_chunk(last, predicate) || chunks.any(|chunk| test_chunk(chunk, predicate))
    } else if let (Some(first), Some(last)) = (bytes.first_chunk::<8>(), bytes.last_chunk::<8>()) {
        test_chunk(first, predicate) | test_chunk(last, predicate)
    } else {
        bytes.iter().any(|&byte| predicate(byte))
    }
}

/// Ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ValueValidity {
    Valid,
    /// Allowed by HTTP/2, so a load balancer may forward it. It gets a 400, as over HTTP/1.
    HasControlCharacter,
    /// Forbidden by RFC 9113, section 8.2.1.
    Malformed,
}

impl ValueValidity {
    #[inline]
    pub fn from_value(value: &[u8]) -> Self {
        if matches!(value, [b' ' | b'\t', ..] | [.., b' ' | b'\t']) {
            Self::Malformed
        } else if !contains_byte(value, |byte| (byte < b' ') | (byte == 0x7f)) {
            Self::Valid
        } else if memchr::memchr3(0, b'\r', b'\n', value).is_some() {
            Self::Malformed
        } else if (value.iter()).any(|&byte| byte != b'\t' && byte.is_ascii_control()) {
            Self::HasControlCharacter
        } else {
            Self::Valid
        }
    }
}

#[derive(Clone, Copy)]
pub struct Field {
    pub(super) name: Span,
    pub(super) value: Span,
    pub(super) kind: FieldKind,
    pub(super) validity: ValueValidity,
}

/// The fields of one header block, with the buffers that they refer to.
#[derive(Clone, Copy)]
pub struct FieldList<'a> {
    pub(super) fields: &'a [Field],
    /// Indexed by [`Source`].
    pub(super) buffers: [&'a [u8]; 4],
}

impl<'a> FieldList<'a> {
    /// The list that [`Self::copy_to`] wrote.
    pub fn from_copy(fields: &'a [Field], bytes: &'a [u8]) -> Self {
        let buffers = [&STATIC_TABLE.bytes, bytes, &[], &[]];
        Self { fields, buffers }
    }

    /// Copies the list into two empty buffers.
    pub fn copy_to(&self, fields: &mut Vec<Field>, bytes: &mut Vec<u8>) {
        let mut copy_span = |span: Span| match span.source() {
            Source::StaticTable => span,
            _ => Span::append(Source::DynamicTable, bytes, self.get_bytes(span)),
        };
        fields.extend(self.fields.iter().map(|field| Field {
            name: copy_span(field.name),
            value: copy_span(field.value),
            ..*field
        }));
    }

    pub fn field_count(&self) -> usize {
        self.fields.len()
    }

    #[inline]
    pub fn get_name_and_value(&self, index: usize) -> (&'a [u8], &'a [u8]) {
        let field = &self.fields[index];
        (self.get_bytes(field.name), self.get_bytes(field.value))
    }

    /// The unvalidated `:path`, without its leading slash and query.
    #[inline]
    pub fn find_path_hint(&self) -> Option<&'a [u8]> {
        let target = self.find_value(FieldKind::Path)?.get(1..)?;
        target.split(|&byte| byte == b'?').next()
    }

    pub fn is_head_request(&self) -> bool {
        self.find_value(FieldKind::Method) == Some(b"HEAD")
    }

    #[inline]
    fn find_value(&self, kind: FieldKind) -> Option<&'a [u8]> {
        let field = self.fields.iter().find(|field| field.kind == kind)?;
        Some(self.get_bytes(field.value))
    }

    #[inline]
    pub(super) fn get_bytes(&self, span: Span) -> &'a [u8] {
        &self.buffers[span.source() as usize][span.to_range()]
    }
}
