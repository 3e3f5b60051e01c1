//! The route table. Request routing and the OpenAPI document both use these entries.

use super::admin::{self, DomainList, KeyList, Me, OwnerPage, PlanList};
use super::analytics::{self, AnalyticsFormat};
use super::create::{self, Batch, BatchResults, Shortened};
use super::domain_files;
use super::history::{self, RevertRequest};
use super::import_export;
use super::moderation::{
    self, BlockedDomainList, BlockedDomainView, DomainBlock, FlagList, LinkBlock, SweepList,
};
use super::monitoring;
use super::openapi::{self, QueryParam};
use super::redirect_maps::{self, RejectedMap, RollbackRequest};
use super::route::AuthRequirement::{AdminKey, AdminKeyOrAdminPort, KeyOrPublic, Unauthenticated};
use super::route::{Route, define_route};
use super::teams;
use super::urls::{self, Changed, Deleted, LinkPage, Sums, TagPage};
use super::webhooks::{self, WebhookList};
use crate::clicks::timeseries::{Analytics, Step};
use crate::management::PoolKind::{Bulk, Create, Edit, Monitoring, Search};
use crate::metrics::latency::{LatencySnapshot, Report};
use crate::model::Resolution;
use crate::server::message::Method::{Delete, Get, Patch, Post, Put};
use crate::server::message::Response;
use crate::service::redirect_maps::{ApplyReport, Explanation, RulePage, VersionList};
use crate::service::statistics::{MAX_REPORTED_MISSES, MissReport};
use crate::service::{
    AnalyticsTable, AuditPage, CertificateList, CertificateView, DomainFileList, DomainFileView,
    DomainTargets, DomainView, Fields, IssuedKey, Limits, LinkView, ListSort, ListState,
    MAX_PAGE_ITEMS, NewDomain, NewKey, Overview, OwnerChange, OwnerView, PlanView, QrFormat,
    StatsView, TeamList, TeamSettings, TeamView,
};
use crate::webhooks::{EndpointView, NewEndpoint, Trial};

const DOMAIN_PARAM: QueryParam =
    QueryParam::string("domain", "The link's domain, unless it is the default one.");
const TAG_PARAM: QueryParam = QueryParam::tag("Only links with this tag.");
const OWNER_PARAM: QueryParam =
    QueryParam::string("owner", "Only this owner's links. Needs an admin key.");
const CURSOR_PARAM: QueryParam =
    QueryParam::string("cursor", "The `nextCursor` of the page before.");
const LIMIT_PARAM: QueryParam =
    QueryParam::integer::<1, MAX_PAGE_ITEMS>("limit", "Items a page: 50 if left out.");
const KEY_LIMIT_PARAM: QueryParam = QueryParam::integer::<1, MAX_PAGE_ITEMS>(
    "limit",
    "Keys per page. If left out: 50 with a cursor, and all keys without one.",
);
const LIST_PARAMS: &[QueryParam] = &[
    QueryParam::string("q", "Any part of the code, URL or title."),
    QueryParam::string("tag", "Only links with this tag."),
    QueryParam::string("prefix", "The start of the code."),
    QueryParam::string("host", "The host of the target."),
    QueryParam::string("domain", "Only links on this domain."),
    QueryParam::new::<ListState>("state", "Only links in this state."),
    QueryParam::new::<bool>(
        "clicked",
        "Whether a person, not a bot, has clicked the link.",
    ),
    QueryParam::new::<ListSort>(
        "sort",
        "The order, always descending: `createdAt` if left out.",
    ),
    OWNER_PARAM,
    CURSOR_PARAM,
    LIMIT_PARAM,
];
const MISS_PARAMS: &[QueryParam] = &[
    QueryParam::string("domain", "Only paths on this domain."),
    QueryParam::integer::<1, { MAX_REPORTED_MISSES as u32 }>(
        "limit",
        "The number of paths: 50 if left out.",
    ),
];
const RULE_PARAMS: &[QueryParam] = &[
    QueryParam::string("q", "Any part of the source or the target."),
    CURSOR_PARAM,
    LIMIT_PARAM,
];
const EXPLAIN_PARAM: QueryParam =
    QueryParam::string("url", "The URL that a visitor requests.").required();
const QR_PARAMS: &[QueryParam] = &[
    QueryParam::new::<QrFormat>("format", "`svg` if left out."),
    QueryParam::integer::<64, 4096>("size", "The least width in pixels: 512 if left out."),
    DOMAIN_PARAM,
];
const FROM_PARAM: QueryParam =
    QueryParam::string("from", "A date or an RFC 3339 time: all time if left out.");
const TO_PARAM: QueryParam = QueryParam::string(
    "to",
    "The last date, or the RFC 3339 time at which the period ends.",
);
const STEP_PARAM: QueryParam = QueryParam::new::<Step>(
    "step",
    "What a point of the series covers: `day` if left out.",
);
const TZ_PARAM: QueryParam = QueryParam::string("tz", "An IANA time zone: UTC if left out.");
const PURGE_PARAM: QueryParam = QueryParam::new::<bool>(
    "purge",
    "Erase the link, even if it is already deleted, so that it cannot be restored.",
);
const AUDIT_PARAMS: &[QueryParam] = &[
    QueryParam::string(
        "actor",
        "Only changes by this key name, token subject or user.",
    ),
    QueryParam::string(
        "action",
        "An action such as `link.edit`, or its first part.",
    ),
    QueryParam::string(
        "subject",
        "A code, `code@host`, tag, host, key id, plan or owner.",
    ),
    OWNER_PARAM,
    CURSOR_PARAM,
    LIMIT_PARAM,
];
const FORMAT_PARAM: QueryParam =
    QueryParam::new::<AnalyticsFormat>("format", "`json` if left out.");
const TABLE_PARAM: QueryParam = QueryParam::new::<AnalyticsTable>(
    "table",
    "The table that `format=csv` returns: `series` if left out.",
);
const FORCE_PARAM: QueryParam = QueryParam::new::<bool>("force", "Revoke even the last admin key.");

#[rustfmt::skip]
pub(super) static ROUTES: &[Route] = &[
    define_route(Post, "/api/v1/urls", create::create_single).with_auth(KeyOrPublic).with_pool(Create)
        .openapi(|operation| operation.with_summary("createLink", "Create a link, or get the one that exists").with_idempotency_key()
            .with_json_body::<Fields>().with_required_field("url").with_json_response::<LinkView>(201).with_json_response::<LinkView>(200).with_errors(&[409, 429])),
    define_route(Post, create::SHORTEN_PATH, create::create_single).with_auth(KeyOrPublic).with_pool(Create)
        .openapi(|operation| operation.with_summary("shorten", "Create a link, with a minimal response").with_idempotency_key()
            .with_json_body::<Fields>().with_required_field("url").with_json_response::<Shortened>(201).with_json_response::<Shortened>(200).with_errors(&[409, 429])),
    define_route(Post, "/api/v1/urls/batch", create::create_links).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("createLinks", "Create up to 10,000 links").with_idempotency_key()
            .with_json_body::<Batch>().with_json_response::<BatchResults>(200).with_errors(&[429])),
    define_route(Get, "/api/v1/urls", urls::list_links).with_params(LIST_PARAMS).with_pool(Search)
        .openapi(|operation| operation.with_summary("listLinks", "List links, by default newest first").with_json_response::<LinkPage>(200)),
    define_route(Patch, "/api/v1/urls", urls::edit_tagged).with_params(&[TAG_PARAM.required()]).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("editTagged", "Change every link with a tag").with_json_body::<Fields>().with_json_response::<Changed>(200).with_errors(&[409])),
    define_route(Delete, "/api/v1/urls", urls::delete_tagged).with_params(&[TAG_PARAM.required()]).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("deleteTagged", "Delete every link with a tag").with_json_response::<Deleted>(200)),
    define_route(Get, "/api/v1/urls/{code}", urls::get_link).with_params(&[DOMAIN_PARAM])
        .openapi(|operation| operation.with_summary("getLink", "Read a link").with_json_response::<LinkView>(200)),
    define_route(Patch, "/api/v1/urls/{code}", urls::edit_link).with_params(&[DOMAIN_PARAM]).with_pool(Edit)
        .openapi(|operation| operation.with_summary("editLink", "Change a link").with_json_body::<Fields>().with_json_response::<LinkView>(200).with_errors(&[409])),
    define_route(Delete, "/api/v1/urls/{code}", urls::delete_link).with_params(&[DOMAIN_PARAM, PURGE_PARAM])
        .openapi(|operation| operation.with_summary("deleteLink", "Delete a link").with_empty_response()),
    define_route(Post, "/api/v1/urls/{code}/restore", history::restore_link).with_params(&[DOMAIN_PARAM])
        .openapi(|operation| operation.with_summary("restoreLink", "Restore a link that was deleted in the last 30 days").with_json_response::<LinkView>(200).with_errors(&[409])),
    define_route(Get, "/api/v1/urls/{code}/history", history::get_link_history).with_params(&[DOMAIN_PARAM, CURSOR_PARAM, LIMIT_PARAM])
        .openapi(|operation| operation.with_summary("getLinkHistory", "List a link's changes").with_json_response::<AuditPage>(200)),
    define_route(Post, "/api/v1/urls/{code}/revert", history::revert_edit).with_params(&[DOMAIN_PARAM]).with_pool(Edit)
        .openapi(|operation| operation.with_summary("revertEdit", "Undo one edit of a link").with_json_body::<RevertRequest>().with_json_response::<LinkView>(200).with_errors(&[409])),
    define_route(Get, "/api/v1/audit", history::list_audit_entries).with_params(AUDIT_PARAMS).with_pool(Search)
        .openapi(|operation| operation.with_summary("listAuditEntries", "List changes, newest first").with_json_response::<AuditPage>(200)),
    define_route(Get, "/api/v1/urls/{code}/stats", urls::get_link_stats).with_params(&[DOMAIN_PARAM]).with_auth(KeyOrPublic)
        .openapi(|operation| operation.with_summary("getLinkStats", "Read a link's click totals").with_json_response::<StatsView>(200)),
    define_route(Get, "/api/v1/urls/{code}/analytics", analytics::get_link_analytics).with_params(&[FROM_PARAM, TO_PARAM, STEP_PARAM, TZ_PARAM, DOMAIN_PARAM, FORMAT_PARAM, TABLE_PARAM])
        .openapi(|operation| operation.with_summary("getLinkAnalytics", "Read a link's clicks over time and by dimension").with_json_response::<Analytics>(200).with_csv_alternative()),
    define_route(Get, "/api/v1/analytics", analytics::get_analytics_overview).with_params(&[FROM_PARAM, TO_PARAM, STEP_PARAM, TZ_PARAM, TAG_PARAM, OWNER_PARAM, FORMAT_PARAM, TABLE_PARAM])
        .openapi(|operation| operation.with_summary("getAnalytics", "Read many links' clicks over time and by dimension").with_json_response::<Overview>(200).with_csv_alternative()),
    define_route(Get, "/api/v1/misses", analytics::list_misses).with_params(MISS_PARAMS).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("listMisses", "List the most requested unknown paths").with_json_response::<MissReport>(200).with_errors(&[404])),
    define_route(Get, "/api/v1/urls/{code}/qr", urls::get_qr_code).with_params(QR_PARAMS)
        .openapi(|operation| operation.with_summary("getQrCode", "Draw a link's QR code").with_media_response(&["image/svg+xml", "image/png"])),
    define_route(Get, "/api/v1/tags", urls::list_tags).with_params(&[OWNER_PARAM, CURSOR_PARAM, LIMIT_PARAM]).with_pool(Search)
        .openapi(|operation| operation.with_summary("listTags", "List tags, with how many links have each").with_json_response::<TagPage>(200)),
    define_route(Get, "/api/v1/stats", urls::get_totals).with_params(&[TAG_PARAM]).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("getStats", "Count links and their clicks").with_json_response::<Sums>(200)),
    define_route(Get, "/api/v1/export", import_export::export_links).with_params(import_export::EXPORT_PARAMS).with_pool(Search)
        .openapi(|operation| operation.with_summary("exportLinks", "Download links and their totals").with_media_response(&["application/x-ndjson", "text/csv"])),
    define_route(Post, "/api/v1/import", import_export::import_links).with_params(import_export::IMPORT_PARAMS).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("importLinks", "Import a file of links").with_file_body().with_json_response::<crate::service::import_export::ImportReport>(200).with_errors(&[429])),

    define_route(Get, "/api/v1/me", admin::get_current_principal)
        .openapi(|operation| operation.with_summary("getMe", "Read this key's role, owner and limits").with_json_response::<Me>(200)),
    define_route(Post, "/api/v1/keys", admin::create_key).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("createKey", "Issue an API key").with_json_body::<NewKey>().with_json_response::<IssuedKey>(201)),
    define_route(Get, "/api/v1/keys", admin::list_keys).with_params(&[CURSOR_PARAM, KEY_LIMIT_PARAM]).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listKeys", "List API keys").with_json_response::<KeyList>(200)),
    define_route(Delete, "/api/v1/keys/{id}", admin::revoke_key).with_params(&[FORCE_PARAM]).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("revokeKey", "Revoke an API key").with_empty_response().with_errors(&[409])),
    define_route(Get, "/api/v1/plans", admin::list_plans).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listPlans", "List plans").with_json_response::<PlanList>(200)),
    define_route(Put, "/api/v1/plans/{name}", admin::put_plan).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("putPlan", "Add a plan, or replace its limits").with_path_pattern("^[A-Za-z0-9_-]{1,64}$")
            .with_json_body::<Limits>().with_json_response::<PlanView>(200)),
    define_route(Delete, "/api/v1/plans/{name}", admin::remove_plan).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("removePlan", "Remove a plan that no owner is on").with_empty_response().with_errors(&[409])),
    define_route(Get, "/api/v1/owners", admin::list_owners).with_params(&[CURSOR_PARAM, LIMIT_PARAM]).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listOwners", "List owners").with_json_response::<OwnerPage>(200)),
    define_route(Get, "/api/v1/owners/{name}", admin::get_owner).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("getOwner", "Read an owner").with_json_response::<OwnerView>(200)),
    define_route(Patch, "/api/v1/owners/{name}", admin::edit_owner).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("editOwner", "Set an owner's plan, or suspend it").with_json_body::<OwnerChange>().with_json_response::<OwnerView>(200)),
    define_route(Get, "/api/v1/teams", teams::list_teams).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listTeams", "List the groups that are teams").with_json_response::<TeamList>(200)),
    define_route(Put, "/api/v1/teams/{group}", teams::put_team).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("putTeam", "Make a group a team, or change its role").with_json_body::<TeamSettings>().with_json_response::<TeamView>(200).with_errors(&[409])),
    define_route(Delete, "/api/v1/teams/{group}", teams::remove_team).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("removeTeam", "End a group's access").with_empty_response()),
    define_route(Get, "/api/v1/domains", admin::list_domains)
        .openapi(|operation| operation.with_summary("listDomains", "List the registered domains").with_json_response::<DomainList>(200)),
    define_route(Post, "/api/v1/domains", admin::add_domain).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("addDomain", "Register a domain").with_json_body::<NewDomain>().with_json_response::<DomainView>(201).with_errors(&[409])),
    define_route(Patch, "/api/v1/domains/{host}", admin::edit_domain).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("editDomain", "Set a domain's owners, and where its root and unknown codes lead").with_json_body::<DomainTargets>().with_json_response::<DomainView>(200)),
    define_route(Delete, "/api/v1/domains/{host}", admin::remove_domain).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("removeDomain", "Remove a domain that has no links").with_empty_response().with_errors(&[409])),
    define_route(Get, "/api/v1/certificates", admin::list_certificates).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listCertificates", "List the automatic certificates and their errors").with_json_response::<CertificateList>(200)),
    define_route(Post, "/api/v1/certificates/{host}/renew", admin::renew_certificate).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("renewCertificate", "Order a host's certificate now").with_json_response::<CertificateView>(202)),
    define_route(Get, "/api/v1/domains/{host}/files", domain_files::list_files).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listDomainFiles", "List a domain's files").with_json_response::<DomainFileList>(200)),
    define_route(Put, "/api/v1/domains/{host}/files/{path}", domain_files::put_file).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("putDomainFile", "Store robots.txt, favicon.ico or a file below .well-known/").with_binary_body().with_json_response::<DomainFileView>(200).with_errors(&[409])),
    define_route(Delete, "/api/v1/domains/{host}/files/{path}", domain_files::remove_file).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("removeDomainFile", "Remove a domain's file").with_empty_response()),

    define_route(Get, "/api/v1/domains/{host}/redirects", redirect_maps::list_rules).with_params(RULE_PARAMS).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("listRedirects", "List the rules of a domain's redirect map").with_json_response::<RulePage>(200).with_errors(&[409])),
    define_route(Put, "/api/v1/domains/{host}/redirects", redirect_maps::apply_map).with_params(redirect_maps::APPLY_PARAMS).with_auth(AdminKey).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("applyRedirects", "Replace a domain's redirect map with a file").with_file_body().with_if_match()
            .with_json_response::<ApplyReport>(200).with_problem_response::<RejectedMap>(422).with_errors(&[409])),
    define_route(Delete, "/api/v1/domains/{host}/redirects", redirect_maps::remove_map).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("removeRedirects", "Deactivate a domain's redirect map").with_if_match().with_empty_response().with_errors(&[409])),
    define_route(Get, "/api/v1/domains/{host}/redirects/versions", redirect_maps::list_versions).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listRedirectVersions", "List the versions of a domain's redirect map").with_json_response::<VersionList>(200)),
    define_route(Post, "/api/v1/domains/{host}/redirects/rollback", redirect_maps::roll_back_map).with_auth(AdminKey).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("rollBackRedirects", "Activate a stored version of a domain's redirect map").with_json_body::<RollbackRequest>().with_if_match()
            .with_json_response::<ApplyReport>(200).with_problem_response::<RejectedMap>(422).with_errors(&[409])),
    define_route(Get, "/api/v1/redirects/explain", redirect_maps::explain_url).with_params(&[EXPLAIN_PARAM]).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("explainRedirect", "Find the rule or link that responds to a URL").with_json_response::<Explanation>(200).with_errors(&[404])),

    define_route(Post, "/api/v1/webhooks", webhooks::add_webhook).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("addWebhook", "Add a webhook, and get its secret").with_json_body::<NewEndpoint>().with_json_response::<EndpointView>(201).with_errors(&[409])),
    define_route(Get, "/api/v1/webhooks", webhooks::list_webhooks).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("listWebhooks", "List webhooks").with_json_response::<WebhookList>(200)),
    define_route(Get, "/api/v1/webhooks/{id}", webhooks::get_webhook).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("getWebhook", "Read a webhook, with its latest failures").with_json_response::<EndpointView>(200)),
    define_route(Delete, "/api/v1/webhooks/{id}", webhooks::remove_webhook).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("removeWebhook", "Remove a webhook, and its pending messages").with_empty_response()),
    define_route(Post, "/api/v1/webhooks/{id}/test", webhooks::test_webhook).with_auth(AdminKey).with_pool(Bulk)
        .openapi(|operation| operation.with_summary("testWebhook", "Send a test event, and wait for the response").with_json_response::<Trial>(200)),
    define_route(Post, "/api/v1/webhooks/{id}/resume", webhooks::resume_webhook).with_auth(AdminKey).with_pool(Search)
        .openapi(|operation| operation.with_summary("resumeWebhook", "Enable a webhook, and retry its pending messages").with_empty_response()),

    define_route(Get, "/api/v1/blocked-domains", moderation::list_blocked_domains).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listBlockedDomains", "List the blocked domains").with_json_response::<BlockedDomainList>(200)),
    define_route(Put, "/api/v1/blocked-domains/{host}", moderation::block_domain).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("blockDomain", "Block a domain and its subdomains").with_json_body::<DomainBlock>().with_json_response::<BlockedDomainView>(200)),
    define_route(Delete, "/api/v1/blocked-domains/{host}", moderation::unblock_domain).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("unblockDomain", "Lift a domain's block").with_empty_response()),
    define_route(Put, "/api/v1/urls/{code}/block", moderation::block_link).with_params(&[DOMAIN_PARAM]).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("blockLink", "Block one link").with_json_body::<LinkBlock>().with_json_response::<LinkView>(200)),
    define_route(Delete, "/api/v1/urls/{code}/block", moderation::unblock_link).with_params(&[DOMAIN_PARAM]).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("unblockLink", "Lift a link's block").with_json_response::<LinkView>(200).with_errors(&[409])),
    define_route(Get, "/api/v1/urls/{code}/flags", moderation::list_link_flags).with_params(&[DOMAIN_PARAM])
        .openapi(|operation| operation.with_summary("getLinkFlags", "Read why a link is blocked, broken or reported").with_json_response::<FlagList>(200)),
    define_route(Delete, "/api/v1/urls/{code}/reports", moderation::dismiss_reports).with_params(&[DOMAIN_PARAM]).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("dismissReports", "Dismiss a link's reports").with_empty_response()),
    define_route(Get, "/api/v1/sweeps", moderation::list_sweeps).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("listSweeps", "Read the results of the latest sweeps").with_json_response::<SweepList>(200)),
    define_route(Post, "/api/v1/sweeps", moderation::start_sweeps).with_auth(AdminKey)
        .openapi(|operation| operation.with_summary("startSweeps", "Start sweeping the stored links").with_json_response::<SweepList>(202)),

    define_route(Get, "/api/v1/openapi.json", openapi::get_openapi_document).with_auth(Unauthenticated)
        .openapi(|operation| operation.with_summary("getOpenApi", "Read this description").with_media_response(&["application/json"])),
    define_route(Get, "/api/v1/latency", monitoring::get_latency).with_auth(AdminKey).with_pool(Monitoring)
        .openapi(|operation| operation.with_summary("getLatency", "Read this node's percentiles and hit ratios").with_json_response::<Report>(200)),
    define_route(Get, "/api/v1/latency/histograms", monitoring::get_latency_histograms).with_auth(AdminKey).with_pool(Monitoring)
        .openapi(|operation| operation.with_summary("getLatencyHistograms", "Read this node's latency histograms, to merge them with other nodes'").with_json_response::<LatencySnapshot>(200)),
    define_route(Get, "/metrics", monitoring::get_metrics).with_auth(AdminKeyOrAdminPort).with_pool(Monitoring)
        .openapi(|operation| operation.with_summary("getMetrics", "Read this node's metrics").with_media_response(&["application/openmetrics-text"])),
];

/// Defined only for the OpenAPI document: the event loops serve this route from the caches, so its
/// handler never runs.
#[rustfmt::skip]
pub(super) static RESOLVE_ROUTE: Route = define_route(Get, "/api/v1/resolve/{code}", |_, _| Err(Response::new(404))).with_params(&[DOMAIN_PARAM])
    .openapi(|operation| operation.with_summary("resolve", "Resolve a path as a redirect would, without counting a click").with_json_response::<Resolution>(200).with_errors(&[410, 414]));
