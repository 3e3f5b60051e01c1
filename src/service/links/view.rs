//! The JSON representation of a link, shared by the API and the CLI.

use jiff::Timestamp;
use serde::Serialize;

use crate::auth::Principal;
use crate::model::{
    ClickTotals, Flag, FlagKind, Kind, Link, LinkState, Millis, Rule, Status, Target, Title, now_ms,
};
use crate::service::LinkService;

#[derive(Serialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LinkView<'a> {
    pub code: &'a str,
    pub short_url: String,
    pub url: &'a str,
    /// Null on the default domain.
    pub domain: Option<&'a str>,
    pub owner: &'a str,
    pub kind: Kind,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// The time of the last change, or `createdAt`. For a deleted link, the time of deletion.
    #[schema(value_type = String, format = DateTime)]
    pub updated_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub starts_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// Where requests go once the link has expired or reached `maxClicks`.
    pub expired_url: Option<&'a str>,
    pub title: Option<&'a str>,
    pub tags: &'a [String],
    pub status: Status,
    pub forward_query: bool,
    pub forward_path: bool,
    pub ignore_case: bool,
    pub max_clicks: Option<i64>,
    /// How many of `maxClicks` have been used. Present only if the link has that limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spent_clicks: Option<i64>,
    pub confirm: bool,
    pub has_password: bool,
    pub rules: &'a [Rule],
    pub disabled: bool,
    /// Why the link is blocked, if it is. Its owner cannot change that.
    pub blocked: Option<&'a str>,
}

impl<'a> LinkView<'a> {
    pub fn new(links: &LinkService, link: &'a Link) -> Self {
        let options = &link.options;
        Self {
            code: link.code.as_str(),
            short_url: links.targets.build_short_url(link),
            url: link.target.as_str(),
            domain: link.domain.host(),
            owner: link.owner.as_str(),
            kind: options.kind,
            created_at: to_timestamp(link.created_at),
            updated_at: to_timestamp(link.updated_at.unwrap_or(link.created_at)),
            starts_at: options.starts_at.map(to_timestamp),
            expires_at: link.expires_at.map(to_timestamp),
            expired_url: options.expired_url.as_ref().map(Target::as_str),
            title: link.title.as_ref().map(Title::as_str),
            tags: link.tags.as_slice(),
            status: options.status,
            forward_query: options.forward_query,
            forward_path: options.forward_path,
            ignore_case: options.ignore_case,
            max_clicks: options.max_clicks,
            spent_clicks: options.max_clicks.map(|_| link.consumed_clicks),
            confirm: options.confirm,
            has_password: options.password.is_some(),
            rules: options.rules.as_slice(),
            disabled: link.state == LinkState::Disabled,
            blocked: options.block.as_ref().map(|block| &*block.reason),
        }
    }
}

#[derive(Serialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StatsView<'a> {
    pub code: &'a str,
    /// Null for a caller without a key, if following the link would not reveal it.
    pub url: Option<&'a str>,
    /// The number of redirects served.
    pub clicks: u64,
    /// How many of those went to bots.
    pub bots: u64,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub last_click_at: Option<Timestamp>,
}

impl<'a> StatsView<'a> {
    pub fn new(principal: &Principal, link: &'a Link, totals: ClickTotals) -> Self {
        let is_target_public = link.state == LinkState::Active
            && link.options.is_default()
            && link
                .expires_at
                .is_none_or(|expires_at| now_ms() < expires_at);
        Self {
            code: link.code.as_str(),
            url: (is_target_public || !principal.is_anonymous()).then_some(link.target.as_str()),
            clicks: totals.clicks,
            bots: totals.bots,
            created_at: to_timestamp(link.created_at),
            expires_at: link.expires_at.map(to_timestamp),
            last_click_at: totals.get_last_click_time(),
        }
    }
}

#[derive(Serialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FlagView<'a> {
    pub kind: FlagKind,
    pub reason: &'a str,
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// For a report, the link's target at that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<&'a String>,
    /// For a report, the targets of the link's rules at that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule_urls: Option<&'a [String]>,
}

impl<'a> From<&'a Flag> for FlagView<'a> {
    fn from(flag: &'a Flag) -> Self {
        Self {
            kind: flag.kind,
            reason: &flag.reason,
            at: to_timestamp(flag.created_at),
            url: flag.urls.first(),
            rule_urls: flag.urls.get(1..).filter(|urls| !urls.is_empty()),
        }
    }
}

impl ClickTotals {
    pub fn get_last_click_time(&self) -> Option<Timestamp> {
        (self.last_click_at > 0).then(|| to_timestamp(self.last_click_at))
    }
}

/// Every stored time came from a `Timestamp`, so `millis` is in range.
pub fn to_timestamp(millis: Millis) -> Timestamp {
    Timestamp::from_millisecond(millis).unwrap_or_default()
}
