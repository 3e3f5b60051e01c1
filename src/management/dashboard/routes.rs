//! The route table of pages and form actions. The query string identifies the resource.

use super::context::{HandlerResult, PageContext};
use super::{
    admin, analytics, certificates, domain, editor, history, import_export, link, list, live,
    moderation, public, session, single_sign_on, teams,
};
use crate::management::PoolKind::{self, Bulk, Create, Edit, General, Monitoring, Search, SignIn};
use crate::model::Role::{self, Admin, Read, Write};
use crate::server::message::Method::{self, Get, Post};

pub(super) struct Route {
    pub method: Method,
    pub path: &'static str,
    /// The minimum role. `None` allows any client, signed in or not.
    pub required_role: Option<Role>,
    pub pool_kind: PoolKind,
    pub run: fn(&PageContext) -> HandlerResult,
}

const fn define_route(
    method: Method,
    path: &'static str,
    required_role: Option<Role>,
    pool_kind: PoolKind,
    run: fn(&PageContext) -> HandlerResult,
) -> Route {
    Route {
        method,
        path,
        required_role,
        pool_kind,
        run,
    }
}

#[rustfmt::skip]
pub(super) static ROUTES: &[Route] = &[
    define_route(Post, "/", None, Create, public::submit_public_form),
    define_route(Get,  "/admin/sign-in", None, General, session::show_sign_in_page),
    define_route(Post, "/admin/sign-in", None, General, session::sign_in),
    define_route(Post, "/admin/sign-in/provider", None, SignIn, single_sign_on::start_sign_in),
    define_route(Get,  single_sign_on::CALLBACK_PATH, None, SignIn, single_sign_on::finish_sign_in),
    define_route(Post, "/admin/switch-team", Some(Read), General, teams::switch_team),
    define_route(Post, "/admin/sign-out", Some(Read), General, session::sign_out),

    define_route(Get,  "/admin", Some(Read), Search, list::show_list_page),
    define_route(Post, "/admin", Some(Write), Create, list::create_link),
    define_route(Get,  "/admin/tags", Some(Read), Search, list::list_tag_suggestions),
    define_route(Get,  "/admin/link", Some(Read), General, link::show_link_page),
    define_route(Get,  "/admin/link/qr", Some(Read), General, link::download_qr_code),
    define_route(Get,  "/admin/link/edit", Some(Write), General, editor::show_edit_page),
    define_route(Post, "/admin/link/edit", Some(Write), Edit, editor::save_link),
    define_route(Post, "/admin/link/disable", Some(Write), General, link::disable_link),
    define_route(Post, "/admin/link/enable", Some(Write), General, link::enable_link),
    define_route(Post, "/admin/link/delete", Some(Write), General, link::delete_link),
    define_route(Post, "/admin/link/transfer", Some(Admin), General, link::transfer_link),
    define_route(Get,  "/admin/link/history", Some(Read), General, history::show_history_page),
    define_route(Post, "/admin/link/revert", Some(Write), Edit, history::revert_edit),
    define_route(Post, "/admin/link/restore", Some(Write), General, history::restore_link),
    define_route(Post, "/admin/link/purge", Some(Write), General, history::purge_link),
    define_route(Get,  history::DELETED_LINKS_PATH, Some(Read), Search, history::show_deleted_links_page),
    define_route(Get,  "/admin/audit", Some(Read), Search, history::show_audit_page),
    define_route(Get,  "/admin/analytics", Some(Read), General, analytics::show_analytics_page),
    define_route(Get,  "/admin/analytics/csv", Some(Read), General, analytics::download_csv),
    define_route(Get,  "/admin/files", Some(Read), General, import_export::show_import_export_page),
    define_route(Get,  "/admin/files/export", Some(Read), Bulk, import_export::export_links),
    define_route(Post, "/admin/files", Some(Write), Bulk, import_export::import_links),

    define_route(Get,  "/admin/live", Some(Admin), Monitoring, live::show_live_page),
    define_route(Get,  "/admin/keys", Some(Admin), General, admin::show_keys_page),
    define_route(Post, "/admin/keys", Some(Admin), General, admin::create_key),
    define_route(Post, "/admin/keys/revoke", Some(Admin), General, admin::revoke_key),
    define_route(Get,  "/admin/teams", Some(Admin), General, teams::show_teams_page),
    define_route(Post, "/admin/teams", Some(Admin), General, teams::put_team),
    define_route(Post, "/admin/teams/remove", Some(Admin), General, teams::remove_team),
    define_route(Get,  "/admin/domains", Some(Admin), General, admin::show_domains_page),
    define_route(Post, "/admin/domains", Some(Admin), General, admin::add_domain),
    define_route(Post, "/admin/domains/edit", Some(Admin), General, admin::edit_domain),
    define_route(Post, "/admin/domains/owners", Some(Admin), General, admin::set_domain_owners),
    define_route(Post, "/admin/domains/remove", Some(Admin), Search, admin::remove_domain),
    define_route(Get,  "/admin/domains/certificates", Some(Admin), General, certificates::show_certificates_page),
    define_route(Post, "/admin/domains/certificates", Some(Admin), General, certificates::renew_certificate),
    define_route(Get,  "/admin/domains/rules", Some(Admin), Search, domain::rules::show_rules_page),
    define_route(Get,  "/admin/domains/upload", Some(Admin), General, domain::upload::show_upload_page),
    define_route(Post, "/admin/domains/upload", Some(Admin), Bulk, domain::upload::submit_upload),
    define_route(Get,  "/admin/domains/versions", Some(Admin), General, domain::versions::show_versions_page),
    define_route(Post, "/admin/domains/rollback", Some(Admin), Bulk, domain::versions::roll_back_map),
    define_route(Get,  "/admin/domains/misses", Some(Admin), Search, domain::misses::show_misses_page),
    define_route(Get,  "/admin/domains/files", Some(Admin), General, domain::files::show_files_page),
    define_route(Post, "/admin/domains/files", Some(Admin), General, domain::files::put_file),
    define_route(Post, "/admin/domains/files/remove", Some(Admin), General, domain::files::remove_file),
    define_route(Get,  "/admin/safety", Some(Admin), Search, moderation::show_moderation_page),
    define_route(Post, "/admin/safety", Some(Admin), General, moderation::block_domain),
    define_route(Post, "/admin/safety/unblock", Some(Admin), General, moderation::unblock_domain),
    define_route(Post, "/admin/safety/sweep", Some(Admin), General, moderation::start_sweeps),
    define_route(Post, "/admin/link/block", Some(Admin), General, moderation::block_link),
    define_route(Post, "/admin/link/unblock", Some(Admin), General, moderation::unblock_link),
    define_route(Post, "/admin/link/dismiss", Some(Admin), General, moderation::dismiss_reports),
];

/// Returns the path of the nearest page above `action_path`, if that is the path of a form action.
pub(super) fn find_parent_page(action_path: &str) -> Option<&'static str> {
    ROUTES
        .iter()
        .find(|route| route.method == Post && route.path == action_path)?;
    let is_ancestor = |path: &&str| {
        action_path
            .strip_prefix(path)
            .is_some_and(|suffix| suffix.starts_with('/'))
    };
    let page_paths = ROUTES
        .iter()
        .filter(|route| route.method == Get)
        .map(|route| route.path);
    page_paths.filter(is_ancestor).max_by_key(|path| path.len())
}
