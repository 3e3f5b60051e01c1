//! HPACK's static table (RFC 7541, appendix A).

use std::sync::LazyLock;

use super::field::{Field, FieldKind, Source, Span, ValueValidity};

const ENTRIES: [(&str, &str); 61] = [
    (":authority", ""),
    (":method", "GET"),
    (":method", "POST"),
    (":path", "/"),
    (":path", "/index.html"),
    (":scheme", "http"),
    (":scheme", "https"),
    (":status", "200"),
    (":status", "204"),
    (":status", "206"),
    (":status", "304"),
    (":status", "400"),
    (":status", "404"),
    (":status", "500"),
    ("accept-charset", ""),
    ("accept-encoding", "gzip, deflate"),
    ("accept-language", ""),
    ("accept-ranges", ""),
    ("accept", ""),
    ("access-control-allow-origin", ""),
    ("age", ""),
    ("allow", ""),
    ("authorization", ""),
    ("cache-control", ""),
    ("content-disposition", ""),
    ("content-encoding", ""),
    ("content-language", ""),
    ("content-length", ""),
    ("content-location", ""),
    ("content-range", ""),
    ("content-type", ""),
    ("cookie", ""),
    ("date", ""),
    ("etag", ""),
    ("expect", ""),
    ("expires", ""),
    ("from", ""),
    ("host", ""),
    ("if-match", ""),
    ("if-modified-since", ""),
    ("if-none-match", ""),
    ("if-range", ""),
    ("if-unmodified-since", ""),
    ("last-modified", ""),
    ("link", ""),
    ("location", ""),
    ("max-forwards", ""),
    ("proxy-authenticate", ""),
    ("proxy-authorization", ""),
    ("range", ""),
    ("referer", ""),
    ("refresh", ""),
    ("retry-after", ""),
    ("server", ""),
    ("set-cookie", ""),
    ("strict-transport-security", ""),
    ("transfer-encoding", ""),
    ("user-agent", ""),
    ("vary", ""),
    ("via", ""),
    ("www-authenticate", ""),
];

pub(super) struct StaticTable {
    /// The names and values, which [`Source::StaticTable`] refers to.
    pub bytes: Vec<u8>,
    /// The field with index 1 comes first.
    pub fields: [Field; ENTRIES.len()],
}

pub(super) static STATIC_TABLE: LazyLock<StaticTable> = LazyLock::new(|| {
    let mut bytes = Vec::new();
    let fields = ENTRIES.map(|(name, value)| Field {
        name: Span::append(Source::StaticTable, &mut bytes, name.as_bytes()),
        value: Span::append(Source::StaticTable, &mut bytes, value.as_bytes()),
        kind: FieldKind::from_name(name.as_bytes()),
        validity: ValueValidity::Valid,
    });
    StaticTable { bytes, fields }
});
