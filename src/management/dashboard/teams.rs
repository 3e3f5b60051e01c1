//! The administrator's page of teams, and a member's switch between teams.

use askama::Template;

use super::HOME_PATH;
use super::context::{HandlerResult, PageContext, SYNC_PARAM};
use super::page::{self, PageError};
use crate::management::form::Form;
use crate::model::Role;
use crate::service::{self, TeamSettings, TeamView};

const TEAMS_PATH: &str = "/admin/teams";
const ROLE_OPTIONS: [(&str, &str); 2] = [("write", "Write"), ("read", "Read")];

#[derive(Template)]
#[template(path = "teams.html", config = "src/management/dashboard/askama.toml")]
struct TeamsPage<'a> {
    teams: Vec<TeamView>,
    has_single_sign_on: bool,
    admin_group: Option<&'a str>,
    form: Form,
    error: Option<&'a PageError>,
}

pub(super) fn show_teams_page(context: &PageContext) -> HandlerResult {
    render_teams_page(context, Form::default(), None)
}

pub(super) fn put_team(context: &PageContext) -> HandlerResult {
    let (accounts, form) = (&context.services.accounts, context.form());
    let settings = TeamSettings {
        owner: form.get_trimmed("owner"),
        role: (form.parse_variant("role")?)
            .ok_or_else(|| service::Error::invalid_field("role", "is missing"))?,
    };
    match accounts.put_team(&context.principal, form.get("group").trim(), &settings) {
        Ok(_) => Ok(page::redirect_with_notice(TEAMS_PATH, "saved")),
        Err(error) => render_teams_page(context, form, Some(&error.into())),
    }
}

pub(super) fn remove_team(context: &PageContext) -> HandlerResult {
    let accounts = &context.services.accounts;
    match accounts.remove_team(&context.principal, context.form().get("group")) {
        Ok(()) => Ok(page::redirect_with_notice(TEAMS_PATH, "team-removed")),
        Err(error) => render_teams_page(context, Form::default(), Some(&error.into())),
    }
}

pub(super) fn switch_team(context: &PageContext) -> HandlerResult {
    context.services.accounts.switch_team(
        context.request.session_token.as_deref().unwrap_or_default(),
        &context.list_memberships(),
        context.form().get("team"),
    )?;
    Ok(page::redirect_to(&format!("{HOME_PATH}?{SYNC_PARAM}=1")))
}

fn render_teams_page(
    context: &PageContext,
    form: Form,
    error: Option<&PageError>,
) -> HandlerResult {
    let config = context.state.get_oidc_config();
    let page = TeamsPage {
        teams: context
            .services
            .accounts
            .list_teams(&context.principal)?
            .teams,
        has_single_sign_on: config.is_some(),
        admin_group: config.and_then(|config| config.admin_group.as_deref()),
        form,
        error,
    };
    context.render_page("Teams", error, &page)
}
