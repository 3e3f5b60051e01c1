//! The link operations through a node's API, with the permissions of the API key.

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::Method;
use url::Url;

use super::{LinkBackend, LinkJson, parse_short_url};
use crate::cli::CommandResult;
use crate::cli::api_client::{ApiCall, ApiClient, ApiError};
use crate::cli::backend_args::build_database_only_error;
use crate::cli::link_reference::LinkSelector;
use crate::clicks::timeseries::Analytics;
use crate::model::{Code, Owner};
use crate::service::{
    self, AuditFilter, AuditPage, Fields, LinkFilter, ListState, Overview, Pagination, QrFormat,
    TimeRangeQuery,
};

pub struct ServerBackend(pub ApiClient);

/// The `domain` and `code` parameters that identify a link in the API.
struct LinkParams<'a> {
    domain: Option<&'a str>,
    code: Code,
}

impl ServerBackend {
    fn resolve_params<'a>(&self, selector: &'a LinkSelector) -> CommandResult<LinkParams<'a>> {
        match selector {
            // An invalid code such as `..` would select a different route.
            LinkSelector::Code { domain, code } => Ok(LinkParams {
                domain: *domain,
                code: Code::parse(code).map_err(|_| service::Error::NotFound)?,
            }),
            LinkSelector::ShortUrl(url) => self.resolve_short_url(url),
        }
    }

    /// The node's base URL may have a path, which the API does not report. Each suffix of the path
    /// of `url` is therefore a candidate code, and matches if that link's short URL is `url`.
    fn resolve_short_url<'a>(&self, url: &'a Url) -> CommandResult<LinkParams<'a>> {
        let decode_path = |url: &Url| {
            percent_decode_str(url.path())
                .decode_utf8_lossy()
                .into_owned()
        };
        let path = decode_path(url);
        let codes = path
            .match_indices('/')
            .filter_map(|(index, _)| Code::parse(&path[index + 1..]).ok());
        for code in codes {
            let params = LinkParams {
                domain: url.host_str(),
                code,
            };
            let Some(short_url) = self.find_short_url(&params)? else {
                continue;
            };
            let short_url = Url::parse(&short_url)?;
            if matches!(url.scheme(), "http" | "https")
                && short_url.port() == url.port()
                && decode_path(&short_url) == path
            {
                return Ok(params);
            }
        }
        Err(service::Error::NotFound.into())
    }

    /// Returns the short URL of the link with `params`, which may be deleted.
    fn find_short_url(&self, params: &LinkParams) -> CommandResult<Option<String>> {
        match self.build_link_call(Method::GET, params, None).send() {
            Err(ApiError::Problem { status: 404, .. }) => {}
            response => return Ok(Some(parse_short_url(&response?.read_json::<LinkJson>()?)?)),
        }
        let mut pagination = Pagination::default();
        loop {
            let call = (self.0.build_call(Method::GET, &["urls"]))
                .with_enum_param("state", Some(ListState::Deleted))
                .with_param("prefix", Some(params.code.as_str()))
                .with_param("domain", params.domain);
            let page: Value = match add_pagination(call, &pagination).send() {
                // The domain is not registered.
                Err(ApiError::Problem { status: 400, .. }) => return Ok(None),
                response => response?.read_json()?,
            };
            let mut links = page["urls"].as_array().into_iter().flatten();
            let link = links.find(|link| link["code"] == params.code.as_str());
            pagination.cursor = page["nextCursor"].as_str().map(Into::into);
            if link.is_some() || pagination.cursor.is_none() {
                return Ok(link
                    .and_then(|link| link["shortUrl"].as_str())
                    .map(Into::into));
            }
        }
    }

    fn build_link_call(
        &self,
        method: Method,
        params: &LinkParams,
        subresource: Option<&str>,
    ) -> ApiCall<'_> {
        let segments = Vec::from_iter(
            ["urls", params.code.as_str()]
                .into_iter()
                .chain(subresource),
        );
        self.0
            .build_call(method, &segments)
            .with_param("domain", params.domain)
    }
}

impl LinkBackend for ServerBackend {
    fn create_link(&self, owner: Option<Owner>, fields: &Fields) -> CommandResult<LinkJson> {
        if owner.is_some() {
            return Err(build_database_only_error("--owner"));
        }
        let call = self.0.build_call(Method::POST, &["urls"]);
        Ok(call.send_json(&fields.to_json())?.read_json()?)
    }

    fn get_link(&self, selector: &LinkSelector) -> CommandResult<LinkJson> {
        let call = self.build_link_call(Method::GET, &self.resolve_params(selector)?, None);
        Ok(call.send()?.read_json()?)
    }

    fn edit_link(&self, selector: &LinkSelector, fields: &Fields) -> CommandResult<LinkJson> {
        let call = self.build_link_call(Method::PATCH, &self.resolve_params(selector)?, None);
        Ok(call.send_json(&fields.to_json())?.read_json()?)
    }

    fn delete_link(&self, selector: &LinkSelector) -> CommandResult {
        self.build_link_call(Method::DELETE, &self.resolve_params(selector)?, None)
            .send()?;
        Ok(())
    }

    fn purge_link(&self, selector: &LinkSelector) -> CommandResult {
        let call = self.build_link_call(Method::DELETE, &self.resolve_params(selector)?, None);
        call.with_param("purge", Some(true)).send()?;
        Ok(())
    }

    fn restore_link(&self, selector: &LinkSelector) -> CommandResult<LinkJson> {
        let call = self.build_link_call(
            Method::POST,
            &self.resolve_params(selector)?,
            Some("restore"),
        );
        Ok(call.send_file(&[])?.read_json()?)
    }

    fn revert_edit(&self, selector: &LinkSelector, revision: i64) -> CommandResult<LinkJson> {
        let call = self.build_link_call(
            Method::POST,
            &self.resolve_params(selector)?,
            Some("revert"),
        );
        Ok(call
            .send_json(&json!({ "revision": revision }))?
            .read_json()?)
    }

    fn get_history(
        &self,
        selector: &LinkSelector,
        pagination: &Pagination,
    ) -> CommandResult<AuditPage> {
        let call = self.build_link_call(
            Method::GET,
            &self.resolve_params(selector)?,
            Some("history"),
        );
        Ok(add_pagination(call, pagination).send()?.read_json()?)
    }

    fn list_audit_entries(
        &self,
        filter: &AuditFilter,
        pagination: &Pagination,
    ) -> CommandResult<AuditPage> {
        let AuditFilter {
            owner,
            actor,
            action,
            subject,
        } = filter;
        let call = (self.0.build_call(Method::GET, &["audit"]))
            .with_param("owner", owner.as_ref())
            .with_param("actor", actor.as_ref())
            .with_param("action", action.as_ref())
            .with_param("subject", subject.as_ref());
        Ok(add_pagination(call, pagination).send()?.read_json()?)
    }

    fn edit_links_by_tag(&self, tag: &str, fields: &Fields) -> CommandResult<u64> {
        let call = self
            .0
            .build_call(Method::PATCH, &["urls"])
            .with_param("tag", Some(tag));
        Ok(call
            .send_json(&fields.to_json())?
            .read_json::<AffectedLinks>()?
            .count)
    }

    fn delete_links_by_tag(&self, tag: &str) -> CommandResult<u64> {
        let call = self
            .0
            .build_call(Method::DELETE, &["urls"])
            .with_param("tag", Some(tag));
        Ok(call.send()?.read_json::<AffectedLinks>()?.count)
    }

    fn list_links(&self, filter: &LinkFilter, pagination: &Pagination) -> CommandResult<Value> {
        let LinkFilter {
            q,
            tag,
            prefix,
            host,
            domain,
            state,
            owner,
            clicked,
            sort,
        } = filter;
        let call = (self.0.build_call(Method::GET, &["urls"]))
            .with_param("q", q.as_ref())
            .with_param("tag", tag.as_ref())
            .with_param("prefix", prefix.as_ref())
            .with_param("host", host.as_ref())
            .with_param("domain", domain.as_ref())
            .with_enum_param("state", *state)
            .with_param("clicked", *clicked)
            .with_enum_param("sort", *sort)
            .with_param("owner", owner.as_ref());
        Ok(add_pagination(call, pagination).send()?.read_json()?)
    }

    fn render_qr_code(
        &self,
        selector: &LinkSelector,
        format: QrFormat,
        size: Option<u32>,
    ) -> CommandResult<Vec<u8>> {
        let call = (self.build_link_call(Method::GET, &self.resolve_params(selector)?, Some("qr")))
            .with_param("format", json!(format).as_str())
            .with_param("size", size);
        let mut image = Vec::new();
        call.send()?.copy_body(&mut image, |_| ())?;
        Ok(image)
    }

    fn get_link_stats(
        &self,
        selector: &LinkSelector,
        period: &TimeRangeQuery,
    ) -> CommandResult<(Value, Analytics)> {
        let params = self.resolve_params(selector)?;
        let build_call =
            |subresource| self.build_link_call(Method::GET, &params, Some(subresource));
        let totals = build_call("stats").send()?.read_json()?;
        Ok((
            totals,
            add_period(build_call("analytics"), period)
                .send()?
                .read_json()?,
        ))
    }

    fn get_aggregate_totals(&self, tag: Option<&str>) -> CommandResult<Value> {
        let call = self
            .0
            .build_call(Method::GET, &["stats"])
            .with_param("tag", tag);
        Ok(call.send()?.read_json()?)
    }

    fn get_overview(&self, tag: Option<&str>, period: &TimeRangeQuery) -> CommandResult<Overview> {
        let call = self
            .0
            .build_call(Method::GET, &["analytics"])
            .with_param("tag", tag);
        Ok(add_period(call, period).send()?.read_json()?)
    }
}

/// The response to an edit or a delete by tag.
#[derive(Deserialize)]
struct AffectedLinks {
    #[serde(rename = "changed", alias = "deleted")]
    count: u64,
}

fn add_pagination<'a>(call: ApiCall<'a>, pagination: &Pagination) -> ApiCall<'a> {
    call.with_param("cursor", pagination.cursor.as_ref())
        .with_param("limit", pagination.limit)
}

fn add_period<'a>(call: ApiCall<'a>, period: &TimeRangeQuery) -> ApiCall<'a> {
    let TimeRangeQuery { from, to, step, tz } = period;
    call.with_param("from", from.as_ref())
        .with_param("to", to.as_ref())
        .with_enum_param("step", *step)
        .with_param("tz", tz.as_ref())
}
