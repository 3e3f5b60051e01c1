//! Builds the response of `/api/v1/resolve`.

use super::forward::Forwarder;
use super::liveness::{LinkError, LiveLink, check_liveness, find_expired_url};
use super::{LinkMatch, pages};
use crate::model::{Kind, Millis, Resolution, Status};
use crate::safety::UrlFilter;
use crate::server::message::Response;

pub(super) fn build_response(
    link_match: &LinkMatch,
    url_filter: &UrlFilter,
    now: Millis,
) -> Response {
    match resolve_link(link_match, url_filter, now) {
        Ok(resolution) => Response::json(200, &resolution),
        Err(LinkError::NotFound | LinkError::PathTraversal) => {
            Response::problem(404, "there is no such link")
        }
        Err(LinkError::Gone | LinkError::Blocked) => Response::problem(
            410,
            "the link is expired, spent, disabled, blocked or deleted",
        ),
        Err(LinkError::Unsupported) => {
            Response::unavailable("the link has an option that this node does not know")
        }
        Err(LinkError::TooLong) => pages::build_uri_too_long(),
    }
}

fn resolve_link(
    link_match: &LinkMatch,
    url_filter: &UrlFilter,
    now: Millis,
) -> Result<Resolution, LinkError> {
    let decode_url = |url: &[u8]| String::from_utf8_lossy(url).into_owned();
    let resolve_plain_url = |url| Resolution {
        kind: Kind::Redirect,
        status: Status::default(),
        url: Some(decode_url(url)),
        forward_query: false,
    };
    Ok(match check_liveness(link_match.record, now) {
        Err(LinkError::Gone) if let Some(url) = find_expired_url(link_match.record, url_filter) => {
            resolve_plain_url(url)
        }
        Err(error) => return Err(error),
        Ok(LiveLink::Plain { url, .. }) => resolve_plain_url(url),
        Ok(LiveLink::Extended { link, .. }) => {
            let url = Forwarder::default()
                .build_allowed_location(link.url, link_match.path_suffix, None, url_filter)
                .map(decode_url)?;
            Resolution {
                kind: link.kind,
                status: link.status,
                url: (!link.has_access_check() && link.rules.is_empty()).then_some(url),
                forward_query: link.forward_query,
            }
        }
    })
}
