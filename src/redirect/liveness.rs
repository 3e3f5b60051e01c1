//! Decides whether a link is live. Redirects, previews and `/api/v1/resolve` all call this module,
//! so they agree, and differ only in how they render a [`LinkError`].

use crate::model::{CacheRecord, ExtendedLink, LinkId, Millis};
use crate::safety::UrlFilter;

pub(super) enum LiveLink<'a> {
    Plain { id: LinkId, url: &'a [u8] },
    Extended { id: LinkId, link: ExtendedLink<'a> },
}

/// The reason that a request is not redirected.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum LinkError {
    /// The link does not exist, or its `starts_at` is in the future.
    NotFound,
    /// The link is expired, disabled, deleted or at its click limit.
    Gone,
    /// The link or the forwarded URL is blocked.
    Blocked,
    /// The forwarded path would traverse above the target's path.
    PathTraversal,
    /// The forwarded URL would exceed `MAX_TARGET_BYTES`.
    TooLong,
    /// The link has an option that this release does not know.
    Unsupported,
}

/// Always inlined, so that the caller's `match` merges with this one and a plain cache hit
/// constructs no `LiveLink`.
#[inline(always)]
pub(super) fn check_liveness(record: CacheRecord, now: Millis) -> Result<LiveLink, LinkError> {
    let is_expired = |expires_at: Option<Millis>| expires_at.is_some_and(|time| time <= now);
    match record {
        CacheRecord::Link { expires_at, .. } if is_expired(expires_at) => Err(LinkError::Gone),
        CacheRecord::Link { id, url, .. } => Ok(LiveLink::Plain { id, url }),
        CacheRecord::WithExpiredUrl { record, .. } => check_nested_record(record, now),
        CacheRecord::Unsupported { .. } => Err(LinkError::Unsupported),
        CacheRecord::Absent { .. } => Err(LinkError::NotFound),
        CacheRecord::Gone { is_blocked, .. } if is_blocked => Err(LinkError::Blocked),
        CacheRecord::Gone { .. } => Err(LinkError::Gone),
        CacheRecord::Extended { id, bytes } => match ExtendedLink::decode(bytes) {
            None => Err(LinkError::NotFound),
            Some(link) if link.starts_at.is_some_and(|time| now < time) => Err(LinkError::NotFound),
            Some(link) if is_expired(link.expires_at) => Err(LinkError::Gone),
            Some(link) => Ok(LiveLink::Extended { id, link }),
        },
    }
}

#[inline(never)]
fn check_nested_record(bytes: &[u8], now: Millis) -> Result<LiveLink<'_>, LinkError> {
    check_liveness(CacheRecord::decode(bytes).ok_or(LinkError::NotFound)?, now)
}

/// Returns the URL that replaces [`LinkError::Gone`] for `record`, unless it has been blocked.
pub(super) fn find_expired_url<'a>(
    record: CacheRecord<'a>,
    url_filter: &UrlFilter,
) -> Option<&'a [u8]> {
    record
        .get_expired_url()
        .filter(|url| !url_filter.is_blocked(url))
}
