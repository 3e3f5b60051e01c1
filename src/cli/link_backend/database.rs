//! The link operations on the database, as the administrator.

use percent_encoding::percent_decode_str;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::{LinkBackend, LinkJson};
use crate::auth::Principal;
use crate::cli::CommandResult;
use crate::cli::link_reference::LinkSelector;
use crate::clicks::timeseries::Analytics;
use crate::model::{Link, LinkKey, Owner};
use crate::service::{
    self, AuditFilter, AuditPage, Fields, LinkFilter, LinkView, ListedView, Overview, Pagination,
    QrFormat, Services, StatsView, TimeRangeQuery,
};

pub struct DatabaseBackend(pub Services);

impl DatabaseBackend {
    fn resolve_key(&self, selector: &LinkSelector) -> service::Result<LinkKey> {
        let Services { links, targets, .. } = &self.0;
        match selector {
            LinkSelector::Code { domain, code } => links.parse_link_key(*domain, code),
            LinkSelector::ShortUrl(url) => {
                let path = targets.get_own_path(url).ok_or(service::Error::NotFound)?;
                links.parse_link_key(
                    url.host_str(),
                    &percent_decode_str(path).decode_utf8_lossy(),
                )
            }
        }
    }

    fn load_link(&self, selector: &LinkSelector) -> service::Result<Link> {
        self.0
            .links
            .get_link(&Principal::ADMIN, &self.resolve_key(selector)?)
    }

    fn serialize_link(&self, link: &Link) -> CommandResult<LinkJson> {
        Ok(to_raw_value(&LinkView::new(&self.0.links, link))?)
    }
}

impl LinkBackend for DatabaseBackend {
    fn create_link(&self, owner: Option<Owner>, fields: &Fields) -> CommandResult<LinkJson> {
        let principal = owner.map_or(Principal::ADMIN, |owner| Principal {
            owner,
            ..Principal::ADMIN
        });
        let validated_link = self.0.links.validate_link(&principal, fields, true);
        self.serialize_link(
            &self
                .0
                .links
                .create_links(vec![validated_link])
                .remove(0)?
                .link,
        )
    }

    fn get_link(&self, selector: &LinkSelector) -> CommandResult<LinkJson> {
        self.serialize_link(&self.load_link(selector)?)
    }

    fn edit_link(&self, selector: &LinkSelector, fields: &Fields) -> CommandResult<LinkJson> {
        let key = self.resolve_key(selector)?;
        self.serialize_link(&self.0.links.edit_link(&Principal::ADMIN, &key, fields)?)
    }

    fn delete_link(&self, selector: &LinkSelector) -> CommandResult {
        self.0
            .links
            .delete_link(&Principal::ADMIN, &self.resolve_key(selector)?)?;
        Ok(())
    }

    fn purge_link(&self, selector: &LinkSelector) -> CommandResult {
        let key = self.resolve_key(selector)?;
        Ok(self.0.links.purge_link(&Principal::ADMIN, &key)?)
    }

    fn restore_link(&self, selector: &LinkSelector) -> CommandResult<LinkJson> {
        let key = self.resolve_key(selector)?;
        self.serialize_link(&self.0.links.restore_link(&Principal::ADMIN, &key)?)
    }

    fn revert_edit(&self, selector: &LinkSelector, revision: i64) -> CommandResult<LinkJson> {
        let key = self.resolve_key(selector)?;
        self.serialize_link(
            &self
                .0
                .links
                .revert_edit(&Principal::ADMIN, &key, revision)?,
        )
    }

    fn get_history(
        &self,
        selector: &LinkSelector,
        pagination: &Pagination,
    ) -> CommandResult<AuditPage> {
        let key = self.resolve_key(selector)?;
        Ok(self
            .0
            .links
            .get_history(&Principal::ADMIN, &key, pagination)?)
    }

    fn list_audit_entries(
        &self,
        filter: &AuditFilter,
        pagination: &Pagination,
    ) -> CommandResult<AuditPage> {
        Ok(self
            .0
            .audit
            .list_entries(&Principal::ADMIN, filter, pagination)?)
    }

    fn edit_links_by_tag(&self, tag: &str, fields: &Fields) -> CommandResult<u64> {
        Ok(self
            .0
            .links
            .edit_links_by_tag(&Principal::ADMIN, tag, fields)?)
    }

    fn delete_links_by_tag(&self, tag: &str) -> CommandResult<u64> {
        Ok(self.0.links.delete_links_by_tag(&Principal::ADMIN, tag)?)
    }

    fn list_links(&self, filter: &LinkFilter, pagination: &Pagination) -> CommandResult<Value> {
        let links = &self.0.links;
        let page = links.list_links(&Principal::ADMIN, filter, pagination)?;
        let views = Vec::from_iter(page.items.iter().map(|item| ListedView::new(links, item)));
        Ok(json!({ "urls": views, "nextCursor": page.next_cursor }))
    }

    fn render_qr_code(
        &self,
        selector: &LinkSelector,
        format: QrFormat,
        size: Option<u32>,
    ) -> CommandResult<Vec<u8>> {
        Ok(self
            .0
            .links
            .render_qr_code(&self.load_link(selector)?, format, size)?)
    }

    fn get_link_stats(
        &self,
        selector: &LinkSelector,
        period: &TimeRangeQuery,
    ) -> CommandResult<(Value, Analytics)> {
        let (service, link) = (&self.0.analytics, self.load_link(selector)?);
        let totals = StatsView::new(&Principal::ADMIN, &link, service.get_link_totals(&link)?);
        Ok((
            json!(totals),
            service.get_link_analytics(&Principal::ADMIN, &link, period)?,
        ))
    }

    fn get_aggregate_totals(&self, tag: Option<&str>) -> CommandResult<Value> {
        let (link_count, totals) = self
            .0
            .analytics
            .get_aggregate_totals(&Principal::ADMIN, tag)?;
        Ok(json!({
            "links": link_count,
            "clicks": totals.clicks,
            "bots": totals.bots,
            "lastClickAt": totals.get_last_click_time(),
        }))
    }

    fn get_overview(&self, tag: Option<&str>, period: &TimeRangeQuery) -> CommandResult<Overview> {
        let service = &self.0.analytics;
        if tag.is_some() {
            service.apply_click_reassignments()?;
        }
        Ok(service.get_analytics_overview(
            &Principal::ADMIN,
            &None,
            &tag.map(str::to_owned),
            period,
        )?)
    }
}
