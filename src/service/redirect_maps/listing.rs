//! Lists the rules and the versions of a domain's map.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{MapState, RedirectMapService, RuleView};
use crate::auth::Principal;
use crate::service::statistics::get_rule_hits;
use crate::service::{Error, Pagination, Result, to_timestamp};
use crate::store::{MapVersion, QueryTimeout};

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct VersionView {
    pub version: i64,
    pub is_active: bool,
    pub format: String,
    pub rule_count: i64,
    #[schema(value_type = String, format = DateTime)]
    pub applied_at: Timestamp,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct VersionList {
    /// Newest first.
    pub versions: Vec<VersionView>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RulePage {
    pub domain: String,
    #[serde(flatten)]
    pub version: VersionView,
    /// In order of precedence.
    pub rules: Vec<ListedRule>,
    pub next_cursor: Option<String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ListedRule {
    #[serde(flatten)]
    pub rule: RuleView,
    /// The requests that this source has matched, on all nodes and in all versions.
    pub hits: u64,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub last_hit_at: Option<Timestamp>,
}

impl RedirectMapService {
    /// Lists the active rules whose source or target contains `search_text`, ignoring letter case.
    pub fn list_rules(
        &self,
        principal: &Principal,
        host: &str,
        search_text: Option<&str>,
        pagination: &Pagination,
    ) -> Result<RulePage> {
        let (state, map) = self.read_state_and_map(principal, host)?;
        state.require_domain()?;
        let (map, version) = map
            .zip(state.get_active_version())
            .ok_or(Error::ResourceNotFound("redirect map"))?;
        let cursor = pagination.decode_cursor(|text| {
            let (number, index) = text.split_once(':')?;
            Some((
                number.parse::<i64>().ok()?,
                index.parse::<u32>().ok()? as usize + 1,
            ))
        })?;
        let (cursor_number, first_index) = cursor.unwrap_or((version.number, 0));
        if cursor_number != version.number {
            return Err(Error::Conflict(format!(
                "the cursor is for version {cursor_number}, and the active version is {}",
                version.number
            )));
        }
        let search_text = search_text.map(|text| text.trim().to_lowercase());
        let contains_text = |text: String| {
            search_text
                .as_ref()
                .is_some_and(|search_text| text.to_lowercase().contains(search_text))
        };
        let rules = (first_index..map.rules.rule_count())
            .filter_map(|index| Some((index, map.rules.get_rule(index)?)))
            .filter(|(_, rule)| {
                search_text.is_none()
                    || contains_text(rule.format_source())
                    || contains_text(rule.format_target())
            });
        let page = pagination.fetch_page(
            |limit| Ok(rules.take(limit as usize).collect()),
            |(index, _)| format!("{}:{index}", version.number),
        )?;
        let source_ids =
            Vec::from_iter(page.items.iter().map(|(_, rule)| rule.compute_source_id()));
        let rule_hits = self.core.store.read(QueryTimeout::Background, |db| {
            get_rule_hits(db, &state.host, &source_ids)
        })?;
        let listed_rules = page
            .items
            .iter()
            .zip(rule_hits)
            .map(|((_, rule), hits)| ListedRule {
                rule: RuleView::from_rule(rule),
                hits: hits.count,
                last_hit_at: hits.last_hit_at().map(to_timestamp),
            });
        Ok(RulePage {
            domain: state.host.clone(),
            version: state.build_version_view(version),
            rules: listed_rules.collect(),
            next_cursor: page.next_cursor,
        })
    }

    pub fn list_versions(&self, principal: &Principal, host: &str) -> Result<VersionList> {
        let state = self.read_state(principal, host)?;
        state.require_domain()?;
        let versions = state
            .versions
            .iter()
            .map(|version| state.build_version_view(version));
        Ok(VersionList {
            versions: versions.collect(),
        })
    }
}

impl MapState {
    fn build_version_view(&self, version: &MapVersion) -> VersionView {
        VersionView {
            version: version.number,
            is_active: self.get_active_id() == Some(version.id),
            format: version.format.clone(),
            rule_count: version.rule_count,
            applied_at: to_timestamp(version.applied_at),
        }
    }
}
