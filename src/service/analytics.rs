//! Click analytics over time and by dimension, with authorization.

use std::sync::Arc;

use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::links::list::{parse_optional_field, resolve_owner_scope};
use super::{Error, Result};
use crate::auth::Principal;
use crate::clicks;
use crate::clicks::timeseries::{self, Analytics, Period, PeriodTotals, RollupScope, Step};
use crate::model::{ClickTotals, Link, Millis, Tags, Title};
use crate::service::{CoreComponents, TargetValidator};
use crate::store::{LinkQuery, QueryTimeout};

/// The totals of more links are summed by a scan of all totals, which is then faster.
const MAX_UNSCANNED_LINKS: u64 = 2_000;

/// The time range of an analytics query. An empty string counts as an omitted parameter.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct TimeRangeQuery {
    /// Only clicks from this date or RFC 3339 time on
    pub from: Option<String>,
    /// Only clicks up to the end of this date, or before this RFC 3339 time
    pub to: Option<String>,
    /// Show the clicks of each hour or day
    pub step: Option<Step>,
    /// The time zone of dates, hours and days, such as Europe/Paris [default: UTC]
    pub tz: Option<String>,
}

/// The analytics of many links together.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    #[serde(flatten)]
    pub analytics: Analytics,
    /// Up to ten, the most clicked first.
    pub top_links: Vec<TopLink>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TopLink {
    pub code: String,
    pub short_url: String,
    pub url: String,
    /// Null on the default domain.
    pub domain: Option<String>,
    pub title: Option<String>,
    /// In the period.
    pub clicks: u64,
}

pub struct AnalyticsService {
    core: CoreComponents,
    targets: Arc<TargetValidator>,
}

impl AnalyticsService {
    pub(super) fn new(core: &CoreComponents, targets: &Arc<TargetValidator>) -> Self {
        Self {
            core: core.clone(),
            targets: Arc::clone(targets),
        }
    }

    /// Returns the analytics of `link`, which must come from `LinkService::get_link` so that access is
    /// checked.
    pub fn get_link_analytics(
        &self,
        principal: &Principal,
        link: &Link,
        time_range: &TimeRangeQuery,
    ) -> Result<Analytics> {
        let period = time_range.parse_period(principal)?;
        let sums = self
            .core
            .read(|db| PeriodTotals::load_for_link(db, link.id, &period))?;
        build_analytics(&sums, &period)
    }

    /// Reassigns the past clicks of retagged or deleted links, as a running node does in the
    /// background.
    pub fn apply_click_reassignments(&self) -> Result<()> {
        while timeseries::process_reassignments(&self.core.store)? {}
        Ok(())
    }

    /// Returns the analytics of the principal's links, filtered by `tag` if present. An admin sees
    /// all owners' links, or those of `owner`.
    pub fn get_analytics_overview(
        &self,
        principal: &Principal,
        owner: &Option<String>,
        tag: &Option<String>,
        time_range: &TimeRangeQuery,
    ) -> Result<Overview> {
        let period = time_range.parse_period(principal)?;
        let owner = resolve_owner_scope(principal, owner)?;
        let tag = parse_optional_field("tag", tag, Tags::parse_tag)?;
        let scope = RollupScope {
            owner: owner.as_ref(),
            tag: tag.as_deref(),
        };
        let (sums, top_links) = self.core.read(|db| {
            let sums = PeriodTotals::load_for_scope(db, scope, &period)?;
            let top_links = sums.find_top_links(db, scope, &period)?;
            Ok((sums, top_links))
        })?;
        let to_top_link = |(link, clicks): (Link, u64)| TopLink {
            code: link.code.as_str().to_owned(),
            short_url: self.targets.build_short_url(&link),
            url: link.target.as_str().to_owned(),
            domain: link.domain.host().map(str::to_owned),
            title: link.title.as_ref().map(Title::as_str).map(str::to_owned),
            clicks,
        };
        Ok(Overview {
            analytics: build_analytics(&sums, &period)?,
            top_links: top_links.into_iter().map(to_top_link).collect(),
        })
    }

    pub fn get_link_totals(&self, link: &Link) -> Result<ClickTotals> {
        let ids = [link.id];
        Ok(self.core.read(|db| clicks::sum_link_totals(db, &ids))?)
    }

    /// Returns the number of the principal's links, filtered by `tag` if present, and their click
    /// totals. An admin's unfiltered totals also include the clicks of deleted links.
    pub fn get_aggregate_totals(
        &self,
        principal: &Principal,
        tag: Option<&str>,
    ) -> Result<(u64, ClickTotals)> {
        let tag = tag
            .map(Tags::parse_tag)
            .transpose()
            .map_err(|error| Error::invalid_field("tag", error))?;
        let (store, owner, tag) = (&self.core.store, principal.owner_scope(), tag.as_deref());
        let link_count = store.read(QueryTimeout::Maintenance, |db| {
            db.count_links_in_scope(owner, tag)
        })?;
        if link_count > MAX_UNSCANNED_LINKS || (owner, tag) == (None, None) {
            return Ok((
                link_count,
                clicks::sum_scope_totals(store, RollupScope { owner, tag })?,
            ));
        }
        let selection = LinkQuery {
            owner,
            tag,
            ..LinkQuery::default()
        };
        let totals = store.read(QueryTimeout::Background, |db| {
            let cursors = db.list_link_cursors(&selection, i64::MAX)?;
            clicks::sum_link_totals(db, &Vec::from_iter(cursors.iter().map(|&(_, id)| id)))
        })?;
        Ok((link_count, totals))
    }
}

fn build_analytics(sums: &PeriodTotals, period: &Period) -> Result<Analytics> {
    (sums.to_analytics(period)).map_err(|error| Error::invalid_field("step", error))
}

impl TimeRangeQuery {
    /// Rejects an anonymous principal, which may read only totals.
    fn parse_period(&self, principal: &Principal) -> Result<Period> {
        if principal.is_anonymous() {
            return Err(Error::ApiKeyRequired { field: "analytics" });
        }
        let zone = parse_optional_field("tz", &self.tz, |name| {
            TimeZone::get(name).or(Err("must name a time zone, such as Europe/Paris"))
        })?;
        let zone = zone.unwrap_or(TimeZone::UTC);
        let from =
            parse_optional_field("from", &self.from, |text| parse_time_bound(text, &zone, Ok))?;
        let to = parse_optional_field("to", &self.to, |text| {
            parse_time_bound(text, &zone, civil::Date::tomorrow)
        })?;
        if from.zip(to).is_some_and(|(from, to)| to <= from) {
            return Err(Error::invalid_field("to", "must be later than the start"));
        }
        let step = self.step.unwrap_or_default();
        Ok(Period {
            from,
            to,
            step,
            zone,
        })
    }
}

/// Parses a timestamp with an offset, or a date. A date yields the start of `adjust_date(date)` in
/// `zone`.
fn parse_time_bound(
    text: &str,
    zone: &TimeZone,
    adjust_date: fn(civil::Date) -> Result<civil::Date, jiff::Error>,
) -> Result<Millis, &'static str> {
    let timestamp = match civil::Date::strptime("%F", text) {
        Ok(date) => adjust_date(date).and_then(|date| zone.to_timestamp(date.into())),
        // A plus sign that was not escaped in a query arrives as a space.
        Err(_) => text
            .parse()
            .or_else(|_| text.replace(' ', "+").parse::<Timestamp>()),
    };
    timestamp.map(Timestamp::as_millisecond).or(Err(
        "must be a date or an RFC 3339 time, such as 2027-01-31 or 2027-01-31T09:00:00Z",
    ))
}
