//! The cache record for a key: exactly the data needed to serve a redirect.
//!
//! A record starts with a 64-bit little-endian header: the kind in the low byte, and an id or a
//! time in the other bytes. A plain link is the header and its URL; less common options use other
//! kinds.
//!
//! The kind is also the format version, since releases share Redis during a rolling upgrade. A
//! record of an unknown kind is a cache miss in every release. So the layout of a kind never
//! changes, and a link with a new option must be encoded as a new kind.

use serde::{Deserialize, Serialize};

use super::rule::append_encoded;
use super::{Kind, LinkId, LinkOptions, LinkState, Millis, PackedRules, Status};

const KIND_ABSENT: u8 = 0;
const KIND_GONE: u8 = 1;
const KIND_PLAIN: u8 = 2;
const KIND_EXPIRING: u8 = 3;
const KIND_EXTENDED: u8 = 4;
const KIND_WITH_EXPIRED_URL: u8 = 5;
/// Never written to Redis.
const KIND_UNSUPPORTED: u8 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheRecord<'a> {
    /// A negative cache entry: the key does not exist. Valid until `expires_at`.
    Absent { expires_at: Millis },
    /// Disabled, deleted, blocked, or at its click limit.
    Gone {
        forward_path: bool,
        is_blocked: bool,
    },
    Link {
        id: LinkId,
        expires_at: Option<Millis>,
        url: &'a [u8],
    },
    /// An encoded [`ExtendedLink`]. Requests for plain links never decode one.
    Extended { id: LinkId, bytes: &'a [u8] },
    /// An active link with an `expiredUrl`. `record` is its encoding without that option.
    WithExpiredUrl { url: &'a [u8], record: &'a [u8] },
    /// The link has an option that this release does not know, so this node cannot serve it.
    Unsupported { forward_path: bool },
}

/// A link with options.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExtendedLink<'a> {
    pub forward_path: bool,
    pub forward_query: bool,
    pub kind: Kind,
    pub status: Status,
    pub starts_at: Option<Millis>,
    pub expires_at: Option<Millis>,
    pub confirm: bool,
    /// Whether the link has a click limit, so that the database must grant each redirect.
    pub has_click_limit: bool,
    pub password_hash: Option<&'a str>,
    pub url: &'a [u8],
    #[serde(borrow)]
    pub rules: PackedRules<'a>,
}

impl<'a> ExtendedLink<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        // Trailing bytes would be fields of an unknown format.
        let (link, remainder) = postcard::take_from_bytes(bytes).ok()?;
        remainder.is_empty().then_some(link)
    }

    /// Whether the target is revealed only to a request that passes an access check.
    pub fn has_access_check(&self) -> bool {
        self.confirm || self.has_click_limit || self.password_hash.is_some()
    }
}

/// The fields of a link from which its cache record is encoded.
#[derive(Clone, Copy)]
pub struct RecordSource<'a> {
    pub id: LinkId,
    pub state: LinkState,
    pub expires_at: Option<Millis>,
    pub consumed_clicks: i64,
    pub url: &'a str,
    pub options: &'a LinkOptions,
}

impl RecordSource<'_> {
    pub fn is_gone(&self) -> bool {
        self.state != LinkState::Active
            || self.options.block.is_some()
            || self
                .options
                .max_clicks
                .is_some_and(|max_clicks| self.consumed_clicks >= max_clicks)
    }

    /// Appends the encoded record to `buffer`.
    pub fn encode(&self, buffer: &mut Vec<u8>) {
        let Some(expired_url) = self.get_expired_url() else {
            return self.encode_without_expired_url(buffer);
        };
        let (url, mut record) = (expired_url.as_bytes(), Vec::new());
        self.encode_without_expired_url(&mut record);
        CacheRecord::WithExpiredUrl {
            url,
            record: &record,
        }
        .encode(buffer);
    }

    /// Returns `None` for a link that is disabled, deleted, blocked or unsupported.
    pub fn get_expired_url(&self) -> Option<&str> {
        let options = self.options;
        let url = options.expired_url.as_ref()?.as_str();
        (self.state == LinkState::Active && options.block.is_none() && options.unknown.is_none())
            .then_some(url)
    }

    fn encode_without_expired_url(&self, buffer: &mut Vec<u8>) {
        let Self {
            id,
            expires_at,
            options,
            ..
        } = *self;
        let url = self.url.as_bytes();
        if self.is_gone() {
            return CacheRecord::Gone {
                is_blocked: options.block.is_some(),
                forward_path: options.forward_path,
            }
            .encode(buffer);
        }
        if options.unknown.is_some() {
            let forward_path = options.forward_path;
            return CacheRecord::Unsupported { forward_path }.encode(buffer);
        }
        // `ignore_case` only adds a second key and does not affect the record.
        if *options
            == (LinkOptions {
                ignore_case: options.ignore_case,
                ..LinkOptions::default()
            })
        {
            return CacheRecord::Link {
                id,
                expires_at,
                url,
            }
            .encode(buffer);
        }
        let extended = ExtendedLink {
            forward_path: options.forward_path,
            forward_query: options.forward_query,
            kind: options.kind,
            status: options.status,
            starts_at: options.starts_at,
            expires_at,
            confirm: options.confirm,
            has_click_limit: options.max_clicks.is_some(),
            password_hash: options.password.as_ref().map(|hash| hash.as_str()),
            url,
            rules: PackedRules(&options.rules.pack_rules()),
        };
        CacheRecord::Extended {
            id,
            bytes: &append_encoded(Vec::new(), &extended),
        }
        .encode(buffer);
    }
}

impl<'a> CacheRecord<'a> {
    pub fn encode(&self, buffer: &mut Vec<u8>) {
        let encode_header =
            |kind: u8, header_value: i64| (header_value << 8 | i64::from(kind)).to_le_bytes();
        match *self {
            Self::Absent { expires_at } => buffer.extend(encode_header(KIND_ABSENT, expires_at)),
            Self::Gone {
                forward_path,
                is_blocked,
            } => buffer.extend(encode_header(
                KIND_GONE,
                i64::from(forward_path) | i64::from(is_blocked) << 1,
            )),
            Self::Link {
                id,
                expires_at,
                url,
            } => {
                buffer.reserve(16 + url.len());
                buffer.extend(encode_header(
                    if expires_at.is_some() {
                        KIND_EXPIRING
                    } else {
                        KIND_PLAIN
                    },
                    id,
                ));
                if let Some(expiry) = expires_at {
                    buffer.extend(expiry.to_le_bytes());
                }
                buffer.extend_from_slice(url);
            }
            Self::WithExpiredUrl { url, record } => {
                buffer.extend(encode_header(KIND_WITH_EXPIRED_URL, url.len() as i64));
                buffer.extend_from_slice(url);
                buffer.extend_from_slice(record);
            }
            Self::Unsupported { forward_path } => {
                buffer.extend(encode_header(KIND_UNSUPPORTED, forward_path.into()))
            }
            Self::Extended { id, bytes } => {
                buffer.extend(encode_header(KIND_EXTENDED, id));
                buffer.extend_from_slice(bytes);
            }
        }
    }

    #[inline]
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (header, payload) = bytes.split_first_chunk()?;
        let header_value = i64::from_le_bytes(*header) >> 8;
        match header[0] {
            KIND_PLAIN => Some(Self::Link {
                id: header_value,
                expires_at: None,
                url: payload,
            }),
            KIND_EXPIRING => {
                let (expiry, url) = payload.split_first_chunk()?;
                Some(Self::Link {
                    id: header_value,
                    expires_at: Some(i64::from_le_bytes(*expiry)),
                    url,
                })
            }
            KIND_EXTENDED => Some(Self::Extended {
                id: header_value,
                bytes: payload,
            }),
            KIND_WITH_EXPIRED_URL => {
                let (url, record) = payload.split_at_checked(header_value.try_into().ok()?)?;
                matches!(record.first(), Some(&(KIND_GONE | KIND_EXTENDED)))
                    .then_some(Self::WithExpiredUrl { url, record })
            }
            KIND_GONE => Some(Self::Gone {
                forward_path: header_value & 1 != 0,
                is_blocked: header_value & 2 != 0,
            }),
            KIND_ABSENT => Some(Self::Absent {
                expires_at: header_value,
            }),
            KIND_UNSUPPORTED => Some(Self::Unsupported {
                forward_path: header_value != 0,
            }),
            _ => None,
        }
    }

    /// [`Self::decode`] for bytes from outside this process, whose URLs must be safe in an HTTP
    /// header.
    pub fn decode_checked(bytes: &'a [u8]) -> Option<Self> {
        // A fold, unlike `all`, compiles to vector instructions.
        let is_header_safe = |url: &[u8]| {
            url.iter().fold(!url.is_empty(), |is_valid, byte| {
                is_valid & byte.is_ascii_graphic()
            })
        };
        Self::decode(bytes).filter(|record| match *record {
            Self::Link { id, url, .. } => id >= 0 && is_header_safe(url),
            Self::Extended { id, bytes } => ExtendedLink::decode(bytes).is_some_and(|extended| {
                id >= 0 && is_header_safe(extended.url) && extended.rules.urls().all(is_header_safe)
            }),
            Self::WithExpiredUrl { url, record } => {
                is_header_safe(url) && Self::decode_checked(record).is_some()
            }
            Self::Absent { .. } | Self::Gone { .. } | Self::Unsupported { .. } => true,
        })
    }

    /// Whether this link also matches the paths below its code.
    pub fn forwards_path(&self) -> bool {
        match *self {
            Self::Gone { forward_path, .. } | Self::Unsupported { forward_path } => forward_path,
            Self::Extended { bytes, .. } => bytes.first() == Some(&1),
            Self::WithExpiredUrl { record, .. } => {
                Self::decode(record).is_some_and(|record| record.forwards_path())
            }
            Self::Absent { .. } | Self::Link { .. } => false,
        }
    }

    pub fn get_expired_url(&self) -> Option<&'a [u8]> {
        match *self {
            Self::WithExpiredUrl { url, .. } => Some(url),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_record(record: CacheRecord) -> Vec<u8> {
        let mut bytes = Vec::new();
        record.encode(&mut bytes);
        bytes
    }

    fn encode_link_record(options: &LinkOptions, consumed_clicks: i64) -> Vec<u8> {
        let (mut bytes, url) = (Vec::new(), "https://example.com/");
        RecordSource {
            id: 1,
            state: LinkState::Active,
            expires_at: None,
            consumed_clicks,
            url,
            options,
        }
        .encode(&mut bytes);
        bytes
    }

    #[test]
    fn every_record_kind_round_trips() {
        let url = b"https://example.com/";
        for record in [
            CacheRecord::Absent {
                expires_at: 1_800_000_000_000,
            },
            CacheRecord::Gone {
                forward_path: true,
                is_blocked: false,
            },
            CacheRecord::Gone {
                forward_path: false,
                is_blocked: true,
            },
            CacheRecord::Link {
                id: 62_i64.pow(8),
                expires_at: None,
                url,
            },
            CacheRecord::Link {
                id: 1,
                expires_at: Some(1_900_000_000_000),
                url,
            },
        ] {
            assert_eq!(
                CacheRecord::decode_checked(&encode_record(record)),
                Some(record)
            );
        }
    }

    #[test]
    fn forward_path_is_preserved_at_click_limit() {
        for (forward_path, consumed_clicks) in [(true, 0), (false, 0), (true, 2), (false, 2)] {
            let options = LinkOptions {
                forward_path,
                forward_query: true,
                max_clicks: Some(2),
                ..LinkOptions::default()
            };
            let bytes = encode_link_record(&options, consumed_clicks);
            let record = CacheRecord::decode_checked(&bytes).unwrap();
            assert_eq!(
                matches!(record, CacheRecord::Gone { .. }),
                consumed_clicks == 2
            );
            assert_eq!(record.forwards_path(), forward_path);
        }
    }

    #[test]
    fn expired_url_is_checked_and_keeps_forward_path() {
        for (url, consumed_clicks, is_valid) in [
            ("https://a/", 0, true),
            ("https://a/", 1, true),
            ("https://a/\r\n", 0, false),
        ] {
            let options = LinkOptions {
                forward_path: true,
                max_clicks: Some(1),
                expired_url: Some(crate::model::Target::new_unchecked(url)),
                ..LinkOptions::default()
            };
            let bytes = encode_link_record(&options, consumed_clicks);
            let record = CacheRecord::decode_checked(&bytes);
            assert_eq!(
                record.map(|record| (record.get_expired_url(), record.forwards_path())),
                is_valid.then_some((Some(url.as_bytes()), true))
            );
        }
    }

    #[test]
    fn decode_checked_rejects_header_injection() {
        let record = CacheRecord::Link {
            id: 1,
            expires_at: None,
            url: b"https://a/\r\nSet-Cookie:a",
        };
        assert_eq!(CacheRecord::decode_checked(&encode_record(record)), None);
        assert_eq!(
            CacheRecord::decode_checked(b"something else entirely"),
            None
        );
    }
}
