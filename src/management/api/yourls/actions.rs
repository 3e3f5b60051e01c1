//! The actions of the YOURLS API, with the field names that YOURLS uses.

use std::net::IpAddr;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use url::Url;

use super::reply::Reply;
use crate::auth::Principal;
use crate::management::PoolKind;
use crate::management::form::Form;
use crate::model::{ClickTotals, Link, Title};
use crate::service::{Error, Fields, LinkRanking, Services, StatsView, to_timestamp};

/// The YOURLS release whose API is implemented, and its schema version. Clients compare these.
const YOURLS_VERSION: &str = "1.10.0";
const YOURLS_DB_VERSION: &str = "507";
const STATS_SIMPLE_TEXT: &str = "Need either XML or JSON format for stats";

/// `Err` is also a reply: it exists only so that a handler can return early with `?`.
type ActionResult = Result<Reply, Reply>;

pub(super) struct ActionRequest<'a> {
    pub services: &'a Services,
    pub principal: Principal,
    pub client_ip: IpAddr,
    pub params: Form,
}

pub(super) struct Action {
    name: &'static str,
    pub pool_kind: PoolKind,
    pub handler: fn(&ActionRequest) -> ActionResult,
}

#[rustfmt::skip]
static ACTIONS: [Action; 6] = [
    Action { name: "shorturl",  pool_kind: PoolKind::Create,  handler: shorten_url },
    Action { name: "expand",    pool_kind: PoolKind::General, handler: expand_short_url },
    Action { name: "url-stats", pool_kind: PoolKind::General, handler: get_link_stats },
    Action { name: "stats",     pool_kind: PoolKind::Bulk,    handler: list_ranked_links },
    Action { name: "db-stats",  pool_kind: PoolKind::Bulk,    handler: get_database_stats },
    Action { name: "version",   pool_kind: PoolKind::General, handler: get_version },
];

pub(super) fn find_action(name: &str) -> Option<&'static Action> {
    ACTIONS.iter().find(|action| action.name == name)
}

fn shorten_url(request: &ActionRequest) -> ActionResult {
    let (services, params) = (request.services, &request.params);
    let fields = Fields {
        url: Some(params.get_trimmed("url")),
        alias: params.get_trimmed("keyword"),
        title: params.get_trimmed("title").map(Some),
        ..Fields::default()
    };
    let created = (services.links).create_link_rate_limited(
        &request.principal,
        request.client_ip,
        &fields,
    )?;
    let (link, url) = (&created.link, created.link.target.as_str());
    let (status, code, outcome, totals) = match created.is_new {
        true => ("success", "", "added to", ClickTotals::default()),
        false => (
            "fail",
            "error:url",
            "already exists in",
            services.analytics.get_link_totals(link)?,
        ),
    };
    let short_url = services.targets.build_short_url(link);
    let fields = json!({
        "status": status,
        "code": code,
        "errorCode": "",
        "message": format!("{url} {outcome} database"),
        "title": get_title(link),
        "shorturl": short_url,
        "url": {
            "keyword": link.code.as_str(),
            "url": url,
            "title": get_title(link),
            "date": format_creation_time(link),
            "ip": "",
            "clicks": totals.clicks,
        },
    });
    Ok(Reply::new_success(fields, &short_url))
}

fn expand_short_url(request: &ActionRequest) -> ActionResult {
    let link = load_link(request)?;
    let fields = json!({
        "keyword": link.code.as_str(),
        "shorturl": request.services.targets.build_short_url(&link),
        "longurl": link.target.as_str(),
        "title": get_title(&link),
    });
    Ok(Reply::new_success(fields, link.target.as_str()))
}

fn get_link_stats(request: &ActionRequest) -> ActionResult {
    let link = load_link(request)?;
    let totals = request.services.analytics.get_link_totals(&link)?;
    let fields = json!({ "link": describe_link(request.services, &link, totals) });
    Ok(Reply::new_success(fields, STATS_SIMPLE_TEXT))
}

fn list_ranked_links(request: &ActionRequest) -> ActionResult {
    let (services, params) = (request.services, &request.params);
    let ranking = match params.get("filter") {
        "bottom" => LinkRanking::FewestClicks,
        "last" => LinkRanking::Newest,
        "rand" | "random" => LinkRanking::Random,
        _ => LinkRanking::MostClicks,
    };
    let start = params.parse_number("start")?.unwrap_or(0);
    let limit = params.parse_number("limit")?.unwrap_or(0);
    let mut fields = json!({ "stats": count_links_and_clicks(request)? });
    let links = services
        .links
        .rank_links(&request.principal, ranking, start, limit)?;
    for (rank, (link, totals)) in (1..).zip(links) {
        fields["links"][format!("link_{rank}")] = describe_link(services, &link, totals);
    }
    Ok(Reply::new_success(fields, STATS_SIMPLE_TEXT))
}

fn get_database_stats(request: &ActionRequest) -> ActionResult {
    let fields = json!({ "db-stats": count_links_and_clicks(request)? });
    Ok(Reply::new_success(fields, STATS_SIMPLE_TEXT))
}

fn get_version(request: &ActionRequest) -> ActionResult {
    let mut fields = json!({ "version": YOURLS_VERSION });
    if request.params.get("db") == "1" {
        fields["db_version"] = YOURLS_DB_VERSION.into();
    }
    Ok(Reply::new_success(fields, YOURLS_VERSION))
}

fn count_links_and_clicks(request: &ActionRequest) -> Result<Value, Error> {
    // Anonymous clients share one owner, so they must not list its links.
    if request.principal.is_anonymous() {
        return Err(Error::ApiKeyRequired {
            field: "this action",
        });
    }
    let (link_count, totals) =
        (request.services.analytics).get_aggregate_totals(&request.principal, None)?;
    Ok(json!({ "total_links": link_count, "total_clicks": totals.clicks }))
}

/// Reads the link that `shorturl` names: a code on the default domain, or a short URL on any domain.
fn load_link(request: &ActionRequest) -> Result<Link, Error> {
    let (services, text) = (request.services, request.params.get("shorturl").trim());
    let key = match Url::parse(text) {
        Ok(url) if url.has_host() => {
            let path = services.targets.get_own_path(&url).ok_or(Error::NotFound)?;
            let code = percent_decode_str(path).decode_utf8_lossy();
            services.links.parse_link_key(url.host_str(), &code)
        }
        _ => services.links.parse_link_key(None, text),
    }?;
    let link = services.links.get_link(&request.principal, &key)?;
    let is_target_visible =
        (StatsView::new(&request.principal, &link, ClickTotals::default()).url).is_some();
    is_target_visible.then_some(link).ok_or(Error::NotFound)
}

fn describe_link(services: &Services, link: &Link, totals: ClickTotals) -> Value {
    json!({
        "shorturl": services.targets.build_short_url(link),
        "url": link.target.as_str(),
        "title": get_title(link),
        "timestamp": format_creation_time(link),
        "ip": "",
        "clicks": totals.clicks,
    })
}

fn get_title(link: &Link) -> &str {
    link.title.as_ref().map_or("", Title::as_str)
}

fn format_creation_time(link: &Link) -> String {
    (to_timestamp(link.created_at).strftime("%Y-%m-%d %H:%M:%S")).to_string()
}
